"""Checks requirements/ against pyproject.toml. `bash requirements/compile.sh` updates it."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def read_pins(file_name):
    """Maps package names to versions. Fails on a URL, an index option or a version range."""
    pins = {}
    for line in (ROOT / "requirements" / file_name).read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            requirement = Requirement(line)
            (specifier,) = requirement.specifier
            assert specifier.operator == "==", line
            pins[requirement.name] = specifier.version
    return pins


@pytest.mark.parametrize(
    ("file_name", "extras"), [("constraints.txt", list(EXTRAS)), ("colab.txt", ["plot"])]
)
def test_every_dependency_is_pinned_within_its_bounds(file_name, extras):
    pins = read_pins(file_name)
    lines = PROJECT["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    for requirement in map(Requirement, lines):
        if requirement.name != PROJECT["name"]:
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
