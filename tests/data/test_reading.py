"""Tests of delimited text, and of the sample files in cases/ and layouts/."""

import bz2
import csv
import dataclasses
import gzip
import io
import json
import logging
import lzma
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfkge import cli, describe
from tfkge.data import ReadOptions, SplitOptions, load_graph, read_facts, read_labels, read_queries
from tfkge.data.readers import numbering, text
from tfkge.utils.errors import UserError
from tfkge.utils.settings import format_flagfile
from tfkge.utils.tables import Table

EXPECTED = {
    directory / name: case
    for directory in map(Path(__file__).with_name, ("cases", "layouts"))
    for name, case in json.loads((directory / "expected.json").read_text(encoding="utf-8")).items()
}
FACTS = [["aspirin", "treats", "headache"], ["caféine", "treats", "007"], ["NA", "is", "aspirin"]]


def format_lines(template):
    return "".join(template.format(*fact) for fact in FACTS)


TSV, CSV = format_lines("{}\t{}\t{}\n"), format_lines("{},{},{}\n")


def read_triples(source, **options):
    """Returns the triples as text, and the notices as one string."""
    graph = load_graph(source, valid_fraction=0, test_fraction=0, **options)
    entities, relations = graph.entities.labels, graph.relations.labels
    triples = [[entities[h], relations[r], entities[t]] for h, r, t in graph.train]
    return triples, " ".join(graph.notices)


@pytest.fixture
def write_file(tmp_path):
    def save(content, name="facts.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("path", EXPECTED, ids=lambda path: path.name)
def test_case(path, capsys):
    case = EXPECTED[path]
    try:
        describe.main([f"--dataset={path}", "--triples", *case.get("flags", [])])
    except UserError as error:
        names = case.get("error_names") or case.get("or_error_names")
        assert names and all(name in error.args[0] for name in names), error.args[0]
    else:
        assert list(map(json.loads, capsys.readouterr().out.splitlines())) == case["triples"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_lines("{}|{}|{}\n"), {}),
        (format_lines("  {}   {} {} \n"), {}),
        (format_lines("{}\t{}\t{}\r"), {}),
        (format_lines("{}, {}, {},\n\n"), {}),
        (format_lines(",{},{},{}\n"), {}),
        (format_lines('"{}" , "{}","{}" \n'), {}),
        (format_lines('"{}"\t"{}"\t"{}"\n'), {}),
        (format_lines('"{}" "{}" "{}"\n'), {}),
        ("\n" * 300 + TSV, {}),
        ("My export\n" + TSV, {}),
        ("# exported, by me\n" + CSV, {}),
        ("Facts, March\n\n" + CSV, {}),
        ("sep=;\nSOURCE;Edge Type;TARGET\n" + format_lines("{};{};{}\n"), {}),
        ("All subject predicate object rows\nhead,relation,tail\n" + CSV, {}),
        ("source,head_id,rel,tail_id\n" + format_lines("web,{},{},{}\n"), {"columns": "2,3,4"}),
        ("source,head,rel,tail\n" + format_lines("web,{},{},{}\n"), {}),
        (",head,relation,tail\n" + format_lines("1,{},{},{}\n"), {}),
        ("h,r,t\n" + CSV + "h,r,t\n", {}),
        ("drug,link,condition\n" + CSV, {"header": True}),
        (
            "Title\nTo,Drug,Link\n" + format_lines("{2},{0},{1}\n"),
            {"columns": ["drug", "link", "to"]},
        ),
        (format_lines("{0}\t{2}\t{1}\t2024\n"), {"columns": "1,3,2"}),
        (format_lines("{}:{}:{}\n"), {"delimiter": ":"}),
        (TSV.encode("utf-16"), {"encoding": "utf-16"}),
        (("\ufeff" + CSV).encode("utf-16-be"), {}),
        (CSV.encode("cp1252"), {"encoding": "cp1252"}),
    ],
)
def test_text_variants_give_the_same_triples(write_file, content, options):
    assert read_triples(write_file(content), **options)[0] == FACTS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a\tr\n" + TSV, {}, "line 1, has 2 fields instead of 3"),
        (TSV + "New York\tUSA\n", {}, "line 4, has 2 fields"),
        (CSV + "\nAcme, Ltd,sells,nails\n", {}, "line 5, has 4 fields"),
        (CSV + "a,,b\n", {}, "line 4, has no relation"),
        (CSV + 'a,r,"b\nc"\nd,r\n', {}, "line 6, has 2 fields"),
        (CSV + 'a,named,"Big\n' + CSV, {}, "line 4, has a stray or unclosed quote"),
        ("aspirin\nibuprofen\n", {}, "too few fields"),
        ("1,5;r;2,5\n2,5;r;3,5\n", {}, "--delimiter"),
        (format_lines("{}\t{}\t{}\t0.5\n"), {}, "4 columns.*--columns"),
        ("head,head,relation,tail\na,b,r,c\n", {}, "two columns named 'head'"),
        ("drug,link,to\n" + CSV, {"columns": "drugs,link,to"}, "Did you mean 'drug'"),
        ("drug,link,to\n" + CSV + "drug,link,to\n", {}, "--columns.*--noheader"),
        (CSV, {"columns": "1,2,4"}, "columns 1 to 3"),
        (CSV, {"columns": "a,b,a"}, "three different"),
        (CSV, {"columns": "a,b,c", "header": False}, "by position"),
        (CSV.encode("cp1252"), {}, "--encoding"),
        (TSV.replace("é", "e").encode("utf-16-le"), {}, "--encoding"),
        (CSV, {"encoding": "zip"}, "Unknown --encoding"),
        (CSV, {"delimiter": "::"}, "one character"),
        (CSV, {"colums": "1,2,3"}, "Did you mean 'columns'"),
        ("head,relation,tail\n,,\n", {}, "no triples"),
        pytest.param("x" * 4_000_000, {}, "a million characters", id="endless line"),
    ],
)
def test_errors_name_their_cause(write_file, content, options, message):
    with pytest.raises(UserError) as caught:
        read_triples(write_file(content), **options)
    assert re.search(message, caught.value.args[0])


