"""TAO's fields and what they amount to, with no job's process started."""

import contextlib
import math
import shutil
import statistics
from fractions import Fraction

import numpy as np
import pytest
import sweeps
from harness import ROOT, column
from pydantic import ValidationError

from runner import RunFailed, SweepDir
from runner.search import load
from runner.search.hyperband import HyperBand
from runner.search.plan import Plan
from runner.search.sampling import sample
from runner.service.api import schemas
from runner.service.errors import Refused
from runner.service.jobs import launchers, results, searches
from runner.service.jobs.manager import Jobs
from runner.service.jobs.planner import Planner
from runner.service.jobs.queue import Queue
from runner.service.store import uploads
from runner.service.store.database import JobRecord, Records
from runner.service.store.paths import STOPPED, Folders
from runner.service.store.resources import Resources
from runner.service.tao import automl, experiments, ssd, ssd_space
from runner.service.tao.specs import nested
from runner.storage import open_store

DETECT = ROOT / "experiments/detect/config.yaml"


@pytest.fixture(scope="module")
def offered():
    return experiments.read(ROOT / "experiments", False)


@pytest.fixture
def jobs(lab, offered):
    records, folders = Records(lab.folder / "records.sqlite"), Folders(lab.folder / "runs")
    resources = Resources(records, folders, offered, uploads.Limits(1 << 20))
    return Jobs(resources, Queue(records, folders, launchers.Local(2)))


def create(jobs, **fields):
    body = schemas.NewModel(**{"network_arch": "ssd", "automl_enabled": True} | fields)
    return jobs.resources.create("user", "model", body.model_dump(exclude_unset=True))


