"""Which torch scripts/setup takes. The real pip chooses among tiny wheels, from indexes on loopback."""

import functools
import http.server
import importlib.util
import os
import socket
import threading
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "scripts/cpu_torch.py"
VERSION = "0.0.1"


def write_wheel(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"torch-{version}.dist-info/{name}", text)


class Indexes:
    """Stand-ins for PyPI, which has only the usual build, and for PyTorch's index. Any other folder is served too."""

    def __init__(self, folder):
        self.asked = asked = set()
        write_wheel(folder / "pypi/torch", VERSION)
        write_wheel(folder / "pytorch/torch", f"{VERSION}+cpu")

        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_message(self, *arguments):
                asked.add(self.path.split("/")[1])

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()


@pytest.fixture
def indexes(tmp_path):
    yield (indexes := Indexes(tmp_path))
    indexes.server.shutdown()
    indexes.server.server_close()


@pytest.fixture
def script(tmp_path, monkeypatch, indexes):
    """On a machine with no GPU, and with a pip that has no settings of the user's."""
    spec = importlib.util.spec_from_file_location("cpu_torch", SCRIPT)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.PYPI, script.PYTORCH_INDEX = f"{indexes.url}/pypi", f"{indexes.url}/pytorch"
    script.real_has_gpu, script.has_gpu = script.has_gpu, lambda: False
    for name in list(os.environ):
        if name.startswith(("PIP_", "TORCH_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", script.PYPI)
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "installed"))
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    return script


def installed(tmp_path):
    return [each.stem for each in tmp_path.glob("installed/*.dist-info")]


def test_the_cpu_build_comes_from_pytorchs_index(script, indexes, tmp_path):
    script.main(VERSION)
    assert installed(tmp_path) == [f"torch-{VERSION}+cpu"]
    assert "pytorch" in indexes.asked


def test_no_index_is_asked_where_a_cpu_build_lies_in_find_links(script, indexes, tmp_path, monkeypatch):
    write_wheel(tmp_path / "wheels", f"{VERSION}+cpu")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    script.main(VERSION)
    assert installed(tmp_path) == [f"torch-{VERSION}+cpu"]
    assert indexes.asked == set()


@pytest.mark.parametrize("build", ["+cpu", ""])
def test_a_users_own_index_is_the_only_one_asked(script, indexes, tmp_path, monkeypatch, capsys, build):
    write_wheel(tmp_path / "mirror/torch", VERSION + build)
    monkeypatch.setenv("PIP_INDEX_URL", f"{indexes.url}/mirror")
    script.main(VERSION)
    assert indexes.asked == {"mirror"}
    assert installed(tmp_path) == ([f"torch-{VERSION}+cpu"] if build else [])
    assert ("only your own sources" in capsys.readouterr().err) == (not build)


def test_an_index_that_never_answers_is_given_up(script, tmp_path, monkeypatch, capsys):
    script.PATIENCE_SECONDS = 1
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("TORCH_CPU_INDEX", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("PIP_TIMEOUT", "1000")
        script.main(VERSION)
    assert installed(tmp_path) == []
    assert "does not answer" in capsys.readouterr().err


def test_pip_is_left_to_choose_where_there_is_a_gpu_even_a_hidden_one(script, indexes, tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU-1, 580.1, NVIDIA H100'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script.has_gpu = script.real_has_gpu
    script.main(VERSION)
    assert (installed(tmp_path), indexes.asked) == ([], set())


def test_pip_is_left_to_choose_where_the_user_asks_for_cuda(script, indexes, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_BUILD", "cuda")
    script.main(VERSION)
    assert (installed(tmp_path), indexes.asked) == ([], set())
