"""Fault tolerance: kills, signals, full disks, divergence and corrupt run directories."""

import errno
import os
import random
import shutil
import signal
import time
import zipfile

import numpy as np
import pytest
from processes import as_flags, assert_same_run, embed, finish, history, start, wait_until, weights

from tfkge import cli, train
from tfkge.data import Graph, Vocabulary
from tfkge.storage import Run, arrays
from tfkge.utils.errors import UserError

# Three chunks an epoch, each with a checkpoint, so a kill usually interrupts an epoch or a write.
SETTINGS = {
    "dataset": "geo",
    "model": "distmult",
    "dim": 8,
    "batch_size": 16,
    "negatives": 8,
    "optimizer": "adam",
    "learning_rate": 0.1,
    "regularization": 0.0,
    "averaging": 0.3,
    "epochs": 200,
    "eval_every": 2,
    "patience": 3,
    "checkpoint_seconds": 0.0,
    "progress": False,
}
pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("TFKGE_TEST_KILLS", 1))


@pytest.fixture(scope="module")
def reference_run(cached_artifact):
    return cached_artifact("reference_run", lambda directory: embed(**SETTINGS, run_dir=directory))


@pytest.fixture
def run_copy(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "copy")


def test_early_stopping_keeps_best_weights(reference_run):
    scores = [line["valid"]["mrr"] for line in history(reference_run) if "valid" in line]
    assert len(history(reference_run)) < SETTINGS["epochs"]
    assert Run(reference_run).metrics["valid"]["mrr"] == max(scores) == scores[-4]


@pytest.mark.extended
def test_resume_after_sigkill_matches_reference_run(reference_run, tmp_path):
    delays, directory = random.Random(0), tmp_path / "run"
    process = start(*as_flags(SETTINGS), f"--run_dir={directory}")
    wait_until((directory / "run.json").exists, process)
    process.kill()
    finish(process)
    for _ in range(KILLS):
        process = start(f"--run_dir={directory}", "--resume")

        def is_writing(process=process):
            return (directory / "checkpoint.npz").exists() and any(
                directory.glob(f".*-{process.pid}-*")
            )

        wait_until(is_writing, process)
        time.sleep(delays.uniform(0, 0.3 / KILLS) * (KILLS > 1))
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL
    with pytest.raises(UserError, match=r"has not finished training.*--resume"):
        embed("geo", teacher=str(directory))
    assert embed(run_dir=directory, resume=True).metrics == Run(reference_run).metrics
    assert_same_run(directory, reference_run)
    assert not list(directory.glob(".partial*"))


def test_signal_saves_checkpoint_and_names_resume_command(reference_run, tmp_path):
    for epoch, number in [(1, signal.SIGINT), (3, signal.SIGTERM)]:

        def send_signal(line, epoch=epoch, number=number):
            if line["epoch"] == epoch:
                signal.raise_signal(number)

        settings = SETTINGS | {"checkpoint_seconds": 600, "resume": True}
        with pytest.raises(KeyboardInterrupt, match=f"--run_dir={tmp_path} --resume"):
            embed(**settings, run_dir=tmp_path, on_epoch=send_signal)
        assert arrays.read_metadata(tmp_path / "checkpoint.npz")["chunks"] == 3 * epoch + 1
    embed(run_dir=tmp_path, resume=True)
    assert_same_run(tmp_path, reference_run)


