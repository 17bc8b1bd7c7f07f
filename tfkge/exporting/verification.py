"""Compares an export's answers with those of a Keras model built from the stored weights."""

import statistics
import time
from typing import Any

import numpy as np

from tfkge.backend import tf
from tfkge.exporting.contents import IdOrder
from tfkge.exporting.loaded_export import Export
from tfkge.exporting.options import CHECKED_TOP_K
from tfkge.models.link_model import LinkModel
from tfkge.reranking.scores import RerankedBackend
from tfkge.serving.loaded_model import make_query_inputs
from tfkge.serving.protocol import MAX_NEW_FACTS, NO_ID
from tfkge.serving.reranking import compute_shortlists
from tfkge.storage.run_model import RunModel
from tfkge.utils.errors import Message, ParameterError

# The allowed mean error of a signature's scores, relative to their mean absolute deviation.
_TOLERANCE = {"none": 0.002, "float16": 0.02, "int8": 0.1, "int4": 1.0}
_MIN_AGREEMENT = 0.5
_ROUNDING_ERROR = 1e-5  # relative; reordering a float32 sum changes it by less
_MAX_BATCH_ELEMENTS = 2**23


def verify_export(export: Export, source: RunModel, order: IdOrder) -> tuple[float, float]:
    """Checks every signature on a sample of training facts. Returns latency and agreement."""
    model, random = source.build_model(), np.random.default_rng(0)
    tolerance, reranks = _TOLERANCE[export.description["quantize"]], export.description["reranks"]
    count = int(np.clip(2**22 // model.num_entities, 4, 64))
    facts, directions = random.choice(source.run.graph.train, count), np.arange(count) % 2
    entity_ids, relation_ids = map(np.argsort, order)  # from here on, ids are the export's
    facts[:, ::2], facts[:, 1] = entity_ids[facts[:, ::2]], relation_ids[facts[:, 1]]
    entities, answers = np.where(directions, facts.T[[2, 0]], facts.T[[0, 2]])
    queries = np.column_stack([entities, facts[:, 1] + directions * model.num_relations])
    single_queries = [make_query_inputs(query[None], model.num_relations) for query in queries]
    expected = _score_with_keras(model, order, queries)
    rounding = _ROUNDING_ERROR * np.abs(expected).mean()
    deviation = np.abs(expected - expected.mean(axis=1, keepdims=True)).mean()

    def call_each(signature: str, **inputs: Any) -> dict[str, np.ndarray]:
        """Calls with one query at a time, as on a phone, which also bounds the memory."""
        outputs = [export.call(signature, **query, **inputs) for query in single_queries]
        return {name: np.vstack([output[name] for output in outputs]) for name in outputs[0]}

    def check_scores(signature: str, actual: np.ndarray, reference: np.ndarray) -> None:
        error = np.abs(actual - reference).mean(dtype=np.float64)
        if not error <= tolerance * deviation + rounding:
            raise _make_mismatch_error(export, f"{signature} has a mean error of {error:.3g}")

    def check_ranking(signature: str, pool: np.ndarray, **inputs: Any) -> float:
        k = min(CHECKED_TOP_K, len(pool))
        top = call_each(signature, k=k, exclude=[[NO_ID]], **inputs)
        final = _rerank_with_run(source, queries, pool) if reranks else expected
        answer_scores = np.take_along_axis(final, top["ids"], axis=1)
        best = np.sort(np.partition(final[:, pool], -k, axis=1)[:, -k:], axis=1)[:, ::-1]
        if not reranks:  # else rounding may move an entity off the shortlist
            check_scores(signature, top["scores"], answer_scores)
        check_scores(signature, top["scores"], best)
        return float(np.mean(answer_scores >= best[:, -1:] - rounding))

    sample = random.choice(model.num_entities, min(model.num_entities, 256), replace=False)
    check_scores("score_all", call_each("score_all")["scores"], expected)
    batch = make_query_inputs(queries, model.num_relations)
    scores = export.call("score_candidates", **batch, candidates=sample)["scores"]
    check_scores("score_candidates", scores, expected[:, sample])
    scores = export.call("score_triples", triples=facts)["scores"][range(count), directions]
    check_scores("score_triples", scores, expected[range(count), answers])
    vectors = model.gather_entity_rows(tf.constant(order.entities[sample])).vectors.numpy()
    if not np.abs(export.vectors(sample) - vectors).mean() <= tolerance * np.abs(vectors).mean():
        raise _make_mismatch_error(export, "its vectors differ")
    check_ranking("top_k_among", sample, candidates=sample)
    agreement = check_ranking("top_k", np.arange(model.num_entities))
    best = call_each("top_k", k=CHECKED_TOP_K, exclude=[[NO_ID]])["scores"]
    no_new_facts = {"new_facts": np.full((MAX_NEW_FACTS, 3), NO_ID), "include_known": [1]}
    suggested = call_each("suggest", ranks=range(CHECKED_TOP_K), **no_new_facts)["scores"]
    check_scores("suggest", suggested[:, : best.shape[1]], best)
    if agreement < _MIN_AGREEMENT:
        raise _make_mismatch_error(export, f"{agreement:.0%} of its top {CHECKED_TOP_K} agree")
    return statistics.median(_time_top_k(export, query) for query in single_queries), agreement


def _score_with_keras(model: LinkModel, order: IdOrder, queries: np.ndarray) -> np.ndarray:
    """Computes `[batch, num_entities]` scores by export ids, eagerly: compiling takes longer."""
    ids = order.entities[queries[:, 0]], order.with_reciprocals[queries[:, 1]]
    query = model.encode_query(*model.gather_query_rows(*map(tf.constant, ids)))
    step = max(1, _MAX_BATCH_ELEMENTS // (len(queries) * model.dim))
    blocks = np.split(order.entities, range(step, model.num_entities, step))
    return np.hstack([model.score(query, model.gather_entity_rows(tf.constant(x))) for x in blocks])


def _rerank_with_run(source: RunModel, queries: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Computes the run's final scores, with shortlists from `pool`. Such exports keep its ids."""
    allowed = np.isin(np.arange(len(source.entities)), pool)
    backend = RerankedBackend(
        source.backend(),
        source.known_index,
        lambda batch: compute_shortlists(source, batch, lambda _: allowed[None]),
    )
    return backend.encode(queries)(np.arange(len(allowed), dtype=np.int32))


def _time_top_k(export: Export, query: dict[str, Any]) -> float:
    start = time.perf_counter()
    export.call("top_k", **query, k=CHECKED_TOP_K, exclude=[[NO_ID]])
    return time.perf_counter() - start


def _make_mismatch_error(export: Export, cause: str) -> ParameterError:
    is_quantized = export.description["quantize"] != "none"
    remedy = Message("Choose a finer {quantize}." if is_quantized else "Try another {format}.")
    return ParameterError(
        "The export disagrees with the trained model ({}), so it was not kept. {}", cause, remedy
    )
