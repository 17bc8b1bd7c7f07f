"""Entity features: their kinds, their sources, and what keeps them."""

import json
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tfkge import describe
from tfkge.data import EntityFeatures, Graph, load_graph, read_facts
from tfkge.data.lists import read_new_entities
from tfkge.data.loading import build_graph
from tfkge.inference.candidate_filter import select_category
from tfkge.utils.errors import UserError

UNSPLIT = {"valid_fraction": 0, "test_fraction": 0}
FACTS = [("007", "likes", "b"), ("b", "likes", "c"), ("c", "likes", "d")]
FILMS = """\
id,name,plot,year,released,studio,genres,lat,lon
007,Dr. No,"A spy, who is sent to Jamaica",1962,1962-07-02,Eon,Action|Spy,18.0,-76.8
b,活着,一个家庭经历了四十年的变迁,N/A,,NA,Drama,39.9,116.4
c,Up,,2009,2009-01-01,Eon,,,
"""
WIDE = """\
airport,name,country,latitude,longitude,opened,about
AMS,Schiphol,NL,52.3,4.8,1916-09-16,The main airport of the Netherlands
RTM,Zestienhoven,NL,51.9,4.4,1956-10-01,A small airport between two large cities
XXX,Unbuilt,,1.0,2.0,,
"""
TURTLE = """\
@prefix : <http://x/> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
:knows rdfs:label "knows" .
:a :knows :b ; rdfs:label "Anna"@de, "Ann"@en ; :name "A." ; :age 31, 32 ; rdfs:comment "x", "y" .
:b rdfs:label "波"@zh ; :age 4 .
:c rdfs:label "Cy" .
"""


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="entities.csv"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def films(write_file):
    return load_with_features(write_file(FILMS))


def load_with_features(table, facts=FACTS, **options):
    return load_graph(facts, entity_features=table, **UNSPLIT, **options)


def get_kinds(features):
    return {column.name: column.kind for column in features.columns}


def get_values(features, name):
    """Returns a column as a list, with None for NaN."""
    values = next(column.values for column in features.columns if column.name == name)
    return (values if values.dtype == object else np.where(np.isnan(values), None, values)).tolist()


def load_column(title, cells, **options):
    labels = [f"e{index}" for index in range(len(cells))]
    table = {"id": labels, title: cells, "size": range(5, 5 + len(cells))}
    return load_with_features(table, [(x, "in", "e0") for x in labels], columns="1,2,3", **options)


def test_kinds_are_inferred_and_reported(films):
    assert {
        x.name: (x.kind, get_values(films.features, x.name)) for x in films.features.columns
    } == {
        "name": ("name", ["Dr. No", "活着", "Up", ""]),
        "plot": ("text", ["A spy, who is sent to Jamaica", "一个家庭经历了四十年的变迁", "", ""]),
        "year": ("number", [1962, None, 2009, None]),
        "released": ("date", [pytest.approx(1962 + 182 / 365), None, 2009, None]),
        "studio": ("category", [("Eon",), ("NA",), ("Eon",), ()]),
        "genres": ("categories", [("Action", "Spy"), ("Drama",), (), ()]),
        "location": ("location", [[18, -76.8], [39.9, 116.4], [None, None], [None, None]]),
    }
    assert "3 of 4 entities: name (name), plot (text), year (number)" in films.notices[-1]
    assert films.entities.id("Dr. No") == 0


