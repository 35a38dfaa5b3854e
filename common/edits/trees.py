"""The code that one side of a sweep runs. It is a copy, so the user can go on editing, and git is only read."""

import hashlib
import io
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from common import files
from common.console import UserError, notice
from common.settings import ROOT

_CODE = re.compile(r"([^/]+|(common|config)/.+)\.py")


@dataclass
class Tree:
    name: str
    folder: Path  # named by a digest of the code and the command, so that a run is never taken for another's
    arguments: list[str]  # the script, its config files and its flags
    settings: set[str]  # those that the script knows

    @classmethod
    def of_edit(cls, out_dir: Path, script: str, words: list[str], grid: dict[str, list[str]], name: str) -> "Tree":
        """This checkout. A misspelt setting or a bad value is refused here, before the first run."""
        tree = cls._copied(name, _of_folder(ROOT), out_dir, script, words)
        varied = [f"--{setting}={value}" for setting, values in grid.items() for value in values]
        tree.settings = _settings([*tree.arguments, *varied])
        return tree

    @classmethod
    def of_base(cls, out_dir: Path, script: str, words: list[str], reference: str) -> "Tree":
        folder = Path(reference).expanduser()
        code = _of_folder(folder) if (folder / "model.py").is_file() else _of_revision(reference)
        known = _settings(cls._copied("base", code, out_dir, script, None).arguments)
        unknown = [word for word in words if word.startswith("--") and _name(word) not in known]
        if unknown:
            notice(f"{reference} lacks the setting of {' '.join(unknown)}, so only the edit gets that")
        tree = cls._copied("base", code, out_dir, script, [word for word in words if word not in unknown])
        tree.settings = known
        return tree

    @classmethod
    def _copied(cls, name: str, code: dict[str, bytes], out_dir: Path, script: str, words: list[str] | None) -> "Tree":
        script = Path(script).with_suffix(".py").name
        if b"with Run(" not in code.get(script, b""):
            raise UserError(f"{script} is no training script of the {name or 'checkout'}. Name one such as pretrain.py")
        digests = {path: hashlib.sha256(content).hexdigest() for path, content in sorted(code.items())}
        copy = (out_dir / f"code-{files.digest(digests)[:8]}").absolute()
        if not copy.exists():
            with files.new_folder(copy) as draft:
                for path, content in code.items():
                    (draft / path).parent.mkdir(parents=True, exist_ok=True)
                    (draft / path).write_bytes(content)
        arguments = [str(copy / script), *(_config(word, copy) for word in words or [])]
        configs = [files.file_digest(Path(word)) for word in arguments if word.endswith(".py") and os.path.isfile(word)]
        return cls(name, out_dir / f"runs-{files.digest([copy.name, script, words, configs])[:8]}", arguments, set())


def _name(flag: str) -> str:
    return flag[2:].partition("=")[0].replace("-", "_")


def _config(word: str, copy: Path) -> str:
    """A recipe in the checkout is part of the code, so each side takes its own. Other words stay as they are."""
    if word.startswith("--") or not word.endswith(".py"):
        return word
    path = Path(word).resolve() if os.path.isfile(word) else ROOT / word
    if path.is_relative_to(ROOT) and (own := copy / path.relative_to(ROOT)).is_file():
        return str(own)
    return word


def _settings(arguments: list[str]) -> set[str]:
    result = subprocess.run([sys.executable, *arguments, "--help=all"], capture_output=True, encoding="utf-8")
    if result.returncode:
        raise UserError(result.stderr.strip().removeprefix("error: "))
    return set(re.findall(r"^  --(\w+)=", result.stdout, flags=re.MULTILINE))


def _of_folder(folder: Path) -> dict[str, bytes]:
    paths = [path for pattern in ("*.py", "common/**/*.py", "config/**/*.py") for path in folder.glob(pattern)]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def _of_revision(revision: str) -> dict[str, bytes]:
    command = ["git", "archive", "--format=zip", "-0", "--end-of-options", revision]
    result = subprocess.run(command, cwd=ROOT, capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise UserError(f"against={revision} is no folder with a model.py, and no revision of {ROOT} ({reason})")
    archive = zipfile.ZipFile(io.BytesIO(result.stdout))
    return {name: archive.read(name) for name in archive.namelist() if _CODE.fullmatch(name)}
