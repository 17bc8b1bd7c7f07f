"""Statistics of a graph's relations: mapping, hierarchy, curvature and leakage."""

import logging
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from tfkge.data import Graph
from tfkge.data.graph import SPLITS
from tfkge.data.splitting import MirrorIndex
from tfkge.utils.tables import Table

MAX_EDGE_VISITS = 24_000_000  # of the curvature estimate, over all relations
MIN_ROOTS, MAX_ROOTS, MIN_NODES, TRIANGLES_PER_ROOT = 16, 256, 2_000, 100
MIN_MEAN_ANSWERS = 1.5  # for an "N" side of a mapping (Bordes et al. 2013)

_log = logging.getLogger(__name__)


def relation_statistics(graph: Graph) -> Table:
    """Describes each relation.

    Args:
        graph: all columns but the split sizes describe its training triples.

    Returns:
        A row per relation, in id order: `relation` (and `name`, if relations have names),
        `train`, `valid`, `test`, `heads` and `tails` (distinct ones), `mapping` (1-1, 1-N, N-1 or
        N-N), `hierarchy` (Krackhardt's score) and `curvature`. A statistic is None if the relation
        has too few triples for it.
    """
    max_roots, relations = MAX_EDGE_VISITS / len(graph.train), graph.relations
    root_count = 2 * int(np.clip(max_roots, MIN_ROOTS, MAX_ROOTS) / 2)
    fraction = min(1, max_roots / MIN_ROOTS)
    if fraction < 1:
        _log.info(f"Curvature is estimated on a connected part, {fraction:.0%} of a relation.")
    sizes = {s: np.bincount(graph.split(s)[:, 1], minlength=len(relations)) for s in SPLITS}
    keys = graph.train[:, 1].astype(np.min_scalar_type(len(relations)))  # sorts faster
    parts = np.split(graph.train[np.argsort(keys, kind="stable")], np.cumsum(sizes["train"])[:-1])
    rows = [_describe_relation(triples, root_count, fraction) for triples in parts]
    return Table(
        {"relation": relations.labels}
        | ({"name": relations.names} if relations.names else {})
        | {split: counts.tolist() for split, counts in sizes.items()}
        | {column: [row[column] for row in rows] for column in rows[0]}
    )


def leaking_relations(graph: Graph) -> Table:
    """Finds the relations whose held-out triples have a mirror in training.

    Args:
        graph: with valid or test triples.

    Returns:
        Most leaked first: `relation`; `kind` (duplicate, inverse or symmetric); `of`, the
        relation of the mirrors; `leaked` of its `held_out` triples; and `confidence`, the
        fraction of all triples of `of` that have a mirror in `relation`.
    """
    triples, train_size, labels = graph.all_triples(), len(graph.train), graph.relations.labels
    index, held_out_sizes = MirrorIndex(triples), np.bincount(triples[train_size:, 1])
    counts = np.zeros(len(index.rules), int)
    for rows, sources, rules in index.iterate_links():
        np.add.at(counts, rules[(rows >= train_size) & (sources < train_size)], 1)
    leaks = []
    for rule, count in zip(index.rules, counts.tolist(), strict=True):
        if count:
            kind = "symmetric" if rule.source == rule.relation else "inverse"
            names = (
                labels[rule.relation],
                kind if rule.is_reversed else "duplicate",
                labels[rule.source],
            )
            leaks.append((*names, count, int(held_out_sizes[rule.relation]), rule.confidence))
    leaks.sort(key=lambda leak: (-leak[3], -leak[5]))
    columns = ("relation", "kind", "of", "leaked", "held_out", "confidence")
    return Table({column: [leak[i] for leak in leaks] for i, column in enumerate(columns)})


