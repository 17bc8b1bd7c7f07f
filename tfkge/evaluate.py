"""Evaluates a model by filtered ranking, per relation and direction, beside two baselines.

python -m tfkge.evaluate --model_path=runs/geo
python -m tfkge.evaluate --model_path=model.tflite --dataset=runs/geo --split=valid --json
"""

import dataclasses
import json
from collections.abc import Sequence

from tfkge import cli
from tfkge.api.predictor import load
from tfkge.data import ReadOptions, SplitOptions
from tfkge.inference.options import CANDIDATES_HELP, EvidenceOptions, ModelOptions, RankingOptions
from tfkge.utils.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Settings):
    """The evaluation data and the output format:"""

    dataset: str | None = setting(
        None,
        "As for training. A run has its own; for an export, give its run directory. A plain list "
        "of other facts is ranked whole.",
    )
    candidates: str | None = setting(None, f"The only candidates. {CANDIDATES_HELP}")
    json: bool = setting(False, "Print one JSON object instead of tables.")


GROUPS = (ModelOptions, EvaluateOptions, RankingOptions, EvidenceOptions, ReadOptions, SplitOptions)


def main(argv: Sequence[str]) -> None:
    values = cli.parse(argv, __doc__, *GROUPS)
    path, as_json = ModelOptions.take(values).model_path, EvaluateOptions.take(values).json
    arguments = {name: values[name] for name in values if name not in ("model_path", "json")}
    result = load(path).evaluate(**arguments)
    if as_json:
        print(json.dumps(result.as_dict()))
    else:
        print(f"{result.per_relation.rounded()}\n\n{result}")


if __name__ == "__main__":
    cli.run(main)
