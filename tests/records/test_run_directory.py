"""What a run leaves behind: its identity, its best checkpoint, retention, provenance and warm starts."""

import importlib.metadata
import json
import math
import shutil
import subprocess

import kit
import pytest
import safetensors.torch
import sweeps
import torch
from harness import ROOT, column, weights

import runner
from runner.driver import actions
from runner.records import history
from runner.storage import open_store
from runner.sweeps.driver import SweepLaunch


def scripted(run, cfg):
    """Its one weight holds the epoch count, and validation scores each epoch as `cfg.scores` says."""
    net = torch.nn.Linear(1, 1, bias=False)
    run.keep(net=net)
    run.validate("val", kit.Points(4), lambda batch: {"score": float(cfg.scores[int(net.weight) - 1])})
    run.test("test", kit.Points(4), lambda batch: {"epochs": net.weight})
    for epoch in run.epochs():
        for _ in run.batches(kit.Points(24)):
            kit.fault(run.step + 1)
        net.weight.data.fill_(epoch + 1)


def train_scripted(lab, scores, overrides="", **options):
    overrides = f"train.length={len(scores)}ep validate.metric=val/score checkpoint.every=1h {overrides}"
    return lab.train(scripted, overrides, params={"scores": scores}, **options)


@pytest.mark.parametrize(
    ("scores", "mode", "epoch"),
    [
        ([1, 9, 3, 9, 2], "max", 2),
        (["nan", 5, "nan", 4, "inf"], "max", 2),
        (["nan", 5, "-inf", 4, 6], "min", 4),
    ],
)
def test_the_best_score_its_step_and_its_checkpoint_belong_together(lab, scores, mode, epoch):
    run = train_scripted(lab, scores, f"validate.mode={mode}")
    assert (run.best["step"], run.best["value"]) == (2 * epoch, scores[epoch - 1])
    assert torch.load(f"{run.best['checkpoint']}/net.pt")["weight"].item() == epoch
    assert column(run, "test/epochs") == {2 * epoch: epoch}


def test_a_run_whose_scores_are_all_nan_has_no_best_and_says_so(lab, capsys):
    run = train_scripted(lab, ["nan", "nan"])
    assert run.best is None and math.isnan(column(run, "val/score")[4])
    assert "'val/score' was never finite" in capsys.readouterr().err
    with pytest.raises(runner.ConfigError, match="none has a finite 'val/score'"):
        actions.evaluate("runs/run@best")


def test_a_metric_that_is_never_logged_is_refused_at_the_first_validation(lab):
    with pytest.raises(runner.ConfigError, match="Did you mean 'val/score'"):
        train_scripted(lab, [1, 2], "validate.metric=val/scor")


def test_retention_keeps_the_last_the_best_and_the_periodic_through_a_kill(lab):
    lab.plan("kill", step=12)
    policy = "every=1steps keep_last=3 keep_best=2 keep_every=4ep at_start=true"
    overrides = " ".join(f"checkpoint.{each}" for each in policy.split())
    run = train_scripted(lab, [1, 9, 2, 3, 8, 4, 5, 6, 7], overrides, fork=True)
    assert [each.step for each in run.checkpoints] == [0, 4, 8, 10, 16, 17, 18]
    assert len(list((run.dir / "checkpoints").iterdir())) == 7


def test_never_saves_nothing(lab):
    run = train_scripted(lab, [1, 9, 3], "checkpoint.every=never")
    assert not (run.dir / "checkpoints").exists()
    assert (run.step, run.best) == (6, {"metric": "val/score", "step": 4, "value": 9, "checkpoint": None})


def test_checkpoints_follow_the_clock_on_all_ranks(lab):
    run = lab.train(
        "raw", "checkpoint.every=0.25s checkpoint.keep_last=99 validate.every=never params.delay=0.1", ranks=2
    )
    assert len(run.checkpoints) >= 3 and run.checkpoints[-1].step == 12


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_name_reused_with_other_settings_is_refused_and_nothing_changes(lab):
    before = files(lab.train("raw").dir)
    with pytest.raises(runner.ConfigError) as error:
        lab.train("raw", "params.lr=0.5 train.clip=1 train.length=9ep workers.restarts=0")
    assert str(error.value).splitlines() == [
        "Run 'run' was started with other settings:",
        "  params.lr: 0.01 -> 0.5",
        "  train.clip: null -> 1.0",
        "Give it a new name, or branch from it with init.from=runs/run@last.",
    ]
    assert files(lab.run.dir) == before


