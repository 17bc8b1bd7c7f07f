"""Hyperparameter search with Optuna. It selects on validation and never reads test."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from tfkge.layers.registry import get_scorer_class
from tfkge.training.config import KerasOverrides, RunOptions, TrainingConfig
from tfkge.training.plan import Plan, make_nested_plan, make_plan
from tfkge.utils import files
from tfkge.utils.errors import (
    DivergenceError,
    Parameter,
    ParameterError,
    format_flag,
    import_extra,
    make_unknown_error,
)
from tfkge.utils.settings import Settings, format_flagfile, get_field_type, required, setting

_log = logging.getLogger(__name__)

_DEFAULT_RANGES = {
    "learning_rate": "0.02:0.5",
    "damping": "0.01:10",
    "negative_weight": "0.5:30",
    "temperature": "0.2:1.5",
    "noise": "0:0.2",
}
# A step omits these if they are 0. A negligible weight instead keeps one step for all trials.
_OPTIONAL_TERMS, _NEGLIGIBLE_WEIGHT = {"noise", "dropout", "regularization", "self_negative"}, 1e-20
_FIELDS = {field.name: field for field in dataclasses.fields(TrainingConfig)}
# A trial measures one model's embedding, which most of these do not affect.
_NOT_SEARCHABLE = (
    *("model", "model_options", "teacher", "eval_every"),
    *("evidence", "direct_links", "self_training", "refit"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions(Settings):
    """The search:"""

    study_dir: str = required("Holds the trials and best.cfg. Giving it again resumes the search.")
    trials: int | None = setting(None, "Stop when the study has this many trials.", minimum=1)
    minutes: float | None = setting(None, "Start no trial after this long.", minimum=0)
    search: tuple[str, ...] = setting(
        (),
        "What to vary, as name=low:high or name=a|b|c; a name may be a model's option. The default "
        f"is those of {', '.join(_DEFAULT_RANGES)} that are not given.",
    )


def run_search(dataset: Any, options: SearchOptions, overrides: Mapping[str, Any]) -> Path:
    """Runs trials until the budget is spent, and returns the flagfile of the best one.

    A trial trains the embedding of the flagfile that it would write, and its value is that
    embedding's validation MRR. The first takes `overrides` unchanged, so the best is never worse.
    """
    if options.trials is None and options.minutes is None:
        raise ParameterError("Give the search a budget: {trials}, {minutes} or both.")
    for name in overrides.keys() & {"run_dir", "resume"}:
        raise ParameterError("A search takes no {}: it writes to {study_dir}.", Parameter(name))
    if RunOptions.take(overrides).strategy != "mirrored":
        raise ParameterError("A search runs on one machine. Leave out {strategy}.")
    optuna = import_extra("optuna", "Tuning")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    base = make_plan(dataset, overrides)
    if not len(base.graph.valid) or not base.config.eval_every:
        raise ParameterError("A search needs a validation split, and {eval_every} above 0.")
    ranges = dict(item.partition("=")[::2] for item in options.search) or {
        name: text for name, text in _DEFAULT_RANGES.items() if name not in overrides
    }
    if not ranges:
        raise ParameterError("All the usual settings are given. Say what to vary with {search}.")
    space = {name: _parse_distribution(optuna, name, text, base) for name, text in ranges.items()}
    study = _open_study(optuna, Path(options.study_dir), base, ranges)
    teachers = [str(Path(path).expanduser().resolve()) for path in base.config.teacher]
    base_settings = base.settings | ({"teacher": teachers} if teachers else {})
    best_flagfile = Path(options.study_dir, "best.cfg")

    def run_trial(trial: Any) -> float:
        from tfkge.training.trainer import EMBEDDING_STAGES, train, train_teachers

        values = _suggest_values(trial, space) if "given" not in trial.user_attrs else {}
        trial.set_user_attr("settings", settings := _apply_values(base_settings, values))

        def report_epoch(record: dict[str, Any]) -> None:
            if "valid" in record:
                trial.report(record["valid"]["mrr"], record["epoch"])
                if trial.should_prune():
                    raise optuna.TrialPruned

        config = TrainingConfig.take(settings).as_dict() | {"progress": False}
        for name in space.keys() & _OPTIONAL_TERMS:
            config[name] = config.get(name, getattr(base.config, name)) or _NEGLIGIBLE_WEIGHT
        config["teacher"] = [run.path for run in train_teachers(base)]  # once, for all trials
        plan = make_nested_plan(base.graph, base.options, config)
        run = train(plan, KerasOverrides(on_epoch=report_epoch), EMBEDDING_STAGES)
        return run.metrics["valid"]["mrr"]

    def record_trial(study: Any, trial: Any) -> None:
        outcome = f"valid MRR {trial.value:.4f}" if trial.state.name == "COMPLETE" else "stopped"
        flags = " ".join(format_flag(*item) for item in _round_values(trial.params).items())
        _log.info("Trial %d, %s: %s", trial.number, flags or "as given", outcome)
        if trial.state.name == "COMPLETE" and study.best_trial.number == trial.number:
            header = f"# The best of a search, with a validation MRR of {trial.value:.4f}.\n"
            files.write_text(best_flagfile, header + format_flagfile(trial.user_attrs["settings"]))

    finished = [trial for trial in study.trials if trial.state.name in ("COMPLETE", "PRUNED")]
    if not finished:
        study.enqueue_trial({}, {"given": True})
    remaining = options.trials and max(0, options.trials - len(finished))
    timeout = options.minutes and 60 * options.minutes
    study.optimize(run_trial, remaining, timeout, catch=[DivergenceError], callbacks=[record_trial])
    if not best_flagfile.exists():
        raise ParameterError("No trial finished. Give it more time, or a lower {learning_rate}.")
    return best_flagfile


def _open_study(optuna: Any, directory: Path, base: Plan, ranges: Mapping[str, str]) -> Any:
    directory.mkdir(parents=True, exist_ok=True)
    # Optuna's own locks are a symbolic link, which Windows lets few users create, or a file that
    # outlives a killed process.
    lock = filelock.FileLock(directory / ".lock")
    journal = optuna.storages.journal.JournalFileBackend(str(directory / "trials.log"), lock)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=base.config.epochs // 4)
    study = optuna.create_study(
        study_name="tfkge",
        storage=optuna.storages.JournalStorage(journal),
        direction="maximize",
        pruner=pruner,
        load_if_exists=True,
    )
    # Seeded by the trial count, or a resumed search would repeat its first trials.
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=len(study.trials))
    identity = [base.graph.fingerprint(), format_flagfile(base.config.as_dict()), dict(ranges)]
    # Trials that did not self-train do not compare with those that do.
    identity += ["self-trained"] if base.config.self_training else []
    if study.user_attrs.get("subject", identity) != identity:
        raise ParameterError(
            "{} searches other data, settings or ranges. Choose a new {study_dir}.", directory
        )
    study.set_user_attr("subject", identity)
    return study


def _parse_distribution(optuna: Any, name: str, text: str, base: Plan) -> Any:
    """Parses `low:high`, which is logarithmic if `low` is positive, or `a|b|c`."""
    layer, distributions = get_scorer_class(base.config.model), optuna.distributions
    if name not in _FIELDS and name not in layer.options:
        raise make_unknown_error(Parameter("search"), name, [*_FIELDS, *layer.options])
    if name in _NOT_SEARCHABLE:
        raise ParameterError("{search} cannot vary {}. Use `python -m tfkge.compare`.", name)
    kind = type(getattr(layer, name)) if name in layer.options else get_field_type(_FIELDS[name])
    is_range = ":" in text and kind in (int, float)
    parse = {"true": True, "false": False}.__getitem__ if kind is bool else kind
    try:
        values = [*map(parse, text.split(":" if is_range else "|"))]
        distribution = distributions.CategoricalDistribution(values)
        if is_range:
            low, high = values
            create = (
                distributions.IntDistribution if kind is int else distributions.FloatDistribution
            )
            distribution = create(low, high, log=low > 0)
    except (ValueError, KeyError):
        raise ParameterError(
            "{search} takes {}=low:high or {}=a|b|c, not {!r}.", name, name, text
        ) from None
    if is_range and name == "dim":
        raise ParameterError("Most models need an even {dim}, so list its values: dim=16|32|64.")
    for value in values:  # fails now if training would
        TrainingConfig.take(_apply_values(base.settings, {name: value}))
    return distribution


def _suggest_values(trial: Any, space: Mapping[str, Any]) -> dict[str, Any]:
    for name, distribution in space.items():
        if hasattr(distribution, "choices"):
            trial.suggest_categorical(name, distribution.choices)
        else:
            suggest = (
                trial.suggest_int if isinstance(distribution.low, int) else trial.suggest_float
            )
            suggest(name, distribution.low, distribution.high, log=distribution.log)
    return _round_values(trial.params)


def _round_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: float(f"{v:.2g}") if isinstance(v, float) else v for k, v in values.items()}


def _apply_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Applies a trial's values, of which a model's own go into `model_options`."""
    merged, options = dict(settings), TrainingConfig.take(settings).options()
    for name, value in values.items():
        (options if name in get_scorer_class(settings["model"]).options else merged)[name] = value
    packed = TrainingConfig.take({"model_options": options}).model_options
    return merged | ({"model_options": packed} if packed else {})
