"""Rewrites flags.md from the commands' settings, and api.md from the docstrings.

python docs/make_reference.py
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfkge.utils.settings import describe_field

COMMANDS = "train tune compare evaluate predict discover neighbours audit export convert describe"
API = {
    "Training and opening": [
        "tfkge.fit",
        "tfkge.load",
        "tfkge.load_graph",
        "tfkge.compare_models",
        "tfkge.UserError",
    ],
    "Keras": [
        "tfkge.LinkModel",
        "tfkge.make_dataset",
        "tfkge.from_keras",
        *(
            f"tfkge.losses.{x}Loss"
            for x in ("BinaryCrossentropy", "SelfAdversarial", "Softmax", "Margin")
        ),
        *(f"tfkge.optimizers.{name}" for name in ("SGD", "Adagrad", "LazyAdam", "DenseAdam")),
    ],
    "Inference": ["tfkge.Predictor"],
    "Results": [
        "tfkge.Table",
        "tfkge.inference.columns.Predictions",
        "tfkge.evaluation.results.Evaluation",
        "tfkge.api.comparison.Comparison",
        "tfkge.exporting.ExportReport",
    ],
    "Graphs": [
        "tfkge.Graph",
        "tfkge.data.Vocabulary",
        "tfkge.evaluation.graph_statistics.relation_statistics",
        "tfkge.evaluation.graph_statistics.leaking_relations",
    ],
    "Exports by id": ["tfkge.exporting.open_export", "tfkge.exporting.loaded_export.Export"],
    "Scoring layers": [
        "tfkge.layers.Scorer",
        "tfkge.layers.EuclideanScorer",
        "tfkge.layers.RotL",
        "tfkge.layers.Weight",
        "tfkge.layers.Candidates",
        "tfkge.layers.register",
    ],
}
# The classes that also have methods for the library's own use, with their public members.
_PUBLIC_MEMBERS = {
    "Graph": "split all_triples weights_of fingerprint save load",
    "Vocabulary": "id ids readable",
    "Scorer": "declare_weights query similarity magnitudes defaults_for",
    "LinkModel": "compile",
    **{path.rpartition(".")[2]: "" for path in API["Keras"][3:]},
}

_NOTE = "<!-- Written by make_reference.py. -->"
_FLAGS = f"""# Flags

{_NOTE}

Every command is `python -m tfkge.<name>`. Write `--name=value`, or `--name` and `--noname` for a
switch. `--flagfile=FILE` reads flags from a file, and the last value wins. Results go to standard
output, and progress and notices to standard error.
"""
_API = f"""# API reference

{_NOTE}

`help()` shows the same text. [The Python API](python.md) introduces these calls, and
[the flags](flags.md) are their keyword arguments. The examples assume `import tfkge` and
`predictor = tfkge.fit("geo")`.
"""
_SECTION = re.compile(r"^([A-Z][a-z]+(?: [a-z]+)?):\n((?:(?: {4}.*)?(?:\n|\Z))+)", re.MULTILINE)
_LISTS = ("Args", "Attributes", "Call arguments", "Raises")


def format_flags_page() -> str:
    lines, first_use = [_FLAGS], {}
    for name in COMMANDS.split():
        command = importlib.import_module(f"tfkge.{name}")
        lines += [f"## {name}\n", command.__doc__.splitlines()[0] + "\n"]
        for group in command.GROUPS:
            title = group.__doc__.splitlines()[0].rstrip(".:")
            if (first_command := first_use.setdefault(group, name)) != name:
                lines.append(f"{title}: as for [{first_command}](#{first_command}).\n")
                continue
            lines += [f"{title}:\n", "| Flag | Meaning |", "|---|---|"]
            for field in dataclasses.fields(group):
                meaning = describe_field(field).replace("|", r"\|")
                lines.append(f"| `--{field.name}` | {meaning} |")
            lines.append("")
    return "\n".join(lines)


def format_api_page() -> str:
    parts = [_API]
    for title, paths in API.items():
        parts.append(f"## {title}\n")
        for path in paths:
            target = pkgutil.resolve_name(path)
            parts += [f"### {target.__name__}\n", _format_entry(path, target)]
            attributes = []
            for name, member in list_members(target):
                if inspect.isfunction(member):
                    parts += [f"#### {target.__name__}.{name}\n", _format_entry(name, member)]
                else:
                    attributes.append(f"- `{name}`: {' '.join(member.__doc__.split())}")
            if attributes:
                parts += [f"#### Properties of {target.__name__}\n", "\n".join(attributes) + "\n"]
    return "\n".join(parts)


def list_members(target: Any) -> Iterator[tuple[str, Any]]:
    """Yields the public methods and properties that a class itself defines and documents."""
    for name, member in vars(target).items() if inspect.isclass(target) else ():
        member = getattr(member, "__func__", member)
        is_property = isinstance(member, property | functools.cached_property)
        is_public = name[0] != "_" and name in _PUBLIC_MEMBERS.get(target.__name__, name).split()
        if is_public and (is_property or inspect.isfunction(member)) and member.__doc__:
            yield name, member


def _format_entry(name: str, target: Any) -> str:
    """Formats an entry from the source, where `**settings` does not list every flag."""
    source: Any = ast.parse(textwrap.dedent(inspect.getsource(target))).body[0]
    text = _SECTION.sub(_format_section, ast.get_docstring(source) or "")
    function = vars(target).get("__init__") if inspect.isclass(target) else target
    call = textwrap.fill(name + _format_parameters(function), 96, subsequent_indent=" " * 4)
    return f"```python\n{call}\n```\n\n{text.rstrip()}\n"


def _format_parameters(function: Any) -> str:
    if function is None:
        return ""
    bare = types.FunctionType(
        function.__code__, {}, None, function.__defaults__, function.__closure__
    )
    bare.__kwdefaults__ = function.__kwdefaults__
    text = re.sub(r"=<function .*? at 0x\w+>", "=...", str(inspect.signature(bare)))
    return re.sub(r"^\((self|cls)(, )?", "(", text)


def _format_section(match: re.Match) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    if title in _LISTS:
        items = re.sub(r"^([^\s:][^:\n]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.M)
        return f"{items}\n\n" if title == "Args" else f"{title}:\n\n{items}\n\n"
    return f"{title}: {' '.join(body.split())}\n\n"


PAGES = {"flags.md": format_flags_page, "api.md": format_api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
