"""What goes into an export: the stored weights under the export's ids, and its archive."""

import itertools
import json
from typing import Any, NamedTuple

import numpy as np

from tfkge.data import EntityFeatures, Vocabulary
from tfkge.exporting.metadata import CATEGORIES, DESCRIPTIONS, FEATURES, Metadata
from tfkge.exporting.options import ExportOptions
from tfkge.features.reason_codes import list_category_values
from tfkge.reranking.index_arrays import build_fact_arrays
from tfkge.serving.arrays import encode_calibration, encode_entities, encode_weights
from tfkge.serving.quantization import Arrays, narrow_ids
from tfkge.storage.run_model import RunModel

_MAX_UNNARROWED_IDS = 2**12  # narrowing fewer saves less space than the casts take
_ALWAYS_INT32 = ("first_groups", "group_starts", "answer_slots", "edge_slots")
_ENTITY_IDS = ("answers", "feature_postings")
_BOUNDED_COUNTS = ("feature_counts", "feature_name_counts")
_MAX_DESCRIPTION_LENGTH = 45


class IdOrder(NamedTuple):
    """For each id of an export, the run's id of the same label."""

    entities: np.ndarray
    relations: np.ndarray

    @property
    def with_reciprocals(self) -> np.ndarray:
        return np.concatenate([self.relations, self.relations + len(self.relations)])


class Embedding(NamedTuple):
    """A run's labels and weights, in an export's order."""

    entities: Vocabulary
    relations: Vocabulary
    vectors: np.ndarray  # [entities, dim]
    biases: np.ndarray  # [entities, 2 or 0]
    relation_weights: Arrays  # [2 * relations, ...] each
    shared_weights: Arrays  # [1, ...] each


def choose_id_order(source: RunModel, include_facts: bool) -> IdOrder:
    """Sorts the labels, unless the export carries the facts.

    A run numbers labels as they first appear in its input, so adjacent ones are often a fact. An
    export with facts keeps those ids, as the path search and out-of-fold scoring depend on them.
    """

    def order_labels(labels: list[str]) -> np.ndarray:
        ids = range(len(labels))
        return np.array(ids if include_facts else sorted(ids, key=labels.__getitem__), np.int32)

    return IdOrder(order_labels(source.entities.labels), order_labels(source.relations.labels))


def read_embedding(source: RunModel, order: IdOrder) -> Embedding:
    tables, scorer = source.read_weights(), source.build_formulas().model.scorer
    unpacked = scorer.unpack(tables["relations"][order.with_reciprocals], tables["shared"])
    weights: dict[bool, Arrays] = {False: {}, True: {}}
    for name, declared in scorer.declare_weights().items():
        weights[declared.shared][name] = np.reshape(getattr(unpacked, name), (-1, *declared.axes))
    entities, relations = map(_reorder_vocabulary, (source.entities, source.relations), order)
    vectors, biases = (tables[name][order.entities] for name in ("entities", "biases"))
    return Embedding(entities, relations, vectors, biases, *weights.values())


def build_contents(
    source: RunModel, order: IdOrder, options: ExportOptions
) -> tuple[Arrays, Metadata]:
    """Builds the signatures' arrays and the archive.

    Without `include_facts` they hold no fact, count, rule, text or attribute, and no network
    fitted to those.
    """
    embedding, quantize = read_embedding(source, order), options.quantize
    arrays = encode_entities(embedding.vectors, embedding.biases, quantize)
    weights = embedding.relation_weights | embedding.shared_weights
    floats = {f"weight_{name}": values for name, values in weights.items()}
    facts, reranks = None, options.include_facts and source.description["reranks"]
    if calibration := _select_calibration(source, order, options.include_facts):
        has_curves = reranks and "curve_slopes" in calibration
        arrays |= encode_calibration(calibration, len(source.relations), has_curves)

    if options.include_facts and source.known_index:
        facts = _sort_for_compression(source.known_facts)
        ids = build_fact_arrays(source.known_index, len(source.entities))
        evidence = source.evidence.arrays if source.evidence else {}
        for name, values in (evidence | (source.read_feature_arrays() if reranks else {})).items():
            if values.dtype == np.int32:
                ids[name] = values
            elif calibration if name.startswith("judge") else reranks or name == "answer_rates":
                floats[name] = values
        for name, values in ids.items():
            is_large = len(values) > _MAX_UNNARROWED_IDS and name not in _ALWAYS_INT32
            # An entity that is added later must fit too, though no answer has its id yet.
            max_id = len(source.entities) if name in _ENTITY_IDS else values.max()
            can_grow = name.startswith("feature_") and name not in _BOUNDED_COUNTS
            max_id = max(max_id, 2**8 * can_grow)
            arrays[name] = narrow_ids(values, max_id) if is_large else values

    # The run's settings stay out: one may name a private path.
    description = source.description | {"quantize": quantize, "reranks": reranks}
    if not reranks:
        description.pop("features", None)
    vocabularies = embedding.entities.to_bytes(), embedding.relations.to_bytes()
    features = options.include_facts and source.run.graph.features
    members = _serialize_features(features) if features else {}
    metadata = Metadata(description, calibration, *vocabularies, facts, members)
    return arrays | encode_weights(floats, quantize), metadata


def _serialize_features(features: EntityFeatures) -> dict[str, bytes]:
    """Serializes what a client needs to parse new entities, filter by category and search."""
    content = {"formats": features.get_schema(), "categories": list_category_values(features)}
    members = {FEATURES: json.dumps(content).encode()}
    if categories := features.select_categories():
        members[CATEGORIES] = categories.to_bytes()
    if texts := features.select("text"):
        descriptions = [
            text
            if len(text) <= _MAX_DESCRIPTION_LENGTH
            else text[: _MAX_DESCRIPTION_LENGTH - 1] + "…"
            for text in texts[0].values
        ]
    else:
        cells = zip(*(x.values for x in features.select("category", "categories")), strict=True)
        descriptions = [" · ".join(itertools.chain(*row)) for row in cells]
    if descriptions:
        members[DESCRIPTIONS] = json.dumps(descriptions, ensure_ascii=False).encode()
    return members


def _select_calibration(
    source: RunModel, order: IdOrder, include_facts: bool
) -> dict[str, Any] | None:
    if include_facts or not source.calibration:
        return source.calibration
    calibration = {name: x for name, x in source.calibration.items() if "curve" not in name}
    calibration |= (source.run.calibration or {})["in_graph"]
    for key in ("slopes", "intercepts"):
        calibration[key] = [calibration[key][index] for index in order.with_reciprocals]
    return calibration


def _reorder_vocabulary(vocabulary: Vocabulary, ids: np.ndarray) -> Vocabulary:
    names = vocabulary.names and [vocabulary.names[index] for index in ids]
    return Vocabulary([vocabulary.labels[index] for index in ids], vocabulary.kind, names)


def _sort_for_compression(facts: np.ndarray) -> np.ndarray:
    """Sorts by relation, and then by the end that repeats most, which deflates best."""
    counts = [len(np.unique(facts[:, 1].astype(np.int64) << 32 | facts[:, end])) for end in (0, 2)]
    return facts[np.lexsort(facts.T[[2, 0, 1] if counts[0] <= counts[1] else [0, 2, 1]])]
