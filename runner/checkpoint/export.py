"""Taking a checkpoint's weights out of its run: into memory, or as a file that needs no runner."""

import os
import shutil
from typing import IO, Any

import torch

from runner.checkpoint import files, streaming, unread
from runner.common import arguments
from runner.common.errors import ConfigError, nearest
from runner.records import references
from runner.records.manifests import Manifest
from runner.storage import Store, is_uri


def read_checkpoint(reference: str | os.PathLike[str], name: str) -> tuple[dict[str, Any], Any]:
    """Return a run's `params`, and the state that it kept under `name`, on the CPU.

    `reference` is a run's folder or URI, which may end in `@best`, `@last` or `@STEP`. Without one of those, it means
    the best checkpoint, or the last if there is no best.
    """
    if not arguments.is_path(reference):
        arguments.refuse("The reference", reference, "a run's path or URI, such as run.dir or 'runs/a@last'")
    arguments.check("'name'", name, str, "the name that run.keep was given, such as 'net'")
    run, manifest = references.open_checkpoint(os.fspath(reference))
    if name not in manifest.state:
        known = [each for each in manifest.state if each.isidentifier() and not each.startswith("_")]
        raise ConfigError(f"Run '{run.name}' kept no '{name}'.{nearest(name, known)}")
    items = files.read(run.store, manifest, kinds=[manifest.state[name]["kind"]])
    return run.config["params"], items[name].state


def export(store: Store, manifest: Manifest, output: Store, only: str | None) -> None:
    """One tensor at a time, so that a model need not fit in memory."""
    scratch = None if is_uri(output.location) else output.parent.location
    with output.parent.writer(output.name) as file:
        if output.name.endswith(".ckpt"):
            _export_lightning(store, manifest, only, file, scratch)
        elif output.name.endswith(".safetensors"):
            metadata = {"run": store.name, "step": str(manifest.step), "format": "pt"}
            streaming.save_safetensors(_weights(store, manifest, only), metadata, file)
        else:
            streaming.save_torch(_weights(store, manifest, only), file, scratch)


def _export_lightning(store: Store, manifest: Manifest, only: str | None, file: IO[bytes], scratch: str | None) -> None:
    names = [name for name, entry in manifest.state.items() if entry["kind"] == "lightning"]
    if not names or only:
        raise ConfigError("A .ckpt file is a Lightning run's whole checkpoint. Export weights as .safetensors or .pt.")
    has_stubs = manifest.bases or any("/" in name for name in manifest.files)
    if has_stubs:
        streaming.save_torch(unread.in_checkpoint(store, manifest, ["lightning"])[names[0]], file, scratch)
        return
    with store.reader(f"{manifest.folder}/{manifest.state[names[0]]['files']['0']}") as source:
        shutil.copyfileobj(source, file)


def _weights(store: Store, manifest: Manifest, only: str | None) -> dict[str, torch.Tensor]:
    weights = unread.weights(store, manifest)
    if only:
        modules = dict.fromkeys(key.partition(".")[0] for key in weights)
        weights = {key.removeprefix(f"{only}."): each for key, each in weights.items() if key.startswith(f"{only}.")}
        if not weights:
            raise ConfigError(f"The checkpoint has no module '{only}'.{nearest(only, modules)}")
    if not weights:
        raise ConfigError(f"Run '{store.name}' kept no module, so it has no weights to export.")
    return weights
