"""What programs do around their steps in either trainer: averages, teachers, freezing, noise and running metrics."""

import collections
import copy
import random

import numpy as np
import torch
import torchmetrics
from torch.nn import functional as F
from torch.optim import swa_utils
from torchmetrics import classification, wrappers

from oracle.programs import CLASSES
from oracle.table import habit

WHOLE_EPOCHS = {"length": "3ep"}


@habit("average copies", any_device=True)
class MovingAverageIsValidated:
    def set_up(self):
        super().set_up()
        average = swa_utils.AveragedModel(self.net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
        self.keep(average=average.requires_grad_(False))

    def after_step(self, step):
        super().after_step(step)
        self.average.update_parameters(self.net)

    def scores(self, x, y):
        return super().scores(x, y) | {"averaged": F.cross_entropy(self.through(self.average, x), y)}


@habit("average copies", needs=WHOLE_EPOCHS)
class AverageOfEpochs:
    def set_up(self):
        super().set_up()
        self.keep(average=swa_utils.AveragedModel(self.net).requires_grad_(False))

    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        self.average.update_parameters(self.net)


@habit("average copies")
class MeanTeacher:
    """A copy in eval mode that follows the student, and steers it."""

    def set_up(self):
        super().set_up()
        self.keep(teacher=copy.deepcopy(self.net).requires_grad_(False).eval())

    def objective(self, x, y):
        return super().objective(x, y) + F.mse_loss(self.predict(x), self.through(self.teacher, x))

    def after_step(self, step):
        super().after_step(step)
        for ours, theirs in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            ours.lerp_(theirs.detach(), 0.3)


@habit("extra freezing", any_device=True)
class FrozenForOneEpoch:
    """The optimizer holds the layer throughout."""

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch in (1, 2):
            self.the_optimizer.param_groups[0]["params"][0].requires_grad_(epoch == 2)


@habit("extra")
class WeightsClamped:
    def after_step(self, step):
        super().after_step(step)
        for each in self.trained():
            each.data.clamp_(-0.35, 0.35)


@habit("extra")
class ShrinkAndPerturb:
    """Random work at the top of an epoch, which a resume must not do twice."""

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        for each in self.trained():
            each.data.mul_(0.9).add_(0.01 * torch.randn_like(each))


@habit("objective")
class Mixup:
    def objective(self, x, y):
        share, others = float(np.random.beta(2, 2)), torch.randperm(len(y), device=y.device)
        logits = self.predict(share * x + (1 - share) * x[others])
        self.observe(logits.detach().float(), y)
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[others])


@habit("objective")
class KeptGenerators:
    def set_up(self):
        super().set_up()
        self.keep(python=random.Random(1), numpy=np.random.default_rng(self.run.rank), legacy=np.random.RandomState(3))

    def objective(self, x, y):
        return super().objective(x + 0.1 * (self.python.random() + self.numpy.random() + self.legacy.rand()), y)


@habit("objective")
class SmoothingAnnealedInALoss:
    def set_up(self):
        super().set_up()
        self.keep(criterion=torch.nn.CrossEntropyLoss(label_smoothing=0.4))

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        self.criterion.label_smoothing /= 2

    def objective(self, x, y):
        return super().objective(x, y) + self.criterion(self.predict(x), y)


@habit("objective")
class ReplayBuffer:
    class Memory:
        def __init__(self):
            self.batches = collections.deque(maxlen=3)

        def state_dict(self):
            return {"batches": list(self.batches)}

        def load_state_dict(self, state):
            self.batches = collections.deque(state["batches"], maxlen=3)

    def set_up(self):
        super().set_up()
        self.keep(memory=self.Memory())

    def objective(self, x, y):
        self.memory.batches.append((x, y))
        old_x, old_y = random.choice(self.memory.batches)
        return super().objective(torch.cat([x, old_x]), torch.cat([y, old_y]))


@habit("objective net step", needs={"precision": "fp32"})
class GradientPenalty:
    def objective(self, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.predict(x).sum(), x, create_graph=True)
        return super().objective(x, y) + 0.1 * slope.square().mean()


class RunningMetric:
    """Updated by each training pass, and logged and reset after each epoch."""

    def set_up(self):
        super().set_up()
        self.keep(metric=self.make_metric())

    def observe(self, logits, y):
        super().observe(logits, y)
        self.update_metric(logits, y)

    def update_metric(self, logits, y):
        self.metric.update(logits.softmax(1), y)

    def after_epoch(self, epoch):
        super().after_epoch(epoch)
        values = self.metric.compute()
        for key, value in (values if isinstance(values, dict) else {"value": values}).items():
            self.record(f"running/{key}", value.float())
        self.reset_metric()

    def reset_metric(self):
        self.metric.reset()


def accuracy(**options):
    return classification.MulticlassAccuracy(CLASSES, **options)


@habit("metric")
class RunningMean(RunningMetric):
    def make_metric(self):
        return torchmetrics.MeanMetric()

    def update_metric(self, logits, y):
        self.metric(F.cross_entropy(logits, y), weight=len(y))


@habit("metric", any_device=True)
class RunningAuroc(RunningMetric):
    """Its state is lists, of which one holds tensors with a gradient's history."""

    def make_metric(self):
        return classification.MulticlassAUROC(CLASSES)

    def update_metric(self, logits, y):
        self.metric.update((logits + 0 * self.trained()[-1].sum().float()).softmax(1), y)


@habit("metric")
class MetricsInComputeGroups(RunningMetric):
    """They share one state, by reference, from their first update."""

    def make_metric(self):
        members = [accuracy(), classification.MulticlassPrecision(CLASSES), classification.MulticlassF1Score(CLASSES)]
        return torchmetrics.MetricCollection(members)


@habit("metric")
class ClasswiseMetric(RunningMetric):
    def make_metric(self):
        return wrappers.ClasswiseWrapper(accuracy(average=None))


@habit("metric")
class BestSoFar(RunningMetric):
    """Its extremes are plain attributes."""

    def make_metric(self):
        return wrappers.MinMaxMetric(accuracy())


@habit("metric", needs={"workers": 1})  # the wrapper cannot join ranks
class MetricOverAWindow(RunningMetric):
    def make_metric(self):
        return wrappers.Running(accuracy(), window=6)

    def reset_metric(self):
        pass


@habit("metric", needs={"workers": 1})  # a rank's resample may be empty
class BootstrappedMetric(RunningMetric):
    def make_metric(self):
        return wrappers.BootStrapper(accuracy(), num_bootstraps=3)


@habit("metric")
class PersistentMetric(RunningMetric):
    """Its state is in its `state_dict`, and its tensors grow."""

    def make_metric(self):
        metric = classification.MulticlassCalibrationError(CLASSES, n_bins=3)
        metric.persistent(True)
        return metric


@habit("metric")
class RunningCorrelation(RunningMetric):
    def make_metric(self):
        return torchmetrics.PearsonCorrCoef()

    def update_metric(self, logits, y):
        self.metric.update(logits[:, 0], y.float() + logits[:, 1])


@habit("metric")
class MetricTracker(RunningMetric):
    """It gains a submodule in each epoch."""

    def make_metric(self):
        return wrappers.MetricTracker(accuracy(), maximize=True)

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        self.metric.increment()

    def reset_metric(self):
        self.record("running/sum", self.metric.compute_all().sum())
