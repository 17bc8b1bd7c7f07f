"""Finds, validates and runs a SavedModel export."""

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.exporting.metadata import Metadata, compute_checksum
from tfkge.serving.program import convert_inputs
from tfkge.storage.arrays import report_corruption
from tfkge.utils.errors import UserError
from tfkge.utils.files import FileSnapshot, copy_file, translate_write_errors

GRAPH = "saved_model.pb"
ARCHIVE = "assets.extra/tfkge.zip"  # TensorFlow reserves this directory for other libraries

# The stateful operations that an export needs: calls, and its own variables and lookup tables.
_ALLOWED_OPS = {
    *("StatefulPartitionedCall", "VarHandleOp", "VarIsInitializedOp", "ReadVariableOp"),
    *("AssignVariableOp", "ResourceGather", "DisableCopyOnRead", "RestoreV2"),
    *("MutableHashTableV2", "LookupTableFindV2", "LookupTableImportV2", "LookupTableExportV2"),
}
# Every SavedModel has a function that writes its checkpoint, which loading and serving never call.
_CHECKPOINT_OPS = {"SaveV2", "MergeV2Checkpoints"}
_STATELESS_IO_OPS = {"ReadFile", "MatchingFiles", "ImmutableConst", "PyFuncStateless"}


def list_versions(parent: Path) -> list[Path]:
    """Lists the numbered directories that TF Serving would see, oldest first."""
    numbered = [path for path in parent.glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(numbered, key=lambda path: int(path.name))


def list_model_files(directory: Path) -> list[str]:
    """Lists the files that TensorFlow loads, relative to `directory`."""
    variables = sorted(directory.glob("variables/variables.*"))
    return [GRAPH, *(file.relative_to(directory).as_posix() for file in variables)]


def load_saved_model(path: Path) -> tuple[Path, Metadata, "SavedModelProgram"]:
    """Loads the SavedModel at `path`, or its newest version, and returns its directory first."""
    directory = [path, *list_versions(path)][-1]
    if not (directory / GRAPH).exists():
        raise UserError(
            f"{directory} is neither a run nor a SavedModel: it has no run.json or {GRAPH}."
        )
    with report_corruption(directory, is_export=True):
        with (directory / ARCHIVE).open("rb") as archive:
            metadata, manifest = Metadata.read(archive, directory)
        files = {name: FileSnapshot(directory / name) for name in list_model_files(directory)}
        if {name: compute_checksum(file) for name, file in files.items()} != manifest["checksums"]:
            raise ValueError("its files do not match their checksums")
    _validate_operations(files[GRAPH])
    program = SavedModelProgram(directory, files)
    if not all(file.is_current for file in files.values()):
        raise UserError(f"{directory} was replaced while it was being loaded. Load it again.")
    return directory, metadata, program


class SavedModelProgram:
    """A `Program` on the SavedModel in `directory`, of which `files` are snapshots."""

    def __init__(self, directory: Path, files: Mapping[str, FileSnapshot]) -> None:
        from tfkge.backend import tf

        self._files, self._module = files, tf.saved_model.load(str(directory))
        self.signatures = list(self._module.signatures)

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        variables = self._module.arrays if "fold_in" in self.signatures else {}
        return {name: variable.numpy() for name, variable in variables.items()}

    def call(self, signature: str, **inputs: Any) -> dict[str, np.ndarray]:
        outputs = self._module.signatures[signature](**convert_inputs(inputs))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def with_arrays(self, changed: Mapping[str, np.ndarray]) -> "SavedModelProgram":
        # Only loading again gives new variables, and the original directory may have changed.
        with tempfile.TemporaryDirectory() as name, translate_write_errors(directory := Path(name)):
            for relative_path, file in self._files.items():
                copy_file(file, directory / relative_path)
            program = SavedModelProgram(directory, self._files)
        for name, values in (self.arrays | dict(changed)).items():
            program._module.arrays[name].assign(values)
        return program


def _validate_operations(graph_file: FileSnapshot) -> None:
    """Raises if the graph has side effects. A SavedModel is code, so this precedes loading."""
    from tfkge.backend import parse_saved_model, tf

    get_op_def = tf.Graph().op_def_for_type
    with graph_file.open() as file:
        meta_graphs = parse_saved_model(file.read()).meta_graphs
    for meta_graph in meta_graphs:
        if not meta_graph.HasField("object_graph_def"):  # loading would run the top-level graph
            raise UserError(f"{graph_file} is a TensorFlow 1 model, not a tfkge export.")
        functions = {f.signature.name: f.node_def for f in meta_graph.graph_def.library.function}
        # Loading can reach what the object graph names, and what any function calls.
        reachable = set(meta_graph.object_graph_def.concrete_functions) | {
            function.name
            for nodes in functions.values()
            for node in nodes
            for attribute in node.attr.values()
            for function in (attribute.func, *attribute.list.func)
        }
        reachable |= {node.op for nodes in functions.values() for node in nodes}
        for name, nodes in functions.items():
            allowed = _ALLOWED_OPS if name in reachable else _ALLOWED_OPS | _CHECKPOINT_OPS
            for op in {node.op for node in nodes} - allowed - set(functions):
                if op in _STATELESS_IO_OPS or get_op_def(op).is_stateful:
                    raise UserError(
                        f"{graph_file} has the operation {op}, which can have side effects, so it "
                        "was not loaded. Export the run again."
                    )
