"""The static description of a feature table, which fixes every shape in the inference graph."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from tfkge.data.entity_features import EntityFeatures, FeatureColumn, Kind
from tfkge.features.tokenization import MAX_NGRAM_LENGTH

Role = Literal["name", "name_words", "affixes", "text", "category"]

_MAX_NAME_WORDS, _MAX_TEXT_WORDS, _MAX_CATEGORIES = 12, 128, 32


class ColumnSpec(NamedTuple):
    """A column's name and kind, and how many words, categories or numbers of a cell are read."""

    name: str
    kind: Kind
    width: int


class Field(NamedTuple):
    """One bag of terms that each entity has.

    | Role | Terms |
    |---|---|
    | name | The whole name |
    | name_words, text | The words and n-grams, in order |
    | affixes | The prefix and the suffix of each word of the name |
    | category | `column=value` for each value |
    """

    role: Role
    column: ColumnSpec
    width: int  # slots in the raw input
    stored_width: int  # slots in the feature index, which has distinct and informative terms only


@dataclasses.dataclass(frozen=True)
class FeatureSchema:
    """The columns of a feature table. It holds no cell's value."""

    columns: tuple[ColumnSpec, ...]

    @classmethod
    def from_features(cls, features: EntityFeatures) -> Self:
        return cls(tuple(ColumnSpec(x.name, x.kind, _choose_width(x)) for x in features.columns))

    @classmethod
    def from_json(cls, columns: Iterable[Mapping[str, Any]]) -> Self:
        return cls(tuple(ColumnSpec(**column) for column in columns))

    def to_json(self) -> list[dict[str, Any]]:
        return [column._asdict() for column in self.columns]

    def select(self, *kinds: Kind) -> list[ColumnSpec]:
        """Returns the columns of these `kinds`, in their stored order."""
        return [column for column in self.columns if column.kind in kinds]

    @property
    def fields(self) -> list[Field]:
        """The bags of terms, in the order of the raw input."""
        fields, text_count = [], max(len(self.select("text")), 2)
        for column in self.columns:
            ngram_count = MAX_NGRAM_LENGTH * column.width
            if column.kind == "name":
                fields.append(Field("name", column, 1, 1))
                fields.append(Field("name_words", column, ngram_count, 8))
                fields.append(Field("affixes", column, 2 * column.width, 8))
            elif column.kind == "text":
                fields.append(Field("text", column, ngram_count, max(64 // text_count, 8)))
            elif column.kind in ("category", "categories"):
                fields.append(Field("category", column, column.width, min(column.width, 16)))
        return fields

    @property
    def dense_columns(self) -> list[ColumnSpec]:
        """The columns of the dense block: numbers and dates, then locations, then vectors."""
        return self.select("number", "date") + self.select("location") + self.select("vector")

    @property
    def input_widths(self) -> tuple[int, int]:
        """The widths of the raw input's `terms` and `values`. Either may be 0."""
        return sum(x.width for x in self.fields), sum(x.width + 1 for x in self.dense_columns)

    @property
    def dense_width(self) -> int:
        return self.input_widths[1] + len(self.select("location"))


def _choose_width(column: FeatureColumn) -> int:
    if column.kind == "categories":
        return min(max(2, *map(len, column.values)), _MAX_CATEGORIES)
    if column.kind in ("location", "vector"):
        return column.values.shape[1]
    return {"name": _MAX_NAME_WORDS, "text": _MAX_TEXT_WORDS}.get(column.kind, 1)
