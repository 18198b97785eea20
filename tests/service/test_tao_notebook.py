"""The calls of TAO 5.0's detection notebook, in its order and over TLS, with AutoML off and on."""

import json
import os
import re
import shutil
import signal

import pytest
import safetensors.torch
import sweeps
from harness import Lab, assert_same_run, column, wait_for, weights
from service import Service, cells

import runner
from runner.common.nested import dotted, leaves
from runner.service.tao import ssd

pytestmark = pytest.mark.slow
STATS = [
    "Estimated time for automl completion",
    "Current experiment number",
    "Number of epochs yet to start",
    "Time per epoch in seconds",
]
ALGORITHMS = {
    "Bayesian": {"automl_max_recommendations": 2},
    "HyperBand": {"automl_R": 4, "automl_nu": 2, "automl_delete_intermediate_ckpt": False, "metric": "loss"},
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(Lab(tmp_path_factory.mktemp("notebook")))
    config = service.lab.folder / "experiments/detect/config.yaml"
    config.write_text(config.read_text() + "log: {every: 1steps}\n")
    yield service.start()
    service.close()
    shutil.rmtree(service.lab.folder)  # each checkpoint has over 100 MB


def default_spec(api, owner, action):
    return api.ok("GET", f"{owner}/specs/{action}/schema")["default"]


def converted_datasets(api):
    archive = cells(api.service.lab.folder)
    train, val, test = api.dataset(archive), api.dataset(archive), api.dataset(archive, "raw")
    api.ok("PATCH", f"dataset/{train}", {"name": "Training", "description": "Cells"})
    listed = [[each[key] for key in ("id", "type", "format", "name")] for each in api.ok("GET", "dataset")]
    assert [train, "object_detection", "kitti", "Training"] in listed
    for owner in (f"dataset/{train}", f"dataset/{val}"):
        spec = default_spec(api, owner, "convert_and_index")
        spec["kitti_config"]["image_extension"] = ".jpg"
        spec["target_class_mapping"] = [{"key": "cell", "value": "cell"}]
        assert api.ok("POST", f"{owner}/specs/convert_and_index", spec) == spec
        (job,) = api.post(owner, "convert_and_index")
        assert "target_class_mapping" in api.ended(job)["result"]["detailed_status"]["message"]
    return {"train_datasets": [train], "eval_dataset": val, "inference_dataset": test, "calibration_dataset": train}


def prepared_model(api, algorithm=None, epochs=2, **fields):
    datasets = converted_datasets(api)
    model = api.model("ssd", encryption_key="a-key")
    assert api.ok("PATCH", model, datasets)["encryption_key"] == "a-key"
    (ptm,) = [each for each in api.ok("GET", "model") if each["network_arch"] == "ssd" and "encryption_key" not in each]
    assert {"name", "version", "additional_id_info"} <= ptm.keys()
    assert ptm["ngc_path"].endswith("pretrained_object_detection:resnet18")
    api.ok("PATCH", model, {"ptm": [ptm["id"]]})
    if algorithm:
        assert len(api.ok("GET", f"{model}/specs/train/schema")["automl_default_parameters"]) == 5
        automl = {"automl_enabled": True, "automl_algorithm": algorithm, "epoch_multiplier": 1, "metric": "kpi"}
        automl |= {"automl_add_hyperparameters": "[]", "automl_remove_hyperparameters": "[]"} | fields
        assert automl.items() <= api.ok("PATCH", model, automl).items()
    spec = default_spec(api, model, "train")
    spec["training_config"] |= {"num_epochs": epochs, "batch_size_per_gpu": 5}
    spec["gpus"] = 1
    api.ok("POST", f"{model}/specs/train", spec)
    return model


def later_actions(api, model, train, *, whole):
    """The last job of each chain. Unless `whole`, the second evaluation and the second inference are left out."""
    for action in ("evaluate", "prune", "retrain", "export", "gen_trt_engine", "inference"):
        spec = default_spec(api, model, action)
        if action == "retrain":
            spec["training_config"]["num_epochs"] = 10
        if action == "gen_trt_engine":
            spec["data_type"] = "int8"
        api.ok("POST", f"{model}/specs/{action}", spec)
    chains = [["evaluate"], ["prune", "retrain"], ["export", "gen_trt_engine"], ["inference"]]
    if whole:
        chains[1].append("evaluate")
        chains[2].append("inference")
    jobs = [api.post(model, *chain, parent=train.rpartition("/")[2]) for chain in chains]
    return [(job, api.ended(job)) for chain in jobs for job in chain]


def assert_they_use(api, run, jobs):
    best = weights(run, [each.step for each in run.checkpoints].index(run.best["step"]))
    for job, shown in jobs:
        if shown["action"] == "evaluate":
            score = column(run, "val/map50")[run.best["step"]]
            assert shown["result"]["kpi"] == [{"metric": "val/map50", "values": {"0": pytest.approx(score)}}]
        elif shown["action"] == "export":
            exported = safetensors.torch.load_file(api.download(job) / "model.safetensors")
            assert exported["net.heads.0.weight"].equal(best["net.heads.0.weight"])
        elif shown["action"] == "inference":
            assert len(list(api.download(job).rglob("*.jpg"))) == 10


def stats(result):
    return {each["metric"]: each["value"] for each in result["stats"]}


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["training", "whole"])
def test_without_automl_it_downloads_a_model(service, whole):
    api = service.client()
    model = prepared_model(api)
    (job,) = api.post(model, "train")
    result = api.ended(job)["result"]
    assert "no effect" not in result["detailed_status"]["message"] and "stats" not in result
    run = runner.RunDir.open(api.download(job) / "run")
    assert result["kpi"] == [{"metric": "val/map50", "values": {"2": run.best["value"]}}]
    assert run.config["params"]["schedule"] == {"min_lr": 5e-5, "soft_start": 0.15, "annealing": 0.8}
    assert column(run, "lr")[1] == pytest.approx(5e-5) and column(run, "penalty")[4] > 0
    if whole:
        assert_they_use(api, run, later_actions(api, model, job, whole=True))


