"""Writes a random graph with skewed degrees as a TSV file, and optionally its entity features.

python benchmarks/generate_graph.py big.tsv ENTITIES RELATIONS TRIPLES [features.tsv]
"""

import sys

import numpy as np
import pyarrow as pa
from pyarrow import csv


def generate_triples(entity_count: int, relation_count: int, triple_count: int) -> pa.Table:
    """Generates triples in which every entity occurs. Tails and relations follow a power law."""
    rng = np.random.default_rng(0)

    def sample_power_law(limit: int) -> np.ndarray:
        return (limit * rng.random(triple_count, np.float32) ** 4).astype(np.int32) % limit

    columns = {
        "head": rng.permutation(np.arange(triple_count, dtype=np.int32) % entity_count),
        "relation": sample_power_law(relation_count),
        "tail": sample_power_law(entity_count),
    }
    return pa.table(columns)


def generate_features(triples: pa.Table, entity_count: int) -> pa.Table:
    """Generates rows whose description names one of the entity's tails, among random words.

    Each of ten types is a word of a tenth of the descriptions, and a tenth share one name.
    """
    rng, ids = np.random.default_rng(0), np.arange(entity_count)
    tails = np.empty(entity_count, int)
    tails[triples["head"].to_numpy()] = triples["tail"].to_numpy()
    names = [f"name{x}" if x % 10 != 9 else "unnamed" for x in ids]
    words = (50_000 * rng.random((entity_count, 8)) ** 3).astype(int).tolist()
    descriptions = [
        f"a type{x % 10} of {names[tail]} with " + " ".join(f"word{y}" for y in row)
        for x, (tail, row) in enumerate(zip(tails, words, strict=True))
    ]
    columns = {"name": names, "description": descriptions, "size": rng.lognormal(size=len(ids))}
    return pa.table({"entity": ids, **columns})


def write_table(table: pa.Table, path: str) -> None:
    csv.write_csv(table, path, csv.WriteOptions(delimiter="\t", quoting_style="none"))


if __name__ == "__main__":
    sizes = [*map(int, sys.argv[2:5])]
    write_table(triples := generate_triples(*sizes), sys.argv[1])
    for features_path in sys.argv[5:]:
        write_table(generate_features(triples, sizes[0]), features_path)
