"""`init.state: all` from a run. The parent itself, or a plain loop, says what is right."""

import functools
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import kit
import machines
import pytest
import pytorch_lightning as pl
import shard_kit
import sweeps
import torch
from harness import Lab, assert_close_weights, call_in_a_fork, column, weights
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import runner
from runner.common.errors import ConfigError
from runner.driver import actions, check
from runner.records import manifests
from runner.tracking.terminal import tables

KEEP = "checkpoint.keep_every=2steps"
RAW_IN_CI = ["raw", pytest.param("lightning", marks=pytest.mark.soak)]
DEFAULTS = {"lr": 0.1, "width": 8, "optimizer": "Adam", "part": "all", "frozen": False, "schedule": None, "size": 48}


def fork_of(step, parent="runs/run", name="fork"):
    return f"name={name} init.from={parent}@{step} init.state=all"


def assert_same_bits(run, other):
    ours, theirs = weights(run), weights(other)
    assert run.state == "finished" and run.step == other.step and ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []


def build(cfg, steps):
    net = torch.nn.Sequential(torch.nn.Linear(4, cfg.width), torch.nn.Tanh(), torch.nn.Linear(cfg.width, 2))
    net[0].requires_grad_(not cfg.frozen)
    groups = {"all": [net], "head": [net[2]], "apart": [net[0], net[2]]}[cfg.part]
    opt = getattr(torch.optim, cfg.optimizer)([{"params": each.parameters()} for each in groups], lr=cfg.lr)
    linear = functools.partial(lr_scheduler.LinearLR, opt)
    schedules = {
        None: lambda: None,
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(opt, steps, eta_min=1e-4),
        "halving": lambda: lr_scheduler.ExponentialLR(opt, 0.5),
        "warm-up": lambda: lr_scheduler.LinearLR(opt, 0.25, total_iters=3),
        "stable": lambda: lr_scheduler.SequentialLR(opt, [linear(0.25, 1.0, 2), linear(1.0, 1.0)], [2]),
        "decay": lambda: lr_scheduler.SequentialLR(
            opt, [linear(0.25, 1.0, 2), linear(1.0, 1.0), linear(1.0, 0.0, 4)], [2, 6]
        ),
    }
    return net, opt, schedules[cfg.schedule]()


def raw(run, cfg):
    data = kit.Points(cfg.size)
    net, opt, schedule = build(cfg, run.total_steps(data))
    run.keep(net=net, opt=opt, **({"schedule": schedule} if schedule else {}))
    for batch in run.batches(data):
        run.log(lr=opt.param_groups[0]["lr"])
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        if schedule:
            schedule.step()


class Module(pl.LightningModule):
    def __init__(self, cfg, steps):
        super().__init__()
        self.net, opt, schedule = build(cfg, steps)
        self.made = lambda: ([opt], [{"scheduler": schedule, "interval": "step"}] if schedule else [])

    def training_step(self, batch):
        self.log("lr", torch.tensor(self.optimizers().param_groups[0]["lr"]))
        return kit.loss(self.net, batch, self.global_step + 1)

    def configure_optimizers(self):
        return self.made()


def lightning(run, cfg):
    loader = DataLoader(kit.Points(cfg.size), batch_size=12, shuffle=True)
    run.fit(Module(cfg, run.total_steps(loader)), loader)


def train(lab, trainer, overrides="", **params):
    """Two epochs of four steps."""
    return lab.train(globals()[trainer], f"{KEEP} checkpoint.every=1h {overrides}", params=DEFAULTS | params)


def rates(run):
    return list(column(run, "lr").values())


