"""A stream with state, in loader processes."""

import os
import random

import kit
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import runner


class Files(IterableDataset):
    """Each process has another number of samples, and begins elsewhere in them in each lap that it remembers."""

    def __init__(self):
        self.state = {"at": 0, "laps": 0}

    def mine(self):
        process = get_worker_info()
        files = [range(9), range(9, 12), range(12, 24)]
        return [n for file in (files[process.id :: process.num_workers] if process else files) for n in file]

    def __iter__(self):
        mine = self.mine()
        while self.state["at"] < len(mine):
            number = mine[(self.state["at"] + self.state["laps"]) % len(mine)]
            self.state["at"] += 1
            kit.note("read", [os.getpid(), number])
            yield self.changed(number)
        self.state = {"at": 0, "laps": self.state["laps"] + 1}

    def changed(self, number):
        return number

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class Noisy(Files):
    def __init__(self):
        super().__init__()
        self.rng = random.Random(0)

    def changed(self, number):
        return number + (self.rng.random() + random.random()) / 2


class Late(Files):
    """In process 0, its state is a sample behind."""

    def state_dict(self):
        return self.state | {"at": max(0, self.state["at"] - (get_worker_info().id == 0))}


class Ending(Files):
    """Its state stays at the end of a lap, and counts only for the next iterator after it is loaded."""

    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for at, number in list(enumerate(self.mine(), 1))[start:]:
            self.state = {"at": at}
            yield number

    def load_state_dict(self, state):
        self.state = state
        self.start = state["at"]


class Endless(Files):
    def __iter__(self):
        process = get_worker_info()
        while True:
            self.state["at"] += 1
            yield 100 * (process.id if process else 0) + self.state["at"]


class Steady(Files):
    """It ends each lap in its first state."""

    def __iter__(self):
        yield from super().__iter__()
        self.state["laps"] = 0


class Shuffled(Files):
    """Its state holds its part of the order."""

    def mine(self):
        process = get_worker_info()
        if "order" not in self.state:
            self.state["order"] = torch.randperm(24).tolist()[process.id :: process.num_workers]
        return self.state["order"]


class ShuffledAsItGoes(Files):
    """Every process goes through the whole, in blocks that it shuffles, and keeps its turns."""

    def __iter__(self):
        process = get_worker_info()
        while self.state["at"] < 24:
            at = self.state["at"]
            if at % 6 == 0:
                self.state["block"] = random.sample(range(at, at + 6), 6)
            self.state["at"] += 1
            if at % process.num_workers == process.id:
                yield self.state["block"][at % 6]
        self.state = {"at": 0}


class Drawn(Files):
    def changed(self, number):
        return random.randrange(10**9)


