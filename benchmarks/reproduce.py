"""Trains the runs of docs/results.md on one thread, then rewrites its tables and its plot.

python benchmarks/reproduce.py
python benchmarks/reproduce.py --only='wn18rr/*'

Completed runs are reused and interrupted runs resume, so the script can be restarted.
"""

import dataclasses
import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import paper_tables
from common import ROOT
from paper_tables import (
    ABLATION_PRESETS,
    AFFE_GRAPHS,
    CURVE_DIM,
    DIMS,
    GRAPHS,
    PROTOCOL_PRESETS,
    ROTATION_MODELS,
    TABLE_2_PRESETS,
)

import tfkge
from tfkge import cli
from tfkge.utils.settings import Settings, setting

THREE_SEED_PRESETS = ("rot2l", "rotl", "roth", "atth")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """What to run:"""

    folder: str = setting("runs/results", "The parent directory of the runs.")
    only: tuple[str, ...] = setting(
        (), "Glob patterns of the rows to train, such as wn18rr/rot*. The page is not rewritten."
    )


def list_experiments() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields the graph, the name and the settings of each row."""

    def make_settings(graph: str, name: str, **overrides: Any) -> dict[str, Any]:
        return {"flagfile": ROOT / "datasets" / graph / f"{name}.cfg", **overrides}

    for graph in GRAPHS:
        for name in TABLE_2_PRESETS + ABLATION_PRESETS + PROTOCOL_PRESETS:
            yield graph, name, make_settings(graph, name)
    for name in ROTATION_MODELS:
        for dim in DIMS:
            schedule = {"epochs": 50, "eval_every": 5 if dim == CURVE_DIM else 25, "patience": 0}
            yield "wn18rr", f"{name}-dim{dim}", make_settings("wn18rr", name, dim=dim, **schedule)
    for graph in AFFE_GRAPHS:
        yield graph, "affe", make_settings(graph, "affe", workers=1)


def main(argv: Sequence[str]) -> None:
    options = Options.take(cli.parse(argv, __doc__, Options))
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"  # read when TensorFlow starts
    results = {}
    for graph, name, settings in list_experiments():
        if any(fnmatch.fnmatch(f"{graph}/{name}", pattern) for pattern in options.only or "*"):
            seeds, run_dir = 3 if name in THREE_SEED_PRESETS else 1, Path(options.folder, graph)
            table = tfkge.compare_models({name: settings}, seeds=seeds, run_dir=run_dir)
            print(f"{graph}\n{table}", flush=True)
            results[graph, name] = next(iter(table)) | {"run": table.runs[name][0]}
    if not options.only:
        paper_tables.publish_results(results)


if __name__ == "__main__":
    cli.run(main)
