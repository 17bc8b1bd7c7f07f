"""Assembles the training of one run's embedding: the model, the step runner and the samplers."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfkge.backend import tf
from tfkge.data import Graph
from tfkge.evaluation.protocol import Metrics, RankingTask
from tfkge.layers.affine_format_1 import get_counted_column_count
from tfkge.losses import make_loss
from tfkge.models.link_model import LinkModel
from tfkge.models.objective import Objective
from tfkge.optimizers import OPTIMIZERS, SGD
from tfkge.storage import Run
from tfkge.storage.run_directory import CHECKPOINT
from tfkge.training import budget, warm_start
from tfkge.training.config import KerasOverrides, RunOptions, TrainingConfig
from tfkge.training.distribute.cluster import Cluster
from tfkge.training.distribute.cores import CoreRunner
from tfkge.training.distribute.encoder import EncoderRunner
from tfkge.training.distribute.mirrored import MirroredRunner
from tfkge.training.distribute.parameter_server import ParameterServerRunner
from tfkge.training.distribute.runner import StepRunner, StepSpec
from tfkge.training.loop import TrainingLoop
from tfkge.training.sampling.distillation import make_teacher
from tfkge.training.sampling.implied import find_implied_facts
from tfkge.training.sampling.partition import Partition
from tfkge.training.sampling.sampler import Sampler, compress_weights
from tfkge.utils.errors import UserError

# A pseudo-label may score this much lower than a fact for the same loss, so facts rank above it.
PSEUDO_LABEL_MARGIN = 3.0
_NEW_FACT_REPEATS = 3  # per epoch, of a fact that the initial weights were not trained on
_REFIT_FRACTION = 0.25  # of the queries of the main training

PseudoLabels = Callable[[np.ndarray], np.ndarray]  # maps `[n, 3]` known triples to `[m, 3]`

_log = logging.getLogger(__name__)


def train_embedding(
    run: Run,
    config: TrainingConfig,
    options: RunOptions,
    cluster: Cluster,
    workers: int,
    teachers: Sequence[Run],
    overrides: KerasOverrides,
    pseudo_labels: PseudoLabels | None,
) -> "EmbeddingTraining":
    """Trains the run's embedding from its checkpoint, if any, until a stopping criterion holds."""
    if not cluster.is_chief:
        options = dataclasses.replace(options, progress=False, run_dir=None)
    if (encoder := overrides.entity_encoder) is not None:
        # It trains on one device, from the weights that it had before any hold-out run.
        devices, workers = cluster.strategy.extended.worker_devices[:1], 1
        cluster = dataclasses.replace(cluster, strategy=tf.distribute.MirroredStrategy(devices))
        initial = overrides.initial_state.setdefault(
            "encoder", [x.numpy() for x in encoder.variables]
        )
        for variable, values in zip(encoder.variables, initial, strict=True):
            variable.assign(values)
    if options.progress:
        _log.info("Training on %s.", cluster.describe(workers))
    training = EmbeddingTraining(run, config, options, cluster, teachers, overrides, pseudo_labels)
    training.train(workers)
    if encoder is not None:
        training.restore_best_weights()
    return training


