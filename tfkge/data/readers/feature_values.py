"""Infers the kind of a column of entity features, and parses its cells."""

import csv
import functools
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.entity_features import Kind, get_present_mask, make_object_array
from tfkge.data.options import DATE_ORDERS
from tfkge.data.readers import arrow, headers
from tfkge.data.readers.quantities import parse_date, parse_numbers

# Only `_NULL` is missing in a category, where NA may be Namibia.
_NULL = r"|\\N|#?n/a|<na>|nan|nat|null"
_PLACEHOLDER = _NULL + r"|na|n\.a\.|none|unknown|[-–?.]+|[-+]?inf(inity)?|#[a-z/0]+[!?]"
_MIN_PARSED_FRACTION, _SAMPLE_SIZE, _MIN_ROW_COUNT = 0.75, 5000, 20
_MIN_VECTOR_WIDTH, _MAX_CATEGORY_LENGTH = 3, 60
_MAX_CATEGORY_WORDS, _MIN_PROSE_WORDS = 4, 6  # means; between them are long names of entities
_TEXT_TITLE = re.compile(
    r".*(description|definition|abstract|summary|comment|gloss|overview|plot|synopsis)s?"
    r"|text|desc|bio|notes?|alias(es)?|.*synonyms?|altlabel"
)
_ID_TITLE = re.compile(r"(?i:(.*[\W_])?(id|code|zip|postcode|isbn|phone))|.*[a-z](Id|ID|Code)")
_REFERENCE_TITLE = re.compile(r"(?i)parent|father|mother|spouse|manager|boss|(\b|_)(to|of|by)$")
_IDENTIFIER = r"[!-~]*[\d/@][!-~]*|(?-i:[A-Z]+)"
_ISO_DATE = re.compile(
    r"([-+]?\d{4})(?:[-/](\d\d?)(?:[-/](\d\d?))?)?([T ]\d\d:.*|Z|[-+]\d\d:\d\d)?"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"{_ISO_DATE.pattern}|(\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?"
    rf"|(\d\d?[-. ]+)?{_MONTH}[- ](\d\d?,? )?\d{{4}})( \d\d?:.*)?"
)
_DEGREES = r"([-+]?\d{1,3}\.\d+)"
_POINT = re.compile(rf"(?i)point ?\((\S+) (\S+)\)|[(\[]?{_DEGREES} ?[,;| ] ?{_DEGREES}[)\]]?")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # scripts without word breaks
_VECTOR = rf"\[? *({headers.NUMBER}[,;| ]+){{{_MIN_VECTOR_WIDTH - 1},}}{headers.NUMBER} *\]?"


def is_present(cells: pa.Array, kind: Kind = "number") -> np.ndarray:
    """Returns bool `[n]`: the cells that are neither blank nor a placeholder such as N/A."""
    patterns = {"name": r"|\\N", "category": _NULL, "categories": _NULL}
    return ~arrow.match_pattern(cells, patterns.get(kind, _PLACEHOLDER))


