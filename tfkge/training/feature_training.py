"""The stage that indexes a run's entity features and trains their encoder."""

import numpy as np

from tfkge.features.encoder import Weights, build_encoder_arrays
from tfkge.features.encoder_training import fit_encoder, reindex_weights
from tfkge.features.index import build_feature_index
from tfkge.features.preprocessing import Preprocessed, preprocess
from tfkge.features.pretrained import load_word_vectors
from tfkge.features.reasons import fit_reason_scores
from tfkge.storage import Run, arrays
from tfkge.storage.run_directory import FEATURE_ENCODER, FEATURE_INDEX, REFIT_FEATURE_ENCODER
from tfkge.training.config import TrainingConfig
from tfkge.utils.files import copy_file, write_atomically
from tfkge.utils.progress import make_progress_reporter

_FINE_TUNING_FRACTION = 0.2  # of the epochs


def train_features(run: Run, config: TrainingConfig) -> None:
    """Writes those of the feature index and the encoder's weights that `run` needs and lacks.

    The encoder of a warm start, and that of a refit, is fine-tuned from the one before it.
    """
    graph, features = run.graph, run.graph.features
    assert features
    table, num_relations = preprocess(features), len(graph.relations)

    def fit(name: str, facts: np.ndarray, initial_weights: Weights | None) -> None:
        is_pretrained = config.text_encoder and initial_weights is None
        vectors = load_word_vectors(config.text_encoder, features) if is_pretrained else None
        fraction = 1.0 if initial_weights is None else _FINE_TUNING_FRACTION
        report = make_progress_reporter("Training the feature encoder")
        weights = fit_encoder(
            table,
            facts,
            num_relations,
            epochs=config.feature_epochs * fraction,
            dim=config.feature_dim,
            seed=config.seed,
            initial_weights=initial_weights,
            word_vectors=vectors,
            on_progress=lambda fraction, _: report(fraction),
        )
        names = [key.removeprefix("encoder_") for key in build_encoder_arrays(weights)]
        arrays.write(run.path / name, weights, {"inference": names})

    if not run.has_file(FEATURE_ENCODER):
        fit(FEATURE_ENCODER, graph.train, _read_source_weights(run, config, table))
    if config.refit and not run.has_file(REFIT_FEATURE_ENCODER):
        fit(REFIT_FEATURE_ENCODER, graph.all_triples(), arrays.read(run.get_file(FEATURE_ENCODER)))
    if not run.has_file(FEATURE_INDEX):
        index = build_feature_index(table)
        index |= fit_reason_scores(table.schema, index, graph.train, num_relations)
        arrays.write(run.path / FEATURE_INDEX, index, {"columns": table.schema.to_json()})


def adopt_encoder(holdout_run: Run, run: Run) -> None:
    """Gives `run` the encoder that `holdout_run` has refitted on the same training facts."""
    if holdout_run.has_file(REFIT_FEATURE_ENCODER):
        with write_atomically(run.path / FEATURE_ENCODER) as temporary:
            copy_file(holdout_run.get_file(REFIT_FEATURE_ENCODER), temporary)


def has_same_columns(source: Run, run: Run) -> bool:
    """Tests whether a re-ranker of `source` can read the entity features of `run`."""
    first, second = (
        x.has_file(FEATURE_INDEX) and arrays.read_metadata(x.get_file(FEATURE_INDEX))
        for x in (source, run)
    )
    return first == second


def _read_source_weights(run: Run, config: TrainingConfig, table: Preprocessed) -> Weights | None:
    """Reads the encoder of `config.warm_start`, if it has one of the same shape."""
    if not config.warm_start or not (source := Run.open(config.warm_start)).has_file(FEATURE_INDEX):
        return None
    # A refit has learnt facts that this run may hold out.
    is_refit = source.is_refit and not len(run.graph.valid) + len(run.graph.test)
    weights = arrays.read(source.get_file(REFIT_FEATURE_ENCODER if is_refit else FEATURE_ENCODER))
    columns = arrays.read_metadata(source.get_file(FEATURE_INDEX))["columns"]
    if columns != table.schema.to_json() or weights["vectors"].shape[1] != config.feature_dim:
        return None
    entities = source.graph.entities.exact_ids(run.graph.entities)
    return reindex_weights(weights, entities, source.graph.relations.exact_ids(run.graph.relations))
