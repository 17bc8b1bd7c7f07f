"""The settings that the inference commands share with `Predictor`."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tfkge.data.graph import SPLITS
from tfkge.exporting.metadata import has_manifest
from tfkge.exporting.saved_model_reader import GRAPH
from tfkge.storage.run_directory import RUN_FILES, Run
from tfkge.utils import files
from tfkge.utils.errors import Parameter, ParameterError, UserError
from tfkge.utils.settings import Settings, required, setting
from tfkge.utils.tables import FORMATS, Table, choose_format

CANDIDATES_HELP = (
    "A file with a label on each line, COLUMN=VALUE for a category of the entity features, or "
    "`observed` for those the relation has had."
)

_INPUT_FILES = (
    *("model_path", "queries", "candidates", "heads", "tails"),
    *("new_facts", "new_entities", "dataset"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions(Settings):
    """Which model:"""

    model_path: str = required("A run directory, a SavedModel directory or a .tflite file.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewFactsOptions(Settings):
    """Which facts it knows:"""

    held_out: bool = setting(
        False,
        "Use a run as it was evaluated: before any refit, and with only its training facts known.",
    )
    new_facts: str | None = setting(
        None, "A file of facts to answer with too, which may name new entities. Nothing is stored."
    )
    new_entities: str | None = setting(
        None, "More rows of the table of entity features, to answer with too. Nothing is stored."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvidenceOptions(Settings):
    """How it answers:"""

    evidence: bool = setting(
        True, "Use the model's evidence, if it has any, or the embedding alone."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions(Settings):
    """How it searches:"""

    approximate: bool = setting(
        False, "Search an index of the run, which needs FAISS and may miss answers."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainOptions(Settings):
    """Why:"""

    explain: bool = setting(
        False, "Add the column `because`: the paths and features that support it."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListLength(Settings):
    """How many answers:"""

    top_k: int = setting(10, "The maximum number of answers to a query.", minimum=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankingOptions(Settings):
    """What is ranked:"""

    split: str = setting("test", "The triples to rank.", choices=SPLITS)
    eval_candidates: int | None = setting(
        None,
        "Rank against this many sampled entities, or all if 0. Only huge graphs sample by default.",
        minimum=0,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions(Settings):
    """Where the table goes:"""

    output: str | None = setting(None, "A file to write in place of standard output.")
    format: str | None = setting(
        None, "By default that of {output}'s suffix, or else tsv.", choices=FORMATS
    )

    @classmethod
    def take(cls, values: Mapping[str, Any]) -> Self:
        """Rejects, before any work, an output that cannot be written or would destroy an input."""
        options = super().take(values)
        if options.output:
            _check_output_path(Path(options.output).expanduser(), values)
        choose_format(options.output or sys.stdout, options.format)
        return options

    def write(self, table: Table) -> None:
        table.write(self.output or sys.stdout, self.format)


def _check_output_path(output: Path, values: Mapping[str, Any]) -> None:
    if output.is_dir():
        raise ParameterError("{} is a directory. Name a file.", Parameter("output", output))
    if files.is_stream(output):
        return
    output = output.resolve()
    inputs: list[tuple[str, Any, Any]] = [
        (name, Parameter(name), values[name]) for name in _INPUT_FILES if name in values
    ]
    model = Path(values.get("model_path", ".")).expanduser()
    for run in map(Run, (model, *model.parents[:2])):
        with contextlib.suppress(UserError):
            stored = run.settings if run.exists() else {}
            inputs += [
                (x, f"the run's {x}", stored[x]) for x in ("dataset", "names") if x in stored
            ]
    for name, description, value in inputs if output.exists() else ():
        path = Path(value).expanduser()
        is_data_directory = name == "dataset" and not Run(path).exists()
        if path.exists() and (
            output.samefile(path) or (is_data_directory and path.resolve() in output.parents)
        ):
            raise ParameterError("{output} would replace {}. Name another file.", description)
    is_run_file = output.name in RUN_FILES and Run(output.parent).exists()
    is_in_saved_model = any((parent / GRAPH).exists() for parent in output.parents[:2])
    if is_run_file or (output.exists() and (is_in_saved_model or has_manifest(output))):
        raise ParameterError("{output} would replace {}, a model's file. Name another.", output)
