"""The runtime environment of the actors that run the user's code, by which a cluster's nodes fork them."""

import os
import shlex
from typing import Any

from runner.cluster.private import node
from runner.cluster.warm import fork_server
from runner.common import hashing
from runner.config import calls, targets
from runner.config.load import Config

RAY_FORKS = {"RUNNER_RAY_FORKS_WORKERS": "1"}  # for a Ray that was started with a fork server, as an embedded one is
# The runner is the one that an unforked worker would find. A node whose runner is missing or older must still start the
# worker, which then says so.
_LAUNCHER = """
import os, sys
try:
    folders = {folders!r}
    sys.path[:0] = folders
    import runner
    del sys.path[:len(folders)]
    from runner.cluster.warm.on_a_node import serve_as_a_fork
    served = serve_as_a_fork({modules!r}, {cpus!r}, folders)
except Exception:
    served = False
if not served:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def to_preload(config: Config, trials: bool) -> list[str]:
    # Building any optimizer imports torch._dynamo, which takes as long as torch itself.
    modules = ["runner.cluster.train", "torch._dynamo", "runner.training.run"]
    modules.append("pydantic.v1")  # Ray imports it in every worker, to pickle its models
    if trials:
        modules.insert(0, "runner.sweeps.actor")
    named = [str(name) for _, name in calls.named(config.settings.params)]
    used = targets.imported_by(config.main, named, config.home, config.folders)
    return modules + [name for name in ("pytorch_lightning", "lightning") if name in used]


def for_actors(config: Config, trials: bool = False) -> dict[str, Any]:
    """Ray adds this to the job's own. A trial's workers inherit the launcher of its actor."""
    import ray

    environment: dict[str, Any] = {"env_vars": hashing.environment()}
    if not fork_server.is_wanted() or RAY_FORKS.items() <= os.environ.items():
        return environment
    inherited = ray.get_runtime_context().runtime_env
    if not any(inherited.get(field) for field in node.OWN_LAUNCHERS):
        python = "python" if any(inherited.get(field) for field in node.OWN_PYTHONS) else node.RAYLETS_PYTHON
        modules = to_preload(config, trials)
        environment["py_executable"] = launcher(python, modules, config.workers.cpus, node.drivers_folders())
    return environment


def launcher(python: str, modules: list[str], cpus: float, folders: list[str]) -> str:
    """A shell command that takes Python's place."""
    return f"{python} -P -c {shlex.quote(_LAUNCHER.format(modules=modules, cpus=cpus, folders=folders))}"
