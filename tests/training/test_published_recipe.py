"""Whole compiled steps under KGEmb's recipe, against float64 NumPy with numerical gradients."""

from types import SimpleNamespace

import numpy as np
import pytest
import references
from batches import FACTS, make_config, stack_queries
from scipy.optimize import approx_fprime
from scipy.special import log_expit

from tfkge.backend import tf
from tfkge.losses import make_loss
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Objective
from tfkge.optimizers import Adagrad
from tfkge.training.distribute.mirrored import run_chunk
from tfkge.training.distribute.runner import ReplicaState, StepSpec
from tfkge.training.sampling.sampler import Sampler

RATE, NEGATIVES = 0.05, 3


def flatten_tables(model):
    return np.concatenate([x.shards[0].numpy().ravel() for x in model.tables.values()], dtype=float)


def compute_reference_loss(values, model, batch):
    """Computes KGEmb's mean over all scores, except that an answer is never its own negative."""
    shapes = {name: table.shards[0].shape for name, table in model.tables.items()}
    parts = np.split(values, np.cumsum([np.prod(x) for x in shapes.values()])[:-1])
    tables = {
        name: SimpleNamespace(numpy=part.reshape(shape).view)
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }
    scorer = SimpleNamespace(
        model_name=model.scorer.model_name,
        declare_weights=model.scorer.declare_weights,
        relation_table=tables["relations"],
        shared_table=tables["shared"],
    )
    copy = SimpleNamespace(scorer=scorer, dim=model.dim, bias=True, architecture=model.architecture)
    copy.entity_table, copy.bias_table = tables["entities"], tables["biases"]
    total = 0.0
    for (e, r, answer), sampled in zip(*batch, strict=True):
        total -= log_expit(references.score(copy, e, r, answer))
        total -= sum(log_expit(-references.score(copy, e, r, n)) for n in sampled if n != answer)
    return total / (len(batch[0]) * (1 + NEGATIVES))


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("name", ["roth", "rot2l"])
def test_loss_and_update_of_two_steps_match_reference(name):
    """Without damping, Adagrad's first step shows only signs, and its second the magnitudes."""
    config = make_config(
        model=name, loss="bce", negative_mode="independent", negatives=NEGATIVES, batch_size=5
    )
    model = references.randomize_weights(LinkModel(name, 5, 2, 4), scale=0.15)
    chunk = next(iter(Sampler(FACTS, 5, 2, config).make_chunks()))
    assert chunk.bounds[1] == 2

    expected, squares, losses = flatten_tables(model), 0.0, []
    for batch in map(chunk.get_batch, range(2)):
        arguments = model, (stack_queries(batch), batch.negatives.numpy())
        losses.append(compute_reference_loss(expected, *arguments))
        gradient = approx_fprime(expected, compute_reference_loss, 1e-7, *arguments)
        squares += gradient**2
        expected -= RATE * gradient / (np.sqrt(squares) + 1e-10)

    settings = config.as_dict()
    spec = StepSpec(Objective.create(model, make_loss(settings), settings), Adagrad, 1.0, 0.0)
    shards = ReplicaState.create(model.tables, Adagrad).shards
    state = ReplicaState.from_variables({key: x for key, (x,) in shards.items()})
    loss = run_chunk(spec, state, chunk, tf.fill(chunk.batches.loss_weight.shape, RATE), False)
    assert float(loss) / (1 + NEGATIVES) == pytest.approx(np.mean(losses), rel=1e-4)
    np.testing.assert_allclose(flatten_tables(model), expected, atol=RATE / 100)
