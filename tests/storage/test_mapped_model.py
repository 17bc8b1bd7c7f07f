"""A memory-mapped run gives the answers of the same run in memory."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import tfkge
from tfkge.data import Vocabulary, lazy_vocabulary
from tfkge.storage import mapped_facts, mapped_model
from tfkge.utils import files
from tfkge.utils.errors import UserError

pytestmark = pytest.mark.slow

LABELS = ["a", ",", "labels", "names", '"', "\\", 'x\\","y', "", "é\n", "http://x.org/Zoë", "]"]


@pytest.fixture
def run(geo_run, tmp_path):
    return shutil.copytree(geo_run, tmp_path / "run")


@pytest.fixture
def load_mapped(monkeypatch):
    def load_mapped(path, **options):
        with monkeypatch.context() as patch:
            patch.setattr(mapped_model, "_MIN_MAPPED_BYTES", 0)
            patch.setattr(files, "_MAX_BUFFERED_BYTES", 0)
            return tfkge.load(path, **options)

    return load_mapped


def assert_same_table(actual, expected):
    assert actual.columns == expected.columns
    for name in expected.columns:
        if name in ("score", "probability", "similarity"):
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4)
        else:
            assert list(actual[name]) == list(expected[name])


@pytest.mark.parametrize("held_out", [False, True])
def test_mapped_run_matches_the_run_in_memory(run, load_mapped, held_out):
    queries = [("Peru", "borders", "?"), ("?", "speaks", "Portuguese"), ("Lyon", "?", "Europe")]
    queries.append(("Lyon", "in_country", "Spain"))
    new_facts = [("Annecy", "in_country", "France")]
    predictors = load_mapped(run, held_out=held_out), tfkge.load(run, held_out=held_out)
    for call in [
        lambda x: x.predict_many(queries, evidence=False),
        lambda x: x.predict_many(queries, evidence=False, include_known=True),
        lambda x: x.predict_many(queries),
        lambda x: x.neighbours(["Lyon", "Peru"]),
        lambda x: x.with_facts(new_facts).predict("Annecy", "in_country", evidence=False),
        lambda x: x.with_facts(new_facts).neighbours("Annecy"),
    ]:
        assert_same_table(*map(call, predictors))


def test_one_query_loads_no_whole_table(run, load_mapped, monkeypatch):
    monkeypatch.setattr(lazy_vocabulary, "_DECODING_COST", 1)
    predictor = load_mapped(run)
    assert len(predictor.predict("Peru", "borders", evidence=False, include_known=True)) == 10
    assert len(predictor.neighbours("Peru")) == 10
    loaded = vars(predictor._model) | vars(predictor.run) | vars(predictor.entities)
    assert not {"bound_program", "known_facts", "graph", "labels"} & loaded.keys()


@pytest.mark.parametrize("name", ["graph.zip", "refit_weights.npz"])
def test_flipped_bit_is_reported(run, load_mapped, name):
    content = bytearray((run / name).read_bytes())
    content[len(content) // 2] ^= 1
    (run / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load_mapped(run).predict("Peru", "borders", evidence=False)


@pytest.mark.parametrize("name", ["graph.zip", "refit_weights.npz"])
def test_file_truncated_after_mapping_is_an_error(run, load_mapped, name):
    (predictor := load_mapped(run)).predict("Peru", "borders", evidence=False)
    (run / name).write_bytes(b"")
    with pytest.raises(UserError, match=f"{name} was overwritten after it was loaded"):
        predictor.predict("Chile", "borders", evidence=False)


def test_deleted_run_keeps_its_answers(run, geo_run, load_mapped):
    predictors = load_mapped(run), tfkge.load(geo_run)
    shutil.rmtree(run)
    assert_same_table(*(x.predict("Peru", "borders") for x in predictors))


def test_graph_of_another_run_is_refused(run, load_mapped):
    graph = tfkge.load(run).run.graph
    graph.regrouped(np.zeros(len(graph.all_triples()))).save(run / "graph.zip")
    with pytest.raises(UserError, match="belongs to another run"):
        load_mapped(run)


@pytest.mark.parametrize("names", [None, [*LABELS[1:], "last"]])
def test_lazy_vocabulary_matches_the_decoded_one(names, monkeypatch):
    monkeypatch.setattr(lazy_vocabulary, "_BLOCK_BYTES", 5)
    monkeypatch.setattr(lazy_vocabulary, "_DECODING_COST", 1)
    expected, ids = Vocabulary(LABELS, names=names), range(len(LABELS))
    lazy = lazy_vocabulary.LazyVocabulary(expected.to_bytes())
    assert (len(lazy), lazy.get_labels(ids)) == (len(LABELS), LABELS)
    assert [*map(lazy.readable, ids)] == [*map(expected.readable, ids)]
    assert lazy.id('x\\","y') == 6 and "labels" not in vars(lazy)
    texts = [*LABELS, "last", "Zoë", "missing", ":["]
    assert lazy.ids(texts).tolist() == expected.ids(texts).tolist()
    assert (lazy.labels, lazy.names, lazy.has_readable_names) == (LABELS, names, True)


@pytest.mark.parametrize("is_indexed", [False, True])
def test_mapped_facts_include_those_of_the_entities(is_indexed, monkeypatch):
    monkeypatch.setattr(mapped_facts, "_BLOCK_SIZE", 7)
    triples = np.random.default_rng(0).integers(0, 20, (100, 3), np.int32)
    facts = mapped_facts.MappedFacts([triples[:90], triples[:0], triples[90:]])
    if is_indexed:
        facts.build_index()
    for entities in ([], [3], [0, 19, 5], [12, 25]):
        expected = triples[np.isin(triples[:, ::2], entities).any(1)]
        assert {*map(tuple, facts.select(np.int32(entities)))} == {*map(tuple, expected)}


def test_run_of_format_2_is_mapped_too(load_mapped):
    path = Path(__file__).parents[1] / "fixtures/format-2/run"
    predictors = load_mapped(path), tfkge.load(path)
    assert isinstance(predictors[0]._model, mapped_model.MappedRunModel)
    assert_same_table(*(x.predict("person 8", "lives in", evidence=False) for x in predictors))
