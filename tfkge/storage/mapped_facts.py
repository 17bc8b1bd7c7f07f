"""Finds the facts of a few entities in memory-mapped splits, without copying the splits."""

import numpy as np

from tfkge.data.facts import expand_ranges

_BLOCK_SIZE = 2**14  # facts; a block then stays in the L2 cache


class MappedFacts:
    """Scans the `[n, 3]` `splits` for each new set of entities, until `build_index` is called."""

    def __init__(self, splits: list[np.ndarray]) -> None:
        self._splits = splits
        self._sorted_keys: list[np.ndarray] = []
        self._last_scan = np.zeros(0, np.int32), splits[0][:0].copy()

    def select(self, entities: np.ndarray) -> np.ndarray:
        """Returns `[m, 3]` facts that include all those with one of `entities` at either end."""
        entities = np.unique(entities)
        if self._sorted_keys:
            pairs = zip(self._splits, self._sorted_keys, strict=True)
            return np.concatenate([split[_look_up_rows(keys, entities)] for split, keys in pairs])
        scanned, facts = self._last_scan
        if not np.isin(entities, scanned).all():  # a prediction repeats its lookup
            facts = self._scan(entities)
            self._last_scan = entities, facts
        return facts

    def build_index(self) -> None:
        """Sorts the (entity, row) pairs of both ends, in 16 bytes for each fact."""
        if self._sorted_keys:
            return
        sorted_keys = []
        for split in self._splits:
            keys = np.left_shift(split[:, ::2].T, 32, dtype=np.int64, order="C")
            keys |= np.arange(len(split), dtype=np.uint32)
            sorted_keys.append(keys.ravel())
            sorted_keys[-1].sort()
        self._sorted_keys = sorted_keys

    def _scan(self, entities: np.ndarray) -> np.ndarray:
        mask = np.zeros(entities[-1] + 2, bool)
        mask[entities] = True
        parts = [self._splits[0][:0]]
        for split in self._splits:
            for start in range(0, len(split), _BLOCK_SIZE):
                block = split[start : start + _BLOCK_SIZE]
                is_match = (
                    block == entities if len(entities) == 1 else mask.take(block, mode="clip")
                )
                rows, columns = np.divmod(np.flatnonzero(is_match), 3)
                parts.append(block[rows[columns != 1]])
        return np.concatenate(parts)


def _look_up_rows(sorted_keys: np.ndarray, entities: np.ndarray) -> np.ndarray:
    starts, stops = (sorted_keys.searchsorted(entities.astype(np.int64) + x << 32) for x in (0, 1))
    return sorted_keys[expand_ranges(starts, stops - starts)[1]] & 0xFFFFFFFF
