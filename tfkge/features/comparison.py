"""The re-ranker's columns that compare entities' features, in TFLite builtin operations.

A name that starts with `answers_` compares the candidate with the query's known answers. One that
starts with `entities_` compares the query entity with the entities that have the candidate as a
known answer. A comparison with a missing value is 0.
"""

from typing import NamedTuple

import numpy as np

from tfkge.backend import tf
from tfkge.features.index import NUMBER_SCALE
from tfkge.features.schema import FeatureSchema
from tfkge.features.tensors import FeatureTensors, SlotLayout, project
from tfkge.ops.rows import as_float, as_int, batch_gather, scatter_add, scatter_max

# Columns of a table beyond these limits are pooled, except locations and vectors, which are left
# to the encoder.
_MAX_COLUMNS, _MAX_CATEGORY_GROUPS, _MIN_NUMBER_GROUPS, _MAX_POINT_COLUMNS = 64, 5, 2, 2
_MIN_QUANTILE_GAP, _MIN_SQUARED_CHORD = 0.002, (0.1 / 6371) ** 2  # 100 m
_NUMBER_COLUMNS = "candidate_{}", "entity_{}", "{}_proximity", "answers_{}", "entities_{}"
_POINT_COLUMNS = "{}", "answers_{}_max", "answers_{}_mean", "entities_{}_max", "entities_{}_mean"


class _Match(NamedTuple):
    """A column that sums over the terms that two groups of slots have in common."""

    name: str
    source: str  # the group of the query entity, or of its known answers
    target: str  # the group of the candidate
    is_cosine: bool  # weighted by IDF, and otherwise by position


_TEXT_MATCHES = (
    _Match("same_name", "name", "name", False),
    _Match("name_contains", "name_words", "name", False),
    _Match("name_contained", "name", "name_words", False),
    _Match("mentions", "text", "name", False),
    _Match("mentioned", "name", "text", False),
    _Match("name_cosine", "name_words", "name_words", True),
    _Match("affix_cosine", "affixes", "affixes", True),
    _Match("text_cosine", "text", "text", True),
    _Match("name_text_cosine", "name_words", "text", True),
    _Match("text_name_cosine", "text", "name_words", True),
    _Match("answers_mentions", "text", "name", False),
    _Match("answers_mentioned", "name", "text", False),
    _Match("answers_name_cosine", "name_words", "name_words", True),
    _Match("answers_affix_cosine", "affixes", "affixes", True),
    _Match("answers_text_cosine", "text", "text", True),
)


