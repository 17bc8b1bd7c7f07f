"""Trains several models on one graph, with several seeds each, and resumes what is unfinished."""

import collections
import dataclasses
import logging
import os
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfkge import cli
from tfkge.data import FeatureOptions, Graph, ReadOptions, SplitOptions, load_graph
from tfkge.storage import Run
from tfkge.training.config import RunOptions, Source, TrainingConfig
from tfkge.training.plan import GROUPS, Plan, make_plan
from tfkge.utils import files
from tfkge.utils.errors import Message, Parameter, ParameterError, UserError
from tfkge.utils.settings import Settings, setting, validate_setting_names

Model = str | os.PathLike | Mapping[str, Any]

COST = "cost.json"
# The settings of `train` that a comparison decides itself, and why.
_NOT_APPLICABLE = {
    "model": "name the models in {models}",
    "test": "choose the split with {split}",
    "resume": "the same {run_dir} always resumes",
    "refit": "the metrics are those from before a refit",
    "export": "export one of its runs afterwards",
}

_READING = [x for group in (ReadOptions, FeatureOptions, SplitOptions) for x in group.field_names()]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonOptions(Settings):
    """How the models are compared:"""

    seeds: int = setting(3, "Runs of each model. Their seeds count up from {seed}.", minimum=1)
    split: str = setting(
        "test", "The split to measure. With valid, test is not read.", choices=("valid", "test")
    )


def run_comparison(
    models: Sequence[Model] | Mapping[str, Model],
    options: ComparisonOptions,
    shared: Mapping[str, Any],
) -> dict[str, list[Run]]:
    """Returns each model's evaluated runs by name. All are validated before the first trains."""
    shared = {name: value for name, value in shared.items() if value is not None}
    validate_setting_names(shared, Source, *GROUPS)
    for name, reason in _NOT_APPLICABLE.items():
        if name in shared:
            raise ParameterError(
                "A comparison takes no {}: {}.", Parameter(name, shared[name]), Message(reason)
            )
    named = models if isinstance(models, Mapping) else _name_models(models)
    if not named:
        raise ParameterError("{models} is required: model names such as rot2l, or flagfiles.")
    settings = {name: _merge_settings(model, shared) for name, model in named.items()}
    graphs = _load_graphs(settings)
    if not all(len(graph.split(options.split)) for graph in graphs.values()):
        raise UserError(f"The dataset has no {options.split} split to compare the models on.")

    directory, plans = shared.get("run_dir"), {}
    for offset in range(options.seeds):
        for name, model_settings in settings.items():
            seed = TrainingConfig.take(model_settings).seed + offset
            path = directory and Path(directory, _quote_directory_name(name), f"seed-{seed}")
            fixed = {"seed": seed, "test": options.split == "test", "refit": False, "export": ()}
            plans[name, seed] = _plan_run(graphs[name], model_settings | fixed, path)

    runs = collections.defaultdict(list)
    for number, ((name, seed), plan) in enumerate(plans.items(), 1):
        if options.split not in plan.run.metrics:
            _log.info("Run %d of %d: %s, seed %d.", number, len(plans), name, seed)
            _train_run(plan)
        runs[name].append(plan.run)
    return dict(runs)


def get_cpu_seconds(run: Run) -> float:
    """Returns the processor time that comparisons have spent on the run."""
    return (run.read_json(COST) or {}).get("cpu_seconds", 0.0)


def _is_flagfile(model: str | os.PathLike) -> bool:
    path = Path(model)
    return bool(path.suffix) or len(path.parts) > 1 or path.is_file()


def _name_models(models: Sequence[Model]) -> dict[str, Model]:
    """Names a flagfile by its stem, or by its path if that is ambiguous."""
    paths = [model for model in models if not isinstance(model, Mapping)]
    if len(paths) < len(models):
        raise ParameterError("Settings need a name: give {models} as a dictionary of them.")
    stems = [Path(path).stem for path in paths]
    names = [
        stem if stems.count(stem) == 1 else Path(path).as_posix()
        for stem, path in zip(stems, paths, strict=True)
    ]
    for name in names:
        if names.count(name) > 1:
            raise ParameterError("{models} names {!r} twice. For more runs, raise {seeds}.", name)
    return dict(zip(names, paths, strict=True))


