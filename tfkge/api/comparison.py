"""`compare_models`: several models and seeds in, one table out."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tfkge.storage import Run
from tfkge.utils.tables import Table
from tfkge.workflows.comparison import ComparisonOptions, Model, get_cpu_seconds, run_comparison

_METRICS = ("mrr", "hits@1", "hits@3", "hits@10")
_SAMPLE_SIZES = ("sampled_candidates", "sampled_triples")
_TITLES = {
    "embedding_mrr": "Embedding's MRR",
    "unleaked_mrr": "Unleaked MRR",
    "cpu_seconds": "CPU seconds",
}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # at the start of a row, these two would be arguments of the \\ before them
        "*": "{*}",
        "±": r"$\pm$",
        "\n": " ",
        "\r": " ",
    }
)


class Comparison(Table):
    """A `Table` with a row for each model. It prints as mean ± standard deviation.

    The columns are `model`, `seeds`, the means `mrr`, `hits@1`, `hits@3` and `hits@10`, each with
    its sample deviation such as `mrr_std`, `parameters`, `seconds` and `cpu_seconds`. Where a
    model has evidence, `embedding_mrr` is its MRR without. If the split has `leaked_triples`,
    `unleaked_mrr` is the MRR of the others. If any run's metrics are sampled,
    `sampled_candidates` or `sampled_triples` has each row's sample size, and None for an exact row.

    Args:
        runs: the finished runs of each model, by its name. They stay available as `runs`.
        split: the one whose metrics are shown.
    """

    def __init__(self, runs: Mapping[str, Sequence[Run]], split: str) -> None:
        self.runs, self.split = runs, split
        has_evidence = any("embedding" in seeds[0].metrics for seeds in runs.values())
        table = Table.from_rows(
            {"model": name} | _summarize_runs(seeds, split, has_evidence)
            for name, seeds in runs.items()
        )
        super().__init__({column: table[column] for column in table.columns})

    def to_latex(self) -> str:
        """Formats the table for a paper. It needs no LaTeX package.

        Returns:
            A `tabular` environment, with all text escaped.
        """
        table = self._format_cells()
        header, *rows = (
            " & ".join(str(cell).translate(_LATEX_ESCAPES) for cell in cells) + r" \\"
            for cells in [table.columns, *(row.values() for row in table)]
        )
        begin = rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])

    def __str__(self) -> str:
        return str(self._format_cells())

    def _preview(self) -> tuple[Table, str]:
        return self._format_cells(), ""

    def _format_cells(self) -> Table:
        def format_cell(row: Mapping[str, Any], column: str) -> Any:
            if row[column] is None:
                return "all" if column in _SAMPLE_SIZES else ""
            if f"{column}_std" not in row:
                return round(row[column]) if isinstance(row[column], float) else row[column]
            deviation = row[f"{column}_std"]
            return f"{row[column]:.3f}" + ("" if deviation is None else f" ± {deviation:.3f}")

        titles = _TITLES | {"mrr": f"{self.split.capitalize()} MRR"}
        return Table(
            {
                titles.get(column, column.replace("_", " ").capitalize()): [
                    format_cell(row, column) for row in self
                ]
                for column in self.columns
                if not column.endswith("_std")
            }
        )


def compare_models(
    models: str | Sequence[Model] | Mapping[str, Model],
    dataset: Any = None,
    *,
    seeds: int = ComparisonOptions.seeds,
    split: str = ComparisonOptions.split,
    **settings: Any,
) -> Comparison:
    """Trains each model with several seeds on one graph, and summarizes accuracy, size and time.

    Args:
        models: model names and paths of flagfiles. A dictionary names its rows, and may also give
            a row as a dictionary of settings, with a `flagfile` among them.
        dataset: anything that `load_graph` reads. Flagfiles may name it instead.
        seeds: runs of each model. Their seeds count up from `seed`.
        split: "test", or "valid", which leaves test unread.
        **settings: those of `fit`, for all models; they override a flagfile's. `run_dir` keeps
            the runs, and the same call then trains only those that are not finished.

    Returns:
        The table, which also has `to_latex()`.

    Example:
        >>> table = tfkge.compare_models(["rote"], "geo", seeds=1, epochs=1, progress=False)
        >>> table["model"], table["seeds"]
        (['rote'], [1])
    """
    options = ComparisonOptions(seeds=seeds, split=split)
    models = models.split(",") if isinstance(models, str) else models
    return Comparison(
        run_comparison(models, options, settings | {"dataset": dataset}), options.split
    )


def _summarize_runs(runs: Sequence[Run], split: str, has_evidence: bool) -> dict[str, Any]:
    metrics = [run.metrics[split] for run in runs]
    values = {name: [x[name] for x in metrics] for name in _METRICS}
    if has_evidence:
        values["embedding_mrr"] = [
            run.metrics.get("embedding", run.metrics)[split]["mrr"] for run in runs
        ]
    if all("unleaked_mrr" in x for x in metrics):
        values["unleaked_mrr"] = [x["unleaked_mrr"] for x in metrics]
    row: dict[str, Any] = {"seeds": len(runs)}
    for name, by_seed in values.items():
        row[name] = statistics.fmean(by_seed)
        row[f"{name}_std"] = statistics.stdev(by_seed) if len(runs) > 1 else None
    for name in ("leaked_triples", *_SAMPLE_SIZES):
        if count := max(x.get(name, 0) for x in metrics):
            row[name] = count
    seconds = (sum(line["train_seconds"] for line in run.history) for run in runs)
    return row | {
        "parameters": runs[0].build_model(held_out=True).count_params(),
        "seconds": statistics.fmean(seconds),
        "cpu_seconds": statistics.fmean(map(get_cpu_seconds, runs)),
    }
