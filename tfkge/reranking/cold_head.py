"""A logistic regression that scores the queries of an entity that has features and no facts.

The network is fitted almost only to entities with facts, which lack few answers. An entity without
any lacks all of them, and has other columns to go by, so it needs its own weights and calibration.

| Array | Holds |
|---|---|
| `ranker_cold` | For each direction, the weights of the columns and then of the network's logit |
| `ranker_cold_bias` | For each relation and reciprocal, the intercept, and 1 if it is fitted |
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfkge.reranking.config import get_fold
from tfkge.reranking.network import Weights, compute_out_of_fold_logits
from tfkge.reranking.platt_scaling import fit_logistic_regression

_MIN_ANSWERS = 10  # of a direction
# The precisions of the Gaussian priors on the weight of a standardised column and of a logit, and
# on the offsets: the intercept, a relation's and a query's.
_COLUMN_PRECISION, _LOGIT_PRECISION, _OFFSET_PRECISIONS = 15.0, 5.0, (0.01, 0.5, 0.01)
_STD_EPSILON = 0.05
_MIN_SLOPE = 0.1  # so that calibration keeps the order of a list


class ColdExamples(NamedTuple):
    """The shortlists of `[n]` queries of entities whose facts were all held out."""

    queries: np.ndarray  # [n, 2]
    features: np.ndarray  # float16 [n, size, columns]
    labels: np.ndarray  # int8 [n, size]: 1 for an answer, 0 for another entity, -1 for padding


def fit_cold_head(
    examples: ColdExamples,
    names: Sequence[str],
    members: list[Weights],
    skip: np.ndarray,
    num_relations: int,
) -> Weights:
    """Fits the two arrays.

    Args:
        examples: the training data.
        names: of its columns.
        members: the re-ranker's networks. Each query is scored by the one that left out its fold.
        skip: `[columns]` weights of the term that is added to a network's output.
        num_relations: without reciprocals.
    """
    queries, labels = examples.queries, examples.labels
    features = examples.features.astype(np.float32)
    relations, folds = queries[:, 1] % num_relations, get_fold(queries[:, 0])
    logits = features @ skip + compute_out_of_fold_logits(members, features, relations, folds)
    # The examples are from a hold-out run, whose scores have another level. Its gaps do not.
    is_used = np.array([not name.endswith("score") for name in names])
    features = features * is_used
    kernel = np.zeros((2, len(skip) + 1), np.float32)
    biases = np.zeros((2, num_relations, 2), np.float32)
    for direction in range(2):
        rows, columns = np.nonzero((queries[:, 1:] // num_relations == direction) & (labels >= 0))
        if (is_answer := labels[rows, columns] > 0).sum() < _MIN_ANSWERS or is_answer.all():
            continue
        inputs = np.column_stack([features[rows, columns], logits[rows, columns]])
        mean, std = inputs[is_answer].mean(0), inputs.std(0) + _STD_EPSILON
        std[-1] = 1
        inputs, relations = (inputs - mean) / std, queries[rows, 1] % num_relations
        groups = [(0 * rows, 1), (relations, num_relations), (rows, len(queries))]
        # An offset for each query absorbs how many answers it has, so the columns learn to rank.
        # Its answers are correlated, so each counts for less.
        example_weights = np.maximum((labels > 0).sum(1), 1)[rows] ** -0.5
        weights = _fit_with_offsets(inputs, is_answer, groups, example_weights)[: len(std)]
        # A new query has no such offset, so the columns that are constant in a list estimate it.
        is_constant = ~np.diff(inputs, axis=0)[np.diff(rows) == 0].any(0)
        basis = np.column_stack([np.eye(len(std))[:, is_constant], weights])
        fitted = _fit_with_offsets(inputs @ basis, is_answer, groups[:2], min_slope=_MIN_SLOPE)
        weights, intercept, offsets = np.split(fitted, [basis.shape[1], basis.shape[1] + 1])
        kernel[direction] = basis @ weights / std
        biases[direction, :, 0] = intercept + offsets - kernel[direction] @ mean
        biases[direction, :, 1] = 1
    return {"ranker_cold": kernel, "ranker_cold_bias": biases.reshape(-1, 2)}


def _fit_with_offsets(
    inputs: np.ndarray,
    labels: np.ndarray,
    groups: Sequence[tuple[np.ndarray, int]],
    weights: np.ndarray | float = 1.0,
    min_slope: float = 0.0,
) -> np.ndarray:
    """Fits the weights of `[n, m]` `inputs`, of which the last is a logit, and then the offsets.

    Each of `groups` has the `[n]` index of each example's offset, and the number of those offsets.
    """
    from scipy import sparse

    indicators = [sparse.eye_array(count, format="csr")[indices] for indices, count in groups]
    design = sparse.hstack([inputs, *indicators], "csr")
    sizes = [inputs.shape[1] - 1, 1, *(count for _, count in groups)]
    precisions = _COLUMN_PRECISION, _LOGIT_PRECISION, *_OFFSET_PRECISIONS
    precision = np.repeat(precisions[: len(sizes)], sizes)
    is_logit = np.arange(len(precision)) == sizes[0]
    scale = ((labels * weights) @ design.power(2) / 4 + precision) ** -0.5
    minimum = np.where(is_logit, min_slope, -np.inf)
    return fit_logistic_regression(
        design, labels, 1.0 * is_logit, precision, scale, minimum, weights
    )
