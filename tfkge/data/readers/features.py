"""Aligns tables of attributes with a graph's entities, and converts them to typed features."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tfkge.data.entity_features import (
    EntityFeatures,
    FeatureColumn,
    Kind,
    Schema,
    get_present_mask,
    get_row_shape,
    make_object_array,
    take_rows,
)
from tfkge.data.graph import Graph, merge_vocabularies
from tfkge.data.notices import Notices, format_count, format_row
from tfkge.data.options import FeatureOptions, ReadOptions
from tfkge.data.readers import arrow, feature_values, headers
from tfkge.data.readers.names import shorten_name
from tfkge.data.readers.table import AttributeTable
from tfkge.data.vocabulary import Vocabulary, normalize_unicode
from tfkge.utils.errors import Message, Parameter, ParameterError, UserError, make_unknown_error

_FROM_LABELS = "label"  # the format of a name column that the table does not have
_LATITUDE, _LONGITUDE = (
    re.compile(rf"(?i:(?<![a-z])({short})(?![a-z])|{word})|(?<=[a-z])({short.title()})(?![a-z])")
    for short, word in (("lat", "latitude"), ("lon|lng|long", "longitude"))
)


def attach_tables(
    graph: Graph,
    tables: Sequence[AttributeTable],
    options: FeatureOptions,
    reading: ReadOptions,
    notices: Notices,
) -> Graph:
    """Adds the tables to the graph's features, and their unknown labels to its entities.

    A later table overrides an earlier one. A stored column keeps its kind, unless it is declared.
    """
    declared = _resolve_declared_kinds(tables, options)
    for table in tables:
        if not table.has_header:
            problem = f"The header of {table.name} starts with the entity {table.label_title!r}"
            notices.warn(f"{problem}. If that is a row, add a header above it.")
        table = drop_repeated_rows(_match_labels(table, graph.entities, notices), notices)
        extended, rows = _add_entities(graph, table, notices)
        schema = graph.features.get_schema() if graph.features else []
        features = parse_table(table, schema, notices, declared, reading.date_order, rows)
        if features:
            _report_replaced_columns(extended.features, features, notices)
            graph = _set_display_names(
                extended.with_features(features), features, bool(reading.names)
            )
        elif not table.is_implicit:
            raise ParameterError(
                "{} has no feature column. Name one in {text_columns}, {numeric_columns} or "
                "{categorical_columns}, or check its delimiter.",
                table.name,
            )
    graph = _add_label_names(graph) if tables else graph
    if tables and graph.features:
        kinds = ", ".join(f"{column.name} ({column.kind})" for column in graph.features.columns)
        counts = f"{graph.features.get_present_mask().sum():,} of {len(graph.entities):,}"
        notices.info(f"Features of {counts} entities: {kinds}.")
    return graph


def inherit_features(graph: Graph, source: Graph) -> Graph:
    """Adds the features of `source` by label, and those of its entities that have no facts."""
    if not source.features:
        return graph
    is_isolated = source.features.get_present_mask()
    is_isolated[source.all_triples()[:, ::2]] = False
    entities = merge_vocabularies(graph.entities, source.entities.select(is_isolated))
    graph = graph.reindexed(entities, graph.relations)
    inherited = source.features.take(source.entities.exact_ids(entities))
    features = inherited.merge(graph.features) if graph.features else inherited
    graph = _add_label_names(dataclasses.replace(graph, features=features))
    return _set_display_names(graph, inherited, keeps_names=True)


def parse_new_entities(
    table: AttributeTable, schema: Schema, notices: Notices, date_order: str | None
) -> tuple[Vocabulary, EntityFeatures]:
    """Parses a table into exactly the columns of `schema`."""
    table, expected = drop_repeated_rows(table, notices), [entry["name"] for entry in schema]
    if not table.labels:
        raise UserError(f"{table.name} has no row with a label.")
    if table.label_title in expected and table.label_title != "name":
        raise UserError(
            f"The first column of {table.name} must hold labels, not {table.label_title!r}."
        )
    pairs = find_coordinate_pairs([*table.columns])
    titles = {
        title: title for x in pairs if headers.find_columns(expected, x) for title in pairs[x]
    }
    titles |= {x: expected[i] for x in table.columns for i in headers.find_columns(expected, x)[:1]}
    if len({*titles.values()}) < len(titles):
        raise UserError(f"{table.name} has two columns whose names differ only in case. Keep one.")
    if ignored := [title for title in table.columns if title not in titles]:
        problem = f"The model has no feature {format_row(ignored)}, only {format_row(expected)}"
        if not titles:
            raise UserError(f"{problem}. Rename the columns of {table.name}.")
        notices.warn(f"{problem}. Those columns of {table.name} are ignored.")
    table = table._replace(columns={new: table.columns[old] for old, new in titles.items()})
    features = parse_table(table, schema, notices, {}, date_order, np.arange(len(table.labels)))
    parsed = {x.name.casefold(): x.values for x in (features.columns if features else ())}
    entities, columns = Vocabulary([*map(normalize_unicode, table.labels)]), []
    for name, kind, cell_format in ((x["name"], x["kind"], x["format"]) for x in schema):
        shape = get_row_shape(kind, cell_format)
        values = parsed.get(name.casefold())
        if values is None:
            values = take_rows(np.empty((0, *shape), "f4"), kind, np.full(len(entities), -1))
        if values.shape[1:] != shape:
            widths = f"width {values.shape[-1]}, and the model's have {shape[-1]}"
            raise UserError(f"The vectors of {table.name} have {widths}.")
        if cell_format == _FROM_LABELS:
            values = np.where(values == "", _make_label_names(entities), values)
        columns.append(FeatureColumn(name, kind, values))
    features = EntityFeatures(tuple(columns), {x["name"]: x["format"] for x in schema})
    return _name_entities(entities, features, keeps_names=False), features


def parse_table(
    table: AttributeTable,
    schema: Schema,
    notices: Notices,
    declared: dict[str, Kind],
    date_order: str | None,
    rows: np.ndarray,
) -> EntityFeatures | None:
    """Parses `[n]` `rows` of a table, in which -1 is an entity without a row."""
    stored = {entry["name"]: (entry["kind"], entry["format"]) for entry in schema}
    columns, formats, ignored = list[FeatureColumn](), dict[str, str](), []
    has_name = any(headers.normalize_name(title) == "name" for title in table.columns)
    has_name |= any(entry["kind"] == "name" and entry["format"] != _FROM_LABELS for entry in schema)
    pairs = find_coordinate_pairs([title for title in table.columns if title not in declared])
    for title, cells in table.columns.items():
        if isinstance(cells, np.ndarray):
            vectors = np.where(np.isfinite(cells).all(1, keepdims=True), cells, np.float32("nan"))
            columns.append(FeatureColumn(title, "vector", take_rows(vectors, "vector", rows)))
            formats[title] = str(cells.shape[1])
            continue
        cells = arrow.take(
            pa.concat_arrays([cells, arrow.to_strings([""])]), rows % (len(cells) + 1)
        )
        kind, cell_format = stored.get(title) or feature_values.infer_kind(title, cells)
        if any(title in pair and (kind is None or x in stored) for x, pair in pairs.items()):
            kind, cell_format = "number", ""
        if kind == "name" and title not in stored and headers.normalize_name(title) != "name":
            kind, has_name = "text" if has_name else "name", True
        if title in declared:
            kind, cell_format = _apply_declared_kind(declared[title], kind, cell_format, cells)
        if kind is None:
            ignored.append(f"{title} ({cell_format})")
            continue
        if kind == "date":
            cell_format = date_order or cell_format or _choose_date_order(title, cells, notices)
        values = feature_values.parse_cells(cells, kind, cell_format)
        columns.append(FeatureColumn(title, kind, values))
        formats[title] = cell_format * (kind != "name")
        _report_invalid_cells(columns[-1], cells, notices)
    if ignored:
        template = "Ignored the columns {}. To use one, name it in {text_columns}, "
        template += "{numeric_columns} or {categorical_columns}."
        notices.info(Message(template, ", ".join(ignored)))
    columns = _pair_coordinates(columns, pairs, stored, notices)
    formats = {column.name: formats.get(column.name, "") for column in columns}
    return EntityFeatures(tuple(columns), formats) if columns else None


def drop_repeated_rows(table: AttributeTable, notices: Notices) -> AttributeTable:
    """Keeps the first row of each label, and drops the rows without one."""
    first_rows: dict[str, int] = {}
    labels = enumerate(map(normalize_unicode, table.labels))
    repeated = [
        label for row, label in labels if first_rows.setdefault(label, row) != row and label
    ]
    if repeated:
        count, examples = format_count(len(repeated), "repeated row"), format_row(repeated[:3])
        notices.warn(f"Dropped {count} of {table.name}, such as {examples}. The first row counts.")
    if first_rows.pop("", None) is not None:
        count = format_count(table.labels.count(""), "row")
        notices.warn(f"Dropped {count} without a label from {table.name}.")
    return table.take(np.fromiter(first_rows.values(), np.int64))


def find_coordinate_pairs(titles: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Maps the name of a location to its latitude and longitude columns, whose names are alike."""
    latitudes, longitudes = (
        {pattern.sub("location", x, count=1): x for x in titles if pattern.search(x)}
        for pattern in (_LATITUDE, _LONGITUDE)
    )
    return {
        f"{title}, {longitudes[name]}" if name in titles else name: (title, longitudes[name])
        for name, title in latitudes.items()
        if name in longitudes
    }


