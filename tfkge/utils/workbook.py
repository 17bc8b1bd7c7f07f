"""Writes a table of results as an Excel workbook."""

import io
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tfkge.utils.errors import import_extra

MAX_ROWS = 2**20 - 1
ILLEGAL_CHARACTERS = r"[\x00-\x08\x0b\x0c\x0e-\x1f]"  # in XML

_WIDTH_SAMPLE_SIZE, _MAX_WIDTH, _NOTES_WIDTH = 1000, 60, 110  # rows; characters; characters
_NOTES = {
    "rank": "The row's position in its list. 1 is the best.",
    "score": "Higher is more plausible. Scores can be compared only within one query.",
    "probability": "The estimated chance that the fact is true: of many rows at 80%, about eight "
    "in ten should be right. A query can have several answers or none, so they need not add up "
    "to 100%. They assume that a certain share of the true facts is missing from the graph: the "
    "run's report.html states it, and how far they hold.",
    "known": "Whether the fact is already in the graph.",
    "because": "The strongest evidence for the fact. 'Held in 80% of 100 cases' counts how often "
    "such a path led to a recorded answer; it is not this row's probability.",
    "doubt": "From 0 to 1, how strongly a model that was trained without this recorded fact "
    "disagrees with it. It orders the facts to check, and is not a probability.",
    "similarity": "The cosine of the two entities' vectors, from -1 to 1.",
}


def write_workbook(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes `rows` of text, numbers and None under a frozen header, and a sheet of notes."""
    openpyxl = import_extra("openpyxl", "A workbook")
    styles, get_letter = openpyxl.styles, openpyxl.utils.get_column_letter
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Results")
    bold, wrapped = styles.Font(bold=True), styles.Alignment(wrap_text=True, vertical="top")

    def make_cell(value: Any, **style: Any) -> Any:
        if not (style or isinstance(value, str)):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            cell.data_type = "s"  # openpyxl takes text that starts with = for a formula
        for name, setting in style.items():
            setattr(cell, name, setting)
        return cell

    # A write-only sheet takes its layout before its first row.
    rows = iter(rows)
    sample = list(itertools.islice(rows, _WIDTH_SAMPLE_SIZE))
    column_styles = []
    for number, (name, *values) in enumerate(zip(columns, *sample, strict=True), 1):
        width = max([len(name) + 2, *(len(str(value)) for value in values)])  # 2: filter button
        sheet.column_dimensions[get_letter(number)].width = min(width, _MAX_WIDTH) + 2
        style = {"number_format": "0.0%"} if name == "probability" else {}
        column_styles.append(style | ({"alignment": wrapped} if width > _MAX_WIDTH else {}))
    sheet.freeze_panes = "A2"
    sheet.append([make_cell(name, font=bold) for name in columns])
    row_count = 1
    for row in itertools.chain(sample, rows):
        sheet.append([make_cell(x, **style) for x, style in zip(row, column_styles, strict=True)])
        row_count += 1
    sheet.auto_filter.ref = f"A1:{get_letter(max(len(columns), 1))}{row_count}"

    # One column, so that the readers of facts and queries do not take it for a second table.
    if notes := [f"{name}: {_NOTES[name]}" for name in columns if name in _NOTES]:
        notes_sheet = workbook.create_sheet("Notes")
        notes_sheet.column_dimensions["A"].width = _NOTES_WIDTH
        for note in notes:
            notes_sheet.append([make_cell(note, alignment=wrapped)])
    workbook.save(buffer := io.BytesIO())  # openpyxl does not clean up after a failed write
    path.write_bytes(buffer.getvalue())
