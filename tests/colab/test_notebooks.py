"""Static checks of the notebooks, and their install cell. `run_notebooks.py` executes them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "colab").glob("*.ipynb"))


def read_code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def read_install_source(path):
    cell = read_code_cells(path)[0]
    assert cell["metadata"]["tags"] == ["install"]
    return "".join(cell["source"])


@pytest.fixture
def run_install_cell(monkeypatch):
    """Returns a function that runs the cell with pip mocked, and returns pip's requirements."""

    def run_cell(repository, installed_versions, has_gpu=False):
        def find_distributions(name):
            version = installed_versions.get(name)
            return [SimpleNamespace(version=version)] if version else []

        commands = []
        monkeypatch.setattr("importlib.metadata.distributions", find_distributions)
        monkeypatch.setattr("shutil.which", lambda program: has_gpu and program == "nvidia-smi")
        monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
        source = read_install_source(NOTEBOOKS[0])
        exec(source.replace('REPOSITORY = ""', f"REPOSITORY = {repository!r}"), {})
        return [item for command in commands for item in command[command.index("--quiet") + 1 :]]

    return run_cell


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_has_shared_install_cell_and_no_outputs(path):
    assert read_install_source(path) == read_install_source(NOTEBOOKS[0])
    for cell in read_code_cells(path):
        assert (cell["outputs"], cell["execution_count"]) == ([], None)


@pytest.mark.parametrize(
    ("repository", "has_gpu", "expected"),
    [
        ("/content/tfkge", False, "/content/tfkge[plot]"),
        ("git+https://host.example/x", True, "tfkge[plot,gpu] @ git+https://host.example/x"),
    ],
)
def test_install_cell_selects_extras(run_install_cell, repository, has_gpu, expected):
    assert run_install_cell(repository, {}, has_gpu) == [expected]


def test_install_cell_forbids_upgrades_of_preinstalled_packages(run_install_cell):
    versions = {"keras": "3.13.2", "numpy": "2.1.3", "tensorflow": "2.20.0"}
    expected = ["/clone[plot]", "keras<=3.13.2", "numpy<=2.1.3", "tensorflow<=2.20.0"]
    assert run_install_cell("/clone", versions) == expected


def test_install_cell_requires_repository_only_if_tfkge_is_missing(run_install_cell):
    assert run_install_cell("", {"tfkge": "1.0"}) == []
    with pytest.raises(ValueError, match="Set REPOSITORY"):
        run_install_cell("", {})
