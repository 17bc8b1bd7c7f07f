"""Converts what earlier releases stored, in runs and in exports, to the current format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkge.data import Graph
from tfkge.storage import arrays
from tfkge.utils.errors import UserError

FORMAT_VERSION = 4  # of runs and of exports

# The options that format version 1 implied, where new runs have other defaults.
_VERSION_1_OPTIONS: dict[str, dict[str, Any]] = {
    "rotl": {"vector_alpha": True},
    "rot2l": {"vector_alpha": True, "gamma": 0.3},
}
_CONVERTIBLE_MODELS = ("hole", "spectral_hole", "complex")


def validate_format_version(version: int, path: object) -> None:
    """Raises if the run or export at `path` has a newer format than this release reads."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this tfkge reads up to {FORMAT_VERSION}. "
            "Upgrade to open it."
        )


def migrate_settings(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Adds the settings that did not exist yet, with the values that the run was trained with."""
    settings = dict(stored)
    if "split_seed" in settings:  # a graph from memory has no recorded split options
        settings.setdefault("split_by", "triple")
    if version > 1:
        return settings
    options = list(settings.get("model_options", ()))
    names = {pair.partition("=")[0].strip() for pair in options}
    implied = _VERSION_1_OPTIONS.get(settings.get("model", ""), {})
    options += [f"{name}={value}".lower() for name, value in implied.items() if name not in names]
    settings |= {"refit": False, "workers": 1}
    return settings | ({"model_options": options} if options else {})


def infer_required_files(
    directory: Path, version: int, settings: Mapping[str, Any], metrics: Mapping[str, Any]
) -> list[str]:
    """Infers which files a run was finished with, for a manifest that does not list them.

    It lists only those that the run certainly had, so that a complete run always opens.
    """
    present = {path.name for path in directory.iterdir()}
    # Teachers, compared models and sharded models are finished with the embedding alone.
    markers = {"program.zip", "evidence.npz", "calibration.json"}
    is_fitted = bool(present & markers) or "valid" in metrics.get("embedding", ())
    # A converted run has its source's settings, but no checkpoint and only some of its files.
    was_trained = "checkpoint.npz" in present or settings.get("model") not in _CONVERTIBLE_MODELS

    def had_calibration() -> bool:
        if version == 1:  # its calibration could fail, but its report quotes one that did not
            report = (directory / "report.html").read_bytes() if "report.html" in present else b""
            return b"Probabilities are fitted on" in report
        if "valid" in metrics:
            was_calibrated = is_fitted and (was_trained or settings.get("evidence", False))
            return was_calibrated and _has_false_triples(directory / "graph.zip")
        # Without a validation split, it took the calibration of a pilot or of a warm start.
        return (directory / "pilot/calibration.json").exists() or (
            "evidence.npz" in present
            and bool(arrays.read(directory / "evidence.npz", ["judge_last_bias"]))
        )

    is_required = {
        "graph.zip": True,
        "weights.npz": True,
        "refit_weights.npz": settings.get("refit"),
        "evidence.npz": is_fitted and settings.get("evidence"),
        "calibration.json": "calibration.json" in present or had_calibration(),
        "lessons.npz": was_trained and settings.get("self_training"),
        "history.jsonl": "checkpoint.npz" in present,
    }
    return [name for name in is_required if is_required[name]]


def _has_false_triples(graph_file: Path) -> bool:
    """Tests whether calibration had negative examples, which a nearly complete graph may lack."""
    graph = Graph.load(graph_file)
    fact_counts = np.bincount(graph.all_triples()[:, 1])[graph.valid[:, 1]]
    return bool(np.any(2 * fact_counts < len(graph.entities) ** 2))


def migrate_architecture(architecture: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns the arguments of `LinkModel` for a run that was started in format `version`."""
    if version > 1:
        return dict(architecture)
    name = architecture["model"]
    options = _VERSION_1_OPTIONS.get(name, {}) | architecture["options"]
    return {**architecture, "model": "affe@1" if name == "affe" else name, "options": options}


def migrate_calibration(calibration: dict[str, Any]) -> dict[str, Any]:
    """Converts version 1's Platt scaling, which read one score and ignored known facts."""
    if "missing" in calibration:
        return calibration
    slopes = [[slope, 0] for slope in calibration["slope"]]
    scaling = {"slopes": slopes, "intercepts": calibration["intercept"]}
    scaling["assumption"] = calibration.get("assumption")
    return {"missing": scaling, "in_graph": scaling, "known_is_certain": False}


def migrate_export_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys that version 1 lacks, which had no refit and no re-ranking."""
    return {"learnt": ["train"], "reranks": False, **description}
