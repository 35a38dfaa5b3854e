"""A model on disk: finding it by a name, and reading its config, its tokenizer and its weights."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import model_hf
from common import files, hf_config, hub, parts, tensors
from common.console import UserError, excerpt, notice
from common.lora import adapters, nf4
from common.lora.adapters import Adapter
from common.tensors import Readers
from common.tokenizer import Tokenizer
from model import ModelConfig
from model_hf import HFConfig
from model_t5 import T5Config
from model_vision import VisionConfig

VISION_NAMES = ("vision_tower", "image_tokens", "feature_dim")


class Stored(NamedTuple):
    """A model on disk, before its weights are read. With an `adapter`, `folder` holds the adapter's base model."""

    folder: Path
    config: ModelConfig
    tokenizer: Tokenizer
    dtype: torch.dtype  # of the stored weights
    adapter: Adapter | None = None
    is_quantized: bool = False  # whether the files hold weights in 4 bits

    @property
    def top_folder(self) -> Path:
        """The folder that was written last: the adapter's, if there is one."""
        return self.adapter.folder if self.adapter else self.folder

    @property
    def base_name(self) -> str:
        """What an adapter on these weights records: their hub id, or else a path that holds from any folder."""
        name = self.adapter.base_name if self.adapter else self.tokenizer.name
        return str(self.folder.resolve()) if Path(name).expanduser().is_dir() else name

    @property
    def model_type(self) -> str:
        """The model_type in config.json, whatever model.py computes now."""
        return _read_object(self.folder / "config.json")["model_type"]

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """How its makers say to sample: generation_config.json, without its token ids and its notes on itself."""
        others = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_")
        given = _generation_config(self.folder) | _generation_config(self.top_folder)
        return {name: value for name, value in given.items() if not name.startswith(others)}

    @property
    def fingerprint(self) -> str:
        """A hash of every weight, however the files are split."""
        stored = tensors.index(self.folder, "model")
        if self.adapter:
            stored |= tensors.index(self.adapter.folder, "adapter_model")
        if (self.top_folder / "vision.json").exists():
            stored |= tensors.index(self.top_folder, "projector")
        digest = hashlib.sha256()
        for name in sorted(stored):
            digest.update(tensors.read(stored[name], name).flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]

    @property
    def sampled_fingerprint(self) -> str:
        """A hash of only a few weights, which is what run folders of format 1 recorded."""
        stored = tensors.index(self.folder, "model")
        names = sorted(stored)[:: max(1, len(stored) // 8)]
        return files.digest([tensors.read(stored[name], name).flatten()[:64].tolist() for name in names])

    def readers(self, merged: bool = True) -> Readers:
        """A reader for each weight, by its name in the model. Without `merged`, the adapter's changes are left out."""
        readers = weight_readers(self.folder, self.config) | (self.adapter.whole() if self.adapter else {})
        if not (self.adapter and merged):
            return readers
        transposed = []
        if isinstance(self.config, HFConfig):
            with torch.device("meta"):
                layers = parts.linear_layers(model_hf.HFModel(self.config))
            transposed = [path for path, layer in layers.items() if parts.is_transposed(layer)]
        return self.adapter.merged_into(readers, self.config.vocab_size, transposed)


def weight_readers(folder: Path, config: ModelConfig) -> Readers:
    readers = tensors.readers(folder, "model")  # this also refuses pickles, and names a damaged file
    if isinstance(config, HFConfig):
        try:
            weights = model_hf.read_weights(folder)
        except (ValueError, RuntimeError, ImportError) as error:
            raise UserError(f"transformers cannot load {folder}: {str(error).strip().splitlines()[0]}") from error
        readers = {name: weight.detach for name, weight in weights.items()}
    return nf4.gathered(readers)


def find(
    name: str, t5: bool | None = False, check: Callable[[Stored], object] | None = None, download: bool = True
) -> Stored:
    """A model folder, an adapter or a hub id. Of an unfinished run, its newest checkpoint.

    With `t5` None, any kind will do. Whatever can be refused without the weights is refused before they are
    downloaded, and `check` may refuse more. A dry run skips the weights with `download=False`.
    """
    folder = _model_folder(name)
    if (folder / "flatlm.json").exists():
        files.read_versioned(folder / "flatlm.json")
    if adapters.is_in(folder):
        return _with_adapter(name, Adapter(folder), t5, check, download)
    spec = _read_object(folder / "config.json")
    is_quantized = nf4.is_stored(spec, folder / "config.json")
    config = _with_vision(hf_config.read(spec, folder / "config.json"), folder)
    if t5 is not None and t5 != isinstance(config, T5Config):
        kind, script = ("a decoder", "sft.py") if t5 else ("an encoder-decoder", "seq2seq.py")
        raise UserError(f"{name} is {kind}, which this script does not take. {script} trains it")
    spec = spec.get("text_config", {}) | {key: value for key, value in spec.items() if value is not None}
    tokenizer = _tokenizer(folder, name, (spec | _generation_config(folder)).get("eos_token_id"))
    # Gemma's tokenizer also serves its sisters with a vision tower, and has a token that only those have a row for.
    known = tokenizer.backend.get_vocab_size(with_added_tokens=False) if isinstance(config, HFConfig) else None
    if (known or tokenizer.size) > config.vocab_size:
        raise UserError(f"the tokenizer of {tokenizer} does not fit its model's vocab_size of {config.vocab_size:,}")
    halves = {"bfloat16": torch.bfloat16, "float16": torch.float16}
    dtype = halves.get(spec.get("dtype") or spec.get("torch_dtype") or "", torch.float32)

    stored = Stored(folder, config, tokenizer, dtype, is_quantized=is_quantized)
    if check:
        check(stored)
    if download and not Path(name).expanduser().is_dir():
        stored = stored._replace(folder=hub.locate(name, weights=True))
    return stored._replace(config=replace(config, tie_embeddings=_is_tied(stored)))


def _is_tied(stored: Stored) -> bool:
    """Whether the embedding is also the output head. The weights decide if they are on disk, or else the config."""
    config = stored.config
    if not tensors.exist(stored.folder, "model"):
        return config.tie_embeddings
    index = tensors.index(stored.folder, "model")
    if not isinstance(config, HFConfig):
        return hf_config.is_tied(config, index)
    if not config.tie_embeddings or not any(name.endswith(tensors.HEAD) for name in index):
        return config.tie_embeddings
    with torch.device("meta"):
        paths = parts.end_paths(model_hf.HFModel(config))
    readers = stored.readers()
    return torch.equal(*(readers[f"{path}.weight"]() for path in paths))


def _with_adapter(name: str, adapter: Adapter, t5: bool | None, check: Callable | None, download: bool) -> Stored:
    folder, where = adapter.folder, f"{adapter.folder / adapters.CONFIG} names its base {adapter.base_name}"
    try:
        if adapters.is_in(_model_folder(adapter.base_name)):
            raise UserError("that is an adapter itself")
    except UserError as error:
        raise type(error)(f"{where}: {error}. If the base has moved, edit base_model_name_or_path there") from error
    base = find(adapter.base_name, t5, check, download)

    own = folder
    if not (folder / "tokenizer.json").exists() and folder.name == "adapter":  # as flatlm 0.1 wrote it
        own = folder.parent
    tokenizer = base.tokenizer
    if (own / "tokenizer.json").exists():
        generation = _generation_config(base.folder) | _generation_config(own)
        tokenizer = _tokenizer(own, name, generation.get("eos_token_id"))
    tokenizer.name = name
    tables = [len(read()) for path, read in adapter.whole().items() if path.endswith((tensors.EMBEDDING, tensors.HEAD))]
    vocab_size = max(base.config.vocab_size, *tables, 1 + max(adapter.token_ids(), default=0))
    if tokenizer.size > max(vocab_size, base.tokenizer.size):
        raise UserError(f"{name} has tokens that {adapter.base_name} lacks, and holds no weights for them")
    changes = files.read_if_ours(folder / "flatlm.json").get("config", {})
    if unknown := [key for key in changes if not hasattr(base.config, key)]:
        raise UserError(f"{name} was trained with the field '{unknown[0]}', which this model.py lacks")
    config = _with_vision(replace(base.config, **changes, vocab_size=vocab_size), own)
    return base._replace(config=config, tokenizer=tokenizer, adapter=adapter)


def _tokenizer(folder: Path, name: str, stops: Any) -> Tokenizer:
    tokenizer = Tokenizer.load(str(folder))
    tokenizer.name = name
    tokenizer.stop_ids |= set(tokenizer.vocab.values()).intersection(stops if isinstance(stops, list) else [stops])
    return tokenizer


def _model_folder(name: str) -> Path:
    folder = hub.locate(name)
    for candidate in (folder, folder / "final"):
        if (candidate / "config.json").exists() or (candidate / adapters.CONFIG).exists():
            return candidate
    checkpoints = sorted(folder.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name))
    if not checkpoints:
        raise UserError(f"{name} holds no model: it has no config.json and no checkpoint")
    notice(f"{name} is not finished: using {checkpoints[-1]}")
    return checkpoints[-1]


def _with_vision(config: ModelConfig, folder: Path) -> ModelConfig:
    if not (folder / "vision.json").exists():
        return config
    vision = files.read_versioned(folder / "vision.json")
    return VisionConfig(**asdict(config) | {name: vision[name] for name in VISION_NAMES})


def _generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return _read_object(path) if path.exists() else {}


def _read_object(path: Path) -> dict[str, Any]:
    content = files.read_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not {excerpt(content)}")
    return content
