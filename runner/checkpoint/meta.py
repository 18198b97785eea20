"""A module that was built on the meta device: giving its tensors memory, and first values, a part at a time.

Every rank initialises each part whole, on its host and from the same seed, and keeps its own share of it. So the
weights do not depend on the number of workers, or on the device.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from runner.checkpoint import initialisers
from runner.checkpoint.private import objects
from runner.checkpoint.restoring import tensors_in
from runner.common.errors import ConfigError
from runner.common.format import plural
from runner.common.log import say, warn
from runner.device import dtensors
from runner.device.base import CPU
from runner.device.private import version_of
from runner.device.rng import keeping_all, seed_cpu

_PART_BYTES = 32 << 20  # it decides the random numbers, so a change would give other first weights
_UNSET_BYTE = 0xA5  # fills a tensor that has no NaN
_MOST_NAMES = 5


@dataclass(frozen=True)
class _Slot:
    """Where a layer holds a tensor. Sharding puts another tensor there."""

    path: str
    layer: nn.Module
    name: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    @property
    def tensor(self) -> torch.Tensor:
        return objects.own_tensors(self.layer)[self.name]

    @property
    def is_parameter(self) -> bool:
        return objects.is_parameter(self.layer, self.name)

    @property
    def is_registered(self) -> bool:
        return self.is_parameter or objects.is_buffer(self.layer, self.name)

    @property
    def is_saved(self) -> bool:
        return self.is_registered and self.name not in objects.unsaved_buffers(self.layer)


class Unbuilt:
    """A module's tensors that are on the meta device. It is false where there are none."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        """Before the module is sharded. `prefix` comes before its keys in messages and seeds."""
        self._module = module
        self._prefix = prefix
        self._all = [
            _Slot(path, layer, name)
            for path, layer in module.named_modules(remove_duplicate=False)
            if not isinstance(layer, torch.jit.ScriptModule)
            for name in objects.own_tensors(layer)
        ]
        first: dict[int, _Slot] = {}  # of each tensor, since a tied one has several
        for slot in self._all:
            if slot.tensor.is_meta:
                first.setdefault(id(slot.tensor), slot)
        self._slots = list(first.values())
        for slot in self._slots:
            if nn.parameter.is_lazy(slot.tensor):
                raise ConfigError(f"'{prefix}{slot.key}' is lazy, so it has no shape to build from the meta device.")
        self._changes = {slot: version_of(slot.tensor) for slot in self._slots}  # that its constructor made
        # torch's layers change each of their parameters, so an unchanged one beside those has been put there since.
        changed = {slot.layer for slot in self._slots if self._changes[slot] and slot.is_parameter}
        self._replaced = {s for s in self._slots if s.is_parameter and not self._changes[s] and s.layer in changed}
        self._has_warned = False

    def __bool__(self) -> bool:
        return bool(self._slots)

    def allocate(self, device: torch.device) -> None:
        """In place, so that ties, optimizers and other references hold. A plain attribute belongs on the host."""
        for slot in self._slots:
            tensor = slot.tensor
            empty = torch.empty_like(tensor, device=device if slot.is_registered else "cpu")
            if dtensors.is_sharded(tensor):
                torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad))
            else:
                objects.swap_contents(tensor, empty.requires_grad_(tensor.requires_grad))

    def initialise(self, filled: Iterable[torch.Tensor], tick: Callable[[], None]) -> None:
        """All but the tensors that are `filled` from a file. The global generators are left as they were."""
        skipped = set(map(id, filled))
        wanted = [slot for slot in self._slots if id(slot.tensor) not in skipped]
        # What no checkpoint holds has parts of its own, so that a resume makes the same values again.
        parts = [*_parts(each for each in wanted if each.is_saved), *_parts(e for e in wanted if not e.is_saved)]
        seed = torch.initial_seed()
        unset: list[str] = []
        # Or the rest of set-up would draw other numbers on a resume, which initialises less.
        with keeping_all(CPU), torch.no_grad():
            for part in parts:
                seed_cpu(seed, "initialising", self._prefix + part[0].key)
                unset += self._initialise_part(part)
                tick()
        if unset:
            more = f" and {len(unset) - _MOST_NAMES} more" if len(unset) > _MOST_NAMES else ""
            raise ConfigError(
                f"Nothing gives values to {', '.join(unset[:_MOST_NAMES])}{more}, built on the meta device. Set each "
                "in a reset_parameters() method of its layer or of one around it, or build it outside the meta device."
            )
        if count := sum(slot.is_saved for slot in wanted):
            say(
                f"Initialised {plural(count, 'tensor')} from the meta device, by reset_parameters() and its like. "
                "What a constructor did to their values is not repeated."
            )

    def _initialise_part(self, part: list[_Slot]) -> list[str]:
        """Returns the names of the tensors that are still without values."""
        blanks = {id(slot.tensor): _blank(slot.tensor) for slot in part}
        versions = [version_of(each) for each in blanks.values()]
        layers = {each for slot in self._all if id(slot.tensor) in blanks for each in self._around(slot)}
        with self._standing_in(blanks), torch.device("cpu"):
            initialisers.run(self._module, layers)
            values = [slot.tensor for slot in part]  # an initialiser may assign a new tensor
        unset = []
        for slot, value, blank, version in zip(part, values, blanks.values(), versions, strict=True):
            label = f"'{self._prefix}{slot.key}'"
            if value.shape != blank.shape:
                raise ConfigError(f"{label} has the shape {tuple(blank.shape)}, and its initialiser changes that.")
            if _is_unset(value):
                unset.append(label)
                continue
            slot.tensor.detach().copy_(dtensors.split_like(slot.tensor, value.detach()))
            is_repeated = value is not blank or version_of(blank) - version >= self._changes[slot]
            if slot in self._replaced:
                is_repeated = version_of(blank) - version > 1  # by more than its own layer
            if not is_repeated and initialisers.is_torchs(slot.layer) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"A constructor changed {label} after its layer had initialised it. On the meta device that had no "
                    "effect. Move such code to a reset_parameters() method, which the runner calls."
                )
        return unset

    def _around(self, slot: _Slot) -> list[nn.Module]:
        names = slot.path.split(".")
        return [self._module.get_submodule(".".join(names[:count])) for count in range(1, len(names) + 1)]

    @contextlib.contextmanager
    def _standing_in(self, blanks: dict[int, torch.Tensor]) -> Iterator[None]:
        """Every other tensor is on the meta device meanwhile, so an initialiser of the whole model changes no more."""
        originals = [(slot, slot.tensor) for slot in self._all]
        stand_ins = dict(blanks)
        for slot, tensor in originals:
            if id(tensor) not in stand_ins and not nn.parameter.is_lazy(tensor):
                stand_ins[id(tensor)] = _like(tensor, "meta")
            objects.put_tensor(slot.layer, slot.name, stand_ins.get(id(tensor), tensor))
        try:
            yield
        finally:
            for slot, tensor in originals:
                objects.put_tensor(slot.layer, slot.name, tensor)


