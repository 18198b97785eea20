"""Taking in what the user names as state, and restoring it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from runner.checkpoint import files, layout, meta, restoring, structure
from runner.checkpoint.copies import Copies
from runner.checkpoint.files import Item
from runner.checkpoint.inventory import Inventory
from runner.checkpoint.kept import Kept
from runner.checkpoint.layout import Layout
from runner.checkpoint.misfit import Forked
from runner.checkpoint.module_state import Attributes
from runner.checkpoint.pbt import Inheritance
from runner.checkpoint.placing import Placer
from runner.checkpoint.private import objects
from runner.checkpoint.schedules import Schedules
from runner.checkpoint.warm_start import WarmStart
from runner.common.errors import ConfigError
from runner.common.log import warn
from runner.common.periods import Position
from runner.distributed.parallelism import Parallelism
from runner.introspection import accessors
from runner.records.manifests import Manifest
from runner.storage import Store


@dataclass(frozen=True)
class Beginning:
    """Where state comes from as it is kept: a checkpoint, another model's weights, or nowhere."""

    items: dict[str, Item]
    warm_start: WarmStart | None
    inheritance: Inheritance
    forked: Forked | None  # where the checkpoint is that of a fork's parent
    schedules: Schedules | None  # on a resume at another length
    weights_only: bool  # one process scores a sharded run, and may have no room for its optimizers
    from_cpu: bool  # the checkpoint is from a CPU, and this is a GPU


def was_on_meta(store: Store, manifest: Manifest) -> bool:
    """Whether the run that saved this checkpoint built a module on the meta device."""
    items = files.read(store, replace(manifest, state={layout.NAME: manifest.state[layout.NAME]}))
    return Layout(items[layout.NAME]).modules.get("meta", False)


class Compiler(Protocol):
    """Compiles a module in place."""

    def __call__(self, module: nn.Module, *, with_children: bool) -> None: ...


