"""Builds the feature index: the arrays that the graph compares entities by. This needs NumPy alone.

| `feature_` + | Holds |
|---|---|
| `hashes`, `knots` | Those of `Preprocessed` |
| `idf` | Each term's IDF, times `IDF_SCALE`. It is 0 for a stop word, which is not stored |
| `starts`, `counts`, `terms` | Each entity's offset in `terms`, and its count for each field |
| `posting_starts`, `postings` | Each term's entities. Those whose whole name it is come first |
| `name_counts` | The number of those |
| `numbers` | Each entity's quantiles, from 1 to `NUMBER_SCALE + 1`, or 0 if missing |
| `location_<i>` | Each entity's unit vector, in fixed point |
| `vector_<i>`, `projection_<i>` | Each entity's user vector; the fixed-point map that narrowed it |

Entity `e` is row `e + 1`. Row 0 is an entity with no features, so the id -1 needs no mask. Only
`knots` and `vector_<i>` are float32, and a kind that the table lacks has no arrays.
"""

from collections.abc import Mapping

import numpy as np

from tfkge.data.entity_features import EntityFeatures
from tfkge.features.preprocessing import QUANTILE_BINS, Preprocessed, preprocess_rows
from tfkge.features.schema import FeatureSchema
from tfkge.features.tokenization import Bags

Arrays = dict[str, np.ndarray]

IDF_SCALE, NUMBER_SCALE, FIXED_POINT_SCALE = 12, 2**14, 2**23
MAX_POSTINGS = 32  # of each term: as a whole name, and again otherwise
MAX_VECTOR_WIDTH = 64

_STOP_WORD_SHARE, _MIN_STOP_WORD_COUNT = 0.07, 50


def build_feature_index(table: Preprocessed) -> Arrays:
    """Builds the arrays of the entities of `table`."""
    arrays = {"feature_knots": table.knots} if len(table.knots) else {}
    for index, vectors in enumerate(_split_dense(table)[2]):
        if vectors.shape[1] > MAX_VECTOR_WIDTH:
            axes = np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -MAX_VECTOR_WIDTH:]
            arrays[f"feature_projection_{index}"] = _encode_fixed_point(axes)
    for name, rows in _encode_dense(table, arrays).items():
        missing = FIXED_POINT_SCALE if "location" in name else 0
        arrays[name] = np.pad(rows, [(1, 0), (0, 0)], constant_values=missing)
    if table.schema.fields:
        arrays["feature_idf"] = _compute_idf(table, len(table.dense))
        arrays["feature_counts"] = np.zeros((1, len(table.bags)), np.int32)
        arrays["feature_terms"] = np.zeros(1, np.int32)
        arrays |= _append_terms(table, arrays)
    return arrays


def append_to_feature_index(
    schema: FeatureSchema, arrays: Mapping[str, np.ndarray], features: EntityFeatures
) -> tuple[Arrays, Arrays]:
    """Adds entities, with the next ids. Existing rows, term ids and IDFs do not change.

    New terms follow the sorted `feature_hashes`, so `parse_raw_input` cannot use the result.

    Args:
        schema: the columns of the index.
        arrays: the index, with its integer arrays as int32. `feature_vector_<i>` is not read.
        features: the new rows.

    Returns:
        The integer arrays that change, in full, and the new rows of each `feature_vector_<i>`.
    """
    hashes = arrays.get("feature_hashes", np.zeros(1, np.int32))
    knots = arrays.get("feature_knots", np.zeros((0, QUANTILE_BINS + 1), np.float32))
    table = preprocess_rows(schema, hashes, knots, features)
    rows = _encode_dense(table, arrays)
    vectors = {name: rows.pop(name) for name in list(rows) if "vector" in name}
    changed = {x: np.concatenate([arrays[x], rows[x]]) for x in rows.keys() & arrays.keys()}
    if schema.fields:
        idf = _compute_idf(table, len(arrays["feature_counts"]) - 1 + len(features))
        changed["feature_idf"] = np.concatenate([arrays["feature_idf"], idf[len(hashes) :]])
        changed |= _append_terms(table, {**arrays, **changed})
    return changed, vectors


def _split_dense(table: Preprocessed) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Returns the numbers' codes, and the blocks of each location and of each user vector."""
    schema, count = table.schema, len(table.knots)
    location_count = len(schema.select("location"))
    widths = [count, *[3] * location_count, *(x.width for x in schema.select("vector"))]
    numbers, *blocks, flags = np.split(table.dense, np.cumsum(widths), axis=1)
    codes = np.rint((numbers + 1) * (NUMBER_SCALE / 2) + 1) * flags[:, :count]
    return codes.astype(np.int32), blocks[:location_count], blocks[location_count:]


