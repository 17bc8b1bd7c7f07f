"""Error detection: finds the recorded facts that are most likely to be false.

A model fits the errors that it was trained on, so each fact is scored out of fold, by a model of
the other folds. A discriminator learns to separate recorded facts from corruptions of the same
types, and a recorded fact that resembles a corruption is in doubt. A first one reads the
embedding's scores. For the facts that it doubts most, a second one reads the re-ranker's features
and score.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfkge.backend import tf
from tfkge.data import Graph
from tfkge.data.facts import (
    FactIndex,
    add_reciprocals,
    invert_triples,
    isin_rows,
    to_forward_triples,
)
from tfkge.data.splitting import compute_mirror_groups
from tfkge.evaluation.baselines import Popularity
from tfkge.inference.columns import make_explanation_column, make_label_columns, make_triple_columns
from tfkge.inference.pipeline import CandidateFilter, Pipeline
from tfkge.reranking.entity_features import list_ranker_columns
from tfkge.reranking.evidence import Evidence
from tfkge.reranking.network import Schedule, Subset, compute_member_logits, fit_members
from tfkge.reranking.platt_scaling import sigmoid
from tfkge.serving.reranking import score_answers
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel
from tfkge.training import warm_start
from tfkge.training.feature_training import has_same_columns, train_features
from tfkge.training.plan import make_plan
from tfkge.training.trainer import EMBEDDING_STAGES, train
from tfkge.utils.errors import UserError
from tfkge.utils.tables import Table

FOLDS = 5
ERROR_RATE = 0.02  # of the recorded facts, the prior of `doubt`

_MIN_FACTS = 200
_EPOCH_FRACTION = 0.4  # late epochs refine the top of a ranking, and errors lie at its bottom
_MAX_CORRUPTIONS = 40_000  # for each fold
_FREQUENCY_SAMPLED_FRACTION = 0.25
_RERANKED_FRACTION, _RERANKED_FACT_COUNTS = 0.15, (2000, 25_000)  # the minimum and the maximum
_CORRUPTIONS_PER_RERANKED_FACT, _MIN_CORRUPTIONS = 2, 4000
_MAX_INITIAL_LOGIT = 3.0  # the embedding alone can be certain and wrong about a rare kind of fact
_ALTERNATIVES = 16
_SCHEDULE = Schedule(10, (200, 2000), 256, learning_rate=0.01, decay=0.3, relation_decay=5.0)

_log = logging.getLogger(__name__)


class _Examples(NamedTuple):
    """`[n]` recorded facts and corruptions."""

    triples: np.ndarray  # [n, 3]
    folds: np.ndarray
    is_corrupted: np.ndarray

    def take(self, rows: np.ndarray) -> "_Examples":
        return _Examples(*(column[rows] for column in self))


def audit(run: Run, top_k: int, explain: bool, progress: bool) -> Table:
    """Returns the table of `Predictor.audit`."""
    facts, random = run.graph.all_triples(), np.random.default_rng(0)
    if len(facts) < _MIN_FACTS:
        raise UserError(f"An audit needs {_MIN_FACTS} facts or more, not {len(facts)}.")
    index = FactIndex.from_triples(facts, len(run.graph.relations))
    # A fact in another fold would vouch for its mirror, also where both are false.
    folds = _assign_folds(facts, random)[compute_mirror_groups(facts, run.graph.split_options)]
    examples = _build_examples(facts, folds, index, random)
    pipelines = []
    for fold in range(FOLDS):
        if progress:
            _log.info(f"Training model {fold + 1} of {FOLDS}, each without a share of the facts.")
        pipelines.append(_train_fold(run, folds != fold, explain))
    logits = _compute_error_logits(pipelines, examples, random)
    worst = np.argsort(-logits, kind="stable")[:top_k]

    queries = _orient_queries(facts[worst], index, len(run.graph.relations))
    alternatives, reasons = np.zeros(len(worst), np.int32), np.empty(len(worst), object)
    for fold in np.unique(folds[worst]):
        rows = np.flatnonzero(folds[worst] == fold)
        alternatives[rows] = _find_alternatives(pipelines[fold], queries[rows], facts)
        if explain:
            cells = make_explanation_column(pipelines[fold], facts[worst[rows]])["because"]
            for row, cell in zip(rows, cells, strict=True):
                reasons[row] = cell
    model = pipelines[0].model
    extra_columns = {"doubt": sigmoid(logits[worst]).astype(np.float32)} | make_label_columns(
        {"likelier": (model.entities, alternatives)},
        {"instead_of": np.where(queries[:, 1] < len(model.relations), "tail", "head").tolist()},
    )
    columns = make_triple_columns(model, facts[worst], extra_columns)
    return Table(columns | ({"because": reasons.tolist()} if explain else {}))


def _assign_folds(facts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns `[n]` folds. A rare entity's facts go to different ones, so each model has most."""
    degrees = np.bincount(facts[:, ::2].ravel())[facts[:, ::2]]
    rarer = np.where(degrees[:, 0] <= degrees[:, 1], facts[:, 0], facts[:, 2])
    positions = np.argsort(np.lexsort([random.random(len(facts)), facts[:, 1], rarer]))
    # Each entity starts at a random fold, or a table's regular rows would put a relation in one.
    return (positions + random.integers(FOLDS, size=rarer.max() + 1)[rarer]) % FOLDS


