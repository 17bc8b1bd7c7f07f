"""Tests of `Table` in every output format."""

import csv
import io
import json

import numpy as np
import openpyxl
import pytest

import tfkge
from tfkge.utils import tables
from tfkge.utils.errors import UserError
from tfkge.utils.tables import Table

LABELS = ["=1+1", "-5", 'a\tb\n"c",\\', "<b>東京</b>"]
TABLE = Table(
    {"label": LABELS, "rank": np.arange(4), "score %": np.float32([-1.5, 1 / 3, np.nan, 2e-9])}
)


def write_to_string(format):
    stream = io.StringIO()
    TABLE.write(stream, format)
    return stream.getvalue()


def test_rows_and_columns():
    assert (len(TABLE), TABLE.columns) == (4, ["label", "rank", "score %"])
    assert json.dumps(next(iter(TABLE))) == '{"label": "=1+1", "rank": 0, "score %": -1.5}'
    assert TABLE.to_pandas()["label"].tolist() == TABLE["label"] == LABELS
    with pytest.raises(ValueError, match="one length"):
        Table({"a": [1], "b": []})


def test_tsv_keeps_one_row_a_line(monkeypatch):
    monkeypatch.setattr(tables, "_WRITE_BATCH_SIZE", 3)
    assert [line.split("\t") for line in write_to_string("tsv").splitlines()[1:]] == [
        ["=1+1", "0", "-1.5"],
        ["-5", "1", "0.333333"],
        [r"""$'a\tb\n"c",\\'""", "2", "nan"],
        ["<b>東京</b>", "3", "2e-09"],
    ]


def test_csv_has_no_formulas_and_numbers_stay_numbers():
    _, *rows = csv.reader(io.StringIO(write_to_string("csv")))
    assert [row[0] for row in rows] == ["'=1+1", "'-5", *LABELS[2:]]
    assert rows[0][2] == "-1.5"


def test_json_lines_are_exact_and_valid():
    rows = list(map(json.loads, write_to_string("jsonl").splitlines()))
    assert [row["label"] for row in rows] == LABELS
    assert [row["score %"] for row in rows] == [-1.5, 0.333333, None, 2e-9]


def test_writing_to_a_path(tmp_path):
    TABLE.write(tmp_path / "out.csv", "csv")
    assert (tmp_path / "out.csv").read_bytes().count(b"\r\n") == len(TABLE) + 1
    with pytest.raises(UserError, match="Unknown format"):
        write_to_string("docx")
    with pytest.raises(UserError, match="needs a file"):
        write_to_string("xlsx")
    with pytest.raises(UserError, match=r"A \.parquet file cannot be written"):
        TABLE.write(tmp_path / "out.parquet")


def test_a_tsv_file_has_no_formulas(tmp_path):
    Table({"label": ["=cmd()", '"=1"', "a"], "score": [-1.5, -2, 3]}).write(tmp_path / "out.tsv")
    lines = (tmp_path / "out.tsv").read_text().splitlines()
    assert lines[1:] == ["'=cmd()\t-1.5", '\'"=1"\t-2', "a\t3"]


def test_a_workbook_keeps_text_as_text_and_numbers_as_numbers(tmp_path):
    TABLE.write(tmp_path / "out.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == TABLE.columns
    assert [(row[0].value, row[0].data_type) for row in rows] == [(x, "s") for x in LABELS]
    assert [row[2].value for row in rows] == [-1.5, 0.333333, None, 2e-9]


def test_a_workbook_is_laid_out_and_explained_and_reads_back(tmp_path):
    facts = {"head": ["Bosnia and Herzegovina"], "relation": ["borders"], "tail": ["Serbia"]}
    Table(facts | {"probability": [0.25], "because": ["\x01" * 99]}).write(tmp_path / "out.xlsx")
    sheet, notes = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert (sheet.freeze_panes, sheet.auto_filter.ref, sheet["A1"].font.b) == ("A2", "A1:E2", True)
    assert [sheet.column_dimensions[x].width for x in "ACE"] == [24, 8, 62]
    assert (sheet["D2"].value, sheet["D2"].number_format) == (0.25, "0.0%")
    assert sheet["E2"].alignment.wrap_text and sheet["E2"].value == r"\x01" * 99
    assert [note.partition(":")[0] for (note,) in notes.values] == ["probability", "because"]
    graph = tfkge.load_graph(tmp_path / "out.xlsx", valid_fraction=0, test_fraction=0)
    assert graph.entities.labels == facts["head"] + facts["tail"]


@pytest.mark.parametrize("format", ["tsv", "csv", "jsonl"])
def test_uniform_and_mixed_columns_are_formatted_alike(format):
    columns = {"a": [1.0, 1 / 3, 2e-9, 1e7], "b": [1, 0, 1, 7], "c": [True] * 4, "d": LABELS}
    uniform, mixed = io.StringIO(), io.StringIO()
    Table(columns).write(uniform, format)
    Table({name: [*cells, None] for name, cells in columns.items()}).write(mixed, format)
    assert mixed.getvalue().startswith(uniform.getvalue())


def test_csv_on_a_windows_stream_ends_lines_with_one_carriage_return():
    stream = io.StringIO(newline="\r\n")
    Table({"label": ["a"]}).write(stream, "csv")
    assert stream.getvalue() == "label\r\na\r\n"


def test_tsv_keeps_backslashes():
    Table({"path": [r"C:\new"]}).write(stream := io.StringIO())
    assert stream.getvalue() == "path\nC:\\new\n"


def test_display():
    table = Table({"city": ["東京", "Paris"], "n": [None, 100]})
    assert str(table) == "city     n\n東京\nParis  100"
    assert str(Table({"a": [], "b": []})) == "a  b"
    assert "<b>" not in TABLE._repr_html_() and "&lt;b&gt;東京" in TABLE._repr_html_()
    assert repr(Table({"n": range(1060)})).endswith("59\n... and 1,000 more")
