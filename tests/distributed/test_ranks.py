"""The worker count changes neither the samples, the weights nor the scores."""

import kit
import pytest
import torch
from harness import assert_close_weights, assert_same_run, column, weights
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryConfusionMatrix

import runner

PLAIN = "params.noisy=false params.optimizer=SGD params.lr=0.1"


@pytest.mark.any_device
def test_one_two_and_three_workers_agree(lab, trainer):
    """Batches of 11 make unequal shares, and the last batch of 4 a short one."""
    options = f"{PLAIN} params.val_size=101 train.batch_size=11 train.drop_last=false train.clip=0.2"
    labs = [lab.twin(f"twin{ranks}") for ranks in (1, 2, 3)]
    first, *others = [each.train(trainer, options, ranks=ranks) for ranks, each in enumerate(labs, 1)]
    assert column(first, "val/index") == {5: 50, 10: 50, 15: 50}
    for other, other_lab in zip(others, labs[1:], strict=True):
        assert other_lab.global_batches() == labs[0].global_batches()
        assert_close_weights(other, first)
        assert column(other, "val/index") == column(first, "val/index")
        for row, expected in zip(other.metrics(), first.metrics(), strict=True):
            assert row == pytest.approx(expected, rel=1e-5)


def test_a_single_validation_item_on_two_workers_counts_once(lab, trainer):
    options = f"{PLAIN} params.val_size=1"
    alone = column(lab.twin().train(trainer, options), "val/loss")
    assert column(lab.train(trainer, options, ranks=2), "val/loss") == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 5), (2, 5), (3, 1)])
@pytest.mark.any_device
def test_unequal_micro_batches_are_weighted_by_their_samples(lab, trainer, ranks, micro_batch):
    options = f"{PLAIN} train.batch_size=11 train.length=2ep"
    whole = lab.twin().train(trainer, options)
    split = lab.train(trainer, f"{options} train.micro_batch={micro_batch}", ranks=ranks)
    assert max(len(indices) for _, indices, _ in lab.notes("batch")) == micro_batch
    assert_close_weights(split, whole)
    for row, expected in zip(split.metrics(), whole.metrics(), strict=True):
        assert row == pytest.approx(expected, rel=1e-5)


def test_augmentation_does_not_depend_on_ranks_or_loader_processes(lab):
    lab.twin().train(notes_features, params={"loaders": 0})
    lab.train(notes_features, ranks=2, params={"loaders": 2})
    assert sorted(lab.notes("features")) == sorted(lab.twin().notes("features"))
    assert len({value for _, _, value in lab.notes("features")}) == 48


def notes_features(run, cfg):
    for features, _, indices in run.batches(
        torch.utils.data.DataLoader(kit.Points(24, noisy=True), num_workers=cfg.loaders)
    ):
        for index, row in zip(indices.tolist(), features, strict=True):
            kit.note("features", [run.epoch, index, row.sum().item()])


def rank_as_loss(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    run.validate("val", kit.Points(24), lambda batch: {"loss": float(run.rank)})
    kit.note("set-up", torch.rand(()).item())
    for _ in run.epochs():
        kit.note("between", torch.rand(()).item())
        for batch in run.batches(kit.Points(24)):
            run.update(opt, lambda batch: net(batch[0]).mean() * 0 + run.rank, batch)
            if run.is_main:
                run.log(main_only=7)
        kit.note("between", torch.rand(()).item())


@pytest.mark.any_device
def test_every_reader_sees_the_mean_over_ranks(lab):
    run = lab.train(rank_as_loss, "validate.metric=val/loss", ranks=2)
    assert set(column(run, "loss").values()) == set(column(run, "val/loss").values()) == {0.5}
    assert run.best["value"] == 0.5
    assert column(run, "main_only") == dict.fromkeys(range(1, 5), 7)


def test_set_up_and_code_between_epochs_are_seeded_alike_on_all_ranks(lab):
    lab.train(rank_as_loss, ranks=2)
    assert lab.notes("set-up", 0) == lab.notes("set-up", 1)
    assert lab.notes("between", 0) == lab.notes("between", 1)
    assert len(set(lab.notes("between"))) == 4


def whole_set(run, cfg):
    net = kit.network(noisy=True)
    run.keep(net=net)
    metrics = {"auroc": BinaryAUROC(), "group": MetricCollection({"matrix": BinaryConfusionMatrix()})}

    def scores(batch):
        features, labels, indices = batch
        for metric in metrics.values():
            metric.update(features[:, 0].sigmoid(), labels)
        kit.note("statistics", [net.training, torch.is_grad_enabled(), net[2].running_mean.sum().item()])
        return {"even": (indices[indices % 2 == 0].sum(), (indices % 2 == 0).sum())}

    run.validate("val", kit.Points(cfg.size), scores, metrics=metrics)
    for features, _, _ in run.batches(kit.Points(24)):
        assert net.training
        net(features)


@pytest.mark.parametrize("size", [101, 7])
@pytest.mark.any_device
def test_whole_set_metrics_and_pairs_count_each_sample_once(lab, size):
    run = lab.train(whole_set, ranks=3, params={"size": size})
    points, row = kit.Points(size), run.metrics()[-1]
    assert row["val/auroc"] == pytest.approx(BinaryAUROC()(points.features[:, 0].sigmoid(), points.labels).item())
    assert sum(row[f"val/group/matrix/{cell}"] for cell in range(4)) == size
    assert row["val/even"] == (size - 1) / 2
    # One BatchNorm statistic for each of the two validations, whichever rank looked.
    assert [note[:2] for note in {tuple(note) for note in lab.notes("statistics")}] == [(False, False)] * 2


def contrastive(run, cfg):
    net = kit.network()
    opt = torch.optim.SGD(net.parameters(), lr=0.5)
    run.keep(net=net, opt=opt)

    def loss(batch):
        mine = net(batch[0])
        everyone = run.gather(mine)
        return (mine @ everyone.T).logsumexp(1).mean() + everyone.var()

    for batch in run.batches(kit.Points(44)):
        run.update(opt, loss, batch)


def gan(run, cfg):
    generator, critic = torch.nn.Linear(4, 4), kit.network()
    make, judge = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic))
    run.keep(generator=generator, critic=critic, make=make, judge=judge)
    critic[0].requires_grad_(False)
    for batch in run.batches(kit.Points(44)):
        if run.step == 3:
            critic[0].requires_grad_(True)
        run.update(judge, lambda batch: F.softplus(critic(generator(batch[0])) - 2 * critic(batch[0])).mean(), batch)
        run.update(make, lambda batch: F.softplus(-critic(generator(batch[0]))).mean(), batch)


