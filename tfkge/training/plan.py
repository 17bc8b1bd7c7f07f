"""Resolves the user's settings into a validated plan: the graph, the config and the directory."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkge import cli
from tfkge.data import FeatureOptions, Graph, ReadOptions, SplitOptions
from tfkge.data.facts import isin_rows
from tfkge.data.loading import build_graph
from tfkge.storage import Run
from tfkge.storage.run_directory import CHECKPOINT, GRAPH
from tfkge.training import warm_start
from tfkge.training.config import RunOptions, Source, TrainingConfig
from tfkge.utils import files
from tfkge.utils.errors import Message, Parameter, ParameterError, UserError
from tfkge.utils.settings import format_flagfile, validate_setting_names

GROUPS = (TrainingConfig, RunOptions, ReadOptions, FeatureOptions, SplitOptions)

_NOT_STORED = ("run_dir", "resume", "progress")
_PATH_SETTINGS = ("dataset", "names", "entity_features", "entity_vectors", "warm_start")
_MAY_INCREASE = ("epochs", "patience")


@dataclasses.dataclass(frozen=True)
class Plan:
    run: Run
    graph: Graph
    config: TrainingConfig
    options: RunOptions
    settings: dict[str, Any]  # what the run directory records
    resumes: bool
    teachers: "list[Run | Plan]"  # trained, or to be trained
    suggests_evidence: bool  # it is off, and the user did not turn it off

    def record(self, run: Run) -> None:
        """Writes all that is needed to resume or repeat the run, also after it is moved."""
        run.record(self.settings, self.graph)
        for teacher in self.teachers:
            if isinstance(teacher, Plan):
                settings = {k: v for k, v in teacher.config.as_dict().items() if v != ()}
                flagfile = run.path / f"{teacher.run.path.name}.cfg"
                files.write_text(flagfile, format_flagfile(settings))


def make_plan(dataset: Any, overrides: Mapping[str, Any]) -> Plan:
    """Loads the graph and resolves the settings.

    A parameter server or its worker needs neither, so it serves here until it is stopped.

    Args:
        dataset: anything that `load_graph` reads. It may be None when resuming.
        overrides: the user's settings, by flag name.
    """
    validate_setting_names(overrides, *GROUPS)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    options = RunOptions.take(overrides)
    if options.resume and options.run_dir is None:
        raise ParameterError("{resume=true} needs the {run_dir} of the run to continue.")
    run = Run(options.run_dir)
    resumes = options.resume and run.exists()
    options = RunOptions.take((run.settings if resumes else {}) | overrides)
    if options.strategy == "parameter_server":
        from tfkge.training.distribute.cluster import serve_unless_chief

        serve_unless_chief()
    if resumes:
        settings = _merge_stored_settings(run, overrides, dataset is not None)
    elif options.resume and dataset is None:
        raise ParameterError("{} holds no run to resume. Give {dataset} to start one.", run.path)
    elif dataset is None:
        raise ParameterError(
            "{dataset} is required: a catalogue name such as geo, a directory or a file."
        )
    else:
        run.check_no_existing_run()
        settings = warm_start.inherit_settings(overrides)

    config = TrainingConfig.take(settings)
    reading = ReadOptions.take(settings).as_dict() | SplitOptions.take(settings).as_dict()
    reading |= (features := FeatureOptions.take(settings)).as_dict()
    if resumes and dataset is None and (run.path / GRAPH).exists():
        graph = run.graph
    else:
        earlier, reconcile = None, None
        if config.warm_start:
            earlier = Run.open(config.warm_start).graph
            reconcile = functools.partial(
                warm_start.reconcile_graphs, source=earlier, add_facts=config.add_facts
            )
        # A run without features may be from a release that did not find them in its dataset.
        has_none = (
            resumes
            and not Graph.had_features(run.fingerprint)
            and not features.get_declared_kinds()
        )
        defaults = {"entity_features": "none"} if has_none else {}
        source = settings["dataset"] if dataset is None else dataset
        graph = build_graph(source, defaults | reading, earlier, reconcile)
    if resumes:
        if graph.fingerprint() != run.fingerprint:
            raise ParameterError(
                "{dataset} gives other labels, triples, splits or features than {} was started "
                "on. Leave it out to resume, or use {} in a new run.",
                *(run.path, Parameter("warm_start", run.path)),
            )
        source = {x: value for x, value in run.settings.items() if x == "dataset" or x in reading}
    else:
        # This imports TensorFlow, which the checks above do without.
        from tfkge.training.defaults import resolve_config

        config = resolve_config(config, graph, options.strategy != "mirrored")
        # Unless all inputs are files, the run's own copy of the graph is the source.
        is_path = isinstance(dataset, str | os.PathLike) and not features.get_in_memory_sources()
        source = {"dataset": dataset} | reading if is_path else {"dataset": GRAPH}

    teachers = [
        _plan_teacher(path, run, number, graph, options)
        for number, path in enumerate(config.teacher, 1)
    ]
    stored = source | config.as_dict() | options.as_dict()
    stored["teacher"] = tuple(
        f"{teacher.run.path.name}.cfg" if isinstance(teacher, Plan) else _resolve_paths(path)
        for path, teacher in zip(config.teacher, teachers, strict=True)
    )
    stored = {
        name: _resolve_paths(value) if name in _PATH_SETTINGS and value != GRAPH else value
        for name, value in stored.items()
        if name not in _NOT_STORED and value != ()
    }
    suggests_evidence = not (config.evidence or resumes or "evidence" in settings)
    return Plan(run, graph, config, options, stored, resumes, teachers, suggests_evidence)


def make_nested_plan(graph: Graph, options: RunOptions, settings: Mapping[str, Any]) -> Plan:
    """Plans a run that is part of another. It is temporary unless `settings` has a `run_dir`."""
    nested: dict[str, Any] = {"run_dir": None, "resume": "run_dir" in settings}
    nested |= {"test": False, "export": ()}
    if not graph.features:  # or a warm start would add those of its source
        nested["entity_features"] = "none"
    return make_plan(graph, options.as_dict() | nested | dict(settings))


def _plan_teacher(
    name: str, run: Run, number: int, graph: Graph, options: RunOptions
) -> Run | Plan:
    """A flagfile's settings are trained on the student's own graph."""
    directory = run.path / f"teacher-{number}"
    is_recorded = name == f"{directory.name}.cfg" and run.exists()
    path = run.path / name if is_recorded else Path(name).expanduser()
    if not path.is_file() and not Run(directory).exists():
        if run.exists() and not path.exists():
            raise ParameterError("The teacher {} is gone. Give its new path as {teacher}.", path)
        return _validate_teacher(Run.open(path), graph)
    if options.strategy != "mirrored":
        raise ParameterError("Train {} first: in a cluster, {teacher} takes run directories.", name)
    flags = cli.parse([f"--flagfile={path}"], "", Source, *GROUPS) if path.is_file() else {}
    if any(Path(teacher).is_file() for teacher in TrainingConfig.take(flags).teacher):
        raise UserError(f"The teacher {name} has flagfiles as teachers too. Train it first.")
    settings = {key: value for key, value in flags.items() if key in TrainingConfig.field_names()}
    settings |= {"evidence": False, "refit": False, "run_dir": directory}
    return make_nested_plan(graph, options, settings)


def _validate_teacher(teacher: Run, graph: Graph) -> Run:
    if not teacher.is_finished:
        raise UserError(
            f"The teacher {teacher.path} has not finished training. If it was stopped, continue "
            f"it with {teacher.resume_command}."
        )
    for kind in ("entities", "relations"):
        if getattr(teacher.graph, kind).labels != getattr(graph, kind).labels:
            raise ParameterError(
                "The teacher {} has other {}. Give it this {dataset}.", teacher.path, kind
            )
    held_out = np.vstack([graph.valid, graph.test])
    if leaked := np.sum(
        isin_rows(held_out, teacher.graph.train) & ~isin_rows(held_out, graph.train)
    ):
        raise ParameterError(
            "The teacher {} was trained on {:,} facts that this run holds out. Use its splits: {}.",
            *(teacher.path, leaked, Parameter("dataset", teacher.path)),
        )
    return teacher


def _merge_stored_settings(
    run: Run, overrides: Mapping[str, Any], has_dataset: bool
) -> dict[str, Any]:
    """Applies `overrides` to the run's settings, unless one would change what it has learnt."""
    stored, overrides = run.settings, dict(overrides)
    if run.is_finished and not (run.path / CHECKPOINT).exists():
        raise ParameterError(
            "{} has no checkpoint. Use {} in a new run.",
            *(run.path, Parameter("warm_start", run.path)),
        )
    stored_options = TrainingConfig.take(stored).options()
    if TrainingConfig.take(overrides).options().items() <= stored_options.items():
        overrides.pop("model_options", None)
    # With a dataset, the graph's fingerprint checks the options that read and split it.
    reading = () if has_dataset else (SplitOptions, ReadOptions, FeatureOptions)
    for name in FeatureOptions.take(overrides).get_in_memory_sources() if reading else ():
        template = "{} has its features. Leave out {} to resume, or give the {dataset} too."
        raise ParameterError(template, run.path, Parameter(name))
    for group in (TrainingConfig, *reading):
        before, after = group.take(stored), group.take(stored | overrides)
        for name in group.field_names():
            old, new = getattr(before, name), getattr(after, name)
            may_change = name in _MAY_INCREASE and (new > old > 0 or (name, new) == ("patience", 0))
            if name == "teacher":
                may_change = len(old) == len(new) and all(map(_is_same_teacher, old, new))
            if _resolve_paths(old) != _resolve_paths(new) and not may_change:
                unset = Message("no {}", Parameter(name))
                raise ParameterError(
                    "{} conflicts with {}, which was started with {}. {}",
                    *(Parameter(name, new), run.path),
                    unset if old in (None, ()) else Parameter(name, old),
                    "It can only be raised."
                    if name in _MAY_INCREASE
                    else "Leave it out to resume.",
                )
    return stored | overrides


def _is_same_teacher(recorded: str, override: str) -> bool:
    """A run directory may have moved. A flagfile is checked against the run that it started."""
    if not Path(recorded).is_absolute() and Path(override).is_file():
        return True
    has_moved = Path(recorded).is_absolute() and not Path(recorded).exists()
    is_equal = _resolve_paths(recorded) == _resolve_paths(override)
    return is_equal or (has_moved and Path(override).is_dir())


def _resolve_paths(value: Any) -> Any:
    """Makes the paths in a setting absolute, so that the run resumes from any directory."""
    if isinstance(value, tuple):
        return tuple(map(_resolve_paths, value))
    if isinstance(value, str | os.PathLike) and value not in ("none", "catalogue"):
        path = Path(value).expanduser()
        return str(path.resolve() if path.exists() else value)
    return value
