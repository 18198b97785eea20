"""What the live page offers, in Chromium."""

import contextlib
import csv
import os
import pwd
import subprocess

import pages
import pandas
import pytest
import requests
import sweeps
import torch
from harness import wait_for, weights
from pages import chart, column, expect, of_run
from service import KEYS
from shown import HOSTILE

import runner
from runner.driver import actions
from runner.records import history, logs
from runner.records.attempts import Attempt

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory, browser):
    site = pages.Site(tmp_path_factory.mktemp("page"), browser)
    for name, lr, score in (("low", 0.001, 0.7), ("middle", 0.01, 0.9), ("high", 0.1, 0.8)):
        site.train(name, f"params.lr={lr}", f"params.score={score}")
    yield site
    site.service.close()


@pytest.fixture
def page(site):
    with site.page() as page:
        yield page


def downloaded(page, button):
    with page.expect_download() as waiting:
        button.click()
    return waiting.value


def test_the_table_is_searched_filtered_and_sorted_and_back_returns_to_it(site, page):
    page.show()
    assert column(page, "Runs", "lr") == ["0.1", "0.01", "0.001"]
    assert set(column(page, "Runs", "owner")) == {pwd.getpwuid(os.getuid()).pw_name}
    assert "gap" not in page.locator("th").all_inner_texts()  # in which they do not differ
    page.get_by_role("button", name="best val/acc").click()
    assert column(page, "Runs", "name") == ["low", "high", "middle"]
    for typed, names in (("MID", ["middle"]), ("lr < 0.05 best>0.8", ["middle"]), ("lr>=0.01", ["high", "middle"])):
        page.get_by_label("Search").fill(typed)
        assert column(page, "Runs", "name") == names
    page.get_by_label("State").select_option("finished")
    for name in ("high", "middle"):
        page.get_by_label(f"Overlay {name}").check()
    page.get_by_role("link", name="Config").click()
    assert column(page, "Config differences", "key") == ["params.score", "params.lr"]
    assert column(page, "Config differences", "high") == ["0.8", "0.1"]

    page.get_by_role("link", name="high").click()
    expect(page.locator("h1")).to_have_text("high")
    assert "find=lr" in page.get_by_role("link", name="Runs").get_attribute("href")
    page.go_back()
    page.reload()
    assert column(page, "Runs", "name") == ["high", "middle"] and column(page, "Config differences", "middle")
    page.go_back()
    expect(chart(page, "loss").locator("path.js-line")).to_have_count(2)


def test_charts_have_a_legend_a_search_three_axes_and_smoothing(site, page):
    page.show("/?run=low&run=high")
    card = chart(page, "loss")
    page.get_by_role("button", name="low").click()
    expect(card.locator("path.js-line")).to_have_count(1)
    values = [0.1 + 1 / step for step in range(1, 11)]
    assert pages.lines(card)[0]["y"] == pytest.approx(values)
    page.get_by_label("Find a metric").fill("LOS")
    expect(page.locator(".chart h3")).to_have_text(["loss"])

    page.get_by_label("Axis").select_option("epoch")
    assert pages.lines(card)[0]["x"] == pytest.approx([step / 5 for step in range(1, 11)])
    page.get_by_label("Axis").select_option("time")
    store = site.run("high").store
    times = {}
    for segment in history.segments(store):
        times |= history.contents(store, segment.name).times
    began = Attempt(store, 1).record["started"]
    assert pages.lines(card)[0]["x"] == pytest.approx([times[step] - began for step in range(1, 11)], abs=2e-3)
    page.get_by_label("Smoothing").fill("0.8")
    assert pages.lines(card)[1]["y"] == pytest.approx(list(pandas.Series(values).ewm(alpha=0.2).mean()))


def test_a_long_curve_comes_thinned_grows_by_its_news_and_is_whole_where_it_is_zoomed(site, page):
    run = site.train("long")
    writer = history.Writer(run.store, 2, 10)
    for step in range(11, 20_001):
        writer.add(step, {"loss": 9.0 if step == 12_345 else step % 7})
    writer.flush()
    page.show(of_run("long"))
    card = chart(page, "loss")
    (line,) = pages.lines(card)
    assert len(line["x"]) < 1300 and line["y"][line["x"].index(12_345)] == 9

    with page.expect_response(lambda reply: "histories" in reply.url and "20001" in reply.text()) as news:
        writer.add(20_001, {"loss": 3.5})
        writer.flush()
    assert len(news.value.body()) < 500
    wait_for(lambda: pages.lines(card)[0]["y"] == [*line["y"], 3.5])

    pages.drag(page, card, (0.5, 0.1), (0.55, 0.9))
    steps = list(range(10_100, 10_500))
    wait_for(lambda: set(steps) <= set(pages.lines(card)[0]["x"]))
    drawn = dict(zip(*(pages.lines(card)[0][name] for name in "xy"), strict=True))
    assert [drawn[step] for step in steps] == [step % 7 for step in steps]
    card.get_by_text("Reset zoom").click()
    assert card.locator(".plot").evaluate("plot => plot.layout.xaxis.range")[1] >= 20_001


