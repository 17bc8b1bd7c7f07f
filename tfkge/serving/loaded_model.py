"""The interface that a run and an export share for inference."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from tfkge.data import EntityFeatures, Vocabulary
from tfkge.data.facts import FactIndex
from tfkge.features.schema import FeatureSchema
from tfkge.retrieval.backend import ScoringBackend, TileScorer
from tfkge.retrieval.tiles import split_into_batches, validate_finite
from tfkge.serving.program import Program

_MAX_BATCH_ELEMENTS = 2**22


class LoadedModel:
    """A run or an export. Labels can be looked up before the program is loaded.

    Attributes:
        description: the `architecture`, whether its similarity `broadcasts`, `quantize`, the
            fingerprint of its `graph`, the splits of that graph that the embedding has `learnt`,
            whether it `reranks` by evidence, and the columns of any entity `features`.
        known_facts: int32 `[n, 3]`, the facts that it carries, or None. They are its evidence and
            are filtered from suggestions. A held-out model carries only the training facts.
        calibration: with the `assumption` behind its probabilities; None if it gives none.
    """

    description: dict[str, Any]
    entities: Vocabulary
    relations: Vocabulary
    program: Program
    known_facts: np.ndarray | None
    calibration: dict[str, Any] | None
    carries_graph = True  # False if `known_facts` are only those that were added to it
    has_new_facts = False
    categories: EntityFeatures | None = None  # the categorical columns of its entity features
    feature_formats: list[dict[str, Any]] | None = None  # to parse the rows of new entities

    @property
    def feature_schema(self) -> FeatureSchema | None:
        """The columns of the entity features that its re-ranker reads."""
        columns = self.description.get("features")
        return columns and FeatureSchema.from_json(columns)

    @property
    def is_monotonic(self) -> bool:
        """Whether probabilities never rise down a list, as they may in format versions 1 and 2."""
        return self.calibration is None or self.calibration.get("is_monotonic", False)

    @cached_property
    def known_index(self) -> FactIndex | None:
        facts = self.known_facts
        return None if facts is None else FactIndex.from_triples(facts, len(self.relations))

    def select_known_facts(self, entities: np.ndarray) -> np.ndarray | None:
        """Returns at least those `known_facts` that have one of `entities` at either end."""
        return self.known_facts

    def backend(self, scores: float = 0, entities: np.ndarray | None = None) -> ScoringBackend:
        """Returns the embedding's fastest backend for about that many `scores`.

        If only the sorted `entities` will be candidates, the backend may omit the others.
        """
        return SignatureBackend(self)

    def vectors(self, entities: np.ndarray) -> np.ndarray:
        """Looks up the `[n, dim]` vectors of `[n]` ids."""
        return self.program.call("vectors", entities=entities)["vectors"]

    def copy_with(self, arrays: Mapping[str, np.ndarray], **attributes: Any) -> Self:
        """Returns a copy with these `arrays` in its program, and these `attributes`."""
        program = self.program.with_arrays(arrays)
        model = copy.copy(self)
        vars(model).update(attributes, program=program)
        return model


class SignatureBackend:
    """A `ScoringBackend` on the signature `score_candidates`."""

    tile_width = 1024

    def __init__(self, model: LoadedModel) -> None:
        self._program, architecture = model.program, model.description["architecture"]
        self.num_entities: int = architecture["num_entities"]
        self.num_relations: int = architecture["num_relations"]
        self._elements_per_score = architecture["dim"] if model.description["broadcasts"] else 1

    def encode(self, queries: np.ndarray) -> TileScorer:
        def score_tile(candidates: np.ndarray) -> np.ndarray:
            batch_size = max(1, _MAX_BATCH_ELEMENTS // (len(candidates) * self._elements_per_score))
            batches = (
                make_query_inputs(batch, self.num_relations)
                for batch in split_into_batches(queries, batch_size)
            )
            tiles = [
                self._program.call("score_candidates", **inputs, candidates=candidates)["scores"]
                for inputs in batches
            ]
            return validate_finite(np.vstack(tiles) if len(tiles) > 1 else tiles[0])

        return score_tile


def make_query_inputs(queries: np.ndarray, num_relations: int) -> dict[str, np.ndarray]:
    """Converts `[batch, 2]` queries, with reciprocal relation ids, to a signature's inputs."""
    directions, relations = np.divmod(queries[:, 1], num_relations)
    return {"entities": queries[:, 0], "relations": relations, "directions": directions}
