"""Rewrites a HolE, spectral HolE or ComplEx run as another of the three, with the same scores.

python -m tfkge.convert --model_path=runs/hole --to=complex --run_dir=runs/complex
"""

import dataclasses
import logging
from collections.abc import Sequence

from tfkge import cli
from tfkge.api.predictor import load
from tfkge.evaluation.results import format_metrics_table
from tfkge.utils.settings import Settings, required

_log = logging.getLogger("tfkge")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertOptions(Settings):
    """What to convert:"""

    model_path: str = required("A run directory.")
    to: str = required("The model to convert to.", choices=("hole", "spectral_hole", "complex"))
    run_dir: str = required("A new directory for the converted run.")


GROUPS = (ConvertOptions,)


def main(argv: Sequence[str]) -> None:
    options = ConvertOptions.take(cli.parse(argv, __doc__, *GROUPS))
    converted = load(options.model_path).convert(options.to, options.run_dir)
    if converted.metrics:
        print(format_metrics_table(converted.metrics).rounded())
    _log.info(
        f"{options.run_dir} holds the {options.to} model, with dim={converted.run.settings['dim']}."
    )


if __name__ == "__main__":
    cli.run(main)
