"""Settings as frozen dataclasses: the one source of validation, flags and flagfiles."""

import dataclasses
import inspect
import math
import numbers
import os
import re
import textwrap
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from tfkge.utils.errors import Message, Parameter, ParameterError, format_flag, make_unknown_error

_Function = TypeVar("_Function", bound=Callable[..., Any])


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> Any:
    """Declares a field of a `Settings` class. `help` is the template of a `Message`."""
    limits = {"choices": choices, "minimum": minimum, "maximum": maximum}
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def required(help: str, *, choices: Sequence[str] = ()) -> Any:
    """Declares a field that has no default."""
    return setting(dataclasses.MISSING, help, choices=choices)


def get_field_type(field: dataclasses.Field) -> type:
    """Returns `bool`, `int`, `float`, `str` or `tuple` (of strings), ignoring `| None`."""
    annotation: Any = field.type
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return typing.get_origin(annotation) or annotation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, each checked against its declared type, choices and range."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None:
                object.__setattr__(self, field.name, _validate_value(field, value))

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def take(cls, values: Mapping[str, Any]) -> Self:
        """Builds the group from those of `values` that belong to it."""
        for field in dataclasses.fields(cls):
            if field.default is dataclasses.MISSING and field.name not in values:
                raise ParameterError(
                    "{} is required. {}", Parameter(field.name), Message(field.metadata["help"])
                )
        return cls(**{name: values[name] for name in cls.field_names() if name in values})

    def as_dict(self) -> dict[str, Any]:
        """Returns the settings that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}


def validate_setting_names(values: Mapping[str, Any], *groups: type[Settings]) -> None:
    """Raises if a key of `values` belongs to none of the groups."""
    known = [name for group in groups for name in group.field_names()]
    for name in values:
        if name not in known:
            raise make_unknown_error("setting", name, known)


def describe_field(field: dataclasses.Field, as_flags: bool = True) -> str:
    """Formats a setting's help text, with its choices and default."""
    text = Message(field.metadata["help"]).render(as_flags)
    if field.metadata["choices"]:
        text += f" One of: {', '.join(field.metadata['choices'])}."
    if field.default is dataclasses.MISSING:
        text += " Required."
    elif field.default not in (None, (), "") and field.default is not False:
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        text += f" Default: {default}."
    return text


def takes_settings(*groups: type[Settings]) -> Callable[[_Function], _Function]:
    """Shows a function's `**settings` one by one, in its signature and its docstring's `Args`."""

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, rest = signature.parameters.values()
        lines = []
        for field in (field for group in groups for field in dataclasses.fields(group)):
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(
                inspect.Parameter(field.name, kind, default=field.default, annotation=field.type)
            )
            text = f"{field.name}: {describe_field(field, as_flags=False)}"
            lines.append(textwrap.fill(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8))
        function.__signature__ = signature.replace(parameters=parameters)
        placeholder = re.compile(rf"^    \*\*{rest.name}:.*(\n        .*)*", re.MULTILINE)
        function.__doc__ = placeholder.sub(
            lambda _: "\n".join(lines), inspect.cleandoc(function.__doc__ or "")
        )
        return function

    return describe


def format_flagfile(values: Mapping[str, Any]) -> str:
    return "".join(format_flag(name, value) + "\n" for name, value in values.items())


def _validate_value(field: dataclasses.Field, value: Any) -> Any:
    kind, limits = get_field_type(field), field.metadata
    if kind is tuple:
        items = value.split(",") if isinstance(value, str) else value
        items = [items] if isinstance(items, os.PathLike) else items
        return tuple(_validate_text(field, item) for item in items)
    if kind is str:
        return _validate_text(field, value)
    accepted: Any = {bool: bool, int: numbers.Integral, float: numbers.Real}[kind]
    if not isinstance(value, accepted) or not math.isfinite(value):
        expected = {bool: "True or False", int: "an integer", float: "a finite number"}[kind]
        raise ParameterError("{} must be {}, not {!r}.", Parameter(field.name), expected, value)
    if value < limits["minimum"]:
        raise ParameterError(
            "{} must be at least {}, not {}.", Parameter(field.name), limits["minimum"], value
        )
    if value > limits["maximum"]:
        raise ParameterError(
            "{} must be at most {}, not {}.", Parameter(field.name), limits["maximum"], value
        )
    return kind(value)


def _validate_text(field: dataclasses.Field, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ParameterError("{} must be text, not {!r}.", Parameter(field.name), value)
    text, choices = str(value), field.metadata["choices"]
    if choices and text.lower() not in choices:
        raise make_unknown_error(Parameter(field.name), text, choices)
    return text.lower() if choices else text
