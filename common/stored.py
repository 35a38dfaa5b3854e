"""A model on disk: finding it by a name, and reading its config, its tokenizer and its weights."""

import functools
import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from common import files, hf_config, hub, tensors
from common.console import UserError, excerpt, first_line, notice
from common.files import Json
from common.tensors import Readers
from common.tokenizer import Tokenizer

ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
VISION_NAMES = ("vision_tower", "image_tokens", "feature_dim")


class Stored(NamedTuple):
    """A model on disk, before its weights are read. With an `adapter`, `folder` holds the adapter's base model."""

    folder: Path
    config: Any  # a ModelConfig of any kind
    tokenizer: Tokenizer
    dtype: torch.dtype  # of the stored weights
    adapter: Any = None  # common/lora/adapters.py reads it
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
        return _settings("config.json", self.folder)["model_type"]

    @property
    def sampling_defaults(self) -> Json:
        """How its makers say to sample: generation_config.json, without its token ids and its notes on itself."""
        others = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "_")
        given = self.settings_in(GENERATION_CONFIG)
        return {name: value for name, value in given.items() if not name.startswith(others)}

    @property
    def fingerprint(self) -> str:
        """A hash of every weight, however the files are split."""
        stored = tensors.index(self.folder, "model")
        if self.adapter:
            stored |= tensors.index(self.adapter.folder, "adapter_model")
        if (self.top_folder / "vision.json").exists():
            stored |= tensors.index(self.top_folder, "projector")
        return _fingerprint(tuple((name, path, path.stat().st_mtime_ns) for name, path in sorted(stored.items())))

    def settings_in(self, name: str) -> Json:
        """Those in a file of the model. An adapter's own file overrules its base's."""
        return _settings(name, self.folder, self.top_folder)

    def least_dtype(self) -> torch.dtype | None:
        """The precision that the merged weights need, if a LoRA changed them too little for bfloat16 or float16."""
        if not self.adapter:
            name = files.read_if_ours(self.folder / "flatlm.json").get("least_dtype")
            return {"float16": torch.float16, "float32": torch.float32}.get(name or "")
        from common.lora import adapters

        before, after = self.readers(merged=False), self.readers()
        paths = [name.removesuffix(".weight") for name in before]
        names = adapters.some([f"{path}.weight" for path in self.adapter.matrices(paths)])
        return adapters.least_dtype(((before[name](), after[name]()) for name in names), [torch.float16])

    def bare(self) -> "Stored":
        """Without its adapter."""
        return self._replace(adapter=None)

    def readers(self, merged: bool = True) -> Readers:
        """A reader for each weight, by its name in the model. Without `merged`, the adapter's changes are left out."""
        readers = weight_readers(self.folder, self.config) | (self.adapter.whole() if self.adapter else {})
        return self.adapter.merged_into(readers, self.config) if self.adapter and merged else readers


