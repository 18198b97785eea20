"""The arguments of a `trainer:` block that become settings."""

import inspect
import operator
import re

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
        ("max_steps: 1e4", "train.length", "10000steps"),
        ("deterministic: '${oc.env:UNSET,False}'", "train.deterministic", "False"),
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
    assert load("", beside="seed: ${oc.env:UNSET,42}").seed == 42
    assert load("", beside="seed_everything: true").seed == 0
    assert load("", "seed=1", beside="seed_everything: 42").seed == 1


@pytest.mark.parametrize(
    ("trainer", "beside", "warning"),
    [
        ("devices: [2, 3]", "", "theirs.yaml:2: .*CUDA_VISIBLE_DEVICES=2,3 and params.trainer.devices=2"),
        ("", "early_stopping: {patience: 2}", "theirs.yaml:3: .*builds nothing from 'early_stopping'"),
        ("", "optimizer: {lr: 0.5}", "theirs.yaml:3: .*Add params.optimizer.class_path"),
        ("", "lr_scheduler: {class_path: StepLR}", "theirs.yaml:3: .*builds nothing from 'lr_scheduler'"),
        ("logger: false", "logger: {class_path: CSVLogger}", "theirs.yaml:3: .*builds nothing from 'logger'"),
        ("devices: [0, 1], default_root_dir: '${paths.root}'", "paths: {root: a}\ntags: [b]", r"\A\Z"),
        ("", "optimizer: Adam\nlr_scheduler: {class_path: StepLR}\ncallbacks: [Timer]", r"\A\Z"),
    ],
)
def test_what_their_script_would_have_done_is_named(load, capsys, trainer, beside, warning):
    load(trainer, beside=beside)
    assert re.search(warning, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("beside", "ours", "message"),
    [
        ("trainer.gradient_clip_val: 1", "", "^theirs.yaml:3: .*'gradient_clip_val' under 'trainer'"),
        ("data: train.Net", "", "^theirs.yaml:3: .*{class_path: train.Net}"),
        ("data: data.yaml", "", "^theirs.yaml:3: .*{file: data.yaml, under: params.data}"),
        ("data: {class_path: train.Net, init_args: {n: 1}}", "+params.data.n=2", "^override .* by theirs.yaml:3"),
    ],
)
def test_a_spelling_of_lightningclis_that_would_be_misread_is_refused(load, beside, ours, message):
    with pytest.raises(runner.ConfigError, match=message):
        load("", *ours.split(), beside=beside)


def test_a_config_may_be_in_a_section_for_fit_and_in_several_files(load, lab):
    lab.write("whole.yaml", "fit:\n  trainer: trainer.yaml\n  model: {class_path: train.Net}\ntest: {}")
    lab.write("trainer.yaml", "max_epochs: 4")
    ours = "main: runner.lightning:main\nextends:\n- {file: whole.yaml, under: params}\n"
    with pytest.raises(runner.ConfigError, match=r"^whole.yaml:2: ") as refusal:
        runner.load(lab.write("ours.yaml", ours).name)
    advice = re.search("{.*}", str(refusal.value))[0]
    assert str(runner.load(lab.write("ours.yaml", f"{ours}- {advice}")).train.length) == "4ep"


def test_a_block_for_some_other_trainer_is_left_alone(load, lab):
    assert str(load("max_epochs: 3", main="train.py:main").train.length) == "3ep"
    assert load("max_epochs: 3, warmup: 2", "train.length=1ep", main="train.py:main").taken == ""
    lab.write("own.yaml", "main: train.py:main\ntrain: {length: 1ep}\nparams: {trainer: {max_epochs: 3}}")
    assert runner.load("own.yaml").identity["params.trainer.max_epochs"] == 3
