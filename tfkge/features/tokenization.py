"""Converts text to terms: 31-bit hashes, which a client computes with no vocabulary."""

import functools
import itertools
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

MAX_NGRAM_LENGTH = 4
AFFIX_LENGTH = 4

_HASH_MASK, _HASH_MULTIPLIER = 2**31 - 1, 16777619
# Thai and Lao, Myanmar, Khmer, kana, Han and Hangul, in which no space delimits a word's stem.
_UNSPACED_RANGES = (
    (0x0E00, 0x0EFF),
    (0x1000, 0x109F),
    (0x1780, 0x17FF),
    (0x3040, 0x9FFF),
    (0xAC00, 0xD7AF),
    (0x20000, 0x3FFFF),
)


class Bags(NamedTuple):
    """Compressed sparse rows: row `i` is `terms[starts[i] : starts[i + 1]]`, in order."""

    starts: np.ndarray  # [n + 1] int64
    terms: np.ndarray  # int32

    @classmethod
    def from_counts(cls, counts: np.ndarray | Sequence[int], terms: np.ndarray) -> Self:
        return cls(np.append(0, np.cumsum(counts, dtype=np.int64)), terms.astype(np.int32))

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def rows(self) -> np.ndarray:
        """The row of each term."""
        return np.repeat(np.arange(len(self.starts) - 1, dtype=np.int32), self.counts)

    @property
    def offsets(self) -> np.ndarray:
        """The index of each term in its row."""
        return np.arange(len(self.terms)) - np.repeat(self.starts[:-1], self.counts)

    def filter(self, mask: np.ndarray) -> "Bags":
        """Keeps the terms at which `mask` is True."""
        return Bags(np.searchsorted(np.flatnonzero(mask), self.starts), self.terms[mask])

    def pad(self, width: int) -> np.ndarray:
        """Returns `[n, width]` terms: each row is truncated, or padded with -1."""
        kept = self.filter(self.offsets < width)
        padded = np.full((len(self.starts) - 1, width), -1, np.int32)
        padded[kept.rows, kept.offsets] = kept.terms
        return padded


class _SeparatorTable(dict[int, str]):
    """A table for `str.translate` that leaves words separated by spaces."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            character = " "
        elif any(first <= code <= last for first, last in _UNSPACED_RANGES):
            character = f" {character} "
        self[code] = character
        return character


_SEPARATORS = _SeparatorTable()


def split_words(text: str) -> list[str]:
    """Splits `text` into lower-case runs of letters, marks and digits.

    Each character of an unspaced script is a word. A word of over 3 characters loses a final s.
    """
    words = unicodedata.normalize("NFKC", text).lower().translate(_SEPARATORS).split()
    return [word[:-1] if word[-1] == "s" and len(word) > 3 else word for word in words]


def list_affixes(words: Sequence[str]) -> list[str]:
    """Lists the prefix and the suffix of each word."""
    return [affix for word in words for affix in (word[:AFFIX_LENGTH], word[-AFFIX_LENGTH:])]


def hash_string(text: str) -> int:
    """Computes the low 31 bits of the CRC-32 of `text` in UTF-8."""
    return zlib.crc32(text.encode(errors="replace")) & _HASH_MASK


def hash_rows(rows: Iterable[Sequence[str]], max_count: int) -> Bags:
    """Hashes the first `max_count` strings of each row."""
    counts = []

    def truncate_row(row: Sequence[str]) -> Sequence[str]:
        counts.append(min(len(row), max_count))
        return row[:max_count]

    strings = itertools.chain.from_iterable(map(truncate_row, rows))
    hashes = np.fromiter(map(hash_string, strings), np.int32)
    return Bags.from_counts(counts, hashes)


def hash_ngrams(words: Bags) -> Bags:
    """Replaces each word by the `MAX_NGRAM_LENGTH` n-grams that start at it, shortest first.

    An n-gram that passes the end of its row is -1.
    """
    remaining = np.repeat(words.counts, words.counts) - words.offsets
    ngrams = np.empty((len(words.terms), MAX_NGRAM_LENGTH), np.int32)
    hashes = np.zeros_like(words.terms)
    for shift in range(MAX_NGRAM_LENGTH):
        hashes = _combine_hashes(hashes, np.roll(words.terms, -shift))
        ngrams[:, shift] = np.where(remaining > shift, hashes, -1)
    return Bags(words.starts * MAX_NGRAM_LENGTH, ngrams.ravel())


def hash_phrases(words: Bags) -> Bags:
    """Replaces each non-empty row by one term: the n-gram of all its words."""
    counts = words.counts
    hashes = np.zeros(len(counts), np.int32)
    for offset in range(counts.max(initial=0)):
        rows = np.flatnonzero(counts > offset)
        hashes[rows] = _combine_hashes(hashes[rows], words.terms[words.starts[rows] + offset])
    return Bags.from_counts(counts > 0, hashes[counts > 0])


def find_unspaced_bigrams(ngrams: Bags) -> np.ndarray:
    """Selects the bigrams of unspaced scripts from the result of `hash_ngrams`."""
    unigrams, bigrams = ngrams.terms.reshape(-1, MAX_NGRAM_LENGTH).T[:2]
    is_unspaced = np.isin(unigrams, _hash_unspaced_characters())
    return bigrams[is_unspaced & np.roll(is_unspaced, -1) & (bigrams >= 0)]


def _combine_hashes(prefixes: np.ndarray, words: np.ndarray) -> np.ndarray:
    return ((prefixes.astype(np.int64) * _HASH_MULTIPLIER + words) & _HASH_MASK).astype(np.int32)


@functools.cache
def _hash_unspaced_characters() -> np.ndarray:
    codes = (code for first, last in _UNSPACED_RANGES for code in range(first, last + 1))
    return np.array([hash_string(chr(code)) for code in codes], np.int32)
