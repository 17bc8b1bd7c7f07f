"""Estimates a run's cost, to choose its workers and candidates and to check its memory."""

from typing import TYPE_CHECKING, NamedTuple

from tfkge.data import Graph
from tfkge.evaluation.protocol import compute_candidate_limit
from tfkge.layers.registry import get_scorer_class
from tfkge.optimizers import OPTIMIZERS
from tfkge.training.config import RunOptions, TrainingConfig
from tfkge.training.sampling.sampler import MIN_STEPS_PER_BUCKET, compute_max_chunk_steps
from tfkge.utils.errors import Message, Parameter, ParameterError
from tfkge.utils.limits import (
    count_usable_cores,
    get_memory_limit,
    validate_id_count,
    validate_memory,
)

if TYPE_CHECKING:
    from tfkge.training.distribute.cluster import Cluster

# The scores that a validation during training may compute before it samples: a few seconds.
VALIDATION_SCORES = 5e9

_MAX_WORKERS = 16
_MIN_BLOCK_ROWS = 1500  # a smaller block has too few hard negatives
_MAX_MERGED_FLOATS_PER_QUERY = 20  # above this, merging the workers' relations cancels the gain


class _FloatCounts(NamedTuple):
    entities: float
    relations: float
    step: float


def check_training_memory(config: TrainingConfig, graph: Graph, servers: int) -> None:
    """Raises if the tables or a step cannot fit. Parameter servers hold their own tables."""
    validate_id_count(2 * len(graph.train), "training queries")
    counts = _count_floats(config, graph)
    # The weights, the optimizer's state, the moving average and one temporary copy.
    copies = 2 + len(OPTIMIZERS[config.optimizer].state_names) + bool(config.averaging)
    tables = 4 * (counts.entities / max(servers, 1) + counts.relations) * (1 if servers else copies)
    remedy = (
        "Lower {dim}." if tables > 4 * counts.step else "Lower {negatives}, {batch_size} or {dim}."
    )
    fact_bytes = (200 if config.implied or config.evidence else 40) * len(graph.train)
    validate_memory(tables + 4 * counts.step + fact_bytes, "This run", Message(remedy))


def fits_one_machine(config: TrainingConfig, graph: Graph, cluster: "Cluster") -> bool:
    """Returns whether the chief can hold the model for inference, which takes about five copies."""
    return not cluster.servers or 4 * 5 * _count_floats(config, graph).entities < get_memory_limit()


def count_workers(
    config: TrainingConfig, options: RunOptions, graph: Graph, is_one_cpu: bool
) -> int:
    """Returns how many cores train in parallel."""
    conflicts = {
        "is for one machine's CPU, without {cpu_replicas}": not is_one_cpu,
        "needs {optimizer=adagrad} or sgd": config.optimizer not in ("adagrad", "sgd"),
        "cannot go with {negative_mode=all}": config.negative_mode == "all",
        "is too many for so few entities": (2 * (options.workers or 2)) ** 2 > len(graph.entities),
    }
    for reason, applies in conflicts.items():
        if applies and (options.workers or 1) > 1:
            setting = Parameter("workers", options.workers)
            raise ParameterError("{} {}. Leave it out.", setting, Message(reason))
    if options.workers or any(conflicts.values()):
        return options.workers or 1
    steps = 2 * len(graph.train) // config.batch_size
    relation_floats = _count_floats(config, graph).relations

    def is_efficient(workers: int) -> bool:
        buckets = (2 * workers) ** 2
        sweep = min(steps, compute_max_chunk_steps(config, len(graph.entities), workers))
        return (
            sweep >= MIN_STEPS_PER_BUCKET * buckets
            and len(graph.entities) >= _MIN_BLOCK_ROWS * 2 * workers
            and buckets * relation_floats
            <= _MAX_MERGED_FLOATS_PER_QUERY * sweep * config.batch_size
        )

    return max(
        filter(is_efficient, range(2, min(count_usable_cores(), _MAX_WORKERS) + 1)), default=1
    )


def count_candidates(config: TrainingConfig, graph: Graph, split: str, max_scores: float) -> int:
    """Returns how many entities to sample as the candidates of a split, or 0 for all."""
    if config.eval_candidates is not None:
        return config.eval_candidates
    return compute_candidate_limit(graph, split, max_scores)


def _count_floats(config: TrainingConfig, graph: Graph) -> _FloatCounts:
    layer = get_scorer_class(config.model)
    # A small layer's widths, scaled up, bound those of the real one without building it.
    options = {name: value for name, value in config.options().items() if name in layer.options}
    small = layer(1, min(config.dim, 64), **options)
    scale = config.dim / small.dim
    relation_width = small.relation_table.shape[1] * scale
    batch = min(config.batch_size, 2 * len(graph.train))
    negatives = len(graph.entities) if config.negative_mode == "all" else config.negatives
    per_pair = config.dim if config.negative_mode == "independent" or small.broadcasts else 1
    rows = batch * (config.dim + relation_width) + negatives * config.dim
    shared = small.shared_table.shape[1] * scale**2
    return _FloatCounts(
        entities=len(graph.entities) * (config.dim + 2),
        relations=2 * len(graph.relations) * relation_width + shared,
        step=6 * (batch * negatives * per_pair + rows),  # about six such arrays are live at once
    )
