"""Which modules travel to Ray's processes inside a pickle, and what is said when Ray's own code ends a worker."""

import types
from pathlib import Path

import pytest
import ray

from runner.cluster.data.execution import is_out_of_rays_reach
from runner.cluster.private.processes import why_it_died


@pytest.mark.parametrize(
    ("file", "travels"),
    [
        ("/project/train.py", True),
        ("/usr/local/lib/python3.12/dist-packages/numpy/__init__.py", False),  # Debian, Ubuntu and their images
        ("/project/packages/ray/actor.py", False),  # pip install --target
        ("/project/packages/pydantic/main.py", False),
    ],
)
def test_a_launch_from_the_root_folder_does_not_make_installed_packages_the_users(monkeypatch, file, travels):
    monkeypatch.setattr(ray, "__file__", "/project/packages/ray/__init__.py")
    module = types.ModuleType("module")
    module.__file__ = file
    assert is_out_of_rays_reach(module, [Path("/")]) == travels


def test_the_first_error_in_rays_account_of_a_death_is_named():
    account = """Worker exits unexpectedly. Worker exits with an exit code None. Traceback (most recent call last):
  File "ray/cloudpickle/cloudpickle.py", line 1313, in dump
    return super().dump(obj)
RecursionError: maximum recursion depth exceeded

The above exception was the direct cause of the following exception:
_pickle.PicklingError: Could not pickle object"""
    assert why_it_died(account) == " Ray's own code raised RecursionError: maximum recursion depth exceeded"
    assert why_it_died("Worker unexpectedly exits with a connection error code 2. End of file.") == ""
