"""Examples per second and peak memory of sft.py beside TRL's SFTTrainer: same model, rows and precision.

    pip install trl peft
    python bench/sft_speed.py alpaca-instructions.json

Each side trains for one epoch in a process of its own; the clock runs over the steps after the first.
The rows are whole batches from the file sorted by length, which is the best that TRL's grouping by length
can do: it pads almost nothing. --trl chooses another of its settings.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from paired import machine, spread, timed

from common import chat, hf, lora, settings
from common.conversations import FieldSettings, parse
from common.examples import rows_of

BATCH = 16
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "grouped": {"train_sampling_strategy": "sequential"},
    "padding_free": {"padding_free": True, "max_length": None},
    "shuffled": {},
}


def train_ours(args: argparse.Namespace, scratch: Path) -> list[float]:
    import sft

    flags = {
        "init_from": args.model,
        "data": args.data,
        "out_dir": scratch,
        "lora_rank": args.rank,
        "batch_size": BATCH,
    }
    flags |= {"epochs": 1, "val_fraction": 0, "log_every": 1, "device": "cpu", "dtype": "float32"}
    sft.main(settings.parse(sft.Settings, [f"--{name}={value}" for name, value in flags.items()]))
    return [json.loads(line)["seconds"] for line in (scratch / "metrics.jsonl").read_text().splitlines()]


def train_trl(args: argparse.Namespace, scratch: Path) -> list[float]:
    import datasets
    import peft
    import transformers
    import trl

    chat.for_training(hf.find(args.model).tokenizer).tokenizer.save(scratch)  # the same template
    rows = [{"prompt": row.value[:-1], "completion": row.value[-1:]} for row in rows_of(str(args.data))]
    clock = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            clock.append(time.perf_counter())

    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "optim": "adamw_torch_fused"}
    options |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": True, "save_strategy": "no"}
    config = trl.SFTConfig(str(scratch), model_init_kwargs={"dtype": "float32"}, **options | TRL_SETTINGS[args.trl])
    trl.SFTTrainer(
        args.model,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(scratch),
        peft_config=peft.LoraConfig(r=args.rank, target_modules=lora.PROJECTIONS) if args.rank else None,
        callbacks=[Clock()],
    ).train()
    return clock


def choose_rows(args: argparse.Namespace, path: Path) -> None:
    talk = chat.for_training(hf.find(args.model).tokenizer)
    chats = [parse(row, FieldSettings()) for row in rows_of(str(args.data))]
    chats.sort(key=lambda one: len(talk.encode([talk.render(one)])[0].ids))
    # The middle of equal parts, so that the lengths are the file's. The untimed first step gets the median.
    starts = [len(chats) // 2] + [(len(chats) - BATCH) * (2 * i + 1) // (2 * args.steps) for i in range(args.steps)]
    rows = [one.messages for start in starts for one in chats[start : start + BATCH]]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, nargs="+", default=[0, 16], help="of LoRA; 0: full fine-tuning")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", choices=TRL_SETTINGS, default="grouped")
    parser.add_argument("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.side:
            clock = (train_ours if args.side == "ours" else train_trl)(args, Path(scratch))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
            print(json.dumps([BATCH * (len(clock) - 1) / (clock[-1] - clock[0]), peak]))
            return
        choose_rows(args, rows := Path(scratch, "rows.jsonl"))
        print(f"{machine()}, float32, {args.model}, TRL {args.trl}")
        for rank in args.ranks:
            speeds, peaks = [], []
            for _ in range(args.rounds):
                flags = [__file__, rows, f"--model={args.model}", f"--trl={args.trl}", f"--rank={rank}"]
                ours, theirs = (json.loads(timed(*flags, f"--side={s}")[1].splitlines()[-1]) for s in ("ours", "trl"))
                print(f"  examples/s {ours[0]:.2f} and TRL {theirs[0]:.2f}; GiB {ours[1]:.2f} and {theirs[1]:.2f}")
                speeds.append(ours[0] / theirs[0])
                peaks.append(ours[1] / theirs[1])
            print(f"lora_rank={rank}: speed {spread(speeds)} times TRL's, peak memory {spread(peaks)}", flush=True)


if __name__ == "__main__":
    main()
