"""Optimizers and schedules."""

import math

import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

from oracle.programs import CLASSES, WIDTH
from oracle.table import habit, lightning_habit, raw_habit


@habit("optimizer", any_device=True, needs={"precision": "fp32"})  # a stock Trainer would refuse to clip
class FusedAdamwWithGroups:
    def optimizer(self):
        matrices = [each for each in self.trained() if each.ndim > 1]
        others = [each for each in self.trained() if each.ndim <= 1]
        return optim.AdamW([{"params": others, "weight_decay": 0.0}, {"params": matrices}], lr=0.02, fused=True)


@habit("optimizer")
class Amsgrad:
    def optimizer(self):
        return optim.Adam(self.trained(), lr=0.02, amsgrad=True, foreach=True)


@habit("optimizer")
class CentredRmsprop:
    def optimizer(self):
        return optim.RMSprop(self.trained(), lr=0.003, centered=True, momentum=0.5)


@habit("optimizer momentum")
class Adagrad:
    """It has state before its first step."""

    def optimizer(self):
        return optim.Adagrad(self.trained(), lr=0.05, initial_accumulator_value=0.1)


@habit("optimizer net")
class Nadam:
    """Loading its state casts `mu_product` to the parameter's type, so it takes no network of doubles."""

    def optimizer(self):
        return optim.NAdam(self.trained(), lr=0.02)


@habit("optimizer momentum")
class Adafactor:
    def optimizer(self):
        return optim.Adafactor(self.trained(), lr=0.05)


@habit("optimizer")
class NamedParameters:
    def optimizer(self):
        return optim.Adam([(name, each) for name, each in self.net.named_parameters() if each.requires_grad], lr=0.02)


@habit("optimizer schedule")
class RateInATensor:
    """As torch.compile and CUDA graphs want it."""

    def optimizer(self):
        return optim.Adam(self.trained(), lr=torch.tensor(0.02), foreach=False)

    def schedule(self, opt):
        return schedulers.ExponentialLR(opt, 0.7)


@habit("optimizer momentum", imports=("pytorch_optimizer",))
class Lookahead:
    """An optimizer around another, with slow weights of its own."""

    def optimizer(self):
        import pytorch_optimizer

        return pytorch_optimizer.Lookahead(optim.Adam(self.trained(), lr=0.02), k=3)


@habit("optimizer momentum", imports=("pytorch_optimizer",))
class Prodigy:
    """It keeps running sums in its parameter groups."""

    def optimizer(self):
        import pytorch_optimizer

        return pytorch_optimizer.Prodigy(self.trained(), d0=0.01)


@lightning_habit("optimizer momentum schedule average extra step", imports=("pytorch_optimizer",), repeatable=False)
class ScheduleFree:
    """The optimizer has modes, and moves the weights when they change."""

    def optimizer(self):
        import pytorch_optimizer

        return pytorch_optimizer.ScheduleFreeAdamW(self.trained(), lr=0.02)

    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        self.trainer.optimizers[0].train()

    def on_validation_start(self):
        for each in self.trainer.optimizers:
            each.eval()


@raw_habit("optimizer step schedule net extra")
class MuonBesideAdam:
    """Two optimizers share one backward pass and one clip."""

    def optimizer(self):
        self.keep(muon=optim.Muon([each for each in self.trained() if each.ndim == 2], lr=0.02))
        return optim.Adam([each for each in self.trained() if each.ndim != 2], lr=0.02)

    def step(self, batch):
        self.run.update([self.muon, self.opt], self.loss, batch)


@habit("optimizer net extra schedule")  # torch's schedulers cannot follow a new group
class GroupAddedLater:
    """The layer is not frozen in set-up, since stock DDP would then never average its gradients."""

    def trained(self):
        return list(self.net[1:].parameters())

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        self.net[0].requires_grad_(epoch > 0)
        if epoch == 1:
            self.the_optimizer.add_param_group({"params": list(self.net[0].parameters()), "lr": 0.05})


@raw_habit("optimizer schedule extra")
class OptimizerRebuiltEachEpoch:
    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        self.keep(opt=optim.SGD(self.trained(), lr=0.1 / (1 + epoch), momentum=0.9))


@habit("extra average")
class LooseParameter:
    """A learned temperature beside the network."""

    def set_up(self):
        super().set_up()
        self.keep(scale=torch.nn.Parameter(torch.zeros(CLASSES)))

    def trained(self):
        return [*super().trained(), self.scale]

    def predict(self, x):
        return super().predict(x) * self.scale.exp()


@habit("extra net")
class NewHeadEachEpoch:
    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        self.net[3].load_state_dict(torch.nn.Linear(WIDTH, CLASSES).state_dict())


@habit("schedule")
class StepDecay:
    def schedule(self, opt):
        return schedulers.MultiStepLR(opt, [1, 2], gamma=0.5)


@habit("schedule length momentum", any_device=True)
class OneCycle:
    interval = "step"

    def schedule(self, opt):
        return schedulers.OneCycleLR(opt, max_lr=0.05, total_steps=self.total_steps())


@habit("schedule length")
class Cosine:
    interval = "step"

    def schedule(self, opt):
        return schedulers.CosineAnnealingLR(opt, self.total_steps())


@habit("schedule")
class WarmUpThenDecay:
    interval = "step"

    def schedule(self, opt):
        parts = [schedulers.LinearLR(opt, 0.1, total_iters=3), schedulers.ExponentialLR(opt, 0.9)]
        return schedulers.SequentialLR(opt, parts, [3])


@habit("schedule")
class ChainedSchedules:
    def schedule(self, opt):
        return schedulers.ChainedScheduler([schedulers.ConstantLR(opt, 0.5, 2), schedulers.ExponentialLR(opt, 0.8)])


@habit("schedule")
class WarmRestarts:
    interval = "step"

    def schedule(self, opt):
        return schedulers.CosineAnnealingWarmRestarts(opt, 3, T_mult=2)


@habit("schedule momentum")
class Cyclic:
    interval = "step"

    def schedule(self, opt):
        return schedulers.CyclicLR(opt, 0.005, 0.05, step_size_up=3, mode="triangular2")


@habit("schedule")
class ScheduleFromAnObject:
    """LambdaLR saves the attributes of a callable that is no function."""

    interval = "step"

    class Factor:
        value = 1.0

        def __call__(self, step):
            self.value *= 0.9
            return self.value

    def schedule(self, opt):
        return schedulers.LambdaLR(opt, self.Factor())


@habit("schedule")
class SwaSchedule:
    """Its state names a function in some versions of torch."""

    interval = "step"

    def schedule(self, opt):
        return optim.swa_utils.SWALR(opt, swa_lr=0.01, anneal_epochs=8)


@habit("schedule", any_device=True, needs={"validate_every": "1ep"})
class Plateau:
    interval = "validation"

    def schedule(self, opt):
        return schedulers.ReduceLROnPlateau(opt, factor=0.5, patience=0, threshold=0.5)


@habit("schedule")
class RateScaledInPlace:
    """The only record of it is the optimizer's own state."""

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        for group in self.the_optimizer.param_groups:
            group["lr"] *= 0.7


@raw_habit("schedule length")
class RateFromProgress:
    def step(self, batch):
        for group in self.opt.param_groups:
            group["lr"] = 0.02 * (1 + math.cos(math.pi * self.run.progress))
        super().step(batch)


@raw_habit("schedule", needs={"validate_every": "1ep"})
class RateFromScores:
    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch:
            self.opt.param_groups[0]["lr"] = 0.02 * min(2, self.run.scores["val/loss"])