def _make_label_names(entities: Vocabulary) -> np.ndarray:
    readable = map(Vocabulary(entities.labels).readable, range(len(entities)))
    return make_object_array([name.replace("_", " ") for name in readable])


def _resolve_declared_kinds(
    tables: Sequence[AttributeTable], options: FeatureOptions
) -> dict[str, Kind]:
    titles = [title for table in tables for title in table.columns]
    declared: dict[str, Kind] = {}
    for name, (flag, kind) in options.get_declared_kinds().items():
        if not titles:
            template = "{} applies to {entity_features}, RDF or a wide table. Leave it out."
            raise ParameterError(template, Parameter(flag))
        if not (indices := headers.find_columns(titles, name)):
            raise ParameterError(
                "{}: {}", Parameter(flag), make_unknown_error("column", name, titles)
            )
        declared |= {titles[index]: kind for index in indices}
    return declared


def _apply_declared_kind(
    declared: Kind, inferred: Kind | None, cell_format: str, cells: pa.Array
) -> tuple[Kind, str]:
    """A declared kind admits its variants: a name is text, and a date is numeric."""
    variants = {"text": "name", "number": "date", "category": "categories"}
    if inferred and inferred == variants[declared]:
        return inferred, cell_format
    if declared == "category" and inferred in (None, "text"):
        texts = [*filter(None, cells.to_pylist())]
        if separator := texts and feature_values.find_separator(texts):
            return "categories", separator
    return declared, ""


