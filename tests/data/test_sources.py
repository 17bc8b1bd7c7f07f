"""Tests of workbooks, JSON, other tools' directories, data in memory, and saved graphs."""

import dataclasses
import datetime
import http.server
import json
import re
import threading
import uuid
import zipfile
from pathlib import Path

import networkx
import openpyxl
import pandas as pd
import polars
import pyarrow as pa
import pytest
import rdflib
from sample_graph import (
    ENTITIES,
    FACTS,
    FALSE_TRIPLES,
    RELATIONS,
    format_rows,
    get_error,
    get_triples,
    write_source,
)

from tfkge import describe
from tfkge.data import Graph, ReadOptions, SplitOptions, load_graph, read_facts, read_queries
from tfkge.data.graph import NEGATIVES
from tfkge.data.readers import sources
from tfkge.utils.errors import UserError

RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "run"
GRID = [(f"e{a}", "r", f"e{b}") for a in range(8) for b in range(8)]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, content in sheets.items():
        sheet = book.create_sheet(title)
        for row in content:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook(tmp_path):
    table = [["Woods"], [], ["Object", "Predicate", "Subject", "Note"], *(f[::-1] for f in FACTS)]
    table += [[7.0, "since", datetime.date(2024, 2, 1), "x"], ["007", "is", 1.5]]
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], facts=table)
    expected = [*FACTS, ("2024-02-01", "since", "7"), ("1.5", "is", "007")]
    assert read_facts(path) == expected
    write_workbook(path, old=FACTS[:3], new=[*FACTS, ["a", "r"]])
    assert "'old', 'new'. Choose with --sheet" in get_error(path)
    assert get_triples(load_graph(path, sheet="old")) == FACTS[:3]
    assert "row 9, has no tail" in get_error(path, sheet="new")


def test_workbook_decompression_bomb_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MIN_CHECKED_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 1_000_000)
    assert "over 200 times its size" in get_error(tmp_path / "a.xlsx")


def test_json_lines(tmp_path):
    line = '{{"subject": "{h}", "predicate": "{r}", "object": "{t}", "cites": [{{}}]'
    content = (
        format_rows(line + "}}") * 30
        + "\n"
        + format_rows(line + ', "negated": true}}', FALSE_TRIPLES)
    )
    graph = load_graph(write_source(tmp_path, content, "a.jsonl"))
    assert get_triples(graph) == FACTS and sorted(get_triples(graph, *NEGATIVES)) == FALSE_TRIPLES
    assert read_facts(write_source(tmp_path, '[7, "r", 7.0]', "a.jsonl")) == [("7", "r", "7.0")]
    assert "line 2, is not JSON" in get_error(write_source(tmp_path, '["a","r","b"]\n[', "a.jsonl"))
    assert "line 1, has {}" in get_error(write_source(tmp_path, '["a", "r", {}]', "a.jsonl"))


