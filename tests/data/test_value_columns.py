"""Tests of the columns that hold truth values, weights, times and filtered values."""

import datetime
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_graph import FACTS, FALSE_TRIPLES, format_rows, get_error, get_triples, write_source

from tfkge.data import ReadOptions, load_graph, read_facts
from tfkge.data.graph import NEGATIVES, SPLITS
from tfkge.data.loading import read_unsplit
from tfkge.data.readers import text
from tfkge.utils.errors import UserError

PLAIN = "{h}\t{r}\t{t}"


def format_truth_rows(header, true, false):
    return (
        header + format_rows(f"{PLAIN}\t{true}") + format_rows(f"{PLAIN}\t{false}", FALSE_TRIPLES)
    )


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_truth_rows("", "1", "-1"), {}),
        (format_truth_rows("", "1.000e+00", "0.000e+00"), {"columns": "1,2,3"}),
        (format_rows(f"{PLAIN}\t1") * 30 + format_rows(f"{PLAIN}\t0", FALSE_TRIPLES), {}),
        (format_truth_rows("", "\tweb", "Not\tweb"), {"columns": "1,2,3"}),
        (format_truth_rows("a\tb\tc\tLabel\n", "yes", "no"), {"columns": "a,b,c"}),
        (format_truth_rows("s\tp\to\tnegated\n", "", "true"), {}),
        (format_truth_rows("s\tp\to\tqualifier\n", "enables", "NOT|enables"), {}),
        (format_truth_rows("s\tp\to\tok\n", "1", "0"), {"truth_column": "ok"}),
        (
            pd.DataFrame(
                [(*f, f in FACTS) for f in FACTS + FALSE_TRIPLES], columns=[*"spo", "truth"]
            ),
            {},
        ),
        ([(*fact, 1) for fact in FACTS] + [(*fact, 0) for fact in FALSE_TRIPLES], {}),
        ({"train.tsv": format_rows(PLAIN), "train_neg.tsv": format_rows(PLAIN, FALSE_TRIPLES)}, {}),
        (
            {
                "facts.tsv": format_rows(PLAIN),
                "false_triples.tsv": format_rows(PLAIN, FALSE_TRIPLES),
            },
            {},
        ),
    ],
)
def test_false_rows_become_valid_and_test_negatives(tmp_path, content, options):
    graph = load_graph(write_source(tmp_path, content), **options)
    assert get_triples(graph) == FACTS and sorted(get_triples(graph, *NEGATIVES)) == FALSE_TRIPLES
    assert len(graph.valid_negatives) == len(graph.test_negatives) == 1


@pytest.mark.parametrize("name", ["neg_test.tsv", "test_neg.txt", "kg-test-negative.tsv"])
def test_negatives_file_belongs_to_its_split(tmp_path, name):
    graph = load_graph(
        write_source(
            tmp_path, {"train.tsv": format_rows(PLAIN), name: format_rows(PLAIN, FALSE_TRIPLES)}
        )
    )
    assert get_triples(graph) == FACTS and get_triples(graph, "test_negatives") == FALSE_TRIPLES
    assert "false ones" in get_error(tmp_path / "kg" / name)


def test_a_relation_may_be_called_negative(tmp_path):
    for name in ("negative_regulation.csv", "gram_negative.csv"):
        assert len(load_graph(write_source(tmp_path, format_rows("{h},{t}"), name)).train) == 8


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_rows(f"{PLAIN}\t{{i}}\t-1"), {"columns": "1,2,3"}),  # a time, and padding
        (format_rows(f"{PLAIN}\t0") * 30 + format_rows(f"{PLAIN}\t24") * 40, {"columns": "1,2,3"}),
        ("s\tp\to\tselected\n" + format_rows(f"{PLAIN}\tfalse"), {}),
        ("s\tp\to\tlabel\n" + format_rows(f"{PLAIN}\t{{i}}"), {}),
    ],
)
def test_other_columns_are_not_truth_columns(tmp_path, content, options):
    graph = load_graph(write_source(tmp_path, content), **options)
    assert get_triples(graph) == FACTS and not get_triples(graph, *NEGATIVES)


