"""The zip archive in an export: description, vocabularies, facts and checksums."""

import contextlib
import dataclasses
import hashlib
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from tfkge.storage import migrations
from tfkge.utils.errors import ZIP_ERRORS
from tfkge.utils.files import ReadableFile

MANIFEST = "tfkge.json"
ENTITIES = "entities.json"
RELATIONS = "relations.json"
FACTS = "facts.int32"
FEATURES, CATEGORIES, DESCRIPTIONS = "features.json", "categories.zip", "descriptions.json"


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Everything in an export besides its graph and weights.

    The vocabularies stay as JSON until they are needed: ten million labels take seconds to parse.
    """

    description: dict[str, Any]
    calibration: dict[str, Any] | None
    entities: bytes
    relations: bytes
    facts: np.ndarray | None  # int32 [n, 3]
    features: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # by member name

    def append_to(self, path: Path, extra_keys: Mapping[str, Any]) -> None:
        """Appends the archive to the file `path`, with `extra_keys` in its manifest."""
        members = {ENTITIES: self.entities, RELATIONS: self.relations, **self.features}
        if self.facts is not None:
            members[FACTS] = self.facts.astype("<i4", copy=False).tobytes()
        manifest = {
            "description": self.description,
            "calibration": self.calibration,
            "has_facts": self.facts is not None,
            **extra_keys,
        }
        append_archive(path, manifest, members)

    @classmethod
    def read(cls, file: BinaryIO, path: Path) -> tuple[Self, dict[str, Any]]:
        """Reads the metadata and the manifest of the export `path` from `file`, checking CRCs."""
        with zipfile.ZipFile(file) as archive:
            manifest, facts = json.loads(archive.read(MANIFEST)), None
            migrations.validate_format_version(manifest["format_version"], path)
            if manifest["has_facts"]:
                facts = np.frombuffer(archive.read(FACTS), "<i4").reshape(-1, 3)
            vocabularies = archive.read(ENTITIES), archive.read(RELATIONS)
            features = {
                x: archive.read(x) for x in (FEATURES, CATEGORIES) if x in archive.namelist()
            }
        description = migrations.migrate_export_description(manifest["description"])
        return cls(description, manifest["calibration"], *vocabularies, facts, features), manifest


def append_archive(path: Path, manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> None:
    text = json.dumps({"format_version": migrations.FORMAT_VERSION, **manifest})
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in {MANIFEST: text.encode(), **members}.items():
            # A bare ZipInfo has a fixed date, so equal models give equal archives.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def has_manifest(path: Path) -> bool:
    """Tests whether the file is an export, which another may replace."""
    with contextlib.suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()
    return False


def compute_checksum(source: ReadableFile | memoryview) -> dict[str, Any]:
    """Computes the length and the SHA-256 of a file or a buffer."""
    if isinstance(source, memoryview):
        return {"bytes": len(source), "sha256": hashlib.sha256(source).hexdigest()}
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    return {"bytes": source.stat().st_size, "sha256": digest.hexdigest()}
