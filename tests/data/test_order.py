"""The order of a lap through a set with a length: at any length, made once, and stored without its indices."""

import kit
import numpy as np
import pytest
import sweeps
import test_data
import torch
from test_data import flat, loop, warnings
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, WeightedRandomSampler

import runner
from runner.common import seeds
from runner.data import cursor, orders, redrawing, training_data
from runner.data.permutation import Permutation

BILLION = 10**9
MANY = 20_000  # indices, which is enough to be drawn again
train = test_data.train


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 4095, 4097, 100_003])
def test_a_permutation_has_each_number_once_however_it_is_read(size):
    whole = Permutation(size, 5)[0:size].tolist()
    assert sorted(whole) == list(range(size))
    other = Permutation(size, 5)
    backwards = [other[start : start + 999].tolist() for start in reversed(range(0, size, 999))]
    assert flat(reversed(backwards)) == whole


def test_a_permutation_has_the_values_that_stored_runs_rely_on():
    def by_hand(size, side, key, place):
        row, column = divmod(place, side)
        for number in range(8):
            value = (column + seeds.derive(key, number)) % 2**64
            value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
            row, column = column, (row + (value ^ value >> 31)) % side
        cell = row * side + column
        return cell if cell < size else by_hand(size, side, key, cell)

    for size, side in [(17, 5), (BILLION, 31623), (2**63 - 1, 3037000500)]:
        expected = [by_hand(size, side, 7, place) for place in range(size - 17, size)]
        assert Permutation(size, 7)[size - 17 : size].tolist() == expected
    assert Permutation(BILLION, 7)[0:3].tolist() == [957166561, 786827781, 936136789]
    assert orders.LARGEST_TABLE == 10_000_000


@pytest.mark.parametrize("size", [orders.LARGEST_TABLE + 1, BILLION])
def test_a_permutation_mixes_as_a_shuffle_does(size):
    count = 100_000
    numbers = Permutation(size, 0)[0:count]
    side = int(size**0.5) + 1
    pairs = {
        "a place and its number": (np.arange(count) / count, numbers / size),
        "neighbours": (numbers[:-1] / size, numbers[1:] / size),
        "neighbours' low digits": (numbers[:-1] % 16 / 16, numbers[1:] % 16 / 16),
        "one row of the square apart": (numbers[:-side] % side / side, numbers[side:] % side / side),
        "two keys": (numbers / size, Permutation(size, 1)[0:count] / size),
    }
    for name, pair in pairs.items():
        counts, *_ = np.histogram2d(*pair, bins=16, range=[(0, 1), (0, 1)])
        chi_squared = np.square(counts - counts.mean()).sum() / counts.mean()
        assert 190 < chi_squared < 331, name  # as 99.8% of true shuffles have it, with 255 degrees of freedom


def keyed(size, count, lap=0, seed=0):
    return Permutation(size, seeds.derive(seed, "order", lap))[0:count].tolist()


def shuffled(size, lap=0):
    return np.random.RandomState(divmod(seeds.derive(0, "order", lap), 2**32)).permutation(size).tolist()


SHORT = "train.length=3ep train.epoch_steps=2"


@pytest.mark.any_device
def test_a_set_too_long_for_any_table_trains_and_resumes(lab, train, trainer):
    seen = train(lab, lambda run: loop(run, trainer, DataLoader(range(10**15), shuffle=True)), SHORT, stops=[4])
    assert flat(seen) == keyed(10**15, 24)
    assert seen[0] == [369846901133336, 206904480518949, 44341889737981, 539994873356480]


def test_such_a_set_is_read_in_its_own_order_too(lab, train):
    seen = train(lab, lambda run: loop(run, "raw", range(10**15)), f"{SHORT} train.shuffle=false")
    assert flat(seen) == list(range(24))


def test_a_set_that_grows_past_the_limit_has_each_sample_once_a_lap(lab, train, monkeypatch):
    monkeypatch.setattr(orders, "LARGEST_TABLE", 12)

    def main(run):
        loop(run, "raw", None, each_epoch=lambda epoch: range([12, 14, 10][epoch]))

    seen = train(lab, main, "train.length=3ep train.drop_last=false", stops=[4, 6])
    assert flat(seen) == shuffled(12) + keyed(14, 14, lap=1) + shuffled(10, lap=2)


@pytest.mark.parametrize("rules", [cursor.FIRST_RULES, cursor.SECOND_RULES])
def test_a_stored_run_keeps_its_table_and_a_new_run_from_its_weights_has_none(lab, train, monkeypatch, rules):
    def main(run):
        loop(run, "raw", range(12))

    monkeypatch.setattr(orders, "LARGEST_TABLE", 8)
    with monkeypatch.context() as patch:
        patch.setattr(training_data, "PRESENT_RULES", rules)
        train(lab, main, "train.length=2steps")
    assert flat(train(lab, main)) == shuffled(12) + shuffled(12, lap=1)
    assert flat(train(lab.twin(), main, f"+init.from={lab.run.dir}@last train.length=1ep")) == keyed(12, 12)


