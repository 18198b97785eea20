"""The service's jobs, from a notebook's first call to its download, and through faults."""

import os
import secrets
import signal
import uuid

import machines
import pages
import psutil
import pytest
import safetensors.torch
import sweeps
from harness import LAB, assert_same_run, wait_for
from pages import expect
from service import Service, cells, packed

import runner

pytestmark = pytest.mark.slow


@pytest.fixture
def service(lab):
    return Service(lab)


def paused(lab):
    wait_for(lambda: (lab.folder / "paused").exists() and (lab.folder / "paused").read_text())
    return int((lab.folder / "paused").read_text())


def test_a_notebook_trains_evaluates_exports_and_downloads(lab, service):
    api, chosen = service.start().client(), str(uuid.uuid4())
    train, more, val = (
        api.dataset(cells(lab.folder)),
        api.dataset(cells(lab.folder)),
        api.dataset(cells(lab.folder, "coco"), "coco"),
    )
    (convert,) = api.post(f"dataset/{train}", "convert")
    assert "no effect" in api.ended(convert)["result"]["detailed_status"]["message"]
    model = api.model("ssd", id=chosen, name="cells", encode_key=None)
    (ptm,) = [
        each["id"] for each in api.ok("GET", "model") if "pretrained_object_detection:resnet18" in each["ngc_path"]
    ]
    changed = api.ok(
        "PATCH", model, {"train_datasets": [train, more], "eval_dataset": val, "inference_dataset": val, "ptm": ptm}
    )
    assert (changed["id"], changed["ptm"], changed["name"]) == (chosen, [ptm], "cells")

    spec = api.ok("GET", f"{model}/specs/train/schema")["default"]
    spec["training_config"] |= {"num_epochs": 2, "batch_size_per_gpu": 5, "checkpoint_interval": 1, "enable_qat": True}
    spec["training_config"]["visualizer"] = {
        "enabled": True,
        "clearml_config": {"project": "p", "task": "t", "tags": ["a"]},
    }
    spec["eval_config"] |= {"validation_period_during_training": 1, "matching_iou_threshold": 0.7}
    assert api.ok("POST", f"{model}/specs/train", spec) == spec == api.ok("GET", f"{model}/specs/train")
    jobs = api.post(model, "train", "evaluate", "prune", "export", "inference", parent=convert.rpartition("/")[2])
    assert "uses this data set" in api.refused("POST", f"dataset/{val}/upload", files={"file": cells(lab.folder)})
    wait_for(lambda: "Waiting for its parent, the train job" in api.message(jobs[1]))
    trained, evaluated, pruned, *_ = (api.ended(job)["result"] for job in jobs)

    assert (trained["epoch"], trained["max_epoch"], trained["eta"]) == (2, 2, "0:00:00")
    assert (
        "no effect here: training_config.enable_qat, eval_config.matching_iou" in trained["detailed_status"]["message"]
    )
    assert "'prune' has no effect" in pruned["detailed_status"]["message"]
    run, (kpi,) = api.run(jobs[0]), trained["kpi"]
    assert run.step == 8 and list(kpi["values"]) == ["1", "2"] and max(kpi["values"].values()) == run.best["value"]
    assert evaluated["kpi"] == [{"metric": "val/map50", "values": {"0": pytest.approx(run.best["value"])}}]
    assert list(run.dir.glob("wandb/*/*.wandb")) and run.config["log"]["wandb"]["group"] == "t"
    names = [job.rpartition("/")[2] for job in jobs]
    assert b"Finished at step 8" in api.files(jobs[0])[f"{names[0]}/logs_from_toolkit.txt"]
    exported, start = (
        safetensors.torch.load(api.files(jobs[3])[f"{names[3]}/model.safetensors"]),
        safetensors.torch.load_file("experiments/detect/start.safetensors"),
    )
    assert exported["net.backbone.conv1.weight"].equal(start["conv1.weight"])
    assert f"{names[4]}/cells0.boxes.jpg" in api.files(jobs[4])

    assert api.ok("GET", model)["jobs"] == names == [each["id"] for each in api.ok("GET", f"{model}/job")]
    assert "uses this data set" in api.refused("DELETE", f"dataset/{train}")
    for path in (jobs[4], model, f"dataset/{train}"):
        api.ok("DELETE", path)
        api.refused("GET", path, status=404)
    assert not run.dir.exists()


