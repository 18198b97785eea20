"""Each epoch puts a new loader around the same data, as a curriculum does. The loaders' own batches are the answer."""

import itertools
import random

import kit
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same_run
from test_libraries import ALL, Counting
from test_ray_batches import Dataset as RayDataset
from test_ray_batches import Execution
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import runner
from runner.data import cursor, training_data
from runner.lifecycle import pipelines

COUNT = len(ALL)


class Stateless(IterableDataset):
    def __iter__(self):
        process = get_worker_info()
        return iter(range(process.id, COUNT, process.num_workers) if process else range(COUNT))


class Shuffling(IterableDataset):
    def __init__(self, seed=0):
        self.generator = random.Random(seed)

    def __iter__(self):
        return (self.generator.randrange(100) for _ in itertools.count())


DATA = {
    "stateless": Stateless,
    "stateful": Counting,
    "shuffling": Shuffling,
    "ray": lambda: RayDataset([COUNT]),
    "indexed": lambda: list(range(COUNT)),
    "shards": lambda: runner.Shards([0, 12], lambda first: range(first, first + 12)),
}
FINITE = [kind for kind in DATA if kind != "shuffling"]


def loader(data, epoch, sizes, processes=(0, 0, 0)):
    def collate(samples):
        return torch.tensor([int(each["id"] if isinstance(each, dict) else each) + 100 * epoch for each in samples])

    return DataLoader(data, sizes[epoch], collate_fn=collate, drop_last=True, num_workers=processes[epoch])


def loaders(cfg):
    pipelines.executor.set(Execution)
    data = DATA[cfg.kind]()
    return lambda epoch: loader(
        DATA[cfg.kind]() if cfg.get("anew") else data, epoch, list(cfg.sizes), list(cfg.get("processes", (0, 0, 0)))
    )


def loss(net, batch, step):
    kit.fault(step + 1)
    kit.note("seen", [step, batch.tolist()])
    return net(batch.float()[:, None] / 100).square().mean()


def raw(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters(), 0.01)))
    of_epoch = loaders(cfg)
    for epoch in run.epochs():
        for batch in run.batches(of_epoch(epoch)):
            run.update(opt, lambda batch: loss(net, batch, run.step), batch)


class Module(pl.LightningModule):
    def __init__(self, of_epoch, is_several):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.of_epoch = of_epoch
        self.is_several = is_several

    def train_dataloader(self):
        own = self.of_epoch(self.current_epoch)
        return [own, DataLoader(range(1000), 2)] if self.is_several else own

    def training_step(self, batch):
        self.log("loss", value := loss(self.net, batch[0] if self.is_several else batch, self.global_step))
        return value

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning(run, cfg):
    run.fit(Module(loaders(cfg), cfg.get("several", False)), reload_dataloaders_every_n_epochs=1)


def train(lab, trainer, kind, sizes, overrides="", ranks=1, **params):
    overrides = f"train.length=3ep train.shuffle=false train.batch_size=null checkpoint.every=1steps {overrides}"
    return lab.train(globals()[trainer], overrides, ranks=ranks, params={"kind": kind, "sizes": sizes, **params})


def batches(lab, ranks=1):
    shares = [dict(lab.notes("seen", rank)) for rank in range(ranks)]
    return [[each for share in shares for each in share[step]] for step in sorted(shares[0])]


def stretch(epoch, size, start, stop):
    return [[100 * epoch + each for each in range(first, first + size)] for first in range(start, stop, size)]


@pytest.mark.parametrize("kind", FINITE)
def test_each_epoch_has_the_batches_of_its_own_loader(lab, trainer, kind, capfd):
    train(lab, trainer, kind, [2, 6, 4])
    assert batches(lab) == [each.tolist() for epoch in range(3) for each in loader(range(COUNT), epoch, [2, 6, 4])]
    assert "warning" not in capfd.readouterr().err


def test_a_stream_is_read_by_each_epochs_own_processes_on_two_workers(lab):
    sizes, processes = [2, 6, 4], [0, 2, 1]
    train(lab, "raw", "stateless", sizes, ranks=2, processes=processes)
    theirs = [each.tolist() for epoch in range(3) for each in loader(Stateless(), epoch, sizes, processes)]
    assert batches(lab, ranks=2) == theirs


class Pairs(IterableDataset):
    def __iter__(self):
        return iter([{"pair": (0, 1)}, {"pair": (2, 3)}])


def pairs_as_rows(samples):
    return {"pair": [each["pair"] for each in samples]}


def in_micro_batches(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())))
    stream = Pairs()

    def noted(batch):
        kit.note("parts", [torch.as_tensor(each).tolist() for each in batch["pair"]])
        return net.weight.sum()

    for epoch in run.epochs():
        for batch in run.batches(DataLoader(stream, 2, collate_fn=None if epoch else pairs_as_rows)):
            run.update(opt, noted, batch)


def test_micro_batches_are_cut_as_the_epochs_own_collate_function_made_them(lab):
    """Both epochs have a list of two: of the samples in the first, and of their fields in the second."""
    lab.train(in_micro_batches, "train.length=2ep train.batch_size=2 train.micro_batch=1")
    assert lab.notes("parts") == [[[0, 1]], [[2, 3]], [[0], [1]], [[2], [3]]]


