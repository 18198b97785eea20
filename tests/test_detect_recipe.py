"""The schedule, the regularizer and the crop of `experiments/detect`, against computations of their own."""

import contextlib
import importlib
import math

import pytest
import tiny_data
import torch
from harness import ROOT, column, weights

import runner
from runner.config import identity, imports
from runner.driver import check

DETECT = ROOT / "experiments/detect"


def config(lab, *overrides):
    fitting = tiny_data.detect(lab.folder / "data")
    quick = ["params.data=data", "workers.gpus=0", "log.every=1steps", "validate.every=never", "validate.metric=null"]
    return runner.load(DETECT / "config.yaml", [*fitting, *quick, *overrides])


@contextlib.contextmanager
def module(name):
    with imports.on_path([DETECT]):
        yield importlib.import_module(name)


def test_the_config_has_the_identity_that_stored_runs_have():
    assert identity.digest(runner.load(DETECT / "config.yaml").identity) == "90db9442"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ([], [1e-3 * (step + 1) / 25 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]),
        (
            ["+params.schedule={min_lr: 1e-7, soft_start: 0.25, annealing: 0.5}"],
            [1e-7, 1e-5, 1e-3, 1e-3, 1e-3, 1e-4, 1e-5, 1e-6],
        ),
    ],
    ids=["cosine", "soft start"],
)
def test_the_optimizer_has_the_schedules_rates(lab, overrides, rates):
    run = runner.train(config(lab, "train.length=8steps", *overrides))
    assert list(column(run, "lr").values()) == pytest.approx(rates)


def first_gradients(lab, name, *overrides):
    """Each parameter's, in the optimizer's order. After one step, Adam's first moment is a tenth of it."""
    once = [f"name={name}", "train.length=1steps", "train.clip=null", "checkpoint.at_start=true"]
    run = runner.train(config(lab, *once, *overrides))
    _, optimizer = runner.read_checkpoint(f"{run.dir}@last", "opt")
    return run, [10 * each["exp_avg"] for each in optimizer["state"].values()]


@pytest.mark.slow
def test_a_regularizer_adds_its_gradient_to_the_kernels_that_train_and_leaves_the_loss_comparable(lab):
    plain, gradients = first_gradients(lab, "plain")
    with module("ssd") as ssd:
        params = plain.config["params"]
        net = ssd.SSD(["a", "b"], params["size"], params["anchors"], params["ratios"])
    start = weights(plain, 0)
    trained = [start[f"net.{name}"] for name, each in net.named_parameters() if each.requires_grad]
    for norm, power, derivative in (("L1", 1, torch.sign), ("L2", 2, lambda kernel: 2 * kernel)):
        run, found = first_gradients(lab, norm, f"+params.regularizer={{type: {norm}, weight: 0.5}}")
        for value, before, after in zip(trained, gradients, found, strict=True):
            added = 0.5 * derivative(value) if value.ndim == 4 else torch.zeros_like(value)
            torch.testing.assert_close(after, before + added, rtol=1e-4, atol=1e-5)
        total = sum(value.double().abs().pow(power).sum().item() for value in trained if value.ndim == 4)
        assert column(run, "penalty") == {1: pytest.approx(0.5 * total, rel=1e-4)}
        assert column(run, "loss") == column(plain, "loss")


@pytest.mark.parametrize("min_scale", [0.25, 0.75, 1.0])
def test_a_crop_has_a_side_from_its_range_and_the_boxes_follow_the_pixels(min_scale):
    pixels = torch.zeros(3, 120, 160)
    pixels[0] = torch.arange(160)  # so that a window's edges can be read from it
    pixels[1, 40:80, 60:100] = 1
    torch.manual_seed(0)
    scales = []
    with module("images") as images:
        for _ in range(100):
            window, objects = images.cropped(pixels, torch.tensor([[60.0, 40, 100, 80, 3]]), min_scale)
            scales.append((window[0].max() - window[0].min() + 1).item() / 160)
            visible = window[1].sum() * scales[-1] ** 2 / 40**2
            assert window.shape == pixels.shape and (abs(visible - 0.4) < 0.03 or len(objects) == (visible > 0.4))
            for found in objects.tolist():
                rows, columns = (window[1] > 0.5).nonzero().T.tolist()
                assert found == pytest.approx([min(columns), min(rows), max(columns) + 1, max(rows) + 1, 3], abs=1)
    assert (min(scales), max(scales)) == pytest.approx((min_scale, 1), abs=0.03) and min(scales) > min_scale - 1e-6


@pytest.mark.slow
def test_the_crop_reaches_training(lab):
    whole, small = (
        runner.train(config(lab, "train.length=1steps", f"name=crop-{scale}", f"+params.crop={{min_scale: {scale}}}"))
        for scale in (1, 0.2)
    )
    assert column(whole, "loss") != column(small, "loss")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+params.schedule={min_lr: 1e-5}", "params.schedule is a mapping with the keys annealing, min_lr, soft_start"),
        ("+params.schedule={min_lr: 1, soft_start: 0.1, annealing: 0.5}", "min_lr is 1: expected above 0 and up to"),
        ("+params.schedule={min_lr: 1e-5, soft_start: 0.6, annealing: 0.5}", "soft_start <= annealing"),
        ("+params.regularizer={type: L3, weight: 1}", "the type L1 or L2"),
        ("+params.crop=0.5", "params.crop is a mapping with the keys min_scale"),
        ("+params.crop={min_scale: 2}", "min_scale is 2"),
    ],
)
def test_a_bad_value_is_named(lab, override, message):
    with pytest.raises(runner.ConfigError, match=message):
        check.build(config(lab, override))
