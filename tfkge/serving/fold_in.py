"""Fold-in: the vector of an entity that was not in training, from its facts alone.

Each fact is a query that the new entity answers, and its vector maximizes their mean score.
Training also pushes an entity away from other queries, so a vector at that maximum would outrank
their true answers. It is therefore moved towards the nearest known entities, and its mean score is
capped at the best of theirs.

Gradients come from finite differences, so any scoring layer works.
"""

from collections.abc import Callable

import numpy as np

from tfkge.backend import tf
from tfkge.data.facts import reciprocal
from tfkge.models.link_model import EntityRows
from tfkge.ops.euclidean import safe_sqrt, squared_norm
from tfkge.ops.rows import as_float
from tfkge.serving.inference_graph import InferenceGraph, TableCandidates
from tfkge.serving.protocol import NO_ID

_NEWTON_STEPS = 2  # the first is exact for a squared distance
_MAX_NORM_RATIO = 1.5  # relative to the root mean square norm of the neighbours
_DIFFERENCE_STEP = 0.1  # relative to the maximum norm
_NUM_NEAREST, _SHRINKAGE = 8, 0.3


def fold_in(model: InferenceGraph, relations: tf.Tensor, neighbors: tf.Tensor) -> EntityRows:
    """Computes the rows of an entity whose `[n]` `relations` have `neighbors`, or `NO_ID`."""
    mask = as_float(neighbors >= 0)[None]
    weights = mask / tf.maximum(tf.reduce_sum(mask), 1.0)
    heads = model.gather_entity_rows(tf.maximum(neighbors, 0))
    queries = model.encode(heads, model.relation_rows(reciprocal(relations, model.num_relations)))

    def score_points(points: tf.Tensor) -> tf.Tensor:
        """Returns the `[m]` mean scores of the facts at `[m, dim]` points, without biases."""
        count, bias_count = points.shape[0], heads.biases.shape[1]
        rows = EntityRows(tf.fill([count], NO_ID), points, tf.zeros([count, bias_count]))
        return (weights @ model.score_rows(queries, rows))[0]

    max_norm = _MAX_NORM_RATIO * safe_sqrt(weights @ squared_norm(heads.vectors))
    optimum = tf.zeros([1, model.dim])
    for _ in range(_NEWTON_STEPS):
        optimum = _take_newton_step(score_points, optimum, max_norm)

    nearest = model.gather_entity_rows(_find_nearest(model, optimum))
    centroid = tf.reduce_mean(nearest.vectors, axis=0, keepdims=True)
    vector = optimum + _SHRINKAGE * (centroid - optimum)
    scores = score_points(tf.concat([vector, centroid, nearest.vectors], axis=0))
    if not nearest.biases.shape[1]:  # without a bias, only more shrinkage can cap the score
        excess = (scores[0] - tf.reduce_max(scores[2:])) / tf.maximum(scores[0] - scores[1], 1e-6)
        vector += tf.clip_by_value(excess, 0.0, 1.0) * (centroid - vector)
        return EntityRows(model.num_entities[None], vector, tf.zeros([1, 0]))
    as_head, as_tail = tf.unstack(nearest.biases, axis=1)
    biases = tf.stack([tf.reduce_mean(as_head), tf.reduce_max(scores[2:] + as_tail) - scores[0]])
    return EntityRows(model.num_entities[None], vector, biases[None])


def _take_newton_step(
    objective: Callable[[tf.Tensor], tf.Tensor], point: tf.Tensor, max_norm: tf.Tensor
) -> tf.Tensor:
    """Ascends from a `[1, dim]` point. With no curvature, the step's length is `max_norm`."""
    dim, delta = point.shape[1], _DIFFERENCE_STEP * max_norm
    axes = np.eye(dim, dtype=np.float32)
    values = objective(point + delta * np.concatenate([axes, -axes, 0 * axes[:1]]))
    forward, backward = values[None, :dim], values[None, dim:-1]
    gradient = (forward - backward) / (2.0 * delta)
    curvature = (2.0 * values[-1] - tf.reduce_mean(forward + backward)) / (delta * delta)
    point += gradient / tf.maximum(curvature, safe_sqrt(squared_norm(gradient)) / max_norm)
    return point * tf.minimum(1.0, max_norm / safe_sqrt(squared_norm(point)))


def _find_nearest(model: InferenceGraph, point: tf.Tensor) -> tf.Tensor:
    """Returns `[_NUM_NEAREST]` entity ids. A graph with fewer entities repeats id 0."""
    table = TableCandidates(model, tf.zeros([1, 1], tf.int32))
    similarities = 2.0 * table.dot(point) - table.squared_norm
    padded = tf.pad(similarities[0], [[_NUM_NEAREST, 0]], constant_values=-1e30)
    return tf.maximum(tf.math.top_k(padded, _NUM_NEAREST).indices - _NUM_NEAREST, 0)
