"""A knowledge graph as integer triples, and its file format."""

import dataclasses
import hashlib
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfkge.data.entity_features import EntityFeatures
from tfkge.data.options import SplitOptions
from tfkge.data.vocabulary import Vocabulary
from tfkge.utils.errors import ZIP_ERRORS, ParameterError, UserError, make_unknown_error
from tfkge.utils.files import FileSnapshot, write_atomically

SPLITS = ("train", "valid", "test")
NEGATIVES = ("valid_negatives", "test_negatives")
PARTS = SPLITS + NEGATIVES

_FORMAT_VERSION = 3


def make_empty_triples() -> np.ndarray:
    """Returns an empty int32 `[0, 3]` array."""
    return np.empty((0, 3), np.int32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Facts in three splits, as rows of head, relation and tail ids.

    Args:
        entities: the labels of heads and tails.
        relations: the labels of relations.
        train: int32 `[n, 3]`, never empty.
        valid: int32 `[n, 3]`.
        test: int32 `[n, 3]`.
        valid_negatives: int32 `[n, 3]`, triples that are known to be false.
        test_negatives: the same for test.
        notices: what the reader dropped or inferred.
        weights: float32, one for each row of `all_triples()`; None if all facts count alike.
        drawn: whether tfkge drew every held-out triple, so that the dataset brought none.
        split_options: those of the drawn splits. Passing them again changes nothing.
        chronological: whether the triples were split by time, and `train` is sorted by it.
        features: the text and attributes of the entities, with one row for each id.

    Example:
        >>> import numpy as np
        >>> people, knows = Vocabulary(["Ann", "Bo", "Cy"]), Vocabulary(["knows"], "relation")
        >>> facts = np.int32([[0, 0, 1], [1, 0, 2], [2, 0, 0]])
        >>> graph = Graph(people, knows, facts[:2], test=facts[2:], weights=np.float32([1, 2, 0.5]))
        >>> graph
        <Graph of 3 entities, 1 relations and 2 / 0 / 1 train / valid / test triples>
        >>> graph.weights_of("test").tolist()
        [0.5]
    """

    entities: Vocabulary
    relations: Vocabulary
    train: np.ndarray
    valid: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    test: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    valid_negatives: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    test_negatives: np.ndarray = dataclasses.field(default_factory=make_empty_triples)
    notices: tuple[str, ...] = ()
    weights: np.ndarray | None = None
    drawn: bool = False
    split_options: SplitOptions | None = None
    chronological: bool = False
    features: EntityFeatures | None = None

    def __post_init__(self) -> None:
        if self.features and len(self.features) != len(self.entities):
            raise ValueError(
                f"{len(self.features):,} feature rows do not match {len(self.entities):,} entities."
            )
        if self.weights is None:
            return
        weights, count = np.asarray(self.weights, np.float32), self.rows_of("test").stop
        if weights.shape != (count,):
            raise ValueError(f"Weights of shape {weights.shape} do not match {count:,} facts.")
        object.__setattr__(self, "weights", weights)

    def __repr__(self) -> str:
        sizes = " / ".join(f"{len(self.split(name)):,}" for name in SPLITS)
        return (
            f"<Graph of {len(self.entities):,} entities, {len(self.relations):,} relations "
            f"and {sizes} train / valid / test triples>"
        )

    def split(self, name: str) -> np.ndarray:
        """Returns a part by its name.

        Args:
            name: "train", "valid", "test", "valid_negatives" or "test_negatives".

        Returns:
            int32 `[n, 3]`.
        """
        if name not in PARTS:
            raise make_unknown_error("split", name, SPLITS)
        return getattr(self, name)

    def all_triples(self) -> np.ndarray:
        """Concatenates the true triples.

        Returns:
            int32 `[n, 3]`: train, then valid, then test.
        """
        return np.concatenate([self.train, self.valid, self.test])

    def rows_of(self, split: str) -> slice:
        """Locates a split in `all_triples()` and in `weights`.

        Args:
            split: "train", "valid" or "test".

        Returns:
            Its rows.
        """
        if split not in SPLITS:
            raise make_unknown_error("split", split, SPLITS)
        start = sum(len(self.split(name)) for name in SPLITS[: SPLITS.index(split)])
        return slice(start, start + len(self.split(split)))

    def weights_of(self, split: str) -> np.ndarray:
        """Returns the weights of a split's triples.

        Args:
            split: "train", "valid" or "test".

        Returns:
            float32 `[n]`, all ones if the graph has no weights.
        """
        rows = self.rows_of(split)
        if self.weights is None:
            return np.ones(rows.stop - rows.start, np.float32)
        return self.weights[rows]

    def regrouped(self, split_indices: np.ndarray) -> Self:
        """Moves facts between splits, with their weights.

        Args:
            split_indices: `[n]`, for each row of `all_triples()`: 0 for train, 1 valid, 2 test.

        Returns:
            A graph whose splits each keep the order of `all_triples()`.
        """
        triples, masks = (
            self.all_triples(),
            [split_indices == index for index in range(len(SPLITS))],
        )
        parts: dict = {name: triples.compress(masks[i], axis=0) for i, name in enumerate(SPLITS)}
        if self.weights is not None:
            parts["weights"] = np.concatenate([self.weights[mask] for mask in masks])
        return dataclasses.replace(self, **parts)

    def fingerprint(self) -> str:
        """Hashes the data that a model is trained and evaluated on.

        Returns:
            A SHA-256 of the labels, the parts and any weights. If there are features, a hyphen
            and their own SHA-256 follow. Nothing else counts.
        """
        if not self.features:
            return self._hash_splits()
        digest = hashlib.sha256()
        for _, content in self.features.serialize():
            digest.update(content)
        return f"{self._hash_splits()}-{digest.hexdigest()}"

    @staticmethod
    def had_features(fingerprint: str) -> bool:
        """Tests whether a graph has entity features, without loading it.

        Args:
            fingerprint: that graph's.

        Returns:
            Whether the fingerprint covers features.
        """
        return "-" in fingerprint

    def has_splits_of(self, fingerprint: str) -> bool:
        """Compares the graph with another, ignoring the features of both.

        Args:
            fingerprint: the other graph's.

        Returns:
            Whether the labels, the parts and any weights are equal.
        """
        return self._hash_splits() == fingerprint.partition("-")[0]

    def with_features(self, features: EntityFeatures) -> Self:
        """Adds entity features.

        Args:
            features: one row for each entity. Those with a value override the graph's own.

        Returns:
            A graph with the columns of both.
        """
        merged = self.features.merge(features) if self.features else features
        return dataclasses.replace(self, features=merged)

    def _hash_splits(self) -> str:
        digest = hashlib.sha256()
        for vocabulary in (self.entities, self.relations):
            digest.update(json.dumps(vocabulary.labels).encode())
        for name in PARTS:
            digest.update(f"{name} {len(self.split(name))}".encode())
            digest.update(_to_bytes(self.split(name)))
        if self.weights is not None:
            digest.update(_to_bytes(self.weights, "<f4"))
        return digest.hexdigest()

    def reindexed(self, entities: Vocabulary, relations: Vocabulary) -> Self:
        """Translates the graph to other ids.

        Args:
            entities: must hold every entity label of this graph.
            relations: must hold every relation label.

        Returns:
            The same triples in the same order, with ids into those vocabularies.
        """
        entity_ids = _map_ids(self.entities, entities)
        relation_ids = _map_ids(self.relations, relations)

        def map_triples(triples: np.ndarray) -> np.ndarray:
            head, relation, tail = triples.T
            return np.stack([entity_ids[head], relation_ids[relation], entity_ids[tail]], axis=1)

        parts: dict = {name: map_triples(self.split(name)) for name in PARTS}
        if self.features:
            parts["features"] = self.features.take(self.entities.exact_ids(entities))
        return dataclasses.replace(self, entities=entities, relations=relations, **parts)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one zip file, atomically: JSON, and each array as little-endian bytes.

        Args:
            path: the file to write.
        """
        metadata = {
            "format_version": _FORMAT_VERSION,
            "fingerprint": self.fingerprint(),
            "notices": self.notices,
            "weighted": self.weights is not None,
            "drawn": bool(self.drawn),
            "split_options": self.split_options and self.split_options.as_dict(),
            "chronological": self.chronological,
        }
        with (
            write_atomically(Path(path)) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            # A bare ZipInfo has a fixed date, so equal graphs give equal files.
            archive.writestr(zipfile.ZipInfo("graph.json"), json.dumps(metadata))
            archive.writestr(zipfile.ZipInfo("entities.json"), self.entities.to_bytes())
            archive.writestr(zipfile.ZipInfo("relations.json"), self.relations.to_bytes())
            for name in PARTS:
                archive.writestr(zipfile.ZipInfo(f"{name}.int32"), _to_bytes(self.split(name)))
            if self.weights is not None:
                archive.writestr(zipfile.ZipInfo("weights.float32"), _to_bytes(self.weights, "<f4"))
            for name, content in self.features.serialize() if self.features else ():
                archive.writestr(zipfile.ZipInfo(name), content)

    @classmethod
    def load(cls, path: str | os.PathLike | FileSnapshot) -> Self:
        """Reads a saved graph. Every member is read whole, which checks its CRC.

        Args:
            path: a file that `save` wrote, in this format or an earlier one.

        Returns:
            The graph.
        """
        file = path if isinstance(path, FileSnapshot) else Path(path)
        try:
            with file.open("rb") as content, zipfile.ZipFile(content) as archive:
                metadata = json.loads(archive.read("graph.json"))
                if metadata["format_version"] <= _FORMAT_VERSION:
                    return cls(**_read_fields(archive, metadata))
        except ZIP_ERRORS as error:
            raise UserError(
                f"{path} is missing or damaged ({error}). Restore it from a copy."
            ) from None
        raise UserError(f"{path} was written by a newer tfkge. Upgrade to open it.")


def merge_vocabularies(first: Vocabulary, second: Vocabulary) -> Vocabulary:
    """Appends the labels of `second` that `first` lacks, so that the ids of `first` stay valid."""
    added, names = second.select(first.exact_ids(second) < 0), None
    if first.names or second.names:
        names = [name for x in (first, added) for name in x.names or [""] * len(x)]
    return Vocabulary([*first.labels, *added.labels], first.kind, names)


def is_saved_graph(path: Path) -> bool:
    """Returns whether `path` is a file of `Graph.save`, rather than a user's archive of tables."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {"graph.json", "train.int32"} <= set(archive.namelist())
    except ZIP_ERRORS:
        return False


def _read_fields(archive: zipfile.ZipFile, metadata: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: np.frombuffer(archive.read(f"{name}.int32"), "<i4").reshape(-1, 3).astype(np.int32)
        for name in PARTS
    }
    if metadata["format_version"] == 1:
        metadata |= _migrate_version_1(
            metadata["notices"], [s for s in SPLITS[1:] if len(fields[s])]
        )
    if metadata["weighted"]:
        fields["weights"] = np.frombuffer(archive.read("weights.float32"), "<f4").astype(np.float32)
    if "features.json" in archive.namelist():
        fields["features"] = EntityFeatures.deserialize(archive.read)
    options = metadata["split_options"]  # without `split_by`, the graph was split by triple
    return fields | {
        "entities": Vocabulary.from_bytes(archive.read("entities.json"), "entity"),
        "relations": Vocabulary.from_bytes(archive.read("relations.json"), "relation"),
        "notices": tuple(metadata["notices"]),
        "drawn": metadata["drawn"],
        "split_options": options and SplitOptions.take({"split_by": "triple"} | options),
        "chronological": metadata.get("chronological", False),
    }


def _migrate_version_1(notices: list[str], held_out: list[str]) -> dict[str, Any]:
    """Parses the drawn splits and the seed, which version 1 records only in a notice."""
    match = re.search(r"held out (.*) \(--split_seed=(\d+)\)", "\n".join(notices))
    return {
        "weighted": False,
        "drawn": all(match and f"for {name}" in match[1] for name in held_out),
        "split_options": match and {"split_seed": int(match[2])},
    }


def _to_bytes(array: np.ndarray, dtype: str = "<i4") -> memoryview:
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def _map_ids(old: Vocabulary, new: Vocabulary) -> np.ndarray:
    """Returns int32 `[len(old)]`: each id of `old` in `new`."""
    if old == new:
        return np.arange(len(old), dtype=np.int32)
    ids = new.exact_ids(old)
    missing = np.flatnonzero(ids < 0)
    if len(missing):
        raise ParameterError(
            "The model does not know {:,} of the dataset's {:,} {} labels, such as {!r}. Use the "
            "graph that it was trained on, or pass {skip_unknown=true} to skip those triples.",
            len(missing),
            len(old),
            old.kind,
            old.labels[missing[0]],
        )
    return ids
