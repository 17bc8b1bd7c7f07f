"""Fills the report's template. Jinja escapes every value, so a user's text stays text."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from tfkge.data.entity_features import get_present_mask
from tfkge.evaluation.results import DIRECTIONS, Evaluation
from tfkge.inference.reasons import format_name
from tfkge.report import verdict
from tfkge.report.charts import Axis, Line, build_entity_map
from tfkge.report.examples import predict_samples, select_rules
from tfkge.storage import Run
from tfkge.storage.run_directory import GRAPH, RELIABILITY, REPORT
from tfkge.storage.run_model import RunModel
from tfkge.utils import files
from tfkge.utils.settings import format_flagfile

MAX_FACTS_WITH_SAMPLES = 10_000_000  # above it, the samples take minutes and gigabytes
MAX_FACTS_WITH_NEIGHBORHOOD = 1_000_000  # above it, indexing them noticeably delays a run

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "format_as": format,
    "percent": verdict.format_percent,
    "splits": verdict.format_splits,
}
_TEMPLATES.globals |= {"format_name": format_name, "get_present_mask": get_present_mask}


class Stop(NamedTuple):
    """The epoch whose weights were kept, and why training stopped."""

    kept_epoch: int
    reason: str


def write_report(run: Run, validation: Evaluation | None, stop: Stop | None) -> None:
    """Writes `report.html`. Beyond the run's metrics and counts, nothing in it comes from test.

    Args:
        run: an evaluated run.
        validation: its evaluation on valid, if it has that split.
        stop: None if its weights were trained in another run.
    """
    graph, settings, model = run.graph, run.settings, RunModel(run, held_out=True)
    evidence = model.evidence
    if validation and len(graph.train) > MAX_FACTS_WITH_NEIGHBORHOOD:
        validation = dataclasses.replace(validation, baselines=("popularity",))
    has_samples = validation and len(graph.train) <= MAX_FACTS_WITH_SAMPLES
    reliability = run.read_json(RELIABILITY) or {"splits": [], "bins": []}
    bins = verdict.read_reliability_bins(reliability["bins"])
    page = _TEMPLATES.get_template("page.html").render(
        graph=graph,
        settings=settings,
        # Data from memory has no name.
        dataset="" if settings["dataset"] == GRAPH else Path(settings["dataset"]).name,
        verdict=[
            verdict.describe_accuracy(run.metrics, validation),
            verdict.describe_leaks(run.metrics),
            verdict.describe_calibration(bins, reliability["splits"], bool(model.calibration)),
        ],
        metrics=run.metrics,
        validation=validation,
        directions=DIRECTIONS,
        by_relation=_list_relation_metrics(validation) if validation else [],
        is_refit=run.is_refit,
        evidence=evidence,
        rules=select_rules(evidence.rules, len(graph.relations)) if evidence else [],
        assumption=(model.calibration or {}).get("assumption"),
        samples=predict_samples(model, graph) if has_samples else [],
        map=build_entity_map(model, graph),
        # The page is meant to be shared, so it contains no local directory.
        flags=format_flagfile(
            {name: _strip_directories(value) for name, value in settings.items()}
        ),
        **_build_training_charts(run.history, stop),
        bins=bins,
        counted_splits=reliability["splits"],
        reliability=Line(
            Axis.from_range(0, 1),
            Axis.from_range(0, 1, is_vertical=True),
            {row.expected: row.observed for row in bins},
        ),
    )
    files.write_text(run.path / REPORT, page)


def _build_training_charts(history: list[dict[str, Any]], stop: Stop | None) -> dict[str, Any]:
    losses = {line["epoch"]: line["loss"] for line in history}
    validations = {line["epoch"]: line["valid"] for line in history if "valid" in line}
    mrr, last = {epoch: x["mrr"] for epoch, x in validations.items()}, max(losses, default=0)
    if stop is None and losses:
        kept = max(mrr, key=mrr.__getitem__, default=last)
        stop = Stop(kept, f"The weights are from epoch {kept} of {last}.")
    return {
        "stop": stop,
        "loss": Line.from_epochs(losses, last) if losses else None,
        "mrr": Line.from_epochs(mrr, last) if mrr else None,
        "last_validation": next(reversed(validations.values()), None),
    }


def _list_relation_metrics(validation: Evaluation) -> list[tuple[int, dict[str, Any]]]:
    by_label = validation.as_dict()["per_relation"]
    rows = [(validation.relations.id(label), metrics) for label, metrics in by_label.items()]
    return sorted(rows, key=lambda row: -row[1]["queries"])


def _strip_directories(value: object) -> object:
    if isinstance(value, list):
        return [_strip_directories(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
