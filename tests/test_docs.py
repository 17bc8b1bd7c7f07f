import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tfkge

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("datasets/*/*.md")]
REFERENCE = runpy.run_path(str(ROOT / "docs/make_reference.py"))
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in ROOT.glob("tfkge/**/*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)
# Users' programs import these, because the docs of a release showed them.
RELEASED = """
    tfkge.fit tfkge.load tfkge.load_graph tfkge.Graph tfkge.Predictor tfkge.Table tfkge.UserError
    tfkge.backend.tf tfkge.cli.run tfkge.data.load_graph tfkge.data.tfds_builders
    tfkge.evaluation.graph_statistics.relation_statistics tfkge.exporting.open_export
    tfkge.evaluation.graph_statistics.leaking_relations
    tfkge.layers.EuclideanScorer tfkge.layers.RotL tfkge.layers.Weight tfkge.layers.register
    tfkge.convert.main tfkge.describe.main tfkge.discover.main tfkge.evaluate.main
    tfkge.export.main tfkge.neighbours.main tfkge.predict.main tfkge.train.main tfkge.tune.main
"""


@pytest.mark.parametrize("name", REFERENCE["PAGES"])
def test_generated_pages_are_current(name):
    written = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert written == REFERENCE["PAGES"][name](), "run python docs/make_reference.py"


def test_flags_page_has_every_command():
    commands = {path.stem for path in ROOT.glob("tfkge/*.py") if "\nGROUPS" in path.read_text()}
    assert commands == set(REFERENCE["COMMANDS"].split())


@pytest.mark.parametrize("path", [path for group in REFERENCE["API"].values() for path in group])
def test_help_describes_every_argument_and_result(path):
    target, missing = pkgutil.resolve_name(path), []
    for name, each in [(path, target), *REFERENCE["list_members"](target)]:
        has_constructor = inspect.isclass(each) and {"__init__", "__new__"} & {*vars(each)}
        if inspect.isfunction(each) or has_constructor:
            signature, text = inspect.signature(each), inspect.getdoc(each)
            described = re.findall(r"\w+", " ".join(re.findall(r"^ {4}([\w*, ]+):", text, re.M)))
            arguments = set(signature.parameters) - {"self", "cls", "kwargs", *described}
            missing += [f"{name}: {argument}" for argument in arguments]
            has_result = inspect.isfunction(each) and signature.return_annotation is not None
            missing += [f"{name}: Returns"] if has_result and "Returns:" not in text else []
    assert not missing


@pytest.mark.slow
@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_doctests_pass(module, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"tfkge": tfkge}
    if module == "tfkge.api.predictor":
        names["predictor"] = tfkge.load(request.getfixturevalue("geo_run"))
    failed, tried = doctest.testmod(importlib.import_module(module), extraglobs=names)
    assert tried and not failed


@pytest.mark.parametrize("path", RELEASED.split())
def test_released_names_resolve(path):
    assert pkgutil.resolve_name(path).__name__.endswith(("tensorflow", path.rpartition(".")[2]))


def test_submodules_resolve_as_package_attributes():
    program = "import tfkge; tfkge.exporting.open_export; tfkge.cli.run(tfkge.train.main)"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert "--dataset" in done.stdout


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
