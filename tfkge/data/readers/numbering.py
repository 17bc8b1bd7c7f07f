"""Encodes batches of labels as integer triples, in linear time and memory."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfkge.data.graph import Graph
from tfkge.data.notices import Notices, format_count
from tfkge.data.readers import arrow
from tfkge.data.readers.triples import TripleBatch, TripleReader
from tfkge.data.vocabulary import Vocabulary, normalize_unicode
from tfkge.utils import limits

_MIN_BYTES_PER_PASS = 1 << 28
_PEAK_BYTES_PER_TRIPLE, _PEAK_BYTES_PER_LABEL = 60, 150
_FLOAT_ID = re.compile(r"(\w+:)?-?\d+\.0")


class TripleEncoder:
    """Assigns ids in order of first appearance, so that they do not depend on the format."""

    def __init__(self) -> None:
        self.count, self._typed_rows = 0, [np.empty(0, np.int64)]
        self._entities, self._relations, self._types = map(_Encoder, ("entity", "relation", "type"))

    def add(self, batch: TripleBatch) -> None:
        head, relation, tail = batch.columns
        self._entities.add(_interleave(head, tail))
        self._relations.add(relation)
        if batch.types:
            self._types.add(_interleave(*batch.types))
            self._typed_rows.append(np.arange(self.count, self.count + len(head)))
        self.count, labels = self.count + len(head), self._entities.labels
        limits.validate_id_count(self.count, "triples")
        limits.validate_id_count(len(labels), "entities")
        label_bytes = _PEAK_BYTES_PER_LABEL * len(labels) + 2 * labels.nbytes
        job, remedy = f"Reading the first {self.count:,} triples", "Use a part of the graph."
        limits.validate_memory(_PEAK_BYTES_PER_TRIPLE * self.count + label_bytes, job, remedy)

    def finish(self, notices: Notices) -> tuple[Vocabulary, Vocabulary, np.ndarray]:
        """Returns the entities, the relations, and int32 `[n, 3]` for all triples added."""
        triples = np.empty((self.count, 3), np.int32)
        entities, ids = self._entities.finish(notices)
        triples[:, ::2] = ids.reshape(-1, 2)
        relations, triples[:, 1] = self._relations.finish(notices)
        return entities, relations, triples

    def finish_types(self) -> tuple[np.ndarray, Vocabulary, np.ndarray]:
        """Returns the `[n]` typed rows, the types, and `[2n]` type ids of heads and tails."""
        return np.concatenate(self._typed_rows), *self._types.finish(Notices())


def find_first_occurrences(triples: np.ndarray) -> np.ndarray:
    """Returns bool `[n]`: whether a row of int32 `[n, 3]` differs from all earlier rows."""
    hashes = np.zeros(len(triples), np.int64)
    for column in triples.T:
        hashes *= 0x2545F4914F6CDD1D  # overflows by design
        hashes += column
    ordered = np.sort(hashes)
    shared = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    is_first = np.ones(len(triples), bool)
    if len(shared):  # a stable sort is slow, so only rows that share a hash get one
        suspects = np.flatnonzero(shared.take(shared.searchsorted(hashes), mode="clip") == hashes)
        suspects = suspects[np.lexsort(triples[suspects].T)]
        is_first[suspects[1:]] = (triples[suspects[1:]] != triples[suspects[:-1]]).any(axis=1)
    return is_first


def merge_float_labels(rows: Graph, readers: Sequence[TripleReader], notices: Notices) -> Graph:
    """Merges 7.0 into 7 where a whole column ends in ".0", as pandas writes one that had gaps."""
    labels, triples, integers = rows.entities.labels, rows.train, dict[int, str]()
    for reader in readers:
        heads, relations, tails = triples[reader.rows].T
        groups = [tails[relations == x] for x in np.unique(relations)] if reader.is_wide else []
        for ids in (heads, tails, *groups):
            if len(ids) > 1 and _FLOAT_ID.fullmatch(labels[ids[0]]):
                distinct = np.unique(ids).tolist()
                if all(_FLOAT_ID.fullmatch(labels[index]) for index in distinct):
                    integers |= {index: labels[index][:-2] for index in distinct}
    if not integers or set(integers.values()).isdisjoint(labels):
        return rows
    renamed = [integers.get(index, label) for index, label in enumerate(labels)]
    entities, new_ids = _merge_labels(renamed, "entity", "as an integer, without .0", notices)
    triples[:, ::2] = new_ids[triples[:, ::2]]
    return Graph(entities, rows.relations, triples)


class _Encoder:
    """Encodes a stream of labels, and releases their text as it goes."""

    def __init__(self, kind: str) -> None:
        self.labels, self._kind = pa.nulls(0, pa.large_string()), kind
        self._ids, self._pending, self._pending_bytes = [np.empty(0, "i4")], list[pa.Array](), 0

    def add(self, labels: pa.Array) -> None:
        self._pending.append(labels.cast(pa.large_string()))
        self._pending_bytes += self._pending[-1].nbytes
        # A pass hashes the known labels again. Waiting for more new text keeps the cost linear.
        if self._pending_bytes > max(_MIN_BYTES_PER_PASS, 3 * self.labels.nbytes):
            self._flush()

    def finish(self, notices: Notices) -> tuple[Vocabulary, np.ndarray]:
        """Returns the labels in NFC, and int32 `[n]`: the id of every label added."""
        self._flush()
        ids, self._ids, labels = np.concatenate(self._ids), [], self.labels.to_pylist()
        non_ascii = np.flatnonzero(~arrow.to_mask(pc.string_is_ascii(self.labels)))
        if all(normalize_unicode(labels[index]) == labels[index] for index in non_ascii):
            return Vocabulary(labels, self._kind), ids
        labels = list(map(normalize_unicode, labels))
        vocabulary, new_ids = _merge_labels(labels, self._kind, "in another Unicode form", notices)
        return vocabulary, new_ids[ids]

    def _flush(self) -> None:
        if texts := [text for text in (self.labels, *self._pending) if len(text)]:
            encoded = pc.dictionary_encode(pa.chunked_array(texts)).chunks
            ids = np.concatenate([arrow.to_numpy(chunk.indices) for chunk in encoded])
            self._ids.append(ids[len(self.labels) :])
            self.labels = encoded[-1].dictionary
        self._pending, self._pending_bytes = [], 0


def _merge_labels(labels: list[str], kind: str, spelling: str, notices: Notices) -> tuple:
    """Returns the vocabulary of the distinct `labels`, and int32 `[n]`: each one's id in it."""
    ids: dict[str, int] = {}
    new_ids = np.array([ids.setdefault(label, len(ids)) for label in labels], np.int32)
    if len(ids) < len(labels):
        count = format_count(len(labels) - len(ids), f"{kind} label")
        notices.warn(f"Merged {count} with the same label written {spelling}.")
    return Vocabulary(list(ids), kind), new_ids


def _interleave(heads: pa.Array, tails: pa.Array) -> pa.Array:
    order = np.arange(2 * len(heads)).reshape(2, -1).T.ravel()
    return arrow.take(pa.concat_arrays([heads, tails]), order)
