"""Storing one set's rows as numbered Parquet parts that have one schema."""

import base64
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from runner.common.errors import ConfigError
from runner.records.predictions import PredictionDir, part_name

PART_BYTES = 1 << 26
_MOST_BATCHES = 4096  # in a part, since each costs some memory however small it is
_SHORTEST_SECONDS = 2.0
_LONGEST_SECONDS = 300.0


class PartWriter:
    """Rank 0's. It holds at most one part's rows."""

    def __init__(self, folder: PredictionDir, name: str, check_current: Callable[[], None]) -> None:
        """`check_current` raises if another command or attempt has the folder now."""
        self._folder = folder
        self._name = name
        self._check_current = check_current
        self.stored = folder.open_set(name)
        self.rows = self.stored.rows
        self._schema = _decoded(self.stored.schema) if self.stored.schema else None
        self._waiting: list[pa.Table] = []
        self._bytes = 0
        self._mark: Any = self.stored.mark
        self._began = self._flushed = time.monotonic()

    @property
    def batches(self) -> int:
        return self.stored.batches + len(self._waiting)

    def add(self, batches: list[pa.Table], mark: Any) -> None:
        """The batches of one turn, and the data's mark after them."""
        for rows in batches:
            self._widen(rows.schema)
            self._waiting.append(rows)
            self._bytes += rows.nbytes
            self.rows += len(rows)
        self._mark = mark
        # A kill costs at most a fifth of the time so far, and a long job still makes few files.
        patience = min(_LONGEST_SECONDS, max(_SHORTEST_SECONDS, (self._flushed - self._began) / 4))
        is_full = self._bytes >= PART_BYTES or len(self._waiting) >= _MOST_BATCHES
        if is_full or time.monotonic() - self._flushed >= patience:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        stored = self.stored
        rows = pa.concat_tables(map(self._conformed, self._waiting))
        self._write(stored.parts, rows)
        schema = base64.b64encode(rows.schema.serialize()).decode()
        self._record(
            batches=self.batches,
            rows=self.rows,
            parts=stored.parts + 1,
            mark=self._mark,
            schema=schema,
            narrower=stored.narrower if schema == stored.schema else stored.parts,
        )
        self._waiting = []
        self._bytes = 0
        self._flushed = time.monotonic()

    def finish(self) -> None:
        """A reader takes its types from the first part, so those that have narrower ones are written again."""
        self.flush()
        if not self.stored.batches:
            raise ConfigError(f"The data set of '{self._name}' is empty.")
        for number in range(self.stored.narrower):
            with self._folder.store.reader(part_name(self._name, number)) as file:
                rows = pq.ParquetFile(pa.BufferReader(file.read())).read()
            self._write(number, self._conformed(rows))
        self._record(narrower=0, finished=True)

    def _widen(self, schema: pa.Schema) -> None:
        """A first batch may have had only None or empty lists in a column, or only whole numbers."""
        known = schema if self._schema is None else self._schema
        if set(schema.names) != set(known.names):
            raise ConfigError(
                f"The batches of '{self._name}' must have the same columns, but {known.names} became {schema.names}. "
                "Give None for a missing value."
            )
        try:
            self._schema = known if schema == known else pa.unify_schemas([known, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise ConfigError(f"A column of '{self._name}' changes its type between batches. {error}.") from None

    def _conformed(self, rows: pa.Table) -> pa.Table:
        assert self._schema is not None
        try:
            return rows if rows.schema == self._schema else rows.select(self._schema.names).cast(self._schema)
        except pa.ArrowException as error:
            raise ConfigError(f"A column of '{self._name}' changes its type between batches. {error}.") from None

    def _write(self, number: int, rows: pa.Table) -> None:
        self._check_current()
        # A dictionary of values that never repeat would take most of the time.
        repeating = [field.name for field in rows.schema if not pa.types.is_nested(field.type)]
        with self._folder.store.writer(part_name(self._name, number)) as file:
            try:
                pq.write_table(rows, file, use_dictionary=repeating)
            except pa.ArrowNotImplementedError as error:
                raise ConfigError(f"Parquet cannot hold a column of '{self._name}'. {error}") from None

    def _record(self, **changes: Any) -> None:
        self.stored = dataclasses.replace(self.stored, **changes)
        self._folder.write_set(self._name, self.stored)


def _decoded(schema: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(schema)))
