"""Random and chronological splits, and the mirrors that they keep together."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

from tfkge.data import Graph, SplitOptions, Vocabulary, load_graph, splitting
from tfkge.data.notices import Notices
from tfkge.data.readers.numbering import find_first_occurrences
from tfkge.utils.errors import UserError


def make_random_triples(seed, entities=60, count=400):
    return np.random.default_rng(seed).integers(0, [entities, 5, entities], (count, 3))


def sort_rows(triples):
    return sorted(map(tuple, triples.tolist()))


def redraw_splits(graph, times=None, **options):
    return splitting.draw_splits(graph, SplitOptions(**options), Notices(), times=times)


def make_graph(triples):
    entities, relations = (
        list(map(str, range(x.max() + 1))) for x in (triples[:, ::2], triples[:, 1])
    )
    return Graph(Vocabulary(entities), Vocabulary(relations, "relation"), triples.astype(np.int32))


def make_edges(entities=500, count=3000):
    """Makes `[n, 3]` random edges of relation 0, with each unordered pair at most once."""
    random = np.random.default_rng(0)
    pairs = np.unique(np.sort(random.integers(entities, size=(count, 2))), axis=0)
    pairs = random.permuted(random.permutation(pairs[pairs[:, 0] < pairs[:, 1]]), axis=1)
    return np.insert(pairs, 1, 0, axis=1)


def count_shared_pairs(first, second):
    pairs = {frozenset(x) for x in first[:, ::2].tolist()}
    return sum(frozenset(x) in pairs for x in second[:, ::2].tolist())


EDGES = make_edges()
REVERSES, NEXT_RELATION = EDGES[:, ::-1], np.array([0, 1, 0])
MIRRORS = {
    "symmetric": REVERSES,
    "partly symmetric": REVERSES[::3],
    "rarely symmetric": REVERSES[::30],
    "inverse": REVERSES + NEXT_RELATION,
    "partly inverse": REVERSES[::10] + NEXT_RELATION,
    "duplicate": EDGES + NEXT_RELATION,
    "partly duplicate": EDGES[::10] + NEXT_RELATION,
    "all kinds": np.concatenate([REVERSES, EDGES + NEXT_RELATION, REVERSES + NEXT_RELATION]),
    "scattered": REVERSES + np.arange(len(EDGES))[:, None] % 20 * NEXT_RELATION,
}
SPARSE = [(f"leaf{i}", "r", "hub") for i in range(96)] + [
    (f"leaf{i}", "r", f"leaf{i + 1}") for i in range(4)
]


@pytest.mark.parametrize("seed", range(10))
def test_split_is_a_partition_with_all_labels_in_train(seed):
    triples = make_random_triples(seed, entities=40 + 40 * seed)
    graph = load_graph(triples, split_seed=seed)
    unsplit = load_graph(triples, valid_fraction=0, test_fraction=0)
    assert sort_rows(graph.all_triples()) == sort_rows(unsplit.train)
    assert len(graph.valid) == len(graph.test) > 0
    assert set(graph.train[:, ::2].ravel()) == set(range(len(graph.entities)))
    assert set(graph.train[:, 1]) == set(range(len(graph.relations)))


def test_split_depends_only_on_the_seed():
    first, repeated, other = (load_graph(make_random_triples(0), split_seed=s) for s in (1, 1, 2))
    assert first.fingerprint() == repeated.fingerprint() != other.fingerprint()


def test_set_input_is_read_in_sorted_order():
    assert load_graph(set(SPARSE)).fingerprint() == load_graph(sorted(SPARSE)).fingerprint()


def test_fractions_apply_to_holdout_relations():
    graph = load_graph(
        make_random_triples(0), holdout_relations="3", valid_fraction=0.2, test_fraction=0.5
    )
    relation_id = graph.relations.id("3")
    total = (graph.all_triples()[:, 1] == relation_id).sum()
    assert (len(graph.valid), len(graph.test)) == (round(0.2 * total), round(0.5 * total))
    assert {*graph.valid[:, 1], *graph.test[:, 1]} == {relation_id}
    with pytest.raises(UserError, match="Unknown relation 'treats'"):
        load_graph(make_random_triples(0), holdout_relations="treats")


def test_existing_splits_are_kept_by_default():
    graph = load_graph(make_random_triples(0))
    assert redraw_splits(graph, split_seed=5).fingerprint() == graph.fingerprint()
    redrawn = redraw_splits(graph, holdout_relations="3")
    assert sort_rows(redrawn.all_triples()) == sort_rows(graph.all_triples())
    assert set(redrawn.test[:, 1]) == {graph.relations.id("3")}


def test_a_missing_split_is_drawn_from_train():
    graph = load_graph(make_random_triples(0))
    completed = redraw_splits(Graph(graph.entities, graph.relations, graph.train, test=graph.test))
    assert sort_rows(completed.test) == sort_rows(graph.test) and len(completed.valid)
    assert sort_rows(np.concatenate([completed.train, completed.valid])) == sort_rows(graph.train)


def test_infeasible_fraction_error_suggests_a_feasible_one():
    with pytest.raises(UserError, match="too sparse") as error:
        load_graph(SPARSE, valid_fraction=0.2, test_fraction=0.2)
    feasible = {k: float(v) for k, v in re.findall(r"--(\w+)=(0\.\d+)", error.value.message)}
    graph = load_graph(SPARSE, **feasible)
    assert len(graph.valid) == len(graph.test) == round(100 * feasible["test_fraction"]) > 0


def test_default_fractions_shrink_to_what_is_feasible():
    graph = load_graph(SPARSE)
    assert 0 < len(graph.test) < 10 and "sparse" in graph.notices[0]


def test_default_sizes_are_capped(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_DEFAULT_SIZE", 7)
    graph = load_graph(make_random_triples(0), test_fraction=0.1)
    assert len(graph.valid) == 7 < len(graph.test)


def test_fractions_must_sum_below_one():
    with pytest.raises(UserError, match="less than 1"):
        SplitOptions(valid_fraction=0.5, test_fraction=0.5)


def test_first_occurrences_match_reference():
    triples = make_random_triples(0, entities=6).astype(np.int32)
    as_lists = triples.tolist()
    expected = [as_lists.index(row) == index for index, row in enumerate(as_lists)]
    assert find_first_occurrences(triples).tolist() == expected


@pytest.mark.parametrize("kind", MIRRORS)
def test_no_entity_pair_spans_two_splits(kind):
    triples = np.concatenate([EDGES, MIRRORS[kind]])
    graph = load_graph(triples)
    assert len(graph.all_triples()) == len(triples)
    assert len(triples) // 10 - 4 < len(graph.test) <= len(triples) // 10
    assert set(graph.train[:, ::2].ravel()) == set(range(len(graph.entities)))
    assert count_shared_pairs(graph.train, graph.all_triples()[len(graph.train) :]) == 0
    assert count_shared_pairs(graph.valid, graph.test) == 0
    assert not splitting.find_leaked_triples(graph, "test").any()
    internal = splitting.draw_validation_split(graph)
    assert len(internal.valid) and count_shared_pairs(internal.train, internal.valid) == 0

    leaky = load_graph(triples, split_by="triple")
    expected = count_shared_pairs(leaky.train, leaky.test)
    assert splitting.find_leaked_triples(leaky, "test").sum() == expected > 0
    internal = splitting.draw_validation_split(leaky)
    assert count_shared_pairs(internal.train, internal.valid) > 0


@pytest.mark.parametrize("entities", [20, 60, 2000])
def test_chance_overlaps_are_not_mirrors(entities):
    triples = np.unique(make_random_triples(0, entities, count=1000), axis=0)
    assert splitting.MirrorIndex(triples).rules == []
    assert load_graph(triples).fingerprint() == load_graph(triples, split_by="triple").fingerprint()


def test_weakly_correlated_relations_are_not_duplicates():
    second = np.concatenate([EDGES[:200], EDGES[200:] + np.array([0, 0, 500])]) + NEXT_RELATION
    assert splitting.MirrorIndex(np.concatenate([EDGES, second])).rules == []


def test_pair_with_more_triples_than_the_window_is_one_group(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_PAIR_WINDOW", 2)
    triples = np.concatenate([EDGES, [[900, relation, 901] for relation in range(6)]])
    groups = splitting.compute_mirror_groups(triples)
    assert groups.tolist() == [*range(len(EDGES)), *[len(EDGES)] * 6]


def test_holdout_relations_take_their_inverses_along():
    graph = load_graph(np.concatenate([EDGES, MIRRORS["inverse"]]), holdout_relations="0")
    assert np.bincount(graph.test[:, 1]).tolist() == [len(EDGES) // 10] * 2
    assert count_shared_pairs(graph.train, graph.test) == 0
    assert "of other relations" in graph.notices[-1]


def test_drawn_valid_does_not_mirror_an_existing_test_split():
    graph = make_graph(np.concatenate([EDGES, REVERSES[1000:]]))
    graph = redraw_splits(dataclasses.replace(graph, test=np.int32(REVERSES[:1000])))
    assert len(graph.valid) and count_shared_pairs(graph.valid, graph.test) == 0
    assert splitting.find_leaked_triples(graph, "test").all()


def test_censored_triples_are_the_mirrors_of_training_triples():
    triples = np.concatenate([EDGES, MIRRORS["partly symmetric"]])
    graph = load_graph(triples)
    assert sort_rows(splitting.find_censored_triples(graph)) == sort_rows(graph.train[:, ::-1])
    for other in (load_graph(triples, split_by="triple"), load_graph(EDGES)):
        assert not len(splitting.find_censored_triples(other))


def test_internal_split_logs_nothing_and_keeps_weights(caplog):
    graph = dataclasses.replace(make_graph(EDGES), weights=EDGES[:, 0])
    with caplog.at_level("INFO"):
        internal = splitting.draw_validation_split(graph)
    assert len(internal.valid) == len(EDGES) // 10 and not caplog.text
    assert internal.weights.tolist() == internal.all_triples()[:, 0].tolist()


def test_graph_saved_without_split_by_keeps_its_splits():
    path = Path(__file__).parents[1] / "fixtures" / "format-2" / "run"
    stored = Graph.load(path / "graph.zip")
    assert stored.split_options.split_by == "triple"
    assert load_graph(path, split_by="triple").fingerprint() == stored.fingerprint()


def split_by_time(triples, times, **options):
    """Returns the graph, and each split's times, which the graph carries as weights."""
    graph = dataclasses.replace(make_graph(triples), weights=times)
    graph = redraw_splits(graph, np.float64(times), **options)
    return graph, [graph.weights_of(name).tolist() for name in ("train", "valid", "test")]


