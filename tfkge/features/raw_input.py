"""`preprocess_rows` inside the graph, for the raw input of new entities."""

import math
from typing import NamedTuple

import numpy as np

from tfkge.backend import tf
from tfkge.features.preprocessing import MIN_BIN_WIDTH, QUANTILE_BINS
from tfkge.features.schema import FeatureSchema
from tfkge.features.tokenization import MAX_NGRAM_LENGTH
from tfkge.ops.rows import as_float, as_int, scatter_add
from tfkge.ops.stored import Tensors, decode_rows

_SEARCH_ARITY, _SEARCH_STEPS = 16, 7


class ParsedInput(NamedTuple):
    """The counterparts of `Preprocessed.bags` and `Preprocessed.dense`, for `[batch]` entities."""

    bags: list[tf.Tensor]  # `[batch, field.width]` term ids in order, and then -1 for padding
    dense: tf.Tensor | None  # `[batch, schema.dense_width]`, if that is not 0
    unknown_counts: tf.Tensor | None = None  # `[batch, fields]`: words and names that were dropped


def parse_raw_input(
    schema: FeatureSchema, tensors: Tensors, terms: tf.Tensor | None, values: tf.Tensor | None
) -> ParsedInput:
    """Parses the results of `prepare_raw_input`, by `feature_hashes` and `feature_knots`.

    A term that the training table lacks is dropped. An input of width 0 is not read.
    """
    bags, unknown_counts = [], None
    if terms is not None and schema.fields:
        ids = _look_up_terms(tensors["feature_hashes"], terms)
        widths = [field.width for field in schema.fields]
        bags = [compact_ids(x, x.shape[1]) for x in tf.split(ids, widths, axis=1)]
        unknown_counts = tf.matmul(as_float((terms >= 0) & (ids < 0)), _mark_unigrams(schema))
    dense = _compute_dense(schema, tensors, values) if schema.dense_width else None
    return ParsedInput(bags, dense, unknown_counts)


def compact_ids(ids: tf.Tensor, width: int) -> tf.Tensor:
    """Returns the first `width` non-negative ids in each row of `[batch, n]`, padded with -1."""
    if ids.shape[1] == width == 1:
        return ids
    columns = tf.minimum(tf.cumsum(as_int(ids >= 0), axis=1, exclusive=True), width)
    return scatter_add(columns, ids + 1, width + 1)[:, :width] - 1


def _mark_unigrams(schema: FeatureSchema) -> np.ndarray:
    """Returns `[raw slots, fields]`: 1 for each slot of a field, other than its longer n-grams."""
    marks = np.zeros((schema.input_widths[0], len(schema.fields)), np.float32)
    start = 0
    for index, (role, _, width, _) in enumerate(schema.fields):
        step = MAX_NGRAM_LENGTH if role in ("name_words", "text") else 1
        marks[start : start + width : step, index], start = 1, start + width
    return marks


def _look_up_terms(hashes: tf.Tensor, terms: tf.Tensor) -> tf.Tensor:
    """Finds `terms` in the sorted `hashes`, by a k-ary search, which takes few operations."""
    last, indices = tf.shape(hashes)[0] - 1, tf.zeros_like(terms)
    targets = tf.expand_dims(terms, -1)
    for step in reversed(range(_SEARCH_STEPS)):
        stride = _SEARCH_ARITY**step
        probes = tf.expand_dims(indices, -1) + tf.range(1, _SEARCH_ARITY) * stride
        is_below = tf.gather(hashes, tf.minimum(probes, last)) <= targets
        indices += tf.reduce_sum(as_int(is_below), axis=-1) * stride
    indices = tf.minimum(indices, last)
    return (indices + 1) * as_int(tf.equal(tf.gather(hashes, indices), terms)) - 1


def _compute_dense(schema: FeatureSchema, tensors: Tensors, values: tf.Tensor) -> tf.Tensor:
    columns, number_count = schema.dense_columns, len(schema.select("number", "date"))
    flags, blocks = values[:, -len(columns) :], []
    if number_count:
        knots = decode_rows(tensors, "feature_knots", QUANTILE_BINS + 1)
        knots = tf.reshape(knots, [number_count, QUANTILE_BINS + 1])
        lower, upper = knots[:, :-1], knots[:, 1:]
        cells = tf.expand_dims(values[:, :number_count], -1)
        widths = tf.maximum(upper - lower, MIN_BIN_WIDTH)
        distances = tf.minimum(tf.maximum((cells - lower) + (cells - upper), -widths), widths)
        blocks.append(tf.reduce_mean(distances / widths, axis=-1) * flags[:, :number_count])
    start = number_count
    for index, column in list(enumerate(columns))[number_count:]:
        cell, start = values[:, start : start + column.width], start + column.width
        if column.kind == "location":
            radians = cell * (math.pi / 180)
            cosines, sines = tf.cos(radians), tf.sin(radians)
            plane = tf.concat([cosines[:, 1:], sines[:, 1:]], axis=1) * cosines[:, :1]
            block = tf.concat([plane, sines[:, :1]], axis=1)
        else:
            block = cell / tf.maximum(tf.sqrt(tf.reduce_sum(cell * cell, 1, keepdims=True)), 1e-12)
        blocks.append(block * flags[:, index : index + 1])
    return tf.concat([*blocks, flags], axis=1)
