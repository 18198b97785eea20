"""Training on a `runner.Shards`: its order, its division among the ranks, and its resume."""

import os
from collections import Counter

import kit
import pytest
import shard_kit
import torch
from harness import assert_same_run, weights
from shard_kit import LENGTHS, counts, flat, steps, train
from torch.utils.data import DataLoader, default_collate, get_worker_info

import runner

SOAK = pytest.mark.soak
WHOLE = "train.drop_last=false"


def noise(lab):
    return sorted((index, value) for index, value, _ in lab.notes("decoded"))


@pytest.mark.parametrize(("lengths", "shuffle"), [(LENGTHS, 16), pytest.param(LENGTHS, 0, marks=SOAK), ([41, 23], 10)])
def test_any_count_of_workers_has_the_same_batches_and_reads_and_decodes_each_sample_once(lab, lengths, shuffle, capfd):
    labs = {ranks: lab.twin(f"twin{ranks}") for ranks in (1, 2, 3)}
    labs[2].write("loaders", "2")
    for ranks, each in labs.items():
        train(each, overrides=f"{WHOLE} checkpoint.every=never", ranks=ranks, lengths=lengths, shuffle=shuffle)
        assert steps(each) == steps(labs[1]) and noise(each) == noise(labs[1])
        assert counts(each, "read") == counts(each, "decoded") == dict.fromkeys(range(64), 2)
        for rank in range(ranks):
            trained_on = flat(indices for _, indices, _ in each.notes("batch", rank))
            assert sorted(trained_on) == sorted(index for index, *_ in each.notes("decoded", rank))
    first, second = steps(labs[1])[:6], steps(labs[1])[6:]
    assert [len(each) for each in first] == [12, 12, 12, 12, 12, 4] and first != second
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(64))
    assert len({value for _, value in noise(labs[1])}) == 128
    assert all(labs[2].notes("read", rank) for rank in (0, 1))
    assert "warning" not in capfd.readouterr().err


def test_the_order_is_the_one_that_stored_runs_have(lab):
    train(lab, overrides="train.length=6steps")
    train(plain := lab.twin(), overrides="train.length=6steps", shuffle=0)
    pinned = [[56, 48, 22, 23, 7, 51], [6, 13, 61, 55, 14, 31], [0, 56, 7, 23, 24, 51]]
    assert [steps(lab)[at][:6] for at in (0, 4, 5)] == pinned
    assert [batch[0] for batch in steps(plain)] == [22, 18, 60, 31, 48, 48]
    assert lab.notes("decoded")[0][1] == pytest.approx(2.16538680)


