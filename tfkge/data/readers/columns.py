"""Assigns roles to a table's columns: from the options, else the header, else their order."""

import re
from typing import NamedTuple

from tfkge.data.notices import format_row
from tfkge.data.options import ReadOptions, parse_condition
from tfkge.data.readers import headers
from tfkge.data.readers.spare_columns import are_truth_values
from tfkge.data.readers.table import TextTable
from tfkge.utils.errors import Message, ParameterError, UserError, make_unknown_error

_DIRECTIONS = {"directed", "undirected", "mixed"}  # Gephi's Type column


class Roles(NamedTuple):
    """Column indices."""

    labels: list[int]  # head, relation and tail; or head and tail; or a wide table's head
    others: list[int]
    conditions: list[tuple[int, str, str]]  # column, operator and operand
    assumed_empty: list[int]  # would have had a role, if the sample had shown labels in them
    weight: int | None = None
    truth: int | None = None
    time: int | None = None
    is_positional: bool = False  # the labels' roles follow from their order alone


def find_roles(table: TextTable, options: ReadOptions, has_siblings: bool = False) -> Roles:
    """With `has_siblings`, the table may lack a value column that another table has."""
    width, header = len(table.first_row), table.header or []
    if table.has_fixed_roles:
        return Roles(list(range(width)), [], [], [])

    def find_optional(name: str | None) -> int | None:
        if name and has_siblings and not headers.find_columns(header, name):
            return int(name) - 1 if name.isdecimal() and 0 < int(name) <= width else None
        return _find_column(table, name) if name else None

    truth = find_optional(options.truth_column) if options.truth_column != "none" else None
    weight, time = find_optional(options.weight_column), find_optional(options.time_column)
    parsed = map(parse_condition, options.where or ())
    conditions = [(i, op, x) for name, op, x in parsed if (i := find_optional(name)) is not None]
    free = [i for i in range(width) if i not in (weight, truth, time) and not _is_padding(table, i)]
    selected = [options.entity_column] if options.entity_column else options.columns or ()
    labels, assumed_empty = [_find_column(table, name) for name in selected], list[int]()
    if not labels and header:
        labels, assumed_empty = _assign_by_name(table, free, [index for index, *_ in conditions])
    if is_positional := not labels:
        if not header:
            assumed_empty = [i for i in range(width) if _is_padding(table, i)]
        for index, operator, _ in sorted(conditions, reverse=True):  # a trailing one is no label
            is_value = operator[0] in "<>" or _is_measure(table, index)
            if len(free) >= 4 - is_value and index == free[-1]:
                free.pop()
        is_marked = not header and len(free) == 4 and are_truth_values(table.get_sample(free[3]))
        if is_marked and not options.truth_column:
            truth = free.pop()
        labels = _assign_by_order(table, free, (weight, time))
    assigned = [index for index in (*labels, weight, truth, time) if index is not None]
    if len(set(assigned)) < len(assigned):
        title = table.get_title(max(assigned, key=assigned.count))
        raise UserError(f"The column {title} of {table.name} cannot have two roles.")
    others = [index for index in free if index not in labels]
    return Roles(labels, others, conditions, assumed_empty, weight, truth, time, is_positional)


def _is_padding(table: TextTable, index: int) -> bool:
    """Checks for row names, split names, a blank column, or the dot that ends N-Triples."""
    values = set(table.get_sample(index))
    if not table.header:
        return values == {""} or (index >= 3 and values == {"."})
    is_split = headers.SPLIT_COLUMN.fullmatch(name := table.header[index].lower())
    return name in ("", "unnamed: 0") or bool(is_split and all(map(headers.parse_split, values)))


def _is_measure(table: TextTable, index: int) -> bool:
    return headers.is_measure(table.get_title(index), table.get_sample(index))


def _find_column(table: TextTable, name: str) -> int:
    if name.strip().isdecimal():
        if not 1 <= int(name) <= len(table.first_row):
            raise UserError(f"{table.name} has columns 1 to {len(table.first_row)}, not {name}.")
        return int(name) - 1
    if not table.header and not table.first_row_may_be_header:
        raise UserError(f"{table.name} has no header, so give {name!r} by position, from 1.")
    if not (indices := headers.find_columns(table.first_row, name)):
        error = make_unknown_error("column", name, filter(None, table.first_row))
        raise UserError(f"{table.name}: {error}")
    return _validate_unique(table, indices[0])


def _validate_unique(table: TextTable, index: int) -> int:
    if table.header and table.header.count(name := table.header[index]) > 1:
        template = "{} has two columns named {!r}. Choose by position, as in {columns=1,2,3}."
        raise ParameterError(template, table.name, name)
    return index


