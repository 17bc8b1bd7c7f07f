"""`Table`, the type of every tabular result. It needs NumPy alone."""

import csv
import functools
import html
import itertools
import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from tfkge.utils import workbook
from tfkge.utils.errors import ParameterError, UserError, import_extra, make_unknown_error
from tfkge.utils.files import write_atomically

FORMATS = ("tsv", "jsonl", "csv", "xlsx")

Column = Sequence[Any] | np.ndarray

_UNSUPPORTED_FORMATS = ("xls", "ods", "json", "parquet", "html", "gz", "zip", "npz", "tflite")
_WRITE_BATCH_SIZE = 50_000
_MAX_PREVIEW_ROWS = 60
_CONTROL = r"\x00-\x1f\x7f\x85\u2028\u2029"
# A spreadsheet evaluates these first characters as a formula, and strips a leading quote.
_GUARDED = re.compile(r"""'*[=+\-@\t\r"]""")
_ANSI_C_QUOTED = re.compile(r"\$'(.*)'", re.DOTALL)
_ESCAPE_SEQUENCE = re.compile(r"\\([\\tnr]|x[\da-f]{2}|u202[89])")


class DescribedList(list):
    """A cell that is a list in JSON and in Python, and reads as its `sentence` in a table."""

    def __init__(self, items: Iterable[Any], sentence: str) -> None:
        super().__init__(items)
        self.sentence = sentence

    def __str__(self) -> str:
        return self.sentence


class Table:
    """Named columns of equal length. Indexing gives a column, and iteration each row as a dict.

    Args:
        columns: a list or an array for each name.

    Example:
        >>> print(Table({"tail": ["Spain", "Italy"], "score": [2.5, 1 / 3]}))
        tail      score
        Spain       2.5
        Italy  0.333333
    """

    def __init__(self, columns: Mapping[str, Column]) -> None:
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"Columns must have one length, not {lengths}.")
        self._columns = dict(columns)

    @classmethod
    def from_rows(cls, rows: Iterable[Mapping[str, Any]]) -> "Table":
        """Makes a table from dictionaries.

        Args:
            rows: the cells of each row by column. One that a row lacks is None.

        Returns:
            A table with every column that any row has.
        """
        rows = list(rows)
        names = dict.fromkeys(name for row in rows for name in row)
        return Table({name: [row.get(name) for row in rows] for name in names})

    def rounded(self, decimals: int = 4) -> "Table":
        """Rounds the floats, for display.

        Args:
            decimals: the number of decimal places.

        Returns:
            A new table.
        """
        return Table(
            {
                name: [
                    round(v, decimals) + 0 if isinstance(v, float) else v for v in _to_python(cells)
                ]
                for name, cells in self._columns.items()
            }
        )

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in zip(*map(_to_python, self._columns.values()), strict=True):
            yield dict(zip(self._columns, row, strict=True))

    def to_pandas(self) -> Any:
        """Converts the table. This needs pandas.

        Returns:
            A `DataFrame`.
        """
        return import_extra("pandas", "A DataFrame").DataFrame(self._columns)

    def write(self, file: TextIO | str | os.PathLike, format: str | None = None) -> None:
        """Writes the table. Floats keep six significant digits.

        CSV, and TSV written to a path, put an apostrophe before text that a spreadsheet would
        evaluate as a formula. TSV writes text with a tab or a line break as `$'a\\tb'`. The readers
        of facts, queries and candidates undo both. JSON Lines and workbooks keep text unchanged.

        Args:
            file: a text stream, or a path, which is written atomically.
            format: "tsv", "csv", "jsonl" or "xlsx". By default the path's extension, or TSV.
        """
        format = choose_format(file, format)
        if not isinstance(file, str | os.PathLike):
            return self._write_text(file, format, is_path=False)
        with write_atomically(Path(file)) as path:
            if format == "xlsx":
                return self._write_workbook(path)
            with path.open("w", encoding="utf-8", newline="") as stream:
                self._write_text(stream, format, is_path=True)

    def _write_text(self, file: TextIO, format: str, is_path: bool) -> None:
        escape = functools.partial(_escape_cell, format=format, is_path=is_path)
        if format == "tsv":
            file.write("\t".join(map(escape, self.columns)) + "\n")
            _write_lines(file, map("\t".join, self._format_rows(escape)))
        elif format == "csv":
            # On Windows, a text stream itself translates "\n" to "\r\n".
            writer = csv.writer(file, lineterminator="\r\n" if is_path else "\n")
            writer.writerow(map(escape, self.columns))
            writer.writerows(self._format_rows(escape))
        else:
            quote = json.encoder.encode_basestring
            line = ", ".join(quote(name).replace("%", "%%") + ": %s" for name in self.columns)
            _write_lines(
                file, map(f"{{{line}}}".__mod__, self._format_rows(quote, _format_json_scalar))
            )

    def _write_workbook(self, path: Path) -> None:
        if len(self) > workbook.MAX_ROWS:
            raise UserError(f"{len(self):,} rows exceed the limit of a sheet. Write a .csv file.")

        def convert_cell(value: Any) -> Any:
            if isinstance(value, str | DescribedList):
                return re.sub(workbook.ILLEGAL_CHARACTERS, _escape_match, str(value))
            return json.loads(_format_json_scalar(value))

        rows = (list(map(convert_cell, row.values())) for row in self)
        workbook.write_workbook(path, list(map(convert_cell, self.columns)), rows)

    def __str__(self) -> str:
        rows = [tuple(map(_escape_controls, self.columns)), *self._format_rows(_escape_controls)]
        aligned = [
            _align_cells(
                cells, right=not any(isinstance(value, str | DescribedList) for value in column)
            )
            for cells, column in zip(zip(*rows, strict=True), self._columns.values(), strict=True)
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))

    def __repr__(self) -> str:
        preview, footer = self._get_preview()
        return f"{preview}\n{footer}".rstrip()

    def _repr_html_(self) -> str:
        preview, footer = self._get_preview()
        return preview.to_html() + (f"<p>{footer}</p>" if footer else "")

    def to_html(self) -> str:
        """Formats every row for a web page.

        Returns:
            A `<table>` element, with all text escaped.
        """
        head = "".join(f"<th>{html.escape(name)}</th>" for name in self.columns)
        body = "".join(
            f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in self._format_rows(html.escape)
        )
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def _get_preview(self) -> tuple["Table", str]:
        columns = {name: column[:_MAX_PREVIEW_ROWS] for name, column in self._columns.items()}
        hidden_count = len(self) - _MAX_PREVIEW_ROWS
        return Table(columns), f"... and {hidden_count:,} more" if hidden_count > 0 else ""

    def _format_rows(
        self, text: Callable[[str], str], scalar: Callable[[Any], str] | None = None
    ) -> Iterator[tuple[str, ...]]:
        """Formats each row: strings with `text`, and all other values with `scalar`."""
        text = functools.cache(text)
        scalar = scalar or (
            lambda v: text(str(v)) if isinstance(v, DescribedList) else _format_scalar(v)
        )
        for start in range(0, len(self), _WRITE_BATCH_SIZE):
            parts = (column[start : start + _WRITE_BATCH_SIZE] for column in self._columns.values())
            yield from zip(*(_format_cells(part, text, scalar) for part in parts), strict=True)


