"""Whether a node has what a run needs: the driver's storage, the code and the data."""

import os
import re
import socket
from pathlib import Path

from runner.common.errors import ConfigError, StorageError
from runner.common.nested import Key, dotted, leaves
from runner.config import outputs, targets
from runner.config.config import Config
from runner.records import lease
from runner.storage import Store, is_uri

_OUTPUT = re.compile(
    r"(?:^|_)(?:out|outputs?|save|logs?|cache|te?mp|results?|export|dirpath|(?:checkpoints?|ckpt|samples?)_?(?=dir))(?:dir|_|$)",
    re.I,
)
_INPUT = re.compile(r"(?:^|_)(?:data|dataset|root|path|dir|folder|file)s?(?:_|$)", re.I)
_ANCHORED_PATH = re.compile(r"[.~]{0,2}/[^*?{}\n]+")
_FILE_IN_FOLDER = re.compile(r"[^*?{}\n]+/[^*?{}/]+\.[a-z]\w{1,7}")
_SHARE = "Use a file system that every node mounts at the same path, or an s3:// URI."


def data_paths(config: Config, *, on_cluster: bool = False) -> dict[Key, str]:
    """The values that name files to read: those that exist here, and on a cluster any that is plainly a path."""
    if not config.guards.paths:
        return {}
    found = {}
    for key, value in [*leaves(config.params, ("params",), lists=True), (("init", "from"), config.init.source)]:
        name = next(part for part in reversed(key) if isinstance(part, str))
        if not isinstance(value, str) or not value or is_uri(value) or _OUTPUT.search(name) or name == "_target_":
            continue
        if outputs.MARK in value:
            continue
        exists_here = _may_be_path(name, value) and _exists(config, value)
        if exists_here or (on_cluster and key[0] == "params" and _is_plainly_path(name, value)):
            found[key] = value
    return found


def _may_be_path(name: str, value: str) -> bool:
    return bool("/" in value or Path(value).suffix or _INPUT.search(name))


def _is_plainly_path(name: str, value: str) -> bool:
    return bool(_ANCHORED_PATH.fullmatch(value) or (_INPUT.search(name) and _FILE_IN_FOLDER.fullmatch(value)))


def check_storage(store: Store, lease_id: str) -> None:
    """The driver's lease is a file that only the same storage has."""
    node = f"The node {socket.gethostname()}"
    probe = f"claims/{lease_id}.{lease.new_id()}.probe"
    try:
        if lease.is_lost(store, lease_id):
            raise ConfigError(f"{node} does not see the driver's files in {store.location}. {_SHARE}")
        store.put(probe, b"", durable=False)
        store.delete(probe)
    except StorageError as error:
        if error.may_pass:
            raise
        raise ConfigError(f"{node} cannot use the storage. {error}") from None


def check_files(config: Config, paths: dict[Key, str]) -> None:
    node = f"the node {socket.gethostname()}"
    if not config.launch.is_dir() or targets.check_main(config.main, config.home, config.folders):
        raise ConfigError(
            f"'{config.main}', launched from {config.launch}, is not on {node}. Send the code with `runner submit`, "
            "or keep it at the same path on every node."
        )
    for key, value in paths.items():
        if not _exists(config, value):
            raise ConfigError(
                f"{config.document.place(key)}: '{dotted(key)}' is {value}, which does not exist on {node}. "
                "An upload leaves out what git ignores. Put the data on every node, or set guards.paths=false "
                "if the experiment makes it."
            )


def _exists(config: Config, value: str) -> bool:
    return os.path.exists(config.launch / os.path.expanduser(value))
