"""Selects reasons from features inside the graph, by their lift among a relation's facts.

A condition, such as a shared category, holds at a level from 1 up, or not at all. The array
`feature_reason_lifts` has the log of the lift of each relation, condition and level. Format
version 3 has `feature_reason_scores`, which lacks the conditions on peers.
"""

import math
from typing import NamedTuple

import numpy as np

from tfkge.backend import tf, traced
from tfkge.data.facts import FactIndex, reciprocal
from tfkge.features.index import Arrays
from tfkge.features.reason_codes import EARTH_RADIUS, ReasonKind
from tfkge.features.schema import FeatureSchema
from tfkge.features.tensors import FeatureTensors
from tfkge.ops.rows import as_float, as_int, batch_gather

MAX_REASONS, MAX_KNOWN_ANSWERS = 2, 32

_LEVELS, _MIN_LIFT = 12, 1.5
_SAMPLE_SIZE, _MIN_SAMPLE_SIZE, _NEGATIVES, _BATCH_SIZE = 20_000, 64, 2, 1024


class _Block(NamedTuple):
    """`[width]` possible reasons of `[n]` pairs. Several may be instances of one condition."""

    conditions: list[tuple[int, int, bool]]  # a kind, a column, and if it is about a known answer
    levels: tf.Tensor  # [n, width]
    values: tf.Tensor | None = None
    others: tf.Tensor | None = None


def select_reasons(
    features: FeatureTensors,
    entities: tf.Tensor,
    relations: tf.Tensor,
    answers: tf.Tensor,
    known_answers: tf.Tensor,
    peers: tf.Tensor,
) -> tf.Tensor:
    """Selects the most informative reasons, with at most one for each column.

    Args:
        features: with the arrays of `fit_reason_scores`.
        entities: `[n]` query entities.
        relations: `[n]` query relations or reciprocals.
        answers: `[n]` ids, or -1.
        known_answers: `[n, MAX_KNOWN_ANSWERS]` answers of each query, or -1.
        peers: `[n, MAX_KNOWN_ANSWERS]` entities that are known to have each answer, or -1.

    Returns:
        `[n, MAX_REASONS, 4]` integers, as `ReasonKind` describes.
    """
    has_peers = "feature_reason_lifts" in features.tensors
    blocks = _evaluate_conditions(
        features, entities, answers, known_answers, peers if has_peers else None
    )
    conditions, cells, count = _index_levels(blocks)
    name = "reason_lifts" if has_peers else "reason_scores"
    scores = as_float(features.gather(name, cells + relations[:, None] * count))
    columns, indices, is_found = conditions[:, 1].astype(np.float32), [], []
    for _ in range(MAX_REASONS):
        best, index = tf.math.top_k(scores, 1)
        indices.append(index)
        is_found.append(as_int(best > 0.0))
        scores *= tf.minimum(tf.abs(columns - tf.gather(columns, index)), 1.0)
    selected = tf.concat(indices, axis=1)
    parts = [tf.gather(conditions[:, :2], selected)]
    for name, default in (("values", 0), ("others", -1)):
        tensors = [
            tf.minimum(x.levels, default) if getattr(x, name) is None else getattr(x, name)
            for x in blocks
        ]
        parts.append(batch_gather(tf.concat(tensors, axis=1), selected)[..., None])
    mask = tf.concat(is_found, axis=1)[..., None]
    return tf.concat(parts, axis=-1) * mask + (mask - 1)


