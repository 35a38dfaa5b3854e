"""Sample text from a model.

python generate.py --init_from=out/small --prompt="def main(" --num_samples=3
"""

from dataclasses import dataclass

import torch

from common import hf, parallel
from common.console import notice
from common.sampling import SamplingSettings, encode_prompt, generate, stream_text
from common.settings import launch


@dataclass(kw_only=True)
class Settings(parallel.DeviceSettings, SamplingSettings):
    init_from: str = "out/small"  # a model folder, run folder or hub id
    prompt: str = ""  # the text to continue; empty: a new document
    num_samples: int = 1  # samples to draw
    seed: int | None = None  # the same seed gives the same samples; None: new ones each time


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world:
        model, tokenizer = hf.load(cfg.init_from, world.device)
        generator = torch.Generator(world.device)
        generator.manual_seed(generator.seed() if cfg.seed is None else cfg.seed)
        prompt = encode_prompt(tokenizer, cfg.prompt)
        if len(prompt) > model.config.seq_len:
            notice(f"warning: the model sees only the last {model.config.seq_len} of the prompt's {len(prompt)} tokens")

        for number in range(cfg.num_samples):
            print("---\n" * (number > 0) + cfg.prompt, end="", flush=True)
            with world.autocast():
                for text in stream_text(tokenizer, prompt, generate(model.eval(), tokenizer, prompt, cfg, generator)):
                    print(text, end="", flush=True)
            print()


if __name__ == "__main__":
    launch(main, Settings)
