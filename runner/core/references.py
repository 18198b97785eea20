"""What a reference to weights names: a file, or a checkpoint of a run or of a sweep's best trial."""

from pathlib import Path

from runner.core import checkpoints, hub
from runner.core.checkpoints import Manifest
from runner.core.errors import ConfigError
from runner.core.rundir import RunDir
from runner.core.storage import Store, is_uri, open_store
from runner.core.sweepdir import SweepDir, open_any


def find(source: str) -> tuple[Store, Manifest | str]:
    """A run with one of its checkpoints, or a folder with a file's name."""
    source = hub.download(source) if source.startswith(hub.SCHEME) else source
    store = open_store(source.rpartition("@")[0] if is_uri(source) and "@" in source.rpartition("/")[2] else source)
    is_named_as_a_file = store.name.endswith((".pt", ".pth", ".ckpt", ".safetensors", ".bin")) and not store.names()
    if is_named_as_a_file and store.name not in store.parent.names():
        raise ConfigError(f"There is no file {store.label}.")
    if is_named_as_a_file or Path(source).expanduser().is_file():
        return store.parent, store.name
    run, manifest = open_checkpoint(source)
    return run.store, manifest


def open_checkpoint(reference: str) -> tuple[RunDir, Manifest]:
    """`RUN`, `RUN@best`, `RUN@last`, `RUN@STEP` or a checkpoint's folder. A bare run means its best, if any."""
    location, mark, which = reference.rpartition("@")
    if not mark or "/" in which:
        location, which = reference, ""
    if manifest := (store := open_store(location)).get_record(checkpoints.MANIFEST):
        location, which = store.parent.parent.location, str(manifest["step"])
    stored = open_any(location)
    run = stored.best_run if isinstance(stored, SweepDir) else stored
    which = which.lower() or ("best" if checkpoints.ranked(run.checkpoints, *run.goal) else "last")
    return run, checkpoints.select(run.store, which, *run.goal)
