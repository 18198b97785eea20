"""What is said of a run that hangs begins with the user's own line, in whichever process or thread that is."""

import re
import time
import traceback

import pytest
from harness import LAB, assert_same_run, wait_for

from runner.driver import actions
from runner.records.attempts import Attempt
from runner.service.jobs import activity
from runner.service.store.paths import STACK
from runner.storage import open_store
from runner.watchdog import places

SOAK = pytest.mark.soak


@pytest.fixture(autouse=True)
def soon_stuck(monkeypatch):
    monkeypatch.setattr(activity, "STUCK_SECONDS", 1.0)


def stuck_in(lab, function):
    """The lines of the message, once it shows the function."""
    wait_for(lambda: lab.notes("batch"))
    return wait_for(lambda: f" in {function}\n" in (now := activity.doing(lab.run, "")) and now, 60).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "where", "thread", "caller"),
    [
        ("params.form=indexed", "sample", "Loader process", "__getitem__"),
        ("params.form=shards", "read", "Thread runner-shards", "read"),
        pytest.param("params.form=indexed", "collate", "Loader process", "collate", marks=SOAK),
        pytest.param("params.form=stream", "sample", "Loader process", "__iter__", marks=SOAK),
        pytest.param("params.form=shards", "sample", "Loader process", "decode", marks=SOAK),
        pytest.param("params.start=spawn", "sample", "Loader process", "__getitem__", marks=SOAK),
        pytest.param("params.start=forkserver", "sample", "Loader process", "__getitem__", marks=SOAK),
    ],
)
def test_a_wait_for_data_is_shown_at_the_line_that_loads_it_and_asking_does_no_harm(
    lab, overrides, where, thread, caller
):
    lab.plan("pause", step=84, where=where)
    driver = lab.start("train", LAB / "loading.yaml", overrides)
    first, place, source, title, *calls = stuck_in(lab, "_pause")
    assert first.startswith("Rank 0 has made no progress") and "'loading data'" in first
    assert re.fullmatch(rf"{LAB}/kit.py:\d+ in _pause", place) and source == calls[-1]
    assert title.startswith(thread) and any(line.endswith(f", in {caller}") for line in calls)
    everything = actions.stacks(lab.run)[0]
    assert everything.startswith(f"{LAB}/kit.py") and "in run_attempt" in everything
    assert everything.count("Loader process") == thread.count("Loader process")  # the idle ones are left out
    (lab.folder / "paused").unlink()
    assert driver.wait(60) == 0 and lab.run.summary()["attempts"] == 1


@pytest.mark.slow
def test_a_stuck_step_is_not_blamed_on_a_loader_process_that_is_at_work_meanwhile(lab):
    lab.plan("sleep", step=84, where="sample")
    lab.plan("pause", step=6)
    lab.start("train", LAB / "loading.yaml")
    first, place, _, title, *_ = stuck_in(lab, "_pause")
    assert "'step' after step 5" in first and place.endswith(" in _pause") and title.startswith("Thread MainThread")
    assert "Loader process" in actions.stacks(lab.run)[0]


@pytest.mark.slow
def test_a_hang_names_the_line_of_a_loader_process_that_holds_its_gil(lab):
    lab.plan("gil", step=84, where="sample")
    run = lab.train("loading", "guards.hang=1.5s")
    failure = Attempt(run.store, 1).failure
    assert re.search(rf"after step \d, at {LAB}/kit.py:\d+ in _hold_the_gil\. ", failure.message)
    place, source, title, *_ = failure.detail.splitlines()
    assert place in failure.message and "libc.pthread_mutex_lock" in source and title.startswith("Loader process")
    assert_same_run(run, lab.twin().train("loading"))


def descend(depth):
    return ascend(depth) if depth else "".join(traceback.format_stack())


def ascend(depth):
    return descend(depth - 1)


def test_a_long_call_of_a_job_is_shown_with_the_users_line_first_and_its_innermost_frames(tmp_path):
    library = '  File "/venv/lib/site-packages/torch/a.py", line 1, in innermost\n    wait()\n'
    job = open_store(tmp_path)
    job.put_record(STACK, {"stack": descend(100) + library, "since": time.time() - 30})
    message = activity.calling(job, "")
    first, place, source, *_, innermost, _ = message.splitlines()
    assert first.startswith("It has been in one call") and re.fullmatch(rf"{__file__}:\d+ in descend", place)
    assert "format_stack()" in source and innermost.endswith("in innermost") and len(message) < 4100
    assert places.users_place(message) == place
