"""Candidate filters: all entities, a list, a category, or the observed range of each relation."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from tfkge.data import EntityFeatures, Vocabulary, read_labels
from tfkge.data.vocabulary import fold_text
from tfkge.evaluation.baselines import Popularity
from tfkge.retrieval.backend import ScoringBackend, TileScorer
from tfkge.retrieval.tiles import MASKED_SCORE
from tfkge.serving.loaded_model import LoadedModel
from tfkge.utils.errors import ParameterError, UserError, make_unknown_error

OBSERVED = "observed"

# None for all entities, "observed", "COLUMN=VALUE", the path of a file of labels, or the labels.
Candidates = str | os.PathLike | Iterable[str] | None

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CandidateFilter:
    """The permitted answers: the sorted `listed` ids, those `observed` for the relation, or all."""

    listed: np.ndarray | None = None
    observed: Popularity | None = None

    def __bool__(self) -> bool:
        return self.listed is not None or self.observed is not None

    def contains(self, relations: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Tests whether each of `[n]` `answers` is permitted for its relation."""
        if self.observed:
            return self.observed.counts(relations, answers) > 0
        return np.ones(len(answers), bool) if self.listed is None else np.isin(answers, self.listed)

    def mask_backend(self, backend: ScoringBackend) -> ScoringBackend:
        """Wraps `backend` so that it masks the answers outside the `observed` range."""
        return _MaskedBackend(backend, self.observed) if self.observed else backend


NO_FILTER = CandidateFilter()


class _MaskedBackend:
    def __init__(self, backend: ScoringBackend, observed: Popularity) -> None:
        self._backend, self._observed, self.tile_width = backend, observed, backend.tile_width
        self.num_entities, self.num_relations = backend.num_entities, backend.num_relations

    def encode(self, queries: np.ndarray) -> TileScorer:
        count_tile, score_tile = self._observed.encode(queries), self._backend.encode(queries)
        return lambda ids: np.where(count_tile(ids) > 0, score_tile(ids), MASKED_SCORE)


def is_observed(candidates: Candidates) -> bool:
    """Tests whether `candidates` selects each relation's observed range."""
    return isinstance(candidates, str) and candidates == OBSERVED


def resolve_candidates(model: LoadedModel, candidates: Candidates) -> np.ndarray | None:
    """Resolves labels, their file or COLUMN=VALUE to sorted, distinct ids. Otherwise None."""
    if (
        isinstance(candidates, str)
        and "=" in candidates
        and not Path(candidates).expanduser().is_file()
    ):
        return select_category(model.categories, candidates)
    return resolve_candidate_ids(model.entities, candidates)


def select_category(categories: EntityFeatures | None, condition: str) -> np.ndarray:
    """Returns the ids that meet a condition such as type=Gene, type=Gene|Drug or type!=Gene."""
    name, _, operand = map(str.strip, condition.partition("="))
    if categories is None:
        raise ParameterError(
            "{!r} is no file, and the model has no categorical feature. Train with one in "
            "{entity_features} or {categorical_columns}, and export with {include_facts=true}.",
            condition,
        )
    columns = {column.name: column.values for column in categories.columns}
    cells = columns[_find_matches("categorical column", name.removesuffix("!").strip(), columns)[0]]
    known = {*itertools.chain.from_iterable(cells)}
    texts = [operand] if operand in known else map(str.strip, operand.split("|"))
    selected = {x for text in texts for x in _find_matches(f"value of {name}", text, known)}
    ids = np.flatnonzero([selected.isdisjoint(cell) == name.endswith("!") for cell in cells])
    if not len(ids):
        raise UserError(f"No entity meets {condition!r}.")
    return ids


def _find_matches(kind: str, text: str, known: Collection[str]) -> list[str]:
    """Prefers an exact match to those that differ in case or accents."""
    matches = [text] if text in known else [x for x in known if fold_text(x) == fold_text(text)]
    if not matches:
        raise make_unknown_error(kind, text, sorted(known))
    return matches


def resolve_candidate_ids(entities: Vocabulary, candidates: Candidates) -> np.ndarray | None:
    """Resolves a list or a file of labels to sorted, distinct ids. Returns None for neither."""
    if candidates is None or is_observed(candidates):
        return None
    if isinstance(candidates, str | os.PathLike):
        if not (candidates := Path(candidates).expanduser()).exists():
            raise UserError(
                f"Candidates must be {OBSERVED!r}, COLUMN=VALUE or a file with a label on each "
                f"line, but the file {str(candidates)!r} does not exist."
            )
        candidates = read_labels(candidates)
    labels = list(candidates)
    if not labels:
        raise UserError("The list of candidates is empty.")
    ids = entities.ids(labels)
    if len(missing := np.flatnonzero(ids < 0)):
        try:
            entities.id(labels[missing[0]])
        except UserError as error:
            if len(missing) == len(labels):
                raise UserError(f"None of the candidates is in the vocabulary. {error}") from None
            _log.warning(f"Skipped {len(missing):,} of {len(labels):,} candidates. {error}")
    return np.unique(ids[ids >= 0])


def make_candidate_filter(
    model: LoadedModel, candidates: Candidates, relations: np.ndarray
) -> CandidateFilter:
    """Builds the filter for queries of `[n]` `relations`, which may be reciprocals."""
    if not is_observed(candidates):
        return CandidateFilter(resolve_candidates(model, candidates))
    if model.known_facts is None or not model.carries_graph:
        raise ParameterError(
            "{!r} needs the known facts, which this export does not carry. List the candidates in "
            "a file, or export again with {include_facts=true}.",
            OBSERVED,
        )
    num_relations = len(model.relations)
    facts = model.known_facts[np.isin(model.known_facts[:, 1], relations % num_relations)]
    return CandidateFilter(observed=Popularity(facts, len(model.entities), num_relations))
