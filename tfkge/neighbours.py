"""Lists the entities nearest to one, by the cosine of their vectors.

python -m tfkge.neighbours --model_path=runs/geo --entity=France
"""

import dataclasses
from collections.abc import Sequence

from tfkge import cli
from tfkge.api.commands import open_predictor
from tfkge.data import ReadOptions
from tfkge.data.options import get_overrides
from tfkge.inference.options import (
    ListLength,
    ModelOptions,
    NewFactsOptions,
    OutputOptions,
    SearchOptions,
)
from tfkge.utils.settings import Settings, required, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeighbourOptions(Settings):
    """Whose neighbours:"""

    entity: str = required("The entity to find the neighbours of.")
    candidates: str | None = setting(None, "A file of the only neighbours allowed, one a line.")


GROUPS = (
    ModelOptions,
    NeighbourOptions,
    ListLength,
    SearchOptions,
    NewFactsOptions,
    OutputOptions,
    ReadOptions,
)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    output = OutputOptions.take(flags)
    query = NeighbourOptions.take(flags)
    options = ListLength.take(flags).as_dict() | SearchOptions.take(flags).as_dict()
    predictor = open_predictor(flags, get_overrides(ReadOptions.take(flags)))
    output.write(predictor.neighbours(query.entity, candidates=query.candidates, **options))


if __name__ == "__main__":
    cli.run(main)
