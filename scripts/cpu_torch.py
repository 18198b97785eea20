"""Install torch's CPU build where there is no GPU, since PyPI's is a CUDA build that takes several GB.

scripts/setup runs this in the new environment, with the pinned version. If it installs nothing, pip chooses.
"""

import ast
import importlib.metadata
import os
import runpy
import subprocess
import sys
from pathlib import Path

PYPI = "https://pypi.org/simple"
PYTORCH_INDEX = "https://download.pytorch.org/whl/cpu"
PATIENCE_SECONDS = 15


def pip(*words: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def has_gpu() -> bool:
    """A card counts even if it is hidden from this shell or has no driver yet, since the environment outlasts that."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    cards = runpy.run_path(str(Path(__file__).parents[1] / "runner/device/installed.py"))
    return cards["present"]() > 0


def is_installed(version: str) -> bool:
    try:
        return importlib.metadata.version("torch").partition("+")[0] == version
    except importlib.metadata.PackageNotFoundError:
        return False


def install(build: str, *options: str) -> bool:
    """Its dependencies come later, at their pinned versions."""
    return pip("install", "--no-deps", *options, f"torch=={build}").returncode == 0


def has_own_index() -> bool:
    """Whether pip's settings replace PyPI or turn it off. Whoever set that wants packages from nowhere else."""
    listed = dict(line.split("=", 1) for line in pip("config", "list").stdout.splitlines() if "=" in line)
    settings = {}
    for section in ("global.", "install.", ":env:."):  # the later one wins
        for key, value in listed.items():
            if key.startswith(section):
                settings[key.removeprefix(section)] = ast.literal_eval(value)
    is_off = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
    return is_off or settings.get("index-url", PYPI).rstrip("/") != PYPI


def offers(index: str, build: str) -> bool:
    """Asked first and with a deadline, because an install waits for minutes behind a firewall that drops packets."""
    try:
        answer = pip("index", "versions", "torch", "--index-url", index, "--retries", "0", timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return build in answer.stdout.replace(",", " ").split()


def install_cpu_build(version: str) -> str:
    """Returns what to tell the user."""
    build = f"{version}+cpu"
    if install(build, "--no-index") or install(build):
        return f"Took torch {build}, which pip had on offer."

    index = os.environ.get("TORCH_CPU_INDEX")
    if not index and has_own_index():
        cause = "pip is set to use only your own sources, and they have no CPU build"
    else:
        index = index or PYTORCH_INDEX
        if offers(index, build) and install(build, "--index-url", index):
            return f"Took torch {build} from an index of CPU builds."
        cause = "the index of CPU builds does not answer, or does not have this one"
    return (
        f"Cannot get torch {build}: {cause}. Taking pip's usual build instead, which works too but takes several GB.\n"
        f"To avoid that, press Ctrl-C, and set TORCH_CPU_INDEX to {PYTORCH_INDEX} or to a mirror that you can reach."
    )


def main(version: str) -> None:
    if sys.platform != "linux" or os.environ.get("TORCH_BUILD") == "cuda" or is_installed(version) or has_gpu():
        return
    print("This machine has no GPU, so torch's CPU build will do. TORCH_BUILD=cuda overrides that.", file=sys.stderr)
    print(install_cpu_build(version), file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1])
