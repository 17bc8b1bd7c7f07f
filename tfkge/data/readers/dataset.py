"""Combines a dataset's tables into one graph of distinct triples."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tfkge.data.graph import PARTS, SPLITS, Graph
from tfkge.data.notices import Notices, format_count, format_row
from tfkge.data.options import validate_options
from tfkge.data.readers import checks, headers
from tfkge.data.readers.numbering import TripleEncoder, find_first_occurrences, merge_float_labels
from tfkge.data.readers.parts import Part, get_format
from tfkge.data.readers.quantities import parse_times
from tfkge.data.readers.sources import File
from tfkge.data.readers.table import ReadContext
from tfkge.data.readers.triples import TripleReader
from tfkge.utils.errors import Message, Parameter, ParameterError, UserError

# Of two equal triples, the one in the earlier group is kept.
_GROUPS = (*PARTS, "train_negatives")
_FALSE_GROUPS = np.array([_GROUPS.index(f"{split}_negatives") for split in SPLITS], np.int8)


def open_tables(parts: Sequence[Part], context: ReadContext) -> Iterator[TripleReader]:
    """Yields a reader for each non-empty table, which stays open until the next is requested."""
    formats, options = [get_format(part.source) for part in parts], context.options
    applicable = {name for each in formats for name in each.options.split()}
    applicable |= {"names", "encoding"} if options.names else set()
    if context.attributes:
        applicable |= context.attributes.options.get_shared_options()
    validate_options(options, applicable, formats[0].name)
    stems = [x.source.stem.lower() if isinstance(x.source, File) else x.split for x in parts]
    readers: list[TripleReader] = []
    for index, (part, each) in enumerate(zip(parts, formats, strict=True)):
        scope = stems[index] + f"-{index}" * (stems.count(stems[index]) > 1)
        local = context._replace(blank_node_scope=scope if len(parts) > 1 else None)
        if part.columns and not options.columns:
            local = local.replace_options(columns=part.columns, header=False)
        elif part.split != "train" and readers and readers[0].table.is_adjacency_list:
            local = local.replace_options(adjacency_list=True)
        with each.open(part.source, local) as table:
            if table and headers.is_node_header(table.header or ()) and not options.entity_column:
                if context.attributes and context.attributes.reads_node_tables:
                    context.attributes.node_files.append(part.source)
                else:
                    context.notices.warn(f"Skipped {table.name}, which lists nodes and no edges.")
            elif table:
                if table.header and part.partition:
                    table = table.add_partition(part.partition)
                readers.append(TripleReader(table, part, local, has_siblings=len(parts) > 1))
                yield readers[-1]
            elif len(parts) > 1 and isinstance(part.source, File):
                context.notices.warn(f"Skipped {part.source.name}, which has no rows.")
    if readers:
        _validate_value_columns(readers, context)


def _validate_value_columns(readers: Sequence[TripleReader], context: ReadContext) -> None:
    """Rejects an option that no table uses, and reports the tables that lack its column."""
    options, condition_count = context.options, len(context.options.where or ())
    for name, has_column in {
        "relation_name": lambda roles: len(roles.labels) == 2,
        "truth_column": lambda roles: roles.truth is not None or options.truth_column == "none",
        "weight_column": lambda roles: roles.weight is not None,
        "time_column": lambda roles: roles.time is not None,
        "where": lambda roles: len(roles.conditions) == condition_count,
    }.items():
        lacking = [x for x in readers if getattr(options, name) and not has_column(x.roles)]
        parameter = Parameter(name, getattr(options, name))
        for table in (reader.table for reader in lacking if not reader.part.is_false):
            template = "{} does not apply to {}, which has the columns {}."
            message = Message(template, parameter, table.name, format_row(table.first_row))
            if len(lacking) == len(readers) or name == "time_column":
                raise UserError(message)
            if name in ("weight_column", "where"):
                context.notices.warn(Message("{} Each of its rows is kept, and counts 1.", message))


def read_parts(
    parts: Sequence[Part], context: ReadContext
) -> tuple[Graph, np.ndarray, np.ndarray | None]:
    """Returns the graph, `[n, 3]` false triples of no held-out split, and the times of train."""
    parts = sorted(parts, key=lambda part: _GROUPS.index(part.split + "_negatives" * part.is_false))
    encoder, readers, notices = TripleEncoder(), [], context.notices
    for reader in open_tables(parts, context):
        start = encoder.count
        for batch in reader:
            encoder.add(batch)
        reader.rows = slice(start, encoder.count)
        readers += [reader] * (encoder.count > start)
    rows = merge_float_labels(Graph(*encoder.finish(notices)), readers, notices)
    groups, weights = np.zeros(encoder.count, np.int8), None
    for reader in readers:
        false_mask, splits = reader.spare.classify_rows(notices)
        if splits is None or reader.part.split != "train":
            splits = np.array([SPLITS.index(reader.part.split)], np.int8)
        # Truth values override a file's name: OpenKE's test_neg.txt has true and false rows.
        is_false = reader.part.is_false if false_mask is None else false_mask
        groups[reader.rows] = np.where(is_false, _FALSE_GROUPS[splits], splits)
        if reader.weights:
            weights = np.ones(encoder.count, np.float32) if weights is None else weights
            weights[reader.rows] = np.concatenate(reader.weights)
    if not np.any(groups == 0):
        name = parts[0].source.name if isinstance(parts[0].source, File) else "The data"
        if context.attributes and context.attributes.has_cells():
            template = (
                "{} has features but no facts. Name the columns of facts in {relation_columns}."
            )
            raise ParameterError(template, name)
        template = "{} has no triples but false ones, by its name or its truth values. If they are "
        template += "facts, rename it or pass {truth_column=none}."
        raise ParameterError(template if _FALSE_GROUPS[0] in groups else "{} has no triples.", name)
    checks.validate_content(readers, rows, encoder, context)
    return _deduplicate(rows, groups, weights, _parse_times(readers, context), notices)


def _parse_times(readers: Sequence[TripleReader], context: ReadContext) -> np.ndarray | None:
    """Parses the times of all tables together, so that one order of day and month fits all."""
    if not (timed := [reader for reader in readers if reader.times]):
        return None

    def locate(row: int) -> str:
        lines = np.concatenate([lines for reader in timed for lines, _ in reader.times])
        reader = next(reader for reader in timed if indices[row] < reader.rows.stop)
        return reader.table.locate(lines[row])

    texts = pa.concat_arrays([texts for reader in timed for _, texts in reader.times])
    times = np.full(readers[-1].rows.stop, np.nan)
    indices = np.r_[tuple(reader.rows for reader in timed)]
    times[indices] = parse_times(texts, context.options.date_order, locate)
    return times


def _deduplicate(
    rows: Graph, groups: np.ndarray, weights: Any, times: Any, notices: Notices
) -> tuple[Graph, np.ndarray, np.ndarray | None]:
    """Keeps each triple's first or earliest row, so that none is in two groups."""
    triples = rows.train
    if np.any(groups[1:] < groups[:-1]):
        order = np.argsort(groups, kind="stable")
        triples, groups = triples[order], groups[order]
        weights, times = (None if values is None else values[order] for values in (weights, times))
    by_time: Any = slice(None) if times is None else np.lexsort((times, groups))
    is_first = np.empty(len(triples), bool)
    is_first[by_time] = find_first_occurrences(triples[by_time])
    bounds, parts = groups.searchsorted(range(len(_GROUPS) + 1)), dict[str, Any]()
    for name, start, end in zip(_GROUPS, bounds, bounds[1:], strict=False):
        parts[name], keep = triples[start:end], is_first[start:end]
        if not keep.all():
            parts[name] = parts[name].compress(keep, axis=0)
            count = format_count(np.sum(~keep), "duplicate triple" if name in SPLITS else "triple")
            origin = "" if name == "train" else f" from {name}, already there or in an earlier file"
            origin = origin if name in SPLITS else " marked false, repeated or also given as true"
            notices.warn(f"Dropped {count}{origin}.")
    if weights is not None:
        parts["weights"] = weights[is_first & (groups < len(SPLITS))]
    negatives, drawn = parts.pop("train_negatives"), not len(parts["valid"]) + len(parts["test"])
    times = None if times is None else times[is_first & (groups == 0)]
    return dataclasses.replace(rows, drawn=drawn, **parts), negatives, times