def test_json_ld_fetches_nothing_and_drops_nothing(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        remote = {"@context": f"http://127.0.0.1:{server.server_port}/c", "@id": "x:a"}
        message = get_error(write_source(tmp_path, json.dumps(remote), "a.jsonld"))
        server.shutdown()
    assert "never fetched" in message and not requests
    relative = json.dumps({"@context": {"@vocab": "x:"}, "@id": "a", "p": {"@id": "b"}})
    assert read_facts(write_source(tmp_path, relative, "a.jsonld")) == [("a", "x:p", "b")]


def test_sif(tmp_path):
    path = write_source(tmp_path, "node1 pp node2 node3\nlone\n", "a.sif")
    assert read_facts(path) == [("node1", "pp", "node2"), ("node1", "pp", "node3")]
    hetionet = "source\tmetaedge\ttarget\n" + format_rows("{h}\t{r}\t{t}")
    assert read_facts(write_source(tmp_path, hetionet, "a.sif")) == FACTS
    assert "line 2, has no tail" in get_error(write_source(tmp_path, "a pp b\nc pp\n", "a.sif"))


def test_openke_directory_with_truth_values(tmp_path):
    files = {
        "train2id.txt": "7\n" + format_rows("{H} {T} {R}", FACTS[:7]),
        "test2id.txt": "1\n" + format_rows("{H} {T} {R}", FACTS[7:]),
        "test_neg.txt": format_rows("{H}\t{T}\t{R}\t1", FACTS[7:])
        + format_rows("{H}\t{T}\t{R}\t-1", FALSE_TRIPLES),
        "entity2id.txt": "7\n" + "".join(f"{e}\t{i}\n" for i, e in enumerate(ENTITIES)),
        "relation2id.txt": "".join(f"{r} {i}\n" for i, r in enumerate(RELATIONS)),
        "type_constrain.txt": "3\n0 1 2 3\n",
    }
    graph = load_graph(write_source(tmp_path, files))
    assert get_triples(graph) == FACTS and get_triples(graph, "test_negatives") == FALSE_TRIPLES
    message = get_error(write_source(tmp_path, {"test2id.txt": "1\n0 9 0\n"}))
    assert "test2id.txt, line 2, has a tail id that" in message
    assert "line 2, is not a new" in get_error(
        write_source(tmp_path, {"relation2id.txt": "a 0\na 1\n"})
    )


def test_libkge_text_files_take_precedence_over_ids(tmp_path):
    files = {
        "train.txt": format_rows("{h}\t{r}\t{t}"),
        "train.del": "5\t0\t6\n",
        "test.del": "6\t0\t5\n",
    }
    assert get_triples(load_graph(write_source(tmp_path, files))) == FACTS


def test_directory_with_one_file_per_relation(tmp_path):
    groups = {name: [fact for fact in FACTS if fact[1] == name] for name in RELATIONS}
    files = {f"{name}.csv": format_rows("{h},{t}", facts) for name, facts in groups.items()}
    others = {"nodes.csv": "oak,Oak\n", "plants.csv": "id:ID,name\noak,Oak\n", "a.json": ""}
    directory = write_source(tmp_path, files | others | {"words.csv": "oak,Oak\n"})
    graph = load_graph(directory, names=directory / "words.csv")
    assert sorted(get_triples(graph)) == sorted(FACTS) and graph.drawn
    assert all(name in " ".join(graph.notices) for name in others)
    with_headers = {name: f"item,{name}\n{text}" for name, text in files.items()}
    assert "could be a header" in get_error(
        write_source(tmp_path, with_headers), names=directory / "words.csv"
    )


def test_splits_of_two_columns_share_one_relation(tmp_path):
    files = {
        "train_pos.csv": format_rows("{h},{t}", FACTS[:7]),
        "test_pos.csv": format_rows("{h},{t}", FACTS[7:]),
    }
    directory = write_source(tmp_path, files)
    paths = {"train": directory / "train_pos.csv", "test": directory / "test_pos.csv"}
    assert load_graph(directory).relations.labels == ["kg"] and len(load_graph(directory).test) == 1
    assert len(load_graph(paths).relations) == 1
    write_source(tmp_path, {"test_pos.csv": "fern,marsh,1\noak,marsh,0\n"})
    assert "only one has a column for the relation" in get_error(directory)
    assert get_triples(load_graph(directory, columns="1,2"), "test_negatives") == [
        ("oak", "kg", "marsh")
    ]


def test_a_dictionary_of_splits(tmp_path):
    path = write_source(tmp_path, format_rows("{h},{r},{t}", FACTS[7:]))
    splits = {"test": path, "dev": pd.DataFrame(FACTS[6:7]), "train": FACTS[:6]}
    graph = load_graph(splits | {"test_negatives": FALSE_TRIPLES})
    assert [get_triples(graph, name) for name in ("valid", "test")] == [FACTS[6:7], FACTS[7:]]
    assert get_triples(graph, "test_negatives") == FALSE_TRIPLES and not graph.drawn
    assert "Did you mean 'test'" in get_error({"train": FACTS, "tests": FACTS})
    assert '"train"' in get_error({"test": FACTS})
    assert "--split_seed has nothing to draw" in get_error(splits, split_seed=1)


def test_drawn_is_false_for_supplied_splits():
    supplied = {"train": GRID[1:], "test": GRID[:1]}
    assert load_graph(GRID).drawn and load_graph(GRID, valid_fraction=0, test_fraction=0).drawn
    assert not load_graph(supplied).drawn and load_graph(supplied, test_fraction=0.1).drawn
    graph = load_graph(GRID)
    assert not load_graph(Graph(graph.entities, graph.relations, graph.train)).drawn


@pytest.mark.parametrize("form", ["graph", "run", "file"])
def test_options_apply_to_a_graph_or_are_rejected(tmp_path, form):
    graph = load_graph(GRID, split_seed=3, test_fraction=0.25)
    graph.save(tmp_path / "graph.zip")
    source = {"graph": graph, "run": tmp_path, "file": tmp_path / "graph.zip"}[form]
    defaults = ReadOptions().as_dict() | SplitOptions().as_dict()
    for same in (defaults, {"split_seed": 3, "test_fraction": 0.25}):
        assert load_graph(source, **same).fingerprint() == graph.fingerprint()
    for other, size in (({"split_seed": 4}, 6), ({"test_fraction": 0.5}, 32)):
        redrawn = load_graph(source, **other)
        assert len(redrawn.test) == size and sorted(get_triples(redrawn)) == GRID
    named = load_graph(source, names=write_source(tmp_path, "e1,One\n"))
    assert named.entities.names[1] == "One" and named.fingerprint() == graph.fingerprint()
    assert "--columns=1,3,2 does not apply" in get_error(source, columns="1,3,2")
    assert "--split_seed" in get_error(dataclasses.replace(graph, drawn=False), split_seed=4)


def test_describe_reads_a_run_directory(capsys):
    describe.main([f"--dataset={RUN}", "--triples"])
    output = [tuple(json.loads(line)) for line in capsys.readouterr().out.splitlines()]
    assert output == get_triples(Graph.load(RUN / "graph.zip"))
    with pytest.raises(UserError, match="holds nothing out"):
        describe.main([f"--dataset={RUN}", "--triples", "--test_fraction=0.5"])


@pytest.mark.parametrize(
    ("source", "options", "flag"),
    [
        (FACTS, {"delimiter": ";"}, "--delimiter=semicolon"),
        (pd.DataFrame(FACTS), {"header": False}, "--noheader"),
        ("geo", {"columns": "1,3,2"}, "--columns=1,3,2"),
        (RUN.parents[2] / "data/cases/literals.nt", {"weight_column": "w"}, "--weight_column=w"),
        (RUN.parents[2] / "data/cases/quoted.csv", {"keep_literals": True}, "--keep_literals"),
    ],
)
def test_inapplicable_option_is_rejected(source, options, flag):
    assert f"{flag} does not apply" in get_error(source, **options)


def test_read_facts_skips_content_checks(tmp_path):
    assert read_facts(write_source(tmp_path, "Zoe\u0308\tknows\tAl\n")) == [
        ("Zo\u00eb", "knows", "Al")
    ]
    assert (
        read_facts(write_source(tmp_path, "0,1,2\n"))
        == read_facts([(0, 1, 2)])
        == [("0", "1", "2")]
    )
    assert read_facts(write_source(tmp_path, "s,p,o,label\na,r,b,1\na,r,c,0\n")) == [
        ("a", "r", "b")
    ]
    assert len(read_facts(write_source(tmp_path, format_rows("{h},{t},{r}")))) == 8


def test_unicode_forms_are_merged():
    graph = load_graph([("Zoe\u0308", "r", "a"), ("a", "r", "b"), ("Zo\u00eb", "r", "a")])
    assert graph.entities.labels == ["Zo\u00eb", "a", "b"] and len(graph.train) == 2
    assert "Merged 1 entity label" in graph.notices[0]


def test_a_number_names_the_entity_and_not_the_relation(tmp_path):
    names = write_source(tmp_path, "0,oak\n1,wood\n3,reed\nP1,part of\n")
    graph = load_graph([(0, 0, 1), (1, 3, 0), (0, "P1", "P1")], names=names)
    assert graph.entities.names == ["oak", "wood", "part of"]
    assert graph.relations.names == ["", "", "part of"]


def test_shards_take_relation_from_directory(tmp_path):
    frame = pd.DataFrame(FACTS, columns=["head", "relation", "tail"])
    frame.to_parquet(tmp_path / "facts.parquet", partition_cols=["relation"])
    assert sorted(read_facts(tmp_path / "facts.parquet")) == sorted(FACTS)
    (directory := tmp_path / "likes.parquet").mkdir()
    for number in range(2):
        frame.iloc[[number], ::2].to_parquet(directory / f"part-0000{number}-c000.snappy.parquet")
    assert read_facts(directory) == [(head, "likes", tail) for head, _, tail in FACTS[:2]]


def test_empty_rows_of_a_typed_table_are_skipped(tmp_path):
    frame = pd.DataFrame(FACTS, columns=["head", "relation", "tail"]).reindex([0, 99, 1])
    frame.to_parquet(tmp_path / "facts.parquet")
    assert read_facts(tmp_path / "facts.parquet") == read_facts(frame) == FACTS[:2]


def test_empty_table_in_directory_warns(tmp_path):
    write_source(tmp_path, "ann,tea\nbo,tea\n", "likes.csv")
    write_source(tmp_path, "source,target\n", "owns.csv")
    assert any("owns.csv, which has no rows" in line for line in load_graph(tmp_path).notices)


@pytest.mark.parametrize(("value", "problem"), [("#N/A", "error #N/A"), ("=A1", "no stored value")])
def test_workbook_errors_and_uncomputed_formulas(tmp_path, value, problem):
    path = write_workbook(tmp_path / "a.xlsx", facts=[*FACTS, [value] * 3])
    assert "row 9" in get_error(path) and problem in get_error(path)
    assert read_facts(path, skip_invalid_rows=True) == FACTS
    write_workbook(path, wide=[["name", "eats"], ["owl", "vole"], ["heron", value]])
    assert problem in get_error(path, entity_column="name")
    write_workbook(path, facts=[[*"spo", "note"], *([*fact, value] for fact in FACTS)])
    assert read_facts(path) == FACTS


def test_workbook_formulas_with_stored_values(tmp_path):
    with zipfile.ZipFile(write_workbook(tmp_path / "a.xlsx", facts=[["a", "r", "=3+4"]])) as book:
        members = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as book:
        for name, content in members.items():
            book.writestr(name, re.sub(rb"</f>(<v ?/>|<v></v>)", b"</f><v>7</v>", content))
    assert read_facts(tmp_path / "b.xlsx") == [("a", "r", "7")]


def test_workbook_merged_cells(tmp_path):
    table = [
        ["Birds"],
        ["name", "eats", "nests"],
        ["owl", "vole", "oak"],
        ["heron"],
        ["wren", "ivy"],
    ]
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "a.xlsx", wide=table))
    for cells in ("A1:C1", "B3:B4", "B5:C5"):
        book["wide"].merge_cells(cells)
    book.save(path)
    expected = [("heron", "eats", "vole"), ("wren", "eats", "ivy"), ("wren", "nests", "ivy")]
    assert read_facts(path, entity_column="name")[2:] == expected


