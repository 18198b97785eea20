"""What went wrong for people who used the live page. All of it runs in Chromium, over TLS and under a prefix."""

import re
import shutil
import threading

import pages
import pytest
import sweeps
from harness import wait_for
from pages import chart, column, expect, of_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory, browser):
    site = pages.Site(tmp_path_factory.mktemp("page"), browser)
    # A hang takes 20 s to be called one, so it begins now and its tests come last.
    site.hung = site.start("hung", "params.hangs=true", "guards.hang=1h")
    yield site
    site.service.close()


@pytest.fixture
def page(site):
    with site.page() as page:
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_stop_acts_on_the_run_in_the_heading_although_a_newer_one_has_begun(site, page):
    site.live("watched")
    page.show()
    page.get_by_role("link", name="watched").click()
    expect(page.locator("#state")).to_have_text("running")
    newer = site.live("newer")
    pages.polls(page, 1)
    button(page, "Stop").click()
    expect(page.locator("#state")).to_have_text("stopped")
    assert page.inner_text("h1") == "watched" and site.run("newer").state == "running"
    pages.stop(newer)


def test_while_a_slow_run_loads_no_button_acts_on_the_one_before(site, page):
    for name in ("quick", "slow"):
        pages.stop(site.live(name))
    page.show(of_run("quick"))
    expect(button(page, "Resume")).to_be_enabled()
    held = []
    page.route("**/page/facts?run=slow*", lambda route: held.append(route), times=1)
    page.show(of_run("slow"))
    wait_for(lambda: page.wait_for_timeout(50) or held)
    assert button(page, "Resume").count() == 0 and "quick" not in page.inner_text("main")
    held[0].continue_()
    button(page, "Resume").click()
    expect(page.locator("#state")).to_have_text("running")
    assert page.inner_text("h1") == "slow" and site.run("quick").state == "stopped"
    button(page, "Stop").click()
    expect(page.locator("#state")).to_have_text("stopped")


def test_a_link_to_a_deleted_run_says_not_found(site, page):
    site.train("doomed")
    page.show(of_run("doomed"))
    expect(page.locator("h1")).to_have_text("doomed")
    shutil.rmtree(site.run("doomed").dir)
    expect(page.locator("h1")).to_have_text("Not found")
    for address in ("doomed", of_run("hung/trial-0001"), of_run("../runs"), "/run/%"):  # the first is the old form
        page.show(address)
        expect(page.locator("main")).to_contain_text("There is no run")
        assert page.locator("main button").count() == 0

    site.train("doomed", "params.lr=7")
    page.show(of_run("doomed"))
    assert pages.lines(chart(page, "loss"))[0]["y"][0] == 8  # and nothing of the one that had its name


def test_a_failure_from_the_terminal_is_shown_after_a_resume_and_a_stop_on_the_page(site, page):
    pages.stop(site.live("fickle"))
    page.show(of_run("fickle"))
    button(page, "Resume").click()
    expect(page.locator("#reason")).to_contain_text("At step")
    button(page, "Stop").click()
    expect(page.locator("#state")).to_have_text("stopped")
    site.lab.write("fail-fickle", "")
    assert site.start("fickle").wait(120) == 1
    expect(page.locator("#state")).to_have_text("failed")
    reason = page.inner_text("#reason")
    assert "ValueError: the bug from the terminal" in reason and "Cancelled" not in reason


def test_a_sort_a_scroll_a_hover_a_zoom_and_a_drag_outlast_the_refreshes(site, page):
    command = site.live("moving")
    site.train("still")
    page.set_viewport_size({"width": 600, "height": 1000})
    page.show("/?run=moving&run=still")
    for _ in range(2):
        page.locator("th.name button").click()
    table = page.locator(".scroll").first
    table.evaluate("table => table.scrollLeft = 60")
    card = chart(page, "loss")
    pages.drag(page, card, (0.05, 0.1), (0.5, 0.9))
    expect(card.get_by_text("Reset zoom")).to_be_visible()
    zoomed = card.locator(".plot").evaluate("plot => plot.layout.xaxis.range")
    tip, scrolled, count = pages.hover(page, card), page.evaluate("scrollY"), len(pages.lines(card)[-1]["x"])

    wait_for(lambda: page.wait_for_timeout(200) or len(pages.lines(card)[-1]["x"]) > count + 10)
    names = column(page, "Runs", "name")
    assert names == sorted(names, reverse=True) and table.evaluate("table => table.scrollLeft") == 60
    assert card.locator(".tip").is_visible() and card.locator(".tip").inner_text().splitlines() == tip
    assert card.locator(".plot").evaluate("plot => plot.layout.xaxis.range") == zoomed
    assert page.evaluate("scrollY") == scrolled > 0

    page.show(of_run("moving", "tab=media"))
    slider = page.get_by_label("step")
    expect(page.locator(".media img")).to_be_visible()
    box = slider.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    held = slider.input_value()
    pages.polls(page, 1)
    assert slider.input_value() == held
    page.mouse.move(box["x"] - 5, box["y"] + box["height"] / 2)  # the drag is still on
    page.mouse.up()
    pages.polls(page, 1)
    assert slider.input_value() == "0" and pages.picture_width(page.locator(".media")) == 1
    pages.stop(command)


