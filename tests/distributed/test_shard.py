"""`train.shard` on gloo."""

import json
import pickle

import kit
import pytest
import torch
from harness import assert_close_weights, assert_same_run, column, weights
from torch import nn
from torchmetrics import MeanMetric

import runner
from runner.distributed.layers import Layers
from runner.driver import actions
from runner.records import manifests

PLAIN = "params.noisy=false params.optimizer=SGD"
SHARD = "train.shard=true"


@pytest.mark.any_device
def test_three_sharded_ranks_with_unequal_shares_train_and_score_as_one_worker_does(lab):
    options = f"{PLAIN} train.batch_size=13 train.micro_batch=4 train.clip=0.05 params.val_size=29"
    run, alone = lab.train("raw", f"{options} {SHARD}", ranks=3), lab.twin().train("raw", options)
    assert_close_weights(run, alone)
    for key in ("loss", "grad_norm", "val/loss", "val/index"):
        assert column(run, key) == pytest.approx(column(alone, key), rel=1e-5)
    assert {f"shards/__{rank}_0.distcp" for rank in range(3)} < run.checkpoints[-1].files.keys()


@pytest.mark.slow
@pytest.mark.any_device
def test_a_sharded_run_resumes_exactly_and_all_ranks_skip_one_ranks_nan(lab, trainer):
    """On a GPU the first bad step costs an attempt of its own."""
    for each in (lab, twin := lab.twin()):
        each.plan("nan", step=2, rank=1)
    lab.plan("kill", step=6, rank=1)
    run = lab.train(trainer, SHARD, ranks=2)
    assert run.summary()["attempts"] == 2 + lab.gpus and column(run, "skipped") == {2: 1}
    assert_same_run(run, twin.train(trainer, SHARD, ranks=2))


@pytest.mark.slow
@pytest.mark.any_device
def test_it_resumes_at_other_worker_counts_with_its_optimizers_state(lab, trainer):
    for epochs, ranks in enumerate((2, 3, 1, 2), 1):
        run = lab.train(trainer, f"params.noisy=false {SHARD} train.length={epochs}ep", ranks=ranks)
    assert_close_weights(run, lab.twin().train(trainer, "params.noisy=false train.length=4ep"))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 9, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(9, 9) for _ in range(3))
        self.head = nn.Linear(9, 1)
        self.blocks[2].weight = self.blocks[1].weight
        self.calls = []

    def forward(self, x):
        self.calls += [1] * self.training
        x = self.embed(x)
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x)


def two_networks(run, cfg):
    net, critic = Tied(), kit.network()
    opt = torch.optim.Adam(net.parameters(), lr=1e-2)
    run.keep(opt=opt, critic=critic)
    run.keep(net=net)
    other = torch.optim.Adam(critic.parameters(), lr=1e-2)
    run.keep(other=other)
    mean = MeanMetric()
    run.validate("val", kit.Points(29), lambda batch: mean.update(net(batch[0])), metrics={"mean": mean})
    run.test("test", kit.Points(29), lambda batch: {"loss": net(batch[0]).square().mean()})
    for batch in run.batches(kit.Points(36)):
        kit.fault(run.step + 1)
        run.update(other, lambda batch: critic(batch[0]).square().mean(), batch)
        run.update(opt, lambda batch: critic(batch[0] * net(batch[0])).mean(), batch)
        run.log(calls=len(net.calls))
    held = [getattr(each, "to_local", each.detach)().numel() for each in net.parameters()]
    kit.note("held", sum(held))


@pytest.mark.any_device
def test_each_rank_holds_its_part_and_the_weights_come_out_whole(lab):
    lab.plan("kill", step=5)
    run, alone = lab.train(two_networks, SHARD, ranks=2), (twin := lab.twin()).train(two_networks)
    assert sum(lab.notes("held")) == twin.notes("held")[0] and max(lab.notes("held")) < 0.6 * twin.notes("held")[0]
    assert_close_weights(run, alone)
    for key in ("val/mean", "test/loss", "calls"):
        assert column(run, key) == pytest.approx(column(alone, key), rel=1e-4)
    assert actions.evaluate("runs/run")["test/loss"] == pytest.approx(column(run, "test/loss")[6])
    actions.export("runs/run", "whole.pt", "net")
    Tied().load_state_dict(torch.load("whole.pt"))
    warm = lab.train(two_networks, f"{SHARD} name=warm init.from=runs/run checkpoint.at_start=true", ranks=3)
    assert all(torch.equal(value, weights(run)[key]) for key, value in weights(warm, 0).items())


def test_a_damaged_shard_is_passed_over_and_an_index_can_run_no_code(lab):
    run = lab.train("raw", f"{SHARD} train.length=2ep", ranks=2)
    last = run.checkpoints[-1]
    (run.dir / last.folder / "shards/__1_0.distcp").write_bytes(b"torn")
    assert manifests.select(run.store, "last", None, None).step == 7
    (run.dir / last.folder / "shards/.metadata").write_bytes(pickle.dumps(json.loads))
    with pytest.raises(runner.RunnerError, match=r"names json\.loads"):
        weights(run)


def in_place(run, cfg):
    net = nn.Sequential(nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Linear(3, 3))
    opt, later = torch.optim.SGD(net[2].parameters(), lr=0.1), list(net[0].parameters())
    run.keep(net=net, opt=opt)
    opt.add_param_group({"params": later})
    for batch in run.batches(kit.Points(24)):
        run.update(opt, lambda batch: net(batch[0].view(-1, 2, 2)).div_(2).square().mean(), batch)


