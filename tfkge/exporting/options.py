"""The options of an export, and its result."""

import dataclasses
from pathlib import Path

from tfkge.utils.settings import Settings, setting

# Each format, and its default name in the run directory.
DEFAULT_NAMES = {
    "tflite": "model.tflite",
    "saved_model": "saved_model",
    "npz": "embeddings.npz",
    "projector": "projector",
}
FORMATS = tuple(DEFAULT_NAMES)
QUANTIZATIONS = ("none", "float16", "int8", "int4")
CHECKED_TOP_K = 10  # how many answers the verification of an export compares and times


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions(Settings):
    """What an export holds:"""

    quantize: str = setting(
        "none", "How weights are stored; integers have a scale per row.", choices=QUANTIZATIONS
    )
    include_facts: bool = setting(
        False,
        "Embed every known fact, so that it answers with evidence and reasons, and knows which "
        "answers are recorded. Whoever has the export can then read them.",
    )
    held_out: bool = setting(
        False,
        "Export the model as it was evaluated: before any refit, and with the training facts "
        "alone. Only this export can be evaluated on the held-out splits.",
    )


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """The result of an export. Plain embeddings have no latency or agreement.

    Args:
        path: the file or directory.
        bytes: its size.
        latency: the median seconds for one query's top 10 of all entities.
        agreement: the share of the export's top 10 that is in the trained model's top 10.
    """

    path: Path
    bytes: int
    latency: float | None = None
    agreement: float | None = None

    def __str__(self) -> str:
        size = f"{self.bytes / 1e6:,.2f} MB" if self.bytes >= 1e5 else f"{self.bytes / 1e3:.1f} kB"
        if self.latency is None:
            return f"Wrote {self.path}: {size}."
        return (
            f"Wrote {self.path}: {size}, top {CHECKED_TOP_K} in {self.latency * 1e3:,.2f} ms, "
            f"{self.agreement:.1%} agreement with the trained model."
        )
