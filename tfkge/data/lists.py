"""Reads the inputs of a trained model as labels: new facts and entities, queries and candidates.

A few rows prove nothing about their columns, so their content is not checked against the roles.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfkge.data.entity_features import EntityFeatures, Schema
from tfkge.data.loading import read_source
from tfkge.data.notices import Notices
from tfkge.data.options import ReadOptions, validate_options
from tfkge.data.vocabulary import Vocabulary
from tfkge.utils.errors import UserError
from tfkge.utils.settings import validate_setting_names


def read_facts(
    source: Any, relations: Sequence[str] = (), /, **options: Any
) -> list[tuple[str, str, str]]:
    """Reads facts as labels, however few they are.

    Args:
        source: a file, a DataFrame or an iterable of (head, relation, tail).
        relations: the model's. If it has just one, that is the relation of two columns.
        **options: the fields of `ReadOptions`, except those for names, times and held-out triples.

    Returns:
        The distinct true facts in order, each as (head, relation, tail).
    """
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists():
        raise UserError(f"There is no file {source}.")
    graph, *_ = read_source(source, _parse_options(options), Notices(), relations)
    entities, labels = graph.entities.labels, graph.relations.labels
    return [(entities[h], labels[r], entities[t]) for h, r, t in graph.all_triples().tolist()]


def read_queries(source: Any, relations: Sequence[str] = (), /, **options: Any) -> list[tuple]:
    """Reads queries, keeping duplicates and rows that are marked as false.

    Args:
        source: the path of a table of triples with `?` for the unknown, or a DataFrame.
        relations: as for `read_facts`.
        **options: the fields of `ReadOptions` that describe the table's format.

    Returns:
        Each row as (line number, head, relation, tail). A DataFrame's missing value is None.
    """
    from tfkge.data.readers import columns, dataset, parts, sources, table, values

    reading = _parse_options(options, "weight_column", "truth_column")
    context, batches = table.ReadContext(reading, Notices(), relations), []
    if isinstance(source, str | os.PathLike):
        part = parts.Part(sources.File.from_path(Path(source).expanduser()))
        batches = [batch[:2] for reader in dataset.open_tables([part], context) for batch in reader]
        if not batches:
            raise UserError(f"{source} has no queries. Write one triple a line, with ? as unknown.")
    else:
        validate_options(reading, ("columns", "header"), "a DataFrame of queries")
        with values.open_frame(source, context) as frame:
            if frame and frame.header_may_be_fact and "?" in frame.first_row:
                raise UserError("The column names are a query. Read the file with header=None.")
            if frame and len(labels := columns.find_roles(frame, reading).labels) != 3:
                raise UserError(f"Queries need a head, a relation and a tail: {frame.first_row}.")
            for block in frame.blocks if frame else ():
                batches.append((block.lines, list(map(block.get_column, labels))))
    return [
        (line, *(label or None for label in triple))
        for lines, arrays in batches
        for line, *triple in zip(lines.tolist(), *(x.to_pylist() for x in arrays), strict=True)
    ]


def read_new_entities(
    source: Any, schema: Schema, /, **options: Any
) -> tuple[Vocabulary, EntityFeatures]:
    """Reads more rows of a model's table of entity features.

    Args:
        source: a file, a DataFrame or dictionaries, whose first column is the label. For vectors
            alone, an `.npz` file or a dictionary of `labels` and `vectors`.
        schema: the model's columns, from `EntityFeatures.get_schema`. Any may be absent.
        **options: the fields of `ReadOptions`. Those that describe only facts have no effect.

    Returns:
        The `[n]` distinct labels with their display names, and the schema's columns for them.
    """
    from tfkge.data.readers import feature_tables, features

    validate_setting_names(options, ReadOptions)
    reading, notices = ReadOptions.take(options), Notices()
    is_npz = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz"
    if is_npz or (isinstance(source, Mapping) and source.keys() == {"labels", "vectors"}):
        table = feature_tables.read_vectors(source)
    else:
        table = feature_tables.read_table(source, reading, notices, sheet=reading.sheet)
    return features.parse_new_entities(table, schema, notices, reading.date_order)


def read_labels(path: str | os.PathLike, encoding: str = "utf-8") -> list[str]:
    """Reads a file that has one label a line.

    Args:
        path: a text file. Quotes enclose a label only in a `.csv` file.
        encoding: the file's encoding.

    Returns:
        The labels in order, without padding or blank lines.
    """
    from tfkge.data.readers.layout import Dialect
    from tfkge.data.readers.sources import File
    from tfkge.data.readers.text import open_text

    file = File.from_path(Path(path))
    dialect = Dialect("\0", is_quoted=file.suffix == ".csv")
    with open_text(file, encoding) as text:
        labels = [x for rows in text.read_rows(dialect) for x in rows.cells.to_pylist() if x]
    if not labels:
        raise UserError(f"{path} has no labels. Write one a line.")
    return labels


def _parse_options(options: dict[str, Any], *inapplicable: str) -> ReadOptions:
    validate_setting_names(options, ReadOptions)
    applicable = {*ReadOptions.field_names()} - {"names", "time_column", *inapplicable}
    validate_options(reading := ReadOptions.take(options), applicable, "a trained model's input")
    return reading
