"""Filtered ranks and top-k retrieval, against brute force."""

import numpy as np
import pytest
import references

from tfkge.data import Graph, Vocabulary
from tfkge.data.facts import FactIndex
from tfkge.evaluation.protocol import RankingTask, summarize_ranks
from tfkge.models.link_model import LinkModel
from tfkge.retrieval import compiled_backend, ranking, tiles
from tfkge.retrieval.top_k import BruteForceRetriever
from tfkge.utils.errors import UserError

N, R = 23, 3
BACKENDS = ["default", "compiled", "gpu"]


@pytest.fixture
def make_backend(monkeypatch):
    """Makes one of `BACKENDS`. "gpu" runs a GPU's tile sizes on the CPU."""

    def make(model, kind, entities=None):
        monkeypatch.setattr(compiled_backend, "is_on_cpu", lambda _: kind != "gpu")
        backend = compiled_backend.CompiledBackend(model)
        return backend if kind == "compiled" else backend.select_fastest(entities)

    return make


@pytest.fixture
def graph():
    random = np.random.default_rng(0)
    triples = random.permutation(np.unique(random.integers(0, [N, R, N], (300, 3)), axis=0))
    names = [Vocabulary([str(i) for i in range(n)]) for n in (N, R)]
    return Graph(*names, *np.split(triples.astype(np.int32), [200, 240]))


class TableBackend:
    """Scores from a table with many ties, and records the size of the largest tile."""

    num_entities, num_relations, tile_width, max_tile_size = N, R, 4096, 0

    def __init__(self):
        self.table = np.random.default_rng(1).integers(0, 5, (N, 2 * R, N)).astype("float32")

    def encode(self, queries):
        def score_tile(candidates):
            self.max_tile_size = max(self.max_tile_size, len(queries) * len(candidates))
            return self.table[queries[:, 0], queries[:, 1]][:, candidates]

        return score_tile


def rank_by_brute_force(table, graph, candidates=range(N)):
    facts = {tuple(fact) for fact in graph.all_triples().tolist()}
    tails, heads = [], []
    for h, r, t in graph.test.tolist():
        for ranks, row, answer, others in [
            (tails, table[h, r], t, [e for e in candidates if (h, r, e) not in facts]),
            (heads, table[t, r + R], h, [e for e in candidates if (e, r, t) not in facts]),
        ]:
            above, equal = (row[others] > row[answer]).sum(), (row[others] == row[answer]).sum()
            ranks.append(1 + above + equal / 2)
    return tails + heads


@pytest.mark.parametrize(("queries", "candidates"), [(256, 4096), (7, 5), (1, 1)])
def test_ranks_match_brute_force_in_bounded_tiles(graph, monkeypatch, queries, candidates):
    monkeypatch.setattr(tiles, "QUERIES_PER_TILE", queries)
    monkeypatch.setattr(TableBackend, "tile_width", candidates)
    backend = TableBackend()
    assert RankingTask.from_split(graph, "test").compute_ranks(
        backend
    ).tolist() == rank_by_brute_force(backend.table, graph)
    assert backend.max_tile_size <= queries * (queries + candidates)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize(("sampled", "sorts_hubs"), [(0, False), (4500, False), (4500, True)])
def test_backends_match_brute_force_around_hubs(
    make_backend, monkeypatch, kind, sampled, sorts_hubs
):
    """One query has more known answers than a mask holds, and small integers tie exactly."""
    monkeypatch.setattr(ranking, "_MIN_HUB_ANSWERS", 1000 if sorts_hubs else 10**6)
    n, random = 5000, np.random.default_rng(0)
    hub = np.column_stack([np.zeros((4200, 2), int), random.permutation(n)[:4200]])
    facts = np.unique(np.vstack([hub, random.integers(0, [n, 1, n], (900, 3))]), axis=0)
    facts = random.permutation(facts).astype(np.int32)
    names = [Vocabulary([str(i) for i in range(size)]) for size in (n, 1)]
    graph = Graph(*names, facts[150:], test=facts[:150])
    model = LinkModel("distmult", n, 1, 4, bias=False)
    for table in (model.entity_table, model.scorer.relation_table):
        table.assign(random.integers(-3, 4, table.shape))
    vectors, relations = model.entity_table.numpy(), model.scorer.relation_table.numpy()

    task, expected = RankingTask.from_split(graph, "test", sampled), []
    for entity, relation, answer in task.queries:
        scores = vectors @ (vectors[entity] * relations[relation])
        known = facts[facts[:, 2 * relation] == entity, 2 - 2 * relation]
        candidates = scores[np.setdiff1d(task.sample if sampled else np.arange(n), known)]
        expected.append(
            1 + np.sum(candidates > scores[answer]) + np.sum(candidates == scores[answer]) / 2
        )
    assert task.compute_ranks(make_backend(model, kind, task.entities)).tolist() == expected


def test_sampled_ranks_match_brute_force_and_are_labelled(graph):
    backend, task = TableBackend(), RankingTask.from_split(graph, "test", sampled_candidates=9)
    assert task.compute_ranks(backend).tolist() == rank_by_brute_force(
        backend.table, graph, task.sample.tolist()
    )
    assert task.measure(backend)["sampled_candidates"] == 9
    assert "sampled_candidates" not in RankingTask.from_split(graph, "test", N).measure(backend)


