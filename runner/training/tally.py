"""Joining what the ranks' batches add to torchmetrics objects, in the order in which one process would add it.

Most metrics are additive: each batch starts from empty states, and the states are added up afterwards. Of any other
metric, such as a correlation, the calls are noted, and every rank makes them all again.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from runner.common.errors import ConfigError
from runner.device.private import pytree
from runner.distributed import parcels
from runner.introspection import holdings
from runner.introspection.holdings import Holdings
from runner.introspection.walk import Part
from runner.training import private
from runner.training.context import Context

_MOST_FLOATS_FOR_A_BATCH = 4096  # a larger state is summed on its rank, so that memory does not grow with the set
METHODS = ("update", "forward", "compute", "reset")
_OPERATIONS: dict[str | None, Callable[[Any, Any], Any]] = {"sum": torch.add, "min": torch.min, "max": torch.max}


class _Call(NamedTuple):
    metric: str
    method: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: torch.dtype | None


@dataclass
class _Share:
    """One rank's. Whatever has an order comes with its batch's number."""

    states: dict[tuple[str, str], list[tuple[int, Any]]] = field(default_factory=lambda: defaultdict(list))
    updates: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    calls: list[tuple[int, _Call]] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)


class Tally:
    """One pass over a set. It follows the metrics that `roots` hold, and notices if anything else there changes."""

    def __init__(self, context: Context, roots: list[Part], ignored: holdings.Ignored = lambda value: ()) -> None:
        self._context = context
        self._callers_ignored = ignored
        self.metrics = _metrics_in(holdings.reachable(roots, ignored))
        repeated = [each for each in self.metrics.values() if not _is_additive(each)]
        self._repeated = {id(part) for each in repeated for part in each.modules()}
        self._additive = {name: each for name, each in self.metrics.items() if id(each) not in self._repeated}
        self._repeated_before = Holdings(Part(type(each).__name__, each) for each in repeated)
        self._rest_before = Holdings(roots, self._ignored)
        self._share = _Share()
        self._number = 0  # of the batch under way
        self._is_in_a_call = False

    def _ignored(self, value: object) -> Container[str] | None:
        if id(value) in self._repeated:
            return None
        if private.is_metric(value):
            return {*private.state_reductions(value), *private.METRIC_BOOKKEEPING}
        return self._callers_ignored(value)

    def note_obstacle(self, reason: str) -> None:
        """Why dividing this set would change its scores."""
        if reason not in self._share.obstacles:
            self._share.obstacles.append(reason)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Around this rank's batches. Afterwards the metrics are as they were before."""
        with contextlib.ExitStack() as stack:
            for metric in self._additive.values():
                stack.callback(_put_states, metric, *_take_states(metric))
                stack.enter_context(private.groups_left_as_they_are(metric))
            for name, metric in self.metrics.items():
                for method in METHODS:
                    stack.enter_context(wrapped(metric, method, functools.partial(self._call, name, method)))
            yield
        _undo(self._repeated_before)

    @contextlib.contextmanager
    def batch(self, number: int) -> Iterator[None]:
        self._number = number
        yield
        for name, metric in self._additive.items():
            if private.update_count(metric):
                count, states = _take_states(metric)
                self._share.updates[name] += count
                for state, reduction in private.state_reductions(metric).items():
                    self._keep(name, state, reduction, states[state])

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Around a batch that does not count."""
        share, self._share = self._share, _Share()
        with self.batch(0):
            yield
        self._share = share

    def _call(self, name: str, method: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_a_call:  # a wrapper's or a collection's call on its members, or forward's on update
            return function(*args, **kwargs)
        if method in ("compute", "reset"):
            self.note_obstacle(f"a batch calls {name}.{method}(), which involves the batches before it")
        elif name not in self._additive:
            kind = self._context.device.torch.type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            arguments = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (args, kwargs))
            self._share.calls.append((self._number, _Call(name, method, arguments, autocast)))
        self._is_in_a_call = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_in_a_call = False

    def _keep(self, name: str, state: str, reduction: str | None, value: Any) -> None:
        kept = self._share.states[name, state]
        if isinstance(value, list):
            kept.append((self._number, list(value)))  # the members of a collection may share one list
            return
        is_rounded = reduction == "sum" and (value.is_floating_point() or value.is_complex())
        if reduction == "mean" or (is_rounded and value.numel() <= _MOST_FLOATS_FOR_A_BATCH):
            kept.append((self._number, value))
            return
        if is_rounded and self._context.settings.train.virtual_workers:
            self.note_obstacle(f"{name}.{state} is too large to keep for each batch")
        kept[:] = [(self._number, _OPERATIONS[reduction](kept[0][1], value) if kept else value)]

    def join(self, *, is_divided: bool) -> str | None:
        """Add all ranks' batches to the metrics. Or else undo all that this rank's have changed, and say why."""
        group = self._context.group
        for name in self._rest_before.changes()[:1]:
            self.note_obstacle(f"the batches change {name}")
        self._check_constants()
        obstacles = list(itertools.chain(*group.exchange("checking a divided set", self._share.obstacles)))
        if obstacles:
            _undo(self._rest_before)
            return obstacles[0]
        shares = parcels.exchange(group, "joining metrics", self._share)
        if not is_divided:  # every rank has had all of it
            shares = shares[:1]
        self._context.seed("joining metrics")
        self._add_states(shares)
        for call in in_order([each.calls for each in shares]):
            args, kwargs = call.arguments
            with torch.autocast(self._context.device.torch.type, call.autocast, enabled=call.autocast is not None):
                getattr(self.metrics[call.metric], call.method)(*args, **kwargs)
        return None

    def _check_constants(self) -> None:
        """torchmetrics declares a constant as a state that is averaged. A true average has no weights to join it by."""
        for (name, state), kept in self._share.states.items():
            metric = self.metrics[name]
            if private.state_reductions(metric)[state] == "mean":
                default = private.state_default(metric, state)
                if not all(torch.equal(value, default) for _, value in kept):
                    self.note_obstacle(f"{name}.{state} is a mean with no count")

    def _add_states(self, shares: list[_Share]) -> None:
        for name, metric in self._additive.items():
            count = sum(each.updates[name] for each in shares)
            if not count:
                continue
            private.set_update_count(metric, private.update_count(metric) + count)
            for state, reduction in private.state_reductions(metric).items():
                before = getattr(metric, state)
                values = in_order([each.states[name, state] for each in shares])
                if isinstance(before, list):
                    setattr(metric, state, list(itertools.chain(before, *values)))
                elif reduction != "mean":
                    setattr(metric, state, functools.reduce(_OPERATIONS[reduction], values, before))


def in_order(ranks: list[list[tuple[int, Any]]]) -> list[Any]:
    """The ranks' values, by the numbers of their batches."""
    return [value for _, value in sorted(itertools.chain(*ranks), key=lambda each: each[0])]


