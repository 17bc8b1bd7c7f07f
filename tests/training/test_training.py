"""Training end to end: defaults, invalid flags, warnings, custom models and repeated fits."""

import dataclasses
import gc
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import embed

import tfkge
from tfkge import train
from tfkge.backend import tf
from tfkge.data.facts import add_reciprocals
from tfkge.storage import Run
from tfkge.training.config import KerasOverrides, RunOptions, TrainingConfig
from tfkge.training.defaults import resolve_config
from tfkge.training.distribute import cluster
from tfkge.training.embedding import train_embedding
from tfkge.training.loop import TrainingLoop
from tfkge.training.plan import make_plan
from tfkge.utils.errors import UserError
from tfkge.utils.model_names import BUILT_IN, REGISTERED

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN)
def test_every_model_learns_with_its_defaults(kinds, model):
    """Trains with the XLA step that users get, and ranks eagerly to save a second compilation."""
    plan = make_plan(kinds, {"model": model, "epochs": 15, "eval_every": 0, "progress": False})
    plan.record(plan.run)
    arguments = plan.run, plan.config, plan.options, cluster.join_cluster(plan.options)
    train_embedding(*arguments, 1, [], KerasOverrides(), None)
    trained, ranks = plan.run.build_model(), []
    known = add_reciprocals(kinds.all_triples(), 1)
    queries, ids = add_reciprocals(kinds.valid, 1), np.arange(len(kinds.entities), dtype=np.int32)
    query = trained.encode_query(*trained.gather_query_rows(queries[:, 0], queries[:, 1]))
    for row, scores in zip(
        queries, trained.score(query, trained.gather_entity_rows(ids)).numpy(), strict=True
    ):
        answers = known[(known[:, :2] == row[:2]).all(1), 2]
        ranks.append(1 + np.sum(np.delete(scores, answers) >= scores[row[2]]))
    assert np.isfinite(trained.entity_table).all() and np.mean(1 / np.array(ranks)) > 0.8


@pytest.mark.slow
@pytest.mark.extended
def test_heavy_tailed_weights_do_not_lower_mrr():
    def compute_mrr(weights):
        weighted = dataclasses.replace(graph, weights=np.float32(weights))
        return embed(weighted, model="affe", epochs=60, eval_every=0, test=False).metrics["valid"][
            "mrr"
        ]

    graph, random = tfkge.load_graph("geo"), np.random.default_rng(0)
    count = len(graph.all_triples())
    expected = compute_mrr(np.ones(count))
    for weights in (np.ceil(random.lognormal(2, 2, count)), [1e6] + [1] * (count - 1)):
        assert compute_mrr(weights) > expected - 0.02 > 0.6


def test_a_dense_graph_of_one_relation_gets_more_noise_and_filtered_negatives():
    pairs = np.random.default_rng(0).integers(40, size=(1500, 2))
    graph = tfkge.load_graph([(f"user {a}", "likes", f"film {b}") for a, b in pairs])
    config = resolve_config(TrainingConfig(), graph, False)
    assert config.filter_negatives and config.noise > 0.3
    assert (config.options()["matrix"], config.implied, config.negative_weight) == (0, 0, 4)


def test_defaults_depend_on_graph_density():
    random = np.random.default_rng(0)
    dense = tfkge.load_graph(
        [(str(a), f"r{r % 2}", str(b)) for a, r, b in random.integers(40, size=(1500, 3))]
    )
    on_sparse, on_dense = (
        resolve_config(TrainingConfig(), graph, False) for graph in (tfkge.load_graph("geo"), dense)
    )
    assert (on_sparse.options()["matrix"], on_sparse.noise) == (0, 0)
    assert on_dense.options()["matrix"] > 0 < on_dense.noise
    explicit = resolve_config(
        TrainingConfig(model_options="matrix=0", optimizer="adam", loss="softmax"), dense, False
    )
    assert (explicit.options()["matrix"], explicit.learning_rate, explicit.negative_weight) == (
        0,
        0.005,
        0,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--modle=rotl", "Did you mean '--model'"),
        ("--model=rotll", "Did you mean 'rotl'"),
        ("--model=RotL --dim=33", "must be even, not 33"),
        ("--bias false", "Unexpected argument 'false'"),
        ("--loss=bse", "Did you mean 'bce'"),
        ("--epochs=0", "needs --warm_start"),
        ("--learning_rate=nan", "finite number"),
        ("--export=tfllite", "Did you mean 'tflite'"),
        ("--dataset=wn18r", "wn18rr"),
        ("--model_options=gamma", "name=value"),
        ("--workers=2 --optimizer=adam", "needs --optimizer=adagrad or sgd"),
        ("--workers=32", "too many for so few entities"),
        ("--dim=2000000000", r"needs about [\d,.]+ GB.*Lower"),
        ("--negatives=2000000000", r"needs about [\d,.]+ GB.*--negatives"),
    ],
)
def test_invalid_flag_is_reported_before_any_write(tmp_path, flags, message):
    with pytest.raises(UserError) as error:
        train.main(["--dataset=geo", f"--run_dir={tmp_path / 'run'}", *flags.split()])
    assert re.search(message, error.value.message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["--help", "--model=rotll", "--dim=3 --model=rote"])
