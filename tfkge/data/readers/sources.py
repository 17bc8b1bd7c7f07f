"""Lists and opens the files of a directory or an archive, without unpacking to disk."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tfkge.utils import limits
from tfkge.utils.errors import UserError

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DECOMPRESSORS: dict[str, Callable] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READ_ERRORS = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
# Triples compress 5 to 50 times. The ratio of a small file is not limited.
_MAX_RATIO, _MIN_CHECKED_BYTES = 200, 64_000_000


class File(NamedTuple):
    """A file on disk or in an archive."""

    name: str
    size: int
    open_raw: Callable[[], Any]
    header_line: str | None = None  # from a separate header file

    @classmethod
    def from_path(cls, path: Path) -> "File":
        if not path.exists() or path.is_dir():
            raise UserError(f"There is no file {path}.")
        return cls(str(path), path.stat().st_size, functools.partial(path.open, "rb"))

    @property
    def path(self) -> PurePosixPath:
        """The name without a compression suffix."""
        path = PurePosixPath(self.name.replace("\\", "/"))
        return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Opens a binary stream of the decompressed content."""
        decompress = _DECOMPRESSORS.get(Path(self.name).suffix.lower())
        validate_unpacked_size(self.name, self.size, self.size)
        with _report_corruption(self.name), self.open_raw() as raw:
            yield io.BufferedReader(_MeteredStream(decompress(raw), self)) if decompress else raw


def is_collection(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith(_ARCHIVE_SUFFIXES)


@contextlib.contextmanager
def open_members(path: Path, is_table: Callable, is_data: Callable) -> Iterator[list[File]]:
    """Lists an archive, or a directory and its subdirectories for which `is_data(name)` holds."""

    def walk(directory: Path, max_depth: int) -> list[File]:
        entries = sorted(directory.glob("[!.]*"))
        files = [File.from_path(entry) for entry in entries if entry.is_file()]
        enters_all = max_depth > 0 and not any(map(is_table, files))
        for entry in entries:
            if entry.is_dir() and entry.name[0] != "_" and (enters_all or is_data(entry.name)):
                files += walk(entry, max_depth - (not is_data(entry.name)))
        return files

    if path.is_dir():
        yield walk(path, 2)
    elif path.name.lower().endswith(".zip"):
        with _report_corruption(str(path)), zipfile.ZipFile(path) as zip_archive:
            yield _list_zip(path, zip_archive)
    else:
        with _report_corruption(str(path)), tarfile.open(path) as tar_archive:
            yield _list_tar(path, tar_archive)


def _list_zip(path: Path, archive: zipfile.ZipFile) -> list[File]:
    sizes = {x.filename: x.file_size for x in archive.infolist() if not x.is_dir()}
    validate_unpacked_size(str(path), path.stat().st_size, sum(sizes.values()))

    def open_member(name: str) -> Any:
        try:
            return archive.open(name)
        except RuntimeError as error:  # a password, or an unsupported compression method
            raise UserError(f"Cannot read {path}: {error}. Unpack it first.") from None

    return [File(f"{path}/{x}", sizes[x], functools.partial(open_member, x)) for x in sizes]


def _list_tar(path: Path, archive: tarfile.TarFile) -> list[File]:
    files, total = [], 0
    for member in archive:  # each size is checked before the listing reads past that member
        total += tarfile.BLOCKSIZE + member.size
        validate_unpacked_size(str(path), path.stat().st_size, total)
        if member.isfile():  # links are never followed
            open_member = functools.partial(archive.extractfile, member)
            files.append(File(f"{path}/{member.name}", member.size, open_member))
    while archive.fileobj.read(1 << 20):  # the checksum is at the end of the compressed stream
        validate_unpacked_size(str(path), path.stat().st_size, total := total + (1 << 20))
    return files


def validate_unpacked_size(name: str, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(_MIN_CHECKED_BYTES, _MAX_RATIO * packed_bytes):
        raise UserError(
            f"{name} unpacks to at least {unpacked_bytes / 1e6:,.0f} MB, over {_MAX_RATIO} times "
            "its size, which triples do not. If you trust it, unpack it yourself."
        )
    if unpacked_bytes > _MIN_CHECKED_BYTES:
        # Half the text is a lower bound, which only graphs of long, much repeated labels reach.
        limits.validate_memory(unpacked_bytes / 2, f"Reading {name}", "Use a part of the graph.")


class _MeteredStream(io.RawIOBase):
    """Checks a decompressed stream's size as it is read, because no header states it."""

    def __init__(self, stream: Any, file: File) -> None:
        self._stream, self._file, self._total = stream, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._total += (count := self._stream.readinto(buffer))
        if self._total > _MAX_RATIO * self._file.size:
            validate_unpacked_size(self._file.name, self._file.size, self._total)
        return count


@contextlib.contextmanager
def _report_corruption(name: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise UserError(f"You have no permission to read {name}.") from None
    except _READ_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{name} is corrupt or truncated ({cause}). Copy it again.") from None