def _describe_relation(triples: np.ndarray, root_count: int, fraction: float) -> dict[str, Any]:
    if not len(triples):
        return {"heads": 0, "tails": 0, "mapping": None, "hierarchy": None, "curvature": None}
    nodes, ends = np.unique(triples[:, ::2].T, return_inverse=True)
    entries = np.ones(len(triples), bool), tuple(ends.astype(np.int32))
    edges = sparse.csr_array(entries, shape=(len(nodes), len(nodes)))
    heads, tails = (int(np.count_nonzero(edges.sum(axis))) for axis in (1, 0))
    sides = ("N" if len(triples) >= MIN_MEAN_ANSWERS * count else "1" for count in (tails, heads))
    max_nodes = max(MIN_NODES, int(fraction * len(nodes)))
    return {
        "heads": heads,
        "tails": tails,
        "mapping": "-".join(sides),
        "hierarchy": 1 - edges.multiply(edges.T).nnz / edges.nnz,
        "curvature": _estimate_curvature(edges + edges.T, root_count, max_nodes),
    }


def _estimate_curvature(edges: sparse.csr_array, root_count: int, max_nodes: int) -> float | None:
    """Estimates the mean curvature of triangles in an undirected graph (Chami et al. 2020).

    It is below 0 in trees, 0 on a line and above 0 in cycles. With m the midpoint of a shortest
    path from b to c, a triangle has

        ξ = (d(a,m)² + d(b,c)²/4 − (d(a,b)² + d(a,c)²)/2) / (2·d(a,m)).

    Args:
        root_count: the even number of nodes to search from. They serve as every a and b.
        max_nodes: a larger graph is cut to this many nodes around a random one.

    Returns:
        The mean over triangles whose a, b, c and m are four different nodes; None if none is.
    """
    random = np.random.default_rng(0)
    components = csgraph.connected_components(edges, directed=False)[1]
    if len(components) > max_nodes:
        start = _sample_node_pairs(components, 1, random)[0]
        nodes = csgraph.breadth_first_order(edges, start, return_predecessors=False)[:max_nodes]
        edges, components = edges[nodes][:, nodes], np.zeros(len(nodes), int)
    roots = _sample_node_pairs(components, root_count // 2, random)
    distances, parents = csgraph.dijkstra(edges, indices=roots, return_predecessors=True)

    # From here a and b index `roots`, while c and m are nodes.
    b = np.repeat(np.arange(root_count), TRIANGLES_PER_ROOT)
    a = _sample_from_groups(components[roots], components[roots[b]], random)
    c = _sample_from_groups(components, components[roots[b]], random)
    bc = distances[b, c]
    m = _find_ancestors(parents, b, c, steps=bc.astype(int) // 2)
    am, ab, ac = distances[a, m], distances[a, roots[b]], distances[a, c]
    is_valid = (bc % 2 == 0) & (np.minimum.reduce([am, ab, ac, bc]) > 0)
    excess = am**2 + bc**2 / 4 - (ab**2 + ac**2) / 2
    return float(np.mean(excess[is_valid] / (2 * am[is_valid]))) if is_valid.any() else None


def _sample_node_pairs(
    components: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Samples `[2 * count]` nodes, two per sampled component. One of n nodes has n³ triangles."""
    weights = np.bincount(components) ** 3.0
    sampled = random.choice(len(weights), count, p=weights / weights.sum())
    return _sample_from_groups(components, np.repeat(sampled, 2), random)


def _sample_from_groups(
    groups: np.ndarray, targets: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Samples, for each of `targets`, an index at which `groups` equals it."""
    order = np.argsort(groups, kind="stable")
    start, end = (groups[order].searchsorted(targets, side) for side in ("left", "right"))
    return order[random.integers(start, end)]


def _find_ancestors(
    parents: np.ndarray, trees: np.ndarray, nodes: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Finds the node `steps` above each of `nodes` in its tree, by binary lifting."""
    jumps = parents.clip(0)  # a root has a negative parent, which no walk reaches
    while True:
        nodes, steps = np.where(steps % 2, jumps[trees, nodes], nodes), steps // 2
        if not steps.any():
            return nodes
        jumps = np.take_along_axis(jumps, jumps, axis=1)
