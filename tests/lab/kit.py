"""What the test experiments share: data, a network, notes for the test to read, and planned faults."""

import ctypes
import json
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

_FOLDER = Path(os.environ.get("LAB_FOLDER", ""))  # set where the working folder is a job's


class Points(torch.utils.data.Dataset):
    """(features, label, index). `noisy` augments through all three global generators."""

    def __init__(self, size, noisy=False, seed=0):
        self.features = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.labels = (self.features[:, 0] * self.features[:, 1] > 0).long()
        self.noisy = noisy

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = 0.05 * (torch.randn(4) + random.random() + np.random.rand()) if self.noisy else 0
        return self.features[index] + noise, self.labels[index], index


def network(noisy=False):
    extras = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if noisy else []
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), *extras, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))


def loss(net, batch, step, memory=None):
    """Notes the batch and the step's randomness, and suffers what is planned. `memory` is how many samples fit."""
    features, labels, indices = batch
    note("batch", [step, indices.cpu().numpy().tolist(), float(torch.rand(()).numpy())])
    if memory and len(labels) > memory:
        raise torch.OutOfMemoryError("out of memory (simulated: there is no GPU to fill)")
    if step == 2 and (_FOLDER / "meeting").exists():
        _meet(int((_FOLDER / "meeting").read_text()))
    if (_FOLDER / "slowly").exists():
        time.sleep(0.05)
    action = fault(step)
    value = nn.functional.cross_entropy(net(features * float("nan") if action == "nan" else features), labels)
    return {"detached": value.detach(), "infinite": value + float("inf"), "none": None}.get(action, value)


def rank():
    return int(os.environ.get("RANK", 0))


def note(topic, value):
    with (_FOLDER / f"notes-{topic}.jsonl").open("a") as file:
        file.write(json.dumps([rank(), value]) + "\n")


def notes(topic):
    """This rank's."""
    file = _FOLDER / f"notes-{topic}.jsonl"
    lines = map(json.loads, file.read_text().splitlines()) if file.exists() else []
    return [value for writer, value in lines if writer == rank()]


def plan(folder, action, *, step, rank=0, where="step", times=1):
    """Have `fault` do something when it is reached. Outside the config, so that twin runs are the same run."""
    for _ in range(times):
        Path(folder, f"fault-{where}-{step}-{rank}-{time.time_ns()}").write_text(action)


def fault(step, where="step", as_rank=None):
    """Returns the planned action where the experiment has to carry it out itself."""
    for file in sorted(_FOLDER.glob(f"fault-{where}-{step}-{rank() if as_rank is None else as_rank}-*"))[:1]:
        action = file.read_text()
        file.unlink()
        # A fault comes once the checkpoint before it is committed, unless the test is about one in flight.
        for thread in threading.enumerate() if not action.endswith(" at once") else ():
            thread.join() if thread.name == "runner-background" else None
        action = action.removesuffix(" at once")
        return _ACTIONS.get(action, lambda: action)()


def _meet(count):
    """Goes on only when so many processes are training at once."""
    note("met", os.getpid())
    while len(notes("met")) < count:
        time.sleep(0.05)


def _hold_the_gil():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)  # no signal ends this


def _raise(error):
    raise error


def _pause():
    (_FOLDER / "paused").write_text(str(os.getpid()))
    while (_FOLDER / "paused").exists():
        time.sleep(0.02)


def _compute():
    (_FOLDER / "paused").write_text(str(os.getpid()))
    while (_FOLDER / "paused").exists():
        sum(range(100_000))


def _pause_until_stopped():
    """A worker sees a request to stop a moment after it is stored, and a run as short as ours can end by then."""
    (recorder,) = (thread._target.__self__ for thread in threading.enumerate() if thread.name == "runner-recorder")
    (_FOLDER / "paused").write_text(str(os.getpid()))
    while not recorder.stop_requested:
        time.sleep(0.02)
    (_FOLDER / "paused").unlink()


_ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP) or time.sleep(3600),
    "sleep": lambda: time.sleep(3600),
    "gil": _hold_the_gil,
    "crash": lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)) or ctypes.string_at(0),
    "pause": _pause,
    "compute": _compute,
    "pause until stopped": _pause_until_stopped,
    "bug": lambda: _raise(ValueError("a planted bug")),
    "network": lambda: _raise(ConnectionResetError("a planted outage")),
}
