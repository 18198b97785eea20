"""`train.virtual_workers`: the same bits on any number of workers, and the weights of a plain loop."""

import copy

import kit
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from harness import TRAINERS, assert_same_run, column, weights
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import runner
from runner.common.errors import RunnerError
from runner.distributed import buckets


def with_plateau(run, cfg):
    net = kit.network(noisy=True)
    opt = torch.optim.AdamW(net.parameters(), lr=0.01)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0, threshold=0.9)
    run.keep(net=net, opt=opt, plateau=plateau)
    run.validate("val", kit.Points(50, True, seed=1), lambda batch: {"loss": F.cross_entropy(net(batch[0]), batch[1])})
    run.after_validation(lambda scores: plateau.step(scores["val/loss"]))
    for batch in run.batches(kit.Points(57, noisy=True)):
        loss = run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        run.log(lr=opt.param_groups[0]["lr"], returned=loss)


NOISY_RUNS = {
    "raw": (with_plateau, "train.virtual_workers=8 train.batch_size=19 train.length=3ep log.every=2steps train.clip=1"),
    "lightning": ("lightning", "train.virtual_workers=8 train.batch_size=19 params.size=57 log.every=2steps"),
}


@pytest.mark.any_device
@pytest.mark.parametrize("trainer", TRAINERS)
def test_one_to_four_workers_end_with_the_same_bits(lab, trainer):
    """With dropout, BatchNorm, augmentation, a plateau scheduler, and slices of two and of three samples."""
    alone = lab.train(*NOISY_RUNS[trainer])
    assert len(set(column(alone, "lr").values())) > 1
    for ranks in (2, 3, 4):
        assert_same_run(lab.twin(f"on-{ranks}").train(*NOISY_RUNS[trainer], ranks=ranks), alone)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_is_resized_inside_an_epoch_and_a_period_of_the_log(lab, trainer, capfd):
    experiment, options = NOISY_RUNS[trainer]
    for ranks, step in ((3, 2), (2, 6)):
        lab.plan("bug", step=step)
        with pytest.raises(RunnerError, match="a planted bug"):
            lab.train(experiment, options, ranks=ranks)
    assert_same_run(lab.train(experiment, options), lab.twin().train(experiment, options))
    assert "warning" not in "".join(capfd.readouterr())


class Mixed(nn.Module):
    """BatchNorm, a layer that only some slices use, and one that none does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head, self.rare, self.never = (nn.Linear(8, 2) for _ in range(3))

    def forward(self, batch):
        features, labels, indices = batch
        hidden = self.body(features)
        return F.cross_entropy((self.rare if 7 in indices.tolist() else self.head)(hidden), labels)


def optimizer_of(net):
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def mixed_raw(run, cfg):
    buckets.BUCKET_BYTES = 100  # several, in a forked rank
    net = Mixed()
    opt = optimizer_of(net)
    run.keep(net=net, opt=opt)
    for features, labels, indices in run.batches(kit.Points(39)):
        run.update(opt, net, (features, labels, indices))


class MixedModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Mixed()

    def training_step(self, batch):
        loss = self.net(batch)
        self.log("loss", loss)
        self.log("index", batch[2].float().mean(), on_step=False, on_epoch=True)
        self.log("samples", float(len(batch[2])), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("highest", batch[2].max().float(), reduce_fx="max")
        return loss

    def configure_optimizers(self):
        return optimizer_of(self)


def mixed_lightning(run, cfg):
    buckets.BUCKET_BYTES = 100
    run.fit(MixedModule(), DataLoader(kit.Points(39)))


def mixed_by_hand():
    net, points, losses = Mixed(), kit.Points(39), []
    opt = optimizer_of(net)
    for rows in torch.arange(39).split(13):
        opt.zero_grad()
        before, kept, total = copy.deepcopy(net.body[1].state_dict()), None, 0
        for part in rows.tensor_split(5):
            net.body[1].load_state_dict(before)
            loss = net((points.features[part], points.labels[part], part)) * len(part) / 13
            loss.backward()
            total += loss.item()
            kept = kept or copy.deepcopy(net.body[1].state_dict())
        net.body[1].load_state_dict(kept)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        opt.step()
        losses.append(total)
    return {f"net.{key}": value for key, value in net.state_dict().items()}, losses


@pytest.mark.any_device
@pytest.mark.parametrize("main", [mixed_raw, mixed_lightning])
def test_the_weights_and_logs_are_those_of_a_plain_loop_over_the_slices(lab, main):
    options = "train.virtual_workers=5 train.batch_size=13 train.length=1ep train.shuffle=false train.clip=0.5"
    run = lab.train(main, options, ranks=3)
    expected, losses = mixed_by_hand()
    torch.testing.assert_close(weights(run), expected)
    assert list(column(run, "loss").values()) == pytest.approx(losses)
    if main is mixed_lightning:
        assert (column(run, "index"), column(run, "samples")) == ({3: pytest.approx(19)}, {3: 39})
        assert column(run, "highest") == {1: 12, 2: 25, 3: 38}


def sentences():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 9, (2 + number % 5,), generator=generator) for number in range(26)]


def padded(samples):
    return {"tokens": nn.utils.rnn.pad_sequence(samples, batch_first=True), "lengths": [len(s) for s in samples]}


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))


def token_loss(net, batch):
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    total = F.cross_entropy(net(inputs).flatten(0, 1), targets.flatten(), ignore_index=0, reduction="sum")
    return total, (targets != 0).sum()


def tokens(run, cfg):
    net = language_model()
    opt = torch.optim.SGD(net.parameters(), lr=0.5)
    run.keep(net=net, opt=opt)
    for batch in run.batches(DataLoader(sentences(), collate_fn=padded)):
        run.log(returned=run.update(opt, lambda batch: token_loss(net, batch), batch))


@pytest.mark.any_device
def test_a_mean_over_tokens_is_the_whole_batchs_even_where_a_short_batch_leaves_a_worker_nothing(lab):
    options = "train.virtual_workers=4 train.micro_batch=2 train.length=1ep train.shuffle=false train.drop_last=false"
    run = lab.train(tokens, options, ranks=3)
    assert_same_run(run, lab.twin().train(tokens, options))
    net, losses = language_model(), []
    opt = torch.optim.SGD(net.parameters(), lr=0.5)
    for batch in DataLoader(sentences(), batch_size=12, collate_fn=padded):
        opt.zero_grad()
        total, count = token_loss(net, batch)
        (total / count).backward()
        opt.step()
        losses.append((total / count).item())
    torch.testing.assert_close(weights(run), {f"net.{key}": value for key, value in net.state_dict().items()})
    assert list(column(run, "loss").values()) == pytest.approx(losses)
    assert list(column(run, "returned").values()) == pytest.approx(losses)


def sounds(run, cfg):
    """Each slice is padded by itself and transposed, and the loss changes it in place."""
    net = nn.Conv1d(16, 4, 3)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    clips = [torch.randn(5 + number, 16) for number in range(24)]
    loader = DataLoader(clips, collate_fn=lambda some: {"x": nn.utils.rnn.pad_sequence(some, True).transpose(1, 2)})
    for batch in run.batches(loader):
        batch = {key: value.to(run.device) for key, value in batch.items()}
        for _ in range(2):
            run.update(opt, lambda batch: net(batch["x"].mul_(0.5)).square().mean(), batch)


def test_a_slice_that_cannot_be_joined_is_the_same_as_on_a_worker_of_its_own(lab):
    options = "train.virtual_workers=2"
    assert_same_run(lab.train(sounds, options), lab.twin().train(sounds, options, ranks=2))


class Flawed(kit.Points):
    """One sample cannot be read, another is not finite, and all get noise from a generator of the set's own."""

    def __init__(self):
        super().__init__(60)
        self.generator = torch.Generator().manual_seed(1)

    def __getitem__(self, index):
        if index == 17:
            raise ValueError("a damaged sample")
        features, label, _ = super().__getitem__(index)
        return features * (torch.nan if index == 33 else 1) + torch.rand(4, generator=self.generator), label, index


def adversaries(run, cfg):
    buckets.BUCKET_BYTES = 100
    maker, judge = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.utils.spectral_norm(nn.Linear(4, 1))
    make, catch = torch.optim.Adam(maker.parameters()), torch.optim.Adam(judge.parameters())
    noise = torch.Generator().manual_seed(3)
    run.keep(maker=maker, judge=judge, make=make, catch=catch, noise=noise)

    def made(real):
        drawn = torch.randn(real.shape, generator=noise).to(real.device).requires_grad_()
        return checkpoint(maker, checkpoint(maker, drawn, use_reentrant=True), use_reentrant=True)

    def judges_loss(batch):
        if 50 in batch[2].tolist():
            raise ValueError("a bad batch")
        if 3 in batch[2].tolist():
            run.log(seldom=batch[0].mean())
        return F.softplus(judge(made(batch[0]).detach()) - judge(batch[0])).mean() * cfg.weight

    for batch in run.batches(Flawed()):
        run.update(catch, judges_loss, batch)
        run.update(make, lambda batch: F.softplus(-judge(made(batch[0]))).mean(), batch)


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.soak)])
@pytest.mark.any_device(soak_on_gpu=True)
def test_two_optimizers_with_stages_and_bad_steps_keep_the_bits(lab, precision):
    options = f"train.virtual_workers=6 train.precision={precision} guards.bad_batches=2 log.every=4steps"
    settings = {"params": {"weight": 0.01}, "stages": [{"at": "7steps", "params": {"weight": 0.02}}]}
    alone = lab.train(adversaries, f"{options} train.length=3ep", fork=True, **settings)
    assert 3 <= len(column(alone, "skipped")) < 15
    assert_same_run(lab.twin().train(adversaries, f"{options} train.length=3ep", ranks=4, **settings), alone)


class Flow(IterableDataset):
    def __iter__(self):
        points = kit.Points(27, noisy=True)
        return (points[index] for index in range(27))


class Augmenting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.Accuracy("binary"), torchmetrics.F1Score("binary"), torchmetrics.AUROC("binary")]
        )
        self.correlation = torchmetrics.PearsonCorrCoef()
        self.index = torchmetrics.MeanMetric()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + torch.randn_like(batch[0]), *batch[1:]

    def training_step(self, batch):
        logits = self.net(batch[0]).float()
        self.scores.update(logits.softmax(1)[:, 1], batch[1])
        self.correlation.update(logits[:, 0].detach(), batch[0][:, 0])
        self.index(batch[2].float())
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        self.log("index", self.index, on_step=True, on_epoch=True)
        more = {"spread": logits.std(), "samples": len(logits)}
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits, "more": more}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs["logits"]) == len(batch[0])
        self.log("outputs", outputs["loss"] + outputs["more"]["spread"], on_step=True, on_epoch=True)
        self.log("returned", outputs["more"]["samples"].float())
        self.log("shares", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)

    def on_train_epoch_end(self):
        self.log("correlation", self.correlation.compute())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def augmenting(run, cfg):
    run.fit(Augmenting(), DataLoader(Flow()))


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.soak)])
@pytest.mark.any_device
def test_a_modules_hooks_and_metrics_keep_the_bits_on_a_stream(lab, precision):
    options = f"train.virtual_workers=4 train.micro_batch=2 train.drop_last=false train.precision={precision}"
    alone = lab.train(augmenting, options)
    assert column(alone, "index_epoch") == {3: 13, 6: 13}
    assert column(alone, "index_step")[1] == 5.5
    assert (column(alone, "returned")[1], column(alone, "shares")[3]) == (12, 27)
    assert_same_run(lab.twin().train(augmenting, options, ranks=3), alone)


def habits(run, cfg):
    net = kit.network()
    if cfg.habit == "sync":
        net.append(nn.SyncBatchNorm(2))
    net.passes = 0
    net.register_buffer("codebook", torch.zeros(3), persistent=False)
    net.late = torchmetrics.SumMetric()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)
    data = DataLoader(sentences(), collate_fn=padded) if cfg.habit == "ragged" else kit.Points(24)

    def loss(batch):
        net.passes += cfg.habit == "counter"
        net.codebook += cfg.habit == "codebook"
        net[0].bias.data += cfg.habit == "weight"
        outputs = net(batch[0])
        return (run.gather(outputs) if cfg.habit == "gather" else outputs).mean()

    for batch in run.batches(runner.Stream(data, per_rank=True) if cfg.habit == "shares" else data):
        if cfg.habit == "own":
            loss(batch).backward()
            opt.step()
        elif cfg.habit == "ragged":
            batch["tokens"].sum()
        elif cfg.habit == "before":
            run.update(opt, torch.mean, net(batch[0]))
        elif cfg.habit == "noise":
            run.update(opt, loss, [batch[0] + torch.randn_like(batch[0])])
        elif cfg.habit == "scaled":
            run.update(opt, loss, [batch[0] / 2])
        elif cfg.habit == "caught":
            run.update(opt, lambda _: loss(batch), batch)
        else:
            run.update(opt, loss, batch)
        if cfg.habit == "late":
            net.late.update(len(batch[0]))


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("gather", "run.gather cannot be used with train.virtual_workers"),
        ("own", "own backward pass"),
        ("shares", "each rank has a share of its own"),
        ("sync", "SyncBatchNorm"),
        ("ragged", "Use it only inside loss_fn"),
        ("weight", "The parameter 'net.0.bias' changes in a training pass"),
        ("before", "must be computed inside loss_fn"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(lab, habit, message):
    with pytest.raises(RunnerError, match=message):
        lab.train(habits, "train.virtual_workers=4", params={"habit": habit})


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("noise", "warning: torch drew random numbers"),
        ("counter", "warning: 'net.passes' changes in each training pass"),
        ("codebook", "warning: 'net.codebook' changes in each training pass"),
        ("late", "warning: 'net.late' is updated outside"),
        ("caught", "warning: loss_fn uses the loop's own batch"),
        ("scaled", "The batch is changed before"),
    ],
)
def test_what_may_not_be_exact_is_named_once(lab, habit, message, capfd):
    lab.train(habits, "train.virtual_workers=4", params={"habit": habit})
    assert "".join(capfd.readouterr()).count(message) == 1


class Refused(MixedModule):
    def __init__(self, habit):
        super().__init__()
        self.automatic_optimization = habit != "manual"

    def training_step(self, batch):
        return self.all_gather(self.net(batch)).mean()


def refused(run, cfg):
    run.fit(Refused(cfg.habit), DataLoader(kit.Points(24)))


@pytest.mark.parametrize("habit", ["manual", "all_gather"])
def test_a_module_that_cannot_be_exact_is_refused_by_name(lab, habit):
    with pytest.raises(RunnerError, match=f"train.virtual_workers cannot be used with .*{habit}"):
        lab.train(refused, "train.virtual_workers=4", params={"habit": habit})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("workers.count=9", "leaves some of 9 workers no slice"),
        ("workers.count=[2,9]", "leaves some of 9 workers no slice"),
        ("train.batch_size=7", "too small to give each of 8 virtual workers"),
        ("train.shard=true", "train.shard"),
        ("train.graph=true", "train.graph"),
        ("train.micro_batch=auto", "train.micro_batch=auto"),
    ],
)
def test_settings_that_cannot_be_exact_are_refused_as_the_config_is_read(lab, options, message):
    with pytest.raises(RunnerError, match=message):
        lab.config("raw", f"train.virtual_workers=8 {options}")


def test_an_elastic_run_without_them_is_told_once(lab, capfd):
    lab.plan("kill", step=2)
    run = lab.train("raw", "workers.count=[1,2] train.length=3steps", fork=True)
    logs = "".join(file.read_text() for file in run.dir.glob("attempts/*/*.log"))
    assert logs.count("train.virtual_workers=2 would keep them the same") == 1
