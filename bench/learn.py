"""Do the experts, and each stage after SFT, learn? Every figure is from held-out data.

python bench/learn.py moe model.py
python bench/learn.py distill out/small
python bench/learn.py dpo alpaca-politeness.json
python bench/learn.py rewards
python bench/learn.py tools
python bench/learn.py on_policy

The tiny models run with three seeds, two runs at a time on one thread each.
"""

import argparse
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from paired import machine, timed

from common import hf
from common.recipes import arithmetic
from common.sampling import complete
from common.settings import SamplingSettings

SEEDS = (0, 1, 2)


def train(script: str, config: str, folder: Path, *flags: str) -> tuple[float, dict[str, float]]:
    """The seconds of the whole process, and the last line of its metrics."""
    seconds, _ = timed(script, f"config/{config}.py", f"--out_dir={folder}", *flags)
    return seconds, json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def moe(text: Path, scratch: Path) -> None:
    seconds, row = train("pretrain.py", "moe", scratch)
    print(
        f"val_loss {row['val_loss']:.3f}, val_bpb {row['val_bpb']:.3f}, aux_loss {row['aux_loss']:.3f}, {seconds:.0f} s"
    )
    model, tokenizer = hf.load(str(scratch), torch.device("cpu"))
    ids = torch.tensor(tokenizer.encode(text.read_text(encoding="utf-8")))
    windows = ids.unfold(0, model.config.seq_len, model.config.seq_len)[:64]
    with torch.no_grad():
        _, routings = model.model(model.embed(windows), None, None)
    for layer, (chosen, _) in enumerate(routings):
        print(f"layer {layer}, each expert's share of visits:", *(f"{share:.1%}" for share in chosen.mean(dim=(0, 1))))


def distill(teacher: Path, scratch: Path) -> None:
    def student(job: tuple[int, bool]) -> str:
        seed, taught = job
        flags = [f"--seed={seed}", "--threads=1", f"--tokenizer={teacher}", f"--teacher={teacher if taught else None}"]
        seconds, row = train("pretrain.py", "distill", scratch / f"{seed}-{taught}", *flags)
        kind = "distilled" if taught else "alone"
        return f"seed {seed}, {kind}: {row['val_loss']:.4f} after {row['tokens']:,} tokens, {seconds:.0f} s"

    with ThreadPoolExecutor(2) as pool:
        print(*pool.map(student, [(seed, taught) for seed in SEEDS for taught in (True, False)]), sep="\n")


def dpo(pairs: Path, scratch: Path) -> None:
    seconds, row = train("dpo.py", "dpo_smollm2", scratch, f"--data={pairs}", "--max_steps=16")
    print((scratch / "log.txt").read_text(encoding="utf-8"))
    print(f"held-out preference accuracy {row['val_accuracy']:.1%}, margin {row['val_margin']:.2f}, {seconds:.0f} s")


def sampled_accuracy(folder: Path) -> float:
    model, tokenizer = hf.load(str(folder), torch.device("cpu"))
    problems, cfg = list(arithmetic.held_out_problems()), SamplingSettings(temperature=1, top_k=None, max_new_tokens=4)
    prompts = [tokenizer.encode(row["prompt"]) for row in problems]
    answers = complete(model, tokenizer, prompts, cfg, torch.Generator().manual_seed(0))
    return sum(one.text == row["answer"] for one, row in zip(answers, problems, strict=True)) / len(problems)


def rewards(scratch: Path) -> None:
    def pretrain(seed: int) -> float:
        train("pretrain.py", "arithmetic", scratch / str(seed), f"--seed={seed}", "--threads=1")
        return sampled_accuracy(scratch / str(seed))

    def improve(job: tuple[str, int]) -> str:
        method, seed = job
        folder, flags = scratch / f"{method}-{seed}", [f"--init_from={scratch / str(seed)}", f"--seed={seed}"]
        seconds, _ = train(f"{method}.py", method, folder, *flags, "--threads=1")
        return f"{method}, seed {seed}: {before[seed]:.1%} to {sampled_accuracy(folder):.1%} in {seconds:.0f} s"

    torch.set_num_threads(1)
    with ThreadPoolExecutor(2) as pool:
        before = list(pool.map(pretrain, SEEDS))
        print(*pool.map(improve, [(method, seed) for method in ("ppo", "grpo") for seed in SEEDS]), sep="\n")


def tools(scratch: Path) -> None:
    def learn(seed: int) -> str:
        flags, seconds = [f"--seed={seed}", "--threads=1"], 0.0
        for script, config in (("pretrain", "calculator_base"), ("sft", "calculator_sft"), ("grpo", "calculator")):
            folder = scratch / f"{config}-{seed}"
            seconds += train(f"{script}.py", config, folder, *flags)[0]
            flags[2:] = [f"--init_from={folder}"]
        before, after = re.findall(r"val_reward ([\d.]+)", (folder / "log.txt").read_text(encoding="utf-8"))[:2]
        return f"seed {seed}: {float(before):.1%} after SFT, {float(after):.1%} after GRPO, {seconds:.0f} s in all"

    with ThreadPoolExecutor(2) as pool:
        print(*pool.map(learn, SEEDS), sep="\n")


def on_policy(scratch: Path) -> None:
    """Both methods start from one student, and are scored on problems that neither they nor the teacher saw."""
    train("pretrain.py", "arithmetic", scratch / "teacher", "--max_steps=1000", "--seed=3")
    print(f"the teacher: {sampled_accuracy(scratch / 'teacher'):.1%}")

    def compare(seed: int) -> str:
        student, flags = scratch / str(seed), [f"--seed={seed}", "--threads=1"]
        train("pretrain.py", "arithmetic", student, *flags)
        report = f"seed {seed}: {sampled_accuracy(student):.1%}"
        for config, more in {"grpo": [], "on_policy": [f"--teacher={scratch / 'teacher'}"]}.items():
            folder = scratch / f"{config}-{seed}"
            seconds, row = train("grpo.py", config, folder, f"--init_from={student}", *flags, *more)
            cfg = json.loads((folder / "training-meta.json").read_text(encoding="utf-8"))["settings"]
            count = row["step"] * cfg["batch_size"] * cfg["group_size"]
            report += f"; {config} {sampled_accuracy(folder):.1%} from {count:,} completions in {seconds:.0f} s"
        return report

    torch.set_num_threads(1)
    with ThreadPoolExecutor(2) as pool:
        print(*pool.map(compare, SEEDS), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["moe", "distill", "dpo", "rewards", "tools", "on_policy"])
    parser.add_argument(
        "input", type=Path, nargs="?", default=Path("out/small"), help="a text, the teacher, or the pairs"
    )
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if args.stage in ("rewards", "tools", "on_policy"):
            globals()[args.stage](Path(scratch))
        else:
            {"moe": moe, "distill": distill, "dpo": dpo}[args.stage](args.input.resolve(), Path(scratch))


if __name__ == "__main__":
    main()
