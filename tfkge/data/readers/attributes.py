"""Collects the attributes that a dataset holds beside its facts: literals, columns, node tables."""

import collections
import re
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.notices import Notices, format_count, format_row
from tfkge.data.options import FeatureOptions
from tfkge.data.readers import arrow, feature_values, headers
from tfkge.data.readers.sources import File
from tfkge.data.readers.table import INVALID, AttributeTable
from tfkge.data.vocabulary import Vocabulary
from tfkge.utils.errors import Parameter, ParameterError, make_unknown_error

_MAX_PREDICATE_COUNT = 64  # every column has a cell for every entity
_NAME_PREDICATES = ("prefLabel", "label", "name", "title")  # in order of priority


class AttributeCollector:
    """Receives attributes while a dataset is read, and joins them into tables.

    Args:
        relations: titles of a wide table's columns that stay facts, as an earlier run had them.
    """

    def __init__(self, options: FeatureOptions, relations: Collection[str] = ()) -> None:
        self.options, self.is_enabled = options, not options.has_keyword("none")
        self.node_files: list[File] = []
        self.tables: list[AttributeTable] = []
        self._is_feature = dict.fromkeys(relations, False)  # shards must agree
        self._wide_titles: list[str] = []
        self._cells = collections.defaultdict[str, list[tuple[pa.Array, pa.Array]]](list)
        # By title and subject: the priority of the values, and the values.
        self._literals = collections.defaultdict[str, dict[str, tuple[Any, list[str]]]](dict)

    @property
    def reads_node_tables(self) -> bool:
        return self.options.entity_features is None

    def add_literal(self, subject: str, predicate: str, value: str, language: str | None) -> None:
        """Keeps the values of one language for a subject: English or none, if it has any."""
        title = unquote(re.split("[/#:]", predicate.rstrip("/#"))[-1])
        rank = _NAME_PREDICATES.index(title) if title in _NAME_PREDICATES else -1
        language = (language or "en").lower().partition("-")[0]
        priority, column = (
            (language != "en", rank, language),
            self._literals[title if rank < 0 else "name"],
        )
        if subject not in column or priority < column[subject][0]:
            column[subject] = priority, [value]
        elif priority == column[subject][0]:
            column[subject][1].append(value)

    def add_cells(self, labels: pa.Array, title: str, cells: pa.Array) -> None:
        rows = np.flatnonzero(arrow.is_filled(cells) & arrow.is_filled(labels))
        self._cells[title].append((arrow.take(labels, rows), arrow.take(cells, rows)))

    def take_wide_column(self, labels: pa.Array, title: str, cells: pa.Array) -> bool:
        """Returns whether a wide table's column is a feature, and if so collects it."""
        self._wide_titles.append(title)
        if any(headers.find_columns([title], name) for name in self.options.relation_columns):
            return False
        if any(headers.find_columns([title], x) for x in self.options.get_declared_kinds()):
            self._is_feature[title] = True
        elif title not in self._is_feature and arrow.is_filled(cells).any():
            self._is_feature[title] = feature_values.holds_attributes(title, cells, labels)
        if is_feature := self.is_enabled and self._is_feature.get(title, False):
            self.add_cells(labels, title, cells)
        return is_feature

    def has_cells(self) -> bool:
        return bool(self._cells)

    def finish(self, entities: Vocabulary, relations: Vocabulary, notices: Notices) -> None:
        """Appends the table of the collected cells and literals to `tables`."""
        for name in self.options.relation_columns:
            if not self._wide_titles:
                raise ParameterError("{relation_columns} applies to the table of {entity_column}.")
            if not headers.find_columns(self._wide_titles, name):
                error = make_unknown_error("column", name, self._wide_titles)
                raise ParameterError("{}: {}", Parameter("relation_columns"), error)
        self._convert_literals({*relations} - {*entities} if self._literals else (), notices)
        if not self._cells:
            return
        labels = pc.unique(
            pa.concat_arrays([x for pairs in self._cells.values() for x, _ in pairs])
        )
        columns = {
            title: _align_cells(labels, title, pairs, notices)
            for title, pairs in self._cells.items()
        }
        self.tables.append(AttributeTable("The dataset", labels.to_pylist(), columns, True))

    def _convert_literals(self, relations: Collection[str], notices: Notices) -> None:
        """Joins a subject's texts. Of several names, numbers or dates, it keeps one."""
        titles = sorted(self._literals, key=lambda x: (x != "name", -len(self._literals[x]), x))
        if rare := titles[_MAX_PREDICATE_COUNT:]:
            count = format_count(len(rare), "predicate")
            notices.warn(f"Dropped the literals of the rarest {count}: {format_row(rare)}.")
        for title in titles[:_MAX_PREDICATE_COUNT]:
            cells = {
                subject: min(values)
                if title == "name" or all(map(feature_values.is_quantity, values))
                else " | ".join(sorted({*values}))
                for subject, (_, values) in self._literals[title].items()
                if subject not in relations
            }
            if cells:
                texts = pc.utf8_trim_whitespace(arrow.to_strings([*cells.values()]))
                self.add_cells(arrow.to_strings([*cells]), title, texts)


def _align_cells(
    labels: pa.Array, title: str, pairs: Sequence[tuple[pa.Array, pa.Array]], notices: Notices
) -> pa.Array:
    """Returns the first cell of each of `labels`, from pairs of labels and cells."""
    keys, cells = map(pa.concat_arrays, zip(*pairs, strict=True))
    cells = pc.if_else(pc.starts_with(cells, INVALID), arrow.repeat("", cells), cells)
    indices = (
        arrow.to_numpy(pc.index_in(keys, labels).cast(pa.int64())) if len(keys) else np.arange(0)
    )
    rows, (found, first_rows) = np.full(len(labels), len(cells)), np.unique(indices, True)
    rows[found] = first_rows
    aligned = arrow.take(pa.concat_arrays([cells, arrow.to_strings([""])]), rows)
    if count := pc.not_equal(arrow.take(aligned, indices), cells).true_count:
        notices.warn(f"Dropped {format_count(count, 'value')} of {title!r} for entities with one.")
    return aligned
