"""Shared by the benchmark scripts: timed subprocesses, and the generated tables of the docs."""

import dataclasses
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

import tfkge

ROOT = Path(__file__).resolve().parent.parent
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#777777")
GRAPH_TITLES = {"wn18rr": "WN18RR", "fb15k237": "FB15k-237", "codex_s": "CoDEx-S", "geo": "geo"}


@dataclasses.dataclass(frozen=True)
class ProcessResult:
    stdout: str
    seconds: float
    peak_gb: float


def run_process(*arguments: object, env: Mapping[str, str] | None = None) -> ProcessResult:
    """Runs a program, and measures its wall-clock time and peak resident memory."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, arguments)], stdout=stdout, stderr=stderr, env=os.environ | dict(env or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise RuntimeError(f"{arguments} failed:\n{stderr.read()[-3000:]}")
        return ProcessResult(stdout.read(), seconds, usage.ru_maxrss * 1024 / 1e9)


def run_tfkge(command: str, *flags: object) -> ProcessResult:
    return run_process(sys.executable, "-m", f"tfkge.{command}", *flags)


def decode_triples(triples: np.ndarray, graph: tfkge.Graph) -> list[list[str]]:
    """Maps `[n, 3]` ids of `graph` to labels."""
    entities, relations = graph.entities.labels, graph.relations.labels
    return [[entities[h], relations[r], entities[t]] for h, r, t in triples.tolist()]


def encode_triples(table: tfkge.Table, graph: tfkge.Graph) -> np.ndarray:
    """Maps the head, relation and tail columns of `table` to `[n, 3]` ids of `graph`."""
    vocabularies = {"head": graph.entities, "relation": graph.relations, "tail": graph.entities}
    return np.column_stack([vocabularies[name].ids(table[name]) for name in vocabularies])


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Formats a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish_table(page: str, marker: str, text: str) -> None:
    """Prints `text`, and writes it between `<!-- marker -->` and `<!-- end -->` in docs/`page`."""
    print(f"\n{marker}\n{text}", flush=True)
    path = ROOT / "docs" / page
    pattern = re.compile(rf"(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)", re.S)
    content, match_count = pattern.subn(lambda _: text + "\n", path.read_text("utf-8"), count=1)
    if not match_count:
        raise ValueError(f"{path} has no <!-- {marker} --> marker.")
    path.write_text(content, "utf-8")


def save_figure(figure: object, file_name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "images" / file_name, dpi=110, bbox_inches="tight")
