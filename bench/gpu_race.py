"""The race of bench/gpu.py: config/gpt2_124m.py beside nanoGPT's 124M.

Both train on the same token files, made with a BPE of the text's own and padded to GPT-2's vocabulary. One function
scores both. Times are of the median step, so they leave out compiling.
"""

import argparse
import json
import re
import shutil
import statistics
from pathlib import Path

import numpy as np
import torch
from paired import timed
from peers import Logits, load_nanogpt, total_loss

from common import devices, hf
from common.plan import flops_per_token
from common.tokenizer import Tokenizer

VOCAB_SIZE = 50304  # what nanoGPT takes for token files without its own meta.pkl


def validation_loss(logits_of: Logits, path: Path, args: argparse.Namespace) -> float:
    ids = torch.from_numpy(np.fromfile(path, dtype=np.uint16).astype(np.int64)).to(args.device)
    return total_loss(logits_of, ids, args.seq_len, rows=4) / (len(ids) - 1)


def compiles(device: torch.device) -> bool:
    """Both sides compile, or neither. Left to itself, flatlm would not compile a run this short."""
    return device.type == "cuda" and not devices.compiler_problem(device)


def prepare(text: Path, folder: Path) -> None:
    timed("prepare_data.py", f"--data={text}", f"--out_dir={folder}", f"--vocab_size={VOCAB_SIZE}")
    pad_vocabulary(folder, VOCAB_SIZE)


def pad_vocabulary(folder: Path, size: int) -> None:
    """Give a prepared folder's tokenizer unused tokens, so that a model of it has a head of this size."""
    tokenizer = Tokenizer.load(str(folder))
    tokenizer.backend.add_special_tokens([f"<|{id}|>" for id in range(tokenizer.size, size)])
    tokenizer.save(folder)
    (folder / "meta.json").unlink(missing_ok=True)


def run_nanogpt(args: argparse.Namespace, scratch: Path) -> tuple[float, float]:
    """The seconds of a step, and the validation loss."""
    peer = Path(shutil.copytree(args.nanogpt, scratch / "peer", ignore=shutil.ignore_patterns(".git", "out*")))
    shutil.copytree(scratch / "tokens", peer / "data/tokens")
    flags = {"dataset": "tokens", "batch_size": args.batch_size, "gradient_accumulation_steps": 1, "eval_iters": 1}
    flags |= dict.fromkeys(["max_iters", "lr_decay_iters", "eval_interval"], args.steps)
    flags |= {"warmup_iters": args.steps // 10, "block_size": args.seq_len, "n_layer": args.n_layer, "log_interval": 1}
    flags |= {"learning_rate": args.peer_lr, "min_lr": args.peer_lr / 10}
    flags["device"] = args.device
    device = torch.device(args.device)
    flags["compile"] = compiles(device)
    flags["dtype"] = "float32"
    if device.type == "cuda":  # as flatlm chooses it. nanoGPT would emulate bfloat16
        flags["dtype"] = "bfloat16" if devices.has_bfloat16(device) else "float16"
    log = timed("train.py", *(f"--{name}={value}" for name, value in flags.items()), cwd=peer)[1]
    seconds = statistics.median(map(float, re.findall(r"time ([\d.]+)ms", log))) / 1000
    return seconds, validation_loss(load_nanogpt(peer, "out", args.device), scratch / "tokens/val.bin", args)


def run_ours(args: argparse.Namespace, scratch: Path, steps: int) -> tuple[float, float, float]:
    """The seconds of a step, the validation loss, and the TFLOP/s."""
    flags: dict[str, object] = dict.fromkeys(["data", "tokenizer"], scratch / "tokens")
    flags |= {name: getattr(args, name) for name in ("batch_size", "seq_len", "n_layer", "device")}
    flags |= {"micro_batch_size": args.batch_size, "max_steps": steps, "warmup_steps": steps // 10, "val_tokens": 1}
    flags |= {"log_every": max(1, steps // 10), "eval_every": 0, "save_every": 0, "sample_prompts": []}
    flags |= {"out_dir": scratch / str(steps), "compile": compiles(torch.device(args.device))}
    timed("pretrain.py", "config/gpt2_124m.py", *(f"--{name}={value}" for name, value in flags.items()))
    rows = map(json.loads, (scratch / f"{steps}/metrics.jsonl").read_text().splitlines())
    speed = statistics.median(row["tokens_per_second"] for row in rows)
    model, _ = hf.load(str(scratch / str(steps)), torch.device(args.device))
    loss = validation_loss(model, scratch / "tokens/val.bin", args)
    return args.batch_size * args.seq_len / speed, loss, speed * flops_per_token(model.config, args.seq_len) / 1e12
