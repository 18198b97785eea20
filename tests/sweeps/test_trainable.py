"""`runner.trainable` without Ray: its checks, and real runs that are driven as Tune drives them."""

import contextlib
import shutil

import pytest
import torch
from harness import LAB, assert_same_run, column, weights

import runner
from runner.config import sources
from runner.lifecycle.placement import Placement
from runner.lifecycle.trial import LEASE_PREFIX, TrialSegment
from runner.records import lease
from runner.records.reports import Report
from runner.records.run import RunDir
from runner.storage import open_store
from runner.sweeps import trial
from runner.sweeps.tuner import checkpoints
from runner.sweeps.tuner.segment import Segment
from runner.sweeps.tuner.template import Template, point


def template(lab, trainer="raw", *overrides):
    return Template.of(sources.draft(LAB / f"{trainer}.yaml", [f"workers.gpus={lab.gpus}", *overrides]))


def drive(lab, made, name, suggested, *, saved=None, results=99):
    """Take so many results, with a checkpoint of each as `NAME-STEP`, and stop. Returns the run and their steps."""
    run = RunDir(made.store("search", None).child(name))
    config = made.config(suggested, name, run.store.parent)
    heard = 0
    if saved:
        heard = checkpoints.resume(run, config, point(suggested), RunDir.open(lab.folder / saved))
    else:
        checkpoints.begin(run, config)
    orders = TrialSegment(config, lease.new_id(LEASE_PREFIX), {}, reports=True, saves_reports=True, lineage=[])
    where = Placement(gpu=0 if lab.gpus else None)
    segment = Segment(run.store, orders.lease, heard, lambda referee: trial.run(orders, where, referee))
    steps = []
    try:
        while len(steps) < results:
            message = segment.next()
            assert isinstance(message, Report) or message.state == "finished", message
            steps.append(message.step)
            checkpoints.hand_over(RunDir(run.store), point(suggested), open_store(f"{name}-{message.step}"))
            if not isinstance(message, Report):
                break
    finally:
        segment.end()
    return RunDir(run.store), steps


@pytest.mark.any_device
def test_a_trial_goes_back_to_what_tune_knows_and_reports_each_later_validation(lab, trainer):
    made = template(lab, trainer)
    assert drive(lab, made, "a", {})[1] == [4, 8, 12]
    run, steps = drive(lab, made, "a", {}, saved="a-4")
    assert steps == [8, 12]
    assert_same_run(run, lab.undisturbed(trainer))


def test_a_trial_starts_anew_where_tune_has_no_checkpoint_and_from_tunes_where_the_run_is_gone(lab):
    made = template(lab)
    plain = lab.undisturbed("raw")
    drive(lab, made, "a", {}, results=2)
    run, steps = drive(lab, made, "a", {})
    assert steps == [4, 8, 12]
    assert_same_run(run, plain)
    shutil.rmtree(run.dir)
    run, steps = drive(lab, made, "a", {}, saved="a-8")
    assert steps == [12]
    torch.testing.assert_close(weights(run), weights(plain), rtol=0, atol=0)


def test_a_trial_that_is_ahead_of_tune_by_no_verdict_trains_no_step_twice(lab):
    made = template(lab)
    run, _ = drive(lab, made, "a", {}, results=2)
    assert (run.state, run.step) == ("stopped", 8)
    run, steps = drive(lab, made, "a", {}, saved="a-4")
    assert steps == [8, 12] and [step for step, *_ in lab.notes("batch")] == list(range(1, 13))
    assert_same_run(run, lab.undisturbed("raw"))


def test_an_heir_continues_from_its_donor_with_its_own_rate(lab):
    made = template(lab)
    drive(lab, made, "donor", {"params.lr": 1e-2}, results=1)
    drive(lab, made, "heir", {"params.lr": 1e-5}, results=2)
    heir, steps = drive(lab, made, "heir", {"params": {"lr": 1e-2}}, saved="donor-4")
    assert steps == [8, 12]
    torch.testing.assert_close(weights(heir), weights(lab.undisturbed("raw")), rtol=0, atol=0)

    drive(lab, made, "heir", {"params.lr": 3e-2}, saved="donor-4", results=1)
    heir, _ = drive(lab, made, "heir", {"params.lr": 3e-2}, saved="heir-8")
    assert column(heir, "lr")[12] == pytest.approx(3e-2 * 0.8**2)
    assert heir.summary()["lineage"][-1] == {"step": 4, "donor": "donor", "params": {"params.lr": 3e-2}}