@pytest.mark.parametrize("name", ["affe", "complex"])
def test_linear_backend_matches_formula(graph, make_backend, name):
    """Covers biases, norms and self-loops."""
    assert np.any(graph.test[:, 0] == graph.test[:, 2])
    model = references.randomize_weights(LinkModel(name, N, R, 4), scale=0.5)
    triples = np.indices((N, 2 * R, N)).reshape(3, -1).T.astype(np.int32)
    expected = rank_by_brute_force(model(triples).numpy().reshape(N, 2 * R, N), graph)
    assert (
        RankingTask.from_split(graph, "test").compute_ranks(make_backend(model, "default")).tolist()
        == expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "default") for name in ["affe", "rot2l", "roth", "rote", "complex", "rotate"]]
    + [("rote", "compiled"), ("roth", "gpu")],
)
def test_constant_model_gets_mean_rank(graph, make_backend, name, kind):
    options = {"own_entity": 0} if name == "affe" else {}
    model = references.randomize_weights(LinkModel(name, N, R, 32, options=options))
    for table in (model.entity_table, model.bias_table):
        table.assign(np.tile(table.numpy()[:1], (N, 1)))
    expected = rank_by_brute_force(np.zeros((N, 2 * R, N)), graph)
    assert (
        RankingTask.from_split(graph, "test").compute_ranks(make_backend(model, kind)).tolist()
        == expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "default") for name in ["rot2l", "roth", "complex", "transe", "rotate"]]
    + [("roth", "gpu")],
)
def test_nan_weight_raises(graph, make_backend, name, kind):
    model = LinkModel(name, N, R, 32)
    vectors = model.entity_table.numpy()
    vectors[5, 0] = np.nan
    model.entity_table.assign(vectors)
    with pytest.raises(UserError, match="not a finite number"):
        RankingTask.from_split(graph, "test").compute_ranks(make_backend(model, kind))


def test_summarize_computes_metrics():
    assert summarize_ranks(np.array([1, 1.5, 4, 20])) == pytest.approx(
        {"mrr": 59 / 120, "mr": 6.625, "hits@1": 0.25, "hits@3": 0.5, "hits@10": 0.75, "queries": 4}
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", BACKENDS)
def test_duplicate_entities_tie_across_tiles(make_backend, kind):
    """Uses inexact floats, and tiles and batches of uneven sizes."""
    n, random = 2500, np.random.default_rng(0)
    model, groups = (
        references.randomize_weights(LinkModel("rote", n, R, 32)),
        random.integers(7, size=n),
    )
    for table in (model.entity_table, model.bias_table):
        table.assign(table.numpy()[groups])
    queries = random.integers([n, 2 * R, n], size=(29, 3), dtype=np.int32)
    triples = np.column_stack([queries[:, :2].repeat(7, 0), np.tile(np.arange(7), len(queries))])
    triples[:, 2] = np.unique(groups, return_index=True)[1][triples[:, 2]]
    scores = model(triples.astype(np.int32)).numpy().reshape(-1, 7)[:, groups]
    targets = np.take_along_axis(scores, queries[:, 2:], 1)
    expected = (scores > targets).sum(1) + ((scores == targets).sum(1) + 1) / 2

    backend = make_backend(model, kind)
    assert (
        ranking.compute_filtered_ranks(backend, queries, FactIndex(queries)).tolist()
        == expected.tolist()
    )
    ids, _ = BruteForceRetriever(backend, np.arange(n)).search(queries[:, :2], 400)
    np.testing.assert_array_equal(ids, np.argsort(-scores, kind="stable")[:, :400])


def test_retriever_filters_and_pads(monkeypatch):
    monkeypatch.setattr(TableBackend, "tile_width", 2)
    backend, candidates = TableBackend(), np.int32([1, 4, 5, 9, 20])
    retriever = BruteForceRetriever(
        backend, candidates, FactIndex(np.int32([[3, 1, 4], [3, 1, 9]]))
    )
    queries = np.int32([[3, 1], [2, 0], [3, 1]])
    ids, scores = retriever.search(queries, 4)
    for row, allowed in enumerate([[1, 5, 20], candidates, [1, 5, 20]]):
        row_scores = backend.table[*queries[row]]
        expected = sorted(allowed, key=lambda x: -row_scores[x])[:4]
        assert ids[row].tolist() == [*expected, -1][:4]
        assert scores[row, : len(expected)].tolist() == row_scores[expected].tolist()


@pytest.mark.slow
def test_models_of_one_architecture_share_compiled_functions(graph, monkeypatch):
    def rank(seed):
        backend = compiled_backend.CompiledBackend(LinkModel("roth", N, R, 32, seed=seed))
        backend.encode(graph.test[:, :2])(np.arange(N))
        return RankingTask.from_split(graph, "test").compute_ranks(backend).tolist()

    first = rank(0)
    monkeypatch.setattr(compiled_backend, "_propagate_nan", lambda *_: pytest.fail("Retraced."))
    assert rank(1) != first
