"""Shared code of all commands: absl flags generated from settings, and error reporting."""

import csv
import dataclasses
import errno
import gc
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from tfkge.utils.errors import Message, UserError, format_flag, make_unknown_error
from tfkge.utils.settings import Settings, describe_field, get_field_type

_MAX_FLAGFILE_DEPTH = 20
_STORED_GRAPH = "graph.zip"  # the dataset in the flags.cfg of a run that was fitted from memory
_DEFINE: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}


def parse(argv: Sequence[str], usage: str | None, *groups: type[Settings]) -> dict[str, Any]:
    """Returns the flags in `argv` and its flagfiles, by name. `--help` prints `usage` and exits."""
    if {"--help", "-h", "--helpfull"} & set(argv):
        print(_format_help(usage or "", groups))
        raise SystemExit(0)
    flag_values = flags.FlagValues()
    for group in groups:
        for field in dataclasses.fields(group):
            _DEFINE[get_field_type(field)](
                field.name, None, field.metadata["help"], flag_values=flag_values
            )
    try:
        _, *positional = flag_values(["tfkge", *_expand_flagfiles(argv, Path())])
    except flags.UnrecognizedFlagError as error:
        raise make_unknown_error(
            "flag", f"--{error.flagname}", [f"--{name}" for name in flag_values]
        ) from None
    except flags.Error as error:
        raise UserError(f"{str(error).removeprefix('ERROR:: ')}. See --help.") from None
    if positional:
        raise UserError(
            f"Unexpected argument {positional[0]!r}. "
            "Write flags as --name=value, and switches as --name or --noname."
        )
    return {name: flag_values[name].value for name in flag_values if flag_values[name].present}


def run(main: Callable[[Sequence[str]], None]) -> None:
    """Runs a command: notices go to standard error, and a `UserError` exits with its message."""
    logger = logging.getLogger("tfkge")
    logger.addHandler(handler := logging.StreamHandler())
    handler.addFilter(_render_as_flags)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    gc.set_threshold(50_000)  # importing TensorFlow and tracing make many long-lived objects
    try:
        main(sys.argv[1:])
        sys.stdout.flush()
        gc.freeze()  # or the interpreter would traverse all of them again at exit
    except UserError as error:
        sys.exit(f"error: {error.message}")
    except OSError as error:
        # Otherwise Python would fail again as it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has closed the pipe
            is_stdout = error.errno == errno.ENOSPC and not error.filename
            sys.exit(f"error: {error}{' for standard output' if is_stdout else ''}")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)


def _render_as_flags(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, Message):
        record.msg = record.msg.render(as_flags=True)
    return True


def _expand_flagfiles(arguments: Iterable[str], directory: Path, depth: int = 0) -> Iterator[str]:
    """Replaces each flagfile by its lines.

    A flagfile that another names, as its base or its teacher, is resolved relative to that
    one first. So a preset works from any directory, which it does not with absl's own parser.
    """
    arguments = iter(arguments)
    for argument in arguments:
        name, equals, value = argument.lstrip("-").partition("=")
        if argument.startswith("-") and name == "flagfile":
            path = _resolve_relative(directory, value if equals else next(arguments, ""))
            if not path.is_file() or depth > _MAX_FLAGFILE_DEPTH:
                problem = "includes itself" if path.is_file() else "is no file"
                raise UserError(f"The flagfile {path} {problem}.")
            lines = map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())
            nested = [line for line in lines if line and not line.startswith(("#", "//"))]
            yield from _expand_flagfiles(nested, path.parent, depth + 1)
        elif depth and name == "teacher" and value:
            yield format_flag(
                name, [_resolve_relative(directory, path) for path in next(csv.reader([value]))]
            )
        elif depth and name == "dataset" and value == _STORED_GRAPH:
            yield format_flag(name, _resolve_relative(directory, value))
        else:
            yield argument


def _resolve_relative(directory: Path, name: str) -> Path:
    path = Path(name).expanduser()
    return directory / path if (directory / path).exists() else path


def _format_help(usage: str, groups: Sequence[type[Settings]]) -> str:
    lines = [usage.strip(), "", "--flagfile=FILE reads flags from a file. The last value wins."]
    for group in groups:
        lines += ["", (group.__doc__ or "").splitlines()[0]]
        for field in dataclasses.fields(group):
            name = f"--[no]{field.name}" if get_field_type(field) is bool else f"--{field.name}"
            text = f"  {name:<24} {describe_field(field)}"
            lines.append(textwrap.fill(text, 100, subsequent_indent=" " * 27))
    return "\n".join(lines)
