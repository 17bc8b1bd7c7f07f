"""Reads Excel workbooks through openpyxl."""

import collections
import contextlib
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import batched, chain, islice
from typing import Any

import numpy as np

from tfkge.data.notices import format_row
from tfkge.data.readers import arrow
from tfkge.data.readers.layout import RaggedRows, find_layout, make_ragged_table
from tfkge.data.readers.sources import File, validate_unpacked_size
from tfkge.data.readers.table import BATCH_SIZE, INVALID, SAMPLE_SIZE, ReadContext, TextTable
from tfkge.data.readers.values import format_cell
from tfkge.utils.errors import (
    ZIP_ERRORS,
    Parameter,
    ParameterError,
    UserError,
    import_extra,
    make_unknown_error,
)

_MAX_ROWS = 1 << 20  # Excel's limit
# openpyxl's streaming reader reports neither merged ranges nor formulas without a stored value.
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA = re.compile(
    rb'c r="(\w+)"([^<>]*)><(?:\w+:)?f\b[^<]*(?:</[\w:]+>)?(?:<(?:\w+:)?v>([^<]*))?'
)
_ERROR = f"{INVALID}the error "
_UNCOMPUTED = f"{INVALID}a formula with no stored value, which saving it in Excel would store"

_Rows = Iterator[tuple[int, list[str]]]


@contextlib.contextmanager
def open_workbook(file: File, context: ReadContext) -> Iterator[TextTable | None]:
    openpyxl = import_extra("openpyxl", "Reading a workbook")
    with file.open() as stream:
        content = io.BytesIO(stream.read())
    with _report_corruption(file.name):
        archive = zipfile.ZipFile(content)
        validate_unpacked_size(file.name, file.size, sum(x.file_size for x in archive.infolist()))
        book = openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)
        sheet = _choose_sheet(file, book, context)
        xml = archive.read(sheet._worksheet_path)
        settings = b"".join(archive.read(x) for x in archive.namelist() if "/workbook" in x)
        is_stale = b'fullCalcOnLoad="1"' in settings  # XlsxWriter stores 0 for every formula
        uncomputed = collections.defaultdict(list)
        for cell, attributes, value in _FORMULA.findall(xml) if re.search(rb"[<:]f\b", xml) else ():
            if (value == b"0" and is_stale) or not (value or b'"str"' in attributes):
                row, column = openpyxl.utils.coordinate_to_tuple(cell.decode())
                uncomputed[row].append(column - 1)
        merged = [openpyxl.utils.range_boundaries(x.decode()) for x in _MERGED_RANGE.findall(xml)]
    rows = _fill_merged_cells(_read_rows(file, sheet, uncomputed), merged)
    if not (top := dict(islice(rows, SAMPLE_SIZE))):
        yield None
        return
    sample = [top.get(number, []) for number in range(1, max(top) + 1)]
    layout = find_layout(file.name, sample, context, delimiter=None)

    def make_batch(batch: tuple) -> RaggedRows:
        lines, cells = zip(*batch, strict=True)
        offsets = np.cumsum([0, *map(len, cells)])
        return RaggedRows(np.array(lines), offsets, arrow.to_strings([*chain.from_iterable(cells)]))

    data = (row for row in chain(top.items(), rows) if row[0] > layout.start)
    batches = map(make_batch, batched(data, BATCH_SIZE, strict=False))
    yield make_ragged_table(file.name, "row", batches, layout, context)


def _choose_sheet(file: File, book: Any, context: ReadContext) -> Any:
    """Returns the selected sheet, or the only visible one with two columns."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if title := context.options.sheet:
        if title not in sheets:
            raise make_unknown_error("sheet", title, sheets)
        return sheets[title]
    titles = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    samples = {title: islice(_read_rows(file, sheets[title], {}), SAMPLE_SIZE) for title in titles}
    tables = [x for x in titles if any(row.count("") + 1 < len(row) for _, row in samples[x])]
    if len(tables) > 1:
        template = "{} has several tables: {}. Choose with {}."
        raise ParameterError(
            template, file.name, format_row(tables), Parameter(context.sheet_setting)
        )
    sheet = sheets[tables[0]] if tables else book.active
    if len(sheets) > 1:
        context.notices.info(f"Of the sheets of {file.name}, read {sheet.title!r}.")
    return sheet


def _read_rows(file: File, sheet: Any, uncomputed: dict[int, list[int]]) -> _Rows:
    """Yields the non-empty rows with their numbers."""
    sheet.reset_dimensions()  # some writers declare too few rows, which would drop the rest
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with _report_corruption(file.name):
            if not (batch := list(islice(rows, SAMPLE_SIZE))):
                return
        if batch[-1][0] > _MAX_ROWS:
            raise UserError(f"{file.name} has over {_MAX_ROWS:,} rows. Save it as CSV.")
        for number, row in batch:
            values = (_ERROR + str(x.value) if x.data_type == "e" else x.value for x in row)
            cells = [format_cell(value).strip() for value in values]
            for index in uncomputed.get(number, ()):
                cells[index] = _UNCOMPUTED
            if any(cells):
                yield number, cells


def _fill_merged_cells(rows: _Rows, ranges: list[tuple[int, int, int, int]]) -> _Rows:
    """Copies each merged range's value to all its cells, unless it is a row alone, as a title."""
    pending, active = sorted(ranges, key=lambda bounds: -bounds[1]), []  # type: ignore[var-annotated]
    for number, cells in rows:
        while pending and pending[-1][1] <= number:
            left, top, right, bottom = pending.pop()
            if top == number and (bottom > top or sum(map(bool, cells)) > 1):
                active.append((left - 1, right, bottom, "".join(cells[left - 1 : left])))
        for left, right, _, value in (active := [x for x in active if x[2] >= number]):
            cells += [""] * (right - len(cells))
            cells[left:right] = [value] * (right - left)
        yield number, cells


@contextlib.contextmanager
def _report_corruption(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and charts
            yield
    except UserError:
        raise
    except (*ZIP_ERRORS, SyntaxError, TypeError, IndexError) as error:  # also malformed XML
        raise UserError(f"Cannot read {name} as a workbook ({error}). Save it as CSV.") from None
