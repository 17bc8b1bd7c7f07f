"""Graphs and their readers. Importing this package loads no dependency but NumPy."""

from tfkge.data.entity_features import EntityFeatures
from tfkge.data.graph import Graph
from tfkge.data.lists import read_facts, read_labels, read_queries
from tfkge.data.loading import load_graph
from tfkge.data.options import FeatureOptions, ReadOptions, SplitOptions
from tfkge.data.vocabulary import Vocabulary

__all__ = [
    "EntityFeatures",
    "FeatureOptions",
    "Graph",
    "ReadOptions",
    "SplitOptions",
    "Vocabulary",
    "load_graph",
    "read_facts",
    "read_labels",
    "read_queries",
]
