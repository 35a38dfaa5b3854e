"""Recognising the files that export.py wrote, which are the only ones that it may replace."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from common import files
from common.console import UserError
from common.export import llama_cpp

MARK = "flatlm.export"  # llama-quantize reorders the entries by which we know our files, so its input gets this one
_SIGNATURE = "# flatlm replaces this file only while the lines above have the checksum "


def is_our_gguf(path: Path) -> bool:
    """Whether the file opens with our entries in our order, and holds its own name. Other tools' files differ."""
    with path.open("rb") as file:
        start = file.read(1024)
    names = b"|".join(re.escape(os.fsencode(name)) for name in (path.stem, llama_cpp.model_name(path.stem)))
    opening = rb"GGUF.{28}general\.architecture.{12}\w+.{8}general\.name.{12}(%b).{8}" % names
    ours = rb"general\.file_type.{16}general\.quantization_version.{16}\w+\.vocab_size"
    return bool(re.match(opening + rb"(%b|%b)" % (ours, re.escape(MARK.encode())), start, re.DOTALL))


def signed(text: str) -> str:
    return f"{text}{_SIGNATURE}{files.digest(text)}\n"


def is_our_modelfile(path: Path, new: str) -> bool:
    """Whether the file is as export.py wrote it. An unsigned one, from the first release, must be a prefix of `new`."""
    text = path.read_text(encoding="utf-8", errors="replace")
    unsigned = "\nTEMPLATE " in text and new.startswith(text)
    return unsigned or text == signed(text.rpartition(_SIGNATURE)[0])


def check_free(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if path.is_symlink() or (path.exists() and not (path.is_file() and is_ours(path))):
        raise UserError(f"{path} exists, and is not as export.py wrote it. Move it away, or choose another --out")
