"""The stages of the signatures: scoring, re-ranking and calibration. Every id is in range."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tfkge.backend import tf
from tfkge.layers.embedding_table import EntityRows
from tfkge.ops.rows import as_float, as_int, scatter_add
from tfkge.ops.stored import decode_rows
from tfkge.reranking.config import (
    ENSEMBLE_SIZE,
    ENTITY_FOLDS,
    EVEN_ODDS_SCORE,
    KNOWN_SCORE,
    MASK_PENALTY,
    get_fold,
)
from tfkge.reranking.entity_features import FeatureSearch
from tfkge.reranking.explanations import Reasons, find_reasons
from tfkge.reranking.shortlist import (
    Shortlist,
    build_shortlist,
    compute_reranker_scores,
    merge_scores,
    split_at_knots,
)
from tfkge.reranking.triple_evidence import TripleEvidence, extract_triple_evidence
from tfkge.serving.arrays import Capabilities
from tfkge.serving.fold_in import fold_in
from tfkge.serving.inference_graph import InferenceGraph
from tfkge.serving.protocol import MAX_NEW_FACTS

_IDS, _ROWS = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, None], tf.float32)
_ID_ROWS = tf.TensorSpec([None, None], tf.int32)
_NEW_IDS = tf.TensorSpec([MAX_NEW_FACTS], tf.int32)


class DenseScores(NamedTuple):
    """`[batch]` queries and their `[batch, num_entities]` scores."""

    entities: tf.Tensor
    relations: tf.Tensor
    scores: tf.Tensor  # of the embedding
    known: tf.Tensor | None  # 1 for a known answer, if the model carries its facts


def get_shared_stages(arrays: Collection[str]) -> dict[str, tuple[Callable, tuple]]:
    """Lists the stages that are traced once for all signatures, with their input specs."""
    capabilities = Capabilities.from_arrays(arrays)
    stages: list[tuple[Callable, tuple]] = [(fold_in_row, (_NEW_IDS, _NEW_IDS))]
    stages += [(rerank, (_IDS, _IDS, _ROWS, _ROWS, _ROWS))] if capabilities.has_reranker else []
    stages += [(select_reasons, (_IDS, _IDS, _ID_ROWS))] if capabilities.has_rules else []
    if capabilities.has_calibration_network:
        stages.append((extract_evidence, (_IDS, _IDS, _IDS)))
    return {stage.__name__: (stage, specs) for stage, specs in stages}


def call_stage(model: InferenceGraph, stage: Callable, *inputs: tf.Tensor) -> Any:
    """Calls one of `get_shared_stages`, through its trace if `model` has one."""
    traced = model.traced_stages.get(stage.__name__)
    return traced(*inputs) if traced else stage(model, *inputs)


def embed_new_entity(
    model: InferenceGraph, relations: tf.Tensor, neighbors: tf.Tensor
) -> EntityRows:
    """Computes the rows of an entity that has `neighbors`, or `NO_ID`, under `relations`."""
    row = call_stage(model, fold_in_row, relations, neighbors)
    return EntityRows(model.num_entities[None], row[:, : model.dim], row[:, model.dim :])


def fold_in_row(model: InferenceGraph, relations: tf.Tensor, neighbors: tf.Tensor) -> tf.Tensor:
    """Concatenates the vector and the biases of `fold_in`, as a stage has no empty output."""
    rows = fold_in(model, relations, neighbors)
    return tf.concat([rows.vectors, rows.biases], 1) if rows.biases.shape[1] else rows.vectors


def score_entities(
    model: InferenceGraph, entities: tf.Tensor, relations: tf.Tensor, approximate: bool = False
) -> DenseScores:
    """Scores `[batch]` queries against every entity, and marks their known answers."""
    scores, facts = model.score_all(entities, relations, approximate), model.facts
    if facts is None:
        return DenseScores(entities, relations, scores, None)
    span = facts.find_answer_span(entities, relations)
    answers = facts.gather_span(*span, facts.arrays["answer_slots"])
    return DenseScores(entities, relations, scores, multi_hot(model, answers))


def multi_hot(model: InferenceGraph, ids: tf.Tensor) -> tf.Tensor:
    """Counts `[batch, m]` `ids` into `[batch, num_entities]`, and ignores those out of range."""
    clipped = tf.minimum(tf.maximum(ids, 0), model.num_entities - 1)
    return scatter_add(clipped, as_float(tf.equal(clipped, ids)), model.num_entities)


def rerank(model: InferenceGraph, *inputs: tf.Tensor) -> tuple[Shortlist, tf.Tensor, tf.Tensor]:
    """Re-ranks `[batch]` queries, from the fields of `DenseScores` and then the penalties.

    Returns:
        The shortlist, the ensemble's `[batch, SHORTLIST_SIZE]` scores, and the out-of-fold ones.
    """
    assert model.facts
    entities, relations, scores, known, penalties = inputs
    known *= MASK_PENALTY
    search = model.features and FeatureSearch(model.features, entities, relations, known)
    shortlist = build_shortlist(
        model, model.facts, model.search, entities, relations, scores + known, penalties, search
    )
    logits = model.compute_logits("ranker", shortlist.features, relations)
    if model.capabilities.has_calibrated_scores:
        logits += tf.reduce_sum(
            shortlist.features * model.tensors["ranker_skip"], -1, keepdims=True
        )
    else:
        logits += shortlist.features[..., -1:]
    has_entity_folds = ENTITY_FOLDS in model.tensors
    folds = get_fold(entities) if has_entity_folds else (entities + relations) % ENSEMBLE_SIZE
    member = tf.one_hot(folds, ENSEMBLE_SIZE)
    out_of_fold = tf.reduce_sum(logits * tf.expand_dims(member, 1), axis=-1)
    logits = tf.stack([tf.reduce_mean(logits, axis=-1), out_of_fold], axis=1)
    if model.capabilities.has_calibrated_scores:
        slopes, intercepts = (
            tf.gather(model.tensors[f"curve_{x}"], relations) for x in ("slopes", "intercepts")
        )
        # The steep end of a curve was fitted to entities that have facts, and is too sure without.
        is_cold = as_float(tf.equal(model.facts.get_edge_span(entities)[1], 0))[:, None]
        slopes -= is_cold * tf.maximum(slopes - 1.0, 0.0) * tf.constant([0.0, 0.0, 1.0])
        terms = split_at_knots(tf.reshape(logits, [-1, 2 * logits.shape[-1]]))
        log_odds = tf.reduce_sum(terms * slopes[:, None], -1) + intercepts[:, None]
        log_odds = tf.reshape(log_odds, [-1, 2, logits.shape[-1]])
        if "ranker_cold" in model.tensors:
            cold_odds, is_fitted = _apply_cold_head(model, relations, shortlist.features, logits)
            log_odds += (cold_odds - log_odds) * (is_cold * is_fitted)[..., None]
        logits = log_odds
    scores, out_of_fold = tf.unstack(compute_reranker_scores(logits), axis=1)
    return shortlist, scores, out_of_fold


def _apply_cold_head(
    model: InferenceGraph, relations: tf.Tensor, features: tf.Tensor, logits: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `[batch, 2, n]` log-odds from such `logits`, and `[batch, 1]` 1 if they are valid."""
    kernel = tf.gather(model.tensors["ranker_cold"], as_int(relations >= model.num_relations))
    bias, is_fitted = tf.split(decode_rows(model.tensors, "ranker_cold_bias", 2, relations), 2, 1)
    terms = tf.reduce_sum(features * kernel[:, None, :-1], axis=-1) + bias
    return logits * kernel[:, None, -1:] + terms[:, None], is_fitted