def test_workbook_with_merged_group_titles(tmp_path):
    path = write_workbook(
        tmp_path / "a.xlsx", facts=[["Fact", None, None, "Notes"], [*"spon"], *FACTS]
    )
    (book := openpyxl.load_workbook(path))["facts"].merge_cells("A1:C1")
    book.save(path)
    assert read_facts(path) == FACTS


def test_sources_in_memory():
    columns = dict(
        zip(("head", "relation", "tail"), map(list, zip(*FACTS, strict=True)), strict=True)
    )
    frame = polars.DataFrame(columns, schema_overrides={"relation": polars.Categorical})
    encoded = [tuple(label.encode() for label in fact) for fact in FACTS]
    for source in (columns, frame, frame.lazy(), pa.table(columns), encoded, {"train": columns}):
        assert get_triples(load_graph(source)) == FACTS
    assert read_facts(pd.DataFrame([(key := uuid.UUID(int=1), "r", "b")]))[0][0] == str(key)
    assert "one length" in get_error(columns | {"tail": ["a"]})
    assert "row 1, has b'" in get_error([(b"\xff", "r", "b")])
    queries = {"head": [7.0, None], "relation": ["r", "r"], "tail": [None, "b"]}
    for source in (queries, polars.DataFrame(queries), pd.DataFrame(queries)):
        assert read_queries(source) == [(1, "7", "r", None), (2, None, "r", "b")]


