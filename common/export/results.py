"""For `run.sh all`: the export and the report that it writes beside its two runs, and whether the two still match.

Its arguments are the name of a function below, the out_dir, and that function's further arguments.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from common import files, manifest
from common.console import UserError, notice
from common.upgrade import upgrade

_NAMES = ("chat.gguf", "chat.Modelfile", "base.png", "chat.png", "report.md")


def _check(folder: Path, *data_flags: str) -> None:
    """Refuse, before any training, data that would take in the results."""
    data = [flag.removeprefix("--data=") for flag in data_flags]
    manifest.refuse_inputs([folder / name for name in _NAMES], {"data": data})


def _install(folder: Path, made: str) -> None:
    """Replace the earlier results with those in the folder `made`."""
    with manifest.claim(folder, "results") as results, results.new_files(folder, "report.md") as draft:
        for name in _NAMES:
            shutil.copyfile(Path(made, name), draft / name)


def _matches(folder: Path) -> None:
    """Print whether the finished chat model was tuned from the base as it is now."""
    if not all((folder / run / "config.json").exists() for run in ("base", "chat")):
        print(False)
        return
    from common import hf  # it takes seconds to import

    base = hf.find(str(folder / "base"))
    record = upgrade(files.read_if_ours(folder / "chat/training-meta.json"), base)
    print(record.get("base_fingerprint") == base.fingerprint)


def _keep(folder: Path) -> None:
    """Copy the chat model, which is about to be tuned anew."""
    copy = folder / f"chat-{files.file_digest(folder / 'chat/flatlm.json')[:8]}"
    if not copy.exists():
        with files.new_folder(copy) as draft:
            shutil.copytree(folder / "chat", draft, symlinks=True, dirs_exist_ok=True)
    notice(f"the base has trained on, so the chat model is tuned anew. The earlier one is kept as {copy}")


if __name__ == "__main__":
    action, out_dir, *arguments = sys.argv[1:]
    actions: dict[str, Callable[..., None]] = {"check": _check, "install": _install, "matches": _matches, "keep": _keep}
    try:
        actions[action](Path(out_dir), *arguments)
    except UserError as error:
        sys.exit(f"error: {error}")