@pytest.mark.parametrize("width", [1280, 390])
def test_values_stay_whole_in_a_table_that_scrolls_and_long_names_are_told_apart(site, page, width):
    rates = ["0.03532", "0.0001234", "0.5"]
    names = [f"wide-resnet-with-a-cosine-schedule-{each}-and-strong-augmentation-final" for each in ("aa", "bb", "cc")]
    for at, (name, rate) in enumerate(zip(names, rates, strict=True)):
        if not site.run(name).exists:
            site.train(name, f"params.lr={rate}", *(f"params.{key}=0.000{at + 1}234" for key in "abcde"))
    page.set_viewport_size({"width": width, "height": 900})
    page.show("/?find=wide-resnet&sort=%2Bname&" + "&".join(f"run={name}" for name in names))
    assert column(page, "Runs", "lr") == rates and column(page, "Runs", "e") == ["0.0001234", "0.0002234", "0.0003234"]
    lines_of_each_cell = """cells => cells.map(cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return [range.getClientRects().length, cell.scrollWidth <= cell.clientWidth];
    })"""
    assert page.locator("td.setting").evaluate_all(lines_of_each_cell) == [[1, True]] * 18
    assert page.locator(".scroll").first.evaluate("table => table.scrollWidth > table.clientWidth")
    chart(page, "loss")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for labels in (column(page, "Runs", "name"), page.locator(".legend button").all_inner_texts()):
        assert [re.findall("aa|bb|cc", each) for each in labels] == [["aa"], ["bb"], ["cc"]]
        assert all(each.startswith("wide-") and "…" in each for each in labels)


def test_values_that_cannot_be_drawn_are_marked_and_leave_a_gap(site, page):
    site.train("broken", "params.logs=broken")
    page.show(of_run("broken"))

    def marks(card):
        return [each["x"] for each in pages.traces(card) if each["mode"] == "markers"]

    for key, steps, pieces in (("once", [5], 2), ("stretch", [4, 5, 6, 7], 2), ("always", list(range(1, 11)), 0)):
        card = chart(page, key)
        assert (marks(card), pages.pieces(card)) == ([steps], pieces) and "NaN or infinite" in card.inner_text()
        assert card.locator(".points path").count() == len(steps)
    assert pages.hover(page, chart(page, "once"), 4 / 9)[0].startswith("NaN broken, step 5")

    card = chart(page, "signed")
    assert (marks(card), pages.pieces(card)) == ([], 1)
    card.get_by_label("log").check()
    expect(card).to_contain_text("zero or below")
    assert (marks(card), pages.pieces(card)) == ([[3, 4]], 2)
    page.get_by_label("Smoothing").fill("0.6")
    wait_for(lambda: len(pages.lines(chart(page, "once"))) == 2)
    assert [each["y"][4] for each in pages.lines(chart(page, "once"))] == [None, None]


def test_each_large_picture_loads_when_it_is_shown(site, page):
    site.train("pictures", "params.logs=pictures")
    fetched = []
    page.on("request", lambda request: "/page/file" in request.url and fetched.append(request.url))
    page.show(of_run("pictures", "tab=media"))
    cards = [page.locator(".media").filter(has_text=key) for key in ("first", "second")]
    assert [pages.picture_width(card) for card in cards] == [510, 510] and len(fetched) == 2
    for card in cards:
        for step in range(1, 11):
            card.get_by_label("step").fill(str(step - 1))
            expect(card.locator(".head span")).to_have_text(f"step {step}")
            assert pages.picture_width(card) == 500 + step


def test_a_failed_or_hung_trial_shows_its_traceback(site, page):
    space = {"params.fate": {"grid": ["none", "bug", "sleep"]}}
    overrides = {"train.length": "1ep", "guards.hang": "2s", "workers.restarts": 0}
    sweeps.write(site.lab, name="troubled", space=space, overrides=overrides)
    assert sweeps.states(sweeps.run(site.lab)) == ["finished", "failed", "failed"]
    page.show(of_run("troubled"))
    assert column(page, "Leaderboard", "state") == ["finished", "failed (bug)", "failed (hang)"]
    page.get_by_text("ValueError: a bug in every step").first.click()
    expect(page.locator(".failure[open] pre")).to_contain_text('raise ValueError("a bug in every step")')
    for trial, line in (("trial-0001", "raise ValueError("), ("trial-0002", "time.sleep(3600 if")):
        page.get_by_role("table").get_by_role("link", name=trial).click()
        expect(page.locator("h1")).to_have_text(trial)
        assert line in page.inner_text("#reason") and "bowl.py" in page.inner_text("#reason")
        assert not button(page, "Resume").is_visible()
        page.go_back()


