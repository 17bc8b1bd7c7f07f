"""The inference engine: retrieval, re-ranking and calibration, on ids.

`predict`, `discover`, `evaluate`, `audit` and calibration all use it. A query is (entity, relation
or its reciprocal), with or without an answer.
"""

import functools

import numpy as np

from tfkge.data.facts import FactIndex, find_unique_rows, to_forward_triples
from tfkge.inference.candidate_filter import NO_FILTER, CandidateFilter
from tfkge.reranking.config import KNOWN_SCORE, SHORTLIST_SIZE
from tfkge.reranking.scores import RerankedBackend, Shortlists, convert_to_probabilities
from tfkge.retrieval import tiles
from tfkge.retrieval.backend import ScoringBackend
from tfkge.retrieval.ranking import compute_filtered_ranks
from tfkge.retrieval.tiles import parallel_map, split_into_batches, validate_finite
from tfkge.retrieval.top_k import Answers, BruteForceRetriever, Retriever, validate_result_size
from tfkge.serving.loaded_model import LoadedModel
from tfkge.serving.program import call_in_batches
from tfkge.serving.reranking import compute_shortlists, score_answers
from tfkge.utils.errors import ParameterError

_SCORING_BATCH_SIZE, _EVIDENCE_BATCH_SIZE = 1024, 64
_SHORTLIST_MISS_RATE = 0.3  # of held-out answers, on the benchmarks


