"""The parts of speed.py that measure end-to-end latency: whole commands, and Python calls."""

import functools
import sys
from pathlib import Path

import numpy as np
from common import ROOT, decode_triples, run_process, run_tfkge
from timing import Context, time_call, time_median

import tfkge
from tfkge.evaluation.protocol import RankingTask
from tfkge.storage.run_model import RunModel


def benchmark_features(context: Context) -> None:
    """Times each feature of the default model, on runs of four epochs."""
    columns = {}
    for title, dataset in context.get_datasets("WN18RR", "FB15k-237").items():
        run_directory = context.temp_directory / title
        flags = "--epochs=4", "--noself_training", "--notest"
        run_tfkge("train", f"--dataset={dataset}", *flags, f"--run_dir={run_directory}")
        columns[title] = dict(_time_features(run_directory, includes_slow=not columns))
        rows = [
            [
                workload,
                *(cell for column in columns.values() for cell in column.get(workload, ["", ""])),
            ]
            for workload in next(iter(columns.values()))
        ]
        header = [f"{name}, {interface}" for name in columns for interface in ("command", "Python")]
        context.publish_rows("features", ["Seconds", *header], rows)


def benchmark_generated(context: Context) -> None:
    """Times the default command on a generated graph of a million triples."""
    sizes = (1_000, 5, 5_000) if context.options.trial else (100_000, 5_000, 1_000_000)
    dataset, run_directory = _generate_graph(context, *sizes), context.temp_directory / "generated"
    flags = "--epochs=3", "--export=tflite"
    result = run_tfkge("train", f"--dataset={dataset}", *flags, f"--run_dir={run_directory}")
    epoch_seconds = sum(epoch["train_seconds"] for epoch in tfkge.load(run_directory).history)
    cells = [f"{x:.0f}" for x in (result.seconds, epoch_seconds, result.seconds - epoch_seconds)]
    header = ["Command, s", "Three epochs", "All else", "Peak memory"]
    context.publish_rows("generated", header, [[*cells, f"{result.peak_gb:.1f} GB"]])


def benchmark_scale(context: Context) -> None:
    """Times training, prediction and export on ten million entities."""
    sizes = (1_000, 5, 5_000) if context.options.trial else (10_000_000, 50, 50_000_000)
    dataset, run_directory = _generate_graph(context, *sizes), context.temp_directory / "scale"
    flags = ["--model=rote", "--negatives=50", "--epochs=1", "--eval_candidates=10000"]
    model = f"--model_path={run_directory}"
    commands = {
        "`train`": ("train", f"--dataset={dataset}", *flags, f"--run_dir={run_directory}"),
        "`predict`, one query": ("predict", model, "--head=0", "--relation=0"),
        "`export`, int8": (
            "export",
            model,
            "--quantize=int8",
            f"--output={run_directory}/int8.tflite",
        ),
    }

    def measure_rows():
        for title, arguments in commands.items():
            result = run_tfkge(*arguments)
            yield [title, f"{result.seconds:.0f}", f"{result.peak_gb:.1f} GB"]

    context.publish_rows("scale", ["Command", "Seconds", "Peak memory"], measure_rows())


def _generate_graph(context: Context, *sizes: int) -> Path:
    """Uses a subprocess, because later child processes inherit this one's peak memory."""
    path = context.temp_directory / f"generated-{sizes[0]}.tsv"
    run_process(sys.executable, ROOT / "benchmarks" / "generate_graph.py", path, *sizes)
    return path


def _time_features(run_directory: Path, includes_slow: bool):
    """Yields each workload's title, and its seconds as a command and as a call on a loaded run."""
    predictor, model_flag = tfkge.load(run_directory), f"--model_path={run_directory}"
    graph = predictor.run.graph
    triples = decode_triples(np.random.default_rng(0).permutation(graph.train), graph)
    head, relation, _ = triples[0]
    new_facts = _write_tsv(
        run_directory / "new.tsv", [(f"new {h}", r, t) for h, r, t in triples[:100]]
    )

    def time_predict(call, *flags):
        command_seconds = run_tfkge("predict", model_flag, *flags).seconds
        call_seconds = time_median(call, 1) if command_seconds < 2 else time_call(call)
        return [f"{command_seconds:.2f}", f"{call_seconds:.3g}"]

    for suffix, call, flags in [
        ("", lambda: predictor.predict(head, relation), []),
        (", explained", lambda: predictor.predict(head, relation, explain=True), ["--explain"]),
        (
            ", with 100 facts of new entities",
            lambda: predictor.with_facts(new_facts).predict(head, relation),
            [f"--new_facts={new_facts}"],
        ),
    ]:
        query_flags = f"--head={head}", f"--relation={relation}"
        yield f"One query{suffix}", time_predict(call, *query_flags, *flags)
    for suffix, query_count, options, flags in [
        (", no evidence", 2_000, {"evidence": False}, ["--noevidence"]),
        ("", 2_000, {}, []),
        (", explained", 100, {"explain": True}, ["--explain"]),
    ]:
        path = _write_tsv(
            run_directory / "queries.tsv", [(h, r, "?") for h, r, _ in triples[:query_count]]
        )
        call = functools.partial(predictor.predict_many, path, **options)
        yield f"{query_count:,} queries{suffix}", time_predict(call, f"--queries={path}", *flags)
    seconds = time_call(lambda: predictor.evaluate("valid"))
    rate = 2 * len(graph.valid) / seconds
    yield "`evaluate` on validation, with evidence", ["", f"{seconds:.3g} ({rate:,.0f} queries/s)"]
    if not includes_slow:
        return

    queries = [*((h, r, "?") for h, r, _ in triples), *(("?", r, t) for _, r, t in triples)]
    path = _write_tsv(run_directory / "queries.tsv", queries)
    seconds = _time_ranking(predictor)
    yield f"Ranking {len(queries):,} queries, no evidence", ["", f"{seconds:.3g}"]
    seconds = time_call(lambda: predictor.predict_many(path, evidence=False))
    yield "The top 10 of the same", ["", f"{seconds:.3g}"]
    yield "`audit`", [f"{run_tfkge('audit', model_flag).seconds:.0f}", ""]


def _time_ranking(predictor: tfkge.Predictor) -> float:
    """Times the embedding's filtered ranks of the training split, without baselines."""
    task = RankingTask.from_split(predictor.run.graph, "train")
    backend = RunModel(predictor.run).backend(scores=np.inf)
    return time_call(lambda: task.compute_ranks(backend))


def _write_tsv(path: Path, rows) -> Path:
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


PARTS = {"features": benchmark_features, "generated": benchmark_generated, "scale": benchmark_scale}
