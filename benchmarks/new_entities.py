"""Measures inductive prediction for unseen entities. Fills a table of docs/updates.md.

python benchmarks/new_entities.py RUNS codex_s wn18rr

The retrained model is the run GRAPH-default-0 of benchmarks/evidence.py.
"""

import sys
from pathlib import Path

import numpy as np
from common import GRAPH_TITLES, decode_triples, format_table, publish_table

import tfkge
from tfkge.data import Vocabulary
from tfkge.data.facts import FactIndex, add_reciprocals, to_forward_triples
from tfkge.evaluation.baselines import Popularity
from tfkge.exporting import open_export
from tfkge.inference.new_facts import ExtendedModel
from tfkge.inference.pipeline import Pipeline
from tfkge.serving.loaded_model import LoadedModel
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel

MAX_TEST_TRIPLES = 1000


def remap_entities(triples: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Maps entity `i` to `ids[i]`, and drops the triples of entities that map to -1."""
    triples = np.stack([ids[triples[:, 0]], triples[:, 1], ids[triples[:, 2]]], 1, dtype=np.int32)
    return triples[(triples >= 0).all(1)]


def train_without_entities(
    graph: tfkge.Graph, is_new: np.ndarray, run_directory: Path
) -> list[LoadedModel]:
    """Trains without the entities in `is_new`. Returns the run and its int8 export with facts."""
    if not (path := run_directory / "int8.tflite").exists():
        ids = np.where(is_new, -1, np.cumsum(~is_new) - 1)
        entities = Vocabulary([graph.entities.labels[x] for x in np.flatnonzero(~is_new)])
        splits = (remap_entities(split, ids) for split in (graph.train, graph.valid, graph.test))
        subgraph = tfkge.Graph(entities, graph.relations, *splits)
        predictor = tfkge.fit(
            subgraph, run_dir=run_directory, resume=True, test=False, progress=False
        )
        predictor.export(path, quantize="int8", include_facts=True, held_out=True)
    return [RunModel(Run.open(run_directory), held_out=True), open_export(path)]


def compute_ranks(
    model: LoadedModel, graph: tfkge.Graph, queries: np.ndarray, evidence: bool = True
) -> np.ndarray:
    """Computes the filtered ranks of `[n, 3]` `queries`, which use the ids of `graph`."""
    ids, relation_count = model.entities.ids(graph.entities.labels), len(graph.relations)
    known = FactIndex.from_triples(remap_entities(graph.all_triples(), ids), relation_count)
    return Pipeline(model, evidence).compute_ranks(remap_entities(queries, ids), known)


def format_mrr(ranks: np.ndarray) -> str:
    """Formats the MRR of `[2n]` ranks, and in brackets of the first `n`: new query entities."""
    as_query, as_answer = (1 / ranks).reshape(2, -1).mean(1)
    return f"{(as_query + as_answer) / 2:.3f} ({as_query:.3f})"


def measure_new_entities(runs_directory: Path, name: str) -> dict[str, str]:
    retrained = RunModel(Run.open(runs_directory / f"{name}-default-0"), held_out=True)
    graph, rng = retrained.run.graph, np.random.default_rng(0)
    relation_count, is_new = len(graph.relations), np.zeros(len(graph.entities), bool)
    is_new[rng.choice(len(is_new), len(is_new) // 20, replace=False)] = True
    run, export = train_without_entities(graph, is_new, runs_directory / f"{name}-smaller")

    def select_new_entity_queries(facts: np.ndarray) -> np.ndarray:
        queries = rng.permutation(add_reciprocals(facts, relation_count))
        return queries[is_new[queries[:, 0]] & ~is_new[queries[:, 2]]]

    support = select_new_entity_queries(graph.train)
    support = support[np.argsort(support[:, 0], kind="stable")]
    support_index = np.arange(len(support)) - support[:, 0].searchsorted(support[:, 0])
    test_queries = select_new_entity_queries(graph.test)
    test_queries = test_queries[np.isin(test_queries[:, 0], support[:, 0])][:MAX_TEST_TRIPLES]
    test_queries = add_reciprocals(test_queries, relation_count)
    has_embedding = ~is_new | np.isin(np.arange(len(is_new)), support[:, 0])
    new_to_new = graph.train[(is_new & has_embedding)[graph.train[:, ::2]].all(1)]

    def add_support(model: LoadedModel, max_facts: float) -> LoadedModel:
        facts = to_forward_triples(support[support_index < max_facts], relation_count)
        facts = np.concatenate([facts, new_to_new]) if max_facts == np.inf else facts
        return ExtendedModel(model, model).add_facts(map(tuple, decode_triples(facts, graph))).model

    def evaluate_new(model: LoadedModel, evidence: bool = True) -> str:
        return format_mrr(compute_ranks(model, graph, test_queries, evidence))

    def evaluate_others(model: LoadedModel) -> str:
        triples = graph.test[~is_new[graph.test[:, ::2]].any(1)][:MAX_TEST_TRIPLES]
        ranks = compute_ranks(model, graph, add_reciprocals(triples, relation_count))
        return f"{np.mean(1 / ranks):.3f}"

    known = FactIndex.from_triples(graph.all_triples(), relation_count)
    popularity = Popularity(graph.train, len(is_new), relation_count)
    extended = add_support(run, np.inf)
    return {
        "Popularity": format_mrr(
            popularity.compute_ranks(test_queries, known, np.ones_like(is_new))
        ),
        **{f"Given {n} of its facts": evaluate_new(add_support(run, n)) for n in (1, 3, 10)},
        "Given all": evaluate_new(extended),
        "Given all, int8 file with facts": evaluate_new(add_support(export, np.inf)),
        "Given all, embedding alone": evaluate_new(extended, evidence=False),
        "Retrained with them": evaluate_new(retrained),
        "Retrained, embedding alone": evaluate_new(retrained, evidence=False),
        "Other entities' queries, given all": evaluate_others(extended),
        "Other entities' queries, retrained": evaluate_others(retrained),
    }


if __name__ == "__main__":
    results = {
        GRAPH_TITLES[name]: measure_new_entities(Path(sys.argv[1]), name) for name in sys.argv[2:]
    }
    columns = list(results.values())
    rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    publish_table("updates.md", "new entities", format_table(["Test MRR", *results], rows))
