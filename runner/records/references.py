"""What a reference to weights names: a file, or a checkpoint of a run or of a sweep's best trial."""

from pathlib import Path

from runner.common.errors import ConfigError
from runner.records import manifests
from runner.records.manifests import Manifest
from runner.records.run import RunDir
from runner.records.sweep import SweepDir, open_any
from runner.storage import Store, hub, is_uri, open_store


def find(source: str) -> tuple[Store, Manifest | str]:
    """A run with one of its checkpoints, or a folder with a file's name."""
    if source.startswith(hub.SCHEME):
        source = hub.download(source)
    names_a_step = is_uri(source) and "@" in source.rpartition("/")[2]
    store = open_store(source.rpartition("@")[0] if names_a_step else source)
    has_a_files_name = store.name.endswith((".pt", ".pth", ".ckpt", ".safetensors", ".bin"))
    is_named_as_a_file = has_a_files_name and not store.names()
    is_folder = has_a_files_name and (not is_named_as_a_file or Path(source).expanduser().is_dir())
    if is_folder and not RunDir(store).exists and not SweepDir(store).exists and not store.exists(manifests.MANIFEST):
        raise ConfigError(
            f"{store.label} is a folder, as a Trainer writes under FSDP or DeepSpeed. Make one file of it first, with "
            "Lightning's consolidate_checkpoint or convert_zero_checkpoint_to_fp32_state_dict."
        )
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
        location = reference
        which = ""
    store = open_store(location)
    if manifest := store.get_record(manifests.MANIFEST, newest=manifests.FORMAT_WITH_BASES):
        location = store.parent.parent.location
        which = str(manifest["step"])
    stored = open_any(location)
    run = stored.best_run if isinstance(stored, SweepDir) else stored
    if not which:
        which = "best" if manifests.ranked(run.checkpoints, *run.goal) else "last"
    return run, manifests.select(run.store, which.lower(), *run.goal)
