"""What runner/common/private.py knows of Ray, multiprocessing and Python's threads, against the installed ones."""

import multiprocessing
import os
import threading
import weakref

import pytest
from ray._private.parameter import RayParams
from ray._private.runtime_env.packaging import get_local_dir_from_uri
from ray._private.runtime_env.working_dir import WorkingDirPlugin

from runner.common import private


def test_the_folder_that_ray_unpacks_a_job_into_is_recognised(tmp_path):
    resources = tmp_path / RayParams().runtime_env_dir_name
    plugin = WorkingDirPlugin(str(resources), None)
    folder = get_local_dir_from_uri("gcs://_ray_pkg_0123.zip", plugin._resources_dir)
    found = private.unpacked_working_dir(str(folder / "experiment/config.yaml"))
    assert found == str(folder), f"Ray now unpacks a working_dir into {folder}"
    assert private.unpacked_working_dir(str(resources / "config.yaml")) is None


def test_a_forked_process_makes_the_call_before_its_own_work(tmp_path):
    def call():
        (tmp_path / "called").touch()

    private.in_each_forked_process(call)
    process = multiprocessing.get_context("fork").Process(target=(tmp_path / "called").unlink)
    process.start()
    process.join()
    assert process.exitcode == 0, "multiprocessing.util.register_after_fork has changed"


@pytest.mark.parametrize("holds", [False, True])
def test_a_threads_values_outlast_a_fork_only_if_they_are_held_and_then_end_with_the_thread(holds):
    local = threading.local()
    both = threading.Barrier(2)
    values = weakref.WeakSet()

    def work():
        held = private.hold_thread_locals() if holds else None
        local.value = threading.Event()
        values.add(local.value)
        both.wait(60)
        both.wait(60)
        del held

    thread = threading.Thread(target=work)
    thread.start()
    both.wait(60)
    if not (child := os.fork()):
        os._exit(len(values))
    in_the_child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    both.wait(60)
    thread.join()
    assert (in_the_child, len(values)) == (int(holds), 0), "Python keeps a thread's values in another way"
