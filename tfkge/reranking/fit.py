"""Fits the re-ranker on held-out queries, because the embedding has memorised the training facts.

The loss has three terms. A softmax orders each list. A positive-unlabelled loss makes a logit the
log-odds that the candidate is true, so that logits compare across queries. A squared difference
gives a fact the same logit from both directions.

Each member of the ensemble leaves out one fold of the queries, which it scores out of fold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfkge.backend import tf
from tfkge.data.facts import FactIndex, find_unique_rows, invert_triples
from tfkge.reranking.config import ENSEMBLE_SIZE, get_fold
from tfkge.reranking.network import (
    Schedule,
    Subset,
    Weights,
    compute_out_of_fold_logits,
    fit_members,
    merge_ensemble_weights,
)
from tfkge.reranking.query_sampling import QuerySample
from tfkge.reranking.scores import Shortlists
from tfkge.reranking.shortlist import compute_reranker_scores

_SCHEDULE = Schedule(12, (200, 2000), 64, learning_rate=0.015, decay=0.1, relation_decay=0.5)
# Attribute columns identify an entity, so with more training a network memorises the answers.
# On a sparse graph, the hold-out run's network also needs no more.
_SHORT_SCHEDULE = _SCHEDULE._replace(epochs=5, learning_rate=0.004)
# By whether many candidates are plausible. With 39, FB15k-237 loses 0.007 MRR and WN18RR nothing.
_SAMPLED_CANDIDATES, _MIN_SIZE = {False: 55, True: 111}, 0.1
# The pointwise loss is small, as the noise of its importance weights would cost MRR.
_POINTWISE_WEIGHT = 0.05
# The weights on likely candidates, where an error in the logit is one in the probability. They
# regularise a small graph's network, and shrink beyond `_FEW_ANSWERS`, where they would cost MRR.
_LIKELY_WEIGHT, _AGREEMENT_WEIGHT, _FEW_ANSWERS = 1.0, 4.0, {False: 5000, True: 2000}
_ANSWERS_PER_COLUMN = 40  # with fewer, the network is regularised more
_MAX_QUERY_WEIGHT = 100  # a heavier query would dominate its batch
_INITIAL_ANSWER_LOGIT, _MAX_LABEL_FREQUENCY = -2.0, 0.999
_CRITICAL_Z = 1.645  # of a one-sided test at 5%

# The network's output is added to a fixed combination of columns.
_SKIP = {"gap": 1.0, "candidate_log_answer_rate": 0.5, "entity_log_answer_rate": 0.5}
_FEATURE_SKIP = {"gap": 0.5, "encoder_gap": 0.5}
_ORDERED_SKIP = {"gap": 1.0, "asked_log_answer_rate": 1.0}
# These differ most between the two directions of a triple, and help only on a large graph.
_DIRECTIONAL_PARTS = ("asked_", "is_reciprocal", "_walk_")


class Reranker(NamedTuple):
    """The result of `fit_ensemble`."""

    members: list[Weights]
    arrays: Weights  # the stored form of the ensemble
    shortlists: Shortlists  # of the queries, scored out of fold


class Examples(NamedTuple):
    """The shortlists of `[n]` queries, with what is known about their candidates."""

    shortlists: Shortlists  # their scores are not read
    features: np.ndarray  # [n, size, columns]
    columns: Sequence[str]
    sample: QuerySample
    censored: FactIndex  # answers that could not have been held out, and so are not negatives
    is_large: bool = False  # enough data to learn from the columns of one direction
    is_dense: bool = True  # paths or entity features support many of a query's candidates
    is_reported: bool = True  # its out-of-fold scores give validation metrics and the calibration


def fit_ensemble(
    examples: Examples,
    num_relations: int,
    initial_weights: Sequence[Weights] = (),
    used_columns: Sequence[str] | None = None,
) -> Reranker | None:
    """Fits the re-ranker's members.

    Args:
        examples: the training data.
        num_relations: without reciprocals.
        initial_weights: the members of an earlier re-ranker, to fine-tune.
        used_columns: the only columns that get a weight. With `QUERY_COLUMNS`, the network adds an
            offset for each query to the embedding's scores, and so keeps their order.

    Returns:
        None if a member would have no shortlisted answer.
    """
    shortlists, features, columns, sample, censored, *_ = examples
    queries, triples = shortlists.queries, shortlists.to_triples()
    is_answer = sample.answers.contains(triples)
    is_candidate = (shortlists.ids >= 0) & ~censored.contains(triples)
    if not is_answer.any():
        return None
    used_columns = used_columns or columns
    keeps_order, uses_features = "score" not in used_columns, "encoder_gap" in used_columns
    terms = _ORDERED_SKIP if keeps_order or examples.is_large else _SKIP
    terms = terms | _FEATURE_SKIP if uses_features else terms
    if not (keeps_order or examples.is_large):
        used_columns = [x for x in used_columns if not any(y in x for y in _DIRECTIONAL_PARTS)]
    skip = np.array([terms.get(name, 0) for name in columns], np.float32)
    priors = features @ skip

    indices, inclusion = _sample_candidates(examples, is_answer, is_candidate)
    rows = np.arange(len(queries))[:, None].repeat(indices.shape[1], 1)
    is_answer, triples = is_answer[rows, indices], triples[rows, indices]
    # Each list ends in its first candidate as the other direction's shortlist has it.
    mirrors = invert_triples(triples[:, 0], num_relations)
    mirror_rows, has_list = shortlists.locate(mirrors[:, :2])
    is_mirror = (shortlists.ids[mirror_rows] == mirrors[:, 2:]) & has_list[:, None]
    cells = np.column_stack([rows, mirror_rows]), np.column_stack([indices, is_mirror.argmax(1)])
    inputs = features[cells] * np.isin(columns, used_columns)

    weights = np.minimum(sample.weights / sample.weights.min(), _MAX_QUERY_WEIGHT)[:, None]
    # With few answers, the network would memorise them, and the missing facts that it is to find.
    supply = np.clip(is_answer.sum() / (_ANSWERS_PER_COLUMN * len(columns)), 0.08, 1)
    folds, is_memorable, subsets = get_fold(queries[:, 0]), is_answer, []
    if supply == 1:
        is_memorable = _find_memorable_answers(examples, triples, is_answer) & uses_features
        if not examples.is_reported:  # every entity then teaches every member
            folds = np.arange(len(queries)) % ENSEMBLE_SIZE
    for fold in range(ENSEMBLE_SIZE):
        # An answer looks the same from its other end. If a member could memorise it, the member
        # that scores that end leaves it out, and the answers that remain stand for those.
        is_kept = ~(is_memorable & (get_fold(triples[..., 2]) == fold))
        if not (is_answer & is_kept)[folds != fold].any():
            return None
        counts = np.where(is_answer, ENSEMBLE_SIZE / (ENSEMBLE_SIZE - is_memorable), 1 / inclusion)
        counts *= is_kept & is_candidate[rows, indices]
        has_mirror = is_mirror.any(1) & is_kept[:, 0] & (not keeps_order)
        targets = np.zeros((*cells[0].shape, 6), np.float32)
        targets[..., 0], targets[:, -1, 1] = priors[cells], has_mirror
        targets[:, :-1, 1:4] = np.stack([is_answer, counts, counts * weights], -1)
        targets[..., 4] = min(sample.label_frequency, _MAX_LABEL_FREQUENCY)
        targets[..., 5] = min(1, _FEW_ANSWERS[examples.is_large] / is_answer.sum())
        subsets.append(Subset(np.flatnonzero(folds != fold), targets))

    if initial_weights and initial_weights[0]["first"].shape[1] != len(columns):
        initial_weights = ()  # of format version 2, or of other entity features
    needs_full_fit = not examples.is_reported or (examples.is_large and not initial_weights)
    is_short = not needs_full_fit if uses_features else initial_weights and not examples.is_dense
    schedule = _SHORT_SCHEDULE if is_short else _SCHEDULE
    rate = min(schedule.learning_rate, _SCHEDULE.learning_rate * supply**0.5)
    members = fit_members(
        inputs,
        relations := queries[:, 1] % num_relations,
        subsets,
        _compute_loss,
        num_relations,
        schedule._replace(learning_rate=rate, decay=schedule.decay * supply**-1.5),
        _INITIAL_ANSWER_LOGIT - priors[rows, indices][is_answer].mean(),
        initial_weights,
    )
    priors += compute_out_of_fold_logits(members, features, relations, folds)
    arrays = merge_ensemble_weights(members) | {"ranker_skip": skip[None]}
    scores = compute_reranker_scores(priors).numpy()
    return Reranker(members, arrays, shortlists._replace(scores=scores))


def is_significant_improvement(ranks: np.ndarray, baseline_ranks: np.ndarray) -> bool:
    """Runs a paired z-test on the reciprocals of `[2n]` ranks: `n` facts in both directions."""
    gains = (1 / ranks - 1 / baseline_ranks).reshape(2, -1).mean(0)
    return bool(gains.mean() > _CRITICAL_Z * gains.std() / len(gains) ** 0.5)


def _find_memorable_answers(
    examples: Examples, triples: np.ndarray, is_answer: np.ndarray
) -> np.ndarray:
    """Marks the `[n, m]` answers that feature columns would leak into reported scores."""
    is_memorable = is_answer & examples.is_reported
    if examples.is_large:  # its network memorises only two entities that several facts link
        pairs = find_unique_rows(triples[is_answer][:, ::2])[1]
        is_memorable[is_answer] &= np.bincount(pairs)[pairs] > 1
    return is_memorable


def _sample_candidates(
    examples: Examples, is_answer: np.ndarray, is_candidate: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Samples each list's answers, then its likeliest negatives, as most negatives teach nothing.

    This is priority sampling (Duffield, Lund and Thorup 2007).

    Returns:
        `[n, m]` indices into the lists, and their inclusion probabilities.
    """
    sizes = np.zeros(is_answer.shape, np.float32)
    for name, values in zip(examples.columns, np.moveaxis(examples.features, -1, 0), strict=True):
        if name.endswith("max_confidence"):
            sizes += values
        elif name in ("gap", "encoder_gap", "term_priority"):
            sizes += 1 / (1 + np.argsort(np.argsort(np.where(is_candidate, -values, np.inf))))
    sizes = np.where(is_answer, 1e9, (sizes + _MIN_SIZE) * is_candidate + 1e-9)
    priorities = sizes / (1 - np.random.default_rng(0).random(sizes.shape))
    order, count = np.argsort(-priorities, axis=1), _SAMPLED_CANDIDATES[examples.is_dense]
    indices, threshold = order[:, :count], order[:, count, None]
    ratios = np.take_along_axis(sizes, indices, 1) / np.take_along_axis(priorities, threshold, 1)
    return indices, np.minimum(ratios, 1)


