"""Score a model on any text: loss and bits per byte. The last line of the output is one JSON object.

    python eval.py --init_from=out/books --data=other.txt
    python eval.py --init_from=out/small --check_hf

Raw text and .bin files are scored whole. Of a prepared folder, the validation part is scored.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from common import hf, parallel
from common.console import UserError, progress, say
from common.parallel import World
from common.scoring import score
from common.settings import launch
from common.sources import SourceSettings, open_sources
from common.tokenizer import Tokenizer
from dataset import Windows
from model import Transformer


@dataclass(kw_only=True)
class Settings(parallel.DeviceSettings):
    init_from: str = "out/small"  # a model folder, run folder or hub id
    data: str | list[str] | None = None  # a file, folder or glob, or a list of them
    text_field: str = "text"  # the field or column that holds the text in JSON, CSV and Parquet
    seq_len: int | None = None  # tokens in a window; None: the model's context, up to 2,048
    micro_batch_size: int | None = None  # windows computed at once; None: about 4,096 tokens
    cache_dir: str | None = None  # where raw text is prepared; None: $FLATLM_CACHE, else ~/.cache/flatlm
    check_hf: bool = False  # check that transformers computes the same ids and logits from the folder

    LIMITS: ClassVar[dict] = {"seq_len": (1, math.inf), "micro_batch_size": (1, math.inf)}


def score_text(cfg: Settings, world: World, model: Transformer, tokenizer: Tokenizer) -> dict[str, Any]:
    text = SourceSettings(data=cfg.data, text_field=cfg.text_field, cache_dir=cfg.cache_dir, val_fraction=0)
    with world.one_first():
        (source,), _ = open_sources(text, tokenizer)
    spans = source.val + [span for span in source.train if span.path.parent not in {v.path.parent for v in source.val}]
    seq_len = cfg.seq_len or min(model.config.seq_len, 2048)
    windows = Windows(spans, seq_len, tokenizer, tails=True)
    if not windows:
        raise UserError(f"{source.name} is too short to score: it has {windows.tokens} token")
    rows = cfg.micro_batch_size or max(1, 4096 // seq_len)
    batches = progress("scoring", math.ceil(len(windows) / rows / world.size), iterable=windows.spread(world, rows))
    return score(model, batches, tokenizer, world) | {"seq_len": seq_len}


@torch.no_grad()
def compare_with_transformers(folder: Path, model: Transformer, tokenizer: Tokenizer) -> dict[str, Any]:
    """After an edit to model.py, this tells whether other tools can still run the model."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise UserError("check_hf needs `pip install transformers`") from error
    if hf.model_type(model.config) == "flatlm":
        raise UserError(f"{folder} uses an option that no stock model has, so transformers does not open it")
    ordinary = sorted(set(tokenizer.vocab.values()) - set(tokenizer.special.values()))
    text = tokenizer.decode(ordinary[:: max(1, len(ordinary) // 64)])
    ids = tokenizer.prefix + tokenizer.encode(text)
    inputs = torch.tensor([ids[: model.config.seq_len]])
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(inputs).logits
    difference = (model.cpu()(inputs) - theirs).abs().max().item()
    same_ids = AutoTokenizer.from_pretrained(folder)(text)["input_ids"] == ids
    matches = same_ids and difference <= 1e-4 * max(1.0, theirs.abs().max().item())
    return {"hf_matches": matches, "hf_same_ids": same_ids, "hf_logit_difference": difference}


def main(cfg: Settings) -> None:
    if not cfg.data and not cfg.check_hf:
        raise UserError("nothing to do: give --data=FILE, a folder or a glob, or --check_hf")
    with parallel.start(cfg) as world:
        folder = hf.find_model(cfg.init_from)
        model, tokenizer = hf.load(str(folder), world.device)
        results = score_text(cfg, world, model.eval(), tokenizer) if cfg.data else {}
        if cfg.check_hf:
            results |= compare_with_transformers(folder, model.eval(), tokenizer)
        say(json.dumps(results))
    if not results.get("hf_matches", True):
        raise UserError(f"transformers computes something else from {folder} than this code does")


if __name__ == "__main__":
    launch(main, Settings)
