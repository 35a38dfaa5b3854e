"""The code that one side of a sweep runs. It is a copy, so the user can go on editing, and git is only read."""

import io
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from common import files, source
from common.cli import name_of
from common.console import UserError, notice
from common.source import ROOT

_CODE = re.compile(r"([^/]+|(common|config)/.+)\.py")


class Tree:
    def __init__(self, name: str, reference: str, out_dir: Path, script: str, words: list[str]) -> None:
        """`reference` is a folder or a git revision. `words` are the config files and flags of each run."""
        folder, script = Path(reference).expanduser(), Path(script).with_suffix(".py").name
        code = source.read(folder, "config/**/*.py") if (folder / "model.py").is_file() else _of_revision(reference)
        if b"with Run(" not in code.get(Path(script), b""):
            raise UserError(f"{script} is no training script of the {name or 'checkout'}. Name one such as pretrain.py")
        copy = (out_dir / f"code-{files.digest(str(sorted(code.items())))[:8]}").absolute()
        if not copy.exists():
            with files.new_folder(copy) as draft:
                source.write(draft, code)

        self.name, self.command = name, [sys.executable, str(copy / script)]
        self.settings = set(re.findall(r"^  --(\w+)=", self.ask_help(), flags=re.MULTILINE))
        unknown = [word for word in words if word.startswith("--") and name_of(word) not in self.settings]
        if unknown and name == "base":
            notice(f"{reference} lacks the setting of {' '.join(unknown)}, so only the edit gets that")
            words = [word for word in words if word not in unknown]
        self.command += [_config(word, copy) for word in words]
        configs = [
            files.file_digest(Path(word)) for word in self.command if word.endswith(".py") and os.path.isfile(word)
        ]
        # The runs' folder is named by the code and the command, so that a run is never taken for another's.
        self.folder = out_dir / f"runs-{files.digest([copy.name, script, words, configs])[:8]}"

    def ask_help(self, *flags: str) -> str:
        """The script refuses a misspelt setting or a bad value here, before the first run."""
        result = subprocess.run([*self.command, *flags, "--help=all"], capture_output=True, encoding="utf-8")
        if result.returncode:
            raise UserError(result.stderr.strip().removeprefix("error: "))
        return result.stdout


def _config(word: str, copy: Path) -> str:
    """A recipe in the checkout is part of the code, so each side takes its own. Other words stay as they are."""
    if word.startswith("--") or not word.endswith(".py"):
        return word
    path = Path(word).resolve() if os.path.isfile(word) else ROOT / word
    if path.is_relative_to(ROOT) and (own := copy / path.relative_to(ROOT)).is_file():
        return str(own)
    return word


def _of_revision(revision: str) -> source.Code:
    command = ["git", "archive", "--format=zip", "-0", "--end-of-options", revision]
    result = subprocess.run(command, cwd=ROOT, capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise UserError(
            f"against={revision} is no folder with a model.py, and no revision of {ROOT} ({reason}). "
            "Name the code from before your edit, such as a new folder from `flatlm init`"
        )
    archive = zipfile.ZipFile(io.BytesIO(result.stdout))
    return {Path(name): archive.read(name) for name in archive.namelist() if _CODE.fullmatch(name)}
