"""PPO's critic: the starting model's decoder under a value head."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files, hf, hf_config, kernels, parts, stand_in, tensors
from common.edits import fresh
from common.lora import lora, nf4
from common.parallel import World
from common.settings import RunSettings
from model import Packing, balance_loss
from model_hf import HFModel


class Critic(nn.Module):
    is_critic = True

    def __init__(self, base: hf.Stored, cfg: RunSettings, world: World) -> None:
        super().__init__()
        with stand_in.without_matrices() if cfg.quantize else nullcontext():
            policy = hf.blank(base.config)
        if cfg.lora_rank:
            lora.adapt_layers(policy, cfg, hf.frozen_dtype(base, world))
        if cfg.quantize:
            hf.quantize(policy, base)
        self.config, self.foreign = base.config, isinstance(policy, HFModel)
        vars(self)["embedding"] = parts.embedding(policy)
        width = parts.head(policy).weight.size(1)
        if self.foreign:  # with its head removed, the model returns the last hidden state as its logits
            head = nn.Identity()
            vars(head)["weight"] = torch.empty(0)  # some families ask for its dtype
            policy.set_submodule(policy.head_path, head)
        self.model = policy if self.foreign else policy.model
        self.model.recompute = cfg.activation_checkpointing
        self.score = nn.Linear(width, 1)
        for parameter in self.score.parameters():
            nn.init.zeros_(parameter)
        stand_in.allocate(self)
        kernels.speed_up(self, world)
        world.place(self)
        vars(self)["source"] = base
        self._fill(base, world)

    def _stored_name(self, name: str) -> str:
        return name.removeprefix("model.") if self.foreign else name

    def _fill(self, base: hf.Stored, world: World) -> None:
        """An adapter that the run starts from is merged here, and the critic gets one of its own."""
        readers, packed = base.readers(), lora.quantized(self)
        skipped = {*fresh.start(self, base), *packed, "score.weight", "score.bias"}
        targets = {self._stored_name(name): one for name, one in hf.weights(self).items() if name not in skipped}
        tensors.fill(targets, readers, base.folder, may_have=readers)
        for name, layer in packed.items():
            nf4.fill(layer, readers[self._stored_name(name)], world.dtype)

    def forward(self, inputs: Tensor, targets: Tensor, packing: Packing, measure: Any = None) -> tuple[Tensor, Tensor]:
        """The value (B, T, 1) of the text before each target, and the summed balance loss."""
        if self.foreign:
            x, routings = self.model(inputs, packing=packing).float(), []
        else:
            x, routings = self.model(self.model.embed_tokens(inputs).float(), packing, None)
        balance = balance_loss(torch.stack(routings), targets, packing) if routings else x.new_zeros(())
        return self.score(x).float().clone(), balance  # FSDP cannot hook a view

    def save(self, folder: Path | None, dtype: torch.dtype = torch.float32) -> None:
        """Save the critic in the format of a `transformers` token classifier with one label."""
        if folder:
            folder.mkdir()
            spec = hf_config.to_hf(self.config)
            name = re.sub("(ForCausalLM|LMHeadModel|ForConditionalGeneration)$", "", spec["architectures"][0])
            spec |= {"architectures": [f"{name}ForTokenClassification"], "id2label": {"0": "value"}}
            files.write_json(folder / "config.json", spec)
        packed = lora.quantized(self)
        original = vars(self)["source"].readers() if packed else {}

        def merged(name: str, weight: Tensor) -> Tensor:
            if name in packed:
                weight = nf4.original(original[self._stored_name(name)], packed[name])
            return lora.merged(self, name, weight, dtype)

        named = ((self._stored_name(name), merged(name, weight)) for name, weight in hf.weights(self).items())
        tensors.save(folder, "model", named, tensors.shard_bytes(self))