def test_a_finished_evaluate_job_shows_its_scores(site, page):
    api = site.api
    trained, evaluated = api.post(api.model(name="scored", spec={"train": {"length": "1ep"}}), "train", "evaluate")
    page.show()
    page.get_by_role("link", name="scored · evaluate").click()
    expect(page.locator("#state")).to_have_text("finished")
    scores = dict(zip(column(page, "Scores", "metric"), column(page, "Scores", "value"), strict=True))
    assert float(scores["val/loss"]) == pytest.approx(api.run(trained).best["value"], 1e-5)
    assert scores["val/index"] == "10" and api.ok("GET", evaluated)["status"] == "Done"
    expect(page.locator("#log")).to_contain_text("Evaluated the weights of step 4")


def test_nine_curves_near_one_have_enough_digits_and_nine_colours(site, page):
    names = [f"near-{at}" for at in range(1, 10)]
    for at, name in enumerate(names, 1):
        site.train(name, f"params.score=0.99999{at}", "params.gap=1e-6")
    page.show("/?find=near-&sort=%2Bname")
    for name in names:
        page.get_by_label(f"Overlay {name}").check()
    assert column(page, "Runs", "best val/acc") == [f"0.99999{at}9" for at in range(9)]
    card = chart(page, "val/acc")
    expect(card.locator("path.js-line")).to_have_count(9)
    assert len(set(card.locator("path.js-line").evaluate_all("all => all.map(line => line.style.stroke)"))) == 9
    ticks = card.locator(".ytick").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 2 and all(float(each) == pytest.approx(0.999995, abs=1e-5) for each in ticks)
    assert [line.split()[0] for line in pages.hover(page, card, 0.95)] == [f"0.99999{at}9" for at in range(9)]


def test_a_double_click_resumes_once(site, page):
    pages.stop(site.live("twice"))
    posts = []
    page.on("request", lambda request: request.url.endswith("/resume?") and posts.append(request))
    page.show(of_run("twice"))
    button(page, "Resume").dblclick()
    expect(page.locator("#state")).to_have_text("running")
    assert len(posts) == 1 and page.inner_text("[role=alert]") == ""
    button(page, "Stop").click()
    expect(page.locator("#state")).to_have_text("stopped")

    statuses = []  # and two people at once
    clients = [site.service.client(name) for name in ("first", "second")]
    threads = [
        threading.Thread(target=lambda api=api: statuses.append(api.send("POST", "run/twice/resume").status_code))
        for api in clients
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert sorted(statuses) == [200, 400]
    site.api.ok("POST", "run/twice/stop", status=200)


def test_a_server_that_is_down_gets_a_notice_which_goes_when_it_is_back(site, page):
    site.train("waiting")
    page.show(of_run("waiting"))
    card = chart(page, "loss")
    site.service.kill()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    button(page, "Metrics as CSV").click()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    assert page.inner_text("h1") == "waiting" and pages.pieces(card) == 1
    site.service.start()
    expect(page.locator("[role=alert]")).to_be_hidden()
    assert pages.lines(card)[0]["x"] == list(range(1, 11))


def test_a_run_that_hangs_in_a_loader_process_shows_the_users_line_first(site, page):
    page.show(of_run("hung"))
    expect(page.locator("#reason")).to_contain_text("the line that hangs")
    said, place, line, *_ = page.inner_text("#reason").splitlines()
    assert "has made no progress" in said and re.search(r"shown.py:\d+ in __getitem__", place)
    assert line.strip() == "time.sleep(3600)  # the line that hangs"
    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_role("row").filter(has_text="hung")).to_contain_text("running (no progress)")


def test_a_hung_run_is_stopping_and_then_stopped_with_the_hang_as_its_reason(site, page):
    page.show(of_run("hung"))
    expect(page.locator("#reason")).to_contain_text("has made no progress")
    button(page, "Stop").click()
    assert page.inner_text("#state") == "stopping" and button(page, "Stop").is_disabled()
    expect(page.locator("#state")).to_have_text("stopped")
    assert re.search(r"hung: rank 0 made no progress.*shown.py:\d+ in __getitem__", page.inner_text("#reason"))
    site.hung.wait(60)
    assert site.run("hung").summary()["attempts"] == 1  # so it was not guards.hang that ended it


@pytest.mark.soak
def test_a_hang_that_keeps_a_core_busy_is_stopped_without_saving_on_request(site, page):
    command = site.live("spinning", "params.spins=true", "guards.hang=never")
    page.show(of_run("spinning"))
    button(page, "Stop").click()
    expect(page.locator("#reason")).to_contain_text("in main")
    assert page.inner_text("#state") == "stopping"
    button(page, "Stop without saving").click()
    expect(page.locator("#state")).to_have_text("stopped")
    assert "it hung: rank 0" in page.inner_text("#reason") and command.wait(60) == 143
