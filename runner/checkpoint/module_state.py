"""The state that `state_dict` leaves out: frozen layers, modes, counters, generators and running metrics."""

import collections
import io
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.checkpoint import plain_data, restoring
from runner.checkpoint.attribute_search import Contents, Search, Table
from runner.checkpoint.plain_data import SCALARS
from runner.checkpoint.private import objects
from runner.common.log import warn
from runner.device.private import pytree
from runner.introspection import accessors, variables
from runner.introspection.private import MODULE_INTERNALS

_CONTAINERS = (list, set, dict, collections.deque)
_ABSENT = object()


class Attributes:
    """Tracks the attributes of a module's parts, of `others`, and of the user's own objects that those hold.

    Plain data that has not changed since set-up is left out, so that paths and constants follow the code and the
    machine. `managed` are objects that an attribute may hold, but that are saved elsewhere. So are those `outside`,
    where they lie deeper.
    """

    def __init__(
        self,
        module: nn.Module,
        others: Callable[[], dict[str, Any]] = dict,
        managed: Callable[[], Iterable[Any]] = tuple,
        ignore: Iterable[str] = (),
        outside: Callable[[], Iterable[object]] = tuple,
    ) -> None:
        self.module = module
        self.others = others
        self.managed = managed
        self.outside = outside
        self.ignore = {*MODULE_INTERNALS, *ignore} - {"training"}
        self.initial: dict[str, Any] | None = None
        self._originals: dict[str, Callable[[], Any]] = {}  # what set-up left in each attribute, which others may hold
        self._trained: dict[str, torch.Tensor] | None = None  # tensors that learn, but are no registered parameters
        self._tables: set[str] | None = None
        self._hidden: dict[str, str] = {}
        self._records: dict[str, Any] = {}  # named tuples
        self._copies: dict[str, Any] = {}  # of small values, for going back to a checkpoint from before they changed
        self._missing: list[str] = []
        self._frozen_at_first: list[str] = []

    def mark(self) -> None:
        """Set-up is over."""
        if self.initial is not None:
            return
        contents = self._contents()
        self._frozen_at_first = self._frozen()
        self.initial = {key: plain_data.summary(value) for key, value in contents.plain.items()}
        self._trained = {key: each for key, each in contents.held.items() if torch.is_tensor(each)}
        self._tables = {key for key, owner in contents.owners.items() if isinstance(owner, Table)}
        self._hidden = {key: variables.sample(contents.held[key].parameters()) for key in contents.hidden}
        self._records = {key: each for key, each in contents.opaque.items() if isinstance(each, tuple)}
        for key, value in contents.plain.items():
            if type(value) not in SCALARS and plain_data.is_small(value):
                self._copies[key] = plain_data.copied(value)
            if isinstance(value, torch.Tensor | np.ndarray):
                self._originals[key] = weakref.ref(value)
            elif isinstance(value, _CONTAINERS):
                self._originals[key] = lambda value=value: value  # type: ignore[misc]

    def held(self) -> dict[str, Any]:
        """Those that the next checkpoint would have. A module in a container is often there to be left out."""
        return self._worth_saving(self._contents())

    def state_dict(self) -> dict[str, Any]:
        initial = self.initial or {}
        contents = self._contents()
        changed = {
            key: value
            for key, value in contents.plain.items()
            if plain_data.summary(value) != initial.get(key, _ABSENT)
        }
        self._warn_of_unsaved(contents)
        return {
            "changed": changed,
            "in_place": [key for key in changed if key in self._originals and self._originals[key]() is changed[key]],
            "trackers": {path: len(tracker) for path, tracker in self._trackers().items()},
            "members": {key: member.name for key, member in contents.members.items()},
            "held": {key: _state_of(thing) for key, thing in self._worth_saving(contents).items()},
            "frozen": self._frozen(),
            "frozen_at_first": self._frozen_at_first,
        }

    def inherit(self, state: dict[str, Any]) -> None:
        """Change another run's state, so that what this one's set-up has frozen otherwise stays so."""
        ours = set(self._frozen_at_first)
        theirs = set(state.get("frozen_at_first", ours))
        state["frozen"] = sorted((set(state["frozen"]) - (theirs - ours)) | (ours - theirs))

    def load_state_dict(self, state: dict[str, Any], gpu: torch.device | None = None) -> None:
        """`gpu` where the state is from a run on a CPU, so that it says nothing of where its tensors belong."""
        if self.initial is None:
            return
        for path, tracker in self._trackers().items():
            _resize(tracker, state.get("trackers", {}).get(path, len(tracker)))
        frozen = set(state["frozen"])
        contents = self._contents()
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        self._load_plain(state, contents, gpu)
        for key, value in state["held"].items():
            if key in contents.held:
                get, put = accessors.required(contents.held[key])
                if gpu:
                    value = restoring.own_copy(value, restoring.Origin(), gpu, get())
                put(value)
            else:
                _warn_of_missing(key)

    def report_missing(self) -> None:
        """After the last load, since code that runs again before it may still make an object."""
        for key in self._missing:
            _warn_of_missing(key)

    def _frozen(self) -> list[str]:
        return [name for name, parameter in self.module.named_parameters() if not parameter.requires_grad]

    def _warn_of_unsaved(self, contents: Contents) -> None:
        for key, value in contents.opaque.items():
            is_iterator = isinstance(value, Iterator) and not isinstance(value, (io.IOBase, *variables.TORCH_DATA))
            is_new_record = hasattr(type(value), "_fields") and self._records.get(key) is not value
            if is_iterator or is_new_record or (isinstance(value, _CONTAINERS) and key in self._originals):
                warn(
                    f"The attribute '{_label(key)}' ({type(value).__name__}) cannot be saved, so a resume would lose "
                    "it. Hold that state as tensors, numbers, text and plain containers, or in an object with "
                    "state_dict."
                )

    def _load_plain(self, state: dict[str, Any], contents: Contents, gpu: torch.device | None) -> None:
        owners = contents.owners
        self._missing = []
        values = {}
        in_place = set(state.get("in_place", ()))
        for key, first in (self.initial or {}).items():
            # Format 1 may know nothing of the user's own objects.
            if key in state["changed"] or key in contents.held or ("in_place" not in state and key.count(":") > 1):
                continue
            if type(first) in SCALARS:
                values[key] = first
            elif "in_place" in state and key in self._copies and plain_data.summary(contents.plain.get(key)) != first:
                values[key] = plain_data.copied(self._copies[key])
                in_place.add(key)
        for key, name in state.get("members", {}).items():
            if key in contents.members:
                values[key] = type(contents.members[key])[name]
            else:
                self._missing.append(key)
        for key, value in (values | state["changed"]).items():
            path, _, name = key.rpartition(":")
            if path not in owners:
                if key in state["changed"]:
                    self._missing.append(path)
                continue
            if gpu:
                value = _placed(value, owners[path], name, gpu)
            if key in in_place and key in self._originals:
                value = plain_data.filled(self._originals[key](), value)
            _assign(owners[path], name, value)

    def _trackers(self) -> dict[str, Any]:
        """torchmetrics' MetricTracker gains a metric in each epoch."""
        layers = self.module.named_modules()
        return {path: each for path, each in layers if isinstance(each, nn.ModuleList) and hasattr(each, "increment")}

    def _worth_saving(self, contents: Contents) -> dict[str, Any]:
        return {
            key: thing
            for key, thing in contents.held.items()
            if key not in contents.hidden or variables.sample(thing.parameters()) != self._hidden.get(key)
        }

    def _contents(self) -> Contents:
        search = Search(
            dict(self.module.named_modules()) | self.others(),
            managed=[*self.managed(), *self.module.parameters()],
            outside=self.outside(),
            ignore=self.ignore,
            trained=self._trained,
            tables=self._tables,
        )
        return search.run()


