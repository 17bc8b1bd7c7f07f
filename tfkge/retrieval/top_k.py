"""Top-k retrieval. Every list is ordered by descending score, and ties by ascending id."""

import dataclasses
from typing import NamedTuple, Protocol, Self

import numpy as np

from tfkge.data.facts import FactIndex, find_unique_rows
from tfkge.retrieval import tiles
from tfkge.retrieval.backend import ScoringBackend
from tfkge.retrieval.tiles import (
    MASKED_SCORE,
    SparseEntries,
    compare_rows,
    parallel_map,
    split_into_batches,
)
from tfkge.utils.errors import Message
from tfkge.utils.limits import validate_memory

_BYTES_PER_ROW = 200  # of a result table, at its peak
_MAX_UNCHECKED_ROWS = 1_000_000


class Retriever(Protocol):
    """A source of candidate answers, such as a brute-force search or an approximate index."""

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Retrieves the top `k` candidates of `[n, 2]` (entity, relation) queries.

        Returns:
            `[n, k]` int32 ids and float32 scores, best first. A row with fewer than `k`
            candidates ends in ids of -1.
        """


@dataclasses.dataclass(frozen=True)
class BruteForceRetriever:
    """An exact `Retriever` that scores every candidate.

    Attributes:
        backend: gives the scores.
        candidates: sorted, distinct entity ids.
        excluded: the answers that each query must not return.
    """

    backend: ScoringBackend
    candidates: np.ndarray
    excluded: FactIndex | None = None

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Implements `Retriever.search`. A repeated query is scored once."""
        distinct, inverse = find_unique_rows(queries)
        answers = compute_top_k(self.backend, distinct, k, self.candidates, self.excluded)
        ids, scores = answers.to_padded(len(distinct), k)
        return ids[inverse], scores[inverse]


