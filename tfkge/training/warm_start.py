"""Starts a run on a changed graph from the weights of a source run, matched by label."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import isin_rows
from tfkge.data.graph import NEGATIVES, SPLITS, merge_vocabularies
from tfkge.data.notices import Notices
from tfkge.data.splitting import compute_mirror_groups
from tfkge.inference.new_facts import fold_in_entities
from tfkge.storage import Run, arrays
from tfkge.storage.run_directory import CHECKPOINT, WEIGHTS
from tfkge.storage.run_model import RunModel
from tfkge.training.config import TrainingConfig
from tfkge.utils.errors import Message, Parameter, ParameterError

if TYPE_CHECKING:
    from tfkge.models.link_model import LinkModel
    from tfkge.training.distribute.runner import ReplicaState

_log = logging.getLogger(__name__)

_ARCHITECTURE = ("model", "dim", "bias")
_NOT_INHERITED = {"epochs", "eval_every", "patience", "eval_candidates", "refit"}
_NOT_INHERITED |= {"teacher", "warm_start", "add_facts"}
_EPOCH_FRACTION, _MIN_EPOCHS = 0.2, 4
_MAX_OVERLAP_OF_NEW_FACTS = 0.1  # the fraction of a dataset of new facts that may be known
_MIN_RETAINED_BY_REPLACEMENT = 0.5  # the fraction of the source's facts in its next version


def inherit_settings(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies `overrides` to the settings of their `warm_start`, whose architecture is fixed."""
    config = TrainingConfig.take(overrides)
    if not config.warm_start:
        return dict(overrides)
    run = Run.open(config.warm_start)
    run.warn_if_unfinished()
    source = TrainingConfig.take(run.settings)
    conflicts = [x for x in _ARCHITECTURE if x in overrides and vars(config)[x] != vars(source)[x]]
    if not config.options().items() <= run.architecture()["options"].items():
        conflicts.append("model_options")
    for name in conflicts:
        raise ParameterError(
            "{} conflicts with {warm_start}, which has {}. Leave it out.",
            *(Parameter(name, getattr(x, name)) for x in (config, source)),
        )
    settings = get_inheritable_settings(run)
    settings["self_training"] &= overrides.get("strategy", "mirrored") == "mirrored"
    return settings | dict(overrides) | {"model_options": settings["model_options"]}


def get_inheritable_settings(run: Run) -> dict[str, Any]:
    """Returns the settings of the run's model and optimization, without its schedule."""
    names = {*TrainingConfig.field_names(), "holdout_relations"} - _NOT_INHERITED
    settings = {name: value for name, value in run.settings.items() if name in names}
    options = TrainingConfig.take(run.settings).options()
    # Evidence replaces the option `vacancy` of format version 1.
    settings["evidence"] = bool(options.pop("vacancy", 0) or settings.get("evidence"))
    settings["self_training"] = bool(settings.get("self_training"))
    return settings | {"model_options": options}


def count_epochs_from_scratch(run: Run) -> int:
    """Returns the epochs that the run trained for, or would have without a warm start."""
    if run.settings.get("warm_start"):
        return math.ceil(max(run.settings["epochs"], _MIN_EPOCHS) / _EPOCH_FRACTION)
    return len(run.history)


def choose_epochs(graph: Graph, source_run: Run) -> int:
    """Returns a fraction of the epochs from scratch, or 0 if no fact is new."""
    if not count_new_facts(graph, source_run.graph):
        return 0
    return max(int(_EPOCH_FRACTION * count_epochs_from_scratch(source_run)), _MIN_EPOCHS)


def count_new_facts(graph: Graph, source: Graph) -> int:
    """Counts the training facts that are not among the source's."""
    return int(np.sum(_find_source_splits(graph, source)[: len(graph.train)] != 0))


def reconcile_graphs(graph: Graph, source: Graph, add_facts: bool | None) -> Graph:
    """Returns the graph to train on. The source's training facts come first, never held out."""
    notices, options = Notices(graph.notices), graph.split_options
    source_splits = _find_source_splits(graph, source)
    if add_facts is None:
        add_facts = _is_addition(source_splits >= 0, len(source.all_triples()))
        if add_facts:
            text = "The dataset's facts are new, so they are added to the earlier run's. To train "
            notices.info(Message(text + "on them alone, add {add_facts=false}."))
    if add_facts:
        graph = _merge_graphs(graph, source)
        source_splits = _find_source_splits(graph, source)

    original = np.repeat(np.arange(len(SPLITS)), [len(graph.split(name)) for name in SPLITS])
    splits = original
    if np.any((source_splits == 0) & (original > 0)):
        splits = np.where(source_splits >= 0, source_splits, original)
    if graph.drawn:  # a new fact's mirror may be one that the source learnt
        groups = compute_mirror_groups(graph.all_triples(), options)
        first_splits = np.full(groups.max() + 1, len(SPLITS))
        np.minimum.at(first_splits, groups, splits)
        splits = first_splits[groups]
    if moved := np.sum(splits != original):
        notices.info(f"{moved:,} facts changed splits, so that no learnt fact is held out.")
        graph = graph.regrouped(splits)
        source_splits = _find_source_splits(graph, source)

    order = np.arange(len(splits))
    order[: len(graph.train)] = np.argsort(source_splits[: len(graph.train)] != 0, kind="stable")
    return dataclasses.replace(
        graph,
        train=graph.train[order[: len(graph.train)]],
        weights=None if graph.weights is None else graph.weights[order],
        notices=tuple(notices.messages),
    )


