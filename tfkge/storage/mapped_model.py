"""A large run as a `LoadedModel` that memory-maps its tables, and reads what each query needs."""

import json
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np

from tfkge.data import Vocabulary
from tfkge.data.graph import SPLITS
from tfkge.data.lazy_vocabulary import LazyVocabulary
from tfkge.retrieval.backend import ScoringBackend
from tfkge.retrieval.mapped_backend import MappedLinearBackend
from tfkge.serving.arrays import encode_calibration, encode_entities
from tfkge.serving.loaded_model import SignatureBackend, make_query_inputs
from tfkge.serving.program import Program, convert_inputs
from tfkge.serving.tflite.runtime import Template
from tfkge.storage import arrays
from tfkge.storage.mapped_facts import MappedFacts
from tfkge.storage.run_directory import CALIBRATION, GRAPH, PROGRAM, Run
from tfkge.storage.run_model import RunModel
from tfkge.utils.files import FileSnapshot

_MIN_MAPPED_BYTES = 2**26  # of the weights; smaller ones are copied in under 0.1 s


def open_run_model(run: Run, held_out: bool) -> RunModel:
    """Opens `run` for inference, with its tables memory-mapped if they are large."""
    run = run.take_snapshot()
    size = run.get_file(run.get_weights_name(held_out)).stat().st_size if run.is_finished else 0
    is_mapped = size >= _MIN_MAPPED_BYTES and run.has_file(PROGRAM)
    return (MappedRunModel if is_mapped else RunModel)(run, held_out)


class MappedRunModel(RunModel):
    """Gives a `RunModel`'s answers, and loads whole tables only for the calls that need them.

    The run must have its TFLite program. A copy with new facts is wholly in memory.
    """

    @cached_property
    def is_linear(self) -> bool:
        """Whether the similarity is `linear_in_candidates`. Formats 1 and 2 need TensorFlow."""
        stored = self.run.read_weights_metadata(self.weights_name).get("linear")
        if stored is None:
            return getattr(self.build_formulas().model.scorer.similarity, "is_linear", False)
        return stored

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        return _LazyProgram(self)

    def read_weights(self) -> dict[str, np.ndarray]:
        self._get_snapshot(self.weights_name).validate_unchanged()
        return dict(self._tables)

    def vectors(self, entities: np.ndarray) -> np.ndarray:
        if self.has_new_facts:
            return super().vectors(entities)
        return self.read_weights()["entities"][entities]

    def select_known_facts(self, entities: np.ndarray) -> np.ndarray | None:
        if self.has_new_facts:
            return self.known_facts
        self._get_snapshot(GRAPH).validate_unchanged()
        return self._facts.select(entities)

    def build_lookup_indexes(self) -> None:
        """Indexes the labels and the facts in memory, so that later queries scan neither."""
        self._get_snapshot(GRAPH).validate_unchanged()
        self._facts.build_index()
        self.entities.build_index()

    def backend(self, scores: float = 0, entities: np.ndarray | None = None) -> ScoringBackend:
        backend = super().backend(scores, entities)
        if isinstance(backend, SignatureBackend):
            if not self.has_new_facts and self._has_linear_flag:
                return self.make_linear_backend()
            backend.tile_width *= 8  # a large table has few queries for each tile
        return backend

    def make_linear_backend(self) -> MappedLinearBackend:
        """Makes a backend for immediate use. The model must be `is_linear`."""

        def score_rows(vectors: np.ndarray, biases: np.ndarray, relations: np.ndarray) -> Any:
            queries = np.column_stack([np.arange(len(relations)), relations])
            inputs = make_query_inputs(queries, len(self.relations))
            inputs["candidates"] = np.arange(len(vectors))
            return self.call_on_rows("score_candidates", vectors, biases, inputs)["scores"]

        tables = self.read_weights()
        return MappedLinearBackend(
            tables["entities"], tables["biases"], len(self.relations), score_rows
        )

    def call_on_rows(
        self, signature: str, vectors: np.ndarray, biases: np.ndarray, inputs: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Calls a `signature` of the embedding alone, with these rows as the entity table."""
        stored = self._relation_arrays | encode_entities(vectors, biases, "none")
        runner = self._template.load_partially(stored).get_signature_runner(signature)
        return runner(**convert_inputs(inputs))

    @cached_property
    def signature_names(self) -> list[str]:
        return list(self._template.load_partially({}).get_signature_list())

    @cached_property
    def bound_program(self) -> Program:
        """The program with a copy of every array."""
        return RunModel.program.func(self)  # type: ignore[attr-defined]

    @cached_property
    def _has_linear_flag(self) -> bool:
        return self.run.read_weights_metadata(self.weights_name).get("linear", False)

    @cached_property
    def _template(self) -> Template:
        return self._read_template()

    @cached_property
    def _tables(self) -> dict[str, np.ndarray]:
        self.run.read_weights_metadata(self.weights_name)
        return arrays.map_arrays(self._get_snapshot(self.weights_name))

    @cached_property
    def _relation_arrays(self) -> dict[str, np.ndarray]:
        with arrays.report_corruption(self.run.path / CALIBRATION):
            stored = encode_calibration(self.calibration, len(self.relations), has_curves=False)
        return stored | {name: self.read_weights()[name].copy() for name in ("relations", "shared")}

    @cached_property
    def _facts(self) -> MappedFacts:
        names = [f"{split}.int32" for split in SPLITS[: 1 if self.held_out else None]]
        members = arrays.map_members(self._get_snapshot(GRAPH), names).values()
        return MappedFacts([np.frombuffer(x, "<i4").reshape(-1, 3) for x in members])

    def _get_snapshot(self, name: str) -> FileSnapshot:
        return cast(FileSnapshot, self.run.get_file(name))

    def _read_vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        file = self._get_snapshot(GRAPH)
        with arrays.open_archive(file) as archive:
            fingerprint = json.loads(archive.read("graph.json")).get("fingerprint")
        if fingerprint != self.run.fingerprint:  # absent before format 3, or of another run
            return super()._read_vocabularies()
        entities, relations = arrays.map_members(file, ["entities.json", "relations.json"]).values()
        return LazyVocabulary(bytes(entities)), Vocabulary.from_bytes(bytes(relations), "relation")


class _LazyProgram:
    """A `Program` that scores triples from their rows, and binds the tables for the rest."""

    def __init__(self, model: MappedRunModel) -> None:
        self._model = model

    @property
    def signatures(self) -> Collection[str]:
        return self._model.signature_names

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:
        return self._model.bound_program.arrays

    def call(self, signature: str, **inputs: Any) -> dict[str, np.ndarray]:
        model = self._model
        is_separate = "score_embedding" in self.signatures
        is_embedding = signature == ("score_embedding" if is_separate else "score_triples")
        if not is_embedding or not len(inputs["triples"]):
            return model.bound_program.call(signature, **inputs)
        triples, tables = np.array(inputs["triples"]), model.read_weights()
        ids, triples[:, ::2] = np.unique(triples[:, ::2], return_inverse=True)
        rows = tables["entities"][ids], tables["biases"][ids]
        return model.call_on_rows(signature, *rows, {"triples": triples})

    def with_arrays(self, changed: Mapping[str, np.ndarray]) -> Program:
        return self._model.bound_program.with_arrays(changed)