def _encode_dense(table: Preprocessed, arrays: Mapping[str, np.ndarray]) -> Arrays:
    numbers, locations, vectors = _split_dense(table)
    rows = {"feature_numbers": numbers} if numbers.shape[1] else {}
    rows |= {f"feature_location_{i}": _encode_fixed_point(x) for i, x in enumerate(locations)}
    for index, values in enumerate(vectors):
        if (codes := arrays.get(f"feature_projection_{index}")) is not None:
            values = values @ (codes / FIXED_POINT_SCALE - 1).astype(np.float32)
        rows[f"feature_vector_{index}"] = np.ascontiguousarray(values)
    return rows


def _encode_fixed_point(values: np.ndarray) -> np.ndarray:
    """Encodes values in [-1, 1] as integers, which an export does not quantize."""
    return np.rint((values.astype(np.float64) + 1) * FIXED_POINT_SCALE).astype(np.int32)


def _compute_idf(table: Preprocessed, entity_count: int) -> np.ndarray:
    term_count = len(table.hashes)
    keys = np.concatenate([x.rows.astype(np.int64) * term_count + x.terms for x in table.bags])
    frequencies = np.bincount(keys[_mark_first(keys)] % term_count, minlength=term_count)
    is_stop_word = frequencies > max(_STOP_WORD_SHARE * entity_count, _MIN_STOP_WORD_COUNT)
    for field, bags in zip(table.schema.fields, table.bags, strict=True):
        is_stop_word[bags.terms] &= field.role not in ("name", "category")
    is_stop_word[0] = True  # padding
    idf = np.log1p(entity_count / frequencies.clip(1)) * ~is_stop_word
    return np.rint(idf * IDF_SCALE).astype(np.int32)


def _append_terms(table: Preprocessed, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Appends the bags of `table` to the forward index, and inverts the result."""
    idf, fields = arrays["feature_idf"], []
    for field, bags in zip(table.schema.fields, table.bags, strict=True):
        is_first = _mark_first(bags.rows.astype(np.int64) * len(idf) + bags.terms)
        bags = bags.filter(is_first & (idf[bags.terms] > 0))
        fields.append(bags.filter(bags.offsets < field.stored_width))
    order = np.argsort(np.concatenate([x.rows for x in fields]), kind="stable")
    terms = np.append(arrays["feature_terms"], np.concatenate([x.terms for x in fields])[order])
    counts = np.vstack([arrays["feature_counts"], np.stack([x.counts for x in fields], axis=1)])
    sizes = counts.sum(axis=1)
    result = {"hashes": table.hashes, "terms": terms, "counts": counts}
    result["starts"] = np.cumsum(sizes) - sizes + 1
    result |= _invert(table.schema, Bags.from_counts(counts[1:].ravel(), terms[1:]), len(idf))
    return {f"feature_{name}": values.astype(np.int32) for name, values in result.items()}


def _invert(schema: FeatureSchema, bags: Bags, term_count: int) -> Arrays:
    """Lists the entities of each term, from `bags` with a row for each entity and field.

    A term with over `MAX_POSTINGS` entities lists none, unless it is a name. Then it lists those
    that mention it earliest.
    """
    entities, fields = np.divmod(bags.rows, len(schema.fields))
    is_other = np.array([x.role != "name" for x in schema.fields])[fields]
    # Two lists for each term, in one sort. An offset is below 256.
    lists = bags.terms.astype(np.int64) * 2 + is_other
    order = np.argsort(lists << 8 | bags.offsets, kind="stable")
    order = order[_mark_first(bags.terms[order].astype(np.int64) << 32 | entities[order])]
    sizes = np.bincount(lists[order], minlength=2 * term_count).reshape(-1, 2)
    postings = Bags.from_counts(sizes.ravel(), entities[order])
    is_listed = (sizes[:, 0] > 0) | (sizes[:, 1] <= MAX_POSTINGS)
    postings = postings.filter((postings.offsets < MAX_POSTINGS) & is_listed[postings.rows // 2])
    return {
        "postings": np.append(-1, postings.terms),
        "posting_starts": postings.starts[::2] + 1,
        "name_counts": postings.counts[::2],
    }


def _mark_first(keys: np.ndarray) -> np.ndarray:
    """Returns a mask of the first occurrence of each key."""
    mask = np.zeros(len(keys), bool)
    mask[np.unique(keys, return_index=True)[1]] = True
    return mask
