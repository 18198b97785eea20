"""The torch calls that a loss_fn makes, with their Python arguments: what a captured graph would freeze."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from runner.device.private import pytree

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique", "equal", "allclose"}
_READS |= {f"__{name}__" for name in ("bool", "float", "int", "index", "array", "format", "repr", "contains")}
_GRADIENT = vars(torch.Tensor.__base__)["grad"].__get__
_running: list["Trace"] = []


class Trace(TorchFunctionMode):
    """At the level of Python's calls, since a dispatch mode makes torch choose other formulas, and so other bits."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None
        self.calls: list[tuple[str, list[Any]]] = []
        self.outside: list[torch.Tensor] = []  # which a graph needs alive
        self._made = WeakIdKeyDictionary()
        self._count = 0

    def around(self, loss_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def traced(batch: Any) -> Any:
            self.note_made(batch)
            with self._watching_random(), self._on():
                output = loss_fn(batch)
            self.note_call("what it returns", pytree.tree_leaves(output))
            return output

        return traced

    def difference(self, earlier: "Trace") -> str | None:
        for (name, old), (other, new) in zip(
            [*earlier.calls, ("nothing", [])], [*self.calls, ("nothing", [])], strict=False
        ):
            if name != other or len(old) != len(new):
                return f"it called {other} where it had called {name}"
            for a, b in zip(old, new, strict=True):
                if a != b:
                    return (
                        f"{name} got {b} where it had got {a}" if isinstance(a, str) else f"{name} got another tensor"
                    )
        return None

    def note_call(self, name: str, arguments: list[Any]) -> None:
        self.calls.append((name, list(map(self._described, arguments))))

    def note_made(self, value: Any) -> None:
        for each in pytree.tree_leaves(value):
            if isinstance(each, torch.Tensor) and each not in self._made:
                self._made[each] = self._count
                self._count += 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "a call")
        given = pytree.tree_leaves((args, kwargs or {}))
        self.note_call(name, given)
        result = func(*args, **kwargs or {})
        if name in _READS:
            self.obstacle = f"it reads a tensor back, through {name}"
        elif self._is_earlier_gradient(func, result):
            self.obstacle = "it reads a gradient of an earlier step"
        elif any(map(self._is_elsewhere, (*given, result))):
            self.obstacle = self.obstacle or f"it calls {name} on a tensor that is not on {self.device}"
        self.note_made([each for each in pytree.tree_leaves(result) if all(each is not other for other in given)])
        return result

    def _is_earlier_gradient(self, func: Any, result: Any) -> bool:
        return func == _GRADIENT and result is not None and not any(call == "backward" for call, _ in self.calls)

    def _is_elsewhere(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device != self.device

    def _described(self, value: Any) -> Any:
        if isinstance(value, slice):
            return f"{self._described(value.start)}:{self._described(value.stop)}:{self._described(value.step)}"
        if not isinstance(value, torch.Tensor):
            return value.__qualname__ if hasattr(value, "__code__") else repr(value)
        if value in self._made or value.grad_fn is not None or value.layout != torch.strided:
            return self._made.get(value), value.shape
        self.outside.append(value)
        return "outside", value.data_ptr(), value.shape

    @contextlib.contextmanager
    def _watching_random(self) -> Iterator[None]:
        before = _random_state()
        yield
        if before != _random_state():
            self.obstacle = "it draws random numbers from Python or NumPy"

    @contextlib.contextmanager
    def _on(self) -> Iterator[None]:
        _running.append(self)
        try:
            with self:
                yield
        finally:
            _running.pop()


def unseen(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For compiled code, which would compile the trace too."""
    if not _running:
        return call(*args, **kwargs)
    trace = _running[-1]
    with aside("a compiled module", (args[1:], kwargs)):
        result = call(*args, **kwargs)
        trace.note_made(result)
    return result


@contextlib.contextmanager
def aside(name: str, arguments: Any) -> Iterator[None]:
    """What happens inside counts as one call with these arguments."""
    if not _running:
        yield
        return
    trace = _running.pop()
    trace.__exit__(None, None, None)
    try:
        trace.note_call(name, pytree.tree_leaves(arguments))
        yield
    finally:
        _running.append(trace.__enter__())


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For code that runs inside a traced call, where the trace is off and so cannot be set aside."""
    outer = list(_running)
    _running.clear()
    try:
        yield
    finally:
        _running[:] = outer


def note_obstacle(reason: str) -> None:
    if _running:
        _running[-1].obstacle = reason


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
