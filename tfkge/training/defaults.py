"""Chooses the settings that the user left unset, from the model and the graph's shape."""

import dataclasses
import math
from typing import Any

import numpy as np

from tfkge.data import Graph
from tfkge.layers.base import DEFAULT_HYPERPARAMETERS
from tfkge.layers.graph_shape import GraphShape
from tfkge.layers.registry import get_scorer_class
from tfkge.optimizers import OPTIMIZERS
from tfkge.storage import Run
from tfkge.training import warm_start
from tfkge.training.config import TrainingConfig
from tfkge.training.distribute.cluster import has_gpu
from tfkge.utils.errors import Parameter, ParameterError

DEFAULT_MODEL = "affe"

_COMMON_DEFAULTS: dict[str, Any] = DEFAULT_HYPERPARAMETERS | {
    "bias": True,
    "init_scale": 1e-3,
    "optimizer": "adagrad",
    "negatives": 128,
    "filter_negatives": False,
    "implied": 0,
    "averaging": 0.95,
    "patience": 4,
}

_QUERY_BUDGET = 3e7  # a few minutes on two cores
_SELF_TRAINING_QUERY_BUDGET = 1e7  # pseudo-labels make it converge sooner
_VALIDATION_INTERVAL_STEPS = (500, 2000)  # every four epochs, clipped to this range
_LARGE_VALIDATION_FACTS = 10_000  # the MRR of so many has little noise, so a plateau shows sooner
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 500, 4000  # one fits the cache; one fills an accelerator
_MAX_FACTS_FOR_RULES = 20_000_000  # mining rules takes about 4 GB for so many
# A smaller graph's run stays within seconds, and a larger one's within a few minutes.
_SELF_TRAINING_FACT_RANGE = range(20_000, 200_001)
_FEATURE_FACT_RANGE = range(1_000, 200_001)


def resolve_config(overrides: TrainingConfig, graph: Graph, in_cluster: bool) -> TrainingConfig:
    """Merges the user's settings, the model's defaults and the graph's, in that priority."""
    model, fact_count = overrides.model or DEFAULT_MODEL, len(graph.train)
    layer = get_scorer_class(model)
    largest_count = int(np.bincount(graph.train[:, 1]).max(initial=0))
    shape = GraphShape(len(graph.entities), len(graph.relations), fact_count, largest_count)
    can_mine_rules, is_default = fact_count <= _MAX_FACTS_FOR_RULES, model == DEFAULT_MODEL
    if in_cluster and overrides.self_training:
        raise ParameterError(
            "Self-training runs on one machine. In a cluster, add {self_training=false}."
        )
    is_undecided = overrides.self_training is None and overrides.evidence is not False
    # Features reach a model through its re-ranker, and its embedding through pseudo-labels.
    is_default |= bool(graph.features)
    fact_range = _FEATURE_FACT_RANGE if graph.features else _SELF_TRAINING_FACT_RANGE
    if is_undecided and is_default and fact_count in fact_range and not in_cluster:
        overrides = dataclasses.replace(overrides, self_training=True)

    defaults = _COMMON_DEFAULTS | _choose_schedule(overrides, graph)
    defaults |= layer.defaults_for(shape, overrides.dim)
    has_held_out_facts = bool(len(graph.valid) or len(graph.test))
    defaults |= {
        "evidence": is_default and can_mine_rules,
        "implied": defaults["implied"] * can_mine_rules,
        "refit": graph.drawn,
    }
    if overrides.optimizer not in (None, "adagrad"):  # a model's own default rate is for Adagrad
        defaults["learning_rate"] = OPTIMIZERS[overrides.optimizer].default_learning_rate
    if overrides.self_training:  # its shorter run must still fit a sparse graph's facts
        defaults["learning_rate"] = round(defaults["learning_rate"] * shape.between(1.5, 1), 6)
        defaults["averaging"] = shape.between(0.8, defaults["averaging"])
    # Where a query has many answers, true and false ones are harder to separate.
    is_adversarial = (overrides.loss or defaults["loss"]) == "self_adversarial"
    negative_weight = defaults.get("negative_weight", shape.between(1, 8))
    defaults["negative_weight"] = negative_weight if is_adversarial else 0

    # A warm start keeps its source's architecture.
    options = {} if overrides.warm_start else defaults.get("model_options", {})
    options = options | overrides.options()
    layer.check_options(options)
    settings = defaults | overrides.as_dict() | {"model": model, "model_options": options}
    config = TrainingConfig.take(settings | {"refit": settings["refit"] and has_held_out_facts})
    if not config.evidence and not config.direct_links:
        raise ParameterError("{direct_links=false} is about evidence, so it needs {evidence=true}.")
    if config.text_encoder and not (graph.features and config.evidence):
        raise ParameterError("{text_encoder} needs {entity_features} and {evidence=true}.")
    if not config.warm_start and (config.add_facts is not None or not config.epochs):
        setting = Parameter("add_facts") if config.epochs else Parameter("epochs", 0)
        raise ParameterError("{} needs {warm_start}.", setting)
    return config


def _choose_schedule(overrides: TrainingConfig, graph: Graph) -> dict[str, Any]:
    """Small graphs get small batches and many epochs, as learning takes thousands of steps."""
    query_count, max_batch_size = 2 * len(graph.train), _CPU_BATCH_SIZE
    if has_gpu():
        max_batch_size = max(_CPU_BATCH_SIZE, min(_GPU_BATCH_SIZE, query_count // 128))
    batch_size = overrides.batch_size or min(max_batch_size, max(16, query_count // 16))
    budget = _SELF_TRAINING_QUERY_BUDGET if overrides.self_training else _QUERY_BUDGET
    epochs = min(500, max(10, round(budget / query_count)))
    if overrides.warm_start:
        epochs = warm_start.choose_epochs(graph, Run.open(overrides.warm_start))
    epochs = epochs if overrides.epochs is None else overrides.epochs
    low, high = (math.ceil(x * batch_size / query_count) for x in _VALIDATION_INTERVAL_STEPS)
    max_interval = max(1, math.ceil(epochs / (4 if overrides.warm_start else 8)))
    eval_every = min(max(2, low, min(4, high)), max_interval)
    schedule = {"batch_size": batch_size, "epochs": epochs, "eval_every": eval_every}
    schedule |= {"patience": 2} if len(graph.valid) >= _LARGE_VALIDATION_FACTS else {}
    # Without validation, an explicit number of epochs is run in full.
    return schedule | ({"patience": 0} if overrides.epochs and not len(graph.valid) else {})
