import numpy as np
import pytest

from tfkge.backend import tf
from tfkge.ops.stored import decode_column, decode_rows
from tfkge.serving.arrays import encode_entities
from tfkge.serving.quantization import encode_rows

# The largest error, as a share of the largest number in its row.
MAX_ERROR = {"none": 0, "float16": 2**-11, "int8": 0.54 / 127, "int4": 0.54 / 7}


def convert_to_tensors(arrays):
    return {name: tf.constant(values) for name, values in arrays.items()}


@pytest.mark.parametrize("quantize", MAX_ERROR)
@pytest.mark.parametrize("shape", [(50, 8), (50, 7), (50, 3, 5), (50, 1)])
def test_error_is_relative_to_each_rows_magnitude(quantize, shape):
    random = np.random.default_rng(0)
    sizes = np.logspace(0, 2.5, 50).reshape(-1, *[1] * (len(shape) - 1))
    values = (random.choice([-1, 1], shape) * random.uniform(0.5, 1, shape) * sizes).astype("f4")
    values[7] = 0
    decoded = decode_rows(
        convert_to_tensors(encode_rows("x", values, quantize)), "x", shape[-1]
    ).numpy()
    assert (abs(decoded - values) <= MAX_ERROR[quantize] * abs(values).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("quantize", "size"), [("none", 140), ("float16", 70), ("int8", 40), ("int4", 24)]
)
def test_entity_has_the_documented_size_and_the_norm_of_its_quantized_vector(quantize, size):
    random = np.random.default_rng(0)
    arrays = encode_entities(random.normal(size=(50, 32)), random.normal(size=(50, 2)), quantize)
    assert sum(values.nbytes for values in arrays.values() if len(values) == 50) == 50 * size
    vectors = decode_rows(convert_to_tensors(arrays), "vectors", 32).numpy()
    norms = decode_column(convert_to_tensors(arrays), "squared_norms")
    np.testing.assert_allclose(norms, (vectors**2).sum(1), 2e-4)
