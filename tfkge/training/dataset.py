"""`make_dataset`: the training pipeline as a `tf.data.Dataset` for Keras."""

from tfkge.backend import tf
from tfkge.data import Graph
from tfkge.training.config import TrainingConfig
from tfkge.training.sampling.sampler import Chunk, Sampler, compress_weights
from tfkge.utils.errors import ParameterError, make_unknown_error


def make_dataset(
    graph: Graph,
    batch_size: int = 500,
    negatives: int = 128,
    *,
    split: str = "train",
    negative_mode: str = "shared",
    filter_negatives: bool = False,
    seed: int = 0,
) -> tf.data.Dataset:
    """Makes one epoch of batches with negative samples, for `LinkModel.fit` and `evaluate`.

    Each fact gives a tail query and a head query. Each iteration over the training split has a new
    order and new negatives; the other splits repeat theirs, so that their losses are comparable.

    Args:
        graph: from `tfkge.load_graph`.
        batch_size: queries per batch. The last batch is padded with queries of weight 0.
        negatives: negative samples per query.
        split: "train", "valid" or "test".
        negative_mode: "shared" by the batch, "independent" for each query, or "all" entities.
        filter_negatives: whether to mask negatives that are facts of the split.
        seed: the seed of the order and the negatives.

    Returns:
        A dataset of dictionaries. `entities`, `relations` and `answers` are `[batch]` ids,
        `negatives` is `[1, n]` or `[batch, n]`, `weights` is each query's weight in the loss, and
        `noise_seeds` selects its noise. With `filter_negatives`, `is_known` is a `[batch, n]` mask.

    Example:
        >>> dataset = tfkge.make_dataset(tfkge.load_graph("geo"), batch_size=64, negatives=16)
        >>> next(iter(dataset))["negatives"].shape
        TensorShape([1, 16])
    """
    if not isinstance(graph, Graph):
        raise ParameterError("graph must come from tfkge.load_graph, not be {}.", type(graph))
    if split not in (splits := ("train", "valid", "test")):
        raise make_unknown_error("split", str(split), splits)
    if not len(triples := graph.split(split)):
        raise ParameterError("The graph's {} split is empty.", split)
    config = TrainingConfig(
        batch_size=batch_size,
        negatives=negatives,
        negative_mode=negative_mode,
        filter_negatives=filter_negatives,
        seed=seed,
        noise=1.0,  # adds `noise_seeds`; the model decides whether to use them
    )
    weights = None if graph.weights is None else compress_weights(graph.weights_of(split))
    sampler = Sampler(triples, len(graph.entities), len(graph.relations), config, weights)

    @tf.autograph.experimental.do_not_convert
    def unbatch(chunk: Chunk) -> tf.data.Dataset:
        @tf.autograph.experimental.do_not_convert
        def get_tensors(index: tf.Tensor) -> dict[str, tf.Tensor]:
            batch = chunk.get_batch(index)._replace(loss_weight=None)
            return {name: x for name, x in batch._asdict().items() if x is not None}

        return tf.data.Dataset.range(tf.cast(chunk.bounds[1], tf.int64)).map(get_tensors)

    # `random` is the only dataset that differs between iterations. Seeds (0, 0) mean no seed.
    epochs = tf.data.Dataset.random(seed + 1, rerandomize_each_iteration=split == "train").take(1)
    batches = sampler.make_chunks(epochs=epochs).flat_map(unbatch)
    return batches.apply(tf.data.experimental.assert_cardinality(sampler.steps_per_epoch))
