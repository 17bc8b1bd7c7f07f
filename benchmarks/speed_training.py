"""The parts of speed.py that time tfkge's training and scoring, with no peer."""

import dataclasses

from common import COLORS, save_figure
from timing import (
    UNREGULARIZED,
    Context,
    get_epoch_seconds,
    time_median,
    train_embedding,
    train_in_subprocess,
)

from tfkge.utils.limits import count_usable_cores

_MODELS = {"The default": {}, "ComplEx": {"model": "complex"}}


def benchmark_cores(context: Context) -> None:
    """Compares one core with all. WN18RR trains to convergence, to compare accuracy too."""
    converged = {"eval_every": None, "eval_candidates": 0}
    converged |= {"epochs": 3} if context.options.trial else {}

    def measure_rows():
        for title, path in context.cache_graphs("WN18RR", "FB15k-237").items():
            reports_mrr = title == "WN18RR"
            for name, model in _MODELS.items():
                config = model | (converged if reports_mrr else {"epochs": 4})
                results = [train_in_subprocess(path, [config], cores)[0] for cores in (1, None)]
                single, parallel = (result["seconds"] for result in results)
                results += (
                    train_in_subprocess(path, [config | {"workers": 8}]) if reports_mrr else []
                )
                mrr = ", ".join(f"{result['mrr']:.4f}" for result in results) if reports_mrr else ""
                yield [f"{name}, {title}", *_format_speedup(single, parallel), mrr]

    core_count = count_usable_cores()
    accuracy = f"Validation MRR: one core, {core_count} cores, 8 workers"
    header = ["Seconds an epoch", "One core", f"{core_count} cores", "Gain", accuracy]
    context.publish_rows("cores", header, measure_rows())


def benchmark_figure_1(context: Context) -> None:
    """Times an epoch on one worker, extrapolated from a sample of the training triples."""
    from matplotlib.figure import Figure

    names, graph = ("RotE", "RotH", "RotL", "Rot2L"), context.load_graph("WN18RR")
    config = UNREGULARIZED | {"negatives": 500, "loss": "bce", "epochs": 5, "workers": 1}
    figure = Figure(figsize=(6, 2.6))

    def measure_rows():
        for axes, (mode, sample_size) in zip(
            figure.subplots(1, 2), [("shared", 30_000), ("independent", 2_000)], strict=True
        ):
            sample = dataclasses.replace(
                graph, train=graph.train[:sample_size], valid=graph.valid[:0]
            )
            seconds = [
                get_epoch_seconds(train_embedding(sample, model=name, negative_mode=mode, **config))
                * (len(graph.train) / len(sample.train))
                for name in names
            ]
            axes.bar(names, seconds, color=COLORS[:4])
            axes.set_title(f"WN18RR, {mode} negatives", size=10)
            yield [mode.title(), *(f"{x:.2f}" for x in [*seconds, seconds[2] / seconds[1]])]

    context.publish_rows("figure-1", ["Seconds an epoch", *names, "RotL / RotH"], measure_rows())
    figure.axes[0].set_ylabel("Seconds an epoch")
    if not context.options.trial:
        save_figure(figure, "epoch_time.png")


def benchmark_spectral(context: Context) -> None:
    """Compares HolE's FFT scoring with its spectral form."""

    def measure_rows():
        for dim in (32, 128, 512)[: 1 if context.options.trial else None]:
            fft, spectral = (_time_scoring(name, dim) for name in ("hole", "spectral_hole"))
            yield [dim, f"{fft:.2f}", f"{spectral:.2f}", f"{fft / spectral:.1f}x"]

    context.publish_rows(
        "spectral", ["Dimensions", "FFT, µs", "Spectral, µs", "Ratio"], measure_rows()
    )


def _format_speedup(baseline_seconds: float, seconds: float) -> list[str]:
    return [f"{baseline_seconds:.3f}", f"{seconds:.3f}", f"**{baseline_seconds / seconds:.2f}x**"]


def _time_scoring(model_name: str, dim: int, batch_size: int = 4096) -> float:
    """Returns the microseconds to score one triple of a compiled batch."""
    from tfkge.backend import tf
    from tfkge.layers.registry import get_scorer_class

    score = tf.function(get_scorer_class(model_name)(1, dim).call, jit_compile=True)
    inputs = (
        tf.random.normal([batch_size, dim]),
        tf.zeros([batch_size], tf.int32),
        tf.random.normal([batch_size, 1, dim]),
    )
    return time_median(lambda: score(inputs).numpy(), repeats=7) / batch_size * 1e6


PARTS = {
    "cores": benchmark_cores,
    "figure_1": benchmark_figure_1,
    "spectral": benchmark_spectral,
}
