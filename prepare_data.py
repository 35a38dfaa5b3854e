"""Turn raw text into a tokenizer and token files.

    python prepare_data.py --data=books/ --out_dir=data/books --tokenizer=bpe --vocab_size=4096

It reads plain text, JSON, JSONL, CSV, TSV, Parquet, Arrow and xlsx, compressed or not. `pretrain.py` does the same by
itself when given raw text; run this to look at the result first, or to carry it to another machine.
"""

import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from common import corpus, files, unlisted, vocabulary
from common.cli import launch
from common.console import UserError, notice, say
from common.corpus import RawText
from common.finding import as_list
from common.inputs import Inputs
from common.ledger import Ledger, locked
from common.settings import TextSettings
from common.tokenizer import Tokenizer

_TOKEN_FILES = ("train.bin", "val.bin", "meta.json")
_NAMES = (*_TOKEN_FILES, "tokenizer.json", "tokenizer_config.json")


@dataclass(kw_only=True)
class Settings(TextSettings):
    out_dir: str = "data/prepared"  # the folder to write
    overwrite: bool = False  # move token files or a tokenizer that another tool left in out_dir to a subfolder


def check_out_dir(folder: Path, overwrite: bool, inputs: list[str]) -> None:
    """An earlier result of this script may be replaced; other work may not."""
    if folder.is_file():
        raise UserError(f"out_dir={folder} is a file. Name a folder")
    if folder.resolve() in (Path(name).resolve() for name in inputs):  # from then on its text would be passed over
        raise UserError(f"out_dir={folder} is the folder that holds the text. Choose another out_dir")
    if (folder / "config.json").exists() or (folder / "training-meta.json").exists():
        raise UserError(f"{folder} holds a model or a run. Choose another out_dir")
    foreign = _ledger(folder).in_the_way([folder / name for name in _NAMES])
    if foreign and not overwrite:
        raise UserError(f"{foreign[0]} exists already. Choose another out_dir, or add --overwrite")


def _ledger(folder: Path) -> Ledger:
    return Ledger(folder, "data", unlisted.prepared_files)


def _move_aside(paths: list[Path], folder: Path) -> None:
    """Move another tool's files to a new subfolder, so that they are not overwritten."""
    names = (folder / f"replaced-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    aside.mkdir()
    for path in paths:
        files.retry(path.rename, aside / path.name)
    notice(f"moved {', '.join(path.name for path in paths)} to {aside}")


def _write(text: RawText, tokenizer: Tokenizer, folder: Path, cfg: Settings, inputs: Inputs) -> None:
    ledger = _ledger(folder)
    ledger.recover()
    # A tokenizer that is read from out_dir itself stays as it is.
    source = Path(tokenizer.name).expanduser() / "tokenizer.json"
    stays = source.exists() and source.parent.samefile(folder)
    stale = [folder / name for name in _TOKEN_FILES] if stays else ledger.files()
    with ledger.new_files(folder, "meta.json", stale) as draft:
        corpus.write_tokens(text, tokenizer, draft)
        for path in list(draft.iterdir()):
            if stays and path.name not in _TOKEN_FILES:
                files.remove(path)
        targets = [folder / path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
        inputs.check_not_among([*stale, *targets], folder)
        if cfg.overwrite and (foreign := ledger.in_the_way(targets)):
            _move_aside(foreign, folder)


def main(cfg: Settings) -> None:
    start = time.perf_counter()
    folder = Path(cfg.out_dir).expanduser()
    data, val_data = as_list(cfg.data), as_list(cfg.val_data)
    check_out_dir(folder, cfg.overwrite, data + val_data)
    inputs = Inputs(cfg.values(), cfg.config_files)
    inputs.check_not_matched([folder / name for name in _NAMES if name.endswith(".json")], folder)
    inputs.check_not_hidden(folder)
    text = RawText(data, val_data, cfg.val_fraction, cfg.text_field, cfg, "train", cfg.data_tokens)
    notice(f"read {text.survey.characters:,} characters")  # this finds bad input before out_dir is made
    tokenizer = vocabulary.make(cfg, vocabulary.sample([text], cfg))

    with locked(folder):
        _write(text, tokenizer, folder, cfg, inputs)
    say(f"tokenizer: {tokenizer}")
    meta = files.read_json(folder / "meta.json")
    say(f"{corpus.describe(meta)}\n{corpus.describe_left_out(meta, text.passed)}".strip())
    say(f"wrote {folder} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    launch(main, Settings)
