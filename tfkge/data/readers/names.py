"""Reads display names for labels from a table's column `name`, or else its second."""

import collections
import dataclasses
import itertools
import statistics
from pathlib import Path

from tfkge.data.graph import Graph
from tfkge.data.notices import Notices, format_count
from tfkge.data.readers import headers
from tfkge.data.readers.layout import detect_dialect
from tfkge.data.readers.sources import File
from tfkge.data.readers.text import open_text
from tfkge.data.vocabulary import Vocabulary, normalize_unicode
from tfkge.utils.errors import UserError

_MAX_NAME_LENGTH, _MIN_MEDIAN_GLOSS_LENGTH = 100, 40


def add_names(graph: Graph, path: Path, encoding: str, notices: Notices) -> Graph:
    names = _shorten_names(_read_names(path, encoding, notices), notices)
    entities, relations = ([*map(normalize_unicode, x)] for x in (graph.entities, graph.relations))
    if (unused_count := len(names.keys() - entities - set(relations))) == len(names):
        problem = f"{path} names nothing in the graph. Its first column must hold labels"
        raise UserError(f"{problem} such as {entities[0]!r}, and its second their names.")
    numeric = set(filter(str.isdecimal, relations))
    if numeric & names.keys() and not numeric.isdisjoint(entities):
        notices.info("Entities and relations are numbered alike, so numbers name entities only.")
        relations = ["" if label in numeric else label for label in relations]

    def rename(vocabulary: Vocabulary, labels: list[str]) -> Vocabulary:
        pairs = zip(labels, vocabulary.names or [""] * len(labels), strict=True)
        merged = [names.get(label, old_name) for label, old_name in pairs]
        return Vocabulary(vocabulary.labels, vocabulary.kind, merged if any(merged) else None)

    [(most_common, count)] = collections.Counter(names.values()).most_common(1)
    if count > max(len(names) / 2, 2):
        problem = f"{path} gives {count:,} labels the name {most_common!r}"
        notices.warn(f"{problem}. If the names are in another column, call it 'name'.")
    named_count = sum(label in names for label in entities)
    unused = f", and has {format_count(unused_count, 'unused row')}" * bool(unused_count)
    notices.info(f"{path} names {named_count:,} of the {len(entities):,} entities{unused}.")
    graph = dataclasses.replace(graph, entities=rename(graph.entities, entities))
    return dataclasses.replace(graph, relations=rename(graph.relations, relations))


def _read_names(path: Path, encoding: str, notices: Notices) -> dict[str, str]:
    names, conflict_count = dict[str, str](), 0
    with open_text(File.from_path(path), encoding) as text:
        dialect = detect_dialect(text.name, text.sample, 2, None)
        first_rows = map(dialect.split, filter(str.strip, text.sample))
        header = next((row for row in first_rows if all(row[1:]) and len(row) > 2), [])
        indices = headers.find_columns(header[1:], "name") or [0]
        column = 0 if dialect.delimiter == " " else 1 + indices[0]
        for rows in text.read_rows(dialect):
            cells = list(map(normalize_unicode, rows.cells.to_pylist()))
            for start, end in itertools.pairwise(rows.offsets.tolist()):
                words = cells[start:end][slice(column, column + 1) if column else slice(1, None)]
                if (name := " ".join(words)) and cells[start]:
                    conflict_count += names.setdefault(cells[start], name) != name
    if conflict_count:
        notices.warn(f"Dropped {format_count(conflict_count, 'name')} of labels that had one.")
    return names


def _shorten_names(names: dict[str, str], notices: Notices) -> dict[str, str]:
    """Names go into exports, so they lose glosses, as in "bank, sloping land beside water"."""
    glosses = [len(name.partition(", ")[2]) for name in names.values() if ", " in name]
    if len(glosses) > 0.9 * len(names) and statistics.median(glosses) >= _MIN_MEDIAN_GLOSS_LENGTH:
        notices.info(f"Removed the text after the comma in {format_count(len(glosses), 'name')}.")
        names = {label: name.partition(", ")[0] for label, name in names.items()}
    if long := [label for label, name in names.items() if len(name) > _MAX_NAME_LENGTH]:
        notices.info(f"Cut {format_count(len(long), 'name')} to {_MAX_NAME_LENGTH} characters.")
        names |= {label: shorten_name(names[label]) for label in long}
    return names


def shorten_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