@pytest.mark.parametrize(
    ("title", "cells", "kind", "first_value"),
    [
        ("x", ["$1,200", "$35", ""], "number", 1200),
        ("x", ["\u2212\uff17.5", "inf", "#DIV/0!", "2"], "number", -7.5),
        ("x", ["(7.5)", "2-", "3", "about 4"], "number", -7.5),
        ("x", ["1,200", "3,5", "-"], "number", 1.2),
        ("x", ["01/07/2001", "31/12/1999"], "date", 2001 + 181 / 365),
        ("x", ["Jan 1, 1850", "3 March 1999"], "date", 1850),
        ("x", ["-0500", "1999-03"], "date", -500),
        ("x", ["71-45-99", "45-71-99", "45-71-99"], "category", ("71-45-99",)),
        ("x", ["Point(4.8 52.3)", "POINT (1 2)"], "location", [52.3, 4.8]),
        ("x", ["52.3, 4.8", "-1.5, 2.0"], "location", [52.3, 4.8]),
        ("x", ["02139", "10001", "02139"], "category", ("02139",)),
        ("x", [True, False], "category", ("True",)),
        ("x", ["Paris, France", "Lima, Peru"], "category", ("Paris, France",)),
        ("x", ["a, b", "b", "a"], "categories", ("a", "b")),
        ("x", ["['a, b', 'c']", "[]"], "categories", ("a, b", "c")),
        ("x", [["a", "b"], [], None], "categories", ("a", "b")),
        ("x", [np.float32([0.5, 1, 2]), np.float32([1, 2, 3.5])], "vector", [0.5, 1, 2]),
        ("x", ["生活在寒冷海洋中的大型哺乳动物", "一种常见的家养宠物动物"], "text", None),
        ("title", ["Up", "Heat"], "name", "Up"),
        ("x", [f"tt{index}" for index in range(30)], None, None),
        ("x", list(range(30)), None, None),
        ("x", ["same", "same"], None, None),
        ("x", ["", "N/A"], None, None),
    ],
)
def test_column_kind(title, cells, kind, first_value):
    graph = load_column(title, cells)
    assert get_kinds(graph.features).get(title) == kind
    if kind is None:
        assert "Ignored the columns x (" in "".join(graph.notices)
    else:
        expected = cells[0] if first_value is None else first_value
        assert get_values(graph.features, title)[0] == pytest.approx(expected)


def test_declared_kinds_override_inferred_kinds():
    graph = load_column("x", ["1", "2"], categorical_columns="X", text_columns="size")
    assert get_kinds(graph.features) == {"x": "category", "size": "text"}
    graph = load_column("x", ["1", "two"], numeric_columns="x")
    assert get_values(graph.features, "x") == [1, None] and "'two'" in "".join(graph.notices)


def test_ambiguous_dates_are_reported():
    cells = ["01/02/2001", "02/01/2001"]
    assert "--date_order=mdy" in "".join(load_column("x", cells).notices)
    features = load_column("x", cells, date_order="mdy").features
    assert get_values(features, "x") == pytest.approx([2001 + 1 / 365, 2001 + 31 / 365])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("id,x\nq,1\n", {}, "No label of .* labels such as '007', not 'q'"),
        ("id,x,x\nb,1,2\n", {}, "2 columns named 'x'"),
        ("id,x\n", {}, "at least one row"),
        ("id\nb\n", {}, "no feature column"),
        ("id,x\nb,1\nc,2,3\n", {}, "line 3, has 3 fields"),
        (FILMS, {"text_columns": "plots"}, "Did you mean 'plot'"),
        (FILMS, {"numeric_columns": "plot"}, "cannot be read as a number"),
        (FILMS, {"text_columns": "year", "numeric_columns": "year"}, "is in both"),
        (FILMS, {"entity_sheet": "a"}, "needs a workbook"),
        (FILMS, {"relation_columns": "year"}, "applies to the table of entity_column"),
        ("id,x\nb,1\n", {"date_order": "dmy"}, "date_order applies to"),
        (None, {"text_columns": "plot"}, "text_columns applies to"),
    ],
)
def test_invalid_input_is_rejected(write_file, table, options, message):
    with pytest.raises(UserError, match=message):
        load_with_features(table and write_file(table), **options)


