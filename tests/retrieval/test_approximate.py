"""Approximate search finds most of the exact answers, and is refused where it cannot apply."""

import shutil

import numpy as np
import pytest

import tfkge
from tfkge.retrieval import approximate
from tfkge.storage.mapped_model import MappedRunModel
from tfkge.utils.errors import UserError

pytestmark = pytest.mark.slow


@pytest.fixture
def run(geo_run, tmp_path):
    return shutil.copytree(geo_run, tmp_path / "run")


def list_scores(predictor, **options):
    """Returns {(query, answer): score} for `predict_many` and for `neighbours`."""
    entities = predictor.entities.labels[::50]
    queries = [(x, "in_country", "?") for x in entities] + [("?", "borders", "Peru")]
    answers = predictor.predict_many(queries, evidence=False, **options)
    neighbors = predictor.neighbours(entities, **options)
    return [
        {tuple(row[:-1]): row[-1] for row in zip(*(table[x] for x in columns), strict=True)}
        for table, columns in [
            (answers, ["query", "head", "tail", "score"]),
            (neighbors, ["entity", "neighbour", "similarity"]),
        ]
    ]


@pytest.mark.parametrize(("scanned", "recalls"), [(10_000, (1, 1)), (500, (0.9, 1)), (1, (0, 0.9))])
def test_recall_follows_the_scanned_entities(run, monkeypatch, scanned, recalls):
    monkeypatch.setattr(approximate, "MAX_SCANNED_ENTITIES", scanned)
    predictor = tfkge.load(run)
    pairs = zip(list_scores(predictor, approximate=True), list_scores(predictor), strict=True)
    for actual, expected in pairs:
        shared = actual.keys() & expected.keys()
        assert len(actual) == len(expected)
        assert recalls[0] <= len(shared) / len(expected) <= recalls[1]
        np.testing.assert_allclose(*([x[key] for key in shared] for x in (actual, expected)), 1e-3)


def test_clusters_are_cached_until_the_weights_change(run, caplog):
    def count_clusterings():
        caplog.clear()
        with caplog.at_level("INFO", "tfkge"):
            assert len(tfkge.load(run).neighbours("Peru", approximate=True)) == 10
        return caplog.text.count("Clustering")

    assert [count_clusterings(), count_clusterings()] == [1, 0]
    shutil.copyfile(run / "weights.npz", run / "refit_weights.npz")
    assert count_clusterings() == 1
    (run / "index/cosine-refit_weights.npz").write_bytes(b"damaged")
    assert [count_clusterings(), count_clusterings()] == [1, 0]


def test_unwritable_cache_is_a_warning(run, caplog):
    (run / "index").touch()
    assert len(tfkge.load(run).neighbours("Peru", approximate=True)) == 10
    assert "will cluster the entities again" in caplog.text


def test_inapplicable_search_is_refused(run, geo_export, monkeypatch):
    predictor, options = tfkge.load(run), {"evidence": False, "approximate": True}
    extended = predictor.with_facts([("Annecy", "in_country", "France")])
    monkeypatch.setattr(MappedRunModel, "is_linear", False)
    for call, message in [
        (lambda: predictor.predict("Peru", "borders", approximate=True), "needs evidence=False"),
        (lambda: predictor.predict("Peru", tail="Chile", **options), "for a head or a tail"),
        (lambda: predictor.predict("Peru", "borders", **options), "those of affe are not"),
        (lambda: predictor.neighbours("Peru", candidates=["Chile"], approximate=True), "candid"),
        (lambda: extended.neighbours("Peru", approximate=True), "omit new_facts"),
        (lambda: tfkge.load(geo_export).neighbours("Peru", approximate=True), "run directory"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert not (run / "index").exists()
