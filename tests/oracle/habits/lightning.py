"""LightningModules: ways to log, hooks, manual optimization, data modules and callbacks."""

import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks
from torch import nn
from torch.nn import functional as F
from torchmetrics import MetricCollection, classification

from oracle.programs import CLASSES, Module
from oracle.table import lightning_habit

# A stock Trainer calls these hooks for each accumulated part, and the runner once for the step.
UNSPLIT = {"micro_batch": None}
MANUAL = {"micro_batch": None, "clip": None}


@lightning_habit()
class LoggedWithOtherReductions:
    def training_step(self, batch, batch_idx):
        x = self.unpack(batch)[0]
        for how in ("sum", "max", "min"):
            value = getattr(x, how)()
            self.log(how, value, reduce_fx=how, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(x))
        return super().training_step(batch, batch_idx)


@lightning_habit(needs=UNSPLIT)
class LoggedOnSomeSteps:
    def training_step(self, batch, batch_idx):
        if batch_idx % 2:  # not on_step, where a stock Trainer would repeat the value at the steps between
            self.log("odd", float(batch_idx), on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
        self.log("hidden", 1.0, logger=False, prog_bar=True)
        return super().training_step(batch, batch_idx)


@lightning_habit(needs={"workers": 1, "micro_batch": None})
class LoggedFromManyHooks:
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.log("began", float(self.current_epoch))

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", pl.utilities.grad_norm(self, 2)["grad_2.0_norm_total"])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("counted", float(self.global_step), on_epoch=True, batch_size=1)
        super().on_train_batch_end(outputs, batch, batch_idx)


@lightning_habit(needs={"workers": 1, "micro_batch": None})
class LoggedStraightToTheLogger:
    def training_step(self, batch, batch_idx):
        self.logger.log_metrics({"direct": batch_idx * 2.0}, step=self.global_step)
        return super().training_step(batch, batch_idx)


@lightning_habit("metric", any_device=True, needs=UNSPLIT)
class MetricObjectsLogged:
    """Lightning computes and resets them."""

    def set_up(self):
        super().set_up()
        self.auroc = classification.MulticlassAUROC(CLASSES)
        self.right = classification.MulticlassAccuracy(CLASSES, average="micro")

    def observe(self, logits, y):
        self.auroc.update(logits, y)
        self.right(logits, y)
        self.log("auroc", self.auroc, on_step=False, on_epoch=True)
        self.log("right", self.right, on_step=self.trainer.world_size == 1, on_epoch=True)


@lightning_habit("scoring")
class CollectionLoggedInValidation:
    def set_up(self):
        super().set_up()
        members = [classification.MulticlassRecall(CLASSES), classification.MulticlassF1Score(CLASSES)]
        self.members = MetricCollection(members, prefix="val/")

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        x, y = self.unpack(batch)
        self.members.update(self.predict(x), y)
        self.log_dict(self.members)


@lightning_habit("scoring step")
class OutputsCollectedInLists:
    def set_up(self):
        super().set_up()
        self.losses, self.outputs = [], []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses.append(loss)  # with its graph, as Lightning's own examples do
        return loss

    def on_train_epoch_end(self):
        self.log("median", self.all_gather(torch.stack(self.losses).detach()).float().median(), sync_dist=True)
        self.losses.clear()
        super().on_train_epoch_end()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.outputs.append(self.predict(self.unpack(batch)[0]))

    def on_validation_epoch_end(self):
        self.log("val/largest", torch.cat(self.outputs).max().float())
        self.outputs.clear()


@lightning_habit("scoring collate dataset", needs={"workers": 1})
class BatchSizeInferred:
    def score_batch(self, name, batch):
        self.reach("validation")
        self.log_dict({f"{name}/{key}": each for key, each in self.scores(*batch).items()})


@lightning_habit("scoring source")
class TwoValidationLoaders:
    def val_dataloader(self):
        return [self.loader("val"), self.loader("val")]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.reach("validation")
        x, y = self.unpack(batch)
        for key, value in self.scores(-x if dataloader_idx else x, y).items():
            self.log(f"val/{key}", value, add_dataloader_idx=dataloader_idx > 0, batch_size=len(y))


@lightning_habit("extra", needs={"validate_every": "1ep"})
class SteeredByCallbackMetrics:
    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch:
            self.trained()[-1].data.add_(0.01 * float(self.trainer.callback_metrics["val/loss"]))


@lightning_habit("collate", needs=UNSPLIT)
class AugmentedAfterTheTransfer:
    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return (x + 0.1 * torch.randn_like(x), y) if self.trainer.training else batch


@lightning_habit("step schedule", needs=UNSPLIT)
class WarmUpInOptimizerStep:
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        for group in optimizer.param_groups:
            group["lr"] = 0.03 * min(1, (self.trainer.global_step + 1) / 8)


@lightning_habit("step")
class GradientsZeroedAndNotFreed:
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


@lightning_habit("step", needs={"clip": None})
class ClippedByValue:
    def trainer_arguments(self):
        return super().trainer_arguments() | {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}


@lightning_habit(
    "step optimizer schedule extra", needs=MANUAL | {"workers": 1, "precision": "fp32", "log_every": "1steps"}
)
class LbfgsUnderLightning:
    def optimizer(self):
        return torch.optim.LBFGS(self.trained(), lr=0.05, max_iter=2, history_size=3)


@lightning_habit("schedule")
class ScheduleWithAFrequency:
    def configure_optimizers(self):
        opt = self.optimizer()
        return [opt], [{"scheduler": torch.optim.lr_scheduler.StepLR(opt, 1, 0.7), "frequency": 2}]


class Manual:
    def set_up(self):
        super().set_up()
        self.automatic_optimization = False


@lightning_habit("step schedule", any_device=True, needs=MANUAL | {"length": "3ep"})  # max_steps counts each optimizer
class ManualAdversary(Manual):
    def set_up(self):
        super().set_up()
        self.critic = nn.Linear(CLASSES, 1)

    def configure_optimizers(self):
        opt = self.optimizer()
        return [opt, torch.optim.Adam(self.critic.parameters(), 0.02)], [torch.optim.lr_scheduler.StepLR(opt, 2, 0.9)]

    def training_step(self, batch, batch_idx):
        x, y = self.unpack(batch)
        for opt, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(opt):
                loss = F.softplus(sign * self.critic(self.predict(x).float())).mean()
                self.manual_backward(loss + self.objective(x, y) if sign < 0 else loss)
                opt.step()
                opt.zero_grad()
        self.lr_schedulers().step()
        self.log("critic", loss, sync_dist=True, batch_size=len(y))


@lightning_habit("step schedule", needs=MANUAL | {"length": "3ep"})
class ManualAccumulation(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) / 3)
        if batch_idx % 3 == 2:
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()
            self.optimizers().zero_grad()


