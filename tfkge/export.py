"""Writes a trained model for a phone, a browser or a server, or its embeddings alone.

python -m tfkge.export --model_path=runs/geo --format=tflite --quantize=int8 --output=geo.tflite
python -m tfkge.export --model_path=runs/geo --format=saved_model --output=serving/geo
"""

import dataclasses
import sys
from collections.abc import Sequence

from tfkge import cli
from tfkge.exporting import FORMATS, ExportOptions
from tfkge.exporting.writing import export_run
from tfkge.storage import Run
from tfkge.utils.files import is_stream
from tfkge.utils.settings import Settings, required, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportTarget(Settings):
    """What to export, and where:"""

    model_path: str = required("A run directory.")
    format: str = setting("tflite", "What to write.", choices=FORMATS)
    output: str | None = setting(
        None,
        "A file for tflite and npz, else a directory; a SavedModel becomes its next numbered "
        "version. By default, in the run directory.",
    )


GROUPS = (ExportTarget, ExportOptions)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    target, options = ExportTarget.take(flags), ExportOptions.take(flags)
    run = Run.open(target.model_path)
    run.warn_if_unfinished()
    report = export_run(run, target.format, target.output, **options.as_dict())
    # A stream may be standard output itself, where the report would corrupt the export.
    print(report, file=sys.stderr if is_stream(report.path) else sys.stdout)


if __name__ == "__main__":
    cli.run(main)
