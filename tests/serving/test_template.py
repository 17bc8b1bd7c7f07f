import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tfkge.serving.tflite import runtime
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel

RUN = Path(__file__).parents[1] / "fixtures/format-2/run"


@pytest.fixture
def program():
    return RunModel(Run.open(RUN)).program


def test_table_may_be_replaced_by_a_longer_one(program):
    vectors = np.concatenate([program.arrays["vectors"], np.ones((1, 8), "float32")])
    last = {"entities": [len(vectors) - 1]}
    assert (program.with_arrays({"vectors": vectors}).call("vectors", **last)["vectors"] == 1).all()
    assert np.isnan(program.call("vectors", **last)["vectors"]).all()


def test_array_of_another_width_is_refused(program):
    with pytest.raises(ValueError, match="vectors does not match"):
        program.with_arrays({"vectors": np.ones((5, 7), "float32")})


def test_arrays_too_large_for_a_flatbuffer_are_stored_outside_it(program, monkeypatch):
    with zipfile.ZipFile(RUN / "program.zip") as archive:
        slots = json.loads(archive.read("slots.json"))
        template = runtime.Template(archive.read("graph.tflite"), slots)
    monkeypatch.setattr(runtime, "_MAX_FLATBUFFER_BYTES", 0)
    outside, triples = runtime.LiteProgram.bind(template, program.arrays), [[1, 0, 2], [5, 3, 90]]
    np.testing.assert_equal(outside.arrays, program.arrays)
    np.testing.assert_equal(*(x.call("score_triples", triples=triples) for x in (outside, program)))
