"""The stages after the embedding: fitting the re-ranker and the calibration, and evaluation."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, add_reciprocals, find_unique_rows
from tfkge.data.splitting import find_censored_triples
from tfkge.evaluation.protocol import compute_reranking_limit, sample_triples
from tfkge.evaluation.results import Evaluation
from tfkge.inference.evaluation import evaluate
from tfkge.inference.pipeline import Pipeline
from tfkge.inference.reliability import count_reliability
from tfkge.reranking.calibration import fit_calibration
from tfkge.reranking.cold_head import ColdExamples, fit_cold_head
from tfkge.reranking.config import MIN_VALIDATION_FACTS, QUERY_COLUMNS, RANKER_COLUMNS
from tfkge.reranking.entity_features import list_ranker_columns
from tfkge.reranking.evidence import Evidence
from tfkge.reranking.fit import Examples, Reranker, fit_ensemble, is_significant_improvement
from tfkge.reranking.network import Weights
from tfkge.reranking.query_sampling import QuerySample, get_label_frequency, sample_queries
from tfkge.reranking.scores import Shortlists
from tfkge.reranking.svd import select_dense_relation
from tfkge.retrieval.top_k import Answers
from tfkge.serving.reranking import call_shortlist
from tfkge.storage.run_directory import (
    CALIBRATION,
    EVIDENCE,
    FEATURE_INDEX,
    PROGRAM,
    RELIABILITY,
    RELIABILITY_SAMPLE,
    Run,
)
from tfkge.storage.run_model import RunModel
from tfkge.training.config import TrainingConfig
from tfkge.utils import files

_MAX_VALIDATION_FACTS = 20_000
_MAX_CALIBRATION_SCORES = 2e8  # without evidence; Platt scaling needs few examples
_CALIBRATION_TOP_K = 64
_LARGE_FACT_COUNT = 150_000
_OTHER_QUERY_COUNTS = 2000, 8000  # the minimum and maximum of those with no held-out answer

_log = logging.getLogger(__name__)


def fit_reranker_and_calibration(
    run: Run,
    config: TrainingConfig,
    initial_weights: Sequence[Weights] = (),
    cold_examples: ColdExamples | None = None,
) -> Evaluation | None:
    """Fits and stores the rules, the re-ranker, the calibration and the TFLite program.

    Args:
        run: has the trained embedding.
        config: the run's settings.
        initial_weights: the members of an earlier re-ranker, to fine-tune.
        cold_examples: the training data of the cold-start head.

    Returns:
        The evaluation on validation, if the re-ranker improves on the embedding's order.
    """
    (run.path / CALIBRATION).unlink(missing_ok=True)
    if config.evidence:
        _log.info("Mining rules, and building the inference program.")
    model, graph = build_model_with_rules(run, config), run.graph
    has_network = config.evidence and len(graph.valid) >= MIN_VALIDATION_FACTS
    reranker, validation = None, None
    if config.evidence and not has_network:
        _log.info(
            f"The re-ranker needs at least {MIN_VALIDATION_FACTS} validation facts, but there are "
            f"{len(graph.valid)}. The embedding ranks the answers, and the rules explain them."
        )
    if len(graph.valid):
        max_facts = max(300, int(_MAX_CALIBRATION_SCORES / len(graph.entities)))
        max_facts = compute_reranking_limit(graph, "valid") if has_network else max_facts
        max_facts, frequency = min(max_facts, _MAX_VALIDATION_FACTS), get_label_frequency(graph)
        sample = sample_fitting_queries(model, graph.valid, max_facts, frequency)
        if has_network:
            _log.info("Fitting the re-ranker on %s queries.", f"{len(sample.queries):,}")
            reranker, validation = fit_reranker(
                model, config, sample, initial_weights, cold_examples
            )
            if not validation:
                _log.info(
                    "The re-ranker showed no significant gain on validation, so the embedding "
                    "ranks the answers."
                )
        _calibrate(model, sample, reranker, config.missing_fraction)
    else:
        _log.info("Answers will have no probabilities: calibration needs a validation split.")
    model.save_evidence()
    return validation


def build_model_with_rules(run: Run, config: TrainingConfig) -> RunModel:
    """Builds the run's held-out model with its program, its rules, and a re-ranker of zeros."""
    model, graph = RunModel(run, held_out=True, is_trained_here=True), run.graph
    evidence = None
    if config.evidence:
        sizes = len(graph.entities), len(graph.relations)
        evidence = Evidence.from_facts(graph.train, *sizes, config.direct_links)
        if len(find_censored_triples(graph)):
            # No held-out triple has a mirror in training, so a direct link would be learned as
            # evidence against a triple. The rules of length 1 still retrieve and explain.
            search = evidence.search._replace(direct_links=False)
            evidence = dataclasses.replace(evidence, search=search)
        if len(graph.valid) >= MIN_VALIDATION_FACTS:
            evidence = dataclasses.replace(evidence, uses_features=run.has_file(FEATURE_INDEX))
            mask = select_dense_relation(graph.train, sizes[1])
            model.set_evidence(evidence := evidence.with_svd(graph.train, sizes[0], mask))
            evidence = evidence.with_zero_network(len(list_ranker_columns(model.feature_schema)))
    model.set_evidence(evidence)
    model.save_program()
    return model


