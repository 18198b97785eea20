"""Builds the emulated GPU for this Python's torch, and prints the folder to put on PYTHONPATH.

Where it cannot be built, it says why and exits with 77.
"""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CANNOT = 77


def obstacle(torch):
    if sys.platform != "linux":
        return "it needs Linux"
    if not shutil.which("g++"):
        return "it needs the compiler g++"
    if (torch / "lib" / "libc10_cuda.so").exists():
        return "it needs a CPU-only build of torch, and this one has CUDA"
    return None


def build(torch, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in HERE.glob("site/*.py"):
        shutil.copy(file, folder)
    sources = b"".join(file.read_bytes() for file in sorted(HERE.glob("native/*")))
    stamp = f"{torch} {importlib.metadata.version('torch')} {hashlib.sha256(sources).hexdigest()}"
    if (folder / "built").exists() and (folder / "built").read_text() == stamp:
        return
    compiler = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
    linker = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib", "-o", folder / "emulator.so"]
    subprocess.run([*compiler, HERE / "native" / "emulator.cpp", *linker], check=True)
    (folder / "built").write_text(stamp)


if __name__ == "__main__":
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if reason := obstacle(torch):
        print(f"The emulated GPU cannot be built: {reason}.", file=sys.stderr)
        sys.exit(CANNOT)
    build(torch, folder := HERE.parents[1] / "build" / "emulated-gpu")
    print(folder.resolve())