@pytest.mark.any_device
def test_changes_in_place_and_a_group_that_is_added_later_train_as_on_one_worker(lab):
    assert_close_weights(lab.train(in_place, SHARD, ranks=2), lab.twin().train(in_place))


def test_shard_layers_names_layers_by_class_or_by_pattern():
    net = nn.ModuleDict({"blocks": nn.ModuleList(kit.network() for _ in range(2)), "tied": Tied()})

    def chosen(*patterns):
        names = {layer: name for name, layer in net.named_modules()}
        return [names[each] for each in Layers(patterns).of(net, "net")]

    assert chosen() == chosen("other.*") == ["blocks.0", "blocks.1", "tied.blocks.0"]
    assert chosen("net.blocks.*") == ["blocks.1", "blocks.0"]
    assert chosen("Tied", "net.tied.head") == ["tied.head", "tied"]
    with pytest.raises(runner.ConfigError, match=r"never called.*as in 'net.blocks.\*'"):
        chosen("net.blocks")
    with pytest.raises(runner.ConfigError, match=r"'net\.tied\.blocks\.1', which shares a weight"):
        chosen("net.tied.blocks.*")


def mixed(run, cfg):
    """It has a norm with fp32 inputs, a layer that thaws, and a call outside autocast."""
    net = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 16), nn.BatchNorm1d(16).eval(), nn.Tanh(), nn.Linear(16, 2))
    net[1].requires_grad_(False)
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    run.keep(net=net, opt=opt)

    def note(layer, inputs):
        kit.note("gathered", [str(layer.weight.dtype), hasattr(net[4].weight, "to_local")])

    hook = net[1].register_forward_pre_hook(note)
    for batch in run.batches(kit.Points(24)):
        net[1].requires_grad_(run.step > 0)
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)
        hook.remove()
        with torch.no_grad():
            run.log(probe=net(torch.ones(2, 4, device=run.device)).sum())


@pytest.mark.any_device(soak_on_gpu=True)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_weights_are_gathered_in_the_runs_precision_and_kept_in_fp32(lab, precision, dtype):
    options = f"train.precision={precision} checkpoint.at_start=true checkpoint.keep_last=9"
    run, alone = lab.train(mixed, f"{options} {SHARD}", ranks=2), lab.twin().train(mixed, options)
    assert lab.notes("gathered") == [[str(dtype), True]] * 2
    first, ours, theirs = weights(alone, 0), weights(run), weights(alone)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)
    assert (ours["net.1.weight"] - first["net.1.weight"]).abs().max() > 1e-2
    assert column(run, "probe") == pytest.approx(column(alone, "probe"), abs=0.03)


def before_narrowing(run, cfg):
    """Its first checkpoints say nothing of how weights are gathered, as those of the first release."""
    if not run.step:
        snapshot = run._parts.state.snapshot

        def as_before():
            items = snapshot()
            del items["_layout"].state["_modules"]
            return items

        run._parts.state.snapshot = as_before
    mixed(run, cfg)


@pytest.mark.soak
def test_a_stored_run_goes_on_gathering_in_fp32(lab):
    for epochs in (1, 2, 3):
        lab.train(before_narrowing, f"{SHARD} train.precision=bf16 train.length={epochs}ep", ranks=2)
    assert [dtype for dtype, _ in lab.notes("gathered", 0)[1:]] == ["torch.float32"] * 2


@pytest.mark.soak
def test_the_layers_that_are_named_are_gathered_together(lab):
    lab.train(mixed, f"{SHARD} train.shard_layers=[LayerNorm]", ranks=2)
    assert lab.notes("gathered") == [["torch.float32", False]] * 2


@pytest.mark.soak
@pytest.mark.any_device
@pytest.mark.parametrize("fused", [False, True])
def test_under_fp16_all_ranks_skip_one_ranks_overflow_and_the_run_resumes_exactly(lab, trainer, fused):
    options = f"{SHARD} train.precision=fp16 train.clip=1 params.fused={fused}"
    for each in (lab, twin := lab.twin()):
        each.plan("infinite", step=2, rank=1, times=1)
    lab.plan("kill", step=6)
    run = lab.train(trainer, options, ranks=2)
    assert 2 in column(run, "skipped") and len(column(run, "skipped")) < 4
    assert_same_run(run, twin.train(trainer, options, ranks=2))


def stale(run, cfg):
    weight = (net := kit.network())[0].weight
    run.keep(net=net)
    weight.data.zero_()


def tied_across(run, cfg):
    one, other = nn.Linear(2, 2), nn.Linear(2, 2)
    other.weight = one.weight
    run.keep(one=one, other=other)


def own_step(run, cfg):
    run.keep(net=(net := kit.network()))
    run.parallel(net)


def loose(run, cfg):
    opt = torch.optim.SGD([scale := nn.Parameter(torch.ones(2))])
    run.keep(scale=scale, opt=opt)
    for batch in run.batches(kit.Points(12)):
        run.update(opt, lambda batch: scale.sum(), batch)


@pytest.mark.parametrize(
    ("experiment", "overrides", "message"),
    [
        ("raw", "train.shard_layers=[Liner]", "'Liner' in train.shard_layers is neither .* Did you mean 'Linear'"),
        (stale, "", "from before run.keep"),
        (tied_across, "", "'other.weight' is tied to another kept module"),
        (own_step, "", "step through run.update"),
        (loose, "", "train only the parameters of kept modules"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(lab, experiment, overrides, message):
    with pytest.raises(runner.ConfigError, match=message):
        lab.train(experiment, f"{SHARD} {overrides}", ranks=2)
