"""Writing a kept transformers or peft model as a folder that `from_pretrained` loads.

The libraries write it themselves, from the model that `main` has built and the checkpoint has filled. Only they know
its config, its tied weights and the names that its files have.
"""

import shutil
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

from torch import nn

from runner.common.errors import ConfigError, nearest
from runner.common.format import listing, plural
from runner.common.log import say, warn
from runner.introspection import variables
from runner.introspection.ownership import is_users_file
from runner.records.manifests import Manifest
from runner.storage import Store, is_uri

RECORD = "runner-export.json"
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # ways to initialise a LoRA


@dataclass(frozen=True)
class FolderExport:
    """One command's order."""

    run: str
    manifest: Manifest
    output: Store
    only: str | None
    merge: bool
    adapter: bool  # without its base model

    def check(self) -> None:
        """An old file beside the new ones, such as an adapter's config, would change what is loaded."""
        if not is_uri(self.output.location) and Path(self.output.location).is_file():
            raise ConfigError(f"{self.output.label} is a file. Give a new or empty folder.")
        names = self.output.names()
        if names and RECORD not in names:
            raise ConfigError(f"{self.output.label} holds files that are not an export. Give a new or empty folder.")

    def write(self, modules: dict[str, nn.Module], frames: TracebackType | None) -> dict[str, Any]:
        """`frames` are those of `main` as it reached its first batch. Their variables may hold a tokenizer."""
        model = self._choose(modules)
        with tempfile.TemporaryDirectory(prefix=".runner-export-", dir=self._scratch()) as folder:
            _save_model(model, folder, merge=self.merge, adapter=self.adapter)
            for each in _preprocessors(modules, frames):
                each.save_pretrained(folder)
            self._deliver(Path(folder))
        return {}

    def _choose(self, modules: dict[str, nn.Module]) -> Any:
        """By the names that its weights have in an exported file."""
        found = {}
        for kept, module in modules.items():
            is_lightning = self.manifest.state.get(kept, {}).get("kind") == "lightning"
            for name, model in _models_in(module, "" if is_lightning else kept):
                found[name] = (model, module)
        if not found:
            raise ConfigError(
                f"Run '{self.run}' kept no transformers or peft model, which is what a folder is for. "
                "For its weights, end the name with .safetensors, .pt, .pth or .ckpt."
            )
        names = [name for name in found if not self.only or f"{name}.".startswith(f"{self.only}.")]
        if not names:
            raise ConfigError(f"'{self.only}' is no transformers or peft model.{nearest(self.only or '', found)}")
        if len({id(found[name][0]) for name in names}) > 1:
            raise ConfigError(f"Run '{self.run}' kept several models: {listing(names)}. Choose one with --only.")
        model, holder = found[names[0]]
        inside = set(model.parameters())
        others = [name for name, each in holder.named_parameters() if each not in inside]
        if others and self.only != names[0]:
            warn(f"The folder has only '{names[0]}', without {plural(len(others), 'tensor')} such as {others[0]}.")
        return model

    def _scratch(self) -> Path | None:
        """On the output's own disk, since the usual temporary folder may be too small."""
        if is_uri(self.output.location):
            return None
        parents = Path(self.output.location).parents
        return next(each for each in parents if each.is_dir())

    def _deliver(self, folder: Path) -> None:
        """The configs go first and come last, so an export that is cut short cannot be loaded."""
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        earlier = _listed(self.output)
        self._note([*earlier, *names])
        for name in sorted(earlier, key=_turn, reverse=True):
            self.output.delete_object(name)
        for name in sorted(names, key=_turn):
            with (folder / name).open("rb") as source, self.output.writer(name) as target:
                shutil.copyfileobj(source, target)
            (folder / name).unlink()
        self._note(names)

    def _note(self, names: list[str]) -> None:
        record = {"run": self.run, "step": self.manifest.step, "files": sorted(set(names))}
        self.output.put_record(RECORD, record)


def _listed(output: Store) -> list[str]:
    """The files of an earlier export. A name that leads out of the folder is not one."""
    names = (output.get_record(RECORD) or {}).get("files", [])
    return [name for name in names if name and not name.startswith("/") and ".." not in name.split("/")]


def _turn(name: str) -> tuple[bool, bool]:
    """The model's own config is the very last, or a base model could be loaded without its adapters."""
    return name.endswith("config.json"), name == "config.json"


def _is_a(thing: object, module: str, *classes: str) -> bool:
    """A class whose module the experiment never imported has no instances."""
    kinds = tuple(filter(None, (getattr(sys.modules.get(module), name, None) for name in classes)))
    return issubclass(type(thing), kinds)


def _is_peft(thing: object) -> bool:
    return _is_a(thing, "peft.peft_model", "PeftModel")


