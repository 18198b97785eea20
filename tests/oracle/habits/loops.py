"""Raw loops: their own backward passes, several losses, and other shapes of the loop."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import MetricCollection, classification

from oracle.programs import CLASSES, FEATURES
from oracle.table import raw_habit

# These settings apply to run.update, and a loop with its own step is rightly warned about them.
OWN_STEP = {"micro_batch": None, "clip": None, "precision": "fp32"}
# A sum and a count can be divided before the backward pass or after it, which rounds differently.
DIVIDED_LATER = 2e-5


class OwnStep:
    def set_up(self):
        super().set_up()
        self.wrapped = self.run.parallel(self.net)

    def predict(self, x):
        return self.through(self.wrapped if torch.is_grad_enabled() else self.net, x)


def own_step(changes="", needs=None, **facts):
    # Stock DDP takes one forward pass for each backward pass, and only the parameters that it began with.
    return raw_habit(f"step loss objective average extra {changes}", needs=OWN_STEP | (needs or {}), **facts)


@own_step()
class OwnBackwardAndClip(OwnStep):
    def step(self, batch):
        self.opt.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.trained(), 0.5)
        self.opt.step()
        self.run.log(loss=loss, norm=norm)


@own_step()
class ZeroedAfterTheStep(OwnStep):
    """A gradient of zeros still moves a weight that has momentum, where none does not."""

    def step(self, batch):
        self.loss(batch).backward()
        self.opt.step()
        self.opt.zero_grad(set_to_none=False)


@own_step("schedule", any_device=True)
class AccumulatedByHand(OwnStep):
    """Over three batches, so across the ends of epochs too."""

    def step(self, batch):
        steps = self.run.step % 3 == 2
        with contextlib.nullcontext() if steps or self.run.world_size == 1 else self.wrapped.no_sync():
            (self.loss(batch) / 3).backward()
        if steps:
            self.opt.step()
            self.opt.zero_grad()


@own_step()
class GradientsDecayed(OwnStep):
    """They are never cleared, so they are state."""

    def step(self, batch):
        self.loss(batch).backward()
        self.opt.step()
        for each in self.trained():
            if each.grad is not None:
                each.grad.mul_(0.5)


@own_step("net optimizer schedule", needs={"workers": 1})
class SecondLossReachesTheFirstOptimizer:
    """As a GAN's does, when each optimizer is cleared right after its own step."""

    def optimizer(self):
        self.keep(other=torch.optim.Adam(self.net[3].parameters(), lr=0.02))
        return torch.optim.Adam(self.net[:3].parameters(), lr=0.02)

    def step(self, batch):
        for opt in (self.opt, self.other):
            self.loss(batch).backward()
            opt.step()
            opt.zero_grad()


@own_step()
class OwnGradScaler(OwnStep):
    def set_up(self):
        super().set_up()
        self.keep(scaler=torch.amp.GradScaler(self.run.device.type, init_scale=3.0, growth_interval=3))

    def step(self, batch):
        self.opt.zero_grad()
        self.scaler.scale(self.loss(batch)).backward()
        self.scaler.step(self.opt)
        self.scaler.update()
        self.run.log(scale=self.scaler.get_scale())


@own_step("optimizer schedule", needs={"workers": 1})  # the line search would part the ranks
class Lbfgs:
    def optimizer(self):
        return torch.optim.LBFGS(self.trained(), lr=0.05, max_iter=2, history_size=3)

    def step(self, batch):
        def closure():
            self.opt.zero_grad()
            loss = self.loss(batch)
            loss.backward()
            return loss

        self.run.log(loss=self.opt.step(closure))


@own_step("net")
class SharpnessAware(OwnStep):
    def step(self, batch):
        self.opt.zero_grad()
        self.loss(batch).backward()
        nudges = [0.05 * each.grad for each in self.trained()]
        for each, nudge in zip(self.trained(), nudges, strict=True):
            each.data.add_(nudge)
        self.opt.zero_grad()
        self.loss(batch).backward()
        for each, nudge in zip(self.trained(), nudges, strict=True):
            each.data.sub_(nudge)
        self.opt.step()


