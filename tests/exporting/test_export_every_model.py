"""Every model converts to TFLite with no export code of its own, and matches on old runtimes.

Each model but those of `SUBSUMED` is tried in one quantisation. TFKGE_EVERY_EXPORT=1 tries every
model in all four, and in one of them with evidence, which takes about fifteen minutes.
"""

import os

import numpy as np
import pytest
import runtimes
from ai_edge_litert.schema_py_generated import BuiltinOperator
from random_runs import compute_keras_scores, make_random_run, parse_flatbuffer

import tfkge
from tfkge.backend import tf
from tfkge.exporting import QUANTIZATIONS, open_export
from tfkge.exporting.writing import export_run
from tfkge.layers import EuclideanScorer, Scorer, Weight
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel
from tfkge.utils.errors import UserError
from tfkge.utils.model_names import BUILT_IN

pytestmark = pytest.mark.slow

QUERY = {"entities": [3, 17, 59], "relations": [0, 2, 1], "directions": [0, 1, 1]}
MODELS = {name: {"model": name} for name in BUILT_IN} | {
    "affe": {"model": "affe", "options": {"matrix": 0.5}},
    "transe": {"model": "transe", "options": {"norm": 1}, "bias": False},
    "distmult": {"model": "distmult", "dim": 7},  # in int4, which packs pairs
}
# Of the scores' mean error, as a share of their standard deviation.
TOLERANCE = {"none": 1e-4, "float16": 2e-3, "int8": 0.03, "int4": 0.4}
# AttE and AttH use the transformations and distances of these.
SUBSUMED = {"rote", "refe", "roth", "refh"}
IS_EXHAUSTIVE = bool(os.environ.get("TFKGE_EVERY_EXPORT"))
CASES = [
    (name, quantize, IS_EXHAUSTIVE and is_assigned)
    for index, name in enumerate(MODELS)
    for quantize in QUANTIZATIONS
    if (is_assigned := quantize == QUANTIZATIONS[index % 4]) or IS_EXHAUSTIVE
    if name not in SUBSUMED or IS_EXHAUSTIVE
]


@pytest.fixture(params=CASES, ids=lambda case: "-".join(case[:2]) + "-evidence" * case[2])
def export_path(request, cached_artifact):
    name, quantize, evidence = request.param

    def make(directory):
        run = make_random_run(directory, entities=300, evidence=evidence, **MODELS[name])
        export_run(run, "tflite", quantize=quantize, include_facts=evidence)

    return cached_artifact(f"random-{name}-{quantize}-{evidence}", make) / "model.tflite"


def assert_matches_run(run, export, tolerance):
    order = run.graph.entities.ids(export.entities.labels)
    expected = compute_keras_scores(run, **QUERY)[:, order]
    query = QUERY | {
        "entities": np.argsort(order)[QUERY["entities"]],
        "relations": export.relations.ids(run.graph.relations.labels)[QUERY["relations"]],
    }
    scores = export.call("score_candidates", **query, candidates=range(len(order)))["scores"]
    assert abs(scores - expected).mean() < tolerance * expected.std()
    if not export.description["reranks"]:
        top = export.call("top_k", **query, k=5, exclude=[[-1]] * 3)
        np.testing.assert_allclose(top["scores"], -np.sort(-scores)[:, :5], 1e-3, 1e-3)
        np.testing.assert_allclose(
            top["scores"], np.take_along_axis(scores, top["ids"], 1), 0, 1e-3
        )


def assert_same_on_runtimes(pythons, path):
    expected = runtimes.call_signatures(path)
    for python in pythons:
        (actual,) = runtimes.call_signatures_in(python, [path])
        assert runtimes.list_differences(actual, expected) == [], python


@pytest.mark.extended
def test_export_matches_keras_with_builtin_operations(export_path):
    export = open_export(export_path)
    assert_matches_run(
        Run.open(export_path.parent), export, TOLERANCE[export.description["quantize"]]
    )
    for code in parse_flatbuffer(export_path).operatorCodes:
        assert code.builtinCode != BuiltinOperator.CUSTOM and code.customCode is None


@pytest.mark.extended
def test_export_matches_on_old_runtimes(old_runtimes, export_path):
    assert_same_on_runtimes(old_runtimes, export_path)


def test_export_with_evidence_matches_on_old_runtimes(old_runtimes, geo_export):
    assert_same_on_runtimes(old_runtimes, geo_export)


def test_large_weights_of_a_custom_model_are_quantized(register, tmp_path):
    @register("matrices")
    class Matrices(EuclideanScorer):
        def declare_weights(self):
            return {
                "matrix": Weight((self.dim, self.dim)),
                "hidden": Weight((self.dim, 300), shared=True),
            }

        def query(self, head, r):
            moved = tf.einsum("bij,bj->bi", r.matrix, head)
            return moved + 0.1 * tf.matmul(tf.tanh(moved @ r.hidden), r.hidden, transpose_b=True)

    run = make_random_run(tmp_path, "matrices", dim=63)
    export = open_export(export_run(run, "tflite", quantize="int8").path)
    assert_matches_run(run, export, TOLERANCE["int8"])
    size = sum(array.nbytes for array in export.program.arrays.values())
    assert size < 1.2 * run.build_model().count_params()


def test_unsupported_operation_is_named_and_the_run_still_predicts(register, tmp_path):
    @register("unportable")
    class Unportable(Scorer):
        def declare_weights(self):
            return {"shift": Weight(self.dim)}

        def query(self, head, r):
            return tf.asinh(head + r.shift)

    run = make_random_run(tmp_path, "unportable")
    with pytest.raises(UserError, match=r"uses Asinh.*saved_model"):
        export_run(run, "tflite")
    RunModel(run).save_program()
    assert not [*tmp_path.glob("*.tflite"), *tmp_path.glob("program.zip")]
    answers = tfkge.load(tmp_path).predict("e20", "owns", top_k=3, include_known=True)
    best = -np.sort(-compute_keras_scores(run, [20], [2], [0])[0])[:3]
    np.testing.assert_allclose(answers["score"], best, 1e-4)


def test_large_curvature_does_not_overflow(tmp_path):
    """TFLite's own softplus gives infinity from about 130."""

    def set_curvature(model):
        table = model.scorer.relation_table.numpy() * 0.1
        table[:, model.dim] = 200.0
        model.scorer.relation_table.assign(table)
        model.entity_table.assign(model.entity_table.numpy() * 0.1)
        assert model.scorer.unpack(table, model.scorer.shared_table).curvature[0, 0] == 200.0

    run = make_random_run(tmp_path, "refh", edit_weights=set_curvature)
    assert_matches_run(run, open_export(export_run(run, "tflite").path), 1e-2)
