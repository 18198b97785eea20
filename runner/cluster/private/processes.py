"""What Ray's processes look like from outside."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil

WORKERS_PARENT = "raylet"  # the name of the process that starts a node's workers and agents
FORK_CLIENT = Path(__file__).with_name("fork_client.py")
_RAISED = re.compile(r"^\s*([\w.]+(?:Error|Exception): .*)$", re.MULTILINE)


def autoscaler_monitors(gcs_address: str) -> Iterator[tuple[psutil.Process, str | None]]:
    """This cluster's monitor, with the cluster file that it was given. It runs on the head, even with no file."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if not any(word.endswith("monitor.py") and "autoscaler" in word for word in words):
            continue
        options = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        if _port(options.get("--gcs-address", "")) == _port(gcs_address):
            yield process, options.get("--autoscaling-config")


def why_it_died(error: str) -> str:
    """A further sentence for our message, from Ray's."""
    if "running low on memory" in error:
        return " Ray ended it because its machine was running out of memory."
    if "Traceback (most recent call last)" in error and (causes := _RAISED.findall(error)):
        return f" Ray's own code raised {causes[0]}"
    return ""


def _port(address: str) -> str:
    return address.rpartition(":")[2]
