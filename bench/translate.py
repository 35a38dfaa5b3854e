"""The encoder-decoder's two figures: BLEU on held-out sentences, and beam search beside transformers.

    python bench/translate.py bleu tatoeba-en-zh.tsv [--name=value ...]
    python bench/translate.py beams tatoeba-en-zh.tsv

`bleu` sets 1,000 random sources aside with all their translations. Training takes its validation rows from the rest.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers
from paired import machine, spread, timed

from common import hf, model_check, parallel
from common.inference import translation
from common.parallel import World
from common.settings import DeviceSettings


def bleu(lines: list[str], held_out: list[str], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        train, test, run, outputs = (Path(scratch, name) for name in ("train.tsv", "test.tsv", "run", "outputs.jsonl"))
        for path, wanted in ((train, False), (test, True)):
            path.write_text("".join(x for x in lines if (x.split("\t")[0] in held_out) == wanted), encoding="utf-8")
        paths = [f"--data={train}", f"--out_dir={run}", f"--cache_dir={scratch}"]
        seconds, log = timed("seq2seq.py", "config/translate.py", *paths, *flags)
        print(f"{log}{seconds / 60:.1f} minutes")
        for beams in (1, 5):
            options = [f"--init_from={run / 'best'}", f"--data={test}", f"--out={outputs}", f"--num_beams={beams}"]
            print(f"num_beams={beams}:", timed("eval.py", *options)[1].strip())
        print(*outputs.read_text(encoding="utf-8").splitlines()[::100], sep="\n")


def beams(sentences: list[str], name: str) -> None:
    model, tokenizer = hf.load(name, torch.device("cpu"))
    model_check.speed_up(model, World(torch.device("cpu")))
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cfg = translation.BeamSettings(num_beams=5, max_new_tokens=40)
    for size in (1, 16):
        ratios, same = [], 0
        for start in range(0, 4 * size, size):  # the first round warms up
            texts = [f"translate English to German: {text}" for text in sentences[start : start + size]]
            began = time.perf_counter()
            sources = translation.encode_sources(texts, tokenizer, 512)
            ours = [one.text for one in translation.complete_sources(model, tokenizer, sources, cfg, torch.Generator())]
            middle = time.perf_counter()
            inputs = their_tokenizer(texts, padding=True, return_tensors="pt")
            written = theirs.generate(**inputs, num_beams=5, max_new_tokens=40)
            ratios.append((time.perf_counter() - middle) / (middle - began))
            decoded = their_tokenizer.batch_decode(written, skip_special_tokens=True)
            same += sum(mine == other.strip() for mine, other in zip(ours, decoded, strict=True))
        print(f"{name}, batch {size}: {spread(ratios[1:])} times as fast, {same} of {4 * size} texts the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("figure", choices=["bleu", "beams"])
    parser.add_argument("pairs", type=Path)
    args, flags = parser.parse_known_args()
    lines = args.pairs.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    held_out = random.Random(0).sample(sorted({line.split("\t")[0] for line in lines}), 1000)
    print(machine())
    if args.figure == "bleu":
        bleu(lines, held_out, flags)
        return
    with parallel.start(DeviceSettings(device="cpu")):
        for name in ("google-t5/t5-small", "google/flan-t5-small"):
            beams(held_out, name)


if __name__ == "__main__":
    main()