def test_help_and_flag_errors_do_not_load_tensorflow(flag):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "tfkge.train",
        "--dataset=geo",
        *flag.split(),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "tfkge.training.config" in result.stderr
    assert not re.search("tensorflow|Traceback", result.stderr)


@pytest.mark.slow
def test_documented_custom_model_trains_and_exports(monkeypatch, tmp_path):
    monkeypatch.setitem(REGISTERED, "gated", None)  # so that it is removed again
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)[1]
    assert len(code.splitlines()) < 30
    exec(code, {"__name__": "mine"})
    answers = tfkge.load("mine.tflite").predict(
        head="Paris", relation="in_continent", include_known=True
    )
    assert answers["tail"][0] == "Europe"


@pytest.mark.slow
def test_holdout_run_chooses_epochs_without_validation_split(kinds, tmp_path):
    graph = tfkge.Graph(kinds.entities, kinds.relations, kinds.all_triples())
    settings = {"model": "distmult", "eval_every": 2, "patience": 2, "progress": False}
    trained = tfkge.fit(graph, **settings, run_dir=tmp_path)
    holdout = Run(tmp_path / "pilot")
    assert len(holdout.graph.valid) and len(trained.run.graph.train) == len(graph.train)
    validated = [entry for entry in holdout.history if "valid" in entry]
    best = max(validated, key=lambda entry: entry["valid"]["mrr"])
    assert len(trained.history) == best["epoch"] < len(holdout.history)
    assert trained.run.calibration == holdout.calibration is not None

    train.main([f"--run_dir={tmp_path}", "--resume", "--noprogress"])
    assert Run(tmp_path).history == trained.history


@pytest.mark.slow
def test_fit_with_other_hyperparameters_leaks_no_variables_or_graphs(kinds):
    """A recompilation would leave its graph in the cache."""

    def count_live_objects():
        gc.collect()
        return sum(issubclass(type(x), tf.Variable | tf.Graph) for x in gc.get_objects())

    settings = {"model": "rote", "epochs": 1, "eval_every": 0, "test": False}
    names = ("learning_rate", "bias_rate", "damping", "temperature", "negative_weight", "noise")
    names += ("dropout", "regularization", "self_negative", "averaging")
    first = embed(kinds, **settings, **dict.fromkeys(names, 0.1)).history
    before = count_live_objects()
    second = embed(kinds, **settings, **dict.fromkeys(names, 0.2), seed=1).history
    assert count_live_objects() == before
    assert first[0]["loss"] != second[0]["loss"]


def test_type_stub_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_stub.py"))
    assert script["PATH"].read_text() == script["stub"](), "run python docs/make_stub.py"
    assert "    learning_rate: The optimiser's step size." in tfkge.fit.__doc__


@pytest.mark.skipif(cluster.has_gpu(), reason="needs a machine whose GPU cannot be used")
@pytest.mark.parametrize(
    ("output", "visible", "warns"),
    [("GPU 0: Tesla T4", "0", True), ("GPU 0: Tesla T4", "-1", False), ("No devices", "0", False)],
)
def test_unusable_gpu_logs_warning(monkeypatch, tmp_path, caplog, output, visible, warns):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {output}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cluster.join_cluster(RunOptions()).describe(1) == "the CPU"
    assert ("and-cuda" in caplog.text) == warns


@pytest.mark.slow
def test_gpu_out_of_memory_error_names_remedy(kinds, monkeypatch):
    def raise_out_of_memory(*_):
        message = "OOM when allocating tensor with shape[4000,4096] by allocator GPU_0_bfc"
        raise tf.errors.ResourceExhaustedError(None, None, message)

    monkeypatch.setattr(TrainingLoop, "train", raise_out_of_memory)
    with pytest.raises(UserError, match=r"The GPU ran out of memory.*lower batch_size"):
        embed(kinds, model="distmult")
