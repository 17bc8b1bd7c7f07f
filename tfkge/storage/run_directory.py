"""A run directory. Opening one does not import TensorFlow."""

import contextlib
import copy
import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfkge.data import Graph
from tfkge.storage import arrays, migrations
from tfkge.utils import files
from tfkge.utils.errors import ParameterError, UserError
from tfkge.utils.settings import format_flagfile

if TYPE_CHECKING:
    from tfkge.models.link_model import LinkModel

MANIFEST = "run.json"
FLAGS = "flags.cfg"
GRAPH = "graph.zip"
WEIGHTS = "weights.npz"
CHECKPOINT = "checkpoint.npz"
HISTORY = "history.jsonl"
REFIT_WEIGHTS = "refit_weights.npz"
SELF_TRAINING_STATE = "lessons.npz"
KERAS_OBJECTS = "keras.json"
ENCODER = "encoder.npz"
FEATURE_INDEX = "feature_index.npz"
FEATURE_ENCODER, REFIT_FEATURE_ENCODER = "feature_encoder.npz", "refit_feature_encoder.npz"
EVIDENCE = "evidence.npz"
CALIBRATION = "calibration.json"
PROGRAM = "program.zip"
RELIABILITY, RELIABILITY_SAMPLE = "reliability.json", "reliability.tsv"
METRICS = "metrics.json"  # marks the run as finished
REPORT = "report.html"
_LOCK = ".lock"
# These are written one after another, and are consistent only once the run is finished.
_FITTED_FILES = (PROGRAM, CALIBRATION, EVIDENCE)
_DERIVED_FILES = (METRICS, REPORT, RELIABILITY, RELIABILITY_SAMPLE, *_FITTED_FILES, REFIT_WEIGHTS)
FEATURE_FILES = (FEATURE_INDEX, FEATURE_ENCODER, REFIT_FEATURE_ENCODER)
# Answers depend on these.
_MODEL_FILES = (GRAPH, WEIGHTS, REFIT_WEIGHTS, EVIDENCE, CALIBRATION, *FEATURE_FILES)
_TRAINING_FILES = (SELF_TRAINING_STATE, KERAS_OBJECTS, ENCODER)  # further training depends on these
_RECORD_FILES = (MANIFEST, FLAGS, CHECKPOINT, HISTORY)
RUN_FILES = (*_RECORD_FILES, GRAPH, WEIGHTS, *FEATURE_FILES, *_TRAINING_FILES, *_DERIVED_FILES)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `run.json`.

    Attributes:
        started_as_version: the format in which the run was started, whose models it keeps.
        graph: the fingerprint of its graph.
        finished_with: the files that a finished run must have. Release 0.4.0 did not record them.
    """

    format_version: int
    started_as_version: int
    graph: str
    settings: dict[str, Any]
    finished_with: list[str]


class Run:
    """The directory of one training run.

    Args:
        path: the directory. With None it is temporary, and is deleted with this object.
    """

    def __init__(self, path: str | os.PathLike | None = None) -> None:
        if path is None:
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="tfkge-")
            path = self._temporary_directory.name
        self.path = Path(path).expanduser()
        self._snapshots: dict[str, files.FileSnapshot] | None = None
        self._required_files: list[str] | None = None  # fixed in a snapshot
        self._is_writer = False

    @classmethod
    def open(cls, path: str | os.PathLike) -> Self:
        """Opens an existing run, and validates its format version and its files."""
        run = cls(path)
        if run.has_lost_manifest():
            raise UserError(f"{run.path / MANIFEST} is missing. Restore it from a copy.")
        if not run.exists():
            raise UserError(f"{path} is not a run directory: it has no {MANIFEST}.")
        run._validate_files(*_MODEL_FILES)
        return run

    def take_snapshot(self) -> Self:
        """Returns a `Run` that keeps reading the files as they are now, whatever replaces them."""
        if self._snapshots is not None:
            return self
        snapshot = copy.copy(self)
        snapshot.path = path = self.path.absolute()
        # Training deletes the metrics before it changes any file that belongs with them.
        markers, versions = (path / MANIFEST, path / METRICS), None
        while versions != (versions := [*map(files.get_file_version, markers)]):
            snapshot._snapshots = {}
            for file in (*(path / name for name in RUN_FILES), *path.glob("teacher-*.cfg")):
                with contextlib.suppress(FileNotFoundError):
                    snapshot._snapshots[file.name] = files.FileSnapshot(file)
        snapshot._required_files = snapshot._list_required_files()
        snapshot._validate_files(*_MODEL_FILES)
        return snapshot

    def exists(self) -> bool:
        return self._find_file(MANIFEST) is not None

    def has_lost_manifest(self) -> bool:
        return not self.exists() and any(map(self._find_file, (GRAPH, WEIGHTS)))

    def has_file(self, name: str) -> bool:
        """Tests whether the run has a file. Raises if it was finished with one that is missing."""
        if self._find_file(name):
            return True
        if name in self._list_required_files():
            raise UserError(
                f"{self.path / name} is missing, but the run was finished with it. Restore it "
                "from a copy."
            )
        return False

    def get_file(self, name: str) -> files.ReadableFile:
        """Returns one of the run's files for reading. Raises if the run has none of that name."""
        if self.has_file(name) and (file := self._find_file(name)):
            return file
        raise UserError(
            f"{self.path} has no {name}. If its training was interrupted, continue it with "
            f"{self.resume_command}."
        )

    @property
    def is_finished(self) -> bool:
        return self._find_file(METRICS) is not None

    @property
    def is_refit(self) -> bool:
        """Whether it ended by training on the held-out facts too."""
        return self.has_file(REFIT_WEIGHTS)

    @property
    def is_from_version_1(self) -> bool:
        """Whether it was started in that format, whose models it then keeps."""
        return self.exists() and self._read_manifest().started_as_version == 1

    @property
    def resume_command(self) -> str:
        return f"`python -m tfkge.train --run_dir={self.path} --resume`"

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved settings, by flag name."""
        return self._read_manifest().settings

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the graph that the run was started on."""
        return self._read_manifest().graph

    @property
    def history(self) -> list[dict[str, Any]]:
        """A record for each epoch."""
        if not self.has_file(HISTORY):
            return []
        with self._parse_file(HISTORY) as content:
            return [json.loads(line) for line in content.splitlines()]

    @property
    def metrics(self) -> dict[str, Any]:
        """`{"valid": {...}, "test": {...}}`; empty until the run is finished."""
        return self.read_json(METRICS) or {}

    @cached_property
    def graph(self) -> Graph:
        """The vocabularies and the splits."""
        graph = Graph.load(self.get_file(GRAPH))
        self._validate_fingerprint(graph.fingerprint(), GRAPH)
        return graph

    @property
    def calibration(self) -> dict[str, Any] | None:
        if not self.has_file(CALIBRATION):
            return None
        with self._parse_file(CALIBRATION) as content:
            return migrations.migrate_calibration(json.loads(content))

    def get_weights_name(self, held_out: bool = False) -> str:
        """Returns the file of the final weights, or with `held_out` of those before any refit."""
        return REFIT_WEIGHTS if self.is_refit and not held_out else WEIGHTS

    def build_model(self, held_out: bool = False) -> "LinkModel":
        """Builds a new Keras model from the stored weights; with `held_out`, before any refit."""
        from tfkge.models.link_model import LinkModel

        model = LinkModel(**self.architecture())
        self.load_weights(model, self.get_weights_name(held_out))
        return model

    def relation_table(self, held_out: bool = False) -> np.ndarray:
        """Reads the `[2 * num_relations, width]` weights of the relations and their reciprocals."""
        self.read_weights_metadata(name := self.get_weights_name(held_out))
        return arrays.read(self.get_file(name), ["relations"])["relations"]

    def architecture(self, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns the stored arguments of `LinkModel`, or `overrides`, migrated for this run."""
        architecture = overrides or self.read_weights_metadata()["architecture"]
        return migrations.migrate_architecture(architecture, 1 if self.is_from_version_1 else 2)

    def warn_if_unfinished(self) -> None:
        if not self.is_finished:
            self.read_weights_metadata()
            _log.warning(
                f"{self.path} has not finished training, so these are its weights so far. If it "
                f"was stopped, continue it with {self.resume_command}."
            )

    def read_json(self, name: str) -> Any:
        """Parses one of the directory's JSON files. Returns None if there is none."""
        if not self.has_file(name):
            return None
        with self._parse_file(name) as content:
            return json.loads(content)

    def copy_to(self, path: str | os.PathLike) -> "Run":
        """Copies the run to a new directory, atomically.

        Exports, logs and nested runs are included only while the directory still holds this run.
        """
        snapshots = self.take_snapshot()._snapshots or {}
        sources: dict[str, files.ReadableFile] = dict(snapshots)
        (target := Run(path)).check_directory_empty()
        mode = 0o700  # a private run stays private
        if all(file.is_current for file in snapshots.values()):
            mode |= self.path.stat().st_mode
            for file in self.path.rglob("*"):
                name = file.relative_to(self.path).as_posix()
                if file.is_file() and name not in RUN_FILES and not files.is_partial(name):
                    sources.setdefault(name, file)
        with files.write_atomically(target.path) as temporary:
            temporary.mkdir(mode)
            for name, source in sources.items():
                files.copy_file(source, temporary / name)
        return target

    def copy_files(self, target: "Run", *names: str) -> None:
        """Copies those of `names` that the run has."""
        for name in filter(self.has_file, names):
            with files.write_atomically(target.path / name) as temporary:
                files.copy_file(self.get_file(name), temporary)

    def check_directory_empty(self) -> None:
        if self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise UserError(f"{self.path} is not empty. Choose a new directory.")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the directory for writing. The system releases the lock if the process dies."""
        import filelock  # prediction does not need it

        try:
            with files.translate_write_errors(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is writing {self.path}. Let it end first.") from None
        with lock:
            files.remove_partial_files(self.path)
            yield

    def check_no_existing_run(self) -> None:
        if self.exists():
            raise ParameterError(
                "{} already holds a run. Choose another {run_dir}, or add {resume=true}.", self.path
            )
        for name in RUN_FILES:
            if (self.path / name).exists():
                raise ParameterError(
                    "{} already holds a {}. Choose another {run_dir}.", self.path, name
                )

    def record(self, settings: Mapping[str, Any], graph: Graph) -> None:
        """Writes the settings and the graph. The manifest is first, so that the run can resume."""
        version = migrations.FORMAT_VERSION
        started_as_version = self._read_manifest().started_as_version if self.exists() else version
        if finished_with := self._list_required_files():
            self._validate_files(*_MODEL_FILES, *_TRAINING_FILES)
        self._write_manifest(
            Manifest(version, started_as_version, graph.fingerprint(), {**settings}, finished_with)
        )
        files.write_text(self.path / FLAGS, format_flagfile(settings))
        if not (self.path / GRAPH).exists():
            graph.save(self.path / GRAPH)
        self.graph, self._is_writer = graph, True

    def finish(self, metrics: Mapping[str, Any]) -> None:
        """Records which files the run has, then writes `metrics`, which marks it as finished."""
        candidates = (*_MODEL_FILES, *_TRAINING_FILES, HISTORY)
        names = [name for name in candidates if (self.path / name).exists()]
        self._write_manifest(dataclasses.replace(self._read_manifest(), finished_with=names))
        files.write_json(self.path / METRICS, metrics)

    def save_history(self, history: list[dict[str, Any]]) -> None:
        files.write_text(self.path / HISTORY, "".join(json.dumps(line) + "\n" for line in history))

    def save_weights(self, model: "LinkModel", name: str = WEIGHTS) -> None:
        """Writes the weights. New `WEIGHTS` delete every file that was derived from the old."""

        def remove_derived_files() -> None:
            for derived in _DERIVED_FILES:
                (self.path / derived).unlink(missing_ok=True)

        metadata: dict = {"architecture": model.architecture, "layout": _describe_layout(model)}
        metadata |= {"broadcasts": model.scorer.broadcasts, "graph": self.fingerprint}
        metadata |= {"linear": getattr(model.scorer.similarity, "is_linear", False)}
        before_replace = remove_derived_files if name == WEIGHTS else None
        arrays.write(self.path / name, model.tables, metadata, before_replace)

    def load_weights(self, model: "LinkModel", name: str = WEIGHTS) -> None:
        self.validate_layout(model, name)
        arrays.read_into(self.get_file(name), model.tables)

    def validate_layout(self, model: "LinkModel", name: str = WEIGHTS) -> None:
        """Raises if the scoring layer of `model` declares other weights than the file holds."""
        if self.read_weights_metadata(name)["layout"] != _describe_layout(model):
            raise UserError(f"The model declares other weights than {self.path} was trained with.")

    def read_weights_metadata(self, name: str = WEIGHTS) -> dict[str, Any]:
        """Reads the metadata of a weights file, and validates that it belongs to this run."""
        metadata = arrays.read_metadata(self.get_file(name))
        self._validate_fingerprint(metadata["graph"], name)
        return metadata

    def _find_file(self, name: str) -> files.ReadableFile | None:
        if name in _FITTED_FILES and not (self._is_writer or self.is_finished):
            return None
        if self._snapshots is not None:
            return self._snapshots.get(name)
        return self.path / name if (self.path / name).exists() else None

    def _validate_files(self, *names: str) -> None:
        """Raises if the manifest is invalid, or if a finished run has lost one of `names`."""
        self._read_manifest()
        for name in names:
            self.has_file(name)

    def _list_required_files(self) -> list[str]:
        """Lists the files that the run was finished with, or none if it is unfinished."""
        if self._required_files is not None:
            return self._required_files
        if not (self.is_finished and self.exists()):
            return []
        manifest = self._read_manifest()
        return manifest.finished_with or migrations.infer_required_files(
            self.path, manifest.format_version, manifest.settings, self.metrics
        )

    def _validate_fingerprint(self, fingerprint: str, name: str) -> None:
        if fingerprint != self.fingerprint:
            raise UserError(f"{self.path / name} belongs to another run. Restore it from a copy.")

    def _read_manifest(self) -> Manifest:
        with self._parse_file(MANIFEST) as content:
            stored = json.loads(content)
            migrations.validate_format_version(version := stored["format_version"], self.path)
            return Manifest(
                version,
                stored.get("started_as_version", version),
                stored["graph"],
                migrations.migrate_settings(stored["settings"], version),
                stored.get("finished_with", []),
            )

    def _write_manifest(self, manifest: Manifest) -> None:
        files.write_json(self.path / MANIFEST, vars(manifest))

    @contextlib.contextmanager
    def _parse_file(self, name: str) -> Iterator[bytes]:
        with arrays.report_corruption(file := self.get_file(name)), file.open("rb") as content:
            yield content.read()


def _describe_layout(model: "LinkModel") -> list[list]:
    return [[name, *weight.axes] for name, weight in model.scorer.declare_weights().items()]
