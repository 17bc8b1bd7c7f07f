"""Trains a link predictor, measures it, and can export it.

python -m tfkge.train --dataset=geo --run_dir=runs/geo --export=tflite
python -m tfkge.train --flagfile=datasets/wn18rr/rot2l.cfg
python -m tfkge.train --run_dir=runs/geo --resume
"""

import itertools
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfkge import cli
from tfkge.evaluation.results import format_metrics_table
from tfkge.storage import Run
from tfkge.storage.run_directory import REPORT
from tfkge.training import plan
from tfkge.training.config import Source

_log = logging.getLogger("tfkge")


GROUPS = (Source, *plan.GROUPS)


def main(argv: Sequence[str]) -> None:
    flags = cli.parse(argv, __doc__, *GROUPS)
    if "dataset" in flags and "run_dir" not in flags and not flags.get("resume"):
        flags["run_dir"] = _choose_run_dir(flags)
    resolved = plan.make_plan(flags.pop("dataset", None), flags)

    from tfkge.training.trainer import train

    if train(resolved) is resolved.run:  # otherwise this process is not its cluster's chief
        _print_results(resolved.run)


def _print_results(run: Run) -> None:
    if run.metrics:
        print(format_metrics_table(run.metrics).rounded(), flush=True)
    graph = run.graph
    head, relation, _ = (graph.valid if len(graph.valid) else graph.train)[0]
    flags = {
        "model_path": run.path,
        "head": graph.entities.labels[head],
        "relation": graph.relations.labels[relation],
    }
    query = " ".join(f"--{name}={shlex.quote(str(value))}" for name, value in flags.items())
    explain = " --explain" if run.settings.get("evidence") else ""
    _log.info(f"The run is in {run.path}; see {run.path / REPORT}. Now try:")
    _log.info(f"  python -m tfkge.predict {query} --include_known{explain}")


def _choose_run_dir(flags: Mapping[str, Any]) -> str:
    parts = [Path(flags["dataset"]).name.partition(".")[0], *flags.get("model", "").split()]
    paths = (Path("runs", f"{'-'.join(parts).lower()}-{number}") for number in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))


if __name__ == "__main__":
    cli.run(main)