def copy_reranker(source: Run, run: Run) -> None:
    """Gives `run` the evidence and calibration of `source`, which has the same relations."""
    source.copy_files(run, EVIDENCE, CALIBRATION, PROGRAM)
    model, graph = RunModel(run), run.graph
    if model.evidence and (mask := model.evidence.arrays.get("svd_mask")) is not None:
        model.set_evidence(model.evidence.with_svd(graph.train, len(graph.entities), mask))
        model.save_evidence()


def sample_fitting_queries(
    model: RunModel,
    held_out: np.ndarray,
    max_facts: int,
    label_frequency: float,
    calibrates: bool = True,
) -> QuerySample:
    """Samples the queries of up to `max_facts` of the `[n, 3]` `held_out` facts, and others.

    The others matter to probabilities more than to ranks, so there are few unless `calibrates`.
    """
    shape, known = (len(model.entities), len(model.relations)), model.known_index
    assert known
    answers, facts = FactIndex.from_triples(held_out, shape[1]), sample_triples(held_out, max_facts)
    queries = find_unique_rows(add_reciprocals(facts, shape[1])[:, :2])[0]
    inclusion = 1 - (1 - len(facts) / len(held_out)) ** answers.counts(*queries.T)
    size = min(int(np.clip(calibrates * len(queries) // 2, *_OTHER_QUERY_COUNTS)), 8 * len(queries))
    rules = model.evidence.rules if model.evidence else None
    # A relation with no held-out fact has no positives to calibrate its suggestions against.
    others, weights = sample_queries(known, rules, np.unique(answers.relations), shape, size)
    is_other = answers.counts(*others.T) == 0
    queries = np.concatenate([queries, others[is_other]])
    return QuerySample(
        queries, np.append(1 / inclusion, weights[is_other]), answers, label_frequency
    )


def fit_reranker(
    model: RunModel,
    config: TrainingConfig,
    sample: QuerySample,
    initial_weights: Sequence[Weights] = (),
    cold_examples: ColdExamples | None = None,
    is_reported: bool = True,
) -> tuple[Reranker | None, Evaluation | None]:
    """Fits the re-ranker of `model`, without the columns of entity features if that is better.

    Args:
        model: from `build_model_with_rules`.
        config: the run's settings.
        sample: from `sample_fitting_queries`.
        initial_weights: the members of an earlier re-ranker, to fine-tune.
        cold_examples: the training data of the cold-start head.
        is_reported: False in a hold-out run, whose members train on more of the answers.

    Returns:
        The re-ranker, if enough answers were shortlisted to fit one, and its evaluation on
        validation if it beats the embedding. Otherwise it keeps the embedding's order, and only
        makes the scores of different queries comparable; a large graph then gets none.
    """
    evidence, graph, num_relations = model.evidence, model.run.graph, len(model.relations)
    assert evidence
    outputs = ["ids", "scores", "best", "features"]
    *columns, features = call_shortlist(model, sample.queries, outputs)
    censored = FactIndex.from_triples(find_censored_triples(graph), num_relations)
    shortlists = Shortlists(sample.queries, *columns)
    names = list_ranker_columns(model.feature_schema) + evidence.svd_columns
    is_large = len(graph.train) > _LARGE_FACT_COUNT
    is_dense = evidence.search.dense or evidence.uses_features
    examples = Examples(
        shortlists, features, names, sample, censored, is_large, is_dense, is_reported
    )

    def set_reranker(reranker: Reranker) -> None:
        arrays = dict(reranker.arrays)
        # A warm start may inherit the examples of other entity features.
        if (
            cold_examples
            and evidence.uses_features
            and cold_examples.features.shape[2] == len(names)
        ):
            skip = arrays["ranker_skip"][0]
            arrays |= fit_cold_head(cold_examples, names, reranker.members, skip, num_relations)
        model.set_evidence(dataclasses.replace(evidence.with_arrays(arrays), reranks=True))

    def evaluate_reranker(reranker: Reranker) -> Evaluation:
        set_reranker(reranker)
        cache = reranker.shortlists
        if cold_examples:  # the cached scores lack the cold-start head
            cache = cache.select(sample.queries[np.isin(sample.queries[:, 0], graph.train[:, ::2])])
        pipeline = Pipeline(model, out_of_fold=True, cached_shortlists=cache)
        return _evaluate(pipeline, graph, "valid", config)

    if not (reranker := fit_ensemble(examples, num_relations, initial_weights)):
        return None, None
    validation = evaluate_reranker(reranker)
    if model.feature_schema:
        used_columns = RANKER_COLUMNS + evidence.svd_columns
        ablated = fit_ensemble(examples, num_relations, initial_weights, used_columns)
        assert ablated
        result = evaluate_reranker(ablated)
        validation = dataclasses.replace(validation, without_features=result.metrics)
        # A new entity is ranked by its features, so noise must not drop them.
        if is_significant_improvement(result.ranks, validation.ranks):
            _log.info("The entity features lowered validation MRR, so they get no weight.")
            reranker = ablated
            validation = dataclasses.replace(result, without_features=result.metrics)
        set_reranker(reranker)
    assert validation.embedding_ranks is not None
    if is_significant_improvement(validation.ranks, validation.embedding_ranks):
        return reranker, validation
    if examples.is_large and not model.feature_schema:  # not worth a search for every query
        model.set_evidence(dataclasses.replace(evidence, reranks=False))
        return None, None
    reranker = fit_ensemble(examples, num_relations, used_columns=QUERY_COLUMNS)
    assert reranker
    set_reranker(reranker)
    return reranker, None


def evaluate_splits(
    run: Run, config: TrainingConfig, test: bool, validation: Evaluation | None
) -> Evaluation | None:
    """Evaluates the held-out model and stores its metrics. Returns the validation result.

    Args:
        run: after `fit_reranker_and_calibration`.
        config: the run's settings.
        test: whether to evaluate the test split too.
        validation: an existing result, which is reused.
    """
    model, results = (
        RunModel(run, held_out=True, is_trained_here=True),
        {"valid": validation} if validation else {},
    )
    for split in list_evaluation_splits(run.graph, test):
        pipeline = Pipeline(model, out_of_fold=split == "valid")
        results[split] = results.get(split) or _evaluate(pipeline, run.graph, split, config)
    metrics: dict[str, Any] = {split: result.metrics for split, result in results.items()}
    if config.evidence and results:
        metrics["embedding"] = {split: x.embedding or x.metrics for split, x in results.items()}
    if validation and validation.without_features:
        metrics["without_features"] = {"valid": validation.without_features}
    if "valid" in results and model.calibration and model.is_monotonic:
        bins, suggestions = count_reliability(model, run.graph, list(results))
        suggestions.write(run.path / RELIABILITY_SAMPLE)
        files.write_json(run.path / RELIABILITY, {"splits": list(results), "bins": bins})
    run.finish(metrics)
    return results.get("valid")


def list_evaluation_splits(graph: Graph, test: bool) -> list[str]:
    """Lists the non-empty splits to evaluate."""
    return [split for split in ("valid", "test")[: 1 + test] if len(graph.split(split))]


def _evaluate(pipeline: Pipeline, graph: Graph, split: str, config: TrainingConfig) -> Evaluation:
    return evaluate(
        pipeline, graph, split, sampled_candidates=config.eval_candidates, classifies=False
    )


def _calibrate(
    model: RunModel, sample: QuerySample, reranker: Reranker | None, missing_fraction: float
) -> None:
    embedding = Pipeline(model, evidence=False)
    if reranker:
        _, ids, scores, _ = reranker.shortlists
        suggestions = Answers.from_padded(ids, scores).select_top_k(ids.shape[1])
    else:
        known = embedding.get_known_index(sample.queries[:, 0])
        suggestions = embedding.select_top_k(sample.queries, _CALIBRATION_TOP_K, known)
    rerank = Pipeline(model, out_of_fold=True).rerank_answers if reranker else None
    calibration = fit_calibration(
        model.run.graph,
        sample,
        suggestions,
        embedding.compute_embedding_scores,
        rerank,
        missing_fraction,
    )
    if calibration is None:
        _log.info("Answers will have no probabilities: every candidate triple is a fact.")
        model.set_evidence(model.evidence and dataclasses.replace(model.evidence, reranks=False))
    else:
        files.write_json(model.run.path / CALIBRATION, calibration)
