"""Everything in this package that reaches into the private API of torch, or of a library that asks for its rank."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors

from runner.common.errors import ConfigError
from runner.common.log import say_once, warn

_BROADCAST_BYTES = 1 << 20


class ReentrantDDP(DistributedDataParallel):
    """DDP that can search for unused parameters under reentrant activation checkpointing.

    `reentrant` says whether backward passes start others inside themselves. None leaves that to the first one.
    """

    def __init__(self, module: nn.Module, reentrant: bool | None, **options: Any) -> None:
        super().__init__(module, **options)
        self.reentrant = reentrant
        self._owes_gradients = False

    @property
    def broadcast_bucket_size(self) -> int:
        """DDP joins 250 MiB of weights to send them, and gloo's thread may still hold that copy in the first step."""
        return _BROADCAST_BYTES

    @broadcast_bucket_size.setter
    def broadcast_bucket_size(self, size: int) -> None:
        """DDP's constructor sets its own, and offers no argument for it."""

    def skip_next_broadcast(self) -> None:
        """DDP would broadcast buffers in its next forward pass, which a rank with no batch never makes."""
        self.require_forward_param_sync = False

    def forget_uses(self) -> None:
        """DDP counts a parameter as used in any backward pass that reaches it, also in another update's."""
        self.reducer._reset_state()

    def keep_uses_here(self) -> torch.Tensor:
        """DDP will no longer add up over the ranks which parameters were used.

        Returns its count for each. Before a backward pass ends, the caller must make those the counts of all ranks.
        """
        self._nobody = _Nobody()  # the reducer would not keep its Python half alive
        self.reducer._update_process_group(self._nobody)
        return self.reducer._get_local_used_map()

    def expect_backward(self, loss: torch.Tensor) -> torch.Tensor:
        """As a call of a module that returns its input. Most of such a call is spent on what one loss cannot need."""
        is_plain = self.reentrant is False and self._lazy_init_ran and not self.modules_buffers
        if not is_plain or self._use_python_reducer or not torch.is_grad_enabled():
            return self(loss)
        self.reducer.prepare_for_forward()
        self.reducer._rebuild_buckets()  # while DDP searches, this only checks that the last pass has ended
        self.reducer.prepare_for_backward([loss])
        return loss

    def _post_forward(self, output: Any) -> Any:
        """The search cannot see into a reentrant checkpoint, so such gradients are sent once they are all there."""
        if self.reentrant is False or not (torch.is_grad_enabled() and self.require_backward_grad_sync):
            return super()._post_forward(output)
        tensors = [each for each in _find_tensors(output) if each.requires_grad]
        self.reentrant = self.reentrant or is_reentrant(tensors)
        if not self.reentrant:
            return super()._post_forward(output)
        say_once(
            "With reentrant activation checkpointing, gradients are sent after the backward pass. To send them "
            "during it, pass use_reentrant=False."
        )
        self.require_forward_param_sync = True
        for each in tensors:
            each.register_hook(self._send_afterwards)
        return output

    def _send_afterwards(self, gradient: torch.Tensor) -> None:
        """After every pass, since a gradient penalty's comes before the real one. Averaging twice does no harm."""
        self._owes_gradients = True
        after_backward(self._send)

    def _send(self) -> None:
        """After a pass that adds nothing, DDP sends what has accumulated, as it does after `no_sync`."""
        if self._owes_gradients:
            self._owes_gradients = False
            parameter = next(each for each in self.module.parameters() if each.requires_grad)
            with torch.enable_grad(), _without_hooks(parameter):
                nothing = _NoGradient.apply(parameter)
                self.reducer.prepare_for_backward([nothing])
                nothing.backward()


class _Nobody(dist.ProcessGroup):
    """A group of this one rank. A real one would wake a thread for each sum."""

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        done.set_result([])
        self._done = torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        return self._done


def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass. Such calls are made at its end, in the order in which they were asked for."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


