"""The manual's examples run, and its tables are complete."""

import re

import pytest
from harness import ROOT

import runner
from runner.cli import commands
from runner.core.settings import outline
from runner.core.tree import dotted, leaves


@pytest.mark.parametrize("page", ["README.md", "docs/experiments.md"])
def test_a_pages_experiment_trains(lab, page):
    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        lab.write(name, text)
    (python,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)
    exec(python, names := {})
    assert names["same"].state == "finished"
    assert runner.train("config.yaml").best["step"] > 0


def test_every_setting_and_command_is_documented():
    config, usage = ((ROOT / "docs" / name).read_text() for name in ("config.md", "commands.md"))
    assert [key for key, _ in leaves(outline()) if key[0] != "stages" and f"`{dotted(key)}`" not in config] == []
    assert [name for name in commands.commands if f"| `{name} " not in usage] == []
