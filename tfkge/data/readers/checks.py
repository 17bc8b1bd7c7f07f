"""Checks the content of tables against the roles that were inferred for their columns."""

import math
from collections.abc import Sequence

import numpy as np

from tfkge.data.graph import Graph
from tfkge.data.notices import format_count, format_row
from tfkge.data.readers import headers
from tfkge.data.readers.numbering import TripleEncoder
from tfkge.data.readers.spare_columns import are_truth_values
from tfkge.data.readers.table import ReadContext
from tfkge.data.readers.triples import TripleReader
from tfkge.utils.errors import Message, ParameterError

_MIN_ROWS, _MAX_ROWS = 6, 20_000
_RATINGS = set("012345")


def validate_content(
    readers: Sequence[TripleReader], rows: Graph, encoder: TripleEncoder, context: ReadContext
) -> None:
    """Raises if a table fits another reading better. `rows.train` holds every row as read."""
    options, first = context.options, readers[0]
    for reader in readers:
        is_unnamed = reader.roles.is_positional or "".join(options.columns or ()).isdecimal()
        if reader.table.header_may_be_fact and is_unnamed:
            _validate_column_names(reader, rows, context)
    if context.model_relations is not None:  # a few rows prove nothing, and its labels are known
        return
    has_triples = any(len(reader.roles.labels) == 3 for reader in readers)
    is_pooled = len({x.part.relation for x in readers if x.part.split == "train"}) > 1
    for reader in readers:
        if reader.part.split != "train" and len(reader.roles.labels) != len(first.roles.labels):
            template = "Of {} and {}, only one has a column for the relation. Select {columns}."
            raise ParameterError(template, first.table.name, reader.table.name)
        if reader.part.split == "train" and not (options.columns or reader.table.has_fixed_roles):
            if len(reader.roles.labels) == 3:
                _validate_roles(reader, rows.train[reader.rows], rows)
            elif is_pooled and len(reader.roles.labels) == 2 and not options.relation_name:
                _validate_pairs(reader, rows, has_triples)
    if headerless := [reader for reader in readers if reader.table.first_row_may_be_header]:
        _validate_first_rows(headerless, rows)
    if typed := [reader for reader in readers if reader.types]:
        _validate_types(typed[0], rows, encoder, context)


def _validate_column_names(reader: TripleReader, rows: Graph, context: ReadContext) -> None:
    """Detects a frame whose first fact was read as its header."""
    head, *relation, tail = names = [reader.table.first_row[i] for i in reader.roles.labels]
    entity_count = (head in rows.entities.labels) + (tail in rows.entities.labels)
    is_relation = {*relation} & {*rows.relations, *(context.model_relations or ())}
    is_numeric = headers.are_numbers(names) and not set(names) <= set("012")
    if is_relation or entity_count > len(relation) or is_numeric or "://" in head:
        problem = f"The column names {format_row(names)} look like a fact. Read the file again "
        raise ParameterError("{}with pandas's header=None, or pass {header=true}.", problem)


def _validate_pairs(reader: TripleReader, rows: Graph, has_triples: bool) -> None:
    """Detects a map of ids or names among the tables of a directory."""
    heads, _, tails = rows.train[reader.rows].T
    ends = [{rows.entities.labels[i] for i in ids[:_MAX_ROWS].tolist()} for ids in (heads, tails)]
    is_suspect = len(heads) > 2 and (has_triples or any(map(_are_ids, ends)))
    if is_suspect and len(np.unique(heads)) == len(heads) <= 1.1 * len(np.unique(tails)):
        template = "{} is one-to-one, like a map of ids or names. Move it out of the directory, or "
        remedy = "name its {relation_name}." if has_triples else "pass {columns=1,2} for facts."
        raise ParameterError(template + remedy, reader.table.name)