def test_networkx_graphs():
    keyed = networkx.MultiDiGraph([(h, t, r, {}) for h, r, t in FACTS])
    typed = networkx.DiGraph([(h, t, {"relation": r, "source": "web"}) for h, r, t in FACTS])
    assert sorted(read_facts(keyed)) == sorted(read_facts(typed)) == sorted(FACTS)
    undirected = networkx.Graph([(1, 2)])
    assert read_facts(undirected, relation_name="r") == [("1", "r", "2"), ("2", "r", "1")]


def test_rdflib_graph_is_read_in_a_canonical_order():
    turtle = '@prefix : <x:> . :c :p :a, [ :q :a ] . :a :p :b ; :name "A" .'
    expected = [("_:node-0", "x:q", "x:a"), ("x:a", "x:p", "x:b")]
    expected += [("x:c", "x:p", "_:node-0"), ("x:c", "x:p", "x:a")]
    assert read_facts(rdflib.Graph().parse(data=turtle)) == expected


def test_blank_nodes_are_scoped_to_their_file(tmp_path):
    files = dict.fromkeys(["a.nt", "b.nt", "a.ttl"], "_:b0 <x:p> <x:o> .\n")
    assert len(set(read_facts(write_source(tmp_path, files)))) == 3


@pytest.mark.parametrize("name", ["a.ttl", "a.owl", "a.n3"])
def test_relative_iris_stay_as_written(tmp_path, name):
    path = write_source(tmp_path, "@prefix : <#> . :a <p> <../b>, </b>, <b>, <>, <//h/b> .", name)
    assert read_facts(path) == [("#a", "p", x) for x in ("../b", "/b", "b", "<>", "//h/b")]


