"""Infers a table's delimiter, title, header and width, and checks every row against them."""

import collections
import csv
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfkge.data.notices import format_count, format_row
from tfkge.data.options import DELIMITERS, ReadOptions
from tfkge.data.readers import arrow, headers
from tfkge.data.readers.table import Block, ReadContext, TextTable, make_table
from tfkge.utils.errors import Message, ParameterError, UserError

COMMENT = re.compile(r"[#%]+(\s|$)")  # as in SNAP and KONECT files; "#1" is a label
_MAX_TITLE_LINES = 30
_SEPARATOR_LINE = re.compile(r"[-:+=|]*---[-:+=|]*")  # below a Markdown or database shell header
_BRACKETS = {"(": ")", "[": "]", "{": "}"}

_Rows = Sequence[list[str]]


class Dialect(NamedTuple):
    delimiter: str  # a space stands for any run of white space
    is_quoted: bool

    @classmethod
    def infer(cls, delimiter: str, lines: Sequence[str], quoting: bool | None) -> "Dialect":
        """Between tabs or spaces a quote is part of the label, unless most rows are all quoted."""
        if quoting is not None or not delimiter.isspace():
            return cls(delimiter, quoting is not False)
        rows = [line.strip() for line in lines if line.strip()]
        quoted = [row[0] == row[-1] == '"' and f'"{delimiter}"' in row for row in rows]
        if quoted[:1] == [True]:  # R quotes its header and its text, but not its numbers
            quoted = [row[0] == '"' and f'"{delimiter}' in row for row in rows]
        return cls(delimiter, 2 * sum(quoted) > len(rows))

    def split(self, line: str) -> list[str]:
        if self.is_quoted and '"' in line:
            lines = [line[: csv.field_size_limit()]]
            fields = next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True), [])
        else:
            fields = line.split(None if self.delimiter == " " else self.delimiter)
        return [field.strip() for field in fields]


class Layout(NamedTuple):
    start: int  # the index of the first data row
    header: list[str] | None
    width: int
    delimiter: str | None  # None for a sheet, whose rows omit trailing blank cells


class RaggedRows(NamedTuple):
    lines: np.ndarray  # [n]
    offsets: np.ndarray  # [n + 1]: where each row starts in `cells`
    cells: pa.Array


def choose_dialect(name: str, lines: Sequence[str], options: ReadOptions) -> Dialect:
    """Chooses the dialect that reveals a header, or else the one that splits most lines alike."""
    if delimiter := options.delimiter:
        return Dialect.infer(DELIMITERS.get(delimiter, delimiter), lines, options.quoting)
    for delimiter in DELIMITERS.values() if options.header is not False else ():
        dialect = Dialect.infer(delimiter, lines, options.quoting)
        if _find_header(list(map(dialect.split, lines)), options, delimiter):
            return dialect
    return detect_dialect(name, lines, 3, options.quoting)


def detect_dialect(name: str, lines: Sequence[str], width: int, quoting: bool | None) -> Dialect:
    """Finds the delimiter that splits most `lines` into `width` fields or more, or else two."""
    lines = list(itertools.dropwhile(COMMENT.match, filter(str.strip, lines)))
    lines = list(itertools.dropwhile(lambda line: line[0] in "#%", lines)) or lines
    *dialects, space = (Dialect.infer(each, lines, quoting) for each in DELIMITERS.values())
    tab, comma, semicolon, _ = dialects
    if 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        return tab  # labels often contain commas, and rarely tabs

    def count_matches(dialect: Dialect, min_width: int) -> int:
        counts = collections.Counter(len(dialect.split(line)) for line in lines)
        return max((count for n, count in counts.items() if n >= min_width), default=0)

    for min_width in (width, 2):
        counts = {dialect: count_matches(dialect, min_width) for dialect in dialects}
        best, second, *_ = sorted(dialects, key=lambda dialect: -counts[dialect])
        if 2 * counts[best] >= len(lines):
            # Commas inside labels can outnumber the semicolon between a pair.
            if best == comma and count_matches(semicolon, 2) == len(lines) > 2:
                second, counts[semicolon] = semicolon, counts[best]
            if best != tab and counts[best] == counts[second]:
                template = "Both {!r} and {!r} could separate the fields of {}. Set {delimiter}."
                raise ParameterError(template, best.delimiter, second.delimiter, name)
            return best
    return next((d for d in dialects if all(d.delimiter in line for line in lines)), space)