@pytest.mark.parametrize("count", [10, 18])
def test_items_of_one_length_are_mixed_to_the_laps_end(lab, count):
    train(lab, overrides="train.length=1ep train.batch_size=90", lengths=[20] * count, shuffle=90)
    assert min(len({index // 20 for index in batch}) for batch in steps(lab)) >= 9


def test_without_shuffling_the_weights_are_those_of_a_plain_loop_over_the_items(lab):
    run = train(lab, undecoded, f"{WHOLE} train.shuffle=false", ranks=2)
    net = network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(2):
        for features, labels, _ in DataLoader(torch.utils.data.Subset(shard_kit.POINTS, range(64)), batch_size=12):
            opt.zero_grad()
            torch.nn.functional.cross_entropy(net(features), labels).backward()
            opt.step()
    assert flat(steps(lab)) == [*range(64)] * 2
    torch.testing.assert_close(list(weights(run).values()), list(net.state_dict().values()))


def network():
    torch.manual_seed(0)
    return kit.network()


def undecoded(run, cfg):
    net = network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    shards = runner.Shards(shard_kit.items(LENGTHS), lambda item: list(shard_kit.read(item)), shuffle=16)
    for batch in run.batches(shards):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def test_with_no_mixing_the_items_are_shuffled_and_each_stays_in_one_piece(lab):
    train(lab, overrides=f"{WHOLE} train.length=1ep", shuffle=0)
    order = [range(*item) for item in lab.notes("opened")]
    assert flat(steps(lab)) == flat(order) != list(range(64))


@pytest.mark.any_device(soak_on_gpu=True)
def test_kills_at_every_step_of_a_lap_and_changes_of_the_loader_processes_leave_the_bits(lab, trainer):
    options = {"overrides": f"{WHOLE} workers.restarts=20", "noisy": True, "form": "loader"}
    twin = train(lab.twin(), trainer, **options)
    for step in range(2, 9) if trainer == "raw" else (4, 7):
        lab.plan("kill", step=step)
    lab.write("loaders", "2")
    lab.plan("bug", step=10)
    with pytest.raises(runner.RunFailed, match="a planted bug"):
        train(lab, trainer, fork=True, **options)
    lab.write("loaders", "0")
    assert_same_run(train(lab, trainer, **options), twin)


@pytest.mark.parametrize("shuffle", [16, 0])
def test_a_resume_at_another_worker_count_goes_on_with_the_same_batches(lab, shuffle):
    train(twin := lab.twin(), shuffle=shuffle)
    for ranks, length in [(2, "2steps"), (3, "7steps"), (1, "2ep")]:
        train(lab, overrides=f"train.length={length}", ranks=ranks, shuffle=shuffle)
    assert steps(lab) == steps(twin) and len(steps(lab)) == 10


@pytest.mark.parametrize("shuffle", [16, 0])
def test_a_resume_opens_only_items_that_have_samples_to_come_and_decodes_none_that_it_skips(lab, shuffle):
    options = {"lengths": [24] * 60, "shuffle": shuffle}
    train(lab, overrides="train.length=108steps checkpoint.every=1ep", **options)
    for topic in ("opened", "decoded", "batch"):
        (lab.folder / f"notes-{topic}.jsonl").unlink()
    train(lab, overrides="train.length=1ep checkpoint.every=1ep", **options)
    rest = flat(steps(lab))
    assert len(rest) == 144 and counts(lab, "decoded") == Counter(rest)
    assert sorted(start for start, _ in lab.notes("opened")) == sorted({index - index % 24 for index in rest})


def test_neither_the_stored_position_nor_what_is_read_ahead_grows_with_the_data(lab):
    found = []
    for count in (16, 160):
        each = lab.twin(f"twin{count}")
        run = train(each, overrides="train.length=3steps", lengths=[12] * count)
        sizes = sum(file.stat().st_size for file in (run.dir / "checkpoints").rglob("*") if file.is_file())
        found.append(sizes)
        assert len(each.notes("read")) <= 4 * 12 + 2 * 16 + 8
    assert abs(found[0] - found[1]) < 200


def test_virtual_workers_have_the_same_bits_at_any_count_even_with_a_last_batch_of_one(lab, trainer):
    options = {"lengths": [*LENGTHS[:-1], 5], "noisy": False, "val": [4, 9], "form": "loader"}
    overrides = f"{WHOLE} train.virtual_workers=4"
    alone = train(lab.twin(), trainer, overrides, **options)
    lab.write("loaders", "1")
    assert_same_run(train(lab, trainer, overrides, ranks=3, **options), alone)
    assert alone.step == 12


def test_a_last_batch_that_is_smaller_than_the_worker_count_is_left_out_with_a_warning(lab, capfd):
    train(lab, overrides=f"{WHOLE} train.length=1ep", ranks=2, lengths=[20, 5])
    assert [len(each) for each in steps(lab)] == [12, 12]
    assert "A lap's last batch of 1 cannot give each of 2 workers a sample" in capfd.readouterr().err


def test_epochs_of_a_fixed_length_read_on_although_each_makes_its_own_shards(lab):
    train(twin := lab.twin(), overrides=WHOLE, form="stream")
    lab.write("loaders", "2")
    train(lab, overrides=f"{WHOLE} train.epoch_steps=2 train.length=3ep")
    assert counts(lab, "read") == counts(lab, "decoded") == dict.fromkeys(range(64), 1)
    for length in ("4ep", "9steps", "6ep"):
        train(lab, overrides=f"{WHOLE} train.epoch_steps=2 train.length={length}")
    assert steps(lab) == steps(twin)


def test_an_epoch_that_is_left_early_is_followed_by_the_next_lap(lab):
    train(twin := lab.twin())
    train(lab, overrides="train.length=1ep", leave_at=2)
    train(lab, leave_at=2)
    assert steps(lab) == [steps(twin)[at] for at in (0, 1, 5, 6)]


def test_other_items_are_refused_inside_an_epoch_and_mentioned_between_epochs(lab, capfd):
    train(lab, overrides="train.length=2steps")
    lab.write("reversed", "")
    with pytest.raises(runner.ConfigError, match=r"The 12 items of runner.Shards are not the 12 that the run was"):
        train(lab, overrides="train.length=1ep")
    (lab.folder / "reversed").unlink()
    train(lab, overrides="train.length=1ep")
    assert "Has the data changed?" not in capfd.readouterr().out
    lab.write("reversed", "")
    assert train(lab).step == 10 and "The run goes on with a new lap through them." in capfd.readouterr().out


def changes_its_data(run, cfg):
    for epoch in run.epochs():
        data = [shard_kit.data(cfg), kit.Points(48), runner.Shards([(100, 130)], shard_kit.read)][epoch % 3]
        for batch in run.batches(data):
            kit.note("batch", [run.step + 1, batch[2].tolist(), 0])


def test_data_of_several_kinds_may_take_turns_inside_a_lap(lab):
    train(twin := lab.twin(), changes_its_data, "train.epoch_steps=2 train.length=4ep")
    for length in range(1, 5):
        train(lab, changes_its_data, f"train.epoch_steps=2 train.length={length}ep")
    assert steps(lab) == steps(twin) and flat(steps(lab)[4:6]) == list(range(100, 124))


def changes_its_read(run, cfg):
    for epoch in run.epochs():
        shards = runner.Shards([0], lambda item, offset=100 * epoch: range(offset, offset + 99))
        for batch in run.batches(shards):
            kit.note("batch", [run.step + 1, batch.tolist(), 0])


def test_another_read_takes_over_at_the_place_where_the_lap_is(lab):
    train(lab, changes_its_read, "train.epoch_steps=1")
    assert flat(steps(lab)) == [*range(12), *range(112, 124)]


def several_loaders(run, cfg):
    class Module(shard_kit.Module):
        def training_step(self, batch):
            kit.note("other", batch["other"][2].tolist())
            return super().training_step(batch["shards"])

    run.fit(Module(noisy=True), {"shards": shard_kit.data(cfg), "other": DataLoader(kit.Points(96), batch_size=8)})


def test_it_may_be_one_of_several_training_loaders(lab):
    options = {"overrides": "train.batch_size=null train.length=1ep", "form": "loader"}
    twin = train(lab.twin(), several_loaders, **options)
    lab.plan("network", step=8)
    assert_same_run(train(lab, several_loaders, **options), twin)
    assert twin.step == 12 and len(set(flat(steps(lab.twin())[:5]))) == 60


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, sample):
        kit.note("decoded", [sample[2], float(torch.rand((), generator=self.generator)), os.getpid()])
        return sample


def listed(samples):
    return [*default_collate(samples), [str(index) for *_, index in samples]]


def started(number):
    kit.note("started", [number, get_worker_info().num_workers])


def own_loader(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)

    def loss(batch):
        assert batch[3] == [str(index) for index in batch[2].tolist()]
        return kit.loss(net, batch[:3], run.step + 1, memory=5)

    count = cfg.loaders[run.rank]
    processes = {"num_workers": count, "persistent_workers": True, "worker_init_fn": started} if count else {}
    shards = runner.Shards(shard_kit.items(LENGTHS), shard_kit.read, Noisy(), shuffle=16)
    loader = DataLoader(shards, batch_size=12, collate_fn=listed, pin_memory=run.device.type == "cuda", **processes)
    for batch in run.batches(loader):
        run.update(opt, loss, batch)


@pytest.mark.any_device
def test_a_loader_gives_its_collation_and_its_processes_even_if_the_ranks_have_other_counts(lab):
    train(twin := lab.twin(), own_loader, "train.micro_batch=5", loaders=[0])
    train(lab, own_loader, "train.micro_batch=5", ranks=2, loaders=[0, 2])
    assert steps(lab) == steps(twin) and noise(lab) == noise(twin)
    assert len({value for _, value in noise(lab)}) == 120
    assert sorted(lab.notes("started")) == [[0, 2], [1, 2]]


def ready(run, cfg):
    shards = runner.Shards(
        [0, 12, 24], lambda start: [torch.arange(start, start + 12)[at : at + 4] for at in (0, 4, 8)]
    )
    for batch in run.batches(DataLoader(shards, batch_size=None)):
        kit.note("batch", [run.step + 1, batch.tolist(), 0])


def test_ready_batches_are_cut_among_the_ranks(lab):
    train(lab, ready, "train.length=1ep", ranks=2)
    assert sorted(steps(lab)) == torch.arange(36).view(9, 4).tolist()
    assert {len(indices) for _, indices, _ in lab.notes("batch")} == {2}


def asks_for_the_steps(run, cfg):
    kit.note("total", run.total_steps(shard_kit.data(cfg)))
    for _ in run.batches(shard_kit.data(cfg)):
        pass


def test_the_total_of_steps_needs_epochs_of_a_stated_length(lab):
    with pytest.raises(runner.ConfigError, match=r"Give train.length in steps, or set train.epoch_steps"):
        train(lab.twin(), asks_for_the_steps)
    assert train(lab, asks_for_the_steps, "train.epoch_steps=4").step == 8 and lab.notes("total") == [8]


@pytest.mark.parametrize("workers", [0, 2])
def test_outside_the_runner_each_decoded_sample_comes_once(workers):
    shards = runner.Shards(shard_kit.items(LENGTHS), lambda item: range(*item), lambda index: -index, shuffle=16)
    assert list(shards) == [-index for index in range(64)]
    assert sorted(torch.cat(list(DataLoader(shards, batch_size=5, num_workers=workers))).tolist()) == [*range(-63, 1)]
