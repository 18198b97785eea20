"""Starting stock Ray for a peer, with no connection beyond loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent


@contextlib.contextmanager
def environment():
    """A head asks the cloud metadata service where it is, unless its home has a cluster file."""
    with tempfile.TemporaryDirectory(prefix="peer-", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), str(HERE / "work"), os.environ.get("PYTHONPATH")])),
        }
        yield {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"} | variables


def timed(*arguments, env=None, cwd=None):
    """The seconds that a whole Python process takes."""
    started = time.monotonic()
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    if "train.graph is off" in done.stderr:
        sys.exit(f"{' '.join(map(str, arguments))} would not measure what it is meant to:\n{done.stderr[-4000:]}")
    return time.monotonic() - started
