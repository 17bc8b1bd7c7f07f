"""An export without facts reveals nothing of the order of the input's rows."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from random_runs import make_random_run

import tfkge
from tfkge.data import Vocabulary
from tfkge.models.link_model import LinkModel
from tfkge.storage import Run
from tfkge.utils import files

FIXTURES = Path(__file__).parents[1] / "fixtures"


def renumber_run(run, directory):
    """Writes the same model as if its input had listed the labels in another order."""
    graph, random = run.graph, np.random.default_rng(0)
    order, relation_order = random.permutation(len(graph.entities)), np.array([2, 0, 1])
    labels, names = (
        np.take(x, order).tolist() for x in (graph.entities.labels, graph.entities.names)
    )
    relations = Vocabulary(np.take(graph.relations.labels, relation_order).tolist(), "relation")
    rows, model = np.append(relation_order, relation_order + 3), run.build_model()
    for name, ids in [("entities", order), ("biases", order), ("relations", rows)]:
        model.tables[name].assign(model.tables[name].gather(ids).numpy())
    calibration = run.calibration
    for scaling in (calibration["missing"], calibration["in_graph"]):
        scaling |= {key: [scaling[key][row] for row in rows] for key in ("slopes", "intercepts")}
    renumbered = Run(directory)
    renumbered.record({}, graph.reindexed(Vocabulary(labels, names=names), relations))
    renumbered.save_weights(model)
    files.write_json(directory / "calibration.json", calibration)
    renumbered.finish({})
    return renumbered


def read_export(path):
    """Reads all of an export, but for the hash of the graph."""
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir()}
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("tfkge.json"))  # with a checksum of the flatbuffer
    del manifest["description"]["graph"]
    return manifest, members


@pytest.fixture(scope="module")
def predictors(tmp_path_factory):
    run = make_random_run(tmp_path_factory.mktemp("run"), "hole")  # shares a cached conversion
    renumbered = renumber_run(run, tmp_path_factory.mktemp("renumbered"))
    return tfkge.load(run.path), tfkge.load(renumbered.path)


@pytest.mark.parametrize(
    "format", [pytest.param("tflite", marks=pytest.mark.slow), "npz", "projector"]
)
def test_export_does_not_depend_on_the_runs_ids(predictors, format, tmp_path):
    first, second = (
        predictor.export(tmp_path / str(index), format).path
        for index, predictor in enumerate(predictors)
    )
    assert read_export(first) == read_export(second)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tflite", "saved_model"])
def test_labels_are_sorted_and_keep_their_scores_and_probabilities(predictors, format, tmp_path):
    source = predictors[1]
    export = tfkge.load(source.export(tmp_path / "export", format).path)
    assert export.entities.labels == sorted(source.entities.labels)
    assert export.relations.labels == sorted(source.relations.labels)
    triples = [("ten", relation, "e20") for relation in source.relations.labels]
    model, (head, tail) = source.model, source.entities.ids(["ten", "e20"])
    forward = model(np.int32([[head, relation, tail] for relation in range(3)]))
    backward = model(np.int32([[tail, relation + 3, head] for relation in range(3)]))
    scaling = source.run.calibration["in_graph"]
    logits = np.sum(np.c_[forward, backward] * scaling["slopes"][:3], 1) + scaling["intercepts"][:3]
    actual = export.score(triples)
    np.testing.assert_allclose(actual["score"], forward, 1e-4)
    np.testing.assert_allclose(actual["probability"], 1 / (1 + np.exp(-logits)), 1e-4)


@pytest.mark.parametrize("fixture", sorted(path.name for path in FIXTURES.glob("format-*")))
def test_stored_run_is_exported_with_sorted_labels(fixture, tmp_path):
    stored = tfkge.load(FIXTURES / fixture / "run")
    arrays = np.load(stored.export(tmp_path / "embeddings.npz").path)
    labels = arrays["entity_labels"].tolist()
    assert labels == sorted(stored.entities.labels) != stored.entities.labels
    assert arrays["relation_labels"].tolist() == sorted(stored.relations.labels)
    np.testing.assert_array_equal(arrays["entity_vectors"], stored.vectors(labels))


@pytest.mark.slow
def test_exported_rows_cannot_be_matched_to_the_seeds_initial_weights(tmp_path):
    """Rows that training hardly moves would otherwise reveal the run's ids."""

    def interrupt(_):
        raise InterruptedError

    frozen = {"epochs": 1, "learning_rate": 1e-9, "evidence": False, "progress": False}
    with pytest.raises(tfkge.UserError):
        tfkge.fit(FIXTURES / "format-2/run", dim=32, run_dir=tmp_path, on_epoch=interrupt, **frozen)
    predictor = tfkge.load(tmp_path)
    arrays = np.load(predictor.export(tmp_path / "embeddings.npz").path)
    initial = LinkModel(**predictor.run.architecture(), seed=0).entity_table.numpy()
    guessed_ids = (arrays["entity_vectors"] @ initial.T).argmax(1)
    assert np.mean(guessed_ids == predictor.entities.ids(arrays["entity_labels"].tolist())) < 0.05