class State(Inventory):
    """All that a run keeps, with the checkpoint that each thing is restored from as it is kept."""

    def __init__(self, parallelism: Parallelism, beginning: Beginning, cfg: object, compiler: Compiler | None) -> None:
        super().__init__(parallelism.group.device.torch, cfg)
        self.parallelism = parallelism
        self.saved = beginning.items  # a checkpoint's, until the run has caught up with it
        self.warm_start = beginning.warm_start
        self.inheritance = beginning.inheritance
        self.forked = beginning.forked  # until its first batch
        self.schedules = beginning.schedules
        self.weights_only = beginning.weights_only
        self._from_cpu = beginning.from_cpu
        self._compiler = compiler
        self._layout = Layout(self.saved.pop(layout.NAME, None))
        self._placer = Placer(parallelism, self._layout.modules if self.saved else None)
        self._resuming = bool(self.saved)
        self._training = False
        self._copies = Copies()

    def keep(self, named: dict[str, Any]) -> None:
        # Weights first: an optimizer's state follows its parameters to their device.
        for name, target in sorted(named.items(), key=lambda item: not isinstance(item[1], nn.Module | nn.Parameter)):
            self._keep(name, objects.unwrapped(target))
        self._move_optimizers()
        if not self._training:
            # Building a scheduler sets its optimizer's rate to the first one.
            for name in (self.optimizers.keys() & self.saved.keys()) - named.keys():
                self._restore(name, self.saved[name], reshape=False)

    def _keep(self, name: str, target: object) -> None:
        self._check_name(name, target)
        pair = accessors.of(target)
        if not pair:
            raise ConfigError(
                f"run.keep cannot keep '{name}', a {type(target).__name__}. "
                "It takes anything with state_dict and load_state_dict, a random generator or a tensor."
            )
        if torch.is_tensor(target) and target.is_meta:
            raise ConfigError(f"'{name}' is on the meta device, where only a module's tensors can be initialised.")
        if isinstance(target, Optimizer):
            self.parallelism.adopt(target)
        if isinstance(target, nn.Module):
            self.add_module(name, Kept(target, *pair, "module"), Attributes(target, outside=self.outside))
        elif isinstance(target, nn.Parameter):
            if self.warm_start:
                self.warm_start.fill(target, name)
            target.data = target.data.to(self.device)
            self.add(name, Kept(target, *pair, "parameter"))
        else:
            self.add(name, Kept(target, *pair, "optimizer" if isinstance(target, Optimizer) else "other"))

    def _move_optimizers(self) -> None:
        for name, optimizer in self.optimizers.items():
            meta.check_optimizer(name, optimizer)
            restoring.follow_parameters(optimizer)

    def _check_name(self, name: str, target: object) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise ConfigError(
                f"run.keep cannot use the name '{name}': use letters, digits and _, starting with a letter."
            )
        earlier = self.kept[name].target if name in self.kept else target
        if earlier is not target and not self._training:
            raise ConfigError(f"run.keep was given two different things under the name '{name}'.")
        if type(earlier) is not type(target):
            warn(
                f"'{name}' is now a {type(target).__name__}. A resume must make it one again before its first batch, "
                "so do this under `if epoch >= N`, not `if epoch == N`."
            )

    def add_module(self, name: str, kept: Kept, attributes: Attributes) -> None:
        if not self._training and name not in self.kept:
            self._copies.note(name, kept.target)
        self._placer.place(
            name, kept.target, self.warm_start, self.saved.get(name), is_lightning=kept.kind == "lightning"
        )
        for optimizer in self.optimizers.values():
            self.parallelism.adopt(optimizer)
        if self._compiler:
            self._compiler(kept.target, with_children=kept.kind == "lightning")
        self.add(name, kept)
        if self._training:
            attributes.mark()
        self.track(f"{name}.attributes", attributes)

    def track(self, name: str, target: Any) -> None:
        self.add(name, Kept(target, target.state_dict, target.load_state_dict))

    def add(self, name: str, kept: Kept) -> None:
        self._enter(name, kept)
        if self.schedules and kept.is_scheduler:
            self.schedules.note(name, kept.target)
        if name in self.saved:
            is_restored = self._restore(name, self.saved[name], reshape=not self._resuming)
            if is_restored and not self._resuming:
                del self.saved[name]
        elif self._resuming and "." not in name and not self._training:
            warn(f"The checkpoint has no '{name}', so it starts afresh.")

    def end_set_up(self) -> None:
        self._training = True
        self.parallelism.end_set_up()
        self._move_optimizers()  # run.parallel moves a module too
        if self.forked:
            self._layout.check_fork(self.forked, self, self.saved, self.inheritance.built)
        for name, kept in sorted(self.kept.items(), key=lambda item: item[1].turn):
            if isinstance(kept.target, Attributes):
                kept.target.mark()
                if self.forked and name in self.saved:
                    kept.target.inherit(self.saved[name].state)
            elif kept.has_settings:
                saved = self.saved[name].state if name in self.saved else None
                self.inheritance.settle(name, kept.target, kept.get(), saved)
        if self.warm_start:
            self.warm_start.finish()
            self.warm_start = None

    def check_copies(self) -> None:
        others = [kept.get() for kept in self.kept.values() if kept.kind in ("optimizer", "other")]
        buffers = [each for module in self.modules.values() for each in module.buffers()]
        self._copies.check(self.modules, [*self._saved_tensors(), *buffers, *restoring.tensors_in(others)])

    def reload(self, *, reshape: bool) -> None:
        """Undo whatever set-up, or code that ran again, has done to state since it was restored.

        `reshape` once no more code will run again, which might make the same change of shape itself.
        """
        self._load(self.saved, reshape)

    def go_back_to(self, items: dict[str, Item], from_cpu: bool) -> None:
        self._layout = Layout(items[layout.NAME])
        self._from_cpu = from_cpu
        for parameter in self.parameters.values():
            parameter.grad = None
        self._load(items, reshape=True)

    def catch_up(self) -> None:
        """Hold on only to what has not been kept yet, for a later `keep` and for later checkpoints."""
        self._resuming = False
        for kept in self.kept.values():
            if isinstance(kept.target, Attributes):
                kept.target.report_missing()
        self.saved = {
            name: Item(item.kind, item.copy(self.device))  # its file will not last
            for name, item in self.saved.items()
            if name not in self.kept or self._layout.is_other(name, self.kept[name].target)
        }

    def follow_schedules(self, position: Position, tick: Callable[[], None]) -> None:
        """Once the run has caught up, bring schedulers that were saved for another length to this position."""
        if self.schedules:
            self.schedules.follow(position, tick)
            self.schedules = None

    def end_fork(self) -> None:
        """The code at the top of the epoch has had its chance to replace an optimizer, as the parent's may have."""
        if not self.forked:
            return
        for name, optimizer in self.optimizers.items():
            if self._layout.is_other(name, optimizer):
                self.forked.check_class(f"The optimizer '{name}'", optimizer, self._layout.class_of(name))
        self.forked = None

    def check_before_batches(self) -> None:
        for name in [name for name in self.saved if "." not in name]:
            if name in self.kept:
                raise ConfigError(
                    f"'{name}' was a {self._layout.class_of(name)} when it was saved, and is a "
                    f"{type(self.kept[name].target).__name__} now. If the code replaces it at some epoch, it must do "
                    "so after a resume too: write `if epoch >= N`, not `if epoch == N`."
                )
            warn(f"The checkpoint holds '{name}', which this run has not kept.")
        self.warn_of_unsaved_parameters()

    def snapshot(self) -> dict[str, Item]:
        items = dict(self.saved)
        for name, kept in self.kept.items():
            state = kept.get()
            if state is not None:
                items[name] = Item(kept.kind, state, kept.replicated())
        return items | {layout.NAME: self._layout.updated(self, self._placer.state_dict())}

    def _load(self, items: dict[str, Item], reshape: bool) -> None:
        for name in sorted(self.kept, key=lambda name: self.kept[name].turn):
            if name in items:
                self._restore(name, items[name], reshape)

    def _restore(self, name: str, item: Item, reshape: bool) -> bool:
        """Returns False where the thing is not, or not yet, what was saved."""
        kept = self.kept[name]
        if self._layout.is_other(name, kept.target) or (kept.kind == "optimizer" and meta.trains_unbuilt(kept.target)):
            return False
        if self.inheritance.inherited and not self._training and kept.has_settings:
            return False  # what set-up builds has to be seen first
        groups = self._layout.groups_of(name)
        if kept.kind == "optimizer" and groups is not None:
            if reshape:
                structure.regroup(kept.target, groups, self.parameters)
            elif not structure.has_groups(kept.target, groups):
                return False
        if kept.kind == "module" and not structure.is_pruned_alike(kept.target, item.state):
            if not reshape:
                return False
            structure.prune_alike(kept.target, item.state)
        try:
            kept.load(item, self.parallelism, reshape=reshape, weights_only=self.weights_only, from_cpu=self._from_cpu)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, KeyError) as error:
            if self.forked:
                raise self.forked.refusal(f"'{name}'", str(error)) from None
            raise ConfigError(f"'{name}' no longer fits its checkpoint. Has its code changed?\n{error}") from None
        return True
