"""The choice between the re-rankers with and without the columns of entity features."""

import dataclasses

import numpy as np
import pytest

from tfkge.reranking.config import RANKER_COLUMNS
from tfkge.reranking.entity_features import list_ranker_columns
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel
from tfkge.training import post_training
from tfkge.training.config import TrainingConfig

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.mark.parametrize(("cost", "keeps_features"), [(0.01, True), (0.3, False)])
def test_features_that_cost_mrr_significantly_get_no_weight(
    films_run, monkeypatch, cost, keeps_features
):
    model, evaluate = RunModel(Run.open(films_run), held_out=True), post_training._evaluate
    gains = iter([(0, 0), (cost - 0.2, cost + 0.2)])  # with the features, and then without

    def evaluate_with_fixed_ranks(*arguments):
        result = evaluate(*arguments)
        gain = np.resize(next(gains), len(result.ranks) // 2)
        ranks = 1 / (0.4 + np.tile(gain, 2))
        return dataclasses.replace(result, ranks=ranks, embedding_ranks=10 * ranks)

    monkeypatch.setattr(post_training, "_evaluate", evaluate_with_fixed_ranks)
    sample = post_training.sample_fitting_queries(model, model.run.graph.valid, 100, 1.0)
    post_training.fit_reranker(model, TrainingConfig.take(model.run.settings), sample)
    columns = slice(len(RANKER_COLUMNS), len(list_ranker_columns(model.feature_schema)))
    assert model.evidence.arrays["ranker_first"][:, columns].any() == keeps_features
