"""Converts between NumPy and Arrow. `pa.array` and `to_numpy` would load pandas, which is slow."""

import itertools
from collections.abc import Sequence, Sized

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def to_numpy(array: pa.Array) -> np.ndarray:
    return np.from_dlpack(array)


def to_mask(array: pa.Array) -> np.ndarray:
    return to_numpy(array.cast(pa.int8())) > 0


def is_filled(texts: pa.Array) -> np.ndarray:
    return to_numpy(pc.binary_length(texts)) > 0


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    return to_mask(pc.match_substring_regex(texts, f"^({pattern})$", ignore_case=True))


def take(array: pa.Array, indices: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return array.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))


def to_strings(values: Sequence[str]) -> pa.Array:
    encoded = list(map(str.encode, values))
    offsets = np.fromiter(itertools.accumulate(map(len, encoded), initial=0), np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def repeat(text: str, rows: Sized) -> pa.Array:
    return pa.repeat(to_strings([text])[0], len(rows))
