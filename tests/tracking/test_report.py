"""The report, in headless Chromium with no network."""

import kit
import numpy as np
import pages
import pytest
import sweeps
import torch
from click.testing import CliRunner
from harness import LAB
from pages import chart, column, expect
from shown import HOSTILE

import runner
from runner.cli import commands
from runner.records import history
from runner.tracking.report import page as report_page


@pytest.fixture
def report(lab, browser):
    page, troubles = browser.new_page(offline=True, viewport={"width": 1280, "height": 1400}), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or troubles.append(request.url))

    def opened(*runs):
        assert CliRunner().invoke(commands, ["report", *runs]).exit_code == 0
        page.goto((lab.folder / "report.html").as_uri())
        assert str(lab.folder / "runs") not in (lab.folder / "report.html").read_text()
        return page

    yield opened
    page.close()
    assert troubles == []


def pictures(run, cfg):
    run.keep(net=torch.nn.Linear(1, 1))
    run.validate("val", kit.Points(1), lambda batch: {"loss": cfg.scale / run.step**3})
    for _ in run.batches(kit.Points(24)):
        kit.fault(run.step + 1)
        image = runner.Image(torch.ones(4, run.step + 1), HOSTILE)
        run.log(**{"picture": image, HOSTILE: run.step, "constructor": float("nan"), "words": runner.Text(HOSTILE)})
        run.log(film=runner.Video(torch.rand(2, 4, 4)), spread=runner.Histogram(torch.randn(9)))


def test_runs_are_overlaid_with_hover_a_log_scale_restarts_pictures_and_their_differences(lab, report):
    lab.plan("network", step=5)
    for name, scale in (("<b>one", 8), ("two", 16)):
        overrides = f"name={name} train.length=4ep validate.metric=val/loss"
        lab.train(pictures, overrides, params={"scale": scale, "note": HOSTILE})
    page = report("runs/<b>one", "runs/two")
    card = chart(page, "val/loss")
    first, restart, second = pages.hover(page, card, 1 / 3)
    assert (first, second) == ("0.125 <b>one, step 4", "0.25 two, step 4")
    assert restart.startswith("Restart at step 4. ConnectionReset")
    card.get_by_label("log").check()
    assert card.locator(".plot").evaluate("plot => plot.layout.yaxis.type") == "log"
    assert pages.pieces(chart(page, HOSTILE)) == 2 and pages.pieces(chart(page, "constructor")) == 0

    page.get_by_role("link", name="Media").click()
    card = page.locator(".media").filter(has_text="picture · two")
    assert pages.picture_width(card) == 8
    card.get_by_label("step").fill("2")
    expect(card).to_contain_text("step 3")
    assert pages.picture_width(card) == 3
    expect(page.locator("img[src^='data:image/gif']")).to_have_count(2)
    expect(page.locator(".media .bars")).to_have_count(2)
    expect(page.locator(".media").get_by_text(HOSTILE)).to_have_count(4)
    assert page.locator("main b:not(.tip b), img[src=x]").count() == 0
    page.get_by_role("link", name="Config").click()
    assert column(page, "Config differences", "key") == ["params.scale"]
    assert "torch" in column(page, "Provenance", "key") and HOSTILE in column(page, "Config", "two")
    page.get_by_role("link", name="Checkpoints").click()
    expect(page.get_by_role("cell", name="best", exact=True)).to_have_count(2)
    page.get_by_role("link", name="two").click()
    expect(page.locator("h1")).to_have_text("two")
    assert page.get_by_role("button", name="Resume").count() == 0