@pytest.mark.any_device
def test_a_fork_with_no_change_ends_with_its_parents_bits_and_only_its_own_history(lab, trainer, capsys):
    parent = lab.train(trainer, KEEP)
    for step in (4, 6):  # an epoch's end, and inside one
        fork = lab.train(trainer, fork_of(step, name=f"fork-{step}"))
        assert_same_bits(fork, parent)
        assert fork.metrics() == [row for row in parent.metrics() if row["step"] > step]
        assert fork.summary()["parent"] == {"name": "run", "location": str(parent.dir), "step": step}
        assert not (fork.dir / "checkpoints/parent").exists()
    assert "warning" not in capsys.readouterr().err
    assert parent.summary()["parent"] is None and "run at step 6" in tables.run(fork)
    assert actions.evaluate("runs/fork-6@last") == actions.evaluate("runs/run@last")


@pytest.mark.soak
def test_so_does_one_on_two_workers_that_is_killed_before_and_after_its_first_save(lab, trainer):
    parent = lab.train(trainer, KEEP, ranks=2)
    lab.plan("kill", step=7, rank=1)
    lab.plan("kill", step=10)
    fork = lab.train(trainer, fork_of(6), ranks=2)
    assert_same_bits(fork, parent)
    assert fork.summary()["attempts"] == 3
    assert fork.metrics() == [row for row in parent.metrics() if row["step"] > 6]


@pytest.mark.parametrize("trainer", RAW_IN_CI)
def test_a_fork_that_has_begun_needs_its_parent_no_more(lab, trainer):
    twin = lab.undisturbed(trainer)
    lab.train(trainer, "train.length=6steps validate.every=4steps")
    lab.plan("bug", step=7)
    with pytest.raises(runner.RunFailed):
        lab.train(trainer, fork_of("last"))
    shutil.rmtree("runs/run")
    fork = lab.train(trainer, fork_of("last"))
    assert fork.parent["step"] == 6 and fork.step == 12
    if trainer == "raw":  # the module's plateau has seen the short parent's last validation
        assert_same_bits(fork, twin)


def test_a_restart_begins_where_the_first_attempt_did_though_the_parent_has_gone_on(lab):
    train(lab, "raw", "train.length=1ep")
    lab.plan("bug", step=6)
    with pytest.raises(runner.RunFailed):
        train(lab, "raw", fork_of("last"))
    parent = train(lab, "raw")
    fork = train(lab, "raw", fork_of("last"))
    assert list(column(fork, "lr")) == [5, 6, 7, 8]
    assert_same_bits(fork, parent)


def test_a_changed_rate_goes_on_from_the_parents_moments_as_in_a_plain_loop(lab):
    train(lab, "raw")
    batches = lab.global_batches()
    fork = train(lab, "raw", fork_of(2), lr=0.003)
    net, opt, _ = build(SimpleNamespace(**DEFAULTS), 8)
    net.load_state_dict(runner.read_checkpoint("runs/run@2", "net")[1])
    opt.load_state_dict(runner.read_checkpoint("runs/run@2", "opt")[1])
    opt.param_groups[0]["lr"] = 0.003
    points = kit.Points(48)
    for step in range(3, 9):
        opt.zero_grad()
        torch.nn.functional.cross_entropy(net(points.features[batches[step]]), points.labels[batches[step]]).backward()
        opt.step()
    assert all(torch.equal(each, weights(fork)[f"net.{key}"]) for key, each in net.state_dict().items())


def cosine(peak, steps, first):
    return [1e-4 + (peak - 1e-4) * (1 + math.cos(math.pi * at / steps)) / 2 for at in range(first, steps)]


# test_forked_settings.py has many more, without a run.
SCHEDULES = [
    ("halving", "2ep", {"lr": 0.2}, [0.2 * 0.5**at for at in range(4, 8)]),
    ("halving", "2ep", {"schedule": "warm-up"}, [0.1 * 0.5**4 * share for share in (0.25, 0.5, 0.75, 1)]),
    ("halving", "2ep", {"schedule": None}, [0.1 * 0.5**4] * 4),
    ("stable", "3ep", {"schedule": "decay"}, [0.1, 0.1, 0.1, 0.075, 0.05, 0.025, 0, 0]),
    ("cosine", "3ep", {"lr": 0.02}, cosine(0.02, 12, 4)),
]