def planned(jobs, spec=None, **fields):
    """The search and the overrides of a model with these fields."""
    form = jobs.resources.experiments["ssd"].form("train")
    spec = nested(spec or {})
    return automl.plan(create(jobs, **fields), form.values(spec), form.read(spec)[0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"network_arch": "digits"}, "automl_enabled cannot be True for unsupported network"),
        *(
            ({"automl_add_hyperparameters": text, "automl_enabled": False}, "expected a Python list")
            for text in ("gpus", "['a'", "[1]", "'a'", "[open('x')]", "[" * 1500, "\0", "{[]}")
        ),
        ({"automl_add_hyperparameters": "['gpus']"}, "automl_add_hyperparameters: 'gpus' cannot be searched. These"),
        ({"automl_remove_hyperparameters": "['soft_start']"}, "automl_remove_hyperparameters: 'soft_start' cannot"),
        ({"automl_remove_hyperparameters": str(list(ssd.SEARCHED))}, "leaves nothing to search"),
        ({"metric": "${oc.env:HOME}"}, "metric: expected loss, kpi or the name"),
        ({"automl_algorithm": "hyperband", "automl_R": 2}, "automl_R is 2, and HyperBand needs at least automl_nu"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_automl_field_is_named(jobs, fields, message):
    with pytest.raises(Refused, match=message) as refused:
        create(jobs, **fields)
    assert refused.value.status == 400 and not jobs.records.all("user", "model")


@pytest.mark.parametrize(
    "fields", [{"automl_algorithm": "grid"}, {"automl_nu": 1}, {"automl_R": 0}, {"automl_max_recommendations": 1.5}]
)
def test_an_automl_field_has_a_type_and_a_range(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        schemas.ModelChange(**fields)


def test_an_old_model_shows_the_defaults_and_null_and_put_bring_them_back(jobs):
    resources = jobs.resources
    new = create(jobs, automl_enabled=None)
    newer_keys = [*automl.DEFAULTS, "encryption_key", "additional_id_info"]
    jobs.records.put("user", "model", new["id"], {key: value for key, value in new.items() if key not in newer_keys})
    assert resources.get("user", "model", new["id"]) == resources.all("user", "model")[0] == new
    assert [new[key] for key in ("automl_enabled", "automl_R", "automl_nu", "metric")] == [False, 27, 3, "kpi"]
    changed = resources.change("user", "model", new["id"], {"automl_R": 9, "automl_nu": 2}, whole=False)
    assert (changed["automl_R"], changed["automl_nu"]) == (9, 2)
    changed = resources.change("user", "model", new["id"], {"automl_R": None}, whole=False)
    assert (changed["automl_R"], changed["automl_nu"]) == (27, 2)
    assert resources.change("user", "model", new["id"], {}, whole=True)["automl_nu"] == 3


def test_hyperbands_budgets_are_taos_and_always_end_at_r():
    assert automl.brackets(81, 3, 1) == [
        [(81, 1), (27, 3), (9, 9), (3, 27), (1, 81)],
        [(27, 3), (9, 9), (3, 27), (1, 81)],
        [(9, 9), (3, 27), (1, 81)],
        [(6, 27), (2, 81)],
    ]
    assert automl.brackets(9, 3, 2) == [[(9, 2), (3, 6), (1, 18)], [(3, 6), (1, 18)]]
    assert automl.brackets(10, 3, 1) == [[(9, 1), (3, 3), (1, 10)], [(3, 3), (1, 10)]]
    assert automl.brackets(243, 3, 1)[0][0] == (243, 1)


def test_hyperband_sets_the_length_and_validates_at_every_rung(jobs):
    search, overrides = planned(jobs, automl_algorithm="HyperBand", epoch_multiplier=2)
    assert (overrides["train.length"], overrides["validate.every"], searches.count(search)) == ("54ep", "2ep", 42)
    assert search["spec"]["training_config"]["num_epochs"] == 54
    # 27 x 1 + 9 x 2 + 3 x 6 + 18, then 9 x 3 + 3 x 6 + 18, then 6 x 9 + 2 x 18
    assert searches.epochs_left(search["brackets"], [], []) == 2 * (81 + 63 + 90)


@pytest.mark.parametrize(
    ("trials", "left"),
    [
        ([("pending", 1), ("running", 0.5)], 8 - 1.5 + 6),
        ([("pruned", 1), ("running", 1.5), ("pruned", 1), ("pending", 1)], 3.5 + 6),
        ([("pruned", 1), ("finished", 4), ("failed", 0), ("pruned", 2), ("pending", 2), ("failed", 1)], 2),
    ],
)
def test_the_epochs_that_are_left_count_only_those_that_can_survive(trials, left):
    states, epochs = [state for state, _ in trials], [Fraction(epoch) for _, epoch in trials]
    assert searches.epochs_left(automl.brackets(4, 2, 1), states, epochs) == left


@pytest.mark.parametrize(
    ("metric", "goal"),
    [("kpi", ("val/map50", "max")), ("loss", ("loss", "min")), ("val/map50", ("val/map50", "max"))],
)
def test_the_metric_decides_the_score_and_its_direction(jobs, offered, metric, goal):
    settings = offered["ssd"].checked(planned(jobs, metric=metric)[1]).validate
    assert (settings.metric, settings.mode) == goal


@pytest.mark.parametrize(
    ("added", "removed"),
    [
        ([], []),
        (list(ssd_space.SETTINGS), []),
        ([ssd.MAX_RATE, ssd.ANNEALING], [ssd.MIN_RATE, ssd.SOFT_START]),
    ],
    ids=["default", "all", "upper ends"],
)
def test_each_point_is_a_valid_spec_that_gives_its_trials_config(lab, jobs, offered, added, removed):
    spec = {"gpus": 2, ssd.MIN_RATE: 5e-4}
    lists = {"automl_add_hyperparameters": str(added), "automl_remove_hyperparameters": str(removed)}
    search, overrides = planned(jobs, spec, **lists)
    plan = Plan(
        load.read(
            DETECT,
            {f"overrides.{key}": value for key, value in overrides.items()},
            {"space": search["space"], "trials": 1},
        )
    )
    for seed in range(8):
        point = plan.space.point(sample(plan.space, seed, {}))
        fields = ssd_space.fields_of(point, 2)
        assert fields.keys() == {*ssd.SEARCHED, *added} - set(removed)
        again, idle = offered["ssd"].form("train").read(searches.recommendation(search, fields))
        assert not idle and offered["ssd"].checked(again).identity == plan.trial_draft(point, 0).build().identity


@pytest.mark.parametrize(
    ("spec", "fields", "message"),
    [
        ({ssd.SOFT_START: 0, ssd.ANNEALING: 0}, {}, "soft_start no range"),
        ({ssd.NORM: "NO_REG"}, {"automl_remove_hyperparameters": str([ssd.NORM])}, "weight cannot be searched"),
    ],
)
def test_a_spec_that_cannot_be_trained_or_searched_is_refused(jobs, spec, fields, message):
    with pytest.raises(Refused, match=message):
        planned(jobs, spec, **fields)


@pytest.mark.parametrize("spec", [{ssd.ANNEALING: 0.1}, {ssd.NORM: "L3"}, {ssd.MIN_RATE: 0}, {ssd.CROP: 2}])
def test_a_value_that_a_release_took_and_that_cannot_be_used_is_still_named_as_having_no_effect(offered, spec):
    form = offered["ssd"].form("train")
    assert form.read(nested(spec)) == (form.read({})[0], list(spec))


def test_an_earlier_releases_detect_is_given_no_recipe_and_no_search(lab, jobs):
    shutil.copytree(DETECT.parent, lab.folder / "old/detect", ignore=shutil.ignore_patterns("recipe.py"))
    jobs.resources.experiments = experiments.read(lab.folder / "old", False)
    overrides, idle = jobs.resources.experiments["ssd"].form("train").read(nested({ssd.WEIGHT: 1e-3}))
    assert idle == [ssd.WEIGHT] and not any(key.startswith("+") for key in overrides)
    model = jobs.resources.create("user", "model", {"network_arch": "ssd", "automl_enabled": True})
    job = JobRecord("job", "user", f"model/{model['id']}", "train", None, {})
    with pytest.raises(Refused, match="from a release with no AutoML"):
        Planner(jobs.resources, job, model).plan_search({}, is_alone=True)


def test_a_search_by_the_loss_scores_its_mean_since_the_last_validation(lab, jobs):
    overrides = planned(jobs, metric="loss")[1]
    assert overrides["log.every"] == overrides["validate.every"] == "2ep"
    run = lab.train("raw", "validate.metric=loss validate.every=2ep log.every=2ep train.length=4ep")
    losses = column(lab.twin().train("raw", "log.every=1steps train.length=4ep"), "loss")
    means = [statistics.fmean(losses[step] for step in range(end - 7, end + 1)) for end in (8, 16)]
    assert run.best["value"] == pytest.approx(min(means))


def test_an_unfinished_search_shows_its_best_score_so_far_and_not_a_pruned_one(lab):
    scheduler = HyperBand([[(2, 1), (1, 3)]])
    sweeps.write(lab, space={"params.x": {"grid": [0.9, 0.3]}}, overrides={"train.length": "3ep"})
    lab.plan("bug", step=5, where="trial-0001")
    with contextlib.suppress(RunFailed):
        sweeps.run(lab, scheduler=scheduler)
    sweep = SweepDir.open("runs/sweep")
    assert sweeps.states(sweep) == ["pruned", "failed"] and sweep.best["point"] == 0
    assert searches.winner(sweep)["best"]["value"] == pytest.approx(1 / 4)
    assert "resume the job.\n\nexperiment_1: " in searches.in_taos_words(sweep.status["error"])


def test_an_evaluation_keeps_what_was_searched_unless_its_spec_says_otherwise(jobs):
    model = jobs.resources.create("user", "model", {"network_arch": "ssd"})
    space = {"params.nms.most": {}, "params.nms.overlap": {}}
    search = JobRecord("search", "user", "model/a", "train", None, {"automl": {"space": space}})
    job = JobRecord("job", "user", "model/a", "evaluate", "search", {})
    overrides, _ = jobs.form("model", model, "evaluate").read({"nms_config": {"top_k": 7}})
    kept = Planner(jobs.resources, job, model)._with_what_was_found(overrides, search)
    assert kept.keys() == overrides.keys() - {"params.nms.overlap"} and kept["params.nms.most"] == 7


def test_a_spec_may_lower_only_the_highest_rate_and_write_a_choice_as_tao_does(offered):
    overrides, idle = offered["ssd"].form("train").read(nested({ssd.MAX_RATE: 1e-5, ssd.NORM: "__L2__"}))
    params = offered["ssd"].checked(overrides).params
    assert (params["schedule"]["min_lr"], params["regularizer"]["type"], idle) == (1e-5, "L2", [])


def test_a_curves_keys_are_whole_epochs():
    steps, values = np.array([0, 2, 3, 4, 6, 7]), np.array([9, 8, 7, 6, math.nan, 5])
    assert results.by_epoch(steps / 3, values) == {"0": 9.0, "1": 7.0, "2": 6.0, "3": 5.0}
    assert results.by_epoch(np.array([3 + 1e-15]), np.ones(1)) == {"3": 1.0}


@pytest.mark.parametrize(
    ("outcome", "hung_at", "message"),
    [
        (STOPPED, 5.0, "Cancelled."),  # an earlier launch's hang
        (STOPPED, 15.0, "Cancelled. It stopped because rank 0 hung."),
        ("ValueError: a bug", 5.0, "Cancelled. ValueError: a bug"),
    ],
)
def test_a_cancel_hides_no_failure_or_hang_and_a_resume_forgets_them(jobs, outcome, hung_at, message):
    job = JobRecord("job", "user", "model/a", "train", None, {"action": "train"}, status="Running", launches=1)
    job.launched = 10.0
    jobs.folders.run(job).store.put_record(
        "status.json", {"state": "stopped", "reason": "rank 0 hung", "time": hung_at}
    )
    jobs.records.put_job(job)
    open_store(jobs.folders.job(job)).put_record("outcome-1.json", {"status": "Error", "message": outcome})
    jobs.cancel("user", "job", None)
    jobs.queue.look()
    assert jobs.records.job("user", "job").message == message
    jobs.resume("user", "job", None)
    assert jobs.records.job("user", "job").message == "Queued again."


@pytest.mark.parametrize("action", ["augment", "kmeans"])
def test_a_data_sets_other_actions_say_that_they_do_nothing(jobs, action):
    fields = schemas.NewDataset(type="object_detection", format="coco_raw").model_dump(exclude_unset=True)
    (job,) = jobs.post("user", "dataset", jobs.resources.create("user", "dataset", fields)["id"], None, [action])
    jobs.queue.look()
    ended = jobs.records.job("user", job)
    assert ended.status == "Done" and f"'{action}' has no effect" in ended.message
