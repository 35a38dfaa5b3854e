"""Race nanochat on eleven novels to the bits per byte that it has on Middlemarch after 1,550 steps.

    python bench/novels.py PATH/TO/nanochat novels/

Each side starts from the raw text, with a cold cache, and both models are scored by one function.
nanochat needs its own packages (rustbpe, wandb). --tune holds out Vanity Fair instead, and never reads Middlemarch.
Further flags go to nanochat.
"""

import argparse
import os
import random
import re
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
import torch
import torch.nn.functional as F
from paired import followed, machine, spread, timed
from peers import Result, after, in_bits_per_byte, run_auto, split_novels, times_as_fast

# It multiplies its rates by sqrt(batch / 2^19), here 1/16.
NANOCHAT = (
    "--device-type=cpu --depth=2 --aspect-ratio=48 --head-dim=32 --window-pattern=L --max-seq-len=128 "
    "--device-batch-size=16 --total-batch-size=2048 --matrix-lr=0.32 --embedding-lr=3 --unembedding-lr=0.1 "
    "--scalar-lr=4 --weight-decay=0.002 --warmup-steps=5 --eval-every=-1 --core-metric-every=-1 --sample-every=-1"
)


def run_nanochat(args: argparse.Namespace, novels: list[Path], held_out: str, flags: list[str]) -> Result:
    # It starts each row at a document and crops the rest, so it gets shuffled documents of about one row.
    documents = [part for path in novels for part in re.findall(r"(?s).{440}\S*", path.read_text(encoding="utf-8"))]
    random.Random(0).shuffle(documents)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NANOCHAT_BASE_DIR"] = scratch
        (shards := Path(scratch, "base_data_climbmix")).mkdir()
        for number, texts in enumerate([documents, documents[:1]]):  # the last file is its validation, which is off
            pyarrow.parquet.write_table(
                pyarrow.table({"text": texts}), shards / f"{number}.parquet", row_group_size=1024
            )
        vocabulary, options = ["--vocab-size=2048"], NANOCHAT.split()
        for flag in flags:
            (vocabulary if flag.startswith("--vocab-size") else options).append(flag)
        tokenizing = timed("-m", "scripts.tok_train", *vocabulary, cwd=args.nanochat)[0]
        options.append(f"--num-iterations={args.steps}")
        compiler = {"TORCHINDUCTOR_CACHE_DIR": scratch} if args.peer_compile else {"TORCHDYNAMO_DISABLE": "1"}
        seconds, lines = after(
            tokenizing, *followed("-m", "scripts.base_train", *options, cwd=args.nanochat, **compiler)
        )
        log = "".join(line for _, line in lines)
        pace = statistics.median(map(float, re.findall(r"dt: ([\d.]+)ms", log)))
        print(f"{args.steps} steps of nanochat, {pace:.0f} ms each")
        sys.path.append(str(args.nanochat))
        from nanochat.checkpoint_manager import load_model

        model, tokenizer, _ = load_model("base", torch.device("cpu"), phase="eval")
    start = tokenizer.get_bos_token_id()  # which opens every row that it trains on

    def logits_of(ids: torch.Tensor) -> torch.Tensor:
        return model(F.pad(ids, (1, 0), value=start))[:, 1:]

    return in_bits_per_byte(logits_of, tokenizer.encode(held_out), held_out, seconds, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("nanochat", type=Path)
    parser.add_argument("novels", type=Path)
    parser.add_argument("--steps", type=int, default=1550, help="nanochat's, which take three to four minutes")
    parser.add_argument("--minutes", type=float, nargs="*", default=[0.4, 0.5, 0.6], help="our budgets")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer_dtype", choices=["float32", "bfloat16"], default="float32", help="try both")
    parser.add_argument("--peer_compile", action="store_true", help="from a cold cache; try with and without")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--record", type=Path, help="a JSONL file for picture.py")
    args, flags = parser.parse_known_args()
    novels, held_out = split_novels(args.novels, args.tune)
    os.environ["NANOCHAT_DTYPE"] = args.peer_dtype
    print(f"{machine()}, nanochat in {args.peer_dtype}", *flags)
    ratios = []
    for _ in range(args.rounds):
        theirs = run_nanochat(args, novels, held_out, flags).report("nanochat", args.record)
        ours = [run_auto(novels, held_out, minutes).report("flatlm", args.record) for minutes in args.minutes]
        ratios.append(times_as_fast(ours, theirs))
    print(f"times as fast to nanochat's score, or 0 where no budget reached it: {spread(ratios)}")


if __name__ == "__main__":
    main()
