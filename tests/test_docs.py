"""The manual's examples run, and its tables are complete."""

import ast
import functools
import json
import re
import runpy

import jsonschema
import pytest
import sweeps
import yaml
from harness import ROOT

import runner
from runner.cli import commands
from runner.common.nested import dotted, leaves
from runner.config import imports, yaml_file
from runner.config.schema import outline
from runner.search.schema import SweepSettings
from runner.sweeps.driver import SweepLaunch


@pytest.mark.parametrize("page", ["README.md", "docs/experiments.md"])
def test_a_pages_experiment_trains(lab, page):
    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        lab.write(name, text)
    (python,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)
    exec(python, names := {})
    assert names["same"].state == "finished"
    assert runner.train("config.yaml").best["step"] > 0


def test_the_sweep_pages_examples_run(lab, monkeypatch):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    for page in ("README.md", "docs/sweeps.md"):
        for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            lab.write(name, text)
    assert len(runner.sweep("sweep.yaml").trials) == 8
    (python,) = re.findall(r"```python\n(.*?)```", page := (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)
    exec(python, names := {})
    assert names["same"].state == "finished"
    assert [key[-1] for key, _ in leaves(outline(SweepSettings)) if f"`{key[-1]}`" not in page] == []


@pytest.mark.parametrize("example", ["sweep.yaml", "search.py", "pbt.py"])
def test_the_example_sweeps_run_when_shortened(lab, monkeypatch, example):
    monkeypatch.setattr(SweepLaunch, "_run_trials", sweeps.SerialLaunch._run_trials)
    short = {"workers.count": 1, "trials": 2, "train.epoch_steps": 2, "train.length": "3ep"}
    real, file = runner.sweep, ROOT / "experiments" / "digits" / example
    monkeypatch.setattr(runner, "sweep", lambda config, _=(), **options: real(config, short, **options), raising=False)
    sweep = runner.sweep(file) if file.suffix == ".yaml" else runpy.run_path(str(file))["sweep"]
    assert sweep.state == "finished" and sweep.best["best"]["checkpoint"]


def test_the_lightning_pages_config_trains_with_the_tracking_pages_log(lab):
    config, log = (
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
        for page in ("lightning.md", "tracking.md")
    )
    lab.write("spirals.py", (ROOT / "runner/starters/lightning/spirals.py").read_text())
    run = runner.train(lab.write("config.yaml", config + log), ["log.wandb.mode=offline"])
    assert run.state == "finished" and run.best and list(run.dir.rglob("*tfevents*"))


def test_every_setting_and_command_is_documented():
    config, usage = ((ROOT / "docs" / name).read_text() for name in ("config.md", "commands.md"))
    assert [key for key, _ in leaves(outline()) if key[0] != "stages" and f"`{dotted(key)}`" not in config] == []
    assert [name for name in commands.commands if f"| `{name} " not in usage] == []


@pytest.mark.parametrize("example", [0, 1])
def test_both_sides_of_a_porting_diff_run(lab, monkeypatch, example):
    page = (ROOT / "docs/porting.md").read_text()
    diff, config = (re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)[example] for kind in ("diff", "yaml"))
    before, after = ("\n".join(line[1:] for line in diff.splitlines() if line[:1] != sign) for sign in "+-")
    lab.write("spirals.py", (ROOT / "runner/starters/lightning/spirals.py").read_text())
    lab.write("train.py", after)
    with imports.on_path([lab.folder]):
        exec(before, {})
    assert [*lab.folder.rglob("last.pt"), *lab.folder.rglob("*.ckpt")]
    assert runner.train(lab.write("config.yaml", config)).state == "finished"


def test_the_reference_is_current_and_its_schema_takes_every_config_here():
    made = runpy.run_path(ROOT / "scripts/reference.py")["files"]()
    assert [file.name for file, text in made.items() if file.read_text() != text] == [], "run scripts/reference.py"
    schema = jsonschema.Draft7Validator(json.loads(made[ROOT / "docs/config.schema.json"]))
    for file in [*ROOT.glob("experiments/**/*.yaml"), *ROOT.glob("runner/starters/*/*.yaml")]:
        if file.name != "sweep.yaml":
            schema.validate(yaml_file.read_file(file, file.name).value)
    more = [
        "train.batch_size=big",
        "validate.mode=high",
        "workers.count=-1",
        "guards.hang=300",
        "stages=[{when: 1}]",
    ]
    for wrong in ["train.batchsize=1", "train.precision=fp8", "seed=x", "train=5", "train.length=20", *more]:
        key, value = wrong.split("=")
        tree = functools.reduce(lambda inner, name: {name: inner}, key.split(".")[::-1], yaml.safe_load(value))
        assert not schema.is_valid(tree), wrong


def test_the_api_page_has_all_that_a_release_has_promised():
    page = (ROOT / "docs/api.md").read_text().replace("`run.", "`Run.").replace("`cfg.", "`Params.")
    promised = re.findall(r"^(\w+\.\w+)", (ROOT / "tests/frozen/surface.txt").read_text(), re.MULTILINE)
    names = {*promised, *(f"runner.{name}" for name in runner.__all__)}
    assert "Run.keep" in names
    assert sorted(name for name in names if f"# `{name}`\n" not in page) == []


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    texts = []
    for file in (ROOT / "runner").rglob("*.py"):
        constants = [node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)]
        texts.append("\n".join(each for each in constants if isinstance(each, str)))
    page = re.sub(r"\n## NCCL.*?(?=\n## )", "", (ROOT / "docs/troubleshooting.md").read_text(), flags=re.DOTALL)
    quoted = re.findall(r"^\| `([^`]+)` \|", page[page.index("\n## Installing") :], re.MULTILINE)
    assert quoted
    for message in quoted:
        parts = [part.strip() for part in message.split("...")]
        assert any(all(part in text for part in parts) for text in texts), message


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*/README.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
            ], (page, anchor)