@lightning_habit("source")
class DataModule:
    class Data(pl.LightningDataModule):
        """With state of its own."""

        def __init__(self, loader):
            super().__init__()
            self.loader, self.batches = loader, 0

        def train_dataloader(self):
            return self.loader("train")

        def val_dataloader(self):
            return self.loader("val")

        def test_dataloader(self):
            return self.loader("val")

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    def main(self):
        self.run.fit(self, self.Data(self.loader), **self.trainer_arguments())

    def after_step(self, step):
        super().after_step(step)
        self.trainer.datamodule.batches += 1

    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        self.record("batches", float(self.trainer.datamodule.batches))


@lightning_habit("source")
class LooseLoaders:
    train_dataloader = pl.LightningModule.train_dataloader
    val_dataloader = pl.LightningModule.val_dataloader
    test_dataloader = pl.LightningModule.test_dataloader

    def main(self):
        loaders = {"val_dataloaders": self.loader("val"), "test_dataloaders": self.loader("val")}
        self.run.fit(self, self.loader("train"), **loaders, **self.trainer_arguments())


@lightning_habit("source dataset length")
class LoaderRebuiltEachEpoch:
    def dataset(self, split):
        x, y = super().dataset(split).tensors
        return torch.utils.data.TensorDataset(x * (1 + 0.2 * self.current_epoch) if split == "train" else x, y)

    def trainer_arguments(self):
        return super().trainer_arguments() | {"reload_dataloaders_every_n_epochs": 1}


