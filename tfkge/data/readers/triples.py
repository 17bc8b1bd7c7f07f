"""Converts a table's rows to triples, according to the roles of its columns."""

import collections
import functools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.notices import format_count, format_row
from tfkge.data.options import DELIMITERS
from tfkge.data.readers import arrow, headers
from tfkge.data.readers.columns import find_roles
from tfkge.data.readers.parts import Part
from tfkge.data.readers.quantities import parse_numbers, parse_times
from tfkge.data.readers.spare_columns import SpareColumns, are_truth_values
from tfkge.data.readers.table import INVALID, Block, ReadContext, TextTable
from tfkge.utils.errors import Message, ParameterError

_ROLE_NAMES = {1: ["entity"], 2: ["head", "tail"], 3: ["head", "relation", "tail"]}
_COLON = arrow.to_strings([":"])[0]
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class TripleBatch(NamedTuple):
    lines: np.ndarray  # [n]
    columns: list[pa.Array]  # heads, relations and tails, each [n]
    types: list[pa.Array]  # of the heads and the tails, or empty


class TripleReader:
    """Iterates once over a table's triples, and collects their weights, times and truth values."""

    def __init__(self, table: TextTable, part: Part, context: ReadContext, has_siblings: bool):
        self.table, self.part = table, part
        self._options, self._notices = options, notices = context.options, context.notices
        self.roles = roles = find_roles(table, options, has_siblings)
        self._context = context
        self.is_wide = len(roles.labels) == 1
        self.rows, self.first_line = slice(0), 0  # `rows` indexes the rows of all tables
        self.weights: list[np.ndarray] = []
        self.times: list[tuple[np.ndarray, pa.Array]] = []  # with their lines
        self.types = self._find_types()
        is_indexed = table.header and table.header[0] in ("", "Unnamed: 0")
        ignored = [*roles.labels, roles.weight, roles.time, 0 if is_indexed else None]
        self.spare = SpareColumns(table, [i for i in ignored if i is not None], roles.truth)
        self._skipped: collections.Counter[str] = collections.Counter()
        relations = context.model_relations or ()
        relation = options.relation_name or (relations[0] if len(relations) == 1 else part.relation)
        self._relation = (relation or "").strip()
        if len(roles.labels) == 2 and not self._relation:
            template = "{} has a head and a tail but no relation. Name it with {relation_name}."
            raise ParameterError(template, table.name)
        if self.is_wide and not (table.header and roles.others):
            template = "{entity_column} needs a header in {}. If it has one, pass {header=true}."
            raise ParameterError(template, table.name)
        if table.header and roles.others and not self.is_wide:
            titles = ", ".join(repr(table.get_title(index)) for index in roles.labels)
            notices.info(f"The triples of {table.name} come from the columns {titles}.")

    def __iter__(self) -> Iterator[TripleBatch]:
        roles = self.roles
        blocks: Iterable[Block] = map(self._select_rows, self.table.blocks)
        if self.is_wide:
            blocks = self._separate_attributes(list(blocks))
        for block in blocks:
            if self._options.truth_column != "none" and not self.is_wide:
                self.spare.add(block)
            rows, columns = self._melt(block) if self.is_wide else (None, self._get_labels(block))
            block = block if rows is None else block.take(rows)
            types = [
                block.get_column(kind) if isinstance(kind, int) else arrow.repeat(kind, block.lines)
                for kind in self.types
            ]
            for end, kinds in zip((0, 2), types if self._options.typed_ids else (), strict=False):
                columns[end] = pc.binary_join_element_wise(kinds, columns[end], _COLON)
            if roles.weight is not None:
                self.weights.append(parse_numbers(block.get_column(roles.weight)).astype("f4"))
            if roles.time is not None:
                self.times.append((block.lines, block.get_column(roles.time)))
            if len(block.lines):
                self.first_line = self.first_line or block.lines[0]
                yield TripleBatch(block.lines, columns, types)
        for noun, count in (+self._skipped).items():
            self._notices.warn(f"Skipped {format_count(count, noun)} in {self.table.name}.")

    def _separate_attributes(self, blocks: list[Block]) -> list[Block]:
        """Removes a wide table's feature columns from its roles. Returns the blocks with facts."""
        context, titles = self._context, self.table.first_row
        others = self.roles.others
        if context.attributes and blocks:
            labels, *columns = (
                pa.concat_arrays([block.get_column(index) for block in blocks])
                for index in (*self.roles.labels, *others)
            )
            take_column = functools.partial(context.attributes.take_wide_column, labels)
            others = [
                i for i, x in zip(others, columns, strict=True) if not take_column(titles[i], x)
            ]
        elif known := [i for i in others if titles[i] in (context.model_relations or ())]:
            if skipped := format_row(titles[index] for index in others if index not in known):
                self._notices.warn(f"Skipped the columns {skipped}, which are not relations.")
            others = known
        self.roles = self.roles._replace(others=others)
        return blocks if others else []

    def _find_types(self) -> list[int] | list[str]:
        """Finds, for head and tail, a type column or a constant type."""
        table, ends = self.table, [self.roles.labels[0], self.roles.labels[-1]]
        if self._options.typed_ids is False or self.is_wide:
            return []
        if table.header and (types := headers.find_entity_types(table.header, ends)):
            return types
        # The users and items of a numeric adjacency list are usually both numbered from 0.
        is_numeric = table.is_adjacency_list and "".join(table.sample[0]).isdecimal()
        if not (self._options.typed_ids or is_numeric):
            return []
        return [table.get_title(end) for end in ends] if table.header else ["head", "tail"]

    def _select_rows(self, block: Block) -> Block:
        """Drops the rows that hold no fact or fail a condition, and validates the others."""
        table, roles, get = self.table, self.roles, block.get_column
        if tuple(map(table.get_title, roles.labels)) == headers.NEO4J_APOC:
            filled = [arrow.is_filled(block.get_column(index)) for index in roles.labels]
            if self._context.collects_attributes and table.header and "_id" in table.header:
                nodes = block.filter(~np.any(filled, axis=0))
                labels = nodes.get_column(table.header.index("_id"))
                for index in range(min(roles.labels)):  # the relationships' columns follow
                    if (title := table.header[index]) != "_id":
                        self._context.attributes.add_cells(labels, title, nodes.get_column(index))
                block = block.filter(np.any(filled, axis=0))
            else:
                block = self._filter(block, np.any(filled, axis=0), "node row")
        elif table.header:  # concatenated files repeat it
            indices = roles.labels + roles.others[: self.is_wide]
            titles = arrow.to_strings([table.header[index] for index in indices])
            differs = functools.reduce(pc.or_, map(pc.not_equal, map(get, indices), titles))
            block = self._filter(block, arrow.to_mask(differs), "repeated header")
        for index, op, operand in roles.conditions:
            block = self._validate_cells(block, index, None)
            block = self._filter(block, self._evaluate(block, index, op, operand), "filtered row")
        for index in roles.assumed_empty:
            distinct = pc.unique(cells := block.get_column(index))
            is_label = ~arrow.match_pattern(distinct, r"|\.|directed|undirected|mixed")
            for value in arrow.take(distinct, np.flatnonzero(is_label)).to_pylist():
                if not are_truth_values([value]):
                    location = table.locate(block.lines[cells.to_pylist().index(value)])
                    problem = f"{location} has {value!r:.60} in the column {table.get_title(index)}"
                    raise ParameterError("{}, unlike the first rows. Choose {columns}.", problem)
        if self.part.id_maps:
            block = self._resolve_ids(block)
        required: dict = dict(zip(roles.labels, _ROLE_NAMES[len(roles.labels)], strict=True))
        required |= dict.fromkeys(self.types if self._options.typed_ids else (), "entity type")
        required |= {roles.time: "time"} | dict.fromkeys(
            [roles.weight, *roles.others * self.is_wide]
        )
        for index, role in required.items():
            if isinstance(index, int):
                block = self._validate_cells(block, index, role)
        if roles.weight is not None:
            weights = parse_numbers(cells := block.get_column(roles.weight))
            is_valid = (weights >= 0) & (weights <= np.finfo(np.float32).max)
            value = cells[is_valid.argmin()].as_py() if len(cells) else ""
            block = self._validate(block, is_valid, f"the weight {value!r:.40}, not a number ≥ 0")
            block = self._filter(block, weights[is_valid] > 0, "zero-weight row")
        return block

    def _evaluate(self, block: Block, index: int, op: str, operand: str) -> np.ndarray:
        """Returns bool `[n]`: the rows that meet one condition of `where`."""
        cells = block.get_column(index)
        if op not in _COMPARISONS:
            choices = arrow.to_strings([operand.lower(), *re.split(r" *\| *", operand.lower())])
            distinct = (encoded := pc.dictionary_encode(cells)).dictionary
            is_equal = arrow.to_mask(pc.is_in(pc.utf8_lower(distinct), choices))
            is_equal |= np.isin(parse_numbers(distinct), parse_numbers(choices))
            return is_equal[arrow.to_numpy(encoded.indices)] != (op == "!=")
        block = block.filter(mask := arrow.is_filled(cells))

        def locate(row: int) -> str:
            return self.table.locate(block.lines[row - 1]) if row else "The condition"

        texts = pa.concat_arrays([arrow.to_strings([operand]), block.get_column(index)])
        values = parse_times(texts, self._options.date_order, locate)
        mask[np.flatnonzero(mask)] = _COMPARISONS[op](values[1:], values[0])
        return mask

    def _resolve_ids(self, block: Block) -> Block:
        columns = {}
        names = _ROLE_NAMES[len(self.roles.labels)]
        for index, role in zip(self.roles.labels, names, strict=True):
            if id_map := self.part.id_maps[role == "relation"]:
                missing = f"{INVALID}a {role} id that {id_map.file_name} lacks"
                encoded = pc.dictionary_encode(block.get_column(index))
                labels = [id_map.labels.get(key, missing) for key in encoded.dictionary.to_pylist()]
                columns[index] = arrow.to_strings(labels).take(encoded.indices)
        return block._replace(get_column=lambda i: columns.get(i) or block.get_column(i))

    def _validate_cells(self, block: Block, index: int, role: str | None) -> Block:
        """Rejects invalid cells, and blank ones unless `role` is None."""
        if (is_invalid := pc.starts_with(cells := block.get_column(index), INVALID)).true_count:
            problem = f"{cells.filter(is_invalid)[0].as_py()[1:]} (column {index + 1})"
            block = self._validate(block, ~arrow.to_mask(is_invalid), problem)
        is_valid = arrow.is_filled(block.get_column(index)) | (role is None)
        if role == "entity" and not is_valid.all():  # a wide row without facts needs none
            others = map(block.get_column, self.roles.others)
            is_valid |= ~np.any(list(map(arrow.is_filled, others)), axis=0)
        return self._validate(block, is_valid, f"no {role}")

    def _validate(self, block: Block, is_valid: np.ndarray, problem: str) -> Block:
        if not is_valid.all() and not self._options.skip_invalid_rows:
            hint = Message(" A list in a cell needs {list_separator}." * self.is_wide)
            template = "{} has {}. Correct the row, or pass {skip_invalid_rows=true}.{}"
            location = self.table.locate(block.lines[is_valid.argmin()])
            raise ParameterError(template, location, problem, hint if "[" in problem else "")
        return self._filter(block, is_valid, "invalid row")

    def _filter(self, block: Block, mask: np.ndarray, noun: str) -> Block:
        self._skipped[noun] += int(np.count_nonzero(~mask))
        return block.filter(mask)

    def _get_labels(self, block: Block) -> list[pa.Array]:
        head, *relation, tail = map(block.get_column, self.roles.labels)
        return [head, *(relation or [arrow.repeat(self._relation, block.lines)]), tail]

    def _melt(self, block: Block) -> tuple[np.ndarray, list[pa.Array]]:
        """Makes a triple of each value in a wide table. Also returns each triple's row index."""
        others, row_count = self.roles.others, max(len(block.lines), 1)
        cells = np.arange(len(others) * len(block.lines)).reshape(-1, row_count).T.ravel()
        tails = arrow.take(pa.concat_arrays(list(map(block.get_column, others))), cells)
        if separator := self._options.list_separator:
            lists = pc.split_pattern(tails, DELIMITERS.get(separator, separator))
            cells = cells[arrow.to_numpy(pc.list_parent_indices(lists))]
            tails = pc.utf8_trim_whitespace(lists.values)
        filled = np.flatnonzero(arrow.is_filled(tails))
        columns, rows = np.divmod(cells[filled], row_count)
        heads = arrow.take(block.get_column(self.roles.labels[0]), rows)
        relations = arrow.to_strings([self.table.first_row[index] for index in others])
        return rows, [heads, arrow.take(relations, columns), arrow.take(tails, filled)]