class EmbeddingTraining:
    """The model and training loop of a run. It takes the arguments of `train_embedding`."""

    def __init__(
        self,
        run: Run,
        config: TrainingConfig,
        options: RunOptions,
        cluster: Cluster,
        teachers: Sequence[Run],
        overrides: KerasOverrides,
        pseudo_labels: PseudoLabels | None,
    ) -> None:
        self._run, self._config, self._cluster, graph = run, config, cluster, run.graph
        self._teacher = make_teacher(teachers) if teachers else None
        self._implied = find_implied_facts(graph, config.implied) if config.implied else None
        self._pseudo_labels = pseudo_labels
        self._partition: Partition | None = None

        model = self._build_model(cluster.servers or 1, overrides.entity_encoder)
        model.optimizer = self._build_optimizer(overrides.learning_rate or config.learning_rate)
        loss = make_loss(config.as_dict()) if overrides.loss is None else overrides.loss
        self._spec = StepSpec(
            Objective.create(model, loss, config.as_dict()),
            OPTIMIZERS[config.optimizer],
            tf.constant(config.bias_rate, tf.float32),
            tf.constant(config.damping / config.batch_size**2, tf.float32),
        )
        validation = None
        if config.eval_every and len(graph.valid):
            sampled = budget.count_candidates(config, graph, "valid", budget.VALIDATION_SCORES)
            validation = RankingTask.from_split(graph, "valid", sampled)
        has_average = bool(config.averaging or get_counted_column_count(model))
        has_average &= overrides.entity_encoder is None  # `EncoderRunner` holds its own
        self._loop = TrainingLoop(run, config, options, overrides, model, has_average, validation)
        self.progress = self._loop.progress

    def train(self, workers: int) -> None:
        loop, config, graph = self._loop, self._config, self._run.graph
        self._start_runner(workers)
        if self.progress.is_finished(config):
            return
        weights = None if graph.weights is None else graph.weights_of("train")
        if weights is not None and compress_weights(weights) is not weights:
            _log.warning(
                "The facts' weights are heavy-tailed (median %g, maximum %g), so they are clipped "
                "or log-scaled. Weights up to 10 times their upper quartile are used unchanged.",
                *np.quantile(weights, [0.5, 1]),
            )
        with loop.enter_callbacks(self._sampler.steps_per_epoch):
            # The first steps break the symmetry of the initial weights, and workers would disagree.
            if isinstance(loop.runner, CoreRunner) and not (
                self.progress.epochs or config.warm_start
            ):
                loop.runner.is_serial = True
                loop.train(self._sampler, last_epoch=1)
                loop.runner.is_serial = False
            loop.train(self._sampler)

    def refit(self) -> None:
        """Trains on the held-out facts too, and saves those weights beside the evaluated ones."""
        graph, main = self._run.graph, self._sampler
        held_out_count = len(graph.valid) + len(graph.test)
        sampler = self._make_sampler(graph.all_triples(), held_out_count, like=main)
        # A run with few epochs, such as a warm start, still has to learn these facts.
        queries = max(self.progress.epochs, self._config.epochs // 4) * main.queries_per_epoch
        epochs = math.ceil(_REFIT_FRACTION * queries / sampler.queries_per_epoch)
        self._loop.refit(sampler, max(epochs, 1))

    def restore_best_weights(self) -> None:
        self._loop.restore_best_weights()

    def evaluate(self, task: RankingTask) -> Metrics:
        return self._loop.evaluate(task)

    def _start_runner(self, workers: int) -> None:
        """Creates the runner and sampler, positioned at the checkpoint or the warm start."""
        loop, graph, progress = self._loop, self._run.graph, self.progress
        if workers > 1:
            degrees = np.bincount(graph.train[:, ::2].ravel(), minlength=len(graph.entities))
            self._partition = Partition.create(workers, degrees)
        loop.runner = runner = self._build_runner(loop.model)
        if (self._run.path / CHECKPOINT).exists():
            loop.load_checkpoint()
        elif self._config.warm_start:
            source_run = Run.open(self._config.warm_start)
            warm_start.copy_state(source_run, graph, loop.model, runner.replicas)
            loop.save_warm_start(warm_start.count_new_facts(graph, source_run.graph))
        if runner.broadcast_from_chief(progress.chunks) != progress.chunks:
            raise UserError("To resume, every worker must be able to read the chief's run_dir.")
        self._sampler = self._make_sampler(graph.train, progress.new_facts)
        progress.align_chunks(self._sampler.chunks_per_epoch)

    def _build_runner(self, model: LinkModel) -> StepRunner:
        cluster, spec, partition = self._cluster, self._spec, self._partition
        if model.entity_encoder is not None:
            return EncoderRunner(model, spec, self._build_optimizer(self._config.learning_rate))
        if partition:
            return CoreRunner(
                model, spec, self._build_model(partition.block_count).tables, partition
            )
        trained = self._build_model(cluster.servers or 1) if self._loop.has_average else model
        if cluster.servers:
            return ParameterServerRunner(model, spec, trained.tables, cluster)
        return MirroredRunner(model, spec, trained.tables, cluster.strategy)

    def _build_model(self, shard_count: int, encoder: Any = None) -> LinkModel:
        config, graph, strategy = self._config, self._run.graph, self._cluster.strategy
        architecture = {"model": config.model, "dim": config.dim, "bias": config.bias}
        # Every process initialises the same values from the seed, so nothing is broadcast.
        is_remote = self._cluster.servers
        with strategy.scope() if is_remote else tf.device(strategy.extended.worker_devices[0]):
            return LinkModel(
                **self._run.architecture(architecture | {"options": config.options()}),
                num_entities=len(graph.entities),
                num_relations=len(graph.relations),
                init_scale=config.init_scale,
                seed=derive_initialization_seed(graph, config.seed),
                entity_shards=shard_count,
                entity_encoder=encoder,
            )

    def _build_optimizer(self, learning_rate: Any) -> SGD:
        config = self._config
        return OPTIMIZERS[config.optimizer](learning_rate, config.bias_rate, config.damping)

    def _make_sampler(
        self, facts: np.ndarray, new_count: int, like: Sampler | None = None
    ) -> Sampler:
        """Samples a prefix of `graph.all_triples()`, whose last `new_count` facts are repeated."""
        graph, config, new = self._run.graph, self._config, slice(len(facts) - new_count, None)
        implied = facts[:0] if self._implied is None else self._implied
        pseudo_labels = self._pseudo_labels(facts) if self._pseudo_labels else facts[:0]
        extra = np.concatenate([*[facts[new]] * (_NEW_FACT_REPEATS - 1), implied, pseudo_labels])
        triples = np.concatenate([facts, extra]) if len(extra) else facts
        weights = margins = None
        if graph.weights is not None:
            weights = compress_weights(graph.weights[: len(facts)])
            weights = np.concatenate([weights, *[weights[new]] * (_NEW_FACT_REPEATS - 1)])
            weights = np.append(weights, np.full(len(triples) - len(weights), weights.mean()))
        if len(pseudo_labels):
            margins = np.zeros(len(triples), np.float32)
            margins[-len(pseudo_labels) :] = PSEUDO_LABEL_MARGIN
        return Sampler(
            triples,
            len(graph.entities),
            len(graph.relations),
            dataclasses.replace(config, batch_size=like.batch_size) if like else config,
            weights,
            margins,
            self._teacher,
            self._partition,
            like.steps_per_chunk if like else 0,
            has_uniform_shape=self._cluster.is_one_cpu,
        )


def derive_initialization_seed(graph: Graph, seed: int) -> int:
    """Mixes the training facts into `seed`.

    Otherwise the rows of an export could be matched to their initial values, which would reveal
    the run's ids, and so the order of the input's rows.
    """
    digest = hashlib.sha256(np.ascontiguousarray(graph.train))
    digest.update(str(seed).encode())
    return int.from_bytes(digest.digest()[:8]) >> 1
