"""Finds the top-k missing facts of a relation over all pairs of entities."""

import logging

import numpy as np

from tfkge.data.facts import FactIndex, find_unique_rows, invert_triples, isin_rows
from tfkge.data.graph import make_empty_triples
from tfkge.data.splitting import MirrorIndex
from tfkge.inference.candidate_filter import CandidateFilter, Candidates, make_candidate_filter
from tfkge.inference.columns import make_explanation_column, make_score_columns, make_triple_columns
from tfkge.inference.pipeline import Pipeline
from tfkge.reranking.config import SHORTLIST_SIZE
from tfkge.reranking.scores import convert_to_probabilities
from tfkge.retrieval.backend import ScoringBackend, TileScorer
from tfkge.retrieval.tiles import split_into_batches
from tfkge.retrieval.top_k import Answers, compute_top_k, validate_result_size
from tfkge.utils.tables import Table

MAX_PAIRS_WITHOUT_WARNING = 1e10
INITIAL_DEPTH = 3  # answers per head; a head whose last answer nears the top k is searched deeper
MAX_EXHAUSTIVE_TAILS = 16  # calibrating this many pairs per head is faster than a shortlist

_HEAD_BATCH_SIZE = 4096

_ScoredTriples = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # triples, scores, probabilities

_log = logging.getLogger(__name__)


def discover(
    pipeline: Pipeline,
    relation: str | int,
    top_k: int,
    heads: Candidates,
    tails: Candidates,
    explain: bool,
    include_mirrors: bool = False,
) -> Table:
    """Computes the table of `Predictor.discover`."""
    model, relation_id = pipeline.model, pipeline.model.relations.id(relation)
    if explain:
        pipeline.validate_explainable()
    head_ids = _get_candidate_ids(pipeline, heads, relation_id + pipeline.num_relations)
    tail_ids = _get_candidate_ids(pipeline, tails, relation_id)
    pair_count = len(head_ids) * len(tail_ids)
    validate_result_size(min(top_k, pair_count))
    if pair_count > MAX_PAIRS_WITHOUT_WARNING:
        _log.warning(f"Scoring {pair_count:,} pairs. List the heads and the tails to score fewer.")
    if not model.carries_graph:
        _log.warning("This export carries no facts, so its training facts are not excluded.")
    queries = np.column_stack([head_ids, np.full_like(head_ids, relation_id)])
    known = make_empty_triples() if model.known_facts is None else model.known_facts
    facts = known[known[:, 1] == relation_id]
    mirrors, is_symmetric = _find_mirrors(known, relation_id)
    excluded = [facts, mirrors]
    if not np.any(facts[:, 0] == facts[:, 2]):  # distance models rank every entity's self first
        excluded.append(queries[:, [0, 1, 0]])

    uses_evidence = pipeline.reranks or pipeline.uses_calibration_network
    search = _search_by_probability if uses_evidence else _search_by_mean_score
    search = _search_by_score if pipeline.has_calibrated_scores else search
    count = 2 * top_k if is_symmetric else top_k
    triples, scores, probabilities = search(
        pipeline, queries, tail_ids, count, FactIndex(np.concatenate(excluded))
    )
    rows = np.arange(len(triples))
    if is_symmetric:  # each undirected pair keeps its better direction
        pairs = find_unique_rows(np.sort(triples[:, ::2]))[1]
        rows = np.sort(np.unique(pairs, return_index=True)[1])[:top_k]
    triples = triples[rows]
    values = make_score_columns(
        scores[rows], None if probabilities is None else probabilities[rows]
    )
    if include_mirrors:
        is_candidate = np.isin(mirrors[:, 0], head_ids) & np.isin(mirrors[:, 2], tail_ids)
        mirrors = find_unique_rows(mirrors[is_candidate & ~isin_rows(mirrors, facts)])[0]
        mirrors, mirror_values = _rank_mirrors(pipeline, mirrors, top_k)
        triples = np.concatenate([mirrors, triples])[:top_k]
        values = {name: np.append(mirror_values[name], x)[:top_k] for name, x in values.items()}
        values["mirror"] = np.arange(len(triples)) < len(mirrors)
    columns = {"rank": np.arange(len(triples)) + 1} | make_triple_columns(model, triples, values)
    if explain:
        columns |= make_explanation_column(pipeline, triples, values.get("probability"))
    return Table(columns)


def _find_mirrors(facts: np.ndarray, relation: int) -> tuple[np.ndarray, bool]:
    """Returns the `[n, 3]` triples of `relation` that restate `facts`, and if it is symmetric."""
    index = MirrorIndex(facts)
    sizes, rules = index.relation_sizes, [x for x in index.rules if x.relation == relation]
    # A broader source holds candidates, not restatements: `in_country` for `has_capital`.
    rules = [
        rule
        for rule in rules
        if rule.confidence >= 0.5
        or (rule.is_reversed and sizes[rule.source] <= 2 * sizes[relation])
    ]
    return index.apply_rules(rules), any(x.is_reversed and x.source == relation for x in rules)


