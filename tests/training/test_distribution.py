"""Every strategy against one replica. Clusters are real processes that see only loopback."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from processes import as_flags, embed, finish, history, start, wait_until, weights

import tfkge

pytestmark = pytest.mark.slow

# 10,214 queries: neither the batch nor the epoch divides evenly.
SETTINGS = {
    "dataset": "geo",
    "model": "rote",
    "dim": 8,
    "batch_size": 999,
    "negatives": 16,
    "optimizer": "sgd",
    "learning_rate": 10.0,
    "regularization": 0.01,
    "noise": 0.05,
    "epochs": 2,
    "eval_every": 2,
    "progress": False,
}
REPLICATED = {
    4: {"negative_mode": "independent", "filter_negatives": True},
    2: {"optimizer": "adagrad", "learning_rate": 0.02, "init_scale": 0.1, "corrupt_both": 0.5},
}
QUICK_XLA = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}  # compiles a third sooner
# The CPU can be split only in a new process.
LOGICAL_DEVICES_SCRIPT = """
import json, logging, sys
from tfkge.backend import tf
from tfkge.training.distribute.cluster import Cluster
from tfkge.training.plan import make_plan
from tfkge.training.trainer import EMBEDDING_STAGES, train

logging.basicConfig(level=logging.INFO)
*replicated, single = json.loads(sys.argv[1])
for settings in replicated:
    train(make_plan(settings.pop("dataset"), settings), stages=EMBEDDING_STAGES)

def log_variable(create, **options):
    variable = create(**options)
    if variable.shape.rank and variable.shape[0]:
        print(variable.dtype.name, variable.device[-5:])
    return variable

second = Cluster(tf.distribute.MirroredStrategy(["CPU:1"]))
with tf.variable_creator_scope(log_variable):
    train(make_plan(single.pop("dataset"), single), stages=EMBEDDING_STAGES, cluster=second)
