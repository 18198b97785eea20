"""The check of the workers: a real run of one step through Ray Train, on every free GPU."""

import contextlib
import tempfile
from pathlib import Path

from runner.cluster import connection
from runner.common.errors import RunnerError
from runner.config import yaml_file
from runner.config.load import Config, load
from runner.doctor import probe
from runner.doctor.finding import Finding
from runner.driver.train import train
from runner.records.attempts import Attempt
from runner.records.logs import LogReader, with_rank
from runner.storage import Store

_RUN = "run"
_LAST_LINES = 30
_PATIENCE = "90s"  # for workers to start and meet, after which the watchdog says where they are stuck
_NCCL_ADVICE = (
    "For NCCL's own account, run this again with NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=/tmp/nccl-%p.log. If it works "
    "with NCCL_P2P_DISABLE=1, turn off IOMMU or ACS. Between machines, try NCCL_IB_DISABLE=1, and open the firewall."
)


def examine(folder: Store, gpus: int) -> list[Finding]:
    """`gpus` are this machine's. On a cluster its own count, and each worker examines its node."""
    on_cluster = connection.names_cluster()
    about_nodes = []
    try:
        with tempfile.TemporaryDirectory(prefix="runner-doctor-") as home, contextlib.ExitStack() as stack:
            if on_cluster:
                stack.enter_context(connection.connected(_config(Path(home), folder, 0, on_cluster)))
                from runner.cluster import resources
                from runner.doctor import nodes

                about_nodes = nodes.examine()
                gpus = resources.free_gpu_count()
            run = train(_config(Path(home), folder, gpus, on_cluster), quiet=True)
    except RunnerError as error:
        advice = f"\n{_NCCL_ADVICE}" if gpus > 1 and error.exit_status == 1 else ""
        return [*about_nodes, Finding("problem", "workers", f"{error}{last_output(folder.child(_RUN))}{advice}")]
    return about_nodes + _findings(run.store)


def last_output(run: Store) -> str:
    """The run is removed afterwards, and only its log says why a worker died."""
    lines = [with_rank(rank, line) for rank, line in LogReader(Attempt(run, 1).store, notes=True).new_lines()]
    return "\n".join(["\nThe workers' last output:", *lines[-_LAST_LINES:]]) if lines else ""


def _config(home: Path, folder: Store, gpus: int, on_cluster: bool) -> Config:
    count = max(2, gpus)
    settings = {
        "main": f"{probe.__name__}:main",
        "name": _RUN,
        "params": {"examines": on_cluster},
        "train": {"length": "1steps", "batch_size": count},
        "workers": {"count": count, "gpus": gpus / count, "restarts": 0},
        "guards": {"hang": _PATIENCE, "startup": _PATIENCE},
    }
    (home / "doctor.yaml").write_text(yaml_file.dump(settings))
    with contextlib.chdir("/"):  # workers start in the driver's folder, and every node has this one
        return load(home / "doctor.yaml").replace(storage=folder.location)


def _findings(run: Store) -> list[Finding]:
    report = run.get_record(probe.REPORT)
    hardware = Attempt(run, 1).store.get_record("hardware.json")
    assert report and hardware
    nodes = {rank["host"]: [Finding(*each) for each in rank["findings"]] for rank in report["ranks"]}
    findings = [Finding(each.grade, each.topic, f"{host}: {each.text}") for host, own in nodes.items() for each in own]
    if len({own[0] for own in nodes.values() if own}) > 1:
        findings.append(Finding("problem", "versions", "The nodes differ. Install the same versions on all of them."))
    backend = "NCCL" if "nccl" in hardware["backend"] else "gloo"
    text = (
        f"{hardware['workers']} workers on {hardware['device']} summed {probe.MEBIBYTES} MiB by {backend} in "
        f"{report['seconds'] * 1000:.0f} ms, and trained and saved a step. Both results are right."
    )
    return [*findings, Finding("ok", "workers", text)]
