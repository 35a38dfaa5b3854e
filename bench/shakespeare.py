"""Race nanoGPT to a validation loss of 1.88 on Shakespeare's characters, whole process against whole process.

    python bench/shakespeare.py PATH/TO/nanoGPT shakespeare.txt

Each side starts from the raw text, with a cold cache, and both models are scored by one function.
The race is in float32. The long recipe, which follows it, takes bfloat16 where the CPU has that.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from paired import machine, spread, timed
from peers import Logits, load_nanogpt, total_loss

from common import devices, hf
from common.plan import flops_per_token

PUBLISHED = (  # the CPU recipe in nanoGPT's README
    "--device=cpu --compile=False --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 "
    "--n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
RETUNED = (  # the same code, with its size, rate and length chosen on a slice of the training text
    PUBLISHED + " --n_layer=2 --n_embd=64 --batch_size=16 --learning_rate=0.02 --min_lr=0.0005 --warmup_iters=200"
    " --max_iters=1100 --lr_decay_iters=1100 --eval_interval=1100 --log_interval=100"
)


def validation_loss(logits_of: Logits, ids: list[int], context: int) -> float:
    return total_loss(logits_of, torch.tensor(ids), context) / (len(ids) - 1)


def run_nanogpt(checkout: Path, text: Path, held_out: str, recipe: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(checkout, Path(scratch, "peer"), ignore=shutil.ignore_patterns(".git", "out*")))
        shutil.copyfile(text, copy / "data/shakespeare_char/input.txt")
        seconds = timed("data/shakespeare_char/prepare.py", cwd=copy)[0]
        seconds += timed("train.py", "config/train_shakespeare_char.py", *recipe.split(), cwd=copy)[0]
        model = load_nanogpt(copy, "out-shakespeare-char")
    alphabet = sorted(set(text.read_text(encoding="utf-8")))
    return seconds, validation_loss(model, [alphabet.index(c) for c in held_out], 64)


def run_ours(recipe: str, text: Path, held_out: str, seed: int) -> tuple[float, float, float]:
    """Seconds, loss, and the FLOP/s of the training steps."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        flags = [f"--data={text}", f"--out_dir={out}", f"--seed={seed}", "--device=cpu"]
        seconds = timed("pretrain.py", f"config/{recipe}.py", *flags, FLATLM_CACHE=f"{scratch}/cache")[0]
        model, tokenizer = hf.load(str(out), torch.device("cpu"))
        row = json.loads((out / "metrics.jsonl").read_text().splitlines()[-2])  # the last one includes validation
    loss = validation_loss(model.eval(), tokenizer.encode(held_out), model.config.seq_len)
    return seconds, loss, flops_per_token(model.config, model.config.seq_len) * row["tokens"] / row["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    content = args.text.read_text(encoding="utf-8")
    held_out = content[int(0.9 * len(content)) :]
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=args.nanogpt, capture_output=True, text=True)
    print(f"{machine()}, nanoGPT {commit.stdout.strip()}")

    ratios: dict[str, list[float]] = {"published": [], "retuned": []}
    shares, losses, times = [], [], {}
    for seed in range(args.rounds):
        ours, loss, flops = run_ours("shakespeare_char", args.text.resolve(), held_out, seed)
        losses.append(loss)
        shares.append(100 * flops / devices.matmul_peak(torch.device("cpu"), torch.float32))
        print(f"flatlm, seed {seed}: {ours:.1f} s, loss {loss:.4f}", flush=True)
        for name, recipe in (("published", PUBLISHED), ("retuned", RETUNED)):
            seconds, loss = run_nanogpt(args.nanogpt, args.text, held_out, recipe)
            ratios[name].append(seconds / ours)
            times[name, seed] = seconds
            print(f"nanoGPT, {name}: {seconds:.1f} s, loss {loss:.4f}", flush=True)
    print(f"flatlm reached 1.88 in {sum(loss <= 1.88 for loss in losses)} of {args.rounds} rounds")
    for name, values in ratios.items():
        print(f"times as fast as nanoGPT's {name} recipe: {spread(values)}")
    print(f"percent of the matmul peak in flatlm's steps: {spread(shares, 0)}")
    seconds, loss, _ = run_ours("shakespeare_char_long", args.text.resolve(), held_out, 0)
    published = statistics.median(times["published", seed] for seed in range(args.rounds))
    print(f"flatlm, long: {seconds:.0f} s, {seconds / published:.2f} x nanoGPT's, loss {loss:.4f}")


if __name__ == "__main__":
    main()
