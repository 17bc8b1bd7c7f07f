"""Trains the feature encoder on facts, by a softmax over the entities of each batch."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfkge.backend import compile_once, tf
from tfkge.features import encoder
from tfkge.features.encoder import FeatureEncoder, TermBatch, Weights
from tfkge.features.preprocessing import Preprocessed
from tfkge.features.pretrained import WordVectors
from tfkge.features.schema import FeatureSchema
from tfkge.layers.embedding_table import EmbeddingTable
from tfkge.losses import MASKED_SCORE
from tfkge.models.objective import matmul_transposed
from tfkge.ops.euclidean import dot
from tfkge.optimizers import Adagrad, LazyAdam

DEFAULT_EPOCHS, DEFAULT_DIM = 8.0, 64

_MAX_VOCABULARY_SIZE = 18_000
_MAX_BATCH_SIZE, _MIN_BATCH_SIZE, _MIN_STEPS_PER_EPOCH = 512, 32, 64
_FULL_EPOCH_FACTS, _MAX_EPOCH_FACTS, _FACTS_PER_ENTITY = 100_000, 500_000, 8
_STEPS_PER_CALL = 16
_TERM_DROPOUT, _RESIDUAL_DROPOUT = 0.25, 0.5
_MIN_RESIDUAL_DEGREE = 16  # with fewer facts, a residual memorises them in place of the features
_ADAGRAD_SETTINGS = {"terms": (2.0, 1e-4), "residuals": (0.15, 10.0)}  # learning rate and damping
_ADAM_RATE, _RELATION_RATE, _WARMUP_FRACTION = 0.006, 0.02, 0.05
_KERNEL_GAINS = {"hidden": 1, "output": 0.5, "skip": 1, "query_hidden": 1, "query_output": 0.3}
_KERNEL_DECAY = 0.001
_ENCODING_BATCH_SIZE = 8192


class _Batch(NamedTuple):
    """The `[n]` queries of a step: its facts' tail queries, and then their head queries."""

    entities: np.ndarray
    relations: np.ndarray
    log_frequencies: np.ndarray  # of sampling each entity
    residual_mask: np.ndarray  # [n, 1]
    dense: np.ndarray  # [n, dense_width]
    terms: TermBatch  # [capacity], padded with zeros
    step: np.float32
    rate: np.float32  # multiplies every learning rate


