"""The live page in headless Chromium, from a real server over TLS under a prefix, and what its charts hold."""

import contextlib
import json
from urllib.parse import quote

from harness import LAB, Lab, wait_for
from playwright.sync_api import expect
from service import Service

import runner

PATIENCE = 90_000
expect.set_options(timeout=PATIENCE)


class Site:
    """One server and its storage, for a module's tests."""

    def __init__(self, folder, browser):
        self.lab, self.browser = Lab(folder), browser
        self.service = Service(self.lab).start()
        self.api = self.service.client()

    def train(self, name, *overrides):
        with contextlib.chdir(self.lab.folder):
            return runner.train(LAB / "shown.yaml", [f"name={json.dumps(name)}", *overrides], quiet=True)

    def start(self, name, *overrides):
        """From a terminal. Unless it is told otherwise, it goes on until it is stopped."""
        endless = ["train.length=100000steps", "params.delay=0.1"]
        return self.lab.start("train", LAB / "shown.yaml", f"name={name}", *endless, *overrides)

    def run(self, name):
        return runner.RunDir(runner.storage.open_store(self.lab.folder / "runs" / name))

    def live(self, name, *overrides):
        command = self.start(name, *overrides)
        wait_for(lambda: self.run(name).exists and self.run(name).step > 5)
        return command

    @contextlib.contextmanager
    def page(self, *, logged_in=True):
        """It fails the test on an error of a script, or a request to anyone else."""
        context = self.browser.new_context(ignore_https_errors=True, viewport={"width": 1280, "height": 1000})
        page, troubles = context.new_page(), []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on("dialog", lambda dialog: troubles.append(dialog.message))
        ours = (self.service.url, "blob:", "data:")
        page.on("request", lambda request: request.url.startswith(ours) or troubles.append(request.url))
        if logged_in:
            session = json.dumps({"user_id": self.api.user, "token": self.api.token})
            context.add_init_script(f"localStorage.setItem('runner /tao/', {json.dumps(session)})")
        page.show = lambda address="/": page.goto(f"{self.service.url}/#{address}")
        yield page
        context.close()
        assert troubles == []


def of_run(name, query=""):
    return f"/run/{quote(name)}" + (f"?{query}" if query else "")


def stop(command):
    command.terminate()
    assert command.wait(120) == 143, command.output()


def polls(page, count=2):
    """Returns once the page has asked the server so many more times, and drawn the answers."""
    for _ in range(count + 1):
        with page.expect_response(lambda reply: "/page/facts" in reply.url or "/page/runs" in reply.url):
            pass


def column(page, table, title):
    """The text of a column's cells."""
    found = page.get_by_role("table", name=table, exact=True)
    found.locator("tbody tr").first.wait_for()
    at = found.locator("th").all_inner_texts().index(title)
    return found.locator(f"tbody td:nth-child({at + 1})").all_inner_texts()


def chart(page, title):
    """Its card, once it has drawn something."""
    card = page.locator(".chart").filter(has=page.get_by_role("img", name=title, exact=True))
    card.scroll_into_view_if_needed()
    card.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return card


def traces(card):
    return card.locator(".plot").evaluate("plot => plot.data")


def lines(card):
    return [each for each in traces(card) if "lines" in each["mode"]]


def pieces(card):
    """How many unbroken lines are drawn."""
    return card.locator(".scatterlayer path.js-line").count()


def hover(page, card, share=0.5):
    """The tip's lines, so far along the axis."""
    box = card.locator(".nsewdrag").first.bounding_box()
    x = box["x"] + box["width"] * share

    def shown():
        page.mouse.move(x, box["y"] + 30)
        page.mouse.move(x, box["y"] + 40, steps=2)
        page.wait_for_timeout(120)  # Plotly looks at the pointer twenty times a second
        return card.locator(".tip").is_visible()

    wait_for(shown)
    return card.locator(".tip").inner_text().splitlines()


def drag(page, card, start, end):
    """Between two points, given as shares of the chart's width and height."""
    box = card.locator(".nsewdrag").first.bounding_box()
    first, last = ((box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end))
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=4)
    page.mouse.up()


def picture_width(card):
    return card.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)")
