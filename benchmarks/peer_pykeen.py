"""Times PyKEEN's filtered ranking. Runs in the peers' environment; see speed.py."""

import json
import sys
import time

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx, MuRE
from pykeen.triples import CoreTriplesFactory


def measure_ranking_rates(data_path: str) -> dict[str, float]:
    """Returns each model's queries a second at 32 real dimensions and its best batch size."""
    arrays = np.load(data_path)
    splits = [torch.as_tensor(arrays[name]).long() for name in ("train", "valid", "test")]
    sizes = map(int, arrays["sizes"])
    factory = CoreTriplesFactory.create(splits[0], *sizes, create_inverse_triples=True)
    triples = splits[1][:256]

    def measure_rate(model: torch.nn.Module, batch_size: int) -> float:
        start = time.perf_counter()
        RankBasedEvaluator().evaluate(
            model, triples, batch_size, additional_filter_triples=splits, use_tqdm=False
        )
        return 2 * len(triples) / (time.perf_counter() - start)

    models = {
        "mure": MuRE(triples_factory=factory, embedding_dim=32, random_seed=0),
        "complex": ComplEx(triples_factory=factory, embedding_dim=16, random_seed=0),
    }
    return {name: max(measure_rate(x, size) for size in (4, 16, 128)) for name, x in models.items()}


if __name__ == "__main__":
    print("\n" + json.dumps(measure_ranking_rates(**json.loads(sys.argv[1]))))
