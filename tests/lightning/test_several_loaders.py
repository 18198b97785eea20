"""Several training loaders, and a CombinedLoader for validation, against a stock Trainer."""

import kit
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same_run, column, weights
from pytorch_lightning.utilities import CombinedLoader
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset, WeightedRandomSampler

import runner

MODES = ["min_size", "max_size_cycle", "max_size"]


class Streamed(IterableDataset):
    def __init__(self, size):
        self.rows = rows(size)

    def __iter__(self):
        return iter(self.rows)


def rows(size):
    return torch.arange(float(size))[:, None] / size


def loaders(form, stream=False, drop_last=True):
    """Of five batches, of which the last is short, of two, and of three."""
    long = DataLoader(Streamed(18) if stream else rows(18), batch_size=4)
    short = DataLoader(rows(13), batch_size=6, drop_last=drop_last)
    middle = DataLoader(Streamed(6) if stream else rows(6), batch_size=2)
    nested = {"a": long, "b": [short, {"c": middle}]}
    return {"list": [long, short], "dict": {"a": short, "b": long}, "nested": nested}.get(form) or CombinedLoader(
        nested, form
    )


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3))

    def loss(self, batch):
        pairs = zip(self.weight, tree_leaves(batch), strict=False)
        return sum((weight * each - 0.3).square().mean() for weight, each in pairs if each is not None)

    def training_step(self, batch, batch_idx):
        kit.fault(self.global_step + 1)
        listed = tree_map(lambda each: None if each is None else each.flatten().tolist(), batch)
        kit.note("batch", [self.global_step, batch_idx, listed])
        self.log("loss", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), batch_size=1)

    def on_train_epoch_end(self):
        kit.note("lengths", str(self.trainer.num_training_batches))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def held_out(form, stream):
    return loaders(form if form in MODES else "min_size", stream, drop_last=False)


def main(run, cfg):
    run.fit(Model(), loaders(cfg.form, cfg.stream), val_dataloaders=held_out(cfg.form, cfg.stream))


def stock(lab, monkeypatch, form, stream):
    monkeypatch.chdir(lab.folder)
    model = Model()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=2, enable_model_summary=False, **options)
    trainer.fit(model, loaders(form, stream), held_out(form, stream))
    return model.weight.detach(), {key: value.item() for key, value in trainer.callback_metrics.items()}


def warnings(capfd):
    lines = capfd.readouterr().err.splitlines()
    return [line for line in lines if line.startswith("warning: ") and "died" not in line]


@pytest.mark.parametrize(
    ("form", "stream", "ranks"),
    [
        *((form, False, 1) for form in ["list", "dict", *MODES]),
        *((mode, True, 1) for mode in MODES),
        ("nested", False, 2),
        ("max_size", True, 2),
        pytest.param("min_size", True, 2, marks=pytest.mark.soak),
    ],
)
def test_they_train_and_score_as_under_a_stock_trainer(lab, monkeypatch, form, stream, ranks, capfd):
    run = lab.train(main, "train.batch_size=null", ranks=ranks, params={"form": form, "stream": stream})
    assert warnings(capfd) == []
    twin = lab.twin()
    weight, logged = stock(twin, monkeypatch, form, stream)
    torch.testing.assert_close(next(iter(weights(run).values())).cpu(), weight)
    assert {key: column(run, key)[run.step] for key in logged} == pytest.approx(logged, rel=1e-5)
    assert lab.notes("lengths", 0) == twin.notes("lengths")
    if ranks == 1:
        assert lab.notes("batch") == twin.notes("batch")


@pytest.mark.any_device
@pytest.mark.parametrize(("micro_batch", "first_passes"), [(2, [[2, 3, 1]] * 2), (3, [[4, 6, 2]])])
def test_micro_batches_hold_one_fraction_of_each_or_the_step_is_one_pass(
    lab, monkeypatch, micro_batch, first_passes, capfd
):
    options = f"train.batch_size=null train.micro_batch={micro_batch}"
    run = lab.train(main, options, params={"form": "max_size", "stream": False})
    passes = [batch for step, _, batch in lab.notes("batch") if step == 0]
    assert [[len(each["a"]), len(each["b"][0]), len(each["b"][1]["c"])] for each in passes] == first_passes
    assert ["made in one pass" in each for each in warnings(capfd)] == [True] * (micro_batch == 3)
    weight, logged = stock(lab.twin(), monkeypatch, "max_size", False)
    torch.testing.assert_close(next(iter(weights(run).values())).cpu(), weight)
    assert column(run, "loss")[run.step] == pytest.approx(logged["loss"])


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.rows = rows(size)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.rng.random() + torch.rand(())


class Rotating(Sampler):
    laps = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.laps += 1
        return iter([(self.laps + at) % 7 for at in range(4)])


class Positioned(Streamed):
    at = 0

    def __iter__(self):
        while self.at < len(self.rows):
            self.at += 1
            yield self.rows[self.at - 1] + torch.rand(())
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def hard(run, cfg):
    several = [
        DataLoader(Noisy(16), batch_size=4, shuffle=True),
        DataLoader(rows(7), batch_size=2, sampler=Rotating()),
        DataLoader(rows(9), batch_size=2, sampler=WeightedRandomSampler(range(1, 10), 6)),
        DataLoader(Positioned(6), batch_size=2, num_workers=1),
        DataLoader(Streamed(6), batch_size=2),
        DataLoader(runner.Shards([rows(2), rows(4)], iter), batch_size=2),
    ]
    run.fit(Model(), CombinedLoader(several, cfg.mode), val_dataloaders=loaders("min_size"))


