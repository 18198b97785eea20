"""`hydra:` against Hydra's own compose and instantiate. `scripts/test --hydra` runs these."""

import shutil
import sys
from datetime import datetime

import pytest
import sweeps
import their_projects
import torch
from harness import assert_same_run, weights
from omegaconf import OmegaConf

import runner
from runner.config import imports
from runner.config.params import Live, Params
from runner.driver.actions import evaluate
from runner.sweeps.driver import SweepLaunch

if their_projects.HAS_HYDRA:
    import hydra

pytestmark = their_projects.NEEDS_HYDRA
ALONE = ["trainer=default", "~callbacks.progress_bar", "~callbacks.model_summary"]


@pytest.fixture
def project(lab):
    their_projects.copy("template", lab)
    return lab


def composed_by_hydra(folder, overrides):
    from hydra.core.hydra_config import HydraConfig

    older = {"version_base": None} if hydra.__version__.startswith("1.3.") else {}
    with hydra.initialize_config_dir(str(folder / "configs"), job_name="train", **older):
        whole = hydra.compose("train.yaml", overrides, return_hydra_config=True)
    whole.hydra.runtime.output_dir = "<run>/outputs"
    HydraConfig.instance().set_config(whole)
    try:
        theirs = OmegaConf.masked_copy(whole, [name for name in whole if name != "hydra"])
        return OmegaConf.to_container(theirs, resolve=True)
    finally:
        HydraConfig.instance().cfg = None


@pytest.mark.parametrize(
    "typed",
    [
        [],
        ["model=linear", "logger=csv", "data.batch_size=4", "tags=[a,'b c']", "~callbacks.early_stopping"],
        ["+model@teacher=linear", "++extras.copy=${model.net}", "+extras.either=${oc.select:task_name,none}"],
        ["+extras.port=${oc.env:PORT}", "+extras.number='${oc.decode:${oc.env:PORT}}'", "+extras.near=${.port}"],
        ["+extras.name=task_name", "+extras.through='${${extras.name}}'", r"+extras.text=\${task_name}"],
        ["+extras.names=${oc.dict.keys:paths}", "model.net={width:3}", "+extras.default=${oc.env:UNSET,5}"],
    ],
)
def test_the_params_are_what_hydra_composes(project, monkeypatch, typed):
    monkeypatch.setenv("PROJECT_ROOT", "/data/project")
    monkeypatch.setenv("PORT", "8080")
    project.write("bare.yaml", "main: runner.lightning:main\nhydra: {config: configs/train.yaml, overrides: [seed=1]}")
    ours = runner.load("bare.yaml", typed).params
    theirs = composed_by_hydra(project.folder, ["seed=1", *typed])
    del ours["extras"]["started"], theirs["extras"]["started"]
    assert ours == theirs


def test_our_files_go_over_the_tree_and_what_is_typed_over_both(project):
    project.write(
        "sub/mine.yaml", "extends: ../runner.yaml\nparams: {model: {optimizer: {lr: 0.5}}, tags: ['${seed}']}"
    )
    params = runner.load("sub/mine.yaml").params
    assert (params["model"]["optimizer"]["lr"], params["model"]["net"]["width"]) == (0.5, 32)
    assert (params["paths"]["data_dir"], params["logger"]["wandb"]["tags"]) == ("./data/", [12345])
    for typed in (["model.optimizer.lr=1e-3"], ["params.model.optimizer.lr=1e-3"], {"model.optimizer.lr": 1e-3}):
        assert runner.load("sub/mine.yaml", typed).params["model"]["optimizer"]["lr"] == 1e-3
    assert runner.load("sub/mine.yaml", "model=linear").params["model"]["optimizer"]["lr"] == 0.5
    assert runner.load("sub/mine.yaml", "hydra.overrides=[]").params["model"]["net"]["width"] == 16
    awkward = ["it's, a=b", "c:\\d\\", None, True, 1e-20, {"a": [1]}]
    assert runner.load("runner.yaml", {"tags": awkward}).params["tags"] == awkward
    project.write("other.yaml", "extends: runner.yaml\nparams: {model: {net: !replace {_target_: torch.nn.Tanh}}}")
    assert runner.load("other.yaml").params["model"]["net"] == {"_target_": "torch.nn.Tanh"}


def test_a_mapping_from_python_may_name_a_tree(project):
    settings = {"main": "runner.lightning:main", "hydra.config": "configs/train.yaml", "params.paths.root_dir": "."}
    assert runner.load(settings, {"data.batch_size": 2}).params["data"]["batch_size"] == 2


