"""How the splits of a Ray data set become batches. Blocks in a list stand in for Ray, which test_ray_data.py has."""

from dataclasses import dataclass
from pathlib import Path

import kit
import numpy as np
import pipeline
import pytest
import torch
from harness import assert_same_run, column, weights
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import runner
from runner.common.errors import ConfigError, RunFailed
from runner.data.ray_rows import Rows
from runner.data.ray_splits import drawn_from, even_parts
from runner.lifecycle import pipelines

UNEVEN = [3, 41, 0, 7, 1, 18]  # 70 rows
MEAN_SQUARE = sum(each**2 for each in range(pipeline.HELD_OUT)) / pipeline.HELD_OUT


class Dataset:
    """The ids of each block. As Ray's does, it raises for a length or an iterator."""

    __module__ = "ray.data.dataset"

    def __init__(self, lengths, first=0):
        self.blocks = np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])

    def __len__(self):
        raise AttributeError

    def __bool__(self):
        return True

    def __iter__(self):
        raise TypeError


@dataclass
class Split:
    ids: list

    def blocks(self):
        for ids in self.ids:
            if len(ids) and kit.fault(ids[0], "block", as_rank=0):
                raise pipelines.PipelineFailed(f"The block of row {ids[0]} is corrupt.")
            yield pipeline.features({"id": ids})


class Execution:
    """Each block goes to the split that has the fewest rows, which is Ray's rule."""

    def __init__(self, dataset, count):
        kit.note("executions", "start")
        self.splits = [Split([]) for _ in range(count)]
        for ids in dataset.blocks[:: -1 if Path("reversed").exists() else 1]:
            min(self.splits, key=lambda split: sum(map(len, split.ids))).ids.append(ids)

    def prepare(self, lap, cpus):
        return 1

    def end(self):
        self.splits = []


def as_columns(samples):
    return torch.utils.data.default_collate(samples)


def main(run, cfg):
    pipelines.executor.set(Execution)
    data = Dataset(cfg.get("blocks", UNEVEN))
    held_out = Dataset([2, 20, 1])
    match cfg.get("form"):
        case "loader":
            data = DataLoader(data, batch_size=12, collate_fn=as_columns)
            held_out = DataLoader(runner.Stream(held_out), batch_size=5, collate_fn=as_columns)
        case "per_rank":
            data = runner.Stream(Dataset([[50], [9, 11]][run.rank], first=50 * run.rank), per_rank=True)
            held_out = runner.Stream(Dataset([[20], [3]][run.rank], first=20 * run.rank), per_rank=True)
        case "batched":
            data = runner.Stream(data, batched=True)
    pipeline.TRAINERS[cfg.get("trainer", "raw")](run, data, held_out)


def train(lab, overrides="", ranks=1, fork=False, **params):
    return lab.train(main, f"train.drop_last=false {overrides}", ranks=ranks, fork=fork, params=params)


def laps(lab, steps=6):
    batches = [batch for _, batch in sorted(lab.global_batches().items())]
    return [batches[start : start + steps] for start in range(0, len(batches), steps)]


def assert_each_row_once(lap, rows=70):
    assert sorted(each for batch in lap for each in batch) == list(range(rows))


