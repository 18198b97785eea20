"""Writing a checkpoint's weights as a file that needs no runner."""

import shutil

import safetensors.torch
import torch

from runner.core.checkpoints import Manifest
from runner.core.errors import ConfigError, nearest
from runner.core.storage import Store
from runner.worker import checkpoint_files


def export(store: Store, manifest: Manifest, output: Store, only: str | None) -> None:
    with output.parent.writer(output.name) as file:
        if output.name.endswith(".ckpt"):
            names = [entry["files"]["0"] for entry in manifest.state.values() if entry["kind"] == "lightning"]
            if not names or only:
                raise ConfigError(
                    "A .ckpt file is a Lightning run's whole checkpoint. Export weights as .safetensors or .pt."
                )
            with store.reader(f"{manifest.folder}/{names[0]}") as source:
                shutil.copyfileobj(source, file)
        elif output.name.endswith(".safetensors"):
            # Tied weights share memory, which the format cannot express.
            tensors = {key: each.contiguous().clone() for key, each in _weights(store, manifest, only).items()}
            file.write(safetensors.torch.save(tensors, {"run": store.name, "step": str(manifest.step), "format": "pt"}))
        else:
            torch.save(_weights(store, manifest, only), file)


def _weights(store: Store, manifest: Manifest, only: str | None) -> dict[str, torch.Tensor]:
    weights = checkpoint_files.weights(store, manifest)
    if only:
        modules = dict.fromkeys(key.partition(".")[0] for key in weights)
        weights = {key.removeprefix(f"{only}."): each for key, each in weights.items() if key.startswith(f"{only}.")}
        if not weights:
            raise ConfigError(f"The checkpoint has no module '{only}'.{nearest(only, modules)}")
    if not weights:
        raise ConfigError(f"Run '{store.name}' kept no module, so it has no weights to export.")
    return weights
