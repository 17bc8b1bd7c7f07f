"""Trains the default model and each best.cfg, and fills the accuracy table of docs/evidence.md.

python benchmarks/evidence.py RUNS wn18rr:default:0 wn18rr:best:0 fb15k237:unlinked:0 ...

Each argument is graph:config:seed. Finished runs are kept in the directory RUNS, where answers.py
and new_entities.py read them. The table covers every run in RUNS.
"""

import sys
from pathlib import Path

import numpy as np
from common import GRAPH_TITLES, ROOT, format_table, publish_table, run_tfkge

import tfkge

CONFIGS = {
    "default": ("No flags", "--dataset={graph}"),
    "best": ("`best.cfg`", f"--flagfile={ROOT}/datasets/{{graph}}/best.cfg"),
    "unlinked": ("`--nodirect_links`", "--dataset={graph}", "--nodirect_links"),
}


def train_run(runs_directory: Path, graph: str, config: str, seed: str) -> None:
    run_directory = runs_directory / f"{graph}-{config}-{seed}"
    if not (run_directory / "metrics.json").exists():
        flags = [flag.format(graph=graph) for flag in CONFIGS[config][1:]]
        result = run_tfkge(
            "train", *flags, f"--seed={seed}", f"--run_dir={run_directory}", "--resume"
        )
        print(run_directory.name, f"{result.seconds:.0f} s", result.stdout, flush=True)


def collect_rows(runs_directory: Path) -> list[list[object]]:
    """Averages the test metrics of each graph and config over its seeds."""
    rows = []
    for graph, graph_title in GRAPH_TITLES.items():
        for config, (config_title, *_) in CONFIGS.items():
            paths = sorted(runs_directory.glob(f"{graph}-{config}-*/metrics.json"))
            if metrics := [tfkge.load(path.parent).metrics for path in paths]:
                embedding_mrr = np.mean([x["embedding"]["test"]["mrr"] for x in metrics])
                reranked = [
                    [x["test"][key] for x in metrics] for key in ("mrr", "hits@1", "hits@10")
                ]
                cells = [f"{x:.3f}" for x in (embedding_mrr, *np.mean(reranked, axis=1))]
                rows.append([graph_title, config_title, len(metrics), *cells])
    return rows


if __name__ == "__main__":
    for job in sys.argv[2:]:
        train_run(Path(sys.argv[1]), *job.split(":"))
    header = ["Graph", "Setting", "Seeds", "MRR, embedding alone", "MRR", "Hits@1", "Hits@10"]
    publish_table("evidence.md", "accuracy", format_table(header, collect_rows(Path(sys.argv[1]))))
