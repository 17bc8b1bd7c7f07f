"""A small random graph, and a fake model backed by a score table, for brute-force checks."""

import numpy as np

from tfkge import Graph, Predictor
from tfkge.data import Vocabulary
from tfkge.reranking.config import KNOWN_SCORE, SHORTLIST_SIZE
from tfkge.serving.loaded_model import LoadedModel

ENTITIES, RELATIONS = 30, 3
FAKE_SHORTLIST_SIZE = 6


class TableProgram:
    """A fake `Program` on a table of `[entity, relation or reciprocal, answer]` scores."""

    def __init__(self, table, facts, calibration, reranker_table):
        self.table, self.facts = table.astype(np.float32), facts
        self.calibration, self.reranker_table = calibration, reranker_table
        self.signatures = ["score_candidates", "score_triples", "vectors"]

    def call(self, signature, **inputs):
        return getattr(self, signature)(**inputs)

    # The remaining public methods are named after the signatures.

    def score_candidates(self, entities, relations, directions, candidates):
        scores = self.table[entities, relations + RELATIONS * directions][:, candidates]
        scores.flags.writeable = False
        return {"scores": scores}

    def score_triples(self, triples):
        h, r, t = triples.T
        scores = np.stack([self.table[h, r, t], self.table[t, r + RELATIONS, h]], axis=1)
        if not self.calibration:
            return {"scores": scores}
        directed = np.stack([r, r + RELATIONS], axis=1)
        slopes = np.array(self.calibration["slopes"])[directed]
        logits = slopes[..., 0] * scores + slopes[..., 1] * scores[:, ::-1]
        logits += np.array(self.calibration["intercepts"])[directed]
        return {"scores": scores, "probabilities": np.float32(1 / (1 + np.exp(-logits)))}

    def vectors(self, entities):
        return {"vectors": self.table[entities, 0]}

    def shortlist(self, entities, relations, directions, penalties):
        shape = len(entities), SHORTLIST_SIZE
        ids, scores = np.full(shape, -1), np.zeros(shape)
        best, all_ids = np.zeros((len(entities), 1)), range(len(self.table))
        allowed = np.broadcast_to(penalties == 0, (len(entities), len(self.table)))
        for row, query in enumerate(zip(entities, relations + RELATIONS * directions, strict=True)):
            top = self.get_shortlist(query, np.flatnonzero(allowed[row]))[::-1]
            ids[row, : len(top)], scores[row, : len(top)] = top, self.reranker_table[query][top]
            best[row] = self.table[query][self.get_shortlist(query, all_ids)[0]]
        return {"ids": ids, "scores": scores, "unfitted_scores": scores, "best": best}

    def get_shortlist(self, query, allowed):
        unknown = sorted(set(allowed) - set(list_answers(self.facts, *query)))
        return sorted(unknown, key=lambda answer: -self.table[query][answer])[:FAKE_SHORTLIST_SIZE]

    def compute_final_scores(self, query, allowed):
        """Computes the `[entities]` final scores of `query`, among the `allowed` ids."""
        scores = self.table[query].copy()
        if self.reranker_table is not None:
            scores -= scores[self.get_shortlist(query, range(len(scores)))[0]]
            top = self.get_shortlist(query, allowed)
            scores[top] = self.reranker_table[query][top]
            scores[list_answers(self.facts, *query)] = KNOWN_SCORE
        return scores


def make_random_graph(entities=ENTITIES, triples=150):
    random = np.random.default_rng(0)
    samples = random.integers([entities, RELATIONS, entities // 2], size=(triples, 3))
    facts = random.permutation(np.unique(samples[samples[:, 0] != samples[:, 2]], axis=0))
    return Graph(
        Vocabulary([f"e{i}" for i in range(entities)]),
        Vocabulary([f"r{i}" for i in range(RELATIONS)], "relation"),
        *np.split(facts.astype(np.int32), [len(facts) * 6 // 10, len(facts) * 8 // 10]),
    )


def make_random_table(levels=1000, entities=ENTITIES):
    """Makes integer scores, so that few `levels` give many ties."""
    return np.random.default_rng(1).integers(levels, size=(entities, 2 * RELATIONS, entities))


def make_fake_model(table, graph, reranks=False, learnt=("train",), **overrides):
    """Makes a fake export with all its facts. If it `reranks`, a second table does so."""
    model = LoadedModel()
    defaults = {"entities": graph.entities, "relations": graph.relations, "calibration": None}
    vars(model).update(defaults | {"known_facts": graph.all_triples()} | overrides)
    model.carries_graph = model.known_facts is not None
    reranker_table = np.random.default_rng(2).integers(1, 5, size=table.shape) if reranks else None
    model.program = TableProgram(table, model.known_facts, model.calibration, reranker_table)
    model.description = {
        "architecture": {"num_entities": len(table), "num_relations": RELATIONS, "dim": 1},
        "broadcasts": False,
        "graph": graph.fingerprint(),
        "learnt": learnt,
        "reranks": reranks,
    }
    return model


def make_fake_predictor(table, graph, **overrides):
    return Predictor(make_fake_model(table, graph, **overrides))


def list_answers(triples, entity, relation):
    """Lists the answers to a query in `triples`; `entity=None` matches every entity."""
    inverted = [(t, r + RELATIONS, h) for h, r, t in triples.tolist()]
    queries = [*triples.tolist(), *inverted]
    return [a for e, r, a in queries if r == relation and entity in (e, None)]


def to_labels(graph, triples):
    entities, relations = graph.entities.labels, graph.relations.labels
    return [(entities[h], relations[r], entities[t]) for h, r, t in triples.tolist()]


def use_small_tiles(monkeypatch):
    monkeypatch.setattr("tfkge.serving.loaded_model.SignatureBackend.tile_width", 7)
    monkeypatch.setattr("tfkge.inference.discovery._BidirectionalBackend.tile_width", 7)
    monkeypatch.setattr("tfkge.retrieval.tiles.QUERIES_PER_TILE", 4)
