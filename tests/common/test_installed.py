"""A library is no part of the user's code, under Debian's name for the folder as under the usual one."""

import importlib
import sys

import pytest

from runner.config import fingerprint
from runner.introspection.change_detection import Snapshot
from runner.lifecycle import tracebacks

LIBRARY = """
SCALE = 2
calls = []

def work(function):
    calls.append(1)
    return function()
"""


@pytest.fixture(params=["site-packages", "dist-packages"])
def library(request, lab, monkeypatch):
    file = lab.write(f"usr/local/{request.param}/a_library.py", LIBRARY)
    monkeypatch.syspath_prepend(file.parent)
    yield importlib.import_module("a_library")
    del sys.modules["a_library"]


def test_its_own_bookkeeping_is_no_change_to_a_step(library):
    work = library.work

    def step():
        return work(int)

    snapshot = Snapshot(step)
    step()
    assert snapshot.change(step) is None


def test_an_error_in_it_is_placed_at_the_users_call(library):
    with pytest.raises(TypeError) as caught:
        library.work(None)
    assert tracebacks.call_site(caught.value).startswith("(at test_installed.py:")


def test_a_functions_checksums_are_those_that_stored_runs_have(library):
    """They choose a function's run, and those of dist-packages have always had its constants."""
    scope = {"__name__": "__main__", "a_library": library}
    exec("def main(run, cfg): return a_library.SCALE", scope)
    checksums = fingerprint.survey({"main": scope["main"]}).checksums
    assert ("a_library.SCALE" in checksums) == ("dist-packages" in library.__file__)
