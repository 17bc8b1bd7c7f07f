"""Nearest neighbors of an entity, by the cosine similarity of the vectors."""

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.inference.approximate import ApproximateSearch
from tfkge.inference.columns import make_label_columns
from tfkge.retrieval.backend import TileScorer
from tfkge.retrieval.top_k import Answers, BruteForceRetriever, Retriever, validate_result_size
from tfkge.serving.loaded_model import LoadedModel
from tfkge.utils.tables import Table


def find_neighbors(
    model: LoadedModel,
    ids: np.ndarray,
    top_k: int,
    pool: np.ndarray,
    search: ApproximateSearch | None = None,
) -> Table:
    """Finds the `top_k` nearest of the sorted `pool` to each of `ids`, other than itself.

    With `search`, the result is approximate, and `pool` must hold every entity.
    """
    self_loops = np.column_stack([ids, np.zeros_like(ids), ids])
    backend, excluded, k = _CosineBackend(model), FactIndex(self_loops), min(top_k, len(pool))
    validate_result_size(len(ids) * k)
    retriever: Retriever = BruteForceRetriever(backend, pool, excluded)
    if search:
        retriever = search.make_retriever("cosine", backend, excluded)
    top = Answers.from_padded(*retriever.search(self_loops[:, :2], k))
    columns = {
        "entity": (model.entities, ids[top.query]),
        "neighbour": (model.entities, top.answer),
    }
    return Table({"rank": top.rank, **make_label_columns(columns, {"similarity": top.score})})


class _CosineBackend:
    """An `InnerProductBackend` that ignores the relation."""

    tile_width = 4096

    def __init__(self, model: LoadedModel) -> None:
        self._model, self.num_entities, self.num_relations = model, len(model.entities), 1

    def encode(self, queries: np.ndarray) -> TileScorer:
        return self.encode_linear(queries)[1]

    def encode_linear(self, queries: np.ndarray) -> tuple[np.ndarray, TileScorer]:
        vectors = self.gather_points(queries[:, 0])
        return vectors, lambda candidates: vectors @ self.gather_points(candidates).T

    def gather_points(self, ids: np.ndarray) -> np.ndarray:
        vectors = self._model.vectors(ids)
        return vectors / np.sqrt(np.vecdot(vectors, vectors)).clip(1e-30)[:, None]

    def augment_points(self, points: np.ndarray) -> np.ndarray:
        return points