def fit_reason_scores(
    schema: FeatureSchema, arrays: Arrays, triples: np.ndarray, num_relations: int
) -> Arrays:
    """Compares sampled `[n, 3]` `triples` with their queries given random answers of the relation.

    Returns:
        `feature_reason_lifts`, or nothing if no column of `schema` can give a reason.
    """
    if not schema.select("name", "category", "categories", "location"):
        return {}
    features = FeatureTensors(schema, {name: tf.constant(x) for name, x in arrays.items()})
    facts, relation_count = FactIndex.from_triples(triples, num_relations), 2 * num_relations
    groups, rng = facts.group_of_row, np.random.default_rng(0)
    order = np.argsort(facts.relations[groups], kind="stable")
    limits = np.cumsum(np.bincount(facts.relations[groups], minlength=relation_count))
    size, rows = max(_SAMPLE_SIZE // relation_count, _MIN_SAMPLE_SIZE), []
    for members in np.split(order, limits[:-1]):
        sample = rng.choice(members, min(size, len(members)), replace=False)
        for draw in range(1 + _NEGATIVES):
            answers = facts.answers[rng.choice(members, len(sample)) if draw else sample]
            rows.append(np.stack([groups[sample], answers, np.full(len(sample), draw > 0)], axis=1))
    all_rows = np.concatenate(rows)

    @traced
    def find_cells(*ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        _, cells, count = _index_levels(_evaluate_conditions(features, *ids))
        return tf.sort(cells, axis=1), tf.constant(count)

    def list_answers(entities: np.ndarray, relations: np.ndarray) -> np.ndarray:
        starts, counts = facts.find_ranges(entities, relations)
        offsets = np.arange(MAX_KNOWN_ANSWERS)
        answers = facts.answers.take(starts[:, None] + offsets, mode="clip")
        return np.where(offsets < counts[:, None], answers, -1)

    keys = []
    for start in range(0, len(all_rows), _BATCH_SIZE):
        batch = all_rows[start : start + _BATCH_SIZE]
        group, answers, is_negative = np.resize(batch, (_BATCH_SIZE, 3)).T
        entities, relations = facts.entities[group], facts.relations[group]
        known = list_answers(entities, relations)
        peers = list_answers(answers, reciprocal(relations, num_relations))
        ids = (tf.constant(x, tf.int32) for x in (entities, answers, known, peers))
        cells, count = (x.numpy() for x in find_cells(*ids))
        is_distinct = (np.diff(cells, axis=1, prepend=-1) > 0) & (cells % _LEVELS > 0)
        is_distinct[len(batch) :] = False
        first_cells = (is_negative * relation_count + relations) * count
        keys.append((cells + first_cells[:, None])[is_distinct])
    counts = np.bincount(np.concatenate(keys), minlength=2 * relation_count * count)
    hits, chance_hits = counts.reshape(2, -1, _LEVELS)
    # Two standard errors against the lift, so that features which say nothing give no reason.
    expected = (chance_hits + 2 * np.sqrt(chance_hits) + 1) / _NEGATIVES
    lifts = np.maximum.accumulate((hits - 2 * np.sqrt(hits)) / expected, axis=1)
    scores = np.rint(10 * np.log2(lifts.clip(1))) * (lifts >= _MIN_LIFT)
    return {"feature_reason_lifts": scores.astype(np.int32).ravel()}


def _index_levels(blocks: list[_Block]) -> tuple[np.ndarray, tf.Tensor, int]:
    """Returns `[width, 3]` conditions, `[n, width]` cells, and a relation's number of cells."""
    conditions = np.array([x for block in blocks for x in block.conditions], np.int32)
    distinct, indices = np.unique(conditions, axis=0, return_inverse=True)
    levels = tf.concat([block.levels for block in blocks], axis=1)
    return conditions, levels + _LEVELS * indices.astype(np.int32).ravel(), _LEVELS * len(distinct)


def _evaluate_conditions(
    features: FeatureTensors,
    entities: tf.Tensor,
    answers: tf.Tensor,
    known: tf.Tensor,
    peers: tf.Tensor | None,
) -> list[_Block]:
    blocks = []
    if features.schema.select("name"):
        blocks += _find_names(features, tf.stack([answers, entities], axis=1))
    blocks += _compare_attributes(features, answers, entities, known, False)
    if peers is not None:
        blocks += _compare_attributes(features, entities, answers, peers, True)
    return blocks


def _compare_attributes(
    features: FeatureTensors, first: tf.Tensor, second: tf.Tensor, group: tf.Tensor, is_peer: bool
) -> list[_Block]:
    """Compares `[n]` `first` with its `[n, m]` `group` and, unless those are peers, `second`."""
    pair = tf.stack([first, second], axis=1)
    is_other = tf.not_equal(group, pair[:, :1]) & tf.not_equal(group, pair[:, 1:])
    ids = tf.concat([pair, (group + 1) * as_int(is_other) - 1], axis=1)
    schema, blocks = features.schema, []
    if schema.select("category", "categories"):
        kind = ReasonKind.PEER_CATEGORY if is_peer else ReasonKind.SAME_CATEGORY
        blocks += _find_categories(features, ids, kind)[is_peer:]
    for index, column in enumerate(schema.select("location")):
        kind = ReasonKind.PEER_DISTANCE if is_peer else ReasonKind.DISTANCE
        points = features.gather_location(index, ids)
        blocks += _find_distances(points, ids, schema.columns.index(column), kind)[is_peer:]
    return blocks


def _list_slots(features: FeatureTensors, *roles: str) -> tuple[np.ndarray, list[int]]:
    """Returns the slots that have one of `roles`, and the index of each one's column."""
    schema, slots = features.schema, np.flatnonzero(np.isin(features.layout.roles, roles))
    fields = schema.fields
    return slots, [schema.columns.index(fields[x].column) for x in features.layout.fields[slots]]


def _find_names(features: FeatureTensors, pair: tf.Tensor) -> list[_Block]:
    """Finds each end's name in the other's name and texts. An early mention has a higher level."""
    (slot,), (column,) = _list_slots(features, "name")
    slots, columns = _list_slots(features, "name_words", "text")
    terms = features.gather_terms(pair, [slot, *slots])
    names = terms[..., :1] + tf.minimum(terms[..., :1], 1) - 1  # -1 if missing, unlike padding
    is_same = as_int(tf.equal(names[:, 0], terms[:, 1, :1]))
    levels = np.int32(3) - np.log1p(features.layout.offsets[slots]).astype(np.int32).clip(max=2)
    levels = (1 - is_same) * levels  # a namesake only repeats its own name
    blocks = [_Block([(ReasonKind.SAME_NAME, column, False)], is_same)]
    for end, kind in enumerate([ReasonKind.ENTITY_CONTAINS_NAME, ReasonKind.ANSWER_CONTAINS_NAME]):
        hits = as_int(tf.equal(terms[:, 1 - end, 1:], names[:, end]))
        blocks.append(_Block([(kind, x, False) for x in columns], hits * levels))
    return blocks


def _find_categories(features: FeatureTensors, ids: tf.Tensor, kind: int) -> list[_Block]:
    """Finds the categories of the first of each row of `ids` in the second, and in the others.

    The level rises with a category's rarity, and with its enrichment among the others.
    """
    slots, columns = _list_slots(features, "category")
    terms = features.gather_terms(ids, slots.tolist())
    own = terms[:, 0]
    targets = own + tf.minimum(own, 1) - 1
    is_equal = as_float(tf.equal(terms[:, 1:, None], targets[:, None, :, None]))
    hits = tf.reduce_max(is_equal, axis=-1)  # [n, 1 + known answers, slots]
    idf, hashes, known = features.gather_idf(own), features.gather("hashes", own), hits[:, 1:]
    known_count = tf.reduce_sum(as_float(ids[:, 2:] >= 0), axis=1, keepdims=True)
    counts = tf.reduce_sum(known, axis=1)
    enrichment = counts / tf.maximum(known_count, 1.0) * (tf.exp(idf) - 1.0)
    levels = _to_level(tf.math.log(enrichment + 1e-6) / math.log(2) + 2.0, tf.minimum(counts, 1.0))
    # The example is the known answer that has the most categories in common.
    similarity = known * tf.reduce_sum(known, axis=-1, keepdims=True)
    examples = batch_gather(ids[:, 2:], tf.argmax(similarity, axis=1, output_type=tf.int32))
    conditions = [[(int(kind), x, y) for x in columns] for y in (False, True)]
    return [
        _Block(conditions[0], _to_level(idf + 1.0, hits[:, 0]), hashes),
        _Block(conditions[1], levels, hashes, examples),
    ]


def _find_distances(points: tf.Tensor, ids: tf.Tensor, column: int, kind: int) -> list[_Block]:
    """Measures from the first of each row of `ids` to the second, and to the nearest other."""
    is_present = as_float(tf.reduce_sum(points * points, axis=-1) > 0.5)
    squares = tf.reduce_sum(tf.square(points[:, 1:] - points[:, :1]), axis=-1)
    squares += 8.0 * (1.0 - is_present[:, 1:] * is_present[:, :1])  # a chord is at most 2
    nearest, index = tf.math.top_k(-squares[:, 1:], 1)
    squares = tf.concat([squares[:, :1], -nearest], axis=1)
    meters = tf.sqrt(squares) * float(EARTH_RADIUS)
    levels = _to_level(16.0 - tf.math.log(meters + 1.0) / math.log(3), as_float(squares < 6.0))
    return [
        _Block(
            [(int(kind), column, bool(i))], levels[:, i : i + 1], as_int(meters[:, i : i + 1]), x
        )
        for i, x in enumerate([None, batch_gather(ids[:, 2:], index)])
    ]


def _to_level(strengths: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return as_int(tf.clip_by_value(strengths, 1.0, _LEVELS - 1.0) * mask)
