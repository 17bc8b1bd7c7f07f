"""A `Vocabulary` that decodes only the labels in use, so that opening millions costs one scan."""

import functools
import json
from collections.abc import Sequence

import numpy as np

from tfkge.data.vocabulary import Vocabulary, get_local_name

_QUOTE = ord('"')
_BLOCK_BYTES = 2**14
_MAX_SCANS = 32  # cost about as much as decoding and indexing every label
_DECODING_COST = 200  # of one string alone, relative to one string among all


class LazyVocabulary(Vocabulary):
    """Reads the result of `Vocabulary.to_bytes` in place, until `labels` or `names` is accessed.

    The strings of `data` are the key "labels", the labels, and then any key "names" and the names.

    Args:
        data: must have passed its checksum, because it is not validated.
        kind: "entity" or "relation".
    """

    def __init__(self, data: bytes, kind: str = "entity") -> None:
        self._data, self.kind, self._scan_count = data, kind, 0
        if b"\\" in data:  # afterwards every quote delimits a string, at the same offset
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._bytes = np.frombuffer(data, np.uint8)
        blocks = range(len(data) // _BLOCK_BYTES + 1)
        counts = [np.count_nonzero(self._mask_quotes(block)) for block in blocks]
        self._quotes_before = np.cumsum([0, *counts])
        string_count = int(self._quotes_before[-1]) // 2
        _, end = self._locate_string(string_count // 2)
        self._has_names = data[end : end + 1] == b":"
        self._count = string_count // (1 + self._has_names) - 1

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def labels(self) -> list[str]:  # type: ignore[override]
        return self._decode_list(0)

    @functools.cached_property
    def names(self) -> list[str] | None:  # type: ignore[override]
        return self._decode_list(self._count + 1) if self._has_names else None

    def get_labels(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        if "labels" in vars(self) or len(ids) * _DECODING_COST > self._count:
            return super().get_labels(ids)
        return [self._decode_string(1 + index) for index in ids]

    def readable(self, index: int) -> str:
        (label,) = self.get_labels([index])
        name = self._has_names and self._decode_string(self._count + 2 + index)
        return name or get_local_name(label) or label

    @functools.cached_property
    def has_readable_names(self) -> bool:
        if not self._has_names and (b"/" not in self._data or b"://" not in self._data):
            return False
        return self.readable(0) != self._decode_string(1) or super().has_readable_names

    def _find_label_id(self, text: str) -> int:
        self._scan_count += 1
        if self._scan_count <= _MAX_SCANS and "_by_label" not in vars(self):
            encoded = json.dumps(text, ensure_ascii=False).encode(errors="surrogatepass")
            start = self._data.find(encoded, self._locate_string(0)[1])
            block, offset = divmod(max(start, 0), _BLOCK_BYTES)
            index = (self._quotes_before[block] + self._mask_quotes(block)[:offset].sum()) // 2
            # A match may also be a name, or span several strings.
            if 0 < index <= self._count and self._decode_string(index) == text:
                return int(index) - 1
        return super()._find_label_id(text)

    def _mask_quotes(self, block: int) -> np.ndarray:
        return self._bytes[block * _BLOCK_BYTES :][:_BLOCK_BYTES] == _QUOTE

    def _locate_string(self, index: int) -> tuple[int, int]:
        """Returns the byte range of string number `index`, with its quotes."""

        def locate_quote(number: int) -> int:
            block = int(self._quotes_before.searchsorted(number, "right")) - 1
            offset = np.flatnonzero(self._mask_quotes(block))[number - self._quotes_before[block]]
            return int(block * _BLOCK_BYTES + offset)

        return locate_quote(2 * index), locate_quote(2 * index + 1) + 1

    def _decode_string(self, index: int) -> str:
        return json.loads(self._data[slice(*self._locate_string(int(index)))])

    def _decode_list(self, key_index: int) -> list[str]:
        start, end = (self._locate_string(key_index + x)[1] for x in (0, self._count))
        return json.loads(self._data[start + 1 : end + 1])
