"""Graph statistics on shapes with known answers, and the command that shows them."""

import subprocess
import sys

import numpy as np
import pytest

from tfkge import describe
from tfkge.data import Graph, Vocabulary, load_graph
from tfkge.evaluation import graph_statistics
from tfkge.evaluation.graph_statistics import leaking_relations, relation_statistics

SHAPES = {
    "star": [(leaf, 0) for leaf in range(1, 30)],
    "line": [(node, node + 1) for node in range(3000)],
    "ring": [(node, (node + 1) % 31) for node in range(31)],
    "tree": [((node - 1) // 2, node) for node in range(1, 255)],
    "pairs": [(0, 1), (1, 0), (2, 3), (4, 5)],
}


def compute_shape_statistics():
    triples = [(head, name, tail) for name, edges in SHAPES.items() for head, tail in edges]
    graph = load_graph(triples, valid_fraction=0, test_fraction=0)
    return {row["relation"]: row for row in relation_statistics(graph)}


def test_statistics_of_known_shapes():
    star, line, ring, tree, pairs = compute_shape_statistics().values()
    assert (star["curvature"], line["curvature"], pairs["curvature"]) == (-1, 0, None)
    assert tree["curvature"] < -1 and ring["curvature"] > 0
    assert (tree["hierarchy"], pairs["hierarchy"]) == (1, 0.5)
    assert [row["mapping"] for row in (star, line, tree)] == ["N-1", "1-1", "1-N"]
    assert (star["train"], star["heads"], star["tails"]) == (29, 29, 1)


def test_curvature_of_a_large_graph_uses_a_subgraph(monkeypatch, caplog):
    monkeypatch.setattr(graph_statistics, "MAX_EDGE_VISITS", 1000)
    monkeypatch.setattr(graph_statistics, "MIN_NODES", 20)
    with caplog.at_level("INFO", "tfkge"):
        rows = compute_shape_statistics()
    assert (rows["star"]["curvature"], rows["line"]["curvature"]) == (-1, 0)
    assert "connected part" in caplog.text


def test_leaking_relations():
    names = ["parent", "child", "mother_or_father", "sibling", "other", "only_in_test"]
    ends = np.arange(40).reshape(20, 2)

    def make_triples(relation, pairs):
        return np.insert(pairs, 1, names.index(relation), axis=1).astype(np.int32)

    train = [
        make_triples("parent", ends),
        make_triples("child", ends[4:, ::-1]),
        make_triples("other", ends[2:] + 1),
    ]
    train += [make_triples("mother_or_father", ends[2:]), make_triples("sibling", ends + 50)]
    train += [make_triples("sibling", ends[1:, ::-1] + 50)]
    test = [make_triples("child", ends[:4, ::-1]), make_triples("mother_or_father", ends[:2])]
    test += [make_triples("sibling", ends[:1, ::-1] + 50), make_triples("other", ends[:2] + 1)]
    test += [make_triples("only_in_test", ends[:1] + 3)]
    entities, relations = Vocabulary(list(map(str, range(90)))), Vocabulary(names, "relation")
    graph = Graph(entities, relations, np.concatenate(train), test=np.concatenate(test))
    assert [tuple(row.values())[:5] for row in leaking_relations(graph)] == [
        ("child", "inverse", "parent", 4, 4),
        ("child", "inverse", "mother_or_father", 2, 4),
        ("mother_or_father", "duplicate", "parent", 2, 2),
        ("sibling", "symmetric", "sibling", 1, 1),
    ]
    assert relation_statistics(graph)["hierarchy"][-1] is None


def test_notices_are_printed_once(tmp_path, capsys, caplog):
    (tmp_path / "facts.csv").write_text("a,r,b\na,r,b\nb,r,c\n")
    describe.main([f"--dataset={tmp_path / 'facts.csv'}"])
    assert "Dropped 1 duplicate triple." in capsys.readouterr().out and not caplog.text


@pytest.mark.parametrize(("dataset", "status"), [("geo", 0), ("goe", 1)])
def test_the_command_runs_without_tensorflow(dataset, status):
    command = [sys.executable, "-X", "importtime", "-m", "tfkge.describe", f"--dataset={dataset}"]
    command.append("--split_by=triple")
    process = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported and not {"tensorflow", "keras", "pandas"} & imported
    assert process.returncode == status and "Traceback" not in process.stderr
    assert ("symmetric  borders" in process.stdout) == (status == 0)