def _build_examples(
    facts: np.ndarray, folds: np.ndarray, index: FactIndex, random: np.random.Generator
) -> _Examples:
    """Lists the `[n, 3]` `facts`, and then each fold's corruptions."""
    corruptions = []
    for fold in range(FOLDS):
        # An error either replaces a true fact, which the fold's model then lacks, or adds to it.
        replaced = facts[folds == fold]
        sources = np.concatenate([replaced, random.choice(facts[folds != fold], len(replaced))])
        corruptions.append(_sample_corruptions(sources, index, random))
    if not any(counts := list(map(len, corruptions))):
        raise UserError("Every triple of the right types is recorded, so none can be doubted.")
    triples = np.concatenate([facts, *corruptions])
    folds = np.append(folds, np.arange(FOLDS).repeat(counts))
    return _Examples(triples, folds, np.arange(len(triples)) >= len(facts))


def _sample_corruptions(
    facts: np.ndarray, index: FactIndex, random: np.random.Generator
) -> np.ndarray:
    """Returns `[m, 3]` corruptions of `facts`, with one end replaced by another of its type.

    Errors are common answers as well as rare ones, so some are sampled by frequency, and the rest
    uniformly.
    """
    count = int(index.relations.max() + 1) // 2
    queries = random.permutation(add_reciprocals(facts, count).repeat(2, axis=0))[:_MAX_CORRUPTIONS]
    # The answers to a relation are the entities that have its reciprocal.
    order = np.argsort(index.relations, kind="stable")
    inverse_relations = invert_triples(queries, count)[:, 1]
    first, stop = (
        index.relations[order].searchsorted(inverse_relations, side) for side in ("left", "right")
    )
    totals = np.append(0, np.cumsum(np.diff(index.starts)[order]))
    common = totals.searchsorted(random.integers(totals[first], totals[stop]), "right") - 1
    groups = np.where(
        random.random(len(queries)) < _FREQUENCY_SAMPLED_FRACTION,
        common,
        random.integers(first, stop),
    )
    queries[:, 2] = index.entities[order[groups]]
    return to_forward_triples(queries[~index.contains(queries)], count)


def _train_fold(run: Run, kept: np.ndarray, explain: bool) -> Pipeline:
    """Trains a model with the run's settings on the facts that are `kept`."""
    source = run.graph
    weights = None if source.weights is None else source.weights[kept]
    graph = Graph(
        source.entities,
        source.relations,
        source.all_triples()[kept],
        weights=weights,
        features=source.features,
    )
    settings = warm_start.get_inheritable_settings(run) | {
        "epochs": math.ceil(_EPOCH_FRACTION * warm_start.count_epochs_from_scratch(run)),
        "eval_every": 0,
        "self_training": False,
        "holdout_relations": None,
        "progress": False,
    }
    plan = make_plan(graph, settings)
    fold_run, config = train(plan, stages=EMBEDDING_STAGES), plan.config
    if not (config.evidence or explain):
        return Pipeline(RunModel(fold_run, held_out=True))
    if uses_features := bool(config.evidence and graph.features):
        epochs = _EPOCH_FRACTION * config.feature_epochs
        train_features(fold_run, dataclasses.replace(config, feature_epochs=epochs))
    model = RunModel(fold_run, held_out=True)
    evidence = Evidence.from_facts(graph.train, len(graph.entities), len(graph.relations))
    model.set_evidence(evidence := dataclasses.replace(evidence, uses_features=uses_features))
    if fitted := RunModel(run).evidence:
        evidence = evidence.with_svd(
            graph.train, len(graph.entities), fitted.arrays.get("svd_mask")
        )
    evidence = evidence.with_zero_network(len(list_ranker_columns(model.feature_schema)))
    # A re-ranker of format version 2 has other columns, so only the features are used then.
    if fitted and fitted.has_calibrated_scores and has_same_columns(run, fold_run):
        arrays = {name: x for name, x in fitted.arrays.items() if name.startswith("ranker_")}
        evidence = dataclasses.replace(evidence.with_arrays(arrays), reranks=fitted.reranks)
    model.set_evidence(evidence)
    model.save_program()
    return Pipeline(model)


