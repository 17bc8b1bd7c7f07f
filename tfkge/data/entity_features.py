"""The text and the attributes of entities, as typed columns with one row for each entity id."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

Kind = Literal["name", "text", "number", "date", "category", "categories", "location", "vector"]
# JSON that describes each column by its "name", "kind" and "format", as `get_schema` returns it.
Schema = Sequence[Mapping[str, Any]]

_MISSING = {"name": "", "text": "", "category": (), "categories": ()}


class FeatureColumn(NamedTuple):
    """One column of `[n]` entities.

    | Kind | `values` | Missing |
    |---|---|---|
    | name, text | object `[n]` of `str` | `""` |
    | number | float64 `[n]` | NaN |
    | date | float64 `[n]` fractional years | NaN |
    | category, categories | object `[n]` of tuples of `str`; a category has at most one | `()` |
    | location | float64 `[n, 2]` latitude and longitude in degrees | NaN |
    | vector | float32 `[n, width]` | NaN |
    """

    name: str
    kind: Kind
    values: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class EntityFeatures:
    """At least one column, and at most one of the kind `name`. Row `i` describes entity `i`.

    `formats` says by column how further cells are parsed: the separator of a list, the order of
    a date's fields, or the width of a vector.
    """

    columns: tuple[FeatureColumn, ...]
    formats: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0].values)

    def select(self, *kinds: Kind) -> list[FeatureColumn]:
        """Returns the columns of these `kinds`, in their stored order."""
        return [column for column in self.columns if column.kind in kinds]

    def take(self, rows: np.ndarray) -> Self:
        """Returns the features of `[n]` `rows`, in which -1 is an entity without any."""
        columns = (x._replace(values=take_rows(x.values, x.kind, rows)) for x in self.columns)
        return dataclasses.replace(self, columns=tuple(columns))

    def get_present_mask(self) -> np.ndarray:
        """Returns bool `[n]`: the entities that have a value in any column."""
        return np.any([get_present_mask(column.values) for column in self.columns], axis=0)

    def merge(self, newer: "EntityFeatures") -> "EntityFeatures":
        """Adds the columns of `newer`, whose non-empty rows override these in shared columns."""
        is_updated, has_name = newer.get_present_mask(), newer.select("name")
        names, columns = {column.name for column in newer.columns}, {}
        for old in self.columns:
            is_superseded = has_name and old.kind == "name" and old.name not in names
            columns[old.name] = old._replace(kind="text") if is_superseded else old
        for new in newer.columns:
            old = columns.get(new.name, new)
            if old is not new and (old.kind, old.values.shape) == (new.kind, new.values.shape):
                new = new._replace(values=new.values.copy())
                new.values[~is_updated] = old.values[~is_updated]
            columns[new.name] = new
        return EntityFeatures(tuple(columns.values()), {**self.formats, **newer.formats})

    def append(self, added: "EntityFeatures") -> "EntityFeatures":
        """Appends the rows of `added`, which has at least these columns."""
        values = {column.name: column.values for column in added.columns}
        columns = (
            x._replace(values=np.concatenate([x.values, values[x.name]])) for x in self.columns
        )
        return dataclasses.replace(self, columns=tuple(columns))

    def select_categories(self) -> "EntityFeatures | None":
        """Returns the columns of categories, by which candidates are selected, if there are any."""
        columns = tuple(self.select("category", "categories"))
        return dataclasses.replace(self, columns=columns) if columns else None

    def get_schema(self) -> list[dict[str, Any]]:
        """Describes the columns without their values, for `read_new_entities`."""
        return [
            {"name": name, "kind": kind, "format": self.formats.get(name, "")}
            | ({"format": str(values.shape[1])} if kind == "vector" else {})
            for name, kind, values in self.columns
        ]

    def serialize(self) -> Iterator[tuple[str, bytes]]:
        """Yields named files: the schema, then each column as JSON or as little-endian floats."""
        yield "features.json", json.dumps(self.get_schema()).encode()
        for index, (_, kind, values) in enumerate(self.columns):
            if kind in _MISSING:
                content = json.dumps(values.tolist(), ensure_ascii=False).encode()
            else:  # NaN has many bit patterns
                content = (
                    np.where(np.isnan(values), np.nan, values).astype(_get_dtype(kind)).tobytes()
                )
            yield f"features/{index}", content

    def to_bytes(self) -> bytes:
        """Returns the files of `serialize` as one compressed zip archive."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in self.serialize():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Reads the result of `to_bytes`."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return cls.deserialize(archive.read)

    @classmethod
    def deserialize(cls, read: Callable[[str], bytes]) -> Self:
        """Reads the files of `serialize`, which `read` returns by name."""
        schema, columns = json.loads(read("features.json")), []
        for index, entry in enumerate(schema):
            kind, content = entry["kind"], read(f"features/{index}")
            if kind in _MISSING:
                values = make_object_array([*map(type(_MISSING[kind]), json.loads(content))])
            else:
                values = np.frombuffer(content, _get_dtype(kind)).copy()
                values = values.reshape(-1, *get_row_shape(kind, entry["format"]))
            columns.append(FeatureColumn(entry["name"], kind, values))
        return cls(tuple(columns), {entry["name"]: entry["format"] for entry in schema})


def make_object_array(items: Sequence[Any]) -> np.ndarray:
    """Returns object `[n]`. `np.array` would give tuples of equal length a second axis."""
    return np.fromiter(items, object, len(items))


def get_present_mask(values: np.ndarray) -> np.ndarray:
    """Returns bool `[n]`: the rows of a column's `values` that are not missing."""
    if values.dtype == object:
        return values.astype(bool)
    return ~np.isnan(values if values.ndim == 1 else values[:, 0])


def get_row_shape(kind: Kind, cell_format: str) -> tuple[int, ...]:
    """Returns the shape of one entity's value."""
    return (int(cell_format),) if kind == "vector" else (2,) * (kind == "location")


def take_rows(values: np.ndarray, kind: Kind, rows: np.ndarray) -> np.ndarray:
    """Gathers `[n]` `rows` of a column's `values`. The row -1 is missing."""
    missing = np.empty((1, *values.shape[1:]), object if kind in _MISSING else _get_dtype(kind))
    missing[0] = _MISSING.get(kind, np.nan)
    return np.concatenate([values, missing], dtype=missing.dtype)[rows]


def _get_dtype(kind: Kind) -> str:
    return "<f4" if kind == "vector" else "<f8"
