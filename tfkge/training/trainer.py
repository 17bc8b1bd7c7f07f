"""Executes a plan as a list of stages. A resumed run skips each stage whose output it has."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfkge.backend import disable_xla_parallelism, tf
from tfkge.evaluation.protocol import MAX_EXACT_SCORES, RankingTask
from tfkge.evaluation.results import Evaluation
from tfkge.exporting.writing import export_run
from tfkge.report import Stop, write_report
from tfkge.reranking.config import MIN_VALIDATION_FACTS
from tfkge.storage import Run
from tfkge.storage import run_directory as filenames
from tfkge.training import budget, feature_training, holdout_run, post_training
from tfkge.training.cold_examples import collect_cold_examples
from tfkge.training.config import KerasOverrides, TrainingConfig
from tfkge.training.distribute.cluster import Cluster, join_cluster
from tfkge.training.embedding import EmbeddingTraining, train_embedding
from tfkge.training.plan import Plan
from tfkge.training.progress import Progress
from tfkge.training.pseudo_labels import SelfTrainingState, generate_pseudo_labels
from tfkge.utils.errors import DivergenceError, Message, ParameterError, UserError
from tfkge.utils.progress import show_progress

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Job:
    """The state that the stages of one run share."""

    plan: Plan
    config: TrainingConfig  # the plan's, with the epochs that a hold-out run chose
    overrides: KerasOverrides
    cluster: Cluster
    workers: int
    run: Run  # every process of a cluster trains, but only the chief's directory is the plan's
    validation_run: Run | None = None
    training: EmbeddingTraining = dataclasses.field(init=False)
    validation: Evaluation | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)


Stage = Callable[[Job], None]


def train(
    plan: Plan,
    overrides: KerasOverrides | None = None,
    stages: Sequence[Stage] | None = None,
    cluster: Cluster | None = None,
) -> Run:
    """Runs the stages of a plan.

    Args:
        plan: what to train.
        overrides: the user's Keras objects.
        stages: by default `ALL_STAGES`, or as many of them as this process can run.
        cluster: that of an enclosing run.

    Returns:
        The run that this process wrote: the plan's, or a temporary one if it is not the chief.
    """
    cluster, overrides = cluster or join_cluster(plan.options), overrides or KerasOverrides()
    workers = budget.count_workers(plan.config, plan.options, plan.graph, cluster.is_one_cpu)
    budget.check_training_memory(plan.config, plan.graph, cluster.servers)
    if stages is None:
        if plan.suggests_evidence and plan.options.progress:
            text = "{} trains alone. {evidence=true} adds re-ranking and reasons from the facts."
            _log.info(Message(text, plan.config.model))
        if plan.graph.features and not plan.config.evidence:
            _log.info(Message("With {evidence=false}, features only name and filter answers."))
        stages = ALL_STAGES if cluster.is_chief else _TRAINING_STAGES
        if not budget.fits_one_machine(plan.config, plan.graph, cluster):
            _log.info("The tables do not fit this machine, so there will be no evidence or report.")
            stages = _SHARDED_STAGES
    run = plan.run if cluster.is_chief else Run()
    job = Job(plan, plan.config, overrides, cluster, workers, run)
    with run.acquire_lock(), _translate_errors(plan), show_progress(plan.options.progress):
        if not plan.resumes:
            run.check_no_existing_run()
        elif run is not plan.run:
            plan.run.copy_files(run, *_RESUME_FILES)
        if cluster.is_chief:
            overrides.record(run)
        plan.record(run)
        # A hold-out run may compile first. An encoder's dense layers need that parallelism.
        has_encoder = bool(plan.graph.features) or overrides.entity_encoder is not None
        with contextlib.nullcontext() if workers == 1 or has_encoder else disable_xla_parallelism():
            for stage in stages:
                stage(job)
    return run


def _choose_epochs(job: Job) -> None:
    """With no validation split, a hold-out run finds the best number of epochs."""
    if not holdout_run.needs_validation_run(job.plan):
        return
    if (plan := holdout_run.plan_validation_run(job.plan)) is None:
        return
    job.validation_run = plan.run
    if job.cluster.has_peers or not plan.run.is_finished:
        _log.info("There is no validation split, so a hold-out run draws one first.")
        job.validation_run = train(plan, job.overrides.for_holdout_run(), cluster=job.cluster)
    if job.config.patience and (best := Progress.load(job.validation_run).best):
        job.config = dataclasses.replace(job.config, epochs=best["epoch"])


def _generate_pseudo_labels(job: Job) -> None:
    if not job.config.self_training or job.run.has_file(filenames.SELF_TRAINING_STATE):
        return
    source = Run.open(job.config.warm_start) if job.config.warm_start else job.validation_run
    state = None
    # Without self-training, a run's state has cold-start examples alone.
    inherited = source and source.settings.get("self_training") and SelfTrainingState.load(source)
    if source and inherited:
        state = inherited.reindex(source.graph, job.plan.graph)
    if state is None and (plan := holdout_run.plan_short_run(job.plan)):
        _log.info("Self-training: a hold-out run on the training facts generates pseudo-labels.")
        stages = (_train_features, _train_embedding, _refit)
        run = train(plan, job.overrides.for_holdout_run(), stages, job.cluster)
        state = generate_pseudo_labels(run, plan.config)
        if job.config.evidence:
            feature_training.adopt_encoder(run, job.run)
    (state or SelfTrainingState()).save(job.run)


def _collect_cold_examples(job: Job) -> None:
    """Without self-training, a hold-out run is needed only for the cold-start head.

    The main run trains its own encoder: fine-tuning this one loses 0.002 MRR on FB15k-237.
    """
    config, graph = job.config, job.plan.graph
    if not (graph.features and config.evidence and len(graph.valid) >= MIN_VALIDATION_FACTS):
        return
    if any(map(job.run.has_file, (filenames.SELF_TRAINING_STATE, filenames.CHECKPOINT))):
        return
    source, examples = config.warm_start and Run.open(config.warm_start), None
    if source and source.graph.relations == graph.relations:
        examples = (SelfTrainingState.load(source) or SelfTrainingState()).cold_examples
    if examples is None and (plan := holdout_run.plan_short_run(job.plan, refit=False)):
        _log.info("A hold-out run on the training facts calibrates the answers of new entities.")
        stages = (_train_features, _train_embedding)
        run = train(plan, job.overrides.for_holdout_run(), stages, job.cluster)
        if job.cluster.is_chief:
            examples = collect_cold_examples(post_training.build_model_with_rules(run, plan.config))
    SelfTrainingState(cold_examples=examples).save(job.run)


def _train_features(job: Job) -> None:
    if job.plan.graph.features and job.config.evidence and job.cluster.is_chief:
        feature_training.train_features(job.run, job.config)


def train_teachers(plan: Plan, cluster: Cluster | None = None) -> list[Run]:
    """Trains those teachers of the plan that are flagfiles, and returns the runs of all."""
    for teacher in plan.teachers:
        if isinstance(teacher, Plan) and not teacher.run.is_finished:
            _log.info("Training the teacher %s.", teacher.run.path)
            train(teacher, stages=EMBEDDING_STAGES, cluster=cluster)
    return [teacher.run if isinstance(teacher, Plan) else teacher for teacher in plan.teachers]


def _train_embedding(job: Job) -> None:
    teachers, state = train_teachers(job.plan, job.cluster), SelfTrainingState.load(job.run)
    num_relations = len(job.plan.graph.relations)
    select_labels = (lambda known: state.select_labels(known, num_relations)) if state else None
    job.training = train_embedding(
        *(job.run, job.config, job.plan.options, job.cluster, job.workers),
        *(teachers, job.overrides, select_labels),
    )
    progress = job.training.progress
    if progress.best and (progress.is_early_stopped(job.config) or progress.best is progress.start):
        _log.info("%s", _describe_stop(job, progress).reason)


def _evaluate_embedding(job: Job) -> None:
    job.training.restore_best_weights()
    for split in post_training.list_evaluation_splits(
        graph := job.plan.graph, job.plan.options.test
    ):
        candidate_count = budget.count_candidates(job.config, graph, split, MAX_EXACT_SCORES)
        job.metrics[split] = job.training.evaluate(
            RankingTask.from_split(graph, split, candidate_count)
        )


def _refit(job: Job) -> None:
    """The last stage that needs the optimizers' state, which it then frees."""
    if job.config.refit and not job.run.is_refit:
        job.training.refit()
    del job.training
    gc.collect()  # compiled functions hold that state in reference cycles


