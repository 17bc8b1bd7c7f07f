"""`TextTable`, the common form of every input."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.notices import Notices
from tfkge.data.options import ReadOptions
from tfkge.data.readers.arrow import repeat, take
from tfkge.utils.errors import Parameter

BATCH_SIZE, SAMPLE_SIZE = 100_000, 200
INVALID = "\0"  # prefixes the description of a cell that is an error only if its column is used


class AttributeTable(NamedTuple):
    """The unparsed attributes of entities."""

    name: str
    labels: list[str]
    columns: dict[str, Any]  # by title: text [n], with "" for a blank, or float32 [n, width]
    is_implicit: bool = False  # found in the dataset, rather than given by the user
    label_title: str = ""
    has_header: bool = True  # False if `label_title` is an entity without a row

    def take(self, rows: np.ndarray) -> "AttributeTable":
        columns = {
            title: cells[rows] if isinstance(cells, np.ndarray) else take(cells, rows)
            for title, cells in self.columns.items()
        }
        return self._replace(labels=[self.labels[row] for row in rows.tolist()], columns=columns)


class ReadContext(NamedTuple):
    options: ReadOptions
    notices: Notices
    model_relations: Sequence[str] | None = None  # set when the input is for a trained model
    blank_node_scope: str | None = None  # set when the source has several files
    attributes: Any = None  # an `AttributeCollector`, unless the input is for a trained model
    sheet_setting: str = "sheet"  # the name of `options.sheet` in messages

    @property
    def collects_attributes(self) -> bool:
        return bool(self.attributes and self.attributes.is_enabled)

    def replace_options(self, **changes: Any) -> "ReadContext":
        return self._replace(options=dataclasses.replace(self.options, **changes))


class Block(NamedTuple):
    """Consecutive rows of a table. Columns are converted to text on demand."""

    lines: np.ndarray  # [n]
    get_column: Callable[[int], pa.Array]  # trimmed text [n], with "" for a blank
    width: int

    def filter(self, mask: np.ndarray) -> "Block":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def take(self, rows: np.ndarray) -> "Block":
        get_column = functools.cache(lambda index: take(self.get_column(index), rows))
        return Block(self.lines[rows], get_column, self.width)


class TextTable(NamedTuple):
    name: str
    unit: str  # what `Block.lines` count: "line", "row" or "triple"
    header: list[str] | None
    sample: list[list[str]]  # the first rows below the header, all of one width
    blocks: Iterator[Block]
    has_fixed_roles: bool = False  # RDF, SIF or an adjacency list
    first_row_may_be_header: bool = False
    header_may_be_fact: bool = False
    partition_count: int = 0  # the last columns, which come from directories named key=value

    @property
    def first_row(self) -> list[str]:
        return self.header or self.sample[0]

    @property
    def is_adjacency_list(self) -> bool:
        return self.has_fixed_roles and len(self.first_row) == 2

    def locate(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line},"

    def get_title(self, index: int) -> str:
        """Returns a column's name, or its position from 1 if a flag cannot name it."""
        name = self.header[index] if self.header else ""
        return name if name and not name.isdecimal() else str(index + 1)

    def get_sample(self, index: int) -> list[str]:
        return [row[index] for row in self.sample if index < len(row)]

    def to_parameter(self, *indices: int, name: str = "columns") -> Parameter:
        """Selects columns by name, or by position if a name needs quoting in a shell."""
        titles = list(map(self.get_title, indices))
        is_safe = all(c.isalnum() or c in "_.:-" for c in "".join(titles))
        return Parameter(name, ",".join(titles if is_safe else (str(i + 1) for i in indices)))

    def add_partition(self, partition: dict[str, str]) -> "TextTable":
        """Appends a constant column for each key that the header lacks."""
        width, keys = len(self.first_row), [key for key in partition if key not in self.first_row]
        added = [partition[key] for key in keys]

        def extend(block: Block) -> Block:
            def get_column(i: int) -> pa.Array:
                return block.get_column(i) if i < width else repeat(added[i - width], block.lines)

            return Block(block.lines, get_column, width + len(keys))

        sample, blocks = [row + added for row in self.sample], map(extend, self.blocks)
        table = TextTable(self.name, self.unit, self.first_row + keys, sample, blocks)
        return table._replace(partition_count=len(keys))


def make_table(name: str, unit: str, header: list | None, blocks: Iterator) -> TextTable | None:
    """Samples the first non-empty block. Returns None if there are no rows."""
    if (first := next((block for block in blocks if len(block.lines)), None)) is None:
        return None
    top = first.filter(np.arange(len(first.lines)) < SAMPLE_SIZE)
    rows = zip(*(top.get_column(i).to_pylist() for i in range(first.width)), strict=True)
    return TextTable(name, unit, header, list(map(list, rows)), itertools.chain([first], blocks))


def make_triple_table(name: str, unit: str, rows: Iterator[tuple], width: int) -> TextTable | None:
    """Makes a table with fixed roles from rows of a line number and `width` labels."""

    def make_block(cells: list) -> Block:
        columns = [pa.array(cells[i + 1 :: width + 1], pa.string()) for i in range(width)]
        trimmed = list(map(pc.utf8_trim_whitespace, columns))
        return Block(np.array(cells[:: width + 1]), trimmed.__getitem__, width)

    batches = iter(lambda: [*itertools.chain.from_iterable(itertools.islice(rows, BATCH_SIZE))], [])
    table = make_table(name, unit, None, map(make_block, batches))
    return table and table._replace(has_fixed_roles=True)
