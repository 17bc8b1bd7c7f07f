"""Runs with random weights: exports need no training, and every term of a score is nonzero."""

import dataclasses

import numpy as np
from ai_edge_litert.schema_py_generated import ModelT

from tfkge.data import Graph, Vocabulary
from tfkge.models.link_model import LinkModel
from tfkge.reranking.evidence import Evidence
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel
from tfkge.utils import files

RELATIONS = 3
SPECIAL_LABELS = ["<b>x</b>", "=1+1", "tab\there", "two\nlines", "Zürich 東京", "007", '"quoted']
_SLOPES = [[0.5, 0.1], [0.6, 0.2], [0.7, 0.3]]
MISSING = {
    "slopes": _SLOPES + [pair[::-1] for pair in _SLOPES],
    "intercepts": [0.0, 0.2, 0.4] * 2,
    "assumption": "That it is missing.",
    "is_monotonic": True,
}
CURVES = {"curve_slopes": [[1.0, 0.8, 1.5]] * 6, "curve_intercepts": [-1.0, 0.0, 1.0] * 2}
IN_GRAPH = MISSING | {"intercepts": [1.0, 1.2, 1.4] * 2, "assumption": "That it is in the graph."}


def make_random_run(
    directory,
    model="rotl",
    entities=60,
    dim=8,
    facts=None,
    evidence=False,
    edit_weights=None,
    **options,
):
    """Writes a finished run. Entity 10 is named "ten"; 11 and 12 are both named "twin"."""
    random = np.random.default_rng(0)
    labels = [*SPECIAL_LABELS, *(f"e{number}" for number in range(len(SPECIAL_LABELS), entities))]
    names = [{10: "ten", 11: "twin", 12: "twin"}.get(number, "") for number in range(entities)]
    graph = Graph(
        Vocabulary(labels, names=names),
        Vocabulary(["likes", "<i>knows</i>", "owns"], "relation"),
        make_random_facts(entities) if facts is None else facts,
    )
    network = LinkModel(model, entities, RELATIONS, dim, **options)
    for weight in network.weights:
        weight.assign(weight.numpy() + random.normal(0, 0.15, weight.shape))
    if edit_weights:
        edit_weights(network)
    run = Run(directory)
    run.record({}, graph)
    run.save_weights(network)
    missing = MISSING | (CURVES if evidence else {})
    calibration = {"missing": missing, "in_graph": IN_GRAPH, "known_is_certain": True}
    files.write_json(run.path / "calibration.json", calibration)
    if evidence:
        _add_evidence(run, random)
    run.finish({})
    return run


def make_random_facts(entities=60, seed=1):
    """Draws facts among the first 60 entities at most, so that there are paths to find."""
    limits = [min(entities, 60), RELATIONS, min(entities, 60)]
    return np.unique(
        np.random.default_rng(seed).integers(limits, size=(300, 3), dtype="i4"), axis=0
    )


def _add_evidence(run, random):
    blank = Evidence.from_facts(run.graph.train, len(run.graph.entities), RELATIONS)
    blank = blank.with_zero_network()
    networks = {
        name: random.normal(0, 0.1, values.shape).astype("float32")
        for name, values in blank.arrays.items()
        if name.startswith("ranker")
    }
    model = RunModel(run)
    model.set_evidence(dataclasses.replace(blank.with_arrays(networks), reranks=True))
    model.save_evidence()


def compute_keras_scores(run, entities, relations, directions):
    """Computes `[batch, num_entities]` scores by the run's ids, one triple at a time."""
    model = run.build_model()
    count = model.num_entities
    reciprocal = np.add(relations, np.multiply(directions, model.num_relations))
    columns = np.broadcast_arrays(np.c_[entities], np.c_[reciprocal], np.arange(count))
    triples = np.stack(columns, axis=-1).reshape(-1, 3).astype(np.int32)
    return model(triples).numpy().reshape(-1, count)


def parse_flatbuffer(path):
    return ModelT.InitFromPackedBuf(path.read_bytes())