def test_unknown_repeated_and_reformatted_labels(write_file):
    graph = load_with_features(write_file("id,x\n7,5\nb,6\nb,7\nnew,8\n,9\n"))
    assert graph.entities.labels == ["007", "b", "c", "d", "new"]
    assert get_values(graph.features, "x") == [5, 6, None, None, 8]
    for text in ("'7' is '007'", "1 repeated row", "such as 'new'", "1 row without a label"):
        assert text in "".join(graph.notices)


def test_table_formats_give_equal_features(films, write_file, tmp_path):
    frame = pd.read_csv(write_file(FILMS), dtype={"id": str}, keep_default_na=False)
    frame.to_csv(tmp_path / "indexed.csv.zip", sep=";")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        frame.iloc[:, :2].to_excel(writer, sheet_name="other")
        frame.to_excel(writer, sheet_name="films", index=False)
    frame["genres"] = [["Action", "Spy"], ["Drama"], None]
    parquet.write_table(pa.table(frame.set_index("id")), tmp_path / "a.parquet")
    tables = [frame, frame.set_index("id"), frame.to_dict("records")]
    for table in tables + [tmp_path / x for x in ("indexed.csv.zip", "a.jsonl", "a.parquet")]:
        assert load_with_features(table).fingerprint() == films.fingerprint()
    graph = load_with_features(tmp_path / "a.xlsx", entity_sheet="films")
    assert graph.fingerprint() == films.fingerprint()
    with pytest.raises(UserError, match="Choose with entity_sheet"):
        load_with_features(tmp_path / "a.xlsx")


def test_vectors(tmp_path):
    np.savez(path := tmp_path / "a.npz", labels=["c", "b"], vectors=[[1, 2], [np.inf, 0]])
    features = load_with_features(None, entity_vectors=path).features
    assert get_values(features, "vectors")[1:3] == [[None, None], [1, 2]]
    assert get_values(read_new_entities(path, features.get_schema())[1], "vectors")[0] == [1, 2]
    with pytest.raises(UserError, match="width 3"):
        read_new_entities({"labels": ["x"], "vectors": [[1, 2, 3]]}, features.get_schema())
    for labels, message in ((np.array(["b"], object), "numpy.savez"), (["b", "c"], "shape")):
        np.savez(path, labels=labels, vectors=[[1, 2]])
        with pytest.raises(UserError, match=message):
            load_with_features(None, entity_vectors=path)


def test_features_are_saved_and_extend_the_fingerprint(films, tmp_path, write_file):
    films.save(path := tmp_path / "graph.zip")
    plain = load_graph(FACTS, **UNSPLIT)
    assert Graph.load(path).fingerprint() == films.fingerprint() != plain.fingerprint()
    assert get_values(Graph.load(path).features, "genres")[0] == ("Action", "Spy")
    assert plain.has_splits_of(films.fingerprint())
    assert not load_graph(FACTS[1:], **UNSPLIT).has_splits_of(films.fingerprint())
    assert load_graph(path, entity_features="none").fingerprint() == plain.fingerprint()
    changed = load_with_features(write_file(FILMS.replace("2009,", "2010,")))
    assert changed.fingerprint() != films.fingerprint()


def test_geo_features_change_neither_entities_nor_splits():
    plain, graph = load_graph("geo"), load_graph("geo", entity_features="catalogue")
    assert plain.features is None and plain.has_splits_of(graph.fingerprint())
    assert graph.features.get_present_mask().all()
    location = get_values(graph.features, "location")[graph.entities.id("Paris")]
    assert location == pytest.approx([48.85, 2.35], abs=0.01)


def test_new_rows_override_stored_rows_under_stored_kinds(films):
    graph = load_graph(films, entity_features=[{"id": "b", "genres": "War", "plot": "Life"}])
    assert get_kinds(graph.features) == get_kinds(films.features)
    assert get_values(graph.features, "genres") == [("Action", "Spy"), ("War",), (), ()]


