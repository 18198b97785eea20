"""The warning about a torch that is newer than those tested."""

import importlib.metadata
import re

import pytest
from harness import ROOT

from runner.common import log
from runner.device import torch_version


def install(monkeypatch, version):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == "torch" else real(name))


def test_the_newest_tested_torch_covers_the_constraints_and_is_documented():
    pinned = re.search(r"^torch==(\d+)\.(\d+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert tuple(map(int, pinned.groups())) <= torch_version.NEWEST_TESTED, (
        "constraints.txt has a newer torch. Once all the tests pass, change NEWEST_TESTED."
    )
    assert "{}.{}".format(*torch_version.NEWEST_TESTED) in (ROOT / "docs" / "gpus.md").read_text()


@pytest.mark.parametrize(
    ("version", "warns"),
    [
        ("2.9.0", False),
        ("2.13.7+cu130", False),
        ("2.14.0a0+git1234567", True),
        ("2.100.0", True),
        ("3.0.0", True),
        ("built here", False),
    ],
)
def test_only_a_later_minor_version_gets_the_warning(monkeypatch, capsys, version, warns):
    monkeypatch.setattr(torch_version, "NEWEST_TESTED", (2, 13))
    install(monkeypatch, version)
    with log.scope():
        torch_version.warn_if_untested()
    said = capsys.readouterr().err
    assert bool(said) == warns
    if warns:
        assert f"torch {version} is newer" in said and "up to 2.13.x" in said and "'torch<2.14'" in said


def test_a_run_warns_once(lab, monkeypatch, capfd):
    install(monkeypatch, "9.0.0")
    lab.train("raw", "train.length=3steps")
    assert capfd.readouterr().err.count("torch 9.0.0 is newer") == 1