class _Ids(NamedTuple):
    """The ids that `[batch]` queries compare, with -1 for padding."""

    sources: tf.Tensor  # [batch, 1 + answers]: the query entity, and then its known answers
    candidates: tf.Tensor  # [batch, n]
    entities: tf.Tensor  # [batch, n * m]: the known entities of each candidate

    def concatenate(self) -> tf.Tensor:
        return tf.concat(list(self), axis=1)

    def split(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Inverts `concatenate` on gathered rows. The last is `[batch, n, m, width]`."""
        sources, candidates, entities = tf.split(values, [x.shape[1] for x in self], axis=1)
        size = candidates.shape[1]
        shape = [-1, size, entities.shape[1] // size, values.shape[2]]
        return sources, candidates, tf.reshape(entities, shape)


class _TermGroups:
    """The groups of slots that are normalized together: a role, or some category columns."""

    def __init__(self, schema: FeatureSchema) -> None:
        layout = SlotLayout(schema)
        ranks = np.cumsum([field.role == "category" for field in schema.fields], dtype=int) - 1
        self.of_slots = [
            f"category{ranks[field] % _MAX_CATEGORY_GROUPS}" if role == "category" else str(role)
            for field, role in zip(layout.fields, layout.roles, strict=True)
        ]
        self.names = list(dict.fromkeys(self.of_slots))
        self.membership = np.equal.outer(self.of_slots, self.names)  # [slots, groups]
        categories = [x for x in self.names if x.startswith("category")]
        self.matches = [x for x in _TEXT_MATCHES if {x.source, x.target} <= {*self.names}]
        for prefix in ("", "answers_"):
            self.matches += [_Match(f"{prefix}{x}_cosine", x, x, True) for x in categories]
        # Gathering whole texts for every known entity of every candidate would be too slow.
        self.entity_groups = (["name"] if {"name", "text"} <= {*self.names} else []) + categories
        self.query_norms = [x for x in ("name", "text") if x in self.names]
        self.candidate_norms = self.query_norms + categories

    def list_columns(self) -> list[str]:
        names = [match.name for match in self.matches]
        names += [f"entities_{x}_match" for x in self.entity_groups]
        names += [f"candidate_{x}_norm" for x in self.candidate_norms]
        names += [f"entity_{x}_norm" for x in self.query_norms]
        return names + ["candidate_name_count", "entity_name_count"] * ("name" in self.names)


def list_comparison_columns(schema: FeatureSchema) -> list[str]:
    """Names the columns of `compare_features`."""
    groups = range(_count_number_groups(schema))
    numbers = [pattern.format(f"number{i}") for pattern in _NUMBER_COLUMNS for i in groups]
    return _list_term_and_point_columns(schema) + numbers


def compare_features(
    features: FeatureTensors,
    entities: tf.Tensor,
    candidates: tf.Tensor,
    known_answers: tf.Tensor,
    known_entities: tf.Tensor,
) -> tf.Tensor:
    """Computes `[batch, n, columns]` values, in the order of `list_comparison_columns`.

    Args:
        features: the features of all entities.
        entities: `[batch]` query entities.
        candidates: `[batch, n]` ids, or -1 for padding.
        known_answers: `[batch, a]` known answers of each query, or -1.
        known_entities: `[batch, n, m]` entities of which each candidate is a known answer, or -1.
    """
    schema = features.schema
    flat = tf.reshape(known_entities, [-1, candidates.shape[1] * known_entities.shape[2]])
    ids = _Ids(tf.concat([tf.expand_dims(entities, 1), known_answers], axis=1), candidates, flat)
    blocks = _compare_terms(features, ids) if schema.fields else []
    for kind, index in _list_point_columns(schema):
        gather = features.gather_location if kind == "location" else features.gather_vector
        blocks += _compare_points(*ids.split(gather(index, ids.concatenate())), kind == "location")
    if schema.select("number", "date"):
        blocks.append(_compare_numbers(features, ids))
    return tf.concat(blocks, axis=-1)


def _list_point_columns(schema: FeatureSchema) -> list[tuple[str, int]]:
    counts = {"location": len(schema.select("location")), "vector": len(schema.select("vector"))}
    return [(x, i) for x, count in counts.items() for i in range(min(count, _MAX_POINT_COLUMNS))]


def _list_term_and_point_columns(schema: FeatureSchema) -> list[str]:
    points = [x.format(f"{k}{i}") for k, i in _list_point_columns(schema) for x in _POINT_COLUMNS]
    return (_TermGroups(schema).list_columns() if schema.fields else []) + points


def _count_number_groups(schema: FeatureSchema) -> int:
    available = (_MAX_COLUMNS - len(_list_term_and_point_columns(schema))) // len(_NUMBER_COLUMNS)
    return min(len(schema.select("number", "date")), max(available, _MIN_NUMBER_GROUPS))


def _compare_terms(features: FeatureTensors, ids: _Ids) -> list[tf.Tensor]:
    """Joins by term id: a scratch table maps each term of the sources to a row of its weights."""
    layout, groups = features.layout, _TermGroups(features.schema)
    (source_count, size), width = (x.shape[1] for x in ids[:2]), len(layout.roles)

    def split_rows(values: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(values, [source_count, size], axis=1)

    terms = features.gather_terms(tf.concat(ids[:2], axis=1))
    squared_idf = tf.square(features.gather_idf(terms))
    squared_norms = project(squared_idf, groups.membership)
    if (unknown_counts := features.count_unknown_terms(tf.concat(ids[:2], axis=1))) is not None:
        # As in an appended row, such a term has one entity. Every new name is one.
        row_count = as_float(tf.shape(features.tensors["feature_starts"])[0])
        unknown_counts = project(unknown_counts, groups.membership[layout.offsets == 0])
        squared_norms += unknown_counts * tf.square(tf.math.log(1.0 + row_count))
    source_terms, candidate_terms = split_rows(terms)
    source_scales, candidate_scales = split_rows(tf.math.rsqrt(squared_norms + 1e-6))

    # Each slot of a source has a weight for position and one for cosines. Answers are averaged.
    position_weights = as_float(tf.minimum(source_terms, 1)) * layout.position_weights
    cosine_weights = squared_idf[:, :source_count] * project(source_scales, groups.membership.T)
    is_answer = np.minimum(np.arange(source_count, dtype=np.float32), 1)
    count = tf.reduce_sum(as_float(ids.sources[:, 1:] >= 0), axis=1, keepdims=True)
    shares = is_answer / tf.maximum(count, 1.0) + (1 - is_answer)
    weights = tf.stack([position_weights, cosine_weights], axis=-1) * shares[..., None, None]
    slot_count = source_count * width
    source_terms = tf.reshape(source_terms, [-1, slot_count])
    numbers = as_float(tf.minimum(source_terms, 1)) * np.arange(1, slot_count + 1, dtype="f4")
    term_rows = scatter_max(source_terms, numbers, tf.shape(features.tensors["feature_idf"])[0])

    def find_rows(terms: tf.Tensor) -> tf.Tensor:
        return as_int(batch_gather(term_rows, terms))

    used, channels = np.unique(layout.roles, return_inverse=True)
    channel_count = 2 * len(used)
    offsets = (is_answer[:, None] * len(used) + channels).astype(np.int32).ravel()
    table = scatter_add(
        find_rows(source_terms) * channel_count + offsets,
        tf.reshape(weights, [-1, slot_count, 2]),
        (slot_count + 1) * channel_count,
    )
    table = tf.reshape(table, [-1, slot_count + 1, 2 * channel_count])

    selection = np.zeros((width, 2, len(used), 2, len(groups.matches)), np.float32)
    for column, (name, source, target, is_cosine) in enumerate(groups.matches):
        side, channel = int(name.startswith("answers_")), channels[groups.of_slots.index(source)]
        slots = np.equal(groups.of_slots, target) * (1 if is_cosine else layout.position_weights)
        selection[:, side, channel, int(is_cosine), column] = slots
    shared = batch_gather(table, find_rows(tf.reshape(candidate_terms, [-1, size * width])))
    shared = tf.reshape(shared, [-1, size, width * 2 * channel_count])
    scaled = np.array(
        [[x.is_cosine and x.target == y for x in groups.matches] for y in groups.names]
    )
    scales = project(candidate_scales, scaled) + np.float32(~scaled.any(axis=0))
    blocks = [project(shared, selection.reshape(-1, len(groups.matches))) * scales]

    if groups.entity_groups:
        # The query entity's weight of a term: by position in a text, or a category's cosine weight.
        mixture = np.zeros((2, len(used), 2), np.float32)
        for role, weight in (("text", 0), ("category", 1)):
            mixture[0, channels[layout.roles == role], weight] = 1
        slots = np.flatnonzero(np.isin(groups.of_slots, groups.entity_groups))
        membership = np.equal.outer(np.array(groups.of_slots)[slots], groups.entity_groups)
        entity_terms = features.gather_terms(ids.entities, slots.tolist())
        shared = batch_gather(
            project(table, mixture.reshape(-1, 1))[..., 0], find_rows(entity_terms)
        )
        shared = project(shared, membership)
        if (is_name := np.equal(groups.entity_groups, "name")).sum() < len(is_name):
            norms = project(tf.square(features.gather_idf(entity_terms)), membership & ~is_name)
            shared *= tf.math.rsqrt(norms + np.float32(is_name + 1e-6))
        shape = [-1, size, ids.entities.shape[1] // size]
        count = tf.reduce_sum(tf.reshape(as_float(ids.entities >= 0), [*shape, 1]), axis=2)
        total = tf.reduce_sum(tf.reshape(shared, [*shape, len(is_name)]), axis=2)
        blocks.append(total / tf.maximum(count, 1.0))

    def append_both_ends(values: tf.Tensor, candidate: list[int], entity: list[int]) -> None:
        """Appends columns of the candidates' rows of `values`, and then of the query entity's."""
        blocks.append(tf.gather(values[:, source_count:], candidate, axis=2))
        if entity:
            blocks.append(tf.tile(tf.gather(values[:, :1], entity, axis=2), [1, size, 1]))

    norms = (groups.candidate_norms, groups.query_norms)
    append_both_ends(
        tf.math.log(squared_norms + 1.0), *([groups.names.index(x) for x in y] for y in norms)
    )
    if "name" in groups.names:
        slot = groups.of_slots.index("name")
        counts = as_float(features.gather("name_counts", terms[..., slot : slot + 1]))
        if unknown_counts is not None:
            counts += tf.gather(unknown_counts, [groups.names.index("name")], axis=2)
        append_both_ends(tf.math.log(counts + 1.0), [0], [0])
    return blocks


def _compare_points(
    sources: tf.Tensor, candidates: tf.Tensor, entities: tf.Tensor, is_location: bool
) -> list[tf.Tensor]:
    """Compares locations by log(the Earth's diameter / their chord), and vectors by 1 + cosine."""

    def compute_presence(points: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.reduce_sum(points * points, axis=-1) * 1e3, 1.0)

    def compute_similarity(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        # Differences, because the dot product of nearby locations loses kilometers in float32.
        squares = tf.reduce_sum(tf.square(left - right), axis=-1)
        return -0.5 * tf.math.log(0.25 * (squares + _MIN_SQUARED_CHORD))

    def pool(similarities: tf.Tensor, mask: tf.Tensor) -> list[tf.Tensor]:
        similarities *= mask
        total, count = (tf.reduce_sum(x, axis=-1, keepdims=True) for x in (similarities, mask))
        return [tf.reduce_max(similarities, axis=-1, keepdims=True), total / tf.maximum(count, 1.0)]

    if is_location:
        forward = compute_similarity(candidates[:, :, None], sources[:, None])
        backward = compute_similarity(entities, sources[:, None, :1])
    else:
        forward = 1.0 + tf.matmul(candidates, sources, transpose_b=True)
        flat = tf.reshape(entities, [-1, entities.shape[1] * entities.shape[2], entities.shape[3]])
        backward = 1.0 + tf.matmul(sources[:, :1], flat, transpose_b=True)
        backward = tf.reshape(backward, [-1, *entities.shape[1:3]])
    has_source = compute_presence(sources)[:, None]
    mask = compute_presence(candidates)[..., None] * has_source
    return [
        forward[..., :1] * mask[..., :1],
        *pool(forward[..., 1:], mask[..., 1:]),
        *pool(backward, compute_presence(entities) * has_source[..., :1]),
    ]


def _compare_numbers(features: FeatureTensors, ids: _Ids) -> tf.Tensor:
    """Computes 1 + each end's quantile, and the negative log of differences between quantiles."""

    def average(codes: tf.Tensor, axis: int) -> tf.Tensor:
        count = tf.reduce_sum(tf.minimum(codes, 1.0), axis=axis)
        return tf.reduce_sum(codes, axis=axis) / tf.maximum(count, 1.0)

    sources, candidates, entities = ids.split(features.gather_numbers(ids.concatenate()))
    size, number_count = candidates.shape[1:]
    entity = tf.tile(sources[:, :1], [1, size, 1])
    answers = tf.tile(average(sources[:, 1:], 1)[:, None], [1, size, 1])
    left = tf.concat([candidates, candidates, entity], axis=-1)
    right = tf.concat([entity, answers, average(entities, 2)], axis=-1)
    proximity = -tf.math.log(tf.abs(left - right) * (1 / NUMBER_SCALE) + _MIN_QUANTILE_GAP)
    ends = left[..., number_count:]
    values = tf.concat([ends * (1 / NUMBER_SCALE) + 1.0, proximity], axis=-1)
    mask = tf.minimum(tf.concat([ends, tf.minimum(left, right)], axis=-1), 1.0)
    group_count = _count_number_groups(features.schema)
    if group_count == number_count:
        return values * mask
    membership = np.eye(group_count)[np.arange(number_count) % group_count]
    pooling = np.kron(np.eye(len(_NUMBER_COLUMNS)), membership)
    return project(values * mask, pooling) / tf.maximum(project(mask, pooling), 1.0)