def test_a_history_a_config_and_a_checkpoint_are_downloaded(site, page, tmp_path):
    run = site.run("middle")
    page.show(of_run("middle", "tab=checkpoints"))
    rows = list(csv.DictReader(downloaded(page, page.get_by_text("Metrics as CSV")).path().open()))
    assert [float(row["loss"]) for row in rows] == pytest.approx([0.01 + 1 / step for step in range(1, 11)])
    archive = downloaded(page, page.get_by_role("row").filter(has_text="best").get_by_role("button"))
    assert archive.suggested_filename == "middle-step-10.tar"
    subprocess.run(["tar", "-xf", archive.path(), "-C", tmp_path], check=True)
    actions.export(str(tmp_path / "middle-step-10"), str(tmp_path / "net.pt"))
    torch.testing.assert_close(torch.load(tmp_path / "net.pt"), weights(run), rtol=0, atol=0)
    page.get_by_role("link", name="Config").click()
    config = downloaded(page, page.get_by_text("Download config.yaml"))
    assert config.path().read_bytes() == (run.dir / "config.yaml").read_bytes()

    ticket = config.url.rpartition("/")[2]
    site.api.refused("GET", "run", status=401, headers={"Authorization": f"Bearer {ticket}"})
    assert requests.get(f"{site.service.url}/download/{site.api.token}", verify=site.service.ca).status_code == 401


def test_a_live_run_has_its_time_left_its_system_charts_and_a_log_that_follows(site, page):
    command = site.live("going", "train.length=3000steps")
    page.show(of_run("going", "tab=log"))
    expect(page.locator(".facts")).to_contain_text("time left")
    step = site.run("going").step + 25
    expect(page.locator("#log")).to_contain_text(f"line {step}\n")
    numbers = [int(line[5:]) for line in page.inner_text("#log").splitlines() if line.startswith("line ")]
    assert numbers == list(range(1, len(numbers) + 1))
    for tab in ("Charts", "Log"):
        page.get_by_role("link", name=tab).click()
    expect(page.locator("#log")).to_contain_text(f"line {step + 25}\n")
    assert page.locator("#log").evaluate(
        "log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop < log.clientHeight + 24"
    )
    left = site.api.ok("GET", "page/facts", params={"run": "going"})["changed"]
    assert left["seconds_left"] >= 0.1 * (3000 - left["step"])  # each step sleeps for that long
    page.get_by_role("link", name="System").click()
    assert 0.05 < pages.lines(chart(page, "Memory"))[0]["y"][-1] < 20
    pages.stop(command)


def test_the_whole_log_is_there_by_attempt_and_rank(site, page):
    run = site.train("talkative")
    attempt = Attempt.begin(run.store, {})
    said = "".join(f"línea {at} {'x' * 200}\n" for at in range(4000))
    writer, data = logs.LogWriter(attempt.store, 1), said.encode()
    for start in range(0, len(data), 70_001):  # so that parts end in the middle of a line
        writer.append(data[start : start + 70_001])
    logs.LogWriter(attempt.store, 0).append(b"10%\r\x1b[32m100%\x1b[0m\n")
    page.show(of_run("talkative", "tab=log"))
    expect(page.locator("#log")).to_have_text("100%")
    page.get_by_label("Rank").select_option("rank 1")
    expect(page.locator("#log")).to_contain_text("línea 3999")
    earlier = page.get_by_text("Show earlier lines")
    while earlier.is_visible():
        before = len(page.text_content("#log"))
        earlier.click()
        wait_for(lambda: len(page.text_content("#log")) > before)
    assert writer.part >= 2 and page.text_content("#log") == said
    assert downloaded(page, page.get_by_text("Download", exact=True)).path().read_bytes() == data
    page.get_by_label("Attempt").select_option("attempt 1")
    expect(page.locator("#log")).to_contain_text("Training on 1 worker")


def test_a_sweep_has_a_leaderboard_whose_trials_open_parallel_coordinates_and_importance(site, page):
    space = {"params.x": {"uniform": [0, 1]}, "params.kind": {"choice": ["a", HOSTILE]}}
    sweeps.write(site.lab, trials=8, space=space, overrides={"train.length": "2ep"})
    frame = sweeps.run(site.lab).frame()
    page.show(of_run("sweep"))
    by_hand = frame.assign(distance=(frame["params.x"] - 0.3).abs()).sort_values("distance")
    assert column(page, "Leaderboard", "trial") == list(by_hand["name"])
    assert page.locator(".importance dt").all_inner_texts() == ["x", "kind"]
    card = chart(page, "Parallel coordinates")
    assert any(each.startswith("</script>") for each in card.locator(".annotation-text").all_text_contents())
    assert page.locator("main img, main b, main a[href*=alert]").count() == 0

    pages.drag(page, card, (0.01, 0.5), (0.2, 0.01))  # the upper half of the first axis
    upper = by_hand[by_hand["params.x"] > (frame["params.x"].min() + frame["params.x"].max()) / 2]
    expect(page.get_by_role("table").get_by_role("link")).to_have_text(list(upper["name"]))
    page.reload()
    assert column(page, "Leaderboard", "trial") == list(upper["name"])
    card.get_by_text("Show all").click()
    trials = pandas.read_csv(downloaded(page, page.get_by_text("Trials as CSV")).path())
    assert list(trials["params.x"]) == pytest.approx(list(by_hand["params.x"]))
    page.get_by_role("link", name="Charts").click()
    expect(chart(page, "val/loss").locator("path.js-line")).to_have_count(8)
    page.get_by_role("link", name=by_hand["name"].iloc[0]).click()
    expect(page.locator("h1")).to_have_text(by_hand["name"].iloc[0])
    assert pages.lines(chart(page, "val/loss"))[0]["y"][-1] == pytest.approx(by_hand["distance"].iloc[0] ** 2 + 1 / 4)


