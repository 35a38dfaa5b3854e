"""Speed and peak memory beside TRL: the same model, rows and precision, each side in a process of its own.

    python bench/trl_speed.py sft alpaca-instructions.json [--lora_rank 16] [--model openai-community/gpt2]
    python bench/trl_speed.py dpo alpaca-politeness.json
    python bench/trl_speed.py grpo gsm8k-train.jsonl

The clock runs from the start of training, reference passes included, to the end of the last step.
TRL gets its fastest settings: fused AdamW, no activation checkpointing, and batches of rows of nearly equal
length, so that it pads almost nothing. --trl_option sets others, as in --trl_option padding_free=true.
"""

import argparse
import importlib
import json
import re
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from paired import machine, spread, timed

from common import cli, hf, run
from common.chat import chat
from common.chat.conversations import FieldSettings, parse, parse_pair
from common.run import Run
from common.settings import FileSettings
from common.tables.rows import rows_for

BASE = "HuggingFaceTB/SmolLM2-135M"
MODELS = {"sft": BASE, "dpo": f"{BASE}-Instruct", "grpo": f"{BASE}-Instruct"}
BATCH = {"sft": 16, "dpo": 4, "grpo": 1}  # conversations, pairs, prompts
GROUP, NEW_TOKENS = 8, 32


def length(prompts: list, completions: list, **columns: Any) -> list[float]:
    """Differs within every group, so that every completion is trained on."""
    return [float(len(str(completion))) for completion in completions]


def correct(prompts: list, completions: list, answer: list[str], **columns: Any) -> list[float]:
    """Whether the reply's last number is GSM8K's answer. Many groups then have equal rewards."""
    texts = (reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions)
    return [float(re.findall(r"\d+", text)[-1:] == [right]) for text, right in zip(texts, answer, strict=True)]


def train_ours(args: argparse.Namespace, scratch: Path, clock: list[float]) -> None:
    script, enter = importlib.import_module(args.stage), Run.__enter__

    def start_clock(self: Run) -> Run:
        clock.append(time.perf_counter())
        return enter(self)

    Run.__enter__ = start_clock  # type: ignore[method-assign]
    flags = {"init_from": args.model, "data": args.data, "out_dir": scratch, "lora_rank": args.lora_rank}
    flags |= {"batch_size": BATCH[args.stage], "epochs": 1, "val_fraction": 0, "device": "cpu", "dtype": args.dtype}
    flags |= {"group_size": GROUP, "max_new_tokens": NEW_TOKENS} if args.stage == "grpo" else {}
    (scratch / "task.py").write_text(f"from __main__ import {args.reward} as reward" if args.stage == "grpo" else "")
    cfg = cli.read(script.Settings, [str(scratch / "task.py"), *(f"--{k}={v}" for k, v in flags.items())])
    cfg = cfg.updated(report=lambda row: clock.append(time.perf_counter()))
    run.start(script.main, cfg)


def train_trl(args: argparse.Namespace, scratch: Path, clock: list[float]) -> None:
    import datasets
    import peft
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            clock.append(time.perf_counter())

        on_step_end = on_train_begin

    chat.for_training(hf.find(args.model).tokenizer).tokenizer.save(scratch)  # the same template
    options: dict[str, Any] = {"per_device_train_batch_size": BATCH[args.stage], "num_train_epochs": 1}
    options |= {"optim": "adamw_torch_fused", "gradient_checkpointing": False, "use_cpu": True, "save_strategy": "no"}
    # Both sides keep what they train in float32, and a frozen base in the precision of the matmuls.
    loading = {"dtype": args.dtype if args.lora_rank else "float32", "attn_implementation": args.attention}
    options |= {"bf16": args.dtype == "bfloat16"}
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, **loading)
    tokenizer = transformers.AutoTokenizer.from_pretrained(scratch)
    if len(tokenizer) > model.config.vocab_size:  # chat tokens were added
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # flatlm trains without it
            module.p = 0.0
    if args.stage == "grpo":
        options |= {"per_device_train_batch_size": GROUP, "num_generations": GROUP, "max_completion_length": NEW_TOKENS}
    else:
        options["train_sampling_strategy"] = "sequential"
    options |= {name: json.loads(value) for name, value in (option.split("=") for option in args.trl_option)}
    getattr(trl, f"{args.stage.upper()}Trainer")(
        model=model,
        args=getattr(trl, f"{args.stage.upper()}Config")(str(scratch), **options),
        train_dataset=datasets.Dataset.from_list([row.value for row in rows_for(FileSettings(), str(args.data))]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=args.lora_rank, target_modules="all-linear") if args.lora_rank else None,
        callbacks=[Clock()],
        **{"reward_funcs": globals()[args.reward]} if args.stage == "grpo" else {},
    ).train()


