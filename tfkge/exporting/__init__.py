"""Writes and opens exports. Importing this package loads NumPy and nothing heavier."""

from tfkge.exporting.loaded_export import Export, open_export
from tfkge.exporting.options import FORMATS, QUANTIZATIONS, ExportOptions, ExportReport

__all__ = ["FORMATS", "QUANTIZATIONS", "Export", "ExportOptions", "ExportReport", "open_export"]
