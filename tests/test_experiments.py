"""The seven experiments, on tiny generated files."""

import contextlib
import importlib
import math
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import tiny_data
import tiny_gpt2
import torch
from harness import ROOT, ForkedLaunch, call_in_a_fork, column, weights

import runner
from runner.common import log as messages
from runner.config import imports
from runner.driver import actions, check, fresh_python
from runner.driver.actions import evaluate

EXPERIMENTS = ROOT / "experiments"
NAMES = ["classify", "detect", "depth", "field", "track", "language", "finetune"]


def config(lab, name, *overrides, file="config.yaml"):
    (data := lab.folder / "data").mkdir(exist_ok=True)
    fitting = tiny_gpt2.finetune(data) if name == "finetune" else getattr(tiny_data, name)(data)
    return runner.load(EXPERIMENTS / name / file, [f"params.data={data}", "workers.gpus=0", *fitting, *overrides])


@contextlib.contextmanager
def module(experiment, name):
    with imports.on_path([EXPERIMENTS / experiment]):
        yield importlib.import_module(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES[:-1], pytest.param("finetune", marks=pytest.mark.soak)])  # for its imports
@pytest.mark.soak_with(name="detect")
def test_it_resumes_exactly(lab, name, capsys, monkeypatch):
    monkeypatch.setattr(fresh_python, "call", call_in_a_fork)
    check.resume(config(lab, name))
    output = capsys.readouterr()
    assert "The resume is exact" in output.out and "was logged as" not in output.err


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_draws_no_warning(lab, name, capfd):
    runner.train(config(lab, name, "workers.count=1", "train.length=6steps", "train.epoch_steps=2"))
    assert [line for line in capfd.readouterr().err.splitlines() if line.startswith("warning:")] == []


@pytest.mark.parametrize("name", ["detect", "depth"])
@pytest.mark.slow
@pytest.mark.soak_with(name="depth")
def test_it_trains_on_two_workers_with_the_score_that_one_gives_its_weights(lab, name, capfd):
    launch = ForkedLaunch(config(lab, name, "workers.count=2", "train.length=20steps", "train.epoch_steps=10"))
    launch.on_ray = True
    with messages.scope():
        run = launch.run()
    assert run.best["value"] > 0 and evaluate(str(run.dir))[run.best["metric"]] == pytest.approx(run.best["value"])
    assert "warning: " not in capfd.readouterr().err


