"""The peers of gpu_timing.py. Both train ComplEx with the softmax loss and Adagrad."""

import statistics
import time

import numpy as np
import torch
from pykeen.models import ComplEx
from pykeen.training import SLCWATrainingLoop, TrainingCallback
from pykeen.triples import CoreTriplesFactory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_STEP_COUNT, _REPEATS = 50, 5

torch.set_float32_matmul_precision("high")  # TF32, which XLA uses by default


def measure_pytorch_rate(triples: np.ndarray, case: dict) -> float:
    """Returns the queries a second of an eager loop that keeps all of its data on the device.

    Its gradients are dense, so a step also passes over the tables, which are small.
    """
    (entity_count, relation_count), batch_size = case["sizes"], case["batch_size"]
    queries = np.concatenate([triples, triples[:, ::-1] + [0, relation_count, 0]])
    queries = torch.as_tensor(queries, device=DEVICE).long()
    entities, relations = (
        (0.1 * torch.randn(count, case["dim"], device=DEVICE)).requires_grad_()
        for count in (entity_count, 2 * relation_count)
    )
    optimizer = torch.optim.Adagrad([entities, relations], lr=0.2)
    labels = torch.zeros(batch_size, dtype=torch.long, device=DEVICE)
    is_shared = case["negative_mode"] == "shared"
    shape = (case["negatives"],) if is_shared else (batch_size, case["negatives"])

    def run_step(batch: torch.Tensor) -> None:
        negatives = torch.randint(entity_count, shape, device=DEVICE)
        ids = torch.cat([batch[:, 0], batch[:, 2], negatives.view(-1)])
        heads, tails, rows = entities.index_select(0, ids).split(
            [batch_size] * 2 + [negatives.numel()]
        )
        pairs = (x.view(batch_size, -1, 2) for x in (heads, relations.index_select(0, batch[:, 1])))
        query = torch.view_as_real(torch.mul(*map(torch.view_as_complex, pairs))).flatten(1)
        scores = query @ rows.T if is_shared else (rows.view(*shape, -1) @ query[..., None])[..., 0]
        scores = torch.cat([(query * tails).sum(1, keepdim=True), scores], 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()

    times = [_read_clock()]
    for _ in range(_REPEATS):
        for batch in queries[torch.randint(len(queries), (_STEP_COUNT, batch_size), device=DEVICE)]:
            run_step(batch)
        times.append(_read_clock())
    return _STEP_COUNT * batch_size / statistics.median(np.diff(times)[1:])


def measure_pykeen_rate(triples: np.ndarray, case: dict) -> float:
    """Returns the queries a second of PyKEEN's own loop, on short epochs of sampled triples."""
    sample = np.random.default_rng(0).permutation(triples)[: _STEP_COUNT * case["batch_size"] // 2]
    factory = CoreTriplesFactory.create(
        torch.as_tensor(sample).long(), *case["sizes"], create_inverse_triples=True
    )
    model = ComplEx(
        triples_factory=factory,
        embedding_dim=case["dim"] // 2,
        loss="crossentropy",
        regularizer=None,
        random_seed=0,
    ).to(DEVICE)
    times = []

    class EpochTimer(TrainingCallback):
        def post_epoch(self, *_, **__) -> None:
            times.append(_read_clock())

    SLCWATrainingLoop(
        model=model,
        triples_factory=factory,
        optimizer=torch.optim.Adagrad(model.parameters(), lr=0.2),
        automatic_memory_optimization=False,
        negative_sampler_kwargs={
            "num_negs_per_pos": case["negatives"],
            "corruption_scheme": ["tail"],
        },
    ).train(factory, _REPEATS, case["batch_size"], use_tqdm=False, callbacks=EpochTimer())
    return 2 * len(sample) / statistics.median(np.diff(times))


def _read_clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
