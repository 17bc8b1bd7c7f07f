"""What earlier releases stored must open. Never rewrite a fixture; add one for each new version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfkge
from tfkge.storage import arrays

FIXTURES = Path(__file__).with_name("fixtures")
DIRECTORIES = sorted(FIXTURES.glob("format-*"))
MODELS = [path for x in DIRECTORIES for path in x.iterdir() if path.name != "answers.json"]
SELF_TRAINED = FIXTURES / "format-2-self-trained/run"
NEW_FACT = ("newcomer", "married to", "person 8")

for_each_fixture = pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)


class EpochEnded(Exception):
    pass


def train_one_epoch(*dataset, **settings):
    """Returns the loss of the first new epoch, and skips the rest of the run."""

    def stop(record):
        raise EpochEnded(record["loss"])

    with pytest.raises(EpochEnded) as ended:
        tfkge.fit(*dataset, on_epoch=stop, progress=False, **settings)
    return ended.value.args[0]


def assert_same_metrics(actual, stored):
    """Later releases report more metrics."""
    assert {name: actual[name] for name in stored} == pytest.approx(stored)


def copy_without_pseudo_labels(destination):
    path = shutil.copytree(SELF_TRAINED, destination) / "lessons.npz"
    stored = arrays.read(path)
    emptied = {name: stored[name][:0] for name in ("guesses", "answers")}
    arrays.write(path, stored | emptied, arrays.read_metadata(path))
    return destination


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_answers_match_the_recorded_ones(path):
    recorded = json.loads(path.with_name("answers.json").read_text(encoding="utf-8"))
    answers = tfkge.load(path).predict_many(recorded["queries"], top_k=3, include_known=True)
    expected = recorded[path.name]
    assert (answers["head"], answers["tail"]) == (expected["head"], expected["tail"])
    for column in ("score", "probability"):
        np.testing.assert_allclose(answers[column], expected[column], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_settings_without_split_by_mean_triple(name):
    assert tfkge.load(FIXTURES / name / "run").run.settings["split_by"] == "triple"


@pytest.mark.slow
@for_each_fixture
@pytest.mark.extended
def test_run_evaluates_and_resumes(directory, tmp_path, request):
    if directory.name not in ("format-1", "format-2"):
        request.getfixturevalue("skip_report_and_conversion")
    stored = tfkge.load(directory / "run")
    assert_same_metrics(stored.evaluate().metrics, stored.metrics["test"])
    copy = shutil.copytree(directory / "run", tmp_path / "run")
    overrides = {"epochs": stored.run.settings["epochs"] + 2, "patience": 0}
    resumed = tfkge.fit(run_dir=copy, resume=True, progress=False, **overrides)
    count = len(stored.history)
    assert resumed.history[:count] == stored.history
    assert resumed.history[count]["loss"] < 1.2 * stored.history[-1]["loss"]
    # Training keeps the best embedding. The re-ranker is fitted again, and may be slightly worse.
    before, after = (x.metrics.get("embedding", x.metrics)["valid"] for x in (stored, resumed))
    assert after["mrr"] >= before["mrr"] - 1e-6
    assert "calibration.json" in json.loads((copy / "run.json").read_text())["finished_with"]


@pytest.mark.parametrize("name", ["run", "model.tflite"])
def test_version_2_folds_in_and_explains_a_new_entity_as_recorded(name):
    expected = json.loads((FIXTURES / "format-2/answers.json").read_text())[name]["newcomer"]
    extended = tfkge.load(FIXTURES / "format-2" / name).with_facts([NEW_FACT])
    answers = extended.predict("newcomer", "lives in", top_k=2, explain=True)
    paths = [[[*map(list, path["facts"])] for path in reasons] for reasons in answers["because"]]
    assert (answers["tail"], paths) == (expected["tail"], expected["because"])


@pytest.mark.parametrize("name", ["run", "model.tflite"])
def test_version_3_answers_for_a_new_entity_by_its_features_as_recorded(name):
    expected = json.loads((FIXTURES / "format-3/answers.json").read_text())[name]["newcomer"]
    row = {"entity": "newcomer", "description": "a person from town 2", "type": "person"}
    extended = tfkge.load(FIXTURES / "format-3" / name).with_entities([row])
    answers = extended.predict("newcomer", "lives in", top_k=2)
    assert answers["tail"] == expected["tail"]
    np.testing.assert_allclose(answers["probability"], expected["probability"], atol=1e-3)


@pytest.mark.parametrize("name", ["run", "model.tflite"])
def test_version_4_has_its_svd_columns_and_its_cold_start_head(name):
    recorded = json.loads((FIXTURES / "format-4/answers.json").read_text())
    model = tfkge.load(FIXTURES / "format-4" / name)
    suggestions = model.predict_many(recorded["queries"], top_k=3)
    extended = model.with_entities([{"entity": "newcomer", "genre": "horror"}])
    newcomer = extended.predict(None, "likes", "newcomer", top_k=2, explain=True)
    for actual, key in (suggestions, "suggestions"), (newcomer, "newcomer"):
        expected = recorded[name][key]
        assert actual["head"] == expected["head"]
        np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-3)
    assert "which has this answer" in newcomer["because"][0][0]["text"]


@pytest.mark.slow
@pytest.mark.extended
def test_new_export_of_a_version_3_run_keeps_its_reasons_from_features(tmp_path):
    stored = tfkge.load(FIXTURES / "format-3/run")
    exported = tfkge.load(stored.export(tmp_path / "model.tflite", include_facts=True).path)
    row = {"entity": "newcomer", "description": "a person from town 2", "type": "person"}
    expected, actual = (
        x.with_entities([row]).predict("newcomer", "lives in", top_k=2, explain=True)
        for x in (stored, exported)
    )
    assert actual["because"] == expected["because"] and actual["because"][0]
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.extended
def test_new_export_of_a_version_4_run_keeps_its_validation_folds(tmp_path):
    stored = tfkge.load(FIXTURES / "format-4/run")
    path = stored.export(tmp_path / "model.tflite", include_facts=True, held_out=True).path
    metrics = tfkge.load(path).evaluate(dataset=stored.run.path, split="valid").metrics
    assert metrics["mrr"] == pytest.approx(stored.metrics["valid"]["mrr"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_a_warm_start_without_validation_factorises_its_own_facts(tmp_path):
    source = tfkge.load(FIXTURES / "format-4/run")
    facts = [("newcomer", "likes", f"film {4 * i + 1}") for i in range(12)]
    settings = {"valid_fraction": 0, "test_fraction": 0, "epochs": 1, "progress": False}
    tfkge.fit(facts, warm_start=source.run.path, add_facts=True, run_dir=tmp_path, **settings)
    model = tfkge.load(tmp_path)
    vectors = arrays.read(tmp_path / "evidence.npz")["svd_vectors"]
    assert vectors[2 * model.entities.id("newcomer") + 3].any()
    assert {int(x.split()[1]) % 4 for x in model.predict("newcomer", "likes")["tail"]} == {1}


@pytest.mark.slow
@pytest.mark.extended
def test_new_export_of_a_version_2_run_keeps_its_calibration_network(tmp_path):
    recorded = json.loads((FIXTURES / "format-2/answers.json").read_text(encoding="utf-8"))
    stored = tfkge.load(FIXTURES / "format-2/run")
    exported = tfkge.load(stored.export(tmp_path / "model.tflite", include_facts=True).path)
    answers = exported.predict_many(recorded["queries"], top_k=3, include_known=True)
    np.testing.assert_allclose(answers["probability"], recorded["run"]["probability"], atol=1e-3)


@pytest.mark.slow
def test_export_of_a_version_1_run_has_its_metrics_under_new_ids(tmp_path, caplog):
    stored = tfkge.load(FIXTURES / "format-1-vacancies/run")
    exported = tfkge.load(stored.export(tmp_path / "model.tflite").path)
    assert exported.entities.labels == sorted(stored.entities.labels) != stored.entities.labels
    assert_same_metrics(exported.evaluate(dataset=stored.run.path).metrics, stored.metrics["test"])
    assert not caplog.text  # the run's splits are recognized as the export's own


@pytest.mark.slow
@for_each_fixture
@pytest.mark.usefixtures("skip_report_and_conversion")
def test_run_can_warm_start_another(directory):
    stored = tfkge.load(directory / "run").run
    frozen = {"epochs": 1, "learning_rate": 1e-9, "evidence": False, "progress": False}
    started = tfkge.fit(directory / "run", warm_start=directory / "run", **frozen).run
    source, facts = stored.build_model(held_out=True), stored.graph.train
    if source.architecture["options"].get("vacancy"):  # which no new run has
        source.entity_table.assign(source.entity_table.numpy() * (np.arange(32) < 30))
    # Not all, as version 1's AffE treated a tail with nearly the head's vector as the head.
    actual = started.build_model(held_out=True)(facts)
    assert np.isclose(actual, source(facts), atol=1e-3).mean() > 0.98


@pytest.mark.slow
def test_resume_trains_on_the_stored_pseudo_labels(tmp_path):
    copies = [shutil.copytree(SELF_TRAINED, tmp_path / name) for name in ("first", "second")]
    first, second, without = (
        train_one_epoch(run_dir=run, resume=True, epochs=14)
        for run in (*copies, copy_without_pseudo_labels(tmp_path / "without"))
    )
    assert first == second != pytest.approx(without, rel=0.01)
    assert (copies[0] / "lessons.npz").read_bytes() == (SELF_TRAINED / "lessons.npz").read_bytes()


@pytest.mark.slow
def test_warm_start_takes_over_the_stored_pseudo_labels(tmp_path):
    settings = {"epochs": 2, "eval_every": 0}
    loss = train_one_epoch(
        SELF_TRAINED, warm_start=SELF_TRAINED, run_dir=tmp_path / "new", **settings
    )
    actual, expected = (
        arrays.read(run / "lessons.npz") for run in (tmp_path / "new", SELF_TRAINED)
    )
    assert len(expected["guesses"]) and len(expected) > 2  # the re-ranker's weights too
    np.testing.assert_equal(actual, expected)
    source = copy_without_pseudo_labels(tmp_path / "without")
    assert train_one_epoch(source, warm_start=source, **settings) != pytest.approx(loss, rel=0.01)


@pytest.mark.parametrize("how", ["resume", pytest.param("warm_start", marks=pytest.mark.slow)])
def test_missing_pseudo_labels_stop_training_but_not_prediction(how, tmp_path):
    run = shutil.copytree(SELF_TRAINED, tmp_path / "run")
    (run / "lessons.npz").unlink()
    assert tfkge.load(run).predict("Lyon", "in_country", include_known=True)["tail"][0] == "France"
    settings = {"run_dir": run, "resume": True} if how == "resume" else {"warm_start": run}
    with pytest.raises(tfkge.UserError, match=r"lessons\.npz is missing"):
        tfkge.fit(run, epochs=14, progress=False, **settings)
