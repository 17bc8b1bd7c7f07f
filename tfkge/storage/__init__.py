"""The run directory: its files, its manifest, and the migrations of earlier formats."""

from tfkge.storage.run_directory import Run

__all__ = ["Run"]