@functools.cache  # every checkpoint of an adapter records its base's
def _fingerprint(stored: tuple[tuple[str, Path, int], ...]) -> str:
    digest = hashlib.sha256()
    for name, path, _ in stored:
        digest.update(tensors.read(path, name).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def weight_readers(folder: Path, config: Any) -> Readers:
    readers = tensors.readers(folder, "model")  # this also refuses pickles, and names a damaged file
    if config.is_foreign:
        import model_hf

        try:
            weights = model_hf.read_weights(folder)
        except (ValueError, RuntimeError, ImportError) as error:
            raise UserError(f"transformers cannot load {folder}: {first_line(error)}") from error
        readers = {name: weight.detach for name, weight in weights.items()}
    else:
        readers = {name: read for name, read in readers.items() if not name.endswith(tensors.UNUSED)}
        if config.tie_embeddings and not config.has_encoder and tensors.HEAD in readers:
            readers.setdefault(tensors.EMBEDDING, readers[tensors.HEAD])  # of the two, some tools store only the head
    if any(".quant_state." in name for name in readers):
        from common.lora import nf4

        return nf4.gathered(readers)
    return readers


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter and no model. Some trainers put the base's config.json beside an adapter."""
    return (folder / ADAPTER_CONFIG).exists() and not tensors.exist(folder, "model")


def find(name: str, t5: bool | None = None, download: bool = True) -> Stored:
    """A model folder, an adapter or a hub id. Of an unfinished run, its newest checkpoint.

    With `t5` None, any kind will do. Whatever can be refused without the weights is refused before they are
    downloaded. A dry run skips the weights with `download=False`.
    """
    folder = _model_folder(name)
    if (folder / "flatlm.json").exists():
        files.read_versioned(folder / "flatlm.json")
    if is_adapter(folder):
        return _with_adapter(name, folder, t5, download)
    spec = _settings("config.json", folder)
    is_quantized = _is_quantized(spec, folder / "config.json")
    config = _with_vision(hf_config.from_hf(spec, folder / "config.json"), folder)
    if t5 is not None and t5 != config.has_encoder:
        kind, script = ("a decoder", "sft.py") if t5 else ("an encoder-decoder", "seq2seq.py")
        raise UserError(f"{name} is {kind}, which this script does not take. {script} trains it")
    spec = spec.get("text_config", {}) | {key: value for key, value in spec.items() if value is not None}
    tokenizer = _tokenizer(folder, name, spec | _settings(GENERATION_CONFIG, folder))
    # Gemma's tokenizer also serves its sisters with a vision tower, and has a token that only those have a row for.
    known = tokenizer.backend.get_vocab_size(with_added_tokens=False) if config.is_foreign else None
    if (known or tokenizer.size) > config.vocab_size:
        raise UserError(f"the tokenizer of {tokenizer} does not fit its model's vocab_size of {config.vocab_size:,}")
    halves = {"bfloat16": torch.bfloat16, "float16": torch.float16}
    dtype = halves.get(spec.get("dtype") or spec.get("torch_dtype") or "", torch.float32)

    stored = Stored(folder, config, tokenizer, dtype, is_quantized=is_quantized)
    if download and not Path(name).expanduser().is_dir():
        stored = stored._replace(folder=hub.locate(name, weights=True))
    return stored._replace(config=replace(config, tie_embeddings=_is_tied(stored)))


def _is_quantized(spec: Json, origin: object) -> bool:
    """Whether a config.json says that its weights are in 4 bits already. Other quantized formats are refused."""
    if not (stored := spec.get("quantization_config")):
        return False
    method = stored.get("quant_method", "bitsandbytes") if isinstance(stored, dict) else stored
    if method != "bitsandbytes" or not stored.get("load_in_4bit"):
        problem = f"{origin}: quantization_config is {method!r}, and only bitsandbytes' 4 bits are read"
        raise UserError(f"{problem}. Use the model's unquantized weights, with --quantize=nf4")
    return True


def _is_tied(stored: Stored) -> bool:
    """Whether the embedding is also the head. As in transformers, a stored head that differs wins over the config."""
    config = stored.config
    if not tensors.exist(stored.folder, "model"):
        return config.tie_embeddings
    if not any(name.endswith(tensors.HEAD) for name in tensors.index(stored.folder, "model")):
        return config.tie_embeddings or config.has_encoder  # transformers 5 calls every T5 tied
    if not config.tie_embeddings:
        return False
    with torch.device("meta"):
        model = config.build()
    readers = stored.readers()
    embedding, head = (readers.get(f"{path}.weight") for path in (model.embedding_path, model.head_path))
    return not (embedding and head) or torch.equal(embedding(), head())


def _with_adapter(name: str, folder: Path, t5: bool | None, download: bool) -> Stored:
    from common.lora.adapters import Adapter

    adapter = Adapter(folder)
    try:
        if is_adapter(_model_folder(adapter.base_name)):
            raise UserError("that is an adapter itself")
    except UserError as error:
        where = f"{folder / ADAPTER_CONFIG} names its base {adapter.base_name}"
        raise type(error)(f"{where}: {error}. If the base has moved, edit base_model_name_or_path there") from error
    base = find(adapter.base_name, t5, download)
    stamp = files.read_if_ours(folder / "flatlm.json")
    if download and "base_fingerprint" in stamp and stamp["base_fingerprint"] != base.fingerprint:
        raise UserError(
            f"the base {adapter.base_name} has changed since the adapter {name} was trained on it. "
            "Put the earlier base back, or use the merged model that the run wrote"
        )
    if base.config.tie_embeddings and adapter.adapts(tensors.HEAD.removesuffix(".weight")):
        raise UserError(f"{name} adapts the head, which its base ties to the embedding. Use it with PEFT")

    own = folder
    if not (folder / "tokenizer.json").exists() and folder.name == "adapter":  # as in format 1
        own = folder.parent
    tokenizer = base.tokenizer
    if (own / "tokenizer.json").exists():
        tokenizer = _tokenizer(own, name, _settings(GENERATION_CONFIG, base.folder, own))
    tokenizer.name = name
    tables = [len(read()) for path, read in adapter.whole().items() if path.endswith((tensors.EMBEDDING, tensors.HEAD))]
    vocab_size = max(base.config.vocab_size, *tables, 1 + max(adapter.token_ids(), default=0))
    if tokenizer.size > max(vocab_size, base.tokenizer.size):
        raise UserError(f"{name} has tokens that {adapter.base_name} lacks, and holds no weights for them")
    changes = stamp.get("config", {})
    if unknown := [key for key in changes if not hasattr(base.config, key)]:
        raise UserError(f"{name} was trained with the field '{unknown[0]}', which this model.py lacks")
    config = _with_vision(replace(base.config, **changes, vocab_size=vocab_size), own)
    return base._replace(config=config, tokenizer=tokenizer, adapter=adapter)


def _tokenizer(folder: Path, name: str, settings: dict) -> Tokenizer:
    stops = settings.get("eos_token_id")
    tokenizer = Tokenizer.load(str(folder))
    tokenizer.name = name
    tokenizer.stop_ids |= set(tokenizer.vocab.values()).intersection(stops if isinstance(stops, list) else [stops])
    return tokenizer


def _model_folder(name: str) -> Path:
    """Of a run that is unfinished, or has been extended and is not finished again, the newest checkpoint."""
    folder = hub.locate(name)
    places = (folder, folder / "final")
    models = [place for place in places if (place / "config.json").exists() or (place / ADAPTER_CONFIG).exists()]
    states = folder.glob("checkpoints/step-*/state.json")
    checkpoints = sorted((path.parent for path in states), key=lambda path: (len(path.name), path.name))
    is_finished = files.read_if_ours(folder / "training-meta.json").get("finished", True)
    if models and (is_finished or not checkpoints):
        return models[0]
    if not checkpoints:
        raise UserError(f"{name} holds no model: it has no config.json and no checkpoint")
    notice(f"{name} is not finished: using {checkpoints[-1]}")
    return checkpoints[-1]


def _with_vision(config: Any, folder: Path) -> Any:
    if not (folder / "vision.json").exists():
        return config
    from model_vision import VisionConfig

    vision = files.read_versioned(folder / "vision.json")
    return VisionConfig(**asdict(config) | {name: vision[name] for name in VISION_NAMES})


def _settings(name: str, *folders: Path) -> Json:
    """Those in the JSON files of this name. A later folder's overrule an earlier one's."""
    found: dict = {}
    for path in filter(Path.exists, (folder / name for folder in folders)):
        if not isinstance(content := files.read_json(path), dict):
            raise UserError(f"{path} must hold a JSON object, not {excerpt(content)}")
        found |= content
    return found
