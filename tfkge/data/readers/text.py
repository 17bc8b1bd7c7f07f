"""Reads delimited text, adjacency lists and SIF in blocks, keeping each row's line number."""

import codecs
import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.notices import format_count
from tfkge.data.readers import arrow, headers, layout
from tfkge.data.readers.layout import COMMENT, Dialect, RaggedRows
from tfkge.data.readers.sources import File
from tfkge.data.readers.table import SAMPLE_SIZE, ReadContext, TextTable, make_triple_table
from tfkge.utils.errors import Message, ParameterError, UserError
from tfkge.utils.tables import unescape_cell

_BLOCK_CHARACTERS, _MAX_LINE_LENGTH = 1 << 21, 1 << 20
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_PREAMBLE = re.compile(r"(?:[ \t]*\n|[#%].*\n){,10000}")
_WARNINGS = {
    "multiline": "a line break inside quotes. If the quotes are plain text, pass {quoting=false}",
    "quoted": "quotes, which are kept. If a spreadsheet added them, pass {quoting=true}",
    "escaped": "an escape, as in '=a or $'a\\tb', which is removed. {quoting=false} keeps it",
}


class TextFile:
    """An open text file, with a sample of the first lines after any comments."""

    def __init__(self, name: str, stream: TextIO) -> None:
        self.name, self._stream = name, stream
        self._first_block = self._read_block().removeprefix("\ufeff")
        if "\0" in self._first_block[:1000]:
            template = "{} has NUL bytes. Save it as UTF-8, or set {encoding=utf-16-le}."
            raise ParameterError(template, name)
        count = _PREAMBLE.match(self._first_block)[0].count("\n") + SAMPLE_SIZE  # type: ignore[index]
        self.sample = self._first_block.split("\n", count)[:count]
        self.field_counts: collections.Counter[str] = collections.Counter()  # for _WARNINGS

    def read_rows(self, dialect: Dialect, skip: int = 0, raw: bool = False) -> Iterator[RaggedRows]:
        """Reads the rows after `skip` lines. Unless `raw`, undoes the escapes of `Table.write`."""
        first_block, line = "".join(self._first_block.split("\n", skip)[skip:]), skip + 1
        for block in itertools.chain([first_block], iter(self._read_block, "")):
            if dialect.is_quoted and '"' in block:
                lines, fields, count = self._parse_quoted(block, dialect.delimiter, line)
            else:
                fields = _split_unquoted(block, dialect.delimiter)
                lines, count = line + np.arange(len(fields)), len(fields)
            cells = pc.utf8_trim_whitespace(fields.values)
            if '"' in block and dialect.is_quoted:
                self.field_counts["multiline"] += pc.match_substring(cells, "\n").true_count
            elif '"' in block:
                is_quoted = pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"'))
                self.field_counts["quoted"] += is_quoted.true_count
            if not raw and "'" in block and ("$'" in block or re.search("'[-=+@\"]", block)):
                mask = pc.or_(pc.starts_with(cells, "'"), pc.starts_with(cells, "$'"))
                texts = list(map(unescape_cell, escaped := cells.filter(mask).to_pylist()))
                self.field_counts["escaped"] += sum(map(str.__ne__, texts, escaped))
                cells = pc.replace_with_mask(cells, mask, arrow.to_strings(texts))
            yield RaggedRows(lines, arrow.to_numpy(fields.offsets), cells)
            line += count

    def read_lines(self) -> Iterator[str]:
        for block in itertools.chain([self._first_block], iter(self._read_block, "")):
            yield from io.StringIO(block)

    def _read_block(self) -> str:
        block, rest = self._stream.read(_BLOCK_CHARACTERS), self._stream.readline(_MAX_LINE_LENGTH)
        if len(rest) == _MAX_LINE_LENGTH:
            raise UserError(f"{self.name} has a line of over a million characters.")
        return block + rest

    def _parse_quoted(self, block: str, delimiter: str, first_line: int) -> tuple:
        """Returns each row's line number, the rows, and the number of lines consumed."""
        lines = io.StringIO(block).readlines()
        padded = re.compile(f'((?:^|{re.escape(delimiter)}) *"(?:[^"]|"")*+(?:"|$)) *')

        def strip_padding(line: str) -> str:
            """Removes spaces after closing quotes, which strict parsing rejects."""
            if delimiter == " " or '" ' not in line:
                return line.strip() if delimiter == " " else line
            opening = '"' * (starts[-1] < first_line + reader.line_num)  # inside a quoted field
            return padded.sub(r"\1", opening + line)[len(opening) :]

        # A quoted field may continue past the end of the block.
        source = map(strip_padding, itertools.chain(lines, self._stream))
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
        starts, offsets, cells = list[int](), [0], []
        try:
            while reader.line_num < len(lines):
                starts.append(first_line + reader.line_num)
                cells += next(reader)
                offsets.append(len(cells))
        except csv.Error as error:
            problem = f"{self.name}, line {starts[-1]}, has a stray or unclosed quote ({error})"
            template = '{}. Quote the whole field and write a quote as "", or pass {quoting=false}.'
            raise ParameterError(template, problem) from None
        fields = pa.ListArray.from_arrays(offsets, pa.array(cells, pa.string()))
        return np.array(starts), fields, reader.line_num


