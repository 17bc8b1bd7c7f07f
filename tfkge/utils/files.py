"""Atomic writes, and snapshots of files that may be replaced while they are in use."""

import contextlib
import errno
import io
import json
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tfkge.utils.errors import UserError

_MAX_BUFFERED_BYTES = 2**23
_TEMPORARY_PREFIX = ".partial-"


class WriteError(UserError, OSError):
    """A write failed, for example on a full disk. The message names the destination."""


class FileSnapshot:
    """The content that `path` has now, also after the file is replaced or deleted.

    A small file is read into memory. A large one is held open, so overwriting it in place loses
    the content, and `open` then raises a `UserError`. Threads may share a snapshot.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._file, self._lock = path, path.open("rb"), threading.Lock()
        close_file = weakref.finalize(self, self._file.close)
        self._version = get_file_version(self._file.fileno())
        self._status, self._content = os.fstat(self._file.fileno()), None
        if self._status.st_size <= _MAX_BUFFERED_BYTES:
            self._content = self._file.read()
            close_file()

    def __str__(self) -> str:
        return str(self._path)

    @property
    def is_current(self) -> bool:
        """Whether the path still has this content."""
        return get_file_version(self._path) == self._version

    def stat(self) -> os.stat_result:
        return self._status

    @contextlib.contextmanager
    def open(self, mode: str = "rb") -> Iterator[BinaryIO]:
        """Yields the content as a binary file. `mode` only mirrors `Path.open`."""
        if self._content is not None:
            yield io.BytesIO(self._content)
            return
        with self._lock:
            try:
                self._file.seek(0)
                yield self._file
            finally:
                self.validate_unchanged()

    def map_content(self) -> memoryview:
        """Memory-maps the content. Call `validate_unchanged` before each later use of it.

        Reading a mapping whose file was truncated in place kills the process.
        """
        if self._content is not None:
            return memoryview(self._content)
        self.validate_unchanged()
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def validate_unchanged(self) -> None:
        """Raises if the content was lost, because the file was overwritten in place."""
        if self._content is None and get_file_version(self._file.fileno()) != self._version:
            raise UserError(f"{self} was overwritten after it was loaded. Load it again.")


ReadableFile = Path | FileSnapshot


def get_file_version(file: Path | int) -> tuple[int, int, int] | None:
    """Returns a key that changes when a path or descriptor is rewritten, or None if it is gone."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def copy_file(source: ReadableFile, destination: Path) -> None:
    """Copies a file. A new `destination` is no more widely readable than `source`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.touch(source.stat().st_mode | 0o600)
    with source.open("rb") as reader, destination.open("wb") as writer:
        shutil.copyfileobj(reader, writer)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, which becomes `path` on success.

    A file replaces an existing file, through any symlink and with its permissions. A directory
    never replaces a non-empty directory. A pipe or a device gets the content once it is complete.

    Raises:
        WriteError: for an `OSError`, in the block too.
    """
    path = path.expanduser()
    if is_stream(path):
        with translate_write_errors(path), tempfile.TemporaryDirectory() as directory:
            yield (temporary := Path(directory, path.name))
            with temporary.open("rb") as content, path.open("ab") as stream:
                shutil.copyfileobj(content, stream)
        return
    target = path.resolve()
    with translate_write_errors(path), reserve_sibling(target) as temporary:
        if target.is_file():
            if not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            temporary.touch(0o600)
            shutil.copymode(target, temporary)
        yield temporary
        sync_to_disk(temporary)
        temporary.replace(target)


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turns an `OSError`, which names no file or a temporary one, into a `WriteError`."""
    try:
        yield
    except (WriteError, BrokenPipeError):
        raise
    except OSError as cause:
        error = WriteError(f"Could not write {path}: {cause.strerror or cause}.")
        error.errno = cause.errno
        raise error from None


@contextlib.contextmanager
def reserve_sibling(path: Path) -> Iterator[Path]:
    """Yields a sibling of `path` that is unique to this thread, and removes it afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = f"{_TEMPORARY_PREFIX}{os.getpid()}-{path.name}-{threading.get_native_id()}"
    try:
        yield path.with_name(name)
    finally:
        _remove_path(path.with_name(name))


def is_stream(path: Path) -> bool:
    """Tests whether `path` is a pipe, a device or an open descriptor, which cannot be replaced."""
    is_descriptor = path.as_posix().startswith(("/dev/fd/", "/dev/std", "/proc/self/fd/"))
    return is_descriptor or (path.exists() and not (path.is_file() or path.is_dir()))


def sync_to_disk(path: Path) -> None:
    """Calls fsync on a file, or on every file of a directory."""
    for written in [path, *path.rglob("*")]:
        if written.is_file():
            with written.open("rb+") as file:
                os.fsync(file.fileno())


def is_partial(name: str) -> bool:
    """Tests whether the relative path `name` is, or is inside, a write in progress."""
    return any(part.startswith(_TEMPORARY_PREFIX) for part in Path(name).parts)


def remove_partial_files(directory: Path) -> None:
    """Deletes the temporary files of a killed process. Call it while holding the lock."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        _remove_path(path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
