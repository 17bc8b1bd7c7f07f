"""The graph's stand-in for a hash table, against NumPy."""

import numpy as np

from tfkge.backend import tf
from tfkge.reranking.id_index import IdIndex


def test_each_id_has_one_slot_with_the_sum_of_its_values():
    random = np.random.default_rng(0)
    ids, values = random.integers(-1, 20, (3, 30), np.int32), random.random((3, 30), np.float32)
    index = IdIndex(tf.constant(ids), 20)
    sums = index.sum_by_id(tf.constant(values)).numpy()
    slots = index.locate(tf.tile([tf.range(-1, 20)], [3, 1])).numpy()
    assert not slots[:, 0].any()
    for row in range(3):
        present = np.isin(np.arange(20), ids[row])
        assert (slots[row, 1:] > 0).tolist() == present.tolist()
        expected = [values[row, ids[row] == x].sum() for x in np.flatnonzero(present)]
        np.testing.assert_allclose(sums[row, slots[row, 1:][present]], expected, rtol=1e-6)
        assert sorted(ids[row, ~index.is_repeat.numpy()[row]]) == np.flatnonzero(present).tolist()
