"""Splits a queries × candidates matrix into tiles, so that memory is bounded in both."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.utils.errors import ParameterError
from tfkge.utils.limits import count_usable_cores

QUERIES_PER_TILE = 256
MASKED_SCORE = np.finfo(np.float32).min  # the score of a candidate that must not be returned

_THREAD_NAME = "tfkge-core"


class SparseEntries:
    """(row, candidate id) entries of one batch's score matrix, indexed for lookup by tile."""

    def __init__(self, rows: np.ndarray, ids: np.ndarray) -> None:
        self._order = np.argsort(ids)
        self._rows, self._ids = rows[self._order], ids[self._order]

    @classmethod
    def from_answers(cls, queries: np.ndarray, index: FactIndex | None) -> Self:
        """Collects the answers in `index` to `[batch, 2 or more]` queries."""
        if index is None:
            return cls(np.zeros(0, int), np.zeros(0, np.int32))
        return cls(*index.get_answers(queries[:, 0], queries[:, 1]))

    def locate(self, candidates: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Finds the entries in the tile of the sorted, distinct `candidates`.

        Returns:
            Their (rows, columns) in the tile, and their indices in the constructor's arguments.
        """
        first, last = candidates[0], candidates[-1]
        span = slice(self._ids.searchsorted(first), self._ids.searchsorted(last, "right"))
        rows, ids, indices = self._rows[span], self._ids[span], self._order[span]
        if last - first < len(candidates):  # a contiguous range of ids
            return (rows, ids - first), indices
        columns = candidates.searchsorted(ids)
        is_present = candidates[columns] == ids
        return (rows[is_present], columns[is_present]), indices[is_present]


def compare_rows(comparison: np.ufunc, tile: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Applies `comparison` to a `[batch, n]` tile and `[batch or 1, 1]` thresholds."""
    with np.errstate():
        # NumPy copies rows shorter than its buffer before a broadcast, which doubles the time.
        np.setbufsize(256)
        return comparison(tile, thresholds)


def split_into_batches(values: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Splits `values` into batches of nearly equal size, so one compiled shape serves all."""
    return np.array_split(values, -(-len(values) // max_size)) if len(values) else []


def parallel_map[Result](
    function: Callable[[Any], Result], items: Sequence[Any], thread_count: int = 0
) -> list[Result]:
    """Maps `function` over `items` in order, with `thread_count` threads or one for each core."""
    is_nested = threading.current_thread().name.startswith(_THREAD_NAME)
    if len(items) < 2 or is_nested or count_usable_cores() == 1:
        return list(map(function, items))
    with _limit_blas_threads():
        executor = ThreadPoolExecutor(thread_count or count_usable_cores(), _THREAD_NAME)
        try:
            return list(executor.map(function, items))
        finally:
            executor.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every item


def validate_finite(scores: np.ndarray) -> np.ndarray:
    """Returns `scores`, or raises a `UserError` if one is NaN or infinite."""
    if scores.size and not (np.isfinite(scores.min()) and np.isfinite(scores.max())):
        raise ParameterError(
            "The model gave a score that is not a finite number, so it cannot rank. Train it "
            "again with a lower {learning_rate}."
        )
    return scores


def _limit_blas_threads() -> contextlib.AbstractContextManager:
    """Limits BLAS to one thread, because each core already has its own tiles."""
    try:
        return _get_threadpool_controller().limit(limits=1, user_api="blas")
    except ImportError:  # the install for `.tflite` files alone, which multiplies in LiteRT
        return contextlib.nullcontext()


@functools.cache
def _get_threadpool_controller() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()
