"""Turn raw text into a tokenizer and token files.

    python prepare_data.py --data=books/ --out_dir=data/books --tokenizer=bpe --vocab_size=4096

It reads plain text, JSON, JSONL, CSV, TSV, Parquet, Arrow and xlsx, compressed or not. `pretrain.py` does the same by
itself when given raw text; run this to look at the result first, or to carry it to another machine.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from common import corpus, files, manifest, vocabulary
from common.cli import launch
from common.console import UserError, notice, say
from common.finding import as_list
from common.settings import TextSettings

TOKEN_FILES = ("train.bin", "val.bin", "meta.json")
NAMES = (*TOKEN_FILES, "tokenizer.json", "tokenizer_config.json")


@dataclass
class Settings(TextSettings):
    out_dir: str = "data/prepared"  # the folder to write
    overwrite: bool = False  # replace another text's tokens in out_dir, and move another tool's files to a subfolder


def check_out_dir(cfg: Settings, folder: Path) -> None:
    """Only an earlier result for the same text is replaced without `overwrite`."""
    if folder.is_file():
        raise UserError(f"out_dir={folder} is a file. Name a folder")
    if (folder / "config.json").exists() or (folder / "training-meta.json").exists():
        raise UserError(f"{folder} holds a model or a run. Choose another out_dir")
    inputs = {"data": as_list(cfg.data), "val_data": as_list(cfg.val_data), "config": cfg.config_files}
    manifest.refuse_inputs([folder / name for name in NAMES], inputs, folder)
    earlier = files.read_if_ours(folder / "meta.json").get("data")
    present = [folder / name for name in NAMES if os.path.lexists(folder / name)]
    if present and not cfg.overwrite and earlier != [os.path.abspath(name) for name in as_list(cfg.data)]:
        problem = f"{folder} holds the tokens of {earlier[0]}" if earlier else f"{present[0]} exists already"
        raise UserError(f"{problem}. Choose another out_dir, or add --overwrite")


def main(cfg: Settings) -> None:
    start = time.perf_counter()
    folder = Path(cfg.out_dir).expanduser()
    check_out_dir(cfg, folder)
    text = corpus.RawText(cfg)
    notice(f"read {text.survey.characters:,} characters")  # this finds bad input before out_dir is made
    tokenizer = vocabulary.make(cfg, vocabulary.sample([text], cfg))

    # A tokenizer that is read from out_dir itself stays as it is.
    source = Path(tokenizer.name).expanduser() / "tokenizer.json"
    stays = source.exists() and source.parent.resolve() == folder.resolve()
    with manifest.claim(folder, "data") as ours, ours.new_files(folder, "meta.json") as draft:
        corpus.write_tokens(text, tokenizer, draft)
        for path in list(draft.iterdir()):
            if stays and path.name not in TOKEN_FILES:
                path.unlink()

    meta = files.read_json(folder / "meta.json")
    say(f"tokenizer: {tokenizer}")
    say(f"{corpus.describe(meta)}\n{corpus.describe_left_out(meta, text.passed)}".strip())
    say(f"wrote {folder} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    launch(main, Settings)
