"""What a worker needs of Ray Data. Its launcher provides that, since the packages that train never import Ray."""

from collections.abc import Generator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from runner.common.errors import RunnerError

Columns = dict[str, Any]  # NumPy arrays of one length


class PipelineFailed(RunnerError):
    """A data pipeline has ended in an error. It `may_pass` if a process, a node or the network was at fault."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


class Split(Protocol):
    """One part of an execution's output. It can be pickled, and read on any rank."""

    def blocks(self) -> Generator[Columns, None, None]:
        """One lap's. The first comes only once every split is being read. Raises PipelineFailed."""


class Execution(Protocol):
    """A data set that Ray executes once a lap, for all of its splits together."""

    @property
    def splits(self) -> Sequence[Split]: ...

    def prepare(self, lap: int, cpus: int | None) -> int:
        """Before each lap, whose number is a part of the pipeline's seeds. Raises PipelineFailed.

        Ray cuts its input by the cluster's CPUs. It returns their number, for a resume to give as `cpus`.
        """

    def end(self) -> None:
        """Stop its tasks and its actors."""


class Executor(Protocol):
    """Starts executions."""

    def __call__(self, dataset: Any, splits: int) -> Execution: ...


executor: ContextVar[Executor] = ContextVar("executor")


def is_ray_dataset(data: object) -> bool:
    return any((kind.__module__, kind.__name__) == ("ray.data.dataset", "Dataset") for kind in type(data).__mro__)


def is_ray_iterator(data: object) -> bool:
    """Whether it is what `iter_torch_batches`, `iter_rows`, `iterator` and the like return."""
    return type(data).__module__.startswith("ray.data.") and not is_ray_dataset(data)
