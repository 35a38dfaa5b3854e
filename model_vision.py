"""A decoder that also reads pictures, as LLaVA does (Liu et al. 2023).

A frozen tower turns each picture into a few feature vectors, once. In a prompt, the id FIRST_IMAGE_ID + n stands for
the n-th of all those vectors, so packing, masks and the KV cache need to know nothing of pictures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import ModelConfig, RMSNorm, Transformer

FIRST_IMAGE_ID = 2**24  # past any vocabulary


@dataclass(kw_only=True)
class VisionConfig(ModelConfig):
    vision_tower: str  # its folder or hub id
    image_tokens: int  # for each picture
    feature_dim: int  # the tower's width

    def build(self) -> "VisionLanguageModel":
        return VisionLanguageModel(self)


class Tower:
    """DINOv2, ViT, CLIP or SigLIP, with the resizing and normalising that it was trained with."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        import transformers

        self.processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        options = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
        model = transformers.AutoModel.from_pretrained(folder, **options)
        self.model = getattr(model, "vision_model", model).to(device).eval()  # CLIP and SigLIP come with a text half
        self.device = device

    @torch.no_grad()
    def __call__(self, pictures: Sequence[Any], tokens: int) -> Tensor:
        """The features (pictures * tokens, width): means over the cells of a grid, row by row."""
        pixels = self.processor(list(pictures), return_tensors="pt")["pixel_values"].to(self.device)
        states = self.model(pixel_values=pixels).last_hidden_state  # (B, class and register tokens + patches, width)
        side = math.isqrt(states.size(1))
        patches = states[:, -side * side :].mT.unflatten(2, (side, side)).float().cpu()
        rows = max(divisor for divisor in range(1, math.isqrt(tokens) + 1) if tokens % divisor == 0)
        return F.adaptive_avg_pool2d(patches, (rows, tokens // rows)).flatten(2).mT.flatten(0, 1)


class Projector(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(config.feature_dim, config.norm_eps)
        # Plain parameters keep their start in a model that is built blank, for a base that has no projector yet.
        self.up = nn.Parameter(torch.randn(config.dim, config.feature_dim) / config.feature_dim**0.5)
        self.down = nn.Parameter(torch.randn(config.dim, config.dim) * 0.1 / config.dim**0.5)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.gelu(F.linear(self.norm(features), self.up)), self.down)


class VisionLanguageModel(Transformer):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__(config)
        self.projector = Projector(config)
        self.features = np.zeros((0, config.feature_dim), dtype=np.float16)  # the pictures in use; it may be a memmap

    def parameter_roles(self) -> dict[Tensor, str]:
        return super().parameter_roles() | dict.fromkeys(self.projector.parameters(), "projector")

    def embed(self, inputs: Tensor) -> Tensor:
        """The projector runs without a picture too, since DDP and FSDP wait for its zero gradient."""
        ids = inputs.cpu().numpy().flatten()  # the one wait for a GPU: the features are on the host
        is_image = ids >= FIRST_IMAGE_ID
        places = torch.from_numpy(np.flatnonzero(is_image))
        features = torch.from_numpy(self.features[ids[is_image] - FIRST_IMAGE_ID])
        # On MPS, only a blocking copy is safe.
        features = features.to(inputs.device, non_blocking=inputs.is_cuda)
        places = places.to(inputs.device, non_blocking=inputs.is_cuda)
        projected = self.projector(features.float())  # (image tokens, D)
        x = super().embed(inputs.where(inputs < FIRST_IMAGE_ID, 0))  # (B, T, D)
        return x.flatten(0, 1).index_copy(0, places, projected.float()).view_as(x)
