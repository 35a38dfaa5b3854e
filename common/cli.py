"""The command line: `[config files...] [--name=value ...]`, applied left to right over a class of settings."""

import ast
import dataclasses
import difflib
import gc
import inspect
import io
import itertools
import json
import math
import re
import sys
import time
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from common import upgrade
from common.console import UserError, excerpt, notice, printable, rank
from common.settings import LIMITS, BaseSettings, check_size, default_of
from common.source import ROOT

S = TypeVar("S", bound=BaseSettings)
Assignment = tuple[str, str, list]  # where it stands, the setting's name, and the ways in which its value can be read

# The heading in --help=all of the settings that each class declares. A script's own come first.
_GROUPS = {
    "data": "RowSettings TextSettings SourceSettings FileSettings FieldSettings ExampleSettings PairSettings",
    "tokenizer and cache": "TokenizerSettings CacheSettings",
    "chat format": "TemplateSettings",
    "model": "Architecture Shape _AddedSettings",
    "LoRA and 4 bits": "LoraSettings QuantizeSettings",
    "the run": "RunSettings",
    "length and schedule": "ScheduleSettings",
    "optimizer": "OptimizerSettings",
    "loss and teacher": "ObjectiveSettings",
    "rollouts": "RolloutSettings",
    "tools": "ToolSettings",
    "sampling": "SamplingSettings BeamSettings BleuSettings",
    "pictures": "VisionSettings",
    "devices and memory": "DeviceSettings ScaleSettings PackSettings",
}


def launch(main: Callable[[S], None], settings: type[S]) -> None:
    """Run a script, or show its help."""
    gc.freeze()  # or every full collection, and the exit, would walk through all that importing torch has made
    arguments = [word for word in sys.argv[1:] if word not in ("-h", "--help", "--help=all")]
    with as_command():
        if arguments == sys.argv[1:]:
            main(read(settings, arguments))
        else:
            print(sys.modules["__main__"].__doc__, describe(settings, arguments, "--help=all" in sys.argv), sep="\n")


@contextmanager
def as_command() -> Iterator[None]:
    """A user's mistake ends in one message, with no traceback."""
    _use_utf8()
    try:
        yield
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


def read(settings: type[S], arguments: list[str]) -> S:
    """The settings of a command. Data sets that it names are fetched, and a resumed run reads as it began."""
    files: list[Path] = []
    values = _values(settings, _assignments(arguments, settings, files))
    flags = {name_of(word) for word in arguments if word.startswith("--")}
    cfg = settings(**values).updated(given=set(values), flags=flags, config_files=files)
    if "hf:" in f"{getattr(cfg, 'data', '')}{getattr(cfg, 'val_data', '')}":
        from common.tables import hub_data

        cfg = hub_data.fetched(cfg)
    return upgrade.as_begun(cfg)


def checked(settings: type[S], origin: str, **values: Any) -> S:
    """Settings from a call in Python, which are checked as those of a command are."""
    values = _values(settings, ((origin, name, [value]) for name, value in values.items()))
    return settings(**values).updated(given=set(values))


def _kinds(settings: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(settings) if field.init}


def _values(settings: type, assignments: Iterable[Assignment]) -> dict[str, Any]:
    """The settings that these assignments change, each of its type and within its bounds."""
    kinds = _kinds(settings)
    rivals = [group for base in settings.__mro__ for group in vars(base).get("ONE_OF", [])]
    bounds = LIMITS | getattr(settings, "LIMITS", {})
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, name, readings in assignments:
        if name not in kinds:
            from common.hints import hint

            own = f"If it is a variable of your own, call it _{name}. " if origin.endswith(".py") else ""
            advice = f"{hint(name.lower(), kinds)}{own}--help=all lists all settings"
            raise UserError(f"{origin}: unknown setting '{name}'. {advice}")
        label = f"{origin}: {name}"
        value = _fit(readings, kinds[name], label, bounds.get(name, (0, math.inf)))
        check_size(name, value, label)
        if value is not None:
            values |= {other: None for group in rivals if name in group for other in group}
        stale = getattr(settings, "RESETS", {}).get(name, "")
        if origins.get(stale, origin) != origin:
            values.pop(stale, None)
        values[name], origins[name] = value, origin
    return values


