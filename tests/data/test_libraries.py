"""The loaders of Hugging Face, webdataset and torchdata, against what those libraries give by themselves."""

import contextlib
import functools
import os
from collections import defaultdict

import kit
import pytest
import pytorch_lightning as pl
import torch
import webdataset as wds
from harness import column
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, TensorDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import runner
from runner.common.seeds import derive
from runner.data.cursor import SECOND_RULES

ALL = list(range(24))
STEPS = 6  # of four samples
SOAK = pytest.mark.soak


def hugging_face(shards=4, seed=1, split=False):
    import datasets
    from datasets.distributed import split_dataset_by_node

    stream = datasets.Dataset.from_dict({"n": ALL}).to_iterable_dataset(num_shards=shards)
    if seed != "none":
        stream = stream.shuffle(seed=seed, buffer_size=6, max_buffer_input_shards=1)
    return split_dataset_by_node(stream, kit.rank(), int(os.environ.get("WORLD_SIZE", 1))) if split else stream


def write_tars(folder):
    for shard in range(4):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for number in ALL[6 * shard : 6 * shard + 6]:
                tar.write({"__key__": str(number), "cls": number})


def web(shuffle=0, shards=4, **options):
    options.setdefault("shardshuffle", False)
    return wds.WebDataset([f"{at}.tar" for at in range(shards)], **options).shuffle(shuffle).decode().to_tuple("cls")


def split_web(shuffle=0, **options):
    return web(shuffle, nodesplitter=wds.split_by_node, **options)


def share(number):
    return number // int(os.environ.get("WORLD_SIZE", 1))