def test_ambiguous_truth_column(tmp_path):
    path = write_source(tmp_path, format_truth_rows("s\tp\to\tok\n", "1", "0"))
    assert "--truth_column=ok" in get_error(path)
    assert get_triples(load_graph(path, truth_column="none"), "train")[0] == FACTS[0]
    graph = load_graph(
        write_source(tmp_path, format_truth_rows("s\tp\to\tok\tby\n", "1\tx", "0\tx"))
    )
    assert len(graph.all_triples()) == 10 and "--truth_column=ok" in " ".join(graph.notices)
    path = write_source(tmp_path, format_truth_rows("s\tp\to\tlabel\n", "1", "0") + "a\tr\tb\t?\n")
    assert "line 12, is neither true nor false" in get_error(path)


def test_split_seed_assigns_negatives_independently_of_facts():
    triples = np.unique(np.random.default_rng(0).integers(0, [30, 3, 30], (400, 3)), axis=0)
    marks = np.arange(len(triples)) < 300
    source = np.column_stack([triples, marks])
    first, again, other = (load_graph(source, split_seed=seed) for seed in (1, 1, 2))
    assert first.fingerprint() == again.fingerprint()
    assert first.valid_negatives.tolist() != other.valid_negatives.tolist()
    assert get_triples(first) == get_triples(load_graph(triples[marks], split_seed=1))
    assert len(load_graph(source, test_fraction=0).valid_negatives) == np.sum(~marks)
    chosen = load_graph(source, holdout_relations="2")
    assert {relation for _, relation, _ in get_triples(chosen, *NEGATIVES)} == {"2"}


def test_a_triple_given_as_true_and_false_is_reported():
    graph = load_graph([(*fact, 1) for fact in FACTS] + [(*FACTS[0], -1)])
    assert get_triples(graph) == FACTS and not get_triples(graph, *NEGATIVES)
    assert "also given as true" in " ".join(graph.notices)


def test_weights_stay_with_their_facts():
    triples = np.random.default_rng(0).integers(0, [20, 3, 20], (400, 3))
    frame = pd.DataFrame(triples, columns=[*"hrt"]).assign(w=np.arange(1, 401) / 4)
    expected = {tuple(map(str, row[:3])): row[3] for row in reversed([*frame.itertuples(False)])}
    graph = load_graph(frame, weight_column="w")
    for each in (graph, load_graph(graph, test_fraction=0.3), load_graph(graph, split_seed=1)):
        for name in SPLITS:
            assert each.weights_of(name).tolist() == [expected[f] for f in get_triples(each, name)]
    assert (
        get_triples(graph) == get_triples(load_graph(frame)) and load_graph(frame).weights is None
    )


def test_zero_weight_rows_are_skipped(tmp_path):
    path = write_source(tmp_path, "a,b,0\n" + format_rows("{h},{t},{n}e-1"))
    graph = load_graph(path, weight_column="3")
    assert graph.weights == pytest.approx(np.arange(1, 9) / 10) and "a" not in graph.entities
    assert "1 zero-weight row" in graph.notices[0]


@pytest.mark.parametrize("weight", ["-1", "heavy", "", "nan", "inf", "1e99", "1,234"])
def test_a_bad_weight_names_its_line(tmp_path, weight):
    path = write_source(
        tmp_path, "h\tr\tt\tw\n" + format_rows(f"{PLAIN}\t1") + f"a\tr\tb\t{weight}\n"
    )
    assert f"line 10, has the weight {weight!r}" in get_error(path, weight_column="w")


@pytest.mark.parametrize("text", ["1250,5", "1,250.5", "1.250,5", "1\xa0250,50", "+1.2505e3"])
def test_number_spellings(text):
    assert load_graph([("a", "r", "b", text)], weight_column="4").weights.tolist() == [1250.5]