def test_the_identity_is_the_same_at_another_time_and_in_another_folder(project, monkeypatch):
    first = runner.load("runner.yaml")
    their_projects.copy("template", twin := project.twin())
    monkeypatch.chdir(twin.folder)
    second = runner.load("runner.yaml", "trainer.max_epochs=9")
    assert first.params["extras"]["started"] != second.params["extras"]["started"]
    assert first.params["paths"]["work_dir"] != second.params["paths"]["work_dir"]
    assert first.name == second.name != runner.load("runner.yaml", "model.net.width=8").name


def test_a_callers_own_hydra_is_left_as_it_was(project):
    project.write("theirs/config.yaml", "a: 1")
    older = {"version_base": None} if hydra.__version__.startswith("1.3.") else {}
    with hydra.initialize_config_dir(str(project.folder / "theirs"), **older):
        assert runner.load("runner.yaml").seed == 12345
        assert hydra.compose("config").a == 1


def test_a_module_may_register_resolvers_and_structured_configs(project):
    project.write(
        "registry.py",
        "from dataclasses import dataclass\nfrom hydra.core.config_store import ConfigStore\n"
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('test_twice', lambda x: 2 * x)\n"
        "@dataclass\nclass Crop:\n    size: int = 3\nConfigStore.instance().store('small', Crop, group='crop')\n",
    )
    typed = ["+crop=small", "+extras.both='${test_twice:${crop.size}}'"]
    with pytest.raises(runner.ConfigError, match=r"hydra\.imports"):
        runner.load("runner.yaml", "+extras.both=${test_twice:1}")
    for _ in range(2):
        assert runner.load("runner.yaml", ["hydra.imports=[registry]", *typed]).params["extras"]["both"] == 6


EDITS = {
    "bad YAML": ("data/blobs", "batch_size: 8", "batch_size: 8: 9", "configs/data/blobs.yaml:3: bad YAML"),
    "a duplicate": ("data/blobs", "sizes:", "batch_size:", "configs/data/blobs.yaml:4: bad YAML: found duplicate"),
    "a reference": ("data/blobs", "paths.data_dir", "paths.dta_dir", "configs/data/blobs.yaml:2: .*paths.data_dir"),
    "an open reference": ("data/blobs", "data_dir}", "data_dir", "configs/data/blobs.yaml:2: "),
    "a class": ("model/mlp", "classifier.mlp", "classifier.mpl", "configs/model/mlp.yaml:4: .*Did you mean 'mlp'"),
    "no value": ("callbacks/default", "stopping:\n  monitor: val/acc", "stopping:", "early_stopping.yaml:3: "),
    "an option": ("train", "data: blobs", "data: blob", "configs/train.yaml:5: .*'data' has: blobs"),
    "an inner option": ("trainer/ddp", "- default", "- defaults", "configs/trainer/ddp.yaml:2: "),
    "an overridden option": ("experiment/wide", "logger: csv", "logger: cvs", "configs/experiment/wide.yaml:4: "),
    "an overridden group": ("experiment/wide", "/logger", "/loger", "configs/experiment/wide.yaml:4: "),
    "a late header": ("experiment/wide", "# @package", "---\n# @package", "experiment/wide.yaml.* first line"),
    "an open choice": ("train", "data: blobs", "data: ???", "configs/train.yaml:5: .*must specify 'data'"),
    "a trainer argument": ("trainer/default", "min_epochs", "min_epoch", "default.yaml:4: .*'min_epochs'"),
    "a later file's": ("experiment/wide", "gradient_clip_val: 0.5", "precision: 64", "experiment/wide.yaml:10: "),
    "a multirun's value": ("extras/default", "job.name", "job.num", "configs/extras/default.yaml:2: "),
}  # fmt: skip


@pytest.mark.parametrize(("name", "old", "new", "message"), EDITS.values(), ids=EDITS)
def test_an_error_has_its_own_file_and_line(project, name, old, new, message):
    file = project.folder / "configs" / f"{name}.yaml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(runner.ConfigError, match=message):
        runner.load("runner.yaml")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("model=mpl", "^override 'model=mpl': .*linear, mlp"),
        ("data.batchsize=3", r"^override 'data.batchsize=3': .*\+data.batchsize"),
        ("data.batch_size=1,2", "^override 'data.batch_size=1,2': .*Ambiguous.*runner sweep"),
        ("task_name=a(b", r"^override 'task_name=a\(b': "),
        ("+model=linear", r"^override '\+model=linear': .*Multiple values"),
        ("trian.length=3ep", "Did you mean 'train'"),
        ("hydra/job_logging=colourful", "^override .*plugin.* add hydra/job_logging=default"),
        ("~nothing", "^override '~nothing': .*does not exist"),
        ("hydra.config=configs/trian.yaml", "^override .*Did you mean 'train.yaml'"),
        ("hydra.overrides={a: 1}", "takes a list of texts"),
        ("hydra={confg: a}", "Did you mean 'hydra.config'"),
        ("hydra.imports=[nowhere]", "cannot import 'nowhere'"),
        ("workers.count=3", "^configs/trainer/ddp.yaml:5: .*workers.count=2, but override 'workers.count=3'"),
    ],
)
def test_a_bad_override_is_named(project, typed, message):
    with pytest.raises(runner.ConfigError, match=message):
        runner.load("runner.yaml", [typed])


