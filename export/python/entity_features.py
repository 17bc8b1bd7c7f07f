"""Converts a new entity's text and attributes to the inputs `terms` and `values` of an export."""

import calendar
import datetime
import functools
import re
import unicodedata
import zlib

import numpy as np

NO_TERM, MAX_NGRAM_LENGTH, AFFIX_LENGTH = -1, 4, 4
HASH_MASK, HASH_MULTIPLIER = 2**31 - 1, 16777619
DENSE_KIND_ORDER = [("number", "date"), ("location",), ("vector",)]
# Thai and Lao, Myanmar, Khmer, kana, Han and Hangul, in which each character is a word.
UNSPACED_CHARACTER = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]"
)


def prepare_features(schema, cells):
    """Returns the inputs `[1, n]` int32 `terms` and `[1, m]` float32 `values`, unless empty.

    Args:
        schema: the `name`, `kind` and `width` of each column, from the export's archive.
        cells: a list of texts for each column that has a value. Several are the categories of a
            list. A date is in ISO form; a location or a vector has commas between its numbers.
    """
    names = [column["name"] for column in schema]
    if unknown := sorted({*cells} - {*names}):
        raise ValueError(f"the model has the feature columns {names}, not {unknown}")
    terms = [x for column in schema for x in hash_cell(cells.get(column["name"], []), **column)]
    dense_columns = [x for kinds in DENSE_KIND_ORDER for x in schema if x["kind"] in kinds]
    values = [
        x for column in dense_columns for x in parse_cell(cells.get(column["name"]), **column)
    ]
    flags = [column["name"] in cells for column in dense_columns]
    inputs = {"terms": np.int32([terms]), "values": np.float32([values + flags])}
    return {name: array for name, array in inputs.items() if array.size}


def parse_cell(texts, name, kind, width):
    if not texts:
        return [0] * width
    if kind == "date":
        date = datetime.date.fromisoformat(texts[0])
        return [date.year + (date.timetuple().tm_yday - 1) / (365 + calendar.isleap(date.year))]
    numbers = [float(text) for text in texts[0].split(",")]
    if len(numbers) != width or not np.isfinite(numbers).all():
        raise ValueError(f"{name} takes {width} finite numbers; got {texts[0]!r}")
    return numbers


def hash_cell(texts, name, kind, width):
    if kind in ("category", "categories"):
        return pad_terms([hash_string(f"{name}={text}") for text in texts], width)
    if kind not in ("name", "text"):
        return []
    words = split_words(" ".join(texts))[:width]
    hashes = list(map(hash_string, words))
    ngrams = [
        combine_hashes(hashes[start:end]) if end <= len(hashes) else NO_TERM
        for start in range(len(hashes))
        for end in range(start + 1, start + 1 + MAX_NGRAM_LENGTH)
    ]
    ngrams = pad_terms(ngrams, MAX_NGRAM_LENGTH * width)
    if kind == "text":
        return ngrams
    affixes = [
        hash_string(x) for word in words for x in (word[:AFFIX_LENGTH], word[-AFFIX_LENGTH:])
    ]
    return [combine_hashes(hashes) if words else NO_TERM, *ngrams, *pad_terms(affixes, 2 * width)]


def split_words(text):
    """Splits into lower-case runs of letters, marks and digits, without a long word's final s."""
    text = UNSPACED_CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFKC", text).lower())
    words = "".join(x if unicodedata.category(x)[0] in "LMN" else " " for x in text).split()
    return [word.removesuffix("s") if len(word) > 3 else word for word in words]


def hash_string(text):
    return zlib.crc32(text.encode()) & HASH_MASK


def combine_hashes(hashes):
    return functools.reduce(lambda x, y: (x * HASH_MULTIPLIER + y) & HASH_MASK, hashes, 0)


def pad_terms(terms, length):
    return [*terms, *[NO_TERM] * length][:length]