class Wrapper(IterableDataset):
    """Forwards the state of a Hugging Face stream."""

    passes = 1

    def __init__(self):
        import datasets

        self.inner = datasets.Dataset.from_dict({"n": range(24 // self.passes)}).to_iterable_dataset(num_shards=2)

    def __iter__(self):
        return (row["n"] for _ in range(self.passes) for row in self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Cycling(Wrapper):
    passes = 2


class Undivided(IterableDataset):
    def __iter__(self):
        return iter(range(24))


class UndividedWithState(IterableDataset):
    state_dict = dict

    def __iter__(self):
        return (number + random.random() / 2 for number in range(24))

    def load_state_dict(self, state): ...


def loader(kind, processes, stays=False, make=DataLoader):
    return make(globals()[kind](), batch_size=4, num_workers=processes, persistent_workers=stays)


def main(run, cfg):
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())))
    data = loader(cfg.kind, kit.notes("processes")[-1], cfg.stays, StatefulDataLoader if cfg.keeps else DataLoader)
    if cfg.keeps:
        run.keep(loader=data)
    for batch in run.batches(data):
        kit.fault(run.step + 1)
        kit.note("seen", [run.step, batch.tolist()])
        run.update(opt, lambda batch: net.weight.square().sum(), batch)


def train(lab, kind, processes, stops=(), overrides="", stays=False, keeps=False):
    """`processes` has a count for each attempt, or one for all. Returns the samples in their order."""
    counts = processes if isinstance(processes, list) else [processes] * (len(stops) + 1)
    params = {"kind": kind, "stays": stays, "keeps": keeps}
    for count, stop in zip(counts, [*stops, None], strict=True):
        lab.write("notes-processes.jsonl", f"[0, {count}]\n")
        if stop:
            lab.plan("bug", step=stop)
            with pytest.raises(runner.RunFailed, match="a planted bug"):
                lab.train(main, f"train.batch_size=4 {overrides}", params=params)
            lab.write("notes-read.jsonl", "")
    lab.train(main, f"train.batch_size=4 {overrides}", params=params)
    return [n for batch in dict(lab.notes("seen")).values() for n in batch]


def plain(*laps):
    return [n for each in laps for batch in each for n in batch.tolist()]


def warnings(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if line.startswith("warning: ")]


@pytest.mark.parametrize(("stays", "stops"), [(False, [3, 7]), (True, range(2, 10))])
def test_it_has_a_plain_loaders_order_across_resumes(lab, stays, stops, capfd):
    seen = train(lab, "Files", 3, stops=stops, stays=stays)
    output = capfd.readouterr()
    assert "warning" not in output.err and "Replaying" not in output.out
    assert os.getpid() not in {pid for pid, _ in lab.notes("read")}
    assert seen == plain(*[loader("Files", 3, stays=True)] * 2) and seen[:24] != seen[24:]


def test_a_resume_reads_again_only_the_chunk_that_was_in_use(lab):
    train(lab, "Files", 2, stops=[5], overrides="train.length=1ep")
    assert sorted(n for _, n in lab.notes("read")) == list(range(15, 24))  # of which 15 was trained on


@pytest.mark.any_device
@pytest.mark.parametrize(
    "overrides", ["train.epoch_steps=4 train.length=3ep", pytest.param("", marks=pytest.mark.soak)]
)
def test_its_noise_resumes_exactly_and_never_repeats(lab, overrides, capfd):
    seen = train(lab, "Noisy", 2, stops=[3, 5, 7], overrides=overrides, stays=True)
    assert "Replaying" not in capfd.readouterr().out
    assert seen == train(lab.twin(), "Noisy", 2, overrides=overrides, stays=True)
    assert len({round(each % 1, 9) for each in seen}) == 48


@pytest.mark.parametrize("processes", [0, 2])
def test_a_state_that_stays_at_the_end_of_its_lap_leads_to_the_next(lab, processes):
    seen = train(lab, "Ending", processes, stops=[7], stays=bool(processes))
    assert seen == plain(*[loader("Ending", processes, bool(processes))] * 2)


def test_a_wrong_state_is_noticed_in_a_process_whose_turn_is_not_next(lab, capfd):
    assert train(lab, "Late", 3, stops=[2], overrides="train.length=1ep") == plain(loader("Files", 3))
    assert "Its lap is read again instead" in capfd.readouterr().out


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 0), (0, 2)])
def test_another_count_of_processes_begins_with_the_next_lap(lab, before, after, capfd):
    assert train(lab, "Steady", [before, after], stops=[3]) == plain(loader("Files", before), loader("Files", after))
    output = capfd.readouterr()
    assert f"goes on with the {before} that it began with" in output.out and "warning" not in output.err


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2)])
def test_a_state_that_goes_on_keeps_its_count_of_processes_with_a_warning(lab, before, after, capfd):
    assert train(lab, "Files", [before, after], stops=[3]) == plain(*[loader("Files", before, bool(before))] * 2)
    assert f"so the run keeps {before}" in warnings(capfd)[0]


def leaves_early(run, cfg):
    data = loader(cfg.kind, cfg.processes)
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())), data=data.dataset)
    for _ in run.epochs():
        for batch in run.batches(data):
            kit.fault(run.step + 1)
            kit.note("seen", [run.step, batch.tolist()])
            run.update(opt, lambda batch: net.weight.square().sum(), batch)
            if run.step_in_epoch == 1:
                break


