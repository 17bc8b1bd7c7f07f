"""Suppresses the output of native libraries, without importing TensorFlow."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_native_output() -> Iterator[None]:
    """Redirects file descriptor 2 to the null device: some C++ output ignores log levels."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
