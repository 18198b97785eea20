"""What a sweep decides, keeps and reports."""

import json
import shutil
import statistics
from pathlib import Path

import pytest
import sweeps
import torch
from click.testing import CliRunner
from harness import LAB, assert_same_run, column
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

import runner
from runner.cli import commands


def cli(*arguments):
    result = CliRunner().invoke(commands, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def fates(*names):
    return {"params.fate": {"grid": list(names)}}


def xs(*values):
    return {"params.x": {"grid": list(values)}}


def test_the_best_trial_is_an_ordinary_run_that_its_config_trains_again(lab, trainer):
    sweeps.write(lab, trainer, trials=3, space={"params.lr": {"loguniform": [1e-3, 1e-1]}})
    sweep = sweeps.run(lab, "train.length=2ep")
    assert sweep.best["best"]["value"] == min(
        min(column(sweep.run(each["name"]), "val/loss").values()) for each in sweep.trials
    )
    assert_same_run(runner.train("runs/sweep/best.yaml"), sweep.best_run)


def test_every_command_takes_a_sweep_even_after_it_has_moved(lab):
    sweeps.write(lab, space=xs(0.9, 0.3, 0.5))
    sweeps.run(lab, "train.length=2ep")
    shutil.move("runs/sweep", "runs/moved")
    shown = json.loads(cli("show", "runs/moved", "--json"))
    assert (shown["name"], shown["state"], shown["best"]) == ("moved", "finished", shown["trials"][1])
    assert shown["best"]["params"] == {"params.x": 0.3}
    assert Path(shown["best"]["best"]["checkpoint"], "net.pt").is_file()
    assert cli("show", "runs/moved").index("trial-0002  finished") < cli("show", "runs/moved").index("trial-0000")
    assert "3 trials" in cli("ls") and "trial-0002" in cli("ls", "runs/moved")
    assert {json.loads(line)["trial"] for line in cli("metrics", "runs/moved", "--json").splitlines()} == {
        each["name"] for each in shown["trials"]
    }
    assert json.loads(cli("eval", "runs/moved", "--json"))["val/loss"] == pytest.approx(0.25)
    assert "step 4" in cli("export", "runs/moved", "-o", "best.pt")
    frame = runner.SweepDir.open("runs/moved").frame()
    assert list(frame["params.x"]) == [0.3, 0.5, 0.9] and list(frame["val/loss"]) == pytest.approx([0.25, 0.29, 0.61])


def test_nan_never_wins_and_a_trial_that_is_nan_at_first_still_may(lab):
    sweeps.write(lab, space=fates("always-nan", "nan first"))
    sweep = sweeps.run(lab, "train.length=2ep")
    assert sweep.trials[0]["best"] is None
    assert (sweep.best["name"], sweep.best["best"]["step"]) == ("trial-0001", 4)


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_sweep_that_is_all_nan_fails_and_says_so(lab, search):
    sweeps.write(lab, trials=2, search=search, scheduler="asha")
    with pytest.raises(runner.RunFailed, match="No trial finished with a finite 'val/loss'"):
        sweeps.run(lab, "params.fate=always-nan")
    assert sweeps.stored(lab).state == "failed" and sweeps.stored(lab).best is None


def test_asha_prunes_nan(lab):
    sweeps.write(lab, space=fates("none", "always-nan"), scheduler="asha")
    assert sweeps.states(sweeps.run(lab)) == ["finished", "pruned"]


def test_the_score_step_and_checkpoint_of_an_early_peak_belong_together(lab):
    sweeps.write(lab, space=fates("none", "peak"))
    sweep = sweeps.run(lab, "train.length=5ep")
    best = sweep.best["best"]
    assert (sweep.best["name"], sweep.best["step"], best["step"], best["value"]) == (
        "trial-0001",
        10,
        4,
        pytest.approx(0.09),
    )
    short = lab.twin().train("bowl", "train.length=2ep")
    assert torch.equal(*(torch.load(Path(each["checkpoint"], "net.pt"))["weight"] for each in (best, short.best)))


@pytest.mark.parametrize(
    ("scheduler", "steps"),
    [
        ({"kind": "asha", "after": "2ep"}, [12, 4, 12, 4, 4]),
        ({"kind": "asha", "after": "5steps"}, [12, 6, 12, 6, 6]),
        ({"kind": "median", "after": "2ep"}, [12, 12, 12, 4, 4]),
        (ASHAScheduler(grace_period=6), [12, 6, 12, 6, 6]),
        (ASHAScheduler("epoch", max_t=4, grace_period=2), [8, 4, 8, 4, 4]),
        (MedianStoppingRule(grace_period=6), [12, 12, 12, 6, 6]),
    ],
)
def test_schedulers_count_our_steps_and_prune_at_the_very_step(lab, scheduler, steps):
    sweeps.write(lab, space=xs(0.4, 0.5, 0.3, 0.9, 1.0))
    sweep = sweeps.run(lab, scheduler=scheduler)
    assert [each["step"] for each in sweep.trials] == steps
    for each in sweep.trials:
        run = sweep.run(each["name"])
        assert run.state == each["state"] == ("finished" if each["step"] == max(steps) else "pruned")
        assert run.checkpoints[-1].step == run.metrics()[-1]["step"] == each["step"]


def test_ashas_default_limit_does_not_cut_trials_at_100_steps(lab):
    sweeps.write(lab, space=xs(0.3))
    assert (
        sweeps.run(
            lab, "train.length=120steps validate.every=20steps checkpoint.every=1h", scheduler=ASHAScheduler()
        ).best["step"]
        == 120
    )


def test_hyperband_pauses_trials_and_they_go_on_exactly(lab, trainer):
    sweeps.write(lab, trainer, space={"params.lr": {"grid": [2.0, 3.0, 1.0, 2e-2, 1.5]}})
    sweep = sweeps.run(lab, scheduler=HyperBandScheduler("epoch", max_t=3))
    assert [(each["state"], each["step"]) for each in sweep.trials[2:]] == [
        ("pruned", 4),
        ("finished", 12),
        ("pruned", 4),
    ]
    assert sweep.run("trial-0003").summary()["attempts"] == 2 and sweep.run("trial-0002").state == "pruned"
    assert_same_run(sweep.run("trial-0003"), lab.twin().train(trainer, "params.lr=2e-2"))


def test_a_searcher_with_its_own_space_learns_each_points_best(lab):
    def space(trial):
        if trial.suggest_categorical("params.kind", ["a", "b"]) == "a":
            trial.suggest_float("params.x", 0.2, 0.4)

    search = ConcurrencyLimiter(OptunaSearch(space, "val/loss", "min", seed=1), 1)
    sweeps.write(lab, space={}, trials=5)
    launch = sweeps.SerialLaunch(sweeps.plan(lab, "params.fate=peak train.length=3ep", search=search), False)
    launch._algorithm = lambda algorithm=launch._algorithm(): algorithm  # noqa: B008
    trials = launch.run().trials
    assert {len(each["params"]) for each in trials} == {1, 2}
    told = launch._algorithm().searcher.searcher._ot_study.trials
    assert [(each.params, each.value) for each in told] == [(each["params"], each["best"]["value"]) for each in trials]


def test_repeats_rank_by_the_mean_and_not_by_the_luckiest_seed(lab):
    sweeps.write(
        lab, repeats=3, space={"params.luck": {"grid": [-1, 1]}, "params.y": {"grid": [0]}}, overrides={"seed": 5}
    )
    lab.plan("bug", step=1, where="trial-0000-2")
    sweep = sweeps.run(lab, "train.length=1ep")
    assert [sweep.run(each["name"]).config["seed"] for each in sweep.trials] == [5, 6, 7] * 2
    scores = [each["best"]["value"] for each in sweep.trials[3:]]
    assert sweep.trials[0]["best"]["value"] < min(scores) == sweep.best["best"]["value"]
    assert sweep.best["mean"] == pytest.approx(statistics.mean(scores))
    assert sweeps.run(lab, "train.length=1ep", retry=True).best["point"] == 0
    assert_same_run(runner.train("runs/sweep/best.yaml"), sweep.best_run)


def test_failures_are_labelled_and_stay_local(lab, capsys):
    sweeps.write(lab, space=fates("oom", "diverge", "bug", "none"))
    sweep = sweeps.run(lab)
    assert [each["cause"] for each in sweep.trials] == ["oom", "diverged", "bug", None]
    assert (sweep.state, sweep.best["name"]) == ("finished", "trial-0003")
    assert [name for name, *_ in lab.notes("start")] == [each["name"] for each in sweep.trials]
    assert "trial-0000 failed (out of memory)" in capsys.readouterr().out


def test_a_sweep_stops_with_the_cause_when_its_first_trials_all_fail(lab):
    sweeps.write(lab, trials=50)
    with pytest.raises(runner.RunFailed, match=r"(?s)The first trials all failed.*ValueError: a bug in every step"):
        sweeps.run(lab, "params.fate=bug")
    assert sweeps.states(sweeps.stored(lab)) == ["failed"] * 4
    assert sweeps.states(sweeps.run(lab, "trials=1")) == ["finished"]  # mended, under the same name


@pytest.mark.parametrize(
    ("overrides", "scheduler"),
    [("validate.metric=val/los validate.mode=min", None), ("", ASHAScheduler("step", "val/los", "min"))],
)
def test_a_metric_that_is_never_logged_ends_the_sweep_at_the_first_validation(lab, overrides, scheduler):
    sweeps.write(lab, trials=50)
    with pytest.raises(runner.ConfigError, match=r"'val/los'.* Did you mean 'val/loss'"):
        sweeps.run(lab, overrides, **{"scheduler": scheduler} if scheduler else {})
    assert len(lab.notes("start")) == 1


def test_retrying_runs_only_the_failures_from_their_checkpoints(lab):
    sweeps.write(lab, trials=3, search="optuna", scheduler="median")
    lab.plan("bug", step=6, where="trial-0001")
    assert sweeps.states(sweeps.run(lab)) == sweeps.states(sweeps.run(lab)) == ["finished", "failed", "finished"]
    assert sweeps.states(sweep := sweeps.run(lab, retry=True)) == ["finished"] * 3
    assert [each[:2] for each in lab.notes("start")[3:]] == [["trial-0001", 4]]
    assert list(column(sweep.run("trial-0001"), "val/loss")) == [2, 4, 6, 8, 10, 12]


@pytest.mark.slow
@pytest.mark.parametrize("search", ["random", "optuna"])
@pytest.mark.soak_with(search="random")
def test_more_trials_extend_a_sweep_as_if_it_had_been_that_long(lab, search):
    for each in (lab, twin := lab.twin()):
        sweeps.write(each, search=search, scheduler="asha", overrides={"train.length": "2ep"})
    sweeps.run(lab, "trials=11")
    assert sweeps.decisions(sweeps.run(lab, "trials=14")) == sweeps.decisions(sweeps.run(twin, "trials=14"))
    assert len(lab.notes("start")) == len({each["params"]["params.x"] for each in sweeps.stored(lab).trials}) == 14


@pytest.mark.parametrize(
    "change", ["params.y=1", "train.length=2ep", "seed=1", "scheduler=asha", 'space.params.x={"uniform":[0,2]}']
)
def test_other_settings_under_the_same_name_are_refused(lab, change):
    sweeps.write(lab, trials=1, overrides={"train.length": "1ep"})
    sweeps.run(lab)
    with pytest.raises(runner.ConfigError, match=rf"(?s)started with other settings.*{change.partition('=')[0]}"):
        sweeps.run(lab, change)
    assert sweeps.run(lab, "concurrency=3 keep_best=1 time_budget=1h guards.hang=1min").state == "finished"


def test_the_time_is_fixed_once_and_derived_values_follow_each_trial(lab):
    params = "{x: '???', y: '${params.x}', kind: '${name} ${now:%f}'}"
    lab.write("derived.yaml", f"extends: [{LAB / 'bowl.yaml'}]\nname: 'at-${{now:%f}}'\nparams: {params}")
    sweeps.write(lab, lab.folder / "derived", overrides={"train.length": "1ep"})
    sweeps.run(lab, "trials=2")
    sweeps.run(lab, "trials=3")
    seen = [params for _, _, params, _ in lab.notes("start")]
    assert len({each["x"] for each in seen}) == 3 and all(each["y"] == each["x"] for each in seen)
    assert [each["kind"] for each in seen] == [f"trial-000{at} {seen[0]['kind'].split()[1]}" for at in range(3)]
    sweeps.write(lab, name="at-${now:%H%M%S%f}", trials=2, overrides={"train.length": "1ep"})
    assert len(sweeps.run(lab).trials) == 2 and len(list(Path("runs").glob("at-*"))) == 1


@pytest.mark.slow
def test_the_checkpoint_limit_holds_across_the_sweep_and_spares_what_a_resume_needs(lab):
    def holders():
        return sorted(file.parts[2] for file in Path("runs/sweep").glob("*/checkpoints/*/ballast.pt"))

    sweeps.write(lab, trials=50, keep_best=3, overrides={"params.ballast": 2_500_000, "train.length": "2ep"})
    lab.plan("kill", step=3, where="trial-0030")
    sweeps.killed(lab)
    assert len(holders()) == 4 and "trial-0030" in holders()
    sweep = sweeps.run(lab)
    assert ["trial-0030", 2] in [each[:2] for each in lab.notes("start")]
    frame = sweep.frame()
    assert holders() == sorted(frame["name"][:3]) and frame["checkpoint"][3:].isna().all()
    assert all(Path(each, "manifest.json").exists() for each in frame["checkpoint"][:3])
    assert frame["val/loss"].notna().all()


def test_a_time_budget_counts_over_all_commands_and_can_be_raised(lab, monkeypatch):
    monkeypatch.setattr(sweeps.SerialLaunch, "_seconds", property(lambda self: 60.0 * len(lab.notes("start"))))
    sweeps.write(lab, time_budget="150s", overrides={"train.length": "1ep"})
    sweep = sweeps.run(lab)
    assert (sweep.state, len(sweep.trials), sweep.status["reason"]) == ("finished", 3, "its time_budget is spent")
    monkeypatch.undo()
    assert len(sweeps.run(lab).trials) == 3
    assert len(sweeps.run(lab, "time_budget=1h trials=5").trials) == 5


def test_tune_spaces_give_plain_values(lab):
    space = {"params.x": tune.quniform(0, 1, 0.25), "params.ballast": tune.lograndint(1, 9)}
    sweeps.write(lab, trials=2, overrides={"train.length": "1ep"})
    for each in sweeps.run(lab, space=space, search=OptunaSearch(seed=0)).trials:
        assert each["params"]["params.x"] % 0.25 == 0 and type(each["params"]["params.ballast"]) is int


def test_one_bad_point_with_many_repeats_does_not_end_the_sweep(lab):
    sweeps.write(lab, repeats=4, space=fates("bug", "none"), overrides={"train.length": "1ep"})
    assert sweeps.run(lab).best["point"] == 1


def test_a_sweep_whose_every_point_has_a_failed_repeat_fails(lab):
    sweeps.write(lab, repeats=2, trials=1, overrides={"train.length": "1ep"})
    lab.plan("bug", step=1, where="trial-0000-1")
    with pytest.raises(runner.RunFailed, match="in all its repeats"):
        sweeps.run(lab)


def test_the_best_config_keeps_a_swept_main_and_length_and_the_storage(lab):
    space = {"main": {"grid": ["../lab/bowl.py:main"]}, "train.length": {"grid": ["1ep", "3ep"]}}
    sweeps.write(lab, space=space, scheduler={"kind": "median", "after": "2ep"})
    sweep = sweeps.run(lab, "storage=elsewhere")
    assert_same_run(again := runner.train("elsewhere/sweep/best.yaml"), sweep.best_run)
    assert again.dir.parent.name == "elsewhere"
