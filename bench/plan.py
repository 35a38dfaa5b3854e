"""The memory plan beside the bytes that a pretend GPU of 8 GiB counts, for three jobs at their real size.

    python bench/plan.py
    python bench/plan.py --kinds mps --jobs sft

Each job runs its own script with the settings that the plan chooses. Every example has the greatest length that the
plan allows for. Matrix products are skipped, and the count covers two steps of at most two micro-batches each.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from paired import ROOT

from common import cli, devices, files, hf, memory, parallel, run, stand_in, vocabulary
from common import plan as planning
from common.stdlib import source_files
from model import ModelConfig

sys.path.insert(0, str(ROOT / "tests"))
pretend_gpu = importlib.import_module("pretend_gpu")

SMOLLM2 = {"dim": 576, "n_layer": 30, "n_head": 9, "n_kv_head": 3, "hidden_dim": 1536, "vocab_size": 49152}
QWEN3 = {"dim": 1024, "n_layer": 28, "n_head": 16, "n_kv_head": 8, "head_dim": 128, "hidden_dim": 3072}
JOBS = ("pretrain", "sft", "grpo")


class Counted(Exception):
    """The second step has ended."""


def write_base(folder: Path, **shape: Any) -> str:
    """A model of this shape, stored as if in bfloat16. Its tokenizer makes one token of each letter."""
    model = stand_in.blank(ModelConfig(**shape, tie_embeddings=True, seq_len=8192))
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    folder.mkdir()
    hf.save(folder, model, vocabulary.train_bpe(["0 1"], 300))
    files.write_json(folder / "config.json", files.read_json(folder / "config.json") | {"torch_dtype": "bfloat16"})
    return f"--init_from={folder}"


def letters(count: int) -> str:
    return "".join(random.choices("abcdefgh", k=count))


def arguments_of(job: str, scratch: Path) -> list[str]:
    data = scratch / "rows.jsonl"
    if job == "pretrain":
        return ["config/laptop.py", f"--data={source_files()}"]
    if job == "sft":
        files.write_rows(data, ({"prompt": letters(100), "response": letters(1900)} for _ in range(16)))
        return ["config/sft_smollm2.py", write_base(scratch / "smollm2", **SMOLLM2, qk_norm=False), f"--data={data}"]
    files.write_rows(data, ({"question": letters(486), "answer": "1"} for _ in range(8)))
    base = write_base(scratch / "qwen3", **QWEN3, vocab_size=151936)
    return ["config/grpo_gsm8k.py", base, f"--data={data}", "--lora_rank=16", "--batch_size=8", "--max_new_tokens=32"]


def count(job: str, kind: str, arguments: list[str]) -> str:
    """The most bytes that were on the device, beside the plan for the micro-batches that ran."""
    script = importlib.import_module(job)
    device = pretend_gpu.KINDS[kind].device.type
    flags = [f"--device={device}", "--compile=False", "--check_model=False", "--val_fraction=0", "--max_steps=3"]
    cfg = cli.read(script.Settings, [*arguments, *flags])
    accumulate = parallel.accumulate

    sizes = []

    def two_micro_batches(*arguments: Any) -> Iterator:
        for batch, scale in itertools.islice(accumulate(*arguments), 2):
            sizes.append(batch.tokens)
            yield batch, scale

    def stop(metrics: dict[str, float]) -> None:
        if metrics["step"] == 2:
            raise Counted

    cfg = cfg.updated(report=stop)
    with (
        pretend_gpu.gpu(kind, count_bytes=True, skip_matmuls=True) as seen,
        mock.patch.object(devices, "tune_cpu"),  # beside a GPU, it would give each freed tensor back to the system
        mock.patch.object(parallel, "accumulate", two_micro_batches),
        mock.patch.object(planning, "_judge", side_effect=planning._judge) as judge,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        with contextlib.suppress(Counted):
            run.start(script.main, cfg)
        need = judge.call_args.args[0]
        announced = need.peak().device
        if need.plan.packs:  # long examples cannot fill a micro-batch to its limit
            need = need.variant(micro_batch_tokens=max(sizes))
        planned = need.peak().device - memory.RUNTIME[device]
    counted = seen.peak_bytes
    return (
        f"counted {counted / 1e9:.2f} GB, planned {planned / 1e9:.2f} GB ({planned / counted - 1:+.0%}) "
        f"for {max(sizes):,} tokens; {announced / 1e9:.2f} GB for a full micro-batch, with the driver"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=pretend_gpu.KINDS, default=list(pretend_gpu.KINDS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    args = parser.parse_args()
    devices.tune_cpu(None, 1, frugal=False)
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = arguments_of(job, Path(scratch))
            for kind in args.kinds:
                result = count(job, kind, [*arguments, f"--out_dir={scratch}/{kind}"])
                print(f"{job} on {kind}: {result}", flush=True)


if __name__ == "__main__":
    main()
