"""Inductive prediction: extends a model with facts and entities, without training."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from tfkge.data import EntityFeatures, Vocabulary
from tfkge.data.facts import FactIndex, add_reciprocals, find_unique_rows
from tfkge.data.lists import read_new_entities
from tfkge.data.notices import format_row
from tfkge.inference.new_features import append_features, encode_new_entities, pad_features
from tfkge.reranking.config import MIN_VALIDATION_FACTS
from tfkge.reranking.index_arrays import build_fact_arrays
from tfkge.retrieval.tiles import parallel_map
from tfkge.serving.arrays import encode_entities
from tfkge.serving.loaded_model import LoadedModel
from tfkge.serving.protocol import MAX_NEW_FACTS, NO_ID
from tfkge.serving.quantization import (
    concatenate_encoded,
    decode_column,
    encode_ids,
    get_quantization,
)
from tfkge.utils.errors import ParameterError, UserError

# The rows (vector, then biases) of folded-in entities, by all that each was computed from.
RowCache = Mapping[tuple, np.ndarray]


_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ExtendedModel:
    """`model` is a function of `base` and of what was added, in whatever order that arrived.

    Attributes:
        facts: triples of labels.
        entities: the new entities that have a row of `features`, sorted by label.
    """

    base: LoadedModel
    model: LoadedModel
    facts: frozenset[tuple[str, str, str]] = frozenset()
    entities: Vocabulary = dataclasses.field(default_factory=lambda: Vocabulary([]))
    features: EntityFeatures | None = None
    cache: RowCache = dataclasses.field(default_factory=dict)

    def add_facts(self, added: Iterable[tuple[str, str, str]]) -> Self:
        """Adds triples of labels. An entity that `base` does not know is a new one."""
        return dataclasses.replace(self, facts=self.facts | set(added))._build()

    def add_entities(self, source: Any, reading: Mapping[str, Any]) -> Self:
        """Adds the rows of `read_new_entities`. Each replaces an earlier new row of its label."""
        base = self.base
        if not base.feature_schema or not base.feature_formats:
            raise ParameterError(
                "This model reads no entity features. Train with {entity_features}, evidence and "
                "at least {} validation facts, and export with {include_facts}.",
                MIN_VALIDATION_FACTS,
            )
        added, features = read_new_entities(source, base.feature_formats, **reading)
        is_known = base.entities.exact_ids(added) >= 0
        is_empty = ~features.get_present_mask() & ~is_known
        for mask, reason in ((is_known, "the model has them"), (is_empty, "they have no values")):
            if mask.any():
                _log.warning(f"Ignored rows, as {reason}: {format_row(added.select(mask).labels)}.")
        entities = _concatenate(self.entities, added)
        is_kept = np.append(np.ones(len(self.entities), bool), ~is_known & ~is_empty)
        rows = {entities.labels[row]: row for row in np.flatnonzero(is_kept).tolist()}
        if not rows:
            return self
        order = [rows[label] for label in sorted(rows)]
        names = entities.names and [entities.names[row] for row in order]
        features = self.features.append(features) if self.features else features
        return dataclasses.replace(
            self,
            entities=Vocabulary(sorted(rows), "entity", names),
            features=features.take(np.array(order)),
        )._build()

    def _build(self) -> Self:
        base, facts, features = self.base, self.facts, self.features
        if not base.program.arrays:
            raise UserError("This export is too old to take new facts. Export its run again.")
        entities = _concatenate(base.entities, self.entities) if features else base.entities
        relation_ids = {x: base.relations.id(x) for x in sorted({fact[1] for fact in facts})}
        labels = sorted({label for fact in facts for label in fact[::2]})
        ids = dict(zip(labels, entities.ids(labels).tolist(), strict=True))
        new_labels = [label for label in labels if ids[label] < 0]
        for label in new_labels:
            entities.refuse_ambiguous(label)
        if "?" in new_labels:
            raise UserError("'?' marks the unknown part of a query. A fact needs both entities.")
        ids |= {label: index for index, label in enumerate(new_labels, len(entities))}
        triples = np.array([[ids[h], relation_ids[r], ids[t]] for h, r, t in facts], np.int32)
        triples = find_unique_rows(triples.reshape(-1, 3))[0]
        entities = _concatenate(entities, Vocabulary(new_labels))

        count, priors = len(entities) - len(base.entities), None
        if features:
            priors = encode_new_entities(base, features)[0]
        rows, cache = fold_in_entities(base, triples, count, self.cache, priors)
        if (is_unreached := np.isnan(rows[:, 0])).any():
            raise UserError(
                f"{entities.labels[len(base.entities) + is_unreached.argmax()]!r} is new, and no "
                "fact links it to an entity that the model knows. Add such a fact, or check its "
                "spelling."
            )
        embeddings = rows[:, : base.description["architecture"]["dim"]].copy()
        if priors is not None:
            embeddings[np.flatnonzero((rows[: len(priors)] == priors).all(axis=1))] = 0
        if count and base.feature_formats:
            features = pad_features(base, features, count)
        model = _build_model(base, triples, entities, rows, features, embeddings)
        return dataclasses.replace(self, model=model, cache=cache)


def fold_in_entities(
    model: LoadedModel,
    facts: np.ndarray,
    count: int,
    cache: RowCache,
    priors: np.ndarray | None = None,
) -> tuple[np.ndarray, RowCache]:
    """Computes the rows of the `count` entities whose ids follow the model's own.

    It goes breadth-first through the `[n, 3]` facts, and computes each entity from its neighbours
    at a lower depth. It then continues from those of the first entities that it has not reached,
    and that have a row in `priors`.

    Returns:
        `[count, dim + biases]` rows, NaN where no chain of facts leads, and the next `cache`.
    """
    architecture, first_id = model.description["architecture"], len(model.entities)
    dim, num_relations = architecture["dim"], len(model.relations)
    rows = np.full((count, dim + 2 * architecture["bias"]), np.nan, np.float32)
    all_facts = facts if model.known_facts is None else np.concatenate([model.known_facts, facts])
    degrees = np.bincount(all_facts[:, ::2].ravel(), minlength=first_id + count)
    queries, edges = add_reciprocals(facts, num_relations), collections.defaultdict(list)
    for entity, relation, neighbor in queries[queries[:, 0] >= first_id].tolist():
        edges[entity].append((relation, neighbor))
    max_norm = np.sqrt(decode_column(model.program.arrays, "squared_norms").max())

    def get_inputs(entity: int) -> list[tuple[tuple, int]]:
        """A new neighbour is identified by its row, as its id depends on the other new labels."""
        inputs = [
            ((r, x, b"") if x < first_id else (r, NO_ID, rows[x - first_id].tobytes()), x)
            for r, x in edges[entity]
            if x < first_id or x in visited
        ]
        # The signature takes a limited number of facts. Rare neighbours are the most informative.
        return sorted(sorted(inputs, key=lambda x: (degrees[x[1]], x[0]))[:MAX_NEW_FACTS])

    def compute_row(inputs: list[tuple[tuple, int]]) -> np.ndarray:
        new_facts = np.full((MAX_NEW_FACTS, 3), NO_ID)
        new_facts[: len(inputs)] = [(*divmod(key[0], num_relations)[::-1], x) for key, x in inputs]
        outputs = program.call("fold_in", new_facts=new_facts)
        row = np.append(outputs["vectors"], outputs.get("biases", np.zeros(0, np.float32)))
        if visited:  # a vector may be longer than its neighbours', which compounds along a chain
            row[:dim] /= max(1.0, np.linalg.norm(row[:dim]) / max_norm)
        return row

    visited: set[int] = set()
    computed: dict[tuple, np.ndarray] = {}
    frontier = {entity for entity, own in edges.items() if any(x < first_id for _, x in own)}
    seeds = set(range(first_id, first_id + (0 if priors is None else len(priors))))
    while frontier or (seeds := seeds - visited):
        if not frontier and priors is not None:
            indices = np.array([*seeds]) - first_id
            rows[indices] = priors[indices]
            visited |= seeds
            frontier = {x for entity in seeds for _, x in edges[entity] if x >= first_id} - visited
        inputs = {entity: get_inputs(entity) for entity in frontier}
        keys = {entity: tuple(key for key, _ in inputs[entity]) for entity in frontier}
        missing = {key: inputs[entity] for entity, key in keys.items() if key not in cache}
        program = model.program
        if missing and visited:
            # `fold_in` moves a vector towards its nearest entities, which must be trained ones.
            arrays = _append_rows(model, np.nan_to_num(rows))
            norms = arrays["squared_norms"]
            norms[first_id:] = 1e30 if norms.dtype == np.float32 else np.iinfo(norms.dtype).max
            program = program.with_arrays(arrays)
        computed |= zip(missing, parallel_map(compute_row, list(missing.values())), strict=True)
        for entity, key in keys.items():
            rows[entity - first_id] = computed[key] = (cache if key in cache else computed)[key]
        visited |= frontier
        frontier = {x for entity in frontier for _, x in edges[entity] if x >= first_id} - visited
    return rows, computed


def _append_rows(model: LoadedModel, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the model's entity arrays followed by `rows`, in the same quantization."""
    stored, dim = model.program.arrays, model.description["architecture"]["dim"]
    encoded = encode_entities(rows[:, :dim], rows[:, dim:], get_quantization(stored), like=stored)
    return concatenate_encoded(stored, encoded)


