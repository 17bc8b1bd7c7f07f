"""Opens an export with the runtime that it needs, and imports no other."""

import io
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.data.entity_features import EntityFeatures
from tfkge.data.vocabulary import Vocabulary
from tfkge.exporting.metadata import CATEGORIES, FEATURES, Metadata, compute_checksum
from tfkge.exporting.saved_model_reader import load_saved_model
from tfkge.serving.loaded_model import LoadedModel
from tfkge.serving.program import Program
from tfkge.storage.arrays import report_corruption
from tfkge.utils.errors import UserError


class Export(LoadedModel):
    """A TFLite file or SavedModel that passed its checksums. Threads may share it.

    `open_export` makes it. It keeps its answers when the file is replaced or deleted.

    Args:
        path: where it was loaded from.
        metadata: its archive.
        program: the runtime of its signatures.
    """

    def __init__(self, path: Path, metadata: Metadata, program: Program) -> None:
        self.path, self._metadata, self.program = path.absolute(), metadata, program
        self.description, self.calibration = metadata.description, metadata.calibration
        self.known_facts, self.carries_graph = metadata.facts, metadata.facts is not None

    @cached_property
    def entities(self) -> Vocabulary:  # type: ignore[override]
        """Their labels, by this export's ids, which need not be the run's."""
        return Vocabulary.from_bytes(self._metadata.entities, "entity")

    @cached_property
    def relations(self) -> Vocabulary:  # type: ignore[override]
        """Their labels, by this export's ids."""
        return Vocabulary.from_bytes(self._metadata.relations, "relation")

    @cached_property
    def categories(self) -> EntityFeatures | None:  # type: ignore[override]
        """The categorical columns of the entity features, if the export has its facts."""
        content = self._metadata.features.get(CATEGORIES)
        return EntityFeatures.from_bytes(content) if content else None

    @cached_property
    def feature_formats(self) -> list[dict[str, Any]] | None:  # type: ignore[override]
        """The name, the kind and the format of each column of the entity features."""
        return json.loads(self._metadata.features.get(FEATURES, "{}")).get("formats")

    def call(self, signature: str, **inputs: Any) -> dict[str, np.ndarray]:
        """Runs one of the signatures that take ids.

        Args:
            signature: such as "top_k".
            **inputs: its inputs, as lists or arrays.

        Returns:
            Its outputs by name.
        """
        return self.program.call(signature, **inputs)


def open_export(path: str | os.PathLike) -> Export:
    """Opens an export, to call its signatures by id.

    Args:
        path: a `.tflite` file, a SavedModel, or a directory of SavedModel versions, for the newest.

    Returns:
        The export, once it has passed its checksums.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_dir():
        return Export(*load_saved_model(path))

    from tfkge.serving.tflite.runtime import LiteProgram, Template

    content = path.read_bytes()  # once, so that the labels and the weights are of the same file
    with report_corruption(path, is_export=True):
        metadata, manifest = Metadata.read(io.BytesIO(content), path)
        expected = manifest["checksums"]["model"]
        if compute_checksum(memoryview(content)[: expected["bytes"]]) != expected:
            raise ValueError("the model does not match its checksum")
        graph = manifest.get("template")
        template = Template(content[: graph["bytes"]], graph["slots"]) if graph else None
        return Export(path, metadata, LiteProgram(content, template))