def copy_state(
    source_run: Run, graph: Graph, averaged_model: "LinkModel", replicas: Sequence["ReplicaState"]
) -> None:
    """Copies the held-out weights, and Adagrad's accumulators, which keep its steps small."""
    from tfkge.layers.affine_format_1 import map_columns_to_affe  # imports TensorFlow

    source = source_run.graph
    entity_ids = source.entities.exact_ids(graph.entities)
    forward = source.relations.exact_ids(graph.relations)
    reciprocal = np.where(forward < 0, -1, forward + len(source.relations))
    stored = arrays.read(source_run.get_file(WEIGHTS))
    is_adagrad = not any(name.endswith(".mean") for name in replicas[0].state)
    checkpoint = source_run.path / CHECKPOINT
    if checkpoint.exists() and is_adagrad and source_run.settings["optimizer"] == "adagrad":
        stored |= arrays.read(checkpoint, [f"{name}.squares" for name in stored])
    if new_count := int(np.sum(is_new := entity_ids < 0)):
        entity_ids[is_new] = len(source.entities) + np.arange(new_count)
        facts = _translate_triples(graph.train, entity_ids, forward)
        facts = facts[(facts[:, 1] >= 0) & (facts[:, ::2] >= len(source.entities)).any(1)]
        added, _ = fold_in_entities(RunModel(source_run, held_out=True), facts, new_count, {})
        vectors, biases = np.split(added, [stored["entities"].shape[1]], axis=1)
        # An entity that no fact reaches starts at random: some models get no gradient at zero.
        noise = np.random.default_rng(0).normal(0, 1e-3, vectors.shape).astype(np.float32)
        vectors, biases = np.where(np.isnan(vectors), noise, vectors), np.nan_to_num(biases)
        for name, values in {"entities": vectors, "biases": biases}.items():
            stored[name] = np.concatenate([stored[name], values])
    rows = {"relations": np.append(forward, reciprocal), "shared": np.array([0])}
    rows |= dict.fromkeys(("entities", "biases"), entity_ids)
    columns = map_columns_to_affe(source_run.architecture())

    for tables in (averaged_model.tables, *(replica.state for replica in replicas)):
        for name in tables.keys() & stored.keys():
            table, kind = tables[name], name.partition(".")[0]
            values = table.gather(np.arange(table.count, dtype=np.int32)).numpy()
            indices = rows[kind], columns.get(kind, np.arange(table.width))
            masks = [(x >= 0) & (x < n) for x, n in zip(indices, stored[name].shape, strict=True)]
            values[np.ix_(*masks)] = stored[name][
                np.ix_(indices[0][masks[0]], indices[1][masks[1]])
            ]
            table.assign(values)
    _log.info(f"Warm start: {len(entity_ids) - new_count:,} entities are known, {new_count:,} new.")


def _is_addition(is_known: np.ndarray, source_count: int) -> bool:
    """Decides whether a dataset holds new facts, or the next version of the whole graph."""
    retained = is_known.sum() / source_count
    if retained < _MIN_RETAINED_BY_REPLACEMENT and is_known.mean() > _MAX_OVERLAP_OF_NEW_FACTS:
        raise ParameterError(
            "The dataset has {:.0%} of the facts of {warm_start}, and {:.0%} of its own are new. "
            "Pass {add_facts=true} to keep the missing facts, or {add_facts=false} to drop them.",
            *(retained, 1 - is_known.mean()),
        )
    return retained < _MIN_RETAINED_BY_REPLACEMENT


def _merge_graphs(graph: Graph, source: Graph) -> Graph:
    """If the source has splits of its own, all new facts are for training."""
    if graph.drawn and not source.drawn:
        graph = graph.regrouped(np.zeros(len(graph.all_triples()), int))
    graph = graph.reindexed(
        merge_vocabularies(source.entities, graph.entities),
        merge_vocabularies(source.relations, graph.relations),
    )
    parts: dict = {
        name: np.unique(np.concatenate([source.split(name), graph.split(name)]), axis=0)
        for name in NEGATIVES
    }
    weights = []
    for name in SPLITS:
        is_new = ~isin_rows(graph.split(name), source.all_triples())
        parts[name] = np.concatenate([source.split(name), graph.split(name)[is_new]])
        weights += [source.weights_of(name), graph.weights_of(name)[is_new]]
    if graph.weights is not None or source.weights is not None:
        parts["weights"] = np.concatenate(weights)
    return dataclasses.replace(graph, **parts, drawn=source.drawn and graph.drawn)


def _find_source_splits(graph: Graph, source: Graph) -> np.ndarray:
    """Returns, for each of `all_triples()`, the index of its split in `source`, or -1."""
    ids = source.entities.exact_ids(graph.entities), source.relations.exact_ids(graph.relations)
    triples = _translate_triples(graph.all_triples(), *ids)
    splits, rows = np.full(len(triples), -1), np.flatnonzero((triples >= 0).all(1))
    for index, name in reversed(list(enumerate(SPLITS))):
        splits[rows[isin_rows(triples[rows], source.split(name))]] = index
    return splits


def _translate_triples(
    triples: np.ndarray, entity_ids: np.ndarray, relation_ids: np.ndarray
) -> np.ndarray:
    heads, relations, tails = triples.T
    columns = entity_ids[heads], relation_ids[relations], entity_ids[tails]
    return np.stack(columns, 1, dtype=np.int32)
