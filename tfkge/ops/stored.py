"""Decodes the quantized weights and the narrowed ids of a stored model, inside the graph."""

from collections.abc import Mapping

from tfkge.backend import tf
from tfkge.ops.rows import as_float, as_int

Tensors = Mapping[str, tf.Tensor]


def gather_ids(tensors: Tensors, name: str, indices: tf.Tensor) -> tf.Tensor:
    """Inverts `encode_ids` at `indices`: a narrow dtype's minimum stands for -1."""
    values = tf.gather(tensors[name], indices)
    return values if values.dtype == tf.int32 else as_int(values) - (values.dtype.min + 1)


def decode_rows(tensors: Tensors, name: str, width: int, ids: tf.Tensor | None = None) -> tf.Tensor:
    """Inverts `encode_rows`, for the rows `ids` or for all."""
    values = unpack_codes(tensors[name] if ids is None else tf.gather(tensors[name], ids), width)
    if f"{name}_scales" not in tensors:
        return values
    return values * tf.expand_dims(decode_column(tensors, f"{name}_scales", ids), -1)


def decode_column(tensors: Tensors, name: str, ids: tf.Tensor | None = None) -> tf.Tensor:
    """Inverts `encode_column`, for the rows `ids` or for all."""
    codes = tensors[name] if ids is None else tf.gather(tensors[name], ids)
    return codes if codes.dtype == tf.float32 else as_float(codes) * tensors[f"{name}_step"]


def unpack_codes(codes: tf.Tensor, width: int) -> tf.Tensor:
    """Converts stored codes to `[..., width]` floats, without their scales."""
    if codes.dtype == tf.int16:  # float16, as the TFLite file stores it
        codes = tf.bitcast(codes, tf.float16)
    values = as_float(codes)
    if codes.dtype != tf.uint8:
        return values
    high = tf.floor(values * (1 / 16))
    return tf.concat([high, values - 16.0 * high], axis=-1)[..., :width] - 8.0
