"""Executes every notebook in a Jupyter kernel, install cell included, with nothing mocked.

This takes minutes and needs the packages of `requirements/colab.in`, so pytest collects the file
only when it is named. The last lines of `.ci/run` create the environment and run it.
"""

import csv
import json
import sys
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
CELL_TIMEOUT_SECONDS = 1200


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    """Returns a function that executes a notebook, then returns the value of `expression`."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("PIP_CONSTRAINT", str(ROOT / "requirements/colab.txt"))

    def execute_cells(name, expression, **parameters):
        notebook = nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)
        for cell in notebook.cells:
            cell.source = cell.source.replace('REPOSITORY = ""', f"REPOSITORY = {str(ROOT)!r}")
            if "parameters" in cell.metadata.get("tags", []):
                cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
        result_cell = nbformat.v4.new_code_cell(f"import json; print(json.dumps({expression}))")
        notebook.cells.append(result_cell)
        NotebookClient(notebook, timeout=CELL_TIMEOUT_SECONDS).execute(cwd=tmp_path)
        return json.loads(result_cell.outputs[-1].text)

    return execute_cells


def test_csv_to_tflite(run_notebook, tmp_path):
    quantized, trained = run_notebook("csv_to_tflite", "[quantized_metrics, trained_metrics]")
    assert trained["mrr"] > 0.6
    assert quantized["mrr"] == pytest.approx(trained["mrr"], abs=0.01)
    assert (tmp_path / "model.tflite").read_bytes()[4:8] == b"TFL3"
    with (tmp_path / "suggestions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 20 and rows[0]["because"]


def test_entity_features(run_notebook):
    expression = "[summary['mrr'].to_dict(), accuracy, baseline, [*suggestions['tail']]]"
    mrr, accuracy, baseline, continents = run_notebook("entity_features", expression)
    assert mrr["with_features"] > mrr["without_features"] > mrr["embedding"]
    assert accuracy > 0.5 > baseline
    assert continents[0] == "Europe"


def test_recommendations(run_notebook):
    columns, liked = run_notebook("recommendations", "[recommendations.to_dict('list'), LIKED]")
    assert len(columns["item"]) == 10 and not {*liked} & {*columns["item"]}
    assert {item.split()[0] for item in columns["item"]} == {"jazz", "folk"}
    assert all(0 < probability < 1 for probability in columns["probability"])
    assert any(reason.startswith("you like ") for reason in columns["because"])


def test_rotation_models(run_notebook):
    # The default dataset is a download, so this uses the bundled one.
    expression = "[summary['mrr'].tolist(), len(by_epoch.lines), by_relation.shape]"
    mrr, line_count, table_shape = run_notebook("rotation_models", expression, DATASET="geo")
    assert len(set(mrr)) == 4 and min(mrr) > 0.3
    assert (line_count, table_shape) == (4, [8, 5])


def test_hole_equals_complex(run_notebook):
    expression = "[(form.model.dim, form.metrics['valid']['mrr']) for form in forms.values()]"
    dimensions, mrr = zip(*run_notebook("hole_equals_complex", expression), strict=True)
    assert dimensions == (32, 32, 34, 35)
    assert mrr == pytest.approx([mrr[0]] * 4, abs=1e-3) and mrr[0] > 0.3


@pytest.mark.parametrize("path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem)
def test_every_notebook_is_executed(path):
    assert f"test_{path.stem}" in globals()


def test_environment_has_colab_versions():
    lines = (ROOT / "requirements/colab.in").read_text(encoding="utf-8").splitlines()
    expected = dict(line.split("==") for line in lines if "==" in line)
    assert {name: metadata.version(name) for name in expected} == expected
    assert sys.version_info[:2] == (3, 13)
