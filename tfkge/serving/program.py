"""The interface of a runtime that runs a model's signatures."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tfkge.retrieval.tiles import parallel_map
from tfkge.utils.progress import make_progress_reporter

_FLOAT_INPUTS = ("penalties", "values", "vectors")


class Program(Protocol):
    """Signatures and the arrays that they read. It may be called from several threads."""

    @property
    def signatures(self) -> Collection[str]: ...

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:
        """Empty for an export of format version 1."""

    def call(self, signature: str, **inputs: Any) -> dict[str, np.ndarray]: ...

    def with_arrays(self, changed: Mapping[str, np.ndarray]) -> "Program":
        """Returns a copy with the `changed` arrays replaced. They may have more rows."""


def call_in_batches(
    program: Program,
    signature: str,
    rows: np.ndarray,
    size: int,
    outputs: Sequence[str],
    inputs: Callable[[np.ndarray], Mapping[str, Any]] = lambda batch: {"triples": batch},
) -> list[np.ndarray]:
    """Computes the `outputs` of `signature` for `rows`, in parallel batches of `size`.

    The last batch is padded, because LiteRT plans its memory again for each new shape.
    """
    size = max(1, min(size, len(rows)))

    columns: dict[str, np.ndarray] = {}  # filled in place, as features may take gigabytes
    report = make_progress_reporter(f"Scoring {len(rows):,} queries")

    def call_batch(start: int) -> None:
        batch = np.resize(rows[start : start + size], (size, rows.shape[1]))
        results = program.call(signature, **inputs(batch))
        for name in outputs:
            values = results[name]
            if name not in columns:  # `setdefault` is atomic
                columns.setdefault(name, np.empty((len(rows), *values.shape[1:]), values.dtype))
            columns[name][start : start + size] = values[: len(rows) - start]
        report(start / max(1, len(rows)))

    parallel_map(call_batch, range(0, max(1, len(rows)), size))
    return [columns[name] for name in outputs]


def convert_inputs(inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Converts a signature's inputs to arrays: float32 for `_FLOAT_INPUTS`, else int32."""
    return {
        name: np.asarray(value, np.float32 if name in _FLOAT_INPUTS else np.int32, order="C")
        for name, value in inputs.items()
    }