def test_some_table_must_have_the_weights(tmp_path):
    train = "h\tr\tt\tw\n" + format_rows(f"{PLAIN}\t2", FACTS[:7])
    directory = write_source(
        tmp_path, {"train.tsv": train, "test.tsv": format_rows(PLAIN, FACTS[7:])}
    )
    assert load_graph(directory, weight_column="w").weights.tolist() == [2] * 7 + [1]
    assert "--weight_column=v does not apply" in get_error(directory, weight_column="v")


@pytest.mark.parametrize("block_size", [100, 1 << 20])
@pytest.mark.parametrize(("true", "false"), [("", "\tNOT"), ("\t\tweb", "\tNOT\tweb")])
def test_negation_after_the_sample(tmp_path, monkeypatch, block_size, true, false):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", block_size)
    content = format_rows(PLAIN + true) * 30 + format_rows(PLAIN + false, FALSE_TRIPLES)
    graph = load_graph(write_source(tmp_path, content), columns="1,2,3")
    assert get_triples(graph) == FACTS and sorted(get_triples(graph, *NEGATIVES)) == FALSE_TRIPLES


@pytest.mark.parametrize(
    ("header", "row", "last"),
    [
        ("", "{h},,{t}", "oak,shelters,owl"),
        ("Source,Target,Label\n", "{h},{t},", "oak,owl,shelters"),
        ("Source,Target,Type\n", "{h},{t},Directed", "oak,owl,shelters"),
    ],
)
def test_relation_column_that_is_filled_only_after_the_sample(tmp_path, header, row, last):
    message = get_error(write_source(tmp_path, header + format_rows(row) * 30 + last))
    assert f"line {241 + bool(header)}, has 'shelters'" in message and "--columns" in message


def test_split_column(tmp_path):
    names = ["train"] * 6 + ["validation", "test"]
    content = "".join(f"{h},{t},{name}\n" for (h, _, t), name in zip(FACTS, names, strict=True))
    graph = load_graph(write_source(tmp_path, "source,target,split\n" + content))
    assert [len(graph.split(name)) for name in SPLITS] == [6, 1, 1] and not graph.drawn
    assert get_triples(graph, "test") == [("fern", "likes", "marsh")]


def read_times(values, **options):
    rows = [{"head": f"e{i}", "relation": "r", "tail": "x", "at": x} for i, x in enumerate(values)]
    return read_unsplit(rows, ReadOptions(time_column="at", **options)).times.tolist()


FEBRUARY_13 = datetime.datetime(2024, 2, 13, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    "spelling",
    [
        *("2024-02-13", "2024/2/13", "13/02/2024", "2/13/2024", "13.2.2024", "2/13/24 12:00 AM"),
        *("Feb 13, 2024", "13th February 2024", "13-Feb-24", "2024-02-13T01:00:00+01:00"),
        *("Mon, 12 Feb 2024 19:00:00 EST", "2024-02-13 00:00:00.000000000", "1707782400"),
    ],
)
def test_time_spellings(spelling):
    assert read_times([spelling]) == [FEBRUARY_13]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.dates(datetime.date(1970, 1, 1), datetime.date(2060, 1, 1)), min_size=1),
    st.sampled_from([("%d/%m/%Y", "dmy"), ("%m-%d-%y", "mdy"), ("%y.%m.%d 00:00", "ymd")]),
)
def test_dates_are_read_correctly_or_reported_as_ambiguous(dates, spelling):
    texts = [date.strftime(spelling[0]) for date in dates]
    expected = [(date - datetime.date(1970, 1, 1)).days * 86_400 for date in dates]
    assert read_times(texts, date_order=spelling[1]) == expected
    try:
        assert read_times(texts) == expected
    except UserError as error:
        assert f"--date_order={spelling[1]}" in error.message


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["03/03/2024", "01/02/2024"], "row 2, has '01/02/2024'.*=dmy or --date_order=mdy"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "row 3, has '02/15/2024'"),
        (["2024-02-13", "31/02/2024"], "row 2, has '31/02/2024'"),
        ([5, 6, "soon"], "row 3, has 'soon'"),
        (["2024-02-13", "10:30"], "row 2, has '10:30'"),
        (["2024-02-13", None], "row 2, has no time.*--skip_invalid_rows"),
    ],
)
def test_invalid_times_name_the_row(values, expected):
    with pytest.raises(UserError) as caught:
        read_times(values)
    assert re.search(expected, caught.value.message)


