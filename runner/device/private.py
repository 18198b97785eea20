"""The private APIs of torch's tensors, global hooks and CUDA warnings, and of torchmetrics 1.9."""

import contextlib
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

pytree = _pytree
# The texts of two warnings, under torch.cuda.set_sync_debug_mode.
WAIT_WARNING = "called a synchronizing CUDA operation"
DEBUG_MODE_WARNING = "Synchronization debug mode"
_METRICS = "torchmetrics.utilities.data"


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place. An inference tensor has none, and only inference mode can change one."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `values()`, it takes a tensor that is not coalesced."""
    return tensor._values()


def weak_identity_set(tensors: Iterable[torch.Tensor]) -> Container[torch.Tensor]:
    """A WeakSet would compare tensors by their elements."""
    return WeakIdKeyDictionary(dict.fromkeys(tensors, True))


@contextlib.contextmanager
def global_hooks_restored() -> Iterator[None]:
    """Afterwards the hooks on all modules and on all optimizers are those that there were before."""
    tables = []
    for module in (torch.nn.modules.module, sys.modules[torch.optim.Optimizer.__module__]):
        for name, table in vars(module).items():
            if name.startswith("_global_") and isinstance(table, dict):
                tables.append((table, dict(table)))
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)


def _bincount(x: torch.Tensor, minlength: int | None = None) -> torch.Tensor:
    """It runs with the globals of torchmetrics' module, which has `torch` too."""
    return torch.bincount(x, minlength=len(torch.unique(x)) if minlength is None else minlength)


@contextlib.contextmanager
def metrics_counting_as_usual() -> Iterator[None]:
    """In torch's deterministic mode, torchmetrics counts by comparing every sample with every cell of a matrix.

    That takes samples x classes^2 x 8 bytes, though torch.bincount is deterministic for it. Many of its modules
    import the function by name, so its code is what is replaced.
    """
    originals: list[tuple[FunctionType, CodeType]] = []

    def replace(module: ModuleType) -> None:
        if function := getattr(module, "_bincount", None):
            originals.append((function, function.__code__))
            function.__code__ = _bincount.__code__

    class OnImport:
        """Importing torchmetrics for a run that has no use for it would take seconds."""

        def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
            if name != _METRICS:
                return None
            spec = PathFinder.find_spec(name, path)
            if spec:
                loader: Any = spec.loader
                load = loader.exec_module

                def load_and_replace(module: ModuleType) -> None:
                    load(module)
                    replace(module)

                loader.exec_module = load_and_replace
            return spec

    if _METRICS in sys.modules:
        replace(sys.modules[_METRICS])
    finder = OnImport()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for function, code in originals:
            function.__code__ = code


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one kernel, where the device has one."""
    torch._foreach_copy_(targets, sources)


def add_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_add_(targets, sources)


def norms_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, 2.0))
