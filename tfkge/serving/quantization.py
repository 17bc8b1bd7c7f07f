"""Quantizes weights and ids. `InferenceGraph` and `Facts` decode them inside the graph."""

from collections.abc import Mapping

import numpy as np

Arrays = dict[str, np.ndarray]

_MAX_CODE = {"int8": 127, "int4": 7}
_COLUMN_CODES = 2**14  # half of int16's, which leaves room for new entities
_ID_HEADROOM = 1.1


def encode_rows(
    name: str, values: np.ndarray, quantize: str, like: Mapping | None = None
) -> Arrays:
    """Encodes `[..., width]` floats as codes and, for integer codes, a scale for each row.

    With `like`, the rows use the steps of those arrays, so that they can be appended to them.
    """
    if quantize not in _MAX_CODE:
        return {name: np.ascontiguousarray(values, "float16" if quantize == "float16" else "f4")}
    largest = _MAX_CODE[quantize]
    scales = np.maximum(np.abs(values).max(axis=-1), 1e-30) / largest
    arrays = encode_column(f"{name}_scales", scales, quantize, like, round_up=True)
    codes = np.rint(values / decode_column(arrays, f"{name}_scales")[..., None])
    codes = codes.clip(-largest, largest).astype(np.int8)
    return arrays | {name: _pack_nibbles(codes) if quantize == "int4" else codes}


def append_rows(arrays: Mapping[str, np.ndarray], name: str, rows: np.ndarray) -> Arrays:
    """Returns the arrays of `name` followed by `rows`, in the same quantization."""
    encoded = encode_rows(name, rows, get_quantization(arrays, name), like=arrays)
    return concatenate_encoded(arrays, encoded)


def concatenate_encoded(arrays: Mapping[str, np.ndarray], encoded: Arrays) -> Arrays:
    """Appends `encoded` rows to those of their `arrays` that exist."""
    return {
        name: np.concatenate([arrays[name], values.view(arrays[name].dtype)])
        for name, values in encoded.items()
        if name in arrays and not name.endswith("_step")
    }


def get_quantization(arrays: Mapping[str, np.ndarray], name: str = "vectors") -> str:
    """Returns the `quantize` setting of an array. In a TFLite file, float16 may be int16."""
    return {"float32": "none", "int8": "int8", "uint8": "int4"}.get(
        arrays[name].dtype.name, "float16"
    )


def compute_squared_norms(arrays: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """Computes the `[rows]` squared norms after rounding, so that no distance is negative."""
    codes = arrays[name]
    if codes.dtype == np.uint8:
        codes = np.concatenate(np.divmod(codes, 16), axis=-1).astype(np.int8) - 8
    norms = np.einsum("ij,ij->i", codes, codes, dtype=np.float32)
    scaled = f"{name}_scales" in arrays
    return norms * decode_column(arrays, f"{name}_scales") ** 2 if scaled else norms


def encode_column(
    name: str,
    values: np.ndarray,
    quantize: str,
    like: Mapping | None = None,
    round_up: bool = False,
) -> Arrays:
    """Encodes `[rows]` floats as int16 multiples of a step: old runtimes gather no float16."""
    if quantize == "none":
        return {name: np.ascontiguousarray(values, np.float32)}
    largest = np.array([max(np.abs(values).max(), 1e-30)], np.float32)
    step = like[f"{name}_step"] if like else largest / _COLUMN_CODES
    codes = (np.ceil if round_up else np.rint)(values / step).clip(-32767, 32767)
    return {name: codes.astype(np.int16), f"{name}_step": step}


def decode_column(arrays: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    return arrays[name] * arrays.get(f"{name}_step", np.float32(1))


def narrow_ids(ids: np.ndarray, max_id: int) -> np.ndarray:
    """Encodes ids from -1 up in the narrowest dtype that holds somewhat more than `max_id`."""
    capacity = max_id * _ID_HEADROOM + 2
    return encode_ids(
        ids, np.dtype(np.int8 if capacity < 2**8 else np.int16 if capacity < 2**16 else np.int32)
    )


def encode_ids(ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Encodes ids as `dtype`. Below int32 they are offset, so that its minimum stands for -1."""
    if dtype == np.int32:
        return ids
    if ids.max() + 1 >= 256**dtype.itemsize:
        raise OverflowError(dtype)
    return (ids + (np.iinfo(dtype).min + 1)).astype(dtype)


def decode_ids(codes: np.ndarray) -> np.ndarray:
    """Inverts `encode_ids`."""
    if codes.dtype == np.int32:
        return codes
    return codes.astype(np.int32) - (np.iinfo(codes.dtype).min + 1)


def _pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Packs the first half of each row into the high four bits, and the second into the low."""
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    high, low = np.split((even + 8).astype(np.uint8), 2, axis=-1)
    return 16 * high + low
