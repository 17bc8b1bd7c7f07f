"""New entities by their features: from a run, from its exports, and on a device."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from exporting import runtimes
from features.feature_tables import GENRES

import tfkge
from tfkge.data.lists import read_new_entities
from tfkge.exporting import open_export
from tfkge.features.preprocessing import prepare_raw_input
from tfkge.predict import main
from tfkge.serving.protocol import HEADS, MAX_NEW_FACTS, NO_ID, TAILS
from tfkge.storage import arrays
from tfkge.utils.errors import UserError

pytestmark = pytest.mark.slow

NEW_FILM = {"label": "premiere", "name": "horror story", "genre": "horror", "year": 1990}


def has_genre(labels, genre):
    return np.mean([GENRES[int(label.split()[1]) % 6] == genre for label in labels])


@pytest.fixture(scope="module")
def run(films_run):
    return tfkge.load(films_run)


@pytest.fixture(params=["run", "tflite"])
def predictor(request, run):
    return run if request.param == "run" else tfkge.load(request.getfixturevalue("films_export"))


def test_a_new_entity_is_a_query_and_an_answer(predictor):
    extended = predictor.with_entities([NEW_FILM])
    assert has_genre(extended.predict(None, "likes", "premiere")["head"], "horror") >= 0.9
    scores = extended.score([(f"user {i}", "likes", "premiere") for i in range(6)])["probability"]
    assert scores.argmax() == GENRES.index("horror")
    answers = extended.predict(
        "user 2", "likes", top_k=100, candidates="genre=horror", explain=True
    )
    reasons = answers["because"][answers["tail"].index("premiere")]
    assert any(x["feature"] == "genre" and x["text"].endswith('genre "horror".') for x in reasons)
    assert "premiere" not in predictor.entities.labels


def test_new_entity_is_calibrated_without_self_training(run):
    """A user likes exactly 8 of the 60 films of one genre, and most of those are known."""
    assert not run.run.settings["self_training"]
    assert arrays.read(run.run.path / "evidence.npz")["ranker_cold"][HEADS].any()
    users = [f"user {index}" for index in range(240)]
    answers = run.with_entities([NEW_FILM]).predict(
        None, "likes", "premiere", top_k=len(users), candidates=users
    )
    is_fan = np.array([has_genre([user], "horror") for user in answers["head"]], bool)
    assert 0.02 < answers["probability"][is_fan].mean() < 8 / 60
    assert answers["probability"][~is_fan].mean() < 0.002


def test_facts_and_features_combine_in_either_order(predictor):
    facts = [("user 2", "likes", "premiere"), ("newcomer", "likes", "premiere")]
    first = predictor.with_entities([NEW_FILM]).with_facts(facts)
    second = predictor.with_facts(facts).with_entities([NEW_FILM])
    answers, expected = (x.predict("newcomer", "likes") for x in (first, second))
    assert answers["tail"] == expected["tail"] and has_genre(answers["tail"], "horror") >= 0.9
    np.testing.assert_allclose(answers["score"], expected["score"], atol=1e-4)


def test_a_fact_may_link_only_to_an_entity_that_has_only_features(run):
    extended = run.with_entities([NEW_FILM]).with_facts([("newcomer", "likes", "premiere")])
    assert has_genre(extended.predict("newcomer", "likes")["tail"], "horror") >= 0.9


def test_rows_that_add_nothing_are_reported(run, caplog):
    extended = run.with_entities([{"label": "film 3", "genre": "drama"}, {"label": "blank"}])
    assert len(extended.entities) == len(run.entities)
    assert "'film 3'" in caplog.text and "'blank'" in caplog.text


def test_a_model_without_features_refuses_new_entities():
    model = tfkge.load(Path(__file__).parents[1] / "fixtures/format-2/model.tflite")
    with pytest.raises(UserError, match="reads no entity features"):
        model.with_entities([NEW_FILM])


def test_the_command_takes_new_entities(run, tmp_path):
    table, output = tmp_path / "new.csv", tmp_path / "answers.jsonl"
    table.write_text("label,genre\npremiere,western\n")
    query = "--relation=likes", "--tail=premiere", f"--new_entities={table}", f"--output={output}"
    main([f"--model_path={run.run.path}", *query])
    heads = [json.loads(line)["head"] for line in output.read_text().splitlines()]
    assert has_genre(heads, "western") >= 0.9


def prepare_inputs(export, row):
    features = read_new_entities([row], export.feature_formats)[1]
    return dict(
        zip(("terms", "values"), prepare_raw_input(export.feature_schema, features), strict=True)
    )


def call_suggest(export, signature, direction, new_facts=(), **inputs):
    padded = [*new_facts, *[[NO_ID] * 3] * (MAX_NEW_FACTS - len(new_facts))]
    query = {"relations": [0], "directions": [direction], "ranks": range(10), "include_known": [0]}
    return export.call(signature, new_facts=padded, **query, **inputs)


def test_the_device_signatures_agree_with_python(films_export):
    export, predictor = open_export(films_export), tfkge.load(films_export)
    inputs = prepare_inputs(export, NEW_FILM)
    outputs = call_suggest(export, "suggest_from_features", HEADS, **inputs)
    expected = predictor.with_entities([NEW_FILM]).predict(None, "likes", "premiere")
    # Python rounds the new rows to int8.
    np.testing.assert_allclose(outputs["scores"][0], expected["score"], atol=0.1)
    assert has_genre(export.entities.get_labels(outputs["ids"][0]), "horror") >= 0.9

    unknown = prepare_inputs(export, {"label": "premiere", "genre": "opera"})
    assert (call_suggest(export, "suggest_from_features", HEADS, **unknown)["ids"] == NO_ID).all()

    new_facts = [[0, TAILS, export.entities.id(f"film {i}")] for i in (1, 7)]
    outputs = call_suggest(export, "suggest", TAILS, new_facts, entities=[NO_ID])
    assert has_genre(export.entities.get_labels(outputs["ids"][0]), "drama") >= 0.9
    assert (outputs["feature_reasons"][:, 0, 0] != NO_ID).any()


@pytest.mark.skipif("TFKGE_OLD_RUNTIMES" not in os.environ, reason="needs TFKGE_OLD_RUNTIMES")
def test_old_runtimes_give_the_same_outputs(films_export):
    expected = runtimes.call_signatures(films_export)
    assert (expected["suggest_from_features/1/ids"] != NO_ID).all()
    for python in os.environ["TFKGE_OLD_RUNTIMES"].split(os.pathsep):
        (actual,) = runtimes.call_signatures_in(python, [films_export])
        # Rounding changes which entities are last on a shortlist, so lists need only overlap.
        differences = runtimes.list_differences(actual, expected, tolerance=0.02)
        assert not [x for x in differences if not x.startswith(("shortlist", "top_k", "suggest"))]
        for name in (x for x in expected if x.startswith("suggest") and x.endswith("/ids")):
            assert np.isin(actual[name], expected[name]).mean() >= 0.8, name


@pytest.mark.extended
def test_a_saved_model_answers_as_its_run(run, tmp_path):
    run.export(tmp_path / "model", "saved_model", include_facts=True)
    models = run, tfkge.load(tmp_path / "model")
    query = None, "likes", "premiere"
    expected, actual = (x.with_entities([NEW_FILM]).predict(*query, explain=True) for x in models)
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-3)
    assert actual["because"][0] == expected["because"][0]