def test_earlier_features_are_matched_by_label(write_file):
    earlier = load_with_features(write_file(FILMS + "cold,Heat,,1995,,,,,\n"))
    settings = UNSPLIT | {"entity_features": [{"id": "z", "year": 2020}]}
    graph = build_graph([("z", "likes", "c"), ("c", "likes", "007")], settings, earlier)
    assert graph.entities.labels == ["z", "c", "007", "cold"]
    assert graph.entities.names == ["", "Up", "Dr. No", "Heat"]
    assert get_values(graph.features, "year") == [2020, 2009, 1962, 1995]


def test_skip_unknown_keeps_rows_aligned():
    splits = {"train": FACTS, "valid": [("q", "likes", "b")], "test": [("b", "likes", "d")]}
    graph = load_graph(splits, entity_features={"id": ["cold", "d", "q"], "x": [5, 6, 7]})
    graph = load_graph(graph, skip_unknown=True)
    assert graph.entities.labels[3:] == ["d", "cold"]
    assert get_values(graph.features, "x")[3:] == [6, 5]


def test_labels_that_are_words_become_the_name_feature():
    graph = load_with_features({"id": ["b"], "description": ["like c"]})
    assert get_values(graph.features, "name") == graph.entities.labels
    assert graph.entities.names is None
    _, features = read_new_entities(
        {"id": "sea_lion", "description": ""}, graph.features.get_schema()
    )
    assert get_values(features, "name") == ["sea lion"]


def test_names_file_uses_the_name_column_for_display_only(write_file):
    names = write_file("id,type,Name\nb,airport,Bergen\nc,airport,Cairo\n", "names.csv")
    graph = load_with_features(None, names=names)
    assert (graph.entities.names, graph.features) == (["", "Bergen", "Cairo", ""], None)
    graph = load_with_features(write_file(FILMS), names=names)
    assert graph.entities.names[:2] == ["Dr. No", "Bergen"]
    assert get_values(graph.features, "name")[1] == "活着"
    names = write_file("b,airport,B\nc,airport,C\nd,airport,D\n", "names.csv")
    assert "3 labels the name 'airport'" in load_with_features(None, names=names).notices[0]


def test_wide_table_gives_facts_and_features(write_file):
    path, options = write_file(WIDE), UNSPLIT | {"entity_column": "airport"}
    graph = load_graph(path, **options)
    assert graph.entities.labels == ["AMS", "NL", "RTM", "XXX"]
    assert graph.relations.labels == ["country"]
    assert [*get_kinds(graph.features).values()] == ["name", "location", "date", "text"]
    assert len(read_facts(path, ["country"], entity_column="airport")) == len(graph.train) == 2
    graph = load_graph(path, **options, relation_columns="opened", categorical_columns="country")
    assert graph.relations.labels == ["opened"] and "country" in get_kinds(graph.features)
    graph = load_graph(path, **options, entity_features="none")
    assert len(graph.relations) == 6 and graph.features is None
    assert build_graph(path, options, earlier=graph).fingerprint() == graph.fingerprint()
    with pytest.raises(UserError, match=r"no facts.*relation_columns"):
        load_graph(path, **options, categorical_columns="country")


def test_numeric_references_in_a_wide_table_stay_facts():
    table = {"id": [1, 2, 3], "manager": [3, 3, None], "team_id": [7, 8, 7], "age": [30, 40, 50]}
    graph = load_graph(table, entity_column="id", **UNSPLIT)
    assert graph.relations.labels == ["manager", "team_id"]
    assert get_kinds(graph.features) == {"age": "number"}


def test_rdf_literals_become_features(write_file):
    import rdflib

    path = write_file(TURTLE, "a.ttl")
    for source in (path, rdflib.Graph().parse(path)):
        graph = load_graph(source, **UNSPLIT)
        assert graph.entities.names == ["Ann", "波", "Cy"]
        assert get_values(graph.features, "age") == [31, 4, None]
        assert get_values(graph.features, "comment") == ["x | y", "", ""]
        graph = load_graph(source, entity_features="none", **UNSPLIT)
        assert graph.features is None and "Dropped 11 triples with a literal" in graph.notices[0]


