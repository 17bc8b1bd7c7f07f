"""Runs that are unfinished, incomplete, corrupt, or on a full disk."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfkge
from tfkge import export
from tfkge.storage import Run
from tfkge.storage.migrations import FORMAT_VERSION
from tfkge.utils.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures"
FITTED_FILES = ["program.zip", "calibration.json", "evidence.npz"]  # in the order of writing


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "format-2/run", tmp_path / "run")


def predict(run):
    return tfkge.load(run).predict("person 8", "lives in", top_k=3, include_known=True)


def export_embeddings(run):
    export.main([f"--model_path={run}", "--format=npz"])


def remove_files(directory, *names):
    for name in names:
        (directory / name).unlink()


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("use", [tfkge.load, export_embeddings])
def test_unfinished_run_logs_the_resume_command(run, use, caplog):
    remove_files(run, "metrics.json")
    use(run)
    assert "has not finished training" in caplog.text and "--resume" in caplog.text


@pytest.mark.parametrize("names", [FITTED_FILES[:1], FITTED_FILES[:2], FITTED_FILES[1:]])
def test_unfinished_run_answers_from_its_weights_alone(run, names):
    """Training writes these files one after another, and a resume deletes them likewise."""
    finished = tfkge.load(run)
    expected = finished.predict("person 8", "lives in", top_k=3, include_known=True, evidence=False)
    remove_files(run, "metrics.json", *({*FITTED_FILES} - {*names}))
    actual = predict(run)
    assert actual["tail"] == expected["tail"] and "probability" not in actual.columns
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-4)


def test_unfinished_run_lends_no_fitted_file_to_another(run, tmp_path):
    remove_files(run, "metrics.json", "evidence.npz")
    Run.open(run).copy_files(Run(tmp_path / "other"), "history.jsonl", *FITTED_FILES)
    assert list(read_files(tmp_path / "other")) == ["history.jsonl"]


@pytest.mark.parametrize("kept", [["run.json"], ["run.json", "flags.cfg", "graph.zip"]])
def test_run_killed_before_its_first_weights_names_the_resume_command(run, kept):
    remove_files(run, *(read_files(run).keys() - {*kept}))
    with pytest.raises(UserError, match=r"has no (graph.zip|weights.npz).*--resume"):
        predict(run)


@pytest.mark.parametrize("has_file_list", [False, True])
@pytest.mark.parametrize(
    "name",
    ["run.json", "graph.zip", "weights.npz", "refit_weights.npz", *FITTED_FILES[1:]],
)
def test_finished_run_with_a_missing_file_is_refused(run, name, has_file_list):
    if has_file_list:
        Run(run).finish({})  # so that the metrics tell nothing
    remove_files(run, name)
    for use in (tfkge.load, export_embeddings):
        with pytest.raises(UserError, match=f"/{name} is missing") as error:
            use(run)
        assert "delete" not in str(error.value)


@pytest.mark.parametrize("fixture", sorted(path.name for path in FIXTURES.glob("format-*")))
def test_missing_calibration_is_refused_in_every_format(fixture, tmp_path):
    run = shutil.copytree(FIXTURES / fixture / "run", tmp_path / "run")
    remove_files(run, "calibration.json")
    with pytest.raises(UserError, match=r"calibration\.json is missing"):
        tfkge.load(run)


@pytest.mark.parametrize("name", FITTED_FILES[1:])
def test_missing_file_is_refused_without_a_validation_split(run, name):
    (run / "metrics.json").write_text("{}")
    remove_files(run, name)
    with pytest.raises(UserError, match=f"{name} is missing"):
        tfkge.load(run)


def test_missing_history_is_refused_only_where_it_is_read(run):
    remove_files(run, "history.jsonl")
    predictor = tfkge.load(run)
    with pytest.raises(UserError, match=r"history\.jsonl is missing"):
        _ = predictor.history


def test_run_finished_with_the_embedding_alone_opens(run):
    """As release 0.4.0 wrote a teacher."""
    stored = Run.open(run)
    update_json(run / "run.json", settings=stored.settings | {"refit": False, "evidence": False})
    (run / "metrics.json").write_text(json.dumps(stored.metrics["embedding"]))
    remove_files(run, "refit_weights.npz", *FITTED_FILES)
    assert tfkge.load(run).assumption is None


def test_optional_files_may_be_deleted(run):
    expected = predict(run)["score"].tolist()
    remove_files(run, "checkpoint.npz", "flags.cfg")
    assert predict(run)["score"].tolist() == expected


@pytest.mark.parametrize("name", ["run.json", "graph.zip", "refit_weights.npz", *FITTED_FILES])
def test_truncated_file_is_named(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:-30])
    with pytest.raises(UserError, match=f"{name} is .*damaged") as error:
        predict(run)
    assert "delete" not in str(error.value)


def test_newer_format_is_refused(run):
    update_json(run / "run.json", format_version=FORMAT_VERSION + 1)
    with pytest.raises(UserError, match="Upgrade"):
        predict(run)


@pytest.mark.slow
def test_run_without_its_program_answers_alike_through_tensorflow(run):
    expected = predict(run)
    remove_files(run, "program.zip")
    actual = predict(run)
    assert actual["tail"] == expected["tail"]
    for column in ("score", "probability"):
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-3)


def test_saved_run_keeps_its_exports_and_permissions(run, tmp_path):
    (run / "model.tflite").write_text("an export")
    (run / "graph.zip").chmod(0o600)
    saved = tfkge.load(run).save(tmp_path / "saved")
    assert read_files(saved) == read_files(run)
    assert (saved / "graph.zip").stat().st_mode == (run / "graph.zip").stat().st_mode


def test_full_disk_names_the_path_and_loses_nothing(run, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, stored = read_files(run), Run.open(run)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UserError, match=f"Could not write {run}/weights.npz: No space"):
        stored.save_weights(stored.build_model())
    with pytest.raises(UserError, match=f"Could not write {tmp_path}/saved: No space"):
        tfkge.load(run).save(tmp_path / "saved")
    assert read_files(run) == before and list(tmp_path.iterdir()) == [run]
