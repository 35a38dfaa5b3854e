"""How fast prepare_data.py encodes, and whether memory stays flat as the text grows.

    python bench/prepare.py books/

The text files of the folder are repeated up to each size. Needs Linux or macOS.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MB = 10**6

# Bare tiktoken gets the same vocabulary, in its own format, and the same text, in parts that keep all threads busy.
BARE = """
import base64, json, pathlib, sys, time
import tiktoken
text, vocabulary, threads = sys.argv[1:]
pattern, tokens = json.loads(pathlib.Path(vocabulary).read_text())
ranks = {base64.b64decode(token): id for token, id in tokens.items()}
encoding = tiktoken.Encoding("bare", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
texts = [path.read_text(encoding="utf-8") for path in sorted(pathlib.Path(text).iterdir())]
parts = [text[i : i + 2**17] for text in texts for i in range(0, len(text), 2**17)]
start = time.perf_counter()
encoding.encode_ordinary_batch(parts, num_threads=int(threads))
print(time.perf_counter() - start)
"""
# Our stage includes reading, hashing and writing the files; tiktoken's includes none of that.
STAGE = """
import pathlib, sys, tempfile, time
from common import corpus, settings, tokenizer
text, vocabulary = corpus.RawText(settings.TextSettings(data=sys.argv[1])), tokenizer.Tokenizer.load(sys.argv[2])
text.survey, vocabulary.encode("warm")
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    corpus.write_tokens(text, vocabulary, pathlib.Path(folder))
    print(time.perf_counter() - start)
"""
EXPORT = """
import base64, json, sys
from common import corpus, tokenizer
encoding = tokenizer.Tokenizer.load(sys.argv[1])._tiktoken
tokens = {base64.b64encode(token).decode(): id for token, id in encoding._mergeable_ranks.items()}
print(json.dumps([corpus.cores(), encoding._pat_str, tokens]))
"""


def python(*arguments: object) -> tuple[str, float, float]:
    """A process's output, seconds and peak MB. This one stays small, as a child's peak starts at its parent's."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, stdout=out, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read() or f"{arguments[0]} was killed")
        return out.read(), seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MB


def build_text(sources: list[Path], size: int, folder: Path) -> Path:
    folder.mkdir()
    for number, source in enumerate(itertools.cycle(sources)):
        text = source.read_text(encoding="utf-8-sig")[:size]
        size -= (folder / f"{number:06}.txt").write_bytes(text.encode())
        if size <= 0:
            break
    return folder


def compare(label: str, ours: Callable[[], float], bare: Callable[[], float], rounds: int) -> None:
    """Taking turns spreads a busy machine's noise over both sides."""
    pairs = [(ours(), bare()) for _ in range(rounds)]
    ratios = [theirs / mine for mine, theirs in pairs]
    mine, theirs = map(statistics.median, zip(*pairs, strict=True))
    speed = f"{statistics.median(ratios):.0%} of its speed ({min(ratios):.0%} to {max(ratios):.0%})"
    print(f"{label}: flatlm {mine:.2f} s, tiktoken {theirs:.2f} s: {speed}; target 80% or more", flush=True)


def measure_speed(text: Path, work: Path, rounds: int) -> None:
    trained, vocabulary = work / "trained", work / "vocabulary.json"
    python("prepare_data.py", f"--data={text}", f"--out_dir={trained}")
    threads, *exported = json.loads(python("-c", EXPORT, trained)[0])
    vocabulary.write_text(json.dumps(exported))
    bare = ("-c", BARE, text, vocabulary, threads)
    stage = ("-c", STAGE, text, trained)
    whole = ("prepare_data.py", f"--data={text}", f"--tokenizer={trained}", f"--out_dir={work / 'encoded'}")
    print(f"{threads} threads, median of {rounds}")
    compare("encoding stage", lambda: float(python(*stage)[0]), lambda: float(python(*bare)[0]), rounds)
    compare("whole process", lambda: python(*whole)[1], lambda: python(*bare)[1], rounds)


def measure_memory(texts: dict[float, Path], steps: int) -> None:
    runs: dict[str, list[tuple[str, float, float]]] = {"prepare_data.py": [], "pretrain.py": []}
    for text in texts.values():
        tokens = f"{text}-tokens"
        runs["prepare_data.py"].append(python("prepare_data.py", f"--data={text}", f"--out_dir={tokens}"))
        # A compiler's memory would hide the data's, and so would a validation set that grows with the text.
        short = [f"--max_steps={steps}", "--device=cpu", "--compile=False", "--val_tokens=50000"]
        paths = [f"--data={tokens}", f"--out_dir={text}-run"]
        runs["pretrain.py"].append(python("pretrain.py", "config/small.py", *short, *paths))
    for script, results in runs.items():
        _, seconds, found = zip(*results, strict=True)
        print(f"{script} takes {seconds[-1] / seconds[0]:.1f} times as long on the larger text")
        sizes = ", ".join(f"{peak:.0f} MB for {size:g} MB of text" for size, peak in zip(texts, found, strict=True))
        print(f"{script} peak memory: {sizes}: {found[-1] / found[0] - 1:+.1%}; target under 20%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of .txt files")
    parser.add_argument("--sizes", type=float, nargs=2, default=[25, 250], help="MB; speed is timed on the first")
    parser.add_argument("--rounds", type=int, default=3, help="timings of each side")
    parser.add_argument("--steps", type=int, default=200, help="of the training run")
    parser.add_argument("--only", choices=["speed", "memory"])
    args = parser.parse_args()
    sources = [path for path in sorted(args.folder.rglob("*.txt")) if path.stat().st_size > 3]  # more than a BOM
    if not sources:
        parser.error(f"{args.folder} holds no .txt file with text")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        sizes = args.sizes[:1] if args.only == "speed" else args.sizes
        texts = {size: build_text(sources, int(size * MB), work / f"text-{i}") for i, size in enumerate(sizes)}
        if args.only != "memory":
            measure_speed(texts[sizes[0]], work, args.rounds)
        if args.only != "speed":
            measure_memory(texts, args.steps)


if __name__ == "__main__":
    main()
