"""What ranks tell each other: values of any length through rank 0, and which parameters they have used."""

import copy

import kit
import pytest
import torch
import torch.distributed as dist
from harness import weights
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# By step: the ranks whose loss reaches the side layer.
USERS = [(0, 1, 2), (0, 1, 2), (), (), (1,), (0, 1, 2), (0, 2), (0, 1, 2), (0, 1, 2), (), (0, 1, 2), (0, 1, 2)]
BAD_STEP, ZERO_STEP = 9, 11


class Branching(nn.Module):
    """Large enough for two of DDP's buckets."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 520), nn.Tanh(), nn.Linear(520, 520), nn.Tanh())
        self.side = nn.Linear(520, 1)
        self.out = nn.Linear(520, 1)

    def forward(self, x, step, rank):
        hidden = self.body(x)
        loss = self.out(hidden).square().mean()
        if rank in USERS[step]:
            loss = loss + self.side(hidden).square().mean() * (step != ZERO_STEP)
        return loss * float("nan") if (step, rank) == (BAD_STEP, 1) else loss


def third(state, bucket):
    summed = dist.all_reduce(bucket.buffer().mul_(1 / 3), async_op=True)
    return summed.get_future().then(lambda done: done.value()[0])


def is_same(ours, theirs):
    return ours is theirs if ours is None or theirs is None else torch.equal(ours, theirs)


def beside_stock_ddp(run, cfg):
    net = Branching()
    twin = DistributedDataParallel(copy.deepcopy(net), find_unused_parameters=True)
    twin.register_comm_hook(None, third)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    run.keep(net=net, opt=opt)
    for (x,) in run.batches((torch.randn(144, 4),)):
        twin.module.load_state_dict(net.state_dict())
        twin.zero_grad()
        twin(x, run.step, run.rank).backward()
        run.update(opt, lambda x: net(x, run.step, run.rank), x)
        pairs = zip(net.parameters(), twin.parameters(), strict=True)
        same = [is_same(ours.grad, theirs.grad) for ours, theirs in pairs]
        kit.note("step", [all(same), net.side.weight.grad is not None])

    group = run._context.group
    for sizes in ([0, 1, 2], [5, 100_000, 600], [990, 1000, 1010], [100_000, 0, 0]):
        values = [bytes([rank + 1]) * size for rank, size in enumerate(sizes)]
        own = values[run.rank]
        told = group.exchange("all", own), group.from_main("first", own), group.decide("joined", own, b"".join)
        kit.note("told", told == (values, values[0], b"".join(values)))


def test_three_ranks_get_the_gradients_of_stock_ddp_and_each_others_values(lab):
    lab.train(beside_stock_ddp, "train.length=1ep checkpoint.every=never", ranks=3)
    # A bad step's gradients are dropped, where stock DDP leaves NaN.
    expected = [[step != BAD_STEP, bool(users)] for step, users in enumerate(USERS)]
    for rank in range(3):
        assert lab.notes("step", rank) == expected
        assert lab.notes("told", rank) == [True] * 4


def two_heads():
    torch.manual_seed(0)
    net = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("body", "first", "second")})
    return net, {head: torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1) for head in ("first", "second")}


def shares_a_body(run, cfg):
    net, optimizers = two_heads()
    run.keep(net=net, **optimizers)
    for (x,) in run.batches((kit.Points(24).features,)):
        for head, optimizer in optimizers.items():
            run.update(optimizer, lambda x: net[head](net.body(x)).square().mean(), x)


@pytest.mark.any_device(soak_on_gpu=True)
def test_two_updates_of_the_same_parameters_train_as_in_a_plain_loop(lab):
    run = lab.train(shares_a_body, "train.shuffle=false", ranks=2)
    net, optimizers = two_heads()
    for x in 2 * kit.Points(24).features.split(12):
        for head, optimizer in optimizers.items():
            optimizer.zero_grad()
            net[head](net.body(x)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(weights(run), {f"net.{key}": value for key, value in net.state_dict().items()})
