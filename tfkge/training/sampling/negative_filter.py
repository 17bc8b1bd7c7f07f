"""Finds the negatives that are training facts, inside the tf.data pipeline."""

import numpy as np

from tfkge.backend import tf
from tfkge.data.facts import add_reciprocals


class FactFilter:
    """Holds the training facts as sorted int64 keys."""

    def __init__(self, facts: np.ndarray, num_entities: int, num_relations: int) -> None:
        self.stride, self.num_entities = 2 * num_relations, num_entities
        entities, relations, answers = add_reciprocals(facts, num_relations).T
        # Indexing the distinct queries first keeps (query, answer) within 64 bits.
        query_keys, query_ids = np.unique(
            entities * np.int64(self.stride) + relations, return_inverse=True
        )
        self.query_keys = tf.constant(query_keys)
        self.facts = tf.constant(np.sort(query_ids * np.int64(self.num_entities) + answers))
        # A Bloom filter with one hash rejects most pairs, so only the rest need a binary search.
        self.slot_count = 2 ** min(28, (16 * len(answers)).bit_length())
        offsets = np.random.default_rng(0).integers(
            self.slot_count, size=len(query_keys), dtype=np.int32
        )
        bloom_filter = np.zeros(self.slot_count, bool)
        bloom_filter[(offsets[query_ids] ^ answers) & (self.slot_count - 1)] = True
        self.offsets, self.bloom_filter = tf.constant(offsets), tf.constant(bloom_filter)
        # The queries that each entity answers, in CSR form.
        self.queries_by_answer = tf.constant(query_ids[np.argsort(answers)], tf.int64)
        self.starts = tf.constant(np.bincount(answers + 1, minlength=num_entities + 1).cumsum())

    def contains(
        self, entities: tf.Tensor, relations: tf.Tensor, negatives: tf.Tensor
    ) -> tf.Tensor:
        """Maps `[steps, batch]` queries and `[steps, 1 or batch, n]` ids to `[steps, batch, n]`."""
        entities, relations = (tf.cast(x, tf.int64) for x in (entities, relations))
        query_ids, has_facts = (
            x[..., None] for x in _search_keys(self.query_keys, entities * self.stride + relations)
        )
        if negatives.shape[1] == 1:
            return self._contains_shared(
                tf.where(has_facts, query_ids, -1)[..., 0], negatives[:, 0]
            )
        slots = tf.gather(self.offsets, query_ids) ^ (negatives & (self.slot_count - 1))
        indices = tf.where(tf.gather(self.bloom_filter, slots) & has_facts)
        answers = tf.cast(tf.gather_nd(negatives, indices), tf.int64)
        keys = tf.gather_nd(query_ids, indices * [1, 1, 0]) * self.num_entities + answers
        return tf.scatter_nd(indices, _search_keys(self.facts, keys)[1], slots.shape)

    def _contains_shared(self, query_ids: tf.Tensor, negatives: tf.Tensor) -> tf.Tensor:
        """Searches for the few queries that each negative answers, instead of testing all pairs."""
        (steps, batch), count = query_ids.shape, negatives.shape[1]
        span = self.query_keys.shape[0] + 1  # including -1, a query without facts
        keys = query_ids + span * tf.range(steps, dtype=tf.int64)[:, None]
        sorted_keys = tf.sort(tf.reshape(keys, [-1]))
        flat_negatives = tf.reshape(negatives, [-1])
        query_lists = tf.ragged.range(
            tf.gather(self.starts, flat_negatives), tf.gather(self.starts, flat_negatives + 1)
        )
        ends = query_lists.row_splits[1:]  # `value_rowids` is about fifty times slower
        negative_indices = tf.cumsum(
            tf.scatter_nd(ends[:, None], tf.ones_like(ends), ends[-1:] + 1)
        )[:-1]
        rows, is_present = _search_keys(
            sorted_keys,
            tf.gather(self.queries_by_answer, query_lists.values)
            + negative_indices // count * span,
        )
        indices = tf.gather_nd(
            tf.stack([rows, negative_indices % count], axis=1), tf.where(is_present)
        )
        known = tf.scatter_nd(indices, tf.ones_like(indices[:, 0], tf.bool), (steps * batch, count))
        return tf.gather(
            known, _search_keys(sorted_keys, keys)[0]
        )  # a repeated query shares its first row


def _search_keys(sorted_keys: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the index of each key in `sorted_keys`, and whether it is present."""
    indices = tf.searchsorted(sorted_keys, tf.reshape(keys, [-1]), out_type=tf.int64)
    indices = tf.reshape(tf.minimum(indices, sorted_keys.shape[0] - 1), tf.shape(keys))
    return indices, tf.equal(tf.gather(sorted_keys, indices), keys)
