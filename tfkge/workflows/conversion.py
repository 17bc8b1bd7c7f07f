"""Creates a run from weights that were trained elsewhere: converted ones, or a user's own."""

import os
from typing import TYPE_CHECKING

from tfkge.data import Graph
from tfkge.report import write_report
from tfkge.storage import Run
from tfkge.storage.run_directory import CALIBRATION, EVIDENCE, FEATURE_FILES, HISTORY, REFIT_WEIGHTS
from tfkge.storage.run_model import RunModel
from tfkge.training.config import TrainingConfig
from tfkge.training.plan import make_plan
from tfkge.utils.errors import UserError

if TYPE_CHECKING:
    from tfkge.models.link_model import LinkModel


def convert_run(run: Run, to: str, run_dir: str | os.PathLike | None) -> Run:
    """Converts to an equivalent model, with the same splits, history and calibration."""
    if run_dir is not None:
        Run(run_dir).check_directory_empty()

    from tfkge.models.equivalence import convert

    model, converted = convert(run.build_model(held_out=True), to.lower()), Run()
    converted.record(run.settings | {"model": to.lower(), "dim": model.dim}, run.graph)
    converted.save_weights(model)
    if run.is_refit:
        converted.save_weights(convert(run.build_model(), to.lower()), REFIT_WEIGHTS)
    run.copy_files(converted, HISTORY, *FEATURE_FILES)
    # The re-ranker reads the angles between vectors, which have changed.
    needs_fitting = run.settings.get("evidence") and len(run.graph.valid)
    _finish_run(converted, "test" in run.metrics, None if needs_fitting else run)
    return converted if run_dir is None else converted.copy_to(run_dir)


def import_model(model: "LinkModel", graph: Graph, evidence: bool, test: bool) -> Run:
    """Stores a copy of the model's weights as a temporary, finished run on `graph`."""
    from tfkge.models.link_model import LinkModel

    if not isinstance(model, LinkModel) or not isinstance(graph, Graph):
        raise UserError(
            f"from_keras takes a LinkModel and a Graph, not {type(model).__name__} and "
            f"{type(graph).__name__}. Pass the graph that gave the model its ids."
        )
    sizes = len(graph.entities), len(graph.relations)
    if (model.num_entities, model.num_relations) != sizes:
        raise UserError(
            f"The model has {model.num_entities:,} entities and {model.num_relations:,} relations, "
            f"and the graph {sizes[0]:,} and {sizes[1]:,}. Pass the graph that it was trained on."
        )
    if model.is_refit and len(graph.valid) + len(graph.test):
        raise UserError(
            "This model was refitted on its validation and test facts, so they can neither measure "
            "nor calibrate it. Start from tfkge.load(run_dir, held_out=True).model."
        )
    model.materialize_entities()
    architecture = model.architecture
    settings = {name: architecture[name] for name in ("model", "dim", "bias")}
    settings |= {"model_options": architecture["options"], "evidence": evidence, "test": test}
    settings |= {"self_training": False, "refit": False}
    plan = make_plan(graph, settings)
    plan.record(plan.run)
    plan.run.save_weights(model)
    _finish_run(plan.run, test, None)
    return plan.run


def _finish_run(run: Run, test: bool, calibrated: Run | None) -> None:
    """Calibrates, or copies from a `calibrated` run, then evaluates and writes the report."""
    from tfkge.training.feature_training import train_features
    from tfkge.training.post_training import evaluate_splits, fit_reranker_and_calibration

    config, validation = TrainingConfig.take(run.settings), None
    if calibrated:
        calibrated.copy_files(run, CALIBRATION, EVIDENCE)
        RunModel(run).save_program()
    else:
        if run.graph.features and config.evidence:
            train_features(run, config)
        validation = fit_reranker_and_calibration(run, config)
    write_report(run, evaluate_splits(run, config, test, validation), None)
