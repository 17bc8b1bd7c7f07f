"""The report's opening sentences: accuracy against the baselines, leaks, and calibration."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from tfkge.evaluation.results import Evaluation

_Z = NormalDist().inv_cdf(0.975)
_SPLIT_NAMES = {"valid": "validation", "test": "test"}
_BASELINE_NAMES = {"popularity": "popularity", "neighborhood": "common neighbours"}


class ReliabilityBin(NamedTuple):
    """The sampled suggestions with a probability from `low` to `high`."""

    low: float
    high: float
    size: int
    true_count: int
    expected: float  # the fraction of true ones that their probabilities predict

    @property
    def label(self) -> str:
        return f"{100 * self.low:.0f}–{self.high:.0%}"

    @property
    def observed(self) -> float:
        """The fraction that is true."""
        return self.true_count / self.size

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of `observed`."""
        centre = self.true_count + _Z**2 / 2
        radius = _Z * (self.true_count * (1 - self.observed) + _Z**2 / 4) ** 0.5
        low, high = np.clip(
            np.array([centre - radius, centre + radius]) / (self.size + _Z**2), 0, 1
        )
        return float(low), float(high)

    @property
    def holds(self) -> bool:
        """Whether `expected` lies in `interval`."""
        return self.interval[0] <= self.expected <= self.interval[1]


def read_reliability_bins(rows: Iterable[Mapping[str, Any]]) -> list[ReliabilityBin]:
    """Converts the `rows` that `count_reliability` returned."""
    return [
        ReliabilityBin(row["low"], row["high"], row["count"], row["true_count"], row["stated"])
        for row in rows
    ]


def describe_accuracy(metrics: Mapping[str, Any], validation: Evaluation | None) -> str:
    """States the MRR, and compares it with each baseline's by a paired test at 95%."""
    if not (split := next((name for name in _SPLIT_NAMES if name in metrics), None)):
        return "Nothing was held out, so the model's accuracy was not measured."
    values = metrics[split]
    sample_size = values.get("sampled_candidates")
    opening = (
        f"On {_SPLIT_NAMES[split]}, "
        + ("with entity features, " if "without_features" in metrics else "")
        + (f"among {sample_size:,} sampled candidates, " if sample_size else "")
        + f"the held-out answer is first for {values['hits@1']:.0%} of the queries, "
        f"with an MRR of {values['mrr']:.3f}"
    )
    if not validation:
        return f"{opening}; with no validation split, it was not compared with the baselines."
    comparisons = []
    for name in validation.baselines:
        baseline = 1 / validation.rank_baseline(name)
        gains = 1 / validation.ranks - baseline
        is_significant = len(gains) > 1 and (
            abs(gains.mean()) > _Z * gains.std(ddof=1) / len(gains) ** 0.5
        )
        outcome = "better" if gains.mean() > 0 else "worse"
        comparisons.append(
            f"{outcome if is_significant else 'not clearly ' + outcome} than "
            f"{_BASELINE_NAMES[name]} ({baseline.mean():.3f})"
        )
    return f"{opening}: {' and '.join(comparisons)}."


def describe_leaks(metrics: Mapping[str, Any]) -> str:
    """States the leaks of the first split that has any."""
    splits = [name for name in _SPLIT_NAMES if "leaked_triples" in metrics.get(name, {})]
    for split in splits:
        values = metrics[split]
        if count := values["leaked_triples"]:
            others = values.get("unleaked_mrr")
            return (
                f"The split leaks: {count:,} of {values['queries'] // 2:,} {_SPLIT_NAMES[split]} "
                f"triples {'has' if count == 1 else 'have'} a reverse or duplicate in training"
                + ("." if others is None else f", and the others have an MRR of {others:.3f}.")
            )
    if not splits:
        return "No split was checked for leaks."
    return "The split does not leak: no ranked triple has a reverse or duplicate in training."


def describe_calibration(
    bins: Sequence[ReliabilityBin], splits: Sequence[str], is_calibrated: bool
) -> str:
    """States in how many `bins` the count on `splits` agrees, and the worst or highest one."""
    if not is_calibrated:
        return "The model gives scores, and no probabilities."
    if not bins:
        return "The probabilities were not checked against a count of held-out facts."
    failed = [row for row in bins if not row.holds]
    example = max(failed, key=lambda row: abs(row.observed - row.expected), default=bins[-1])
    return (
        f"The probabilities hold, within sampling error, in {len(bins) - len(failed)} of "
        f"{len(bins)} ranges: in the {'worst' if failed else 'highest'} one, {example.label}, "
        f"{format_percent(example.expected)} of {example.size:,} suggestions should be "
        f"{format_splits(splits)} facts, and {format_percent(example.observed)} are."
    )


def format_splits(splits: Sequence[str]) -> str:
    """Names one split or both."""
    return " or ".join(_SPLIT_NAMES[split] for split in splits)


def format_percent(fraction: float) -> str:
    """Formats a fraction with a decimal near 0% and 100%, where whole percents hide too much."""
    return format(fraction, ".1%" if 0 < min(fraction, 1 - fraction) < 0.05 else ".0%")
