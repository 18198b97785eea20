"""Networks whose layers have modes, randomness or state beyond their weights."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from oracle.programs import CLASSES, FEATURES, WIDTH
from oracle.table import habit

ONE_WORKER = {"workers": 1}


def layer_habit(changes="", **facts):
    """Its `layer` joins the middle of the plain network, after those of other such habits."""

    def register(code):
        code.middle = lambda self: nn.Sequential(super(code, self).middle(), code.layer())
        return habit(changes, uses=frozenset({"net"}), **facts)(code)

    return register


def square():
    return nn.Linear(WIDTH, WIDTH)


@layer_habit()
class Dropout:
    @classmethod
    def layer(cls):
        return nn.Sequential(square(), nn.Dropout(0.3))


@layer_habit("luck", repeatable=False)
class DropoutInValidation:
    class Layer(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x), 0.2, training=True)

    @classmethod
    def layer(cls):
        return cls.Layer(WIDTH, WIDTH)


@layer_habit(any_device=True)
class BatchNorm:
    @classmethod
    def layer(cls):
        return nn.Sequential(square(), nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH, momentum=None))


@layer_habit()
class BatchNormFrozenByTrain:
    """As detectors do for their backbones."""

    class Layer(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    @classmethod
    def layer(cls):
        return cls.Layer(square(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)).train()


@habit("net")
class BatchNormFrozenLater:
    def middle(self):
        return nn.Sequential(square(), nn.BatchNorm1d(WIDTH))

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch == 1:
            self.net[2][1].eval()


class CallsTrain:
    """A stock Trainer only sets the layers' flags after a validation, so a module that needs `train()` calls it."""

    def on_validation_model_train(self):
        self.net.train()


@layer_habit("average", any_device=True, needs={"precision": "fp32"})
class AdapterMergedByEval(CallsTrain):
    """As in loralib: the change is folded into the frozen weight for inference.

    It cannot go with an average that is swapped in after that, which would replace the folded weight.
    """

    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.weight.requires_grad_(False)
            self.change, self.merged = nn.Parameter(torch.zeros(WIDTH, WIDTH)), False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -self.change.data if mode else self.change.data
                self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return F.linear(x, self.weight if self.merged else self.weight + self.change, self.bias)

    @classmethod
    def layer(cls):
        return cls.Layer()


@layer_habit()
class WeightCachedUntilTrain(CallsTrain):
    class Layer(nn.Linear):
        cache = None

        def train(self, mode=True):
            self.cache = None
            return super().train(mode)

        def forward(self, x):
            if not self.training and self.cache is None:
                self.cache = self.weight.tanh()
            return F.linear(x, self.weight.tanh() if self.cache is None else self.cache, self.bias)

    @classmethod
    def layer(cls):
        return cls.Layer(WIDTH, WIDTH)


@layer_habit()
class WeightNorm:
    @classmethod
    def layer(cls):
        return parametrizations.weight_norm(square())


@layer_habit("copies")  # such a layer cannot be deep-copied
class WeightNormByHook:
    @classmethod
    def layer(cls):
        return nn.utils.weight_norm(square())


@layer_habit(any_device=True)
class SpectralNorm:
    @classmethod
    def layer(cls):
        return parametrizations.spectral_norm(square())


@layer_habit("copies")
class SpectralNormByHook:
    @classmethod
    def layer(cls):
        return nn.utils.spectral_norm(square())


@layer_habit(needs={"precision": "fp32"})
class Orthogonal:
    @classmethod
    def layer(cls):
        return parametrizations.orthogonal(square(), orthogonal_map="cayley")


@layer_habit()
class OwnParametrization:
    class Symmetric(nn.Module):
        def forward(self, weight):
            return weight.triu() + weight.triu(1).T

    @classmethod
    def layer(cls):
        return parametrize.register_parametrization(square(), "weight", cls.Symmetric())


@layer_habit()
class TiedWeights:
    @classmethod
    def layer(cls):
        first, second = square(), square()
        second.weight = first.weight
        return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), first)


@habit("net copies")
class PrunedEachEpoch:
    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch:
            prune.l1_unstructured(self.net[2], "weight", amount=0.2)


