"""Lookups in the arrays of `build_feature_index`, as TensorFlow operations."""

import copy
from collections.abc import Sequence

import numpy as np

from tfkge.backend import tf
from tfkge.features.index import FIXED_POINT_SCALE, IDF_SCALE, MAX_VECTOR_WIDTH, NUMBER_SCALE
from tfkge.features.raw_input import ParsedInput, compact_ids
from tfkge.features.schema import FeatureSchema
from tfkge.ops.rows import as_float, as_int
from tfkge.ops.stored import Tensors, decode_rows, gather_ids


class SlotLayout:
    """The slots of a padded row of terms, which has `stored_width` of them for each field.

    Attributes:
        fields: `[slots]` indices into `schema.fields`.
        offsets: `[slots]` indices within the field.
        roles: `[slots]` roles of the fields.
        position_weights: `[slots]`, which decay along a text, and are 1 in other fields.
    """

    def __init__(self, schema: FeatureSchema) -> None:
        widths = [field.stored_width for field in schema.fields]
        self.fields = np.repeat(np.arange(len(widths)), widths)
        self.offsets = np.array([offset for width in widths for offset in range(width)], int)
        self.roles = np.array([field.role for field in schema.fields], str)[self.fields]
        weights = np.where(self.roles == "text", (1 + self.offsets) ** -0.5, 1)
        self.position_weights = weights.astype(np.float32)