def compute_final_scores(
    model: InferenceGraph, dense: DenseScores, penalties: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Computes the scores that order the answers, plus `penalties`.

    Returns:
        `[batch, num_entities]` scores, and with a re-ranker the `[batch, 1]` lowest score on each
        shortlist.
    """
    if not model.capabilities.has_reranker:
        return dense.scores + penalties, None
    shortlist, scores, _ = call_stage(model, rerank, *dense, penalties)
    lowest = tf.reduce_min(tf.where(shortlist.ids >= 0, scores, KNOWN_SCORE), 1, keepdims=True)
    return merge_scores(dense.scores, dense.known, shortlist, scores) + penalties, lowest


def convert_to_probabilities(scores: tf.Tensor, lowest: tf.Tensor) -> tf.Tensor:
    """Maps calibrated final `scores` to probabilities. Unlisted ones continue from `lowest`."""
    return tf.sigmoid(scores + as_float(scores < 0.5) * lowest - EVEN_ODDS_SCORE)


def apply_platt_scaling(
    model: InferenceGraph, relations: tf.Tensor, scores: tf.Tensor, reverse_scores: tf.Tensor
) -> tf.Tensor:
    """Maps the embedding's `[batch, n]` scores in both directions to probabilities."""
    slopes = tf.gather(model.tensors["slopes"], relations)
    intercepts = tf.expand_dims(tf.gather(model.tensors["intercepts"], relations), 1)
    return tf.sigmoid(slopes[:, :1] * scores + slopes[:, 1:] * reverse_scores + intercepts)


def select_reasons(model: InferenceGraph, *inputs: tf.Tensor) -> Reasons:
    """Selects the reasons for `[batch]` entities and relations, and `[batch, k]` answers or -1."""
    assert model.facts
    return find_reasons(model.facts, model.search, model.num_entities, *inputs)


def extract_evidence(model: InferenceGraph, *triples: tf.Tensor) -> TripleEvidence:
    """Extracts the evidence for `[n]` entities, relations and answers."""
    assert model.facts
    return extract_triple_evidence(model, model.facts, model.search, triples)


def apply_calibration_network(model: InferenceGraph, evidence: TripleEvidence) -> tf.Tensor:
    """Maps the `evidence` for `[n]` triples to their probabilities."""
    logits = model.compute_logits("judge", evidence.features, evidence.relations)
    return tf.sigmoid(tf.reshape(logits, [-1]))
