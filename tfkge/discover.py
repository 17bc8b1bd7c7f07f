"""Lists the most probable missing facts of a relation over the whole graph.

python -m tfkge.discover --model_path=runs/geo --relation=borders --top_k=20
python -m tfkge.discover --model_path=RUN --relation=treats --heads=drugs.txt --output=new.csv
"""

import dataclasses
import logging
from collections.abc import Sequence

from tfkge import cli
from tfkge.api.commands import open_predictor
from tfkge.data import ReadOptions
from tfkge.data.options import get_overrides
from tfkge.inference.options import (
    CANDIDATES_HELP,
    EvidenceOptions,
    ExplainOptions,
    ListLength,
    ModelOptions,
    NewFactsOptions,
    OutputOptions,
)
from tfkge.utils.settings import Settings, required, setting

_log = logging.getLogger("tfkge")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiscoverOptions(Settings):
    """The search space:"""

    relation: str = required("The relation to search for missing facts.")
    heads: str | None = setting(None, f"The only heads. {CANDIDATES_HELP}")
    tails: str | None = setting(None, "The only tails, likewise.")
    include_mirrors: bool = setting(
        False,
        "List the unrecorded reverses and duplicates of known facts first, marked in a column.",
    )


_ARGUMENTS = (DiscoverOptions, ListLength, EvidenceOptions, ExplainOptions)
GROUPS = (ModelOptions, *_ARGUMENTS, NewFactsOptions, OutputOptions, ReadOptions)


def main(argv: Sequence[str]) -> None:
    values = cli.parse(argv, __doc__, *GROUPS)
    output = OutputOptions.take(values)
    arguments = {
        name: x for group in _ARGUMENTS for name, x in group.take(values).as_dict().items()
    }
    predictor = open_predictor(values, get_overrides(ReadOptions.take(values)))
    output.write(predictor.discover(**arguments))
    if predictor.assumption:
        _log.info(predictor.assumption)


if __name__ == "__main__":
    cli.run(main)
