"""Small, accurate link predictors for knowledge graphs.

import tfkge

predictor = tfkge.fit("facts.csv")
print(predictor.predict(head="aspirin", relation="treats"))
predictor.export("model.tflite")
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfkge.api.comparison import compare_models
    from tfkge.api.fitting import fit
    from tfkge.api.predictor import Predictor, from_keras, load
    from tfkge.data import Graph, load_graph
    from tfkge.models.link_model import LinkModel
    from tfkge.training.dataset import make_dataset
    from tfkge.utils.errors import UserError
    from tfkge.utils.tables import Table

__version__ = "0.7.3"
__all__ = [
    "Graph",
    "LinkModel",
    "Predictor",
    "Table",
    "UserError",
    "compare_models",
    "fit",
    "from_keras",
    "load",
    "load_graph",
    "make_dataset",
]

# Imported on first use, so that a command loads only what it needs.
_MODULES = {
    "Graph": "tfkge.data",
    "LinkModel": "tfkge.models.link_model",
    "Predictor": "tfkge.api.predictor",
    "Table": "tfkge.utils.tables",
    "UserError": "tfkge.utils.errors",
    "compare_models": "tfkge.api.comparison",
    "fit": "tfkge.api.fitting",
    "from_keras": "tfkge.api.predictor",
    "load": "tfkge.api.predictor",
    "load_graph": "tfkge.data",
    "make_dataset": "tfkge.training.dataset",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    if name.isidentifier() and importlib.util.find_spec(f"tfkge.{name}"):
        return importlib.import_module(f"tfkge.{name}")
    raise AttributeError(f"module 'tfkge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
