"""Converts queries from labels to ids. An invalid query does not affect the others."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfkge.data import read_queries
from tfkge.serving.loaded_model import LoadedModel
from tfkge.utils.errors import Parameter, ParameterError, UserError

BLANK = -1  # the id of a query's unknown

_MAX_SUGGESTIONS = 5  # a search for the nearest names is slow

# A file, a DataFrame, or (head, relation, tail) rows with "?" or None for the unknown.
QueryRows = str | os.PathLike | Iterable[Sequence[str | int | None]]


class Queries(NamedTuple):
    numbers: np.ndarray  # [n]: each query's position in the input, from 1
    triples: np.ndarray  # [n, 3] ids, with at most one BLANK
    problems: list[str]  # a message for each skipped query


def encode_query(model: LoadedModel, head: Any, relation: Any, tail: Any) -> Queries:
    """Encodes one query, and raises if it is invalid."""
    return Queries(
        np.array([1]), np.array([_encode_query(model, head, relation, tail)], np.int32), []
    )


def encode_queries(model: LoadedModel, rows: QueryRows, **reading: Any) -> Queries:
    """Encodes the valid `rows`. `reading` holds the `ReadOptions` of a file or a DataFrame."""
    prefix, numbered = _number_rows(rows, model.relations.labels, reading)
    lines, heads, relations, tails = zip(*numbered, strict=True) if numbered else [()] * 4
    ids = [model.entities.ids(heads), model.relations.ids(relations), model.entities.ids(tails)]
    triples = np.stack(ids, axis=1)
    blank = np.array([_find_blanks(row[1:]) for row in numbered], bool).reshape(-1, 3)
    unknown = (triples < 0) & ~blank
    is_invalid = unknown.any(1) | (blank.sum(1) > 1)
    triples[blank] = BLANK

    problems: list[str] = []
    for row in np.flatnonzero(is_invalid):
        if len(problems) < _MAX_SUGGESTIONS or not unknown[row].any():
            reason = _describe_error(model, *numbered[row][1:])
        else:
            reason = f"Unknown or ambiguous name {numbered[row][1 + unknown[row].argmax()]!r}."
        problems.append(f"{prefix} {lines[row]}: {reason}")
    return Queries(np.flatnonzero(~is_invalid) + 1, triples[~is_invalid], problems)


def _number_rows(
    rows: Any, relations: list[str], reading: dict[str, Any]
) -> tuple[str, list[tuple]]:
    """Returns the prefix of error messages, and each row as (number, head, relation, tail)."""
    if isinstance(rows, str | os.PathLike):
        return f"{rows}, line", read_queries(rows, relations, **reading)
    if any(hasattr(rows, name) for name in ("iloc", "collect_schema", "column_names", "keys")):
        return "Query", read_queries(rows, relations, **reading)
    if reading:
        raise ParameterError(
            "{} applies only to a file of queries.", Parameter(next(iter(reading)))
        )
    numbered = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, tuple | list | np.ndarray) or len(row) != 3:
            raise UserError(f"Query {number} is not (head, relation, tail): {row!r:.100}.")
        numbered.append((number, *row))
    return "Query", numbered


def _find_blanks(triple: Sequence[Any]) -> list[bool]:
    """Finds the unknown positions. Beside None, "?" is an ordinary label."""
    blank = None if None in triple else "?"
    return [label == blank for label in triple]


def _encode_query(model: LoadedModel, *triple: Any) -> list[int]:
    blanks = _find_blanks(triple)
    if sum(blanks) > 1:
        raise UserError("A query needs two of a head, a relation and a tail, or all three.")
    parts = zip((model.entities, model.relations, model.entities), triple, blanks, strict=True)
    return [BLANK if is_blank else vocabulary.id(label) for vocabulary, label, is_blank in parts]


def _describe_error(model: LoadedModel, head: Any, relation: str, tail: Any) -> str:
    try:
        _encode_query(model, head, relation, tail)
    except UserError as error:
        return str(error)
    raise AssertionError("the query is valid")