def test_cancel_saves_and_resume_is_exact_while_others_wait_their_turn(lab, service):
    api = service.start("--workers=1").client()
    model = api.model(spec={"checkpoint": {"every": "1h"}, "params": {"delay": 0.3}})
    lab.plan("pause until stopped", step=6)
    (job, child), (later,) = api.post(model, "train", "export"), api.post(model, "train")
    paused(lab)
    assert api.message(later) == "Waiting for 1 worker: 1 of 1 are in use."
    assert "has not ended" in api.refused("DELETE", model) and "Running" in api.refused("DELETE", job)
    for each in (later, job):
        assert api.ok("POST", f"{each}/cancel", status=200) == {} and api.ok("GET", each)["status"] == "Error"
    wait_for(lambda: api.message(job) == "Cancelled. It was saved at step 6.")
    assert "did not finish" in api.ended(child, "Error")["result"]["detailed_status"]["message"]
    api.ok("POST", f"{job}/resume", status=200)
    api.ended(child)
    assert_same_run(api.run(job), lab.undisturbed("raw"))
    assert [step for step, _, _ in lab.notes("batch")] == list(range(1, 13))


def test_an_endless_job_on_one_file_is_followed_cancelled_and_never_resumed_on_other_data(lab, service):
    config = lab.folder / "experiments/points/config.yaml"
    config.write_text(config.read_text() + "params: {data: input.txt, delay: 0.05}\n")
    api, first = service.start().client(), packed({"a.txt": b"first"})
    data = api.dataset(packed({"a.txt": b"", "b.txt": b""}), "raw")
    model = api.model(spec={"train": {"length": "1e20steps"}}, train_datasets=[data])
    assert "reads one file, and this data set has 2" in api.refused("POST", f"{model}/job", {"actions": ["train"]})
    api.ok("POST", f"dataset/{data}/upload", files={"file": first})
    (job,) = api.post(model, "train")
    wait_for(lambda: api.ok("GET", job)["result"]["eta"])
    assert api.run(job).config["params"]["data"].endswith("/a.txt")
    api.ok("POST", f"{job}/cancel", status=200)
    wait_for(lambda: "It was saved" in api.message(job))
    api.ok("POST", f"dataset/{data}/upload", files={"file": packed({"a.txt": b"second"})})
    assert "has changed since the train job" in api.refused("POST", f"{job}/resume")
    api.ok("POST", f"dataset/{data}/upload", files={"file": first})
    api.ok("POST", f"{job}/resume", status=200)
    wait_for(lambda: "At step" in api.message(job))
    api.ok("POST", f"{job}/cancel", status=200)
    api.ok("DELETE", job)


def test_a_killed_server_loses_no_job_and_a_killed_job_goes_on(lab, service):
    api = service.start().client()
    lab.plan("pause", step=4)
    job, child = api.post(api.model(), "train", "export")
    worker = paused(lab)
    service.kill()
    service.start()
    wait_for(lambda: "At step 3" in api.message(job))  # with the token of the first server
    assert paused(lab) == worker and api.run(job).summary()["attempts"] == 1
    service.kill()
    os.kill(psutil.Process(worker).ppid(), signal.SIGKILL)  # as when the whole machine goes
    service.start()
    api.ended(child)
    assert_same_run(api.run(job), lab.undisturbed("raw"))


def test_a_stuck_job_shows_its_phase_and_stack_and_a_failed_one_its_cause(lab, service):
    config = lab.folder / "experiments/detect/config.yaml"
    config.write_text(
        config.read_text().replace(str(config.with_name("start.safetensors")), "hf://nobody/nothing/a.pt")
    )
    api = service.start().client()
    lab.plan("pause", step=2)
    lab.plan("bug", step=3)
    (job,), data = api.post(api.model(), "train"), api.dataset(cells(lab.folder))
    ptm = [each["id"] for each in api.ok("GET", "model") if each["public"]]
    (other,) = api.post(api.model("ssd", ptm=ptm, train_datasets=[data], eval_dataset=data), "train")
    api.ended(other, "Error")
    assert "Cannot download hf://nobody/nothing" in api.message(other)
    message = wait_for(lambda: "_pause" in (now := api.message(job)) and now)
    assert "Rank 0 has made no progress for" in message and "in the phase 'step'" in message
    (lab.folder / "paused").unlink()
    api.ended(job, "Error")
    assert "ValueError: a planted bug" in api.message(job)


