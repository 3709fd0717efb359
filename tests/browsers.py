"""Chromium and Firefox, as installed, behind the same few calls.

Playwright drives only its own build of Firefox, so the system's is driven by WebDriver BiDi.
A test file gets `show` with `pytest_plugins = ["browsers"]`.
"""

import base64
import itertools
import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

# WebDriver's codes for the keys that type nothing.
KEYS = {
    **{"Tab": "\ue004", "Enter": "\ue006", "Shift": "\ue008", "Escape": "\ue00c"},
    **{"ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015"},
}


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]}")


class Browser:
    """One tab. `faults` gathers its script errors, dialogs and requests to the network."""

    def wait(self, expression):
        deadline = time.monotonic() + 20
        while not self.evaluate(expression):
            assert time.monotonic() < deadline, f"never true: {expression}; {self.faults}"
            time.sleep(0.01)

    def settle(self):
        self.wait("document.readyState === 'complete' && !document.querySelector('[aria-busy]')")

    def texts(self, selector):
        return self.evaluate(f"{self._all(selector)}.map((node) => node.textContent)")

    def text(self, selector):
        return self.texts(selector)[0]

    def box(self, selector):
        return self.evaluate(f"{self._all(selector)}[0].getBoundingClientRect().toJSON()")

    def sees(self, selector):
        """Whether it is all in the window, with nothing over its top, middle or bottom."""
        return self.evaluate(f"""(() => {{
            const node = {self._all(selector)}[0], box = node.getBoundingClientRect();
            return box.height > 0 && [box.top + 2, box.top + box.height / 2, box.bottom - 2].every(
                (y) => node.contains(document.elementFromPoint(box.left + box.width / 2, y)));
        }})()""")

    def point(self, selector, across=0.5, down=0.5, text="", click=False):
        """Scroll to the first match that holds `text`, and move the real pointer onto it."""
        x, y = self.evaluate(f"""(() => {{
            const node = {self._all(selector)}.find(
                (node) => (node.closest("li") ?? node).textContent.includes({json.dumps(text)}));
            if (!node.closest("#figure")) node.scrollIntoView({{ block: "nearest" }});
            const box = node.getBoundingClientRect();
            return [box.left + {across} * box.width, box.top + {down} * box.height];
        }})()""")
        self.mouse(round(x), round(y), click)

    def click(self, selector, *place, text=""):
        self.point(selector, *place, text=text, click=True)

    def note_request(self, url):
        if not url.startswith(("file:", "data:")):
            self.faults.append(url)

    @staticmethod
    def _all(selector):
        return f"[...document.querySelectorAll({json.dumps(selector)})]"


class Chromium(Browser):
    def __init__(self, page):
        self.page, self.frame, self.faults = page, page, []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: self.faults.append(fault))
        page.on("request", lambda request: self.note_request(request.url))

    def open(self, url, width=1200, height=800):
        self.page.goto("about:blank")
        self.page.set_viewport_size({"width": width, "height": height})
        self.page.goto(url)
        self.frame = self.page

    def enter_frame(self):
        self.frame = self.page.frames[1]

    def reload(self):
        self.page.reload()

    def evaluate(self, expression):
        return self.frame.evaluate(expression)

    def mouse(self, x, y, click):
        self.settle()
        (self.page.mouse.click if click else self.page.mouse.move)(x, y)
        self.settle()

    def settle(self):
        """A frame has its own process: the pointer meets what it last painted, and comes late."""
        if self.frame is not self.page:
            for _ in range(4):
                self.evaluate("new Promise((done) => requestAnimationFrame(done))")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def screenshot(self):
        return self.page.screenshot()

    def download(self):
        """Click Save, and return the file's name and content."""
        with self.page.expect_download() as download:
            self.click("#save")
        return download.value.suggested_filename, download.value.path().read_bytes()


