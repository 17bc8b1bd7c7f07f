"""Generates the tables and the plot of docs/results.md."""

from collections.abc import Mapping
from typing import Any

import published
from common import COLORS, format_table, publish_table, save_figure
from matplotlib.figure import Figure

import tfkge
from tfkge.evaluation.graph_statistics import relation_statistics

PAGE = "results.md"
GRAPHS = {"wn18rr": "WN18RR", "fb15k237": "FB15k-237"}
AFFE_GRAPHS = GRAPHS | {"codex_s": "CoDEx-S"}
ROTATION_MODELS = {"rote": "RotE", "roth": "RotH", "rotl": "RotL", "rot2l": "Rot2L"}
TABLE_2_PRESETS = (
    *("rot2l", "rotl", "roth", "atth", "refh", "murp", "rote", "refe", "atte", "mure"),
    *("rotate", "tucker", "complex", "hole", "distmult", "transe"),
)
ABLATION_PRESETS = ("rot2l_nomid", "rot2l_nodis", "rotl_nodis")
PROTOCOL_PRESETS = ("rot2l_paper", "rotl_paper")
DIMS, CURVE_DIM = (8, 16, 32, 64), 32

Row = Mapping[str, Any]  # a row of `compare_models`, with the first seed's `run`
Results = Mapping[tuple[str, str], Row]  # keyed by (graph, preset)


def publish_results(results: Results) -> None:
    presets = {
        "table-2": TABLE_2_PRESETS,
        "protocol": PROTOCOL_PRESETS,
        "table-4": ABLATION_PRESETS,
    }
    for marker, names in presets.items():
        tables = (format_paper_comparison(results, graph, names) for graph in GRAPHS)
        publish_table(PAGE, marker, "\n\n".join(tables))
    publish_table(PAGE, "relations", format_relation_table(results))
    publish_table(PAGE, "parameters", format_parameter_table(results))
    publish_table(PAGE, "affe", format_affe_table(results))
    plot_figure_3(results)


def format_paper_comparison(results: Results, graph: str, names: tuple[str, ...]) -> str:
    rows = []
    for name in names:
        row, paper = results[graph, name], published.RESULTS.get(name.removesuffix("_paper"))
        cited = [f"{x:.3f}" for x in paper[[*GRAPHS].index(graph)]] if paper else [""] * 3
        gap = f"{round(row['mrr'], 3) - float(cited[0]):+z.3f}" if paper else ""
        mrr, hits_10, hits_1, seconds = _format_metrics(row)
        rows.append([f"`{name}`", mrr, cited[0], gap, hits_10, cited[1], hits_1, cited[2], seconds])
    header = ["MRR", "Paper", "Gap", "Hits@10", "Paper", "Hits@1", "Paper", "CPU seconds"]
    return format_table([GRAPHS[graph], *header], rows)


def format_affe_table(results: Results) -> str:
    rows = [
        [
            title,
            *_format_metrics(results[graph, "affe"]),
            f"{results[graph, 'affe']['parameters']:,}",
        ]
        for graph, title in AFFE_GRAPHS.items()
    ]
    return format_table(
        ["`affe.cfg`", "MRR", "Hits@10", "Hits@1", "CPU seconds", "Parameters"], rows
    )


def format_relation_table(results: Results) -> str:
    runs = [results["wn18rr", name]["run"] for name in ROTATION_MODELS]
    hits = [tfkge.load(run.path).evaluate("test").as_dict()["per_relation"] for run in runs]
    statistics = {row["relation"]: row for row in relation_statistics(runs[0].graph)}
    rows = []
    for label, paper in published.RELATIONS.items():
        measured = [statistics[label]["hierarchy"], statistics[label]["curvature"]]
        measured += [by_relation[label]["hits@10"] for by_relation in hits]
        cells = (f"{a:.2f} ({b:.2f})" for a, b in zip(measured, paper, strict=True))
        rows.append([label.replace("_", " ").strip(), hits[0][label]["queries"], *cells])
    return format_table(
        ["Relation", "Queries", "Hierarchy", "Curvature", *ROTATION_MODELS.values()], rows
    )


def format_parameter_table(results: Results) -> str:
    rows = []
    for name, title in ROTATION_MODELS.items():
        rows.append([title])
        for graph in GRAPHS:
            model = results[graph, name]["run"].build_model()
            paper = published.PARAMETERS[name](model.scorer.num_relations, model.dim)
            counts = model.scorer.count_params(), paper, model.count_params()
            rows[-1] += [f"{count:,}" for count in counts]
    columns = [f"{g}, {x}" for g in GRAPHS.values() for x in ("relations", "formula", "total")]
    return format_table(["Model", *columns], rows)


def plot_figure_3(results: Results) -> None:
    figure = Figure(figsize=(10, 3.6))
    by_dim, by_epoch = figure.subplots(1, 2)
    for (name, title), color in zip(ROTATION_MODELS.items(), COLORS, strict=False):
        rows = {dim: results["wn18rr", f"{name}-dim{dim}"] for dim in DIMS}
        by_dim.plot(DIMS, [rows[dim]["hits@10"] for dim in DIMS], "o-", color=color, label=title)
        validations = [entry for entry in rows[CURVE_DIM]["run"].history if "valid" in entry]
        curve = [entry["valid"]["hits@10"] for entry in validations]
        by_epoch.plot([entry["epoch"] for entry in validations], curve, ".-", color=color)
    by_dim.set_xscale("log", base=2)
    by_dim.set_xticks(DIMS, DIMS)
    by_dim.set(xlabel="Dimensions", ylabel="Test Hits@10", title="(a) WN18RR, by dimension")
    by_epoch.set(xlabel="Epoch", ylabel="Validation Hits@10")
    by_epoch.set_title(f"(b) {CURVE_DIM} dimensions, by epoch")
    by_dim.legend(frameon=False)
    save_figure(figure, "dimensions.png")


def _format_metrics(row: Row) -> list[str]:
    mrr = f"{row['mrr']:.3f}" + (f" ± {row['mrr_std']:.3f}" if row["seeds"] > 1 else "")
    return [mrr, f"{row['hits@10']:.3f}", f"{row['hits@1']:.3f}", f"{row['cpu_seconds']:.0f}"]
