import numpy as np
import pytest
from batches import FACTS, make_config

from tfkge.backend import compiled, tf
from tfkge.layers.embedding_table import EmbeddingTable
from tfkge.losses import make_loss
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Objective
from tfkge.optimizers import OPTIMIZERS
from tfkge.training.distribute.mirrored import run_chunk
from tfkge.training.distribute.runner import ReplicaState, StepSpec
from tfkge.training.sampling.sampler import Sampler

RATE, DAMPING = 0.1, 0.5


def make_update(name, table):
    """Returns `update(ids, gradients, step)`, which XLA compiles unless the table is sharded."""
    state = ReplicaState.create({"table": table}, OPTIMIZERS[name]).state
    slots = {slot: state[f"table.{slot}"] for slot in OPTIMIZERS[name].state_names}
    scratch = tf.Variable(tf.zeros(table.count, tf.int64)) if len(table.shards) == 1 else None

    def update(ids, gradients, step):
        gradient = tf.IndexedSlices(gradients, ids)
        OPTIMIZERS[name].update_rows(table, slots, scratch, gradient, step, RATE, DAMPING)

    return update if scratch is None else compiled(update)


def compute_reference(name, table, steps):
    """Applies the textbook update to each distinct row of each step."""
    table, mean, squares = table.astype(float), np.zeros(table.shape), np.zeros(table.shape)
    for step_count, (ids, gradients) in enumerate(steps, 1):
        for row in set(ids):
            g = gradients[ids == row].sum(0)
            if name == "adagrad":
                squares[row] += g**2
                g = g / np.sqrt(squares[row] + DAMPING)
            elif name == "adam":
                mean[row] = 0.9 * mean[row] + 0.1 * g
                squares[row] = 0.999 * squares[row] + 0.001 * g**2
                g = (
                    mean[row]
                    / (1 - 0.9**step_count)
                    / np.sqrt(squares[row] / (1 - 0.999**step_count))
                )
            table[row] -= RATE * g
    return table


def sample_steps(row_count):
    random = np.random.default_rng(0)
    ids = [random.permutation([3] * 16 + [*random.integers(0, row_count, 4)]) for _ in range(5)]
    return [(np.int32(x), np.float32(random.normal(size=(20, 4)))) for x in ids]


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
@pytest.mark.parametrize(
    ("count", "shards"), [(50, 1), (30, 1), (50, 3)], ids=["sparse", "small table", "sharded"]
)
def test_update_with_duplicate_ids_matches_reference(name, count, shards):
    table, steps = EmbeddingTable.zeros(count, 4, shards), sample_steps(count)
    table.assign(initial := np.random.default_rng(1).normal(size=(count, 4)))
    update = make_update(name, table)
    for index, (ids, gradients) in enumerate(steps):
        update(tf.constant(ids), tf.constant(gradients), tf.constant(index, "float32"))
    expected = compute_reference(name, initial, steps)
    np.testing.assert_allclose(np.vstack(table.shards)[:count], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_keras_apply_gradients_matches_reference(name):
    table, steps = LinkModel("distmult", 50, 1, 4).entity_table, sample_steps(50)
    expected = compute_reference(name, table.numpy(), steps)
    optimizer = OPTIMIZERS[name](RATE, damping=DAMPING)
    for ids, gradients in steps:
        gradient = tf.IndexedSlices(*map(tf.constant, (gradients, ids, [50, 4])))
        optimizer.apply_gradients([(gradient, table)])
    np.testing.assert_allclose(table, expected, atol=1e-4)


@pytest.mark.parametrize("count", [4, 40], ids=["small table", "sparse"])
def test_dense_adam_matches_full_adam_unlike_lazy_adam(count):
    """Row 0 has a gradient at every step, and row 1 at every 25th, including the last."""
    gradients = np.random.default_rng(0).normal(0.5, 1, size=(1001, 2, 4)).astype("float32")
    gradients[np.arange(1001) % 25 > 0, 1] = 0
    gradients[:500, 1] = 0
    expected, mean, squares = np.zeros((3, 2, 4))
    for step_count, gradient in enumerate(gradients, 1):
        mean, squares = 0.9 * mean + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        step = mean / (1 - 0.9**step_count) / (np.sqrt(squares / (1 - 0.999**step_count)) + 1e-8)
        expected -= RATE * step

    def train(name):
        update = make_update(name, table := EmbeddingTable.zeros(count, 4))
        for index, gradient in enumerate(gradients):
            update(tf.range(2), tf.constant(gradient), tf.constant(index, "float32"))
        return table.gather(tf.range(2)).numpy()

    np.testing.assert_allclose(train("dense_adam"), expected, rtol=0.01)
    assert np.abs(train("adam")[1]).sum() < 0.6 * np.abs(expected[1]).sum()


def test_static_trip_count_runs_padding_steps_without_effect():
    """Adam is the hardest case, since its momentum could move a row that has no gradient."""
    config = make_config(model="distmult", batch_size=4, negatives=2, loss="bce").as_dict()
    chunk = next(iter(Sampler(FACTS, 5, 2, make_config(**config), steps_per_chunk=5).make_chunks()))
    assert chunk.bounds[1] == 3

    def train(is_static):
        model, optimizer = LinkModel("distmult", 5, 2, 4, False, init_scale=1), OPTIMIZERS["adam"]
        spec = StepSpec(Objective.create(model, make_loss(config), config), optimizer, 1.0, 0.0)
        shards = ReplicaState.create(model.tables, optimizer).shards
        state = ReplicaState.from_variables({name: x for name, (x,) in shards.items()})
        loss = run_chunk(spec, state, chunk, tf.fill([5], RATE), is_static)
        return np.append(model.entity_table.numpy(), loss)

    np.testing.assert_allclose(train(is_static=True), train(is_static=False), atol=1e-6)