@pytest.mark.soak
def test_a_stuck_evaluation_shows_its_stack_and_can_be_cancelled(lab, service):
    api = service.start().client()
    api.ended(job := api.post(model := api.model(spec={"train": {"length": "1ep"}}), "train")[0])
    lab.plan("pause", step=4, where="validation")
    (child,) = api.post(model, "evaluate", parent=job.rpartition("/")[2])
    assert "It has been in one call for" in wait_for(lambda: "_pause" in (now := api.message(child)) and now)
    api.ok("POST", f"{child}/cancel", status=200)
    wait_for(lambda: api.message(child) == "Cancelled.")


@pytest.mark.soak
def test_an_evaluation_that_hangs_in_a_loader_process_shows_that_line_and_a_hung_training_is_cancelled(lab, service):
    points = lab.folder / "experiments/points"
    scored = 'DataLoader(Samples(Path("hang").exists()), num_workers=1)'
    (points / "shown.py").write_text((LAB / "shown.py").read_text().replace("(torch.zeros(2, 1),)", scored))
    (points / "config.yaml").write_text((LAB / "shown.yaml").read_text())
    api = service.start().client()
    api.ended(job := api.post(model := api.model(), "train")[0])
    lab.write("hang", "")
    (scoring,), (training,) = api.post(model, "evaluate", parent=job.rpartition("/")[2]), api.post(model, "train")
    for each in (scoring, training):
        message = wait_for(lambda: "the line that hangs" in (now := api.message(each)) and now)
        assert message.splitlines()[1].endswith("in __getitem__")
        api.ok("POST", f"{each}/cancel", status=200)
    wait_for(lambda: "It stopped because it hung: rank 0 made no progress" in api.message(training))


@pytest.mark.ray
@pytest.mark.soak
def test_on_a_cluster_a_job_goes_through_the_job_api_and_survives_the_server(lab, service):
    head = machines.Machine(secrets.token_hex(32))
    try:
        head.start_head(2)
        options = [f"--address={head.dashboard}", f"--env=LAB_FOLDER={lab.folder}"]
        api = service.start(*options, env=(token := {"RAY_AUTH_TOKEN": head.token})).client()
        lab.plan("pause until stopped", step=6)
        job, child = api.post(api.model(spec={"workers": {"count": 2}}), "train", "evaluate")
        paused(lab)
        service.kill()
        service.start(*options, env=token)
        api.ok("POST", f"{job}/cancel", status=200)
        for each in (job, child):
            api.ended(each, "Error")
        for each in (job, child):
            api.ok("POST", f"{each}/resume", status=200)
        api.ended(child)
        assert f"{job.rpartition('/')[2]}-2" in head.run("ray", "job", "list")
        assert_same_run(api.run(job), lab.undisturbed("raw", ranks=2))
        service.kill()
        service.start(*options, "--env=PATH=/usr/bin:/bin", env=token)  # as if the nodes could not run it
        api.ended(broken := api.post(api.model(), "train")[0], "Error")
        assert "lost, 4 times so far. Its log ends: Its Ray job is failed." in api.message(broken)
    finally:
        head.close()


@pytest.mark.ray
def test_the_page_resumes_a_run_and_a_sweep_to_their_ends(lab, browser):
    sweeps.write(lab, space={"params.x": {"grid": [0.5, 0.4]}})
    lab.plan("pause until stopped", step=2, where="trial-0001")
    sweep = lab.start("sweep", "sweep.yaml", "concurrency=1")
    paused(lab)
    wait_for(lambda: runner.RunDir.open("runs/sweep/trial-0001").progress.get("training"))
    pages.stop(sweep)
    lab.plan("pause until stopped", step=6)
    command = lab.start("train", LAB / "raw.yaml", "log.every=1steps")
    paused(lab)
    with pages.Site(lab.folder, browser).page() as page:
        page.show("/run/run")
        expect(page.locator("#reason")).to_contain_text("step 5")
        page.get_by_role("button", name="Stop").click()
        assert command.wait(120) == 143
        for name in ("run", "sweep"):
            page.show(f"/run/{name}")
            expect(page.locator("h1")).to_have_text(name)
            page.get_by_role("button", name="Resume").click()
            expect(page.locator("#state")).to_have_text("finished")
        assert pages.column(page, "Leaderboard", "state") == ["finished"] * 2
    assert_same_run(lab.run, lab.twin().train("raw", "log.every=1steps"))