def _assignments(arguments: list[str], settings: type, files: list[Path]) -> Iterator[Assignment]:
    """The assignments of a command line, in order. The config files among them are added to `files`."""
    queue, kinds = list(arguments), _kinds(settings)
    takes_recipes = getattr(settings, "TAKES_RECIPES", False)
    while queue:
        argument = queue.pop(0)
        if argument.startswith("--"):
            flag, equals, text = argument.partition("=")
            name = name_of(flag)
            if not equals and name in kinds:
                text = _take_value(flag, _options(kinds[name]), queue)
            yield "command line", name, _readings(text)
            continue
        files.append(_find_config(argument))
        others = []  # what a recipe sets for training. A name that looks like a typo is not among them
        for name, value in _run_config(files[-1], kinds).items():
            if takes_recipes and name not in kinds and not difflib.get_close_matches(name.lower(), kinds, cutoff=0.87):
                others.append(name)
            else:
                yield argument, name, [value]
        if others:
            notice(f"{argument}: this script does not use {', '.join(others)}")


def name_of(flag: str) -> str:
    return flag.removeprefix("--").partition("=")[0].replace("-", "_")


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


def _fit(readings: list[Any], kind: Any, label: str, bounds: tuple[float, float]) -> Any:
    """The first reading that has the setting's type. A Literal's words win, so `none` need not mean None."""
    if readings[-1] in _choices(kind):
        return readings[-1]
    for value, option in itertools.product(readings, _options(kind)):
        origin, members = typing.get_origin(option), typing.get_args(option)
        if isinstance(value, Path):
            value = str(value)
        if kind == list[str] and isinstance(value, str):  # --sample_prompts=Hello
            return [value]
        if origin is list and isinstance(value, list | tuple):
            return [_fit([item], members[0], f"each of {label}", bounds) for item in value]
        if origin is dict and isinstance(value, dict):
            return {str(key): _fit([value[key]], members[1], f"each value of {label}", bounds) for key in value}
        if origin is Literal and isinstance(value, str) and value.lower() in members:
            return value.lower()
        if option in (int, float) and type(value) in (int, float) and (option is float or value % 1 == 0):  # as 1e5
            low, high = bounds
            if low <= value <= high and abs(value) <= sys.float_info.max:
                return option(value)
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UserError(f"{label} must be {allowed}, not {value}")
        if type(value) is option or (origin is Callable and callable(value)):
            return value
        if option in (Any, object) and _is_json(value):  # a run records its settings
            return value
    raise UserError(f"{label} must be {_type_name(kind)}, not {excerpt(readings[0])}")


def _choices(kind: Any) -> list[str]:
    return [word for option in _options(kind) if typing.get_origin(option) is Literal for word in option.__args__]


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


def describe(settings: type, arguments: list[str], everything: bool) -> str:
    """A line for each main setting, or for each of all: its name, its value after `arguments`, and its meaning."""
    values = defaults(settings) | _values(settings, _assignments(arguments, settings, []))
    meaning, main = meanings(settings), getattr(settings, "MAIN", [])
    sections = {"main settings": main} if main and not everything else groups(settings)
    lines = ["usage: [config files...] [--name=value ...]"]
    for title, names in sections.items():
        lines.append(f"\n{title}:")
        for name in names:
            value = "a function" if callable(values[name]) else excerpt(values[name], 100)
            lines.append(f"  --{name + '=' + value:32} {meaning.get(name, '')}")
    if main and not everything:
        lines.append(f"\n--help=all lists all {len(values)} settings.")
    return "\n".join(lines)


def defaults(settings: type) -> dict[str, Any]:
    return {field.name: default_of(field) for field in dataclasses.fields(settings) if field.init}


def groups(settings: type) -> dict[str, list[str]]:
    """The names of the settings under their headings, each once."""
    found: dict[str, list[str]] = {title: [] for title in ["this script", *_GROUPS]}
    for name in _kinds(settings):
        first = next(base for base in reversed(settings.__mro__) if name in inspect.get_annotations(base))
        title = next((title for title, classes in _GROUPS.items() if first.__name__ in classes.split()), "this script")
        found[title].append(name)
    return {title: names for title, names in found.items() if names}


def meanings(settings: type) -> dict[str, str]:
    """The comment after each field, or on the line above it, and the words that a Literal allows."""
    found: dict[str, str] = {}
    for base in reversed(settings.__mro__[:-1]):
        with suppress(OSError, TypeError):  # a class that is made at run time has no source
            source = inspect.getsource(base)
            above = re.findall(r"^    # (.*)\n    (\w+): ", source, flags=re.MULTILINE)
            found.update({name: comment for comment, name in above})
            found.update(re.findall(r"^    (\w+): .*?  # (?!type:)(.*)$", source, flags=re.MULTILINE))
    for name, kind in _kinds(settings).items():
        if typing.get_origin(kind) is Literal:
            found[name] = f"{found.get(name, '')} [{_type_name(kind)}]"
    return found