def _parts(slots: Iterable[_Slot]) -> Iterator[list[_Slot]]:
    """One layer's tensors stay together."""
    part: list[_Slot] = []
    size = 0
    for slot in slots:
        if size >= _PART_BYTES and slot.layer is not part[-1].layer:
            yield part
            part, size = [], 0
        part.append(slot)
        size += slot.tensor.numel() * slot.tensor.element_size()
    if part:
        yield part


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else whole


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    """Filled so that `_is_unset` can tell what has not been written, even where that is a part of it."""
    blank = _like(tensor, "cpu")
    if blank.is_floating_point() or blank.is_complex():
        blank.fill_(math.nan)
    else:
        _bytes_of(blank).fill_(_UNSET_BYTE)
    return blank


def _is_unset(value: torch.Tensor) -> bool:
    if value.is_meta:
        return True
    if value.is_floating_point() or value.is_complex():
        return bool(value.isnan().any())
    return bool(value.numel() and (_bytes_of(value) == _UNSET_BYTE).all())


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def tensors_named(module: nn.Module, keys: Iterable[str]) -> list[torch.Tensor]:
    """The module's own, for the keys of a saved state."""
    own = module.state_dict(keep_vars=True)
    return [own[key] for key in keys if key in own]


def trains_unbuilt(optimizer: Optimizer) -> bool:
    """Whether it is kept before a module that is still on the meta device."""
    return any(each.is_meta for group in optimizer.param_groups for each in group["params"])


def check_optimizer(name: str, optimizer: Optimizer) -> None:
    if any(each.is_meta for each in tensors_in(list(optimizer.state.values()))):
        raise ConfigError(
            f"'{name}', a {type(optimizer).__name__}, has made its state on the meta device. "
            "Build it after its module has been given to run.keep."
        )