def _quote_directory_name(name: str) -> str:
    return urllib.parse.quote(name, safe="").replace(".", "%2E")


def _merge_settings(model: Model, shared: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the model's own settings, the shared ones and its flagfile's, in that priority."""
    if isinstance(model, Mapping):
        model_settings = dict(model)
    else:
        model_settings = {"flagfile" if _is_flagfile(model) else "model": model}
    flagfile = (
        [f"--flagfile={model_settings.pop('flagfile')}"] if "flagfile" in model_settings else []
    )
    return cli.parse(flagfile, "", Source, *GROUPS) | dict(shared) | model_settings


def _load_graphs(settings: Mapping[str, dict[str, Any]]) -> dict[str, Graph]:
    """Reads each distinct source once, and removes its reading options from the settings.

    The models' graphs may differ in their entity features alone.
    """
    graphs, by_source = dict[str, Graph](), dict[str, Graph]()
    for name, model_settings in settings.items():
        dataset = model_settings.pop("dataset", None)
        if dataset is None:
            raise ParameterError("{dataset} is required, as {!r} names none.", name)
        reading = {key: model_settings.pop(key) for key in _READING if key in model_settings}
        in_memory = {
            k: id(v) for k, v in FeatureOptions.take(reading).get_in_memory_sources().items()
        }
        source = repr([dataset if isinstance(dataset, str) else id(dataset), reading | in_memory])
        if source not in by_source:
            by_source[source] = load_graph(dataset, **reading)
        graphs[name] = by_source[source]
        if FeatureOptions.take(reading).has_keyword("none"):  # also those of a warm start
            model_settings["entity_features"] = "none"
    first, *others = graphs
    fingerprint = graphs[first].fingerprint()
    for name in others:
        if graphs[name] is not graphs[first] and not graphs[name].has_splits_of(fingerprint):
            raise ParameterError(
                "{!r} and {!r} have other data or splits. Give one {dataset} for all.", first, name
            )
    return graphs


def _plan_run(graph: Graph, settings: dict[str, Any], path: Path | None) -> Plan:
    if RunOptions.take(settings).strategy != "mirrored":
        raise ParameterError("A comparison runs on one machine. Leave out {strategy}.")
    # Planned afresh first: a resumed run alone would keep a setting that is now left out.
    plan = make_plan(graph, settings | {"run_dir": None})
    if path is None:
        return plan
    if (run := Run(path)).exists():
        before, after = (TrainingConfig.take(x) for x in (run.settings, plan.settings))
        differences = [
            Message("{}, not {}", Parameter(name, old), Parameter(name, getattr(after, name)))
            for name, old in vars(before).items()
            if old != getattr(after, name)
        ]
        if run.fingerprint != plan.graph.fingerprint():
            differences.insert(0, Message("other data or splits"))
        if differences:
            raise ParameterError(
                "{} was trained with {}. Give what it had, or a new {run_dir}.",
                path,
                differences[0],
            )
    return make_plan(graph, settings | {"run_dir": path, "resume": True})


def _train_run(plan: Plan) -> None:
    from tfkge.training.holdout_run import needs_validation_run
    from tfkge.training.trainer import EMBEDDING_STAGES, train

    start, needs_all_stages = (
        time.process_time(),
        plan.config.evidence or needs_validation_run(plan),
    )
    try:
        # Probabilities, the program and the report would add seconds and change no metric.
        train(plan, stages=None if needs_all_stages else EMBEDDING_STAGES)
    except KeyboardInterrupt:
        advice = "The same command continues from here." if plan.options.run_dir else ""
        raise KeyboardInterrupt(f"Stopped. {advice}".strip()) from None
    finally:
        if plan.run.exists():
            seconds = get_cpu_seconds(plan.run) + time.process_time() - start
            files.write_json(plan.run.path / COST, {"cpu_seconds": seconds})
