"""Do the experts, and each stage after SFT, learn? Each is a sweep over three seeds, scored on held-out data.

python bench/learn.py moe
python bench/learn.py distill out/small
python bench/learn.py dpo alpaca-politeness.json
python bench/learn.py rewards
python bench/learn.py tools
python bench/learn.py on_policy
"""

import argparse
import re
import tempfile
from pathlib import Path

from paired import machine, timed


def train(script: str, config: str, folder: Path, *flags: str) -> str:
    """The flag with which a later stage starts from this run."""
    timed(script, f"config/{config}.py", f"--out_dir={folder}", *flags)
    return f"--init_from={folder}"


def sweep(script: str, config: str, scratch: Path, *flags: str) -> None:
    folder = scratch / config
    _, said = timed("sweep.py", script, f"config/{config}.py", *flags, "--jobs=2", "--threads=1", f"--out_dir={folder}")
    log = next(folder.rglob("seed-0.log")).read_text(encoding="utf-8")
    table = [line for line in said.splitlines() if line.startswith("|")]
    print(f"config/{config}.py", *re.findall("before training: .*", log), *table, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["moe", "distill", "dpo", "rewards", "tools", "on_policy"])
    parser.add_argument("input", type=Path, nargs="?", default=Path("out/small"), help="the teacher, or the pairs")
    args = parser.parse_args()
    given = args.input.resolve()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.stage == "moe":
            sweep("pretrain.py", "small", scratch, "--hidden_dim=96", "--vary=n_experts=0,8")
        elif args.stage == "distill":
            sweep("pretrain.py", "distill", scratch, f"--tokenizer={given}", f"--vary=teacher=None,{given}")
        elif args.stage == "dpo":
            sweep("dpo.py", "dpo_smollm2", scratch, f"--data={given}", "--max_steps=16")
        elif args.stage == "tools":
            base = train("pretrain.py", "calculator_base", scratch / "base")
            sweep("grpo.py", "calculator", scratch, train("sft.py", "calculator_sft", scratch / "sft", base))
        elif args.stage == "rewards":
            student = train("pretrain.py", "arithmetic", scratch / "student")
            sweep("grpo.py", "grpo", scratch, student)
            sweep("ppo.py", "ppo", scratch, student)
        else:
            student = train("pretrain.py", "arithmetic", scratch / "student")
            train("pretrain.py", "arithmetic", scratch / "teacher", "--max_steps=1000", "--seed=3")
            flags = [f"--teacher={scratch / 'teacher'}", "--metric=val_reward/accuracy"]
            sweep("grpo.py", "on_policy", scratch, student, *flags)


if __name__ == "__main__":
    main()
