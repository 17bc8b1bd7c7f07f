"""Retrieves candidates from the inverted index of terms, inside the graph."""

import numpy as np

from tfkge.backend import tf
from tfkge.features.tensors import FeatureTensors
from tfkge.ops.rows import as_float, as_int, batch_gather, expand_counts

_MAX_MATCHES = 512
# By the role of the query entity's term: the weight of an entity whose whole name it is, and that
# of one which has it in another field.
_WEIGHTS = {
    "name": (0.06, 0.15),
    "name_words": (0.12, 0.2),
    "affixes": (0.015, 0.03),
    "text": (0.3, 0.15),
    "category": (0.0, 0.15),
}


def retrieve_by_terms(features: FeatureTensors, entities: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the entities that share a name or a rare term with each of `[batch]` `entities`.

    Returns:
        `[batch, m]` ids, with repeats and with -1 for padding; and their non-negative weights,
        whose sum for an id is its priority.
    """
    layout = features.layout
    terms = features.gather_terms(tf.expand_dims(entities, 1))[:, 0]
    start, stop = (features.gather("posting_starts", x) for x in (terms, terms + 1))
    name_counts = features.gather("name_counts", terms)
    starts = tf.concat([start, start + name_counts], axis=1)
    counts = tf.concat([name_counts, stop - start - name_counts], axis=1)
    weights = np.array([_WEIGHTS[x] for x in layout.roles], np.float32).T * layout.position_weights
    squared_idf = tf.tile(tf.square(features.gather_idf(terms)), [1, 2])
    weights = squared_idf * weights.ravel() * tf.math.rsqrt(as_float(counts) + 1.0)
    source, offset, mask = expand_counts(counts, _MAX_MATCHES)
    ids = features.gather("postings", (batch_gather(starts, source) + offset) * mask)
    mask *= as_int(tf.not_equal(ids, tf.expand_dims(entities, 1)))
    decay = tf.math.rsqrt(as_float(offset) + 1.0)  # the earliest mentions are listed first
    return (ids + 1) * mask - 1, batch_gather(weights, source) * decay * as_float(mask)