def test_tunes_checkpoint_opens_as_a_run_and_refuses_another_config_or_damage(lab):
    run, _ = drive(lab, template(lab), "a", {"params.lr": 0.02}, results=1)
    params, state = runner.read_checkpoint("a-4", "net")
    assert params["lr"] == 0.02
    torch.testing.assert_close(state, runner.read_checkpoint(run.dir, "net")[1], rtol=0, atol=0)
    with pytest.raises(runner.ConfigError, match="has changed since Tune saved a: seed: 0 -> 1"):
        drive(lab, template(lab, "raw", "seed=1"), "a", {"params.lr": 0.02}, saved="a-4")
    next(lab.folder.glob("a-4/checkpoints/*/net*")).write_bytes(b"torn")
    with pytest.raises(runner.RunnerError, match="is damaged"):
        drive(lab, template(lab), "b", {}, saved="a-4")


def test_an_id_that_a_restored_tune_gives_to_another_point_starts_anew(lab):
    drive(lab, template(lab), "a", {"params.lr": 0.5}, results=1)
    run, _ = drive(lab, template(lab), "a", {})
    assert_same_run(run, lab.undisturbed("raw"))


def test_a_function_with_no_metric_and_an_unset_value_reports_its_validations(lab):
    def main(run, cfg):
        net = torch.nn.Linear(1, 1)
        opt = torch.optim.SGD(net.parameters(), lr=cfg.lr)
        run.keep(net=net, opt=opt)
        run.validate("val", (torch.ones(2, 1),), lambda batch: {"out": net(batch[0]).mean()})
        for batch in run.batches((torch.ones(4, 1),)):
            run.update(opt, lambda batch: net(batch[0]).mean(), batch)

    settings = {"train.length": "2ep", "train.batch_size": 2, "workers.gpus": 0, "params.lr": "???"}
    made = Template.of(sources.draft(main, settings))
    run, steps = drive(lab, made, "a", {"params.lr": 0.1, "__trial_index__": 2})
    assert steps == [2, 4] and run.config["seed"] == 2


def test_a_trials_config_is_made_in_the_launch_folder_and_not_in_tunes(lab):
    lab.write("width.txt", "7")
    lab.write("sizes.py", "import pathlib\ndef read(): return {'seed': int(pathlib.Path('width.txt').read_text())}")
    file = lab.write("config.yaml", f"extends: {LAB / 'raw.yaml'}\ncomputed: {{_target_: sizes.read}}")
    made = Template.of(sources.draft(file, []))
    (lab.folder / "tunes").mkdir()
    with contextlib.chdir("tunes"):
        assert made.config({"params.lr": 0.1}, "a", made.store("search", None)).seed == 7


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workers.count=[1,2]", "'workers.count' cannot be a range"),
        ("checkpoint.every=never", "'checkpoint.every' cannot be never"),
        ("validate.every=never", "validate.every"),
        ("init.from=nowhere.pt", "There is no file"),
    ],
)
def test_what_tune_cannot_run_is_refused_at_once(lab, override, message):
    with pytest.raises(runner.ConfigError, match=message):
        runner.trainable(LAB / "raw.yaml", [override])


@pytest.mark.parametrize(
    ("suggested", "message"),
    [
        ({"lr": 0.1}, "param_space: 'lr' is not.*write 'params.lr'"),
        ({"params": {"lrr": 0.1}}, "param_space.*lr"),
        ({"workers": {"count": 2}}, "'workers.count' cannot be searched"),
        ({"params.lr": object()}, "cannot hold a"),
    ],
)
def test_a_fault_in_the_space_is_named_before_a_trial_starts(lab, suggested, message):
    with pytest.raises(runner.ConfigError, match=message):
        template(lab).reservation(suggested)
