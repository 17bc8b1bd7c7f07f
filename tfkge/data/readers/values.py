"""Reads tables of typed values: Parquet, JSON lines, and data in memory."""

import contextlib
import datetime
import functools
import itertools
import json
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.options import DELIMITERS
from tfkge.data.readers import arrow, headers
from tfkge.data.readers.sources import File
from tfkge.data.readers.table import BATCH_SIZE, INVALID, SAMPLE_SIZE, Block, ReadContext, TextTable
from tfkge.data.readers.text import open_text
from tfkge.utils.errors import ParameterError, UserError

_SEQUENCES = (tuple, list, np.ndarray)

_Batch = tuple[np.ndarray, Sequence[Any]]  # line numbers, and columns: lists, arrays or Series


def format_cell(value: Any, separator: str | None = None) -> str:
    """Converts a value to text. A list is joined by `separator`, or else marked as invalid."""
    if isinstance(value, str | numbers.Integral):
        return str(value)
    if isinstance(value, numbers.Number | np.bool_):  # 7.0 is the entity 7
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    if separator and isinstance(value, _SEQUENCES):
        return DELIMITERS.get(separator, separator).join(map(format_cell, value))
    if hasattr(value, "numpy"):  # a tensor
        return format_cell(value.numpy(), separator)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            return value.decode()
    elif not isinstance(value, Collection):  # such as a UUID
        return "" if value is None else str(value)
    return f"{INVALID}{value!r:.60} for a label"


def is_frame(source: Any) -> bool:
    """Checks for a table of pandas, Polars or Arrow, or a dictionary of columns."""
    is_table = hasattr(source, "collect_schema") or isinstance(source, pa.Table | Mapping)
    return is_table or (hasattr(source, "iloc") and hasattr(source, "columns"))


@contextlib.contextmanager
def open_frame(frame: Any, context: ReadContext) -> Iterator[TextTable | None]:
    if context.options.header is False:
        raise ParameterError("{header=false} does not apply to a DataFrame. Leave it out.")
    if isinstance(frame, Mapping):
        names = list(frame)
        columns = [list(x.numpy() if hasattr(x, "numpy") else x) for x in frame.values()]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise UserError(f"The columns must have one length, not {sorted(lengths)}.")
    elif hasattr(frame, "iloc"):
        names, columns = list(frame.columns), [column for _, column in frame.items()]
    else:
        frame = pa.table(frame.lazy().collect() if hasattr(frame, "lazy") else frame)
        names, columns = frame.column_names, frame.columns
    lines = np.arange(len(columns[0]) if columns else 0) + 1
    slices = (slice(start, start + BATCH_SIZE) for start in range(0, len(lines), BATCH_SIZE))
    batches = ((lines[rows], [column[rows] for column in columns]) for rows in slices)
    header = None if all(isinstance(x, numbers.Integral) for x in names) else list(map(str, names))
    table = _make_table("The DataFrame", "row", header, batches, context)
    yield table and table._replace(header_may_be_fact=bool(header) and not context.options.header)


@contextlib.contextmanager
def open_parquet(file: File, context: ReadContext) -> Iterator[TextTable | None]:
    from pyarrow import parquet

    def read_batches(end: int = 1) -> Iterator[_Batch]:
        for batch in reader.iter_batches(BATCH_SIZE, columns=names):
            yield np.arange(end, end := end + len(batch)), batch.columns

    try:
        with file.open() as stream:
            reader = parquet.ParquetFile(stream)
            names = [name for name in reader.schema_arrow.names if not name.startswith("__index_")]
            header = None if all(map(str.isdecimal, names)) else names
            yield _make_table(file.name, "row", header, read_batches(), context)
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {file.name} as Parquet: {error}") from None


@contextlib.contextmanager
def open_iterable(rows: Any, context: ReadContext) -> Iterator[TextTable | None]:
    if hasattr(rows, "is_multigraph"):
        rows = _iterate_edges(rows, context)
    elif hasattr(rows, "as_numpy_iterator"):  # tf.data
        rows = rows.as_numpy_iterator()
    elif not isinstance(rows, Iterable) or isinstance(rows, bytes):
        kind = type(rows).__name__
        raise UserError(f"A dataset is a name, a path, a table or an iterable, not {kind}.")
    # A set's order differs between processes, and so would the ids and the split.
    numbered = enumerate(sorted(rows, key=repr) if isinstance(rows, Set) else rows, 1)
    yield _read_records("The data", "row", numbered, context)


