"""Random and chronological splits that hold a triple out together with its mirrors."""

import contextlib
import dataclasses
import logging
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfkge.data.facts import isin_rows
from tfkge.data.graph import NEGATIVES, SPLITS, Graph, make_empty_triples
from tfkge.data.notices import Notices, format_count
from tfkge.data.options import SplitOptions
from tfkge.utils.errors import Message, Parameter, ParameterError

DEFAULT_FRACTION, MAX_DEFAULT_SIZE = 0.1, 20_000

# Overlap above chance, as a fraction of the smaller relation. Distinct relations often share
# some pairs (born_in, lives_in), and to infer one from the other is no leak.
MIN_REVERSED_OVERLAP, MIN_DUPLICATE_OVERLAP = 0.01, 0.25
MIN_LOG_LIKELIHOOD_RATIO = 12  # Poisson, of the observed overlap against chance
MAX_PAIR_WINDOW = 64  # triples compared per triple, which keeps the search linear

_leaks_by_graph: weakref.WeakKeyDictionary[Graph, np.ndarray] = weakref.WeakKeyDictionary()


class MirrorRule(NamedTuple):
    """A triple of `source` is mirrored by one of `relation` with probability `confidence`."""

    relation: int
    source: int
    is_reversed: bool
    confidence: float


