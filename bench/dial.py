"""config/auto.py beside hand-set recipes, for the same minutes, on the same held-out text.

    python bench/dial.py novels/
    python bench/dial.py hongloumeng.txt --minutes 1 --weight_decay=0.05

Without a text it takes Python's standard library. Further flags go to the hand-set recipes alone.
"""

import argparse
import json
import tempfile
from pathlib import Path

from paired import machine, timed

# config/small.py is the best that a search on the novels found for a minute. Longer runs get a larger model.
WIDER = ["--dim=128", "--n_layer=4", "--n_head=4", "--hidden_dim=256", "--batch_size=24"]


def bits_per_byte(*flags: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        quiet = ["--eval_every=0", "--save_every=0", "--save_minutes=0", "--sample_prompts=[]"]
        timed("pretrain.py", *flags, *quiet, f"--out_dir={out}")
        return json.loads(timed("eval.py", f"--init_from={out}", "--seq_len=128")[1].splitlines()[-1])["bpb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 5])
    parser.add_argument("--seed", type=int, default=0)
    args, by_hand = parser.parse_known_args()
    print(machine(), *by_hand)
    for minutes in args.minutes:
        flags = [f"--max_minutes={minutes}", f"--seed={args.seed}"]
        flags += [f"--data={args.text.resolve()}"] if args.text else []
        auto = bits_per_byte("config/auto.py", *flags)
        hand = bits_per_byte("config/small.py", *flags, *(WIDER if minutes > 2 else []), *by_hand)
        print(f"{minutes:g} minutes: auto {auto:.4f}, by hand {hand:.4f} ({auto / hand - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