@contextlib.contextmanager
def _without_hooks(parameter: nn.Parameter) -> Iterator[None]:
    """The user's. They have already seen this step's gradient."""
    tables = [each for each in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if each]
    contents = [dict(each) for each in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device=parameter.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None


def is_reentrant(outputs: Iterable[torch.Tensor]) -> bool:
    """torch, DeepSpeed, Megatron and FairScale all call their reentrant function CheckpointFunction."""
    waiting: list[Any] = [each.grad_fn for each in outputs if each.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if type(node).__name__ == "CheckpointFunctionBackward":
            return True
        unseen = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= unseen
        waiting += unseen
    return False


@contextlib.contextmanager
def default_group(group: dist.ProcessGroup) -> Iterator[None]:
    """Collectives that name no group use this one."""
    world = dist.group.WORLD
    dist.GroupMember.WORLD = group
    try:
        yield
    finally:
        dist.GroupMember.WORLD = world


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def begin_forward(module: Any) -> None:
    """What FSDP does before a sharded module's `forward`."""
    module._get_fsdp_state()._pre_forward(module, (None,), {})  # on a GPU, torch 2.11 fails with no argument


def end_forward(module: Any, output: Any) -> Any:
    return module._get_fsdp_state()._post_forward(module, (), output)


def note_what_trains(module: nn.Module) -> None:
    """FSDP finds the gradients' type at its first pass, and finds none for a block that is frozen until later."""
    for layer in module.modules():
        if hasattr(layer, "_get_fsdp_state"):
            for group in _parameter_groups(layer):
                group._init_mp_dtypes()


def _parameter_groups(block: Any) -> list[Any]:
    """torch 2.11 has at most one for a block."""
    state = block._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def gathered_parameters(block: Any) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Each of a sharded block's own parameters that is gathered now: this rank's part, and the whole copy."""
    groups = [group for group in _parameter_groups(block) if group.is_unsharded]
    return [(each.sharded_param, each.unsharded_param) for group in groups for each in group.fsdp_params]


@functools.cache
def guard_sharded_tensors() -> None:
    """DTensor ignores an assignment to `.data`, and gives one rank's partial result for a number, both in silence."""
    from torch.distributed.tensor import DTensor

    data: Any = torch.Tensor.data

    def assign(tensor: Any, value: Any) -> None:
        # `weight.data += x` assigns what it has changed in place.
        if not isinstance(value, DTensor) or value._local_tensor.data_ptr() != tensor._local_tensor.data_ptr():
            raise ConfigError(
                "Under train.shard, an assignment to a sharded tensor's .data would be lost. Change it in place: "
                "write `weight.data.copy_(value)`, and not `weight.data = value`."
            )

    def checked(method: Any) -> Any:
        def read(tensor: Any) -> Any:
            if any(each.is_partial() for each in tensor.placements):
                warn(
                    "A number was read from a sum, norm or extreme of a sharded tensor, and covers only this rank's "
                    "part. Log the tensor itself, or call .full_tensor() on it first, on every rank."
                )
            return method(tensor)

        return read

    setattr(DTensor, "data", property(data.__get__, assign))  # noqa: B010
    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, checked(getattr(torch.Tensor, name)))


def parameter_at(layer: nn.Module, name: str) -> torch.Tensor | None:
    return layer._parameters.get(name)


def put_parameter(layer: nn.Module, name: str, value: Any) -> None:
    """An assignment would refuse a tensor that is computed from a parameter."""
    layer._parameters[name] = value


def retire(parameter: nn.Parameter) -> None:
    """Empty a whole parameter that sharding has replaced. Work on it would be lost in silence, so it now fails."""
    parameter.data = parameter.new_empty(0)
    parameter.__class__ = _Retired


class _Retired(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_the_data = getattr(getattr(function, "__self__", None), "__name__", "") == "data"
        if reads_the_data or function.__name__ not in ("__get__", "__hash__"):
            raise ConfigError(
                "This parameter is from before run.keep, and train.shard has replaced it. Ask its module again."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def tell_imported_libraries(rank: int, local_rank: int) -> None:
    """Their `rank_zero_only` reads the environment as it is imported, which in a forked worker was long before."""
    for name, value in (("lightning_utilities.core.rank_zero", rank), ("torchmetrics.utilities.prints", local_rank)):
        if name in sys.modules:
            sys.modules[name].rank_zero_only.rank = value
