"""A `runner.Shards` as a validation or test set."""

import json

import pytest
import shard_kit
import torch
import torchmetrics
from click.testing import CliRunner
from harness import column
from shard_kit import LENGTHS, counts, flat, train

import runner
from runner.cli import commands

SHORT = "train.length=2steps validate.every=1steps validate.batch_size=5"
IN_ORDER = [list(range(start, min(start + 5, 64))) for start in range(0, 64, 5)]


def test_the_ranks_read_decode_and_score_each_sample_once_with_the_same_draws_each_time(lab):
    alone = train(lab.twin(), overrides=SHORT, val=LENGTHS)
    lab.write("loaders", "1")
    run = train(lab, overrides=SHORT, ranks=3, val=LENGTHS, form="loader")
    assert lab.twin().notes("scored") == IN_ORDER * 3  # two validations and the test
    assert [lab.notes("scored", rank) for rank in range(3)] == [IN_ORDER[rank::3] * 3 for rank in range(3)]
    assert counts(lab, "read to score") == counts(lab, "decoded to score") == dict.fromkeys(range(64), 3)
    assert column(run, "val/index") == {1: 31.5, 2: 31.5}
    assert column(run, "val/noise") == column(alone, "val/noise") == dict.fromkeys([1, 2], column(run, "val/noise")[1])
    evaluated = CliRunner().invoke(commands, ["eval", str(alone.dir), "--json"])
    scores = json.loads(evaluated.stdout)
    assert scores["test/index"] == 31.5 and scores["val/noise"] == column(run, "val/noise")[1]


@pytest.mark.parametrize("divide", [False, True])
def test_lightning_scores_the_whole_set_on_every_rank_unless_it_is_divided(lab, divide):
    alone = train(lab.twin(), "lightning", SHORT, val=LENGTHS)
    run = train(lab, "lightning", f"{SHORT} validate.divide={divide}", ranks=2, val=LENGTHS)
    assert column(run, "val/index") == pytest.approx({1: 31.5, 2: 31.5})
    assert column(run, "val/noise") == column(alone, "val/noise")
    assert lab.notes("scored", 1) == (IN_ORDER[1::2] if divide else IN_ORDER) * 2
    assert counts(lab, "read to score") == dict.fromkeys(range(64), 2 if divide else 4)


def limited(run, cfg):
    options = {"val_dataloaders": shard_kit.held_out(cfg), "limit_val_batches": 3, "num_sanity_val_steps": 1}
    run.fit(shard_kit.Scored(noisy=False), shard_kit.data(cfg), **options)


def test_lightnings_limit_counts_the_batches_of_all_ranks(lab):
    run = train(lab, limited, f"{SHORT} validate.divide=true", ranks=2, val=LENGTHS)
    assert column(run, "val/index") == {1: 7, 2: 7} and set(flat(lab.notes("scored"))) == set(range(15))


def with_a_whole_set_metric(run, cfg):
    error = torchmetrics.SpearmanCorrCoef()
    run.validate("val", shard_kit.held_out(cfg), lambda batch: error.update(*ranked(batch)), metrics={"rho": error})
    for _ in run.batches(shard_kit.data(cfg)):
        pass


def ranked(batch):
    _, indices = batch
    return indices.float(), torch.tensor([1.0, 3.0, 2.0, 4.0])[indices]


def test_a_set_with_fewer_batches_than_ranks_reaches_a_metric_whole(lab):
    run = train(lab, with_a_whole_set_metric, SHORT, ranks=2, val=[1, 3])
    assert column(run, "val/rho")[1] == pytest.approx(1 - 6 * 2 / (4 * 15), abs=1e-4)


def test_a_set_of_empty_items_is_refused(lab):
    with pytest.raises(runner.ConfigError, match="The data set of 'val' is empty"):
        train(lab, overrides=SHORT, val=[0, 0])