def _is_transformers(thing: object) -> bool:
    return _is_a(thing, "transformers.modeling_utils", "PreTrainedModel")


def _models_in(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if _is_peft(module) or _is_transformers(module):
        yield name, module
        return
    for label, child in module.named_children():
        yield from _models_in(child, f"{name}.{label}" if name else label)


def _save_model(model: Any, folder: str, *, merge: bool, adapter: bool) -> None:
    if not _is_peft(model):
        if merge or adapter:
            raise ConfigError(
                f"--merge and --adapter are for a peft model, as from get_peft_model. This is a {type(model).__name__}."
            )
        model.save_pretrained(folder)
        return
    settings = model.active_peft_config
    # transformers loads only adapters that lie in the layers, and would take the folder for the plain base model.
    is_in_layers = not settings.is_prompt_learning and _is_transformers(model.get_base_model())
    if merge:
        if not is_in_layers:
            raise ConfigError("--merge needs a transformers model with adapters in its layers. Leave it out.")
        _untie_adapted(model.get_base_model())
        model.merge_and_unload().save_pretrained(folder)
        return
    with_base = is_in_layers and not adapter
    start = str(getattr(settings, "init_lora_weights", ""))
    if with_base and start.startswith(_CHANGING_THE_BASE):
        raise ConfigError(
            f"init_lora_weights='{start}' has changed the base model, and loading would change it again. "
            "Give --merge, or --adapter for the adapters of the original base model."
        )
    if with_base and getattr(settings, "use_dora", False):
        warn("transformers may load DoRA without its magnitudes. Use PeftModel.from_pretrained, or give --merge.")
    _save_adapters(model, Path(folder))
    if with_base:
        model.unload().save_pretrained(folder)
    elif others := _trained_outside_adapters(model):
        warn(f"The adapters lack {plural(len(others), 'trained tensor')} such as {others[0]}. See modules_to_save.")


def _save_adapters(model: Any, folder: Path) -> None:
    """peft puts one with a name in a folder of that name, where from_pretrained would not look."""
    model.save_pretrained(folder)
    active = model.active_adapters
    if len(model.peft_config) == 1 and active != ["default"]:
        for file in (folder / active[0]).iterdir():
            file.replace(folder / file.name)
    elif active != ["default"]:
        warn(f"from_pretrained loads only an adapter named 'default'. Load {listing(active)} by its folder inside.")


def _trained_outside_adapters(model: Any) -> list[str]:
    saves_biases = getattr(model.active_peft_config, "bias", "none") == "all"
    names = [name for name, each in model.named_parameters() if each.requires_grad]
    others = [name for name in names if model.peft_config.keys().isdisjoint(name.split("."))]
    return [name for name in others if not name.endswith(".bias" if saves_biases else ".base_layer.bias")]


def _untie_adapted(model: Any) -> None:
    """Merging an adapter into a head would change the embedding that shares its weight."""
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        base = layer.get_base_layer() if _is_a(layer, "peft.tuners.tuners_utils", "BaseTunerLayer") else None
        if base is not None and uses[getattr(base, "weight", None)] > 1:
            base.weight = nn.Parameter(base.weight.detach().clone())
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False


def _preprocessors(modules: dict[str, nn.Module], frames: TracebackType | None) -> list[Any]:
    """The experiment's processor, or else its tokenizer and its image or sound processor, where it has one of each."""
    scopes = [frame for frame, _ in traceback.walk_tb(frames) if is_users_file(frame.f_code.co_filename)]
    spaces = [*(frame.f_locals for frame in scopes), modules, *(frame.f_globals for frame in scopes)]
    roots = [(name, value) for space in spaces for name, value in space.items() if not name.startswith("_")]
    things = list(variables.walk(roots, _may_hold_one))
    chosen = []
    for module, kind in (
        ("processing_utils", "ProcessorMixin"),
        ("tokenization_utils_base", "PreTrainedTokenizerBase"),
        ("image_processing_base", "ImageProcessingMixin"),
        ("feature_extraction_utils", "FeatureExtractionMixin"),
    ):
        found = {name: value for name, value in things if _is_a(value, f"transformers.{module}", kind)}
        if len({getattr(each, "name_or_path", None) or id(each) for each in found.values()}) > 1:
            say(f"None of {listing(list(found))} is in the folder, since any may be the model's. Save one there.")
        elif found:
            chosen.append(next(iter(found.values())))
            if kind == "ProcessorMixin":  # which saves its parts
                break
    return chosen


def _may_hold_one(value: object) -> bool:
    is_collator = type(value).__name__.startswith("DataCollator")
    return variables.is_users_object(value) or issubclass(type(value), variables.TORCH_DATA) or is_collator