def _compute_error_logits(
    pipelines: list[Pipeline], examples: _Examples, random: np.random.Generator
) -> np.ndarray:
    """Computes the log-odds that each recorded fact of `examples` is false."""
    facts, folds, _ = examples.take(~examples.is_corrupted)
    is_covered = np.zeros(len(examples.folds), bool)
    for fold in range(FOLDS):
        rows = examples.folds == fold
        is_covered[rows] = np.isin(examples.triples[rows, ::2], facts[folds != fold, ::2]).all(1)
    logits = _fit_residuals(pipelines, examples, Pipeline.compute_embedding_scores, 0.0)
    if "shortlist" in pipelines[0].model.program.signatures:
        count = int(np.clip(_RERANKED_FRACTION * len(facts), *_RERANKED_FACT_COUNTS))
        threshold = np.sort(logits[is_covered & ~examples.is_corrupted])[-count:].min(
            initial=np.inf
        )
        # Local case-control sampling (Fithian and Hastie 2014) drops most obvious corruptions.
        log_rates = np.minimum(math.log(_CORRUPTIONS_PER_RERANKED_FACT) - logits, 0)
        log_rates = np.maximum(
            log_rates, min(0, math.log(_MIN_CORRUPTIONS / examples.is_corrupted.sum()))
        )
        is_sampled = ~examples.is_corrupted | (random.random(len(logits)) < np.exp(log_rates))
        rows = np.flatnonzero(is_sampled & is_covered & (logits >= threshold))
        logits[rows] = np.minimum(logits[rows], _MAX_INITIAL_LOGIT)
        offsets = (logits + log_rates)[rows]
        logits[rows] += _fit_residuals(pipelines, examples.take(rows), _extract_features, offsets)
    prior = math.log(ERROR_RATE * len(facts) / examples.is_corrupted.sum())
    # A fact about an entity that is absent from the other folds keeps the prior.
    return np.where(is_covered, logits + prior, math.log(ERROR_RATE))[: len(facts)]


def _extract_features(pipeline: Pipeline, triples: np.ndarray) -> np.ndarray:
    """Returns the re-ranker's features and out-of-fold score of `[n, 3]`, from both directions."""
    queries = add_reciprocals(triples, pipeline.num_relations)
    columns = score_answers(pipeline.model, queries, ["features", "unfitted_scores"])
    return np.hstack(np.split(np.column_stack(columns), 2))


def _fit_residuals(
    pipelines: list[Pipeline],
    examples: _Examples,
    extract_features: Callable[[Pipeline, np.ndarray], np.ndarray],
    offsets: np.ndarray | float,
) -> np.ndarray:
    """Fits discriminators, and returns the `[n]` out-of-fold terms that they add to `offsets`."""
    triples, folds, is_corrupted = examples
    rows_by_fold = {fold: np.flatnonzero(folds == fold) for fold in np.unique(folds)}
    residuals = np.zeros(len(triples), np.float32)
    if len(rows_by_fold) < 2:
        return residuals
    parts = [extract_features(pipelines[x], triples[rows]) for x, rows in rows_by_fold.items()]
    features = np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable")), None]
    targets = np.stack(np.broadcast_arrays(is_corrupted, offsets), -1, dtype=np.float32)[:, None]
    subsets = [Subset(np.flatnonzero(folds != fold), targets) for fold in rows_by_fold]
    relations, relation_count = triples[:, 1], pipelines[0].num_relations
    members = fit_members(features, relations, subsets, _compute_loss, relation_count, _SCHEDULE)
    for member, rows in zip(members, rows_by_fold.values(), strict=True):
        residuals[rows] = compute_member_logits(member, features[rows], relations[rows])[:, 0]
    return residuals


def _compute_loss(residuals: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    labels, offsets = tf.unstack(targets, axis=-1)
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, residuals + offsets))


def _orient_queries(facts: np.ndarray, index: FactIndex, num_relations: int) -> np.ndarray:
    """Orients `[n, 3]` facts as queries with fewer answers: a city's country, not the reverse."""
    query_counts = np.bincount(index.relations, minlength=2 * num_relations)
    asks_tail = query_counts[facts[:, 1:2]] >= query_counts[facts[:, 1:2] + num_relations]
    return np.where(asks_tail, facts, invert_triples(facts, num_relations))


def _find_alternatives(pipeline: Pipeline, queries: np.ndarray, facts: np.ndarray) -> np.ndarray:
    """Returns the best other answer to each of `[n, 3]` queries, preferring a recorded one."""
    sizes = pipeline.num_entities, pipeline.num_relations
    observed_range = CandidateFilter(observed=Popularity(facts, *sizes))
    answers = pipeline.select_top_k(queries[:, :2], _ALTERNATIVES, None, observed_range)
    others = to_forward_triples(
        np.column_stack([queries[answers.query, :2], answers.answer]), sizes[1]
    )
    scores = np.where(isin_rows(others, facts), 1e3, answers.score)
    scores[answers.answer == queries[answers.query, 2]] = -np.inf
    return answers._replace(score=scores).select_top_k(1).answer