class Firefox(Browser):
    def __init__(self, socket, downloads):
        self.socket, self.downloads, self.faults = socket, downloads, []
        self.ids = itertools.count()
        self.send("session.new", capabilities={})
        events = ["log.entryAdded", "browsingContext.userPromptOpened", "network.beforeRequestSent"]
        self.tab = self.frame = self.send("browsingContext.create", type="tab")["context"]
        self.send("session.subscribe", events=events, contexts=[self.tab])

    def send(self, method, **params):
        number = next(self.ids)
        self.socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while True:
            reply = json.loads(self.socket.recv(timeout=60))
            if reply.get("id") == number:
                assert reply["type"] == "success", reply
                return reply["result"]
            event = reply["params"]
            if "request" in event:
                self.note_request(event["request"]["url"])
            elif event.get("level", "error") == "error":
                self.faults.append(event)

    def on_tab(self, command, **params):
        return self.send(f"browsingContext.{command}", context=self.tab, **params)

    def open(self, url, width=1200, height=800):
        self.on_tab("navigate", url="about:blank", wait="complete")
        self.on_tab("setViewport", viewport={"width": width, "height": height})
        self.on_tab("navigate", url=url, wait="complete")
        self.frame = self.tab

    def enter_frame(self):
        (tab,) = self.send("browsingContext.getTree", root=self.tab)["contexts"]
        self.frame = tab["children"][0]["context"]

    def reload(self):
        self.on_tab("reload", wait="complete")

    def evaluate(self, expression):
        reply = self.send(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self.frame},
            awaitPromise=False,
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self.send("input.performActions", context=self.frame, actions=[source])

    def mouse(self, x, y, click):
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp") if click]
        self.act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *presses])

    def press(self, *keys):
        actions = []
        for key in keys:
            codes = [KEYS.get(part, part) for part in key.split("+")]
            actions += [{"type": "keyDown", "value": code} for code in codes]
            actions += [{"type": "keyUp", "value": code} for code in reversed(codes)]
        self.act("key", actions)

    def screenshot(self):
        return base64.b64decode(self.on_tab("captureScreenshot")["data"])

    def download(self):
        self.click("#save")
        for _ in range(1000):
            for path in self.downloads.glob("*.png"):
                content = path.read_bytes()
                if b"IEND" in content[-12:]:
                    path.unlink()
                    return path.name, content
            time.sleep(0.02)
        pytest.fail("nothing was saved")


@contextmanager
def chromium(folder):
    path = installed("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        yield Chromium(browser.new_page(offline=True))


@contextmanager
def firefox(folder):
    path = installed("firefox", "firefox-esr")
    settings = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder),
        "browser.download.alwaysOpenPanel": False,
    }
    lines = (f'user_pref("{key}", {json.dumps(value)});\n' for key, value in settings.items())
    (folder / "user.js").write_text("".join(lines))
    command = [path, "--headless", "--profile", folder, "--remote-debugging-port", "0"]
    log = folder / "log.txt"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            for _ in range(1200):
                if listening := re.search(r"listening on (ws://\S+)\n", log.read_text()):
                    break
                time.sleep(0.05)
            assert listening, log.read_text()
            with connect(f"{listening[1]}/session", max_size=None, proxy=None) as socket:
                yield Firefox(socket, folder)
        finally:
            process.terminate()


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    launch = {"chromium": chromium, "firefox": firefox}[request.param]
    with launch(tmp_path_factory.mktemp("browser")) as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Open a report, or a notebook that holds it. Any fault in the browser fails the test."""

    def open_page(report, address="", size=(1200, 800), notebook=False):
        path = tmp_path / "page.html"
        markup = f'<body style="margin: 0">{report._repr_html_()}' if notebook else report.html
        path.write_text(markup, encoding="utf-8")
        browser.open(path.as_uri() + address, *size)
        if notebook:
            browser.enter_frame()
        browser.settle()
        return browser

    browser.faults.clear()
    yield open_page
    assert not browser.faults