@pytest.mark.parametrize(
    "files",
    [
        {"edges.csv": "head,relation,tail\n1,r,2\n", "nodes.csv": "id,name\n1,Ann\n2,Bo\n"},
        {"roles.csv": ":START_ID,:END_ID,:TYPE\n1,2,r\n", "a.csv": "id:ID,name\n1,Ann\n2,Bo\n"},
        {"apoc.csv": "_id,name,_start,_end,_type\n1,Ann,,,\n2,Bo,,,\n,,1,2,r\n"},
    ],
)
def test_node_table_becomes_features(write_file, tmp_path, files):
    for name, content in files.items():
        write_file(content, name)
    graph = load_graph(tmp_path, **UNSPLIT)
    assert get_values(graph.features, "name") == graph.entities.names == ["Ann", "Bo"]
    assert load_graph(tmp_path, entity_features="none", **UNSPLIT).features is None


def test_other_tables_of_a_directory_are_neither_facts_nor_features(write_file, tmp_path):
    write_file("head,relation,tail\na,r,b\n", "edges.csv")
    write_file("a\t0\nb\t1\n", "entities.txt")
    graph = load_graph(tmp_path, **UNSPLIT)
    assert graph.features is None and "needs a header" in "".join(graph.notices)
    graph = load_graph(tmp_path, entity_features=write_file("id,x\na,5\n", "a.csv"), **UNSPLIT)
    assert len(graph.train) == 1 and get_values(graph.features, "x") == [5, None]


def test_new_entities_follow_the_schema(films, caplog):
    schema = json.loads(json.dumps(films.features.get_schema()))
    rows = [
        {"film": "x", "name": "Heat", "Genres": ["Crime"], "released": 1995, "lat": 1, "lon": 2},
        {"film": "y", "plot": "7", "Genres": "Crime, Spy", "budget": 5},
    ]
    with caplog.at_level(logging.WARNING):
        entities, features = read_new_entities(rows, schema)
    assert (entities.labels, entities.names) == (["x", "y"], ["Heat", ""])
    assert features.get_schema() == schema and "no feature 'budget'" in caplog.text
    assert [get_values(features, entry["name"]) for entry in schema[1:]] == [
        ["", "7"],
        [None, None],
        [1995, None],
        [(), ()],
        [("Crime",), ("Crime, Spy",)],
        [[1, 2], [None, None]],
    ]
    assert get_values(films.features.append(features), "name")[3:] == ["", "Heat", ""]
    for row, message in (
        ({"plot": "a", "year": 1}, "must hold labels"),
        ({"id": "x", "q": 1}, "no feature 'q'"),
    ):
        with pytest.raises(UserError, match=message):
            read_new_entities([row], schema)


def test_candidates_are_selected_by_category(films):
    categories = EntityFeatures.from_bytes(films.features.select_categories().to_bytes())
    assert [*get_kinds(categories)] == ["studio", "genres"]
    expected = {"studio=Eon": [0, 2], "Genres = spy|Drama": [0, 1], "studio!=Eon": [1, 3]}
    assert {x: select_category(categories, x).tolist() for x in expected} == expected
    for condition, message in {"studio=Eonn": "mean 'Eon'", "year=1962": "column 'year'"}.items():
        with pytest.raises(UserError, match=message):
            select_category(categories, condition)
    with pytest.raises(UserError, match="no categorical feature"):
        select_category(None, "studio=Eon")


def test_describe_lists_the_features(films, tmp_path, capsys):
    films.save(tmp_path / "graph.zip")
    describe.main([f"--dataset={tmp_path / 'graph.zip'}"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"year number 2 1962 to 2009", "studio category 3 2 distinct: Eon, NA"} <= {*lines}