class Answers(NamedTuple):
    """`[n]` scored answers to a batch of queries, in coordinate format."""

    query: np.ndarray  # int64 indices into the batch
    answer: np.ndarray
    score: np.ndarray

    @classmethod
    def concatenate(cls, parts: "list[Answers]") -> Self:
        """Concatenates any number of `parts`."""
        empty = cls(np.zeros(0, int), np.zeros(0, np.int32), np.zeros(0, np.float32))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @classmethod
    def from_padded(cls, ids: np.ndarray, scores: np.ndarray) -> Self:
        """Converts `[batch, k]` ids and scores, and drops the ids of -1."""
        return cls(np.nonzero(ids >= 0)[0], ids[ids >= 0], scores[ids >= 0])

    def to_padded(self, batch_size: int, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Converts the result of `best(k)` to the format of `Retriever.search`."""
        ids, scores = np.full((batch_size, k), -1, np.int32), np.full((batch_size, k), MASKED_SCORE)
        cells = self.query, self.rank - 1
        ids[cells], scores[cells] = self.answer, self.score
        return ids, scores

    @property
    def rank(self) -> np.ndarray:
        """The 1-based position within each query, if the answers are sorted by query."""
        return 1 + np.arange(len(self.query)) - self.query.searchsorted(self.query)

    def take(self, rows: np.ndarray) -> "Answers":
        """Selects `rows`, given as indices or as a mask."""
        return Answers(*(column[rows] for column in self))

    def select_top_k(self, k: int, overall: bool = False) -> "Answers":
        """Selects the top `k` of each query, or with `overall` of all. The sort is stable."""
        if overall:
            return self.take(np.lexsort([self.query, _make_sort_keys(0, self.score)])[:k])
        ordered = self.take(np.argsort(_make_sort_keys(self.query, self.score), kind="stable"))
        return ordered.take(ordered.rank <= k)

    def count_higher(self, query: np.ndarray | int, scores: np.ndarray) -> np.ndarray:
        """Counts the answers to each `query` index that beat `[m]` `scores`. A tie counts 0.5."""
        keys = np.sort(_make_sort_keys(self.query, self.score))
        targets, starts = (_make_sort_keys(query, x) for x in (scores, np.array([np.inf])))
        midpoints = (keys.searchsorted(targets) + keys.searchsorted(targets, "right")) / 2
        return midpoints - keys.searchsorted(starts)


def compute_top_k(
    backend: ScoringBackend,
    queries: np.ndarray,
    k: int,
    candidates: np.ndarray,
    excluded: FactIndex | None,
    overall: bool = False,
) -> Answers:
    """Computes the top `k` candidates of each query, tile by tile.

    Args:
        backend: gives the scores. A candidate that scores `MASKED_SCORE` is skipped.
        queries: `[n, 2]` (entity, relation) ids.
        k: the maximum length of a list.
        candidates: sorted, distinct entity ids.
        excluded: the answers to skip.
        overall: return one list of `k` for all the queries.

    Returns:
        The answers, sorted by query unless `overall`, and then best first.
    """
    k = min(k, len(candidates) * (len(queries) if overall else 1))
    validate_result_size(k * (1 if overall else len(queries)))

    def search_batch(rows: np.ndarray) -> Answers:
        answers = _scan_tiles(backend, queries[rows], k, candidates, excluded, overall)
        return answers._replace(query=rows[answers.query])

    batches = split_into_batches(np.arange(len(queries) if k else 0), tiles.QUERIES_PER_TILE)
    answers = Answers.concatenate(parallel_map(search_batch, batches))
    return answers.select_top_k(k, overall) if overall else answers


def validate_result_size(row_count: int) -> None:
    """Raises a `UserError` if a result of `row_count` rows cannot fit in memory."""
    if row_count > _MAX_UNCHECKED_ROWS:
        validate_memory(
            row_count * _BYTES_PER_ROW, f"A result of {row_count:,} rows", Message("Lower {top_k}.")
        )


def _make_sort_keys(query: np.ndarray | int, scores: np.ndarray) -> np.ndarray:
    """Makes int64 keys that sort by query, and then by descending score."""
    # A float's bits sort as an integer's do, once those of a negative float are flipped.
    bits = (0 - scores).astype(np.float32, copy=False).view(np.int32)
    return (np.asarray(query, np.int64) << 32) + (bits ^ (bits >> 31 & 0x7FFFFFFF))


def _scan_tiles(
    backend: ScoringBackend,
    batch: np.ndarray,
    k: int,
    candidates: np.ndarray,
    excluded: FactIndex | None,
    overall: bool,
) -> Answers:
    """Keeps and sorts only the few scores that reach the k-th best so far."""
    score_tile, entries = backend.encode(batch), SparseEntries.from_answers(batch, excluded)
    list_count = 1 if overall else len(batch)
    thresholds = np.full((list_count, 1), np.nextafter(MASKED_SCORE, 0))
    parts, pending_count = [], 0
    for index, ids in enumerate(split_into_batches(candidates, backend.tile_width)):
        tile, (masked, _) = score_tile(ids), entries.locate(ids)
        if index == 0 and k < tile.size // list_count:
            allowed = tile.copy()
            allowed[masked] = MASKED_SCORE
            kth_scores = np.partition(allowed.reshape(list_count, -1), -k)[:, -k, None]
            thresholds = np.maximum(thresholds, kth_scores)
        is_kept = compare_rows(np.greater_equal, tile, thresholds)
        is_kept[masked] = False
        rows, columns = np.divmod(np.flatnonzero(is_kept), len(ids))
        parts.append(Answers(rows, ids[columns], tile[rows, columns]))
        if (pending_count := pending_count + len(rows)) > 2 * k * list_count:
            parts, pending_count = [top := Answers.concatenate(parts).select_top_k(k, overall)], 0
            if overall:
                thresholds[:] = top.score[-1]
            else:
                last = top.take(top.rank == k)
                thresholds[last.query, 0] = np.nextafter(last.score, np.inf)
    return Answers.concatenate(parts).select_top_k(k, overall)