def find_layout(name: str, rows: _Rows, context: ReadContext, delimiter: str | None) -> Layout:
    """Infers the layout of a table that starts with `rows`."""
    options = context.options
    named = _find_header(rows, options, delimiter) if options.header is not False else None
    start, first = named or (index := _find_first_row(rows), rows[index])
    title = [" ".join(filter(None, row)) for row in rows[:start] if any(row)]
    has_header, data_start = bool(named or options.header), start + 1
    while has_header and (text := " ".join(itertools.chain(*rows[data_start : data_start + 1]))):
        is_comment = COMMENT.match(text) and rows[start][0].startswith(("#", "%"))
        if not (is_comment or _SEPARATOR_LINE.fullmatch(text.replace(" ", ""))):
            break
        data_start += 1
    below = [row for row in rows[data_start:] if any(row)]
    if options.header is not False and _is_above_row_names(first, below, has_header):
        has_header, first = True, [""] * bool(first[0]) + first
    if 2 * sum(map(_is_bracketed, below or [first])) > len(below or [first]):
        raise UserError(
            f"The rows of {name} are in brackets, as Python and JSON print them: "
            f"{format_row(first)}. Save them as CSV, or give JSON lines the extension .jsonl."
        )
    if not has_header and context.model_relations is None:
        _validate_first_row(name, title, [first, *below], options, delimiter)
    if title:
        count = format_count(len(title), "title line")
        context.notices.warn(f"Skipped {count} in {name}: {format_row(title)}.")
    if has_header:
        return Layout(data_start, first[: _get_extent(first)], _get_extent(first), delimiter)
    widths = collections.Counter(map(len if options.columns else _get_extent, [first, *below]))
    return Layout(start, None, widths.most_common(1)[0][0], delimiter)


def make_ragged_table(
    name: str, unit: str, batches: Iterator[RaggedRows], layout: Layout, context: ReadContext
) -> TextTable | None:
    blocks = _validate_rows(f"{name}, {unit}", batches, layout, context)
    is_open = layout.header is None and context.options.header is None
    table = make_table(name, unit, layout.header, blocks)
    return table and table._replace(first_row_may_be_header=is_open)


def _validate_rows(
    prefix: str, batches: Iterator[RaggedRows], layout: Layout, context: ReadContext
) -> Iterator[Block]:
    """Drops empty rows, and checks the field count of the others."""
    options, (_, header, width, delimiter) = context.options, layout
    counts: collections.Counter[int] = collections.Counter()
    examples: dict[int, str] = {}  # the first row with each field count
    for lines, offsets, cells in batches:
        starts, ends = offsets[:-1], offsets[1:]
        filled_count = np.append(0, np.cumsum(arrow.is_filled(cells)))
        keep = filled_count[ends] > filled_count[starts]
        is_long = filled_count[ends] > filled_count[np.minimum(starts + width, ends)]
        is_short = ends - starts < (width if delimiter else 0)
        lengths = np.where(is_long | is_short, ends - starts, width)
        for length in np.flatnonzero(length_counts := np.bincount(lengths[keep])).tolist():
            index = (keep & (lengths == length)).argmax()
            row = format_row(cells[starts[index] : ends[index]].to_pylist())
            example = f"{prefix} {lines[index]}, has {format_count(length, 'field')} instead of"
            examples.setdefault(length, f"{example} {width}: {row}")
            counts[length] += length_counts[length]
        # With `columns`, the field count may vary, but not beyond a header's.
        is_bad = keep & ((is_long & bool(header)) if options.columns else lengths != width)
        if is_bad.any() and not options.skip_invalid_rows:
            template = "{}. Correct the row, or pass {skip_invalid_rows=true}."
            if not (options.columns or options.entity_column) and not (
                header and is_long[is_bad.argmax()]
            ):
                template += " If the rows are sound, select their {columns}, as in {columns=1,2,3}"
                template += "." if header else ", or pass {adjacency_list=true} for lists of tails."
            example = examples[lengths[is_bad.argmax()]]
            hint = " If quotes enclose a field, pass {quoting=true}." * ("'\"" in example)
            raise ParameterError(template + hint, example)
        keep &= ~is_bad
        get_column = functools.partial(_get_column, cells, starts[keep], ends[keep])
        yield Block(lines[keep], functools.cache(get_column), lengths[keep].max(initial=width))
        counts[-1] += is_bad.sum()
    if skipped := counts.pop(-1, 0):
        count = format_count(skipped, "row")
        context.notices.warn(f"Skipped {count} of {prefix}s with another number of fields.")
    elif len(counts) > 1:
        # A rare extra comma is more often part of a label than a further field.
        is_ragged = sum(count >= max(2, counts.total() / 20) for count in counts.values()) > 1
        [(mode, _)] = counts.most_common(1)
        for length in () if is_ragged or not delimiter else counts:
            is_long_row = length > max(mode, width) and delimiter != "\t"
            if is_long_row or (length < mode and not options.skip_invalid_rows):
                raise UserError(f"{examples[length]}. Quote any label that has the delimiter.")
        example = next(text for length, text in examples.items() if length != width)
        count = format_count(counts.total() - counts[width], "such row")
        context.notices.warn(Message("{} ({}). Only the {columns} are read.", example, count))


