"""`runner rm`: what it removes, what it refuses, and what a kill leaves."""

import itertools
import os
import shutil

import pytest
import sweeps
from click.testing import CliRunner
from harness import assert_same_run

import runner
from runner.cli import commands
from runner.common.errors import ConfigError
from runner.records import lease, manifests
from runner.records.predictions import PredictionDir
from runner.storage import LocalStore, open_store


def rm(*words, answer=None, status=0):
    result = CliRunner().invoke(commands, ["rm", *map(str, words)], input=answer, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(lab):
    shutil.copytree(lab.undisturbed("raw").dir, "runs/run")
    return lab.run


@pytest.fixture
def sweep(lab):
    sweeps.write(lab, trials=2)
    return sweeps.run(lab)


def test_it_asks_first_and_only_a_yes_removes(lab, run):
    shutil.copytree("runs/run", "runs/run2")
    lab.write("runs/run/.hidden", "")
    before = contents(lab.folder)
    for answer in ("n\n", "\n", ""):
        output = rm("runs/run", answer=answer, status=1)
        assert "runs/run: finished at step 12" in output
        assert "Nothing was removed" in output
    assert contents(lab.folder) == before
    assert "Removed runs/run." in rm("runs/run", "runs/run/", answer="y\n")
    assert os.listdir("runs") == ["run2"]


def test_anything_that_is_not_a_run_is_refused_and_then_nothing_is_removed(lab, run, monkeypatch):
    lab.write("sacred/run.json", '{"status": "COMPLETED"}')
    lab.write("other/sweep.json", '{"format": 1}')
    os.symlink(run.dir, "latest")
    before = contents(lab.folder)
    for word in (
        "runs",
        ".",
        "missing",
        "runs/run@best",
        "runs/run/checkpoints",
        "runs/run/run.json",
        "sacred",
        "other",
    ):
        assert "is not a run directory" in rm("runs/run", word, "--yes", status=2)
    for word in ("latest", "latest/", f"file://{lab.folder}/latest"):
        assert "is a link to" in rm(word, "--yes", status=2)
    monkeypatch.chdir(run.dir)
    assert "empty word" in rm("", "--yes", status=2)
    assert contents(lab.folder) == before
    shutil.copytree(lab.undisturbed("raw").dir, "mine/inner")
    assert "holds another run, mine/inner" in rm(run.dir, "--yes", status=2)


def test_predictions_inside_a_run_are_named_in_the_question_and_refused_while_they_are_made(lab, run):
    folder = PredictionDir(run.store.child("out"))
    folder.begin({})
    assert "the predictions in runs/run/out" in rm("runs/run", answer="n\n", status=1)
    with lease.Lease(folder.work).held():
        assert "is predicting into runs/run/out" in rm("runs/run", "--yes", status=2)
    rm("runs/run", "--yes")
    assert os.listdir("runs") == []


def test_a_live_run_is_refused_even_if_it_starts_while_the_question_waits(lab, run, monkeypatch):
    before = contents(run.dir)
    held = lease.Lease(run.store).held()
    monkeypatch.setattr("click.confirm", lambda question: bool(held.__enter__()))
    assert "runner stop runs/run" in rm("runs/run", status=2)
    assert "runner stop runs/run" in rm("runs/run", "--checkpoints", "--yes", status=2)
    held.__exit__(None, None, None)
    assert contents(run.dir) == before


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.parametrize("options", [[], ["--checkpoints"]])
@pytest.mark.parametrize("linked", ["checkpoints", "checkpoints/step-*", "attempts", "run.json", "claims"])
def test_no_link_is_followed_out_of_the_run(lab, run, linked, options, prefix):
    outside = lab.folder / "outside"
    lab.write("outside/data/keep.txt", "precious")
    (run.dir / "claims").mkdir(exist_ok=True)
    (run.dir / "data").symlink_to(outside / "data")
    (run.dir / "checkpoints" / "dangling").symlink_to(outside / "missing")
    inside = max(run.dir.glob(linked))
    inside.symlink_to(inside.rename(outside / "moved"))
    before = contents(outside)
    rm(f"{prefix}{run.dir}", "--yes", *options, status=2 if linked == "claims" else 0)
    assert contents(outside) == before
    if linked != "claims":
        assert not os.path.lexists(run.dir / "checkpoints" if options else run.dir)


def test_without_its_checkpoints_a_run_keeps_its_history(lab, run):
    history, best = run.metrics(), run.best
    assert "the checkpoints of runs/run" in rm("runs/run", "--checkpoints", "--yes")
    assert not lab.run.checkpoints
    assert (lab.run.state, lab.run.metrics(), lab.run.best) == ("finished", history, best | {"checkpoint": None})


def test_an_unfinished_run_without_its_checkpoints_trains_again_from_its_beginning(lab):
    lab.plan("bug", step=7)
    with pytest.raises(runner.RunFailed):
        lab.train("raw")
    assert "would train again from its beginning" in rm("runs/run", "--checkpoints", answer="y\n")
    assert_same_run(lab.train("raw"), lab.undisturbed("raw"))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("options", [[], ["--checkpoints"]])
def test_a_kill_at_any_deletion_leaves_a_whole_run_or_none_and_rm_goes_on(lab, run, monkeypatch, options):
    remove = LocalStore._remove
    whole = contents(run.dir)
    for fatal in itertools.count():
        calls = itertools.count()

        def dying(store, name, is_object, calls=calls, fatal=fatal):
            if not is_object:  # which the lease's own files are
                assert lease.holder(run.store)
                if next(calls) == fatal:
                    raise Killed
            remove(store, name, is_object)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "_remove", dying)
            try:
                rm("runs/run", "--yes", *options)
                break
            except Killed:
                pass
        if options:
            assert not any(manifests.damage(run.store, each) for each in lab.run.checkpoints)
        elif runner.RunDir(open_store("runs/run")).exists:
            assert contents(run.dir).items() >= whole.items()
        elif os.listdir("runs/run") != ["claims"]:
            with pytest.raises(ConfigError, match="half removed"):
                lab.train("raw")
            with pytest.raises(ConfigError, match="half removed"):
                runner.RunDir.open("runs/run")
        rm("runs/run", "--yes", *options)
        assert not os.path.exists("runs/run/checkpoints" if options else "runs/run")
        shutil.copytree(lab.undisturbed("raw").dir, "runs/run", dirs_exist_ok=True)
    assert fatal >= 2


def test_a_sweep_goes_whole_and_a_trial_gives_up_only_its_checkpoints(lab, sweep):
    first, second = (sweep.dir / each["name"] for each in sweep.trials)
    assert "is a trial" in rm(first, "--yes", status=2)
    with lease.Lease(sweep.store).held():
        assert "runner stop runs/sweep" in rm(first, "--checkpoints", "--yes", status=2)
    rm(first, "--checkpoints", "--yes")
    assert [each["best"]["checkpoint"] is None for each in sweep.trials] == [True, False]
    second.symlink_to(second.rename(lab.folder / "outside"))
    before = contents(lab.folder / "outside")
    rm("runs/sweep", "--checkpoints", "--yes")
    assert sweeps.states(sweeps.run(lab, "trials=3")) == ["finished"] * 3
    shutil.copytree(first, "runs/sweep/mine")
    assert "holds another run, runs/sweep/mine" in rm("runs/sweep", "--yes", status=2)
    shutil.rmtree("runs/sweep/mine")
    assert "a finished sweep" in rm("runs/sweep", answer="y\n")
    assert os.listdir("runs") == []
    assert contents(lab.folder / "outside") == before
