"""The signatures of a stored model, on int32 ids, for TFLite and SavedModel.

A query is an entity, a relation and a direction: `TAILS` or `HEADS`. Where there is no answer,
because an id is out of range or the candidates ran out, the id is `NO_ID`, the score `NO_SCORE`,
the probability 0 and the vector NaN.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tfkge.backend import tf
from tfkge.features.raw_input import ParsedInput, parse_raw_input
from tfkge.features.reasons import MAX_KNOWN_ANSWERS, select_reasons
from tfkge.features.schema import FeatureSchema
from tfkge.ops.rows import as_float, as_int, batch_gather, compute_cumulative_minima
from tfkge.reranking.config import EVEN_ODDS_SCORE, MASK_PENALTY, MASK_THRESHOLD
from tfkge.serving import cold_start, stages
from tfkge.serving.inference_graph import InferenceGraph
from tfkge.serving.protocol import HEADS, MAX_NEW_FACTS, NO_ID, NO_SCORE, TAILS

Outputs = dict[str, tf.Tensor]

_EXTRA_CANDIDATES = 16  # that are rescored, if the first scores are approximate
_MAX_RANK = 200  # of `suggest`


class _Queries(NamedTuple):
    """`[batch]` ids, clipped into range."""

    entities: tf.Tensor
    relations: tf.Tensor  # reciprocal for a head query
    valid: tf.Tensor  # [batch, 1]: whether the ids were in range


def top_k(model: InferenceGraph, k: tf.Tensor, exclude: tf.Tensor, **query: tf.Tensor) -> Outputs:
    """Returns the top `k` entities of each query, without its row of `[batch, m]` `exclude`."""
    queries = _parse_queries(model, **query)
    penalties = stages.multi_hot(model, exclude) * MASK_PENALTY
    approximate = model.quantizes_queries and not model.capabilities.has_reranker
    dense = stages.score_entities(model, *queries[:2], approximate)
    scores, lowest = stages.compute_final_scores(model, dense, penalties)
    if approximate:
        scores, ids = _select_top_k(scores, tf.minimum(k, model.num_entities) + _EXTRA_CANDIDATES)
        scores = tf.where(scores > MASK_THRESHOLD, model.score(*queries[:2], ids), scores)
        scores, indices = _select_top_k(scores, k)
        ids = batch_gather(ids, indices)
    else:
        scores, ids = _select_top_k(scores, k)
    probabilities = _compute_list_probabilities(model, queries, scores, ids, dense.known, lowest)
    return _truncate(k, _build_outputs(model, queries, scores, ids, probabilities, dense.known))


def top_k_among(
    model: InferenceGraph,
    k: tf.Tensor,
    exclude: tf.Tensor,
    candidates: tf.Tensor,
    **query: tf.Tensor,
) -> Outputs:
    """Returns the top `k` as `top_k` does, among `[n]` `candidates` only."""
    queries = _parse_queries(model, **query)
    penalties = stages.multi_hot(model, exclude) * MASK_PENALTY
    # NO_ID is appended because LiteRT cannot rank an empty list. Sorting breaks ties by id.
    distinct = tf.unique(tf.concat([candidates, [NO_ID]], axis=0)).y
    distinct = tf.reverse(tf.math.top_k(distinct, tf.shape(distinct)[0]).values, [0])
    ids, in_range = _clip_ids(distinct, model.num_entities)
    dense = stages.score_entities(model, *queries[:2])
    if model.capabilities.has_reranker:
        penalties += (1.0 - stages.multi_hot(model, distinct[None])) * MASK_PENALTY
        scores, lowest = stages.compute_final_scores(model, dense, penalties)
        scores = tf.gather(scores, ids, axis=1)
    else:
        scores, lowest = model.score(*queries[:2], ids) + tf.gather(penalties, ids, axis=1), None
    scores, indices = _select_top_k(tf.where(in_range, scores, NO_SCORE), k)
    ids = tf.gather(ids, indices)
    probabilities = _compute_list_probabilities(model, queries, scores, ids, dense.known, lowest)
    return _truncate(k, _build_outputs(model, queries, scores, ids, probabilities, dense.known))


def suggest(
    model: InferenceGraph,
    new_facts: tf.Tensor,
    ranks: tf.Tensor,
    include_known: tf.Tensor,
    entities: tf.Tensor,
    features: ParsedInput | None = None,
    **query: tf.Tensor,
) -> Outputs:
    """Returns one query's answers at `[k]` 0-based `ranks`, with explanations, in fixed shapes.

    The entity `NO_ID` is a new entity, which `new_facts` describe as for `fold_in`. Only
    `suggest_from_features` passes its `features`.
    """
    relations, neighbors = _parse_new_facts(model, new_facts)
    queries = _parse_queries(model, tf.maximum(entities, 0), **query)
    is_new = tf.equal(entities, NO_ID)
    model, is_described = cold_start.add_entity(model, relations, neighbors, features)
    is_valid = tf.where(is_new, is_described, entities >= 0)
    entities = tf.where(is_new, model.num_entities, queries.entities)
    queries = _Queries(entities, queries.relations, queries.valid & is_valid[:, None])
    dense = stages.score_entities(model, *queries[:2])
    if dense.known is None:
        answers = tf.where(is_new & tf.equal(relations, queries.relations), neighbors, NO_ID)
        dense = dense._replace(known=stages.multi_hot(model, answers[None]))
    dense = dense._replace(known=tf.minimum(dense.known, 1.0))  # `new_facts` may repeat one
    penalties = dense.known * (as_float(tf.equal(include_known, 0)) * MASK_PENALTY)
    scores, lowest = stages.compute_final_scores(model, dense, penalties)
    # The padding lets a small graph fill every rank.
    scores = tf.pad(scores, [[0, 0], [0, _MAX_RANK]], constant_values=NO_SCORE)
    scores, ids = tf.math.top_k(scores, _MAX_RANK)
    ids = tf.minimum(ids, model.num_entities - 1)
    probabilities = _compute_list_probabilities(model, queries, scores, ids, dense.known, lowest)
    ranks, in_range = _clip_ids(ranks, _MAX_RANK)
    scores, ids = (tf.gather(x, ranks, axis=1) for x in (scores, ids))
    probabilities = None if probabilities is None else tf.gather(probabilities, ranks, axis=1)
    scores = tf.where(in_range, scores, NO_SCORE)
    return _build_outputs(model, queries, scores, ids, probabilities, dense.known, explains=True)


def suggest_from_features(
    model: InferenceGraph,
    terms: tf.Tensor | None = None,
    values: tf.Tensor | None = None,
    **inputs: tf.Tensor,
) -> Outputs:
    """Runs `suggest` for a new entity, with `prepare_raw_input`'s `terms` and `values`."""
    assert model.features
    features = parse_raw_input(model.features.index.schema, model.tensors, terms, values)
    return suggest(model, entities=tf.constant([NO_ID]), features=features, **inputs)


