"""The projects that were not written for the runner, and training them."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import ForkedLaunch

import runner

PROJECTS = Path(__file__).parents[1] / "config" / "projects"
HAS_HYDRA = find_spec("hydra") is not None
NEEDS_HYDRA = [pytest.mark.hydra, pytest.mark.skipif(not HAS_HYDRA, reason="needs Hydra: scripts/test --hydra")]


def copy(name, lab):
    shutil.copytree(PROJECTS / name, lab.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def train_on_forks(config):
    launch = ForkedLaunch(config)
    launch.on_ray = True
    with runner.common.log.scope():
        return launch.run()
