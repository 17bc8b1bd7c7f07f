"""The compilation cache, and each use of TensorFlow's private API."""

import functools
import gc
import os
import subprocess
import sys
import weakref

import pytest

from tfkge import backend
from tfkge.backend import tf

COMPILE_LARGE_LOOP = """
import contextlib, sys
from tfkge.backend import compiled, tf, disable_xla_parallelism

tf.config.threading.set_intra_op_parallelism_threads(4)
with disable_xla_parallelism() if sys.argv[1] == "unsplit" else contextlib.nullcontext():
    function = compiled(lambda x: tf.sin(x) * x)
    print(function.experimental_get_compiler_ir(tf.ones([2048, 2048]))("optimized_hlo"))
"""


def test_compile_once_traces_per_signature_and_updates_its_arguments():
    traces = []

    @backend.compile_once
    def subtract(total, amount, scale):
        traces.append(scale)
        total.assign_sub(scale * amount)

    first, second = tf.Variable(0.0), tf.Variable(100.0)
    subtract(first, tf.constant(7.0), 1)
    subtract(second, tf.constant(3.0), 1)
    subtract(second, tf.constant(3.0), 2)
    assert (float(first), float(second), traces) == (-7, 91, [1, 2])


def test_compile_once_loop_outlives_its_first_variable():
    @backend.compile_once
    def increment(total):
        tf.while_loop(lambda x: x < 3, lambda _: [total.assign_add(1.0)], [0.0])

    for _ in range(2):
        total = tf.Variable(0.0)
        backend.traced(functools.partial(increment, total))()
        assert float(total) == 3
        reference = weakref.ref(total)
        del total
        gc.collect()
        assert reference() is None


def test_custom_gradient_applies_and_releases_its_graph():
    @backend.custom_gradient
    def identity(x):
        return x, lambda upstream: 3 * upstream

    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = identity(x)
        return tape.gradient(y, x)

    function = backend.traced(differentiate).get_concrete_function(tf.TensorSpec([]))
    assert float(function(tf.constant(1.0))) == 3
    graph = weakref.ref(function.graph)
    del function
    gc.collect()
    assert graph() is None


def test_optimization_barrier_reaches_xla():
    function, x = backend.compiled(lambda x: backend.optimization_barrier(x + 1) * 2), tf.ones(2)
    assert "opt-barrier" in function.experimental_get_compiler_ir(x)("hlo")
    assert function(x).numpy().tolist() == [4, 4]


def test_unsplit_loops_keeps_user_flags_last_and_restores_them(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=directory")
    with backend.disable_xla_parallelism():
        assert os.environ["XLA_FLAGS"].endswith("assigner --xla_dump_to=directory")
    assert os.environ["XLA_FLAGS"] == "--xla_dump_to=directory"


@pytest.mark.slow
@pytest.mark.skipif(os.process_cpu_count() == 1, reason="XLA splits no loop on one core")
@pytest.mark.parametrize("mode", ["default", "unsplit"])
def test_unsplit_loops_disables_xla_pass(mode):
    """XLA parses its flags once, so each mode needs a new process."""
    hlo = subprocess.check_output([sys.executable, "-c", COMPILE_LARGE_LOOP, mode], text=True)
    assert ("outer_dimension_partitions" in hlo) == (mode == "default")


@pytest.mark.slow
def test_saved_model_parsing(tmp_path):
    function = backend.traced(lambda x: x + 1).get_concrete_function(tf.TensorSpec([1]))
    tf.saved_model.save(tf.Module(), tmp_path, {"add": function})
    parsed = backend.parse_saved_model((tmp_path / "saved_model.pb").read_bytes())
    assert "add" in parsed.meta_graphs[0].signature_def
