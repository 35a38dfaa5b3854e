"""The seconds until sft.py has made its first step on 100,000 conversations, beside another checkout of flatlm.

    python bench/start_up.py PATH/TO/OTHER/flatlm alpaca-instructions.json

The file's rows are numbered and repeated. The model is tiny, with SmolLM2's tokenizer and chat template.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

from paired import ROOT, followed, machine, spread, timed

from common import files
from common.chat.conversations import FieldSettings, parse
from common.tables.rows import rows_of

TINY = (
    "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct --dim=32 --n_layer=1 --max_steps=1 --batch_size=1 --val_fraction=0"
)


def write_chats(source: Path, path: Path, count: int) -> None:
    chats = itertools.cycle(parse(row, FieldSettings()).messages for row in rows_of(str(source)))
    rows = []
    for number, (first, *rest) in zip(range(count), chats, strict=False):
        rows.append({"messages": [first | {"content": f"{number}. {first['content']}"}, *rest]})
    files.write_rows(path, rows)


def first_step(checkout: Path, scratch: Path, run: str, cache: str) -> float:
    flags = [f"--init_from={scratch}/base", f"--data={scratch}/chats.jsonl", f"--out_dir={scratch}/{run}"]
    flags += ["--max_steps=1", "--batch_size=1", "--val_fraction=0", "--device=cpu"]
    _, lines = followed("sft.py", *flags, cwd=checkout, FLATLM_CACHE=str(scratch / cache))
    return next(second for second, line in lines if line.startswith("step "))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_chats(args.chats, scratch / "chats.jsonl", args.count)
        timed("pretrain.py", f"--data={ROOT / 'README.md'}", f"--out_dir={scratch}/base", *TINY.split())
        ratios, seconds = [], []
        for number in range(args.rounds):
            theirs = first_step(args.other, scratch, f"other-{number}", f"other-cache-{number}")
            cold = first_step(ROOT, scratch, f"cold-{number}", f"cache-{number}")
            warm = first_step(ROOT, scratch, f"warm-{number}", f"cache-{number}")
            print(f"the other {theirs:.1f} s, this {cold:.1f} s, and {warm:.1f} s in a second run", flush=True)
            ratios.append(cold / theirs)
            seconds.append(warm)
    print(f"{spread(ratios)} of the other's time; a second run takes {spread(seconds, 1)} s")


if __name__ == "__main__":
    main()
