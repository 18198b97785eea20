"""The arguments of a `trainer:` block that become settings."""

import inspect
import operator

import pytest
import pytorch_lightning as pl

import runner
from runner.config import trainer_args


@pytest.fixture
def load(lab):
    lab.write("train.py", "class Net: ...\ndef main(run, cfg): ...\n")

    def load(trainer, *overrides, main="runner.lightning:main", beside=""):
        lab.write("theirs.yaml", f"model: {{class_path: train.Net}}\ntrainer: {{{trainer}}}\n{beside}")
        lab.write("config.yaml", f"main: {main}\nextends: [{{file: theirs.yaml, under: params}}]")
        has_length = "max_" in trainer or any("train.length" in each for each in overrides)
        return runner.load("config.yaml", overrides if has_length else [*overrides, "train.length=1ep"])

    return load


def test_every_argument_of_a_trainer_is_owned_or_passed_on():
    known = set(inspect.signature(pl.Trainer).parameters)
    assert known - trainer_args.OWNED == trainer_args.PASSED_ON


def test_a_trainers_own_defaults_ask_for_nothing(load, monkeypatch):
    defaults = {name: each.default for name, each in inspect.signature(pl.Trainer).parameters.items()}
    config = load(
        ", ".join(f"{name}: {'null' if value is None else value}" for name, value in defaults.items()),
        "train.length=1ep",
    )
    plain = load("")
    assert config.to_dict() | {"params": 0, "name": 0} == plain.to_dict() | {"params": 0, "name": 0}
    assert config.taken == ""


@pytest.mark.parametrize(
    ("trainer", "setting", "value"),
    [
        ("max_epochs: 7", "train.length", "7ep"),
        ("max_epochs: -1, max_steps: 7", "train.length", "7steps"),
        ("max_epochs: '${oc.env:UNSET,4}'", "train.length", "4ep"),
        ("devices: 2, num_nodes: 3", "workers.count", "6"),
        ("devices: [0, 2], strategy: ddp_find_unused_parameters_true", "workers.count", "2"),
        ("devices: '0,1,3', strategy: {class_path: DDPStrategy}", "workers.count", "3"),
        ("accelerator: cpu", "workers.gpus", "0.0"),
        ("accelerator: gpu", "workers.gpus", "1.0"),
        ("strategy: fsdp", "train.shard", "True"),
        ("precision: 16", "train.precision", "fp16"),
        ("precision: bf16-mixed", "train.precision", "bf16"),
        ("check_val_every_n_epoch: 5", "validate.every", "5ep"),
        ("val_check_interval: 0.25", "validate.every", "0.25ep"),
        ("val_check_interval: 1", "validate.every", "1steps"),
        (
            "val_check_interval: 100, accumulate_grad_batches: 4, check_val_every_n_epoch: null",
            "validate.every",
            "25steps",
        ),
        ("limit_train_batches: 10, accumulate_grad_batches: 4", "train.epoch_steps", "3"),
        ("log_every_n_steps: 5", "log.every", "5steps"),
        ("deterministic: false", "train.deterministic", "False"),
    ],
)
def test_an_argument_becomes_its_setting_and_is_said(load, trainer, setting, value):
    config = load(trainer)
    assert str(operator.attrgetter(setting)(config)) == value
    assert f"{setting}=" in config.taken


def test_a_setting_of_ours_may_agree_and_others_may_refer_to_one_that_is_taken(load):
    ours = ["train.length=3 epochs", "train.precision=BF16", "workers.gpus=0.5", "+params.model.n=${workers.count}"]
    config = load("max_epochs: 3, precision: bf16-mixed, accelerator: gpu, devices: 2", *ours)
    assert config.taken == "Taken from the trainer's config: workers.count=2."
    assert config.params["model"]["n"] == 2
    assert str(load("max_epochs: 3", "params.trainer.max_epochs=null", "train.length=9ep").train.length) == "9ep"


@pytest.mark.parametrize(
    ("trainer", "ours", "message"),
    [
        ("max_epochs: 3", "train.length=4ep", "means train.length=3ep, but override 'train.length=4ep' sets it to 4ep"),
        ("devices: 1", "workers.count=2", "means workers.count=1, .*params.trainer.devices"),
        ("accelerator: gpu", "workers.gpus=0", "means workers.gpus=1"),
        ("precision: 32", "train.precision=bf16", "means train.precision=fp32"),
        ("precision: bf16-true", "", "train.precision has 32-true"),
        ("max_epochs: 3, max_steps: 9", "", "both"),
        ("max_epochs: many", "", "whole number"),
        ("accumulate_grad_batches: 0", "", "whole number"),
        ("accumulate_grad_batches: {0: 2}", "", "whole number"),
        ("num_nodes: 2", "", "'devices'"),
        ("accelerator: tpu", "", "NVIDIA"),
        ("strategy: deepspeed", "", "ddp and fsdp"),
        ("limit_train_batches: 0.1", "", "a fraction"),
        ("check_val_every_n_epoch: 2, val_check_interval: 0.5", "", "one period"),
        ("fast_dev_run: true", "", "--debug"),
        ("_target_: train.Net", "", "only Lightning's own"),
        ("max_epoch: 3", "train.length=1ep", "Did you mean 'max_epochs'"),
    ],
)
def test_a_conflict_or_an_argument_with_no_equivalent_is_refused_at_its_line(load, trainer, ours, message):
    with pytest.raises(runner.ConfigError, match=f"^theirs.yaml:2: .*{message}"):
        load(trainer, *ours.split())


def test_an_argument_counts_in_the_identity_as_its_setting_does(load):
    name = load("max_epochs: 3, devices: 1").name
    assert load("max_epochs: 9, devices: 2, accumulate_grad_batches: 1").name == name
    assert load("max_epochs: 3, precision: 16").name != name
    assert load("max_epochs: 3, accumulate_grad_batches: 2").name != name


def test_their_seed_is_taken_unless_ours_is_set(load):
    assert load("", beside="seed_everything: 42").seed == 42
    assert load("", beside="seed_everything: true").seed == 0
    assert load("", "seed=1", beside="seed_everything: 42").seed == 1


def test_a_block_for_some_other_trainer_is_left_alone(load, lab):
    assert str(load("max_epochs: 3", main="train.py:main").train.length) == "3ep"
    assert load("max_epochs: 3, warmup: 2", "train.length=1ep", main="train.py:main").taken == ""
    lab.write("own.yaml", "main: train.py:main\ntrain: {length: 1ep}\nparams: {trainer: {max_epochs: 3}}")
    assert runner.load("own.yaml").identity["params.trainer.max_epochs"] == 3
