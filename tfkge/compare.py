"""Trains models with several seeds each, and prints one table of accuracy, size and time.

python -m tfkge.compare --dataset=geo --models=rote,rotl,rot2l --seeds=3 --run_dir=runs/three
python -m tfkge.compare --models=datasets/wn18rr/rotl.cfg,datasets/wn18rr/roth.cfg --format=latex

The flags of training apply to every model, except --model, --test, --resume, --refit and --export.
With --run_dir the runs are kept, and the same command trains only those that are not finished.
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from tfkge import cli
from tfkge.api.comparison import compare_models
from tfkge.inference.options import OutputOptions
from tfkge.training import plan
from tfkge.training.config import Source
from tfkge.utils import files, tables
from tfkge.utils.settings import Settings, required, setting
from tfkge.workflows.comparison import ComparisonOptions

_FORMAT_BY_SUFFIX = {".tex": "latex"} | {f".{format}": format for format in tables.FORMATS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(Settings):
    """The table:"""

    models: tuple[str, ...] = required("Its rows: model names, flagfiles, or both.")
    output: str | None = setting(None, "A file to write in place of standard output.")
    format: str | None = setting(
        None,
        "By default that of {output}'s suffix, or else text.",
        choices=("text", "latex", *tables.FORMATS),
    )


GROUPS = (TableOptions, ComparisonOptions, Source, *plan.GROUPS)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    options = TableOptions.take(flags)
    format = options.format or _FORMAT_BY_SUFFIX.get(
        Path(options.output or "").suffix.lower(), "text"
    )
    is_text = format in ("text", "latex")
    # An output that cannot be written is refused before the hours of training.
    OutputOptions.take(flags | {"format": None if is_text else format})
    settings = {name: value for name, value in flags.items() if name not in options.field_names()}
    table = compare_models(options.models, **settings)
    if not is_text:
        table.write(options.output or sys.stdout, format)
        return
    text = table.to_latex() if format == "latex" else str(table)
    if options.output:
        files.write_text(Path(options.output), text + "\n")
    else:
        print(text)


if __name__ == "__main__":
    cli.run(main)
