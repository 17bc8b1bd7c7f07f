"""Calls the signature `shortlist` for any number of queries."""

from collections.abc import Callable

import numpy as np

from tfkge.data.facts import find_unique_rows
from tfkge.reranking.config import EMBEDDING_CANDIDATES, MASK_PENALTY
from tfkge.reranking.scores import Shortlists
from tfkge.serving.loaded_model import LoadedModel, make_query_inputs
from tfkge.serving.program import call_in_batches

_MAX_BATCH_SCORES, _MAX_BATCH_SIZE = 2**22, 16
_MAX_STORED_SHORTLISTS = 4096

# Maps `[batch, 2]` queries to a `[batch or 1, entities]` mask of their permitted candidates.
CandidateMask = Callable[[np.ndarray], np.ndarray]


def call_shortlist(
    model: LoadedModel, queries: np.ndarray, outputs: list[str], mask: CandidateMask | None = None
) -> list[np.ndarray]:
    """Returns the named `outputs` of the signature, for `[n, 2]` `queries`."""

    def make_inputs(batch: np.ndarray) -> dict[str, np.ndarray]:
        penalties = ~mask(batch) * np.float32(MASK_PENALTY) if mask else np.zeros((1, 1))
        return make_query_inputs(batch, len(model.relations)) | {"penalties": penalties}

    batch_size = int(np.clip(_MAX_BATCH_SCORES // len(model.entities), 1, _MAX_BATCH_SIZE))
    return call_in_batches(model.program, "shortlist", queries, batch_size, outputs, make_inputs)


def score_answers(model: LoadedModel, queries: np.ndarray, outputs: list[str]) -> list[np.ndarray]:
    """Re-ranks the answers of `[n, 3]` `queries`, also those that no shortlist would have.

    A candidate's features do not depend on the other candidates, so answers to one query share a
    call, and get the values that they would have on its shortlist.

    Returns:
        `[n, ...]` values of each of the signature's `outputs`; undefined for a known fact.
    """
    distinct, inverse = find_unique_rows(queries)
    groups = find_unique_rows(distinct[:, :2])[1]
    columns = (np.arange(len(groups)) - groups.searchsorted(groups)) % EMBEDDING_CANDIDATES
    rows = np.cumsum(columns == 0) - 1
    calls = distinct[columns == 0][:, [0, 1, *[2] * EMBEDDING_CANDIDATES]]
    calls[rows, 2 + columns] = distinct[:, 2]

    def compute_mask(batch: np.ndarray) -> np.ndarray:
        mask = np.zeros((len(batch), len(model.entities)), bool)
        np.put_along_axis(mask, batch[:, 2:], True, axis=1)
        return mask

    parts = []
    for start in range(0, len(calls), _MAX_STORED_SHORTLISTS):
        stop = start + _MAX_STORED_SHORTLISTS
        ids, *values = call_shortlist(model, calls[start:stop], ["ids", *outputs], compute_mask)
        batch = slice(*rows.searchsorted([start, stop]))
        indices = (ids[rows[batch] - start] == distinct[batch, 2:]).argmax(1)
        parts.append([x[rows[batch] - start, indices] for x in values])
    return [np.concatenate(x)[inverse] for x in zip(*parts, strict=True)]


def compute_shortlists(
    model: LoadedModel,
    queries: np.ndarray,
    mask: CandidateMask | None = None,
    out_of_fold: bool = False,
    cache: Shortlists | None = None,
) -> Shortlists:
    """Computes the shortlists of `[n, 2]` `queries`, once for each distinct query.

    Args:
        model: has a re-ranker.
        queries: (entity, relation) ids.
        mask: restricts the candidates.
        out_of_fold: use only the member that was not fitted on each query, as validation must.
        cache: shortlists that were computed with the same arguments.
    """
    distinct, parts = find_unique_rows(queries)[0], []
    if cache:
        is_cached = cache.locate(distinct)[1]
        distinct, parts = distinct[~is_cached], [cache.select(distinct[is_cached])]
    if len(distinct) or not parts:
        outputs = ["ids", "unfitted_scores" if out_of_fold else "scores", "best"]
        parts.append(Shortlists(distinct, *call_shortlist(model, distinct, outputs, mask)))
    return Shortlists(*map(np.concatenate, zip(*parts, strict=True))).select(queries)
