"""Times PyTorch-BigGraph's training. Runs in the peers' environment; see speed.py."""

import json
import logging
import re
import sys
import tempfile
from pathlib import Path

import attr
import numpy as np
from torchbiggraph.config import parse_config
from torchbiggraph.converters.import_from_tsv import convert_input_data
from torchbiggraph.train import train


def measure_training_rates(
    data_path: str, negatives: list[int], epochs: int, workers: int
) -> list[float]:
    """Returns queries a second from its own log, without loading, saving and the first epoch."""
    triples = np.load(data_path)["train"]
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(f"{directory}/edges.tsv", triples, "%d", "\t")
        relation = {"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}
        config = parse_config(
            {
                "entity_path": directory,
                "edge_paths": [f"{directory}/edges"],
                "checkpoint_path": f"{directory}/model",
                "entities": {"all": {"num_partitions": 1}},
                "relations": [relation],
                "dynamic_relations": True,
                "dimension": 32,
                "global_emb": False,
                "comparator": "dot",
                "loss_fn": "softmax",
                "lr": 0.1,
                "batch_size": 250,  # it scores each edge in both directions
                "num_batch_negs": 0,
                "num_epochs": epochs,
                "workers": workers,
                "eval_fraction": 0,
            }
        )
        convert_input_data(
            config.entities,
            config.relations,
            config.entity_path,
            config.edge_paths,
            [Path(directory, "edges.tsv")],
            lhs_col=0,
            rel_col=1,
            rhs_col=2,
            dynamic_relations=True,
        )
        log = logging.getLogger("torchbiggraph")
        log.setLevel(logging.INFO)
        log.addHandler(logging.FileHandler(f"{directory}/log"))
        for negative_count in negatives:
            train(
                attr.evolve(
                    config,
                    num_uniform_negs=negative_count,
                    checkpoint_path=f"{directory}/{negative_count}",
                )
            )
        seconds = re.findall(r"edges in ([\d.]+) s", Path(directory, "log").read_text())
    seconds_by_run = np.reshape(list(map(float, seconds)), (len(negatives), epochs))
    return (2 * len(triples) / np.median(seconds_by_run[:, 1:], axis=1)).tolist()


if __name__ == "__main__":
    print("\n" + json.dumps(measure_training_rates(**json.loads(sys.argv[1]))))
