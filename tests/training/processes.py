"""Trains in this process or, as a user does, in others, and reads a run's files."""

import json
import subprocess
import sys
import time

import numpy as np

from tfkge.training.config import KerasOverrides
from tfkge.training.plan import make_plan
from tfkge.training.trainer import EMBEDDING_STAGES, train
from tfkge.utils.errors import format_flag


def embed(dataset=None, on_epoch=None, **settings):
    """Trains the embedding alone, which saves the seconds of calibration and conversion."""
    plan = make_plan(dataset, {"progress": False} | settings)
    return train(plan, KerasOverrides(on_epoch=on_epoch), EMBEDDING_STAGES)


def as_flags(settings):
    return [format_flag(name, value) for name, value in settings.items()]


def start(*flags, prefix=(), **options):
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "tfkge.train", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process):
    """Returns its exit status and standard error."""
    try:
        errors = process.communicate(timeout=240)[1]
    finally:
        process.kill()
    return process.returncode, errors


def wait_until(condition, *processes):
    deadline = time.monotonic() + 240
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def weights(directory):
    with np.load(directory / "weights.npz") as file:
        return np.concatenate([file[name].ravel() for name in file if name != "about.json"])


def history(directory):
    """Reads it without the times, which differ from run to run."""
    lines = (directory / "history.jsonl").read_text().splitlines()
    return [json.loads(line) | {"train_seconds": None} for line in lines]


def assert_same_run(directory, expected):
    np.testing.assert_array_equal(weights(directory), weights(expected))
    assert history(directory) == history(expected)
