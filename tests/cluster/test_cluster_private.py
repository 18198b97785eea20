"""Each reach of runner/cluster/private/, against the Ray that is installed.

None starts Ray, so where a reach needs a running one, this looks for its name in Ray's source.
"""

import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2.api.exceptions import ControllerError

from runner.cluster.private import auto_start, gcs, jobs, node, processes, startup, train, variables

RAY = Path(ray.__file__).parent
TRAIN = "train/v2/_internal/constants.py"
READERS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "_private/ray_constants.py",
    "RAY_USAGE_STATS_ENABLED": "_common/usage/usage_constants.py",
    "RAY_AUTH_TOKEN": "autoscaler/_private/auth_token.py",
    "RAY_CHDIR_TO_TRIAL_DIR": "train/constants.py",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "_private/ray_constants.py",
    "TUNE_MAX_PENDING_TRIALS_PG": "tune/execution/tune_controller.py",
    "RAY_TRAIN_COUNT_PREEMPTION_AS_FAILURE": "train/constants.py",
    "RAY_AIR_NEW_OUTPUT": "tune/experimental/output.py",
    "TUNE_DISABLE_SIGINT_HANDLER": "tune/tune.py",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "tune/utils/callback.py",
}


@functools.cache
def source(file):
    return (RAY / file).read_text()


@pytest.mark.parametrize(
    "name", [*variables.EMBEDDED, *variables.NO_UV_ENVIRONMENT, *variables.FOR_A_SWEEP, *variables.for_a_driver(1, 1)]
)
def test_ray_reads_each_variable(name):
    assert name in source(READERS.get(name, TRAIN)), f"Ray no longer reads {name}: see private/variables.py"


@pytest.mark.parametrize(
    ("ours", "file", "text"),
    [
        ("startup", "_private/worker.py", '"_temp_dir"'),
        ("startup", "_private/worker.py", "_global_node.kill_all_processes("),
        ("startup", "_private/node.py", "allow_graceful"),
        ("startup", "_private/node.py", "def get_session_dir_path("),
        ("startup", "_private/node.py", "services.start_api_server("),
        ("startup", "_private/parameter.py", "setup_worker_path"),
        ("gcs", "_private/state.py", "def get_draining_nodes("),
        ("gcs", "_private/state.py", "def _connect_and_get_accessor("),
        ("gcs", "_private/state.py", ".get_placement_group_table()"),
        ("fork_client", "_private/workers/setup_worker.py", '"--serialized-runtime-env-context"'),
        ("fork_client", "_private/workers/setup_worker.py", '"--language"'),
        ("fork_client", "_private/services.py", "--temp-dir="),
        ("fork_client", "_private/runtime_env/context.py", "self.env_vars"),
        ("fork_client", "_private/runtime_env/context.py", "self.py_executable"),
        ("node", "_private/services.py", "--python_worker_command={subprocess.list2cmdline("),
        ("node", "_private/services.py", "--raylet-name="),
        ("node", "job_config.py", "pb.py_driver_sys_path"),
        ("node", "_private/runtime_env/context.py", 'args=["bash", "-c", " ".join(cmd)]'),
        ("node", "_private/runtime_env/context.py", '["exec", self.py_executable]'),
        ("node", "_private/ray_constants.py", '"RAY_JOB_ID"'),
        ("node", "_private/ray_constants.py", '"RAY_RAYLET_PID"'),
        ("node", "dashboard/modules/job/utils.py", "skip_is_running_tasks_field="),
        ("startup", "_private/services.py", '"--num_prestart_python_workers={}"'),
        ("startup", "_private/services.py", '"--dashboard_agent_command={}"'),
        ("startup", "_private/services.py", '"--session_dir={session_dir}"'),
        ("startup", "_private/services.py", '"--node_id={node_id}"'),
        ("startup", "_private/node.py", "ray._private.services.get_node("),
        ("gcs", "experimental/internal_kv.py", "def _internal_kv_put("),
        ("gcs", "experimental/internal_kv.py", "def _internal_kv_get("),
        ("gcs", "experimental/internal_kv.py", "def _internal_kv_del("),
        ("auto_start", "_private/auto_init_hook.py", "        auto_init_ray()\n        return fn("),
        ("data", "data/_internal/iterator/stream_split_iterator.py", "self._coord_actor = coord_actor"),
        ("data", "data/_internal/iterator/stream_split_iterator.py", "self._base_dataset = dataset"),
        ("data", "data/_internal/iterator/stream_split_iterator.py", "def shutdown_executor(self)"),
        ("data", "data/_internal/random_config.py", "execution_idx=data_context._execution_idx"),
        ("data", "data/_internal/util.py", "avail_cpus or _estimate_avail_cpus(placement_group)"),
        ("data", "data/_internal/logging.py", '"ray._private.log.PlainRayHandler"'),
        ("data", "cloudpickle/cloudpickle.py", "return not _is_registered_pickle_by_value(module)"),
        ("data", "_private/worker.py", "def should_capture_child_tasks_in_placement_group(self)"),
        ("processes", "_private/services.py", '"monitor.py"'),
        ("processes", "_private/services.py", "--autoscaling-config="),
        ("processes", "_private/services.py", "--gcs-address="),
        ("jobs", "dashboard/modules/dashboard_sdk.py", "def _do_request("),
        ("jobs", "dashboard/modules/dashboard_sdk.py", "status code {r.status_code}"),
        ("jobs", "dashboard/modules/job/job_supervisor.py", "last available logs"),
        ("train", "train/v2/_internal/execution/controller/state.py", "class ResizingState("),
        ("train", "train/v2/_internal/execution/worker_group/state.py", "placement_group_handle"),
        ("train", "train/v2/_internal/callbacks/datasets.py", '"dataset_shard_provider"'),
    ],
)
def test_rays_source_has_what_we_rely_on(ours, file, text):
    assert text in source(file), f"Ray's {file} no longer has {text}: see private/{ours}.py"


