"""The private API through which signatures reach the TFLite converter."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tfkge.backend import conversion, tf, traced


@pytest.mark.slow
def test_conversion_keeps_names_constants_and_captured_tensors(tmp_path):
    captured = tf.range(1000.0)

    def compute_outputs(*, z, a):
        conversion.share_equal_constants()
        assert tf.constant(2.0).op is tf.constant(2.0).op is not tf.constant(2).op
        return {"y": 2.0 * z - 2.0, "b": tf.gather(captured, a * 2)}

    specs = {"z": tf.TensorSpec([None]), "a": tf.TensorSpec([1], tf.int32)}
    functions = {"main": traced(compute_outputs).get_concrete_function(**specs)}
    assert functions["main"].captured_inputs
    (tmp_path / "saved_model.pb").write_bytes(conversion.serialize_signatures(functions))
    interpreter = Interpreter(model_content=conversion.convert_saved_model(tmp_path, ["main"]))
    outputs = interpreter.get_signature_runner("main")(z=np.float32([1, 5]), a=np.int32([7]))
    assert {name: x.tolist() for name, x in outputs.items()} == {"y": [0, 8], "b": [14]}
