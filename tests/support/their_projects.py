"""The projects that were not written for the runner, and training them."""

import shutil
from pathlib import Path

from harness import ForkedLaunch

import runner

PROJECTS = Path(__file__).parents[1] / "config" / "projects"


def copy(name, lab):
    shutil.copytree(PROJECTS / name, lab.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def train_on_forks(config):
    launch = ForkedLaunch(config)
    launch.on_ray = True
    with runner.common.log.scope():
        return launch.run()
