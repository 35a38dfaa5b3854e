"""Finding a model or tokenizer: a local folder, or an id on the Hugging Face hub."""

import re
from pathlib import Path

from common.console import UserError


def locate(name: str, weights: bool = False) -> Path:
    """The folder that `name` stands for. Only data is downloaded, never code or pickles."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Name the folder that holds it: {path.parent}")
    # `out/typo` has the form of a hub id, but beside a folder `out` it is a mistyped path.
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.is_dir():
        raise UserError(f"{name}: no such folder")
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "merges.txt", *(["model*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no folder, and the Hugging Face hub did not deliver it: {reason}") from error
