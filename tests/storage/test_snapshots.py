"""A `Predictor` answers from what it loaded, whatever happens to the files afterwards."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tfkge
from tfkge.utils import files
from tfkge.utils.errors import UserError

FIXTURES = Path(__file__).parents[1] / "fixtures"
ORIGINAL, OTHER = FIXTURES / "format-2", FIXTURES / "format-1-vacancies"
NEW_FACT = ("newcomer", "married to", "person 8")


def copy_over(source, path):
    """Overwrites existing files in place, as `cp` does."""
    if source.is_dir():
        shutil.copytree(source, path, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, path)


@pytest.fixture
def load_then_change(tmp_path, monkeypatch):
    def load_then_change(name, change):
        monkeypatch.chdir(tmp_path)
        copy_over(ORIGINAL / name, path := Path(name))
        predictor = tfkge.load(path)
        if change in ("delete", "replace"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if change in ("overwrite", "replace"):
            copy_over(OTHER / name, path)
        if change == "chdir":
            monkeypatch.chdir(OTHER)
        return predictor

    return load_then_change


def predict(predictor, head="person 8"):
    answers = predictor.predict(head, "lives in", top_k=3)
    return answers["tail"], answers["score"].tolist(), answers["probability"].tolist()


def assert_same_answers(predictor, expected):
    with ThreadPoolExecutor(4) as pool:  # each concurrent call opens another interpreter
        actual = list(pool.map(predict, [predictor] * 8))
    assert actual == [predict(expected)] * 8
    extended = (model.with_facts([NEW_FACT]) for model in (predictor, expected))
    np.testing.assert_equal(*(predict(model, "newcomer") for model in extended))


@pytest.mark.parametrize("change", ["delete", "replace", "overwrite", "chdir"])
def test_tflite_file_keeps_its_answers(load_then_change, change):
    predictor = load_then_change("model.tflite", change)
    assert_same_answers(predictor, tfkge.load(ORIGINAL / "model.tflite"))


@pytest.mark.slow
def test_saved_model_keeps_its_answers(load_then_change):
    predictor = load_then_change("saved_model", "overwrite")
    assert_same_answers(predictor, tfkge.load(ORIGINAL / "saved_model"))


@pytest.mark.parametrize(
    ("change", "is_large"),
    [(change, False) for change in ("delete", "replace", "overwrite", "chdir")]
    + [("delete", True), ("replace", True)],
)
def test_run_keeps_its_answers_and_files(load_then_change, change, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(files, "_MAX_BUFFERED_BYTES", 0)
    predictor, expected = load_then_change("run", change), tfkge.load(ORIGINAL / "run")
    assert_same_answers(predictor, expected)
    assert (predictor.metrics, predictor.history) == (expected.metrics, expected.history)
    assert predictor.evaluate().metrics["mrr"] == pytest.approx(expected.metrics["test"]["mrr"])
    np.testing.assert_equal(*(x.relation_vectors("lives in") for x in (predictor, expected)))
    exported = np.load(predictor.export(tmp_path / "embeddings.npz").path)
    vectors = expected.vectors(exported["entity_labels"].tolist())
    np.testing.assert_array_equal(exported["entity_vectors"], vectors)
    saved, original = (
        {path.name: path.read_bytes() for path in directory.iterdir()}
        for directory in (predictor.save(tmp_path / "saved"), ORIGINAL / "run")
    )
    assert saved == original


def test_large_file_overwritten_in_place_is_an_error(load_then_change, monkeypatch):
    monkeypatch.setattr(files, "_MAX_BUFFERED_BYTES", 0)
    with pytest.raises(UserError, match="was overwritten after it was loaded"):
        predict(load_then_change("run", "overwrite"))


def test_snapshot_is_taken_again_if_training_resumes_meanwhile(tmp_path, monkeypatch):
    def resume_then_open(path, open_file=files.FileSnapshot):
        if path.name == "evidence.npz":
            for name in ("metrics.json", "evidence.npz", "refit_weights.npz"):
                (run / name).unlink(missing_ok=True)
        return open_file(path)

    run = shutil.copytree(ORIGINAL / "run", tmp_path / "run")
    monkeypatch.setattr(files, "FileSnapshot", resume_then_open)
    predictor = tfkge.load(run)
    assert predictor.metrics == {} and predictor.assumption is None
