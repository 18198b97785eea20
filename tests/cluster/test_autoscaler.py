"""Ray's real autoscaler, whose nodes are processes on this machine (tests/support/cloud.py)."""

import contextlib
import json
import os
import secrets
import shutil
from pathlib import Path

import machines
import psutil
import pytest
import sweeps
from harness import assert_same_run, wait_for

pytestmark = pytest.mark.ray
HEAD = "f" * 51 + "00000"
EMPTY = ["initialization_commands", "setup_commands", "cluster_synced_files", "rsync_exclude", "rsync_filter"]
EMPTY += [f"{role}_{kind}_commands" for role in ("head", "worker") for kind in ("setup", "start_ray")]
QUOTA = {"Code": "VcpuLimitExceeded", "Message": "Your account's limit for this kind of instance is 0 vCPUs."}
NO_QUOTA = f"Nodes of the type scarce fail to launch: (VcpuLimitExceeded): {QUOTA['Message']}"
SMALL = {"CPU": 1, "object_store_memory": 10**8}
# Left to itself, the autoscaler takes `plain`, which leaves the least unused.
TYPES = {
    "plain": {"resources": SMALL, "labels": {"pool": "main"}, "max_workers": 3},
    "spot": {
        "resources": SMALL | {"memory": 2**30, "scratch": 1},
        "labels": {"ray.io/market-type": "spot"},
        "max_workers": 2,
    },
    "spare": {"resources": SMALL | {"nic": 1}, "labels": {"pool": "spare"}, "max_workers": 2},
    "held": {"resources": SMALL | {"turn": 1}, "node_config": {"held": True}, "max_workers": 3},
    "t4": {"resources": SMALL | {"GPU": 1, "accelerator_type:T4": 1}, "max_workers": 1},
    "a10g": {"resources": SMALL | {"GPU": 1, "accelerator_type:A10G": 1, "nic": 1}, "max_workers": 1},
    "scarce": {"resources": SMALL | {"licence": 1}, "node_config": {"refusal": QUOTA}, "max_workers": 1},
}
SPOT = "workers.labels.ray.io/market-type=spot"
# The command, with shorter pauses between two looks at the cluster's size and between two reminders of a wait.
PROMPT = """
from runner.cli import main
from runner.cluster import train, waiting
train._RESIZE_SECONDS = waiting._REMINDER_SECONDS = 1
main()
"""


@contextlib.contextmanager
def autoscaling(provider_class, version=2, **settings):
    machine, port = machines.Machine(secrets.token_hex(32)), machines.free_port()
    provider = {
        "type": "external",
        "module": f"cloud.{provider_class}",
        "head_node_id": HEAD,
        "gcs_address": f"127.0.0.1:{port}",
        "disable_node_updaters": provider_class == "Cloud",
    } | dict.fromkeys(["use_node_id_as_ip", "disable_launch_config_check", "launch_multiple"], True)
    types = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}} | TYPES
    config = {
        "cluster_name": "test",
        "max_workers": 3,
        "upscaling_speed": 10,
        "idle_timeout_minutes": 0.1,
        "provider": provider,
        "head_node_type": "ray.head.default",
        "available_node_types": {name: {"node_config": {}, "min_workers": 0} | kind for name, kind in types.items()},
    }
    config |= {key: {} for key in ("auth", "docker", "file_mounts")} | {key: [] for key in EMPTY} | settings
    (machine.home / "autoscaling.yaml").write_text(json.dumps(config))
    (own := machine.home / "own").mkdir()
    shutil.copy(Path(machines.__file__).with_name("cloud.py"), own)
    (own / "ssh").write_text('#!/bin/bash\nexec bash -c "${*: -5}" 2>&1\n')  # runs its command here, as on a terminal
    (own / "ssh").chmod(0o755)
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
    }
    variables |= {"RAY_CLOUD_INSTANCE_ID": HEAD, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD}
    variables["PATH"] = f"{own}{os.pathsep}{machine.env['PATH']}"
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(own), machine.env.get("PYTHONPATH")]))
    try:
        option = f"--autoscaling-config={machine.home}/autoscaling.yaml"
        machine.start_head(0, option, port=port, env=variables, jobs=False)
        yield machine
    finally:
        machine.close()


