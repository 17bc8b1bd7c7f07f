"""Calibration: increasing curves from scores to probabilities.

Validation is a known fraction of the held-out facts, and any other triple may be in test, so this
is positive-unlabelled learning (Elkan and Noto 2008). The fit gives the probability that a triple
is a held-out fact. The odds that an unrecorded triple is true are proportional to the fraction of
facts that is missing, so one offset converts it to any assumed incompleteness.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, add_reciprocals, to_forward_triples
from tfkge.data.splitting import find_censored_triples
from tfkge.reranking.config import EVEN_ODDS_SCORE
from tfkge.reranking.platt_scaling import fit_platt_scaling
from tfkge.reranking.query_sampling import QuerySample
from tfkge.reranking.scores import convert_to_probabilities
from tfkge.reranking.shortlist import split_at_knots
from tfkge.retrieval.top_k import Answers

Scorer = Callable[[np.ndarray], np.ndarray]  # of `[n, 3]` triples

_MAX_NEGATIVES = 60_000
_FULLY_SAMPLED_RANKS = 4  # a lower negative is kept with a probability of this over its rank

_ASSUMPTIONS = {
    "missing": "A probability is the chance that a suggestion is true, assuming that the graph "
    "lacks {:.3g}% of the true facts. A recorded fact has 1.",
    "in_graph": "A probability is the chance that a fact is true, recorded or not, assuming that "
    "the graph lacks {:.3g}% of the true facts.",
    "held_out": "A probability is the chance that a suggestion is among the {:.3g}% of the facts "
    "that were held out from training. A training fact has 1.",
}


class _Examples(NamedTuple):
    """`[n]` weighted queries with an answer."""

    triples: np.ndarray  # [n, 3]
    labels: np.ndarray  # whether it is a validation fact
    weights: np.ndarray
    label_frequencies: np.ndarray  # the probability that it is labelled, if it is true

    def take(self, rows: np.ndarray) -> "_Examples":
        return _Examples(*(column[rows] for column in self))

    def extend(self, *others: "_Examples") -> "_Examples":
        return _Examples(*map(np.concatenate, zip(self, *others, strict=True)))


def fit_calibration(
    graph: Graph,
    sample: QuerySample,
    suggestions: Answers,
    score_embedding: Scorer,
    score_reranker: Scorer | None,
    missing_fraction: float,
) -> dict[str, Any] | None:
    """Fits the curves of the embedding's score, and those of the re-ranker's.

    Args:
        graph: only its training and validation splits are read.
        sample: validation queries and others.
        suggestions: their best answers outside the training facts, sorted. A re-ranker's scores
            are out of fold.
        score_embedding: maps facts to the embedding's `[n, 2]` scores in both directions.
        score_reranker: maps queries with their answers to the re-ranker's `[n]` scores.
        missing_fraction: the assumed fraction of the true facts that `graph` lacks.

    Returns:
        The content of `calibration.json`, or None if no candidate triple is a negative.
    """
    random, num_relations = np.random.default_rng(0), len(graph.relations)
    held_out_count = len(graph.valid) / (frequency := sample.label_frequency)
    train_count = np.isin(graph.train[:, 1], graph.valid[:, 1]).sum()
    held_out_fraction = held_out_count / (held_out_count + train_count)
    odds_ratio = missing_fraction / held_out_fraction
    excluded = np.concatenate([graph.train, find_censored_triples(graph)])
    excluded_index = FactIndex.from_triples(excluded, num_relations)

    def make_examples(rows: np.ndarray, answers: np.ndarray, factors: Any) -> _Examples:
        triples = np.column_stack([sample.queries[rows], answers]).astype(np.int32)
        weights = sample.weights[rows] * factors * ~excluded_index.contains(triples)
        labels = sample.answers.contains(triples)
        return _Examples(triples, labels, weights, np.full(len(rows), frequency))

    listed = make_examples(suggestions.query, suggestions.answer, 1.0)
    listed_index = FactIndex(listed.triples)
    keep_rates = np.minimum(1, _FULLY_SAMPLED_RANKS / suggestions.rank)
    keep_rates *= min(1, _MAX_NEGATIVES / max(keep_rates.sum(), 1))
    keep_rates[listed.labels] = 1
    if score_reranker:
        keep_rates = np.maximum(keep_rates, 4 * convert_to_probabilities(suggestions.score))
    is_kept = (random.random(len(keep_rates)) < keep_rates) & (listed.weights > 0)
    listed = listed._replace(weights=listed.weights / np.minimum(keep_rates, 1)).take(is_kept)

    # Every other answer is a positive, or is represented by the random ones.
    positives = make_examples(*sample.answers.get_answers(*sample.queries.T), 1.0)
    count = 1 + _MAX_NEGATIVES // 4 // len(sample.queries)
    rows = np.arange(len(sample.queries)).repeat(count)
    ids = random.integers(len(graph.entities), size=len(rows))
    negatives = make_examples(rows, ids, len(graph.entities) / count)
    unlisted = positives.extend(negatives.take(~negatives.labels & (negatives.weights > 0)))
    unlisted = unlisted.take(~listed_index.contains(unlisted.triples))
    false = add_reciprocals(graph.valid_negatives, num_relations)
    verified = _Examples(false, np.zeros(len(false), bool), *np.ones((2, len(false))))
    examples = listed.extend(unlisted, verified)
    if examples.labels.all():
        return None

    def fit_embedding_curves(examples: _Examples) -> dict[str, np.ndarray]:
        triples, labels, weights, frequencies = examples
        scores = score_embedding(to_forward_triples(triples, num_relations))
        relations = triples[:, 1] % num_relations
        slopes, intercepts = fit_platt_scaling(
            scores, labels, relations, num_relations, weights, frequencies
        )
        # A reciprocal has the same curve, with the two scores swapped.
        return {
            "slopes": np.vstack([slopes, slopes[:, ::-1]]),
            "intercepts": np.tile(intercepts, 2),
        }

    held_out = fit_embedding_curves(examples)
    if score_reranker:
        scores = np.append(suggestions.score[is_kept], score_reranker(false))
        triples, labels, weights, frequencies = listed.extend(verified)
        terms = split_at_knots(np.float32(scores - EVEN_ODDS_SCORE)).numpy()
        relations = triples[:, 1] % num_relations
        slopes, intercepts = fit_platt_scaling(
            terms, labels, relations, num_relations, weights, frequencies, are_logits=True
        )
        held_out |= {"curve_slopes": np.tile(slopes, (2, 1))}
        held_out |= {"curve_intercepts": np.tile(intercepts, 2)}

    facts = random.choice(graph.train, max(500, examples.labels.sum() // 2))
    facts = add_reciprocals(facts, num_relations)
    ones = np.ones(len(facts))
    recorded = _Examples(facts, ones > 0, ones * 2 * len(graph.train) / len(facts), ones)
    weights = examples.weights * np.where(examples.labels, odds_ratio / frequency, 1)
    unrecorded = examples._replace(weights=weights, label_frequencies=np.ones(len(weights)))
    curves = {
        "held_out": held_out,
        "missing": {
            name: values + math.log(odds_ratio) * name.endswith("intercepts")
            for name, values in held_out.items()
        },
        "in_graph": fit_embedding_curves(unrecorded.extend(recorded)),
    }
    return {"known_is_certain": True} | {
        key: {name: values.tolist() for name, values in arrays.items()}
        | {
            "assumption": _ASSUMPTIONS[key].format(
                100 * (held_out_fraction if key == "held_out" else missing_fraction)
            ),
            "is_monotonic": True,
        }
        for key, arrays in curves.items()
    }