def test_noheader_keeps_any_first_row(write_file):
    assert read_triples(write_file("head,relation,tail\n"), header=False)[0] == [
        ["head", "relation", "tail"]
    ]


def test_dropped_rows_are_counted_in_warnings(write_file, caplog):
    with caplog.at_level(logging.WARNING, "tfkge"):
        _, notices = read_triples(write_file("Title\nh,r,t\n" + CSV + "h,r,t\n" + CSV))
    for dropped in ("1 title line", "1 repeated header", "3 duplicate triples"):
        assert dropped in notices and dropped in caplog.text


def test_ambiguous_quotes_warn_and_follow_quoting(write_file):
    from_spreadsheet = write_file(TSV + 'a\tis\t"12"" pipe"\n')
    triples, notices = read_triples(from_spreadsheet)
    assert triples[3][2] == '"12"" pipe"' and "--quoting" in notices
    assert read_triples(from_spreadsheet, quoting=True)[0][3][2] == '12" pipe'
    stray = write_file(CSV + 'a,is,"Big\nb,is,12"\n')
    assert "--noquoting" in read_triples(stray)[1]
    assert read_triples(stray, quoting=False)[0][3:] == [["a", "is", '"Big'], ["b", "is", '12"']]


LABELS = st.text('ab ,;"\n\té#', min_size=1, max_size=5).map(lambda label: f"<{label}>")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(LABELS, LABELS, LABELS), min_size=1, max_size=30), st.sampled_from(",;"))
def test_csv_round_trips_across_block_boundaries(tmp_path_factory, triples, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("head", "relation", "tail"), *triples])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK_CHARACTERS", 40)
        patch.setattr(numbering, "_MIN_BYTES_PER_PASS", 50)
        assert read_triples(path)[0] == list(map(list, dict.fromkeys(triples)))


