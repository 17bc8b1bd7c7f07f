"""Converts a feature table to bags of term ids and a dense block. This needs NumPy alone.

`raw_input.py` does the same in the inference graph, for the result of `prepare_raw_input`.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.entity_features import EntityFeatures
from tfkge.features import tokenization
from tfkge.features.schema import FeatureSchema
from tfkge.features.tokenization import Bags, hash_rows, split_words

QUANTILE_BINS = 32
MIN_BIN_WIDTH = 1e-30

_MAX_VALUE = 1e37  # the difference of two values must be finite in float32
_MAX_UNPRUNED_TERMS = 50_000


class Preprocessed(NamedTuple):
    """The features of `[n]` entities.

    Attributes:
        schema: the columns.
        hashes: `[terms]` int32, the hash of each term id. Those of the training table are sorted.
            Id 0 is reserved for padding.
        knots: `[numbers, QUANTILE_BINS + 1]` float32 quantiles of each number or date column.
        bags: the term ids of each of `schema.fields`.
        dense: `[n, schema.dense_width]` float32. For `schema.dense_columns`, it has each number's
            quantile scaled to [-1, 1], each location's unit vector and each user vector at unit
            length, all 0 if missing; and then, for each column, 1 if it is present, else 0.
    """

    schema: FeatureSchema
    hashes: np.ndarray
    knots: np.ndarray
    bags: list[Bags]
    dense: np.ndarray


def preprocess(features: EntityFeatures) -> Preprocessed:
    """Fits the schema, the vocabulary and the quantiles to `features`, and applies them."""
    schema = FeatureSchema.from_features(features)
    knots = np.zeros((len(schema.select("number", "date")), QUANTILE_BINS + 1), np.float32)
    for row, column in zip(knots, features.select("number", "date"), strict=True):
        if len(values := column.values[np.isfinite(column.values)]):
            levels = np.linspace(0, 1, len(row))
            row[:] = np.quantile(values.clip(-_MAX_VALUE, _MAX_VALUE), levels)
    result = preprocess_rows(schema, np.zeros(1, np.int32), knots, features)
    return _prune_vocabulary(result) if len(result.hashes) > _MAX_UNPRUNED_TERMS else result


def preprocess_rows(
    schema: FeatureSchema, hashes: np.ndarray, knots: np.ndarray, features: EntityFeatures
) -> Preprocessed:
    """Preprocesses more rows of a table. Terms that `hashes` lacks get the next ids.

    The vocabulary has words, affixes, categories, whole names and the bigrams of unspaced scripts.
    Any other n-gram is dropped, so a longer one in a bag is the mention of a name.
    """
    fields, terms = _hash_fields(schema, features), [hashes[:0]]
    for field, bags in zip(schema.fields, fields, strict=True):
        if field.role in ("name_words", "text"):
            terms.append(np.unique(bags.terms[:: tokenization.MAX_NGRAM_LENGTH]))
            terms.append(tokenization.find_unspaced_bigrams(bags))
        else:
            terms.append(bags.terms)
    hashes = np.concatenate([hashes, np.sort(np.setdiff1d(np.concatenate(terms), hashes))])
    dense = _compute_dense(schema, knots, _stack_values(schema, features))
    return Preprocessed(schema, hashes, knots, [_look_up_terms(x, hashes) for x in fields], dense)


def prepare_raw_input(
    schema: FeatureSchema, features: EntityFeatures
) -> tuple[np.ndarray, np.ndarray]:
    """Prepares the fixed-shape input of the graph, for `[n]` new entities.

    Returns:
        `terms`: `[n, schema.input_widths[0]]` int32 hashes of each field, padded with -1.
        `values`: `[n, schema.input_widths[1]]` float32 cells of `schema.dense_columns`, with 0 if
        missing; and then, for each column, 1 if it is present, else 0.
    """
    fields = zip(schema.fields, _hash_fields(schema, features), strict=True)
    terms = [np.zeros((len(features), 0), np.int32), *(x.pad(field.width) for field, x in fields)]
    return np.hstack(terms), _stack_values(schema, features)


def _prune_vocabulary(result: Preprocessed) -> Preprocessed:
    """Drops the affixes and the words of text that occur once. They link no two entities."""
    is_kept = np.arange(len(result.hashes)) == 0
    is_kept |= (
        np.bincount(np.concatenate([x.terms for x in result.bags]), minlength=len(is_kept)) > 1
    )
    for field, bags in zip(result.schema.fields, result.bags, strict=True):
        is_kept[bags.terms] |= field.role not in ("affixes", "text")
    ids = np.cumsum(is_kept, dtype=np.int32) - 1
    kept = [Bags(x.starts, ids[x.terms]).filter(is_kept[x.terms]) for x in result.bags]
    return result._replace(hashes=result.hashes[is_kept], bags=kept)


def _hash_fields(schema: FeatureSchema, features: EntityFeatures) -> list[Bags]:
    cells, fields = {column.name: column.values for column in features.columns}, []
    for name, kind, width in schema.columns:
        if kind == "name":
            rows = [split_words(text) for text in cells[name]]
            words = hash_rows(rows, width)
            fields += [tokenization.hash_phrases(words), tokenization.hash_ngrams(words)]
            fields.append(hash_rows(map(tokenization.list_affixes, rows), 2 * width))
        elif kind == "text":
            fields.append(tokenization.hash_ngrams(hash_rows(map(split_words, cells[name]), width)))
        elif kind in ("category", "categories"):
            fields.append(hash_rows(([f"{name}={x}" for x in row] for row in cells[name]), width))
    return fields


def _look_up_terms(bags: Bags, hashes: np.ndarray) -> Bags:
    """Replaces each hash by its index in `hashes`, and drops those that are absent."""
    ids = pc.index_in(bags.terms, pa.array(hashes)).fill_null(-1).to_numpy()
    return Bags(bags.starts, ids).filter(ids >= 0)


def _stack_values(schema: FeatureSchema, features: EntityFeatures) -> np.ndarray:
    cells = {column.name: column.values for column in features.columns}
    blocks, flags = [np.zeros((len(features), 0))], []
    for column in schema.dense_columns:
        values = cells[column.name].reshape(len(features), column.width)
        flags.append(np.isfinite(values).all(axis=1, keepdims=True))
        blocks.append(np.where(flags[-1], values, 0).clip(-_MAX_VALUE, _MAX_VALUE))
    return np.hstack(blocks + flags, dtype=np.float32)


def _compute_dense(schema: FeatureSchema, knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    columns = schema.dense_columns
    *cells, flags = np.split(values, np.cumsum([x.width for x in columns], dtype=int), axis=1)
    blocks = []
    for index, (column, cell) in enumerate(zip(columns, cells, strict=True)):
        if column.kind == "location":
            latitude, longitude = np.radians(cell, dtype=np.float64).T
            radius = np.cos(latitude)
            axes = radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)
            block = np.stack(axes, axis=1)
        elif column.kind == "vector":
            block = cell / np.maximum(np.linalg.norm(cell, axis=1, keepdims=True), 1e-12)
        else:
            # Each bin adds -1 below it, 1 above it, and in between is linear: a tie gives 0.
            lower, upper = knots[index, :-1], knots[index, 1:]
            widths = np.maximum(upper - lower, MIN_BIN_WIDTH)
            distances = ((cell - lower) + (cell - upper)).clip(-widths, widths)
            block = (distances / widths).mean(axis=1, keepdims=True)
        blocks.append(block * flags[:, index, None])
    return np.hstack([*blocks, flags], dtype=np.float32)