def choose_rows(args: argparse.Namespace, path: Path) -> None:
    """Whole batches from the middle of equal parts of the file sorted by length, in a layout that both read."""
    chat_format, batch, rows = chat.for_training(hf.find(args.model).tokenizer), BATCH[args.stage], []
    for row in rows_for(FileSettings(), str(args.data)):
        sides = (
            parse_pair(row, FieldSettings(), lambda _: None) if args.stage == "dpo" else [parse(row, FieldSettings())]
        )
        names = {"sft": ["completion"], "dpo": ["chosen", "rejected"], "grpo": []}[args.stage]
        replies: dict[str, Any] = {name: side.messages[-1:] for name, side in zip(names, sides, strict=False)}
        if args.stage == "grpo":
            replies = {"answer": sides[0].messages[-1]["content"].split("####")[-1].strip()}
        tokens = max(len(one.ids) for one in chat_format.encode([chat_format.render(side) for side in sides]))
        if len(sides) == 1 or sides[0] != sides[1]:
            rows.append((tokens, {"prompt": sides[0].messages[:-1]} | replies))
    rows.sort(key=lambda row: row[0])
    starts = [(len(rows) - batch) * (2 * i + 1) // (2 * args.steps) for i in range(args.steps)]
    path.write_text("".join(json.dumps(row) + "\n" for start in starts for _, row in rows[start : start + batch]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=MODELS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--lora_rank", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa", help="TRL's")
    parser.add_argument("--reward", choices=["correct", "length"], default="correct", help="for grpo")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl_option", action="append", default=[])
    parser.add_argument("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.model = args.model or MODELS[args.stage]
    with tempfile.TemporaryDirectory() as scratch:
        if args.side:
            clock: list[float] = []
            (train_ours if args.side == "ours" else train_trl)(args, Path(scratch), clock)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
            print(json.dumps([BATCH[args.stage] * (len(clock) - 1) / (clock[-1] - clock[0]), peak]))
            return
        choose_rows(args, rows := Path(scratch, "rows.jsonl"))
        print(f"{machine()}, {args.dtype}, {args.stage} of {args.model}, lora_rank={args.lora_rank}")
        command = [__file__, args.stage, rows, *(f"--trl_option={option}" for option in args.trl_option)]
        command += [
            f"--{name}={getattr(args, name)}" for name in ("model", "lora_rank", "dtype", "attention", "reward")
        ]
        speeds, peaks = [], []
        for _ in range(args.rounds):
            ours, theirs = (json.loads(timed(*command, f"--side={s}")[1].splitlines()[-1]) for s in ("ours", "trl"))
            print(
                f"  examples/s {ours[0]:.3f}, TRL {theirs[0]:.3f}; GiB {ours[1]:.2f}, TRL {theirs[1]:.2f}", flush=True
            )
            speeds.append(ours[0] / theirs[0])
            peaks.append(ours[1] / theirs[1])
        print(f"speed {spread(speeds)} times TRL's, peak memory {spread(peaks)}")


if __name__ == "__main__":
    main()
