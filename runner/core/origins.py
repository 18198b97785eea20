"""What `init.from` names: a file of weights, or a run's checkpoint."""

from pathlib import Path

from runner.core.checkpoints import Manifest
from runner.core.errors import ConfigError
from runner.core.rundir import RunDir
from runner.core.storage import Store


def find(source: str) -> Path | tuple[Store, Manifest]:
    if (file := Path(source).expanduser()).is_file():
        return file
    if file.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".bin") and not file.exists():
        raise ConfigError(f"There is no file {source}.")
    run, manifest = RunDir.open_checkpoint(source)
    return run.store, manifest
