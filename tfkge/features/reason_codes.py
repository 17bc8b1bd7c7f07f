"""The codes in which the graph gives reasons from features, and their sentences."""

import enum
import math
from collections.abc import Callable, Sequence

from tfkge.data.entity_features import EntityFeatures
from tfkge.features.schema import FeatureSchema
from tfkge.features.tokenization import hash_string

EARTH_RADIUS = 6_371_000  # meters


class ReasonKind(enum.IntEnum):
    """The first of a reason's four integers, which are all -1 if there is no reason.

    The others are an index into the schema's columns; the hash of a category, or a chord in meters;
    and a known answer of the query, or -1 where the comparison is with the query entity. A `PEER`
    kind compares the query entity with another entity that is known to have the answer.
    """

    SAME_NAME = 0
    ENTITY_CONTAINS_NAME = 1  # a column of the query entity contains the answer's name
    ANSWER_CONTAINS_NAME = 2  # the reverse
    SAME_CATEGORY = 3
    DISTANCE = 4
    PEER_CATEGORY = 5
    PEER_DISTANCE = 6


def list_category_values(features: EntityFeatures) -> dict[str, list[str]]:
    """Lists the distinct values of each categorical column."""
    columns = features.select("category", "categories")
    return {x.name: sorted({value for cell in x.values for value in cell}) for x in columns}


def format_reason(
    code: Sequence[int],
    entity: int,
    answer: int,
    schema: FeatureSchema,
    categories: EntityFeatures | None,
    get_name: Callable[[int], str],
    format_name: Callable[[int], str],
) -> dict[str, str]:
    """Returns the `feature` and the `text` of the reason `code`, for a query `entity`'s `answer`.

    `get_name` maps an id to its bare name, and `format_name` to one that identifies it.
    """
    kind, index, value, other = code
    column, column_kind, _ = schema.columns[index]
    verb = "contains" if column_kind == "name" else "mentions"
    match kind:
        case ReasonKind.SAME_NAME:
            text = "They have the same name."
        case ReasonKind.ENTITY_CONTAINS_NAME:
            text = f'The {column} of {format_name(entity)} {verb} "{get_name(answer)}".'
        case ReasonKind.ANSWER_CONTAINS_NAME:
            text = f'Its {column} {verb} "{get_name(entity)}".'
        case ReasonKind.SAME_CATEGORY | ReasonKind.PEER_CATEGORY:
            assert categories
            values = next(x.values for x in categories.columns if x.name == column)
            cell = values[answer if other < 0 else other]
            category = max(cell, key=lambda x: hash_string(f"{column}={x}") == value)
            subject = "Both have" if other < 0 else f"Like {format_name(other)}, it has"
            if kind == ReasonKind.PEER_CATEGORY:
                peer = f"{format_name(other)}, which has this answer"
                subject = f"Like {peer}, {format_name(entity)} has"
            text = f'{subject} {column} "{category}".'
        case ReasonKind.PEER_DISTANCE:
            distance = f"{_format_distance(value)} from {format_name(other)}"
            text = f"{format_name(entity)} is {distance}, which has this answer."
        case _ if other < 0:
            text = f"They are {_format_distance(value)} apart."
        case _:
            text = f"It is {_format_distance(value)} from {format_name(other)}."
    return {"feature": column, "text": text}


def _format_distance(chord: int) -> str:
    kilometers = 2 * EARTH_RADIUS * math.asin(min(chord / (2 * EARTH_RADIUS), 1)) / 1000
    return f"{kilometers:,.{int(kilometers < 10)}f} km"