def encode_entities(
    model: InferenceGraph,
    vectors: tf.Tensor,
    terms: tf.Tensor | None = None,
    values: tf.Tensor | None = None,
) -> Outputs:
    """Encodes `[batch]` new entities. `vectors` are from `fold_in`, or 0 for one without facts.

    Returns:
        `rows`, the vectors and then the biases that the features alone give, and `encoder_vectors`.
    """
    assert model.features
    features = parse_raw_input(model.features.index.schema, model.tensors, terms, values)
    encoding, vectors = (
        cold_start.encode_features(model, features),
        tf.reshape(vectors, [-1, model.dim]),
    )
    has_facts = as_float(tf.reduce_max(tf.abs(vectors), axis=1, keepdims=True) > 0.0)
    return {
        "rows": tf.concat([x for x in encoding.rows[1:] if x.shape[1]], axis=1),
        "encoder_vectors": cold_start.estimate_encoder_vectors(model, vectors, has_facts, encoding),
    }


def fold_in(model: InferenceGraph, new_facts: tf.Tensor) -> Outputs:
    """Computes the `[1, dim]` vector and `[1, 2]` biases of a new entity.

    Each row of `new_facts` is a relation, a direction and an entity: the new entity's answer to
    that query. A row with an id out of range is padding.
    """
    rows = stages.embed_new_entity(model, *_parse_new_facts(model, new_facts))
    return {"vectors": rows.vectors} | ({"biases": rows.biases} if rows.biases.shape[1] else {})


def score_all(model: InferenceGraph, **query: tf.Tensor) -> Outputs:
    """Computes the embedding's `[1, num_entities]` scores of one query, in fixed shapes."""
    queries = _parse_queries(model, **query)
    return {"scores": tf.where(queries.valid, model.score_all(*queries[:2]), NO_SCORE)}


