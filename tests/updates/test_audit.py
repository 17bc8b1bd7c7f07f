import json
from pathlib import Path

import numpy as np
import pytest

import tfkge
from tfkge import UserError, audit

pytestmark = pytest.mark.slow

CITIES, COUNTRIES, CONTINENTS, ERRORS = 400, 20, 5, 10


def make_facts():
    """Cities in countries on continents. The first few cities are put on the wrong one."""
    facts = [(f"country {i}", "in_continent", f"land {i % CONTINENTS}") for i in range(COUNTRIES)]
    for city, country in enumerate(np.arange(CITIES) % COUNTRIES):
        facts += [
            (f"city {city}", "in_country", f"country {country}"),
            (f"city {city}", "in_time_zone", f"zone {country}"),
            (f"city {city}", "speaks", f"language {country}"),
            (f"city {city}", "in_continent", f"land {(country + (city < ERRORS)) % CONTINENTS}"),
        ]
    return facts


@pytest.mark.usefixtures("skip_report_and_conversion")
@pytest.mark.extended
def test_injected_errors_rank_first_with_true_answer_and_no_strong_path(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("tfkge.workflows.audit.FOLDS", 3)
    settings = {"dim": 8, "epochs": 60, "patience": 0, "evidence": False, "refit": False}
    tfkge.fit(make_facts(), run_dir=tmp_path / "run", progress=False, **settings)
    audit.main([f"--model_path={tmp_path / 'run'}", "--top_k=10", "--explain", "--format=jsonl"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["doubt"] for row in rows] == sorted((row["doubt"] for row in rows), reverse=True)
    wrong = {(f"city {city}", "in_continent") for city in range(ERRORS)}
    injected = [row for row in rows if (row["head"], row["relation"]) in wrong]
    assert len(injected) >= 7
    for row in injected:
        assert (row["likelier"], row["instead_of"]) == (f"land {int(row['head'][5:]) % 5}", "tail")
        assert all(path["confidence"] < 0.3 for path in row["because"])


@pytest.mark.usefixtures("skip_report_and_conversion")
@pytest.mark.extended
def test_finds_errors_that_only_entity_features_contradict(monkeypatch):
    monkeypatch.setattr("tfkge.workflows.audit.FOLDS", 3)
    random, facts = np.random.default_rng(0), []
    cities = [f"city {index}" for index in range(CITIES)]
    continents = random.integers(CONTINENTS, size=CITIES)
    for index, (city, continent) in enumerate(zip(cities, continents, strict=True)):
        facts += [
            (city, "in_continent", f"land {(continent + (index < ERRORS)) % CONTINENTS}"),
            (city, "has_climate", f"climate {random.integers(2)}"),
            (city, "has_size", f"size {random.integers(2)}"),
        ]
    features = {"entity": cities, "region": [f"region {x}" for x in continents]}
    predictor = tfkge.fit(
        facts, entity_features=features, dim=8, epochs=30, refit=False, progress=False
    )
    table = predictor.audit(top_k=ERRORS, progress=False)
    expected = {(cities[x], "in_continent", f"land {continents[x]}") for x in range(ERRORS)}
    actual = zip(table["head"], table["relation"], table["likelier"], strict=True)
    assert len(expected.intersection(actual)) >= 7


@pytest.mark.usefixtures("skip_report_and_conversion")
@pytest.mark.extended
@pytest.mark.parametrize("name", ["format-1-rot2l", "format-2"])
def test_audits_run_of_earlier_format(name, monkeypatch):
    monkeypatch.setattr("tfkge.workflows.audit.FOLDS", 2)
    predictor = tfkge.load(Path(__file__).parents[1] / "fixtures" / name / "run")
    doubts = np.array(predictor.audit(top_k=20, progress=False)["doubt"])
    assert len(doubts) == 20 and 1 >= doubts[0] > doubts[-1] > 0


def test_export_cannot_be_audited(geo_export):
    with pytest.raises(UserError, match="run"):
        tfkge.load(geo_export).audit()