def test_the_schedule_that_main_builds_wins(lab, trainer):
    for at, (before, length, params, expected) in enumerate(SCHEDULES):
        train(lab, trainer, f"name=from-{before} train.length=1ep", schedule=before)  # once for each
        start = fork_of(4, f"runs/from-{before}", f"fork-{at}")
        fork = train(lab, trainer, f"{start} train.length={length}", **{"schedule": before} | params)
        assert rates(fork) == pytest.approx(expected, rel=1e-6), (before, length, params)


def test_a_fork_of_a_fork_goes_on_from_that_ones_rate(lab):
    train(lab, "raw", "train.length=2steps", schedule="halving")
    first = train(lab, "raw", f"{fork_of(2)} train.length=4steps", schedule="halving", lr=0.2)
    second = train(lab, "raw", f"{fork_of(4, first.dir, 'second')} train.length=6steps", schedule="halving", lr=0.8)
    assert rates(second) == pytest.approx([0.8 * 0.5**4, 0.8 * 0.5**5]) and second.parent["name"] == "fork"


def looking_ahead(run, cfg):
    import pytorch_optimizer

    net, inner, _ = build(cfg, 8)
    opt = pytorch_optimizer.Lookahead(inner, k=3)
    run.keep(net=net, opt=opt)
    for batch in run.batches(kit.Points(48)):
        run.log(lr=opt.param_groups[0]["lr"])
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def _fork_an_optimizer_around_another():
    lab = Lab(Path.cwd())
    parent = train(lab, "looking_ahead", "train.length=4steps")
    assert_same_bits(train(lab, "looking_ahead", f"{fork_of(2)} train.length=4steps"), parent)
    assert rates(train(lab, "looking_ahead", f"{fork_of(2, name='slow')} train.length=3steps", lr=0.01)) == [0.01]


@pytest.mark.soak
def test_an_optimizer_around_another_is_forked(lab):
    assert call_in_a_fork(_fork_an_optimizer_around_another).returncode == 0  # which keeps its library out of here


def test_a_checkpoint_that_is_pruned_during_the_copy_gives_way_to_the_next(lab, monkeypatch):
    parent = train(lab, "raw", "train.length=4steps")
    copy = manifests.copy

    def copy_too_late(store, manifest, *rest):
        if manifest.step == 4:
            shutil.rmtree(parent.dir / manifest.folder)
        copy(store, manifest, *rest)

    monkeypatch.setattr(manifests, "copy", copy_too_late)
    assert train(lab, "raw", f"{fork_of('last')} train.length=3steps").parent["step"] == 2


def by_the_runs_step(run, cfg):
    net, opt, _ = build(cfg, 8)
    schedule = lr_scheduler.LambdaLR(opt, lambda _: 1 / (run.step + 1))
    run.keep(schedule=schedule, net=net, opt=opt)
    for batch in run.batches(kit.Points(48)):
        run.log(lr=opt.param_groups[0]["lr"])
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        schedule.step()


def test_a_schedule_that_reads_the_step_during_set_up_is_no_change(lab):
    parent = train(lab, "by_the_runs_step")
    assert rates(train(lab, "by_the_runs_step", fork_of(6))) == rates(parent)[6:]


@pytest.mark.parametrize("trainer", RAW_IN_CI)
def test_a_layer_that_the_fork_freezes_stays_frozen(lab, trainer):
    parent = train(lab, trainer)
    start, end = weights(parent, 1), weights(train(lab, trainer, fork_of(4), frozen=True))
    assert [key for key in start if torch.equal(start[key], end[key])] == ["net.0.weight", "net.0.bias"]


def staged(run, cfg):
    net, opt, schedule = build(cfg, 8)
    run.keep(net=net, opt=opt, schedule=schedule)
    run.on_change(lambda: opt.param_groups[0].update(lr=cfg.lr))
    for batch in run.batches(kit.Points(48)):
        run.log(lr=opt.param_groups[0]["lr"])
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        schedule.step()