@pytest.mark.any_device
@pytest.mark.parametrize("ranks", [1, 3])
def test_uneven_splits_train_as_a_plain_loop_does_on_each_row_once_a_lap(lab, trainer, ranks, device, capfd):
    run = train(lab, "checkpoint.at_start=true checkpoint.keep_last=20", ranks, trainer=trainer)
    first, second = laps(lab)
    assert list(map(len, first)) == [12, 12, 12, 12, 12, 10]
    assert_each_row_once(first)
    assert_each_row_once(second)
    assert {len(ids) for _, ids, _ in lab.notes("batch")} <= {12 // ranks, 10 // ranks, -(-10 // ranks)}
    assert {where for _, _, where in lab.notes("batch")} == {device}

    net = pipeline.network()
    net.load_state_dict({name.rpartition(".")[2]: value for name, value in weights(run, 0).items()})
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for ids in first + second:
        batch = pipeline.features({"id": np.array(ids)})
        opt.zero_grad()
        (net(torch.from_numpy(batch["x"]))[:, 0] - torch.from_numpy(batch["y"])).square().mean().backward()
        opt.step()
    torch.testing.assert_close(
        {name.rpartition(".")[2]: value for name, value in weights(run).items()}, net.state_dict()
    )
    assert column(run, "val/square") == pytest.approx({6: MEAN_SQUARE, 12: MEAN_SQUARE})
    assert list(column(run, "test/square").values()) == pytest.approx([MEAN_SQUARE])
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("overrides", ["", "validate.divide=true"])
@pytest.mark.parametrize("form", ["loader", "per_rank"])
def test_a_data_set_may_be_in_a_loader_or_a_ranks_own(lab, form, overrides):
    run = train(lab, f"train.length=1ep {overrides}", 2, form=form, trainer="lightning" if overrides else "raw")
    assert_each_row_once(*laps(lab))
    assert column(run, "val/square") == pytest.approx({6: MEAN_SQUARE})


def test_one_block_feeds_all_ranks_in_micro_batches_and_a_short_last_batch_is_dropped(lab):
    train(lab, "train.drop_last=true train.length=1ep train.batch_size=9 train.micro_batch=2", 2, blocks=[70])
    assert_each_row_once(*laps(lab, 7), rows=63)


@pytest.mark.parametrize("trainer", ["raw", pytest.param("lightning", marks=pytest.mark.soak)])
def test_a_killed_run_ends_with_the_same_bits(lab, trainer, capfd):
    for step in (2, 5, 6):
        lab.plan("kill", step=step, rank=step % 2)
    run = train(lab, "workers.restarts=3", 2, trainer=trainer)
    assert_same_run(run, train(lab.twin(), "", 2, trainer=trainer))
    assert "may repeat or miss" not in capfd.readouterr().err


@pytest.mark.parametrize(("before", "after"), [(3, 2), (1, 2)])
def test_another_worker_count_finishes_the_lap_with_its_batches(lab, before, after, capfd):
    train(lab, "train.length=2steps", before)
    train(lab, "train.length=12steps", after)
    train(lab.twin(), "train.length=6steps", before)
    first, second = laps(lab)
    assert list(map(sorted, first)) == list(map(sorted, *laps(lab.twin())))
    assert_each_row_once(second)
    assert "may repeat or miss" not in capfd.readouterr().err


def test_laps_go_on_across_epochs_of_a_fixed_length(lab):
    train(lab, "train.epoch_steps=4 train.length=2ep")
    train(lab, "train.epoch_steps=4 train.length=3ep")
    first, second = laps(lab)
    assert_each_row_once(first)
    assert_each_row_once(second)


def test_a_resume_in_another_order_says_so(lab, capfd):
    train(lab, "train.length=2steps")
    lab.write("reversed", "")
    train(lab, "train.length=3steps")
    assert "the interrupted lap may repeat or miss rows" in capfd.readouterr().err


def test_an_execution_serves_every_lap(lab):
    train(lab, "train.length=3ep")
    assert lab.notes("executions").count("start") == 3  # training, validation and the test


def test_a_fault_in_one_ranks_split_is_the_runs_error(lab):
    lab.plan("corrupt", step=3, where="block")
    with pytest.raises(RunFailed, match="The block of row 3 is corrupt"):
        train(lab, "", 2)


def test_a_last_batch_that_is_smaller_than_the_group_is_named(lab, capfd):
    train(lab, "train.length=1ep", 2, blocks=[13])
    assert "A last batch of 1 row cannot give each of 2 workers one" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "params", "message"),
    [
        ("train.virtual_workers=2", {}, "train.virtual_workers cannot be used with Ray Data"),
        ("", {"form": "batched"}, "gives rows, not ready batches"),
        ("", {"blocks": [0]}, "Is it empty"),
    ],
)
def test_what_cannot_work_is_refused(lab, overrides, params, message):
    with pytest.raises(ConfigError, match=message):
        train(lab, overrides, **params)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 20), st.integers(0, 9))
def test_a_batch_is_full_while_any_split_has_rows(ready, size, turn):
    counts = drawn_from(ready, size, turn)
    assert sum(counts) == min(size, sum(ready))
    assert all(0 <= count <= most for count, most in zip(counts, ready, strict=True))


@given(st.integers(1, 50), st.integers(1, 8))
def test_no_split_falls_behind(size, count):
    turns = [even_parts(size, count, turn) for turn in range(count)]
    assert [sum(each) for each in zip(*turns, strict=True)] == [size] * count


def test_columns_become_tensors_where_they_can():
    def objects(*values):
        column = np.empty(len(values), object)
        column[:] = values
        return column

    def block(length):
        return {"text": objects("a"), "even": objects(np.arange(2)), "ragged": objects(np.arange(length))}

    batch = Rows([block(1), block(3)]).as_batch()
    assert batch["text"] == ["a", "a"]
    assert batch["even"].tolist() == [[0, 1], [0, 1]]
    assert [each.tolist() for each in batch["ragged"]] == [[0], [0, 1, 2]]
    with pytest.raises(ConfigError, match="Give all rows the same"):
        Rows([block(1), {"other": np.arange(1)}]).as_batch()


@pytest.mark.soak
def test_a_sharded_model_trains_and_scores_on_each_row_once(lab, trainer):
    run = train(lab, "train.shard=true train.length=1ep", 2, trainer=trainer)
    assert_each_row_once(*laps(lab))
    assert column(run, "val/square") == pytest.approx({6: MEAN_SQUARE})