def _validate_roles(reader: TripleReader, triples: np.ndarray, graph: Graph) -> None:
    table, (first, second, third) = reader.table, reader.roles.labels
    rows = triples[:: math.ceil(len(triples) / _MAX_ROWS)]  # spread out, as a file may be sorted
    labels = (graph.entities.labels, graph.relations.labels, graph.entities.labels)
    heads, middle, tails = ({labels[i][x] for x in set(rows[:, i].tolist())} for i in range(3))

    def describe(reading: str, *indices: int) -> Message:
        return Message("{} ({})", reading, table.to_parameter(*indices))

    def describe_pairs(tail: int, index: int, values: set[str]) -> Message:
        name = "truth_column" if are_truth_values(values) else "weight_column"
        reading = "true and false pairs" if are_truth_values(values) else "pairs with a weight"
        parameters = table.to_parameter(first, tail), table.to_parameter(index, name=name)
        return Message("{} ({} {})", reading, *parameters)

    def is_name_of(end: int, values: set[str]) -> bool:
        """Checks for a bijection between the middle column and one end."""
        is_varied = len(middle) >= max(5, 0.9 * len(values))
        is_evident = len(rows) > len(middle) or not heads & tails
        return is_varied and is_evident and len({*zip(rows[:, 1], rows[:, end])}) == len(values)  # noqa: B905

    is_label = headers.normalize_name(table.get_title(second)) == "label"
    if _are_fractions(middle) or (is_label and are_truth_values(middle)):
        likely = describe_pairs(third, second, middle)
    elif not reader.roles.is_positional or table.partition_count or len(triples) < _MIN_ROWS:
        return
    elif _are_relations(heads, tails, middle):
        likely = describe("relation, head and tail", second, first, third)
    elif _are_measures(tails, heads, middle, len(rows)):
        likely = describe_pairs(second, third, tails)
    elif _are_relations(tails, heads, middle):
        likely = describe("head, tail and relation", first, third, second)
        if headers.are_numbers(tails):
            likely = Message("{} or {}", likely, describe_pairs(second, third, tails))
        elif len(tails) == 1:
            likely = Message("{} or {}", likely, describe("pairs", first, second))
    elif is_name_of(0, heads) or is_name_of(2, tails):
        likely = describe("pairs with a name between them", first, third)
    elif _are_row_numbers(heads, middle, tails, triples):
        likely = describe("a row number and a pair", second, third)
    else:
        return
    relations = format_row(sorted(middle)[:3]) + " and so on" * (len(middle) > 3)
    template = "{} looks like {}. If its relations really are {}, confirm that with {}."
    confirmation = table.to_parameter(first, second, third)
    raise ParameterError(template, table.name, likely, relations, confirmation)


def _validate_first_rows(readers: Sequence[TripleReader], graph: Graph) -> None:
    """Detects a first row that may be a header, as it shares no value with the other rows."""
    triples = graph.train
    firsts = triples[[reader.rows.start for reader in readers]]
    # Concatenated files repeat their header, so copies count as first rows.
    suspects = np.flatnonzero(np.isin(triples[:, 0], firsts[:, 0], kind="table"))
    is_ordinary = np.ones(len(triples), bool)
    is_ordinary[suspects] = ~np.isin(triples[suspects].view("V12"), firsts.view("V12")).ravel()
    rows, distinct = triples.compress(is_ordinary, axis=0), np.unique(firsts, axis=0)
    entities, relations = np.zeros(len(graph.entities), bool), np.zeros(len(graph.relations), bool)
    entities[rows[:, 0]] = entities[rows[:, 2]] = relations[rows[:, 1]] = True
    has_relation = np.array([len(reader.roles.labels) == 3 for reader in readers])
    is_fact = entities[firsts[:, ::2]].any(axis=1) | (relations[firsts[:, 1]] & has_relation)
    for index in np.flatnonzero(~is_fact).tolist():
        # Where some files have no header, the first rows of the others are evidence too.
        row, others = firsts[index], distinct[(distinct != firsts[index]).any(axis=1)]
        shares_relation = has_relation[index] and row[1] in others[:, 1]
        shares_value = shares_relation or np.isin(others[:, ::2], row[::2]).any()
        if not (shares_value and (is_fact.any() or not len(rows))):
            table, line = readers[index].table, readers[index].first_line
            raise ParameterError(
                "{}. For a header, pass {header=true} or select {columns} by name; for a fact, "
                "pass {header=false}.",
                f"{table.locate(line)} could be a header or a fact: {format_row(table.sample[0])}",
            )