def _resize(tracker: Any, length: int) -> None:
    for name, _ in list(tracker.named_children())[length:]:
        delattr(tracker, name)
    for _ in range(len(tracker), length):
        tracker.increment()


def _label(key: str) -> str:
    return key.replace(":", ".").lstrip(".")


def _warn_of_missing(key: str) -> None:
    warn(
        f"'{_label(key)}' does not exist yet, so it cannot be restored and the resume may not be exact. "
        "Make it during set-up."
    )


def _state_of(thing: object) -> Any:
    get, _ = accessors.required(thing)
    return get()


def _placed(value: Any, owner: Any, name: str, gpu: torch.device) -> Any:
    """On the GPU if what it replaces is. A torchmetrics object keeps its lists there too, though they start empty."""
    is_metric = hasattr(owner, "compute_on_cpu") and name in owner.metric_state and not owner.compute_on_cpu
    if is_metric or any(each.device == gpu for each in restoring.tensors_in(getattr(owner, name, None))):
        return pytree.tree_map_only(torch.Tensor, lambda each: each.to(gpu), value)
    return value


def _assign(owner: Any, name: str, value: Any) -> None:
    current = variables.own_attributes(owner).get(name)
    if objects.is_parameter(owner, name):  # a weight that is not pruned yet
        return
    if objects.is_buffer(owner, name):
        objects.set_buffer(owner, name, value)
    elif isinstance(current, list) and isinstance(value, list):
        current[:] = value  # in place, since others may hold it
    elif type(owner).__dictoffset__:
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)