def test_a_forks_own_stages_count_and_unchanged_ones_undo_no_decay(lab):
    def with_stages(overrides, *stages):
        stages = [{"at": f"{at}steps", "params": {"lr": lr}} for at, lr in stages]
        return rates(lab.train(staged, overrides, params=DEFAULTS | {"schedule": "halving"}, stages=stages))

    assert with_stages(KEEP, (2, 0.8), (5, 0.16)) == [0.1, 0.05, 0.8, 0.4, 0.2, 0.16, 0.08, 0.04]
    assert with_stages(fork_of(4, name="same"), (2, 0.8), (5, 0.16)) == [0.2, 0.16, 0.08, 0.04]
    assert with_stages(fork_of(4, name="later"), (2, 0.8), (6, 0.16)) == [0.2, 0.1, 0.16, 0.08]
    assert with_stages(fork_of(6, name="other"), (2, 0.8), (5, 0.02)) == [0.02, 0.01]
    assert with_stages(fork_of(6, name="none")) == [0.1, 0.05]


def only_the_head(run, cfg):
    raw(run, SimpleNamespace(**cfg.to_dict() | {"part": "head"}))


def test_an_optimizer_that_other_code_gives_fewer_parameters_is_refused(lab):
    train(lab, "raw", "train.length=2steps")
    with pytest.raises(ConfigError, match=r"group 0 trains net\.0\.weight, net\.0\.bias only there"):
        train(lab, "only_the_head", fork_of(2))


def test_a_fork_that_does_not_fit_names_the_difference_and_keeps_its_name(lab, trainer):
    parent = train(lab, trainer)
    other = "raw" if trainer == "lightning" else "lightning"
    cases = [
        (trainer, "", {"optimizer": "SGD"}, "does not fit run 'run': it is SGD here, and was Adam there"),
        (trainer, "", {"part": "head"}, "group 0 trains net.0.weight, net.0.bias only there"),
        (trainer, "", {"width": 9}, r"(?s)does not fit run 'run'.*size mismatch for (net.)?0.weight"),
        (other, "", {}, "The model does not fit run 'run': this run keeps"),
        (trainer, "train.batch_size=6", {}, "The global batch is 6 here, and was 12 in run 'run'"),
    ]
    in_shared_code = [
        (trainer, "", {"part": "apart"}, "it has 2 parameter groups here, and had 1 there"),
        (trainer, "", {"size": 50}, "had 48 samples in run 'run', and now has 50"),
        (trainer, "train.epoch_steps=3", {}, "An epoch has 3 steps here, and had 4 in run 'run'"),
        (trainer, "train.length=1ep", {}, r"train.length is 1ep, .* forked at step 6 \(epoch 1.5\)"),
    ]
    if trainer == "raw":
        cases += in_shared_code
    for kind, overrides, params, message in cases:
        with pytest.raises(ConfigError, match=message):
            train(lab, kind, f"{fork_of(6)} {overrides}", **params)
    assert_same_bits(train(lab, trainer, fork_of(6)), parent)


@pytest.mark.parametrize("trainer", RAW_IN_CI)
def test_other_data_or_batches_go_on_from_an_epochs_end(lab, trainer, capsys):
    train(lab, trainer)
    (lab.folder / "notes-batch.jsonl").unlink()
    fork = train(lab, trainer, f"{fork_of(4)} train.batch_size=6 seed=1", size=60)
    assert fork.step == 14 and sorted(shard_kit.flat(shard_kit.steps(lab))) == list(range(60))
    printed = capsys.readouterr()
    assert "An epoch has 10 steps here, and had 4 in run 'run'" in printed.out and "warning" not in printed.err
    train(lab, trainer, f"{fork_of(6, name='inside')} seed=1")
    assert "in another order (seed: 0 -> 1)" in capsys.readouterr().err