def _metrics_in(parts: Iterable[Part]) -> dict[str, Any]:
    """By a name that is the same on every rank."""
    found: dict[str, Any] = {}
    for name, value, _ in parts:
        if private.is_metric(value):
            while name in found:
                name += "'"
            found[name] = value
    return found


def _is_additive(metric: Any) -> bool:
    """With all that it holds. `full_state_update` says that an update depends on the states before it."""
    for each in filter(private.is_metric, metric.modules()):
        reductions = private.state_reductions(each)
        is_wrapper = any(map(private.is_metric, each.children()))
        if getattr(type(each), "full_state_update", None) or (is_wrapper and reductions):
            return False
        for state, reduction in reductions.items():
            default = private.state_default(each, state)
            if isinstance(default, list):
                adds = reduction in ("cat", None) and isinstance(getattr(each, state), list)
            else:
                adds = reduction in ("min", "max", "mean") or (reduction == "sum" and not default.any())
            if not adds:
                return False
    return True


def _take_states(metric: Any) -> tuple[int, dict[str, Any]]:
    """Its count of updates and its states, in whose place it gets empty ones."""
    names = private.state_reductions(metric)
    taken = private.update_count(metric), {name: getattr(metric, name) for name in names}
    _put_states(metric, 0, {name: private.state_default(metric, name) for name in names})
    return taken


def _put_states(metric: Any, count: int, states: dict[str, Any]) -> None:
    private.set_update_count(metric, count)
    for name, value in states.items():
        setattr(metric, name, value)


@contextlib.contextmanager
def wrapped(metric: Any, method: str, around: Callable[..., Any]) -> Iterator[None]:
    own = vars(metric)
    before = own.get(method)
    function = getattr(metric, method)
    own[method] = functools.update_wrapper(functools.partial(around, function), function)
    try:
        yield
    finally:
        del own[method]
        if before:
            own[method] = before


def _undo(before: Holdings) -> None:
    for name in before.put_back():
        raise ConfigError(
            f"The batches of a validation or test change {name}, which cannot be joined across workers or "
            "put back. Collect results in a torchmetrics object, or set validate.divide=false."
        )
