"""Finding a model or tokenizer: a local folder, or an id on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

from common.console import UserError

_ADVICE = (
    "Check its spelling and the network. For a gated or private model, accept its terms on the hub, "
    "and log in with `hf auth login` or set HF_TOKEN"
)


def locate(name: str, weights: bool = False) -> Path:
    """The folder that `name` stands for. Only data is downloaded, never code or pickles."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Name the folder that holds it: {path.parent}")
    # `out/typo` has the form of a hub id, but is a mistyped path, or a run that has not been made yet.
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.is_dir() or path.parent.name == "out":
        raise UserError(f"{name}: no such folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """A model that is in the cache shows no progress bar."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=2)

    patterns = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "adapter_model.safetensors"]
    if weights:
        patterns.append("model*.safetensors")
    other_formats = ["*/*.json", "*/*.safetensors"]  # of subfolders, only the named chat templates are wanted
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=other_formats, tqdm_class=LateBar))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        reason = " ".join(str(error.__cause__ or error).split())  # it may report a refusal as a file that it lacks
        problem = f"{name} is no folder, and the Hugging Face hub did not deliver it ({reason})"
        raise UserError(f"{problem}. {_ADVICE}") from error