def score_candidates(model: InferenceGraph, candidates: tf.Tensor, **query: tf.Tensor) -> Outputs:
    """Computes the embedding's `[batch, n]` scores of `[n]` `candidates`, in their order."""
    queries = _parse_queries(model, **query)
    ids, in_range = _clip_ids(candidates, model.num_entities)
    # Arithmetic, because a `where` over the whole tile takes TFLite longer than the scores do.
    mask = as_float(queries.valid) * as_float(in_range)
    return {"scores": model.score(*queries[:2], ids) * mask + (1.0 - mask) * NO_SCORE}


def score_embedding(model: InferenceGraph, triples: tf.Tensor) -> Outputs:
    """Computes `[n, 2]` scores of (head, relation, tail) rows, with a column per direction."""
    heads, relations, tails = tf.split(triples, 3, axis=1)
    directions = tf.constant([TAILS, HEADS])
    queries = _parse_queries(model, tf.concat([heads, tails], axis=1), relations, directions)
    answers = tf.reshape(tf.concat([tails, heads], axis=1), [-1, 1])
    answers, in_range = _clip_ids(answers, model.num_entities)
    scores = model.score(queries.entities, queries.relations, answers)
    valid = queries.valid & in_range
    outputs = {"scores": tf.where(valid, scores, NO_SCORE)}
    if model.capabilities.has_platt_scaling:
        reverse = tf.reshape(tf.reverse(tf.reshape(scores, [-1, 2]), [1]), [-1, 1])
        probabilities = stages.apply_platt_scaling(model, queries.relations, scores, reverse)
        outputs["probabilities"] = tf.where(valid, probabilities, 0.0)
    return {name: tf.reshape(values, [-1, 2]) for name, values in outputs.items()}


def score_triples(model: InferenceGraph, triples: tf.Tensor) -> Outputs:
    """Extends `score_embedding` with the probabilities from the model's facts and rules."""
    outputs = score_embedding(model, triples)
    if model.facts is None:
        return outputs
    triple, valid = _parse_triples(model, triples)
    known = as_float(model.facts.contains(*triple) & valid)
    if model.capabilities.has_calibrated_scores:
        probabilities = _compute_triple_probabilities(model, *triple)
        outputs["probabilities"] = probabilities * tf.expand_dims(as_float(valid), 1)
    elif model.capabilities.has_calibration_network:
        evidence = stages.call_stage(model, stages.extract_evidence, *triple)
        probabilities = stages.apply_calibration_network(model, evidence) * as_float(valid)
        outputs["probabilities"] = tf.stack([probabilities, probabilities], axis=1)
    if "probabilities" in outputs:
        outputs["probabilities"] = tf.maximum(outputs["probabilities"], tf.expand_dims(known, 1))
    return outputs | {"known": as_int(known)}


def explain(model: InferenceGraph, triples: tf.Tensor) -> Outputs:
    """Finds the reasons for `[n, 3]` `triples`, each as the answer to its tail query."""
    (heads, relations, tails), valid = _parse_triples(model, triples)
    return _build_reasons(model, heads, relations, tf.expand_dims(tf.where(valid, tails, NO_ID), 1))


def explain_answers(model: InferenceGraph, answers: tf.Tensor, **query: tf.Tensor) -> Outputs:
    """Finds the reasons for each query's row of `[batch, k]` `answers`, from one search."""
    queries = _parse_queries(model, **query)
    ids, in_range = _clip_ids(answers, model.num_entities)
    return _build_reasons(model, *queries[:2], tf.where(queries.valid & in_range, ids, NO_ID))


def shortlist(model: InferenceGraph, penalties: tf.Tensor, **query: tf.Tensor) -> Outputs:
    """Returns each query's unsorted shortlist, under `[batch or 1, entities or 1]` `penalties`."""
    queries = _parse_queries(model, **query)
    dense = stages.score_entities(model, *queries[:2])
    result, scores, out_of_fold = stages.call_stage(model, stages.rerank, *dense, penalties)
    ids = (result.ids + 1) * as_int(queries.valid) - 1
    outputs = {
        "ids": ids,
        "scores": scores,
        "unfitted_scores": out_of_fold,
        "best": result.max_scores,
    }
    return outputs | ({"features": result.features} if model.outputs_features else {})


def vectors(model: InferenceGraph, entities: tf.Tensor) -> Outputs:
    """Returns the `[n, dim]` vectors of `entities`."""
    ids, in_range = _clip_ids(entities, model.num_entities)
    return {"vectors": tf.where(tf.expand_dims(in_range, 1), model.get_vectors(ids), math.nan)}


def _make_id_specs(**shapes: list[int | None]) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(shape, tf.int32, name) for name, shape in shapes.items()}