@own_step("optimizer schedule net", needs={"workers": 1})
class StepInsideBackward:
    """An optimizer for each parameter, stepped from a hook, as torch's tutorial on saving memory has it."""

    def optimizer(self):
        optimizers = {each: torch.optim.Adam([each], lr=0.02) for each in self.trained()}
        self.keep(**{f"opt{at}": each for at, each in enumerate(list(optimizers.values())[1:])})

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for each in optimizers:
            each.register_post_accumulate_grad_hook(step)
        return optimizers[self.trained()[0]]

    def step(self, batch):
        self.loss(batch).backward()


@raw_habit("step", any_device=True)
class Adversary:
    """Two updates in a step, of which one's loss runs through the other's network."""

    def set_up(self):
        super().set_up()
        self.keep(critic=nn.Linear(CLASSES, 1))
        self.keep(critic_opt=torch.optim.Adam(self.critic.parameters(), lr=0.02))

    def step(self, batch):
        def verdict(batch):
            return self.critic(self.predict(self.unpack(batch)[0]).float())

        def own_loss(batch):
            return self.objective(*self.unpack(batch)) + F.softplus(-verdict(batch)).mean()

        self.run.update(self.critic_opt, lambda batch: F.softplus(verdict(batch)).mean(), batch)
        self.run.update(self.opt, own_loss, batch)


@raw_habit("step schedule")
class SomeBatchesSkipped:
    def step(self, batch):
        if self.run.step_in_epoch != 1:
            super().step(batch)


@raw_habit("step")
class TwoUpdatesOnOneBatch:
    def step(self, batch):
        super().step(batch)
        super().step(batch)


@raw_habit("loss")
class LossWithMoreToLog:
    def loss(self, batch):
        return {"loss": super().loss(batch), "spread": self.unpack(batch)[0].abs().mean()}


@raw_habit("step")
class LoggedNowAndThen:
    def step(self, batch):
        super().step(batch)
        if self.run.step % 3 == 0:
            self.run.log(position=self.run.step_in_epoch + self.run.rank)


@raw_habit(
    "loss step objective metric optimizer net",
    any_device=True,
    rounding=DIVIDED_LATER,
    needs={"precision": "fp32"},
)
class MeanOverTokens:
    """A sample has from one to six tokens."""

    def network(self):
        return nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh(), nn.Linear(FEATURES, FEATURES))

    def scores(self, x, y):
        counted = (x > 0) | (torch.arange(FEATURES, device=x.device) == 0)
        return {"loss": (((self.net(x) - x.flip(1)).square() * counted).sum(), counted.sum())}

    def loss(self, batch):
        return self.scores(*self.unpack(batch))


@raw_habit("objective step", needs={"micro_batch": None, "drop_last": True})
class ContrastiveOverTheGlobalBatch:
    def objective(self, x, y):
        views = self.run.gather(self.predict(x)), self.run.gather(self.predict(x + 0.1))
        return super().objective(x, y) + F.cross_entropy(views[0] @ views[1].T, torch.arange(len(views[0])).to(y))


@raw_habit("loop extra average metric schedule objective optimizer net")
class OneFlatLoop:
    def loop(self):
        for batch in self.run.batches(self.data):
            self.note_batch(batch)
            self.step(batch)
            self.reach("step")
            self.reach("epoch")


@raw_habit("extra")
class PeriodicWork:
    def set_up(self):
        super().set_up()
        self.run.every("3steps", self.jolt)

    def jolt(self):
        for each in self.trained():
            each.data.add_(0.01 * torch.randn_like(each))
        self.run.log(jolted=self.run.step)


@raw_habit("scoring loss", needs={"workers": 1})  # the plain ranks would each count the whole set
class WholeSetMetrics:
    def declare_scoring(self):
        super().declare_scoring()
        auroc = classification.MulticlassAUROC(CLASSES)
        both = MetricCollection([classification.MulticlassRecall(CLASSES), classification.MulticlassF1Score(CLASSES)])

        def update(batch):
            x, y = self.unpack(batch)
            logits = self.predict(x).float()
            auroc.update(logits, y)
            both.update(logits, y)
            return {"right": ((logits.argmax(1) == y).sum(), len(y))}

        self.run.validate("whole", self.loader("val"), update, metrics={"auroc": auroc, "both": both})


@raw_habit("scoring net loss", needs={"precision": "fp32"})
class GradientsInValidation:
    """As in physics-informed networks."""

    def scores(self, x, y):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.net(x).sum(), x)
        return super().scores(x, y) | {"slope": slope.abs().mean()}
