"""Parses columns of numbers and dates: weights, times, and the operands of `where`."""

import datetime
import email.utils
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.options import DATE_ORDERS
from tfkge.data.readers import arrow
from tfkge.data.readers.headers import NUMBER
from tfkge.utils.errors import Message, Parameter, ParameterError

_NUMBER_FORMATS = {  # each with its thousands separator
    NUMBER: "",
    r"[-+]?\d{1,3}(,\d{3})+\.\d+": ",",
    r"[-+]?(\d{1,3}([.\pZ]\d{3})+,\d+|0,\d+|\d+,(\d\d?|\d{4,}))": r"[.\pZ]",
}
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)[-/. ]+(\d\d?)[-/. ]+(\d{4}|\d\d?)(?!\d)")


def parse_numbers(texts: pa.Array) -> np.ndarray:
    """Returns float64 `[n]`, with NaN for text that is no number or is ambiguous, as 1,234 is."""
    numbers = np.full(len(texts), np.nan)
    for pattern, separator in _NUMBER_FORMATS.items():
        matches = arrow.take(texts, rows := np.flatnonzero(arrow.match_pattern(texts, pattern)))
        if separator:
            digits = pc.replace_substring_regex(matches, separator, "")
            matches = pc.replace_substring(digits, ",", ".")
        numbers[rows] = arrow.to_numpy(matches.cast(pa.float64()))
        if len(rows) == len(texts):
            break
    return numbers


def parse_times(texts: pa.Array, order: str | None, locate: Callable[[int], str]) -> np.ndarray:
    """Returns float64 `[n]`: numbers as they are, or dates as seconds since 1970 UTC.

    One order of day, month and year must fit all `texts`. `locate` names a row in an error.
    """
    encoded = pc.dictionary_encode(texts)
    distinct, indices = encoded.dictionary, arrow.to_numpy(encoded.indices)
    numbers = parse_numbers(distinct)
    is_number = np.isfinite(numbers) & ~arrow.match_pattern(distinct, r"0\d{7}")  # ddmmyyyy
    if is_number.all():
        return numbers[indices]
    for unit, scale, zone in (
        (u, s, z) for u, s in (("us", 1e6), ("ns", 1e9)) for z in ("", "UTC")
    ):
        try:  # ISO 8601
            distinct[:1].cast(kind := pa.timestamp(unit, zone or None))  # fails early
            return arrow.to_numpy(distinct.cast(kind).cast(pa.int64()))[indices] / scale
        except pa.ArrowInvalid:
            continue
    values = distinct.to_pylist()
    orders = DATE_ORDERS if not order and any(map(_NUMERIC_DATE.search, values)) else [order or ""]
    readings = np.array([[parse_date(value, each) for value in values] for each in orders])
    failures = np.isnan(readings)
    if (is_valid := ~failures.any(1)).any():
        times = readings[is_valid]
        if not (is_bad := (times != times[0]).any(0)).any():
            return times[0][indices]
        choices = [Parameter("date_order", orders[i]) for i in np.flatnonzero(is_valid)]
        template = "whose day and month are ambiguous. Pass " + " or ".join(["{}"] * len(choices))
        problem = Message(template, *choices)
    else:
        is_bad = ~is_number if is_number[indices].mean() > 0.5 else min(failures, key=np.sum)
        problem = Message("unlike the other rows. Give all as numbers, or all as dates with a year")
    row = int(is_bad[indices].argmax())
    raise ParameterError("{} has {!r:.60}, {}.", locate(row), values[indices[row]], problem)


def parse_date(text: str, order: str) -> float:
    """Returns seconds since 1970 UTC, or NaN."""
    from dateutil import parser

    try:
        if match := _NUMERIC_DATE.search(text):  # dateutil would swap the fields row by row
            day, month, year = (match[order.index(field) + 1] for field in "dmy")
            pattern = "%d %m %Y" if len(year) == 4 else "%d %m %y"
            date = datetime.datetime.strptime(f"{day} {month} {year}", pattern).date()
            text = text.replace(match[0], date.isoformat(), 1)
        time = parser.parse(text, default=datetime.datetime.min, tzinfos=_get_utc_offset)
        return time.timestamp() if time.year > 1 else np.nan
    except (ValueError, ArithmeticError, TypeError):
        return np.nan


def _get_utc_offset(zone: str | None, offset: int | None) -> int:
    if offset is None and zone:  # raises TypeError for a name that RFC 5322 does not define
        time = email.utils.parsedate_to_datetime(f"1 Jan 1970 00:00 {zone}")
        return int((datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC) - time).total_seconds())
    return offset or 0
