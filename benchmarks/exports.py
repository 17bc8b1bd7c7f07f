"""Measures TFLite exports of trained runs and of a large random model, for docs/export.md.

python benchmarks/exports.py --model_paths=runs/wn18rr,runs/fb15k237

Peak memory is read from /proc, so this needs Linux.
"""

import dataclasses
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import format_table, publish_table, run_process, run_tfkge

import tfkge
from tfkge import cli
from tfkge.data import Graph, Vocabulary
from tfkge.exporting import QUANTIZATIONS, open_export
from tfkge.serving.protocol import MAX_NEW_FACTS, NO_ID, TAILS
from tfkge.storage import Run
from tfkge.utils.settings import Settings, setting

EXPORTS = [*((quantize, False) for quantize in QUANTIZATIONS), ("int8", True)]
QUERY_COUNT, HUB_COUNT, NEW_FACT_COUNT = 300, 10, 5

# PyKEEN has no AffE. MuRE is its nearest model, and its speed does not depend on training.
PYKEEN_SCRIPT = """
import statistics, sys, time, torch
from pykeen.models import MuRE
from pykeen.predict import predict_target
from pykeen.triples import KGInfo

torch.set_num_threads(1)
entities, relations, dim = map(int, sys.argv[1:])
graph = KGInfo(entities, relations, create_inverse_triples=False)
model = MuRE(triples_factory=graph, embedding_dim=dim, random_seed=0)
seconds = []
for head in range(100):
    start = time.perf_counter()
    predict_target(model, head=head, relation=0).df.head(10)
    seconds.append(time.perf_counter() - start)
print(statistics.median(seconds))
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """What to measure:"""

    model_paths: tuple[str, ...] = setting((), "Finished runs with evidence.")
    split: str = setting("test", "The split on which MRR is measured.", choices=("valid", "test"))
    old_runtime: str | None = setting(None, "A Python that has tflite-runtime 2.14, to time too.")
    peer_python: str | None = setting(None, "A Python that has PyKEEN, to time beside the export.")
    entities: int = setting(1_000_000, "The random model's entity count; 0 skips it.", minimum=0)
    large_quantize: tuple[str, ...] = setting(
        ("none", "int8"), "The random model's quantisations.", choices=QUANTIZATIONS
    )


def main(argv: Sequence[str]) -> None:
    options = Options.take(cli.parse(argv, __doc__, Options))
    predictors = [tfkge.load(path) for path in options.model_paths]
    with tempfile.TemporaryDirectory() as temp_directory:
        if predictors:
            tables = [measure_run(x, options, Path(temp_directory)) for x in predictors]
            publish_table("export.md", "exports", "\n\n".join(tables))
        if options.entities:
            publish_table("export.md", "large", measure_large(options, Path(temp_directory)))


def measure_run(predictor: tfkge.Predictor, options: Options, temp_directory: Path) -> str:
    run, result = predictor.run, predictor.evaluate(options.split)
    architecture = run.architecture()
    path, calls_path = temp_directory / "model.tflite", temp_directory / "calls.json"
    trained_mrr = {True: result.metrics["mrr"], False: (result.embedding or result.metrics)["mrr"]}
    pythons, rows = [sys.executable, *filter(None, [options.old_runtime])], []
    for quantize, facts in EXPORTS:
        report = predictor.export(path, quantize=quantize, include_facts=facts)
        exported = tfkge.load(path)  # its ids can differ from the run's
        calls = build_calls(run.graph.reindexed(exported.entities, exported.relations))
        calls_path.write_text(json.dumps(calls))
        script = Path(__file__).with_name("lite_latency.py")
        latencies = [
            json.loads(run_process(python, script, path, calls_path).stdout) for python in pythons
        ]
        milliseconds = {
            x: " / ".join(f"{latency[x] * 1e3:.2f}" for latency in latencies) for x in latencies[0]
        }
        cold_seconds = time_cold_start(path, run.graph)
        if facts or run.is_refit:
            predictor.export(path, quantize=quantize, include_facts=facts, held_out=True)
        mrr = tfkge.load(path).evaluate(dataset=run.path, split=options.split).metrics["mrr"]
        row = {
            "Export": quantize + ", with facts" * facts,
            "File": f"{report.bytes / 1e6:.2f} MB",
            "MRR": f"{mrr:.4f}",
            "MRR lost": f"{trained_mrr[facts] - mrr:z.4f}",
        }
        rows.append(row | milliseconds | {"Cold `predict`": f"{cold_seconds:.2f} s"})
        print(*rows[-1].values(), sep=" | ", file=sys.stderr, flush=True)
    caption = f"**{Path(run.settings['dataset']).stem}**: {format_architecture(architecture)}."
    if options.peer_python:
        sizes = [architecture[key] for key in ("num_entities", "num_relations", "dim")]
        peer_seconds = float(run_process(options.peer_python, "-c", PYKEEN_SCRIPT, *sizes).stdout)
        caption += (
            f" PyKEEN's `predict_target` takes {peer_seconds * 1e3:.1f} ms with MuRE of this size."
        )
    return format_captioned_table(caption, rows)


def build_calls(graph: Graph) -> dict[str, tuple[str, list[dict[str, Any]]]]:
    """Maps each latency column to a signature and the inputs of its calls."""
    rng = np.random.default_rng(0)

    def build_top_k_inputs(entity: int, relation: int, direction: int) -> dict[str, Any]:
        query = {"entities": [entity], "relations": [relation], "directions": [direction]}
        return query | {"k": 10, "exclude": [[NO_ID]]}

    def build_suggest_inputs(facts: list[list[int]]) -> dict[str, Any]:
        rows = [[relation, TAILS, tail] for _, relation, tail in facts]
        return {
            "entities": [NO_ID],
            "relations": [rows[0][0]],
            "directions": [TAILS],
            "new_facts": rows + [[NO_ID] * 3] * (MAX_NEW_FACTS - len(rows)),
            "ranks": [*range(10)],
            "include_known": [0],
        }

    def build_queries(facts: np.ndarray) -> np.ndarray:
        ends = [np.c_[facts[:, 2 * x], facts[:, 1], np.full(len(facts), x)] for x in (0, 1)]
        return np.concatenate(ends)

    test_queries, train_queries = build_queries(graph.test), build_queries(graph.train)
    hub_queries = train_queries[
        np.isin(train_queries[:, 0], np.bincount(train_queries[:, 0]).argsort()[-HUB_COUNT:])
    ]
    fact_sets = rng.choice(graph.train, (QUERY_COUNT, NEW_FACT_COUNT)).tolist()
    return {
        "Top 10, ms": (
            "top_k",
            [build_top_k_inputs(*x) for x in rng.choice(test_queries, QUERY_COUNT).tolist()],
        ),
        "Of a hub, ms": (
            "top_k",
            [build_top_k_inputs(*x) for x in rng.choice(hub_queries, QUERY_COUNT).tolist()],
        ),
        "Of a new entity, ms": ("suggest", [build_suggest_inputs(facts) for facts in fact_sets]),
    }


def measure_large(options: Options, temp_directory: Path) -> str:
    architecture = {"model": "affe", "num_entities": options.entities}
    architecture |= {"num_relations": 11, "dim": 32}
    call_in_subprocess(write_random_run, temp_directory / "large", architecture)
    rows = []
    for quantize in options.large_quantize:
        path = temp_directory / "large.tflite"
        seconds, export_bytes = call_in_subprocess(
            time_export, temp_directory / "large", path, quantize
        )
        latency, inference_bytes = call_in_subprocess(time_top_k, path, 30)
        rows.append(
            {
                "`--quantize`": quantize,
                "File": f"{path.stat().st_size / 1e6:,.1f} MB",
                "Top 10, one thread": f"{latency * 1e3:.1f} ms",
                "Peak memory answering": f"{inference_bytes / 1e9:.2f} GB",
                "Export time": f"{seconds:.0f} s",
                "Peak memory exporting": f"{export_bytes / 1e9:.2f} GB",
            }
        )
    return format_captioned_table(
        f"{format_architecture(architecture)}, with random weights and no facts.", rows
    )


def write_random_run(run_directory: Path, architecture: dict[str, Any]) -> None:
    from tfkge.models.link_model import LinkModel

    entities, relations = architecture["num_entities"], architecture["num_relations"]
    graph = Graph(
        Vocabulary([f"Q{number}" for number in range(entities)]),
        Vocabulary([f"P{number}" for number in range(relations)], "relation"),
        np.random.default_rng(0).integers([entities, relations, entities], size=(1000, 3)),
    )
    run = Run(run_directory)
    run.record({}, graph)
    run.save_weights(LinkModel(**architecture, init_scale=0.1))
    run.finish({})


def time_export(run_directory: Path, path: Path, quantize: str) -> float:
    start = time.perf_counter()
    tfkge.load(run_directory).export(path, quantize=quantize)
    return time.perf_counter() - start


def time_top_k(path: Path, query_count: int) -> float:
    export = open_export(path)

    def run_query(entity: int) -> None:
        export.call("top_k", entities=[entity], relations=[0], directions=[0], k=10, exclude=[[-1]])

    return time_median(run_query, query_count)


def time_cold_start(path: Path, graph: Graph) -> float:
    flags = [f"--head={graph.entities.labels[0]}", f"--relation={graph.relations.labels[0]}"]
    return time_median(lambda _: run_tfkge("predict", f"--model_path={path}", *flags), 3)


def time_median(function: Callable[[int], Any], repeats: int) -> float:
    seconds = []
    for number in range(repeats):
        start = time.perf_counter()
        function(number)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """Calls `function` in a new process. Returns its result and the peak memory in bytes."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments), pool.apply(read_peak_bytes)


def read_peak_bytes() -> int:
    """Reads VmHWM, because a process inherits `ru_maxrss` from its parent."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def format_architecture(architecture: dict[str, Any]) -> str:
    return "`{model}`, {num_entities:,} entities, {dim} dimensions".format(**architecture)


def format_captioned_table(caption: str, rows: list[dict[str, str]]) -> str:
    return f"{caption}\n\n" + format_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    cli.run(main)