def _match_labels(table: AttributeTable, entities: Vocabulary, notices: Notices) -> AttributeTable:
    """Restores the graph's spelling of integers that a spreadsheet or pandas has reformatted."""

    def strip_zeros(label: str) -> str | None:
        match = re.fullmatch(r"0*(\d+)(\.0)?", label)
        return match and match[1]

    ids = entities.exact_ids(table.labels)
    unknown = {row: strip_zeros(table.labels[row]) for row in np.flatnonzero(ids < 0).tolist()}
    if table.is_implicit or not any(unknown.values()):
        return table
    numbers = [strip_zeros(label) for label in entities]
    spellings = dict(zip(numbers, entities, strict=True))
    if len(spellings.keys() - {None}) < len(numbers) - numbers.count(None):  # 7 and 007 differ
        return table
    labels, listed = list(table.labels), set(table.labels)
    matches = {row: spellings[key] for row, key in unknown.items() if key and key in spellings}
    matches = {row: label for row, label in matches.items() if label not in listed}
    for row, label in list(matches.items())[:1]:
        count = format_count(len(matches), "label")
        notices.warn(f"Matched {count} of {table.name} as numbers: {labels[row]!r} is {label!r}.")
    return table._replace(labels=[matches.get(row, label) for row, label in enumerate(labels)])


def _add_entities(
    graph: Graph, table: AttributeTable, notices: Notices
) -> tuple[Graph, np.ndarray]:
    """Returns the graph with the table's unknown labels, and each entity's row or -1."""
    entities, ids = graph.entities, graph.entities.exact_ids(table.labels)
    labels = [table.labels[row] for row in np.flatnonzero(ids < 0)]
    if len(labels) == len(ids) and not table.is_implicit:
        raise UserError(
            f"No label of {table.name} is an entity of the graph. Its first column must hold "
            f"labels such as {entities.labels[0]!r}, not {format_row(labels[:1]) or 'blanks'}."
        )
    if labels:
        notices.warn(
            f"{table.name} has {format_count(len(labels), 'row')} for unknown entities, such as "
            f"{format_row(labels[:3])}. They are added as entities without facts."
        )
        ids[ids < 0] = len(entities) + np.arange(len(labels))
        graph = graph.reindexed(merge_vocabularies(entities, Vocabulary(labels)), graph.relations)
    rows = np.full(len(graph.entities), -1)
    rows[ids] = np.arange(len(ids))
    return graph, rows