@pytest.mark.ray
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.soak_with(algorithm="HyperBand")
def test_with_automl_it_downloads_the_best_model_and_later_actions_use_it(service, algorithm):
    api = service.client()
    is_hyperband = algorithm == "HyperBand"
    model = prepared_model(api, algorithm, **ALGORITHMS[algorithm])
    (job,) = api.post(model, "train")
    first = api.ok("GET", job)
    assert (first["action"], first["result"]["automl_result"], list(stats(first["result"]))) == ("train", [], STATS)
    planned = 14 if is_hyperband else 4  # 4 x 1 + 2 x 1 + 1 x 2, and 2 x 2 + 1 x 2
    assert stats(first["result"])["Number of epochs yet to start"] == str(planned)
    result = api.ended(job)["result"]

    folder = api.download(job)
    listed = json.loads((folder / "best_model/controller.json").read_text())
    assert listed == json.loads((folder / "controller.json").read_text())
    assert [(each["id"], each["status"]) for each in listed] == [(at, "success") for at in range(len(listed))]
    runs = [runner.RunDir.open(folder / f"experiment_{each['id']}") for each in listed]
    assert sorted(run.step // 2 for run in runs) == ([1, 1, 2, 2, 4, 4] if is_hyperband else [2, 2])
    for each, run in zip(listed, runs, strict=True):
        params = run.config["params"]
        schedule = [params["schedule"][key] for key in ("min_lr", "soft_start")]
        used = [*schedule, params["regularizer"]["type"], params["regularizer"]["weight"], params["crop"]["min_scale"]]
        assert each["specs"] == dict(zip(ssd.SEARCHED, used, strict=True))
        if is_hyperband:  # whose metric is the loss, which is logged at each validation
            assert list(column(run, "loss")) == list(column(run, "val/map50"))
        else:
            assert column(run, "lr")[1] == pytest.approx(each["specs"][ssd.MIN_RATE])
        assert (each["result"], each["best_epoch_number"]) == (run.best["value"], run.best["step"] // 2)
    winner = (min if is_hyperband else max)(listed, key=lambda each: each["result"])
    name = "best_loss" if is_hyperband else "best_mean average precision"
    assert result["automl_result"] == [{"metric": name, "value": winner["result"]}]
    assert [stats(result)[key] for key in STATS[:3]] == ["0.00 minutes", str(len(listed)), "0"]
    assert float(stats(result)[STATS[3]]) > 0 and result["epoch"] == result["max_epoch"] == planned
    with_weights = [each["id"] for each, run in zip(listed, runs, strict=True) if run.checkpoints]
    assert with_weights == (list(range(6)) if is_hyperband else [winner["id"]])
    assert runner.SweepDir.open(api.place(job)).best["point"] == winner["id"]

    best = runner.RunDir.open(folder / "best_model")
    spec = json.loads((folder / f"best_model/recommendation_{winner['id']}.json").read_text())
    assert best.config == runs[winner["id"]].config
    assert winner["specs"].items() <= {dotted(key): value for key, value in leaves(spec)}.items()
    assert_they_use(api, best, later_actions(api, model, job, whole=is_hyperband))


@pytest.mark.ray
@pytest.mark.soak
def test_the_recommended_spec_trains_the_best_model_again(service):
    api = service.client()
    added = str([ssd.BATCH_SIZE, ssd.MAX_RATE, ssd.ANNEALING])
    model = prepared_model(api, "Bayesian", automl_max_recommendations=2, automl_add_hyperparameters=added)
    (search,) = api.post(model, "train")
    api.ended(search)
    best = api.download(search) / "best_model"
    (file,) = best.glob("recommendation_*.json")
    api.ok("POST", f"{model}/specs/train", json.loads(file.read_text()))
    job, _ = api.post(model, "train", "prune")
    assert "This is not AutoML" in api.ended(job)["result"]["detailed_status"]["message"]
    assert_same_run(api.run(job), runner.RunDir.open(best))


@pytest.mark.ray
@pytest.mark.soak
def test_a_search_that_fails_says_why_and_a_resume_tries_its_experiments_again(service):
    api = service.client()
    (misnamed,) = api.post(prepared_model(api, "Bayesian", metric="val/map5"), "train")
    api.ended(misnamed, "Error")
    assert "never logged. Did you mean 'val/map50'?" in api.message(misnamed)

    start = service.lab.folder / "experiments/detect/start.safetensors"
    model = prepared_model(api, "HyperBand", automl_R=2, automl_nu=2)
    sound = start.read_bytes()
    start.write_bytes(b"damaged")
    (job,) = api.post(model, "train")
    api.ended(job, "Error")
    start.write_bytes(sound)
    assert "start.safetensors" in api.message(job)
    folder = api.download(job)
    assert [each["status"] for each in json.loads((folder / "controller.json").read_text())] == ["failure"] * 2
    assert not (folder / "best_model").exists()
    api.ok("POST", f"{job}/resume", status=200)
    api.ended(job)
    assert sorted(sweeps.states(runner.SweepDir.open(api.place(job)))) == ["finished", "pruned"]


def with_gates(service):
    """A trial waits after its first step for as long as there is a file `hold-NAME`."""
    file = service.lab.folder / "experiments/detect/train.py"
    gate = "while run.step == 1 and os.path.exists(f'hold-{run.dir.name}'):\n            time.sleep(0.05)\n        "
    file.write_text("import os, time\n" + file.read_text().replace("run.update(", gate + "run.update("))
    return service


def job_process(api, job):
    (claim,) = (api.place(job).parent / "claims").glob("*.json")
    return json.loads(claim.read_text())["pid"]


@pytest.mark.ray
@pytest.mark.soak
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_search_keeps_to_its_room_and_ends_alike_after_a_cancel_and_kills(lab, algorithm):
    service = with_gates(Service(lab))
    gate = lab.write("hold-trial-0001", "")
    api = service.start("--workers=1").client()
    fields = ALGORITHMS[algorithm] | {"automl_max_recommendations": 4, "automl_delete_intermediate_ckpt": True}
    model = prepared_model(api, algorithm, **fields)
    (job,), (twin,) = api.post(model, "train"), api.post(model, "train")
    wait_for(lambda: re.match(r"Running experiment_1, one of \d. At step 1", api.message(job)))
    assert api.message(twin).startswith("Waiting for 1 worker: 1 of 1 are in use.")
    assert sweeps.states(runner.SweepDir.open(api.place(job))).count("running") == 1
    wait_for(lambda: stats(api.ok("GET", job)["result"])["Current experiment number"] == "2")
    api.ok("POST", f"{job}/cancel", status=200)
    wait_for(lambda: list(api.place(job).glob("trial-0001/claims/*.stop")))
    gate.unlink()
    wait_for(lambda: "experiments had ended" in api.message(job))
    assert api.message(job).startswith("Cancelled.") and (api.download(job) / "best_model").exists()
    api.ended(twin)

    gate = lab.write("hold-trial-0003", "")
    api.ok("POST", f"{job}/resume", status=200)
    wait_for(lambda: runner.SweepDir.open(api.place(job)).state == "running")
    service.kill()
    service.start("--workers=1")
    wait_for(lambda: re.match(r"Running experiment_3, one of \d. At step 1", api.message(job)))
    service.kill()
    os.kill(job_process(api, job), signal.SIGKILL)
    gate.unlink()
    service.start("--workers=1")
    ended, undisturbed = (api.ended(each)["result"] for each in (job, twin))
    assert "Cancelled" not in ended["detailed_status"]["message"]
    assert ended["automl_result"] == undisturbed["automl_result"]
    assert (api.place(job).parent / "outcome-3.json").exists()
    found, wanted = (sweeps.decisions(runner.SweepDir.open(api.place(each))) for each in (job, twin))
    assert found == wanted
