"""The options and timers of speed.py. As a script, it times training in a separate process.

python benchmarks/timing.py GRAPH.zip '[{"model": "complex", "epochs": 5}]'
"""

import dataclasses
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from common import format_table, publish_table, run_process

import tfkge
from tfkge.training.plan import make_plan
from tfkge.utils.limits import count_usable_cores
from tfkge.utils.settings import Settings, setting

DEFAULT_PARTS = (
    *("training", "cores", "generated"),
    *("features", "ranking", "figure_1", "spectral"),
)
UNREGULARIZED = dict.fromkeys(["regularization", "noise", "dropout", "self_negative", "implied"], 0)
UNREGULARIZED |= {"averaging": 0, "batch_size": 500}
_TRAINING_ONLY = {"eval_every": 0, "eval_candidates": 10, "test": False, "progress": False}
_TRAINING_ONLY |= {"self_training": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """What to time:"""

    parts: tuple[str, ...] = setting(
        DEFAULT_PARTS, "The tables to measure.", choices=(*DEFAULT_PARTS, "scale")
    )
    peer_python: str | None = setting(None, "A Python that has PyKEEN and PyTorch-BigGraph.")
    large_graph: str | None = setting(None, "A file of triples with about a million entities.")
    trial: bool = setting(False, "Smoke test: use a tiny graph, and do not write to the docs.")


@dataclasses.dataclass
class Context:
    """The state that the parts of speed.py share."""

    options: Options
    temp_directory: Path

    def get_datasets(self, *titles: str) -> dict[str, str]:
        """Maps each available title to its dataset. With `trial`, maps only the first, to geo."""
        datasets = {"WN18RR": "wn18rr", "FB15k-237": "fb15k237"}
        datasets["a million entities"] = self.options.large_graph
        if self.options.trial:
            return {titles[0]: "geo"}
        return {title: datasets[title] for title in titles if datasets[title]}

    def cache_graphs(self, *titles: str) -> dict[str, Path]:
        """Maps each available title to a saved graph, which loads without parsing."""
        paths = {}
        for title, dataset in self.get_datasets(*titles).items():
            paths[title] = self.temp_directory / f"{title}.zip"
            if not paths[title].exists():
                tfkge.load_graph(dataset).save(paths[title])
        return paths

    def load_graph(self, title: str) -> tfkge.Graph:
        return tfkge.Graph.load(self.cache_graphs(title)[title])

    def publish_rows(
        self, marker: str, header: Sequence[str], rows: Iterable, note: str = ""
    ) -> None:
        """Rewrites a table after each row, so that an interrupted benchmark keeps its results."""
        finished_rows = []
        for row in rows:
            finished_rows.append(row)
            if self.options.trial:
                print(marker, *row, sep=" | ", flush=True)
            else:
                text = "\n\n".join(filter(None, [format_table(header, finished_rows), note]))
                publish_table("performance.md", marker, text)


def train_embedding(graph, **settings):
    """Trains only the embedding, by default with minimal evaluation, and returns its run."""
    from tfkge.training.trainer import EMBEDDING_STAGES, train

    return train(make_plan(graph, _TRAINING_ONLY | settings), stages=EMBEDDING_STAGES)


def get_epoch_seconds(run) -> float:
    """Returns the median epoch time, sampling included. The first two compile, and are excluded."""
    return statistics.median(epoch["train_seconds"] for epoch in run.history[2:])


def train_in_subprocess(
    graph_path: Path, configs: list[dict], core_count: int | None = None
) -> list[dict]:
    """Returns the epoch `seconds`, the `rate` in queries a second and the `mrr` of each config.

    A new process compiles as a command does, and can be pinned to `core_count` cores.
    """
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))
    command = [sys.executable, __file__, graph_path, json.dumps(configs)]
    stdout = run_process("taskset", "--cpu-list", cores, *command).stdout
    return [json.loads(line) for line in stdout.splitlines()]


def time_median(function: Callable[[], object], repeats: int = 3) -> float:
    """Returns the median seconds of `repeats` calls, after one warm-up call."""
    function()
    return statistics.median(time_call(function) for _ in range(repeats))


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_ranking_rate(graph, model) -> float:
    """Returns validation queries a second, including the filter but not compilation."""
    from tfkge.evaluation.protocol import RankingTask
    from tfkge.retrieval.compiled_backend import CompiledBackend

    backend = CompiledBackend(model)
    seconds = time_median(
        lambda: RankingTask.from_split(graph, "valid").compute_ranks(backend.select_fastest())
    )
    return 2 * len(graph.valid) / seconds


def measure_matmul_rate() -> tuple[float, str]:
    """Returns NumPy's float32 FLOP/s on a large square matrix product, and a caption."""
    matrix = np.ones((2048, 2048), np.float32)
    rate = 2 * 2048**3 / min(time_call(lambda: matrix @ matrix) for _ in range(6))
    conditions = f"on a 2048 × 2048 product with {count_usable_cores()} cores"
    return rate, f"The matmul rate, NumPy's {conditions}, is {rate / 1e9:.0f} GFLOP/s."


if __name__ == "__main__":
    graph = tfkge.Graph.load(Path(sys.argv[1]))
    for config in json.loads(sys.argv[2]):
        run = train_embedding(graph, **config)
        seconds, mrr = get_epoch_seconds(run), run.metrics["valid"]["mrr"]
        print(json.dumps({"seconds": seconds, "rate": 2 * len(graph.train) / seconds, "mrr": mrr}))
