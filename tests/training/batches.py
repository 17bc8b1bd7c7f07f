"""A graph of five facts, and helpers that iterate over a sampler's batches."""

import itertools

import numpy as np

from tfkge.data import Graph, Vocabulary
from tfkge.data.facts import add_reciprocals
from tfkge.training.config import TrainingConfig
from tfkge.training.defaults import resolve_config

FACTS = np.array([[0, 0, 1], [0, 0, 2], [1, 1, 2], [3, 0, 3], [4, 1, 0]], np.int32)
QUERIES = {tuple(query) for query in add_reciprocals(FACTS, 2).tolist()}


def make_config(**settings):
    defaults = {"model": "complex", "negative_weight": 0, "noise": 0, "self_negative": 0}
    graph = Graph(Vocabulary(list("abcde")), Vocabulary(list("rs")), FACTS)
    return resolve_config(TrainingConfig(**defaults | settings), graph, in_cluster=False)


def iterate_batches(sampler, chunks, first_chunk=0):
    for chunk in itertools.islice(sampler.make_chunks(first_chunk), chunks):
        for step in range(chunk.bounds[-1]):
            yield chunk.get_batch(step)


def stack_queries(batch):
    """Returns the `[batch, 3]` queries, including padding."""
    return np.column_stack([batch.entities, batch.relations, batch.answers])