def test_n3_formulas_are_not_facts(tmp_path):
    n3 = "@prefix : <x:> . :a :says { :b :p :c } . { ?x :p :c } => { ?x :q :c } . :a :p :b ."
    graph = load_graph(write_source(tmp_path, n3, "a.n3"))
    assert get_triples(graph) == [("x:a", "x:p", "x:b")] and "N3 formulas" in graph.notices[0]


def test_owl(tmp_path):
    turtle = "<x:A> <x:sub> [ <http://www.w3.org/2002/07/owl#onProperty> <x:p> ] ."
    assert "OWL restrictions" in load_graph(write_source(tmp_path, turtle, "a.owl")).notices[0]
    assert "Turtle (.ttl)" in get_error(write_source(tmp_path, "Prefix(:=<x:>)", "a.owl"))


def test_nested_xml_entities_are_rejected(tmp_path):
    xml = '<!DOCTYPE r [<!ENTITY a "x"><!ENTITY b "&a;&a;">]><r/>'
    assert "refers to several others" in get_error(write_source(tmp_path, xml, "a.rdf"))


def test_json_ld_depth_limit(tmp_path):
    def nest(depth):
        leaf = json.dumps({"@id": "x:b", "x:text": '[{"\\' * 200})
        return write_source(tmp_path, '{"x:p":' * depth + leaf + "}" * depth, "a.jsonld")

    assert len(read_facts(nest(99))) == 99
    assert "over 100 levels" in get_error(nest(100))
