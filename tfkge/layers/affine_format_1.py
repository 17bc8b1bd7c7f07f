"""The AffE of format version 1. Stored runs open and resume with it, and no new run uses it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfkge.backend import tf
from tfkge.layers.affine import AffE
from tfkge.layers.base import Weight, Weights
from tfkge.layers.candidates import Candidates, squared_distance
from tfkge.layers.registry import register
from tfkge.ops.euclidean import EPSILON, multiply_by_matrices, rotate, squared_norm


@register("affe@1")
class FormatOneAffE(AffE):
    """Adds `vacancy`·<v, t> to AffE, and detects the query entity by the distance of its vector.

    With `vacancy`, the last two columns of an entity and of a relation were counted from the
    training facts. Only the moving average holds them: in training they are zeros.
    """

    options = (*AffE.options, "vacancy")
    vacancy = 0.0

    @property
    def counted_columns(self) -> int:
        return 2 if self.vacancy else 0

    def declare_weights(self) -> dict[str, Weight]:
        counted = {"vacancy": Weight(2, spread=0.0)} if self.vacancy else {}
        return self._declare_weights(self.dim - self.counted_columns) | counted

    def query(self, head: tf.Tensor, r: Weights) -> tuple[tf.Tensor, tf.Tensor]:
        learnt = head[:, : self.dim - self.counted_columns]
        point = (1.0 + self.stretch * r.stretch) * rotate(learnt, r.rotation) + r.translation
        point = tf.pad(point, [[0, 0], [0, self.counted_columns]])
        return point + self.matrix * multiply_by_matrices(
            learnt, r.matrix
        ) if self.matrix else point, head

    def similarity(self, query: tuple, r: Weights, tails: Candidates) -> tf.Tensor:
        point, head = query
        if not tails.training:
            distance = squared_distance(head, tails) * (50.0 / (squared_norm(head) + EPSILON))
            tails.is_own = tf.nn.relu(1.0 - distance)
        scores = super().similarity(point, r, tails)
        if self.vacancy and not tails.training:
            scores += tails.dot(self.vacancy * tf.pad(r.vacancy, [[0, 0], [self.dim - 2, 0]]))
        return scores


def get_counted_column_count(model: Any) -> int:
    """Returns how many trailing columns of a `LinkModel` hold counts, which training leaves 0."""
    return model.scorer.counted_columns if isinstance(model.scorer, FormatOneAffE) else 0


@contextlib.contextmanager
def preserve_counted_columns(model: Any) -> Iterator[None]:
    """Restores the counted columns of a `LinkModel` on exit, if it has any."""
    count = get_counted_column_count(model)
    shards = [*model.entities.shards, model.scorer.relation_table.value] if count else []
    columns = [shard[:, -count:] for shard in shards]
    yield
    for shard, values in zip(shards, columns, strict=True):
        shard[:, -count:].assign(values)


def map_columns_to_affe(architecture: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Maps each column of a new run's tables to its column in a stored run, or -1, by table.

    The result is empty if the stored `architecture` has the current layout.
    """
    if architecture["model"] != "affe@1":
        return {}
    scorer = FormatOneAffE(1, architecture["dim"], **architecture["options"])
    width = scorer.dim - scorer.counted_columns
    # Coordinate i pairs with i + dim/2, so each half gains one column.
    halves = np.arange(width).reshape(2, -1)
    padded = np.pad(halves, [(0, 0), (0, scorer.counted_columns // 2)], constant_values=-1)
    coordinates, columns, start = padded.ravel(), [], 0
    for weight in scorer._declare_weights(width).values():
        indices = start + np.arange(weight.size).reshape(weight.axes)
        for axis in range(indices.ndim) if weight.size > 1 else ():
            indices = np.insert(indices, indices.shape[axis], -1, axis).take(coordinates, axis)
        columns.append(indices.ravel())
        start += weight.size
    return {"entities": coordinates, "relations": np.concatenate(columns)}
