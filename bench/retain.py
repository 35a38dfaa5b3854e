"""What `retain` keeps of SmolLM2-135M-Instruct, beside the cheap remedies, on config/support.py's settings.

    python bench/retain.py examples/support.csv

Each run is scored on its held-out rows, by its drift, and on plain questions of fact that a language model wrote.
A run without `retain` is also scored with its weights averaged with the base's. Further flags go to sft.py.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from paired import ROOT, machine

from common import hf
from common.chat import general
from common.evals import drift, questions
from common.evals.report import Report
from common.inference.answers import Answerer, ModelSettings, asking
from common.parallel import World

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ["retain=0", "retain=0.1", "retain=0,lr=1e-4", "retain=0,epochs=3", "retain=0,lora_rank=16,lr=1e-3"]
AVERAGES = (0.75, 0.5)  # the tuned model's shares
FACTS = {
    **{f"What is the capital of {land}?": city for land, city in [("France", "Paris"), ("Japan", "Tokyo")]},
    **{f"Which city is the capital of {land}?": city for land, city in [("Spain", "Madrid"), ("Egypt", "Cairo")]},
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who developed the theory of relativity?": "Einstein",
    "Who was the first president of the United States?": "Washington",
    "Who discovered penicillin?": "Fleming",
    "Who proposed evolution by natural selection?": "Darwin",
    "Who invented the telephone?": "Bell",
    "What is the largest planet?": "Jupiter",
    "Which planet is called the red planet?": "Mars",
    "Which planet is closest to the Sun?": "Mercury",
    "What is the largest ocean?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "What is the chemical symbol for gold?": "Au",
    "What is the chemical formula of water?": "H2O",
    "Which gas do plants take from the air?": "carbon dioxide",
    "Which organ pumps blood?": "heart",
    "What do bees make?": "honey",
    "What is the fastest land animal?": "cheetah",
    "How many days are in a week?": "seven|7",
    "How many months are in a year?": "twelve|12",
    "How many sides does a triangle have?": "three|3",
    "In which year did the Second World War end?": "1945",
    "In which country is the Taj Mahal?": "India",
    "In which city is the Colosseum?": "Rome",
    "On which continent is the Sahara?": "Africa",
    "What is the currency of Japan?": "yen",
    "Which force pulls things to the ground?": "gravity|gravitational",
}


def opened(name: str) -> Answerer:
    cfg = ModelSettings(temperature=0, max_new_tokens=32)
    return Answerer(*hf.load(name, torch.device("cpu")), World(torch.device("cpu")), cfg, batch_size=64)


def answers(lm: Answerer, prompts: Any) -> list[str]:
    return [answer.text for answer in lm.answer([lm.encode(asking(prompt)) for prompt in prompts])]


def facts(lm: Answerer) -> int:
    pairs = zip(FACTS.values(), answers(lm, FACTS), strict=True)
    return sum(bool(re.search(rf"\b({right})", text, re.IGNORECASE)) for right, text in pairs)


def scores(lm: Answerer, rows: list[dict], replies: list) -> str:
    report = Report({})
    drift.measure(lm, replies, report)
    written = answers(lm, (row["question"] for row in rows))
    right = sum(map(questions.is_right, written, (row["answer"] for row in rows)))
    return f"task {right} of {len(rows)}, drift {report.scores['drift']:.3f}, facts {facts(lm)} of {len(FACTS)}"


def train(*flags: str) -> str:
    """Its costs. CPU seconds hold up while other programs run."""
    process = psutil.Popen([sys.executable, "sft.py", "config/support.py", *flags], cwd=ROOT, stdout=subprocess.DEVNULL)
    seconds = memory = 0.0
    while process.status() != psutil.STATUS_ZOMBIE:
        seconds, memory = sum(process.cpu_times()[:2]), max(memory, process.memory_info().rss)
        time.sleep(0.02)
    if process.wait():
        sys.exit(f"sft.py {' '.join(flags)} failed")
    return f"{seconds:.0f} CPU seconds, {memory / 1e9:.2f} GB"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="a table with the columns question and answer")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, more = parser.parse_known_args()
    torch.set_num_threads(1)
    base = opened(BASE)
    replies = drift.base_replies(base, general.MEASURED)
    print(f"{machine()}\nthe base: facts {facts(base)} of {len(FACTS)}", flush=True)
    for seed in args.seeds:
        for method in args.methods:
            with tempfile.TemporaryDirectory() as out:
                flags = [f"--data={args.data.resolve()}", f"--out_dir={out}", f"--seed={seed}", "--threads=1"]
                costs = train(*flags, *more, "--eval_every=0", *(f"--{one}" for one in method.split(",")))
                rows = list(map(json.loads, Path(out, "held-out.jsonl").read_text(encoding="utf-8").splitlines()))
                lm = opened(out)
            print(f"seed {seed}, {method}: {scores(lm, rows, replies)}, {costs}", flush=True)
            for before, share in zip((1, *AVERAGES), AVERAGES if method == METHODS[0] else (), strict=False):
                for ours, theirs in zip(lm.model.parameters(), base.model.parameters(), strict=True):
                    ours.lerp_(theirs, 1 - share / before)
                print(f"seed {seed}, averaged at {share}: {scores(lm, rows, replies)}", flush=True)


if __name__ == "__main__":
    main()