def test_line_numbers_hold_across_blocks(write_file, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 100)
    with pytest.raises(UserError, match="line 252,"):
        read_triples(write_file("h,r,t\n" + (CSV + 'a,r,"b\nc"\n') * 50 + "short,row\n"))


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_compressed_files(write_file, module, suffix):
    packed = module.compress(CSV.encode())
    assert read_triples(write_file(packed, f"FACTS.CSV.{suffix.upper()}"))[0] == FACTS
    with pytest.raises(UserError, match="corrupt or truncated"):
        read_triples(write_file(packed[:-9], f"facts.csv.{suffix}"))


def test_every_source_gives_the_same_graph(write_file, tmp_path):
    frame = pd.DataFrame(FACTS, columns=["drug", "link", "condition"], index=[5, 3, 9])
    frame.to_parquet(tmp_path / "facts.parquet")
    shuffled = frame.set_axis(["Subject", "Predicate", "Object"], axis=1).iloc[:, ::-1].assign(n=1)
    sources = [frame, shuffled.astype("category"), tmp_path / "facts.parquet", np.array(FACTS)]
    sources += [FACTS, map(tuple, FACTS), write_file(TSV)]
    assert len({load_graph(source).fingerprint() for source in sources}) == 1
    graph = load_graph(FACTS)
    assert load_graph(graph) is graph


def test_integers_become_text():
    for source in ([(1, 2, 3)], np.array([[1, 2, 3]]), pd.DataFrame([(1, 2, 3)])):
        assert read_triples(source)[0] == [["1", "2", "3"]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame([("a", "r", "b"), ("a", "r", None)]), "row 2, has no tail"),
        ([("a", "r", "b"), ("a", "r", float("nan"))], "row 2, has no tail"),
        (["abc"], "row 1, is not 3 values"),
        ([], "no triples"),
        (7, "not int"),
        ("wn18r", "Did you mean 'wn18rr'"),
        ("", "is no file"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(UserError, match=message):
        load_graph(source)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xlsx", "as a workbook"),
        ("a.xls", r"Save it as \.xlsx"),
        ("a.parquet", "as Parquet"),
        ("a.ttl", "not valid Turtle"),
    ],
)
def test_content_that_does_not_match_the_extension(write_file, name, message):
    with pytest.raises(UserError, match=message):
        read_triples(write_file(CSV, name))


def test_turtle_blank_nodes_are_deterministic(write_file):
    path = write_file('\ufeff@prefix : <x:> . :a :p :b, [ :q :c ] ; :dose "2 mg"@en .', "drugs.ttl")
    triples, notices = read_triples(path)
    blank = "_:drugs-0"
    assert sorted(triples) == [[blank, "x:q", "x:c"], ["x:a", "x:p", blank], ["x:a", "x:p", "x:b"]]
    assert "Features of 1 of 4 entities: dose" in notices
    assert ["x:a", "x:dose", '"2 mg"@en'] in read_triples(path, keep_literals=True)[0]


def test_queries_keep_line_numbers_and_duplicates(write_file):
    path = write_file("Head,Relation,Tail\na,r,?\n\na,r,?\n?,s,b\n")
    assert read_queries(path) == [(2, "a", "r", "?"), (4, "a", "r", "?"), (5, "?", "s", "b")]
    assert read_queries(write_file("New York\tin\t?")) == [(1, "New York", "in", "?")]
    with pytest.raises(UserError, match="no queries"):
        read_queries(write_file(""))


def test_labels_are_whole_lines(write_file):
    assert read_labels(write_file('\ufeffAcme, Ltd \r\n\r\n"Big\r\n007')) == [
        "Acme, Ltd",
        '"Big',
        "007",
    ]
    assert read_labels(write_file('"Acme, Ltd"\nNA\n', "list.csv")) == ["Acme, Ltd", "NA"]