@pytest.mark.parametrize(
    ("typed", "warning"),
    [
        ("hydra.mode=MULTIRUN", "this is one run"),
        ("hydra.run.dir=elsewhere", "Set storage and name"),
        ("+profiler._target_=torch.nn.Tanh", "builds nothing from 'profiler'"),
    ],
)
def test_what_only_their_own_script_would_do_is_named(project, capsys, typed, warning):
    runner.load("runner.yaml", [typed])
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"_convert_": "all"}, {"_convert_": "partial"}, {"_recursive_": False}])
def test_instantiate_gives_the_arguments_that_hydras_does(project, options):
    inner = {"_target_": "torch.nn.Tanh"}
    node = {"_target_": "types.SimpleNamespace", "plain": {"a": 1}, "inner": inner, "holder": {"it": inner}} | options
    ours = runner.instantiate(Params(Live(node, foreign=runner.load("runner.yaml").foreign)))
    theirs = hydra.utils.instantiate(OmegaConf.create(node))

    def kinds(made):
        return [type(each) for each in (made.plain, made.inner, made.holder, made.holder["it"])]

    assert kinds(ours) == kinds(theirs)


def test_the_template_trains_as_its_own_script_does(project, monkeypatch):
    import lightning

    monkeypatch.setenv("PROJECT_ROOT", ".")
    typed = [
        *ALONE,
        "~callbacks.model_checkpoint",
        "logger=[]",
        "+trainer.accumulate_grad_batches=2",
        "data.sizes=[16,8,8]",
    ]
    # One step takes all the samples, so their order cannot matter.
    config = runner.load("runner.yaml", [*typed, "checkpoint.at_start=true"])
    run = runner.train(config)
    with imports.on_path([project.folder]):
        cfg = OmegaConf.create(composed_by_hydra(project.folder, ["experiment=wide", *typed]))
        module = hydra.utils.instantiate(cfg.model)
        module.load_state_dict(weights(run, 0))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        stock = hydra.utils.instantiate(cfg.trainer, **quiet)
        assert isinstance(stock, lightning.Trainer)
        stock.fit(module, datamodule=hydra.utils.instantiate(cfg.data))
    assert run.step == stock.global_step == 3
    torch.testing.assert_close(weights(run), dict(module.state_dict()))


def test_a_run_goes_on_with_more_epochs_and_is_scored_without_hydra_or_its_files(project, monkeypatch, capsys):
    whole = runner.train("runner.yaml", [*ALONE, "name=whole"])
    first = runner.train("runner.yaml", [*ALONE, "trainer.max_epochs=1"])
    began = first.config["params"]["extras"]["started"]
    run = runner.train("runner.yaml", ALONE)
    assert run.name == first.name and run.config["params"]["extras"]["started"] == began
    assert began == datetime.fromisoformat(run.record["created"]).strftime("%H-%M-%S-%f")
    torch.testing.assert_close(weights(run), weights(whole), rtol=0, atol=0)
    assert "warning" not in capsys.readouterr().err

    shutil.rmtree("configs")
    shutil.move(run.store.location, "runs/moved")
    monkeypatch.setitem(sys.modules, "hydra", None)
    assert evaluate("runs/moved")["val/acc"] == pytest.approx(whole.best["value"])
    assert sorted(each.name for each in (project.folder / "runs").iterdir()) == ["moved", "whole"]


def test_a_sweep_chooses_from_groups_and_its_best_config_repeats_the_trial(project, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    project.write(
        "sweep.yaml",
        "config: runner.yaml\nsearch: grid\nspace: {model: {grid: [mlp, linear]}, model.optimizer.lr: {grid: [0.3]}}\n"
        "overrides: {hydra.overrides: [logger=csv, trainer.max_epochs=1]}",
    )
    sweep = runner.sweep("sweep.yaml", ALONE)
    runs = [runner.RunDir(sweep.store.child(each["name"])) for each in sweep.trials]
    optimizers = [each.config["params"]["model"]["optimizer"] for each in runs]
    assert [(each["_target_"], each["lr"]) for each in optimizers] == [
        ("torch.optim.Adam", 0.3),
        ("torch.optim.SGD", 0.3),
    ]
    assert all(each.store.get("outputs/checkpoints/last.ckpt") for each in runs)
    (best,) = [each for each in runs if each.name == sweep.best["name"]]
    assert_same_run(runner.train(f"{sweep.store.location}/best.yaml"), best)
