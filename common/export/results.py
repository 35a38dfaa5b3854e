"""For `run.sh all`: the export and the report that it writes beside its two runs, and whether the two still match.

Its arguments are the name of a function below, the out_dir, and that function's further arguments.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from common import files
from common.console import UserError, notice
from common.inputs import Inputs
from common.ledger import Ledger, locked

_EXPORTS = ("chat.gguf", "chat.Modelfile", "base.png", "chat.png")
_NAMES = (*_EXPORTS, "report.md")
_TITLE = b"# From text to a chat model"


def _unlisted(folder: Path) -> dict[Path, bool]:
    """The results that the first release wrote. It kept no ledger, so its report identifies them.

    If that run was stopped, the report is still named .report.md.
    """
    reports = [path for path in (folder / "report.md", folder / ".report.md") if path.is_file()]
    reports = [path for path in reports if path.read_bytes().startswith(_TITLE)]
    if not reports or not (folder / "chat/training-meta.json").exists():
        return {}
    return dict.fromkeys([*reports, *(folder / name for name in _EXPORTS)], False)


def _check(folder: Path, *data_flags: str) -> None:
    """Refuse, before any training, what would stand in the way of the results."""
    paths = [folder / name for name in _NAMES]
    Ledger(folder, "results", _unlisted).check_free(paths)
    for flag in data_flags:
        inputs = Inputs({"data": flag.removeprefix("--data=")})
        inputs.check_not_among(paths, folder)
        inputs.check_not_matched([folder / "report.md", folder / "chat.Modelfile"], folder, passed_over=False)


def _install(folder: Path, made: str) -> None:
    """Replace the earlier results with those in the folder `made`."""
    with locked(folder):
        ledger = Ledger(folder, "results", _unlisted)
        ledger.recover()
        with ledger.new_files(folder, "report.md", ledger.files()) as draft:
            for name in _NAMES:
                shutil.copyfile(Path(made, name), draft / name)


def _matches(folder: Path) -> None:
    """Print whether the finished chat model was tuned from the base as it is now."""
    if not all((folder / run / "config.json").exists() for run in ("base", "chat")):
        print(False)
        return
    from common import hf  # it takes seconds to import

    base = hf.find(str(folder / "base"))
    recorded = files.read_if_ours(folder / "chat/training-meta.json").get("base_fingerprint")
    print(recorded in (base.fingerprint, base.sampled_fingerprint))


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