def _save_metrics(job: Job) -> None:
    job.run.finish(job.metrics)


def _fit_reranker(job: Job) -> None:
    """With no validation split, copies the re-ranker and calibration of a run that had one."""
    if job.run.is_finished:
        return
    source, graph = job.validation_run, job.plan.graph
    if job.config.warm_start and not len(graph.valid):
        run = Run.open(job.config.warm_start)
        is_compatible = run.graph.relations == graph.relations and not run.is_from_version_1
        is_compatible = is_compatible and feature_training.has_same_columns(run, job.run)
        source = run if is_compatible and run.settings["evidence"] == job.config.evidence else None
    if source:
        post_training.copy_reranker(source, job.run)
    else:
        state = SelfTrainingState.load(job.run) or SelfTrainingState()
        job.validation = post_training.fit_reranker_and_calibration(
            job.run, job.config, state.ranker_weights, state.cold_examples
        )


def _evaluate(job: Job) -> None:
    job.validation = post_training.evaluate_splits(
        job.run, job.config, job.plan.options.test, job.validation
    )


def _write_report(job: Job) -> None:
    write_report(job.run, job.validation, _describe_stop(job, Progress.load(job.run)))


def _export(job: Job) -> None:
    for format in job.plan.options.export:
        _log.info("%s", export_run(job.run, format))


