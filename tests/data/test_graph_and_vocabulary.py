"""Vocabularies, and graphs on disk."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tfkge.data import Graph, Vocabulary, load_graph
from tfkge.data import graph as graph_module
from tfkge.data import vocabulary as vocabulary_module
from tfkge.data.graph import SPLITS
from tfkge.utils.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures"
VOCABULARY = Vocabulary(
    ["007", "7", 'a\n"é\0', "spy", "x"], names=["spy", "bank", "bank", "", "Paris"]
)


@pytest.fixture
def graph():
    graph = load_graph([("a", "r", "b"), ("b", "s", "c"), ("c", "r", "a")])
    named = Vocabulary(graph.entities.labels, names=["A", "", "C"])
    negatives, weights = graph.train[:1, ::-1], [0.5, 1, 2]
    return dataclasses.replace(graph, entities=named, test_negatives=negatives, weights=weights)


def test_label_takes_precedence_over_unique_name():
    assert VOCABULARY.ids(["spy", "Paris", "7", "bank", "", "07"]).tolist() == [3, 4, 1, -1, -1, -1]
    with pytest.raises(UserError, match=r"2 entity labels have the name 'bank'.*'7'"):
        VOCABULARY.id("bank")


def test_integers_are_looked_up_as_text():
    assert VOCABULARY.id(7) == VOCABULARY.id(np.int64(7)) == 1
    assert VOCABULARY.ids([7, 8, None, 7.0, True]).tolist() == [1, -1, -1, -1, -1]
    with pytest.raises(UserError, match="as a string or an integer"):
        VOCABULARY.id(7.0)


def test_either_unicode_spelling_is_found_and_an_exact_match_wins():
    spellings = ["Zo\u00eb", "Zoe\u0308"]
    for stored in spellings:
        assert Vocabulary(["a", stored]).ids(spellings).tolist() == [1, 1]
        assert Vocabulary(["a", stored]).exact_ids(spellings).tolist() == [1, 1]
        assert Vocabulary(["a"], names=[stored]).ids(spellings).tolist() == [0, 0]
    assert Vocabulary(spellings).ids(spellings).tolist() == [0, 1]


def test_iri_is_found_and_displayed_by_local_name():
    ends = ["a/ABBA", "b#Paris", "c/Paris", "Beyonc%C3%A9", "12/", "Oslo"]
    iris = Vocabulary(
        [*(f"http://x.example/{end}" for end in ends), "<https://y.example/Z>", "Oslo"]
    )
    text = ["ABBA", "Paris", "Beyoncé", "Beyonc%C3%A9", 12, "Z", "Oslo"]
    assert iris.ids(text).tolist() == [0, -1, 3, 3, 4, 6, 7]
    assert [iris.readable(index) for index in (0, 1, 3, 7)] == ["ABBA", "Paris", "Beyoncé", "Oslo"]
    assert iris.exact_ids(["ABBA", "Oslo"]).tolist() == [-1, 7]
    with pytest.raises(UserError, match=r"2 entity labels .*/b#Paris', .*/c/Paris'"):
        iris.id("Paris")
    with pytest.raises(UserError, match="Did you mean 'Beyoncé'"):
        iris.id("beyonce")


def test_readable_names():
    assert list(VOCABULARY) == VOCABULARY.labels
    assert [VOCABULARY.readable(index) for index in (0, 3)] == ["spy", "spy"]
    assert VOCABULARY.exact_ids(["Paris", "x"]).tolist() == [-1, 4]
    assert (
        VOCABULARY.has_readable_names and Vocabulary(["a", "http://x.example/b"]).has_readable_names
    )
    assert not Vocabulary(["/m/06rf7", "a:b", "http://x.example"]).has_readable_names
    assert not Vocabulary(["a", "b"], names=["a", ""]).has_readable_names


@pytest.mark.parametrize("max_comparisons", [0, 100])
@pytest.mark.parametrize("text", ["paris", "PÄRÎS", "Pari", "Prais", "Pariss", "Parus"])
def test_nearest_label_is_suggested_at_any_size(monkeypatch, max_comparisons, text):
    monkeypatch.setattr(vocabulary_module, "_MAX_FUZZY_COMPARISONS", max_comparisons)
    with pytest.raises(UserError, match="Did you mean 'Paris'"):
        VOCABULARY.id(text)


@pytest.mark.parametrize("max_comparisons", [0, 1000])
def test_find_near_names(monkeypatch, max_comparisons):
    monkeypatch.setattr(vocabulary_module, "_MAX_FUZZY_COMPARISONS", max_comparisons)
    known = Vocabulary(["France", "user_17", "7", "Q1", "cat"], names=["", "", "", "Zürich", ""])
    expected = {"Frnace": "France", "zurich": "Zürich", "usr_17": "user_17", "7.0": "7"}
    assert known.find_near_names([*expected, "user_18", "car", "Annecy"]) == expected


def test_a_vocabulary_is_plain_json():
    assert json.loads(VOCABULARY.to_bytes()) == {
        "labels": VOCABULARY.labels,
        "names": VOCABULARY.names,
    }
    assert Vocabulary.from_bytes(VOCABULARY.to_bytes()).names == VOCABULARY.names
    assert Vocabulary(["é"]).to_bytes() == '{"labels":["é"]}'.encode()
    with pytest.raises(UserError, match="relation vocabulary is damaged"):
        Vocabulary.from_bytes(VOCABULARY.to_bytes()[:-1], "relation")


def test_corrupt_saved_graph_is_rejected_or_exact(graph, tmp_path):
    path = tmp_path / "graph.zip"
    graph.save(path)
    intact, rejected_count = path.read_bytes(), 0
    offsets = range(0, len(intact), 5)
    flipped = [intact[:i] + bytes([intact[i] ^ 129]) + intact[i + 1 :] for i in offsets]
    for content in (*flipped, intact[:-1], b"", intact):
        path.write_bytes(content)
        try:
            loaded = Graph.load(path)
        except UserError:
            rejected_count += 1
            assert content != intact
        else:
            assert loaded.fingerprint() == graph.fingerprint()
            assert (loaded.entities.names, loaded.notices) == (["A", "", "C"], graph.notices)
            assert loaded.weights.tolist() == [0.5, 1, 2] and loaded.drawn
    assert rejected_count > len(flipped) / 3


def test_newer_format_is_rejected(graph, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(graph_module, "_FORMAT_VERSION", 4)
        graph.save(tmp_path / "graph.zip")
    with pytest.raises(UserError, match="newer tfkge"):
        Graph.load(tmp_path / "graph.zip")


@pytest.mark.parametrize("run", sorted(FIXTURES.glob("format-1*/run")), ids=lambda r: r.parent.name)
def test_format_1_opens_with_its_fingerprint(run):
    graph = Graph.load(run / "graph.zip")
    assert graph.fingerprint() in (run / "run.json").read_text()
    assert graph.weights is None and graph.drawn
    assert graph.weights_of("valid").tolist() == [1] * len(graph.valid)


def test_weights_follow_their_facts(graph):
    moved = graph.regrouped(np.array([2, 0, 1]))
    assert moved.all_triples().tolist() == graph.train[[1, 2, 0]].tolist()
    assert [moved.weights_of(name).tolist() for name in SPLITS] == [[1], [2], [0.5]]
    assert moved.weights.dtype == np.float32
    with pytest.raises(ValueError, match="do not match 2 facts"):
        dataclasses.replace(graph, train=graph.train[:2])


def test_fingerprint_covers_labels_splits_and_weights(graph):
    moved = dataclasses.replace(graph, train=graph.train[:2], valid=graph.train[2:])
    relabelled = dataclasses.replace(graph, entities=Vocabulary(["a", "b", "d"]))
    reweighted = [dataclasses.replace(graph, weights=weights) for weights in (None, [1, 1, 1])]
    assert len({each.fingerprint() for each in (graph, moved, relabelled, *reweighted)}) == 5
    assert dataclasses.replace(graph, drawn=False).fingerprint() == graph.fingerprint()


def test_reindexing(graph):
    relations = Vocabulary(["s", "r"], "relation")
    moved = graph.reindexed(Vocabulary(["z", "c", "b", "a"]), relations)
    assert moved.train.tolist() == [[3, 1, 2], [2, 0, 1], [1, 1, 3]]
    assert moved.test_negatives.tolist() == [[2, 1, 3]]
    assert moved.weights.tolist() == [0.5, 1, 2]
    with pytest.raises(UserError, match="2 of the dataset's 3 entity labels, such as 'b'"):
        graph.reindexed(Vocabulary(["a", "x"], names=["", "b"]), relations)


def test_importing_needs_numpy_alone():
    code = "import sys, tfkge.data, tfkge.utils.tables; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "pandas", "psutil", "pyarrow", "scipy", "tqdm", "absl"} & set(loaded)