def test_an_order_is_made_once_for_all_the_epochs_of_its_lap(lab, train, trainer, monkeypatch):
    laps = []
    make = seeds.sample_order

    def counted(size, seed, lap, shuffle):
        laps.append(lap)
        return make(size, seed, lap, shuffle)

    monkeypatch.setattr(seeds, "sample_order", counted)
    seen = train(lab, lambda run: loop(run, trainer, DataLoader(range(20))), "train.length=4ep train.epoch_steps=2")
    assert flat(seen) == shuffled(20) + shuffled(20, lap=1)[:12]
    assert laps == [0, 1]


def some_weights(seed=0):
    return torch.rand(MANY, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def in_single_precision():
    sampler = WeightedRandomSampler(some_weights(), MANY)
    sampler.weights = sampler.weights.float()
    return sampler


class Tempered(WeightedRandomSampler):
    def set_epoch(self, epoch):
        self.weights = some_weights() ** (1 + torch.rand(()))


SAMPLERS = {
    "weighted": lambda: WeightedRandomSampler(some_weights(), MANY),
    "without replacement": lambda: WeightedRandomSampler(some_weights(), MANY, False, torch.Generator()),
    "in single precision": in_single_precision,
    "tempered": lambda: Tempered(some_weights(), MANY),
    "random": lambda: torch_data.RandomSampler(range(MANY), replacement=True),
    "random, with a generator": lambda: torch_data.RandomSampler(range(MANY), False, MANY + 9, torch.Generator()),
    "a subset": lambda: torch_data.SubsetRandomSampler(list(range(5, MANY))),
    "distributed": lambda: torch_data.DistributedSampler(range(2 * MANY + 1), num_replicas=2, rank=1, seed=3),
}


def plain_draw(sampler, lap=0):
    seed = seeds.derive(0, "sampler", lap)
    torch.manual_seed(seed)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(lap)
    if getattr(sampler, "generator", None):
        sampler.generator.manual_seed(seed)
    return list(sampler)


def sampled(sampler, trainer="raw"):
    def main(run):
        loader = DataLoader(range(3 * MANY), sampler=sampler())
        loop(run, trainer, runner.Stream(loader, per_rank=isinstance(loader.sampler, torch_data.DistributedSampler)))

    return main


def position_bytes(run):
    return (run.dir / run.checkpoints[-1].folder / "_loop.pt").stat().st_size


@pytest.mark.parametrize(("trainer", "kind"), [*(("raw", kind) for kind in SAMPLERS), ("lightning", "weighted")])
def test_a_stock_sampler_is_drawn_again_and_its_indices_are_not_stored(lab, train, trainer, kind, capfd):
    seen = train(lab, sampled(SAMPLERS[kind], trainer), SHORT, stops=[4])
    assert flat(seen) == plain_draw(SAMPLERS[kind]())[:24]
    assert warnings(capfd) == []
    if kind != "tempered":  # whose weights are an attribute that has changed
        assert position_bytes(lab.run) < 1.5 * MANY


def test_a_sampler_is_drawn_again_only_on_a_resume(lab, train, monkeypatch):
    draws = []
    draw = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda *args, **kwargs: draws.append(1) or draw(*args, **kwargs))
    train(lab, sampled(SAMPLERS["weighted"]), SHORT, stops=[2])
    assert len(draws) == 2


def test_a_few_of_many_weights_that_training_changes_resume_exactly(lab, train, capfd):
    def steer(weights, step):
        weights[step] = 1e4

    def main(run):
        sampler = WeightedRandomSampler(torch.ones(100_000), 12_000)
        run.every("1steps", lambda: steer(sampler.weights, run.step))
        loop(run, "raw", DataLoader(range(100_000), sampler=sampler))

    plain = WeightedRandomSampler(torch.ones(100_000), 12_000)
    expected = []
    for lap in range(2):
        expected += plain_draw(plain, lap)
        steer(plain.weights, [1, 2, 3])
    assert flat(train(lab, main, "train.batch_size=4000", stops=[3, 6])) == expected
    assert len(list(lab.run.dir.glob("sampler/*"))) == 1 and warnings(capfd) == []


def other_weights():
    return WeightedRandomSampler(some_weights(1), MANY)


