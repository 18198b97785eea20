"""deploy/rayjob.yaml and its image. No KubeRay operator and no Docker engine runs: see docs/kubernetes.md."""

import json
import os
import re
import shlex
import shutil
import subprocess

import kuberay
import machines
import pathspec
import pytest
import yaml
from harness import ROOT, wait_for

import runner

PLACEHOLDER = "s3://BUCKET/runs?region=REGION"
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


def entrypoint(storage):
    written = kuberay.rayjob()["entrypoint"]
    assert PLACEHOLDER in written
    return written.replace(PLACEHOLDER, storage)


def test_the_submitter_hands_the_whole_entrypoint_to_ray_and_runs_none_of_it(tmp_path):
    """Scripts that note their arguments stand for `ray` and `python`."""
    for name in ("ray", "python"):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@" >>calls\n[ "$2" != status ]\n')
        (tmp_path / name).chmod(0o755)
    storage = "s3://bucket/my runs?region=eu-west-1&scheme=https"
    command = kuberay.submitter(entrypoint(storage), "http://head:8265", "job")
    subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, check=True)
    _, submit, _ = (call.splitlines() for call in (tmp_path / "calls").read_text().split("ray\njob\n")[1:])
    python, _, module, verb, file, *overrides = submit[submit.index("--") + 1 :]
    assert (python, module, verb) == ("python", "runner", "train")
    config = runner.load(ROOT / file, overrides)
    assert (config.storage, config.workers.gpus) == (storage, 1)

    (group,) = kuberay.rayjob()["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert config.workers.most <= group["maxReplicas"] * limits["nvidia.com/gpu"]


def test_each_pod_has_time_to_drain_and_works_where_the_image_has_the_experiment():
    for template in kuberay.pod_templates():
        (container,) = template["spec"]["containers"]
        drain = {each["name"]: each["value"] for each in container["env"]}["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]
        assert int(drain) < template["spec"]["terminationGracePeriodSeconds"]
        assert f" experiments {container['workingDir']}/experiments\n" in DOCKERFILE
        assert "memory" in container["resources"]["limits"]  # it sizes /dev/shm


def test_the_image_gets_all_that_it_copies_and_no_secrets():
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    copied = [word for line in re.findall(r"^COPY (?:--\S+ )?(.*) \S+$", DOCKERFILE, re.M) for word in line.split()]
    assert sorted(copied) == sorted(line[1:] for line in ignored if line.startswith("!"))
    assert all((ROOT / name).exists() for name in copied)
    within = pathspec.GitIgnoreSpec.from_lines(line for line in ignored if "**/" in line)
    assert within.match_file("experiments/digits/.env") and within.match_file("experiments/digits/runs/a/run.json")
    assert all("--constraint" in line for line in DOCKERFILE.splitlines() if line.startswith("RUN pip"))


@pytest.fixture(scope="module")
def network():
    network = machines.Network()
    yield network
    network.close()


@pytest.mark.soak
@pytest.mark.ray
def test_the_entrypoint_trains_in_a_ray_job_and_a_pod_drains_on_sigterm(network, tmp_path):
    """The pods are network namespaces, and the run has workers.gpus=0 added."""
    shutil.copytree(ROOT / "experiments" / "digits", tmp_path / "experiments" / "digits")
    head, worker, bucket = (network.add() for _ in range(3))
    storage = machines.s3(machines.start_s3(bucket), "runs")
    plain = list(head.enter)
    for pod in (head, worker):
        pod.enter += kuberay.as_a_pod(tmp_path)
    head.start_head(0)
    worker.start_ray(f"--address={head.gcs}", "--num-cpus=2")
    head.enter = plain

    # It lacks the experiment, and the bucket's keys.
    words = f"{entrypoint(storage)} workers.gpus=0 train.length=1ep"
    command = kuberay.submitter(words, head.dashboard, "digits-1")
    output = head.run(*command, env=dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "none"))
    assert "Job 'digits-1' succeeded" in output, output
    log = head.run("ray", "job", "logs", "digits-1")
    assert f"Running entrypoint for job digits-1: {shlex.join(shlex.split(words))}\n" in log
    assert "Training on 2 workers" in log and "Finished at step" in log
    run = json.loads(head.run("runner", "show", storage.replace("runs?", "runs/digits?"), "--json"))
    assert (run["state"], run["attempts"]) == ("finished", 1)

    (pod,) = worker.nodes
    pod.terminate()
    wait_for(lambda: pod.poll() is not None, 200)
    assert "received SIGTERM. Draining" in pod.output()


@pytest.fixture(scope="module")
def api(network):
    server = kuberay.ApiServer(network.add())
    server.start()
    return server


@pytest.mark.soak
def test_the_pod_templates_pass_a_strict_dry_run_once_their_service_account_exists(api):
    def complaints(**more):
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod", **each.get("metadata", {})}}
            | {"spec": each["spec"] | more}
            for each in kuberay.pod_templates()
        ]
        return [api.dry_run(json.dumps(pod)) for pod in pods]

    assert all('serviceaccount "runner" not found' in each for each in complaints())
    assert not api.kubectl("create", "serviceaccount", "runner").returncode
    assert complaints() == ["", ""]
    assert all('unknown field "spec.nodeSelectors"' in each for each in complaints(nodeSelectors={}))


@pytest.mark.soak
@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayjobs.yaml")
def test_the_file_passes_a_strict_dry_run_against_kuberays_crd(api):
    created = api.kubectl("create", "--filename", os.environ["KUBERAY_CRD"])
    assert not created.returncode, created.stderr
    wait_for(lambda: not api.kubectl("get", "rayjobs").returncode)
    assert api.dry_run(kuberay.FILE.read_text()) == ""
    misspelt = yaml.safe_load(kuberay.FILE.read_text())
    misspelt["spec"]["backofLimit"] = 2
    assert 'unknown field "spec.backofLimit"' in api.dry_run(json.dumps(misspelt))