@pytest.mark.parametrize("file", sorted(each for each in EXPERIMENTS.glob("*/gpu.yaml")), ids=str)
def test_a_gpu_config_loads(file):
    assert runner.load(file).name.endswith("-gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_its_gpu_config_trains_validates_and_tests(lab, name, monkeypatch):
    """With the sizes of the tiny data. An experiment with no config for a GPU has its usual one."""
    packages = {"detect": ["pycocotools"], "track": ["av"], "depth": ["pytorch_optimizer"], "finetune": ["peft"]}
    for package in packages.get(name, []):
        pytest.importorskip(package)
    monkeypatch.setenv("MACHINE", "gpu")
    file = "gpu.yaml" if (EXPERIMENTS / name / "gpu.yaml").exists() else "config.yaml"
    brief = ["workers.gpus=1", "workers.count=1", "train.length=6steps", "train.epoch_steps=2"]
    run = runner.train(config(lab, name, *brief, file=file))
    assert (run.state, run.step) == ("finished", 6) and math.isfinite(run.best["value"])
    assert "CPU" not in run.store.get_record("attempts/0001/hardware.json")["device"]


@pytest.mark.parametrize("name", NAMES)
def test_missing_data_says_where_to_get_it(lab, name):
    with pytest.raises(runner.ConfigError, match=r"nowhere.*(github\.com|middlebury\.edu).* params\.data"):
        check.build(config(lab, name, "params.data=nowhere"))


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        ("classify", "t10k-labels-idx1-ubyte", b"\x08\x09", b"\x08\x0c", "t10k-labels-idx1-ubyte: label 9 is 12"),
        ("classify", "train-labels-idx1-ubyte", b"\x08\x09", b"", "train-labels-idx1-ubyte is cut short"),
        ("classify", "train-images-idx3-ubyte.gz", b"\x1f\x8b", b"no", "train-images-idx3-ubyte.gz is damaged"),
        ("language", "input.txt", b"winter", b"\xff", "input.txt as UTF-8"),
        ("detect", "Annotations/cells2.xml", b"<xmax>30", b"<xmax>3", "cells2.xml: object 1 needs a name and a box"),
        ("detect", "Annotations/cells2.xml", b"</annotation>", b"", "cells2.xml: no element found"),
        ("detect", "ImageSets/Main/val.txt", b"cells7", b"cells77", "val.txt needs 'cells77'"),
        ("detect", "ImageSets/Main/val.txt", b"cells7", b"cells1", "lists cells1.jpg twice"),
        ("detect", "JPEGImages/cells9.jpg", b"\xff\xd8", b"no", "cells9.jpg"),
        (
            "detect",
            "Annotations/cells2.xml",
            b"<xmin>36</xmin><ymin>20</ymin><xmax>52",
            b"<xmin>360</xmin><ymin>20</ymin><xmax>520",
            "object 2, at",
        ),
        ("field", "tiny_par.txt", b"view2.png 200", b"view2.png nan", "tiny_par.txt:4: expected a name"),
        ("depth", "2014/Piano/calib.txt", b"doffs", b"dofs", "Piano/calib.txt"),
        ("depth", "2014/Piano/disp0GT.pfm", b"64 48", b"64 49", "Piano/disp0GT.pfm"),
        ("field", "tiny_par.txt", b"view2.png 200", b"view2.png", "tiny_par.txt:4: expected a name"),
        ("track", "boxes.xml", b'xc="20"', b'xc="twenty"', "boxes.xml, frame 5, object 1"),
    ],
)
def test_a_malformed_file_is_named(lab, name, file, old, new, message):
    loaded, path = config(lab, name), lab.folder / "data" / file
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(runner.ConfigError, match=message):
        check.build(loaded)


@pytest.mark.parametrize("form", ["voc", "kitti", "coco"])
def test_each_label_format_gives_the_same_boxes(lab, form):
    tiny_data.detect(lab.folder, form)
    with module("detect", "labels") as labels:
        items = [each for split in labels.splits(lab.folder).values() for each in split]
    assert sorted(image.name for image, _ in items) == [f"cells{at}.jpg" for at in range(10)]
    assert all(objects == [(name, list(box)) for name, box in tiny_data.BOXES] for _, objects in items)


@pytest.mark.parametrize("form", ["voc", "kitti", "coco"])
def test_labels_from_another_editor_give_the_same_boxes(lab, form):
    tiny_data.detect(lab.folder, form)
    with module("detect", "labels") as labels:
        clean = labels.splits(lab.folder)
        for file in [each for each in lab.folder.rglob("*.*") if each.suffix in (".xml", ".txt", ".json")]:
            file.write_bytes(file.read_text().replace("\n", " \r\n").encode("utf-8-sig"))
            if file.stem in ("cells2", "cells7"):
                file.rename(file.with_suffix(file.suffix.upper()))
        assert labels.splits(lab.folder) == clean


def test_classes_that_differ_only_in_case_are_pointed_out(lab):
    tiny_data.detect(lab.folder, "kitti")
    (file := lab.folder / "labels/cells2.txt").write_text(file.read_text().swapcase())
    with module("detect", "labels") as labels, pytest.warns(UserWarning, match="count as two classes"):
        labels.splits(lab.folder)