@pytest.mark.parametrize("delimiter", ["\t", r"\t", " ", "TAB", ";", "#"])
def test_options_survive_a_flagfile(write_file, delimiter):
    reading = ReadOptions(delimiter=delimiter, columns=("a, b", "c", "d"), header=False, names="n")
    reading = dataclasses.replace(
        reading, where=("n>=4", "a=b, c"), time_column="t", date_order="dmy"
    )
    splitting = SplitOptions(valid_fraction=0.25, holdout_relations=("treats", "is a"))
    flagfile = write_file(format_flagfile(reading.as_dict() | splitting.as_dict()))
    values = cli.parse([f"--flagfile={flagfile}"], "", ReadOptions, SplitOptions)
    assert (ReadOptions.take(values), SplitOptions.take(values)) == (reading, splitting)


def test_names(write_file):
    table = write_file('id,name\n007,"Bond, James"\nis,is a\n007,Other\n', "names.csv")
    graph = load_graph(FACTS, names=table)
    assert graph.entities.names == ["", "", "", "Bond, James", ""]
    assert graph.relations.id("is a") == graph.relations.id("is")
    assert "Dropped 1 name" in " ".join(graph.notices)
    with pytest.raises(UserError, match="names nothing"):
        load_graph(FACTS, names=write_file("x\ty\n"))


def test_names_lose_definitions_but_not_short_qualifiers(write_file):
    gloss = "a long definition of the word, as a dictionary would give it"
    with_glosses = load_graph(FACTS, names=write_file(f"007\tspy, {gloss}\nNA\tsodium, {gloss}\n"))
    assert with_glosses.entities.names[3:] == ["spy", "sodium"]
    cities = load_graph(FACTS, names=write_file("007\tParis, Texas\nNA\tParis, France\n"))
    assert cities.entities.names[3:] == ["Paris, Texas", "Paris, France"]


CELLS = st.lists(st.sampled_from([*"=@-+'\"$\\tn,\t\n#", "$'", "é"]), max_size=4).map("".join)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(CELLS, min_size=1, max_size=6), st.sampled_from(["csv", "tsv"]), st.booleans())
def test_results_read_back_unchanged(tmp_path_factory, texts, extension, is_stream):
    labels = list(dict.fromkeys(text.strip() or "@alice" for text in texts))
    facts = [(label, label, label) for label in labels]
    path = tmp_path_factory.getbasetemp() / f"results.{extension}"

    def write(**columns):
        Table(columns).write(stream := io.StringIO() if is_stream else path, extension)
        if is_stream:
            path.write_text(stream.getvalue(), encoding="utf-8")
        return path

    write(rank=[1] * len(labels), head=labels, relation=labels, tail=labels)
    assert read_facts(path) == [query[1:] for query in read_queries(path)] == facts
    assert read_labels(write(tail=labels))[1:] == labels


def test_backslashes_and_apostrophes_in_other_files_are_kept(write_file):
    path = write_file("C:\\new\t'tis\t'@home\n")
    assert read_facts(path) == [("C:\\new", "'tis", "@home")]
    assert read_facts(path, quoting=False)[0][2] == "'@home"


TOKENS = [
    *"\t\n\n,; |\"'#%([)0é",
    "a",
    "head",
    "tail",
    "1.0",
    "NOT",
    "train",
    "a,r,b\n",
    "a\tr\tb\n",
]
OPTIONS = [{}, {"columns": "1,2,3"}, {"header": True}, {"skip_invalid_rows": True}]
OPTIONS += [
    {"adjacency_list": True},
    {"entity_column": "1"},
    {"time_column": "3"},
    {"where": "3>0"},
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(TOKENS), max_size=25), st.sampled_from(OPTIONS))
def test_any_text_gives_a_graph_or_a_user_error(tmp_path_factory, tokens, options):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text("".join(tokens), encoding="utf-8")
    try:
        graph = load_graph(path, **options)
    except UserError:
        return
    assert len(graph.train) and all(x and x == x.strip() for x in graph.entities)
