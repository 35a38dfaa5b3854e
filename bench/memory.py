"""Peak memory of each process, measured, beside what --dry_run says. For Linux with 20 GB of RAM.

python bench/memory.py novel.txt
"""

import argparse
import re
import tempfile
from pathlib import Path

from paired import machine, timed

REPORTER = """
import atexit, resource
atexit.register(lambda: print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}\\n", end=""))
"""
LARGE = "--dim=1536 --n_layer=14 --n_head=12 --optimizer=adamw --seq_len=64 --batch_size=4 --micro_batch_size=1"
LONG = "--dim=384 --n_layer=8 --n_head=6 --seq_len=512 --batch_size=16 --micro_batch_size=8"
CASES = {
    "400M, stage 0": f"{LARGE} --zero_stage=0",
    "400M, stage 3": f"{LARGE} --zero_stage=3",
    "100M, stage 1": f"{LARGE} --dim=768 --zero_stage=1",
    "100M, stage 2": f"{LARGE} --dim=768 --zero_stage=2",
    "16M, 4,096 tokens": LONG,
    "16M, 4,096 tokens, checkpointing": f"{LONG} --activation_checkpointing",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    args = parser.parse_args()
    print(f"{machine()}, float32, 2 processes, 2 steps, a checkpoint and the finished model")
    peaks = {}
    for name in (name for name in CASES if args.only in name):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "reporter.py").write_text(REPORTER)
            script = ["pretrain.py", f"{scratch}/reporter.py", *CASES[name].split(), f"--out_dir={scratch}/run"]
            script += [f"--data={args.text.resolve()}", "--vocab_size=2048", "--val_fraction=0", "--max_steps=2"]
            script += ["--device=cpu", "--dtype=float32"]
            planned = re.findall(r"([\d.]+) GB on each", timed(*script, "--dry_run", "--world_size=2")[1])
            output = timed("-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", *script)[1]
        peaks[name] = peak = max(map(int, re.findall(r"peak (\d+)", output))) * 1024 / 1e9
        print(f"{name}: {peak:.2f} GB; dry run {planned[0]} GB ({float(planned[0]) / peak - 1:+.0%})", flush=True)
    if len(large := [peak for name, peak in peaks.items() if "400M" in name]) == 2:
        print(f"stage 3 needs {large[1] / large[0]:.0%} of DDP's memory")


if __name__ == "__main__":
    main()