@contextlib.contextmanager
def open_json_lines(file: File, context: ReadContext) -> Iterator[TextTable | None]:
    decode = json.JSONDecoder(parse_float=str, parse_int=str).decode  # labels are text

    def parse(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(lines, 1):
            try:
                yield from [(number, decode(line))] if line.strip() else ()
            except (ValueError, RecursionError) as error:
                problem = f"line {number}, is not JSON ({getattr(error, 'msg', 'too deep')})"
                raise UserError(f"{file.name}, {problem}. Write one object a line.") from None

    # A key such as "negated" may first appear in the last line, so the keys need their own pass.
    with open_text(file, context.options.encoding) as text:
        keys = _collect_keys(parse(text.read_lines()))
    with open_text(file, context.options.encoding) as text:
        yield _read_records(file.name, "line", parse(text.read_lines()), context, keys)


def _iterate_edges(graph: Any, context: ReadContext) -> Iterator[dict]:
    """Converts NetworkX edges to records. A multigraph's text key may be the relation."""
    if not graph.is_directed():
        context.notices.warn("The graph is undirected, so each edge is a fact in both directions.")
        graph = graph.to_directed(as_view=True)
    keys = {"keys": True} if graph.is_multigraph() else {}
    for head, tail, *key, data in graph.edges(data=True, **keys):
        edge = {"edge": key[0]} if key and isinstance(key[0], str) else {}
        yield edge | data | {"head": head, "tail": tail}


def _collect_keys(numbered: Iterable[tuple[int, Any]]) -> list[Any]:
    return list({key: None for _, row in numbered if isinstance(row, Mapping) for key in row})


def _read_records(
    name: str, unit: str, numbered: Iterator, context: ReadContext, keys: list | None = None
) -> TextTable | None:
    """Reads numbered rows that are all mappings, or all sequences of one length."""
    if not (top := list(itertools.islice(numbered, SAMPLE_SIZE))):
        return None
    first, header, has_header = top[0][1], None, context.options.header
    width = len(first) if isinstance(first, _SEQUENCES) else 3
    if are_mappings := isinstance(first, Mapping):
        top += numbered if keys is None else ()
        header = list(map(str, keys := keys or _collect_keys(top)))
    elif isinstance(first, _SEQUENCES):
        names, *below = ([*map(format_cell, x)] for _, x in top if isinstance(x, _SEQUENCES))
        if has_header is None:
            has_header = bool(below) and headers.is_header(names, below, context.options)
        header, top = (names, top[1:]) if has_header else (None, top)

    def make_batch(batch: Sequence[tuple[int, Any]]) -> _Batch:
        lines, rows = [number for number, _ in batch], [row for _, row in batch]
        kind: Any = Mapping if are_mappings else _SEQUENCES
        for number, row in batch:
            if not isinstance(row, kind) or not (are_mappings or len(row) == width):
                shape = "a mapping" if are_mappings else f"{width} values"
                raise UserError(f"{name}, {unit} {number}, is not {shape}: {row!r:.100}.")
        if are_mappings:
            return np.array(lines), [[row.get(key) for row in rows] for key in keys or ()]
        return np.array(lines), [[row[index] for row in rows] for index in range(width)]

    batches = itertools.batched(itertools.chain(top, numbered), BATCH_SIZE, strict=False)
    return _make_table(name, unit, header, map(make_batch, batches), context)


def _format_column(values: Any, separator: str | None) -> pa.Array:
    if hasattr(values, "iloc"):
        is_object = values.dtype.kind == "O" and str(values.dtype) not in ("str", "string")
        if is_object and {*map(type, values.tolist())} != {str}:
            values = values.astype(object).where(values.notna(), None).tolist()
        else:
            values = pa.array(values if values.dtype.kind == "f" else values.astype("string"))
    if not isinstance(values, list):
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if pa.types.is_dictionary(values.type):
            values = _format_column(values.dictionary, separator).take(values.indices)
        try:
            if pa.types.is_floating(values.type):  # integers with missing values become floats
                values = pc.if_else(pc.is_nan(values), None, values)
                with contextlib.suppress(pa.ArrowInvalid):
                    values = values.cast(pa.int64())
            values = values.cast(pa.string())
        except pa.ArrowException:  # a list, a struct, or bytes that are not UTF-8
            values = values.to_pylist()
    if isinstance(values, list):
        cells = [x if type(x) is str else format_cell(x, separator) for x in values]
        values = arrow.to_strings(cells)
    return pc.utf8_trim_whitespace(values.fill_null("") if values.null_count else values)


def _make_table(
    name: str, unit: str, header: list[str] | None, batches: Iterator[_Batch], context: ReadContext
) -> TextTable | None:
    format_column = functools.partial(_format_column, separator=context.options.list_separator)

    def make_block(batch: _Batch) -> Block:
        lines, columns = batch
        block = Block(lines, functools.cache(lambda i: format_column(columns[i])), len(columns))
        is_used = np.zeros(len(lines), bool)
        for index in range(len(columns)):
            if (is_used := is_used | arrow.is_filled(block.get_column(index))).all():
                break
        return block.filter(is_used)

    if (first := next(batches, None)) is None or not first[1]:
        return None
    rows = zip(*(format_column(x[:SAMPLE_SIZE]).to_pylist() for x in first[1]), strict=True)
    header, blocks = header and [x.strip() for x in header], itertools.chain([first], batches)
    sample = [list(row) for row in rows if any(row)] or [[""] * len(first[1])]
    return TextTable(name, unit, header, sample, map(make_block, blocks))
