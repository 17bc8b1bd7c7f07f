"""Prints what a dataset holds: counts, dropped rows, features, relation statistics and leaks.

python -m tfkge.describe --dataset=geo
python -m tfkge.describe --dataset=facts.csv --columns=drug,link,condition --triples
"""

import collections
import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkge import cli
from tfkge.data import FeatureOptions, Graph, ReadOptions, SplitOptions, load_graph
from tfkge.data.entity_features import FeatureColumn, get_present_mask
from tfkge.data.graph import NEGATIVES, SPLITS
from tfkge.data.loading import read_graph
from tfkge.data.notices import Notices
from tfkge.data.options import validate_options
from tfkge.data.splitting import suppress_notices
from tfkge.utils.settings import Settings, required, setting
from tfkge.utils.tables import Table

MAX_LEAKS_SHOWN = 20
_LEGEND = """\
hierarchy: the fraction of triples with no reverse (Krackhardt's score); 0 is a symmetric relation.
curvature: the lower, the more like a tree; blank where too few entities are connected."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DescribeOptions(Settings):
    """What to describe."""

    dataset: str = required("A catalogue name, a file, a directory or archive of tables, or a run.")
    triples: bool = setting(False, "Print each triple as a JSON array instead, in file order.")


GROUPS = (DescribeOptions, ReadOptions, FeatureOptions, SplitOptions)


def main(argv: Sequence[str]) -> None:
    values = cli.parse(argv, __doc__, *GROUPS)
    options = DescribeOptions.take(values)
    reading, splitting = ReadOptions.take(values), SplitOptions.take(values)
    features = FeatureOptions.take(values)
    if options.triples:
        validate_options(splitting, (), "a listing of triples, which holds nothing out")
        _print_triples(read_graph(options.dataset, reading, Notices(), features))
    else:
        with suppress_notices():  # the summary prints them
            graph = load_graph(
                options.dataset, **reading.as_dict(), **features.as_dict(), **splitting.as_dict()
            )
        _print_summary(graph)


def _print_triples(graph: Graph) -> None:
    entities, relations = (
        [json.dumps(label, ensure_ascii=False) for label in vocabulary.labels]
        for vocabulary in (graph.entities, graph.relations)
    )
    sys.stdout.writelines(
        f"[{entities[head]}, {relations[relation]}, {entities[tail]}]\n"
        for head, relation, tail in zip(*graph.all_triples().T, strict=True)
    )


def _describe_column(column: FeatureColumn) -> dict[str, Any]:
    name, kind, values = column
    values = values[get_present_mask(values)]
    summary = ""
    if kind in ("category", "categories"):
        counts = collections.Counter(itertools.chain.from_iterable(values))
        summary = f"{len(counts):,} distinct: {', '.join(x for x, _ in counts.most_common(5))}"
    elif kind == "vector":
        summary = f"width {values.shape[1]}"
    elif len(values) and kind in ("name", "text"):
        summary = f"such as {values[0]!r}"
    elif len(values):
        bounds = zip(np.ravel(values.min(0)), np.ravel(values.max(0)), strict=True)
        summary = ", ".join(f"{low:g} to {high:g}" for low, high in bounds)
    return {"feature": name, "kind": kind, "entities": len(values), "values": summary[:60]}


def _print_summary(graph: Graph) -> None:
    # Imported here because SciPy takes longer to load than --triples takes to run.
    from tfkge.evaluation.graph_statistics import leaking_relations, relation_statistics

    counts = {"entities": len(graph.entities), "relations": len(graph.relations)}
    counts["triples"] = sum(len(graph.split(name)) for name in SPLITS)
    counts |= {name: len(graph.split(name)) for name in SPLITS}
    counts |= {name: len(graph.split(name)) for name in NEGATIVES if len(graph.split(name))}
    for name, count in counts.items():
        print(f"{name:<16}{count:>12,}")
    print("", *graph.notices or ["Nothing was dropped."], sep="\n", flush=True)
    if graph.features:
        print(f"\n{Table.from_rows(list(map(_describe_column, graph.features.columns)))}")
    print(f"\n{relation_statistics(graph).rounded(2)}\n\n{_LEGEND}\n")
    if len(leaks := leaking_relations(graph)):
        print("Held-out triples with a mirror in training, which inflate the metrics:")
        print(Table.from_rows(list(leaks)[:MAX_LEAKS_SHOWN]).rounded(2))
        if len(leaks) > MAX_LEAKS_SHOWN:
            print(f"... and {len(leaks) - MAX_LEAKS_SHOWN:,} more")
    else:
        print("No triple of valid or test has a reverse or duplicate in training.")


if __name__ == "__main__":
    cli.run(main)