@pytest.fixture(scope="module")
def head():
    with autoscaling("Cloud") as machine:
        yield machine


@pytest.fixture(autouse=True)
def project(lab):
    """Each process that trains notes its node's type, its own id, and what it was forked from."""
    machines.project(
        lab, note='[os.environ.get("RAY_NODE_TYPE_NAME"), os.getpid(), psutil.Process().parent().cmdline()]'
    )


def workers(head):
    return len(head.processes("raylet")) - 1


def start(head, lab, *arguments, prompt=False):
    env = {key: value for key, value in head.env.items() if key.startswith("RAY_")} | {"RAY_ADDRESS": head.gcs}
    lab.write("prompt.py", PROMPT)
    return lab.start_module("prompt" if prompt else "runner", *arguments, env=env)


def write_sweep(lab, **keys):
    sweeps.write(lab, config=lab.folder / "project/bowl", overrides={"train.length": "1ep"}, **keys)


def wait_until_it_says(driver, text, seconds=120):
    wait_for(lambda: text in driver.output() or driver.poll() is not None, seconds)
    assert text in driver.output()
    driver.terminate()
    assert driver.wait(60) == 143, driver.output()


@pytest.mark.parametrize(
    ("trainer", "options", "node_type"),
    [
        # Only two such nodes may be added, and Ray's autoscaler adds none for a request that it cannot meet in full.
        ("raw", f"workers.count=[2,8] {SPOT} workers.memory=1GiB workers.resources.scratch=1", "spot"),
        pytest.param("lightning", "workers.count=2", "plain", marks=pytest.mark.soak),
        pytest.param("lightning", f"workers.count=2 {SPOT}", "spot", marks=pytest.mark.soak),
    ],
)
def test_a_run_takes_the_cluster_up_from_zero_on_its_own_kind_of_node(lab, head, trainer, options, node_type):
    wait_for(lambda: workers(head) == 0, 60)
    driver = start(head, lab, "train", f"project/{trainer}.yaml", *options.split())
    wait_for(lambda: workers(head) == 2 or driver.poll() is not None)
    assert driver.wait(200) == 0, driver.output()
    assert [kind for kind, *_ in lab.notes("node")] == [node_type] * 2
    assert_same_run(lab.run, lab.undisturbed(trainer, ranks=2))


@pytest.mark.soak
@pytest.mark.parametrize("trainer", ["raw", "lightning"])
def test_an_elastic_run_grows_loses_a_node_grows_again_and_ends_with_the_bits_of_one_worker(lab, trainer):
    def trains_on(count):
        assert driver.poll() is None, driver.output()
        begun = driver.output().rpartition("Training on ")[2]
        return begun.startswith(f"{count} worker") and "val/loss 0." in begun

    def admit_a_node():
        (head.home / f"ticket-{secrets.token_hex(4)}").touch()

    options = ["train.virtual_workers=8", "train.batch_size=19", "params.size=950", "train.length=12ep"]
    options.append("validate.every=7steps")
    (lab.folder / "slowly").touch()
    with autoscaling("Cloud") as head:
        elastic = ["workers.count=[1,3]", "workers.resources.turn=1"]
        driver = start(head, lab, "train", f"project/{trainer}.yaml", *options, *elastic, prompt=True)
        for count in (1, 2, 3):
            admit_a_node()
            wait_for(lambda: trains_on(count), 200)
        _, raylet, *_ = sorted(head.processes("raylet"), key=psutil.Process.create_time)  # the first after the head
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: trains_on(2), 200)
        admit_a_node()
        wait_for(lambda: trains_on(3), 200)
        (lab.folder / "slowly").unlink()
        assert driver.wait(300) == 0, driver.output()
    assert "bits will differ" not in driver.output()
    assert_same_run(lab.run, lab.twin().train(trainer, " ".join(options)))