_QUERY = _make_id_specs(entities=[None], relations=[None], directions=[None])
_ONE_QUERY = _make_id_specs(entities=[1], relations=[1], directions=[1])
_RANKING = _QUERY | _make_id_specs(k=[], exclude=[None, None])
_CANDIDATES, _TRIPLES = _make_id_specs(candidates=[None]), _make_id_specs(triples=[None, 3])
_NEW_FACTS = _make_id_specs(new_facts=[MAX_NEW_FACTS, 3])
_PENALTIES = {"penalties": tf.TensorSpec([None, None], tf.float32, "penalties")}

_INPUTS: dict[Callable[..., Outputs], dict[str, tf.TensorSpec]] = {
    score_all: _ONE_QUERY,
    top_k: _RANKING,
    top_k_among: _RANKING | _CANDIDATES,
    suggest: _ONE_QUERY | _NEW_FACTS | _make_id_specs(ranks=[None], include_known=[1]),
    suggest_from_features: _NEW_FACTS
    | _make_id_specs(relations=[1], directions=[1], ranks=[None], include_known=[1]),
    encode_entities: {"vectors": tf.TensorSpec([None, None], tf.float32, "vectors")},
    fold_in: _NEW_FACTS,
    score_candidates: _QUERY | _CANDIDATES,
    score_triples: _TRIPLES,
    score_embedding: _TRIPLES,
    explain: _TRIPLES,
    explain_answers: _QUERY | _make_id_specs(answers=[None, None]),
    shortlist: _QUERY | _PENALTIES,
    vectors: _make_id_specs(entities=[None]),
}


def get_signature(
    name: str, schema: FeatureSchema | None
) -> tuple[Callable[..., Outputs], dict[str, tf.TensorSpec]]:
    """Returns a signature's function and inputs, for a model with the features of `schema`."""
    function = next(function for function in _INPUTS if function.__name__ == name)
    inputs = dict(_INPUTS[function])
    if schema and function in (suggest_from_features, encode_entities):
        batch, dtypes = None if function is encode_entities else 1, (tf.int32, tf.float32)
        for key, width, dtype in zip(("terms", "values"), schema.input_widths, dtypes, strict=True):
            inputs |= {key: tf.TensorSpec([batch, width], dtype, key)} if width else {}
    return function, inputs


