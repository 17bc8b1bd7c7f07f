"""Evaluates a model on held-out triples, and refuses any that it was trained on or carries."""

import dataclasses
import functools
import logging
import time
from typing import Any

import numpy as np

from tfkge.data import Graph, ReadOptions, SplitOptions
from tfkge.data.facts import add_reciprocals, isin_rows
from tfkge.data.graph import make_empty_triples
from tfkge.data.loading import read_unsplit
from tfkge.data.options import get_overrides
from tfkge.data.splitting import suppress_notices
from tfkge.evaluation.baselines import Neighborhood, Popularity
from tfkge.evaluation.metrics import can_classify, classify_triples
from tfkge.evaluation.protocol import (
    MAX_EXACT_SCORES,
    RankingTask,
    compute_candidate_limit,
    compute_reranking_limit,
)
from tfkge.evaluation.results import Evaluation
from tfkge.inference.candidate_filter import CandidateFilter
from tfkge.inference.pipeline import Pipeline
from tfkge.reranking.config import EVEN_ODDS_SCORE, KNOWN_SCORE
from tfkge.serving.loaded_model import LoadedModel
from tfkge.storage.run_model import RunModel
from tfkge.utils.errors import Message, Parameter, ParameterError, UserError
from tfkge.utils.settings import validate_setting_names

_HELD_OUT_ADVICE = Message("Evaluate the run directory, or a file exported with {held_out=true}.")

_log = logging.getLogger(__name__)


def evaluate(
    pipeline: Pipeline,
    graph: Graph,
    split: str,
    *,
    sampled_candidates: int | None = None,
    listed: np.ndarray | None = None,
    observed: bool = False,
    also_known: np.ndarray | None = None,
    classifies: bool = True,
) -> Evaluation:
    """Ranks a non-empty `split` of a `graph` that uses the model's ids.

    Args:
        sampled_candidates: rank against this many random entities; 0 for all. By default only
            huge graphs sample.
        listed: sorted ids of the only candidates. A query with another answer is skipped.
        observed: the candidates are the answers that each relation has in training.
        also_known: `[n, 3]` facts that filter the ranking, besides the graph's.
        classifies: also run triple classification, if the graph has verified false triples.
    """
    samples_triples = pipeline.reranks and sampled_candidates != 0
    max_triples = compute_reranking_limit(graph, split) if samples_triples else None
    if sampled_candidates is None:
        is_exact = pipeline.reranks or listed is not None
        sampled_candidates = (
            0 if is_exact else compute_candidate_limit(graph, split, MAX_EXACT_SCORES)
        )
    task = RankingTask.from_split(graph, split, sampled_candidates, max_triples, also_known)
    queries, leak_ids = task.queries, task.leak_ids
    protocol = {} if task.sample is None else {"sampled_candidates": len(task.sample)}
    if len(queries) < 2 * len(graph.split(split)):
        protocol["sampled_triples"] = len(queries) // 2
    if listed is not None:
        if not (is_listed := np.isin(queries[:, 2], listed)).any():
            raise UserError(f"No triple of {split} has a listed candidate as its head or tail.")
        queries, leak_ids = queries[is_listed], None if leak_ids is None else leak_ids[is_listed]
        protocol |= {"listed_candidates": len(listed), "skipped_queries": int(np.sum(~is_listed))}

    ranges, sizes = None, (len(graph.entities), len(graph.relations))
    if observed:
        if not len(graph.train):
            raise ParameterError(
                "{candidates=observed} needs training facts. Give the run as {dataset}."
            )
        ranges = Popularity(graph.train, *sizes)
        protocol["observed_candidates"] = int(np.median(ranges.count_range_sizes()[queries[:, 1]]))
        protocol["answers_out_of_range"] = int(np.sum(ranges.counts(*queries[:, 1:].T) == 0))

    @functools.cache
    def rank_baseline(name: str) -> np.ndarray:
        is_candidate, pool = (
            np.zeros(len(graph.entities), bool),
            task.sample if listed is None else listed,
        )
        is_candidate[... if pool is None else pool] = True
        if name == "popularity":
            baseline = ranges or Popularity(graph.train, *sizes)
            return baseline.compute_ranks(queries, task.known, is_candidate)
        return Neighborhood(graph.train, *sizes, observed).compute_ranks(
            queries, task.known, is_candidate
        )

    arguments = queries, task.known, CandidateFilter(listed, ranges), task.sample
    start = time.perf_counter()
    ranks = pipeline.compute_ranks(*arguments)
    seconds = time.perf_counter() - start
    is_unseen = np.full(len(graph.entities), len(graph.train) > 0)
    is_unseen[graph.train[:, ::2]] = False
    compute_logits = functools.partial(_compute_logits, pipeline)
    classifies = classifies and can_classify(graph, split)
    return Evaluation(
        split=split,
        relations=graph.relations,
        queries=queries,
        ranks=ranks,
        embedding_ranks=Pipeline(pipeline.model, False).compute_ranks(*arguments)
        if pipeline.reranks
        else None,
        rank_baseline=rank_baseline,
        leak_ids=leak_ids,
        seconds=seconds,
        unseen_triples=int(is_unseen[graph.split(split)[:, ::2]].any(1).sum()),
        protocol=protocol,
        classification=classify_triples(compute_logits, graph, split) if classifies else None,
    )


def _compute_logits(pipeline: Pipeline, triples: np.ndarray) -> np.ndarray:
    if pipeline.has_calibrated_scores:
        queries = add_reciprocals(triples, pipeline.num_relations)
        scores = np.where(pipeline.is_known(queries), KNOWN_SCORE, pipeline.rerank_answers(queries))
        return scores.reshape(2, -1).mean(0) - EVEN_ODDS_SCORE
    probabilities = (
        pipeline.compute_probabilities(triples) if pipeline.uses_calibration_network else None
    )
    if probabilities is None:
        return pipeline.compute_embedding_scores(triples).mean(1)
    return np.log(probabilities + 1e-7) - np.log1p(1e-7 - probabilities)


