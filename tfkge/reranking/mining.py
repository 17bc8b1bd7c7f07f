"""Rule mining: counts how often each relation path leads from a query's entity to an answer.

A rule is a query's relation and the relations of a path. Its cases are the paths from the entities
that have such a query, and its hits those that end at an answer. Both are exact on a small graph.
On a large one they are estimated from weighted samples, which bounds the work.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfkge.data.facts import FactIndex, add_reciprocals, expand_ranges, invert_triples, reciprocal
from tfkge.retrieval.tiles import parallel_map, split_into_batches

MAX_PATH_LENGTH = 3
NO_STEP = -1
_MIN_HITS = 2
_PRIOR_CASES = 5  # smooths the confidence of a rule with few cases
_MAX_RELATIVE_ERROR = 0.3  # of a sampled count; among millions of rules, some are outliers
_MAX_SAMPLED_PATHS = 6_000_000  # for each length
_MAX_STARTS = 300_000
_START_BATCH_SIZE = 20_000
_UTILITY_BY_LENGTH = np.array([1e3, 1, 0.01])


class Rules(NamedTuple):
    """`[n]` rules. Relation ids include the reciprocals."""

    relations: np.ndarray  # [n, 1 + MAX_PATH_LENGTH]: the query's, then the path's, then NO_STEP
    hits: np.ndarray
    cases: np.ndarray

    @property
    def confidences(self) -> np.ndarray:
        """The smoothed fraction of each rule's cases that are hits."""
        return self.hits / (self.cases + _PRIOR_CASES)

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each rule's path."""
        return (self.relations[:, 1:] != NO_STEP).sum(1)

    def take(self, rows: np.ndarray) -> "Rules":
        """Selects `rows`, given as indices or as a mask."""
        return Rules(*(column[rows] for column in self))

    def select_best(self, count: int) -> "Rules":
        """Selects `count` rules by support and confidence. Long ones are mostly redundant."""
        utility = np.sqrt(self.hits * self.confidences) * _UTILITY_BY_LENGTH[self.lengths - 1]
        return self.take(np.argsort(-utility, kind="stable")[:count])


class _Paths(NamedTuple):
    start: np.ndarray  # [n]: the index of the query or fact that each starts from
    entities: np.ndarray  # [n, steps + 1]
    relations: np.ndarray  # [n, steps + 1]: the query's, then the path's
    weight: np.ndarray  # [n]: the inverse of its sampling probability


def count_rules(
    facts: np.ndarray, num_entities: int, num_relations: int, lengths: tuple[int, ...]
) -> Rules:
    """Mines the rules with paths of the given `lengths` from `[n, 3]` `facts`."""
    miner = _RuleMiner(facts, num_entities, num_relations)
    return Rules(*map(np.concatenate, zip(*map(miner.mine_rules, lengths), strict=True)))