def test_a_finished_run_says_so_and_does_nothing(lab, capsys):
    before = files(lab.train("raw").dir)
    lab.train("raw")
    lab.train("raw", "train.length=1ep")
    assert capsys.readouterr().out.count("already finished at step 12") == 2
    assert files(lab.run.dir) == before


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_fresh_deletes_nothing(lab, scheme):
    storage = f"storage={scheme}{lab.folder}/runs"
    old = lab.train("raw", storage).metrics()
    for _ in range(2):
        run = runner.train(lab.config("raw", f"params.lr=0.5 {storage}"), fresh=True)
    assert run.summary()["attempts"] == 1 and run.metrics() != old
    assert runner.RunDir.open("runs/run.old-1").metrics() == old
    assert runner.RunDir.open("runs/run.old-2").metrics() == run.metrics()


def test_a_folder_that_is_not_a_run_is_left_alone(lab):
    lab.write("runs/run/thesis.tex", "precious")
    with pytest.raises(runner.ConfigError, match="not a run"):
        lab.train("raw")
    assert list(files(lab.folder / "runs").values()) == [b"precious"]


SCRIPT = (
    "import torch, helper\ndef main(run, cfg):\n    for _ in run.batches((torch.ones(4),)):\n"
    "        print('stamp', cfg.stamp)\n"
)
CONFIG = (
    "main: train.py:main\nname: run\ntrain: {length: 1ep, batch_size: 4}\nper_machine: [params.data]\nparams:\n"
    "  stamp: ${now:%f}\n  data: ${oc.env:DATA}\n  mode: ${oc.env:MODE}\n"
)


def test_a_resume_reports_changed_code_and_environment_and_keeps_its_time(lab, monkeypatch, capsys):
    for name, text in {"train.py": SCRIPT, "helper.py": "", "config.yaml": CONFIG}.items():
        lab.write(name, text)
    for length, value in (("1ep", "a"), ("2ep", "b")):
        monkeypatch.setenv("DATA", value)
        monkeypatch.setenv("MODE", value)
        lab.write("helper.py", f"# {value}")
        runner.train("config.yaml", [f"train.length={length}"])
    output = capsys.readouterr()
    assert output.err.splitlines() == [
        "warning: Values from the environment have changed since this run last started: params.mode: a -> b.",
        "warning: The code has changed since this run last started: helper.py.",
    ]
    first, second = (line for line in output.out.splitlines() if line.startswith("stamp"))
    assert first == second
    assert second in (lab.run.dir / "attempts/0002/rank-0.log").read_text()


def test_another_experiment_with_the_same_settings_does_not_take_the_run(lab, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    for name in "ab":
        shutil.copytree(ROOT / "runner/starters/raw", lab.folder / name)
        lab.write(f"{name}/sweep.yaml", "config: config.yaml\nrepeats: 2\nspace: {params.lr: {grid: [0.1]}}")
    lab.write("b/train.py", (lab.folder / "a/train.py").read_text() + "# another\n")
    for command, file in ((runner.train, "config.yaml"), (runner.sweep, "sweep.yaml")):
        command(f"a/{file}", ["train.length=1ep"])
        with pytest.raises(runner.ConfigError, match=r"belongs to a/config\.yaml, .* other code: train\.py"):
            command(f"b/{file}", ["train.length=1ep"])
    shutil.rmtree("a")  # b may now be a, moved and edited
    assert runner.train("b/config.yaml", ["train.length=2ep"]).summary()["attempts"] == 2


def test_provenance_holds_the_commit_the_diff_the_packages_and_the_hardware(lab):
    def git(*words):
        return subprocess.check_output(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words], text=True
        )

    lab.write("code.txt", "before\n")
    git("init", "-q"), git("add", "code.txt"), git("commit", "-qm", "Start")
    lab.write("code.txt", "after\n")
    attempt = train_scripted(lab, [1]).dir / "attempts" / "0001"
    record = json.loads((attempt / "attempt.json").read_text())
    assert (record["commit"], record["packages"]["torch"]) == (
        git("rev-parse", "HEAD").strip(),
        importlib.metadata.version("torch"),
    )
    assert "+after" in (attempt / "changes.diff").read_text()
    assert json.loads((attempt / "hardware.json").read_text())["threads"] == 1