def test_mean_average_precision_is_the_hand_computed_one():
    with module("detect", "precision") as precision:
        metric = precision.MeanAveragePrecision()
    here, there = [0, 0, 10, 10], [20, 20, 30, 30]
    # Class 0 has a hit, a miss and a hit: precision 1 up to half the recall, then 2/3. Class 1 is never found.
    metric.update(0, torch.tensor([[*here, 0, 0.9], [*there, 0, 0.8]]), torch.tensor([[*here, 0.0], [*there, 1.0]]))
    metric.update(1, torch.tensor([[*here, 0, 0.7]]), torch.tensor([[*here, 0.0]]))
    assert metric.compute() == pytest.approx((51 + 50 * 2 / 3) / 101 / 2)


@pytest.mark.slow
def test_inference_draws_boxes_and_writes_labels(lab):
    run = runner.train(config(lab, "detect", "train.length=1steps"))
    command = [
        sys.executable,
        EXPERIMENTS / "detect/infer.py",
        run.dir,
        "data/JPEGImages",
        "-o",
        "out",
        "--threshold=0",
    ]
    subprocess.run(command, check=True)
    assert len(list(lab.folder.glob("out/*.boxes.jpg"))) == 10
    assert {len(line.split()) for line in (lab.folder / "out/cells0.txt").read_text().splitlines()} == {16}


def test_depth_is_upright_and_metric_and_no_scene_is_on_both_sides(lab):
    tiny_data.depth(lab.folder)
    with module("depth", "middlebury") as middlebury:
        _, depth, _ = middlebury.read(lab.folder / "2014" / "Piano")
        data = middlebury.Middlebury(lab.folder, [48, 64], ["Art"], ["Teddy"], 0)
    assert (depth[0, 0], depth[0, 1], depth[-1, 0]) == (0, pytest.approx(20 / 20), pytest.approx(20 / 40))
    assert sum(not is_metric for _, _, is_metric in data.train_set.samples) == 1  # Aloe, and not 2005's Art


def test_the_language_model_logs_samples(lab):
    run = runner.train(config(lab, "language", "train.length=6steps"))
    assert [len(each["text"]) for each in column(run, "sample").values()] == [9, 9]


def plain_perplexity(folder, texts):
    """One text at a time, so with no padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    rows = [torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text)]]) for text in texts]
    counts = [row.shape[1] - 1 for row in rows]
    losses = [model(row, labels=row).loss.item() * count for row, count in zip(rows, counts, strict=True)]
    return math.exp(sum(losses) / sum(counts))


@pytest.mark.any_device
def test_a_language_models_exports_have_the_perplexity_that_its_run_logged(lab):
    run = runner.train(config(lab, "finetune", f"workers.gpus={lab.gpus}", "train.length=6steps"))
    actions.export(str(run.dir), "merged", merge=True)
    actions.export(str(run.dir), "adapter", adapter=True)
    texts = pq.read_table("data/val-00000.parquet")["text"].to_pylist()
    before, after = column(run, "val/perplexity").values()
    assert len(set(map(len, texts))) > 1 and after < 0.99 * before
    found = [plain_perplexity(folder, texts) for folder in ("data/model", "merged", "adapter")]
    assert found == pytest.approx([before, after, after], rel=1e-5)
    assert [each["text"][:6] for each in column(run, "sample").values()] == ["ROMEO:"] * 2
    assert run.checkpoints[-1].bases and column(run, "lr")[1] < column(run, "lr")[2]


def test_a_text_is_cut_into_passages_with_no_line_lost():
    line = "x" * 80
    with module("finetune", "prepare") as prepare:
        found = list(prepare.passages(f"\nA:\nb\n \n\nC:\n{line}\n{line}\n{line}\n"))
    assert found == ["A:\nb", f"C:\n{line}\n{line}", line]


def test_fine_tuning_keeps_the_body_and_starts_the_last_layer_afresh(lab, capsys):
    runner.train(config(lab, "classify", "params.solver.max_iter=2"))
    runner.train(
        config(lab, "classify", "params.solver.max_iter=2", "init.from=runs/classify@last", file="finetune.yaml")
    )
    before, after = (
        runner.read_checkpoint(f"runs/{name}@last", "net")[1] for name in ("classify", "classify-finetune")
    )
    assert {key for key in before if torch.equal(before[key], after[key])} == {key for key in before if "body" in key}
    assert "skipped net.head.3.weight: init.skip" in capsys.readouterr().out


def caffes_update(kind, s, g, h, v, t, lr):
    """Caffe's formulas in plain numbers: the change, and the two histories."""
    m, delta = s["momentum"], s["delta"]
    if kind == "SGD":
        return m * h + lr * g, m * h + lr * g, v
    if kind == "Nesterov":
        return (1 + m) * (m * h + lr * g) - m * h, m * h + lr * g, v
    if kind == "Adam":
        h, v = m * h + (1 - m) * g, s["momentum2"] * v + (1 - s["momentum2"]) * g * g
        return lr * math.sqrt(1 - s["momentum2"] ** t) / (1 - m**t) * h / (math.sqrt(v) + delta), h, v
    h = (
        h + g * g
        if kind == "AdaGrad"
        else (keep := m if kind == "AdaDelta" else s["rms_decay"]) * h + (1 - keep) * g * g
    )
    if kind == "AdaDelta":
        change = g * math.sqrt((v + delta) / (h + delta))
        return lr * change, h, m * v + (1 - m) * change**2
    return lr * g / (math.sqrt(h) + delta), h, v