def prepare_evaluation(
    model: LoadedModel, dataset: Any, split: str, evidence: bool, options: dict[str, Any]
) -> tuple[Pipeline, Graph]:
    """Selects the form of `model` that has not seen `split`, and loads the graph in its ids."""
    run_graph = model.run.graph if isinstance(model, RunModel) else None
    if dataset is not None:
        graph, is_source = _load_dataset(model, run_graph, dataset, split, options)
    elif options:
        raise ParameterError(
            "{} describes a {dataset}, and none was given.", Parameter(next(iter(options)))
        )
    elif run_graph is None:
        raise ParameterError("An export has no splits. Give {dataset}, ideally its run directory.")
    else:
        graph, is_source = run_graph, True
    if not len(triples := graph.split(split)):
        raise ParameterError("The {} split is empty. Choose another {split} or {dataset}.", split)

    is_validation = is_source and split == "valid"
    if isinstance(model, RunModel) and run_graph and not model.has_new_facts:
        model = _select_run_model(model, run_graph, triples, split)
        is_validation = bool(isin_rows(triples, run_graph.valid).any())
    if split == "train":  # the re-ranker would only look the triples up
        return Pipeline(model, evidence=False), graph
    pipeline = Pipeline(model, evidence, out_of_fold=is_validation)
    _check_not_seen(pipeline, triples, split, is_source)
    if not len(graph.train) and model.known_facts is not None:  # for the baselines and the leaks
        graph = dataclasses.replace(graph, train=model.known_facts)
    return pipeline, graph


def _check_not_seen(pipeline: Pipeline, triples: np.ndarray, split: str, is_source: bool) -> None:
    """Raises if the model has seen `triples`. `is_source`: they are a split of its own graph."""
    model = pipeline.model
    is_refit = len(model.description["learnt"]) > 1
    if is_refit and (is_source or not model.carries_graph):
        raise ParameterError("This model was refitted on its held-out facts. {}", _HELD_OUT_ADVICE)
    # Carried facts do not affect an embedding, and it was not trained on its own held-out splits.
    is_harmless = is_source and not (
        pipeline.reranks or pipeline.uses_calibration_network or model.has_new_facts
    )
    facts = make_empty_triples() if is_harmless or model.known_facts is None else model.known_facts
    if count := isin_rows(triples, facts).sum():
        raise ParameterError(
            "This model carries {:,} of the {} facts. {}", count, split, _HELD_OUT_ADVICE
        )
    if not is_source and not model.carries_graph:
        _log.warning(
            "These are not the splits that the export was trained on, so it may have been trained "
            "on some of these triples. Give its run directory as the dataset to use those."
        )


def _load_dataset(
    model: LoadedModel, run_graph: Graph | None, dataset: Any, split: str, options: dict[str, Any]
) -> tuple[Graph, bool]:
    """Returns the graph in the model's ids, and whether it is the one that the model is from.

    A plain list of facts is ranked whole, unless it is the list that was split for training.
    """
    validate_setting_names(options, ReadOptions, SplitOptions)
    options = {name: value for name, value in options.items() if value is not None}
    unsplit = read_unsplit(
        dataset, ReadOptions.take(options), model.relations.labels, model.entities
    )
    graph, splitting = unsplit.graph, SplitOptions.take(options)
    vocabularies = model.entities, model.relations
    is_plain = not len(graph.valid) + len(graph.test)
    is_explicit = bool(get_overrides(splitting)) or unsplit.times is not None

    def reindex(source: Graph) -> tuple[Graph, bool]:
        target = source.reindexed(*vocabularies)
        return target, any(x.has_splits_of(model.description["graph"]) for x in (source, target))

    # A table of features may have added entities that are in no fact.
    has_features = Graph.had_features(model.description["graph"])
    is_complete = len(graph.entities) == len(model.entities) or has_features
    if is_plain and is_complete and "split_by" not in options:
        # An export records only the fingerprint of its splits, so both modes are tried.
        modes = [dataclasses.replace(splitting, split_by=mode) for mode in ("pair", "triple")]
        if run_graph and run_graph.split_options and not is_explicit:
            modes = [run_graph.split_options]
        for mode in modes:
            with suppress_notices():
                candidate = unsplit.split(mode)
            if (reindexed := reindex(candidate))[1]:
                return reindexed
    has_same_labels = graph.entities.labels == model.entities.labels[: len(graph.entities)]
    if is_explicit or not is_plain or (has_same_labels and graph.relations == model.relations):
        return reindex(unsplit.split(splitting))

    parts: dict[str, Any] = {"train": make_empty_triples(), split: graph.train}
    graph = dataclasses.replace(graph, **parts, test_negatives=unsplit.negatives, weights=None)
    return graph.reindexed(*vocabularies), False


def _select_run_model(
    model: RunModel, run_graph: Graph, triples: np.ndarray, split: str
) -> RunModel:
    """Returns the held-out form of the run, unless all `triples` are new to it."""
    if triples is not run_graph.split(split) and split != "train":
        if count := isin_rows(triples, run_graph.train).sum():
            raise ParameterError(
                "The run was trained on {:,} of this dataset's {:,} {} triples. Leave out "
                "{dataset} to use the run's own splits.",
                count,
                len(triples),
                split,
            )
        if split == "test" and (count := isin_rows(triples, run_graph.valid).sum()):
            _log.warning(f"The run was validated on {count:,} of these test triples.")
        if not isin_rows(triples, run_graph.all_triples()).any():
            return model
    return model.held_out_view
