"""A run directory as a `LoadedModel`. With its TFLite program it answers without TensorFlow."""

import json
import zipfile
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tfkge.data import EntityFeatures, Vocabulary
from tfkge.data.graph import SPLITS
from tfkge.reranking.config import SearchConfig
from tfkge.reranking.evidence import Evidence
from tfkge.reranking.index_arrays import build_fact_arrays
from tfkge.reranking.mining import Rules
from tfkge.retrieval.backend import ScoringBackend
from tfkge.serving.arrays import encode_calibration, encode_entities, list_signatures
from tfkge.serving.loaded_model import LoadedModel
from tfkge.serving.program import Program
from tfkge.serving.tflite.runtime import LiteProgram, Template
from tfkge.storage import arrays
from tfkge.storage.run_directory import (
    CALIBRATION,
    EVIDENCE,
    FEATURE_ENCODER,
    FEATURE_INDEX,
    PROGRAM,
    REFIT_FEATURE_ENCODER,
    WEIGHTS,
    Run,
)
from tfkge.utils.files import write_atomically
from tfkge.utils.model_names import get_model_names

if TYPE_CHECKING:
    from tfkge.models.link_model import LinkModel
    from tfkge.serving.inference_graph import Formulas

# The numbers of scores from which compiled ranking repays compiling, and importing TensorFlow.
_COMPILATION_COST, _IMPORT_COST = 5e7, 4e9