# Epochs of four steps, with batches of 2, 4 and 4. An IterableDataset has read one batch ahead.
AT_ONCE = stretch(0, 2, 0, 8) + stretch(1, 4, 8, 24) + stretch(2, 4, 0, 16)
ONE_LATER = stretch(0, 2, 0, 8) + stretch(1, 2, 8, 10) + stretch(1, 4, 10, 22) + stretch(2, 4, 0, 16)
NEW_LAP = stretch(0, 2, 0, 8) + stretch(1, 4, 0, 16) + stretch(2, 4, 16, 24) + stretch(2, 4, 0, 8)
INSIDE_A_LAP = {"stateless": ONE_LATER, "stateful": ONE_LATER, "ray": AT_ONCE, "shards": AT_ONCE, "indexed": NEW_LAP}


def resumed(lab, *arguments, **params):
    for step in (5, 6, 7):  # the checkpoints are at the end of an epoch, and inside the next
        lab.plan("bug", step=step)
        with pytest.raises(runner.RunFailed, match="a planted bug"):
            train(lab, *arguments, **params)
    return train(lab, *arguments, **params)


@pytest.mark.filterwarnings("error:.*has `__len__` defined")  # the length is that of the runner's stand-in
@pytest.mark.parametrize(
    ("trainer", "kind", "params"),
    [
        *(("raw", kind, {}) for kind in FINITE),
        ("raw", "stateless", {"anew": True}),
        ("raw", "stateless", {"processes": [1, 1, 1]}),
        ("raw", "stateful", {"processes": [1, 1, 1]}),
        ("lightning", "stateless", {"several": True}),
        ("lightning", "indexed", {"several": True}),
    ],
)
def test_a_new_batch_size_inside_a_lap_skips_no_sample_in_silence_and_resumes_exactly(
    lab, trainer, kind, params, capfd
):
    arguments = trainer, kind, [2, 4, 4], "train.epoch_steps=4"
    whole = train(twin := lab.twin(), *arguments, **params)
    assert batches(twin) == INSIDE_A_LAP[kind]
    assert ("changes from 2 to 4, so a new lap" in capfd.readouterr().out) == (kind == "indexed")
    assert_same_run(resumed(lab, *arguments, **params), whole)
    assert batches(lab) == INSIDE_A_LAP[kind]
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("every", ["1steps", "3steps"])
def test_an_equal_stream_that_each_epoch_makes_anew_goes_on_with_its_own_generator(lab, every, capfd):
    resumed(lab, "raw", "shuffling", [2, 2, 2], f"train.epoch_steps=4 checkpoint.every={every}", anew=True)
    assert [each % 100 for batch in batches(lab) for each in batch] == list(itertools.islice(Shuffling(), 24))
    assert "warning" not in capfd.readouterr().err


def test_rows_of_ray_data_that_are_too_few_at_the_new_size_end_their_lap(lab):
    train(lab, "raw", "ray", [6, 8, 8], "train.epoch_steps=3")
    assert batches(lab) == stretch(0, 6, 0, 18) + stretch(1, 8, 0, 24) + stretch(2, 8, 0, 24)


@pytest.mark.parametrize("step", [4, 5, 6])
def test_an_unchanged_fork_follows_its_parents_batch_sizes(lab, step):
    arguments = "raw", "stateless", [2, 4, 4]
    parent = train(lab.twin(), *arguments, "train.epoch_steps=4 checkpoint.keep_last=20")
    train(lab, *arguments, f"train.epoch_steps=4 init.from={parent.dir}@{step} init.state=all")
    assert batches(lab) == ONE_LATER[step:]


class Offset(IterableDataset):
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return itertools.count(self.first)


def changing_streams(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())))
    stream = Offset(0)
    for epoch in run.epochs():
        stream.first = 100 * epoch
        data = {"changed": stream, "other": Offset(100 * epoch), "indexed first": stream if epoch else range(20)}
        data["seeded"] = Shuffling(epoch)
        for batch in run.batches(DataLoader(data[cfg.kind], num_workers=int(cfg.kind == "changed"))):
            run.update(opt, lambda batch: net.weight.sum(), batch)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("changed", "its loader processes keep their copies"),
        ("seeded", "the new seed has no effect"),
        ("other", "is not the last epoch's data"),
        ("indexed first", "is not the last epoch's data"),
    ],
)
def test_a_change_that_a_lap_cannot_follow_gets_a_warning(lab, kind, words, capfd):
    overrides = "train.length=2ep train.epoch_steps=2 train.batch_size=2 checkpoint.every=never"
    lab.train(changing_streams, overrides, params={"kind": kind})
    assert words in capfd.readouterr().err


def with_a_cache(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())))
    stream = Offset(0)
    for _ in run.epochs():
        for batch in run.batches(DataLoader(stream, num_workers=1)):
            run.update(opt, lambda batch: net.weight.sum(), batch)
        stream.cache = 1


def test_a_new_attribute_is_no_change_to_a_stream_in_processes(lab, capfd):
    lab.train(with_a_cache, "train.length=2ep train.epoch_steps=2 train.batch_size=2")
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("rules", [cursor.THIRD_RULES, cursor.PRESENT_RULES])
@pytest.mark.parametrize(("kind", "overrides"), [("stateless", ""), ("indexed", "train.epoch_steps=4")])
def test_a_run_of_an_earlier_release_is_told_that_its_bits_differ(lab, kind, overrides, rules, monkeypatch, capfd):
    lab.plan("bug", step=2)
    with monkeypatch.context() as patch, pytest.raises(runner.RunFailed, match="a planted bug"):
        patch.setattr(training_data, "PRESENT_RULES", rules)
        train(lab, "raw", kind, [2, 4, 4], overrides)
    train(lab, "raw", kind, [2, 4, 4], overrides)
    assert ("bits differ" in "".join(capfd.readouterr())) == (rules == cursor.THIRD_RULES)
