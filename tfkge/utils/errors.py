"""Errors for invalid input, whose messages name settings as flags or as keyword arguments."""

import csv
import dataclasses
import difflib
import importlib
import io
import json
import os
import string
import zipfile
import zlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

# The exception that a corrupt zip file raises depends on which byte is wrong.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)
_NO_VALUE = ...


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A setting that a message names: a flag in a command, and a keyword argument in Python."""

    name: str
    value: Any = _NO_VALUE

    def render(self, as_flags: bool) -> str:
        if self.value is _NO_VALUE:
            return f"--{self.name}" if as_flags else self.name
        if as_flags:
            return format_flag(self.name, self.value)
        value = os.fspath(self.value) if isinstance(self.value, os.PathLike) else self.value
        return f"{self.name}={value!r}"


class Message:
    """Text that names settings. `str` gives keyword arguments, and `render` either form.

    Args:
        template: a format string, which never contains a user's text. `{}` takes the next of
            `values`. `{dim}` names a setting, and `{loss=bce}` or `{resume=true}` gives it a value.
        values: any objects. A `Parameter` or a `Message` is rendered in the same form.
    """

    def __init__(self, template: str, *values: Any) -> None:
        self.template, self.values = template, values

    def __str__(self) -> str:
        return self.render(as_flags=False)

    def render(self, as_flags: bool) -> str:
        formatter, values, parts = string.Formatter(), iter(self.values), []
        for literal, field, spec, conversion in formatter.parse(self.template):
            parts.append(literal)
            if field is not None:
                value = _parse_parameter(field) if field else next(values)
                if isinstance(value, Parameter | Message):
                    value = value.render(as_flags)
                parts.append(format(formatter.convert_field(value, conversion), spec or ""))
        return "".join(parts)


class UserError(ValueError):
    """Invalid input. The message names the cause and the remedy.

    `str(error)` names settings as keyword arguments, and `error.message` as flags.

    Args:
        text: one or two sentences.
    """

    def __init__(self, text: str | Message) -> None:
        self.text = text if isinstance(text, Message) else Message("{}", text)
        super().__init__(self.message)

    def __str__(self) -> str:
        return str(self.text)

    @property
    def message(self) -> str:
        """The text as a command prints it."""
        return self.text.render(as_flags=True)


class ParameterError(UserError):
    """A `UserError` that names settings. It takes the arguments of `Message`."""

    def __init__(self, template: str, *values: Any) -> None:
        super().__init__(Message(template, *values))

    def __reduce__(self) -> tuple:
        return type(self), (self.text.template, *self.text.values)


class DivergenceError(ParameterError):
    """The training loss or a weight is not finite."""


def format_flag(name: str, value: Any) -> str:
    """Formats one setting as a command-line flag."""
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    if isinstance(value, tuple | list):
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(value)  # as absl parses a list
        value = line.getvalue()
    return f"--{name}={value}"


def make_unknown_error(kind: str | Parameter, name: str, known: Iterable[str]) -> UserError:
    """Makes the error for a `name` that is not in `known`, and suggests the closest matches."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=3)
    if matches:
        advice = f" Did you mean {' or '.join(repr(by_folded[match]) for match in matches)}?"
    elif 0 < len(by_folded) <= 25:
        advice = f" Choose from: {', '.join(by_folded.values())}."
    else:
        advice = ""
    return ParameterError("Unknown {} {!r}.{}", kind, name, advice)


def _parse_parameter(field: str) -> Parameter:
    name, has_value, text = field.partition("=")
    try:
        return Parameter(name, json.loads(text) if has_value else _NO_VALUE)
    except json.JSONDecodeError:
        return Parameter(name, text)


def import_extra(module: str, purpose: str, package: str = "") -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.partition(".")[0]
        raise UserError(f"{purpose} needs {package}: run `pip install {package}`.") from None
