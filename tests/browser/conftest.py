"""The example page in headless Chromium, served from loopback."""

import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest

PAGE_DIRECTORY = Path(__file__).parents[2] / "export" / "browser"
OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
TIMEOUT_MS = 60_000


class RequestHandler(http.server.SimpleHTTPRequestHandler):
    """Serves the page, and delegates `model.tflite` to the server's `send_model`."""

    def do_GET(self):
        if self.path == "/model.tflite":
            self.server.send_model(self)
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


class AppPage:
    """A page object: the user actions and DOM reads that the tests need."""

    def __init__(self, page):
        self.page = page

    def select_file(self, path):
        self.page.set_input_files("#file", path)
        self.wait_until_loaded()

    def wait_until_loaded(self):
        self.page.wait_for_function(
            "() => progress.hidden && !document.getElementById('status').querySelector('code')"
        )

    def search_entities(self, text, selector="#entity"):
        """Types `text`, and returns the names in the listbox."""
        self.page.fill(selector, text)
        return self.get_texts("[role=option]:visible bdi")

    def select_entity(self, text, selector="#entity"):
        self.page.fill(selector, text)
        self.page.press(selector, "Enter")

    def run_query(self, entity, query_text):
        self.select_entity(entity)
        self.select_query(query_text)

    def select_query(self, query_text):
        self.page.click("#other-query")
        self.page.get_by_role("option", name=query_text, exact=True).click()

    def add_fact(self, entity, fact_text):
        self.select_entity(entity, "#new-answer")
        self.page.select_option("#new-query", label=fact_text)
        self.page.click("#add")

    def show_all(self, button):
        while self.page.is_visible(button):
            self.page.click(button)

    def wait_for_title(self, text):
        self.page.get_by_role("heading", name=text, exact=True).wait_for()

    def get_focused(self):
        """Returns the focused element's id, or its text if it has none."""
        return self.page.evaluate("() => (x => x.id || x.textContent)(document.activeElement)")

    def get_texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def get_text(self, selector):
        return self.page.text_content(selector)

    def get_scores(self):
        titles = self.page.locator(".value").evaluate_all("values => values.map(x => x.title)")
        return [float(title.split()[1]) for title in titles]


@pytest.fixture(scope="module")
def open_page():
    """Yields a function that loads the page. Page errors and requests to other hosts fail."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    if not (PAGE_DIRECTORY / "node_modules" / "@litertjs" / "core").exists():
        pytest.skip("run `npm install --prefix export/browser`")

    handler = functools.partial(RequestHandler, directory=PAGE_DIRECTORY)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        playwright.sync_playwright() as driver,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = driver.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        origin, errors = f"http://127.0.0.1:{server.server_port}/", []
        page.route(lambda url: not url.startswith(origin), lambda route: errors.append(route))
        page.on("pageerror", lambda error: errors.append(error))

        def load_page(send_model=lambda request: request.send_error(404)):
            server.send_model = send_model
            page.goto(origin)
            return AppPage(page)

        yield load_page
        server.shutdown()
    assert not errors


@pytest.fixture(scope="module")
def app(open_page):
    """The loaded page, with no default model."""
    app = open_page()
    app.wait_until_loaded()
    return app
