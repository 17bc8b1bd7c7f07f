"""Scans all rows of the unassigned columns for truth values and split names."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from tfkge.data.notices import Notices
from tfkge.data.readers import arrow
from tfkge.data.readers.headers import SPLIT_COLUMN, SPLIT_PATTERNS, normalize_name
from tfkge.data.readers.table import Block, TextTable
from tfkge.utils.errors import Message, ParameterError, UserError

_TRAIN, _VALID, _TEST, _TRUE, _FALSE, _NOT, _BLANK, _ERROR, _OTHER = range(9)
_PATTERNS = (
    *SPLIT_PATTERNS.values(),
    r"\+?1(\.0*)?(e\+?0+)?|true|t|yes|y|pos|positive|correct|real|supported",
    r"(0|-1)(\.0*)?(e\+?0+)?|false|f|no|n|neg|negative|incorrect|invalid|fake|refuted",
    r"not|negated|not\|.*",  # the qualifiers of gene and phenotype annotations
    r"|\.|directed|undirected|mixed",  # with the end of an N-Triples line, and Gephi's Type
    r"\x00(a formula|the error) .*",  # in a workbook
)
_TRUTH_NAME = re.compile(
    "(is)?(true|fact|positive|correct)|(ground)?truth(value)?|label|y|class|gold|target|verdict"
    "|polarity|exists?"
)
_NEGATION_NAME = re.compile("(is)?(negated|negation|negative|neg|false|not)")
_QUALIFIER_NAME = re.compile("qualifiers?|assertion|modifier|status")
_MAX_DISTINCT_VALUES = 30  # a column with more is free text, in which "not" is only a word


def are_truth_values(values: Collection[str]) -> bool:
    pattern = "|".join(["valid", *_PATTERNS[_TRUE:_BLANK]])
    return bool(values) and all(re.fullmatch(pattern, value, re.I) for value in values)


class SpareColumns:
    """Classifies each cell, and decides after the last row: false rows often come last."""

    def __init__(self, table: TextTable, ignored: Sequence[int], truth: int | None) -> None:
        self._table, self._ignored, self._truth = table, set(ignored), truth
        self._codes: dict[int, list[np.ndarray]] = {}
        self._values: dict[int, set[str]] = {}
        self._lines = [np.empty(0, np.int64)]

    def add(self, block: Block) -> None:
        for index in sorted({*range(block.width), *self._codes} - self._ignored):
            name = normalize_name(self._table.get_title(index))
            names = (_TRUTH_NAME, _NEGATION_NAME, _QUALIFIER_NAME)
            is_named = index == self._truth or any(pattern.fullmatch(name) for pattern in names)
            values = self._values.setdefault(index, set(self._table.get_sample(index)))
            if not is_named and len(values) > _MAX_DISTINCT_VALUES:
                continue
            encoded = pc.dictionary_encode(block.get_column(index))
            values.update(() if is_named else encoded.dictionary[:100].to_pylist())
            codes = np.full(len(encoded.dictionary), _OTHER, np.int8)
            for code, pattern in enumerate(_PATTERNS):
                codes[arrow.match_pattern(encoded.dictionary, pattern)] = code
            if index not in self._codes:  # a row may have more fields than all before it
                self._codes[index] = [np.full(sum(map(len, self._lines)), _BLANK, np.int8)]
            self._codes[index].append(codes[arrow.to_numpy(encoded.indices)])
            if not is_named and len(values) > _MAX_DISTINCT_VALUES:
                del self._codes[index]
        self._lines.append(block.lines if self._codes else np.broadcast_to(0, len(block.lines)))

    def classify_rows(self, notices: Notices) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Returns bool `[n]` for false rows, and int8 `[n]` splits. Each is None if absent."""
        false_mask = splits = None
        for index, blocks in self._codes.items():
            codes, title = np.concatenate(blocks), self._table.get_title(index)
            column = f"The column {title} of {self._table.name}"
            if (codes == _TRAIN).any() and codes.any() and (codes <= _TEST).all():
                notices.warn(f"{column} assigns its rows to splits.")
                splits = codes
            elif SPLIT_COLUMN.fullmatch(title.lower()) and {_TRAIN} < set(np.unique(codes)):
                self._validate(index, codes <= _TEST, "is not train, valid or test")
            elif (mask := self._find_false_rows(index, codes, column, notices)).any():
                notices.warn(f"{column} marks {mask.sum():,} of its rows as false.")
                false_mask = mask if false_mask is None else false_mask | mask
        return false_mask, splits

    def _find_false_rows(
        self, index: int, codes: np.ndarray, column: str, notices: Notices
    ) -> np.ndarray:
        table, name = self._table, normalize_name(self._table.get_title(index))
        true, false, negated = (codes == _TRUE) | (codes == _VALID), codes == _FALSE, codes == _NOT
        is_known, problem = true | false | negated | (codes == _BLANK), "is neither true nor false"
        if _NEGATION_NAME.fullmatch(name):
            self._validate(index, is_known if true.any() else codes != _ERROR, problem)
            return true | negated
        is_lone = sum(bool(v - {"", "."}) for v in self._values.values()) <= 1
        is_truth = _TRUTH_NAME.fullmatch(name) if table.header else is_lone
        min_known = (0.5 if table.header else 0.9) * len(codes)
        is_marked = (false.any() and is_known.sum() > min_known) or (codes == _ERROR).any()
        if index == self._truth or (is_truth and is_marked):
            self._validate(index, true | false | negated, problem)
            return false | negated
        if true.any() and false.any() and is_known.all():
            template = "{} could mark false rows. If it does, pass {}; if not, {truth_column=none}."
            question = Message(template, column, table.to_parameter(index, name="truth_column"))
            if is_lone or not table.header:
                raise UserError(question)
            notices.warn(question)  # a table with many properties often has a boolean one
        return negated

    def _validate(self, index: int, is_valid: np.ndarray, problem: str) -> None:
        if not is_valid.all():
            location = self._table.locate(np.concatenate(self._lines)[is_valid.argmin()])
            problem = f"{location} {problem} in the column {self._table.get_title(index)}"
            template = "{}. Correct it, or ignore such columns with {truth_column=none}."
            raise ParameterError(template, problem)
