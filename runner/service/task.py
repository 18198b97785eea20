"""The process of one job: `python -m runner.service.task FOLDER LAUNCH`. It outlives the server that started it.

Through the job's folder it takes its order and a request to cancel, and gives its log and its outcome.
"""

import contextlib
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import psutil

from runner.common import secrets
from runner.common.errors import ConfigError, RunnerError
from runner.common.format import plural
from runner.common.masking import MaskedStream, masked
from runner.driver import actions, supervisor
from runner.driver.supervisor import Supervisor
from runner.driver.train import train_under
from runner.lifecycle import recall
from runner.records.lease import Lease
from runner.records.run import RunDir
from runner.records.sweep import COMMAND, SweepDir, open_any
from runner.service.store.paths import GRACE_MINUTES, LOG, ORDER, OUTPUT, STACK, STOPPED
from runner.storage import Store, open_store
from runner.watchdog import loaders, places

Order = dict[str, Any]
Outcome = dict[str, Any]
_LOADER_SECONDS = 15.0  # a little before the job's message shows a stack


def main(folder: Path, launch: str) -> int:
    store = open_store(folder)
    with (folder / LOG).open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    # Clients read this log, and the job has the server's whole environment.
    secrets.note_variables(os.environ)
    sys.stdout = MaskedStream(sys.stdout)
    sys.stderr = MaskedStream(sys.stderr)
    order = store.get_record(ORDER) or {}
    trains = order["action"] in ("train", "resume") and "automl" not in order  # a sweep's trials run on Ray
    with supervisor.start() if trains else contextlib.nullcontext() as parent:
        return _work(folder, launch, order, parent)


def _work(folder: Path, launch: str, order: Order, parent: Supervisor | None) -> int:
    store = open_store(folder)
    # A server that was killed while it started us may have started another since.
    with contextlib.suppress(ConfigError), Lease(store).held():
        threading.Thread(target=_heed, args=(store, f"cancel-{launch}"), daemon=True).start()
        if parent is None and "automl" not in order:
            threading.Thread(target=_note_stacks, args=(store,), daemon=True).start()
        outcome = _outcome(folder, order, parent)
        outcome["message"] = masked(outcome["message"])
        print(outcome["message"], flush=True)
        store.put_record(f"outcome-{launch}.json", outcome)
        return int(outcome["status"] != "Done")
    return 1


def _heed(store: Store, name: str) -> None:
    while store.get(name) is None:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)  # training saves first
    time.sleep(60 * GRACE_MINUTES)
    os.kill(os.getpid(), signal.SIGKILL)


def _note_stacks(store: Store) -> None:
    """For an action that no watchdog watches."""
    noted: dict[str, Any] = {"stack": ""}
    while frame := sys._current_frames().get(threading.main_thread().ident or 0):  # noqa: SLF001
        stack = "".join(traceback.format_stack(frame))
        if stack != noted["stack"]:
            noted = {"stack": stack, "since": time.time()}
            store.put_record(STACK, noted, durable=False)
        elif "loaders" not in noted and time.time() - noted["since"] > _LOADER_SECONDS:
            is_waiting = places.waits_for_a_loader(stack)
            noted["loaders"] = loaders.busy_stacks(psutil.Process(), insist=True) if is_waiting else []
            store.put_record(STACK, noted, durable=False)
        time.sleep(0.5)


def _outcome(folder: Path, order: Order, parent: Supervisor | None) -> Outcome:
    output = folder / OUTPUT
    output.mkdir(exist_ok=True)
    for name, target in order.get("links", {}).items():
        (folder / "data").mkdir(exist_ok=True)
        link = folder / "data" / name
        if link.is_symlink():  # an earlier launch's, which is wrong if the storage has moved since
            link.unlink()
        with contextlib.suppress(FileExistsError):  # a copy of the storage may have the files in the link's place
            link.symlink_to(target)
    try:
        return {"status": "Done"} | _act(order, output, parent)
    except SystemExit as error:
        return {"status": "Error", "message": error.code if isinstance(error.code, str) else STOPPED}
    except RunnerError as error:
        return {"status": "Error", "message": str(error)}
    except Exception:
        return {"status": "Error", "message": traceback.format_exc(limit=-3)}


def _act(order: Order, output: Path, parent: Supervisor | None) -> Outcome:
    if "automl" in order:
        return _search(order)
    if order["action"] == "train":
        return _ended(train_under(parent, order["config"], order["overrides"]))
    if order["action"] == "resume":
        return _resume(order, parent)
    action = {"evaluate": _evaluate, "export": _export, "inference": _infer}[order["action"]]
    return action(order, output)


def _search(order: Order) -> Outcome:
    """One trial at a time, since the queue has given the job the workers of one."""
    from runner.search.hyperband import HyperBand
    from runner.sweeps.driver import sweep

    search = order["automl"]
    overrides = dict(order["overrides"])
    name = overrides.pop("name")
    earlier = SweepDir(open_store(overrides["storage"]).child(name))
    is_hyperband = search["algorithm"] == "HyperBand"
    found = sweep(
        order["config"],
        {f"overrides.{key}": value for key, value in overrides.items()},
        name=name,
        space=search["space"],
        trials=sum(rungs[0][0] for rungs in search["brackets"]),
        search="random" if is_hyperband else "optuna",
        scheduler=HyperBand(search["brackets"]) if is_hyperband else None,
        seed=overrides["seed"],
        concurrency=1,
        keep_best=search["keep_best"],
        retry_failed=earlier.exists and earlier.state == "failed",
    )
    best = found.best
    if found.state != "finished" or not best:
        return _ended(found)
    message = f"Finished. The best is experiment_{best['point']}."
    failed = [trial for trial in found.trials if trial["state"] == "failed"]
    if failed:
        cause = failed[0]["error"].strip().splitlines()[-1]
        message += f" {plural(len(failed), 'experiment')} failed, first experiment_{failed[0]['point']}: {cause}"
    return {"message": message}


def _evaluate(order: Order, output: Path) -> Outcome:
    values = actions.evaluate(order["run"], order["overrides"])
    open_store(output).put_record("results.json", values)
    return {"message": f"Evaluated the weights of step {values.pop('step')}.", "values": values}


def _export(order: Order, output: Path) -> Outcome:
    step = actions.export(order["run"], str(output / "model.safetensors"))
    return {"message": f"Exported the weights of step {step} as model.safetensors."}


def _infer(order: Order, output: Path) -> Outcome:
    options = [f"--{key}={value}" for key, value in order["overrides"].items()]
    sys.argv = [order["script"], order["run"], order["images"], "-o", str(output), *options]
    sys.path.insert(0, os.path.dirname(order["script"]))
    runpy.run_path(order["script"], run_name="__main__")
    return {"message": f"Wrote {len(list(output.iterdir()))} files."}


def _resume(order: Order, parent: Supervisor | None) -> Outcome:
    """A run or sweep that was started from the command line."""
    found = open_any(order["run"])
    if isinstance(found, RunDir):
        config = recall.to_continue(found)
        os.chdir(config.launch)  # as its command was, for a relative init.from
        return _ended(train_under(parent, config))
    from runner.sweeps.driver import sweep

    if parent:
        parent.close()  # a sweep's trials run on Ray
    command = found.store.get_record(COMMAND) or {}
    os.chdir(command["launch"])
    overrides = [*command["overrides"], f"storage={found.store.parent.location}"]
    return _ended(sweep(command["file"], overrides, name=found.name))


def _ended(found: RunDir | SweepDir) -> Outcome:
    return {"message": "Finished."} if found.state == "finished" else {"status": "Error", "message": STOPPED}


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
