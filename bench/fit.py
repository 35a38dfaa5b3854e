"""The table "Will it fit?" of docs/hardware.md: what `sft.py --dry_run` plans for Qwen3's sizes on one CUDA GPU.

python bench/fit.py
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import paired  # noqa: F401  (it puts the checkout on the path)

import sft
from common import cli, files, hf_config, run, vocabulary
from common.plan import FULL
from model import ModelConfig

SHAPES = {  # width, feed-forward width, layers, query heads, and whether the head is the embedding
    "0.6B": (1024, 3072, 28, 16, True),
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "14B": (5120, 17408, 40, 40, False),
    "32B": (5120, 25600, 64, 64, False),
}
METHODS = {"all weights": "", "LoRA": "--lora_rank=16", "LoRA on 4 bits": "--lora_rank=16 --quantize=nf4 --offload"}
CARDS = (8, 16, 24)  # GiB
FLAGS = "--dry_run --device=cuda --device_memory=1000 --micro_batch_tokens=2048 --activation_checkpointing"


def planned(base: Path, flags: str) -> float:
    arguments = [f"--init_from={base}", f"--data={base / 'rows.jsonl'}", *FLAGS.split(), *flags.split()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run.start(sft.main, cli.read(sft.Settings, [*arguments, "--val_fraction=0", "--max_steps=100"]))
    return float(re.findall(r"([\d.]+) GB on each device", output.getvalue())[0])


def main() -> None:
    print(f"| model | {' | '.join([*METHODS, *(f'{card} GB card' for card in CARDS)])} |")
    print("|---" * (1 + len(METHODS) + len(CARDS)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch)
        vocabulary.train_bpe(["0 1"], 300).save(base)
        files.write_rows(base / "rows.jsonl", [{"prompt": "a", "response": "b" * 3000}] * 4)
        for name, (dim, hidden_dim, n_layer, n_head, tied) in SHAPES.items():
            shape: dict = {"dim": dim, "hidden_dim": hidden_dim, "n_layer": n_layer, "n_head": n_head}
            shape |= {"tie_embeddings": tied, "n_kv_head": 8, "head_dim": 128}
            config = ModelConfig(**shape, vocab_size=151936, seq_len=4096)
            files.write_json(base / "config.json", hf_config.to_hf(config) | {"torch_dtype": "bfloat16"})
            needs = {method: planned(base, flags) for method, flags in METHODS.items()}
            cells = [f"{size:.1f} GB" for size in needs.values()]
            for card in CARDS:
                room = FULL * card * 2**30 / 1e9
                cells.append(next((method for method, size in needs.items() if size <= room), "no"))
            print(f"| Qwen3-{name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