class RunModel(LoadedModel):
    """The model of a run, from a snapshot of its files that is taken here.

    Args:
        held_out: use the weights from before any refit, with only the training facts known.
        is_trained_here: this process trained the run, so compiled ranking costs no import.
    """

    def __init__(self, run: Run, held_out: bool = False, is_trained_here: bool = False) -> None:
        self._is_trained_here = is_trained_here
        self.run, self.held_out = run.take_snapshot(), held_out
        self.entities, self.relations = self._read_vocabularies()
        self.weights_name = self.run.get_weights_name(held_out)

    @cached_property
    def description(self) -> dict[str, Any]:  # type: ignore[override]
        broadcasts = self.run.read_weights_metadata(self.weights_name).get("broadcasts")
        if broadcasts is None:  # format version 1 did not store it
            broadcasts = self.build_formulas().model.scorer.broadcasts
        return {
            "architecture": self.run.architecture(),
            "broadcasts": broadcasts,
            "quantize": "none",
            "graph": self.run.fingerprint,
            "learnt": ["train"] if self.weights_name == WEIGHTS else list(SPLITS),
            "reranks": bool(self.evidence and self.evidence.reranks),
        } | ({"features": self._feature_columns} if self._feature_columns else {})

    @cached_property
    def known_facts(self) -> np.ndarray:  # type: ignore[override]
        return self.run.graph.train if self.held_out else self.run.graph.all_triples()

    @cached_property
    def categories(self) -> EntityFeatures | None:  # type: ignore[override]
        return self.run.graph.features and self.run.graph.features.select_categories()

    @cached_property
    def feature_formats(self) -> list[dict[str, Any]] | None:  # type: ignore[override]
        return self.run.graph.features.get_schema() if self.run.graph.features else None

    @cached_property
    def calibration(self) -> dict[str, Any] | None:  # type: ignore[override]
        stored = self.run.calibration
        with arrays.report_corruption(self.run.path / CALIBRATION):
            key = "held_out" if self.held_out and "held_out" in (stored or ()) else "missing"
            return stored and stored[key] | {"known_is_certain": stored["known_is_certain"]}

    @cached_property
    def evidence(self) -> Evidence | None:
        if not self.run.has_file(EVIDENCE):
            return None
        file = self.run.get_file(EVIDENCE)
        stored, metadata = arrays.read(file), arrays.read_metadata(file)
        rules = Rules(*(stored.pop(f"rules.{name}") for name in Rules._fields))
        flags = metadata["reranks"], metadata.get("uses_features", False)
        return Evidence(rules, SearchConfig(**metadata["search"]), stored, *flags)

    @cached_property
    def held_out_view(self) -> "RunModel":
        return RunModel(self.run, True, self._is_trained_here)

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        stored = self._read_program_arrays()
        if self.run.has_file(PROGRAM):
            with arrays.report_corruption(self.run.get_file(PROGRAM)):
                return LiteProgram.bind(self._read_template(), stored)

        from tfkge.serving.tensorflow_program import TensorFlowProgram

        signatures = list_signatures(stored, on_device=False)
        return TensorFlowProgram(self._build_program_formulas(), stored, signatures)

    def read_weights(self) -> dict[str, np.ndarray]:
        """Reads the tables `entities`, `biases`, `relations` and `shared`."""
        self.run.read_weights_metadata(self.weights_name)
        return arrays.read(self.run.get_file(self.weights_name))

    def read_feature_arrays(self) -> dict[str, np.ndarray]:
        """Reads the feature index and the encoder, if the re-ranker reads entity features."""
        if not self._feature_columns:
            return {}
        name = FEATURE_ENCODER if self.weights_name == WEIGHTS else REFIT_FEATURE_ENCODER
        file = self.run.get_file(name)
        weights = arrays.read(file, arrays.read_metadata(file)["inference"])
        index = arrays.read(self.run.get_file(FEATURE_INDEX))
        return index | {f"encoder_{name}": values for name, values in weights.items()}

    def build_model(self) -> "LinkModel":
        """Builds a new Keras model from the loaded weights. Changing it changes nothing here."""
        return self.run.build_model(self.held_out)

    def build_formulas(self, **fields: Any) -> "Formulas":
        """Builds the model's `Formulas` with these `fields`. This imports TensorFlow."""
        from tfkge.serving.inference_graph import Formulas

        formulas = Formulas.from_architecture(self.run.architecture(), **fields)
        self.run.validate_layout(formulas.model)
        return formulas

    def backend(self, scores: float = 0, entities: np.ndarray | None = None) -> ScoringBackend:
        # A user's model answers from the program even where its class is not imported.
        has_class = self.description["architecture"]["model"].partition("@")[0] in get_model_names()
        min_scores = _COMPILATION_COST if self._is_trained_here else _IMPORT_COST
        if scores < min_scores or not has_class or self.has_new_facts:
            return super().backend()
        return self._compiled_backend.select_fastest(entities)

    def set_evidence(self, evidence: Evidence | None) -> None:
        """Replaces the evidence. A loaded program must have been built for the same arrays."""
        self.evidence = evidence
        vars(self).pop("description", None)
        if evidence and "program" in vars(self):
            self.program = self.program.with_arrays(evidence.arrays)

    def save_evidence(self) -> None:
        if evidence := self.evidence:
            rules = {f"rules.{name}": values for name, values in evidence.rules._asdict().items()}
            metadata = {"search": evidence.search._asdict(), "reranks": evidence.reranks}
            metadata["uses_features"] = evidence.uses_features
            arrays.write(self.run.path / EVIDENCE, rules | evidence.arrays, metadata)

    def save_program(self) -> None:
        """Converts and stores the signatures that Python calls, if TFLite has their operations."""
        from tfkge.serving.tflite.converter import UnsupportedOperationError, convert_to_template

        stored = self._read_program_arrays()
        signatures = list_signatures(stored, on_device=False)
        try:
            template = convert_to_template(self._build_program_formulas(), stored, signatures)
        except UnsupportedOperationError:
            return
        slots = json.dumps(template.slots).encode()
        members = {"graph.tflite": template.flatbuffer, "slots.json": slots}
        with (
            write_atomically(self.run.path / PROGRAM) as path,
            zipfile.ZipFile(path, "w") as archive,
        ):
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        self.program = LiteProgram.bind(template, stored)

    @property
    def _feature_columns(self) -> list[dict[str, Any]] | None:
        if not (self.evidence and self.evidence.uses_features):
            return None
        return arrays.read_metadata(self.run.get_file(FEATURE_INDEX))["columns"]

    @cached_property
    def _compiled_backend(self) -> Any:
        from tfkge.retrieval.compiled_backend import CompiledBackend

        return CompiledBackend(self.build_model())

    def _build_program_formulas(self) -> "Formulas":
        search = self.evidence.search if self.evidence else SearchConfig()
        return self.build_formulas(search=search, schema=self.feature_schema, outputs_features=True)

    def _read_vocabularies(self) -> tuple[Vocabulary, Vocabulary]:
        return self.run.graph.entities, self.run.graph.relations

    def _read_template(self) -> Template:
        with arrays.open_archive(self.run.get_file(PROGRAM)) as archive:
            return Template(archive.read("graph.tflite"), json.loads(archive.read("slots.json")))

    def _read_program_arrays(self) -> dict[str, np.ndarray]:
        stored = self.read_weights()
        stored |= encode_entities(stored.pop("entities"), stored.pop("biases"), "none")
        with arrays.report_corruption(self.run.path / CALIBRATION):
            has_curves = bool(self.evidence and self.evidence.has_calibrated_scores)
            stored |= encode_calibration(self.calibration, len(self.relations), has_curves)
        if self.evidence and self.known_index:
            stored |= build_fact_arrays(self.known_index, len(self.entities))
            stored |= self.evidence.arrays | self.read_feature_arrays()
        return {name: values for name, values in stored.items() if values.size}
