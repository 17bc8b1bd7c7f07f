"""Triples as queries in both directions, and the index behind every lookup of a triple."""

from functools import cached_property
from typing import Any, Self

import numpy as np


def add_reciprocals(triples: np.ndarray, num_relations: int) -> np.ndarray:
    """Converts `[n, 3]` triples to `[2n, 3]` (entity, relation, answer): tails, then heads."""
    return np.concatenate([triples, invert_triples(triples, num_relations)])


def invert_triples(queries: np.ndarray, num_relations: int) -> np.ndarray:
    """Inverts `[n, 3]` queries: swaps entity and answer, and takes the reciprocal relation."""
    inverted = queries[:, ::-1].copy()
    inverted[:, 1] = reciprocal(queries[:, 1], num_relations)
    return inverted


def to_forward_triples(queries: np.ndarray, num_relations: int) -> np.ndarray:
    """Converts `[n, 3]` queries of either direction to (head, relation, tail)."""
    return np.where(
        queries[:, 1:2] < num_relations, queries, invert_triples(queries, num_relations)
    )


def reciprocal(relations: Any, num_relations: int) -> Any:
    """Maps an array or a tensor of relation ids `r` to `r + num_relations`, and back."""
    return (relations + num_relations) % (2 * num_relations)


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates ranges. Returns each element's range index and its value."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) + (starts - (np.cumsum(counts) - counts))[indices]


def find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Computes `np.unique(rows, axis=0, return_inverse=True)`, several times faster."""
    order = np.lexsort(rows.T[::-1])
    is_first = np.ones(len(rows), bool)
    is_first[1:] = np.diff(rows[order], axis=0).any(1)
    inverse = np.empty(len(rows), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    return rows[order[is_first]], inverse


def isin_rows(triples: np.ndarray, facts: np.ndarray) -> np.ndarray:
    """Returns bool `[n]`: whether each of `[n, 3]` triples is one of `[m, 3]` facts."""
    return FactIndex(facts[np.isin(facts[:, 0], triples[:, 0])]).contains(triples)


class FactIndex:
    """Distinct rows of three ids, sorted, and grouped by their first two.

    The rows are usually (entity, relation, answer), so that a group holds one query's answers.

    Attributes:
        entities, relations: `[groups]`, the first two columns.
        starts: `[groups + 1]`, each group's offset in `answers`.
        answers: `[rows]`, the third column.
    """

    def __init__(self, rows: np.ndarray) -> None:
        keys = _pack_keys(rows[:, 0], rows[:, 1])
        order = np.argsort(keys)
        keys = keys[order]
        is_first = np.diff(keys, prepend=-1) > 0
        self._keys = keys[is_first]
        keys = _pack_keys(np.cumsum(is_first) - 1, rows[order, 2])
        keys.sort()
        keys = keys[np.diff(keys, prepend=-1) > 0]
        self.answers = keys.astype(np.int32)
        self.starts = keys.searchsorted(_pack_keys(np.arange(len(self._keys) + 1), 0))
        self.entities = (self._keys >> 32).astype(np.int32)
        self.relations = self._keys.astype(np.int32)

    @classmethod
    def from_triples(
        cls, facts: np.ndarray, num_relations: int, about: np.ndarray | None = None
    ) -> Self:
        """Indexes `[n, 3]` facts for tail and head queries, only of the entities `about` if set."""
        if about is None:
            return cls(add_reciprocals(facts, num_relations))
        forward, backward = (facts[np.isin(facts[:, end], about)] for end in (0, 2))
        return cls(np.concatenate([forward, invert_triples(backward, num_relations)]))

    def find_groups(
        self, entities: np.ndarray, relations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each query's group index, and whether that group exists."""
        return _search_keys(self._keys, _pack_keys(entities, relations))

    def counts(self, entities: np.ndarray, relations: np.ndarray) -> np.ndarray:
        """Counts each query's answers. The arguments broadcast."""
        return self.find_ranges(entities, relations)[1]

    def get_answers(
        self, entities: np.ndarray, relations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns every (query index, answer) of `[batch]` queries, as two arrays."""
        queries, rows = expand_ranges(*self.find_ranges(entities, relations))
        return queries, self.answers[rows]

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Returns bool `[...]` for `[..., 3]` rows."""
        groups, has_group = self.find_groups(rows[..., 0], rows[..., 1])
        return has_group & _search_keys(self._row_keys, _pack_keys(groups, rows[..., 2]))[1]

    def compute_entity_offsets(self, num_entities: int) -> np.ndarray:
        """Computes `[num_entities + 1]`: the index of each entity's first group."""
        return np.append(0, np.cumsum(np.bincount(self.entities, minlength=num_entities)))

    @cached_property
    def group_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._keys), dtype=np.int32), np.diff(self.starts))

    @cached_property
    def _row_keys(self) -> np.ndarray:
        return _pack_keys(self.group_of_row, self.answers)

    def find_ranges(
        self, entities: np.ndarray, relations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each query's offset in `answers`, and its number of answers."""
        groups, has_group = self.find_groups(entities, relations)
        starts = self.starts[groups]
        return starts, self.starts[groups + has_group] - starts


def _pack_keys(high: np.ndarray, low: np.ndarray | int) -> np.ndarray:
    return np.asarray(high, np.int64) << 32 | low


def _search_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each key's insertion index in `sorted_keys`, and whether it is present."""
    indices = sorted_keys.searchsorted(keys)
    is_present = sorted_keys.take(indices, mode="clip") == keys if len(sorted_keys) else indices < 0
    return indices, is_present
