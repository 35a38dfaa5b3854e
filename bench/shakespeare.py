"""Race nanoGPT to a validation loss of 1.88 on Shakespeare's characters, whole process against whole process.

    python bench/shakespeare.py PATH/TO/nanoGPT shakespeare.txt

Each side starts from the raw text, with a cold cache, and both models are scored by one function.
The race is in float32. The long recipe, which --long adds, takes bfloat16 where the CPU has that.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from paired import followed, machine, spread, timed
from peak import matmul_peak
from peers import Logits, Result, after, curve_of, load_nanogpt, total_loss

from common import hf
from common.plan import flops_per_token

LONG = "shakespeare_bpe"
PUBLISHED = (  # the CPU recipe in nanoGPT's README
    "--device=cpu --compile=False --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 "
    "--n_layer=4 --n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
RETUNED = (  # the same code, with its size, rate and length chosen on a slice of the training text
    PUBLISHED + " --n_layer=2 --n_embd=64 --batch_size=16 --learning_rate=0.02 --min_lr=0.0005 --warmup_iters=200"
    " --max_iters=1100 --lr_decay_iters=1100 --eval_interval=1100 --log_interval=100"
)


def validation_loss(logits_of: Logits, ids: list[int], context: int, text: str) -> float:
    """Nats per character, whatever the tokenizer. The first token is not predicted."""
    return total_loss(logits_of, torch.tensor(ids), context) / (len(text) * (1 - 1 / len(ids)))


def run_nanogpt(checkout: Path, text: Path, held_out: str, recipe: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(checkout, Path(scratch, "peer"), ignore=shutil.ignore_patterns(".git", "out*")))
        shutil.copyfile(text, copy / "data/shakespeare_char/input.txt")
        preparing = timed("data/shakespeare_char/prepare.py", cwd=copy)[0]
        training = followed("train.py", "config/train_shakespeare_char.py", *recipe.split(), cwd=copy)
        model = load_nanogpt(copy, "out-shakespeare-char")
    alphabet = sorted(set(text.read_text(encoding="utf-8")))
    seconds, lines = after(preparing, *training)
    loss = validation_loss(model, [alphabet.index(c) for c in held_out], 64, held_out)
    return Result(seconds, loss, curve_of(lines))


def run_ours(recipe: str, text: Path, held_out: str, seed: int) -> tuple[Result, float]:
    """Also returns the FLOP/s of the training steps."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        flags = [f"--data={text}", f"--out_dir={out}", f"--seed={seed}", "--device=cpu"]
        seconds, lines = followed("pretrain.py", f"config/{recipe}.py", *flags, FLATLM_CACHE=f"{scratch}/cache")
        model, tokenizer = hf.load(str(out), torch.device("cpu"))
        row = json.loads((out / "metrics.jsonl").read_text().splitlines()[-2])  # the last one includes validation
    ids, context = tokenizer.encode(held_out), model.config.seq_len
    loss = validation_loss(model.eval(), ids, context, held_out)
    flops = flops_per_token(model.config, context) * row["tokens"] / row["seconds"]
    return Result(seconds, loss, curve_of(lines, len(ids) / len(held_out))), flops


def time_ratio(results: list[Result], others: list[Result]) -> str:
    return spread([one.seconds / other.seconds for one, other in zip(results, others, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="also run the long recipe")
    parser.add_argument("--record", type=Path, help="a JSONL file for picture.py")
    args = parser.parse_args()
    content = args.text.read_text(encoding="utf-8")
    held_out = content[int(0.9 * len(content)) :]
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=args.nanogpt, capture_output=True, text=True)
    print(f"{machine()}, nanoGPT {commit.stdout.strip()}")

    short, long, published, retuned, shares = [], [], [], [], []
    for seed in range(args.rounds):
        ours, flops = run_ours("shakespeare_char", args.text.resolve(), held_out, seed)
        short.append(ours.report("flatlm", args.record))
        shares.append(100 * flops / matmul_peak(torch.device("cpu"), torch.float32))
        retuned.append(run_nanogpt(args.nanogpt, args.text, held_out, RETUNED).report("nanoGPT, retuned", args.record))
        published.append(run_nanogpt(args.nanogpt, args.text, held_out, PUBLISHED).report("nanoGPT", args.record))
        if args.long:
            ours, _ = run_ours(LONG, args.text.resolve(), held_out, seed)
            long.append(ours.report("flatlm, long", args.record))

    print(f"flatlm reached 1.88 in {sum(one.score <= 1.88 for one in short)} of {args.rounds} rounds")
    print(f"times as fast as nanoGPT's published recipe: {time_ratio(published, short)}")
    print(f"times as fast as its retuned recipe: {time_ratio(retuned, short)}")
    print(f"percent of the matmul peak in flatlm's steps: {spread(shares, 0)}")
    if long:
        mean = statistics.mean(one.score for one in long)
        print(f"the long recipe: a mean loss of {mean:.4f}, in {time_ratio(long, published)} times nanoGPT's time")


if __name__ == "__main__":
    main()
