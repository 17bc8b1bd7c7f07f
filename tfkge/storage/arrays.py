"""Arrays with JSON metadata in one `.npz` file, checked by the zip's CRCs."""

import contextlib
import io
import json
import struct
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from tfkge.utils.errors import ZIP_ERRORS, UserError
from tfkge.utils.files import FileSnapshot, ReadableFile, sync_to_disk, write_atomically

if TYPE_CHECKING:
    from tfkge.layers.embedding_table import EmbeddingTable

_METADATA = "about.json"
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field
_MAX_NPY_HEADER_BYTES = 2**12


def write(
    path: Path,
    arrays: Mapping[str, "EmbeddingTable | np.ndarray"],
    metadata: Mapping[str, Any],
    before_replace: Callable[[], None] | None = None,
) -> None:
    """Writes `arrays` atomically. A non-finite value is a FloatingPointError.

    `before_replace` is called once the new file is on the disk, and before it becomes `path`.
    """
    with write_atomically(path) as temporary:
        with zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_METADATA), json.dumps(metadata))
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    if isinstance(array, np.ndarray | np.generic):
                        np.save(member, _validate_finite(name, array), allow_pickle=False)
                    else:
                        _write_table(member, name, array)
        if before_replace:
            sync_to_disk(temporary)
            before_replace()


def _write_table(member: IO[bytes], name: str, table: "EmbeddingTable") -> None:
    """Writes a block at a time, so that the table is never copied whole."""
    from tfkge.backend import tf

    header = {"descr": "<f4", "fortran_order": False, "shape": (table.count, table.width)}
    np.lib.format.write_array_header_1_0(member, header)
    for shard, _, ids in table.iterate_blocks():
        values = tf.gather(shard, ids).numpy().astype("<f4", copy=False)
        member.write(_validate_finite(name, values).data.cast("B"))


def _validate_finite(name: str, values: Any) -> np.ndarray:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise FloatingPointError(name)
    return values


def read_metadata(file: ReadableFile) -> dict[str, Any]:
    """Reads the metadata."""
    with open_archive(file) as archive:
        return json.loads(archive.read(_METADATA))


def read(file: ReadableFile, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
    """Reads all arrays, or those of `names` that the file has."""
    with open_archive(file) as archive:
        stored = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        selected = [name for name in stored if names is None or name in names]
        return {name: np.lib.format.read_array(archive.open(f"{name}.npy")) for name in selected}


def map_arrays(file: FileSnapshot) -> dict[str, np.ndarray]:
    """Memory-maps all arrays. They are read-only, and may be unaligned."""
    with open_archive(file) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {}
    for name, content in map_members(file, names).items():
        header = io.BytesIO(content[:_MAX_NPY_HEADER_BYTES])
        np.lib.format.read_magic(header)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
        values = np.frombuffer(content[header.tell() :], dtype)
        arrays[name[:-4]] = values.reshape(shape, order="F" if is_fortran else "C")
    return arrays


def map_members(file: FileSnapshot, names: Collection[str]) -> dict[str, memoryview]:
    """Memory-maps uncompressed members of a zip file, and checks their CRCs."""
    from zlib_ng.zlib_ng import crc32  # several times faster than zlib's

    members = {}
    with open_archive(file) as archive:
        content = file.map_content()
        for entry in map(archive.getinfo, names):
            archive.open(entry).close()  # validates the header
            lengths = _ZIP_HEADER.unpack_from(content, entry.header_offset)
            start = entry.header_offset + _ZIP_HEADER.size + sum(lengths)
            members[entry.filename] = member = content[start : start + entry.file_size]
            if crc32(member) != entry.CRC:
                raise zipfile.BadZipFile(f"Bad CRC-32 for file {entry.filename!r}")
    return members


def read_into(file: ReadableFile, tables: Mapping[str, "EmbeddingTable"]) -> None:
    """Assigns the stored arrays to the `tables` of the same names, a block at a time."""
    from tfkge.backend import tf

    with open_archive(file) as archive:
        for name, table in tables.items():
            with archive.open(f"{name}.npy") as member:
                np.lib.format.read_magic(member)
                shape, _, _ = np.lib.format.read_array_header_1_0(member)
                if shape != (table.count, table.width):
                    raise ValueError(f"{name} has the shape {shape}")
                for shard, _, ids in table.iterate_blocks():
                    data = np.frombuffer(member.read(4 * len(ids) * table.width), "<f4")
                    values = tf.constant(data.reshape(len(ids), table.width))
                    shard.scatter_update(tf.IndexedSlices(values, tf.constant(ids)))
                member.read()  # the CRC is checked at the end


@contextlib.contextmanager
def open_archive(file: ReadableFile) -> Iterator[zipfile.ZipFile]:
    """Opens one of a run's zip files for reading."""
    with report_corruption(file), file.open("rb") as content, zipfile.ZipFile(content) as archive:
        yield archive


@contextlib.contextmanager
def report_corruption(file: ReadableFile, is_export: bool = False) -> Iterator[None]:
    """Turns an error in parsing a run's or an export's `file` into a `UserError` that names it."""
    try:
        yield
    except (UserError, PermissionError):
        raise
    except (*ZIP_ERRORS, TypeError) as error:
        cause = "is damaged, or is not a tfkge export" if is_export else "is damaged"
        remedy = "Export the run again" if is_export else "Restore it from a copy"
        raise UserError(f"{file} {cause} ({error}). {remedy}.") from None
