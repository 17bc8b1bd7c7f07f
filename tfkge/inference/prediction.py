"""Predicts the missing head, relation or tail of a query, and ranks complete triples."""

import logging

import numpy as np

from tfkge.data.facts import (
    FactIndex,
    expand_ranges,
    find_unique_rows,
    invert_triples,
    to_forward_triples,
)
from tfkge.inference.candidate_filter import (
    OBSERVED,
    CandidateFilter,
    Candidates,
    make_candidate_filter,
)
from tfkge.inference.columns import (
    Predictions,
    make_explanation_column,
    make_score_columns,
    make_triple_columns,
)
from tfkge.inference.pipeline import Pipeline
from tfkge.inference.queries import BLANK, Queries
from tfkge.inference.reasons import ReasonFormatter
from tfkge.reranking.config import KNOWN_SCORE
from tfkge.reranking.scores import convert_to_probabilities
from tfkge.retrieval.tiles import split_into_batches
from tfkge.retrieval.top_k import Answers, validate_result_size
from tfkge.utils.errors import ParameterError
from tfkge.utils.tables import Column

_TRIPLE_BATCH_SIZE = 2**20  # of the candidates of relation queries
_MAX_RERANKED_RELATIONS = 24  # each costs a search

# For `n` answers: their query indices, ranks, `[n, 3]` completed queries, scores and probabilities.
_Results = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]

_log = logging.getLogger(__name__)


def predict(
    pipeline: Pipeline,
    queries: Queries,
    top_k: int,
    candidates: Candidates,
    include_known: bool,
    exclude_self: bool,
    explain: bool,
) -> Predictions:
    """Lists the top answers to each incomplete query, and ranks the tail of each complete one."""
    model, num_relations, triples = pipeline.model, pipeline.num_relations, queries.triples
    if explain:
        pipeline.validate_explainable()
    directed = np.where(triples[:, :1] == BLANK, invert_triples(triples, num_relations), triples)
    distinct, inverse = find_unique_rows(directed)
    has_relation, has_answer = (distinct[:, 1:] != BLANK).T
    if not has_relation.all() and (candidates is not None or exclude_self):
        raise ParameterError(
            "{candidates} and {exclude_self=true} do not apply to a query for a relation."
        )
    allowed = make_candidate_filter(model, candidates, distinct[has_relation, 1])
    excluded = _index_exclusions(pipeline, distinct[has_relation], include_known, exclude_self)
    is_complete = has_relation & has_answer
    parts = [(*np.zeros((2, 0), int), triples[:0], *np.zeros((2, 0), np.float32))]
    for mask, answer in [
        (~has_answer, lambda x: _predict_entities(pipeline, x, top_k, excluded, allowed)),
        (is_complete, lambda x: _rank_triples(pipeline, x, excluded, allowed)),
        (~has_relation, lambda x: _predict_relations(pipeline, x, top_k, include_known)),
    ]:
        if mask.any():
            query, rank, completed, scores, probabilities = answer(distinct[mask])
            probabilities = scores if probabilities is None else probabilities
            parts.append((np.flatnonzero(mask)[query], rank, completed, scores, probabilities))
    query, rank, completed, scores, probabilities = map(np.concatenate, zip(*parts, strict=True))
    # Each distinct query was answered once, so its rows are repeated for its duplicates.
    order = np.argsort(query, kind="stable")
    starts = query[order].searchsorted(np.arange(len(distinct) + 1))
    validate_result_size(int(np.diff(starts)[inverse].sum()))
    indices, rows = expand_ranges(starts[inverse], np.diff(starts)[inverse])
    rows, facts = order[rows], to_forward_triples(completed, num_relations)

    values = make_score_columns(scores, None if model.calibration is None else probabilities)
    columns: dict[str, Column] = {"query": queries.numbers[indices], "rank": rank[rows]}
    columns |= make_triple_columns(
        model, facts[rows], {name: x[rows] for name, x in values.items()}
    )
    if (include_known or is_complete.any()) and model.select_known_facts(facts[:0, 0]) is not None:
        columns["known"] = pipeline.is_known(completed)[rows]
    if allowed:
        columns["candidates"] = np.full(
            len(rows), OBSERVED if allowed.observed else "listed", object
        )
    if explain:
        cells = make_explanation_column(pipeline, completed, values.get("probability"))["because"]
        columns["because"] = [cells[row] for row in rows.tolist()]
    return Predictions(columns, queries.problems)


