"""Continuing the work in an archive of `tests/frozen/`, and comparing it with what its release reached.

Each archive is a project. Its `reached.json` has what the release made of the work when it continued it, and its
`make.py` shows how.
"""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import sweeps
import their_projects
import torch
from harness import wait_for, weights
from service import Client

import runner

# Another processor may round otherwise, and another machine is rightly warned of.
CLOSE = {"rtol": 1e-4, "atol": 1e-6}
OTHER_MACHINE = r"The bits will differ .*\(((device|threads|torch): [^;]*(; )?)+\)\.|torch \S+ is newer than .*"


def unpack(lab, archive):
    """Returns what the release reached."""
    sweeps.unpack(lab, archive)
    for file in lab.folder.glob("*.py"):
        sys.modules.pop(file.stem, None)  # another archive's module may have the same name
    return json.loads(Path("reached.json").read_text())


def samples():
    """The indices in each batch that the experiment has been given."""
    return [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]


def warnings_in(output):
    given = re.findall(r"^warning: (?:trial-\S+: )?(.*)", output, re.MULTILINE)
    return [each for each in given if not re.fullmatch(OTHER_MACHINE, each)]


def warnings(capfd):
    return warnings_in(capfd.readouterr().err)


def assert_close(ours, theirs):
    """For plain data. torch's own comparison takes no text."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_close(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    elif isinstance(theirs, float):
        torch.testing.assert_close(float(ours), theirs, **CLOSE)
    else:
        assert ours == theirs


def assert_reached(run, expected, state="finished"):
    assert run.state == state
    assert_close({key: each.tolist() for key, each in weights(run).items()}, expected["weights"])
    assert_close(run.metrics(), expected["history"])


def open_stored(case):
    run = runner.RunDir.open(f"runs/{case['stored']['name']}")
    assert {"name": run.name, "state": run.state, "step": run.step} == case["stored"]
    return run


def assert_continued(run, case):
    assert (run.name, run.summary()["attempts"]) == (case["stored"]["name"], case.get("attempts", 2))
    assert samples() == case["samples"]
    assert_reached(run, case)


def assert_continues(case, capfd):
    """Gives the command that made the run once more, and returns the run."""
    open_stored(case)
    config = runner.load(case["config"], case["overrides"])
    run = runner.train(config) if config.workers.most == 1 else their_projects.train_on_forks(config)
    assert warnings(capfd) == []
    assert_continued(run, case)
    return run


def standings(sweep):
    return [[each["state"], each["step"]] for each in sweep.trials]


def serve(lab, key, env=None):
    """A server on the project's records, and a client of it."""
    process = lab.start("serve", "--port=0", "--workers=1", env={"CUDA_VISIBLE_DEVICES": ""} | (env or {}))
    wait_for(lambda: "Serving" in process.output() or process.poll() is not None)
    address = re.search(r"(http\S+)/$", process.output(), re.MULTILINE)
    assert address, process.output()
    return Client(SimpleNamespace(url=address[1], ca=True, lab=lab), key)


def assert_job_reached(api, job, expected):
    result = api.ended(job)["result"]
    assert_close({key: result[key] for key in expected}, expected)
