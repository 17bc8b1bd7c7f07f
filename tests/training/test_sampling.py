"""The input pipeline, and how it divides an epoch among workers."""

import collections
import itertools
import operator

import numpy as np
import pytest
from batches import FACTS, QUERIES, iterate_batches, make_config, stack_queries
from scipy.stats import chisquare

from tfkge.data.facts import add_reciprocals
from tfkge.training.sampling.partition import Partition, schedule_rounds
from tfkge.training.sampling.sampler import Sampler, compress_weights

RANDOM_FACTS = np.unique(
    np.random.default_rng(0).integers(0, [301, 3, 301], (4000, 3), np.int32), axis=0
)


def list_queries(steps):
    return [tuple(q) for step in steps for q in stack_queries(step)[step.weights > 0].tolist()]


def test_epoch_has_each_query_once_and_is_reshuffled():
    steps = list(iterate_batches(Sampler(FACTS, 5, 2, make_config(batch_size=4)), chunks=2))
    first, second = list_queries(steps[:3]), list_queries(steps[3:])
    assert sorted(first) == sorted(second) == sorted(QUERIES)
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 5
    assert [float(np.sum(step.weights)) for step in steps] == [1.0] * 6


def test_stream_depends_only_on_seed_and_position():
    def sample_negatives(seed, first_chunk, chunks):
        config = make_config(batch_size=4, negatives=8, negative_mode="independent", seed=seed)
        steps = iterate_batches(Sampler(FACTS, 5, 2, config), chunks, first_chunk)
        return np.stack([step.negatives for step in steps])

    samples = sample_negatives(0, 0, 3)
    np.testing.assert_array_equal(samples[6:], sample_negatives(0, 2, 1))
    assert np.mean(samples == sample_negatives(1, 0, 3)) == pytest.approx(1 / 5, abs=0.07)
    assert set(samples.ravel()) == set(range(5))


def test_negatives_drawn_in_step_are_uniform_and_equal_those_that_the_filter_reads():
    def sample_negatives(**settings):
        config = make_config(batch_size=200, negatives=64, negative_mode="independent", **settings)
        chunk = next(iter(Sampler(RANDOM_FACTS, 301, 3, config).make_chunks()))
        return chunk.batches.negatives.shape[1], chunk.get_batch(1).negatives.numpy()

    stored_row_count, ids = sample_negatives()
    assert (stored_row_count, ids.shape) == (1, (200, 64))
    np.testing.assert_array_equal(ids, sample_negatives(filter_negatives=True)[1])
    for values in ids, np.diff(ids, axis=0) % 301, np.diff(ids, axis=1) % 301:
        assert chisquare(np.bincount(values.ravel(), minlength=301)).pvalue > 0.001


@pytest.mark.parametrize("mode", ["shared", "independent"])
def test_filter_masks_exactly_the_training_facts(mode):
    """Random heads make queries that have no fact, and some queries are duplicates."""
    config = make_config(
        batch_size=200, negatives=64, negative_mode=mode, filter_negatives=True, corrupt_both=0.5
    )
    known = {tuple(query) for query in add_reciprocals(RANDOM_FACTS, 3).tolist()}
    for batch in itertools.islice(
        iterate_batches(Sampler(RANDOM_FACTS, 301, 3, config), chunks=1), 2
    ):
        samples = np.broadcast_to(batch.negatives, (200, 64))
        queries = zip(batch.negative_heads.numpy(), batch.relations.numpy(), samples, strict=True)
        expected = [[(e, r, n) in known for n in row] for e, r, row in queries]
        assert np.any(expected)
        np.testing.assert_array_equal(batch.is_known, expected)


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_workers_of_a_round_share_no_block_and_all_rounds_cover_every_pair(workers):
    partition = Partition.create(workers, np.ones(301, int))
    for tasks in schedule_rounds(workers):
        blocks = [block for task in tasks for block in {*task[0], *task[1]}]
        assert sorted(blocks) == list(range(2 * workers))
    assert sorted(partition.buckets) == list(itertools.product(range(2 * workers), repeat=2))


def test_partitioned_epoch_has_each_query_once_within_its_bucket():
    partition = Partition.create(3, np.bincount(RANDOM_FACTS[:, ::2].ravel()))
    config = make_config(batch_size=16, negatives=8, corrupt_both=0.5)
    sampler = Sampler(RANDOM_FACTS, 301, 3, config, partition=partition)
    queries, sampled = collections.Counter(), set()
    for chunk in sampler.make_chunks().take(3 * sampler.chunks_per_epoch):
        blocks = partition.get_blocks(np.arange(301, dtype=np.int32), chunk.shifts).numpy()
        batches = chunk.batches.map(np.array)
        for (head, tail), bounds in zip(
            partition.buckets, itertools.pairwise(chunk.bounds.numpy()), strict=True
        ):
            steps = batches.map(operator.itemgetter(slice(*bounds)))
            mask = steps.weights > 0
            assert {*blocks[steps.entities[mask]], *blocks[steps.negative_heads[mask]]} == {head}
            assert {*blocks[steps.answers[mask]], *blocks[steps.negatives.ravel()]} == {tail}
            queries.update(zip(*(ids[mask].tolist() for ids in steps[:3]), strict=True))
            sampled.update(steps.negatives.ravel())
    assert queries == dict.fromkeys(map(tuple, add_reciprocals(RANDOM_FACTS, 3).tolist()), 3)
    assert sampled == set(range(301))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([0.01, 0.3, 0.4, 0.9, 1], [0.01, 0.3, 0.4, 0.9, 1]),
        ([1] * 9 + [9], [1] * 9 + [9]),
        ([0.01] * 7 + [0.5, 0.8, 1], [0.01] * 7 + [0.5, 0.8, 1]),
        ([0, 0, 0, 1, 2], [0, 0, 0, 1, 2]),
        ([0.1, 1] * 100 + [1e6], [0.1, 1] * 100 + [4]),
        ([1, 1, 1, 3, 7, 7, 127], [1, 1, 1, 2, 3, 3, 7]),
    ],
    ids=["confidences", "moderate", "mostly noise", "zeros", "outlier", "counts"],
)
def test_only_heavy_tailed_weights_are_compressed(weights, expected, scale):
    actual = compress_weights(scale * np.float32(weights))
    np.testing.assert_allclose(actual / actual.sum(), expected / np.sum(expected), rtol=1e-5)
