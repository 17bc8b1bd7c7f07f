"""Tests of column roles: from the header, from the options, and checked against the content."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sample_graph import FACTS, format_rows, get_error, get_triples, write_source

from tfkge.data import load_graph

PAIRS = [(head, "likes", tail) for head, _, tail in FACTS]
SNAP = "# Directed graph: likes.txt\n# Nodes: 7, Edges: 8\n# FromNodeId\tToNodeId\n"


@pytest.mark.parametrize(
    "content",
    [
        "id\tnode1\tlabel\tnode2\n" + format_rows("e{i}\t{h}\t{r}\t{t}"),
        "source,source_id,relation,target_id\n" + format_rows("web,{h},{r},{t}"),
        "head,relation,tail,start,end\n" + format_rows("{h},{r},{t},1990,2000"),
        "head_id,head_name,relation,tail_id,tail_name\n" + format_rows("{h},x,{r},{t},y"),
        "subject,relation,target\n" + format_rows("{h},{r},{t}"),
        "relation_id,from,type,to\n" + format_rows("{i},{h},{r},{t}"),
        "subject,relation,predicate,object\n" + format_rows("{h},RO:1,{r},{t}"),
        "a:START_ID,role,b:END_ID,:TYPE,type\n" + format_rows("{h},x,{t},{r},y"),
        "Source,Target,Type,Label\n" + format_rows("{h},{t},Undirected,{r}"),
        ",0,1,2\n" + format_rows("{i},{h},{r},{t}"),
        '"","V1","V2","V3"\n' + format_rows('"{n}","{h}","{r}","{t}"'),
        '"V1" "V2" "V3"\n' + format_rows('"{n}" "{h}" "{r}" "{t}"'),
        '"from" "type" "to" "since"\n' + format_rows('"{n}" "{h}" "{r}" "{t}" 1990'),
        "| head | relation | tail |\n|---|---|---|\n" + format_rows("| {h} | {r} | {t} |"),
        "# head tail relation\n" + format_rows("{h} {t} {r}"),
        "# A graph\n# head tail relation\n# 8 edges\n" + format_rows("{h}\t{t}\t{r}"),
        "#key: a, b\n" * 300 + "object,predicate,subject\n" + format_rows("{t},{r},{h}"),
        "!note\n" * 150 + "tail\thead\trelation\n" + format_rows("{t}\t{h}\t{r}"),
        "# a note\n" * 40 + "tail head relation\n" + format_rows("{t} {h} {r}"),
        [("head", "relation", "tail"), *FACTS],
        [{"o": tail, "s": head, "p": relation} for head, relation, tail in FACTS],
        pd.DataFrame(FACTS, columns=["source", "verb", "target"]),
    ],
)
def test_header_determines_roles(tmp_path, content):
    assert get_triples(load_graph(write_source(tmp_path, content))) == FACTS


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        (format_rows("{h}\t{t}\t{r}"), "1,3,2"),
        (format_rows("{r} {h} {t}"), "2,1,3"),
        (pd.DataFrame(FACTS)[[0, 2, 1]], "1,3,2"),
        ([(head, tail, relation) for head, relation, tail in FACTS], "1,3,2"),
        (
            pd.DataFrame(FACTS, columns=["a", "relation", "b"]).iloc[:, [0, 2, 1]],
            "a,relation,b",
        ),
        ("source,head,relation,target\n" + format_rows("web,{h},{r},{t}"), "head,relation,target"),
        (
            "plant,relation,target,source\n" + format_rows("{h},{r},{t},web"),
            "plant,relation,target",
        ),
        ("from,to,source,target,type\n" + format_rows("{h},{t},a,b,{r}"), "from,type,to"),
        ("source,target,verb\n" + format_rows("{h},{t},{r}"), "source,verb,target"),
    ],
)
def test_ambiguity_error_suggests_correct_columns(tmp_path, content, flag):
    source = write_source(tmp_path, content)
    assert f"--columns={flag}" in get_error(source)
    assert get_triples(load_graph(source, columns=flag)) == FACTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item,rating\n" + format_rows("{h},{t},{stars}"), "--weight_column=rating"),
        (pd.DataFrame({"user": [1], "item": [7], "rating": [5]}), "--weight_column=rating"),
        (format_rows("u{H},i{T},{stars}"), "--weight_column=3"),
        (format_rows("{H}\t10{T}\t{stars}"), "--weight_column=3"),
        (format_rows("{H} {T} 0.{n}"), "--weight_column=3"),
        (format_rows("{h} 0.{n} {t}"), "--weight_column=2"),
        ("from,to,p\n" + format_rows("{h},{t},0.0{n}"), "--weight_column=p"),
        (format_rows("{h},{t},1") + "oak,marsh,0\n", "--truth_column=3"),
        (format_rows("{i},{h},{t}"), "row number and a pair (--columns=2,3)"),
        (format_rows("{h} {t} {{}}"), "pairs (--columns=1,2)"),
        ("source,edge_id,target,x\n" + format_rows("{h},e{i},{t},y"), "--columns=source,target"),
        ("plant,place\n" + format_rows("{h},{t}"), "--header"),
        ("Paris, TX;Reno, NV\nReno, NV;Waco, TX\nParis, TX;Waco, TX\n", "--delimiter"),
        ("New York\tin\tUSA\n" * 9 + "a\tb\tc\td\n", "line 10, has 4 fields"),
    ],
)
def test_non_triple_columns_are_rejected(tmp_path, content, message):
    assert message in get_error(write_source(tmp_path, content))


def test_numbered_graphs_are_checked_at_any_count_of_relations():
    random = np.random.default_rng(0)
    for entities, relations in ((2000, 11), (14, 55), (3000, 1500), (50, 3000)):
        triples = random.integers(0, [entities, relations, entities], (6000, 3))
        assert len(load_graph(triples).relations) == len(set(triples[:, 1]))
    wordnet = random.integers(0, [2000, 2000, 11], (6000, 3))
    message = get_error(wordnet)
    assert re.findall(r"--columns=(\d,\d,\d)", message) == ["1,3,2", "1,2,3"]
    assert len(load_graph(wordnet, columns="1,2,3").relations) == len(set(wordnet[:, 1]))


@pytest.mark.parametrize(
    "facts",
    [
        FACTS + [(relation, "is_a", "link") for _, relation, _ in FACTS[2:6:2]],
        [(str(leaf), "in", "hub") for leaf in range(20)],
        [(f"e{i}", f"r{i}", f"e{i + 1}") for i in range(20)],
        [(who, f"year_{k}", f"19{k}{i}") for i, who in enumerate("abc") for k in range(3)],
        [("e1", "link", "e2"), ("e2", "link", "e3")],
    ],
)
def test_content_checks_accept_unusual_graphs(facts):
    assert get_triples(load_graph(facts, valid_fraction=0, test_fraction=0)) == facts


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_rows("{h},{t}"), {}),
        (SNAP + format_rows("{h}\t{t}"), {}),
        ("% sym unweighted\n% 8 7\n" + format_rows("{h} {t} "), {}),
        (",from,to\n" + format_rows("{i},{h},{t}"), {}),
        ("user_id,item_id\n" + format_rows("{h},{t}"), {}),
        (format_rows("{t},2024,{h}"), {"columns": "3,1"}),
        ([fact[::2] for fact in FACTS], {"relation_name": "likes"}),
    ],
)
def test_two_columns_are_one_relation(tmp_path, content, options):
    assert get_triples(load_graph(write_source(tmp_path, content), **options)) == PAIRS


def test_the_relation_of_two_columns_needs_a_name(tmp_path):
    path = write_source(tmp_path, "Paris, TX\tReno, NV\nReno, NV\tWaco, TX\n", "Road.v2.TSV")
    assert get_triples(load_graph(path))[0] == ("Paris, TX", "Road.v2", "Reno, NV")
    assert load_graph(path, relation_name="near").relations.labels == ["near"]
    assert "--relation_name" in get_error([("a", "b")])
    assert "--relation_name=x does not apply" in get_error(FACTS, relation_name="x")


def test_extra_fields_are_ignored_only_if_common(tmp_path):
    path = write_source(tmp_path, format_rows("{h},{r},{t}") + "Acme, Ltd,sells,nails\n")
    assert "line 9, has 4 fields" in get_error(path, columns="1,2,3")
    path = write_source(
        tmp_path, format_rows("{h},{r},{t}", FACTS[:5]) + format_rows("{h},{r},{t},q,v", FACTS[5:])
    )
    graph = load_graph(path, columns="1,2,3")
    assert get_triples(graph) == FACTS and re.search("line 6, .*3 such rows", graph.notices[0])


@pytest.mark.parametrize(
    ("header", "row", "types"),
    [
        ("head_type,head,relation,tail_type,tail", "drug,{H},{r},gene,{T}", ("drug", "gene")),
        (":START_ID(Drug),:TYPE,:END_ID(Gene)", "{H},{r},{T}", ("Drug", "Gene")),
        ("userId,movieId", "{H},{T}", ("user", "movie")),
    ],
)
def test_ids_that_count_within_a_type(tmp_path, header, row, types):
    path = write_source(tmp_path, f"{header}\n{format_rows(row)}")
    assert "--typed_ids" in get_error(path)
    typed_labels = load_graph(path, typed_ids=True).entities.labels
    assert typed_labels[:2] == [f"{types[0]}:0", f"{types[1]}:1"] and len(typed_labels) == 9
    assert len(load_graph(path, typed_ids=False).entities) == 7


def test_a_name_with_two_types_is_one_entity(tmp_path):
    content = "head,head_type,relation,tail,tail_type\n" + format_rows("{h},a,{r},{t},b")
    graph = load_graph(write_source(tmp_path, content))
    assert get_triples(graph) == FACTS and "--typed_ids" in " ".join(graph.notices)


def test_a_wide_table(tmp_path):
    content = "Birds\neats,name,lives in\nmouse; vole,owl,wood\n,,\n,heron,marsh\n;,wren,\n"
    expected = [("owl", "eats", "mouse"), ("owl", "eats", "vole"), ("owl", "lives in", "wood")]
    expected += [("heron", "lives in", "marsh")]
    path = write_source(tmp_path, content)
    assert get_triples(load_graph(path, entity_column="name", list_separator=";")) == expected
    assert get_triples(load_graph(path, entity_column="name"))[0] == ("owl", "eats", "mouse; vole")
    assert "set --entity_column" in get_error(path, list_separator=";")
    assert "does not apply" in get_error(path, entity_column="name", columns="1,2,3")
    assert "line 3, has no entity" in get_error(
        write_source(tmp_path, "a,b\nx,y\n,z\n"), entity_column="a"
    )


def test_a_wide_frame_with_gaps_and_lists():
    frame = pd.DataFrame({"id": [1, 2], "boss": [None, 1], "tags": [["a", "b"], []], "w": [2, 3]})
    graph = load_graph(frame, entity_column="id", list_separator="|", weight_column="w")
    assert get_triples(graph) == [("1", "tags", "a"), ("1", "tags", "b"), ("2", "boss", "1")]
    assert graph.weights.tolist() == [2, 2, 3]
    typed = frame[["id", "tags"]].astype({"tags": pd.ArrowDtype(pa.list_(pa.string()))})
    assert load_graph(typed, entity_column="id", list_separator="|").entities.labels == [*"1ab"]
    assert "--list_separator" in get_error(frame, entity_column="id")


@pytest.mark.parametrize("template", ["{},{},{}", "{},u{},i{}", "{},u{},{}"])
def test_shuffled_index_is_not_a_head(tmp_path, template):
    random = np.random.default_rng(0)
    columns = random.permutation(3000), random.integers(0, 300, 3000), random.integers(0, 999, 3000)
    content = "".join(template.format(*row) + "\n" for row in zip(*columns, strict=True))
    assert "--columns" in get_error(write_source(tmp_path, content))
    assert load_graph(write_source(tmp_path, ",bee,flower\n" + content)).relations.labels == [
        "likes"
    ]


@pytest.mark.parametrize(
    "content",
    [
        format_rows("Q{H},{h},Q{T}"),
        "plant,habitat,habitatLabel\n" + format_rows("Q{H},Q{T},{t}"),
        pd.DataFrame([("Q1", "oak", "Q2")], columns=["plant_id", "plant_name", "habitat"]),
    ],
)
def test_name_column_is_not_a_relation(tmp_path, content):
    assert "--columns" in get_error(write_source(tmp_path, content))


@pytest.mark.parametrize("template", ["{h},{r},{t}", "{h},{t}", "{H},{R},9{T}"])
def test_frame_whose_first_fact_became_the_header(tmp_path, template):
    frame = pd.read_csv(write_source(tmp_path, format_rows(template)))
    options = {"relation_name": "r"} if frame.shape[1] == 2 else {"columns": "1,2,3"}
    assert "header=None" in get_error(frame, **options)
    assert len(load_graph(frame, header=True, **options).train) == len(FACTS) - 1


def test_float_ids_equal_integer_ids(tmp_path):
    frame = pd.DataFrame({"head": [1, 2, 10**12], "relation": "r", "tail": [None, 10**12, 1]})
    frame.dropna().to_parquet(tmp_path / "a.parquet")
    frame.dropna().to_csv(tmp_path / "a.csv")
    for source in (frame.dropna(), tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert load_graph(source).entities.labels == ["2", "1000000000000", "1"]
    wide = write_source(tmp_path, "id,boss,team\n1,,a\n2,1.0,a\n3,2.0,b\n")
    assert load_graph(wide, entity_column="id").entities.labels == ["1", "a", "2", "3", "b"]
    assert "1.0" in load_graph([("a", "version", "1.0"), ("b", "version", "2.0")]).entities


@pytest.mark.parametrize(
    "content",
    [
        format_rows("{h},{r},{t},", FACTS[:7]) + format_rows("{h},{r},{t},note", FACTS[7:]),
        "h,r,t,x\n"
        + format_rows("{h},{r},{t}", FACTS[:7])
        + format_rows("{h},{r},{t},a", FACTS[7:]),
        "".join(",".join(fact) + ",k,v" * (i // 2) + "\n" for i, fact in enumerate(FACTS)),
        format_rows("{h},{r},{t}") * 30 + format_rows("{h},{r},{t},k,v") * 5,
    ],
)
def test_rows_of_varying_width_need_columns(tmp_path, content):
    assert "--columns" in get_error(path := write_source(tmp_path, content))
    assert get_triples(load_graph(path, columns="1,2,3")) == FACTS


def test_skip_invalid_rows(tmp_path):
    path = write_source(tmp_path, format_rows("{h},{r},{t}") + "a,r,\na,r\n,r,b\na,b,c,d\n")
    assert "--skip_invalid_rows" in get_error(path)
    graph = load_graph(path, skip_invalid_rows=True)
    assert get_triples(graph) == FACTS and "2 invalid rows" in " ".join(graph.notices)
    assert get_triples(load_graph([*FACTS, ("a", "r", None)], skip_invalid_rows=True)) == FACTS


def test_adjacency_lists(tmp_path):
    path = write_source(tmp_path, "ann tea\nbo tea jam\ncy\ndi jam oats tea\n")
    assert "--adjacency_list" in get_error(path)
    tails = [tail for *_, tail in get_triples(load_graph(path, adjacency_list=True))]
    assert tails == ["tea", "tea", "jam", "jam", "oats", "tea"]
    light_gcn = {"train.txt": "0 0 1 2\n1 1\n2 0 3\n", "test.txt": "1 2 3\n2 1 2\n"}
    assert "--typed_ids" in get_error(write_source(tmp_path, light_gcn))
    graph = load_graph(tmp_path / "kg", typed_ids=True)
    assert len(graph.train) == 6 and get_triples(graph, "test")[1] == ("head:1", "kg", "tail:3")