def test_no_other_module_of_ray_holds_the_hook_that_starts_it():
    files = [file.relative_to(RAY.parent) for file in RAY.rglob("*.py") if b"auto_init_ray" in file.read_bytes()]
    assert {".".join(file.with_suffix("").parts) for file in files} == set(auto_start.HOLDERS)


def test_each_patched_name_exists():
    with startup.starting_on_loopback(), startup.starting_workers_with(processes.FORK_CLIENT), startup.as_a_guest():
        pass  # a patch of a name that has gone raises an AttributeError with that name
    with startup._starting_nothing_idle(), startup._looking_often():
        pass


def test_rays_own_agent_stores_no_port_beside_those_that_we_store_for_it():
    stored = re.findall(r"persist_port\(\s*self.session_dir,\s*self.node_id,\s*(\w+)", source("dashboard/agent.py"))
    assert {getattr(ray._raylet, name) for name in stored} == set(startup._AGENTS_PORTS), "see private/startup.py"


def test_the_gcs_has_what_we_ask_it_for():
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME

    assert gcs.HEAD == HEAD_NODE_RESOURCE_NAME
    assert {"get_all_node_info", "drain_node"} <= set(dir(ray._raylet.InnerGcsClient))  # which GcsClient wraps
    assert gcs.autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
    fields = set(gcs.gcs_pb2.PlacementGroupTableData.DESCRIPTOR.fields_by_name)
    assert {"creator_actor_dead", "creator_actor_id", "creator_job_id", "is_detached", "state"} <= fields
    assert {"has_token", "get_raw_token"} <= set(dir(jobs._raylet.AuthenticationTokenLoader))


def test_ray_knows_each_field_of_a_runtime_environment_and_sets_our_launcher_after_its_pythons():
    assert {*node.OWN_LAUNCHERS, *node.OWN_PYTHONS} <= ray.runtime_env.RuntimeEnv.known_fields
    plugins = source("_private/runtime_env/agent/runtime_env_agent.py").partition("self._base_plugins")[2]
    assert all(plugins.index(f"_{each}_plugin") < plugins.index("_py_executable_plugin") for each in node.OWN_PYTHONS)


def test_the_raylet_has_its_name_and_its_message():
    binary = Path(ray._private.services.RAYLET_EXECUTABLE)
    assert binary.name == processes.WORKERS_PARENT
    assert subprocess.run(["grep", "-q", "running low on memory", binary]).returncode == 0, "see why_it_died"


@pytest.mark.parametrize("ours", [train.Trainer, train.ControllerHooks, train._NoDatasets])
def test_each_method_that_we_override_is_ray_trains(ours):
    own = {"fit_watched", "_await", "_leave_when_abandoned"}
    overrides = {name for name, member in vars(ours).items() if inspect.isfunction(member)} - own
    assert {name for name in overrides if not any(hasattr(base, name) for base in ours.__bases__)} == set()


def test_ray_trains_errors_give_their_causes():
    cause = ValueError("the cause")
    assert train.cause_of(ControllerError(cause)) is cause
    assert train.death_of(WorkerHealthCheckFailedError("gone", cause)) == "the cause"
    assert train.death_of(cause) is None


def test_the_bare_scripts_import_neither_ray_nor_the_runner():
    from runner.cluster.embedded import cleanup

    code = (
        f"import runpy, sys; runpy.run_path({str(processes.FORK_CLIENT)!r}); runpy.run_path({cleanup.__file__!r}); "
        "print({'ray', 'runner'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"


def test_a_worker_group_reserves_through_the_method_that_a_borrowed_reservation_replaces():
    assert "pg_handle = self._create_placement_group(" in inspect.getsource(train.WorkerGroup._start_impl)
    assert train._Borrowed("a reservation").placement_group == "a reservation"