def test_every_record_has_a_format_and_a_newer_one_is_refused(lab):
    run = lab.train("raw")
    records = [json.loads(file.read_text()) for file in run.dir.rglob("*.json")]
    records += [json.loads(file.read_text().splitlines()[0]) for file in run.dir.rglob("*.jsonl")]
    assert len(records) > 8 and {record["format"] for record in records} == {1}
    manifest = run.dir / run.checkpoints[-1].folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(runner.ConfigError, match="Upgrade runner"):
        lab.train("raw", "train.length=4ep")
    assert manifest.exists()


def test_history_hides_steps_that_a_later_attempt_did_again(tmp_path):
    store = open_store(tmp_path)
    writers = {}
    for attempt, start, steps in [(1, None, range(1, 9)), (2, 6, range(7, 10)), (3, 4, range(5, 7))]:
        writers[attempt] = writer = history.Writer(store, attempt, start)
        for step in steps:
            writer.add(step, {"by": attempt})
        writer.flush()
    writers[1].add(6, {"by": "a leftover worker"})
    writers[1].flush()
    assert [row["by"] for row in history.read(store)] == [1, 1, 1, 1, 3, 3]


def wider_head(run, cfg):
    net = kit.network()
    net[-1] = torch.nn.Linear(16, 5)
    run.keep(net=net, extra=torch.nn.Linear(1, 1))
    kit.note("first weight", net[0].weight.sum().item())
    for _ in run.batches(kit.Points(24)):
        net[0].weight.data.add_(1)


def test_a_warm_start_takes_what_matches_and_reports_the_rest(lab, capsys):
    source = lab.train("raw", "name=source params.noisy=false")
    options = "init.from=runs/source@last init.skip=[net.2.b*] checkpoint.at_start=true"
    theirs, ours = weights(source), weights(lab.train(wider_head, options), 0)
    assert [key for key in theirs if torch.equal(theirs[key], ours[key])] == [
        "net.0.weight",
        "net.0.bias",
        "net.2.weight",
    ]
    assert lab.notes("first weight") == [theirs["net.0.weight"].sum().item()]
    report = capsys.readouterr().out
    for line in (
        "net.2.bias: init.skip",
        "net.4.weight: shape (2, 16) there, (5, 16) here",
        "extra.bias: not in the source",
    ):
        assert f"skipped {line}" in report
    (source.dir / "run.json").unlink()  # a resume does not need the source
    assert lab.train(wider_head, f"{options} train.length=3ep").step == 6


def test_a_warm_start_reads_a_file_of_one_modules_weights(lab, trainer):
    net = kit.network()
    safetensors.torch.save_file(
        {("net." * (trainer == "lightning")) + key: value for key, value in net.state_dict().items()},
        "w.safetensors",
    )
    run = lab.train(trainer, "params.noisy=false init.from=w.safetensors init.match=exact checkpoint.at_start=true")
    assert torch.equal(weights(run, 0)["net.4.weight"], net[4].weight)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("init.from=runs/sorce", "Did you mean 'runs/source'"),
        ("init.from=runs/source@5", "no checkpoint @5. It has @best, @last"),
        ("init.from=runs/source init.match=exact", "does not match exactly"),
        ("init.from=runs/source init.skip=*", "no tensor whose name and shape match"),
        ("init.from=missing.pt", "no file missing.pt"),
        ("init.from=config.yaml", "cannot read weights"),
    ],
)
def test_a_bad_warm_start_is_refused(lab, overrides, message):
    lab.train("raw", "name=source params.noisy=false")
    with pytest.raises(runner.ConfigError, match=message):
        lab.train(wider_head, overrides)