@pytest.mark.soak
@pytest.mark.gpu
def test_an_accelerator_brings_a_node_with_that_model_and_takes_its_gpu(lab, head):
    driver = start(head, lab, "train", "project/raw.yaml", "workers.gpus=auto", "workers.accelerator=A10G")
    assert driver.wait(200) == 0, driver.output()
    assert [kind for kind, *_ in lab.notes("node")] == ["a10g"]
    assert_same_run(lab.run, lab.undisturbed("raw"))


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_trials_keep_to_their_kind_of_node_and_the_cluster_goes_back_to_zero(lab, head, count):
    write_sweep(lab, trials=3, concurrency=1)
    driver = start(head, lab, "sweep", "sweep.yaml", f"workers.count={count}", "workers.labels.pool=in(spare, other)")
    assert driver.wait(200) == 0, driver.output()
    assert sweeps.states(sweeps.stored(lab)) == ["finished"] * 3
    assert {(kind, "serve_a_job" in parent) for kind, _, parent in lab.notes("node")} == {("spare", True)}
    assert len({pid for _, pid, _ in lab.notes("node")}) == (1 if count == 1 else 6)  # a trial's own actor is reused
    wait_for(lambda: workers(head) == 0, 60)


def test_a_worker_that_no_type_holds_is_refused_with_what_the_types_have(lab, head):
    driver = start(head, lab, "train", "project/raw.yaml", "workers.cpus=64", "workers.labels.pool=mian")
    assert driver.wait(60) == 2
    assert "A worker needs 64 CPU and the label pool=mian, but the cluster can add only nodes with" in driver.output()
    assert "1 CPU and the label pool=main" in driver.output()


@pytest.mark.parametrize(
    "command", ["sweep sweep.yaml", pytest.param("train project/raw.yaml", marks=pytest.mark.soak)]
)
def test_a_wait_gives_the_clouds_reason_for_a_failed_launch(lab, head, command):
    write_sweep(lab, trials=2)
    driver = start(head, lab, *command.split(), "workers.resources.licence=1", prompt=True)
    wait_until_it_says(driver, NO_QUOTA)
    assert "can grow" not in driver.output().partition(NO_QUOTA)[0].splitlines()[-2]


@pytest.mark.soak
@pytest.mark.parametrize("version", [1, 2])
def test_a_run_and_a_sweep_give_up_with_the_clouds_reason(lab, version):
    write_sweep(lab, trials=2)
    with autoscaling("Cloud", version) as head:
        options = ["workers.resources.licence=1", "guards.startup=1min"]
        drivers = [
            start(head, lab, *each, *options) for each in (["train", "project/raw.yaml"], ["sweep", "sweep.yaml"])
        ]
        for driver in drivers:
            assert driver.wait(200) == 1
            last = driver.output().partition("Gave up (guards.startup)")[2]
            assert NO_QUOTA in last and "can grow" not in last, driver.output()
    assert NO_QUOTA in lab.run.status["error"]


@pytest.mark.soak
@pytest.mark.parametrize("version", [1, 2])
def test_a_wait_gives_the_output_of_a_failed_setup_command(lab, version):
    write_sweep(lab, trials=2)
    setup = ["echo 'error: no wheel of torch fits this node' >&2; false"]
    with autoscaling("BareCloud", version, worker_setup_commands=setup, auth={"ssh_user": "test"}) as head:
        driver = start(head, lab, "sweep", "sweep.yaml", prompt=True)
        wait_until_it_says(driver, "New nodes fail to set up.")
        assert "error: no wheel of torch fits this node" in driver.output()


@pytest.mark.soak
def test_a_sweep_asks_for_the_whole_cluster_and_gives_back_what_its_last_trial_does_not_need(lab, head):
    wait_for(lambda: workers(head) == 0, 60)
    write_sweep(lab, trials=100)
    lab.plan("pause", step=1, where="trial-0002")
    driver = start(head, lab, "sweep", "sweep.yaml")
    wait_for(lambda: workers(head) == 3 or driver.poll() is not None)
    wait_for(lambda: driver.output().count(" finished at step") == 99 or driver.poll() is not None)
    wait_for(lambda: workers(head) == 1, 60)
    (lab.folder / "paused").unlink()
    assert driver.wait(60) == 0, driver.output()
    assert sweeps.states(sweeps.stored(lab)) == ["finished"] * 100
    wait_for(lambda: workers(head) == 0, 60)
