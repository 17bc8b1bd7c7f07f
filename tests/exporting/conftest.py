import os

import pytest
from random_runs import make_random_run

import tfkge
from tfkge.exporting import FORMATS
from tfkge.exporting.writing import export_run
from tfkge.layers import registry
from tfkge.storage import Run
from tfkge.utils import model_names


@pytest.fixture
def register():
    """Registers a model for one test only."""
    before = dict(model_names.REGISTERED)
    yield registry.register
    model_names.REGISTERED.clear()
    model_names.REGISTERED.update(before)


@pytest.fixture(scope="session")
def old_runtimes():
    """The interpreters that have an old TFLite runtime. `.ci/run` installs one."""
    if not (pythons := os.environ.get("TFKGE_OLD_RUNTIMES")):
        pytest.skip("TFKGE_OLD_RUNTIMES names no Python with an old TFLite runtime")
    return pythons.split(os.pathsep)


@pytest.fixture(scope="session")
def geo_saved_model(cached_artifact, geo_run):
    """The same as `geo_export`, as the directory of one SavedModel version."""
    options = {"format": "saved_model", "quantize": "int8", "include_facts": True}
    return (
        cached_artifact("geo-serving", lambda path: tfkge.load(geo_run).export(path, **options))
        / "1"
    )


@pytest.fixture(scope="module")
def run(cached_artifact):
    """A run with random weights and no evidence, exported in every format, with its facts."""

    def make(directory):
        run = make_random_run(directory, "mure")
        for format in FORMATS:
            export_run(run, format, include_facts=format in ("tflite", "saved_model"))

    return Run.open(cached_artifact("random-run", make))