class MirrorIndex:
    """Finds the symmetric, inverse and duplicate relations of `[n, 3]` distinct triples.

    Two triples mirror each other if they link the same two entities, and their relations do so
    in that orientation clearly more often than by chance.

    Attributes:
        rules: each pair of such relations, in both orders.
        relation_sizes: `[relations]` triple counts.
    """

    def __init__(self, triples: np.ndarray) -> None:
        self._triples, (heads, relations, tails) = triples, triples.T
        self.relation_sizes = np.bincount(relations)
        pairs = np.minimum(heads, tails).astype(np.int64) << 32 | np.maximum(heads, tails)
        order = np.argsort(pairs)
        pairs = pairs[order]
        is_repeat = pairs[1:] == pairs[:-1]
        is_shared = (np.append(is_repeat, False) | np.append(False, is_repeat))[: len(triples)]
        self._rows, self._pairs = order[is_shared], pairs[is_shared]
        self._heads, self._relations = triples.take(self._rows, 0).T[:2].copy()
        self._rule_keys, self.rules = self._find_rules()

    def iterate_links(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields `[m]` rows, the `[m]` rows that mirror them, and `[m]` indices into `rules`."""
        for rows, sources, keys in self._iterate_overlaps() if self.rules else ():
            indices = self._rule_keys.searchsorted(keys)
            is_link = self._rule_keys.take(indices, mode="clip") == keys
            yield rows[is_link], sources[is_link], indices[is_link]

    def apply_rules(self, rules: Iterable[MirrorRule]) -> np.ndarray:
        """Returns the `[m, 3]` mirrors that `rules` imply, whether or not they are recorded."""
        parts = [make_empty_triples()]
        for relation, source, is_reversed, _ in rules:
            parts.append(
                self._triples[self._triples[:, 1] == source][:, :: -1 if is_reversed else 1]
            )
            parts[-1][:, 1] = relation
        return np.concatenate(parts)

    def compute_groups(self) -> np.ndarray:
        """Returns `[n]` group ids: the lowest row among the mirrored triples of an entity pair."""
        groups, has_mirror = np.arange(len(self._triples)), np.zeros(len(self._triples), bool)
        for rows, _, _ in self.iterate_links():
            has_mirror[rows] = True
        # In a pair that exceeds the window, a mirror may have been missed: group all of it.
        window = MAX_PAIR_WINDOW + 1
        oversized = self._pairs[window:][self._pairs[window:] == self._pairs[:-window]]
        is_grouped = has_mirror[self._rows] | np.isin(self._pairs, oversized)
        rows, pairs = self._rows[is_grouped], self._pairs[is_grouped]
        starts = np.flatnonzero(np.diff(pairs, prepend=-1))
        sizes = np.diff(starts, append=len(rows))
        groups[rows] = np.repeat(np.minimum.reduceat(rows, starts), sizes)
        return groups

    def _iterate_overlaps(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields rows that share an entity pair, with a key of (relation, source, is_reversed)."""
        heads, relations = self._heads, self._relations.astype(np.int64)
        left = np.arange(len(self._rows))
        for offset in range(1, MAX_PAIR_WINDOW + 1):
            left = left[left + offset < len(self._rows)]
            left = left[self._pairs[left] == self._pairs[left + offset]]
            for row, source in ((left, left + offset), (left + offset, left)):
                keys = relations[row] << 32 | relations[source] << 1 | (heads[row] != heads[source])
                yield self._rows[row], self._rows[source], keys
            if not len(left):
                return

    def _find_rules(self) -> tuple[np.ndarray, list[MirrorRule]]:
        parts = [np.unique(keys, return_counts=True) for _, _, keys in self._iterate_overlaps()]
        keys, counts = map(np.concatenate, zip(*parts, strict=True))
        keys, indices = np.unique(keys, return_inverse=True)
        overlap = np.bincount(indices, counts)
        relation, source, is_reversed = keys >> 32, keys.astype(np.uint32) >> 1, keys & 1
        sizes = self.relation_sizes.astype(float)
        smaller = np.minimum(sizes[relation], sizes[source])
        threshold = np.where(is_reversed, MIN_REVERSED_OVERLAP, MIN_DUPLICATE_OVERLAP)
        is_candidate = overlap >= threshold * smaller

        # By chance, each relation spreads uniformly over the pairs of its heads and its tails.
        is_needed = np.bincount(relation[is_candidate], minlength=len(sizes)) > 0
        needed = self._triples[is_needed[self._triples[:, 1]]]
        ends = np.ones((2, len(sizes)))
        for end in (0, 1):
            entities = np.sort(needed[:, 1].astype(np.int64) << 32 | needed[:, 2 * end])
            distinct = entities[np.diff(entities, prepend=-1) > 0]
            ends[end] = np.bincount(distinct >> 32, minlength=len(sizes)).clip(1)
        heads, tails = (
            np.maximum(ends[x, relation], ends[x ^ is_reversed, source]) for x in (0, 1)
        )
        expected = sizes[relation] * sizes[source] / (heads * tails)
        excess, max_excess = overlap - expected, smaller - expected
        is_significant = overlap * np.log(overlap / expected) - excess >= MIN_LOG_LIKELIHOOD_RATIO
        # A small relation cannot reach significance, so it needs a majority.
        is_rule = is_candidate & (excess >= np.where(is_significant, threshold, 0.5) * max_excess)
        columns = relation, source, is_reversed > 0, overlap / sizes[source]
        return keys[is_rule], list(map(MirrorRule, *(x[is_rule].tolist() for x in columns)))


def compute_mirror_groups(triples: np.ndarray, options: SplitOptions | None = None) -> np.ndarray:
    """Computes which triples must share a split or a fold.

    Args:
        triples: `[n, 3]`, distinct.
        options: with `split_by="triple"`, each triple is a group of its own.

    Returns:
        `[n]`: for each triple, the lowest row of its group.
    """
    if options and options.split_by == "triple":
        return np.arange(len(triples))
    return MirrorIndex(triples).compute_groups()


def find_leaked_triples(graph: Graph, split: str) -> np.ndarray:
    """Returns bool `[n]`: whether each triple of `split` has a mirror in `graph.train`."""
    if graph not in _leaks_by_graph:
        is_leaked = np.zeros(graph.rows_of("test").stop, bool)
        for rows, sources, _ in MirrorIndex(graph.all_triples()).iterate_links():
            is_leaked[rows[sources < len(graph.train)]] = True
        _leaks_by_graph[graph] = is_leaked
    return _leaks_by_graph[graph][graph.rows_of(split)]


def find_censored_triples(graph: Graph) -> np.ndarray:
    """Returns the `[m, 3]` mirrors of training triples, which a split by pair never holds out.

    Their absence from valid says nothing of their truth, so a model that is fitted on valid must
    not take them as negatives. The result is empty if the splits were not drawn by pair.
    """
    if not graph.drawn or (graph.split_options or SplitOptions()).split_by == "triple":
        return make_empty_triples()
    index = MirrorIndex(graph.train)
    mirrors = index.apply_rules(index.rules)
    return mirrors[~isin_rows(mirrors, graph.valid)]


def draw_splits(
    graph: Graph,
    options: SplitOptions,
    notices: Notices,
    anew: bool = False,
    times: np.ndarray | None = None,
) -> Graph:
    """Draws from train the splits that `graph` lacks, or all of them if `options` require it.

    Args:
        anew: pool the existing splits and draw all of them.
        times: float64 `[len(graph.train)]`. If given, the latest triples are held out, and each
            split is sorted by time. NaN counts as the earliest time.
    """
    fractions = {"valid": options.valid_fraction, "test": options.test_fraction}
    relation_ids = _get_holdout_relations(graph, options)
    existing = [name for name in fractions if len(graph.split(name))]
    must_pool = any(anew or relation_ids or fractions[name] is not None for name in existing)
    if times is not None and (must_pool or len(existing) == 2):
        raise ParameterError(
            "{time_column} cannot redraw the dataset's own {} split. Give one table instead.",
            " and ".join(existing),
        )
    if times is not None and options.split_seed:
        raise ParameterError("{split_seed} does not apply with {time_column}. Leave it out.")
    if must_pool:
        notices.warn("Pooled the dataset's own splits to draw new ones.")
        graph = _pool_splits(graph, relation_ids)
    graph = dataclasses.replace(graph, drawn=must_pool or not existing, split_options=options)
    missing = {s: f for s, f in fractions.items() if not len(graph.split(s)) and f != 0}
    if times is None and not missing:
        return graph
    if times is None and graph.chronological:
        raise ParameterError(
            "This graph was split by time and does not store its times. To split it again, give "
            "the original dataset with {time_column}."
        )

    triples, train = graph.all_triples(), graph.rows_of("train")
    groups = compute_mirror_groups(triples, options)
    is_eligible = np.isin(graph.train[:, 1], relation_ids) | (not relation_ids)
    sizes = np.bincount(groups[train][is_eligible], minlength=len(groups))
    splits = np.repeat(np.arange(3, dtype=np.int8), [len(graph.split(name)) for name in SPLITS])
    if times is None:
        group_splits = _split_at_random(graph, groups, sizes, missing, options.split_seed, notices)
    else:
        times, group_times = np.where(np.isnan(times), -np.inf, times), np.full(len(groups), np.inf)
        np.minimum.at(group_times, groups[train], times)
        group_splits = _split_by_time(group_times, sizes, missing, notices)
    splits[train] = group_splits[groups[train]]
    if splits[train].any():
        _report_split(splits[train], groups[train], is_eligible, options, times, notices)
    if times is None:
        return graph.regrouped(splits)
    order = np.arange(len(groups))
    order[train] = np.lexsort([groups[train], group_times[groups[train]]])
    weights = None if graph.weights is None else graph.weights[order]
    graph = dataclasses.replace(
        graph, train=triples[order[train]], weights=weights, chronological=True
    )
    return graph.regrouped(splits[order])


def draw_validation_split(graph: Graph) -> Graph:
    """Splits `graph.train` into train and valid for an internal run, and logs nothing.

    It follows the graph's `split_by`, and takes the latest triples of a chronological graph.
    Every entity and relation stays in train, so valid is empty if no triple can be spared.
    """
    weights = None if graph.weights is None else graph.weights_of("train")
    facts = Graph(graph.entities, graph.relations, graph.train, weights=weights, drawn=True)
    facts = dataclasses.replace(facts, features=graph.features)
    groups = compute_mirror_groups(facts.train, graph.split_options)
    sizes, seed = np.bincount(groups, minlength=len(groups)), None if graph.chronological else 0
    return facts.regrouped(_split_at_random(facts, groups, sizes, {"valid": None}, seed)[groups])


def distribute_negatives(
    graph: Graph, negatives: np.ndarray, options: SplitOptions, notices: Notices
) -> Graph:
    """Divides `[n, 3]` false triples that belong to no held-out split between valid and test."""
    if relation_ids := _get_holdout_relations(graph, options):
        is_held_out = np.isin(negatives[:, 1], relation_ids)
        if not is_held_out.all():
            dropped = format_count(int(np.sum(~is_held_out)), "false triple")
            notices.warn(f"Dropped {dropped} of relations that are not held out.")
        negatives = negatives[is_held_out]
    if not len(negatives):
        return graph
    splits = [name for name in SPLITS[1:] if len(graph.split(name))] or list(SPLITS[1:])
    order = np.random.default_rng(options.split_seed).permutation(len(negatives))
    rows_by_split = dict(zip(splits, np.array_split(order, len(splits)), strict=True))
    counts = " and ".join(f"{len(rows):,} for {name}" for name, rows in rows_by_split.items())
    notices.warn(f"False triples are never learnt. As negatives, held out {counts}.")
    parts: dict = {}
    for name, rows in rows_by_split.items():
        part = f"{name}_negatives"
        parts[part] = np.concatenate([graph.split(part), negatives[np.sort(rows)]])
    return dataclasses.replace(graph, **parts)


@contextlib.contextmanager
def suppress_notices() -> Iterator[None]:
    """Stops `Notices` from logging. They are still recorded."""
    log = logging.getLogger("tfkge.data")
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def _get_holdout_relations(graph: Graph, options: SplitOptions) -> list[int]:
    return [graph.relations.id(name.strip()) for name in options.holdout_relations or ()]


def _pool_splits(graph: Graph, relation_ids: list[int]) -> Graph:
    """Moves every true triple to train, and keeps the false triples of `relation_ids`, if any."""
    parts: dict = {
        "train": graph.all_triples(),
        "valid": make_empty_triples(),
        "test": make_empty_triples(),
    }
    for name in NEGATIVES if relation_ids else ():
        parts[name] = graph.split(name)[np.isin(graph.split(name)[:, 1], relation_ids)]
    return dataclasses.replace(graph, **parts)


def _split_at_random(
    graph: Graph,
    groups: np.ndarray,
    sizes: np.ndarray,
    fractions: dict[str, float | None],
    seed: int | None,
    notices: Notices | None = None,
) -> np.ndarray:
    """Returns each group's index in `SPLITS`. Every entity and relation stays in train.

    Args:
        groups: `[n]`, of `graph.all_triples()`.
        sizes: `[n]`, each group's number of eligible triples.
        seed: None holds out the last rows instead of random ones.
    """
    random, train_groups = np.random.default_rng(seed), groups[: len(graph.train)]
    priority = np.arange(len(graph.train), dtype=np.int32)
    if seed is not None:
        random.shuffle(priority)
    is_removable = sizes > 0
    is_removable[groups[len(graph.train) :]] = False  # or valid would leak into the dataset's test
    is_removable[train_groups[_find_anchors(graph, train_groups, priority, is_removable)]] = False
    removable = np.flatnonzero(is_removable)
    targets = _compute_sizes(fractions, int(sizes.sum()), int(sizes[removable].sum()), notices)
    count = min(sum(targets.values()), len(removable))
    queue = removable[::-1] if seed is None else random.choice(removable, count, replace=False)
    splits = np.zeros(len(groups), np.int8)
    for name, target in targets.items():
        if fractions[name] and not len(queue):
            raise ParameterError(
                "The graph is too sparse for that split: no triples are left for {}. Lower the "
                "fractions.",
                name,
            )
        count = max(int(np.cumsum(sizes[queue]).searchsorted(target, "right")), min(target, 1))
        splits[queue[:count]], queue = SPLITS.index(name), queue[count:]
    return splits


def _find_anchors(
    graph: Graph, groups: np.ndarray, priority: np.ndarray, is_removable: np.ndarray
) -> np.ndarray:
    """Returns bool `[len(graph.train)]`: the triples that keep an entity or a relation in train.

    Each keeps its group of lowest `priority`. Groups that must stay anyway come first, so that
    they cover as many as they can.
    """
    head, relation, tail = graph.train.T
    is_first, entity_count = groups == np.arange(len(groups)), len(graph.entities)
    head_counts, tail_counts = (
        np.bincount(x[is_first], minlength=entity_count) for x in (head, tail)
    )
    is_leaf = head_counts + tail_counts == 1
    priority = np.where(~is_removable[groups] | is_leaf[head] | is_leaf[tail], -1, priority[groups])
    entity_first = np.full(entity_count, len(priority), np.int32)
    relation_first = np.full(len(graph.relations), len(priority), np.int32)
    np.minimum.at(entity_first, head, priority)
    np.minimum.at(entity_first, tail, priority)
    np.minimum.at(relation_first, relation, priority)
    return (
        (priority == entity_first[head])
        | (priority == entity_first[tail])
        | (priority == relation_first[relation])
    )


def _split_by_time(
    times: np.ndarray, sizes: np.ndarray, fractions: dict[str, float | None], notices: Notices
) -> np.ndarray:
    """Returns each group's index in `SPLITS`. Groups with equal `times` share a split."""
    targets = _compute_sizes(fractions, int(sizes.sum()), int(sizes.sum()), notices)
    targets = {name: target for name, target in targets.items() if target}
    distinct, indices = np.unique(times[sizes > 0], return_inverse=True)
    if targets and len(distinct) <= len(targets):
        raise ParameterError(
            "{time_column} has {}, and train and {} need one each.",
            format_count(len(distinct), "distinct time"),
            " and ".join(targets),
        )
    offsets = np.append(0, np.cumsum(np.bincount(indices, sizes[sizes > 0])))
    splits, end = np.zeros(len(distinct), np.int8), len(distinct)
    for earlier_splits, (name, target) in reversed(list(enumerate(targets.items(), 1))):
        errors = np.abs(offsets[end] - offsets[earlier_splits:end] - target)
        start = earlier_splits + int(errors.argmin())
        splits[start:end], end = SPLITS.index(name), start
    group_splits = np.zeros(len(sizes), np.int8)
    group_splits[sizes > 0] = splits[indices]
    return group_splits


def _report_split(
    splits: np.ndarray,
    groups: np.ndarray,
    is_eligible: np.ndarray,
    options: SplitOptions,
    times: np.ndarray | None,
    notices: Notices,
) -> None:
    """Logs what was held out. The arrays have an element for each former training triple."""
    counts, is_held_out = np.bincount(splits[is_eligible]), splits > 0
    notices.info(
        Message(
            "Of {}{}, held out {} ({}).",
            format_count(int(counts.sum()), "triple"),
            " of the chosen relations" if options.holdout_relations else "",
            " and ".join(f"{n:,} for {SPLITS[i]}" for i, n in enumerate(counts) if i and n),
            Parameter("split_seed", options.split_seed) if times is None else "the latest",
        )
    )
    if count := np.sum(is_held_out & (groups != np.arange(len(groups)))):
        others = np.sum(is_held_out & ~is_eligible)
        notices.info(
            Message(
                "Held out {} together with the triples that they mirror{} ({split_by=pair}).",
                format_count(count, "reverse or duplicate triple"),
                f", which adds {others:,} of other relations" if others else "",
            )
        )
    if times is not None and (count := np.sum(times[~is_held_out] >= times[is_held_out].min())):
        notices.warn(
            Message(
                "Training has {} from the held-out period: mirrors of earlier triples{}.",
                format_count(count, "triple"),
                Message(", or relations outside {holdout_relations}")
                if options.holdout_relations
                else "",
            )
        )


def _compute_sizes(
    fractions: dict[str, float | None], eligible: int, removable: int, notices: Notices | None
) -> dict[str, int]:
    """Converts fractions to triple counts. Explicit ones are met or refused; defaults shrink."""
    explicit = {name: max(1, round(f * eligible)) for name, f in fractions.items() if f is not None}
    limit = (
        f"only {removable:,} of {format_count(eligible, 'triple')} can be held out "
        "while every entity and relation stays in training"
    )
    remaining = removable - sum(explicit.values())
    if remaining < 0:
        feasible = math.floor(removable / max(eligible, 1) / len(explicit) * 10_000) / 10_000
        raise ParameterError(
            "The graph is too sparse for that split: {}. Feasible:" + " {}" * len(explicit) + ".",
            limit,
            *(Parameter(f"{name}_fraction", feasible) for name in explicit),
        )
    size = min(int(DEFAULT_FRACTION * eligible), MAX_DEFAULT_SIZE)
    if default_count := len(fractions) - len(explicit):
        if notices and size == 0:
            notices.warn(f"Too few triples ({eligible}) to hold out a tenth by default.")
        elif notices and remaining < default_count * size:
            notices.warn(f"The graph is sparse: {limit}.")
        size = min(size, remaining // default_count)
    return {name: explicit.get(name, size) for name in fractions}
