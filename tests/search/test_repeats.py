"""What a sweep says of its results: means over repeats, further metrics, importance, and `runner check`."""

import json
import math
import statistics

import pytest
import sweeps
import torch
import yaml
from click.testing import CliRunner

import runner
from runner.cli import launching, stored
from runner.common import log
from runner.config import sources
from runner.records import importance
from runner.search import load
from runner.search.plan import Plan
from runner.tracking.report import page

GRID = {"params.x": {"grid": [0.3, 0.5]}}
ONE_EPOCH = "train.length=1ep"  # of two steps, so the score is (x - 0.3)^2 + luck + 1/2


def output(command, *arguments):
    return CliRunner().invoke(command, list(arguments), catch_exceptions=False).output


def test_a_repeated_point_is_called_best_by_its_mean_everywhere(lab, capsys):
    sweeps.write(lab, space=GRID, repeats=3, metrics=["val/other"])
    sweep = sweeps.run(lab, f"{ONE_EPOCH} params.luck=1")
    scores = [sweep.run(f"trial-0000-{repeat}").best["value"] for repeat in range(3)]
    mean, std = statistics.mean(scores), statistics.stdev(scores)
    headline = f"val/loss {mean:.4g} ± {std:.2g}"
    assert min(scores) < mean - 0.05

    assert f"Best: x=0.3, {headline}, the mean of 3 repeats." in capsys.readouterr().out
    shown = output(stored.show, "runs/sweep")
    assert f"x=0.3, {headline}" in shown and f"{-mean:.4g} ± {std:.2g}" in shown
    assert headline in output(stored.ls)
    assert headline in page.data([sweep], 0)["sweep"]["best_text"]
    assert "None of" in output(stored.ls, "--where", f"val/loss<{mean - 0.01}")

    best = json.loads(output(stored.show, "runs/sweep", "--json"))["best"]
    assert (best["best"]["value"], best["mean"], best["std"]) == pytest.approx((min(scores), mean, std))
    assert best["metrics"]["val/other"] == pytest.approx({"value": -min(scores), "mean": -mean, "std": std})
    assert best["repeated"] == {"seed": scores.index(min(scores))}
    assert sweep.best["std"] == sweep.frame()["std"][0] == pytest.approx(std)


def folds(run, cfg):
    """The score is x + fold, and 10 more at the first of two validations. The test's is twice that."""
    run.keep(net=torch.nn.Linear(1, 1))
    data = (torch.zeros(1, 1),)
    score = math.nan if (cfg.x, cfg.fold) == (-5, 2) else cfg.x + cfg.fold
    run.validate("val", data, lambda batch: {"loss": score + 10 * (run.step == 1)})
    run.test("test", data, lambda batch: {"loss": 2 * score})
    for _ in run.batches(data):
        pass


def test_a_mean_says_which_repeats_were_pruned_or_have_no_score(lab, capsys):
    settings = {"train.length": "2ep", "train.batch_size": 1, "workers.gpus": 0, "validate.metric": "val/loss"}
    keys = {"space": {"params.x": {"grid": [0, -5]}}, "repeats": {"params.fold": [0, 2]}, "metrics": ["test/loss"]}
    plan = Plan(load.read(sources.draft(folds, settings), [], keys | {"scheduler": "asha", "name": "sweep"}))
    with log.scope():
        sweep = sweeps.SerialLaunch(plan, False).run()
    said = capsys.readouterr()
    assert sweeps.states(sweep) == ["finished", "pruned", "finished", "pruned"]
    assert said.err.count("whatever its 'params.fold'") == 1
    assert "Best: x=0, val/loss 6 ± 8.5, the mean of 2 repeats (1 pruned)." in said.out
    assert sweep.summary()["best"]["metrics"]["test/loss"] == {"value": 0, "mean": None, "std": None}
    for text in (said.out, sweep._repr_html_(), str(page.data([sweep], 0))):
        assert "-5 (1 of 2)" in text