@lightning_habit("source step extra average metric objective scoring dataset")
class BuiltInSetup:
    def build(self):
        self.net = None

    def setup(self, stage):
        if self.net is None:
            torch.manual_seed(7)
            Module.build(self)


@lightning_habit("extra")
class StateInCheckpointHooks:
    class Tally:
        steps = 0

    def set_up(self):
        super().set_up()
        self.tally = self.Tally()

    def after_step(self, step):
        super().after_step(step)
        self.tally.steps += 1
        self.trained()[-1].data.mul_(1 - 0.01 * self.tally.steps)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps"] = self.tally.steps

    def on_load_checkpoint(self, checkpoint):
        self.tally.steps = checkpoint["steps"]


@lightning_habit(needs={"log_every": "1steps"})
class RateMonitor:
    def callbacks(self):
        return [*super().callbacks(), callbacks.LearningRateMonitor(log_momentum=True)]


@lightning_habit("length", needs={"validate_every": "1ep", "length": "5ep"})
class EarlyStopping:
    def callbacks(self):
        return [*super().callbacks(), callbacks.EarlyStopping("val/loss", min_delta=100, patience=2)]


@lightning_habit("scoring", needs={"validate_every": "1ep", "length": "3ep"})
class OwnModelCheckpoint:
    def callbacks(self):
        return [*super().callbacks(), callbacks.ModelCheckpoint(monitor="val/loss", save_top_k=2)]

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch:
            self.record("best", self.trainer.checkpoint_callback.best_model_score)


@lightning_habit("average copies metric scoring", any_device=True)
class WeightAveraging:
    def callbacks(self):
        return [*super().callbacks(), callbacks.WeightAveraging(use_buffers=False)]


@lightning_habit("average copies metric scoring")
class EmaWeightAveraging:
    def callbacks(self):
        return [
            *super().callbacks(),
            callbacks.EMAWeightAveraging(decay=0.7, use_buffers=False, update_every_n_steps=2),
        ]


@lightning_habit(
    "net optimizer schedule extra step average", needs={"workers": 1}
)  # stock DDP would not see the layers
class BackboneFinetuning:
    def middle(self):
        return nn.Sequential(super().middle(), nn.BatchNorm1d(8))

    @property
    def backbone(self):
        return self.net[:3]

    def callbacks(self):
        return [*super().callbacks(), callbacks.BackboneFinetuning(1, backbone_initial_ratio_lr=0.2)]


@lightning_habit("extra", needs=UNSPLIT)
class CallbackWithPlainAttributes:
    class Decay(pl.Callback):
        def __init__(self):
            self.rates = [1.0]

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.rates.append(self.rates[-1] * 0.99)
            module.trained()[0].data.mul_(self.rates[-1])

    def callbacks(self):
        return [*super().callbacks(), self.Decay()]


@lightning_habit("extra", needs={"validate_every": "1ep"})
class CallbackWithAStateDict:
    class Counter(pl.Callback):
        validations = 0

        def on_validation_end(self, trainer, module):
            self.validations += not trainer.sanity_checking

        def on_train_epoch_start(self, trainer, module):
            module.trained()[-1].data.add_(0.01 * self.validations)

        def state_dict(self):
            return {"validations": self.validations}

        def load_state_dict(self, state):
            self.validations = state["validations"]

    def configure_callbacks(self):
        return [self.Counter()]


@lightning_habit("scoring", repeatable=False)
class ValidationCutShort:
    def trainer_arguments(self):
        return super().trainer_arguments() | {"limit_val_batches": 1}
