"""The pictures that conversations show: checked, numbered, and turned into features once."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import files, hub
from common.console import UserError, library, progress
from common.settings import CacheSettings
from model import ModelConfig
from model_hf import quiet
from model_vision import FIRST_IMAGE_ID, Tower, VisionConfig

TOWERS = ("dinov2", "dinov2_with_registers", "vit", "clip", "clip_vision_model", "siglip", "siglip_vision_model")


@dataclass
class VisionSettings(CacheSettings):
    vision_tower: str | None = None  # a DINOv2, ViT, CLIP or SigLIP folder or hub id; None: the model's own, if any
    image_tokens: int | None = None  # tokens that stand for one picture; None: the model's own, or 16


def with_vision(config: ModelConfig, cfg: VisionSettings) -> ModelConfig:
    """The config of the model with the tower that the settings name."""
    own = config if isinstance(config, VisionConfig) else None
    name = cfg.vision_tower
    if not name and own and cfg.image_tokens:
        name = own.vision_tower
    if not name:
        if cfg.image_tokens:
            raise UserError("image_tokens does nothing without a tower: add --vision_tower=facebook/dinov2-small")
        return config
    if config.is_foreign:
        raise UserError("vision_tower needs a Llama or Qwen model that model.py runs. Other families are tuned on text")
    path = hub.locate(name) / "config.json"
    spec = files.read_json(path) if path.exists() else {}
    if spec.get("model_type") not in TOWERS:
        raise UserError(f"vision_tower={name} is of the type {spec.get('model_type')}, not one of {', '.join(TOWERS)}")
    if not any(path.parent.glob("*processor_config.json")):
        raise UserError(f"vision_tower={name} lacks preprocessor_config.json, which says how to resize pictures")
    width = spec.get("vision_config", spec).get("hidden_size", 768)  # a config may leave out the default
    if own and own.feature_dim != width:
        raise UserError(f"the projector was trained on {own.vision_tower} of width {own.feature_dim}, not {width}")
    name = str(path.parent.resolve()) if os.path.isdir(os.path.expanduser(name)) else name
    tokens = cfg.image_tokens or (own.image_tokens if own else 16)
    shape = {field.name: getattr(config, field.name) for field in fields(ModelConfig)}
    return VisionConfig(**shape, vision_tower=name, image_tokens=tokens, feature_dim=width)


def open_picture(path: str) -> Any:
    """In RGB as a viewer shows it: upright, and on white where it is transparent."""
    library("PIL", "vision", "reading pictures")
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            picture: Any = ImageOps.exif_transpose(stored)
            if picture.mode[0] in "IF":  # greys of 16 bits, or from 0 to 1. Converting would clip them, not scale
                greys = np.asarray(picture) / (1 if picture.mode == "F" else 65535)
                if greys.min() < 0 or greys.max() > 1:
                    raise ValueError("its values have no known range: save it with 8 or 16 bits")
                picture = Image.fromarray((255 * greys).round().astype(np.uint8))
            picture = picture.convert("RGBA")
    except FileNotFoundError as error:
        raise UserError(f"the picture {path} is missing") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"the picture {path} cannot be read ({error})") from error
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


class Gallery:
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.numbers: dict[str, int] = {}  # by path
        self.digests: list[str] = []

    @classmethod
    def of(cls, config: ModelConfig) -> "Gallery | None":
        return cls(config) if isinstance(config, VisionConfig) else None

    def ids(self, path: str) -> range:
        """The ids that stand for a picture. A new one is read whole, so that a broken one is found now."""
        if path not in self.numbers:
            open_picture(path)
            self.numbers[path] = len(self.digests)
            self.digests.append(files.file_digest(Path(path)))
        first = FIRST_IMAGE_ID + self.numbers[path] * self.config.image_tokens
        return range(first, first + self.config.image_tokens)

    def features(self, device: torch.device, cache_dir: str | None) -> np.ndarray:
        """The features of all pictures so far, (pictures * image_tokens, width). They are cached by content."""
        if not self.numbers:
            return np.zeros((0, self.config.feature_dim), dtype=np.float16)
        folder = hub.locate(self.config.vision_tower, weights=True)
        tower = [
            files.file_digest(path) for path in sorted(folder.iterdir()) if path.suffix in (".json", ".safetensors")
        ]

        def fill(draft: Path) -> None:
            with (draft / "features.bin").open("wb") as file:
                file.writelines(part.half().numpy().tobytes() for part in self._compute(folder, device))

        key = files.digest([files.FORMAT, tower, self.config.image_tokens, self.digests])
        path = files.cached(cache_dir, f"features-{key}", fill) / "features.bin"
        return np.memmap(path, dtype=np.float16, mode="r").reshape(-1, self.config.feature_dim)

    def _compute(self, folder: Path, device: torch.device) -> Iterator[torch.Tensor]:
        library("transformers", "vision", "reading pictures")
        paths = list(self.numbers)
        size = 8 if device.type == "cpu" else 64
        with torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
            with quiet():  # it would report the heads that a tower is loaded without
                tower = Tower(folder, device)
            for start in progress("looking at pictures", None, iterable=range(0, len(paths), size)):
                yield tower([open_picture(path) for path in paths[start : start + size]], self.config.image_tokens)