def _get_column(cells: pa.Array, starts: np.ndarray, ends: np.ndarray, index: int) -> pa.Array:
    indices = starts + index
    if (is_absent := indices >= ends).any():
        indices[is_absent] = len(cells)
        cells = pa.concat_arrays([cells, arrow.to_strings([""])])
    return arrow.take(cells, indices)


def _count_preamble(rows: _Rows) -> int:
    """Counts the leading rows that are blank or start with # or %."""
    return len(list(itertools.takewhile(lambda row: "".join(row)[:1] in "#%", rows)))


def _find_header(rows: _Rows, options: ReadOptions, delimiter: str | None) -> tuple | None:
    """Finds the index and names of a header, in or below the comments and above any triple."""
    preamble = _count_preamble(rows)
    widths = [len(row) for row in rows[preamble:]]
    width = max(sorted(set(widths) - {0, 1}), key=widths.count, default=0)
    end = min(preamble + (widths.index(width) if width else 0) + _MAX_TITLE_LINES, len(rows))
    comments = range(preamble - 1, max(preamble - _MAX_TITLE_LINES, 0), -1)
    for index in (*range(preamble, end), *comments, 0):
        row, above = rows[index], rows[index - 1] if index else []
        is_comment, words = COMMENT.match(" ".join(row)), " ".join(row).lstrip("#% ").split()
        if is_comment and len(words) == width != len(row):
            row = words
        elif delimiter == " " and (is_comment or len(row) not in (width, width - 1)):
            continue  # a sentence can contain column names too; R omits one name
        above_count = _count_filled(
            above if delimiter else [*{*above}]
        )  # merged cells repeat a value
        is_on_top = "".join(above).startswith(("#", "%")) or above_count < _count_filled(row)
        if is_on_top and headers.is_header(row, rows[max(index + 1, preamble) :], options):
            return index, row
    return None


def _find_first_row(rows: _Rows) -> int:
    """Finds the row after any title: a single cell, a comment, or text above a blank line."""
    preamble, sizes = _count_preamble(rows), list(map(_count_filled, rows))
    comments = [i + 1 for i in range(preamble) if COMMENT.match(" ".join(rows[i]))]
    sizes[: max(comments, default=0)] = [0] * max(comments, default=0)
    counts = collections.Counter(filter(None, sizes[preamble:] if any(sizes[preamble:]) else sizes))
    start = sizes.index(max(counts, key=lambda size: (counts[size], size > 1), default=0))
    # Any other short row may be a broken triple, so it is kept for validation.
    is_data = (i for i in range(preamble, start) if sizes[i] > 1 and all(sizes[i:start]))
    return next(is_data, start)


def _is_above_row_names(row: list[str], below: _Rows, is_header: bool) -> bool:
    """pandas leaves the header cell above its index blank, and R omits it."""
    width = _get_extent(row) + bool(row[:1] and row[0])
    if not below or not all(r[0].isdecimal() and _get_extent(r) == width for r in below):
        return False
    is_unique = len({other[0] for other in below}) == len(below)
    is_fact = row[0] and (headers.are_numbers(row[:1]) or int(below[0][0]) > 1)
    return is_unique and (is_header or (len(below) > 1 and not is_fact))


def _is_bracketed(row: Sequence[str]) -> bool:
    cells = [cell for cell in row if cell]
    closing = _BRACKETS.get(cells[0][0]) if cells else None
    return bool(closing and closing not in cells[0] and closing in cells[-1][-2:])


def _validate_first_row(
    name: str, title: Sequence[str], rows: _Rows, options: ReadOptions, delimiter: str | None
) -> None:
    first = [cell for cell in rows[0] if cell]
    are_ids = all(len(row) >= 3 and "".join(row).isdecimal() for row in rows)
    if are_ids and "".join(title[-1:]).isdecimal() and not options.columns:
        template = "{} has a count above its ids, as OpenKE's files do. Pass {columns=1,3,2} for "
        raise ParameterError(template + "head, tail and relation, or else {columns=1,2,3}.", name)
    is_edge = len(first) == 2 and (title or delimiter == " ")  # many edge lists start with "0 1"
    if first == list(map(str, range(len(first)))) and options.header is None and not is_edge:
        problem = f"The first row of {name}, {format_row(first)}, could be pandas's default header"
        raise ParameterError("{}. Pass {header=true}, or {header=false} for a fact.", problem)


def _count_filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _get_extent(row: Sequence[str]) -> int:
    """Returns the length without trailing blank cells."""
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)