def _assign_by_name(table: TextTable, free: list[int], filtered: list[int]) -> tuple[list, list]:
    """Returns the label columns, if any, and those whose sample ruled them out as the relation."""
    header = [name if index in free else "" for index, name in enumerate(table.first_row)]
    if (known := headers.match_known_layout(header)) or not (
        ends := headers.find_end_candidates(header)
    ):
        return known or [], []
    (head, tail), named = ends[0], headers.find_relation_candidates(header)
    unnamed = [i for i in free if i not in (head, tail, *named)]
    unnamed = [i for i in unnamed if i not in filtered or head < i < tail]
    if headers.normalize_name(header[head]) == "source":  # it may be the provenance
        heads = [i for i in unnamed if headers.is_head_name(header[i])]
        ends += [(i, tail) for i in heads or unnamed[:1] if heads or i < tail < head]
    ranks = {index: _rank_relation_sample(table, index) for index in named}
    plausible = [i for i in named if ranks[i] == 0] or [i for i in named if ranks[i] == 1]
    relations = headers.select_best_relations(header, plausible)
    readings: list = [(h, r, t) for h, t in ends for r in relations] or ends
    if len(readings) > 1:
        raise _make_choice_error(table, "has a header with several readings", *readings[:4])
    if relations or not unnamed:
        rejected = set(headers.select_best_relations(header, named)) - set(plausible)
        empty = [i for i in rejected if not headers.normalize_name(header[i]).endswith("id")]
        return [_validate_unique(table, index) for index in readings[0]], empty
    if free == [head, *unnamed, tail] and len(free) == 3:
        return [], []
    raise _make_no_relation_error(table, head, tail, unnamed)


def _rank_relation_sample(table: TextTable, index: int) -> int:
    """Returns 0 if the sample may hold relations, 1 if that is unlikely, and 2 if it does not."""
    values, name = table.get_sample(index), headers.normalize_name(table.get_title(index))
    is_row_id = name.endswith("id") and len(set(values)) == len(values) > 1
    is_direction = set(map(str.lower, values)) <= _DIRECTIONS | ({""} if name == "label" else set())
    if is_direction or (is_row_id and name in ("edgeid", "linkid")):
        return 2
    is_truth = name == "label" and are_truth_values(values)
    return int(not any(values) or (is_row_id and len(values) > 5) or is_truth)


def _assign_by_order(table: TextTable, free: list[int], reserved: tuple) -> list[int]:
    row, named = format_row(table.first_row), headers.find_relation_candidates(table.header or ())
    if len(free) < 2:
        template = "{} has too few fields for a fact: {}. Give a head and a tail, or {delimiter}."
        raise ParameterError(template, table.name, row)
    is_partitioned = free[-1] >= len(table.first_row) - table.partition_count
    if is_partitioned and len(free) == 3 and free[2] in named:
        return [free[0], free[2], free[1]]
    if len(free) > 3 or is_partitioned or any(i in range(free[0], free[-1]) for i in reserved):
        raise ParameterError(
            "{}. Select head, relation and tail with {columns}, by name or by position, as in "
            "{columns=1,2,3}. If each row describes one item, name its {entity_column}.",
            f"{table.name} has {len(table.first_row)} columns: {row}",
        )
    if len(free) == 2:
        return free
    first, middle, last = free
    if measures := [index for index in (last, middle) if _is_measure(table, index)]:
        raise _make_no_relation_error(table, first, middle + last - measures[0], measures[:1])
    titles = [headers.normalize_name(table.get_title(index)) for index in free]
    stems = [re.sub("(?<=.)(id|uri|iri|label|name|title)$", "", title) for title in titles]
    if stems.count(stems[1]) == 2 and titles.count(titles[1]) == 1:  # as plant and plantLabel
        raise _make_choice_error(table, "has two columns for one entity", (first, last), free)
    named = headers.find_relation_candidates(table.header or (), max_rank=0)
    if named in ([first], [last]):
        order = (middle, first, last) if named == [first] else (first, last, middle)
        raise _make_choice_error(table, "names a relation that is not in the middle", order, free)
    return free


def _make_choice_error(table: TextTable, problem: str, *readings: list[int] | tuple) -> UserError:
    template = "{} {}. Pass " + " or ".join(["{}"] * len(readings)) + "."
    choices = [table.to_parameter(*reading) for reading in readings]
    return ParameterError(template, table.name, problem, *choices)


def _make_no_relation_error(table: TextTable, head: int, tail: int, rest: list[int]) -> UserError:
    numeric = [index for index in rest if headers.are_numbers(table.get_sample(index))]
    relation = next((index for index in rest if index not in numeric), rest[0])
    pairs = Message("{}", table.to_parameter(head, tail))
    for index in [i for i in numeric if not table.get_title(i).lower().endswith("id")][:1]:
        weight = table.to_parameter(index, name="weight_column")
        pairs = Message("{}, with {} for weights or {where} to filter rows", pairs, weight)
    problem = f"{table.name} has no column named like a relation: {format_row(table.first_row)}"
    template = "{}. For pairs of one relation, pass {}. Or name all three, as in {}."
    return ParameterError(template, problem, pairs, table.to_parameter(head, relation, tail))
