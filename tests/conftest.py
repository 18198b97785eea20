import contextlib
import gc
import os
import signal
from collections import Counter

import psutil
import pytest

pytest.register_assert_rewrite("harness", "stored_work")
# Under nohup the commands would inherit an ignored SIGHUP, and rightly go on ignoring it.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    from harness import Lab

    monkeypatch.chdir(tmp_path)
    yield (lab := Lab(tmp_path))
    for each in [lab, *(Lab(folder) for folder in tmp_path.glob("twin*"))]:
        for process in each.processes():  # left by a failed test
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(params=["raw", "lightning"])
def trainer(request):
    return request.param


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """A test that is marked `any_device` runs twice, and the second time it is marked `gpu`."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("harness.Lab.gpus", 1)
        return "cuda"
    return "cpu"


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("any_device")
    if marker:
        marks = [pytest.mark.gpu]
        if marker.kwargs.get("soak_on_gpu"):
            marks.append(pytest.mark.soak)
        metafunc.parametrize("device", ["cpu", pytest.param("gpu", marks=marks)], indirect=True)


@pytest.fixture(scope="module")
def head():
    from ray_cluster import Cluster

    yield (cluster := Cluster())
    cluster.close()


@pytest.fixture
def cluster(head):
    yield head
    for node in list(head.nodes):
        head.remove(node)


@pytest.fixture(scope="module")
def s3_server():
    import machines

    machine = machines.Machine("unused")
    try:
        yield machines.start_s3(machine)
    finally:
        machine.close()


def pytest_itemcollected(item):
    for marker in item.iter_markers("soak_with"):
        if marker.kwargs.items() <= item.callspec.params.items():
            item.add_marker("soak")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Long files go first, so that no core idles at the end. Those that start Ray have few tests, but slow ones."""
    on_ray = Counter(item.path for item in items if item.get_closest_marker("ray"))
    tests = Counter(item.path for item in items)
    items.sort(key=lambda item: (-on_ray[item.path], -tests[item.path], item.path))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that torch, Lightning and Ray have made


def pytest_runtest_setup(item):
    import torch

    if markers := list(item.iter_markers("gpu")):
        needed = max(each.kwargs.get("count", 1) for each in markers)
        if torch.cuda.device_count() < needed:
            (pytest.fail if os.environ.get("RUNNER_TEST_SKIP_NOTHING") else pytest.skip)(f"needs {needed} GPU(s)")
    if item.get_closest_marker("emulated") and "EMULATED_GPUS" not in os.environ:
        pytest.skip("needs the emulated GPU")


@pytest.fixture(scope="module")
def browser():
    import machines
    from playwright.sync_api import sync_playwright

    path = machines.program("chromium")
    quiet = [f"--disable-{each}" for each in ("gpu", "quic", "background-networking", "component-update", "sync")]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*quiet, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )
