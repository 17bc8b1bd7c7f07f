"""The tf.data pipeline, which shuffles the queries and samples negatives for many steps at a time.

Every sample is a function of the seed and the position in the run, so a resumed run and every
worker of a cluster get the same batches.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfkge.backend import compile_once, tf
from tfkge.models.objective import Batch
from tfkge.training.config import TrainingConfig
from tfkge.training.sampling.negative_filter import FactFilter
from tfkge.training.sampling.partition import HUB_SHIFT_COUNT, SHARED_SHIFT_COUNT, Partition

MIN_STEPS_PER_BUCKET = 4  # with fewer, too many steps are partly padding

_MODERATE_WEIGHT_RATIO, _CLIPPED_WEIGHT_RATIO = 10, 4  # to the upper quartile of the weights
_PARTITIONED_CHUNK_STEPS = 512
_MIN_QUERIES_FOR_XLA = 2**16  # per chunk; XLA gathers scalars several times faster
_QUERIES_PER_REASSIGNMENT = 16  # per entity; reassigning the blocks moves every row
_SHUFFLE, _NEGATIVES, _NOISE, _HEADS = range(4)  # independent random streams
_SHIFTS, _HUB_SHIFTS, _QUERY_SEEDS = -(2**36), -(2**37), -(2**38)

_without_autograph = tf.autograph.experimental.do_not_convert


class Chunk(NamedTuple):
    """The steps of one call. Its shape is static, so its last steps may be padding."""

    first_step: tf.Tensor
    bounds: tf.Tensor  # each bucket's first step, then the end; one worker has one bucket
    shifts: tf.Tensor  # the partition's assignment
    batches: Batch  # each field has a leading axis of steps
    # `[steps, batch]` seeds of independent negatives that `get_batch` draws below `num_entities`.
    # `batches.negatives` then holds a seed for each column.
    query_seeds: Any = None
    num_entities: Any = None

    def get_batch(self, index: tf.Tensor | int) -> Batch:
        """Returns the input of step `index`."""
        batch = self.batches.map(lambda field: tf.gather(field, index))
        if self.query_seeds is None:
            return batch
        seeds = tf.gather(self.query_seeds, index)
        return batch._replace(negatives=_hash_seeds(seeds, batch.negatives, self.num_entities))


def compute_max_chunk_steps(config: TrainingConfig, num_entities: int, workers: int) -> int:
    """Computes the number of steps whose ids fit the budget of a chunk."""
    negatives = num_entities if config.negative_mode == "all" else config.negatives
    reads_negatives = config.filter_negatives or config.teacher
    per_query = config.negative_mode == "independent" or reads_negatives
    ids_per_step = 5 * config.batch_size + negatives * (config.batch_size if per_query else 1)
    # Negatives that a step draws take no memory, so their budget only limits a chunk's duration.
    steps, ids = 256, 2**24 if per_query and not reads_negatives else 2**21
    if workers > 1:  # every bucket needs some steps
        steps = max(_PARTITIONED_CHUNK_STEPS, MIN_STEPS_PER_BUCKET * (2 * workers) ** 2)
        ids = 2**24
    return max(1, min(steps, ids // ids_per_step))


def compress_weights(weights: np.ndarray) -> np.ndarray:
    """Returns moderate fact weights unchanged, and otherwise limits their spread.

    Weights are divided by their mean, so a heavy tail would leave most facts with almost none.
    Isolated outliers are clipped. A heavy tail, as counts have, is first put on a log scale.
    """

    def compute_quantile(fraction: float) -> float:
        return np.quantile(weights[weights > 0], fraction, method="nearest")

    if weights.max() <= _MODERATE_WEIGHT_RATIO * compute_quantile(0.75):
        return weights
    if compute_quantile(0.99) > _CLIPPED_WEIGHT_RATIO * compute_quantile(0.75):
        weights = np.log1p(weights / np.float64(compute_quantile(0.0)))
    return np.minimum(weights, _CLIPPED_WEIGHT_RATIO * compute_quantile(0.75))


@dataclasses.dataclass
class Sampler:
    """Turns `[n, 3]` training facts into chunks of batches.

    Args:
        weights: `[n]`, each fact's weight in the loss, if they differ.
        margins: `[n]`, how much lower than the others each fact may score.
        teacher: scores a chunk's answers and negatives.
        steps_per_chunk: that of another sampler, whose compiled step then serves this one.
        has_uniform_shape: pad chunks to a power of two of steps, and always give them margins. A
            run and its hold-out run then share a compiled step.
    """

    triples: np.ndarray
    num_entities: int
    num_relations: int
    config: TrainingConfig
    weights: np.ndarray | None = None
    margins: np.ndarray | None = None
    teacher: Callable[..., tf.Tensor] | None = None
    partition: Partition | None = None
    steps_per_chunk: int = 0
    has_uniform_shape: bool = False

    def __post_init__(self) -> None:
        self.queries_per_epoch = 2 * len(self.triples)
        self.batch_size = min(self.config.batch_size, self.queries_per_epoch)
        self.steps_per_epoch = -(-self.queries_per_epoch // self.batch_size)
        max_steps = self.steps_per_chunk or compute_max_chunk_steps(
            dataclasses.replace(self.config, batch_size=self.batch_size),
            self.num_entities,
            self.partition.workers if self.partition else 1,
        )
        self.chunks_per_epoch = -(-self.steps_per_epoch // max_steps)
        self.steps_per_chunk = self.steps_per_chunk or -(
            -self.steps_per_epoch // self.chunks_per_epoch
        )

    def make_chunks(self, first_chunk: int = 0, epochs: Any = None) -> tf.data.Dataset:
        """Makes the infinite stream from chunk `first_chunk`, or that of a dataset of `epochs`."""
        first_epoch, skipped = divmod(first_chunk, self.chunks_per_epoch)
        facts: dict[str, Any] = {
            "endpoints": tf.constant(self.triples[:, ::2].ravel(), tf.int32),
            "relations": tf.constant(self.triples[:, 1], tf.int32),
        }
        if self.weights is not None:
            facts["weights"] = tf.constant(self.weights / self.weights.mean(), tf.float32)
        if self.margins is not None:
            facts["margins"] = tf.constant(self.margins, tf.float32)
        if self.config.filter_negatives:
            facts["filter"] = FactFilter(self.triples, self.num_entities, self.num_relations)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        epochs = tf.data.Dataset.range(first_epoch, 2**31) if epochs is None else epochs
        orders = epochs.flat_map(_without_autograph(lambda epoch: self._shuffle_epoch(epoch)))
        chunks = orders.skip(skipped).map(
            _without_autograph(lambda index, order: self._make_chunk(index, order, facts))
        )
        return chunks.prefetch(2).with_options(options)

    def _shuffle_epoch(self, epoch: tf.Tensor) -> tf.data.Dataset:
        """Yields each chunk's index in the run, and its query indices, with -1 for padding."""
        count, shape = self.chunks_per_epoch, (self.steps_per_chunk, self.batch_size)
        order = tf.random.experimental.stateless_shuffle(
            tf.range(self.queries_per_epoch), self._make_seed(_SHUFFLE, epoch)
        )
        padding = [[0, count * shape[0] * shape[1] - self.queries_per_epoch]]
        order = tf.reshape(tf.pad(order, padding, constant_values=-1), (count, *shape))
        indices = epoch * count + tf.range(count, dtype=tf.int64)
        return tf.data.Dataset.from_tensor_slices((indices, order))

    def _make_chunk(self, index: tf.Tensor, order: tf.Tensor, facts: dict[str, Any]) -> Chunk:
        if self.partition:
            order, bounds, shifts, to_ids = self._partition_chunk(index, order, facts["endpoints"])
            limit = self.partition.row_count
        else:
            bounds = tf.stack([0, tf.math.count_nonzero(order[:, 0] >= 0, dtype=tf.int32)])
            shifts, limit, to_ids = tf.zeros([0], tf.int32), self.num_entities, lambda x, side: x

        step_count, config = order.shape[0], self.config
        mask, order = tf.cast(order >= 0, tf.float32), tf.maximum(order, 0)
        is_large = order.shape.num_elements() >= _MIN_QUERIES_FOR_XLA
        entities, relations, answers = (_gather_queries_with_xla if is_large else _gather_queries)(
            facts["endpoints"], facts["relations"], order, self.num_relations
        )
        counts = tf.maximum(tf.reduce_sum(mask, axis=1, keepdims=True), 1.0)
        # A bucket's last step is rarely full, and its few queries must not get a higher weight.
        weights = mask / (float(self.batch_size) if self.partition else counts)
        if "weights" in facts:
            weights *= tf.gather(facts["weights"], order // 2)

        shape, deferred = (step_count, 1, config.negatives), []
        if config.negative_mode == "all":
            negatives = tf.broadcast_to(tf.range(limit), (step_count, 1, limit))
        elif config.negative_mode == "shared":
            negatives = to_ids(self._sample_integers(_NEGATIVES, index, shape, limit), side=1)
        else:
            negatives = self._sample_integers(_NEGATIVES, index, shape, 2**30)
            seeds = self._sample_integers(_QUERY_SEEDS, index, order.shape, 2**30)
            if self.partition or self.teacher or "filter" in facts:  # these read the ids
                negatives = to_ids(_hash_seeds(seeds, negatives, tf.constant(limit)), side=1)
            else:
                deferred = [seeds, tf.constant(limit)]

        epoch, offset = index // self.chunks_per_epoch, index % self.chunks_per_epoch
        steps = self.queries_per_epoch / self.batch_size if self.partition else self.steps_per_epoch
        optional, heads = {"loss_weight": tf.fill([step_count], 1 / steps)}, entities
        if config.corrupt_both:
            # The queries are shuffled, so the first of a batch are a random sample.
            is_corrupted = np.arange(self.batch_size) < config.corrupt_both * self.batch_size
            rows = self._sample_integers(_HEADS, index, (*order.shape, 1), limit)
            random_heads = to_ids(rows, side=0)[..., 0]
            optional["negative_heads"] = heads = tf.where(is_corrupted, random_heads, entities)
        if "margins" in facts:
            optional["margins"] = tf.gather(facts["margins"], order // 2)
        if "filter" in facts:
            optional["is_known"] = facts["filter"].contains(heads, relations, negatives)
        if config.noise or config.dropout:
            optional["noise_seeds"] = self._sample_integers(_NOISE, index, order.shape, 2**30)
        if self.teacher:
            optional["teacher_scores"] = self.teacher(entities, relations, answers, negatives)
        batches = Batch(entities, relations, answers, negatives, weights, **optional)
        first_step = epoch * self.steps_per_epoch + offset * self.steps_per_chunk
        if self.has_uniform_shape:
            count = 2 ** (self.steps_per_chunk - 1).bit_length() - self.steps_per_chunk

            def pad(field: tf.Tensor) -> tf.Tensor:
                return tf.pad(field, [[0, count]] + [[0, 0]] * (field.shape.rank - 1))

            margins = optional.get("margins", tf.zeros_like(weights))
            batches = batches._replace(margins=margins).map(pad)
            deferred[:1] = map(pad, deferred[:1])
        return Chunk(tf.cast(first_step, tf.float32), bounds, shifts, batches, *deferred)

    def _partition_chunk(
        self, index: tf.Tensor, order: tf.Tensor, endpoints: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, Callable[..., tf.Tensor]]:
        """Returns the order, bounds and shifts, and a function from each step's rows to ids."""
        partition = self.partition
        assert partition
        period = -(-_QUERIES_PER_REASSIGNMENT * self.num_entities // order.shape.num_elements())
        streams = (
            (_SHIFTS, index // period, SHARED_SHIFT_COUNT),
            (_HUB_SHIFTS, index, HUB_SHIFT_COUNT),
        )
        shifts = tf.concat(
            [self._sample_integers(x, i, (n,), partition.block_count) for x, i, n in streams], 0
        )
        shape = order.shape[0] + len(partition.buckets), self.batch_size
        order, bounds, buckets = partition.group_by_bucket(
            tf.reshape(order, [-1]), endpoints, shifts, shape
        )

        def to_ids(rows: tf.Tensor, side: int) -> tf.Tensor:
            blocks = buckets[:, side, None, None]
            ids, first_ids = (partition.get_entities(blocks, x, shifts) for x in (rows, 0))
            return tf.where(ids < self.num_entities, ids, first_ids)  # replaces padding rows

        return order, bounds, shifts, to_ids

    def _sample_integers(self, stream: int, index: tf.Tensor, shape: tuple, limit: int) -> Any:
        # 32 random bits modulo a large limit would be biased towards low ids.
        dtype = tf.int32 if limit < 2**24 or limit == 2**30 else tf.int64
        values = tf.random.stateless_uniform(shape, self._make_seed(stream, index), 0, limit, dtype)
        return tf.cast(values, tf.int32)

    def _make_seed(self, stream: int, index: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.constant(4 * self.config.seed + stream + 2**40, tf.int64), index])


@compile_once
def _hash_seeds(row_seeds: tf.Tensor, column_seeds: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """Maps `[..., batch]` and `[..., 1, n]` seeds to `[..., batch, n]` uniform ids below `limit`.

    It is MurmurHash3's finaliser. Unlike `tf.random`, it gives the same ids on every device.
    """
    bits = tf.cast(row_seeds[..., None] ^ column_seeds, tf.uint32)
    for shift, multiplier in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * multiplier
    scaled = tf.cast(bits, tf.int64) * tf.cast(limit, tf.int64)
    return tf.cast(tf.bitwise.right_shift(scaled, 32), tf.int32)


def _gather_queries(
    endpoints: tf.Tensor, relations: tf.Tensor, order: tf.Tensor, num_relations: int
) -> list[tf.Tensor]:
    """Returns entities, relations and answers. Queries 2i and 2i + 1 predict fact i's ends."""
    relations = tf.gather(relations, order // 2) + (order & 1) * num_relations
    return [tf.gather(endpoints, order), relations, tf.gather(endpoints, order ^ 1)]


_gather_queries_with_xla = compile_once(_gather_queries)
