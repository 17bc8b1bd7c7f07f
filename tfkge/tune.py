"""Searches for training settings on the validation split, and writes the best as a flagfile.

python -m tfkge.tune --dataset=geo --model=rot2l --study_dir=runs/study --minutes=5
python -m tfkge.train --flagfile=runs/study/best.cfg

The flags of training are the search's starting point, except --run_dir and --resume.
"""

from collections.abc import Sequence

from tfkge import cli
from tfkge.training import plan
from tfkge.training.config import Source
from tfkge.workflows.search import SearchOptions, run_search

GROUPS = (SearchOptions, Source, *plan.GROUPS)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    options = SearchOptions.take(flags)
    settings = {name: value for name, value in flags.items() if name not in options.field_names()}
    print(run_search(settings.pop("dataset", None), options, settings))


if __name__ == "__main__":
    cli.run(main)