def choose_format(file: TextIO | str | os.PathLike, format: str | None) -> str:
    """Resolves `format` from the extension of `file`, and rejects an unsupported one."""
    is_path = isinstance(file, str | os.PathLike)
    extension = Path(str(file)).suffix[1:].lower() if is_path else ""
    if format is None and extension in _UNSUPPORTED_FORMATS:
        raise UserError(f"A .{extension} file cannot be written. Use .{', .'.join(FORMATS)}.")
    format = format or (extension if extension in FORMATS else "tsv")
    if format not in FORMATS:
        raise make_unknown_error("format", format, FORMATS)
    if format == "xlsx":
        if not is_path:
            raise ParameterError(
                "A workbook needs a file: give {output} a name that ends in .xlsx."
            )
        import_extra("openpyxl", "A workbook")
    return format


def guard_formula(text: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate or unquote."""
    return f"'{text}" if _GUARDED.match(text) else text


def unescape_cell(text: str) -> str:
    """Restores the text of a CSV or TSV cell that `Table.write` escaped."""
    if match := _ANSI_C_QUOTED.fullmatch(text):
        return _ESCAPE_SEQUENCE.sub(lambda x: x[0].encode().decode("unicode_escape"), match[1])
    return text[1:] if text.startswith("'") and _GUARDED.match(text) else text


def _escape_cell(text: str, format: str, is_path: bool) -> str:
    has_control = not text.isprintable() and re.search(f"[{_CONTROL}]", text)
    if (has_control and format == "tsv") or _ANSI_C_QUOTED.fullmatch(text):
        return "$'" + _escape_controls(text.replace("\\", "\\\\")) + "'"
    # Text that looks guarded is guarded again, so that `unescape_cell` is an exact inverse.
    needs_guard = not text.startswith('"') if format == "csv" else is_path or text.startswith("'")
    return guard_formula(text) if needs_guard else text


def _write_lines(file: TextIO, lines: Iterator[str]) -> None:
    while batch := list(itertools.islice(lines, _WRITE_BATCH_SIZE)):
        file.write("\n".join(batch) + "\n")


def _to_python(column: Column) -> list[Any]:
    """Converts NumPy values to built-in types."""
    if isinstance(column, np.ndarray):
        return column.tolist()
    return [value.item() if isinstance(value, np.generic) else value for value in column]


def _format_cells(
    column: Column, text: Callable[[str], str], scalar: Callable[[Any], str]
) -> Iterable[str]:
    """Formats a column. Labels and ranks repeat, so each distinct value is formatted once."""
    values = column.tolist() if isinstance(column, np.ndarray) else column
    types = set(map(type, values))
    if types in ({str}, {int}, {bool}):
        return map(text if str in types else functools.cache(scalar), values)
    if types == {float} and np.isfinite(values).all():
        digits = (("%.6g " * len(values)) % tuple(values)).split()
        return map(repr, map(float, digits)) if scalar is _format_json_scalar else digits
    return [text(v) if isinstance(v, str) else scalar(v) for v in _to_python(column)]


def _format_scalar(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)


def _format_json_scalar(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(_format_scalar(value))) if math.isfinite(value) else "null"
    return str(value) if type(value) is int else json.dumps(value, ensure_ascii=False)


def _escape_controls(text: str) -> str:
    return text if text.isprintable() else re.sub(f"[{_CONTROL}]", _escape_match, text)


def _escape_match(match: re.Match) -> str:
    return match[0].encode("unicode_escape").decode()


def _align_cells(cells: Sequence[str], right: bool) -> list[str]:
    widths = [sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in cell) for cell in cells]
    max_width = max(widths)
    paddings = (" " * (max_width - width) for width in widths)
    return [
        padding + cell if right else cell + padding
        for cell, padding in zip(cells, paddings, strict=True)
    ]
