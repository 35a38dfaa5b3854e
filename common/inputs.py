"""The files that a command reads, by any setting, glob or link, so that its output can be kept away from them."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePath
from typing import Any

from common import finding
from common.console import UserError
from common.finding import UTF8
from common.settings import ROOT

_DATA = ("data", "val_data")
_MODELS = ("init_from", "teacher", "vision_tower", "branch_from")
_NO_MODEL_FILES = ("training-meta.json", "metrics.jsonl", "log.txt", "meta.json", "train.bin", "val.bin")


def code_files() -> dict[Path, Path]:
    """The code that runs, by its name in the project."""
    return {path.relative_to(ROOT): path for path in [*ROOT.glob("*.py"), *ROOT.glob("common/**/*.py")]}


class Inputs:
    def __init__(
        self,
        settings: Mapping[str, Any],
        config_files: Sequence[Path] = (),
        models: Mapping[str, Path | None] | None = None,
    ) -> None:
        """`models` holds, for a setting that names a run or a hub id, the folder whose weights are read."""
        self._settings, self._config_files, self._models = settings, config_files, models or {}
        self._encoding = settings.get("encoding", UTF8)
        given = {name: settings[name] for name in _DATA if isinstance(settings.get(name), str | list)}
        self._data = [(setting, name) for setting, value in given.items() for name in finding.as_list(value)]

    def check_not_among(self, paths: Sequence[Path], out_dir: Path) -> None:
        """Refuse to read one of `paths`, which are about to be removed or replaced."""
        by_name: dict[str, list[Path]] = {}
        for path in filter(Path.exists, paths):
            by_name.setdefault(path.name.lower(), []).append(path)
        if not by_name:
            return
        for origin, file in self._files():
            real = Path(os.path.realpath(file))
            namesakes = by_name.get(real.name.lower(), [])
            # The system knows best whether two folders are one: letter case and mounts can hide it.
            if real.is_file() and any(real.parent.samefile(path.parent) for path in namesakes):
                raise UserError(
                    f"{origin} needs {real}, which lies in out_dir={out_dir} and would be lost. "
                    "Copy it elsewhere, or choose another out_dir"
                )

    def check_not_matched(self, paths: Sequence[Path], out_dir: Path, passed_over: bool = True) -> None:
        """Refuse data that would take in `paths`, once they are written.

        `passed_over` says that the readers skip out_dir when they come to it as a folder.
        """
        for setting, name in self._data:
            if _reaches(name, out_dir):
                taken = [] if passed_over else list(paths)
            else:
                taken = [path for path in paths if _matches(name, path)]
            if taken:
                raise UserError(
                    f"{setting}={name} would take in {taken[0]}, which this command writes. Choose another out_dir"
                )

    def check_not_hidden(self, out_dir: Path) -> None:
        """Refuse data that is found by walking through out_dir: the readers skip a run and prepared data."""
        if not out_dir.is_dir():
            return
        inside = out_dir.resolve()
        for setting, name in self._data:
            found = self._text(name) if _reaches(name, out_dir) else []
            if any(file.parent.resolve().is_relative_to(inside) for file in found):
                raise UserError(
                    f"out_dir={out_dir} holds the text of {setting}={name}, which would be skipped from then on. "
                    "Choose another out_dir"
                )

    def _files(self) -> Iterator[tuple[str, Path]]:
        yield from ((f"the config {path}", path) for path in self._config_files)
        yield from (("the running code", path) for path in code_files().values())
        for setting, name in self._data:
            tokens = [file for match in _expand(name) for file in (match, *match.glob("*"))]
            found = self._text(name) + [file for file in tokens if file.suffix in finding.TOKENS]
            yield from ((f"{setting}={name}", file) for file in found)
        for setting, value in self._settings.items():
            if isinstance(value, str) and setting not in (*_DATA, "out_dir", "rates_file"):
                yield from ((f"{setting}={value}", file) for file in self._named(setting, value))
        for setting, folder in self._models.items():
            if folder:
                yield from ((setting, file) for file in _model(folder))

    def _text(self, name: str) -> list[Path]:
        with suppress(UserError):  # it names token files
            return finding.find_files([name], self._encoding)[0]
        return []

    def _named(self, setting: str, value: str) -> list[Path]:
        """Any setting may name a file. Only a few name a folder that is read."""
        path = Path(os.path.expanduser(value))
        if setting == "tokenizer" or setting in _MODELS:
            return _model(self._models.get(setting) or path)
        return [path] if os.path.isfile(path) else []


def _model(folder: Path) -> list[Path]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if os.path.isdir(folder) else []
    return [path for path in paths if path.name not in _NO_MODEL_FILES]


def _expand(name: str) -> list[Path]:
    return [Path(name)] if os.path.exists(name) else [Path(match) for match in glob.glob(name, recursive=True)]


def _reaches(name: str, folder: Path) -> bool:
    """Whether the name stands for this folder, or for one that holds it."""
    real = folder.resolve()
    return any(_matches(name, path) for path in (real, *real.parents))


def _matches(name: str, path: Path) -> bool:
    """Whether a name or glob stands for a path, which need not exist yet."""
    real, pattern = Path(os.path.realpath(path)), PurePath(os.path.realpath(name))
    if os.path.exists(name):
        return real == pattern
    return _parts_match(pattern.parts[1:], real.parts[1:]) and pattern.anchor == real.anchor


def _parts_match(pattern: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    if pattern[:1] == ("**",):
        visible = next((i for i, part in enumerate(parts) if part.startswith(".")), len(parts))
        return any(_parts_match(pattern[1:], parts[skipped:]) for skipped in range(visible + 1))
    if not pattern or not parts:
        return pattern == parts
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")  # as in a shell, * leaves these out
    same = parts[0] == pattern[0] or (fnmatch(parts[0], pattern[0]) and not hidden)
    return same and _parts_match(pattern[1:], parts[1:])
