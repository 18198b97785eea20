"""`runner compare`, `runner logs`, the parameters in `runner ls`, and shell completion."""

import json
import shutil
import subprocess
import sys

import kit
import pytest
import sweeps
from click.testing import CliRunner
from harness import column

from runner.cli import commands
from runner.records import lease, logs
from runner.records.attempts import Attempt, Failure
from runner.storage import open_store
from runner.tracking.terminal import replay


def command(*words, status=0):
    result = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def rows_of(output):
    return [line.split() for line in output.splitlines()]


def copy(lab, name, **params):
    """Of a real run, as if it had had other parameters."""
    shutil.copytree(lab.undisturbed("raw").dir, f"runs/{name}")
    store = open_store(f"runs/{name}")
    record = store.get_record("run.json")
    record["config"]["params"] |= params
    store.put_record("run.json", record)
    return store


def test_compare_shows_only_what_differs_with_each_runs_scores_and_no_secret(lab, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("DB", "pg://me:swordfish@host/a")
    first = lab.undisturbed("raw")
    odd = {"params.token": "${oc.env:MY_TOKEN}", "params.db": ["${env:DB}"], "params.tag": "a\x1b[2J\nb"}
    second = lab.train("raw", "name=b params.lr=0.010001 params.delay=0.0 train.length=1ep", **odd)
    output = command("compare", first.dir, f"file://{second.dir}")
    as_json = command("compare", first.dir, second.dir, "--json")
    compared = json.loads(as_json)
    assert compared["settings"] == {
        "params.lr": [0.01, 0.010001],
        "train.length": ["3ep", "1ep"],
        "params.token": [None, "${oc.env:MY_TOKEN}"],
        "params.db": [None, ["${env:DB}"]],
        "params.tag": [None, "a\x1b[2J\nb"],
    }
    assert compared["scores"]["val/loss"] == [column(first, "val/loss")[12], column(second, "val/loss")[4]]
    assert compared["runs"][0]["best"]["value"] == min(column(first, "val/loss").values())
    assert rows_of(output)[0] == ["run", "b"]
    assert ["params.lr", "0.01", "0.010001"] in rows_of(output)
    assert ["params.tag", "-", r"a\x1b[2J\nb"] in rows_of(output)
    assert not any(secret in output + as_json for secret in ("hunter2", "swordfish"))
    assert "two runs or more" in command("compare", first.dir, status=2)


def test_a_key_that_an_earlier_release_lacked_is_no_difference(lab):
    copy(lab, "new")
    old = copy(lab, "old")
    record = old.get_record("run.json")
    del record["config"]["validate"]["divide"]
    old.put_record("run.json", record)
    assert "Their settings are the same." in command("compare", "runs/new", "runs/old")


def test_ls_has_a_column_for_each_parameter_that_differs(lab):
    copy(lab, "a", lr=0.1, model={"lr": 0.1}, only_here=1, tag="\x1b")
    copy(lab, "b", lr=0.2, model={"lr": 0.2}, tag="b")
    header, first, second = rows_of(command("ls", "--sort", "name"))
    assert header[6:] == ["params.lr", "params.tag"]
    assert (first[-2:], second[-2:]) == (["0.1", r"\x1b"], ["0.2", "b"])
    assert rows_of(command("ls", "--where", "name=a"))[0][6:] == []
    copy(lab, "c", size=1, val_size=2, loaders=3, delay=4, noisy=False)
    assert "They differ in 3 more" in command("ls")


def talkative(run, cfg):
    run.keep(net=kit.network())
    for _ in run.batches(kit.Points(24)):
        print(f"{run.rank} is at {run.step}\x1b]0;title\x07", flush=True)
        kit.fault(run.step)


def test_logs_has_every_attempt_and_rank_in_order_with_the_error(lab):
    lab.plan("kill", step=1, rank=1)
    lab.plan("bug", step=3)
    with pytest.raises(Exception, match="a planted bug"):
        lab.train(talkative, ranks=2)
    output = command("logs", "runs/run")
    wanted = ["== Attempt 1,", "0 is at 0", "[rank 1] 1 is at 0", "== Attempt 1 ended", "== Attempt 2,", "0 is at 3"]
    places = [output.index(each) for each in [*wanted, "ValueError: a planted bug", "== Attempt 2 ended"]]
    assert places == sorted(places)
    assert "\x1b" not in output
    assert output == command("logs", f"file://{lab.folder}/runs/run", "--follow")
    own = command("logs", "runs/run", "--rank", 1)
    assert "\n1 is at 0" in own
    assert "0 is at" not in own
    assert "no rank 2" in command("logs", "runs/run", "--rank", 2, status=2)


def test_following_gives_each_line_once_across_a_restart_and_ends_with_the_command(lab):
    store = copy(lab, "run")
    shutil.rmtree("runs/run/attempts")
    followed = replay.lines("runs/run", None, follow=True)
    with lease.Lease(store).held():
        first = Attempt.begin(store, {})
        writer = logs.LogWriter(first.store, 0)
        writer.append(b"one\ntw")
        assert [next(followed), next(followed)] == ["== Attempt 1", "one"]
        writer.append(b"o\n")
        first.record_failure(Failure("hang", "Rank 0 hung.", detail="its stack"))
        second = Attempt.begin(store, {})
        assert [next(followed) for _ in range(4)] == [
            "two",
            "== Attempt 1 ended: Rank 0 hung.",
            "its stack",
            "== Attempt 2",
        ]
        for rank in (10, 2):
            logs.LogWriter(second.store, rank).append(b"last\n")
    assert list(followed) == ["[rank 2] last", "[rank 10] last"]


def test_a_sweep_gives_its_trials_logs_and_is_compared_by_its_mean(lab):
    sweeps.write(lab, trials=1, repeats=2)
    sweep = sweeps.run(lab)
    names = [each["name"] for each in sweep.trials]
    begun = [row[0] for row in rows_of(command("logs", "runs/sweep")) if row[1:3] == ["==", "Attempt"]]
    assert begun == [f"[{name}]" for name in names]
    compared = json.loads(command("compare", "runs/sweep", lab.undisturbed("raw").dir, "--json"))
    assert compared["runs"][0]["best"]["mean"] == pytest.approx(sum(each["best"]["value"] for each in sweep.trials) / 2)
    assert "seed" in rows_of(command("ls", "runs/sweep"))[0]


def completed(line):
    variables = {"_RUNNER_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    return CliRunner().invoke(commands, [], prog_name="runner", env=variables).output.split()


def test_the_shell_completes_commands_runs_and_checkpoints(lab):
    copy(lab, "run")
    copy(lab, "$(other)")
    lab.write("runs/rubbish/file", "")
    assert completed("runner pre") == ["plain,predict"]
    for line in ("runner show ", "runner logs ru", "runner rm runs/run runs/r", "runner predict runs/"):
        assert completed(line) == ["plain,runs/run"]
    assert completed("runner eval runs/run@b") == ["plain,runs/run@best"]
    assert completed("runner predict runs/run @ b") == ["plain,@best"]  # as bash cuts it
    assert completed("runner predict runs/run @")[:2] == ["plain,@best", "plain,@last"]
    assert completed("runner export runs/run@12") == ["plain,runs/run@12"]
    assert completed("runner show /else") == ["dir,/else"]
    assert completed("runner show s3://bucket/") == []


def test_completion_imports_nothing_heavy():
    code = "import sys, runner.cli; print(*{'torch', 'ray', 'numpy', 'pydantic', 'omegaconf'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []
