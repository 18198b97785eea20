"""`train.shard` for Lightning, on gloo."""

import kit
import pytest
import pytorch_lightning as pl
import torch
from harness import assert_close_weights, column, weights
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import runner
from runner.driver import actions

PLAIN = "params.noisy=false params.optimizer=SGD"
SHARD = "train.shard=true"
RANKS_USE_OTHER_WEIGHTS = pytest.mark.skipif(torch.__version__ < "2.13", reason="that is refused before torch 2.13")


@pytest.mark.any_device
def test_three_ranks_with_unequal_counts_of_micro_batches_train_and_log_as_one_worker_does(lab):
    options = f"{PLAIN} train.batch_size=13 train.micro_batch=4 train.clip=0.05 train.length=2ep log.every=1steps"
    run, alone = lab.train("lightning", f"{options} {SHARD}", ranks=3), lab.twin().train("lightning", options)
    assert_close_weights(run, alone)
    for key in ("loss", "mean_loss", "train_index", "val/loss", "val/index"):
        assert column(alone, key) and column(run, key) == pytest.approx(column(alone, key), rel=1e-5)
    assert "shards/__2_0.distcp" in run.checkpoints[-1].files


class Late(pl.LightningModule):
    """It makes its layers late, calls itself and then a part, and calls both outside any step."""

    def __init__(self, width=7, shards_itself=False):
        super().__init__()
        self.save_hyperparameters()
        self.body = None

    def configure_model(self):
        if self.body is None:
            width = self.hparams.width
            self.embed = nn.Linear(4, width)
            self.body = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
            self.head = nn.Linear(width, 2)
            kit.note("built on", self.head.weight.device.type)
            if self.hparams.shards_itself and self.device_mesh:
                assert self.device_mesh["tensor_parallel"].size() == 1
                fully_shard(self.body, mesh=self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.body(self.embed(x))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.head(self(batch[0])), batch[1]) + self.head.weight.square().sum()

    def training_step(self, batch):
        return {"loss": self.loss(batch)}

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("val/probe", self.head(self(torch.ones(4, device=self.device))).sum())

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def late(run, cfg):
    with torch.device("meta"):
        module = Late(shards_itself=cfg.get("shards_itself", False))
    held_out = DataLoader(kit.Points(13), batch_size=8)
    own = pl.callbacks.ModelCheckpoint("own", "last", enable_version_counter=False)
    clip = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    data = DataLoader(kit.Points(24), batch_size=12)
    run.fit(module, data, val_dataloaders=held_out, test_dataloaders=held_out, callbacks=[own], **clip)


@pytest.mark.slow
@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.parametrize("shards_itself", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_layers_from_configure_model_train_as_in_a_stock_trainer_and_come_out_as_a_ckpt(lab, shards_itself):
    options = f"{SHARD} +params.shards_itself={shards_itself} checkpoint.at_start=true checkpoint.keep_last=9"
    lab.train(late, f"{options} train.shuffle=false train.length=1ep", ranks=2)
    run = lab.train(late, f"{options} train.shuffle=false", ranks=3)
    assert lab.notes("built on") == ["meta"] * 5
    actions.export("runs/run@0", "first.ckpt")
    actions.export("runs/run@last", "last.ckpt")

    stock = Late.load_from_checkpoint("first.ckpt")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=2, gradient_clip_val=0.1, gradient_clip_algorithm="value", **quiet)
    trainer.fit(stock, DataLoader(kit.Points(24), batch_size=12), DataLoader(kit.Points(13), batch_size=8))
    for file in ("last.ckpt", "own/last.ckpt"):
        torch.testing.assert_close(Late.load_from_checkpoint(file).state_dict(), stock.state_dict())
    moments = torch.load("last.ckpt")["optimizer_states"][0]["state"]
    torch.testing.assert_close(moments, trainer.optimizers[0].state_dict()["state"])
    expected = {key: value.item() for key, value in trainer.callback_metrics.items()}
    expected["test/loss"] = expected["val/loss"]
    assert {key: column(run, key)[4] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert actions.evaluate("runs/run@last", ["workers.count=1"]) == pytest.approx(expected | {"step": 4}, rel=1e-4)


@pytest.mark.soak
def test_a_module_on_the_meta_device_begins_alike_on_one_worker_and_takes_init_from(lab):
    options = "checkpoint.at_start=true checkpoint.keep_last=9"
    run, alone = lab.train(late, f"{SHARD} {options}", ranks=2), lab.twin().train(late, options)
    torch.testing.assert_close(weights(run, 0), weights(alone, 0), rtol=0, atol=0)
    warm = lab.train(late, f"{SHARD} {options} name=warm init.from=runs/run@last", ranks=3)
    torch.testing.assert_close(weights(warm, 0), weights(run), rtol=0, atol=0)


class Attending(pl.LightningModule):
    """It uses a layer's weights without calling it, recomputes activations, and logs its gradients' norm."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(1, 8)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True) for _ in range(2))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.embed(x[..., None])
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return checkpoint(self.head, x.mean(1), use_reentrant=False)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.get_total_norm([each.grad for each in self.parameters()]))

    def on_train_epoch_end(self):
        with torch.no_grad():
            self.log("probe", self(torch.ones(1, 4, device=self.device)).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def attending(run, cfg):
    run.fit(Attending(), DataLoader(kit.Points(24)))


@pytest.mark.soak
@pytest.mark.parametrize("more", ["", "train.compile=true"])
def test_attention_with_activation_checkpointing_under_bf16_is_close_to_one_worker(lab, more):
    run = lab.train(attending, f"{SHARD} train.precision=bf16 {more}", ranks=2)
    alone = lab.twin().train(attending, "train.precision=bf16")
    torch.testing.assert_close(weights(run), weights(alone), rtol=0, atol=5e-3)
    for key in ("norm", "probe"):
        assert column(alone, key) and column(run, key) == pytest.approx(column(alone, key), rel=0.03, abs=0.02)


class Habits(pl.LightningModule):
    """In the first step each of two ranks uses one head. No rank uses `spare` after that step."""

    def __init__(self, habit=None):
        super().__init__()
        self.habit = habit
        torch.manual_seed(0)
        self.net = kit.network()
        heads = [nn.Linear(4, 2), nn.Linear(4, 2)]
        self.heads = nn.ModuleList(heads) if habit == "experts" else nn.ModuleDict(zip("ab", heads, strict=True))
        self.spare = nn.Linear(4, 2)

    def training_step(self, batch):
        features, labels, indices = batch
        if self.habit == "clamp":
            self.spare.weight.data.clamp_(-0.1, 0.1)
        scores = self.net(features) + (0 if self.global_step else self.spare(features))
        for head, rows in zip(self.heads.children(), (indices < 6, indices >= 6), strict=True):
            if rows.any():
                scores = scores + rows[:, None] * head(features)
        penalty = sum(each.square().sum() for each in self.parameters()) if self.habit == "penalty" else 0
        return nn.functional.cross_entropy(scores, labels) + penalty

    def on_before_optimizer_step(self, optimizer):
        if self.habit == "grad_norm":
            pl.utilities.grad_norm(self, 2)

    def on_train_batch_end(self, *_):
        self.spare.weight.data *= 0.9
        if self.habit == "assign":
            self.spare.weight.data = self.spare.weight.data * 0.9
        self.spare.weight.sum().item()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def habits(run, cfg):
    run.fit(Habits(cfg.get("habit")), DataLoader(kit.Points(24)))


@RANKS_USE_OTHER_WEIGHTS
@pytest.mark.any_device(soak_on_gpu=True)
def test_weights_that_some_ranks_or_none_use_train_as_in_a_stock_trainer_and_a_partial_sum_is_warned_of(lab):
    run, stock = lab.train(habits, f"{SHARD} train.shuffle=false", ranks=2), Habits()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    pl.Trainer(max_epochs=2, **quiet).fit(stock, DataLoader(kit.Points(24), batch_size=12))
    torch.testing.assert_close(weights(run), dict(stock.state_dict()))
    assert "covers only this rank's part" in "".join(file.read_text() for file in run.dir.rglob("*.log"))


@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.parametrize(
    ("habit", "message"),
    [
        pytest.param(
            "clamp", "'spare.weight' was changed inside a forward pass or a step", marks=RANKS_USE_OTHER_WEIGHTS
        ),
        pytest.param(
            "assign", "an assignment to a sharded tensor's .data would be lost", marks=RANKS_USE_OTHER_WEIGHTS
        ),
        ("experts", "The ranks have called different layers"),
        ("penalty", "a block's weights are whole only while that block is called"),
        pytest.param("grad_norm", "Lightning's grad_norm cannot join the gradients", marks=RANKS_USE_OTHER_WEIGHTS),
    ],
)
def test_what_sharding_would_get_wrong_is_named(lab, habit, message):
    with pytest.raises(runner.RunnerError, match=message):
        lab.train(habits, f"{SHARD} train.shuffle=false +params.habit={habit}", ranks=2)


def manual(run, cfg):
    module = Late()
    module.automatic_optimization = False
    run.fit(module, DataLoader(kit.Points(24)))


def averaged(run, cfg):
    run.fit(Late(), DataLoader(kit.Points(24)), callbacks=[pl.callbacks.WeightAveraging()])


def synchronised(run, cfg):
    run.fit(Late(), DataLoader(kit.Points(24)), sync_batchnorm=True)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (manual, "train.shard cannot apply under manual optimization"),
        (averaged, "WeightAveraging cannot be used with train.shard"),
        (synchronised, "'sync_batchnorm' would replace layers"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(lab, experiment, message):
    with pytest.raises(runner.ConfigError, match=message):
        lab.train(experiment, SHARD)
