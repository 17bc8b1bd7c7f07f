"""Answers queries by name, best first.

python -m tfkge.predict --model_path=runs/geo --head=France --relation=borders --include_known
python -m tfkge.predict --model_path=m.tflite --relation=treats --tail=flu --candidates=drugs.txt
python -m tfkge.predict --model_path=runs/geo --head=Lyon --tail=Europe --include_known --explain
python -m tfkge.predict --model_path=runs/geo --queries=queries.tsv --output=answers.csv
"""

import dataclasses
import logging
from collections.abc import Sequence

from tfkge import cli
from tfkge.api.commands import open_predictor
from tfkge.data import ReadOptions
from tfkge.data.notices import format_count
from tfkge.data.options import get_overrides
from tfkge.inference.options import (
    CANDIDATES_HELP,
    EvidenceOptions,
    ExplainOptions,
    ListLength,
    ModelOptions,
    NewFactsOptions,
    OutputOptions,
    SearchOptions,
)
from tfkge.utils.errors import ParameterError, UserError
from tfkge.utils.settings import Settings, setting

_log = logging.getLogger("tfkge")


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryOptions(Settings):
    """What to ask:"""

    head: str | None = setting(None, "Ask for this entity's tails.")
    relation: str = setting(
        "", "The relation to ask about. Left out, it is what links {head} and {tail}."
    )
    tail: str | None = setting(
        None, "Ask for this entity's heads. With all three, score one triple."
    )
    queries: str | None = setting(
        None, "A file of triples, with ? for the unknown, to ask instead."
    )
    candidates: str | None = setting(None, f"The only answers allowed. {CANDIDATES_HELP}")
    include_known: bool = setting(False, "Keep the known facts among the answers.")
    exclude_self: bool = setting(False, "Never answer with the query's own entity.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.queries is None) != any([self.head, self.relation, self.tail]):
            raise ParameterError(
                "Give two of {head}, {relation} and {tail}, or else {queries=FILE}."
            )


GROUPS = (
    ModelOptions,
    QueryOptions,
    ListLength,
    EvidenceOptions,
    SearchOptions,
    ExplainOptions,
    NewFactsOptions,
    OutputOptions,
    ReadOptions,
)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    query = QueryOptions.take(flags)
    output, reading = OutputOptions.take(flags), get_overrides(ReadOptions.take(flags))
    options = {
        name: getattr(query, name) for name in ("candidates", "include_known", "exclude_self")
    }
    for group in (ListLength, EvidenceOptions, SearchOptions, ExplainOptions):
        options |= group.take(flags).as_dict()
    # The reading flags describe the queries, if there are any, and else the new facts.
    predictor = open_predictor(flags, {} if query.queries else reading)
    if query.queries is None:
        answers = predictor.predict(query.head, query.relation, query.tail, **options)
    else:
        answers = predictor.predict_many(query.queries, **options, **reading)
    output.write(answers)
    if predictor.assumption:
        _log.info(predictor.assumption)
    if answers.problems:
        raise UserError(f"No answer to {format_count(len(answers.problems), 'line')}, named above.")


if __name__ == "__main__":
    cli.run(main)