@pytest.mark.parametrize("trainer", RAW_IN_CI)
def test_a_fork_at_its_own_length_has_nothing_to_train_until_that_is_raised(lab, trainer, capsys):
    parent = lab.train(trainer, "train.length=2ep")
    fork = lab.train(trainer, f"{fork_of('last')} train.length=2ep")
    assert "nothing left to train" in capsys.readouterr().err
    assert_same_bits(fork, parent)
    assert fork.best["value"] == column(parent, "val/loss")[8]
    assert_same_bits(lab.train(trainer, fork_of("last")), lab.undisturbed(trainer))


def worsening(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    run.validate("val", kit.Points(4), lambda batch: {"loss": torch.tensor(float(run.step))})
    for batch in run.batches(kit.Points(24)):
        run.log(seen=run.scores.get("val/loss", -1))
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_the_best_and_the_patience_start_anew_and_the_latest_scores_stay(lab):
    settings = "validate.metric=val/loss guards.patience=2 train.length=20ep"
    assert lab.train(worsening, settings).step == 6
    fork = lab.train(worsening, f"{settings} {fork_of('last')}")
    assert (fork.step, fork.best["step"], column(fork, "seen")[7]) == (12, 8, 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("init.state=all", "needs 'init.from'"),
        ("init.state=all init.from=x init.skip=[net.0.*]", "'init.skip' cannot be used with init.state=all"),
        ("init.state=all init.from=x init.into=net", "'init.into' cannot be used with init.state=all"),
        ("init.state=everything", "expected 'weights' or 'all'"),
    ],
)
def test_settings_that_make_no_sense_are_refused(lab, settings, message):
    with pytest.raises(ConfigError, match=message):
        lab.config("raw", settings)


def test_the_default_changes_no_identity(lab):
    assert not [key for key in lab.config("raw", "init.state=weights").identity if key.startswith("init")]


class Counting(IterableDataset):
    def __iter__(self):
        return iter(kit.Points(48, noisy=True))


def streamed(run, cfg):
    net, opt, _ = build(cfg, 8)
    run.keep(net=net, opt=opt)
    for batch in run.batches(Counting()):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_a_stream_goes_on_from_its_place(lab):
    parent = train(lab, "streamed")
    assert_same_bits(train(lab, "streamed", fork_of(6)), parent)


@pytest.mark.soak
def test_shards_go_on_from_their_place_at_any_batch_size(lab):
    parent = shard_kit.train(lab, overrides=KEEP)
    samples = shard_kit.flat(shard_kit.steps(lab))
    assert_same_bits(shard_kit.train(lab, overrides=fork_of(2)), parent)
    (lab.folder / "notes-batch.jsonl").unlink()
    shard_kit.train(lab, overrides=f"{fork_of(2, name='small')} train.batch_size=6 train.length=1ep")
    assert shard_kit.flat(shard_kit.steps(lab)) == samples[24:60]
    assert shard_kit.train(lab, overrides=f"{fork_of(2, name='seeded')} seed=5").state == "finished"
    with pytest.raises(ConfigError, match=r"The 3 items of runner.Shards are not the 12 of run 'run'"):
        shard_kit.train(lab, overrides=fork_of(2, name="other"), lengths=[20, 20, 20])


def weighted(run, cfg):
    net, opt, _ = build(cfg, 8)
    run.keep(net=net, opt=opt)
    sampler = WeightedRandomSampler(torch.arange(48.0) ** cfg.power, 12_000)
    for batch in run.batches(DataLoader(kit.Points(48), sampler=sampler, batch_size=12)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_a_lap_is_finished_from_the_weights_that_the_parent_drew_it_from(lab, capsys):
    parent = train(lab, "weighted", "train.length=6steps", power=1)
    assert list((parent.dir / "sampler").iterdir())
    assert_same_bits(train(lab, "weighted", f"train.length=6steps {fork_of(2)}", power=3), parent)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["once", pytest.param("always", marks=pytest.mark.soak)])