@pytest.mark.parametrize("penalty", ["L1", "L2"])
@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_a_solver_has_caffes_arithmetic_while_the_rate_changes(kind, penalty):
    settings = runner.load(EXPERIMENTS / "classify/config.yaml").params["solver"]
    settings |= {"type": kind, "regularization_type": penalty, "weight_decay": 0.1, "delta": 0.01}
    with module("classify", "solver") as solver:
        opt = solver.Solver([weight := torch.tensor(-2.0, dtype=torch.float64, requires_grad=True)], settings)
    expected, h, v = -2.0, 0, 0
    for t, (gradient, lr) in enumerate([(1.0, 0.1), (-3.0, 0.1), (0.5, 0.01), (2.0, 0.5)], 1):
        weight.grad, opt.param_groups[0]["lr"] = torch.tensor(gradient, dtype=torch.float64), lr
        opt.step()
        gradient += 0.1 * (expected if penalty == "L2" else math.copysign(1, expected))
        change, h, v = caffes_update(kind, settings, gradient, h, v, t, lr)
        expected -= change
        assert weight.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("policy", "factor"),
    [
        ("fixed", 1),
        ("step", 0.25),
        ("multistep", 0.5),
        ("exp", 0.5**6),
        ("inv", 1 / 16),
        ("poly", 0.16),
        ("sigmoid", 1 / (1 + math.exp(-1.5))),
    ],
)
def test_each_rate_policy_at_iteration_six(policy, factor):
    settings = {
        "lr_policy": policy,
        "base_lr": 2,
        "gamma": 0.5,
        "stepsize": 3,
        "stepvalue": [6, 7],
        "power": 2,
        "max_iter": 10,
    }
    with module("classify", "solver") as solver:
        assert solver.rate(settings, 6) == pytest.approx(2 * factor)


SOLVER = """
net: "lenet.prototxt"   # a comment
test_state: { stage: 'a' }
net_param { layers { type: DATA max_iter: 1 } }
base_lr: 1e-2 lr_policy: "multistep" gamma: 0.1 stepvalue: 2 stepvalue: 3
solver_type: NESTEROV momentum: .9 iter_size: 2 clip_gradients: 10 random_seed: 1701
max_iter: 4 test_interval: 2 test_initialization: false snapshot: 2 display: 1 base_rate: 7 power: 2
"""


def test_a_prototxt_sets_the_solver_and_the_periods_and_names_each_field_that_it_cannot_use(lab, capsys):
    lab.write("solver.prototxt", SOLVER)
    with messages.scope():
        loaded = config(lab, "classify", "params.prototxt=solver.prototxt", "params.solver.base_lr=1")
    named = [line.split("'")[1] for line in capsys.readouterr().err.splitlines()]
    assert named == ["net", "test_state", "net_param", "base_rate", "power"]
    assert (loaded.seed, loaded.train.clip, loaded.params["solver"]["type"]) == (1701, 5, "Nesterov")
    run = runner.train(loaded)
    assert column(run, "lr") == pytest.approx({1: 1, 2: 1, 3: 0.1, 4: 0.01}) and list(column(run, "val/acc")) == [2, 4]
    plain = runner.load(EXPERIMENTS / "classify/config.yaml", ["params.prototxt=solver.prototxt"])
    assert (plain.train.batch_size, plain.train.micro_batch) == (256, 128)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gamma: 0.1", "gamma: 0,1", r"solver\.prototxt: 5:"),
        ("max_iter: 4", "", "has no 'max_iter'"),
        ("NESTEROV", "FTRL", "FTRL"),
        ("iter_size: 2", "iter_size: 0", r"solver\.prototxt: 'iter_size' is 0"),
    ],
)
def test_a_bad_prototxt_is_named(lab, old, new, message):
    lab.write("solver.prototxt", SOLVER.replace(old, new))
    with pytest.raises(runner.ConfigError, match=message):
        config(lab, "classify", "params.prototxt=solver.prototxt")


def test_a_prototxt_from_another_editor_gives_the_same_settings(lab):
    def settings(text):
        lab.write("solver.prototxt", text)
        return config(lab, "classify", "params.prototxt=solver.prototxt").to_dict()

    other = SOLVER.replace("\n", "\r\n").replace(": ", " :\t").replace("1e-2", "1.0E-02")
    assert settings(other.encode("utf-8-sig")) == settings(SOLVER)
    with pytest.raises(runner.ConfigError, match=r"solver\.prototxt.*utf-8"):
        settings(SOLVER.encode("utf-16"))


def test_a_higher_max_iter_continues_the_run(lab):
    runner.train(config(lab, "classify", "params.solver.max_iter=2"))
    run = runner.train(config(lab, "classify", "params.solver.max_iter=4", "log.every=1steps"))
    assert run.summary()["attempts"] == 2 and column(run, "lr")[4] == pytest.approx(1e-3 / 4)


def test_a_kitti_name_with_a_space_is_refused(lab):
    tiny_data.detect(lab.folder, "kitti")
    lab.write("labels/cells3.txt", "red cell 0 0 0 4 6 30 28 0 0 0 0 0 0 0")
    with module("detect", "labels") as labels, pytest.raises(runner.ConfigError, match=r"cells3\.txt"):
        labels.splits(lab.folder)


@pytest.mark.parametrize(("name", "prefix"), [("detect", "net.backbone."), ("depth", "encoder.")])
def test_the_warm_start_reaches_the_backbone(lab, name, prefix):
    with module(name, "resnet") as resnet:
        safetensors.torch.save_file(start := resnet.ResNet18(0).state_dict(), "start.safetensors")
    run = runner.train(config(lab, name, "init.from=start.safetensors", "train.length=1steps"))
    assert torch.equal(weights(run)[f"{prefix}conv1.weight"], start["conv1.weight"])
    if name == "detect":
        for file in lab.folder.glob("data/Annotations/*"):
            file.write_text(file.read_text().replace("cell<", "zebra<"))
        with pytest.raises(runner.ConfigError, match=r"weights know.*cell.*zebra"):
            evaluate(str(run.dir))


def test_depths_machine_layer_follows_the_environment(monkeypatch):
    monkeypatch.setenv("MACHINE", "gpu")
    assert runner.load(EXPERIMENTS / "depth/config.yaml").train.precision == "bf16"