class Recomputed(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(square(), nn.Dropout(0.2), nn.Tanh())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@layer_habit()
class ActivationCheckpoint:
    @classmethod
    def layer(cls):
        return Recomputed(reentrant=False)


@habit("net step freezing", needs=ONE_WORKER)  # stock DDP cannot search for unused parameters through it
class ReentrantCheckpoint:
    def middle(self):
        return Recomputed(reentrant=True)


@layer_habit()
class StochasticDepth:
    """Some steps, and some ranks, leave a layer without a gradient."""

    class Layer(nn.Linear):
        def forward(self, x):
            return x if self.training and random.random() < 0.4 else x + super().forward(x)

    @classmethod
    def layer(cls):
        return cls.Layer(WIDTH, WIDTH)


@layer_habit(needs={"precision": "fp32"})
class Recurrent:
    class Layer(nn.LSTM):
        def forward(self, x):
            return super().forward(x.view(len(x), 2, -1))[0][:, -1]

    @classmethod
    def layer(cls):
        return cls.Layer(WIDTH // 2, WIDTH, num_layers=2, dropout=0.2, batch_first=True)


@layer_habit(needs={"precision": "fp32"})
class Attention:
    """It takes a fused path in eval mode without gradients."""

    @classmethod
    def layer(cls):
        layer = nn.TransformerEncoderLayer(WIDTH // 2, 2, WIDTH, batch_first=True)
        return nn.Sequential(nn.Unflatten(1, (2, -1)), layer, nn.Flatten())


@habit("net optimizer")
class ChannelsLast:
    def middle(self):
        convolution = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), convolution, nn.InstanceNorm2d(2), nn.Flatten())

    def optimizer(self):
        return torch.optim.Adam(self.trained(), lr=0.01)


@habit("net")
class LazyLayer:
    def network(self):
        net = super().network()
        net(torch.zeros(2, FEATURES))
        return net

    def middle(self):
        return nn.LazyLinear(WIDTH)


@habit("net optimizer gradients schedule step extra", needs={"clip": None, "precision": "fp32", "workers": 1})
class SparseEmbedding:
    def network(self):
        return nn.Sequential(nn.EmbeddingBag(12, CLASSES, sparse=True))

    def through(self, net, x):
        return net((x * 2 + 6).long().clamp(0, 11))

    def optimizer(self):
        return torch.optim.SparseAdam(self.trained(), lr=0.05)


@layer_habit()
class CounterInAttribute:
    class Layer(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * min(1, 0.3 + self.calls / 20)

    @classmethod
    def layer(cls):
        return cls.Layer(WIDTH, WIDTH)


@layer_habit()
class ExtraState:
    class Layer(nn.Linear):
        class Gain:
            value = 1.0

        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.gain = self.Gain()

        def forward(self, x):
            self.gain.value *= 0.98 if self.training else 1
            return super().forward(x) * self.gain.value

        def get_extra_state(self):
            return {"gain": self.gain.value}

        def set_extra_state(self, state):
            self.gain.value = state["gain"]

    @classmethod
    def layer(cls):
        return cls.Layer()


@layer_habit()
class QueueInUnsavedBuffer:
    """As MoCo's, and replaced at each step where that is written in place."""

    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.register_buffer("queue", torch.zeros(10, WIDTH), persistent=False)

        def forward(self, x):
            output = super().forward(x) - self.queue.mean(0)
            if self.training:
                self.queue = torch.cat([self.queue, x.detach().float()])[-10:]
            return output

    @classmethod
    def layer(cls):
        return cls.Layer()


@layer_habit()
class GeneratorInLayer:
    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.generator = torch.Generator().manual_seed(5)

        def forward(self, x):
            noise = torch.randn(x.shape, generator=self.generator).to(x) if self.training else 0
            return super().forward(x) + 0.1 * noise

    @classmethod
    def layer(cls):
        return cls.Layer()


@layer_habit(needs=ONE_WORKER)  # ranks would each take their own first batch
class InitialisedFromFirstBatch:
    """As the ActNorm of normalizing flows."""

    class Layer(nn.Linear):
        ready = False

        def forward(self, x):
            if self.training and not self.ready:
                self.bias.data.copy_(-x.detach().mean(0))
                self.ready = True
            return super().forward(x)

    @classmethod
    def layer(cls):
        return cls.Layer(WIDTH, WIDTH)


@layer_habit("average", repeatable=False, needs={"precision": "fp32", "workers": 1})  # it observes validation too
class FakeQuantization:
    """Its buffers change their shape at the first batch."""

    @classmethod
    def layer(cls):
        observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
        return nn.Sequential(square(), torch.ao.quantization.FakeQuantize(observer, 0, 255, ch_axis=1))


@habit("net")
class GradientHook:
    def set_up(self):
        super().set_up()
        self.net[2].weight.register_hook(lambda gradient: gradient * 0.5)


@habit("net extra", needs={"precision": "fp32"})
class DoublePrecision:
    def network(self):
        return super().network().double()

    def through(self, net, x):
        return net(x.double())
