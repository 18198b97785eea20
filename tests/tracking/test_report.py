"""The report, in headless Chromium."""

import kit
import pytest
import sweeps
import torch
from click.testing import CliRunner

import runner
from runner.cli import commands
from runner.tracking import curves

HOSTILE = "</script><img src=x onerror=alert(1)><b>DATA"


@pytest.fixture
def report(lab, browser):
    page, troubles = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or troubles.append(request.url))

    def opened(*runs):
        assert CliRunner().invoke(commands, ["report", *runs]).exit_code == 0
        page.goto((lab.folder / "report.html").as_uri())
        assert str(lab.folder / "runs") not in page.content()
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


def column(table, at):
    return table.locator(f"tbody td:nth-child({at})").all_inner_texts()


def test_runs_are_overlaid_with_hover_a_log_scale_restarts_pictures_and_their_differences(lab, report):
    lab.plan("network", step=5)
    for name, scale in (("<b>one", 8), ("two", 16)):
        lab.train(
            pictures, f"name={name} train.length=4ep validate.metric=val/loss", params={"scale": scale, "note": HOSTILE}
        )
    page = report("runs/<b>one", "runs/two")
    chart = page.locator(".chart").first
    canvas, box = chart.locator("canvas"), chart.locator("canvas").bounding_box()
    canvas.hover(position={"x": 50 + (box["width"] - 62) * (0.01 + 1 / 3) / 1.02, "y": 50})
    lines = chart.locator(".tip").inner_text().splitlines()
    assert lines[:2] == ["0.125 <b>one, step 4", "0.25 two, step 4"] and lines[2].startswith(
        "Restart at step 4. ConnectionReset"
    )
    page.mouse.move(0, 0)
    linear = canvas.screenshot()
    chart.get_by_label("log").check()
    assert canvas.screenshot() != linear

    card = page.locator(".media").filter(has_text="picture · two")
    assert card.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 8
    card.get_by_label("step").fill("2")
    assert (
        card.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 3
        and "step 3" in card.inner_text()
    )
    assert page.locator("img[src^='data:image/gif']").count() == 2
    assert column(page.locator("h2:text('Config differences') + .card"), 1) == ["params.scale"]
    assert "best" in column(page.locator("h2:text('Checkpoints') + .card"), 5)
    assert "torch" in column(page.locator("h2:text('Provenance') + .card"), 1)
    assert page.locator("main b:not(.tip b), img[src=x]").count() == 0 and page.get_by_text(HOSTILE).count() >= 6


def test_a_sweep_has_a_sortable_leaderboard_its_curves_and_a_plot_for_each_parameter(lab, report):
    space = {"params.x": {"loguniform": [0.01, 1]}, "params.kind": {"choice": ["a", HOSTILE]}}
    sweeps.write(lab, trials=10, space=space, scheduler="asha", overrides={"train.length": "3ep"})
    lab.plan("bug", step=1, where="trial-0001")
    sweep = sweeps.run(lab)
    page = report("runs/sweep")
    board = page.locator("table").first
    assert column(board, 2) == list(sweep.frame()["name"]) and column(board, 3)[-1] == "failed (bug)"
    for descending in (False, True):
        board.get_by_text("x", exact=True).click()
        assert column(board, 2) == list(sweep.frame().sort_values("params.x", ascending=not descending)["name"])
    assert page.locator(".chart h3").all_inner_texts()[:3] == ["val/loss by x", "val/loss by kind", "val/loss"]
    for chart in page.locator(".chart").all()[:3]:
        chart.locator("canvas").hover()
        assert "trial-" in chart.locator(".tip").inner_text()


def test_a_repeated_sweep_has_its_means_and_further_metrics(lab, report):
    sweeps.write(lab, space={"params.y": {"grid": [0]}}, repeats={"params.x": [0.3, 1.3]}, metrics=["val/other"])
    sweeps.run(lab, "train.length=1ep")
    page = report("runs/sweep")
    assert "Best: y=0, val/loss 1 ± 0.71, the mean of 2 repeats." in page.inner_text("main")
    cells = page.locator("table").first.locator("tbody tr").first.locator("td").all_inner_texts()
    assert cells[3:] == ["1 ± 0.71", "0.5", "2", "2", "-1 ± 0.71", "-0.5", "0", "0.3"]


def test_a_run_with_no_history_has_a_page_with_its_error(lab, report):
    with pytest.raises(runner.RunFailed):
        lab.train("bowl", "name=run params.fate=bug")
    assert "a bug in every step" in report("runs/run").inner_text("main")


def test_thinning_keeps_the_ends_and_every_spike():
    values = dict.fromkeys(range(100_000), 1.0) | {12_345: 9.0, 70_000: -9.0, 5: float("nan")}
    points = dict(zip(*curves.thinned(values, 100), strict=True))
    assert len(points) <= 102 and list(points) == sorted(points)
    assert {0: 1, 12_345: 9, 70_000: -9, 99_999: 1}.items() <= points.items()
