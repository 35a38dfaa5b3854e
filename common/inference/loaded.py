"""The object that `flatlm.load` returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from common import cli, devices, hf, kernels, model_check
from common.chat import chat, conversations
from common.chat.conversations import Conversation, FieldSettings, user_turn
from common.console import UserError
from common.finding import valid_text
from common.inference.answers import Answerer
from common.inference.translation import BeamSettings
from common.parallel import World
from common.settings import DeviceSettings, QuantizeSettings
from common.shortcuts import CACHE, PADDED_PROMPTS
from common.tables.records import Row
from model_t5 import T5


@dataclass(kw_only=True)
class _Options(DeviceSettings, QuantizeSettings):
    pass


@dataclass(kw_only=True)
class _Sampling(BeamSettings):
    seed: int | None = None
    system: str | None = None
    raw: bool = False
    batch_size: int = 64

    LIMITS: ClassVar[dict] = {"batch_size": (1, math.inf), "seed": (0, 2**63 - 1)}


class Loaded:
    def __init__(self, name: str, device: str, dtype: Any, quantize: str | None) -> None:
        precision = str(dtype or "auto").removeprefix("torch.")
        cfg = cli.checked(_Options, "flatlm.load", device=str(device), dtype=precision, quantize=quantize)
        place = devices.choose_device(cfg.device)
        on_cpu_by_default = not dtype and place.type == "cpu"
        dtype_name = "float32" if on_cpu_by_default else cfg.dtype
        self._world = world = World(place, devices.choose_dtype(dtype_name, place))
        self.model, self.tokenizer = hf.load(name, place, world.dtype, cfg.quantize)
        model_check.check(self.model.config, world, [CACHE, PADDED_PROMPTS], trains=False)
        kernels.speed_up(self.model, world)
        if world.dtype != torch.float32:  # so that the user's own calls need no autocast
            self.model.forward = world.autocast()(self.model.forward)
        self._chat = chat.of_model(self.tokenizer)

    def generate(self, prompts: str | Iterable[Any], **sampling: Any) -> list[str]:
        """A completion for each prompt, which is a text or a list of messages.

        `sampling` takes max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, system, raw, batch_size
        and, for a T5, num_beams. They mean what they do in generate.py, and have the same defaults.
        """
        cfg = cli.checked(_Sampling, "generate", **sampling)
        talk = None if cfg.raw else self._chat
        if cfg.system and not talk:
            raise UserError("system needs a chat model, and raw=False")
        if cfg.num_beams > 1 and not isinstance(self.model, T5):
            raise UserError("num_beams is for a T5, and this model is a decoder")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if prompts and all(isinstance(turn, dict) and "role" in turn for turn in prompts):  # one conversation
            prompts = [prompts]
        generator = torch.Generator(self._world.device)
        generator.manual_seed(generator.seed() if cfg.seed is None else cfg.seed)
        answerer = Answerer(self.model, self.tokenizer, talk, self._world, cfg.batch_size)
        default = self.tokenizer.system
        self.tokenizer.system = default if cfg.system is None else cfg.system
        try:
            ids = [answerer.encode(_conversation(prompt, number)) for number, prompt in enumerate(prompts)]
        finally:
            self.tokenizer.system = default
        completions = answerer.all(ids, cfg, generator, quiet=len(ids) <= cfg.batch_size)
        return [completion.text for completion in completions]


def _conversation(prompt: Any, number: int) -> Conversation:
    where = f"prompts[{number}]"
    if isinstance(prompt, str):
        return Conversation([user_turn(valid_text(prompt, where))])
    row = Row(where, prompt if isinstance(prompt, dict) else {"messages": prompt})
    return conversations.parse_prompt(row, FieldSettings())