def _compute_loss(residuals: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Computes the mean loss of lists whose last candidate is the mirror of their first."""
    priors, is_answer, counts, weights, frequency, strength = tf.unstack(targets[:, :-1], axis=-1)
    logits, mirrored = residuals[:, :-1] + priors, residuals[:, -1] + targets[:, -1, 0]
    log_counts = tf.math.log(counts * (1 - is_answer) + 1e-30)
    negatives = tf.reduce_logsumexp(logits + log_counts, 1, keepdims=True)
    listwise = counts * is_answer * tf.nn.softplus(negatives - logits)
    # A positive has the probability `frequency * sigmoid(logit)`.
    unlabelled = tf.nn.softplus(logits) - tf.nn.softplus(logits + tf.math.log1p(-frequency))
    pointwise = weights * (is_answer * tf.nn.softplus(-logits) + (1 - is_answer) * unlabelled)
    pointwise *= _POINTWISE_WEIGHT + _LIKELY_WEIGHT * strength * tf.stop_gradient(
        tf.sigmoid(logits)
    )
    likelihood = tf.stop_gradient(tf.sigmoid(1 + tf.maximum(logits[:, 0], mirrored)))
    differences = targets[:, -1, 1] * likelihood * tf.square(logits[:, 0] - mirrored)
    agreement = _AGREEMENT_WEIGHT * tf.reduce_sum(strength[:, 0] * differences)
    return (tf.reduce_sum(listwise + pointwise) + agreement) / logits.shape[0]
