"""The command line: `[config files...] [--name=value ...]`, applied left to right over a class of settings."""

import ast
import dataclasses
import inspect
import io
import json
import math
import sys
import time
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from common import upgrade, usage
from common.console import UserError, excerpt, notice, printable, rank
from common.settings import ROOT, BaseSettings, check_size

S = TypeVar("S", bound=BaseSettings)


def launch(main: Callable[[S], None], settings: type[S]) -> None:
    """Run a script. A user's mistake ends in one message, with no traceback."""
    _use_utf8()
    if {"--help", "-h"} & set(sys.argv):
        print(sys.modules["__main__"].__doc__, describe(settings), sep="\n")
        return
    try:
        main(read(settings, sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if rank() != 0:  # if the main process fails too, torchrun stops this one before it echoes the failure
            time.sleep(5)
        if not isinstance(error, UserError | OSError):
            raise
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _use_utf8() -> None:
    """Windows gives pipes and redirected output a legacy code page, in which Chinese becomes question marks."""
    # Input keeps its bad bytes, so that whoever reads it can name them.
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "replace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):  # a closed stream is None
            with suppress(io.UnsupportedOperation):  # input that a script has begun to read cannot change
                stream.reconfigure(encoding="utf-8", errors=errors)


def parse(settings: type[S], arguments: list[str]) -> S:
    files: list[Path] = []
    cfg = _applied(settings, _assignments(arguments, settings, files))
    return cfg.updated(config_files=files)


def read(settings: type[S], arguments: list[str]) -> S:
    """The settings of a command. Data sets that it names are fetched, and a resumed run reads as it began."""
    cfg = parse(settings, arguments)
    if "hf:" in f"{getattr(cfg, 'data', '')}{getattr(cfg, 'val_data', '')}":
        from common.tables import hub_data

        cfg = hub_data.fetched(cfg)
    return upgrade.as_begun(cfg)


def checked(settings: type[S], origin: str, **values: Any) -> S:
    """Settings from a call in Python, which are checked as those of a command are."""
    return _applied(settings, ((origin, name, [value]) for name, value in values.items()))


def _kinds(settings: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(settings) if field.init}


def _applied(settings: type[S], assignments: Iterable[tuple[str, str, list]]) -> S:
    kinds = _kinds(settings)
    groups = [group for base in settings.__mro__ for group in vars(base).get("ONE_OF", [])]
    bounds = {name: pair for base in settings.__mro__ for name, pair in vars(base).get("LIMITS", {}).items()}
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, name, readings in assignments:
        if name not in kinds:
            raise UserError(f"{origin}: unknown setting '{name}'. {usage.hint(name, kinds, origin.endswith('.py'))}")
        value = _fit(readings, kinds[name], f"{origin}: {name}")
        check_size(name, value, f"{origin}: {name}")
        low, high = bounds.get(name, (0, math.inf))
        for number in _bounded(value, kinds[name]):
            if type(number) in (int, float) and not (math.isfinite(number) and low <= number <= high):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{origin}: {name} must be {allowed}, not {number}")
        if value is not None:
            values.update({other: None for group in groups if name in group for other in group})
        stale = getattr(settings, "RESETS", {}).get(name, "")
        if origins.get(stale, origin) != origin:
            values.pop(stale, None)
        values[name], origins[name] = value, origin
    return settings(**values).updated(given=set(values))


def _bounded(value: Any, kind: Any) -> list[Any]:
    """What a setting's bounds apply to. A mapping of mixed values is handed on, and has no bounds."""
    if isinstance(value, dict):
        return list(value.values()) if dict[str, float] in _options(kind) else []
    return value if isinstance(value, list) else [value]


def _assignments(arguments: list[str], settings: type, files: list[Path]) -> Iterator[tuple[str, str, list]]:
    """Each assignment in order: where it stands, its name, and the ways in which its value can be read."""
    queue, kinds = list(arguments), _kinds(settings)
    while queue:
        argument = queue.pop(0)
        if not argument.startswith("--"):
            files.append(_find_config(argument))
            values = _run_config(files[-1], kinds)
            if getattr(settings, "TAKES_RECIPES", False):
                values = _without_others(values, kinds, argument)
            yield from ((argument, name, [value]) for name, value in values.items())
            continue
        flag, equals, text = argument.partition("=")
        name = flag[2:].replace("-", "_")
        if not equals and name in kinds:
            text = _take_value(flag, _options(kinds[name]), queue)
        yield "command line", name, _readings(text)


def _without_others(values: dict[str, Any], kinds: dict[str, Any], origin: str) -> dict[str, Any]:
    """Leave out what a recipe sets for training. A name that looks like a typo is kept, so that it is refused."""
    others = [name for name in values if name not in kinds and not usage.is_slip(name, kinds)]
    if others:
        notice(f"{origin}: this script does not use {', '.join(others)}")
    return {name: value for name, value in values.items() if name not in others}


def _take_value(flag: str, options: list[Any], queue: list[str]) -> str:
    """The value of `--name value`. A switch needs none; a list takes several, as a shell's glob gives."""
    count = next((i for i, word in enumerate(queue) if word.startswith("--")), len(queue))
    if bool in options and (count == 0 or queue[0].endswith(".py")):
        return "True"
    if count == 0:
        raise UserError(f"{flag} needs a value, as in {flag}=...")
    if count == 1 or not any(typing.get_origin(option) is list for option in options):
        return queue.pop(0)
    words = [queue.pop(0) for _ in range(count)]
    if words[-1].endswith(".py"):
        raise UserError(f"is {words[-1]} a config file or part of {flag}? Put config files first, and quote globs")
    return repr(words) if list[str] in options else ",".join(words)


def _readings(text: str) -> list[Any]:
    """A typed word as a Python literal, as JSON and as text; the setting's type picks between them."""
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return [words[text.lower()], text]
    if text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return [text, json.loads(text)]
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the parser gives up on long prose
        return [text]
    # Quotes and commas that reach us belong to the text: --prompt='"Hello", "you"'.
    return [literal, text] if text.startswith("[") else [text, literal, [literal]]


def _find_config(argument: str) -> Path:
    for path in (Path(argument), ROOT / argument):  # the recipes that ship with flatlm work from anywhere
        if path.suffix == ".py" and path.is_file():
            return path
    raise UserError(f"no config file '{argument}'. A config is a .py file; a setting is written --name=value")


def _run_config(path: Path, kinds: dict[str, Any]) -> dict[str, Any]:
    scope: dict[str, Any] = {"__file__": str(path)}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, path, "exec"), scope)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        problem = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise UserError(f"{where}: {problem}") from error
    imported = {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}

    def is_private(name: str, value: object) -> bool:
        return name.startswith("_") or name in imported or inspect.ismodule(value) or callable(value)

    return {name: value for name, value in scope.items() if name in kinds or not is_private(name, value)}