def _validate_types(
    reader: TripleReader, graph: Graph, encoder: TripleEncoder, context: ReadContext
) -> None:
    """Detects a label with two types. If it is a number, it probably names two entities."""
    rows, types, type_ids = encoder.finish_types()
    ids, labels = graph.train[rows, ::2].ravel(), graph.entities.labels
    has_type = type_ids != types.exact_ids([""])[0]
    ids, type_ids, last_type = ids[has_type], type_ids[has_type], np.zeros(len(labels), np.int32)
    last_type[ids] = type_ids
    differs = last_type[ids] != type_ids
    if not (
        other_type := dict(zip(ids[differs].tolist(), type_ids[differs].tolist(), strict=True))
    ):
        return
    label = labels[entity := max(other_type, key=lambda index: labels[index].isdecimal())]
    first, second = types.labels[other_type[entity]], types.labels[last_type[entity]]
    titles = " and ".join(reader.table.get_title(i) for i in reader.types if isinstance(i, int))
    origin = titles or ("the adjacency list" if reader.table.is_adjacency_list else "the header")
    problem = f"By {origin} of {reader.table.name}, {label!r} has the types {first} and {second}"
    remedy = Message("{typed_ids=true} makes them {}", f"{first}:{label} and {second}:{label}")
    if label.isdecimal():
        template = "{}, so ids may count within each type. {}, and {typed_ids=false} one entity."
        raise ParameterError(template, problem, remedy)
    count = format_count(len(other_type), "such label")
    context.notices.warn(Message("{}, and is one entity ({}). {}.", problem, count, remedy))


def _are_fractions(values: set[str]) -> bool:
    """Codes such as 1.1 and 2.3 may name relations, but values from 0 to 1 rarely do."""
    has_fraction = headers.are_numbers(values) and any("." in x or "," in x for x in values)
    return has_fraction and all(0 <= float(value.replace(",", ".")) <= 1 for value in values)


def _are_measures(tails: set[str], heads: set[str], middle: set[str], row_count: int) -> bool:
    """Checks for numbers unlike the heads, beside a middle column that looks like entities."""
    if not headers.are_numbers(tails):
        return False
    if all(map(_are_ids, (heads, middle, tails))):
        # Relation ids start near 0, and seldom outnumber the entities.
        is_sparse = len(middle) >= 3 and min(map(len, middle)) > 1
        is_varied = len(middle) > len(_RATINGS) and not heads <= _RATINGS
        return tails <= _RATINGS and (is_sparse or is_varied)
    if _are_ids(tails) if _are_ids(heads) else tails & heads:
        return False
    is_rating = tails <= _RATINGS or not _are_ids(tails)  # rather than years or ids
    is_varied = len(middle) > len(tails) or (is_rating and len(middle) >= max(3, row_count**0.5))
    return is_varied or _has_overlap(middle, heads)


def _are_relations(end: set[str], other_end: set[str], middle: set[str]) -> bool:
    """Checks whether `end` has few or unique values, while `middle` resembles `other_end`."""
    similarity = _compute_jaccard(middle, other_end)
    if _are_ids(end) and _are_ids(middle):  # equal numbers prove little, unless nearly all are
        if len(middle) >= 10 and similarity >= 0.8 > 1.6 * _compute_jaccard(end, other_end):
            return True
    elif len(end & other_end) / len(end) > len(middle & other_end) / len(middle):
        return False
    elif _has_overlap(middle, other_end) and not end & other_end:
        return len(end) < len(middle) or (similarity > 0.5 and not end & middle)
    return len(middle) >= _MIN_ROWS and min(len(middle), len(other_end)) >= 3 * len(end)


def _are_row_numbers(heads: set[str], middle: set[str], tails: set[str], rows: np.ndarray) -> bool:
    """Checks for a different integer in each row, in any order, beside two entity columns."""
    min_count = max(_MIN_ROWS, min(len(tails) / 2, len(heads) ** 0.5)) if heads & tails else 3
    is_varied = len(middle) >= min_count or _has_overlap(middle, tails)
    return is_varied and _are_ids(heads) and np.bincount(rows[:, 0]).max() == 1


def _has_overlap(middle: set[str], entities: set[str]) -> bool:
    return not _are_ids(middle) and len(middle & entities) >= max(1, len(middle) / 5)


def _compute_jaccard(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second)


def _are_ids(values: set[str]) -> bool:
    return all(map(str.isdecimal, values))
