"""Does a model learn to read pictures? scikit-learn's 1,797 handwritten digits, as PNG files, a fifth held out.

    python bench/digits.py out/small [--name=value ...]

The control pairs the held-out pictures and answers at random, and must fall to chance.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np
from paired import machine, timed
from PIL import Image
from sklearn.datasets import load_digits


def write_rows(folder: Path) -> None:
    digits, rows = load_digits(), []
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": "Which digit is this?", "answer": str(digit)})
    random.Random(0).shuffle(rows)
    train, test = rows[360:], rows[:360]
    others = random.Random(1).sample(test, len(test))
    answers = [row | {"answer": other["answer"]} for row, other in zip(test, others, strict=True)]
    for name, part in (("train", train), ("test", test), ("shuffled", answers)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("base", help="a small language model")
    args, flags = parser.parse_known_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch))
        run, cache = f"{scratch}/run", f"--cache_dir={scratch}"
        options = [f"--init_from={args.base}", f"--data={scratch}/train.jsonl", f"--out_dir={run}", "--epochs=10"]
        seconds, log = timed("sft.py", "config/vision.py", *options, cache, *flags)
        print(*log.splitlines()[-4:], f"trained in {seconds:.0f} s, features included", sep="\n")
        for name in ("test", "shuffled"):
            options = [f"--init_from={run}", f"--data={scratch}/{name}.jsonl", "--task=exact", "--max_new_tokens=4"]
            seconds, scores = timed("eval.py", *options, cache)
            print(f"{name}: {scores.strip()} in {seconds:.0f} s")


if __name__ == "__main__":
    main()
