"""A `LinkModel` as a `ScoringBackend` that XLA compiles, for ranking many queries.

The compiled functions take rows as arguments and are cached by architecture, so repeated fits
share them. The gathers stay outside, because XLA cannot read a table on another machine.

Its rank counter takes about 60% less CPU time than comparing whole tiles, for Rot2L on WN18RR.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfkge.backend import compile_once, optimization_barrier, tf, traced
from tfkge.layers import Candidates
from tfkge.layers.embedding_table import EntityRows
from tfkge.models.link_model import LinkModel
from tfkge.retrieval.backend import RankCounter, ScoringBackend, TileScorer
from tfkge.retrieval.linear_backend import LinearBackend, compute_linear_coefficients
from tfkge.retrieval.tiles import split_into_batches, validate_finite

_MAX_TILE_ELEMENTS = 2**23
_COUNTER_BATCH_SIZE = 256  # not less than `QUERIES_PER_TILE`
_MASKED_COLUMNS = 3584  # the candidates that one call of the counter can filter


def is_on_cpu(model: LinkModel) -> bool:
    """Returns whether the entity table is in host memory."""
    return "GPU" not in model.entities.shards[0].device


class CompiledBackend:
    """Scores with the current weights of `model`, so one instance serves a whole run."""

    def __init__(self, model: LinkModel) -> None:
        self.model = model
        self.num_entities, self.num_relations = model.num_entities, model.num_relations
        self._is_on_cpu = is_on_cpu(model)
        # A CPU needs tiles that fit in its cache, and a GPU needs few kernel launches.
        self.tile_width, self._counter_width = (4096, 256) if self._is_on_cpu else (65536, 4096)
        template, ids = model.get_template(), tf.TensorSpec([None], tf.int32)

        def compute_scores(entities: Any, relations: Any, candidates: Any) -> tf.Tensor:
            query_rows = model.gather_query_rows(entities, relations)
            return _compute_scores(template, query_rows, model.gather_entity_rows(candidates))

        def count_higher(entities: Any, relations: Any, *inputs: Any) -> tf.Tensor:
            return _count_higher(template, model.gather_query_rows(entities, relations), *inputs)

        self._compute_scores = traced(compute_scores, input_signature=[ids] * 3)
        self._count_higher = traced(count_higher)
        formula = functools.partial(compute_linear_coefficients, model)
        self._linear_formula = traced(formula, input_signature=[ids] * 2)

    def select_fastest(self, entities: np.ndarray | None = None) -> ScoringBackend:
        """Selects the fastest backend for the current weights and sorted `entities`, or all."""
        is_linear = getattr(self.model.scorer.similarity, "is_linear", False)
        if is_linear and self._is_on_cpu:
            return LinearBackend(self.model, self._linear_formula.get_concrete_function(), entities)
        return self

    def encode(self, queries: np.ndarray) -> TileScorer:
        """Implements `ScoringBackend.encode`."""

        def score_tile(candidates: np.ndarray) -> np.ndarray:
            ids = _pad(candidates, _round_up(len(candidates), 16))
            width = len(candidates) * self.model.dim if self.model.scorer.broadcasts else 1
            parts = []
            for batch in split_into_batches(queries, max(1, _MAX_TILE_ELEMENTS // width)):
                inputs = (_pad(x, _round_up(len(x), 1)) for x in batch.T)
                scores = np.asarray(memoryview(self._compute_scores(*inputs, ids)))
                parts.append(scores[: len(batch), : len(candidates)])
            return validate_finite(np.vstack(parts) if len(parts) > 1 else parts[0])

        return score_tile

    def make_counter(self, entities: np.ndarray) -> RankCounter:
        """Implements `CountingBackend.make_counter`. The scores never leave the device."""
        model, width = self.model, self._counter_width
        rows = model.gather_entity_rows(_pad(entities, _round_up(len(entities), 16)))
        # Inside the loop, this reduction would fuse with the formula into a slower kernel.
        table = *rows, Candidates(rows.vectors).squared_norm
        row_indices = np.zeros(model.num_entities, np.int32)
        row_indices[entities] = np.arange(len(entities))

        def count_higher(queries: np.ndarray, candidates: np.ndarray, masked: tuple) -> np.ndarray:
            query_ids = [_pad(x, _COUNTER_BATCH_SIZE) for x in queries.T[:2]]
            length = width * (1 + _round_up(-(-len(candidates) // width), 1))
            counts = np.zeros(_COUNTER_BATCH_SIZE)
            for ids, mask in _arrange_tiles(queries[:, 2], candidates, masked, width):
                tiles = tf.reshape(_pad(row_indices[ids], length), [-1, width])
                inputs = tiles, tf.constant(len(ids) // width), tf.constant(mask)
                counts += self._count_higher(*query_ids, table, *inputs).numpy()
            return counts[: len(queries)]

        return count_higher


@compile_once
def _compute_scores(template: LinkModel, query_rows: tuple, rows: EntityRows) -> tf.Tensor:
    def make_candidates(*arguments: Any) -> Candidates:
        # Fused with this reduction, the formula would run in a slower kernel.
        candidates = Candidates(*arguments)
        candidates.squared_norm = optimization_barrier(candidates.squared_norm)
        return candidates

    scores = template.score(template.encode_query(*query_rows), rows, make_candidates)
    return scores + _propagate_nan(query_rows, rows)


@compile_once
def _count_higher(
    template: LinkModel,
    query_rows: tuple,
    table: tuple[tf.Tensor, ...],
    tiles: tf.Tensor,
    tile_count: tf.Tensor,
    mask: tf.Tensor,
) -> tf.Tensor:
    """Loops over the tiles of `_arrange_tiles`, with scoring and counting in one kernel."""
    query = template.encode_query(*query_rows)
    diagonal = np.arange(_COUNTER_BATCH_SIZE) * (tiles.shape[1] + 1)

    def add_tile(index: tf.Tensor, targets: tf.Tensor, totals: tf.Tensor) -> tuple:
        """Adds 2 to `totals` for a score above `targets`, and 1 for a tie."""
        *rows, norms = (tf.gather(x, tiles[index]) for x in table)

        def make_candidates(*arguments: Any) -> Candidates:
            candidates = Candidates(*arguments)
            candidates.squared_norm = norms
            return candidates

        scores = template.score(query, EntityRows(*rows), make_candidates)
        # A branch would split the kernel. So iteration 0 stores its scores in `totals`, and
        # iteration 1 reads the target scores from their diagonal.
        on_diagonal = tf.gather(tf.reshape(totals, [-1]), diagonal)[:, None]
        targets = tf.where(index == 1, on_diagonal, targets)
        points = tf.where(scores > targets, 2.0, tf.cast(scores == targets, tf.float32))
        points = tf.where(mask[tf.minimum(index, mask.shape[0] - 1)], points, 0.0)
        totals = tf.where(index > 1, totals, 0) + (points + scores * 0.0)  # keeps a NaN
        return index + 1, targets, tf.where(index == 0, scores, totals)

    initial = 0, tf.zeros([_COUNTER_BATCH_SIZE, 1]), tf.zeros(mask.shape[1:])
    _, targets, totals = tf.while_loop(lambda index, *_: index < tile_count, add_tile, initial)
    return tf.reduce_sum(totals, axis=1) / 2 + _propagate_nan(query_rows, table[-1], targets)


def _arrange_tiles(
    answers: np.ndarray, candidates: np.ndarray, masked: tuple[np.ndarray, np.ndarray], width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Orders the candidates so that a small mask covers all the `masked` (rows, columns).

    Yields:
        Whole tiles of ids, and a mask that is true where a candidate counts. The ids are a tile of
        `answers`, which are so rounded as their competitors are, then padding, the candidates that
        any query masks, and the rest.
    """
    rows, columns = masked
    is_masked = np.zeros(len(candidates), bool)
    is_masked[columns] = True
    masked_ids, indices = candidates[is_masked], (np.cumsum(is_masked) - 1)[columns]
    for start in range(0, max(len(masked_ids), 1), _MASKED_COLUMNS):
        stop = start + _MASKED_COLUMNS
        ids = masked_ids[start:stop]
        if stop >= len(masked_ids):
            ids = np.append(ids, candidates[~is_masked])
        padding = -len(ids) % width
        # Three more tiles cover the answers, the padding, and all later tiles.
        mask = np.ones((3 + -(-_MASKED_COLUMNS // width), _COUNTER_BATCH_SIZE, width), bool)
        mask[0] = mask[1, :, :padding] = False
        in_range = (indices >= start) & (indices < stop)
        tile, column = np.divmod(indices[in_range] + (width + padding - start), width)
        # One flat index is faster than three.
        mask.ravel()[(tile * _COUNTER_BATCH_SIZE + rows[in_range]) * width + column] = False
        yield np.concatenate([answers, np.zeros(width + padding - len(answers), int), ids]), mask


def _propagate_nan(*tensors: Any) -> tf.Tensor:
    """Returns NaN if any value is not finite, else 0. A clamp in a formula can hide a NaN."""
    total = tf.add_n([tf.reduce_sum(x) for x in tf.nest.flatten(tensors) if x.dtype.is_floating])
    return total - total


def _round_up(length: int, sizes_per_doubling: int) -> int:
    """Rounds `length` up to one of a few sizes, because XLA compiles each shape separately."""
    unit = max(16, 2 ** (length - 1).bit_length() // (2 * sizes_per_doubling))
    return -(-length // unit) * unit


def _pad(ids: np.ndarray, length: int) -> tf.Tensor:
    return tf.constant(np.concatenate([ids, np.zeros(length - len(ids), int)], dtype=np.int32))