"""


def make_flags(**changes):
    return as_flags(SETTINGS | changes)


@pytest.fixture(scope="module")
def split_cpu(cached_artifact):
    """A directory of runs on logical devices, with what their process printed."""

    def make(directory):
        runs = [
            changes | {"cpu_replicas": count, "run_dir": f"{directory}/{count}", "progress": True}
            for count, changes in REPLICATED.items()
        ]
        runs.append(REPLICATED[2] | {"run_dir": f"{directory}/second"})
        arguments = json.dumps([SETTINGS | changes for changes in runs])
        done = subprocess.run(
            [sys.executable, "-c", LOGICAL_DEVICES_SCRIPT, arguments],
            capture_output=True,
            text=True,
            env=os.environ | QUICK_XLA,
        )
        assert done.returncode == 0, done.stderr
        (directory / "variables").write_text(done.stdout)
        (directory / "notices").write_text(done.stderr)

    return cached_artifact("split-cpu", make)


@pytest.mark.parametrize("replicas", REPLICATED)
@pytest.mark.extended
def test_replicas_match_single_replica_weights(split_cpu, replicas):
    many, one = split_cpu / str(replicas), embed(**SETTINGS | REPLICATED[replicas])
    assert np.std(weights(one.path)) > 0.02
    np.testing.assert_allclose(weights(many), weights(one.path), atol=1e-4)
    losses = [[line["loss"] for line in history(directory)] for directory in (many, one.path)]
    np.testing.assert_allclose(*losses, rtol=0.03)  # estimated from different queries
    devices = ", ".join(f"CPU:{index}" for index in range(replicas))
    assert f"Training on {devices}.\n" in (split_cpu / "notices").read_text()


@pytest.mark.extended
def test_tables_train_on_non_default_device(split_cpu):
    """As on a GPU, where an int32 variable would stay behind on the host."""
    made = set((split_cpu / "variables").read_text().splitlines())
    assert {"float32 CPU:1", "int64 CPU:1"} <= made
    assert not any(line.startswith("int32") for line in made)
    np.testing.assert_allclose(weights(split_cpu / "second"), weights(split_cpu / "2"), atol=1e-4)


@pytest.fixture
def launch():
    """Starts a cluster's task inside a network namespace: its port listens on every interface."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs unshare, nsenter and ip to make a loopback-only network")
    hold = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(
            subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        if holder.stdout.readline() != "up\n":
            pytest.skip("this user cannot make a network namespace")

        def task(cluster, kind, index, *arguments):
            config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
            env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
            enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
            process = start(*arguments, prefix=enter, env=env | QUICK_XLA | {"TF_CONFIG": config})
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield task


@pytest.mark.extended
def test_two_workers_survive_a_kill_and_match_one_process(tmp_path, launch):
    cluster = {"worker": ["localhost:2001", "localhost:2002"]}
    changes = {"epochs": 12, "eval_every": 4, "learning_rate": 3.0, "checkpoint_seconds": 0}
    run = tmp_path / "two"
    workers = [
        launch(
            cluster,
            "worker",
            index,
            *make_flags(**changes, strategy="multi_worker", run_dir=directory),
        )
        for index, directory in enumerate([run, tmp_path / "second"])
    ]
    wait_until((run / "checkpoint.npz").exists, *workers)
    workers[1].kill()
    status, errors = finish(workers[0])
    assert status != 0
    assert "--resume" in errors and "no authentication" in errors
    assert len(history(run)) < 12
    assert not (tmp_path / "second").exists()

    for worker in [launch(cluster, "worker", i, f"--run_dir={run}", "--resume") for i in (0, 1)]:
        status, errors = finish(worker)
        assert status == 0, errors
    embed(**SETTINGS | changes, run_dir=tmp_path / "one")
    np.testing.assert_allclose(weights(run), weights(tmp_path / "one"), atol=1e-4)
    assert tfkge.load(run).run.is_refit


@pytest.mark.extended
def test_parameter_servers_match_single_process_mrr(tmp_path, launch):
    cluster = {
        "chief": ["localhost:2000"],
        "worker": ["localhost:2001", "localhost:2002"],
        "ps": ["localhost:2003", "localhost:2004"],
    }
    # Workers race, so the graph is one with a definite answer: each group likes all of the next.
    facts = itertools.product(range(40), range(10), range(10))
    (tmp_path / "facts.tsv").write_text(
        "".join(f"{g}-{a}\tlikes\t{g + 1}-{b}\n" for g, a, b in facts)
    )
    settings = {"dataset": tmp_path / "facts.tsv", "epochs": 24, "eval_every": 12, "noise": 0}
    settings |= {"evidence": False, "refit": False}
    # These make two chunks of an epoch, so the workers run at the same time.
    settings |= {"batch_size": 500, "negatives": 400, "filter_negatives": True}
    arguments = as_flags(settings)
    arguments += ["--strategy=parameter_server", f"--run_dir={tmp_path / 'run'}"]
    # Only the chief reads the dataset, and a run directory that exists does not stop a server.
    (taken := tmp_path / "taken").mkdir()
    (taken / "run.json").touch()
    server_arguments = [*arguments, "--dataset=missing.tsv", f"--run_dir={taken}"]
    servers = [launch(cluster, x, i, *server_arguments) for x in ("ps", "worker") for i in (0, 1)]
    status, errors = finish(launch(cluster, "chief", 0, *arguments))
    assert status == 0, errors
    for server in servers:
        server.kill()
    assert all("no authentication" in text for text in [errors, *(finish(x)[1] for x in servers)])

    opened, single = tfkge.load(tmp_path / "run"), embed(**settings)
    assert weights(tmp_path / "run").shape == weights(single.path).shape
    mrr = opened.evaluate(split="valid").metrics["mrr"]
    assert mrr == pytest.approx(opened.metrics["valid"]["mrr"], abs=1e-4)
    assert mrr > 0.9
    assert mrr == pytest.approx(single.metrics["valid"]["mrr"], abs=0.01)


def test_cluster_strategy_requires_tf_config(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(tfkge.UserError, match="needs the variable TF_CONFIG"):
        tfkge.fit("geo", strategy="multi_worker")