def test_a_sweep_has_a_sortable_leaderboard_its_plots_and_trials_that_open(lab, report):
    space = {"params.x": {"loguniform": [0.01, 1]}, "params.kind": {"choice": ["a", HOSTILE]}}
    sweeps.write(lab, trials=10, space=space, scheduler="asha", overrides={"train.length": "3ep"})
    lab.plan("bug", step=1, where="trial-0001")
    frame = sweeps.run(lab).frame()
    page = report("runs/sweep")
    assert column(page, "Leaderboard", "trial") == list(frame["name"])
    assert column(page, "Leaderboard", "state")[-1] == "failed (bug)"
    for descending in (False, True):
        page.locator("th button").get_by_text("x", exact=True).click()
        by_x = frame.sort_values("params.x", ascending=not descending)
        assert column(page, "Leaderboard", "trial") == list(by_x["name"])
    points, failed = pages.traces(chart(page, "x"))
    assert sorted(points["x"]) == pytest.approx(sorted(frame["params.x"][:-1]))
    assert failed["x"] == pytest.approx([frame["params.x"].iloc[-1]])
    chart(page, "x").get_by_label("log").check()
    assert chart(page, "kind").locator(".plot").evaluate("plot => plot.layout.yaxis.type") == "log"
    assert "no score" in chart(page, "Parallel coordinates").locator(".annotation-text").all_text_contents()
    assert any(each.startswith("</script>") for each in chart(page, "kind").locator(".xtick").all_text_contents())
    assert page.locator("main img, main b:not(.tip b), main tspan").count() == 0
    page.get_by_role("link", name="Charts").click()
    assert len(pages.lines(chart(page, "val/loss"))) == 9
    page.get_by_role("table").get_by_role("link", name="trial-0001").click()
    expect(page.locator("#reason")).to_contain_text("ValueError: a planted bug")


def test_a_repeated_sweep_has_its_means_and_further_metrics(lab, report):
    sweeps.write(lab, space={"params.y": {"grid": [0]}}, repeats={"params.x": [0.3, 1.3]}, metrics=["val/other"])
    sweeps.run(lab, "train.length=1ep")
    page = report("runs/sweep")
    assert "Best: y=0, val/loss 1 ± 0.71, the mean of 2 repeats." in page.inner_text("main")
    cells = page.locator("table").first.locator("tbody tr").first.locator("td").all_inner_texts()
    assert cells[4:] == ["1 ± 0.71", "0.5", "2", "2", "-1 ± 0.71", "-0.5", "0", "0.3"]


def test_a_run_with_no_history_has_a_page_with_its_error(lab, report):
    with pytest.raises(runner.RunFailed):
        lab.train("bowl", "name=run params.fate=bug")
    assert "a bug in every step" in report("runs/run").inner_text("#reason")


def test_numbers_keep_the_digits_that_matter_and_a_name_that_looks_like_a_condition_is_found(lab, report):
    for name, seed, length in (("gap=0.5_a", 12345678901234567891, "2ep"), ("b", 12345678901234567892, "10ep")):
        values = [f"params.a={seed}", "params.score=99.9996", "params.gap=0", "params.lr=1234567.4"]
        runner.train(LAB / "shown.yaml", [f"name={name}", f"train.length={length}", *values], quiet=True)
    page = report("runs/gap=0.5_a", "runs/b")
    assert column(page, "Runs", "best val/acc") == ["99.9996"] * 2
    assert column(page, "Runs", "a") == ["12345678901234567891", "12345678901234567892"]
    assert pages.hover(page, chart(page, "loss"), 0.9)[1].startswith("1234567.")
    for typed, names in (("gap=0.5_a", ["gap=0.5_a"]), ("train.length>4ep", ["b"])):
        page.get_by_label("Search").fill(typed)
        assert column(page, "Runs", "name") == names


def test_equal_curves_are_smoothed_alike_however_long_their_runs_are(lab, report):
    for name, steps in (("long", 30_000), ("short", 2000)):
        writer = history.Writer(runner.train(LAB / "shown.yaml", [f"name={name}"], quiet=True).store, 2, None)
        for step in range(steps):
            writer.add(step, {"loss": 1 / (1 + step / 100)})
        writer.flush()
    page = report("runs/long", "runs/short")
    page.get_by_label("Smoothing").fill("0.9")
    first, second = (np.interp(500, each["x"], each["y"]) for each in pages.lines(chart(page, "loss"))[2:])
    assert first == pytest.approx(second, 0.03) and first > 1.1 / 6


def test_keys_share_the_room_for_pictures_and_each_gets_its_last_and_first_before_the_rest(lab):
    run = runner.train(LAB / "shown.yaml", ["name=run", "params.logs=pictures"], quiet=True)
    (shown,) = report_page.data([run], 5_000_000)["runs"]  # for six of them
    kept = {key: [each["step"] for each in entries if "source" in each] for key, entries in shown["media"].items()}
    assert kept == {"first": [1, 9, 10], "second": [1, 9, 10]}
