"""Progress lines for the stages that have no Keras progress bar."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator

_INTERVAL_SECONDS = 4.0

_is_enabled = contextvars.ContextVar("is_enabled", default=False)


@contextlib.contextmanager
def show_progress(is_enabled: bool) -> Iterator[None]:
    """Enables or disables the reporters that are made within this context."""
    token = _is_enabled.set(is_enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def make_progress_reporter(title: str) -> Callable[[float], None]:
    """Returns a function that prints a completed fraction, at most once every few seconds."""
    is_enabled, last_time = _is_enabled.get(), time.monotonic()

    def report(fraction: float) -> None:
        nonlocal last_time
        if is_enabled and time.monotonic() - last_time >= _INTERVAL_SECONDS:
            last_time = time.monotonic()
            print(f"{title}: {fraction:.0%}", file=sys.stderr, flush=True)

    return report
