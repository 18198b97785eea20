"""What a prediction function returns, as Arrow's columns."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from runner.common.errors import ConfigError
from runner.common.format import plural

_IN_NUMPY = (torch.float16, torch.float32, torch.float64)


def table(name: str, output: object, size: int | None) -> pa.Table:
    """`size` is the batch's number of samples, where that is known."""
    if not isinstance(output, Mapping) or not output:
        kind = "an empty one" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ConfigError(f"The function of '{name}' must return a dict of columns, such as {{'y': y}}, not {kind}.")
    columns = {}
    for key, value in output.items():
        title = f"The column '{key}' of '{name}'"
        try:
            column = _column(value, title)
        except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
            raise ConfigError(
                f"{title} cannot be stored ({error}). A column's rows are of one kind: numbers, text, bytes, "
                "tensors, or lists or dicts of those."
            ) from None
        size = len(column) if size is None else size
        if len(column) != size:
            raise ConfigError(
                f"{title} has {plural(len(column), 'row')}, for a batch of {plural(size, 'sample')}. Return one row "
                "for each sample. A row may hold a list, such as a sample's boxes or tokens."
            )
        columns[str(key)] = column
    return pa.table(columns)


def _column(value: Any, title: str) -> pa.Array:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value
    if isinstance(value, Mapping) and value:
        return pa.StructArray.from_arrays([_column(each, title) for each in value.values()], list(map(str, value)))
    if isinstance(value, torch.Tensor) or hasattr(value, "__array__"):
        array = _as_numpy(value)
        if array.ndim:
            return _nested(array) if array.dtype.kind in "biuf" else pa.array(_row(array))
    elif isinstance(value, list | tuple | range):
        return pa.array([_row(each) for each in value])
    raise ConfigError(f"{title} is a single {type(value).__name__}. It needs a tensor or a list with a row a sample.")


def _as_numpy(value: Any) -> np.ndarray:
    """A type that Parquet lacks becomes one that holds it exactly."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.layout != torch.strided:
            value = value.to_dense()
        if value.is_quantized:
            value = value.dequantize()
        if value.is_floating_point() and value.dtype not in _IN_NUMPY:
            value = value.float()
        value = value.numpy(force=True)
    array = np.asarray(value)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def _nested(array: np.ndarray) -> pa.Array:
    """Lists of no fixed length, since another batch may be padded to another."""
    values = pa.array(array.reshape(-1))
    for depth in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:depth]) + 1) * array.shape[depth]
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return values


def _row(value: Any) -> Any:
    """Arrow infers the types of numpy's numbers and vectors, and of Python's containers."""
    if isinstance(value, torch.Tensor | np.ndarray):
        array = _as_numpy(value)
        if array.ndim == 0:
            return array[()]
        return array if array.ndim == 1 and array.dtype.kind in "biuf" else [_row(each) for each in array]
    if isinstance(value, Mapping):
        return {str(key): _row(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_row(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def packed(rows: pa.Table) -> bytes:
    """For another rank. It is also a copy, so the function may use its tensors again."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def unpacked(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
