"""Training through to answers, as users do it."""

import logging
import os
import pickle
import shlex

import numpy as np
import pytest
from synthetic import to_labels

import tfkge
from tfkge import UserError, convert, predict, train

pytestmark = pytest.mark.slow

FACTS = [(i, step, (i + step) % 24) for i in range(24) for step in range(1, 5)]
MARKUP = ["</title><script>alert(1)</script>", '"><img src=x>', "=1+1", "$map it's"]


@pytest.fixture(scope="module")
def hole(cached_artifact):
    """A refitted HolE, with integer labels."""
    settings = {"model": "hole", "dim": 6, "epochs": 4, "eval_every": 2, "progress": False}
    return tfkge.load(
        cached_artifact("hole-run", lambda x: tfkge.fit(FACTS, run_dir=x, **settings))
    )


def test_integers_are_labels(hole):
    result = hole.predict(head=3, relation=1, candidates=np.arange(5, 9))
    assert sorted(result["tail"]) == ["5", "6", "7", "8"]
    assert list(hole.predict_many(np.array(FACTS[:2]))) == list(
        hole.predict_many([("0", "1", "1"), ("0", "2", "2")])
    )
    assert hole.neighbours(3)["entity"] == ["3"] * 10
    assert hole.discover(1)["relation"] == ["1"] * 10


def test_vectors_are_the_rows_of_the_models_tables(hole):
    model, count = hole.model, len(hole.relations)
    np.testing.assert_array_equal(hole.vectors(hole.entities), model.entity_table.numpy())
    table = model.scorer.relation_table.numpy()
    np.testing.assert_array_equal(hole.relation_vectors(hole.relations), table[:count])
    np.testing.assert_array_equal(hole.relation_vectors(2, reciprocal=True), table[[count + 1]])


def test_changed_keras_model_affects_only_predictor_from_keras(hole, tmp_path, caplog):
    predictor = tfkge.load(hole.run.path, held_out=True)
    original = predictor.vectors(predictor.entities)
    predictor.model.entity_table.assign(-original)
    for result, expected in [
        (predictor, original),
        (tfkge.from_keras(predictor.model, predictor.run.graph), -original),
    ]:
        directory = tmp_path / str(id(result))
        saved = tfkge.load(result.save(directory / "run"), held_out=True)
        with np.load(result.export(directory / "model.npz").path) as file:
            labels, exported = file["entity_labels"].tolist(), file["entity_vectors"]
        np.testing.assert_array_equal(exported, expected[predictor.entities.ids(labels)])
        for model in (result, saved):
            np.testing.assert_array_equal(model.vectors(predictor.entities), expected)
        assert result.evaluate().metrics == pytest.approx(result.metrics["test"])
    assert sum("predictor.model is a copy" in message for message in caplog.messages) == 2


def test_invalid_keras_arguments_raise_user_error(hole):
    with pytest.raises(UserError, match="from_keras"):
        tfkge.Predictor(hole.model)
    with pytest.raises(UserError, match="held_out=True"):  # it has learnt the test facts
        tfkge.from_keras(hole.model, hole.run.graph)
    with pytest.raises(UserError, match="24 entities"):
        tfkge.from_keras(hole.model, tfkge.load_graph("geo"))


def test_held_out_run_predicts_test_facts_at_their_evaluated_ranks(geo_run, geo_export, capsys):
    predictor = tfkge.load(geo_run, held_out=True)
    graph, result = predictor.run.graph, predictor.evaluate()
    top_ranked = result.queries[(result.ranks == 1) & (result.queries[:, 1] < len(graph.relations))]
    facts = to_labels(graph, top_ranked[:100])
    answers = predictor.predict_many(
        [(head, relation, "?") for head, relation, _ in facts], top_k=20
    )
    assert set(facts) <= set(
        zip(answers["head"], answers["relation"], answers["tail"], strict=True)
    )

    head, relation, tail = facts[0]
    for flags, is_listed in [(["--held_out"], True), ([], False)]:
        predict.main(
            [f"--model_path={geo_run}", f"--head={head}", f"--relation={relation}", *flags]
        )
        assert (f"\t{relation}\t{tail}\t" in capsys.readouterr().out) == is_listed
    with pytest.raises(UserError, match="needs a run directory"):
        tfkge.load(geo_export, held_out=True)