class _RuleMiner:
    def __init__(self, facts: np.ndarray, num_entities: int, num_relations: int) -> None:
        self.num_relations, self.random = num_relations, np.random.default_rng(0)
        self.index = FactIndex.from_triples(facts, num_relations)
        self.links = FactIndex(add_reciprocals(facts, num_relations)[:, [0, 2, 1]])
        self.first_groups = self.index.compute_entity_offsets(num_entities)
        self.first_rows = self.index.starts[self.first_groups]
        self.degrees = np.diff(self.first_rows)
        # A fact has the same paths from either end, and the lower degree is cheaper.
        facts = facts[facts[:, 0] != facts[:, 2]]
        from_head = self.degrees[facts[:, :1]] <= self.degrees[facts[:, 2:]]
        self.facts = np.where(from_head, facts, invert_triples(facts, num_relations))

    def mine_rules(self, length: int) -> Rules:
        relations, hits = self._count_hits(length)
        cases, variances = self._count_cases(relations)
        padding = [(0, 0), (0, MAX_PATH_LENGTH - length)]
        relations = np.pad(relations, padding, constant_values=NO_STEP)
        is_precise = _is_precise(cases, variances) & (cases > (1 - _MAX_RELATIVE_ERROR) * hits)
        return Rules(relations, hits, np.maximum(cases, hits)).take(is_precise)

    def _count_hits(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `[n, 1 + length]` relations and the hits of the rules with `_MIN_HITS`."""

        def find_hits(paths: _Paths) -> tuple[np.ndarray, np.ndarray]:
            answers = self.facts[paths.start, 2]
            sources, last = self.links.get_answers(answers, paths.entities[:, -1])
            relations = np.column_stack([paths.relations[sources], self._invert(last)])
            is_simple = (paths.entities[sources] != answers[sources, None]).all(1)
            is_kept = is_simple & (length > 1 or relations[:, 0] != relations[:, 1])
            return relations[is_kept], paths.weight[sources[is_kept]]

        parts = [(np.zeros((0, 1 + length), np.int32), np.zeros(0))]
        parts += self._map_paths(find_hits, self.facts, length - 1)
        relations, weights = map(np.concatenate, zip(*parts, strict=True))
        mirrored = self._invert(relations[:, [0, *range(length, 0, -1)]])
        relations = np.concatenate([relations, mirrored])
        _, indices, rules, counts = np.unique(self._make_keys(relations), True, True, True)
        hits, variances = (
            np.bincount(rules, np.tile(x, 2)) for x in (weights, _estimate_variance(weights))
        )
        is_kept = (counts >= _MIN_HITS) & _is_precise(hits, variances)
        return relations[indices[is_kept]], hits[is_kept]

    def _count_cases(self, relations: np.ndarray) -> np.ndarray:
        """Estimates `[2, n]` path counts and variances of `[n, 1 + length]` sorted `relations`."""
        from scipy import sparse

        index, zeros = self.index, np.zeros((2, len(relations)))
        if not len(relations):
            return zeros
        sizes = sparse.csr_array(  # [entities, 2R]: the out-degree by each relation
            (np.diff(index.starts).astype(np.float32), index.relations, self.first_groups),
            (len(self.degrees), 2 * self.num_relations),
        )
        prefixes, prefix_of_rule = np.unique(
            self._make_keys(relations[:, :-1]), return_inverse=True
        )
        backtracks = (relations[:, -1] == self._invert(relations[:, -2])) & (relations.shape[1] > 2)
        squared_sizes = sizes * sizes

        def count_batch(paths: _Paths) -> np.ndarray:
            keys = self._make_keys(paths.relations)
            prefix = prefixes.searchsorted(keys)
            is_prefix = prefixes.take(prefix, mode="clip") == keys
            cells = prefix[is_prefix], paths.entities[is_prefix, -1]
            arrivals, arrival_variances = (
                sparse.csr_array((x[is_prefix], cells), (len(prefixes), len(self.degrees)))
                for x in (paths.weight, _estimate_variance(paths.weight))
            )
            arrival_variances.eliminate_zeros()
            variances = (arrival_variances @ squared_sizes)[prefix_of_rule, relations[:, -1]]
            cases = (arrivals @ sizes)[prefix_of_rule, relations[:, -1]]
            return np.stack([cases - backtracks * arrivals.sum(1)[prefix_of_rule], variances])

        queries = np.column_stack([index.entities, index.relations])
        return sum(self._map_paths(count_batch, queries, relations.shape[1] - 2), zeros)

    def _map_paths[Result](
        self, function: Callable[[_Paths], Result], starts: np.ndarray, steps: int
    ) -> list[Result]:
        """Maps `function` over batches of simple paths from `starts`: (entity, relation, ...)."""
        totals = np.bincount(starts[:, 1])
        probability = np.minimum(1, _compute_cap(totals, _MAX_STARTS) / totals[starts[:, 1]])
        sampled = np.flatnonzero(self.random.random(len(starts)) < probability)
        # Rare relations get more paths for each start, as they have fewer starts.
        counts = np.bincount(starts[sampled, 1])[starts[sampled, 1]] ** -0.5
        budgets = np.zeros(len(starts))
        budgets[sampled] = _MAX_SAMPLED_PATHS * counts / counts.sum()
        batches = split_into_batches(sampled, _START_BATCH_SIZE)
        generators = self.random.spawn(len(batches))

        def map_batch(index: int) -> Result:
            batch = batches[index]
            paths = _Paths(batch, starts[batch, :1], starts[batch, 1:2], 1 / probability[batch])
            for _ in range(steps):
                paths = self._extend_paths(paths, budgets, generators[index])
            return function(paths)

        return parallel_map(map_batch, range(len(batches)))

    def _extend_paths(
        self, paths: _Paths, budgets: np.ndarray, random: np.random.Generator
    ) -> _Paths:
        """Adds one step, by systematic sampling where a start would exceed its `budgets`."""
        ends = paths.entities[:, -1]
        degrees = self.degrees[ends]
        path_budgets = budgets[paths.start] / np.bincount(paths.start)[paths.start]
        strides = np.maximum(1, degrees / path_budgets)
        offsets = random.random(len(ends)) * strides
        counts = np.ceil((degrees - offsets) / strides).astype(int)
        sources, indices = expand_ranges(np.zeros_like(counts), counts)
        edges = (offsets[sources] + indices * strides[sources]).astype(int)
        rows = self.first_rows[ends][sources] + edges
        reached = self.index.answers[rows]
        is_simple = (paths.entities[sources] != reached[:, None]).all(1)
        sources, rows = sources[is_simple], rows[is_simple]
        relations = self.index.relations[self.index.group_of_row[rows]]
        return _Paths(
            paths.start[sources],
            np.column_stack([paths.entities[sources], reached[is_simple]]),
            np.column_stack([paths.relations[sources], relations]),
            (paths.weight * strides)[sources],
        )

    def _invert(self, relations: np.ndarray) -> np.ndarray:
        return reciprocal(relations, self.num_relations)

    def _make_keys(self, relations: np.ndarray) -> np.ndarray:
        """Packs each row into an int64. Above 27,000 relations it overflows into a hash."""
        keys = np.zeros(len(relations), np.int64)
        for column in relations.T:
            keys = keys * (2 * self.num_relations + 1) + column
        return keys


def _estimate_variance(weights: np.ndarray) -> np.ndarray:
    """Returns each sampled path's term of the Horvitz-Thompson variance of a count."""
    return weights * (weights - 1)


def _is_precise(counts: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return variances <= (_MAX_RELATIVE_ERROR * counts) ** 2


def _compute_cap(sizes: np.ndarray, budget: int) -> float:
    """Computes the cap on `sizes` under which they sum to about `budget`."""
    ordered = np.sort(sizes)
    caps = (budget - (np.cumsum(ordered) - ordered)) / np.arange(len(ordered), 0, -1)
    return caps[caps < ordered][0] if sizes.sum() > budget else np.inf
