"""Calls every signature of a `.tflite` file on whichever TFLite runtime is installed.

As a script, it needs NumPy and that runtime alone: python runtimes.py OUTPUT.npz MODEL...
"""

import json
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np


def open_interpreter(path):
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        try:
            from tflite_runtime.interpreter import Interpreter
        except ImportError:
            import tensorflow as tf

            Interpreter = tf.lite.Interpreter
    return Interpreter(str(path), num_threads=1)


def make_inputs(path, count):
    """Makes inputs for every signature, with `count` queries where a signature takes several."""
    with zipfile.ZipFile(path) as archive:
        sizes = json.loads(archive.read("tfkge.json"))["description"]["architecture"]
    entities, relations = sizes["num_entities"], sizes["num_relations"]
    random = np.random.RandomState(count)  # the same numbers in every version of NumPy
    triples = random.randint([entities, relations, entities], size=(count, 3))
    new_facts = np.full((128, 3), -1)
    new_facts[: count + 1] = random.randint([relations, 2, entities], size=(count + 1, 3))
    return {
        "entities": triples[:, 0],
        "relations": triples[:, 1],
        "directions": random.randint(2, size=count),
        "triples": triples,
        "answers": (triples[:, 2:] + np.arange(count + 1)) % (entities + 1) - 1,
        "k": 0 if count == 3 else 10,
        "exclude": triples[:, 2:],
        "candidates": random.randint(-1, entities, size=30 if count > 1 else 1),
        "new_facts": new_facts,
        "ranks": np.arange(10),
        "include_known": [count % 2],
    }


def make_feature_inputs(path, details, count):
    """Makes those inputs in `details` that describe `count` new entities of one category."""
    with zipfile.ZipFile(path) as archive:
        dim = json.loads(archive.read("tfkge.json"))["description"]["architecture"]["dim"]
        column, values = min(json.loads(archive.read("features.json"))["categories"].items())
    term = np.int32(zlib.crc32(f"{column}={values[0]}".encode()) % 2**31)
    fills = {"terms": term, "values": np.float32(1)}
    inputs = {x: np.full((count, details[x]["shape"][1]), fills[x]) for x in fills if x in details}
    return inputs | {"vectors": np.eye(count, dim, -1, np.float32)}


def call_signatures(path):
    """Returns outputs by "signature/count/name". The first call, of one query, plans memory."""
    model, results = open_interpreter(path), {}
    for signature, endpoints in model.get_signature_list().items():
        run = model.get_signature_runner(signature)
        for count in (1, 2, 7, 3):
            inputs = {name: np.array(x, np.int32) for name, x in make_inputs(path, count).items()}
            inputs["penalties"] = np.zeros((1, 1), np.float32)
            if signature in ("score_all", "suggest", "suggest_from_features"):
                inputs |= {
                    name: inputs[name][:1] for name in ("entities", "relations", "directions")
                }
            if signature == "suggest" and count > 1:
                inputs["entities"][0] = -1
            if signature in ("suggest_from_features", "encode_entities"):
                rows = count if signature == "encode_entities" else 1
                inputs |= make_feature_inputs(path, run.get_input_details(), rows)
                inputs["new_facts"] = np.where(count > 1, inputs["new_facts"], np.int32(-1))
            outputs = run(**{name: inputs[name] for name in endpoints["inputs"]})
            if signature == "shortlist":  # which is in no order
                order = np.argsort(-outputs["scores"] * (outputs["ids"] >= 0), 1, kind="stable")
                outputs = {x: np.take_along_axis(outputs[x], order, 1) for x in ("ids", "scores")}
            results |= {f"{signature}/{count}/{name}": x for name, x in outputs.items()}
    return results


def call_signatures_in(python, paths):
    """Runs `call_signatures` on each file with another interpreter, `python`."""
    with tempfile.TemporaryDirectory() as directory:
        command = [python, __file__, Path(directory, "answers.npz"), *paths]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-2000:]
        results = [{} for _ in paths]
        for key, values in np.load(command[2]).items():
            index, _, name = key.partition("/")
            results[int(index)][name] = values
        return results


def list_differences(actual, expected, tolerance=2e-3):
    """Lists the outputs that differ by more than rounding, or than the order of a tie."""
    assert {k: x.shape for k, x in actual.items()} == {k: x.shape for k, x in expected.items()}
    differing = []
    for name, values in expected.items():
        call, _, output = name.rpartition("/")
        rtol = tolerance if values.dtype.kind == "f" else 0
        same = np.isclose(actual[name], values, rtol, tolerance, equal_nan=True)
        if f"{call}/ids" in expected and output != "scores" and same.size:
            gaps = -np.diff(expected[f"{call}/scores"].astype(float), prepend=np.inf, append=np.inf)
            is_tied = np.minimum(gaps[:, :-1], gaps[:, 1:]) < tolerance  # the last may tie too
            swapped = is_tied & (actual[f"{call}/ids"] != expected[f"{call}/ids"])
            if same.size % swapped.size == 0:
                same = same.reshape(swapped.size, -1) | swapped.reshape(-1, 1)
        differing += [] if same.all() else [name]
    return differing


if __name__ == "__main__":
    results = enumerate(map(call_signatures, sys.argv[2:]))
    np.savez(sys.argv[1], **{f"{i}/{k}": x for i, y in results for k, x in y.items()})
