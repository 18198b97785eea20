"""What a prediction function may return, and how it reads back from Parquet."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from runner.common.errors import ConfigError
from runner.records.predictions import PredictionDir
from runner.storage import open_store
from runner.training import columns, parquet


def stored(folder, *outputs):
    """Each output is a part of its own, written by a writer of its own, as after a kill."""
    predictions = PredictionDir(open_store(folder))
    for output in outputs:
        writer = parquet.PartWriter(predictions, "set", lambda: None)
        writer.add([columns.unpacked(columns.packed(columns.table("set", output, 2)))], None)
        writer.flush()
    writer.finish()
    predictions.finish()
    return pq.read_table(folder)


@pytest.mark.parametrize("shape", [(2,), (2, 3), (2, 0), (2, 3, 0, 2), (2, 2, 1, 3)])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float64"])
def test_a_tensor_keeps_its_shape_and_its_values(tmp_path, shape, dtype):
    tensor = (9 * torch.rand(shape[::-1])).to(getattr(torch, dtype)).permute(*reversed(range(len(shape))))
    column = stored(tmp_path, {"x": tensor})["x"]
    assert column.to_pylist() == tensor.tolist()
    kind = column.type
    for _ in shape[1:]:
        kind = kind.value_type
    assert kind == pa.from_numpy_dtype("float32" if dtype in ("bfloat16", "float8_e4m3fn") else dtype)


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        (["é", None], ["é", None]),
        (np.array(["a", "b"]), ["a", "b"]),
        (pd.Series(["a", "b"]), ["a", "b"]),
        ((b"\0", b""), [b"\0", b""]),
        ([Path("a"), Path("b")], ["a", "b"]),
        ([torch.tensor(1), torch.tensor(2)], [1, 2]),
        ([torch.ones(0, 2), torch.ones(1, 2, requires_grad=True)], [[], [[1, 1]]]),
        ([{"box": torch.ones(2), "tags": ["a"]}] * 2, [{"box": [1, 1], "tags": ["a"]}] * 2),
        ({"a": torch.arange(2), "b": ["x", "y"]}, [{"a": 0, "b": "x"}, {"a": 1, "b": "y"}]),
        (torch.tensor([1 + 2j, 3j]), [[1, 2], [0, 3]]),
        (torch.eye(2).to_sparse(), [[1, 0], [0, 1]]),
    ],
)
def test_text_lists_and_dicts_are_columns(tmp_path, value, rows):
    assert stored(tmp_path, {"x": value})["x"].to_pylist() == rows


def test_types_that_show_only_in_a_later_part_apply_to_the_earlier_ones(tmp_path):
    first = {"note": [None, None], "boxes": [[], []], "score": [0, 1], "padded": torch.ones(2, 1)}
    second = {"padded": torch.ones(2, 2), "note": ["a", None], "boxes": [[1], []], "score": [0.5, 1]}
    assert stored(tmp_path, first, second, first).to_pydict() == {
        "note": [None, None, "a", None, None, None],
        "boxes": [[], [], [1], [], [], []],
        "score": [0, 1, 0.5, 1, 0, 1],
        "padded": [[1], [1], [1, 1], [1, 1], [1], [1]],
    }


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ([torch.ones(2)], "must return a dict of columns, .* not a Tensor"),
        ([{}], "not an empty one"),
        ([{"x": torch.ones(3)}], "'x' of 'set' has 3 rows, for a batch of 2 samples"),
        ([{"x": torch.tensor(1.0)}], "is a single Tensor"),
        ([{"x": "ab"}], "is a single str"),
        ([{"x": [object(), object()]}], "cannot be stored"),
        ([{"x": [1, "a"]}], "cannot be stored"),
        ([{"x": ["\udc80", "a"]}], "cannot be stored"),
        ([{"x": [{}, {}]}], "Parquet cannot hold"),
        ([{"x": [1, 2]}, {"y": [1, 2]}], "must have the same columns"),
        ([{"x": [1, 2]}, {"x": ["a", "b"]}], "changes its type"),
    ],
)
def test_what_cannot_be_rows_is_refused_by_name(tmp_path, outputs, words):
    with pytest.raises(ConfigError, match=words):
        stored(tmp_path, *outputs)
