"""The documented TF Serving command and requests, on a session as that server runs them."""

import contextlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import runtimes

from tfkge.backend import tf
from tfkge.exporting import open_export

pytestmark = [pytest.mark.slow, pytest.mark.extended]

DOCS = (Path(__file__).parents[2] / "docs/export.md").read_text("utf-8")
REQUESTS = [json.loads(body) for body in re.findall(r"-d '(.*?)'", DOCS, re.S)]
(COMMAND,) = re.findall(r"^tensorflow_model_server .*", DOCS, re.M)


@pytest.fixture(scope="module")
def session(geo_saved_model):
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # seconds per signature
    # Entering the session would turn off eager execution for the fixtures that are set up later.
    with contextlib.closing(tf.compat.v1.Session(graph=tf.Graph(), config=config)) as session:
        session.model = tf.compat.v1.saved_model.load(session, ["serve"], str(geo_saved_model))
        yield session


def send_request(session, request):
    signature = session.model.signature_def[request.get("signature_name", "serving_default")]
    rows = request.get("instances")  # these add a batch axis to every input
    inputs = request.get("inputs") or {name: [row[name] for row in rows] for name in rows[0]}
    assert inputs.keys() == signature.inputs.keys()
    outputs = session.run(
        {name: tensor.name for name, tensor in signature.outputs.items()},
        {signature.inputs[name].name: value for name, value in inputs.items()},
    )
    if "--enable_batching" in COMMAND:  # the server then splits every tensor along its first axis
        shapes = {np.shape(x)[:1] for x in (*inputs.values(), *outputs.values())}
        assert len(shapes) == 1 and () not in shapes
    assert not rows or {len(values) for values in outputs.values()} == {len(rows)}
    return outputs


def test_documented_requests_are_answered(session):
    *by_name, by_id = (send_request(session, request) for request in REQUESTS)
    assert len(by_name) == 2 and all(b"Spain" in outputs["labels"] for outputs in by_name)
    assert by_id["scores"].shape == (1, 3)


def test_documented_command_serves_every_signature_by_id(session, geo_export):
    """The TFLite file of the same run is the reference."""
    reference, actual, expected = open_export(geo_export), {}, {}
    values = runtimes.make_inputs(geo_export, 1) | {"candidates": [5, 900, 31]}
    for name in {*reference.program.signatures} - {"shortlist"}:  # whose output is unordered
        inputs = {key: values[key] for key in session.model.signature_def[name].inputs}
        outputs = send_request(session, {"signature_name": name, "inputs": inputs})
        actual |= {f"{name}/{key}": x for key, x in outputs.items()}
        expected |= {f"{name}/{key}": x for key, x in reference.call(name, **inputs).items()}
    assert len(actual) > 20 and runtimes.list_differences(actual, expected, 0.01) == []


@pytest.mark.parametrize("signature", ["tails", "heads"])
def test_instances_are_answered_independently(session, signature):
    rows = [{"entity": name, "relation": "borders"} for name in ("France", "Atlantis", "Peru")]
    batched = send_request(session, {"signature_name": signature, "instances": rows})
    for index, row in enumerate(rows):
        single = send_request(session, {"signature_name": signature, "instances": [row]})
        np.testing.assert_array_equal(batched["labels"][index], single["labels"][0])
    assert {*batched["labels"][1]} == {b""} and b"Chile" in batched["labels"][2]


def test_k_may_be_a_scalar_or_one_per_instance(session):
    row = {"entities": "Lyon", "relations": "in_country", "directions": "tails", "exclude": [""]}
    per_row = send_request(session, {"instances": [row | {"k": 3}, row | {"k": 1}]})["labels"]
    columns = {name: [value] for name, value in row.items()} | {"k": 3}
    (best,) = send_request(session, {"inputs": columns})["labels"]
    assert per_row.tolist() == [[*best], [b"France", b"", b""]]