def test_full_disk_keeps_last_checkpoint(reference_run, tmp_path, monkeypatch):
    def fill_disk(line):
        def raise_enospc(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if line["epoch"] == 4:
            monkeypatch.setattr(os, "fsync", raise_enospc)

    with pytest.raises(UserError, match=r"No space left.*--resume"):
        embed(**SETTINGS, run_dir=tmp_path, on_epoch=fill_disk)
    monkeypatch.undo()
    assert len(arrays.read_metadata(tmp_path / "checkpoint.npz")["history"]) == 4
    embed(run_dir=tmp_path, resume=True)
    assert_same_run(tmp_path, reference_run)


def test_more_epochs_continue_finished_run(reference_run, tmp_path):
    embed(**SETTINGS | {"epochs": 2}, run_dir=tmp_path)
    embed("geo", run_dir=tmp_path, resume=True, epochs=200)
    assert_same_run(tmp_path, reference_run)


def test_flags_cfg_reproduces_run_and_another_seed_differs(reference_run, tmp_path):
    embed(
        **cli.parse([f"--flagfile={reference_run}/flags.cfg"], "", *train.GROUPS), run_dir=tmp_path
    )
    assert_same_run(tmp_path, reference_run)
    other = embed(**SETTINGS | {"epochs": 2, "seed": 1})
    assert abs(np.corrcoef(weights(other.path), weights(reference_run))[0, 1]) < 0.5


def test_moved_in_memory_run_resumes_with_sample_weights(tmp_path):
    """Ann has two pets, of which the one whose fact weighs more scores higher."""
    settings = {"model": "distmult", "dim": 8, "loss": "bce", "eval_every": 0}
    names = Vocabulary(["Ann", "cat", "dog", "fish"]), Vocabulary(["has"])
    graph = Graph(*names, np.int32([[0, 0, 1], [0, 0, 2]]), weights=np.float32([1, 9]))
    uninterrupted = embed(graph, **settings, epochs=60)
    cat, dog = uninterrupted.build_model()(graph.train)
    assert dog > cat + 1

    embed(graph, **settings, epochs=30, run_dir=tmp_path / "run")
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    embed(run_dir=moved, resume=True, epochs=60)
    assert_same_run(moved, uninterrupted.path)
    again = embed(**cli.parse([f"--flagfile={moved}/flags.cfg"], "", *train.GROUPS))
    assert_same_run(again.path, uninterrupted.path)


def test_divergence_stops_with_advice_and_keeps_finite_weights(tmp_path):
    unstable = {"optimizer": "sgd", "learning_rate": 3e3, "batch_size": 20000, "loss": "bce"}
    with pytest.raises(UserError, match=r"diverged.*learning_rate below 3000"):
        embed(**SETTINGS | unstable | {"eval_every": 0, "init_scale": 0.1}, run_dir=tmp_path)
    assert np.isfinite(weights(tmp_path)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resume": False, "dataset": "geo"}, "already holds a run"),
        ({"dim": 16}, "dim=16 conflicts .* dim=8"),
        ({"epochs": 100}, "can only be raised"),
        ({"columns": "3,2,1"}, "columns=.* conflicts"),
        ({"split_seed": 5}, "split_seed=5 conflicts"),
        ({"dataset": [("a", "r", "b")]}, "other labels, triples, splits or features"),
    ],
)
def test_conflicting_settings_raise_without_writing(run_copy, changes, message):
    before = {path: path.read_bytes() for path in run_copy.glob("*.*")}
    with pytest.raises(UserError, match=message):
        embed(**{"run_dir": run_copy, "resume": True} | changes)
    assert {path: path.read_bytes() for path in run_copy.glob("*.*")} == before


def test_two_writers_cannot_share_a_run(run_copy):
    with Run(run_copy).acquire_lock(), pytest.raises(UserError, match="Another process is writing"):
        embed(run_dir=run_copy, resume=True)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_corrupt_checkpoint_raises_user_error(run_copy, damage):
    data = bytearray((run_copy / "checkpoint.npz").read_bytes())
    if damage == "truncated":
        del data[len(data) // 2 :]
    else:
        data[len(data) // 2] ^= 0xFF
    (run_copy / "checkpoint.npz").write_bytes(data)
    with pytest.raises(UserError, match=r"checkpoint\.npz is damaged"):
        embed(run_dir=run_copy, resume=True)


def test_weights_load_without_pickle(reference_run):
    with np.load(reference_run / "weights.npz", allow_pickle=False) as file:
        np.testing.assert_array_equal(
            file["entities"], Run(reference_run).build_model().entity_table
        )
    assert zipfile.ZipFile(reference_run / "checkpoint.npz").testzip() is None
