"""A base in 4 bits, and what a LoRA run leaves on the disk. For Linux with 20 GB of RAM and of disk.

python bench/qlora.py loss alpaca-instructions.json    SmolLM2 under NF4 beside transformers, and whether it learns
python bench/qlora.py disk alpaca-instructions.json    the size of a LoRA run, and its merged model's loss
python bench/qlora.py memory                           one step on Qwen3-4B's shape, beside its plan and TRL
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from paired import machine, timed

from common import files, hf, hf_config, stand_in, tensors
from common.chat import chat
from common.chat.examples import Examples, ExampleSettings
from common.settings import FileSettings
from common.tables.rows import rows_for
from model import ModelConfig

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
QWEN3_4B = {"dim": 2560, "hidden_dim": 9728, "n_layer": 36, "n_head": 32, "n_kv_head": 8, "head_dim": 128}
PEAK = """
import atexit, resource
atexit.register(lambda: print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}"))
"""
# One step, with what TRL has for saving memory: activation checkpointing is its default.
TRL = f"""{PEAK}
import sys, datasets, peft, torch, transformers, trl
base, data, out = sys.argv[1:]
quantization = transformers.BitsAndBytesConfig(**{NF4}, bnb_4bit_compute_dtype=torch.bfloat16)
model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, device_map="cpu")
options = trl.SFTConfig(out, max_steps=1, per_device_train_batch_size=1, max_length=2048, use_cpu=True, bf16=True)
rows = datasets.Dataset.from_json(data, cache_dir=out)
lora = peft.LoraConfig(r=16, target_modules="all-linear")
trl.SFTTrainer(model, options, train_dataset=rows, peft_config=lora).train()
"""


def score(model: object, data: Path, *flags: str) -> float:
    output = timed("eval.py", f"--init_from={model}", f"--data={data}", "--dtype=float32", *flags)[1]
    return json.loads(output.splitlines()[-1])["loss"]


def split(data: Path, scratch: Path) -> tuple[list[str], Path]:
    """The flags of a short LoRA run, and a file of rows that it does not train on."""
    rows = [row.value for row in rows_for(FileSettings(), str(data))]
    files.write_rows(scratch / "train.jsonl", rows[32:])
    files.write_rows(scratch / "held.jsonl", rows[:32])
    flags = [f"--init_from={SMOLLM2}", f"--data={scratch / 'train.jsonl'}", f"--val_data={scratch / 'held.jsonl'}"]
    flags += ["--lora_rank=16", "--max_steps=20", "--batch_size=4", "--save_every=5", "--eval_every=10"]
    return [*flags, f"--out_dir={scratch / 'run'}"], scratch / "held.jsonl"


@torch.no_grad()
def loss(data: Path, scratch: Path) -> None:
    flags, held_out = split(data, scratch)
    options = {"quantization_config": transformers.BitsAndBytesConfig(**NF4), "dtype": torch.float32}
    # In evaluation mode, some CPUs get a kernel that rounds to bfloat16. The model has no dropout.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, device_map="cpu", **options).train()
    examples = Examples(
        rows_for(FileSettings(), str(held_out)),
        "rows",
        chat.for_training(hf.find(SMOLLM2).tokenizer),
        ExampleSettings(),
    )
    total = count = 0
    for ((ids, weights),) in map(examples.__getitem__, range(len(examples))):
        inputs, trained = torch.tensor(ids.astype(int))[None], torch.tensor(weights > 0)
        total += theirs(inputs, labels=inputs.where(trained, -100)).loss.item() * int(trained.sum())
        count += int(trained.sum())
    print(f"unquantized {score(SMOLLM2, held_out):.4f}; transformers with bitsandbytes {total / count:.4f}", flush=True)
    output = timed("sft.py", *flags, "--quantize=nf4", "--dtype=float32", "--merge=False")[1]
    losses = re.findall(r"val_loss ([\d.]+)", output)
    print(f"flatlm starts at {losses[0]}, and has {losses[-1]} after 20 steps")


def disk(data: Path, scratch: Path) -> None:
    flags, held_out = split(data, scratch)
    timed("sft.py", *flags)
    size = sum(path.stat().st_size for path in (scratch / "run").rglob("*") if path.is_file())
    merged, adapter = score(scratch / "run", held_out), score(scratch / "run/adapter", held_out)
    print(f"{size / 1e9:.3f} GB; loss {merged:.4f} merged, {adapter:.4f} with the adapter")


def memory(data: Path | None, scratch: Path) -> None:
    config = ModelConfig(**QWEN3_4B, vocab_size=151936, seq_len=4096, tie_embeddings=True)  # type: ignore[arg-type]
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in hf.weights(stand_in.blank(config)).items()}
    weights = ((name, torch.randn(shape) * 0.02 + (len(shape) == 1)) for name, shape in shapes.items())
    (base := scratch / "base").mkdir()
    tensors.save(base, "model", ((name, weight.bfloat16()) for name, weight in weights), tensors.SHARD_BYTES)
    files.write_json(base / "config.json", hf_config.to_hf(config) | {"torch_dtype": "bfloat16"})
    hf.find(SMOLLM2).tokenizer.save(base)
    turns = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": " ".join(map(str, range(900)))}]
    files.write_rows(rows := scratch / "rows.jsonl", [{"messages": turns}])
    (scratch / "peak.py").write_text(PEAK)

    flags = [
        f"--init_from={base}",
        f"--data={rows}",
        f"--out_dir={scratch / 'run'}",
        "--device=cpu",
        "--dtype=bfloat16",
    ]
    flags += ["--max_steps=1", "--batch_size=1", "--val_fraction=0"]
    seconds, output = timed("sft.py", "config/qlora_8gb.py", scratch / "peak.py", *flags)
    planned, peak = re.findall(r"([\d.]+) GB on each device", output)[0], int(re.findall(r"peak (\d+)", output)[0])
    print(f"flatlm: peak {peak / 1e9:.2f} GB, planned {planned} GB; {seconds:.0f} s with merging", flush=True)
    seconds, output = timed("-c", TRL, base, rows, scratch / "trl")
    print(f"TRL: peak {int(re.findall('peak ([0-9]+)', output)[0]) / 1e9:.2f} GB; {seconds:.0f} s without merging")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["loss", "disk", "memory"])
    parser.add_argument("data", type=Path, nargs="?")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        globals()[args.part](args.data and args.data.resolve(), Path(scratch))


if __name__ == "__main__":
    main()