def test_a_lap_goes_on_as_it_was_drawn_when_set_up_makes_other_weights(lab, train, capfd):
    train(lab, sampled(SAMPLERS["weighted"]), "train.length=2steps")
    assert flat(train(lab, sampled(other_weights), "train.length=4steps")) == plain_draw(SAMPLERS["weighted"]())[:16]
    assert warnings(capfd) == []


@pytest.mark.parametrize("changed", [False, True])
def test_damaged_weights_are_stored_again_and_named_if_they_were_needed(lab, train, changed, capfd):
    train(lab, sampled(SAMPLERS["weighted"]), "train.length=2steps")
    (file,) = lab.run.dir.glob("sampler/*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    make = other_weights if changed else SAMPLERS["weighted"]
    assert flat(train(lab, sampled(make), "train.length=4steps"))[8:] == plain_draw(make())[8:16]
    assert [f"{file.name} is missing or damaged" in each for each in warnings(capfd)] == [True] * changed
    assert any(np.array_equal(np.load(each), make().weights) for each in lab.run.dir.glob("sampler/*"))


def test_a_torch_that_draws_otherwise_is_named(lab, train, monkeypatch, capfd):
    train(lab, sampled(SAMPLERS["weighted"]), "train.length=2steps")
    draw = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda *args, **kwargs: draw(*args, **kwargs).flip(0))
    train(lab, sampled(SAMPLERS["weighted"]), "train.length=4steps")
    assert "torch draws other indices" in warnings(capfd)[0]


def test_a_sampler_with_its_own_way_to_draw_has_no_recipe():
    class Sorted(WeightedRandomSampler):
        def __iter__(self):
            return iter(sorted(super().__iter__()))

    assert redrawing.describe(Sorted(some_weights(), MANY)) == (None, None)


def on_ranks(run, cfg):
    weights = some_weights(run.rank if cfg.kind != "weighted" else 0)
    loader = DataLoader(range(MANY), sampler=WeightedRandomSampler(weights, MANY))
    data = {
        "weighted": loader,
        "following rank 0": runner.Stream(loader),
        "own weights": runner.Stream(loader, per_rank=True),
        "own long sets": runner.Stream(range(10**15 + run.rank), per_rank=True),
    }
    loop(run, "raw", data[cfg.kind])


@pytest.mark.parametrize(
    ("kind", "ranks_after", "tables"),
    [("weighted", 3, 1), ("following rank 0", 2, 0), ("own weights", 2, 2), ("own long sets", 2, 0)],
)
def test_ranks_resume_in_their_order(lab, kind, ranks_after, tables):
    lab.train(on_ranks, "train.length=1steps", ranks=2, **{"params.kind": kind})
    lab.train(on_ranks, "train.length=2steps", ranks=ranks_after, **{"params.kind": kind})
    shares = [dict(lab.notes("seen", rank)) for rank in range(ranks_after)]
    draws = [plain_draw(WeightedRandomSampler(some_weights(rank), MANY)) for rank in range(2)]
    if kind == "own long sets":
        draws = [keyed(10**15 + rank, 12, seed=seeds.derive(0, rank)) for rank in range(2)]
    expected = draws[0][6:12] + draws[1][6:12] if kind.startswith("own") else draws[0][12:24]
    assert flat(each[2] for each in shares) == expected
    assert len(list(lab.run.dir.glob("sampler/*"))) == tables


def in_a_population(run, cfg):
    def note_batch(batch):
        kit.note("batch", [cfg.x, run.step, batch.tolist()])
        return weight.square()

    weight = torch.nn.Parameter(torch.ones(()))
    run.keep(weight=weight, opt=(opt := torch.optim.SGD([weight], lr=0.1)))
    run.validate("val", range(1), lambda batch: {"loss": cfg.x})
    sampler = WeightedRandomSampler(some_weights() ** (cfg.x if cfg.steers else 1), MANY)
    for batch in run.batches(DataLoader(range(MANY), sampler=sampler, drop_last=True)):
        run.update(opt, note_batch, batch)


@pytest.mark.parametrize("steers", [False, True])
def test_a_trial_that_takes_over_anothers_lap_draws_it_with_its_own_weights(lab, steers, capfd):
    lab.config(in_a_population)
    overrides = {"+params.x": 0, "+params.steers": steers, "validate.metric": "val/loss", "train.epoch_steps": 1}
    sweeps.write(lab, lab.folder / "config", trials=2, scheduler="pbt", overrides=overrides)
    assert any(each["lineage"] for each in sweeps.run(lab).trials)
    assert len({x for x, _, _ in lab.notes("batch")}) == 3 and warnings(capfd) == []
    for x, step, batch in lab.notes("batch"):
        draw = plain_draw(WeightedRandomSampler(some_weights() ** (x if steers else 1), MANY))
        assert batch == draw[12 * step : 12 * step + 12]