def test_pickling_points_to_save(hole):
    with pytest.raises(TypeError, match="save"):
        pickle.dumps(hole)


def test_converted_run_and_its_export_match_source_run(hole, tmp_path):
    saved = hole.save(tmp_path / "hole")
    convert.main([f"--model_path={saved}", "--to=complex", f"--run_dir={tmp_path}/complex"])
    converted = tfkge.load(tmp_path / "complex")
    assert (converted.run.settings["model"], converted.model.dim) == ("complex", 8)
    assert converted.metrics["valid"] == pytest.approx(hole.metrics["valid"], rel=0.02)
    assert (tmp_path / "complex" / "report.html").exists()
    unknown = [(head, relation, (tail + 9) % 24) for head, relation, tail in FACTS]
    for column in ("score", "probability"):
        expected = hole.score(unknown)[column]
        result = converted.score(unknown)[column]
        np.testing.assert_allclose(result, expected, atol=1e-2 * expected.std())

    served = tfkge.load(converted.export(tmp_path / "served", "saved_model", held_out=True).path)
    for model in (converted, served):
        result = model.evaluate(dataset=FACTS).metrics
        assert result == pytest.approx(hole.metrics["test"], rel=0.02)
    assert len(served.predict(None, 1, 3)) == len(served.discover(1)) == 10
    with pytest.raises(UserError, match="a model's file"):
        output = f"--output={tmp_path}/served/1/saved_model.pb"
        predict.main([f"--model_path={tmp_path}/served", "--head=1", "--relation=1", output])


def test_two_column_file_trains_and_predicts(tmp_path, caplog, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = "".join(f"{MARKUP[h % 4]}{h}\t{MARKUP[t % 4]}{t}\n" for h, _, t in FACTS)
    (likes := tmp_path / "likes.tsv").write_text(pairs)
    flags = ["--valid_fraction=0", "--test_fraction=0", "--epochs=1", "--dim=1", "--model=distmult"]
    with caplog.at_level(logging.INFO, "tfkge"):
        train.main(["--dataset=likes.tsv", "--run_dir=run", "--export=npz", *flags])
    assert "embeddings.npz" in caplog.text
    assert sum("evidence=True adds" in message for message in caplog.messages) == 1
    suggested = shlex.split(caplog.messages[-1].removeprefix("  python -m tfkge.predict"))
    predict.main(suggested)
    assert capsys.readouterr().out.count(f"\t{MARKUP[0]}0\tlikes\t") == 10

    with pytest.raises(UserError, match="would replace the run's dataset"):
        predict.main([*suggested, f"--output={likes}"])
    assert likes.read_text() == pairs

    # Whatever a file of two columns is called, it can only mean the model's one relation.
    (tmp_path / "me.tsv").write_text(f"me\t{MARKUP[2]}2\n")
    (tmp_path / "ask.tsv").write_text("me\t?\n")
    predict.main(["--model_path=run", "--new_facts=me.tsv", "--queries=ask.tsv"])
    assert capsys.readouterr().out.count("\tme\tlikes\t") == 10


@pytest.mark.skipif("TFKGE_ARCHIVES" not in os.environ, reason="needs CoDEx-S in TFKGE_ARCHIVES")
@pytest.mark.usefixtures("skip_report_and_conversion")
@pytest.mark.extended
def test_codex_is_calibrated_and_classified_by_its_verified_negatives():
    predictor = tfkge.fit("codex_s", epochs=5, eval_every=0, evidence=False, progress=False)
    result = predictor.evaluate()
    assert "lacks 10% of the true facts" in predictor.assumption
    assert result.classification["triples"] == 2 * 1828
    assert result.classification["accuracy"] > 0.75