def sparse_and_unused(run, cfg):
    net = torch.nn.ModuleDict(
        {
            "table": torch.nn.Embedding(44, 2, sparse=True),
            "odd": torch.nn.Linear(2, 2),
            "head": torch.nn.Linear(2, 2),
        }
    )
    opt = torch.optim.SGD(net.parameters(), lr=0.5)
    run.keep(net=net, opt=opt)
    for batch in run.batches(kit.Points(44)):
        run.update(
            opt,
            lambda batch: F.cross_entropy(net["odd" if run.step % 2 else "head"](net["table"](batch[2])), batch[1]),
            batch,
        )


def own_loop(run, cfg):
    net = kit.network()
    wrapped = run.parallel(net) if cfg.wrap else net
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    for batch in run.batches(kit.Points(44)):
        opt.zero_grad()
        kit.loss(wrapped, batch, run.step + 1).backward()
        opt.step()


@pytest.mark.parametrize("main", [contrastive, gan, sparse_and_unused, own_loop])
@pytest.mark.any_device
def test_three_unequal_shares_train_as_one_worker_does(lab, main):
    options = {"overrides": "train.batch_size=11 checkpoint.at_start=true", "params": {"wrap": True}}
    run = lab.train(main, ranks=3, **options)
    assert_close_weights(run, lab.twin().train(main, **options))
    assert not any(
        torch.equal(before, after)
        for before, after in zip(weights(run, 0).values(), weights(run).values(), strict=True)
    )


def test_several_losses_are_logged_under_their_optimizers_names(lab):
    assert set(lab.train(gan).metrics()[0]) == {"step", "judge/loss", "make/loss"}


def test_a_forgotten_parallel_is_caught_at_the_first_save(lab):
    with pytest.raises(runner.ConfigError, match=r"At step 1, 'net\.0\.weight' differs.*run\.parallel"):
        lab.train(own_loop, ranks=2, params={"wrap": False})
    assert lab.run.checkpoints == []


def test_a_batch_smaller_than_the_worker_count_is_refused(lab):
    with pytest.raises(runner.ConfigError, match="A batch of 1 cannot give each of 2 workers a sample"):
        lab.train("raw", "params.size=49 train.drop_last=false", ranks=2)
    assert lab.notes("batch") == []


def validates_on_rank_0_only(run, cfg):
    if run.is_main:
        run.validate("val", kit.Points(4), lambda batch: {"x": 1})
    for _ in run.batches(kit.Points(24)):
        pass


def test_ranks_that_make_different_calls_are_named_at_once(lab):
    with pytest.raises(runner.ConfigError, match="rank 0 is about to score val; rank 1 is about to score nothing"):
        lab.train(validates_on_rank_0_only, ranks=2)


def guarded_set_up(run, cfg):
    from pytorch_lightning.utilities import rank_zero_only
    from torchmetrics.utilities import prints

    for guard in (rank_zero_only, prints.rank_zero_only):
        guard(kit.note)("guarded", run.rank)
    for _ in run.batches((torch.ones(12),)):
        pass


def test_rank_zero_only_holds_from_the_start_in_a_worker_that_was_forked_with_lightning_imported(lab):
    lab.train(guarded_set_up, ranks=2)
    assert lab.notes("guarded") == [0, 0]


def with_its_own_ddp(run, cfg):
    net, scale = kit.network(), torch.nn.Linear(1, 1)
    opt, other = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (net, scale))
    run.keep(net=net, opt=opt)
    model = torch.nn.parallel.DistributedDataParallel(net) if cfg.wrapped else net
    stepped_by_hand = torch.nn.parallel.DistributedDataParallel(scale)

    def loss(batch):
        return kit.loss(model, batch, run.step) + stepped_by_hand(batch[0][:, :1]).square().mean()

    for batch in run.batches(kit.Points(48)):
        other.zero_grad()
        run.update(opt, loss, batch)
        other.step()
    kit.note("weights", [each.tolist() for each in (*net.parameters(), *scale.parameters())])


def test_a_ddp_of_the_users_own_is_off_only_where_the_runner_averages(lab):
    run = lab.train(with_its_own_ddp, ranks=2, params={"wrapped": True})
    assert lab.notes("weights", 0) == lab.notes("weights", 1) != []
    assert_same_run(run, lab.twin().train(with_its_own_ddp, ranks=2, params={"wrapped": False}))
