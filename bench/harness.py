"""eval.py beside lm-evaluation-harness, on the same rows of ARC-Easy, PIQA and LAMBADA.

    pip install lm-eval
    python bench/harness.py arc-easy.jsonl piqa.jsonl lambada.jsonl

The harness runs its own task definitions. Only their data is replaced, by the local rows in its layout.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from paired import timed

METRICS = {"acc": "accuracy", "acc_norm": "accuracy_norm", "perplexity": "perplexity", "acc_stderr": "accuracy_stderr"}


def their_layout(task: str, row: dict[str, Any]) -> dict[str, Any]:
    if task == "lambada_openai":
        return {"text": f"{row['context']} {row['continuation']}"}
    question, options = row["query"].removeprefix("Question: ").removesuffix("\n"), row["choices"]
    if task == "piqa":
        return {"goal": question, "sol1": options[0], "sol2": options[1], "label": row["gold"]}
    labels = list("ABCDE")[: len(options)]
    return {"question": question, "choices": {"text": options, "label": labels}, "answerKey": labels[row["gold"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=300)
    args = parser.parse_args()
    manager = TaskManager()
    for task, path in zip(("arc_easy", "piqa", "lambada_openai"), args.files, strict=True):
        with path.open(encoding="utf-8") as file:
            rows = [their_layout(task, json.loads(line)) for line in itertools.islice(file, args.limit)]
        splits = datasets.DatasetDict(dict.fromkeys(["train", "validation", "test"], datasets.Dataset.from_list(rows)))
        ConfigurableTask.download = lambda self, *args, splits=splits, **kwargs: setattr(self, "dataset", splits)
        model = {"model": "hf", "model_args": f"pretrained={args.model},dtype=float32", "device": "cpu"}
        theirs = lm_eval.simple_evaluate(**model, tasks=[task], task_manager=manager, batch_size=16, bootstrap_iters=10)
        flags = [f"--init_from={args.model}", f"--data={path.resolve()}", f"--limit={args.limit}", "--dtype=float32"]
        ours = json.loads(timed("eval.py", *flags)[1].splitlines()[-1])
        for their_name, name in METRICS.items():
            if (value := theirs["results"][task].get(f"{their_name},none")) is not None:
                print(f"{task} {name}: {ours[name]:.4f}, harness {value:.4f}", flush=True)


if __name__ == "__main__":
    main()