def test_a_trial_that_is_tried_again_and_fails_at_the_same_step_has_its_new_curve(site, page):
    def fail(loss, *, retry):
        site.lab.plan("bug", step=3, where="trial-0000")
        with contextlib.suppress(runner.RunFailed):
            sweeps.run(site.lab, retry=retry)
        store = site.run("retried/trial-0000").store
        writer = history.Writer(store, Attempt.latest(store).number + 10, 2)
        writer.add(2, {"val/loss": loss})
        writer.flush()

    sweeps.write(site.lab, name="retried", space={"params.x": {"grid": [0]}})
    for loss in (5, 7):
        fail(loss, retry=loss == 7)
        page.show(of_run("retried", "tab=charts"))
        wait_for(lambda: pages.lines(chart(page, "val/loss"))[0]["y"] == [loss])
        # The forged row comes after the trial's end, when the page rightly stops asking. So it must have left by then.
        page.show()
        expect(page.get_by_role("img", name="val/loss", exact=True)).to_have_count(0)


def test_a_run_that_cannot_be_read_is_listed_as_such_and_spoils_no_overlay(site, page):
    site.lab.write("runs/later/run.json", '{"format": 99}')
    page.show("/?run=later&run=low")
    expect(page.get_by_role("row").filter(has_text="later")).to_contain_text("unreadable")
    assert pages.pieces(chart(page, "loss")) == 1
    page.get_by_role("link", name="later").click()
    expect(page.get_by_role("alert")).to_contain_text("has format 99")


def test_names_values_and_logs_stay_text(site, page):
    name = "<b>a & b %20\u3000%{x} +é"
    site.train(name, "params.logs=hostile", f"params.a='{HOSTILE}'")
    site.api.post(site.api.model(name=HOSTILE, spec={"train": {"length": "1steps"}}), "train")
    page.show()
    page.get_by_label(f"Overlay {name}").check()
    page.get_by_label("Overlay low").check()
    assert HOSTILE in column(page, "Runs", "a") and page.locator("td a", has_text="</script>").count() == 1
    for key in (HOSTILE, "constructor", "__proto__"):
        assert pages.hover(page, chart(page, key), 0.01) == [f"1 {name}, step 1"]
    page.get_by_role("link", name=name).click()
    for tab, count in (("Media", 3), ("Config", 1), ("Log", 1)):
        page.get_by_role("link", name=tab).click()
        expect(page.locator(".panel").get_by_text(HOSTILE)).to_have_count(count)
        assert page.inner_text("h1") == name and page.locator("main b, img[src=x]").count() == 0
    assert page.title() == f"{name} · runner"


def test_the_page_shows_who_is_logged_in_and_a_logout_ends_the_token(site):
    with site.page(logged_in=False) as page:
        page.show(of_run("low"))
        page.get_by_label("API key").fill("wrong")
        page.get_by_text("Log in").click()
        expect(page.get_by_role("alert")).to_have_text("The key is not known.")
        page.get_by_label("API key").fill(KEYS["second"])
        page.get_by_text("Log in").click()
        expect(page.locator("#user")).to_have_text("second")
        expect(page.locator("h1")).to_have_text("low")
        token = page.evaluate("JSON.parse(localStorage.getItem('runner /tao/')).token")
        page.get_by_text("Log out").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert "low" not in page.inner_text("body") and page.evaluate("localStorage.length") == 0
    other = site.service.client("second")
    assert "logged out" in other.refused("GET", "run", status=401, headers={"Authorization": f"Bearer {token}"})
    assert other.ok("GET", "run")


def test_the_routes_with_a_whole_run_answer_as_they_always_did(site):
    (entry,) = [each for each in site.api.ok("GET", "run") if each["name"] == "low"]
    assert entry == {"name": "low", "title": "low", "state": "finished", "progress": 1, "created": entry["created"]}
    found = site.api.ok("GET", "run/low")
    assert (found["state"], found["reason"]) == ("finished", "") and "Training on 1 worker" in found["log"]
    (run,) = found["report"]["runs"]
    assert run["curves"]["val/acc"] == [[5, 10], pytest.approx([0.68, 0.69]), []]
    assert run["config"]["params.logs"] == '"plain"' and run["checkpoints"][-1]["step"] == 10
