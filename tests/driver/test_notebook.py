"""Real Jupyter kernels, which are reached through sockets in the test's folder."""

import ast
import contextlib
import re
import sys
import types

import nbformat
import pytest
from harness import ROOT, assert_same_run, wait_for
from jupyter_client import KernelManager
from nbclient import NotebookClient

import runner

EXAMPLE = ROOT / "experiments/notebook/spirals.ipynb"
CELL = """
import os, pathlib, time, torch, runner
KINDS = {"a", "b", "c"}
x = torch.arange(64.0).view(32, 2) / 64
def main(run, cfg):
    net = torch.nn.Linear(2, len(KINDS))
    opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    run.keep(net=net, opt=opt)
    for (batch,) in run.batches((x,)):
        run.update(opt, lambda b: net(b).square().mean(), batch)
        if os.path.exists("slow"):
            pathlib.Path("training").touch()
            time.sleep(0.2)
SETTINGS = {"train": {"length": "400steps", "batch_size": 4}, "workers.gpus": 0, "log.every": "50steps"}
"""


@pytest.fixture(autouse=True)
def own_jupyter(lab, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.folder / "jupyter"))
    monkeypatch.setenv("RUNNER_TEST_LAB", str(lab.folder))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # under which ipykernel leaves the descriptors alone


def manager():
    made = KernelManager(transport="ipc", ip="kernel")
    made.kernel_spec.argv[0] = sys.executable
    return made


@contextlib.contextmanager
def kernel():
    made = manager()
    made.start_kernel()
    client = made.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield made, client
    finally:
        client.stop_channels()
        made.shutdown_kernel(now=True)


def outputs(client, code):
    messages = []
    client.execute_interactive(code, output_hook=messages.append, timeout=200)
    return [each["content"] for each in messages]


def reply_to(client, request):
    """A kernel that was slow to start has been asked several times whether it is ready, and answers each."""
    while True:
        message = client.get_shell_msg(timeout=120)
        if message["parent_header"]["msg_id"] == request:
            return message["content"]


def html_of(cell):
    return [each["data"]["text/html"] for each in cell.outputs if "text/html" in each.get("data", {})]


@pytest.mark.ray
def test_the_example_notebook_runs(lab):
    notebook = nbformat.read(EXAMPLE, 4)
    cells = [each for each in notebook.cells if each.cell_type == "code"]
    assert not any(each.outputs for each in cells)
    NotebookClient(notebook, km=manager(), timeout=300).execute(cleanup_kc=True)
    *_, alone, on_two, read_back, swept = cells

    (run,) = (runner.RunDir.open(each.parent) for each in lab.folder.glob("runs/*/run.json"))
    assert (run.state, run.step, run.checkpoints[-1].world_size) == ("finished", 160, 2)
    assert run.best["value"] > 0.9 and read_back.outputs[0].text == f"Accuracy: {run.best['value']:.3f}\n"
    for cell, step in ((alone, 64), (on_two, 160)):
        bar, table = html_of(cell)
        assert 'value="1.000"' in bar and f"step {step}" in bar
        assert run.name in table and "val/acc" in table
    bar, table = html_of(swept)
    assert "3 of 3 trials ended" in bar
    assert re.findall(r">(0\.0*1)</td></tr>", table) == ["0.01", "0.001", "0.0001"]
    printed = "".join(each.get("text", "") for cell in cells for each in cell.outputs)
    (warning,) = re.findall(r"^warning: .*", printed, re.MULTILINE)
    assert "workers: 1 -> 2" in warning


@pytest.mark.slow
def test_an_interrupted_cell_saves_and_continues_in_another_process(lab, monkeypatch, capsys):
    lab.write("slow", "")
    with kernel() as (started, client):
        request = client.execute(f"{CELL}\nrunner.train(main, SETTINGS)", stop_on_error=False)
        wait_for((lab.folder / "training").exists)
        started.interrupt_kernel()
        assert reply_to(client, request)["ename"] == "KeyboardInterrupt"
        (run,) = map(runner.RunDir.open, lab.folder.glob("runs/*"))
        assert run.state == "stopped" and 0 < run.checkpoints[-1].step < 400

        (lab.folder / "slow").unlink()
        quiet = outputs(client, "runner.train(main, SETTINGS | {'name': 'twin'}, quiet=True);")
        assert "progress" not in str(quiet)
        failed = outputs(client, "def bad(run, cfg):\n    return 1 / 0\nrunner.train(bad, SETTINGS)")
    (lines,) = (each["traceback"] for each in failed if "traceback" in each)
    assert "    return 1 / 0" in lines and "runner/" not in "".join(lines)

    # This process stands for a new kernel: it has other addresses, and another order of sets.
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    cell = ast.parse(f"# Its lines have moved.\n\n{CELL}\nrunner.train(main, SETTINGS)")
    for statement in cell.body:  # one at a time, as a kernel compiles them
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), vars(sys.modules["__main__"]))
    assert "changed" not in capsys.readouterr().err
    assert run.summary()["attempts"] == 2
    assert_same_run(run, runner.RunDir.open("runs/twin"))
