"""A folder of predictions: its Parquet parts, how far each set has come, and whether it is finished.

    NAME/part-000000.parquet   each set's rows, in order
    UNFINISHED                 here and in NAME/, until the last row is stored
    _SUCCESS                   written last
    _runner/                   the records, the lease and the attempts

Readers of Parquet pass over names that begin with an underscore. They fail on UNFINISHED, which is its purpose.
"""

from dataclasses import asdict, dataclass
from typing import Any

from runner.common.errors import ConfigError, StorageError
from runner.records import removal
from runner.storage import LocalStore, Store

WORK = "_runner"
UNFINISHED = "UNFINISHED"
_SUCCESS = "_SUCCESS"
_NOTICE = b"These predictions are not complete. The same `runner predict` command continues them.\n"
START_AGAIN = "Give another folder with -o, or delete this one."


@dataclass
class SetRecord:
    """How much of one set is stored. It is written after each part, so a part beyond it is written again."""

    batches: int = 0
    rows: int = 0
    parts: int = 0
    mark: Any = None  # what the data needs to go on from there, and to see that it has not changed
    schema: str = ""  # Arrow's, in base64
    narrower: int = 0  # so many of the first parts were written before a column's type was widened
    finished: bool = False


def part_name(name: str, number: int) -> str:
    return f"{name}/part-{number:06d}.parquet"


class PredictionDir:
    """The folder of `runner predict -o`, which may not exist yet."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.work = store.child(WORK)

    @property
    def origin(self) -> dict[str, Any] | None:
        """The run, the checkpoint and the settings that the rows come from."""
        return self.work.get_record(removal.PREDICTION_RECORD)

    @property
    def is_taken(self) -> bool:
        """By something else."""
        others = (name for name in self.store.names() if name != WORK)
        return self.origin is None and any(map(self.store.has_files, others))

    @property
    def is_finished(self) -> bool:
        return self.store.exists(_SUCCESS)

    def sets(self) -> dict[str, SetRecord]:
        return stored_sets(self.work)

    def begin(self, origin: dict[str, Any]) -> None:
        self.work.put_record(removal.PREDICTION_RECORD, origin)
        self.store.put(UNFINISHED, _NOTICE)
        for name, record in self.sets().items():
            if not record.batches:  # the code may no longer declare it
                self.store.delete_object(part_name(name, 0))
                self.store.delete_object(f"{name}/{UNFINISHED}")
                self.work.delete_object(f"sets/{name}.json")

    def open_set(self, name: str) -> SetRecord:
        record = self.sets().get(name) or SetRecord()
        if not record.finished:
            self.write_set(name, record)
            self.store.put(f"{name}/{UNFINISHED}", _NOTICE)
        return record

    def write_set(self, name: str, record: SetRecord) -> None:
        self.work.put_record(f"sets/{name}.json", asdict(record))

    def check_parts(self) -> None:
        for name, record in self.sets().items():
            present = {f"{name}/{each}" for each in self.store.names(name)}
            for number in range(record.parts):
                if part_name(name, number) not in present:
                    raise ConfigError(f"{self.store.label} has lost {part_name(name, number)}. {START_AGAIN}")

    def finish(self) -> None:
        sets = self.sets()
        if left := [name for name, record in sets.items() if not record.finished]:
            raise ConfigError(
                f"{self.store.label} has a part of '{left[0]}', which main no longer declares. {START_AGAIN}"
            )
        for marker in [*(f"{name}/{UNFINISHED}" for name in sets), UNFINISHED]:
            if not self.store.delete_object(marker):
                raise StorageError(f"Every row is stored, but {marker} cannot be deleted in {self.store.label}.")
        if isinstance(self.store, LocalStore):  # what a kill left half written
            for path in self.store.root.glob("*/.part-*.parquet.*.part"):
                path.unlink(missing_ok=True)
        origin = self.origin or {}
        rows = {name: record.rows for name, record in sets.items()}
        self.store.put_record(_SUCCESS, {"run": origin.get("run"), "step": origin.get("step"), "rows": rows})


def stored_sets(work: Store) -> dict[str, SetRecord]:
    records = {file.removesuffix(".json"): work.get_record(f"sets/{file}") for file in work.names("sets")}
    return {name: SetRecord(**record) for name, record in records.items() if record}
