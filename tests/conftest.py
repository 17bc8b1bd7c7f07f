"""Trained runs and exports that every test may read, and none may change.

Each is made once a session, also when several workers run the tests. With TFKGE_TEST_CACHE set to
a directory, they are kept there between sessions: empty it after a change to training or exporting.
"""

import os

os.environ["NO_GCE_CHECK"] = "true"

import shutil
from pathlib import Path

import pytest
from features.feature_tables import train_films_run
from filelock import FileLock

import tfkge


@pytest.fixture(scope="session")
def cached_artifact(tmp_path_factory):
    """`cached_artifact(name, make)` returns the path that `make(path)` has written."""
    directory = tmp_path_factory.getbasetemp()
    if cache := os.environ.get("TFKGE_TEST_CACHE"):
        directory = Path(cache)
        directory.mkdir(parents=True, exist_ok=True)
    elif "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent  # each worker's directory is inside the session's

    def get_or_create(name, make):
        path, done = directory / name, directory / f"{name}.done"
        with FileLock(directory / f"{name}.lock"):
            if not (done.exists() and path.exists()):
                done.unlink(missing_ok=True)
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
                make(path)
                done.touch()
        return path

    return get_or_create


@pytest.fixture(scope="session")
def geo_run(cached_artifact):
    """A finished run of the default model on the bundled graph, with evidence and a refit."""
    return cached_artifact(
        "geo-run", lambda path: tfkge.fit("geo", epochs=20, run_dir=path, progress=False)
    )


@pytest.fixture(scope="session")
def geo_export(cached_artifact, geo_run):
    """That run as an int8 `.tflite` file that carries its facts."""
    options = {"quantize": "int8", "include_facts": True}
    return cached_artifact("geo.tflite", lambda path: tfkge.load(geo_run).export(path, **options))


@pytest.fixture(scope="session")
def geo_plain_export(cached_artifact, geo_run):
    """The default run as an int8 `.tflite` file without its facts."""
    return cached_artifact(
        "geo-plain.tflite", lambda path: tfkge.load(geo_run).export(path, quantize="int8")
    )


@pytest.fixture(scope="session")
def films_run(cached_artifact):
    """A run with entity features: users like films, which have a name, a genre and a year."""
    return cached_artifact("films-run", train_films_run)


@pytest.fixture(scope="session")
def films_export(cached_artifact, films_run):
    """That run as an int8 `.tflite` file that carries its facts and features."""
    options = {"quantize": "int8", "include_facts": True}
    return cached_artifact("films.tflite", lambda x: tfkge.load(films_run).export(x, **options))


@pytest.fixture
def skip_report_and_conversion(monkeypatch):
    """Halves the time of a small `fit`. Its run answers through TensorFlow instead of TFLite."""
    monkeypatch.setattr("tfkge.storage.run_model.RunModel.save_program", lambda self: None)
    monkeypatch.setattr("tfkge.training.trainer.write_report", lambda *_: None)
