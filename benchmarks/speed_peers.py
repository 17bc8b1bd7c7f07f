"""The parts of speed.py that compare tfkge with PyTorch-BigGraph and PyKEEN."""

import json

import numpy as np
from common import COLORS, ROOT, run_process, save_figure
from timing import (
    UNREGULARIZED,
    Context,
    measure_matmul_rate,
    measure_ranking_rate,
    train_embedding,
    train_in_subprocess,
)

from tfkge.utils.limits import count_usable_cores

_HEADER = ["Work", "tfkge, queries/s", "Peer", "Its queries/s", "Ratio", "Share of matmul rate"]
_NEGATIVE_COUNTS = (50, 500)
# Without these glibc settings, PyKEEN spends most of its ranking time in page faults.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}


def benchmark_training(context: Context) -> None:
    (matmul_rate, note), results = measure_matmul_rate(), []

    def measure_rows():
        for title, path in context.cache_graphs(
            "WN18RR", "FB15k-237", "a million entities"
        ).items():
            graph = context.load_graph(title)
            epochs, peer_epochs = (12, 3) if len(graph.train) < 200_000 else (4, 2)
            config = UNREGULARIZED | {"model": "complex", "epochs": epochs}
            peer_rates = _run_peer(
                context,
                "biggraph",
                graph,
                negatives=_NEGATIVE_COUNTS,
                epochs=peer_epochs,
                workers=count_usable_cores(),
            )
            # The last run keeps ComplEx's default N3 regulariser, which the peer runs without.
            counts = [*_NEGATIVE_COUNTS, _NEGATIVE_COUNTS[0]]
            configs = [config | {"negatives": count} for count in counts]
            del configs[-1]["regularization"]
            for name, negative_count, run, peer_rate in zip(
                ["ComplEx", "ComplEx", "ComplEx with N3"],
                counts,
                train_in_subprocess(path, configs),
                [*peer_rates, peer_rates[0]],
                strict=True,
            ):
                utilization = run["rate"] * 3 * 2 * 32 * negative_count / matmul_rate
                workload = f"{name}, {negative_count} shared, {title}"
                results.append([workload, "PyTorch-BigGraph", run["rate"], peer_rate, utilization])
                yield _format_row(*results[-1])

    context.publish_rows("training", _HEADER, measure_rows(), note)
    if not context.options.trial:
        _plot_rates(results)


def benchmark_ranking(context: Context) -> None:
    graph = context.load_graph("WN18RR")
    peer_rates = _run_peer(context, "pykeen", graph)
    matmul_rate, note = measure_matmul_rate()

    def measure_rows():
        for name, peer in [("RotE", "MuRE"), ("RotL", "MuRE"), ("ComplEx", "ComplEx")]:
            rate = measure_ranking_rate(
                graph, train_embedding(graph, model=name, epochs=4, workers=1).build_model()
            )
            utilization = rate * 2 * 32 * len(graph.entities) / matmul_rate
            yield _format_row(name, f"PyKEEN {peer}", rate, peer_rates[peer.lower()], utilization)

    context.publish_rows("ranking", _HEADER, measure_rows(), note)


def _run_peer(context, peer, graph, **arguments):
    """Runs benchmarks/peer_`peer`.py on `graph` in the peers' environment, and returns its JSON."""
    data_path = context.temp_directory / "graph.npz"
    splits = {"train": graph.train, "valid": graph.valid, "test": graph.test}
    np.savez(data_path, sizes=[len(graph.entities), len(graph.relations)], **splits)
    request = json.dumps({"data_path": str(data_path)} | arguments)
    env = _KEEP_FREED_MEMORY if peer == "pykeen" else {}
    script = ROOT / "benchmarks" / f"peer_{peer}.py"
    stdout = run_process(context.options.peer_python, script, request, env=env).stdout
    return json.loads(stdout.splitlines()[-1])


def _format_row(workload, peer, rate, peer_rate, utilization):
    ratio = f"**{rate / peer_rate:.1f}x**"
    return [workload, f"{rate:,.0f}", peer, f"{peer_rate:,.0f}", ratio, f"{utilization:.0%}"]


def _plot_rates(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.5 * len(results) + 0.6))
    axes, positions = figure.subplots(), -np.arange(len(results))
    workloads, peers, rates, peer_rates, _ = zip(*results, strict=True)
    bars = axes.barh(positions + 0.2, np.divide(rates, 1e6), 0.38, color=COLORS[0])
    labels = [f"tfkge, {ratio:.1f}x" for ratio in np.divide(rates, peer_rates)]
    axes.bar_label(bars, labels, padding=3, size=8)
    peer_bars = axes.barh(positions - 0.2, np.divide(peer_rates, 1e6), 0.38, color="#bbbbbb")
    axes.bar_label(peer_bars, peers, padding=3, size=8)
    axes.set(yticks=positions, yticklabels=workloads, xlabel="Million training queries a second")
    save_figure(figure, "speed.png")


PARTS = {"training": benchmark_training, "ranking": benchmark_ranking}