def batches(lab, rank=0):
    return {step: batch for step, _, batch in lab.notes("batch", rank)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "overrides", "ranks", "stops"),
    [
        ("max_size_cycle", "", 1, range(2, 9)),
        ("max_size", "train.epoch_steps=3 train.length=3ep", 1, [4, 5, 7]),
        ("min_size", "train.length=3ep", 1, [2, 3, 4]),
        ("max_size_cycle", "", 2, [4]),
    ],
)
def test_they_resume_exactly(lab, mode, overrides, ranks, stops, capfd):
    options = f"train.batch_size=null {overrides}"
    twin = lab.twin()
    twin.train(hard, options, ranks=ranks, params={"mode": mode})
    for step in stops:
        lab.plan("kill" if ranks > 1 else "bug", step=step)
        if ranks == 1:
            with pytest.raises(runner.RunFailed, match="a planted bug"):
                lab.train(hard, options, params={"mode": mode})
    assert_same_run(lab.train(hard, options, ranks=ranks, params={"mode": mode}), twin.run)
    assert batches(lab) == batches(twin) and warnings(capfd) == []


def shuffled(run, cfg):
    run.fit(Model(), [DataLoader(rows(size), batch_size=4, shuffle=True) for size in (16, 16, 8)])


def test_each_lap_of_each_is_shuffled_by_itself(lab):
    lab.train(shuffled, "train.batch_size=null train.length=1ep")
    first, second, short = ([n for batch in batches(lab).values() for n in batch[at]] for at in range(3))
    assert first != second and sorted(first) == sorted(second) == rows(16).flatten().tolist()
    assert short[:8] != short[8:] and sorted(short[:8]) == sorted(short[8:]) == rows(8).flatten().tolist()


def own_shares(run, cfg):
    mine = runner.Stream(Subset(rows(16), range(run.rank, 16, run.world_size)), per_rank=True)
    run.fit(Model(), [DataLoader(rows(12), batch_size=3), DataLoader(mine, batch_size=4)])


def test_unequal_parts_are_named_and_a_share_starts_all_laps_again_at_another_worker_count(lab, capfd):
    lab.plan("bug", step=3)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(own_shares, "train.batch_size=null train.length=1ep", ranks=2)
    assert "do not have the same part of every loader's batch" in capfd.readouterr().err
    assert lab.train(own_shares, "train.batch_size=null train.length=1ep").step == 6
    again = [batch for step, batch in batches(lab).items() if step >= 2]
    for at, size in enumerate([12, 16]):
        assert [n for batch in again for n in batch[at]] == rows(size).flatten().tolist()


def refused(run, cfg):
    run.fit(Model(), loaders(cfg.form) if cfg.form else [DataLoader(rows(8)), runner.Stream(rows(8))])


@pytest.mark.parametrize(
    ("form", "overrides", "message"),
    [
        ("list", "train.batch_size=4", "train.batch_size cannot be set with several"),
        ("list", "train.virtual_workers=2", "train.virtual_workers cannot be used with several"),
        ("sequential", "", "the mode 'sequential'"),
        ("", "", r"Training loader 1 \(Tensor\) has no batch size"),
    ],
)
def test_what_has_no_meaning_for_several_is_refused_by_name(lab, form, overrides, message):
    with pytest.raises(runner.ConfigError, match=message):
        lab.train(refused, f"train.batch_size=null {overrides}", params={"form": form})


class Changing(Model):
    """Has several loaders, then one, and then others."""

    def train_dataloader(self):
        several = [DataLoader(rows(8), batch_size=4, shuffle=True), DataLoader(Streamed(4), batch_size=2)]
        return [several, several[1], several[::-1], [*several, several[0]]][self.current_epoch]


def changing(run, cfg):
    run.fit(Changing(), None, val_dataloaders=held_out("min_size", False), reload_dataloaders_every_n_epochs=1)


def test_each_epoch_may_make_other_loaders(lab):
    options = "train.batch_size=null train.length=4ep"
    for step in (3, 5, 8):
        lab.plan("bug", step=step)
        with pytest.raises(runner.RunFailed, match="a planted bug"):
            lab.train(changing, options)
    assert_same_run(lab.train(changing, options), lab.twin().train(changing, options))
    assert [len(tree_leaves(batch)) for batch in batches(lab).values()] == [6, 6, 2, 2, 6, 6, 10, 10]


class Endless(IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield float(self.at)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def with_streams(run, cfg):
    import datasets

    paired = datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(num_shards=6)
    three = [DataLoader(range(8), 4), DataLoader(paired.with_format("torch"), 4), DataLoader(Endless(), 2)]
    run.fit(Model(), CombinedLoader(three, "min_size"), val_dataloaders=held_out("min_size", False))


def test_streams_that_are_left_early_stay_paired_or_go_on_across_a_resume(lab, capfd):
    options = "train.batch_size=null train.length=3ep"
    lab.twin().train(with_streams, options)
    lab.plan("bug", step=3)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(with_streams, options)
    lab.train(with_streams, options)
    batches = list({step: batch for step, _, batch in lab.notes("batch")}.values())
    assert batches == [batch for _, _, batch in lab.twin().notes("batch")]
    assert [each[0] for each in batches] == [each[1]["n"] for each in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]] * 3
    assert len({n for each in batches for n in each[2]}) == 12
    output = capfd.readouterr()
    assert "run.keep" not in output.out and "warning: " not in output.err