def _rank_mirrors(
    pipeline: Pipeline, mirrors: np.ndarray, k: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the top `k` of `[n, 3]` mirrors, with their scores and any probabilities."""
    probabilities = pipeline.compute_probabilities(mirrors)
    keys = pipeline.compute_scores(mirrors) if probabilities is None else probabilities
    rows = np.argsort(-keys, kind="stable")[:k]
    top_probabilities = None if probabilities is None else probabilities[rows]
    return mirrors[rows], make_score_columns(
        pipeline.compute_scores(mirrors[rows]), top_probabilities
    )


def _search_by_score(
    pipeline: Pipeline, queries: np.ndarray, tails: np.ndarray, k: int, excluded: FactIndex
) -> _ScoredTriples:
    """Merges the heads' shortlists, whose calibrated scores compare across queries."""
    among = CandidateFilter(tails if len(tails) < pipeline.num_entities else None)
    top = Answers.concatenate([])
    for rows in split_into_batches(np.arange(len(queries)), _HEAD_BATCH_SIZE):
        _, ids, scores, _ = shortlists = pipeline.get_shortlists(queries[rows], among)
        answers = Answers.from_padded(
            np.where(excluded.contains(shortlists.to_triples()), -1, ids), scores
        )
        top = Answers.concatenate([top, answers._replace(query=rows[answers.query])])
        top = top.take(np.lexsort([top.answer, top.query, -top.score])[:k])
    if len(top.score) < k:  # the shortlists ran out, so the embedding's order continues them
        depth = min(len(tails), SHORTLIST_SIZE + -(-k // len(queries)))
        rest = pipeline.select_top_k(queries, depth, excluded, among)
        rest = rest.take(rest.score <= 0).select_top_k(k - len(top.score), overall=True)
        top = Answers.concatenate([top, rest])
    triples = np.column_stack([queries[top.query], top.answer])
    return triples, top.score, convert_to_probabilities(top.score)


def _search_by_probability(
    pipeline: Pipeline, queries: np.ndarray, tails: np.ndarray, k: int, excluded: FactIndex
) -> _ScoredTriples:
    """Merges each head's best answers by the separate probability of format version 2."""
    among = CandidateFilter(tails if len(tails) < pipeline.num_entities else None)
    triples, (scores, probabilities) = make_empty_triples(), np.zeros((2, 0), np.float32)
    previous_depth, depth, retriever = 0, max(INITIAL_DEPTH, -(-k // len(queries))), pipeline
    if pipeline.uses_calibration_network and len(tails) <= MAX_EXHAUSTIVE_TAILS:
        depth, retriever = len(tails) + 1, Pipeline(pipeline.model, evidence=False)
    while len(queries):
        best = retriever.select_top_k(queries, depth, excluded, among)
        is_new = best.rank > previous_depth
        best, is_last = best.take(is_new), best.rank[is_new] == depth
        new_triples = np.column_stack([queries[best.query], best.answer])
        new_probabilities = pipeline.compute_probabilities(new_triples)
        new_probabilities = best.score if new_probabilities is None else new_probabilities
        triples, scores = np.concatenate([triples, new_triples]), np.append(scores, best.score)
        probabilities = np.append(probabilities, new_probabilities)
        top = Answers(
            triples[:, 0].astype(int), np.arange(len(scores)), probabilities
        ).select_top_k(k, True)
        triples, scores, probabilities = triples[top.answer], scores[top.answer], top.score
        # The margin allows for scores and probabilities that order a head's answers differently.
        threshold = probabilities[-1] / 2 if len(scores) == k else -np.inf
        queries = new_triples[is_last & (new_probabilities > threshold) & (depth < 4 * k), :2]
        previous_depth, depth = depth, 4 * depth
    scores = scores if retriever is pipeline else pipeline.compute_scores(triples, among)
    return triples, scores, None if pipeline.model.calibration is None else probabilities


def _search_by_mean_score(
    pipeline: Pipeline, queries: np.ndarray, tails: np.ndarray, k: int, excluded: FactIndex
) -> _ScoredTriples:
    """Scores each triple in both directions, as a tail query's score is conditional on the head."""
    count, relation, weight = pipeline.num_relations, queries[0, 1], 0.5
    if calibration := pipeline.model.calibration:
        # Weighted by the slopes, the mean score is monotonic in the probability.
        slopes = np.reshape(calibration.get("slopes") or calibration["slope"], (2 * count, -1))
        forward, backward = np.pad(slopes[[relation, relation + count]], [(0, 0), (0, 1)])[:, :2]
        weight = float((forward[0] + backward[1]) / (forward.sum() + backward.sum()))
    backend = _BidirectionalBackend(pipeline.model.backend(2 * len(queries) * len(tails)), weight)
    best = compute_top_k(backend, queries, k, tails, excluded, overall=True)
    triples = np.column_stack([queries[best.query], best.answer])
    as_tail, as_head = (
        pipeline.compute_probabilities(x) for x in (triples, invert_triples(triples, count))
    )
    if as_tail is None or as_head is None or np.allclose(as_tail, as_head):
        return triples, best.score, as_tail
    # A model of format version 1 has a probability for each direction: take the mean logit.
    true, false = np.sqrt(as_tail * as_head), np.sqrt((1 - as_tail) * (1 - as_head))
    return triples, best.score, true / (true + false)


class _BidirectionalBackend:
    """A `ScoringBackend` for queries of one relation: a weighted mean of both directions."""

    tile_width = 4096

    def __init__(self, backend: ScoringBackend, forward_weight: float) -> None:
        self._backend, self._weight = backend, forward_weight
        self.num_entities, self.num_relations = backend.num_entities, backend.num_relations

    def encode(self, queries: np.ndarray) -> TileScorer:
        score_forward, reciprocal = (
            self._backend.encode(queries),
            queries[0, 1] + self.num_relations,
        )

        def score_tile(tails: np.ndarray) -> np.ndarray:
            head_queries = np.column_stack([tails, np.full_like(tails, reciprocal)])
            backward = self._backend.encode(head_queries)(queries[:, 0])
            return self._weight * score_forward(tails) + (1 - self._weight) * backward.T

        return score_tile


def _get_candidate_ids(pipeline: Pipeline, candidates: Candidates, relation: int) -> np.ndarray:
    relations = np.array([relation])
    among = make_candidate_filter(pipeline.model, candidates, relations)
    return (
        among.observed.observed(relations) if among.observed else pipeline.get_candidate_ids(among)
    )