class FeatureTensors:
    """The features of a model's entities. The `[batch, n]` id -1 is an entity that has none."""

    def __init__(self, schema: FeatureSchema, tensors: Tensors) -> None:
        self.schema, self.tensors, self.layout = schema, tensors, SlotLayout(schema)
        self._new_rows: dict[str, tf.Tensor] | None = None

    def with_entity(self, entity: ParsedInput | None) -> "FeatureTensors":
        """Returns a copy with one more entity, which has the next id and is never retrieved.

        With None, that entity has no features.
        """
        rows, schema = {}, self.schema
        if entity and schema.fields:
            fields = zip(entity.bags, schema.fields, strict=True)
            rows["terms"] = tf.concat([self._select_terms(x, y.stored_width) for x, y in fields], 1)
            rows["unknown_counts"] = entity.unknown_counts
        if entity and entity.dense is not None:
            start = count = len(schema.select("number", "date"))
            if count:
                flags = entity.dense[:, -len(schema.dense_columns) :][:, :count]
                codes = tf.round((entity.dense[:, :count] + 1.0) * (NUMBER_SCALE / 2) + 1.0)
                rows["numbers"] = codes * flags
            for index in range(len(schema.select("location"))):
                rows[f"location_{index}"], start = entity.dense[:, start : start + 3], start + 3
            for index, (_, _, width) in enumerate(schema.select("vector")):
                vector, start = entity.dense[:, start : start + width], start + width
                if width > MAX_VECTOR_WIDTH:
                    projection = self._gather_fixed_point(f"projection_{index}", tf.range(width))
                    vector = tf.reduce_sum(tf.reshape(vector, [width, 1]) * projection, 0)[None]
                rows[f"vector_{index}"] = vector
        extended = copy.copy(self)
        extended._new_rows = rows
        return extended

    def gather(self, name: str, indices: tf.Tensor) -> tf.Tensor:
        """Gathers from the array `feature_<name>`, as int32."""
        return gather_ids(self.tensors, f"feature_{name}", indices)

    def gather_idf(self, terms: tf.Tensor) -> tf.Tensor:
        return as_float(self.gather("idf", terms)) * (1 / IDF_SCALE)

    def gather_terms(self, ids: tf.Tensor, slots: Sequence[int] | None = None) -> tf.Tensor:
        """Gathers `[batch, n, slots]` term ids, with 0 for padding, in `slots` or in all."""
        columns = slice(None) if slots is None else slots
        fields, offsets = self.layout.fields[columns], self.layout.offsets[columns]
        rows, all_fields = (
            self._get_rows("starts", ids),
            np.arange(len(self.schema.fields))[:, None],
        )
        # Matrix products spread the counts over the slots: they are faster than a gather by column.
        counts = as_float(self.gather("counts", rows))
        remaining = project(counts, all_fields == fields) - offsets.astype(np.float32)
        mask = as_int(tf.clip_by_value(remaining, 0.0, 1.0))
        indices = as_int(project(counts, all_fields < fields) + offsets.astype(np.float32))
        terms = self.gather("terms", (indices + self.gather("starts", rows)[..., None]) * mask)
        return self._override("terms", ids, rows, terms, slots)

    def count_unknown_terms(self, ids: tf.Tensor) -> tf.Tensor | None:
        """Returns `[batch, n, fields]` counts of terms without an id, if any entity has such."""
        if not self._new_rows:
            return None
        return self._override("unknown_counts", ids, self._get_rows("starts", ids), tf.zeros([]))

    def gather_numbers(self, ids: tf.Tensor) -> tf.Tensor:
        """Gathers the `[batch, n, numbers]` codes of `feature_numbers`, as float32."""
        rows = self._get_rows("numbers", ids)
        return self._override("numbers", ids, rows, as_float(self.gather("numbers", rows)))

    def gather_location(self, index: int, ids: tf.Tensor) -> tf.Tensor:
        """Gathers the `[batch, n, 3]` unit vectors of a location column, or 0 if missing."""
        rows = self._get_rows(name := f"location_{index}", ids)
        return self._override(name, ids, rows, self._gather_fixed_point(name, rows))

    def gather_vector(self, index: int, ids: tf.Tensor) -> tf.Tensor:
        """Gathers the `[batch, n, width]` values of a vector column, or 0 if missing."""
        rows = self._get_rows(name := f"vector_{index}", ids)
        width = min(self.schema.select("vector")[index].width, MAX_VECTOR_WIDTH)
        vectors = decode_rows(self.tensors, f"feature_{name}", width, rows)
        return self._override(name, ids, rows, vectors)

    def _gather_fixed_point(self, name: str, rows: tf.Tensor) -> tf.Tensor:
        return as_float(self.gather(name, rows)) * (1 / FIXED_POINT_SCALE) - 1.0

    def _get_rows(self, name: str, ids: tf.Tensor) -> tf.Tensor:
        """Maps `ids` to rows of the array `feature_<name>`. The new entity gets the empty row."""
        if self._new_rows is None:
            return ids + 1
        return (ids + 1) * as_int(ids + 1 < tf.shape(self.tensors[f"feature_{name}"])[0])

    def _override(
        self,
        name: str,
        ids: tf.Tensor,
        rows: tf.Tensor,
        values: tf.Tensor,
        columns: Sequence[int] | None = None,
    ) -> tf.Tensor:
        """Adds the new entity's row to the zeros that it has in `values`."""
        if not self._new_rows:
            return values
        row = self._new_rows[name]
        row = row if columns is None else tf.gather(row, np.array(columns, np.int32), axis=1)
        return values + tf.cast(tf.minimum(ids + 1 - rows, 1), values.dtype)[..., None] * row

    def _select_terms(self, ids: tf.Tensor, width: int) -> tf.Tensor:
        """Selects the first `width` distinct terms of `[1, n]` `ids` that are no stop words."""
        ids = tf.maximum(ids, 0)
        ids *= tf.minimum(self.gather("idf", ids), 1)
        if ids.shape[1] == 1:
            return ids
        ids = compact_ids(ids - 1, size := min(ids.shape[1], 4 * width))
        is_equal = as_int(tf.equal(ids[..., None], ids[:, None]))
        is_repeat = tf.reduce_max(is_equal * np.tri(size, k=-1, dtype=np.int32), axis=-1)
        return compact_ids(ids - is_repeat * (ids + 1), width) + 1


def project(values: tf.Tensor, matrix: np.ndarray) -> tf.Tensor:
    """Multiplies `[batch, n, width]` `values` by a constant `[width, outputs]` `matrix`."""
    products = tf.matmul(tf.reshape(values, [-1, len(matrix)]), matrix.astype(np.float32))
    return tf.reshape(products, [-1, values.shape[1], matrix.shape[1]])