def _predict_entities(
    pipeline: Pipeline,
    queries: np.ndarray,
    top_k: int,
    excluded: FactIndex,
    allowed: CandidateFilter,
) -> _Results:
    top = pipeline.select_top_k(queries[:, :2], top_k, excluded, allowed)
    triples = np.column_stack([queries[top.query, :2], top.answer])
    probabilities = pipeline.compute_list_probabilities(queries[:, :2], top)
    return top.query, top.rank, triples, top.score, probabilities


def _rank_triples(
    pipeline: Pipeline, queries: np.ndarray, excluded: FactIndex, allowed: CandidateFilter
) -> _Results:
    # Rounding down cancels the half rank that an unfiltered triple loses by a tie with itself.
    ranks = pipeline.compute_ranks(queries, excluded, allowed).astype(int)
    scores = pipeline.compute_scores(queries, CandidateFilter(allowed.listed))
    probabilities = pipeline.compute_probabilities(queries, scores)
    return np.arange(len(queries)), ranks, queries, scores, probabilities


def _predict_relations(
    pipeline: Pipeline, queries: np.ndarray, top_k: int, include_known: bool
) -> _Results:
    """Orders by probability, because an embedding's scores do not compare across relations."""
    num_relations, parts = pipeline.num_relations, []

    def make_triples(rows: np.ndarray, relations: np.ndarray) -> np.ndarray:
        directed = np.column_stack([queries[rows, 0], relations, queries[rows, 2]])
        return to_forward_triples(directed, num_relations)

    batch_size = max(1, _TRIPLE_BATCH_SIZE // (2 * num_relations))
    for batch in split_into_batches(np.arange(len(queries)), batch_size):
        rows, relations = np.divmod(np.arange(len(batch) * 2 * num_relations), 2 * num_relations)
        triples = make_triples(rows := batch[rows], relations)
        # A self-loop has one direction.
        is_kept = (relations < num_relations) | (triples[:, 0] != triples[:, 2])
        if not include_known:
            is_known = is_kept & pipeline.is_known(triples)
            is_kept &= ~is_known
            if len(queries) == 1 and is_known.any():
                format_fact = ReasonFormatter(pipeline.model).format_fact
                text = "; ".join(map(format_fact, triples[is_known].tolist()))
                _log.info(f"Excluded as known facts: {text}.")
        rows, relations, triples = rows[is_kept], relations[is_kept], triples[is_kept]
        scores: np.ndarray | None
        if pipeline.has_calibrated_scores:
            scores = _rerank_relations(pipeline, rows, triples)
        elif (scores := pipeline.compute_probabilities(triples)) is None:
            scores = pipeline.compute_embedding_scores(triples).mean(1)
        parts.append(Answers(rows, relations, scores).select_top_k(top_k))
    top = Answers.concatenate(parts)
    triples = make_triples(top.query, top.answer)
    if pipeline.has_calibrated_scores:
        return top.query, top.rank, triples, top.score, convert_to_probabilities(top.score)
    return top.query, top.rank, triples, pipeline.compute_scores(triples), top.score


def _rerank_relations(pipeline: Pipeline, rows: np.ndarray, triples: np.ndarray) -> np.ndarray:
    """Scores `[n, 3]` `triples` of the sorted queries `rows`. Only the likeliest are re-ranked."""
    priors = Pipeline(pipeline.model, evidence=False).compute_probabilities(triples)
    assert priors is not None
    is_known = pipeline.is_known(triples)
    unknown = Answers(rows, np.arange(len(rows)), priors).take(~is_known)
    best = unknown.select_top_k(_MAX_RERANKED_RELATIONS).answer
    scores = np.where(is_known, np.float32(KNOWN_SCORE), np.log(np.maximum(priors, 1e-30)))
    scores[best] = pipeline.rerank_answers(triples[best])
    return scores


def _index_exclusions(
    pipeline: Pipeline, queries: np.ndarray, include_known: bool, exclude_self: bool
) -> FactIndex:
    """Indexes the answers that `[n, 3]` `queries` must not return."""
    known = None if include_known else pipeline.get_known_index(queries[:, 0])
    if known and not exclude_self:
        return known
    triples = [queries[:, [0, 1, 0]] if exclude_self else queries[:0]]
    if known:
        distinct = find_unique_rows(queries[:, :2])[0]
        rows, answers = known.get_answers(*distinct.T)
        triples.append(np.column_stack([distinct[rows], answers]))
    return FactIndex(np.concatenate(triples))
