"""Invalid model files, and downloads that are slow or fail."""

import threading
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
SELECTED_MODEL = FIXTURES / "format-1" / "model.tflite"  # 23 entities
DEFAULT_MODEL = (FIXTURES / "format-1-vacancies" / "model.tflite").read_bytes()  # 144
HALF_LENGTH = len(DEFAULT_MODEL) // 2


def send_half(request):
    request.send_response(200)
    request.send_header("Content-Length", str(len(DEFAULT_MODEL)))
    request.end_headers()
    request.wfile.write(DEFAULT_MODEL[:HALF_LENGTH])


def flip_bit(content):
    return content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"\x89PNG\r\n\x1a\n" + content[8:200], "is not a .tflite model"),
        (lambda content: b"", "is not a .tflite model"),
        (lambda content: content[: len(content) // 2], "is cut short"),
        (flip_bit, "is damaged"),
    ],
)
def test_invalid_file_is_reported_and_can_be_reselected(app, tmp_path, corrupt, message):
    path = tmp_path / f"{tmp_path.name}.tflite"
    path.write_bytes(corrupt(SELECTED_MODEL.read_bytes()))
    app.select_file(path)
    assert app.page.is_visible("#error")
    assert app.get_text("#error-text").startswith(f"{path.name} {message}")
    # A browser fires no change event if the input still holds a file of that name.
    assert app.page.input_value("#file") == ""

    path.write_bytes(SELECTED_MODEL.read_bytes())
    app.select_file(path)
    assert not app.page.is_visible("#error")
    assert app.get_text("#status").startswith(path.name)
    assert len(app.get_texts(".name")) == 10


def test_download_shows_progress_and_is_aborted_by_file_selection(open_page):
    file_selected, response_sent = threading.Event(), threading.Event()

    def send_slowly(request):
        send_half(request)
        file_selected.wait(120)
        try:
            request.wfile.write(DEFAULT_MODEL[HALF_LENGTH:])
        except OSError:
            pass  # the page closed the connection
        finally:
            response_sent.set()

    app = open_page(send_slowly)
    app.page.wait_for_function("() => Math.abs(progress.value - 0.5) < 0.01")
    assert app.get_text("#status") == "Downloading model.tflite: 0.1 MB of 0.1 MB"
    app.select_file(SELECTED_MODEL)
    file_selected.set()
    assert response_sent.wait(120)
    app.page.wait_for_load_state("networkidle")
    assert "23 entities" in app.get_text("#status")
    assert not app.page.is_visible("#error")


def test_failed_download_is_reported_and_can_be_retried(open_page):
    def send_all(request):
        send_half(request)
        request.wfile.write(DEFAULT_MODEL[HALF_LENGTH:])

    handlers = iter([lambda request: request.send_error(503), send_half, send_all])
    app = open_page(lambda request: next(handlers)(request))
    for cause in ["the server answered 503", "the connection failed"]:
        app.wait_until_loaded()
        assert app.get_text("#error-text") == f"model.tflite did not download: {cause}."
        app.page.click("#retry")
    app.wait_until_loaded()
    assert "144 entities" in app.get_text("#status")
    assert not app.page.is_visible("#error")


@pytest.mark.parametrize(
    ("url_pattern", "message"),
    [("**/*.wasm", "LiteRT did not download"), ("**/fflate/**", "npm install")],
)
def test_missing_library_is_reported(open_page, app, url_pattern, message):
    app.page.route(url_pattern, lambda route: route.fulfill(status=404))
    open_page().select_file(SELECTED_MODEL)
    app.page.unroute(url_pattern)
    assert message in app.get_text("#error-text")


def test_stalled_download_times_out(open_page, app):
    timed_out = threading.Event()
    app.page.clock.install()  # cannot be uninstalled, so this test must run last
    open_page(lambda request: (send_half(request), timed_out.wait(120)))
    app.page.get_by_text("0.1 MB of").wait_for()
    app.page.clock.fast_forward(31_000)
    app.page.locator("#error", has_text="nothing came for 30 seconds").wait_for()
    timed_out.set()
    assert not app.page.is_visible("#progress")
