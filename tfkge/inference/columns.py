"""Formats scored triples as table columns: labels, probabilities, explanations and names."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tfkge.data import Vocabulary
from tfkge.inference.pipeline import Pipeline
from tfkge.inference.reasons import Explanation, ReasonFormatter, compute_reasons
from tfkge.serving.loaded_model import LoadedModel
from tfkge.utils.tables import Column, Table


class Predictions(Table):
    """A `Table` of answers.

    Args:
        columns: a list or an array for each name.
        problems: an error message for each invalid query.
    """

    def __init__(self, columns: Mapping[str, Column], problems: Sequence[str] = ()) -> None:
        super().__init__(columns)
        self.problems = list(problems)


def make_score_columns(
    scores: np.ndarray, probabilities: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Makes the column `score`, and `probability` if there are `probabilities`."""
    return {"score": scores} | ({} if probabilities is None else {"probability": probabilities})


def make_triple_columns(
    model: LoadedModel, triples: np.ndarray, values: Mapping[str, Column]
) -> dict[str, Column]:
    """Makes the label columns of `[n, 3]` `triples`, then `values`, then the display names."""
    vocabularies = model.entities, model.relations, model.entities
    id_columns = zip(vocabularies, triples.T, strict=True)
    return make_label_columns(
        dict(zip(("head", "relation", "tail"), id_columns, strict=True)), values
    )


def make_label_columns(
    id_columns: Mapping[str, tuple[Vocabulary, np.ndarray]], values: Mapping[str, Column]
) -> dict[str, Column]:
    """Makes a label column for each of `id_columns`, then `values`, then the display names."""
    labels, names = {}, {}
    for column, (vocabulary, ids) in id_columns.items():
        labels[column] = vocabulary.get_labels(ids)
        if vocabulary.has_readable_names:
            names[f"{column}_name"] = list(map(functools.cache(vocabulary.readable), ids.tolist()))
    return {**labels, **values, **names}


def make_explanation_column(
    pipeline: Pipeline, queries: np.ndarray, probabilities: np.ndarray | None = None
) -> dict[str, list[Explanation]]:
    """Makes the column `because` for `[n, 3]` (entity, relation or reciprocal, answer) `queries`.

    With their `[n]` `probabilities`, a cell says why its figures are far from its probability.
    """
    formatter, cells = ReasonFormatter(pipeline.model), []
    values = [None] * len(queries) if probabilities is None else probabilities.tolist()
    rows = zip(queries.tolist(), compute_reasons(pipeline.model, queries), values, strict=True)
    for query, (reasons, conflict, codes), value in rows:
        feature_reasons = [formatter.format_feature_reason(query, code) for code in codes]
        cells.append(formatter.format_reasons(query, reasons, conflict, value, feature_reasons))
    return {"because": cells}