def _set_display_names(graph: Graph, features: EntityFeatures, keeps_names: bool) -> Graph:
    return dataclasses.replace(
        graph, entities=_name_entities(graph.entities, features, keeps_names)
    )


def _name_entities(entities: Vocabulary, features: EntityFeatures, keeps_names: bool) -> Vocabulary:
    """Takes display names from the name column. With `keeps_names`, only where there is none."""
    if not (column := _get_given_names(features)):
        return entities
    pairs = zip(column.values, entities.names or [""] * len(entities), strict=True)
    names = [
        old if (old and keeps_names) or not new else shorten_name(normalize_unicode(new))
        for new, old in pairs
    ]
    return Vocabulary(entities.labels, entities.kind, names if any(names) else None)


def _get_given_names(features: EntityFeatures) -> FeatureColumn | None:
    columns = (x for x in features.select("name") if features.formats.get(x.name) != _FROM_LABELS)
    return next(columns, None)


def _add_label_names(graph: Graph) -> Graph:
    """Uses labels that are words as names, so that a text can mention an entity."""
    features = graph.features
    if not features or _get_given_names(features) or not features.select("text"):
        return graph
    names = _make_label_names(graph.entities)
    is_taken = any(column.name == "name" != column.kind for column in features.columns)
    if is_taken or 2 * sum(bool(re.search(r"[\d/]", name)) for name in names) > len(names):
        return graph
    column = FeatureColumn("name", "name", names)
    return graph.with_features(EntityFeatures((column,), {"name": _FROM_LABELS}))


def _report_replaced_columns(
    stored: EntityFeatures | None, features: EntityFeatures, notices: Notices
) -> None:
    layouts = {name: (kind, values.shape) for name, kind, values in features.columns}
    for name, kind, values in stored.columns if stored else ():
        if layouts.get(name) not in (None, (kind, values.shape)):
            notices.warn(
                f"The column {name!r} has another kind or width, so its stored values are dropped."
            )


def _choose_date_order(title: str, cells: pa.Array, notices: Notices) -> str:
    first, *others = feature_values.find_date_orders(cells)
    if others:
        template = "The dates of {!r} are ambiguous, and were read as {}. Otherwise pass {}."
        notices.warn(Message(template, title, first, Parameter("date_order", others[0])))
    return first


def _report_invalid_cells(column: FeatureColumn, cells: pa.Array, notices: Notices) -> None:
    if column.values.dtype == object:
        return
    rows = np.flatnonzero(feature_values.is_present(cells) & ~get_present_mask(column.values))
    if len(rows):
        count, example = format_count(len(rows), "value"), cells[rows[0]].as_py()
        problem = f"The column {column.name!r} has {count}, such as {example!r:.40}, that"
        if not get_present_mask(column.values).any():
            raise UserError(f"{problem} cannot be read as a {column.kind}. Correct the column.")
        notices.warn(f"{problem} cannot be read as a {column.kind}. Such values count as missing.")


def _pair_coordinates(
    columns: list[FeatureColumn], pairs: dict[str, tuple[str, str]], stored: Any, notices: Notices
) -> list[FeatureColumn]:
    by_name = {column.name: column for column in columns}
    for name, titles in pairs.items():
        if all(x in by_name and by_name[x].kind == "number" and x not in stored for x in titles):
            values = np.stack([by_name[title].values for title in titles], axis=1)
            locations = feature_values.mask_invalid_locations(values)
            invalid_count = int(np.sum(np.isfinite(values).any(1) & np.isnan(locations[:, 0])))
            if invalid_count > np.isfinite(locations[:, 0]).sum() and name not in stored:
                continue  # not degrees
            if invalid_count:
                count = format_count(invalid_count, "location")
                notices.warn(
                    f"Ignored {count} whose {' or '.join(titles)} is blank or out of range."
                )
            by_name[titles[0]] = FeatureColumn(name, "location", locations)
            del by_name[titles[1]]
    return list(by_name.values())