def _options(kind: Any) -> list[Any]:
    return list(typing.get_args(kind)) if typing.get_origin(kind) in (typing.Union, types.UnionType) else [kind]


def _fit(readings: list[Any], kind: Any, label: str) -> Any:
    """The first reading that has the setting's type. A Literal's words win, so `none` need not mean None."""
    words = [word for option in _options(kind) if typing.get_origin(option) is Literal for word in option.__args__]
    if isinstance(readings[-1], str) and readings[-1] in words:
        return readings[-1]
    for value in readings:
        if isinstance(value, Path):
            value = str(value)
        for option in _options(kind):
            origin, members = typing.get_origin(option), typing.get_args(option)
            if origin is list and isinstance(value, list | tuple):
                return [_fit([item], members[0], f"each of {label}") for item in value]
            if kind == list[str] and isinstance(value, str):  # --sample_prompts=Hello
                return [value]
            if origin is dict and isinstance(value, dict):
                return {str(key): _fit([item], members[1], f"each value of {label}") for key, item in value.items()}
            if option in (Any, object) and _is_json(value):  # a run records its settings
                return value
            if origin is Literal and isinstance(value, str) and value.lower() in members:
                return value.lower()
            if origin is Callable and callable(value):
                return value
            if type(value) is option:
                return value
            if option is float and isinstance(value, int | float) and not isinstance(value, bool):
                return float(value)
            if option is int and isinstance(value, float) and value.is_integer():  # max_steps=1e5
                return int(value)
    raise UserError(f"{label} must be {_type_name(kind)}, not {excerpt(readings[0])}")


def _is_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError, RecursionError):
        return False


def _type_name(kind: Any) -> str:
    if kind in (Any, object):
        return "a value that JSON can hold"
    if len(_options(kind)) > 1:
        return " or ".join(map(_type_name, _options(kind)))
    if typing.get_origin(kind) is Literal:
        return " or ".join(typing.get_args(kind))
    if typing.get_origin(kind) is list:
        return f"a list of {_type_name(typing.get_args(kind)[0])}"
    return "None" if kind is types.NoneType else kind.__name__


def describe(settings: type) -> str:
    """One line for each setting: its name, default and meaning."""
    choices = {
        field.name: _type_name(field.type)
        for field in dataclasses.fields(settings)
        if typing.get_origin(field.type) is Literal
    }
    return usage.help_text(settings, choices)
