"""A trained run with evidence, exported with its facts, without them, and held out."""

import json
import zipfile

import numpy as np
import pytest
import runtimes
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.schema_py_generated import BuiltinOperator as Operator
from random_runs import make_random_facts, make_random_run, parse_flatbuffer

import tfkge
from tfkge.exporting import ExportOptions, open_export
from tfkge.exporting.contents import build_contents, choose_id_order
from tfkge.exporting.writing import export_run
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel
from tfkge.utils.errors import UserError

pytestmark = pytest.mark.slow


def test_export_without_facts_does_not_depend_on_them(tmp_path):
    def export_with_facts_from(seed):
        facts = make_random_facts(seed=seed)  # RotE in int8 shares a cached conversion
        run = make_random_run(tmp_path / str(seed), "rote", facts=facts, evidence=True)
        path = export_run(run, "tflite", quantize="int8").path
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(members.pop("tfkge.json"))
        del manifest["description"]["graph"]  # a hash
        return path.read_bytes()[: manifest["checksums"]["model"]["bytes"]], manifest, members

    assert export_with_facts_from(seed=1) == export_with_facts_from(seed=2)


def test_export_without_facts_uses_the_in_graph_calibration(geo_run, geo_plain_export):
    run, export = Run.open(geo_run), open_export(geo_plain_export)
    assert export.calibration["assumption"] == run.calibration["in_graph"]["assumption"]
    train = run.graph.reindexed(export.entities, export.relations).train
    outputs = export.call("score_triples", triples=train[:200])
    assert sorted(outputs) == ["probabilities", "scores"]
    assert np.median(outputs["probabilities"]) > 0.5


def test_only_a_held_out_export_can_be_evaluated(geo_run, geo_plain_export, tmp_path):
    with pytest.raises(UserError, match="exported with held_out=True"):
        tfkge.load(geo_plain_export).evaluate(dataset=geo_run)
    run = tfkge.load(geo_run)
    path = run.export(tmp_path / "held-out.tflite", quantize="int8", held_out=True).path
    measured = tfkge.load(path).evaluate(dataset=geo_run).metrics["mrr"]
    assert measured == pytest.approx(run.metrics["embedding"]["test"]["mrr"], abs=0.01)


def test_held_out_export_has_only_training_facts(geo_run):
    run = Run.open(geo_run)
    options = ExportOptions(include_facts=True, held_out=True)
    source = RunModel(run, held_out=True)
    arrays, metadata = build_contents(source, choose_id_order(source, True), options)
    assert sorted(metadata.facts.tolist()) == sorted(run.graph.train.tolist())
    assert len(arrays["answers"]) == 2 * len(run.graph.train) + 1


def test_top_k_and_suggest_match_the_run(geo_run, geo_export):
    run, export = tfkge.load(geo_run), open_export(geo_export)
    expected = run.predict("Spain", "borders", top_k=10, include_known=True)
    query = {"entities": [run.entities.id("Spain")], "relations": [run.relations.id("borders")]}
    top = export.call("top_k", **query, directions=[0], k=10, exclude=[[-1]])
    assert export.description["reranks"] and 0 < top["known"].sum() < 10
    assert len({run.entities.labels[x] for x in top["ids"][0]} & {*expected["tail"]}) >= 9
    np.testing.assert_allclose(top["scores"][0], expected["score"], atol=0.3)
    inputs = {"new_facts": [[-1] * 3] * 128, "ranks": range(10), "include_known": [1]}
    suggested = export.call("suggest", **query, directions=[0], **inputs)
    for name, values in top.items():
        np.testing.assert_allclose(suggested[name], values, atol=1e-3)
    triples = [[*query["entities"], *query["relations"], x] for x in top["ids"][0]]
    reasons = export.call("explain_answers", **query, directions=[0], answers=top["ids"])
    assert reasons["path_counts"].any()
    for outputs in (suggested, export.call("explain", triples=triples)):
        for name, values in reasons.items():
            np.testing.assert_array_equal(outputs[name], values)


@pytest.mark.extended
def test_saved_model_matches_tflite(geo_export, geo_saved_model):
    exports = open_export(geo_saved_model), open_export(geo_export)
    inputs = runtimes.make_inputs(geo_export, 7)
    query = ("entities", "relations", "directions", "k", "exclude")
    actual, expected = (
        {
            f"{signature}/{name}": values
            for signature, names in [("top_k", query), ("explain", ["triples"])]
            for name, values in export.call(signature, **{x: inputs[x] for x in names}).items()
        }
        for export in exports
    )
    assert runtimes.list_differences(actual, expected, 0.01) == []


def test_signatures_share_one_copy_of_each_array(geo_export):
    arrays, content = open_export(geo_export).program.arrays, geo_export.read_bytes()
    assert arrays["vectors"].dtype == np.int8
    for name in ("vectors", "tail_bias", "answers"):
        assert content.count(arrays[name].tobytes()) == 1


def test_int8_table_is_never_dequantized_whole(geo_export):
    graph, table = parse_flatbuffer(geo_export), open_export(geo_export).program.arrays["vectors"]
    readers = {
        graph.operatorCodes[operator.opcodeIndex].builtinCode
        for subgraph in graph.subgraphs
        for operator in subgraph.operators
        if any(tuple(subgraph.tensors[i].shape) == table.shape for i in operator.inputs)
    }
    assert readers - {Operator.SHAPE} == {Operator.GATHER, Operator.FULLY_CONNECTED}


def test_compiled_model_calls_suggest(geo_export):
    values = runtimes.make_inputs(geo_export, 1) | {"entities": [-1]}
    model = CompiledModel.from_file(str(geo_export))
    endpoints = model.get_signature_list()["suggest"]
    inputs = {x: model.create_input_buffer_by_name("suggest", x) for x in endpoints["inputs"]}
    outputs = {x: model.create_output_buffer_by_name("suggest", x) for x in endpoints["outputs"]}
    for name, buffer in inputs.items():
        buffer.write(np.array(values[name], np.int32))
    model.run_by_name("suggest", inputs, outputs)
    expected = open_export(geo_export).call("suggest", **{x: values[x] for x in inputs})
    np.testing.assert_allclose(outputs["scores"].read(10, np.float32), expected["scores"][0], 1e-4)
