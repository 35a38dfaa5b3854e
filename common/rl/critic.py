"""PPO's critic: the starting model's decoder under a value head."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import build, files, hf, hf_config, tensors
from common.lora import lora, nf4
from model import Model, Packing, balance_loss


class Critic(Model):
    def __init__(self, plan: build.Plan) -> None:
        """An adapter that the run starts from is merged here, and the critic gets one of its own."""
        super().__init__()
        base, world = plan.base, plan.world
        self.config, self.source, self.switched_off = base.config, base, world.switched_off
        policy = build.blank(replace(plan, cfg=plan.cfg.updated(freeze=[]), base=base.bare(), config=base.config))
        width = policy.head.weight.size(1)
        if self.config.is_foreign:  # with its head removed, the model returns the last hidden state as its logits
            head = nn.Identity()
            vars(head)["weight"] = torch.empty(0)  # some families ask for its dtype
            policy.set_submodule(policy.head_path, head)
            self.embedding_path = f"model.{policy.embedding_path}"
        self.head_path = self.embedding_path  # so that it learns as a tied one does
        self.model = policy if self.config.is_foreign else policy.model
        self.model.recompute = plan.cfg.activation_checkpointing
        self.score = nn.Linear(width, 1)
        for parameter in self.score.parameters():
            nn.init.zeros_(parameter)
        self.adapter = policy.adapter and lora.Attached(self, {}, [])
        world.place(self)

        readers, packed = base.readers(), hf.in_4_bits(self)
        skipped = {*build.start_new_weights(self, base), *packed, "score.weight", "score.bias"}
        targets = {self._stored_name(name): one for name, one in hf.weights(self).items() if name not in skipped}
        tensors.fill(targets, readers, base.folder, may_have=readers)
        for name, layer in packed.items():
            layer.fill(readers[self._stored_name(name)], world.dtype)

    def _stored_name(self, name: str) -> str:
        return name.removeprefix("model.") if self.config.is_foreign else name

    def forward(self, inputs: Tensor, targets: Tensor, packing: Packing, measure: Any = None) -> tuple[Tensor, Tensor]:
        """The value (B, T, 1) of the text before each target, and the summed balance loss."""
        if self.config.is_foreign:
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
        packed = hf.in_4_bits(self)
        original = self.source.readers() if packed else {}

        def merged(name: str, weight: Tensor) -> Tensor:
            if name in packed:
                weight = nf4.original(original[self._stored_name(name)], packed[name])
            return lora.merged(self, name, weight, dtype)

        named = ((self._stored_name(name), merged(name, weight)) for name, weight in hf.weights(self).items())
        tensors.save(folder, "model", named, tensors.shard_bytes(self))
