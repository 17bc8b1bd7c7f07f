"""Plain embeddings by label: a NumPy archive, or the files of the TensorBoard projector."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.exporting.contents import Embedding
from tfkge.exporting.metadata import append_archive
from tfkge.utils import files
from tfkge.utils.errors import Message, ParameterError
from tfkge.utils.limits import validate_memory
from tfkge.utils.tables import guard_formula

_VECTORS, _LABELS, _CONFIG = "vectors.tsv", "metadata.tsv", "projector_config.pbtxt"
_CONFIG_TEXT = f"""\
# Written by tfkge.
embeddings {{ tensor_name: "entities" tensor_path: "{_VECTORS}" metadata_path: "{_LABELS}" }}
"""


def write_npz(path: Path, embedding: Embedding, description: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {"entity_vectors": embedding.vectors}
    arrays |= dict(zip(("head_bias", "tail_bias"), embedding.biases.T, strict=False))
    for vocabulary in (embedding.entities, embedding.relations):
        arrays[f"{vocabulary.kind}_labels"] = _make_string_array(vocabulary.labels)
        if vocabulary.names is not None:
            arrays[f"{vocabulary.kind}_names"] = _make_string_array(vocabulary.names)
    for name, values in embedding.relation_weights.items():
        arrays[f"tails/{name}"], arrays[f"heads/{name}"] = np.split(values, 2)
    arrays |= {f"shared/{name}": values[0] for name, values in embedding.shared_weights.items()}
    with files.write_atomically(path) as temporary:
        with temporary.open("wb") as file:  # given a path, NumPy would add a suffix
            np.savez(file, **arrays)
        append_archive(temporary, {"description": description}, {})


def _make_string_array(texts: list[str]) -> np.ndarray:
    """Makes a fixed-width array, because any other array of strings needs pickle."""
    size = 4 * len(texts) * max(map(len, texts))
    validate_memory(size, "Padding every label to the longest", Message("Use {format=projector}."))
    return np.array(texts, str)


def write_projector(directory: Path, embedding: Embedding) -> list[Path]:
    """Writes the projector's files into `directory`, and returns their paths."""
    paths = [directory / name for name in (_VECTORS, _LABELS, _CONFIG)]
    is_export = paths[-1].is_file() and paths[-1].read_bytes() == _CONFIG_TEXT.encode()
    for path in paths:
        if path.exists() and not is_export:
            raise ParameterError(
                "{} exists and is not a tfkge export. Choose another {output}.", path
            )
    entities = embedding.entities
    # The projector expects a header only over several columns, and shows the first by default.
    columns: dict[str, Sequence] = {"label": entities.labels, "id": range(len(entities))}
    if entities.names is not None:
        pairs = zip(entities.names, entities.labels, strict=True)
        columns = {"name": [name or label for name, label in pairs], **columns}
    # No file is renamed until all are on the disk.
    with contextlib.ExitStack() as stack, files.translate_write_errors(directory):
        vectors, labels, config = (
            stack.enter_context(files.write_atomically(path)) for path in paths
        )
        np.savetxt(vectors, embedding.vectors, "%.9g", "\t")
        with labels.open("w", encoding="utf-8", newline="") as file:
            file.write("\t".join(columns) + "\n")
            for row in zip(*columns.values(), strict=True):
                file.write("\t".join(_escape_cell(str(value)) for value in row) + "\n")
        config.write_bytes(_CONFIG_TEXT.encode())
        files.sync_to_disk(vectors)
        files.sync_to_disk(labels)
    return paths


def _escape_cell(text: str) -> str:
    """Replaces separators by spaces: the projector has no quoting or escapes."""
    return guard_formula(re.sub(r"[\t\r\n]", " ", text))