def test_frozen_weights_that_the_parent_stored_once_become_the_forks_own(lab, setting):
    parent = train(lab, "raw", "checkpoint.frozen=once", frozen=True, width=512)
    expected = weights(parent)
    assert parent.checkpoints[1].bases
    fork = train(lab, "raw", f"{fork_of(4)} checkpoint.frozen={setting}", frozen=True, width=512)
    shutil.rmtree(parent.dir)
    torch.testing.assert_close(weights(fork), expected, rtol=0, atol=0)


@pytest.mark.soak
def test_virtual_workers_keep_the_bits_at_another_worker_count(lab, trainer):
    parent = lab.train(trainer, f"{KEEP} train.virtual_workers=2")
    assert_same_bits(lab.train(trainer, f"{fork_of(6)} train.virtual_workers=2", ranks=2), parent)


@pytest.mark.soak
def test_a_sharded_parent_is_forked_sharded_or_whole_and_a_whole_one_sharded(lab, trainer):
    plain = "params.noisy=false"
    parent = lab.train(trainer, f"{plain} {KEEP} train.shard=true", ranks=2)
    assert_same_bits(lab.train(trainer, f"{plain} {fork_of(6)} train.shard=true", ranks=2), parent)
    assert_close_weights(lab.train(trainer, f"{plain} {KEEP} {fork_of(6, name='whole')}"), parent)
    again = lab.train(trainer, f"{plain} {fork_of(8, 'runs/whole', 'again')} train.shard=true", ranks=2)
    assert_close_weights(again, parent)


@pytest.mark.parametrize("name", ["raw", "lit"])
@pytest.mark.parametrize("archive", ["format-1", pytest.param("format-2", marks=pytest.mark.soak)])
def test_a_run_that_a_release_stored_is_forked_as_it_is_continued(lab, archive, name):
    sweeps.unpack(lab, archive)
    config = f"experiments/{name}/config.yaml"
    fork = runner.train(config, fork_of("last", f"runs/{name}").split())
    assert_same_bits(fork, runner.train(config))


@pytest.mark.soak
def test_a_parent_or_a_fork_may_be_in_a_bucket(lab, s3_server, monkeypatch):
    for name, value in machines.KEYS.items():
        monkeypatch.setenv(name, value)
    bucket = machines.s3(s3_server, "forks")
    parent = train(lab, "raw")
    there = train(lab, "raw", f"{fork_of(2)} storage={bucket}")
    back = train(lab, "raw", fork_of(6, machines.s3(s3_server, "forks/fork"), "back"))
    assert_same_bits(there, parent)
    assert_same_bits(back, parent)
    assert back.parent["location"] == "s3://bucket/forks/fork" and "parent" not in there.store.names("checkpoints")


def test_a_sweeps_trials_fork_from_one_parent(lab):
    parent = lab.train("raw", KEEP)
    start = {"init.from": "runs/run@6", "init.state": "all"}
    space = {"params.lr": {"grid": [0.01, 0.001]}} | {key: {"grid": [value]} for key, value in start.items()}
    sweeps.write(lab, "raw", space=space)
    sweep = sweeps.run(lab)
    same, other = (sweep.run(each["name"]) for each in sweep.trials)
    assert_same_bits(same, parent)
    assert column(other, "lr")[9] == pytest.approx(0.001 * 0.8**2) and other.parent["step"] == 6


def test_check_finds_a_misfit_and_the_short_trials_take_only_the_weights(lab, capsys):
    train(lab, "raw", "train.length=4ep")
    start = f"{fork_of(14)} train.length=4ep"
    assert check.build(lab.config(raw, start, params=DEFAULTS))["epoch_steps"] == 4
    for params, message in [({"optimizer": "SGD"}, "it is SGD here"), ({"size": 50}, "had 48 samples")]:
        with pytest.raises(ConfigError, match=message):
            check.build(lab.config(raw, start, params=DEFAULTS | params))
    assert not (lab.folder / "runs/fork").exists()
    assert runner.train(lab.config(raw, start, params=DEFAULTS), debug=True).step == 8
    assert "takes only the weights" in capsys.readouterr().out