class Counting(IterableDataset):
    """Divides itself among loader processes."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        process = get_worker_info()
        mine = ALL[process.id :: process.num_workers] if process else ALL
        while self.at < len(mine):
            self.at += 1
            yield mine[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Ready(IterableDataset):
    def __iter__(self):
        return iter(torch.tensor(ALL).view(-1, 4))


def distributed(make=StatefulDataLoader):
    sampler = StatefulDistributedSampler(ALL, int(os.environ.get("WORLD_SIZE", 1)), kit.rank())
    return make(ALL, 4, sampler=sampler)


# The global batches are the library's batches in one process.
WHOLE = {
    "hf": lambda: DataLoader(hugging_face(), 4),
    "hf in processes": lambda: DataLoader(hugging_face(), 4, num_workers=2),
    "hf unshuffled in processes": lambda: StatefulDataLoader(hugging_face(3, "none"), 4, num_workers=2),
    "hf ready": lambda: DataLoader(hugging_face(seed="none").with_format("torch").batch(4), batch_size=None),
    "web": lambda: DataLoader(web(shardshuffle=4, seed=3), 4),
    "web batched": lambda: web().batched(4),
    "web ready": lambda: DataLoader(web().batched(4), batch_size=None, num_workers=2),
    "WebLoader": lambda: wds.WebLoader(web(), batch_size=4, num_workers=2),
    "web with an epoch": lambda: web().batched(4).with_epoch(STEPS),
    "stateful": lambda: StatefulDataLoader(Counting(), 4),
    "stateful in processes": lambda: StatefulDataLoader(Counting(), 4, num_workers=3),
    "stateful, itself": lambda: runner.Stream(StatefulDataLoader(Counting(), 4), batched=True),
    "ready": lambda: DataLoader(Ready(), batch_size=None),
}
# Each rank has the samples that the library gives that rank.
SPLIT = {
    "hf by shards": lambda: DataLoader(hugging_face(split=True), 4, num_workers=2),
    "hf by samples": lambda: DataLoader(hugging_face(3, split=True), 4),
    "hf unshuffled by shards": lambda: DataLoader(hugging_face(4, "none", split=True), 4, num_workers=2),
    "web by shards": lambda: DataLoader(split_web(shardshuffle=4, seed=3), 4),
    "WebLoader by shards": lambda: wds.WebLoader(split_web().batched(share(4)), batch_size=None, num_workers=2),
}
# The library's order cannot be repeated, or is not the runner's.
SHUFFLED = {
    "web shuffled": lambda: DataLoader(web(8, shardshuffle=4), 4, num_workers=2),
    "web shuffled by shards": lambda: split_web(8).batched(share(4)),
    "WebLoader mixed again": lambda: (
        wds.WebLoader(web(8).batched(3), batch_size=None, num_workers=2).unbatched().shuffle(8).batched(4)
    ),
    "indexed": lambda: StatefulDataLoader(ALL, 8, shuffle=True),
    "indexed in processes": lambda: StatefulDataLoader(ALL, 4, shuffle=True, num_workers=2),
    "indexed, distributed": distributed,
}
RESAMPLED = {"web resampled": lambda: web(8, resampled=True).batched(share(4)).with_epoch(STEPS)}
KINDS = WHOLE | SPLIT | SHUFFLED | RESAMPLED
OTHERS = {
    "torchdata's sampler": lambda: distributed(DataLoader),
    "shuffled and ready": lambda: StatefulDataLoader(torch.tensor(ALL).view(-1, 4), None, shuffle=True),
    "listed": lambda: DataLoader(torch.tensor(ALL), None, sampler=[[9, 2, 4], [7, 1], [3, 5]]),
    "shuffled lists": lambda: DataLoader(
        TensorDataset(torch.tensor(ALL)), None, sampler=BatchSampler(RandomSampler(ALL), 5, drop_last=False)
    ),
    "detshuffle": lambda: DataLoader(web(shardshuffle=4, detshuffle=True, seed=5), 4),
    "hf seeded by rank": lambda: DataLoader(hugging_face(seed=kit.rank(), split=True), 4),
    "hf batched": lambda: hugging_face(seed="none").with_format("torch").batch(3),
    "web seeded by rank": lambda: DataLoader(web().shuffle(8, seed=kit.rank()), 4),
    "web by three shards": lambda: DataLoader(split_web(shards=3), 4),
    "web with a short batch": lambda: web().slice(9).batched(4),
}
SCORED = [*WHOLE, *SPLIT, *SHUFFLED]


def numbers(batch):
    if isinstance(batch, dict):
        return batch["n"]
    return torch.as_tensor(batch[0] if isinstance(batch, list | tuple) else batch)


def noted(epoch, step, batch):
    kit.fault(step + 1)
    kit.note("seen", [epoch, step, numbers(batch).tolist()])


def made(cfg):
    """One for each epoch, since ranks are slow to start. A kind that comes again is the same object."""
    make = functools.cache(lambda kind: (KINDS | OTHERS)[kind]())
    return lambda epoch: make(cfg.kinds[epoch])


def raw(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())))
    for at, kind in enumerate(cfg.scored):
        run.validate(f"set{at}", KINDS[kind](), lambda batch: {"square": numbers(batch).double().square().mean()})
    loaders = made(cfg)
    for epoch in run.epochs():
        for batch in run.batches(loaders(epoch)):
            noted(epoch, run.step, batch)
            run.update(opt, lambda batch: net.weight.square().sum(), batch)


class Module(pl.LightningModule):
    def __init__(self, loaders):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.train_dataloader = lambda: loaders(self.current_epoch)

    def training_step(self, batch):
        noted(self.current_epoch, self.global_step, batch)
        return self.net.weight.square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Scored(Module):
    def validation_step(self, batch, _, dataloader_idx):
        self.log(f"set{dataloader_idx}/square", numbers(batch).double().square().mean(), add_dataloader_idx=False)


def lightning(run, cfg):
    module = (Scored if cfg.scored else Module)(made(cfg))
    held_out = [KINDS[kind]() for kind in cfg.scored] or None
    run.fit(module, None, val_dataloaders=held_out, reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=0)


def train(lab, trainer, kinds, *, ranks=1, stops=(), scored=(), overrides=""):
    """Fails at each of `stops`, and goes on. Returns each epoch's batches, each as a list of the ranks' shares."""
    write_tars(lab.folder)
    options = f"train.batch_size=4 train.length={len(kinds)}ep validate.every={len(kinds)}ep {overrides}"
    params = {"kinds": list(kinds), "scored": list(scored)}
    for step in stops:
        lab.plan("kill" if ranks > 1 else "bug", step=step)
        if ranks == 1:
            with pytest.raises(runner.RunFailed, match="a planted bug"):
                lab.train(globals()[trainer], options, params=params)
    lab.train(globals()[trainer], options, ranks=ranks, params=params)
    epochs = defaultdict(lambda: defaultdict(dict))
    for rank in range(ranks):
        for epoch, step, batch in lab.notes("seen", rank):
            epochs[epoch][step][rank] = batch
    return [[list(shares.values()) for shares in steps.values()] for steps in epochs.values()]


def flat(epoch, rank=None):
    return [n for shares in epoch for at, batch in enumerate(shares) if rank in (None, at) for n in batch]


def by_the_library(kind, epoch, rank=0, ranks=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank))
        patch.setenv("WORLD_SIZE", str(ranks))
        loader = KINDS[kind]()
        with contextlib.suppress(AttributeError):
            loader.dataset.set_epoch(epoch)
        return [n for batch in loader for n in numbers(batch).tolist()]


def warnings(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if line.startswith("warning: ")]


def in_each_epoch(kinds):
    return [STEPS * at + 2 + at % 5 for at in range(len(kinds))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "ranks"),
    [("raw", 1), ("lightning", 2), pytest.param("raw", 2, marks=SOAK), pytest.param("lightning", 1, marks=SOAK)],
)
def test_each_trains_on_the_librarys_samples_and_scores_each_once(lab, trainer, ranks, capfd):
    epochs = train(lab, trainer, KINDS, ranks=ranks, scored=SCORED)
    assert warnings(capfd) == []
    for at, (kind, epoch) in enumerate(zip(KINDS, epochs, strict=True)):
        assert [sum(map(len, shares)) for shares in epoch] == [4] * STEPS, kind
        if kind in WHOLE:
            assert flat(epoch) == by_the_library(kind, at), kind
        if kind in SPLIT:
            expected = [by_the_library(kind, at, rank, ranks) for rank in range(ranks)]
            assert [flat(epoch, rank) for rank in range(ranks)] == expected, kind
        if kind in SHUFFLED:
            assert flat(epoch) != ALL, kind
        if kind in RESAMPLED:
            assert len({tuple(flat(epoch, rank)) for rank in range(ranks)}) == ranks
        else:
            assert sorted(flat(epoch)) == ALL, kind
    scores = {kind: column(lab.run, f"set{at}/square")[lab.run.step] for at, kind in enumerate(SCORED)}
    assert scores == pytest.approx(dict.fromkeys(SCORED, sum(n * n for n in ALL) / len(ALL)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "ranks", "kinds"),
    [
        ("raw", 1, ["hf in processes", "hf ready", "web shuffled", "WebLoader", "stateful, itself", "indexed"]),
        ("lightning", 2, ["stateful in processes", "WebLoader mixed again", "web resampled"]),
        pytest.param("lightning", 1, list(KINDS), marks=SOAK),
        pytest.param("raw", 2, list(KINDS), marks=SOAK),
    ],
)
def test_each_resumes_exactly(lab, trainer, ranks, kinds, capfd):
    options = {"ranks": ranks, "overrides": "workers.restarts=30"}
    resumed = train(lab, trainer, kinds, stops=in_each_epoch(kinds), **options)
    assert [each for each in warnings(capfd) if "died" not in each] == []
    assert resumed == train(lab.twin(), trainer, kinds, **options)


@pytest.mark.any_device
def test_a_shuffle_that_counts_its_epochs_goes_on_counting_after_a_resume(lab, capfd):
    epochs = train(lab, "raw", ["detshuffle"] * 3, stops=[STEPS + 1, 2 * STEPS + 3])
    loader = OTHERS["detshuffle"]()
    expected = [[n for batch in loader for n in numbers(batch).tolist()] for _ in range(3)]
    assert list(map(flat, epochs)) == expected and expected[0] != expected[1]
    assert warnings(capfd) == []


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=SOAK)])
def test_a_sampler_of_lists_indexes_a_ready_batch_at_once(lab, ranks, capfd):
    kinds = ["listed", "shuffled lists", "shuffled lists"]
    epochs = train(lab, "raw", kinds, ranks=ranks, stops=[2, 5])
    assert [flat([shares]) for shares in epochs[0]] == [[9, 2, 4], [7, 1], [3, 5]]
    assert [sorted(flat(each)) for each in epochs[1:]] == [ALL, ALL] and epochs[1] != epochs[2]
    assert [each for each in warnings(capfd) if "died" not in each] == []


def test_a_sampler_of_lists_is_scored(lab, monkeypatch):
    import datasets

    rows = datasets.Dataset.from_dict({"n": ALL}).with_format("torch")
    monkeypatch.setitem(KINDS, "lists", lambda: DataLoader(rows, None, sampler=BatchSampler(ALL, 5, drop_last=False)))
    train(lab, "raw", ["lists"], scored=["lists"])
    assert column(lab.run, "set0/square")[lab.run.step] == pytest.approx(sum(n * n for n in ALL) / len(ALL))


def test_a_resume_between_epochs_gives_no_stream_the_state_of_another(lab):
    epochs = train(lab, "raw", ["hf unshuffled in processes", "stateful in processes"], stops=[STEPS + 1])
    assert flat(epochs[1]) == by_the_library("stateful in processes", 1)


def test_an_unseeded_shuffle_follows_the_seed_and_the_lap(lab):
    first, second = train(lab, "raw", ["web shuffled"] * 2)
    assert first != second and first != train(lab.twin(), "raw", ["web shuffled"], overrides="seed=1")[0]


def test_what_cannot_be_right_is_named(lab, capfd):
    kinds = ["hf seeded by rank", "hf batched", "web with a short batch", "web by three shards", "web seeded by rank"]
    epochs = train(lab, "raw", kinds, ranks=2)
    said = "\n".join(warnings(capfd))
    assert "shuffled with another seed on each rank" in said and "was batched by its library" in said
    assert "fewer samples than there are workers" in said and flat(epochs[2]) == ALL[:8]
    assert "The ranks end each epoch together" in said and sorted(flat(epochs[3])) == ALL[:12]
    assert "WebDataset differs between ranks" in said


def test_a_stored_run_keeps_the_order_that_it_had(lab, monkeypatch, capfd):
    """Those releases took torchdata's batch sampler for the user's, and read a stream with state in the worker."""
    kinds = ["indexed", "hf unshuffled in processes"]
    options = {"overrides": "train.batch_size=null"}
    with monkeypatch.context() as patch:
        patch.setattr("runner.data.training_data.PRESENT_RULES", SECOND_RULES)
        patch.setattr("runner.data.cursor.Cursor.has_older_loaders", True)
        undisturbed = train(lab.twin(), "raw", kinds, **options)
        lab.plan("bug", step=2)
        with pytest.raises(runner.RunFailed):
            train(lab, "raw", kinds, **options)
    assert train(lab, "raw", kinds, stops=[5], **options) == undisturbed
    in_the_worker = hugging_face(3, "none")
    in_the_worker.set_epoch(1)
    assert flat(undisturbed[1]) == [each["n"] for each in in_the_worker]
    assert undisturbed[0] != train(lab.twin("twin2"), "raw", kinds[:1], **options)[0]
    assert "the release that began this run read it in the worker itself" in warnings(capfd)[-1]


def test_a_stored_run_goes_on_drawing_from_torchdatas_samplers(lab, monkeypatch):
    monkeypatch.setattr("runner.data.cursor.Cursor.has_older_loaders", True)
    epochs = train(lab, "raw", ["torchdata's sampler", "shuffled and ready"], stops=[2])
    assert flat(epochs[0]) == list(StatefulDistributedSampler(ALL, 1, 0))
    generator = torch.Generator().manual_seed(derive(0, "sampler", 1))
    assert flat(epochs[1]) == torch.tensor(ALL).view(-1, 4)[torch.randperm(6, generator=generator)].flatten().tolist()


def with_a_sampler_per_rank(run, cfg):
    data = runner.Stream(distributed(), per_rank=True)
    if cfg.trainer == "lightning":
        run.fit(Module(lambda _: data))
        return
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())), sampler=data.sampler)
    for batch in run.batches(data):
        noted(run.epoch, run.step, batch)
        run.update(opt, lambda batch: net.weight.square().sum(), batch)


@pytest.mark.parametrize("trainer", ["raw", "lightning"])
def test_a_saved_distributed_sampler_gives_whole_epochs_after_a_resume(lab, trainer):
    lab.plan("bug", step=3)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(with_a_sampler_per_rank, "train.batch_size=4", params={"trainer": trainer})
    lab.train(with_a_sampler_per_rank, "train.batch_size=4", params={"trainer": trainer})
    sampler = StatefulDistributedSampler(ALL, 1, 0)
    expected = list(sampler)
    sampler.set_epoch(1)
    seen = {step: batch for _, step, batch in lab.notes("seen")}
    assert [n for batch in seen.values() for n in batch] == expected + list(sampler)


class Resumable:
    """A sampler that leaves out what its loaded state has given, as torchdata's does."""

    given = loaded = 0

    def __len__(self):
        return len(ALL)

    def __iter__(self):
        self.given, self.loaded = self.loaded, 0
        for index in torch.randperm(len(ALL)).tolist()[self.given :]:
            self.given += 1
            yield index

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.loaded = state["given"]


def with_a_resumable_sampler(run, cfg):
    run.fit(Module(lambda _: DataLoader(ALL, 4, sampler=Resumable())))


def test_a_sampler_whose_saved_state_is_spent_gives_the_next_epoch_after_a_resume(lab):
    twin = lab.twin()
    twin.train(with_a_resumable_sampler, "train.batch_size=4")
    lab.plan("bug", step=3)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(with_a_resumable_sampler, "train.batch_size=4")
    lab.train(with_a_resumable_sampler, "train.batch_size=4")
    assert lab.notes("seen") == twin.notes("seen")
    assert sorted(n for epoch, _, batch in lab.notes("seen") if epoch for n in batch) == ALL
