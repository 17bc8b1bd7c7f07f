"""Exports a run: validates the destination, writes, and keeps the result only if it verifies."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tfkge.exporting import embeddings
from tfkge.exporting.contents import IdOrder, build_contents, choose_id_order, read_embedding
from tfkge.exporting.loaded_export import open_export
from tfkge.exporting.metadata import compute_checksum, has_manifest
from tfkge.exporting.options import DEFAULT_NAMES, FORMATS, ExportOptions, ExportReport
from tfkge.exporting.saved_model_reader import GRAPH, list_versions
from tfkge.reranking.config import SearchConfig
from tfkge.storage.run_directory import RUN_FILES, Run
from tfkge.storage.run_model import RunModel
from tfkge.utils import files
from tfkge.utils.errors import Message, Parameter, ParameterError, make_unknown_error
from tfkge.utils.limits import validate_memory
from tfkge.utils.settings import validate_setting_names

# Fitted to the peak memory of exports at one and ten million entities. Verification has both the
# trained model and the export open, and the runtime repacks the table for each signature.
_TENSORFLOW_BYTES, _BYTES_PER_LABEL = 1.2e9, 120
_TABLE_COPIES = 7
_BROADCAST_COPIES = 4  # more, for the `[entities, dim]` intermediates of such a similarity


def export_run(
    run: Run, format: str, output: str | os.PathLike | None = None, **options: Any
) -> ExportReport:
    """Exports the stored weights of `run`.

    Args:
        format: "tflite", "saved_model", "npz" or "projector".
        output: by default in the run directory. An earlier export there is replaced, or for a
            SavedModel followed by a new version. Nothing else is ever replaced.
        options: the fields of `ExportOptions`.
    """
    if format not in FORMATS:
        raise make_unknown_error("format", format, FORMATS)
    validate_setting_names(options, ExportOptions)
    resolved = ExportOptions(**options)
    has_signatures = format in ("tflite", "saved_model")
    if not has_signatures and resolved != ExportOptions(held_out=resolved.held_out):
        raise ParameterError(
            "{quantize} and {include_facts=true} are not for {}.", Parameter("format", format)
        )
    path = Path(output or run.path / DEFAULT_NAMES[format]).expanduser()
    _validate_destination(format, path)

    source = RunModel(run, resolved.held_out)
    if has_signatures:
        _validate_memory(source)
    order = choose_id_order(source, resolved.include_facts)
    if has_signatures:
        return _export_model(source, order, format, path, resolved)
    embedding = read_embedding(source, order)
    if format == "projector":
        return ExportReport(path, _sum_file_sizes(embeddings.write_projector(path, embedding)))
    embeddings.write_npz(path, embedding, source.description)
    return ExportReport(path, _sum_file_sizes([path]))


def _validate_destination(format: str, path: Path) -> None:
    if path.resolve().name in RUN_FILES and Run(path.resolve().parent).exists():
        raise ParameterError("{} is one of a run's own files. Choose another {output}.", path)
    if format in ("tflite", "npz"):
        if path.is_dir():
            example = path / DEFAULT_NAMES[format]
            raise ParameterError(
                "{} is a directory. Give {output} a file, such as {}.", path, example
            )
        has_content = not files.is_stream(path) and path.exists() and path.stat().st_size
        if has_content and not (has_manifest(path) and _is_zip(path) == (format == "npz")):
            raise ParameterError(
                "{} exists and is not a tfkge export in this format. Remove it, or choose another "
                "{output}.",
                path,
            )
    elif path.exists() and not path.is_dir():
        raise ParameterError(
            "{} is a file, and {} writes a directory.", path, Parameter("format", format)
        )
    elif format == "saved_model" and (path / GRAPH).exists():
        raise ParameterError(
            "{} is itself a SavedModel. Give {output} a directory for its versions.", path
        )


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _validate_memory(source: RunModel) -> None:
    copies = _TABLE_COPIES + _BROADCAST_COPIES * source.description["broadcasts"]
    table_bytes = source.run.get_file(source.weights_name).stat().st_size
    validate_memory(
        _TENSORFLOW_BYTES + copies * table_bytes + _BYTES_PER_LABEL * len(source.entities),
        f"Exporting and checking {len(source.entities):,} entities",
        Message("Export on a larger machine, or train with a smaller {dim}."),
    )


def _export_model(
    source: RunModel, order: IdOrder, format: str, path: Path, options: ExportOptions
) -> ExportReport:
    from tfkge.exporting import saved_model, verification
    from tfkge.serving.tflite import converter

    search = source.evidence.search if source.evidence and options.include_facts else SearchConfig()
    schema = (
        source.feature_schema if options.include_facts and source.description["reranks"] else None
    )
    formulas = source.build_formulas(search=search, schema=schema, is_monotonic=source.is_monotonic)

    def write_and_verify(temporary: Path) -> tuple[int, float, float]:
        arrays, metadata = build_contents(source, order, options)
        if format == "saved_model":
            saved_model.write_saved_model(temporary, formulas, arrays, metadata)
        else:
            template = converter.write_model(temporary, formulas, arrays)
            graph = {"bytes": len(template.flatbuffer), "slots": template.slots}
            checksums = {"model": compute_checksum(temporary)}
            metadata.append_to(temporary, {"checksums": checksums, "template": graph})
        del arrays, metadata  # verification needs the memory
        size = _sum_file_sizes([temporary, *temporary.rglob("*")])
        return size, *verification.verify_export(open_export(temporary), source, order)

    if format == "tflite":
        with files.write_atomically(path) as temporary:
            return ExportReport(path, *write_and_verify(temporary))
    with files.translate_write_errors(path), files.reserve_sibling(path / "new") as temporary:
        measurements = write_and_verify(temporary)
        files.sync_to_disk(temporary)
        return ExportReport(_rename_to_next_version(temporary), *measurements)


def _rename_to_next_version(temporary: Path) -> Path:
    """Renames a complete SavedModel, and retries if a concurrent export takes its number."""
    while True:
        latest = max((int(version.name) for version in list_versions(temporary.parent)), default=0)
        try:
            return temporary.rename(temporary.with_name(str(latest + 1)))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _sum_file_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
