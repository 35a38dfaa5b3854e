"""The time of a training step, optimizer included, on random tokens.

python bench/step.py minimind    its share of the measured matmul peak
python bench/step.py moe         beside a dense model with the same active parameters; --dtype=bfloat16 may follow
python bench/step.py growth      time and peak memory at ten times the context, and the model
"""

import argparse
import time
from collections.abc import Callable

import torch
from paired import machine, spread, timed
from peak import matmul_peak

import pretrain
from common import cli, devices
from common.hf_config import new_config
from common.optim import clip_and_step, make_optimizer
from common.parallel import World
from common.plan import flops_per_token
from model import Transformer

CPU = torch.device("cpu")
GROWTH = {
    "config/small.py": "",
    "10 x the context, in 1/8 of the windows": "--seq_len=1280 --batch_size=2",
    "10 x the parameters": "--dim=256 --n_layer=7 --n_head=4 --hidden_dim=512",
}


def stepper(recipe: str, *flags: str) -> tuple[Callable[[int], float], float, int]:
    """A function that gives the mean seconds of so many steps; and a step's FLOPs and tokens."""
    cfg = cli.read(pretrain.Settings, [f"config/{recipe}.py", "--data=unused", "--dtype=float32", *flags])
    world = World(CPU, devices.choose_dtype(cfg.dtype, CPU))
    model = Transformer(new_config(cfg, vocab_size=cfg.vocab_size))
    optimizer, scaler = make_optimizer(model, cfg), torch.amp.GradScaler("cpu", enabled=False)
    tokens = torch.randint(cfg.vocab_size, (cfg.batch_size, cfg.seq_len))

    def steps(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            for rows in tokens.split(cfg.micro_batch_size or max(1, 2048 // cfg.seq_len)):
                with world.autocast():
                    losses, balance = model(rows, rows.flip(1))
                ((losses.sum() + cfg.aux_loss_coef * balance) / tokens.numel()).backward()
            clip_and_step(optimizer, scaler, cfg.grad_clip)
        return (time.perf_counter() - start) / count

    return steps, flops_per_token(model.config, cfg.seq_len) * tokens.numel(), tokens.numel()


def minimind() -> None:
    steps, flops, _ = stepper("minimind")
    shares = [100 * flops / steps(1) / matmul_peak(CPU, torch.float32) for _ in range(3)]
    print(f"percent of the matmul peak: {spread(shares, 0)}")


def moe(given: list[str]) -> None:
    larger = [*given, "--dim=256", "--n_layer=4", "--n_head=4"]
    for name, flags, width, count in (("config/small.py", given, 96, 10), ("width 256", larger, 256, 2)):
        sparse = stepper("small", *flags, f"--hidden_dim={width}", "--n_experts=8")[0]
        dense = stepper("small", *flags, f"--hidden_dim={2 * width}")[0]
        ratios = [sparse(count) / dense(count) for _ in range(10)]
        print(f"{name}: {spread(ratios[1:])} times the dense model's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("figure", choices=["minimind", "moe", "growth", "one"])
    args, flags = parser.parse_known_args()
    if flags and args.figure not in ("moe", "one"):
        parser.error(f"{args.figure} takes no {flags[0]}")
    devices.tune_cpu(None, 1, frugal=False)
    if args.figure == "one":
        import resource  # POSIX only

        steps, _, tokens = stepper("small", *flags)
        print(min(steps(2) for _ in range(4)) / tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        return
    print(machine(), *flags or ["float32"])
    if args.figure == "growth":
        figures = {
            name: [*map(float, timed(__file__, "one", *more.split())[1].split())] for name, more in GROWTH.items()
        }
        for name, (seconds, memory) in figures.items():
            base_seconds, base_memory = figures["config/small.py"]
            print(f"{name}: {seconds / base_seconds:.2f} x the time a token, {memory / base_memory:.2f} x the memory")
    elif args.figure == "moe":
        moe(flags)
    else:
        minimind()


if __name__ == "__main__":
    main()
