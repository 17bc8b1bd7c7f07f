"""Maps labels to ids, and finds the nearest spelling of an unknown label."""

import difflib
import functools
import itertools
import json
import numbers
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Self
from urllib.parse import unquote

import numpy as np

from tfkge.utils.errors import UserError, make_unknown_error

_UNKNOWN, _AMBIGUOUS = -1, -2
_MAX_FUZZY_COMPARISONS = 100_000  # about a second of difflib
_MAX_EDIT_SEARCHES = 1_000
_MAX_LISTED_LABELS = 10
_SCAN_BATCH_SIZE = 10_000
_IRI = re.compile(r"<?[a-zA-Z][\w+.-]*://\S*[/#]([^\s/#>]+)/?>?")


class Vocabulary:
    """The labels of a graph's entities or relations, in the order of their ids.

    Args:
        labels: `[n]` distinct texts.
        kind: "entity" or "relation", for messages.
        names: `[n]` readable names, with "" for none. They need not be unique.
    """

    def __init__(
        self, labels: Sequence[str], kind: str = "entity", names: Sequence[str] | None = None
    ) -> None:
        if names is not None and len(names) != len(labels):
            raise ValueError(f"{len(names)} names do not match {len(labels)} labels.")
        self.labels = list(labels)
        self.kind = kind
        self.names = None if names is None else list(names)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.labels == other.labels

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} {self.kind} labels>"

    def id(self, text: str | int) -> int:
        """Looks up one label or name.

        Args:
            text: a label; else a readable name, or an IRI's local name, that only one label has.
                An integer is converted to text.

        Returns:
            The id.

        Raises:
            UserError: with the nearest spellings, or with the labels that share the name.
        """
        if (index := self._find_id(text)) >= 0:
            return index
        if (label := _to_text(text)) is None:
            raise UserError(f"Give the {self.kind} {text!r} as a string or an integer.")
        self.refuse_ambiguous(label)
        raise self._make_unknown_error(label)

    def ids(self, texts: Iterable[str | int | None]) -> np.ndarray:
        """Looks up many texts as `id` does, without raising.

        Args:
            texts: `[n]` labels, names or integers.

        Returns:
            int32 `[n]`, with -1 for a text that is unknown or ambiguous.
        """
        return np.maximum(np.fromiter(map(self._find_id, texts), np.int32), _UNKNOWN)

    def find_near_names(self, labels: Sequence[str]) -> dict[str, str]:
        """Finds the known label or name that each unknown label may be a misspelling of.

        Case, accents and a trailing ".0" are ignored. The first 1,000 labels are also searched for
        typing errors. Texts with different digits, such as user_17 and user_18, never match.

        Args:
            labels: `[n]` labels that are not in the vocabulary.

        Returns:
            The nearest known text, for each of `labels` that has one.
        """
        is_small = len(labels) * len(self) <= _MAX_FUZZY_COMPARISONS
        near_names: dict[str, str] = {}
        for index, label in enumerate(labels):
            key = fold_text(label).removesuffix(".0")
            matches = [key] if key in self._by_folded_text else []
            if not matches and index < _MAX_EDIT_SEARCHES and len(key) > 3:
                matches = self._find_single_edits(key)
                if is_small:
                    matches += difflib.get_close_matches(key, self._by_folded_text, cutoff=0.85)
            for match in matches:
                if re.findall(r"\d+", match) == re.findall(r"\d+", key):
                    near_names.setdefault(label, self._by_folded_text[match])
        return near_names

    def refuse_ambiguous(self, text: str) -> None:
        """Raises if several labels share this name, so that it cannot be a new one.

        Args:
            text: a label or a name.
        """
        if self._find_id(text) == _AMBIGUOUS:
            raise self._make_ambiguity_error(text)

    def exact_ids(self, labels: Iterable[str]) -> np.ndarray:
        """Looks up another graph's labels, without matching names or local names.

        Args:
            labels: `[n]` texts. Failing an exact match, equivalent Unicode matches too.

        Returns:
            int32 `[n]`, with -1 for an unknown label.
        """
        return np.fromiter(map(self._find_label_id, labels), np.int32)

    def build_index(self) -> None:
        """Builds the hash table of the labels now, instead of during a later lookup."""
        _ = self._by_label

    def select(self, mask: np.ndarray) -> "Vocabulary":
        """Selects a subset of the labels, in order.

        Args:
            mask: bool `[n]`.

        Returns:
            A new vocabulary.
        """
        names = self.names and list(itertools.compress(self.names, mask))
        return Vocabulary(list(itertools.compress(self.labels, mask)), self.kind, names)

    def get_labels(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        """Looks up the labels of ids. For a memory-mapped run, it decodes only those.

        Args:
            ids: `[n]`.

        Returns:
            `[n]` labels.
        """
        return list(map(self.labels.__getitem__, np.asarray(ids).tolist()))

    def readable(self, index: int) -> str:
        """Returns the display name of an id.

        Args:
            index: the id.

        Returns:
            Its readable name, else an IRI's local name, else the label.
        """
        label = self.labels[index]
        return (self.names and self.names[index]) or get_local_name(label) or label

    @functools.cached_property
    def has_readable_names(self) -> bool:
        """Whether `readable` differs from the label for any id."""
        if self.names is None:
            return self._has_iris
        return any(self.readable(index) != label for index, label in enumerate(self.labels))

    def to_bytes(self) -> bytes:
        """Serializes the vocabulary.

        Returns:
            UTF-8 JSON, `{"labels": [...], "names": [...]}`, in id order. `names` may be absent.
        """
        content = {"labels": self.labels} | ({} if self.names is None else {"names": self.names})
        return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes, kind: str = "entity") -> Self:
        """Deserializes a vocabulary.

        Args:
            data: the result of `to_bytes`.
            kind: "entity" or "relation".

        Returns:
            The vocabulary.
        """
        try:
            content = json.loads(data)
            return cls(content["labels"], kind, content.get("names"))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The {kind} vocabulary is damaged ({error}).") from None

    def _find_id(self, value: object) -> int:
        if (text := _to_text(value)) is None:
            return _UNKNOWN
        index = self._find_label_id(text)
        if index == _UNKNOWN:
            index = self._by_name.get(normalize_unicode(text), _UNKNOWN)
        if index == _UNKNOWN:
            index = self._by_local_name.get(normalize_unicode(unquote(text)), _UNKNOWN)
        return index

    def _find_label_id(self, text: str) -> int:
        index = self._by_label.get(text, _UNKNOWN)
        if index == _UNKNOWN and not text.isascii():
            text = normalize_unicode(text)
            index = self._by_label.get(text, self._by_normalized_label.get(text, _UNKNOWN))
        return index

    # Each index is built lazily, on the first miss in the preceding ones. Training builds none.

    @functools.cached_property
    def _by_label(self) -> dict[str, int]:
        return dict(zip(self.labels, range(len(self)), strict=True))

    @functools.cached_property
    def _by_normalized_label(self) -> dict[str, int]:
        return {
            normalize_unicode(label): i
            for i, label in enumerate(self.labels)
            if not label.isascii()
        }

    @functools.cached_property
    def _by_name(self) -> dict[str, int]:
        return _build_index(map(normalize_unicode, self.names or ()))

    @functools.cached_property
    def _by_local_name(self) -> dict[str, int]:
        return _build_index(map(get_local_name, self.labels) if self._has_iris else ())

    @functools.cached_property
    def _by_folded_text(self) -> dict[str, str]:
        texts = [*self._by_local_name, *self._by_name, *self.labels]
        return dict(zip(map(fold_text, texts), texts, strict=True))

    @functools.cached_property
    def _has_iris(self) -> bool:
        # One search of joined labels is several times faster than a search of each.
        starts = range(0, len(self), _SCAN_BATCH_SIZE)
        batches = (self.labels[start : start + _SCAN_BATCH_SIZE] for start in starts)
        return any(
            "://" in "".join(labels) and any(map(get_local_name, labels)) for labels in batches
        )

    def _make_ambiguity_error(self, text: str) -> UserError:
        if normalize_unicode(text) in self._by_name:
            expected, names = normalize_unicode(text), map(normalize_unicode, self.names or ())
        else:
            expected, names = normalize_unicode(unquote(text)), map(get_local_name, self.labels)
        labels = [repr(label) for label, name in zip(self, names, strict=True) if name == expected]
        return UserError(
            f"{len(labels)} {self.kind} labels have the name {text!r}. Give one of them: "
            + ", ".join(labels[:_MAX_LISTED_LABELS])
            + (", ..." if len(labels) > _MAX_LISTED_LABELS else ".")
        )

    def _make_unknown_error(self, text: str) -> UserError:
        key, known = fold_text(text), self._by_folded_text
        keys = [key]
        if key not in known:
            is_small = len(known) <= _MAX_FUZZY_COMPARISONS
            candidates = known if is_small else self._find_single_edits(key)
            keys = difflib.get_close_matches(key, candidates)
        if not keys:
            return make_unknown_error(self.kind, text, self.labels if len(self) < 100 else ())
        choices = " or ".join(repr(known[match]) for match in keys)
        return UserError(f"Unknown {self.kind} {text!r}. Did you mean {choices}?")

    def _find_single_edits(self, key: str) -> list[str]:
        """Finds the folded texts that are one deletion, swap, substitution or insertion away."""
        alphabet = {*string.ascii_lowercase, *string.digits, *string.punctuation, " ", *key}
        edits = set()
        for index in range(len(key) + 1 if len(key) <= 300 else 0):
            prefix, suffix = key[:index], key[index:]
            edits |= {prefix + suffix[1:], prefix + suffix[1:2] + suffix[:1] + suffix[2:]}
            edits.update(prefix + c + rest for rest in (suffix, suffix[1:]) for c in alphabet)
        return sorted(self._by_folded_text.keys() & edits)


def normalize_unicode(text: str) -> str:
    """Converts to NFC, in which both encodings of "ë" are equal."""
    return unicodedata.normalize("NFC", text)


def fold_text(text: str) -> str:
    """Removes case and accents."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def get_local_name(label: str) -> str:
    """Returns an IRI's last segment, percent-decoded, or "" for any other label."""
    match = _IRI.fullmatch(label) if "://" in label else None
    return normalize_unicode(unquote(match[1])) if match else ""


def _to_text(value: object) -> str | None:
    if isinstance(value, str):
        return value
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return str(value) if is_integer else None


def _build_index(names: Iterable[str]) -> dict[str, int]:
    """Maps each name to its index, or to _AMBIGUOUS if it occurs more than once."""
    ids: dict[str, int] = {}
    for index, name in enumerate(names):
        if name:
            ids[name] = _AMBIGUOUS if name in ids else index
    return ids
