"""Out-of-fold scores must not come from a member that has seen the fact from its other end."""

import numpy as np
import pytest

from tfkge.data.facts import FactIndex
from tfkge.reranking.config import ENSEMBLE_SIZE, get_fold
from tfkge.reranking.fit import Examples, fit_ensemble
from tfkge.reranking.query_sampling import QuerySample
from tfkge.reranking.scores import Shortlists

ENTITY_COUNT, LIST_SIZE = 300, 60


def make_symmetric_examples(column_count, last_column):
    """Random symmetric facts. The columns are noise that is equal from both ends of a pair."""
    random, ids = np.random.default_rng(0), np.arange(ENTITY_COUNT)
    offsets = np.delete(np.arange(LIST_SIZE + 1) - LIST_SIZE // 2, LIST_SIZE // 2)
    candidates = (ids[:, None] + offsets) % ENTITY_COUNT
    tails = candidates[ids, random.integers(LIST_SIZE, size=ENTITY_COUNT)]
    facts = np.column_stack([ids, 0 * ids, tails])
    answers = FactIndex.from_triples(np.vstack([facts, facts[:, ::-1]]), 1)
    noise = random.normal(size=(ENTITY_COUNT, ENTITY_COUNT, column_count)).astype(np.float32)
    features = np.tile((noise + noise.swapaxes(0, 1))[ids[:, None], candidates], (2, 1, 1))
    features[..., -1] = 0
    queries = np.column_stack([np.tile(ids, 2), np.arange(2).repeat(ENTITY_COUNT)])
    candidates = np.tile(candidates, (2, 1))
    shortlists = Shortlists(queries, candidates, 0.0 * candidates, np.zeros((len(queries), 1)))
    columns = ["score", *(f"noise_{x}" for x in range(column_count - 2)), last_column]
    sample = QuerySample(queries, np.ones(len(queries)), answers, 1.0)
    return Examples(shortlists, features, columns, sample, FactIndex(facts[:0]), is_dense=False)


def compute_out_of_fold_auc(examples):
    shortlists = fit_ensemble(examples, 1).shortlists
    percentiles = shortlists.scores.argsort(1).argsort(1) / (LIST_SIZE - 1)
    return percentiles[examples.sample.answers.contains(shortlists.to_triples())].mean()


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("is_large", [False, True])
def test_scores_of_random_facts_with_feature_columns_are_at_chance(is_large):
    examples = make_symmetric_examples(24, "encoder_gap")._replace(is_large=is_large)
    assert compute_out_of_fold_auc(examples) == pytest.approx(0.5, abs=0.05)
    # The control: members that train on the mirrors do memorise them.
    assert compute_out_of_fold_auc(examples._replace(is_reported=False)) > 0.6


@pytest.mark.slow
def test_scores_of_few_random_facts_are_at_chance():
    examples = make_symmetric_examples(40, "gap")
    assert compute_out_of_fold_auc(examples) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("stride", range(1, 13))
def test_regularly_spaced_ids_fill_every_fold(stride):
    counts = np.bincount(get_fold(np.arange(60) * stride), minlength=ENSEMBLE_SIZE)
    assert counts.min() >= 15
