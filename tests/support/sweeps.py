"""Sweeps without Ray: the real controller, Tune's real searchers and schedulers, and real trials, one at a time.

Only Tune's actors are left out. The tests in test_sweep_on_ray.py have them.
"""

import contextlib
import inspect
import io
import json
import multiprocessing
import os
import signal
import tarfile
import zipfile

from harness import FORKS, LAB, ROOT
from ray import cloudpickle

import runner
from runner.common import log
from runner.config import yaml_file
from runner.lifecycle.placement import Placement
from runner.records.journal import Journal
from runner.search import load, snapshot
from runner.search.plan import Plan
from runner.sweeps import trial
from runner.sweeps.driver import SweepLaunch

FROZEN = ROOT / "tests" / "frozen"
X = {"params.x": {"uniform": [0, 1]}}


class SerialLaunch(SweepLaunch):
    def _run_trials(self, controller, tick):
        while not controller.is_over:
            tick()
            if segment := controller.next():
                outcome = trial.run(segment, Placement(), lambda _, report: controller.hear(segment.name, report))
                controller.close(segment.name, outcome)


def write(lab, config="bowl", **keys):
    keys = {"config": str(LAB / f"{config}.yaml"), "name": "sweep", "space": X} | keys
    return lab.write("sweep.yaml", yaml_file.dump(keys))


def plan(lab, overrides="", *, file="sweep.yaml", **arguments):
    with contextlib.chdir(lab.folder):
        return Plan(load.read(lab.folder / file, overrides.split(), arguments))


def run(lab, overrides="", *, retry=False, **arguments):
    with contextlib.chdir(lab.folder), log.scope():
        return SerialLaunch(plan(lab, overrides, **arguments), retry).run()


def _until_killed(lab, overrides, arguments, events, written):
    multiprocessing.set_start_method("fork", force=True)
    append = Journal.append

    def fatal(journal, event):
        last = len(journal.events) + 1 == events
        if written or not last:
            append(journal, event)
        if last:
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.append = fatal
    run(lab, overrides, **cloudpickle.loads(arguments))


def killed(lab, overrides="", *, events=None, written=True, **arguments):
    """Run it in a process that dies at a planned fault, or just after or before its journal has this many events."""
    process = FORKS.Process(target=_until_killed, args=(lab, overrides, cloudpickle.dumps(arguments), events, written))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def stored(lab):
    return runner.SweepDir.open(lab.folder / "runs" / "sweep")


def events(sweep):
    return Journal(sweep.store).events


def states(sweep):
    return [each["state"] for each in sweep.trials]


def decisions(sweep):
    """All that a restore must not change."""
    rows = [
        [each[key] for key in ("name", "state", "params", "step", "lineage")]
        + [each["best"] and [each["best"]["step"], each["best"]["value"]], sweep.run(each["name"]).metrics()]
        for each in sweep.trials
    ]
    return json.dumps([rows, sweep.best["name"]], indent=1)


def unpack(lab, name):
    with tarfile.open(FROZEN / f"{name}.tar.gz") as archive:
        # Python 3.11.4 added the filters. The stricter one refuses a job's absolute links to its data sets.
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(lab.folder)


def saved_algorithm(folder):
    """The searcher and the scheduler in a sweep's snapshot."""
    with zipfile.ZipFile(folder / "tune.zip") as archive:
        (name,) = (each for each in archive.namelist() if each.startswith("searcher-state"))
        return snapshot.loads(archive.read(name))[1]


def name_of(thing):
    named = thing if inspect.isclass(thing) or inspect.isfunction(thing) else type(thing)
    return f"{named.__module__}:{named.__qualname__}"


def our_objects(root):
    """The instances of our classes, and our functions, that a pickle of `root` holds."""
    found = {}

    class Walker(cloudpickle.CloudPickler):
        def persistent_id(self, thing):
            if name_of(thing).startswith("runner.") and not inspect.isclass(thing):
                found[id(thing)] = thing

    Walker(io.BytesIO()).dump(root)
    return list(found.values())


def listed_names():
    """Each class of ours that a snapshot may hold, with its attributes."""
    lines = [line.split() for line in (FROZEN / "pickled.txt").read_text().splitlines() if not line.startswith("#")]
    return {name: attributes for name, *attributes in lines}


def assert_only_listed_names(root):
    listed = listed_names()
    for thing in our_objects(root):
        is_tunes = any(base.__module__.startswith("ray.") for base in type(thing).__mro__)
        attributes = sorted(each for each in vars(thing) if not (is_tunes and each.startswith("_")))
        line = " ".join([name_of(thing), *attributes])
        is_listed = name_of(thing) in listed and set(attributes) <= set(listed[name_of(thing)])
        assert is_listed, f"read the top of frozen/pickled.txt. A snapshot has: {line}"