@pytest.mark.parametrize(
    ("kind", "processes", "expected"),
    [
        ("Endless", 2, [at + first + n for at in (1, 5, 9) for first in (0, 100) for n in range(4)]),
        ("Ending", 2, [0, 1, 2, 3, 9, 10, 11, 4] * 3),
        ("Ending", 0, [*range(8)] * 3),
        ("Steady", 0, [*range(8), *range(12, 20), *range(8)]),  # what was read ahead is lost
    ],
)
def test_after_an_epoch_that_was_left_early_it_goes_on_or_begins_anew_as_it_would_itself(
    lab, kind, processes, expected, capfd
):
    options = {"params": {"kind": kind, "processes": processes}}
    lab.plan("bug", step=3)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        lab.train(leaves_early, "train.batch_size=4 train.length=3ep", **options)
    lab.train(leaves_early, "train.batch_size=4 train.length=3ep", **options)
    assert [n for batch in dict(lab.notes("seen")).values() for n in batch] == expected
    assert warnings(capfd) == []


@pytest.mark.parametrize("kind", ["Shuffled", "ShuffledAsItGoes"])
def test_one_that_shuffles_before_it_divides_gives_each_sample_once(lab, kind, capfd):
    seen = train(lab, kind, 2, stops=[4, 7])
    assert sorted(seen[:24]) == sorted(seen[24:]) == [*range(24)] and seen[:24] != seen[24:]
    output = capfd.readouterr()
    assert "warning" not in output.err and "Replaying" not in output.out


def test_processes_that_draw_at_random_do_not_draw_alike(lab, capfd):
    assert len(set(train(lab, "Drawn", 2, stops=[2]))) == 48 and warnings(capfd) == []


@pytest.mark.parametrize(("kind", "processes"), [("Wrapper", 0), ("Wrapper", 2), ("Cycling", 0), ("Cycling", 1)])
def test_the_state_of_a_hugging_face_stream_inside_it_counts_for_one_pass(lab, kind, processes, capfd):
    seen = train(lab, kind, processes, stops=[2, 7], stays=bool(processes))
    assert seen == plain(*[loader(kind, processes)] * 2) and warnings(capfd) == []


def test_one_that_does_not_divide_itself_is_read_in_the_worker(lab, capfd):
    assert list(map(int, train(lab, "UndividedWithState", 2))) == [*range(24)] * 2
    assert "does not seem to divide itself" in warnings(capfd)[0]


def test_one_without_state_that_does_not_divide_itself_repeats_as_in_plain_pytorch_with_a_warning(lab, capfd):
    assert train(lab, "Undivided", 2, overrides="train.length=1ep") == plain(loader("Undivided", 2))
    assert "each comes 2 times" in warnings(capfd)[0]


@pytest.mark.parametrize("processes", [0, pytest.param(2, marks=pytest.mark.soak)])
def test_keeping_a_stateful_data_loader_changes_nothing(lab, processes, capfd):
    seen = train(lab, "Files", processes, stops=[3, 7, 9], keeps=True)
    assert warnings(capfd) == []
    assert seen == plain(*[loader("Files", processes, bool(processes))] * 2)


def keeps_only_the_loader(run, cfg):
    remembering = type("Remembering", (list,), {"state_dict": dict, "load_state_dict": dict})(range(12))
    net = torch.nn.Linear(1, 1)
    run.keep(net=net, opt=(opt := torch.optim.SGD(net.parameters())), loader=(data := StatefulDataLoader(remembering)))
    for batch in run.batches(data):
        run.update(opt, lambda batch: net.weight.square().sum(), batch)


def test_a_set_whose_state_only_a_kept_loader_would_save_is_named(lab, capfd):
    lab.train(keeps_only_the_loader)
    assert "does not save the state of Remembering" in warnings(capfd)[0]
