"""Block-partitioned training with several workers."""

import shutil
import signal

import numpy as np
import pytest
from processes import assert_same_run, embed

from tfkge.data import Graph, Vocabulary
from tfkge.models.objective import Objective
from tfkge.storage import arrays
from tfkge.training import budget
from tfkge.training.config import RunOptions, TrainingConfig
from tfkge.training.defaults import resolve_config

# An epoch of two chunks, and 2,285 entities, so the last block has padding.
SETTINGS = {"dataset": "geo", "model": "rote", "dim": 8, "batch_size": 16, "negatives": 16}
SETTINGS |= {"epochs": 16, "eval_every": 4, "workers": 2, "test": False}


@pytest.fixture(scope="module")
def runs(cached_artifact):
    """An uninterrupted run, and one that was interrupted during its third epoch."""

    def interrupt(entry):
        if entry["epoch"] == 2:
            signal.raise_signal(signal.SIGINT)

    def train_runs(directory):
        embed(**SETTINGS, run_dir=directory / "reference")
        with pytest.raises(KeyboardInterrupt):
            embed(**SETTINGS, run_dir=directory / "stopped", on_epoch=interrupt)

    return cached_artifact("two-workers", train_runs)


@pytest.mark.slow
@pytest.mark.extended
def test_two_workers_resume_bit_for_bit_within_an_epoch(runs, tmp_path):
    directory = shutil.copytree(runs / "stopped", tmp_path / "run")
    metadata = arrays.read_metadata(directory / "checkpoint.npz")
    assert (metadata["chunks"], metadata["chunks_per_epoch"]) == (5, 2)
    embed(run_dir=directory, resume=True)
    assert_same_run(directory, runs / "reference")


@pytest.mark.slow
@pytest.mark.extended
def test_one_worker_resumes_two_worker_run_to_similar_mrr(runs, tmp_path):
    directory = shutil.copytree(runs / "stopped", tmp_path / "run")
    serial = embed(run_dir=directory, resume=True, workers=1)
    parallel = embed(
        run_dir=shutil.copytree(runs / "reference", tmp_path / "reference"), resume=True
    )
    assert [entry["epoch"] for entry in serial.history] == list(range(1, 17))
    assert serial.metrics["valid"]["mrr"] > 0.4
    assert parallel.metrics["valid"]["mrr"] == pytest.approx(
        serial.metrics["valid"]["mrr"], abs=0.04
    )


@pytest.mark.slow
@pytest.mark.extended
def test_workers_trace_the_step_once(monkeypatch):
    batches, compute_gradients = [], Objective.compute_gradients

    def record_batch(objective, rows, batch):
        batches.append(batch)
        return compute_gradients(objective, rows, batch)

    monkeypatch.setattr(Objective, "compute_gradients", record_batch)
    embed(**SETTINGS | {"negatives": 3, "epochs": 2})  # a shape that no other test has compiled
    assert len(batches) == 1


@pytest.mark.parametrize(
    ("entities", "facts", "cores", "settings", "workers"),
    [
        (40_000, 90_000, 1, {}, 1),
        (40_000, 90_000, 2, {}, 2),
        (40_000, 90_000, 8, {}, 4),
        (40_000, 900_000, 8, {}, 8),
        (2_000, 90_000, 8, {}, 1),
        (40_000, 90_000, 8, {"optimizer": "adam"}, 1),
    ],
)
def test_default_worker_count_depends_on_graph_and_cores(
    monkeypatch, entities, facts, cores, settings, workers
):
    monkeypatch.setattr(budget, "count_usable_cores", lambda: cores)
    names = Vocabulary(list(map(str, range(entities)))), Vocabulary(["r"])
    graph = Graph(*names, np.zeros((facts, 3), np.int32))
    config = resolve_config(TrainingConfig(model="complex", **settings), graph, in_cluster=False)
    assert budget.count_workers(config, RunOptions(), graph, is_one_cpu=True) == workers
