"""Reads tables of entity features and the user's vectors, keyed by label."""

import collections
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.notices import Notices, format_count
from tfkge.data.options import DELIMITERS, TEXT_OPTIONS, ReadOptions
from tfkge.data.readers import arrow, layout, parts, text
from tfkge.data.readers.sources import File, is_collection, open_members, validate_unpacked_size
from tfkge.data.readers.table import INVALID, AttributeTable, ReadContext
from tfkge.data.vocabulary import Vocabulary
from tfkge.utils.errors import ZIP_ERRORS, UserError

VECTORS = "vectors"  # the column of `entity_vectors`
_INDEX_TITLES = ("", "Unnamed: 0")


def read_table(
    source: Any,
    options: ReadOptions,
    notices: Notices,
    entities: Vocabulary | None = None,
    sheet: str | None = None,
) -> AttributeTable:
    """Reads a table with a header. `entities` help to find its column of labels."""
    shared = {name: getattr(options, name) for name in TEXT_OPTIONS}
    options = ReadOptions(**shared, sheet=sheet, header=True, entity_column="1", list_separator="|")
    context = ReadContext(options, notices, sheet_setting="entity_sheet" if entities else "sheet")
    if isinstance(source, str | os.PathLike):
        if not is_collection(path := Path(source).expanduser()):
            return _read_table(File.from_path(path), context, entities)
        with open_members(path, lambda _: True, lambda _: False) as files:
            if len(files := [file for file in files if file.path.name[0] not in "._"]) != 1:
                raise UserError(f"{path} holds {len(files)} files. Give one table of entities.")
            return _read_table(files[0], context, entities)
    if hasattr(source, "iloc") and (source.index.name or source.index.dtype.kind == "O"):
        source = source.rename_axis(source.index.name or "").reset_index(allow_duplicates=True)
    elif isinstance(source, Mapping) and any(isinstance(x, str) for x in source.values()):
        source = [source]  # one row, rather than columns
    return _read_table(source, context, entities)


def read_node_table(
    file: File, options: ReadOptions, notices: Notices, entities: Vocabulary
) -> AttributeTable | None:
    """Reads a file of a dataset that is named like a list of nodes, if it describes entities."""
    try:
        table = read_table(file, options, notices, entities)
        if not table.has_header or not table.columns:
            reason = "it needs a header, and a column beside the labels"
        elif np.all(entities.exact_ids(table.labels) < 0):
            reason = "none of its labels is an entity"
        else:
            return table._replace(is_implicit=True)
    except UserError as error:
        reason = error.message.removesuffix(".")
    notices.warn(f"Did not read {file.name} as entity features: {reason}.")
    return None


def read_vectors(source: Any) -> AttributeTable:
    """Reads an .npz file or a mapping with `[n]` `labels` and `[n, width]` `vectors`."""
    name = "The mapping of vectors" if isinstance(source, Mapping) else str(source)
    try:
        if not isinstance(source, Mapping):
            file = File.from_path(Path(source).expanduser())
            with np.lib.npyio.NpzFile(file.open_raw(), own_fid=True) as archive:
                size = sum(x.file_size for x in archive.zip.infolist())  # type: ignore[union-attr, misc]
                validate_unpacked_size(name, file.size, size)
                source = {key: archive[key] for key in ("labels", VECTORS)}
        labels, vectors = np.asarray(source["labels"]), np.array(source[VECTORS], np.float32)
    except UserError:
        raise
    except (*ZIP_ERRORS, TypeError) as error:
        raise UserError(
            f"{name} must be an .npz with the arrays labels and vectors ({str(error)[:70]}).\n"
            "Write it with numpy.savez(path, labels=numpy.array(labels, str), vectors=vectors)."
        ) from None
    if vectors.ndim != 2 or not vectors.size or labels.shape != vectors.shape[:1]:
        shapes = f"labels of shape {labels.shape} and vectors of shape {vectors.shape}"
        raise UserError(f"{name} has {shapes}. They must be [n] and [n, width].")
    texts = [
        x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels.tolist()
    ]
    return AttributeTable(name, [label.strip() for label in texts], {VECTORS: vectors})


