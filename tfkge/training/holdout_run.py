"""Hold-out runs: the run's own configuration on its training facts, with some of them held out.

One chooses the number of epochs for a graph that has no validation split. A shorter one fits the
re-ranker that generates the pseudo-labels of self-training, and gives the cold-start head its data.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from tfkge.data import Graph, SplitOptions
from tfkge.data.splitting import compute_mirror_groups, draw_validation_split, find_leaked_triples
from tfkge.reranking.config import MIN_VALIDATION_FACTS
from tfkge.training.plan import Plan, make_nested_plan

_SHORT_RUN_QUERIES, _MIN_EPOCHS = 4e6, 6
_MAX_VALIDATION_FACTS = 1500  # the other held-out facts only fit the re-ranker
_COLD_FACTS, _COLD_FRACTION_RANGE, _MAX_COLD_DEGREE_RATIO = 2000, (0.02, 0.05), 4
_MIN_COLD_FACTS, _MAX_SMALL_COLD_FRACTION = 150, 0.2  # a small graph needs a larger share


def needs_validation_run(plan: Plan) -> bool:
    """Returns whether the plan has a use for a validation split and lacks one."""
    config = plan.config
    has_use = bool(config.eval_every and (config.patience or config.evidence))
    # A teacher or a source run has learnt the facts that would be held out.
    would_leak = config.teacher or config.warm_start
    return has_use and not (len(plan.graph.valid) or would_leak or plan.run.is_from_version_1)


def plan_validation_run(plan: Plan) -> Plan | None:
    """Plans a full run in the subdirectory `pilot`. Returns None if no fact can be held out."""
    graph = _split_training_facts(plan.graph)
    if not len(graph.valid):
        return None
    return _plan_holdout_run(plan, graph, refit=False, run_dir=plan.run.path / "pilot")


def plan_short_run(plan: Plan, refit: bool = True) -> Plan | None:
    """Plans a short, temporary run. Returns None if too few facts can be held out."""
    graph, config = _split_training_facts(plan.graph), plan.config
    if len(graph.valid) < MIN_VALIDATION_FACTS:
        return None
    # Validation during training needs only some. A mirror group stays in one split.
    groups = compute_mirror_groups(graph.all_triples(), graph.split_options)[len(graph.train) :]
    order = np.random.default_rng(0).permutation(len(graph.all_triples()))[groups]
    is_test = order > np.sort(order)[:_MAX_VALIDATION_FACTS][-1]
    graph = graph.regrouped(np.append(2 * _select_cold_facts(graph), 1 + is_test))
    epochs = max(_MIN_EPOCHS, math.ceil(_SHORT_RUN_QUERIES / (2 * len(graph.train))))
    settings = {"evidence": True, "self_training": False, "refit": refit}
    # Several workers converge more slowly, which so short a run does not make up for.
    workers = 1 if epochs > _MIN_EPOCHS else plan.options.workers
    epochs = epochs if config.warm_start else min(config.epochs, epochs)
    return _plan_holdout_run(plan, graph, **settings, epochs=epochs, workers=workers)


def _select_cold_facts(graph: Graph) -> np.ndarray:
    """Marks all training facts of a few entities that have features, to teach cold start.

    Validation facts of entities that are already absent from training count towards the budget.
    """
    if not graph.features:
        return np.zeros(len(graph.train), bool)
    degrees = np.bincount(graph.train[:, ::2].ravel(), minlength=len(graph.entities))
    is_eligible = graph.features.get_present_mask() & (degrees > 0)
    is_eligible &= degrees <= _MAX_COLD_DEGREE_RATIO * degrees[degrees > 0].mean()  # no hub
    entities = np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))
    budget = np.clip(_COLD_FACTS, *np.multiply(_COLD_FRACTION_RANGE, len(graph.train)))
    budget = max(budget, min(_MIN_COLD_FACTS, _MAX_SMALL_COLD_FRACTION * len(graph.train)))
    budget -= (degrees[graph.valid[:, ::2]] == 0).any(1).sum()
    entities = entities[np.cumsum(degrees[entities]) <= budget]
    is_held_out_relation = np.isin(graph.train[:, 1], graph.valid[:, 1])
    return np.isin(graph.train[:, ::2], entities).any(1) & is_held_out_relation


def _split_training_facts(graph: Graph) -> Graph:
    """Draws a validation split that poses the same task as the graph's own."""
    options = graph.split_options or SplitOptions()
    # Where the dataset's own validation has mirrors in training, predicting those is the task.
    if not graph.drawn and find_leaked_triples(graph, "valid").sum() > len(graph.valid) / 10:
        options = dataclasses.replace(options, split_by="triple")
    split = draw_validation_split(dataclasses.replace(graph, split_options=options))
    return dataclasses.replace(split, split_options=options, chronological=graph.chronological)


def _plan_holdout_run(plan: Plan, graph: Graph, **overrides: Any) -> Plan:
    settings = plan.config.as_dict() | {"self_training": bool(plan.config.self_training)}
    settings |= {"teacher": (), "warm_start": None, "add_facts": None}
    return make_nested_plan(graph, plan.options, settings | overrides)
