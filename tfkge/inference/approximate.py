"""Approximate search of a run: where it applies, and the indexes that are cached in the run."""

import contextlib
import logging
import threading
from functools import cached_property
from typing import Any

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.inference.candidate_filter import CandidateFilter, Candidates
from tfkge.inference.pipeline import Pipeline
from tfkge.retrieval import approximate
from tfkge.retrieval.approximate import ApproximateRetriever, Clusters
from tfkge.retrieval.backend import InnerProductBackend
from tfkge.retrieval.top_k import Retriever
from tfkge.serving.loaded_model import LoadedModel
from tfkge.storage import arrays
from tfkge.storage.mapped_model import MappedRunModel
from tfkge.storage.run_directory import PROGRAM
from tfkge.storage.run_model import RunModel
from tfkge.utils.errors import ParameterError, UserError
from tfkge.utils.files import FileSnapshot, WriteError

_log = logging.getLogger(__name__)


class ApproximateSearch:
    """The indexes of `model`, each of which is built or read at its first use."""

    def __init__(self, model: LoadedModel) -> None:
        self._source, self._lock = model, threading.Lock()
        self._indexes: dict[str, Any] = {}

    def open_model(self, candidates: Candidates) -> MappedRunModel:
        """Returns the model to search, or raises if approximate search cannot apply."""
        if candidates is not None:
            raise ParameterError("{approximate=true} searches all entities, so omit {candidates}.")
        return self._model

    def make_pipeline(self, evidence: bool, candidates: Candidates) -> Pipeline:
        """Makes a `Pipeline` that retrieves approximately, or raises if it cannot."""
        model = self.open_model(candidates)
        pipeline = _ApproximatePipeline(self, model, evidence)
        if pipeline.reranks:
            raise ParameterError(
                "Re-ranking scores every entity, so {approximate=true} needs {evidence=false}."
            )
        if not model.is_linear:
            raise ParameterError(
                "{approximate=true} needs scores that are inner products or squared Euclidean "
                "distances, and those of {} are not. Omit it.",
                model.description["architecture"]["model"],
            )
        return pipeline

    def make_retriever(
        self, name: str, backend: InnerProductBackend, excluded: FactIndex | None
    ) -> Retriever:
        """Makes a retriever on the index `name`, which must always have the same `backend`."""
        with self._lock:
            if name not in self._indexes:
                clusters = self._load_clusters(name, backend)
                self._indexes[name] = approximate.build_index(backend, clusters)
            else:  # a command makes only one call, for which scanning is faster
                self._model.build_lookup_indexes()
        return ApproximateRetriever(backend, self._indexes[name], excluded)

    @cached_property
    def _model(self) -> MappedRunModel:
        model = self._source
        if not (isinstance(model, RunModel) and model.run.has_file(PROGRAM)):
            raise ParameterError(
                "{approximate=true} needs a finished run directory with its {}.", PROGRAM
            )
        if model.has_new_facts:
            raise ParameterError(
                "{approximate=true} indexes the run alone, so omit {new_facts} and {new_entities}."
            )
        approximate.import_faiss()
        is_mapped = isinstance(model, MappedRunModel)
        return model if is_mapped else MappedRunModel(model.run, model.held_out)  # type: ignore[return-value]

    def _load_clusters(self, name: str, backend: InnerProductBackend) -> Clusters:
        """Reads the cached clusters. Missing, damaged or outdated ones are computed and cached."""
        run, weights_name = self._model.run, self._model.weights_name
        weights, path = run.get_file(weights_name), run.path / "index" / f"{name}-{weights_name}"
        with arrays.open_archive(weights) as archive:
            metadata = {"weights": [entry.CRC for entry in archive.infolist()]}
        with contextlib.suppress(UserError, OSError):
            if arrays.read_metadata(cache := FileSnapshot(path)) == metadata:
                return Clusters(**arrays.read(cache))
        _log.info(f"Clustering {backend.num_entities:,} entities, once, for {path}.")
        clusters = approximate.cluster_entities(backend)
        try:
            if isinstance(weights, FileSnapshot) and weights.is_current:
                arrays.write(path, clusters._asdict(), metadata)
        except WriteError as error:
            _log.warning(f"{error} The next process will cluster the entities again.")
        return clusters


class _ApproximatePipeline(Pipeline):
    def __init__(self, search: ApproximateSearch, model: MappedRunModel, evidence: bool) -> None:
        super().__init__(model, evidence)
        self._search, self._make_linear_backend = search, model.make_linear_backend

    def make_retriever(
        self,
        query_count: int,
        pool: np.ndarray,
        excluded: FactIndex | None,
        allowed: CandidateFilter,
    ) -> Retriever:
        return self._search.make_retriever("scores", self._make_linear_backend(), excluded)