class Pipeline:
    """Answers queries with a model.

    Args:
        model: a run or an export.
        evidence: False for the embedding alone.
        out_of_fold: re-rank by the member that was not fitted on each query, as validation must.
        cached_shortlists: unfiltered shortlists that need not be computed again.
    """

    def __init__(
        self,
        model: LoadedModel,
        evidence: bool = True,
        out_of_fold: bool = False,
        cached_shortlists: Shortlists | None = None,
    ) -> None:
        self.model, self._evidence, self._out_of_fold = model, evidence, out_of_fold
        self.num_entities, self.num_relations = len(model.entities), len(model.relations)
        self._cached_shortlists = cached_shortlists

    @property
    def reranks(self) -> bool:
        """Whether the re-ranker orders the answers."""
        return self._evidence and self.model.description["reranks"]

    @property
    def has_calibrated_scores(self) -> bool:
        """Whether a re-ranked score is `EVEN_ODDS_SCORE` plus the log-odds of the answer."""
        return self.reranks and "curve_slopes" in (self.model.calibration or ())

    @property
    def uses_calibration_network(self) -> bool:
        """Whether probabilities come from the second network of format version 2."""
        is_format_2 = self._evidence and not self.model.is_monotonic
        return is_format_2 and self._embedding_signature != "score_triples"

    def select_top_k(
        self,
        queries: np.ndarray,
        k: int,
        excluded: FactIndex | None,
        allowed: CandidateFilter = NO_FILTER,
    ) -> Answers:
        """Selects the top `k` answers to each of `[n, 2]` `queries`, without those `excluded`."""
        pool = (
            allowed.observed.observed(queries[:, 1])
            if allowed.observed
            else self.get_candidate_ids(allowed)
        )
        k = min(k, len(pool))
        validate_result_size(len(queries) * k)
        ids, scores = Answers.concatenate([]).to_padded(len(queries), k)

        def search_shortlists(rows: np.ndarray) -> None:
            answers = self._list_reranked(self.get_shortlists(queries[rows], allowed), allowed)
            answers = _exclude_answers(answers, queries[rows], excluded)
            ids[rows], scores[rows] = answers.select_top_k(k).to_padded(len(rows), k)

        if self.reranks and k <= SHORTLIST_SIZE:
            parallel_map(search_shortlists, _split_rows(np.arange(len(queries))))
        rows = np.flatnonzero((ids < 0).any(1))
        retriever = self.make_retriever(len(rows), pool, excluded, allowed)
        ids[rows], scores[rows] = retriever.search(queries[rows], k)
        return Answers.from_padded(ids, scores)

    def make_retriever(
        self,
        query_count: int,
        pool: np.ndarray,
        excluded: FactIndex | None,
        allowed: CandidateFilter,
    ) -> Retriever:
        """Makes the retriever that searches `pool` for the queries that no shortlist answers."""
        backend = self._make_backend(query_count * len(pool), allowed)
        return BruteForceRetriever(backend, pool, excluded)

    def compute_ranks(
        self,
        queries: np.ndarray,
        known: FactIndex,
        allowed: CandidateFilter = NO_FILTER,
        sample: np.ndarray | None = None,
    ) -> np.ndarray:
        """Computes the filtered ranks of `[n, 3]` `queries`. A `sample` restricts no shortlist."""
        pool = allowed.listed if sample is None else sample
        score_count = len(queries) * (self.num_entities if pool is None else len(pool))
        if not self.reranks or sample is not None:
            entities = None if sample is None else np.union1d(sample, queries[:, 2])
            backend = self._make_backend(score_count, allowed, entities)
            return compute_filtered_ranks(backend, queries, known, pool)

        embedding = self.model.backend(score_count * _SHORTLIST_MISS_RATE)
        distinct, inverse = find_unique_rows(queries[:, :2])
        order, ranks = np.argsort(inverse), np.empty(len(queries))
        starts = inverse[order].searchsorted(np.arange(len(distinct) + 1))

        def rank_batch(batch: np.ndarray) -> None:
            """Ranks the shortlisted answers from the shortlist, and the others by a full scan."""
            rows = order[starts[batch[0]] : starts[batch[-1] + 1]]
            shortlists = self.get_shortlists(distinct[batch], allowed)
            answers, indices = self._list_reranked(shortlists, allowed), inverse[rows] - batch[0]
            keys, targets = answers.query << 32 | answers.answer, indices << 32 | queries[rows, 2]
            is_hit = np.isin(targets, keys)
            scores = answers.score[keys.searchsorted(targets[is_hit])]
            competitors = _exclude_answers(answers, distinct[batch], known)
            ranks[rows[is_hit]] = 1 + competitors.count_higher(indices[is_hit], scores)
            backend = RerankedBackend(embedding, self.model.known_index, shortlists.select)
            rows = rows[~is_hit]
            ranks[rows] = compute_filtered_ranks(
                allowed.mask_backend(backend), queries[rows], known, pool
            )

        parallel_map(rank_batch, _split_rows(np.arange(len(distinct))))
        return ranks

    def compute_scores(
        self, queries: np.ndarray, allowed: CandidateFilter = NO_FILTER
    ) -> np.ndarray:
        """Computes the `[n]` scores that `select_top_k` would give `[n, 3]` `queries`."""
        if not self.reranks:
            return validate_finite(
                self._call_directed(self._embedding_signature, queries, "scores")
            )
        backend, scores = self._make_backend(0, allowed), np.zeros(len(queries), np.float32)

        def score_batch(rows: np.ndarray) -> None:
            ids, columns = np.unique(queries[rows, 2], return_inverse=True)
            scores[rows] = backend.encode(queries[rows, :2])(ids)[np.arange(len(rows)), columns]

        parallel_map(score_batch, _split_rows(np.lexsort(queries[:, :2].T)))
        return scores

    def get_shortlists(
        self, queries: np.ndarray, allowed: CandidateFilter = NO_FILTER
    ) -> Shortlists:
        """Computes the re-ranked candidates of `[n, 2]` `queries`."""

        def compute_mask(batch: np.ndarray) -> np.ndarray:
            if allowed.observed:
                return allowed.observed.encode(batch)(self.get_candidate_ids()) > 0
            return np.isin(self.get_candidate_ids(), self.get_candidate_ids(allowed))[None]

        mask, cache = (compute_mask, None) if allowed else (None, self._cached_shortlists)
        return compute_shortlists(self.model, queries, mask, self._out_of_fold, cache)

    def compute_embedding_scores(self, facts: np.ndarray) -> np.ndarray:
        """Computes the `[n, 2]` scores of `[n, 3]` `facts`, as tail and as head queries."""
        return validate_finite(self._call(self._embedding_signature, facts, "scores"))

    def rerank_answers(self, queries: np.ndarray) -> np.ndarray:
        """Computes the re-ranker's `[n]` scores of `[n, 3]` unknown triples, shortlisted or not."""
        if not len(queries):
            return np.zeros(0, np.float32)
        output = "unfitted_scores" if self._out_of_fold else "scores"
        return validate_finite(score_answers(self.model, queries, [output])[0])

    def compute_probabilities(
        self, queries: np.ndarray, scores: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Computes `[n]` probabilities of `[n, 3]` `queries`; None if there is no calibration.

        Args:
            queries: (entity, relation, answer) ids.
            scores: their final scores, if at hand. Shortlisted answers then need no second search.
        """
        if (calibration := self.model.calibration) is None:
            return None
        probabilities, rows = np.ones(len(queries), np.float32), np.arange(len(queries))
        if calibration.get("known_is_certain"):
            rows = rows[~self.is_known(queries)]
        if self.has_calibrated_scores:
            scores = np.zeros(len(rows), np.float32) if scores is None else scores[rows]
            scores[scores <= 0] = self.rerank_answers(queries[rows[scores <= 0]])
            probabilities[rows] = convert_to_probabilities(scores)
        else:
            is_network = self.uses_calibration_network
            signature = "score_triples" if is_network else self._embedding_signature
            probabilities[rows] = self._call_directed(signature, queries[rows], "probabilities")
        return probabilities

    def compute_list_probabilities(self, queries: np.ndarray, top: Answers) -> np.ndarray | None:
        """Computes the probabilities of the `top` answers that `select_top_k` gave `queries`."""
        triples = np.column_stack([queries[top.query], top.answer])
        if self.has_calibrated_scores:
            # An answer beyond the shortlist continues from the shortlist's lowest score.
            lowest, is_listed = np.full(len(queries), KNOWN_SCORE, np.float32), top.score > 0
            np.minimum.at(lowest, top.query[is_listed], top.score[is_listed])
            return convert_to_probabilities(top.score + ~is_listed * lowest[top.query])
        probabilities = self.compute_probabilities(triples)
        if probabilities is None or not self.model.is_monotonic:
            return probabilities
        # The embedding orders by one direction, and its probability reads both.
        width = top.rank.max(initial=0)
        _, table = top._replace(score=probabilities).to_padded(len(queries), width)
        return np.minimum.accumulate(table, axis=1)[top.query, top.rank - 1]

    def is_known(self, queries: np.ndarray) -> np.ndarray:
        """Tests whether each of `[n, 3]` `queries` is a fact that the model carries."""
        index = self.get_known_index(queries[:, 0])
        return np.zeros(len(queries), bool) if index is None else index.contains(queries)

    def get_known_index(self, entities: np.ndarray) -> FactIndex | None:
        """Returns an index that has at least the known facts of `entities`."""
        if self.reranks or (facts := self.model.select_known_facts(entities)) is None:
            return self.model.known_index
        return FactIndex.from_triples(facts, self.num_relations, entities)

    def validate_explainable(self) -> None:
        """Raises a `UserError` if answers cannot be explained."""
        if not self._evidence:
            raise ParameterError("{explain=true} needs the evidence, so omit {evidence=false}.")
        if {"explain", "explain_answers"}.isdisjoint(self.model.program.signatures):
            raise ParameterError(
                "{explain=true} needs a model with evidence. Train it with {evidence=true}, and "
                "export it with {include_facts=true}."
            )

    def get_candidate_ids(self, allowed: CandidateFilter = NO_FILTER) -> np.ndarray:
        """Returns the ids that `allowed` lists, or all."""
        listed = allowed.listed
        return _list_all_ids(self.num_entities) if listed is None else listed

    @functools.cached_property
    def _embedding_signature(self) -> str:
        """Without a re-ranker, `score_triples` is already the embedding alone."""
        is_separate = "score_embedding" in self.model.program.signatures
        return "score_embedding" if is_separate else "score_triples"

    def _make_backend(
        self, score_count: float, allowed: CandidateFilter, entities: np.ndarray | None = None
    ) -> ScoringBackend:
        backend = self.model.backend(score_count, entities)
        if self.reranks:
            get_shortlists = functools.partial(self.get_shortlists, allowed=allowed)
            backend = RerankedBackend(backend, self.model.known_index, get_shortlists)
        return allowed.mask_backend(backend)

    def _list_reranked(self, shortlists: Shortlists, allowed: CandidateFilter) -> Answers:
        answers = shortlists.to_answers(self.model.known_index)
        return answers.take(allowed.contains(shortlists.queries[answers.query, 1], answers.answer))

    def _call(self, signature: str, facts: np.ndarray, output: str) -> np.ndarray:
        is_embedding = signature == self._embedding_signature
        batch_size = _SCORING_BATCH_SIZE if is_embedding else _EVIDENCE_BATCH_SIZE
        return call_in_batches(self.model.program, signature, facts, batch_size, [output])[0]

    def _call_directed(self, signature: str, queries: np.ndarray, output: str) -> np.ndarray:
        """Selects, from the `[n, 2]` `output`, the column of each query's direction."""
        if not len(queries):
            return np.zeros(0, np.float32)
        values = self._call(signature, to_forward_triples(queries, self.num_relations), output)
        return values[np.arange(len(queries)), queries[:, 1] // self.num_relations]


@functools.lru_cache(1)
def _list_all_ids(count: int) -> np.ndarray:
    """Is cached, because listing ten million ids takes longer than an approximate search."""
    ids = np.arange(count, dtype=np.int32)
    ids.setflags(write=False)
    return ids


def _split_rows(rows: np.ndarray) -> list[np.ndarray]:
    return split_into_batches(rows, tiles.QUERIES_PER_TILE)


def _exclude_answers(answers: Answers, queries: np.ndarray, excluded: FactIndex | None) -> Answers:
    if excluded is None:
        return answers
    triples = np.column_stack([queries[answers.query], answers.answer])
    return answers.take(~excluded.contains(triples))
