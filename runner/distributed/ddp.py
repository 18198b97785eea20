"""Data parallelism: every rank has the whole model, and torch's DDP averages the gradients."""

import contextlib
import math
import operator
import weakref
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from runner.distributed import on_host, private
from runner.distributed.group import Group
from runner.distributed.parallelism import Parallelism, StepHealth
from runner.watchdog.heartbeat import Phase


class DataParallel(Parallelism):
    """DDP around each update's parameters, and around the modules that the user asks to have wrapped."""

    def __init__(self, group: Group, health: StepHealth, *, module_order: bool, reentrant: bool | None) -> None:
        """`module_order` is false for a run that began summing in the optimizer's order, which decides the bits.

        `reentrant` is None until a backward pass has shown whether it starts others inside itself.
        """
        super().__init__(group, health)
        self._module_order = module_order
        self._reentrant = reentrant
        self._averagers: dict[str, Averager] = {}
        self._updates_overlap = False  # some parameter is trained by two of them
        self._wrappers: weakref.WeakSet[WeightedDDP] = weakref.WeakSet()
        self._users_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def prepare(self, name: str, module: nn.Module) -> None:
        module.to(self.group.device.torch)

    def wrap(self, module: nn.Module) -> nn.Module:
        module.to(self.group.device.torch)
        if self.group.world_size == 1 or not any(p.requires_grad for p in module.parameters()):
            return module
        wrapper = WeightedDDP(module, self.group, self.health, self._reentrant, views=False)
        self._wrappers.add(wrapper)
        self.has_wrappers = True
        return wrapper

    def averager(self, name: str, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> "Averager":
        if name not in self._averagers or not self._averagers[name].has(parameters):
            self._averagers.pop(name, None)  # first, so that its hooks leave the parameters
            self._averagers[name] = self._make_averager(parameters, list(modules))
            trained = [parameter for each in self._averagers.values() for parameter in each.parameters]
            self._updates_overlap = len(set(trained)) < len(trained)
        if self._updates_overlap:
            self._averagers[name].forget_uses()
        return self._averagers[name]

    def _make_averager(self, parameters: list[nn.Parameter], modules: list[nn.Module]) -> "Averager":
        sparse = sparse_layers(parameters, modules)
        ddp = None
        if self.group.world_size > 1:
            ordered = in_module_order(parameters, modules) if self._module_order else parameters
            ddp = WeightedDDP(_Holder(ordered, sparse), self.group, self.health, self._reentrant, views=True)
        return Averager(parameters, sparse, ddp, self.health, self._reentrant, self)

    @property
    def averaged_updates(self) -> int:
        return len(self._averagers)

    def before_evaluation(self) -> None:
        for wrapper in self._wrappers:
            wrapper.skip_next_broadcast()

    def noticing_wrappers(self) -> contextlib.AbstractContextManager[object]:
        def notice(owner: nn.Module, name: str, child: nn.Module) -> None:
            if isinstance(owner, DistributedDataParallel) and not isinstance(owner, WeightedDDP):
                self._users_wrappers.add(owner)
                self.has_wrappers = True

        if self.group.world_size == 1:
            return contextlib.nullcontext()
        return register_module_module_registration_hook(notice)

    def without_wrappers(self) -> contextlib.AbstractContextManager[object]:
        if not self._wrappers and not self._users_wrappers:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        for wrapper in (*self._wrappers, *self._rival_wrappers()):
            stack.enter_context(wrapper.no_sync())
        return stack

    def _rival_wrappers(self) -> list[DistributedDataParallel]:
        """The user's own around parameters that we average. With both at work, the ranks' weights would drift apart."""
        if not self._users_wrappers:
            return []
        ours = {parameter for averager in self._averagers.values() for parameter in averager.parameters}
        return [wrapper for wrapper in self._users_wrappers if not ours.isdisjoint(wrapper.parameters())]

    @contextlib.contextmanager
    def training_only(self, parameters: list[nn.Parameter]) -> Iterator[None]:
        """As `backward(inputs=parameters)`, which a reentrant checkpoint does not allow."""
        ours = set(parameters)
        everyones = (p for averager in self._averagers.values() for p in averager.parameters)
        others = {p: p.grad for p in everyones if p.requires_grad and p not in ours}
        for parameter in others:
            parameter.grad = None
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter, gradient in others.items():
                parameter.grad = gradient
                parameter.requires_grad = True


class WeightedDDP(private.ReentrantDDP):
    """DDP that weights each rank by its share of the batch, and whose result does not depend on when it was built."""

    def __init__(
        self, module: nn.Module, group: Group, health: StepHealth, reentrant: bool | None, *, views: bool
    ) -> None:
        with group.heartbeat.during(Phase.COLLECTIVE):
            # Searching for unused parameters also stops DDP from regrouping its buckets after a first
            # step. That changes the order of the sums, so three ranks would not resume exactly.
            super().__init__(module, reentrant, find_unused_parameters=True, gradient_as_bucket_view=views)
        # Without views, DDP leaves an unused parameter's earlier gradient alone, so it must always be told the truth.
        trained = [each for each in module.parameters() if each.requires_grad]
        if views and on_host.fits(trained) and not sparse_layers(trained, [module]):
            self.register_comm_hook(on_host.HostAveraging(self, group, health), on_host.HostAveraging.send)
        else:
            self.register_comm_hook((group, health), _average_bucket)


def _average_bucket(state: tuple[Group, StepHealth], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Gradients are averaged here: each rank multiplies its own by its share of the batch, and the ranks add them."""
    group, health = state
    weight = math.nan if health.spoiled else group.weight
    if bucket.is_last():  # before the call, which may block: the watchdog must not take this rank for the stuck one
        group.heartbeat.enter_collective()
    summed = group.sum_later(bucket.buffer().mul_(weight))
    if not bucket.is_last():
        return summed.then(lambda done: done.value()[0])

    def leave(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        group.heartbeat.enter(Phase.STEP)
        return done.value()[0]

    return summed.then(leave)


class Averager:
    """For the parameters of one update."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        sparse: list[nn.Module],
        ddp: WeightedDDP | None,
        health: StepHealth,
        reentrant: bool | None,
        owner: DataParallel,
    ) -> None:
        self.parameters = parameters
        self._dense = [p for p in parameters if all(p is not layer.weight for layer in sparse)] or parameters
        self._ddp = ddp
        self._health = health
        self._reentrant = reentrant
        self._owner = owner
        self._is_stand_in = False  # the loss that was last prepared

    def has(self, parameters: list[nn.Parameter]) -> bool:
        return len(parameters) == len(self.parameters) and all(map(operator.is_, parameters, self.parameters))

    def forget_uses(self) -> None:
        if self._ddp is not None:
            self._ddp.forget_uses()

    def prepare(self, loss: torch.Tensor | None, weight: float, *, last: bool) -> torch.Tensor:
        """Only the `last` micro-batch of a step sends gradients.

        A loss that is missing, has no gradient or is not finite yields NaN gradients, which all ranks then see.
        """
        self._is_stand_in = loss is None or not loss.requires_grad or self._health.spoiled
        if loss is None or self._is_stand_in:
            loss = self._dense[0].sum().real * math.nan
        if loss.dtype in (torch.float16, torch.bfloat16):
            loss = loss.float()
        if weight != 1 or not (self._health.reads_freely and math.isfinite(loss.item())):
            loss = loss * (loss.detach() * 0 + weight)
        if self._ddp is not None and last:
            return self._ddp.expect_backward(loss)
        return loss

    def backward(self, loss: torch.Tensor) -> None:
        """A GAN's generator loss should not touch the discriminator's gradients: its DDP would take note."""
        if self._owner.averaged_updates < 2:
            loss.backward()
            return
        if self._is_reentrant(loss):
            with self._owner.training_only(self.parameters):
                loss.backward()
        else:
            loss.backward(inputs=self.parameters)

    def _is_reentrant(self, loss: torch.Tensor) -> bool:
        """By the first loss that is the user's own. A stand-in for a failed batch says nothing of later ones."""
        if self._reentrant is None and not self._is_stand_in:
            self._reentrant = private.is_reentrant([loss])
        return bool(self._reentrant)


class _Holder(nn.Module):
    """Lets DDP manage an optimizer's parameters while the user's networks stay unwrapped."""

    def __init__(self, parameters: list[nn.Parameter], sparse: Iterable[nn.Module]) -> None:
        super().__init__()
        # DDP expects a sparse gradient only from a parameter that it finds inside an embedding.
        self.sparse = nn.ModuleList(sparse)
        inside = set(self.sparse.parameters())
        self.dense = nn.ParameterList(p for p in parameters if p not in inside)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss


def in_module_order(parameters: list[nn.Parameter], modules: list[nn.Module]) -> list[nn.Parameter]:
    """DDP sends its buckets in reverse order. By parameter groups, the first would wait for every layer's bias.

    The order decides the bits. It goes by layer alone, since pruning or a parametrization moves a weight within one.
    """
    places: dict[nn.Parameter, int] = {}
    for at, layer in enumerate(layer for module in modules for layer in module.modules()):
        own = list(layer.parameters(recurse=False))
        if parametrize.is_parametrized(layer):
            own += layer.get_submodule("parametrizations").parameters()
        for parameter in own:
            places.setdefault(parameter, at)
    return sorted(parameters, key=lambda p: places.get(p, -1))  # nobody knows when another's gradient comes


def sparse_layers(parameters: list[nn.Parameter], modules: list[nn.Module]) -> list[nn.Module]:
    ours = set(parameters)
    layers = (layer for module in modules for layer in module.modules())
    embeddings = (layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return [layer for layer in embeddings if layer.sparse is True and layer.weight in ours]
