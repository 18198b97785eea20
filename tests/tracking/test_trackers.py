"""W&B, through its real client, and TensorBoard."""

import contextlib
import itertools
import json
import shutil
import signal
import struct

import fake_wandb
import machines
import numpy as np
import psutil
import pytest
import sweeps
import torch
from harness import LAB, wait_for
from lit import Data, Model
from tracked_runs import stored_run, values

import runner
from runner.common.log import scope
from runner.config.schema import Log
from runner.driver.trackers import TrackerProcess
from runner.records.attempts import Attempt
from runner.storage import open_store

ONLINE = "log.wandb.project=tests"
OFFLINE = "log.wandb.mode=offline"


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = fake_wandb.Server()
    for name, value in (server.env | {"HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    yield server
    server.answering.set()
    server.shutdown()


@pytest.mark.slow
@pytest.mark.soak_with(trainer="raw")
def test_one_wandb_run_has_each_step_once_through_a_dead_worker_and_a_dead_command(lab, server, trainer):
    options = (
        f"{ONLINE} log.wandb.tags=[a,b] log.wandb.artifact=true log.every=1steps checkpoint.every=5steps "
        f"params.delay=0.3"
    )
    lab.plan("kill", step=4, rank=1)
    lab.plan("bug", step=10)
    with pytest.raises(runner.RunFailed):
        lab.train(trainer, options, ranks=2)
    ((name, mirrored),) = server.runs.items()
    assert (mirrored["exit"], mirrored["summary"]["state"]) == (1, "failed")
    run = lab.train(trainer, options, ranks=2)
    assert list(server.runs) == [name] and values(mirrored["rows"]) == values(run.metrics())
    assert (mirrored["exit"], mirrored["displayName"], mirrored["project"], mirrored["tags"]) == (
        0,
        "run",
        "tests",
        ["a", "b"],
    )
    assert (mirrored["summary"]["best/val/loss"], mirrored["summary"]["best/step"]) == (
        run.best["value"],
        run.best["step"],
    )
    config = json.loads(mirrored["config"])
    assert config["params"]["value"]["lr"] == 0.01 and any(
        each.get("1") == "step" for each in config["_wandb"]["value"]["m"]
    )
    assert (
        server.artifacts[0]["committed"]
        and json.loads(server.uploads["artifact/manifest.json"])["step"] == run.best["step"]
    )
    assert not [
        file for file in lab.folder.rglob("*") if file.is_file() and fake_wandb.KEY.encode() in file.read_bytes()
    ]


@pytest.mark.slow
def test_a_killed_commands_run_is_closed_as_killed_and_then_goes_on(lab, server):
    command = ["train", LAB / "raw.yaml", ONLINE, "log.every=1steps", "checkpoint.every=1ep"]
    lab.plan("pause", step=7)
    driver = lab.start(*command)
    wait_for((lab.folder / "paused").exists)
    driver.kill()
    wait_for(lambda: not lab.processes())
    (mirrored,) = server.runs.values()
    assert (mirrored["exit"], mirrored["summary"]["state"]) == (255, "stopped")
    assert fake_wandb.KEY not in (output := lab.command(*command)) and f"W&B: {server.url}/team/tests/runs/" in output
    assert values(mirrored["rows"]) == values(lab.run.metrics()) and mirrored["exit"] == 0


def test_an_offline_run_is_whole_after_two_restarts_and_syncs_once(lab, server):
    for step in (3, 9):
        lab.plan("bug", step=step)
        with pytest.raises(runner.RunFailed):
            lab.train("raw", f"{OFFLINE} log.every=1steps checkpoint.every=1ep")
    run = lab.train("raw", f"{OFFLINE} log.every=1steps checkpoint.every=1ep")
    record, rows, status = fake_wandb.offline(run)
    assert values(rows) == values(run.metrics()) and status == 0 and not server.runs
    assert f"sent {len(rows)} new rows" in lab.command("sync", "runs/run") and "sent 0 new rows" in lab.command(
        "sync", "runs/run"
    )
    synced = server.runs[record.run_id]["rows"]
    assert values(synced) == values(run.metrics())
    times = [row["_timestamp"] for row in synced]
    assert times == sorted(times) == [row["_timestamp"] for row in rows]
    assert all(row["_timestamp"] > Attempt(run.store, row["runner/attempt"]).record["started"] for row in synced)
    assert times[-1] < run.status["time"]


def test_a_slow_server_gets_every_row_of_every_trial_in_the_sweeps_group(lab, server):
    server.delay = 0.2
    sweeps.write(
        lab,
        space={"params.x": {"grid": [0.5, 0.4, 0.9, 1.0, 0.3]}},
        scheduler="asha",
        overrides={"train.length": "5ep"},
    )
    lab.plan("bug", step=6, where="trial-0004")
    sweep = sweeps.run(lab, ONLINE)
    mirrored = sorted(server.runs.values(), key=lambda each: each["displayName"])
    assert [(each["summary"]["state"], each["exit"]) for each in mirrored] == [("finished", 0)] * 2 + [
        ("pruned", 0)
    ] * 2 + [("failed", 1)]
    for trial, each in zip(sweep.trials, mirrored, strict=True):
        assert (each["groupName"], each["displayName"]) == ("sweep", f"sweep/{trial['name']}")
        assert values(each["rows"]) == values(sweep.run(trial["name"]).metrics())


@pytest.mark.slow
def test_a_server_that_stops_answering_costs_one_warning_and_sync_fills_the_gap(lab, server):
    lab.plan("pause", step=6)
    driver = lab.start("train", LAB / "raw.yaml", ONLINE, env={"WANDB_INIT_TIMEOUT": "5"})
    wait_for(lambda: any(each["rows"] for each in server.runs.values()))
    server.answering.clear()
    wait_for((lab.folder / "paused").exists)
    (lab.folder / "paused").unlink()
    assert driver.wait(60) == 0 and driver.output().count("warning") == 1 and "runner sync runs/run" in driver.output()
    assert lab.processes() == []
    (mirrored,) = server.runs.values()
    assert len(values(mirrored["rows"])) < len(values(lab.run.metrics()))
    server.answering.set()
    lab.command("sync", "runs/run")
    assert values(mirrored["rows"]) == values(lab.run.metrics()) and mirrored["exit"] == 0


@pytest.mark.parametrize("lack", ["key", "network"])
def test_with_no_key_or_no_network_it_warns_once_and_keeps_an_offline_run(lab, server, monkeypatch, capsys, lack):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "2")
    monkeypatch.delenv("WANDB_API_KEY") if lack == "key" else monkeypatch.setenv(
        "WANDB_BASE_URL", f"http://127.0.0.1:{machines.free_port()}"
    )
    run = lab.train("raw", ONLINE)
    assert capsys.readouterr().err.count("warning: W&B is not being updated") == 1
    assert values(fake_wandb.offline(run)[1]) == values(run.metrics())
    if lack == "key":
        output = lab.command("sync", "runs/run", status=1)
        assert "Cannot sync run to W&B" in output and "Traceback" not in output
        output = lab.command("sync", "runs/run", status=2, env={"WANDB_BASE_URL": "nowhere"})
        assert "W&B refuses WANDB_BASE_URL" in output and "Traceback" not in output


def written_for_wandb(run, cfg):
    import wandb

    class Logging(Model):
        def on_train_start(self):
            self.logger.watch(self, log_freq=4)
            self.logger.experiment.config.update({"note": 1}, allow_val_change=True)

        def on_train_epoch_end(self):
            pixels = np.zeros((4, 4, 3), np.uint8)
            self.logger.experiment.log({"one": wandb.Image(pixels, caption="a"), "many": [wandb.Image(pixels)] * 2})
            self.logger.experiment.log(
                {
                    "spread": wandb.Histogram([1, 2, 3]),
                    "fine": runner.Histogram(torch.rand(9), bins=1000),
                    "table": wandb.Table(["a"], [[1]]),
                }
            )
            self.logger.experiment.log(data={"array": np.array(self.logger.experiment.config.note)})
            self.logger.log_image("mine", [torch.ones(3, 4, 4)])
            run.log(film=runner.Video(torch.rand(2, 3, 4, 4)))

    run.fit(Logging(False, "SGD", 0.1, False, 0, None, []), Data(48, 4, False, 0))


def events(file):
    from tensorboardX.proto.event_pb2 import Event

    data = file.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_pictures_video_histograms_and_gradients_reach_both_mirrors(lab):
    run = lab.train(written_for_wandb, f"{OFFLINE} log.tensorboard=true train.length=1ep")
    rows = fake_wandb.offline(run)[1]
    kinds = {key: value["_type"] for row in rows for key, value in row.items() if isinstance(value, dict)}
    expected = dict.fromkeys(["one", "many/0", "many/1", "mine"], "image-file") | {
        "film": "video-file",
        "table": "html-file",
    }
    expected |= dict.fromkeys(["spread", "fine", "gradients/net.0.weight", "parameters/net.0.bias"], "histogram")
    assert expected.items() <= kinds.items()
    assert len(list(run.dir.glob("wandb/*/files/media/*/**/*.*"))) >= 4
    (file,) = run.dir.glob("tensorboard/events.*")
    shown = [
        (event.step, value.tag, value.WhichOneof("value"), value.simple_value)
        for event in events(file)
        for value in event.summary.value
    ]
    assert {("one", "image"), ("film", "image"), ("spread", "histo"), ("table/text_summary", "tensor")} <= {
        each[1:3] for each in shown
    }
    numbers = sorted((step, tag, value) for step, tag, kind, value in shown if kind == "simple_value")
    assert numbers == [(step, key, pytest.approx(value)) for step, key, value in values(run.metrics())]


def test_watching_gradients_changes_no_bit(lab, trainer):
    watched, plain = lab.train(trainer, "log.watch=5steps"), lab.twin().train(trainer)
    assert values(watched.metrics()) == values(plain.metrics())
    assert [row["step"] for row in watched.metrics() if "gradients/net.0.weight" in row] == [5, 10]


@pytest.mark.slow
def test_while_a_run_goes_on_its_offline_file_is_in_its_directory_and_an_outage_is_said(lab, server):
    for each, option in ((lab, OFFLINE), (twin := lab.twin(), ONLINE)):
        each.plan("pause", step=6)
        driver = each.start("train", LAB / "raw.yaml", option, env={"WANDB_INIT_TIMEOUT": "2"})
    wait_for(lambda: list(lab.folder.glob("runs/run/wandb/*/*.wandb")) and "W&B: http" in driver.output())
    server.answering.clear()
    wait_for(lambda: "W&B is not being updated" in driver.output())
    assert (twin.folder / "paused").exists()


def tracker_process(unlike=()):
    def find():
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if "runner.tracking.trackers.process" in " ".join(child.cmdline()) and child not in unlike:
                    return child

    return wait_for(find)


@pytest.mark.slow
def test_a_tracker_process_outlives_a_jobs_signals_and_is_replaced_with_no_row_lost_or_doubled(
    lab, server, capsys, monkeypatch
):
    run, writer = stored_run(lab, f"{ONLINE} log.tensorboard=true", "abc")
    log = lab.config("raw", f"{ONLINE} log.tensorboard=true").log

    def store(step):
        writer.add(step, {"x": step})
        writer.flush()

    with scope(), TrackerProcess(log, run.store).running() as trackers:
        trackers.follow(run.store)
        store(1)
        wait_for(lambda: "abc" in server.runs and server.runs["abc"]["rows"])
        first = tracker_process()
        (service,) = first.children()
        for process, number in itertools.product((first, service), (signal.SIGHUP, signal.SIGUSR1)):
            process.send_signal(number)
        store(2)
        wait_for(lambda: len(server.runs["abc"]["rows"]) == 2)
        assert "warning" not in capsys.readouterr().err and service.status() != psutil.STATUS_ZOMBIE
        first.kill()
        store(3)
        second = tracker_process(unlike=[first])
        wait_for(lambda: len(server.runs["abc"]["rows"]) == 3)
        second.children()[0].kill()
        store(4)
    warnings = capsys.readouterr().err
    assert "The tracker process died (Killed), and a new one takes over" in warnings
    assert "W&B's own process had ended" in warnings
    assert values(server.runs["abc"]["rows"]) == values(run.metrics()) and server.runs["abc"]["exit"] is not None
    (file,) = run.dir.glob("tensorboard/events.*")
    assert [event.step for event in events(file) for value in event.summary.value if value.tag == "x"] == [1, 2, 3, 4]


def test_a_tracker_process_that_keeps_dying_is_given_up(lab, capsys):
    store, dead = open_store(lab.folder / "runs/run"), []
    with scope(), TrackerProcess(Log(tensorboard=True), store).running() as trackers:
        trackers.follow(store)
        for _ in range(4):
            dead.append(tracker_process(unlike=dead))
            dead[-1].kill()
    warnings = capsys.readouterr().err
    assert warnings.count("a new one takes over") == 3 and "keeps dying (Killed), and is not started again" in warnings


def test_a_run_whose_directory_is_deleted_is_closed_in_wandb_and_not_made_again(lab, server):
    run, _ = stored_run(lab, f"{ONLINE} log.tensorboard=true", "abc")
    log = lab.config("raw", f"{ONLINE} log.tensorboard=true").log
    with TrackerProcess(log, run.store).running() as trackers:
        trackers.follow(run.store)
        wait_for((run.dir / "mirror/wandb.json").exists)
        shutil.rmtree(run.dir)
    assert server.runs["abc"]["exit"] == 1 and not run.dir.exists()
