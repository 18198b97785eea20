"""Modules that are built on the meta device."""

import os
import sys

import kit
import pytest
import safetensors.torch
import torch
from harness import assert_close_weights, assert_same_run, column, weights
from torch import nn

import runner
from runner.checkpoint import meta
from runner.driver import actions

SHARD = "train.shard=true"
START = "checkpoint.at_start=true checkpoint.keep_last=9"


class Waves(nn.Module):
    """Like rotary embeddings, it has what no checkpoint holds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.arange(9.0), persistent=False)
        self.phases = torch.rand(9)

    def reset_parameters(self):
        self.rates = torch.arange(9.0)
        self.phases.uniform_()

    def forward(self, x):
        return x + (self.rates + self.phases.to(x.device)).sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((9,), 0.5))
        self.embed = nn.Linear(4, 9)
        self.waves = Waves()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(9, 9), nn.LayerNorm(9)) for _ in range(3))
        self.head = nn.Linear(9, 2)
        self.blocks[2][0].weight = self.blocks[1][0].weight

    def init_weights(self):
        nn.init.constant_(self.gain, 0.5)
        nn.init.zeros_(self.head.bias)

    def forward(self, x):
        x = self.waves(self.embed(x)) * self.gain
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x)


def train(run, cfg):
    with torch.device("meta"):
        net = Net()
    opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    run.keep(opt=opt)
    run.keep(net=net)
    kit.note("phases", net.waves.phases.tolist())
    run.validate("val", kit.Points(13), lambda batch: {"loss": kit.loss(net, batch, 0)})
    for batch in run.batches(kit.Points(24)):
        run.update(opt, lambda batch: kit.loss(net, batch, run.step + 1), batch)


def plain_loop(state, phases, batches):
    net, points = Net(), kit.Points(24)
    net.load_state_dict({key.removeprefix("net."): each for key, each in state.items()})
    net.waves.phases = torch.tensor(phases)
    opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for indices in batches:
        opt.zero_grad()
        nn.functional.cross_entropy(net(points.features[indices]), points.labels[indices]).backward()
        opt.step()
    return {f"net.{key}": each for key, each in net.state_dict().items()}


@pytest.mark.any_device
def test_it_begins_alike_at_any_worker_count_and_trains_as_a_plain_loop_does(lab, capfd):
    twin = lab.twin()
    run, alone = lab.train(train, f"{SHARD} {START}", ranks=3), twin.train(train, START)
    first = weights(alone, 0)
    torch.testing.assert_close(weights(run, 0), first, rtol=0, atol=0)
    assert first["net.gain"].tolist() == [0.5] * 9 and first["net.head.bias"].tolist() == [0, 0]
    assert 0.2 < first["net.blocks.0.0.weight"].abs().max() <= 1 / 3  # Linear draws within 1 / sqrt(inputs)
    batches = [indices for step, indices in twin.global_batches().items() if step]
    expected = plain_loop(first, twin.notes("phases")[0], batches)
    torch.testing.assert_close(weights(run), expected)
    torch.testing.assert_close(weights(alone), expected)
    assert "arning" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.any_device(soak_on_gpu=True)
def test_it_resumes_at_other_worker_counts_and_is_scored_and_exported(lab):
    for epochs, ranks in enumerate((1, 2, 3), 1):
        run = lab.train(train, f"{SHARD} train.length={epochs}ep", ranks=ranks)
    assert_close_weights(run, lab.twin().train(train, "train.length=3ep"))
    assert len(set(map(tuple, lab.notes("phases")))) == 1
    scores = actions.evaluate("runs/run@last", ["workers.count=1"])
    assert scores["val/loss"] == pytest.approx(column(run, "val/loss")[6])
    for name, load in (("w.safetensors", safetensors.torch.load_file), ("w.pt", torch.load)):
        actions.export("runs/run@last", name)
        torch.testing.assert_close(load(name), weights(run), rtol=0, atol=0)


@pytest.mark.soak
@pytest.mark.any_device
@pytest.mark.parametrize("options", [SHARD, ""])
def test_it_resumes_exactly(lab, options):
    lab.plan("kill", step=3, rank=1)
    assert_same_run(lab.train(train, options, ranks=2), lab.twin().train(train, options, ranks=2))


@pytest.mark.ray
@pytest.mark.soak
def test_eval_scores_it_on_its_workers_and_leaves_the_run_alone(lab):
    run = lab.train(train, SHARD, ranks=2)
    files, before = sorted(run.dir.rglob("*")), len(lab.notes("phases", 1))
    output = lab.command("eval", "runs/run@last", env={"PYTHONPATH": os.pathsep.join(sys.path)}, cold=True)
    assert float(output.split()[-1]) == pytest.approx(column(run, "val/loss")[4])
    assert len(lab.notes("phases", 1)) == before + 1 and sorted(run.dir.rglob("*")) == files


@pytest.mark.parametrize(
    "source",
    ["w.safetensors", pytest.param("w.pt", marks=pytest.mark.soak), pytest.param("run", marks=pytest.mark.soak)],
)
def test_init_from_fills_the_parts_and_what_it_skips_is_initialised(lab, source):
    theirs = {f"net.{key}": torch.randn_like(each) for key, each in Net().state_dict().items()}
    theirs["net.blocks.2.0.weight"] = theirs["net.blocks.1.0.weight"].clone()
    safetensors.torch.save_file(theirs, "w.safetensors")
    torch.save(theirs, "w.pt")
    if source == "run":
        theirs = weights(lab.train(train, f"{SHARD} name=parent", ranks=3))
        source = "runs/parent@last"
    run = lab.train(train, f"{SHARD} {START} init.from={source} init.skip=[net.gain]", ranks=2)
    torch.testing.assert_close(weights(run, 0), theirs | {"net.gain": torch.full((9,), 0.5)}, rtol=0, atol=0)


def built(make):
    with torch.device("meta"):
        module = make()
    unbuilt = meta.Unbuilt(module, "net.")
    unbuilt.allocate(torch.device("cpu"))
    unbuilt.initialise([], lambda: None)
    return module


def test_a_whole_models_initialiser_reaches_each_part_and_leaves_real_layers_and_the_generator_alone(monkeypatch):
    monkeypatch.setattr(meta, "_PART_BYTES", 1)
    real = nn.Linear(50, 50)
    before = real.weight.clone()

    class Model(nn.Sequential):
        def _init_weights(self, layer):
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=3)

    generator = torch.get_rng_state()
    net = built(lambda: Model(real, nn.Linear(50, 50), nn.Linear(50, 50), nn.BatchNorm1d(50), nn.LSTM(50, 2)))
    assert torch.equal(torch.get_rng_state(), generator) and torch.equal(real.weight, before)
    assert [net[at].weight.std().item() for at in (1, 2)] == pytest.approx([3, 3], rel=0.1)
    assert not torch.equal(net[1].weight, net[2].weight)
    assert net[3].running_var.tolist() == [1] * 50 and net[3].num_batches_tracked == 0
    assert net(torch.randn(3, 50))[0].abs().sum() > 0


@pytest.mark.slow
def test_a_transformers_model_gets_its_own_initialisation_and_its_rotary_frequencies(monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.setattr(meta, "_PART_BYTES", 1)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes)
    ours, plain = built(lambda: LlamaForCausalLM(config)), LlamaForCausalLM(config)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    torch.testing.assert_close(dict(ours.named_buffers()), dict(plain.named_buffers()))
    for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        assert mine.std().item() == pytest.approx(theirs.std().item(), rel=0.15)


@pytest.mark.slow
def test_a_lora_adapter_begins_as_no_change_and_one_that_needs_the_base_is_refused():
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    def adapted(**options):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
        return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj"], **options))

    for mine, theirs in zip(built(adapted).parameters(), adapted().parameters(), strict=True):
        assert mine.std().item() == pytest.approx(theirs.std().item(), rel=0.2)
    with pytest.raises(runner.ConfigError, match="peft's ModulesToSaveWrapper cannot be initialised"):
        built(lambda: adapted(modules_to_save=["lm_head"]))


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(3))
        self.half_set = nn.Parameter(torch.zeros(3))
        self.register_buffer("positions", torch.arange(3), persistent=False)
        self.table = torch.ones(3)

    def reset_parameters(self):
        self.half_set[:2] = 1


def forgetful(run, cfg):
    with torch.device("meta"):
        net = Forgetful()
    run.keep(net=net)


def eager_optimizer(run, cfg):
    net = nn.Linear(2, 2, device="meta")
    run.keep(net=net, opt=torch.optim.Adagrad(net.parameters()))


def loose(run, cfg):
    run.keep(scale=nn.Parameter(torch.ones(2, device="meta")))


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (forgetful, "Nothing gives values to 'net.token', 'net.half_set', 'net.table', 'net.positions', built"),
        (eager_optimizer, "'opt', a Adagrad, has made its state on the meta device"),
        (loose, "'scale' is on the meta device"),
    ],
)
def test_what_would_be_left_without_values_is_refused_by_name(lab, experiment, message):
    with pytest.raises(runner.ConfigError, match=message):
        lab.train(experiment)


def changed_by_its_constructor(run, cfg):
    net = nn.Linear(4, 2, device="meta")
    if cfg.way == "assignment":
        net.weight = nn.Parameter(torch.zeros(2, 4, device="meta"))
    else:
        getattr(nn.init, cfg.way)(net.weight)
    run.keep(net=net)
    for _ in run.batches(kit.Points(12)):
        pass


@pytest.mark.parametrize("way", ["zeros_", "trunc_normal_", "orthogonal_", "assignment"])
def test_initialisation_that_a_constructor_did_in_vain_is_warned_of(lab, capfd, way):
    lab.train(changed_by_its_constructor, f"+params.way={way}")
    assert "A constructor changed 'net.weight'" in capfd.readouterr().err


class Renaming(nn.Module):
    """Its load hook makes two tensors of one, which it changes in place."""

    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(600, 600, bias=False), nn.Linear(600, 600, bias=False)
        self.register_load_state_dict_pre_hook(self.cut)

    @staticmethod
    def cut(module, state, *_):
        state["both"].mul_(2)
        state["one.weight"], state["other.weight"] = state.pop("both").chunk(2)


def renaming(run, cfg):
    with torch.device("meta"):
        net = Renaming()
    run.keep(net=net)
    for _ in run.batches(kit.Points(12)):
        pass


def test_a_load_hook_can_compute_with_tensors_that_are_not_read_yet_and_large_ones_are_exported(lab):
    torch.save({"both": (both := torch.randn(1200, 600))}, "w.pt")
    lab.train(renaming, "init.from=w.pt train.length=1ep")
    actions.export("runs/run", "out.pt", "net")
    assert torch.equal(torch.cat(list(torch.load("out.pt").values())), 2 * both)