def test_time_split_holds_out_the_latest_and_sorts_each_split():
    times = np.random.default_rng(0).permutation(1000)
    graph, split_times = split_by_time(EDGES[:1000], times, test_fraction=0.2)
    assert split_times == [[*range(700)], [*range(700, 800)], [*range(800, 1000)]]
    assert graph.all_triples().tolist() == EDGES[:1000][np.argsort(times)].tolist()
    assert not set(graph.test[:, ::2].ravel()) <= set(graph.train[:, ::2].ravel())
    assert splitting.draw_validation_split(graph).weights_of("valid").min() > 500


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([70, 9, 8, 7, 6], [79, 8, 13]), ([1, 1, 98], [1, 1, 98]), ([98, 1, 1], [98, 1, 1])],
)
def test_time_split_never_divides_a_tie(counts, expected):
    _, split_times = split_by_time(EDGES[:100], np.repeat(np.arange(len(counts)), counts))
    assert list(map(len, split_times)) == expected


def test_time_split_dates_mirrors_by_their_earliest_triple():
    triples, times = np.concatenate([EDGES[:500], REVERSES[:500]]), np.r_[0:500, 100:600]
    graph, (train, valid, test) = split_by_time(triples, times)
    assert (len(train), min(valid), min(test)) == (800, 400, 450)
    assert count_shared_pairs(graph.train, np.concatenate([graph.valid, graph.test])) == 0
    _, (train, valid, test) = split_by_time(triples, times, split_by="triple")
    assert max(train) < min(valid) <= max(valid) < min(test)


def test_time_split_of_holdout_relations_warns_of_later_training_triples(caplog):
    triples = EDGES[:200] + np.arange(200)[:, None] % 2 * NEXT_RELATION
    _, (_, valid, test) = split_by_time(triples, np.arange(200), holdout_relations="0")
    assert (valid, test) == ([*range(160, 180, 2)], [*range(180, 200, 2)])
    assert "20 triples from the held-out period" in caplog.text


def test_time_split_refuses_what_it_cannot_do(tmp_path):
    with pytest.raises(UserError, match="2 distinct times"):
        split_by_time(EDGES[:100], np.arange(100) % 2)
    with pytest.raises(UserError, match="split_seed does not apply"):
        split_by_time(EDGES[:100], np.arange(100), split_seed=1)
    graph, _ = split_by_time(EDGES[:100], np.arange(100))
    with pytest.raises(UserError, match="own valid and test"):
        redraw_splits(graph, np.arange(80.0))
    graph.save(tmp_path / "graph.zip")
    with pytest.raises(UserError, match="split by time"):
        load_graph(tmp_path / "graph.zip", test_fraction=0.3)