def test_day_order_is_inferred_from_all_rows():
    assert read_times(["01/02/2024"] * 300 + ["13/02/2024"])[0] == FEBRUARY_13 - 12 * 86_400


def test_duplicate_fact_has_its_earliest_time():
    rows = [("a", "r", "b", 9), ("b", "r", "a", 5), ("a", "r", "b", 2)]
    result = read_unsplit(rows, ReadOptions(time_column="4"))
    times = dict(zip(get_triples(result.graph), result.times, strict=True))
    assert times == {("a", "r", "b"): 2, ("b", "r", "a"): 5}


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "xlsx", "frame", "records", "shards"])
def test_time_column_and_where_in_every_tabular_source(tmp_path, kind):
    pairs = np.random.default_rng(0).permutation(144)
    frame = pd.DataFrame({"user": pairs // 12, "item": 20 + pairs % 12, "rating": pairs % 5 + 1})
    frame["day"] = pd.date_range("2024-01-01", periods=len(frame))
    expected = [(str(u), "likes", str(i)) for u, i, stars, _ in frame.values if stars >= 4]
    frame, source = frame[::-1], tmp_path / f"ratings.{kind}"
    if kind == "shards":
        source.mkdir()
        for index in range(2):
            frame[index::2].to_csv(source / f"part-{index}.csv", index=False)
    elif kind in ("frame", "records"):
        source = frame if kind == "frame" else frame.to_dict("records")
    elif kind == "jsonl":
        frame.to_json(source, orient="records", lines=True, date_format="iso")
    else:
        getattr(frame, "to_excel" if kind == "xlsx" else f"to_{kind}")(source, index=False)
    graph = load_graph(source, time_column="day", where="rating>=4", relation_name="likes")
    assert get_triples(graph) == expected and len(graph.valid) and len(graph.test)


@pytest.mark.parametrize(
    ("where", "indices"),
    [
        ("stars>=4", [3, 4]),
        ("stars = 1.0", [0, 5]),
        ("stars!=1,stars<2.5", [1, 6]),
        ("relation=shelters|lives_in", [3, 4, 5, 6]),
        ("day>2024-01-06", [6, 7]),
        (["note=a, b", "4>4"], [4]),
    ],
)
def test_where(tmp_path, where, indices):
    rows = format_rows("{h};{r};{t};{stars};{n} Jan 2024;a, b")
    path = write_source(tmp_path, "head;relation;tail;stars;day;note\n" + rows)
    assert read_facts(path, where=where) == [FACTS[index] for index in indices]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (FACTS, {"where": "rating"}, "In a shell, quote them"),
        (FACTS, {"date_order": "dmy"}, "--date_order applies to --time_column"),
        ("h,r,t,n\na,r,b,4\na,r,c,5\na,r,d,x\n", {"where": "n>1"}, "line 4, has 'x'"),
        ("h,r,t,stars\na,r,b,4\n", {"where": "star>1"}, "Did you mean 'stars'"),
        (format_rows("web,{h},{r},{t}"), {"where": "2=oak"}, "--columns"),
        ({"a.nt": "<x:a> <x:p> <x:b> ."}, {"where": "1=a"}, "does not apply to RDF"),
        ({"a.csv": "h,r,t,at\na,r,b,1", "b.csv": "h,r,t\nb,r,a"}, {"time_column": "at"}, "b.csv"),
    ],
)
def test_invalid_where_and_time_options(tmp_path, content, options, expected):
    assert expected in get_error(write_source(tmp_path, content), **options)
