"""The object that `flatlm.load` returns."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from common import cli, devices
from common.inference.answers import Answerer, ModelSettings, PromptSettings, asking, open_model
from common.parallel import World


@dataclass
class _Sampling(PromptSettings):
    system: str | None = None


class Loaded:
    def __init__(self, name: str, device: Any, dtype: Any, quantize: str | None, allow_changed_code: bool = False):
        options = {"device": str(device), "dtype": str(dtype or "auto").removeprefix("torch."), "quantize": quantize}
        self._cfg = cli.checked(ModelSettings, "flatlm.load", **options, allow_changed_code=allow_changed_code)
        place = devices.choose_device(self._cfg.device)
        precision = "float32" if not dtype and place.type == "cpu" else self._cfg.dtype
        self._world = World(place, devices.choose_dtype(precision, place))
        self.model, self.tokenizer = open_model(name, self._cfg, self._world)
        if self._world.dtype != torch.float32:
            _autocast_calls(self.model, self._world)

    def generate(self, prompts: str | Iterable[Any], **sampling: Any) -> list[str]:
        """A completion for each prompt, which is a text or a list of messages.

        `sampling` takes max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, system, raw, batch_size
        and, for a T5, num_beams. They mean what they do in generate.py, and have the same defaults.
        """
        call = cli.checked(_Sampling, "generate", **sampling)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if prompts and all(isinstance(turn, dict) and "role" in turn for turn in prompts):  # one conversation
            prompts = [prompts]
        tokenizer = copy.copy(self.tokenizer)  # it holds the system prompt, which is only for this call
        cfg = self._cfg.updated(**vars(call))
        lm = Answerer(self.model, tokenizer, self._world, cfg, call.batch_size, call.seed, call.raw)
        # As in the scripts: cuDNN's attention would build a plan for each new shape, and so at every token.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return lm.texts(asking(prompt, f"prompts[{number}]") for number, prompt in enumerate(prompts))


def _autocast_calls(model: torch.nn.Module, world: World) -> None:
    """Weights in half precision meet a residual stream in fp32, so the user's own calls need autocast too."""
    entered = ExitStack()

    def enter(*_: object) -> None:
        if not torch.is_autocast_enabled(world.device.type):
            entered.enter_context(world.autocast())

    model.register_forward_pre_hook(enter)
    model.register_forward_hook(lambda *_: entered.close(), always_call=True)