def _concatenate(first: Vocabulary, second: Vocabulary) -> Vocabulary:
    parts = first, second
    names = [name for x in parts for name in x.names or [""] * len(x)]
    return Vocabulary([*first, *second], "entity", names if first.names or second.names else None)


def _build_model(
    base: LoadedModel,
    triples: np.ndarray,
    entities: Vocabulary,
    rows: np.ndarray,
    features: EntityFeatures | None,
    embeddings: np.ndarray,
) -> LoadedModel:
    """Adds the `triples`, and the `rows` and the `features` of the new `entities`."""
    known = triples if base.known_facts is None else np.concatenate([base.known_facts, triples])
    index, stored = FactIndex.from_triples(known, len(base.relations)), base.program.arrays
    try:
        arrays = {
            name: encode_ids(values, stored[name].dtype)
            for name, values in build_fact_arrays(index, len(entities)).items()
            if name in stored
        }
        if features and base.feature_schema:
            arrays |= append_features(base, features, embeddings)
    except OverflowError:
        raise UserError(
            f"{len(rows):,} new entities overflow this export's ids. Give them to its run."
        ) from None
    categories = base.categories
    if categories and features and (added := features.select_categories()):
        categories = categories.append(added)
    architecture = base.description["architecture"] | {"num_entities": len(entities)}
    return base.copy_with(
        arrays | (_append_rows(base, rows) if len(rows) else {}),
        entities=entities,
        description=base.description | {"architecture": architecture},
        categories=categories,
        known_facts=known,
        known_index=index,
        has_new_facts=True,
    )