def fit_encoder(
    features: Preprocessed,
    facts: np.ndarray,
    num_relations: int,
    *,
    epochs: float = DEFAULT_EPOCHS,
    dim: int = DEFAULT_DIM,
    seed: int = 0,
    initial_weights: Weights | None = None,
    word_vectors: WordVectors | None = None,
    on_progress: Callable[[float, float], None] | None = None,
) -> Weights:
    """Trains the encoder of a feature table.

    Args:
        features: a row for each entity.
        facts: `[n, 3]` triples.
        num_relations: without reciprocals.
        epochs: passes over `facts`. On a large or dense graph, an epoch is a sample of them.
        dim: the width of an entity's vector.
        seed: determines the result.
        initial_weights: an earlier result to fine-tune, with the same schema and `dim`. Terms are
            matched by hash; if the ids of entities or relations differ, apply `reindex_weights`.
        word_vectors: pretrained vectors, which initialise the words that they have.
        on_progress: is called with the completed fraction and the recent mean loss.

    Returns:
        The layer's weights; `term_hashes`, which identifies the rows of `terms`; `term_rows`, the
        row of each term id or -1; and `vectors`, the `[entities, dim]` outputs.
    """
    random = np.random.default_rng(seed)
    counts = encoder.count_term_entities(features)
    term_ids = np.argsort(-counts, kind="stable")[:_MAX_VOCABULARY_SIZE]
    term_ids = term_ids[: max(1, np.sum(counts > 1))]  # a term of one entity does not generalise
    layer = FeatureEncoder(features, term_ids, num_relations, dim)
    hashes = features.hashes[term_ids]
    values = _initialize_weights(layer, random)
    if "terms" in values:
        if word_vectors is not None:
            _copy_rows(values["terms"], hashes, *word_vectors.project(values["terms"].shape[1]))
        rarity = np.log1p(len(features.dense) / np.maximum(counts[term_ids], 1))
        values["terms"] *= np.minimum(rarity / np.median(rarity) * 1.5, 1)[:, None]
    if initial_weights is not None:
        if "terms" in values:
            source = initial_weights["term_hashes"], initial_weights["terms"]
            _copy_rows(values["terms"], hashes, *source)
        values |= {name: initial_weights[name] for name in values if name != "terms"}
    for name, table in layer.tables.items():
        table.assign(values[name])

    tables = {name: table.value for name, table in layer.tables.items()}
    slots = {name: _create_slots(name, table.shape) for name, table in tables.items()}
    for progress, batches in _sample_batches(layer, facts, num_relations, epochs, random):
        loss = _run_steps(features.schema, tables, slots, batches)
        if on_progress:
            on_progress(progress, float(loss))

    ids = np.arange(len(features.dense), dtype=np.int32)
    vectors = [layer(x) for x in np.array_split(ids, 1 + len(ids) // _ENCODING_BATCH_SIZE)]
    weights = {name: table.numpy() for name, table in tables.items()}
    weights |= {"term_hashes": hashes, "term_rows": layer.term_rows}
    return weights | {"vectors": np.concatenate(vectors)}


def reindex_weights(weights: Weights, entities: np.ndarray, relations: np.ndarray) -> Weights:
    """Adapts a result of `fit_encoder` to another graph, as `initial_weights`.

    Args:
        weights: of the source graph.
        entities: `[num_entities]`, each entity's id in the source graph, or -1 if it is new.
        relations: `[num_relations]`, likewise, without reciprocals.
    """
    reciprocals = np.where(relations < 0, -1, relations + len(weights["relations"]) // 2)
    sources = {"residuals": entities, "relations": np.concatenate([relations, reciprocals])}
    return weights | {name: weights[name][x] * (x >= 0)[:, None] for name, x in sources.items()}


def _initialize_weights(layer: FeatureEncoder, random: np.random.Generator) -> Weights:
    values = {name: np.zeros(table.shape, np.float32) for name, table in layer.tables.items()}
    for name, gain in _KERNEL_GAINS.items():
        shape = values[name].shape
        values[name] += random.normal(0, gain / shape[1] ** 0.5, shape)
    if "terms" in values:
        values["terms"] += random.normal(size=values["terms"].shape)
        # Pools start with the same kernel, so that a word matches itself in any other field.
        width = values["terms"].shape[1]
        values["skip"] = np.tile(values["skip"][:, :width], values["skip"].shape[1] // width)
    if "dense" in values:
        values["dense"] += random.normal(0, 0.5, values["dense"].shape)
        values["dense_bias"] += random.uniform(-np.pi, np.pi, values["dense_bias"].shape)
        # Random Fourier features of locations, from the scale of the globe to a few hundred km.
        start = len(layer.schema.select("number", "date"))
        locations = values["dense"][:, start : start + 3 * len(layer.schema.select("location"))]
        locations *= np.geomspace(1, 32, len(locations))[:, None]
    return values


def _copy_rows(
    table: np.ndarray, hashes: np.ndarray, source_hashes: np.ndarray, source: np.ndarray
) -> None:
    _, rows, source_rows = np.intersect1d(hashes, source_hashes, return_indices=True)
    table[rows] = source[source_rows]


def _get_optimizer(name: str) -> type[Adagrad | LazyAdam]:
    return Adagrad if name in _ADAGRAD_SETTINGS else LazyAdam


def _create_slots(name: str, shape: tuple[int, int]) -> dict[str, tf.Variable]:
    slots = {key: tf.Variable(tf.zeros(shape)) for key in _get_optimizer(name).state_names}
    return slots | {"scratch": tf.Variable(tf.zeros(shape[0], tf.int64))}


def _sample_batches(
    layer: FeatureEncoder,
    facts: np.ndarray,
    num_relations: int,
    epochs: float,
    random: np.random.Generator,
) -> Iterator[tuple[float, _Batch]]:
    """Yields the completed fraction and the stacked batches of each call of `_run_steps`."""
    if not len(facts):
        return
    # A large graph's epoch is a sample, as is that of a dense graph, which has few rows to encode.
    limits = math.sqrt(len(facts) * _FULL_EPOCH_FACTS), _FACTS_PER_ENTITY * len(layer.dense)
    epoch_size = min(len(facts), *limits, _MAX_EPOCH_FACTS)
    size = np.clip(epoch_size / _MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE)
    size = 2 ** int(math.log2(size))
    call_count = math.ceil(epochs * epoch_size / size / _STEPS_PER_CALL)
    step_count = call_count * _STEPS_PER_CALL

    # Facts on the same pair of entities, such as a symmetric relation's, share one unit of weight.
    pairs = facts[:, ::2].min(1).astype(np.int64) << 32 | facts[:, ::2].max(1)
    _, inverse, repeats = np.unique(pairs, return_inverse=True, return_counts=True)
    weights = 1 / repeats[inverse]
    frequencies = np.bincount(facts[:, ::2].ravel(), np.repeat(weights, 2), len(layer.dense))
    mean_terms = np.average(layer.term_counts, weights=frequencies) * (1 - _TERM_DROPOUT)
    capacity = 2 * size * math.ceil(1.05 * mean_terms + 0.5)
    has_features = (layer.term_counts > 0) | layer.dense.any(axis=1)
    dropout = np.where(frequencies < _MIN_RESIDUAL_DEGREE, 1, _RESIDUAL_DROPOUT) * has_features
    indices = _sample_epochs(weights, step_count * size, random).reshape(step_count, size)

    def build_batch(step: int) -> _Batch:
        heads, relations, tails = facts[indices[step]].T.astype(np.int32)
        entities = np.concatenate([heads, tails])
        terms = layer.gather_terms(entities)
        draws = random.random(len(terms.rows), np.float32)
        kept = np.flatnonzero(draws >= _TERM_DROPOUT)[:capacity]
        progress = (step + 0.5) / step_count
        residual_mask = random.random(2 * size) >= dropout[entities]
        return _Batch(
            entities,
            np.concatenate([relations, relations + num_relations]),
            np.log(frequencies[entities], dtype=np.float32),
            residual_mask[:, None].astype(np.float32),
            layer.dense[entities],
            TermBatch(*(np.pad(x[kept], (0, capacity - len(kept))) for x in terms)),
            np.float32(step),
            np.float32(min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))),
        )

    for call, steps in enumerate(np.arange(step_count).reshape(-1, _STEPS_PER_CALL)):
        batches = tf.nest.map_structure(
            lambda *x: tf.constant(np.stack(x)), *map(build_batch, steps)
        )
        yield (call + 1) / call_count, batches


def _sample_epochs(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Samples `count` indices, by epochs that each keep an index with its weight's probability."""
    epochs, total = [np.zeros(0, int)], 0
    while total < count:
        epochs.append(random.permutation(np.flatnonzero(random.random(len(weights)) < weights)))
        total += len(epochs[-1])
    return np.concatenate(epochs)[:count]


@compile_once
def _run_steps(
    schema: FeatureSchema,
    tables: Mapping[str, tf.Variable],
    slots: Mapping[str, Mapping[str, tf.Variable]],
    batches: _Batch,
) -> tf.Tensor:
    """Runs a step on each of `batches`, and returns their mean loss."""

    def run_step(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        batch = tf.nest.map_structure(lambda x: x[index], batches)
        ids = {name: tf.range(table.shape[0]) for name, table in tables.items()}
        ids |= {"terms": batch.terms.rows, "residuals": batch.entities}
        ids["relations"] = batch.relations
        rows = {name: tf.gather(table, ids[name]) for name, table in tables.items()}
        with tf.GradientTape() as tape:
            tape.watch(rows)
            loss = _compute_loss(schema, rows, batch)
        for name, gradient in tape.gradient(loss, rows).items():
            if name in _KERNEL_GAINS:
                tables[name].assign_sub(_KERNEL_DECAY * batch.rate * rows[name])
            optimizer = _get_optimizer(name)
            adam_rate = _RELATION_RATE if name == "relations" else _ADAM_RATE
            rate, damping = _ADAGRAD_SETTINGS.get(name, (adam_rate, 0.0))
            optimizer.update_rows(
                EmbeddingTable([tables[name]]),
                {key: EmbeddingTable([slots[name][key]]) for key in optimizer.state_names},
                slots[name]["scratch"],
                tf.IndexedSlices(tf.convert_to_tensor(gradient), ids[name]),
                batch.step,
                rate * batch.rate,
                damping / batch.entities.shape[0] ** 2,
            )
        return index + 1, total + loss

    total = tf.while_loop(lambda index, _: index < _STEPS_PER_CALL, run_step, (0, 0.0))[1]
    return total / _STEPS_PER_CALL


def _compute_loss(schema: FeatureSchema, rows: Mapping[str, tf.Tensor], batch: _Batch) -> tf.Tensor:
    """Computes the cross-entropy of each query's answer among all entities of the batch."""
    residuals = rows["residuals"] * batch.residual_mask
    vectors = encoder.encode_entities(
        schema, rows, batch.terms, rows.get("terms"), batch.dense, residuals
    )
    queries = encoder.encode_queries(rows, vectors, rows["relations"])
    entities, half = batch.entities, vectors.shape[0] // 2
    answers, answer_vectors = (tf.concat([x[half:], x[:half]], 0) for x in (entities, vectors))
    # The query entity is no negative: it would push the query away from similar entities.
    excluded = tf.where(entities == answers, -1, entities)
    logits = matmul_transposed(queries, vectors) - batch.log_frequencies
    logits = tf.where(excluded[:, None] == entities, MASKED_SCORE, logits)
    positives = dot(queries, answer_vectors)[:, 0] - batch.log_frequencies
    return tf.reduce_mean(tf.reduce_logsumexp(logits, axis=1)) - tf.reduce_mean(positives)