def infer_kind(title: str, cells: pa.Array) -> tuple[Kind | None, str]:
    """Returns a column's kind and format, or None and the reason why it is not a feature."""
    if not len(rows := np.flatnonzero(is_present(cells))):
        return None, "empty"
    if headers.normalize_name(title) == "name":
        return "name", ""
    distinct_count = len(pc.unique(arrow.take(cells, rows)))
    if distinct_count == 1 < len(rows) == len(cells):
        return None, "constant"
    is_unique = distinct_count > 0.95 * len(rows) and len(rows) >= _MIN_ROW_COUNT
    sample = arrow.take(cells, rows[:: max(len(rows) // _SAMPLE_SIZE, 1)])
    texts = sample.to_pylist()

    def matches(pattern: str) -> bool:
        return bool(arrow.match_pattern(sample, pattern).mean() >= _MIN_PARSED_FRACTION)

    is_code = _ID_TITLE.fullmatch(title) or arrow.match_pattern(sample, r"0\d{3,}").any()
    if is_code and matches(r"\d+"):
        return (None, "identifier") if is_unique else ("category", "")
    if np.isfinite(_parse_numbers(sample)).mean() >= _MIN_PARSED_FRACTION:
        is_integer = is_unique and distinct_count == len(rows) and matches(r"\d+")
        numbers = _parse_numbers(arrow.take(cells, rows)) if is_integer else np.array([np.nan])
        is_row_number = numbers.min() <= 1 and np.ptp(numbers) == len(rows) - 1
        return (None, "row number") if is_row_number else ("number", "")

    def is_parsable(kind: Kind, cell_format: str = "") -> bool:
        return bool(get_present_mask(parse_cells(sample[:100], kind, cell_format)).mean() > 0.5)

    if matches(_DATE) and is_parsable("date", find_date_orders(sample[:100])[0]):
        return "date", ""
    if matches(_POINT.pattern) and is_parsable("location"):
        return "location", ""
    if (
        matches(_VECTOR)
        and "." in "".join(texts)
        and len({*map(len, map(_split_vector, texts))}) == 1
    ):
        return "vector", str(len(_split_vector(texts[0])))
    if is_unique and matches(_IDENTIFIER) and not any("|" in text for text in texts):
        return None, "identifier"
    if _TEXT_TITLE.fullmatch(name := headers.normalize_name(title)):
        return "text", ""
    if name in ("title", "label", "preflabel") and distinct_count > 0.75 * len(rows):
        return "name", ""
    if separator := find_separator(texts):
        return "categories", separator
    is_repeated = 2 * distinct_count <= len(rows)
    if is_repeated and np.median(list(map(len, texts))) <= _MAX_CATEGORY_LENGTH:
        return "category", ""
    return "text" if is_unique or _is_prose(texts) else "category", ""


def holds_attributes(title: str, cells: pa.Array, labels: pa.Array) -> bool:
    """Checks whether a wide table's column holds quantities or free text, rather than entities."""
    kind, _ = infer_kind(title, cells)
    if kind == "number":  # a reference to another row, such as manager, is a fact
        is_label = arrow.to_mask(pc.is_in(cells, labels))[arrow.is_filled(cells)]
        return not (_REFERENCE_TITLE.search(title) and is_label.mean() > 0.5)
    if kind in ("name", "text"):
        name, rows = headers.normalize_name(title), np.flatnonzero(arrow.is_filled(cells))
        sample = arrow.take(cells, rows[:_SAMPLE_SIZE])
        is_label = arrow.to_mask(pc.is_in(sample, labels))
        items = [item for text in sample.to_pylist() for item in re.split("[|;]", text)]
        is_text = (
            name == "name" or _TEXT_TITLE.fullmatch(name) or _is_prose(items, _MIN_PROSE_WORDS)
        )
        return bool(is_text and is_label.mean() <= 0.5)
    return kind in ("date", "location", "vector")


def is_quantity(text: str) -> bool:
    return bool(re.fullmatch(headers.NUMBER, text) or _ISO_DATE.fullmatch(text))


def find_separator(texts: list[str]) -> str:
    """Returns the separator of the lists of categories in `texts`, or "" if they are not lists."""
    if all(text[0] + text[-1] == "[]" for text in texts):
        return ","
    for separator in "|;,、，":
        if any(separator in text for text in texts):
            items = [item for text in texts for item in _split_list(text, separator)]
            # A comma may belong to a value, so splitting must not add to the distinct values.
            distinct_count = len({*items})
            is_list = separator == "|" or distinct_count <= len({*texts})
            is_list |= separator == ";" and distinct_count < len(items)
            if is_list and items and not _is_prose(items):
                return separator
    return ""


def find_date_orders(cells: pa.Array) -> list[str]:
    """Returns the orders of day, month and year that parse the most cells, if they differ."""
    sample = [
        x for x in pc.unique(cells).to_pylist() if x[:1].isdecimal() and not _ISO_DATE.fullmatch(x)
    ]
    if not sample:
        return [""]
    years = np.array([[_parse_year(x, order) for x in sample[:1000]] for order in DATE_ORDERS])
    counts = np.isfinite(years).sum(1)
    best = np.flatnonzero(counts == counts.max())
    is_ambiguous = not np.array_equal(years[best[0]], years[best[-1]], equal_nan=True)
    return [DATE_ORDERS[index] for index in (best if is_ambiguous else best[:1])]


def parse_cells(cells: pa.Array, kind: Kind, cell_format: str) -> np.ndarray:
    """Converts `[n]` cells to `FeatureColumn.values`. An invalid cell becomes missing.

    `cell_format` is the separator of a list, the order of a date, or the width of a vector.
    """
    if kind == "number":
        return _parse_numbers(cells)
    encoded = pc.dictionary_encode(cells)
    pairs = zip(encoded.dictionary.to_pylist(), is_present(encoded.dictionary, kind), strict=True)
    texts = [text if present else "" for text, present in pairs]
    parsers: dict[Kind, Callable] = {
        "category": lambda text: (text,) if text else (),
        "categories": functools.partial(_split_list, separator=cell_format),
        "date": functools.partial(_parse_year, order=cell_format),
        "location": _parse_point,
        "vector": lambda text: _parse_vector(text, int(cell_format)),
    }
    parsed = list(map(parsers.get(kind, str), texts))
    dtype = {"date": np.float64, "location": np.float64, "vector": np.float32}.get(kind)
    values = np.array(parsed, dtype) if dtype else make_object_array(parsed)
    values = mask_invalid_locations(values) if kind == "location" else values
    return values[arrow.to_numpy(encoded.indices)]


def mask_invalid_locations(locations: np.ndarray) -> np.ndarray:
    """Sets the `[n, 2]` rows to NaN that lack a coordinate or are out of range."""
    is_valid = (np.abs(locations) <= (90, 360)).all(1, keepdims=True)
    return np.where(is_valid, locations, np.nan)


def _is_prose(texts: list[str], min_word_count: int = _MAX_CATEGORY_WORDS) -> bool:
    word_counts = [len(text.split()) + len(_UNSPACED.findall(text)) / 2 for text in texts]
    return bool(np.mean(word_counts) >= min_word_count)


def _parse_numbers(cells: pa.Array) -> np.ndarray:
    """Also reads $5, 5%, (5) and 5-. In 1,234 the comma is decimal if it is so in other cells."""
    cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKD"), "\u2212", "-")
    cells = pc.replace_substring_regex(cells, r"[$€£¥] ?| ?[%€]$", "")
    cells = pc.replace_substring_regex(cells, r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2")
    numbers = parse_numbers(cells)
    rows = np.flatnonzero(np.isnan(numbers) & arrow.match_pattern(cells, r"-?\d{1,3}(,\d{3})+"))
    if len(rows):
        is_decimal = arrow.match_pattern(cells, r"-?(0,\d+|\d+,(\d\d?|\d{4,}))").any()
        digits = pc.replace_substring(arrow.take(cells, rows), ",", "." if is_decimal else "")
        numbers[rows] = parse_numbers(digits)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _split_list(text: str, separator: str) -> tuple[str, ...]:
    """A list in memory arrives joined by |, and one in brackets is as JSON or Python print it."""
    if text[:1] + text[-1:] == "[]":
        quote = "'" if text[1:2] == "'" else '"'
        line = " ".join(text[1:-1].splitlines())
        items = next(csv.reader([line], quotechar=quote, skipinitialspace=True), [])
    else:
        items = text.replace(separator or "|", "|").split("|")
    return tuple(dict.fromkeys(filter(None, map(str.strip, items))))


def _parse_year(text: str, order: str) -> float:
    """Converts a date to a fractional year. Without a month or a day, it is the period's start."""
    try:
        if match := _ISO_DATE.fullmatch(text):
            year, month, day = (int(field or 0) for field in match.groups()[:3])
            date = np.datetime64(f"{year:04}-{month or 1:02}-{day or 1:02}")
        else:
            date = np.datetime64(int(parse_date(text, order or DATE_ORDERS[0]) // 86400), "D")
    except ValueError:
        return np.nan
    start = date.astype("M8[Y]")
    length = (start + np.timedelta64(1, "Y")).astype("M8[D]") - start.astype("M8[D]")
    return 1970 + int(start.astype(int)) + float((date - start) / length)


def _parse_point(text: str) -> tuple[float, float]:
    """Parses "latitude, longitude", or WKT, in which the longitude comes first."""
    if (match := _POINT.fullmatch(text)) and headers.are_numbers([*filter(None, match.groups())]):
        return float(match[2] or match[3]), float(match[1] or match[4])
    return np.nan, np.nan


def _split_vector(text: str) -> list[str]:
    return re.findall(r"[^\s,;|\[\]]+", text)


def _parse_vector(text: str, width: int) -> np.ndarray:
    try:
        return np.array(_split_vector(text), np.float32).reshape(width)
    except ValueError:
        return np.full(width, np.nan, np.float32)