_TRAINING_STAGES = (
    _choose_epochs,
    _generate_pseudo_labels,
    _collect_cold_examples,
    _train_features,
    _train_embedding,
    _refit,
)
ALL_STAGES = (*_TRAINING_STAGES, _fit_reranker, _evaluate, _write_report, _export)
# For teachers, searches, comparisons and audits, which need no probabilities or report.
EMBEDDING_STAGES = (_generate_pseudo_labels, _train_embedding, _evaluate_embedding, _save_metrics)
_SHARDED_STAGES = (_choose_epochs, _train_embedding, _evaluate_embedding, _refit, _save_metrics)
_RESUME_FILES = (
    *(filenames.MANIFEST, filenames.WEIGHTS, filenames.CHECKPOINT),
    *(filenames.REFIT_WEIGHTS, filenames.SELF_TRAINING_STATE),
)


def _describe_stop(job: Job, progress: Progress) -> Stop:
    epoch = progress.saved_epoch
    if job.validation_run and job.config.patience:
        return Stop(epoch, f"Trained for {epoch} epochs, the best number in a hold-out run.")
    if progress.best and progress.best is progress.start:
        return Stop(0, "No epoch did better than the starting weights, so they are kept.")
    if progress.stop_requested:
        cause = f"A callback stopped training after {progress.epochs} epochs"
    elif progress.is_early_stopped(job.config):
        cause = f"Stopped after {job.config.patience} validations with no better MRR"
    else:
        cause = f"Ran all {progress.epochs} epochs"
    return Stop(epoch, f"{cause}; the weights are from epoch {epoch}.")


@contextlib.contextmanager
def _translate_errors(plan: Plan) -> Iterator[None]:
    """Turns each expected failure into a message that says how to continue."""
    path, resume = plan.run.path, plan.run.resume_command
    try:
        yield
    except FloatingPointError:
        raise DivergenceError(
            "Training diverged: the loss or a weight is no longer finite. {} keeps the last finite "
            "state. Start again with a {learning_rate} below {:g}, or with some {regularization}.",
            *(path, plan.config.learning_rate),
        ) from None
    except KeyboardInterrupt:
        if not plan.options.run_dir:
            raise
        raise KeyboardInterrupt(f"Stopped and saved. Continue with {resume}.") from None
    except (OSError, tf.errors.ResourceExhaustedError) as error:
        if isinstance(error, tf.errors.OpError) and "GPU" in error.message:
            raise ParameterError(
                "The GPU ran out of memory. Free it and continue with {}, or start again with a "
                "lower {batch_size}, {negatives} or {dim}.",
                resume,
            ) from None
        raise UserError(
            f"Training failed in {path}: {str(error).rstrip('.')}. The last checkpoint is intact. "
            f"Fix the cause, then run {resume}."
        ) from None
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError):
        raise UserError(f"Lost a process of the cluster. Restart them all with {resume}.") from None