def _clip_ids(ids: tf.Tensor, count: int | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Clips `ids` into `range(count)`, and also returns which were in range."""
    clipped = tf.minimum(tf.maximum(ids, 0), count - 1)
    return clipped, tf.equal(clipped, ids)


def _parse_queries(
    model: InferenceGraph, entities: tf.Tensor, relations: tf.Tensor, directions: tf.Tensor
) -> _Queries:
    entities, valid_entity = _clip_ids(entities, model.num_entities)
    relations, valid_relation = _clip_ids(relations, model.num_relations)
    directions, valid_direction = _clip_ids(directions, 2)
    return _Queries(
        tf.reshape(entities, [-1]),
        tf.reshape(relations + directions * model.num_relations, [-1]),
        tf.reshape(valid_entity & valid_relation & valid_direction, [-1, 1]),
    )


def _parse_triples(model: InferenceGraph, triples: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Returns `[n]` clipped heads, relations and tails, and which triples were in range."""
    limits = tf.stack([model.num_entities, model.num_relations, model.num_entities])
    clipped, in_range = _clip_ids(triples, limits)
    return tf.unstack(clipped, axis=1), tf.reduce_min(as_int(in_range), axis=1) > 0


def _parse_new_facts(model: InferenceGraph, new_facts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `[n]` relations, directed from the new entity, and their answers or `NO_ID`."""
    relations, directions, neighbors = tf.unstack(new_facts, axis=1)
    facts = _parse_queries(model, neighbors, relations, directions)
    return facts.relations, tf.where(facts.valid[:, 0], facts.entities, NO_ID)


def _select_top_k(scores: tf.Tensor, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Selects at least one, as some TFLite operations reject an empty tensor. Ties go by index."""
    return tf.math.top_k(scores, tf.minimum(tf.maximum(k, 1), tf.shape(scores)[1]))


def _truncate(k: tf.Tensor, answers: Outputs) -> Outputs:
    indices = tf.range(tf.minimum(tf.maximum(k, 0), tf.shape(answers["ids"])[1]))
    return {name: tf.gather(values, indices, axis=1) for name, values in answers.items()}


def _compute_triple_probabilities(
    model: InferenceGraph, heads: tf.Tensor, relations: tf.Tensor, tails: tf.Tensor
) -> tf.Tensor:
    """Re-ranks each answer as the only candidate of its tail query and of its head query."""
    queries = (
        tf.concat([heads, tails], 0),
        tf.concat([relations, relations + model.num_relations], 0),
    )
    is_answer = stages.multi_hot(model, tf.concat([tails, heads], 0)[:, None])
    dense = stages.score_entities(model, *queries)
    result, scores, _ = stages.call_stage(
        model, stages.rerank, *dense, (1 - is_answer) * MASK_PENALTY
    )
    scores = tf.reduce_sum(scores * as_float(result.ids >= 0), axis=1)
    return tf.transpose(tf.reshape(tf.sigmoid(scores - EVEN_ODDS_SCORE), [2, -1]))


def _compute_list_probabilities(
    model: InferenceGraph,
    queries: _Queries,
    scores: tf.Tensor,
    ids: tf.Tensor,
    known: tf.Tensor | None,
    lowest: tf.Tensor | None,
) -> tf.Tensor | None:
    """Computes the probabilities of `[batch, k]` sorted answers, unless a second network does."""
    capabilities = model.capabilities
    if capabilities.has_calibrated_scores:
        return stages.convert_to_probabilities(scores, lowest)
    if capabilities.has_calibration_network or not capabilities.has_platt_scaling:
        return None
    reverse = model.score_reverse(*queries[:2], ids)
    probabilities = stages.apply_platt_scaling(model, queries.relations, scores, reverse)
    if known is not None:
        probabilities = tf.maximum(probabilities, batch_gather(known, ids))
    # The embedding orders by one direction, and its probability reads both.
    return compute_cumulative_minima(probabilities) if model.is_monotonic else probabilities


def _build_outputs(
    model: InferenceGraph,
    queries: _Queries,
    scores: tf.Tensor,
    ids: tf.Tensor,
    probabilities: tf.Tensor | None,
    known: tf.Tensor | None,
    explains: bool = False,
) -> Outputs:
    """Masks `[batch, k]` answers, and adds their probabilities."""
    mask = queries.valid & (scores > MASK_THRESHOLD)
    outputs = {"ids": tf.where(mask, ids, NO_ID), "scores": tf.where(mask, scores, NO_SCORE)}
    known = None if known is None else batch_gather(known, ids)
    if explains and model.capabilities.has_rules:
        outputs |= _build_reasons(model, *queries[:2], outputs["ids"])
    if model.capabilities.has_calibration_network:
        entities, relations = (
            tf.reshape(tf.tile(tf.expand_dims(x, 1), [1, tf.shape(ids)[1]]), [-1])
            for x in queries[:2]
        )
        evidence = stages.call_stage(
            model, stages.extract_evidence, entities, relations, tf.reshape(ids, [-1])
        )
        probabilities = tf.reshape(stages.apply_calibration_network(model, evidence), tf.shape(ids))
        probabilities = tf.maximum(probabilities, known)
    if probabilities is not None:
        outputs["probabilities"] = tf.where(mask, probabilities, 0.0)
    return outputs | ({} if known is None else {"known": as_int(known) * as_int(mask)})


def _build_reasons(
    model: InferenceGraph, entities: tf.Tensor, relations: tf.Tensor, answers: tf.Tensor
) -> Outputs:
    outputs = stages.call_stage(
        model, stages.select_reasons, entities, relations, answers
    )._asdict()
    if (
        model.facts
        and model.features
        and any(x.startswith("feature_reason") for x in model.tensors)
    ):
        span = model.facts.find_answer_span(entities, relations)
        known = model.facts.gather_span(*span, tf.range(MAX_KNOWN_ANSWERS))
        rows = tf.concat([tf.stack([entities, relations], axis=1), known], axis=1)
        rows = tf.reshape(tf.tile(rows, [1, tf.shape(answers)[1]]), [-1, rows.shape[1]])
        pairs = rows[:, 0], rows[:, 1], tf.reshape(answers, [-1])
        span = model.facts.find_answer_span(tf.maximum(pairs[2], 0), model.facts.invert(pairs[1]))
        counts = span[1] * as_int(pairs[2] >= 0)
        peers = model.facts.gather_span(span[0], counts, tf.range(MAX_KNOWN_ANSWERS))
        outputs["feature_reasons"] = select_reasons(
            model.features.index, *pairs, rows[:, 2:], peers
        )
    return outputs