def _read_table(source: Any, context: ReadContext, entities: Vocabulary | None) -> AttributeTable:
    table_format, notices = parts.get_format(source), context.notices
    if "entity_column" not in table_format.options:
        raise UserError(f"Entity features need a table with a header, not {table_format.name}.")
    if table_format.open is text.open_delimited:
        context = context.replace_options(delimiter=_detect_delimiter(source, context.options))
    with table_format.open(source, context) as table:
        if not table or not table.header:
            name = source.name if isinstance(source, File) else "The table of entities"
            raise UserError(f"{name} needs a header and at least one row.")
        name, header, blocks = table.name, table.header, list(table.blocks)
        columns = [
            pa.concat_arrays([arrow.to_strings([]), *(block.get_column(i) for block in blocks)])
            for i in range(len(header))
        ]
    key = _find_label_column(header, columns, entities, notices.info)
    labels = columns[key].to_pylist()
    has_header = not entities or entities.exact_ids([header[key]])[0] < 0 or header[key] in labels
    titles = {i: x for i, x in enumerate(header) if x not in _INDEX_TITLES or i > 0}
    titles = {i: x or f"column {i + 1}" for i, x in titles.items() if i != key or x == "name"}
    for title, count in collections.Counter(titles.values()).items():
        if count > 1:
            raise UserError(f"{name} has {count} columns named {title!r}. Rename them.")
    for index, title in titles.items():
        if count := (is_invalid := pc.starts_with(columns[index], INVALID)).true_count:
            notices.warn(f"Ignored {format_count(count, 'invalid cell')} in the column {title!r}.")
            columns[index] = pc.if_else(is_invalid, "", columns[index])
    # Concatenated files repeat the header.
    is_header = np.all(
        [
            arrow.to_mask(pc.equal(x, arrow.repeat(title, x)))
            for x, title in zip(columns, header, strict=True)
        ],
        axis=0,
    )
    result = AttributeTable(name, labels, {title: columns[i] for i, title in titles.items()})
    result = result._replace(label_title=header[key], has_header=bool(has_header))
    return result.take(np.flatnonzero(~is_header))


def _detect_delimiter(file: File, options: ReadOptions) -> str:
    """Chooses the delimiter that gives the most lines the field count of its first line."""
    with text.open_text(file, options.encoding) as opened:
        lines = [line for line in opened.sample if line.strip()]

    def count_matches(delimiter: str) -> int:
        dialect = layout.Dialect.infer(delimiter, lines, options.quoting)
        widths = [width for line in lines if (width := len(dialect.split(line))) > 1]
        return max(map(widths.count, widths[:3]), default=0)

    counts = {x: count_matches(x) for x in DELIMITERS.values() if x != " "}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else " "


def _find_label_column(
    header: list[str], columns: list[pa.Array], entities: Vocabulary | None, report: Callable
) -> int:
    """Returns 0, unless that column holds row numbers, or only another holds known labels."""
    row_numbers = [str(number) for number in range(len(columns[0]) + 1)]
    is_index = header[0] in _INDEX_TITLES and len(header) > 1
    is_index = is_index and columns[0].to_pylist() in (row_numbers[:-1], row_numbers[1:])
    if entities is None:
        return int(is_index)
    if not is_index and np.any(entities.exact_ids(columns[0].to_pylist()) >= 0):
        return 0
    for index, cells in list(enumerate(columns))[1:]:
        if np.sum(entities.exact_ids(pc.unique(cells).to_pylist()) >= 0) > 0.75 * len(cells):
            report(f"The labels of the entity features come from the column {header[index]!r}.")
            return index
    return 0
