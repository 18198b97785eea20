"""`runner doctor`, and GPUs that torch cannot use. A script stands in for nvidia-smi, and a folder for the PCI bus."""

import ctypes
import importlib.metadata
import os
import re
import subprocess
import sys

import machines
import pytest
import torch
from harness import wait_for

import runner
from runner.device import installed
from runner.doctor import machine, storage, workers
from runner.storage import LocalStore, open_store

TWO_CARDS = "GPU-1, 535.183.01, NVIDIA A100\nGPU-2, 535.183.01, NVIDIA A100\n"
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")


@pytest.fixture
def unusable_gpus(lab, monkeypatch):
    lab.write("bin/nvidia-smi", f"#!/bin/sh\nprintf '{TWO_CARDS}'").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def grades(output):
    """Of each topic."""
    lines = (line for line in output.splitlines() if line.startswith(("ok ", "warning ", "problem ")))
    return {line[9:24].strip(): line[:9].strip() for line in lines}


@pytest.mark.ray
@without_a_gpu
def test_it_names_each_problem_and_still_tries_the_workers(lab, unusable_gpus):
    output = lab.command("doctor", "--storage", lab.write("a file", "") / "runs", status=1)
    found = grades(output)
    assert [found[each] for each in ("versions", "GPUs", "storage", "workers")] == ["ok", "problem", "problem", "ok"]
    assert "This machine has 2, with driver 535.183.01, but torch" in output and "Not a directory" in output
    assert "2 workers on CPU" in output and output.endswith("Problems to mend: 2.\n") and "Traceback" not in output


@pytest.mark.ray
@pytest.mark.gpu(count=2)
def test_it_sums_over_every_gpu_and_leaves_nothing_behind(lab):
    output = lab.command("doctor", "--storage", "new/runs")
    assert f"{torch.cuda.device_count()} workers on {torch.cuda.get_device_name()} summed 32 MiB by NCCL" in output
    assert {grades(output)[each] for each in ("GPUs", "storage", "workers")} == {"ok"}
    assert [each.name for each in lab.folder.iterdir() if not each.name.startswith("output")] == []


@without_a_gpu
def test_a_run_does_not_pass_over_a_gpu_in_silence(lab, unusable_gpus, capsys, monkeypatch):
    with pytest.raises(runner.ConfigError, match=r"This machine has one, but torch .* Set workers\.gpus=auto or 0"):
        lab.twin("twin1").train("raw", "workers.gpus=1")
    lab.train("raw", "workers.gpus=auto train.length=1steps")
    assert capsys.readouterr().err.count("This machine has a GPU, but the run is on its CPU: torch") == 1
    lab.twin().train("raw", "workers.gpus=0 train.length=1steps")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lab.twin("twin2").train("raw", "workers.gpus=auto train.length=1steps")
    assert "GPU" not in capsys.readouterr().err


@without_a_gpu
def test_a_card_with_no_driver_is_found_on_the_bus(lab, monkeypatch):
    devices = {"card": ("0x10de", "0x030200"), "its audio": ("0x10de", "0x040300"), "other": ("0x8086", "0x030000")}
    for name, (vendor, kind) in devices.items():
        lab.write(f"bus/{name}/vendor", f"{vendor}\n"), lab.write(f"bus/{name}/class", f"{kind}\n")
    monkeypatch.setattr(installed, "PCI_DEVICES", lab.folder / "bus")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    finding = machine.cards()
    assert finding.grade == "problem" and "has 1, with no driver that nvidia-smi can reach" in finding.text


@pytest.mark.parametrize(("size", "line"), [("64m", "warning .* only 64 MiB free"), ("4k", "problem .* No space left")])
def test_dockers_small_shared_memory_is_named(size, line):
    code = "from runner.doctor import machine; print(machine.shared_memory())"
    mounted = ["sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "sh"]
    command = [machines.program("unshare", root=True), "--mount", *mounted, sys.executable, "-c", code]
    output = subprocess.check_output(command, text=True)
    assert re.match(line, output) and "--shm-size" in output


def test_a_package_that_has_left_the_runners_range_is_named(monkeypatch):
    assert machine.requirements() == []
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.9.0" if name == "ray" else version(name))
    (finding,) = machine.requirements()
    assert finding.grade == "warning" and "ray is 2.9.0" in finding.text and "pip install 'ray[" in finding.text


def test_a_storage_that_cannot_delete_is_a_problem_and_the_users_files_stay(lab, monkeypatch):
    kept = lab.write("runs/mine/file", "mine")
    with storage.scratch(open_store("runs")) as folder, monkeypatch.context() as patch:
        assert storage.examine(folder).grade == "ok"
        patch.setattr(LocalStore, "delete", lambda *_: None)  # root may delete anything
        assert "Cannot delete" in storage.examine(folder).text
    assert list(lab.folder.rglob("*")) == [lab.folder / "runs", kept.parent, kept]


def crashes(run, cfg):
    ctypes.string_at(0)


@pytest.mark.slow
def test_a_dead_workers_last_output_is_shown(lab):
    with pytest.raises(runner.RunFailed):
        lab.train(crashes, "workers.restarts=0", fork=True)
    shown = wait_for(lambda: workers.last_output(lab.run.store))
    assert "Segmentation fault" in shown and "in crashes" in shown