def test_repeats_over_any_keys_train_every_combination_and_continue(lab):
    sweeps.write(lab, space=GRID, trials=1, repeats={"seed": [7], "params.luck": [0, 1]})
    sweeps.run(lab, ONE_EPOCH)
    sweep = sweeps.run(lab, f"{ONE_EPOCH} trials=2")
    configs = [sweep.run(each["name"]).config for each in sweep.trials]
    found = [(each["params"]["x"], each["params"]["luck"], each["seed"]) for each in configs]
    assert found == [(0.3, 0, 7), (0.3, 1, 7), (0.5, 0, 7), (0.5, 1, 7)]
    lucky = sweep.run("trial-0000-1").best["value"]
    assert sweep.best["mean"] == pytest.approx((0.5 + lucky) / 2)
    assert list(sweep.frame(["val/other"])["val/other"][:2]) == pytest.approx([-0.5, -lucky])
    assert runner.train("runs/sweep/best.yaml").metrics() == sweep.best_run.metrics()

    with pytest.raises(runner.ConfigError, match="Did you mean 'val/other'"):
        output(stored.show, "runs/sweep", "--metric", "val/othr")
    with pytest.raises(runner.ConfigError, match="started with other settings"):
        sweeps.run(lab, f"{ONE_EPOCH} repeats.params.luck=[0,2]")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repeats": [0, 1]}, "a number of seeds, from 1 up, or keys"),
        ({"repeats": 0}, "a number of seeds, from 1 up, or keys"),
        ({"repeats": {"params.y": 3}}, r"sweep.yaml:\d+: 'repeats.params.y' needs a list"),
        ({"repeats": {"params.y": [1, 1]}}, "has a value twice"),
        ({"repeats": {"params.x": [0, 1]}}, "'repeats' changes it too"),
        ({"repeats": {"params.lucck": [0, 1]}}, r"sweep.yaml:\d+.*luck"),
        ({"repeats": {"train.batch_size": [4, 0]}}, r"sweep.yaml:\d+.*train.batch_size"),
        ({"repeats": {"workers.count": [1, 2]}}, "cannot be swept"),
        ({"repeats": {"params.y": [0, 1]}, "scheduler": "pbt"}, "cannot be 'repeats'"),
        ({"metric": "val/other"}, r"sweep.yaml:\d+.*ranked by the config's 'validate.metric'"),
        ({"space": {"params.xx": {"uniform": [0, 1]}}}, "params.xx"),
    ],
)
def test_check_finds_what_is_wrong_with_a_sweep(lab, keys, message):
    sweeps.write(lab, trials=4, **keys)
    with pytest.raises(runner.ConfigError, match=message):
        output(launching.check, "sweep.yaml")


def test_check_prints_a_sweep_that_means_the_same_and_starts_nothing(lab):
    sweeps.write(lab, space=GRID, repeats={"seed": [0, 1, 2]}, scheduler={"kind": "asha", "after": "2ep"})
    text = output(launching.check, "sweep.yaml", "train.length=4ep")
    assert "2 points in 6 trials, ranked by the lowest 'val/loss'" in text and yaml.safe_load(text)["trials"] == 2
    lab.write("printed.yaml", text)
    assert sweeps.plan(lab, file="printed.yaml").identity == sweeps.plan(lab, "train.length=4ep").identity
    assert "trainable" in output(launching.check, "sweep.yaml", "--build")
    assert not (lab.folder / "runs").exists()


def test_the_key_that_decides_the_score_is_the_most_important(lab, capsys):
    space = {"params.y": {"uniform": [0, 1]}, "params.x": {"uniform": [0, 1]}}
    sweeps.write(lab, space=space, trials=10)
    shares = sweeps.run(lab, ONE_EPOCH).summary()["importance"]
    assert list(shares) == ["params.x", "params.y"] and sum(shares.values()) == pytest.approx(1)
    assert f"Importance: x {shares['params.x']:.0%}, y " in capsys.readouterr().out


def points(scored):
    row = {"state": "finished", "lineage": []}
    return [[row | {"params": params, "best": {"value": score}}] for params, score in scored]


def test_importance_takes_any_kind_of_choice_and_is_not_given_where_nothing_can_be_told():
    grid = [{"layers": layers, "kind": kind} for layers in ([1], [1, 2], None) for kind in "abc"]
    by_layers = points((each, float(each["layers"] == [1])) for each in grid)
    assert importance.of(by_layers, {}, "max") == pytest.approx({"layers": 1, "kind": 0}, abs=0.05)
    assert importance.of(points((each, 1.0) for each in grid), {}, "max") is None
    assert importance.of(by_layers[::4], {}, "max") is None


def test_no_command_is_advised_for_a_winner_that_took_another_trials_weights(lab, capsys):
    sweeps.write(lab, trials=2, scheduler={"kind": "pbt", "fraction": 0.5})
    sweep = sweeps.run(lab, "train.length=4ep")
    assert sweep.best["lineage"]
    said = capsys.readouterr().out
    assert "runner train" not in said and "runner export runs/sweep -o best.pt" in said
    assert "best.yaml" not in output(stored.show, "runs/sweep")