@contextlib.contextmanager
def open_text(file: File, encoding: str) -> Iterator[TextFile]:
    try:
        with file.open() as stream:
            is_utf_16 = encoding == "utf-8" and stream.peek(2).startswith(_UTF_16_MARKS)
            with io.TextIOWrapper(stream, "utf-16" if is_utf_16 else encoding) as decoded:
                yield TextFile(file.name, decoded)
    except UnicodeError:
        template = "{} is not {} text. Save it as UTF-8, or name its {encoding}, such as cp1252."
        raise ParameterError(template, file.name, encoding) from None


@contextlib.contextmanager
def open_delimited(file: File, context: ReadContext) -> Iterator[TextTable | None]:
    options = context.options
    with open_text(file, options.encoding) as text:
        if not any(line.strip(' \t,;|"') for line in text.sample):
            yield None
            return
        lines = [file.header_line, *text.sample] if file.header_line else text.sample
        if file.header_line:
            context = context.replace_options(header=True)
        dialect = layout.choose_dialect(file.name, lines, context.options)
        sample = list(map(dialect.split, lines))
        may_be_list = options.adjacency_list is None and not (options.columns or options.header)
        if options.adjacency_list or (may_be_list and _is_adjacency_list(sample)):
            yield _read_tail_lists(text, dialect, 2, context)
            return
        form = layout.find_layout(file.name, sample, context, dialect.delimiter)
        skip_count = form.start - bool(file.header_line)
        rows = text.read_rows(dialect, skip_count, raw=options.quoting is False)
        yield layout.make_ragged_table(file.name, "line", rows, form, context)
        for key, count in (+text.field_counts).items() if options.quoting is None else ():
            template = "{} has {} with " + _WARNINGS[key] + "."
            context.notices.warn(Message(template, file.name, format_count(count, "field")))


@contextlib.contextmanager
def open_sif(file: File, context: ReadContext) -> Iterator[TextTable | None]:
    with open_text(file, context.options.encoding) as text:
        dialect = Dialect("\t" if any("\t" in line.strip() for line in text.sample) else " ", False)
        first, *below = [dialect.split(line) for line in text.sample if line.strip()] or [[]]
        is_header = headers.is_header(first, below, context.options)
        if not (is_header and headers.find_relation_candidates(first)):
            yield _read_tail_lists(text, dialect, 3, context)
            return
    with open_delimited(file, context) as table:  # Hetionet's is a table with a header
        yield table


def _is_adjacency_list(sample: list[list[str]]) -> bool:
    """Checks for distinct heads, each with a varying number of ids of one form."""
    rows = [[*filter(None, row)] for row in sample if any(row) and not COMMENT.match(row[0])]
    counts = collections.Counter(map(len, rows))
    is_varied = len(counts) > 2 and 3 * max(counts.values()) <= 2 * len(rows)
    is_keyed = is_varied and len({row[0] for row in rows}) == len(rows)
    return is_keyed and len({re.sub(r"\d+", "0", cell) for row in rows for cell in row[1:]}) == 1


def _read_tail_lists(
    text: TextFile, dialect: Dialect, width: int, context: ReadContext
) -> TextTable | None:
    """Reads lines of a head, a relation if `width` is 3, and any number of tails."""

    def read_rows(isolated_count: int = 0) -> Iterator[tuple]:
        for number, line in enumerate(text.read_lines(), 1):
            cells = [] if COMMENT.match(line) else dialect.split(line.rstrip())
            if any(cells[1:]):
                for tail in [*filter(None, cells[width - 1 :])] or [""]:
                    yield number, *cells[: width - 1], tail
            else:
                isolated_count += any(cells)
        if isolated_count:
            nodes = format_count(isolated_count, "node")
            context.notices.warn(f"Skipped {nodes} with no edge in {text.name}.")

    if width == 2:
        context.notices.warn(f"Read {text.name} as an adjacency list: a head, then its tails.")
    return make_triple_table(text.name, "line", read_rows(), width)


def _split_unquoted(block: str, delimiter: str) -> pa.ListArray:
    lines = pc.split_pattern(arrow.to_strings([block.removesuffix("\n")]), "\n").values
    if delimiter == " ":
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    return pc.split_pattern(lines, delimiter)
