"""Each private API in distributed/private.py, against the installed torch. test_reentrant.py checks the gradients."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import runner
from runner.distributed import private


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_reentrant_checkpoint_is_known_by_its_node(reentrant):
    output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant) * 2
    assert private.is_reentrant([output]) == reentrant, "torch's CheckpointFunction has another name"


def test_ddp_sends_the_first_weights_in_small_parts(one_rank, monkeypatch):
    sizes = []
    monkeypatch.setattr(dist, "_broadcast_coalesced", lambda group, tensors, size, source: sizes.append(size))
    private.ReentrantDDP(nn.Linear(1, 1), False)
    assert sizes == [1 << 20], "DDP takes the size from elsewhere"


def test_ddp_sends_the_gradients_of_a_reentrant_checkpoint_once_after_the_pass(one_rank):
    assert list(inspect.signature(DistributedDataParallel._post_forward).parameters) == ["self", "output"]

    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    def send(state, bucket):
        sent.append(bucket.buffer().tolist())
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    sent, hooked, layer = [], [], Checkpointed(1, 1, bias=False)
    layer.weight.register_hook(hooked.append)
    ddp = private.ReentrantDDP(layer, None, find_unused_parameters=True)
    ddp.register_comm_hook(None, send)
    ddp(torch.full((1,), 3.0, requires_grad=True)).sum().backward()
    assert sent == [[3.0]], "DDP's _post_forward, its reducer's prepare_for_backward or queue_callback has changed"
    assert len(hooked) == 1, "a tensor keeps its hooks elsewhere than in _backward_hooks"


def test_ddp_can_be_told_not_to_broadcast_its_buffers(one_rank):
    ddp = private.ReentrantDDP(nn.BatchNorm1d(1), False)
    assert ddp.will_sync_module_buffers()
    ddp.skip_next_broadcast()
    assert not ddp.will_sync_module_buffers(), "DDP no longer reads require_forward_param_sync"


def test_the_default_group_is_swapped_and_put_back(one_rank):
    world, other = dist.group.WORLD, dist.new_group([0])
    with private.default_group(other):
        assert dist.distributed_c10d._get_default_group() is other, "GroupMember.WORLD can no longer be set"
    assert dist.group.WORLD is world


def test_a_view_is_told_from_its_base():
    base = torch.ones(2)
    assert private.is_view(base[:1]) and not private.is_view(base), "Tensor._is_view has changed"


def test_a_retired_parameter_is_still_a_key_and_refuses_work():
    parameter = nn.Parameter(torch.ones(2))
    table = {parameter: 1}
    private.retire(parameter)
    assert parameter.shape == (0,) and table[parameter] == 1, "attributes no longer pass through __get__"
    for work in (lambda: parameter + 1, lambda: parameter.data):
        with pytest.raises(runner.ConfigError, match="has replaced it"):
            work()


def test_fsdps_passes_can_be_begun_by_hand_and_it_can_be_told_of_a_layer_that_thaws(one_rank):
    layer = nn.Linear(2, 1, bias=False).requires_grad_(False)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(layer, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy, reshard_after_forward=True)
    layer(torch.ones(2))
    layer.requires_grad_(True)
    private.note_what_trains(layer)
    private.begin_forward(layer)
    gathered = private.parameter_at(layer, "weight")
    assert type(gathered) is nn.Parameter and gathered.dtype == torch.bfloat16, "FSDP gathers elsewhere"
    private.end_forward(layer, 3 * gathered.sum()).backward()
    assert layer.weight.grad.dtype == torch.float32 and layer.weight.grad.to_local().tolist() == [[3, 3]]


def test_a_blocks_gathered_copies_are_found_beside_its_parts(one_rank):
    layer = fully_shard(nn.Linear(2, 1, bias=False), mesh=init_device_mesh("cpu", (1,)))
    part = layer.weight
    assert private.gathered_parameters(layer) == []
    layer.unshard()
    ((found, gathered),) = private.gathered_parameters(layer)
    assert found is part and gathered is layer.weight, "FSDP keeps a parameter's two forms elsewhere"


def test_ddp_believes_the_counts_of_uses_that_it_is_given(one_rank):
    def send(state, bucket):
        private.after_backward(lambda: uses.fill_(1))
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    layer = nn.Identity()
    layer.used, layer.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
    ddp = private.ReentrantDDP(layer, False, find_unused_parameters=True)
    uses = ddp.keep_uses_here()
    ddp.register_comm_hook(None, send)
    for _ in range(2):  # the first goes through DDP's own forward pass
        layer.zero_grad()
        ddp.expect_backward(layer.used * 3).backward()
        assert (layer.used.grad, layer.unused.grad) == (3, 0), "the reducer's local_used_map or its passes have changed"
