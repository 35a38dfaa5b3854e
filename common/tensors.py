"""Named tensors on disk, as safetensors in shards. Saving and loading stream, so neither doubles the memory."""

import functools
import json
import math
from collections import deque
from collections.abc import Callable, Container, Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from common import files, sharding
from common.console import UserError

SHARD_BYTES = 2**31
# Older checkpoints hold these, and no model reads them.
UNUSED = ("rotary_emb.inv_freq", "coder.embed_tokens.weight", "EncDecAttention.relative_attention_bias.weight")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Readers = dict[str, Callable[[], Tensor]]  # by name, a function that reads the tensor


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def shard_bytes(model: nn.Module) -> int:
    """The size limit of a file. It is held in memory while written, so sharded and 4-bit models get a lower one."""
    if any(parameter.dtype == torch.uint8 for parameter in model.parameters()):
        return SHARD_BYTES // 4
    return SHARD_BYTES // 8 if sharding.of(model) else SHARD_BYTES


def save(folder: Path | None, stem: str, tensors: Iterable[tuple[str, Tensor]], limit: float = math.inf) -> None:
    """Write `stem.safetensors` or, past `limit` bytes, numbered shards and an index as transformers does.

    A model always gets the index. Without one, vLLM takes every *.safetensors in the folder for its weights.
    Sharded tensors are gathered one by one: every process must call it, and all but the one that writes pass None.
    """
    tensors = ((name, sharding.whole(tensor)) for name, tensor in tensors)
    if folder is None:
        deque(tensors, maxlen=0)
        return
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    sizes = [0]

    def flush() -> None:
        path = folder / f"{stem}-{len(shards)}"
        try:
            save_file(held, path, metadata={"format": "pt"})
        except SafetensorError as error:  # its name for a full disk
            raise OSError(f"cannot write in {folder}: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes files that only their owner may read
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sizes[-1] + tensor.nbytes > limit:
            flush()
            sizes.append(0)
        held[name] = tensor.detach().cpu().contiguous()
        sizes[-1] += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        place = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        shard = f"{stem}{place}.safetensors"
        files.retry(Path.rename, folder / f"{stem}-{number}", folder / shard)
        weight_map |= dict.fromkeys(names, shard)
    if len(shards) > 1 or stem == "model":
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def exist(folder: Path, stem: str) -> bool:
    """Whether the tensors are on the disk. A download brings an index before the files that it names."""
    if (folder / f"{stem}.safetensors").exists():
        return True
    if not (folder / f"{stem}.safetensors.index.json").exists():
        return False
    return all(path.exists() for path in set(index(folder, stem).values()))


def index(folder: Path, stem: str) -> dict[str, Path]:
    """The file that holds each tensor."""
    single, sharded = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        with _open(single) as file:
            return dict.fromkeys(file.keys(), single)
    if sharded.exists():
        return {name: folder / Path(shard).name for name, shard in files.read_json(sharded)["weight_map"].items()}
    raise UserError(f"{single} is missing. Weights in a pickle (.bin, .pt) are not read, as that can run code")


def readers(folder: Path, stem: str) -> Readers:
    return {name: functools.partial(read, path, name) for name, path in index(folder, stem).items()}


def load(folder: Path, stem: str, targets: dict[str, Tensor]) -> None:
    """Fill every target from its stored tensor."""
    fill(targets, readers(folder, stem), folder)


def fill(
    targets: dict[str, Tensor], stored: Readers, origin: Path, may_have: Container[str] = (), vocab_size: int = 0
) -> None:
    """As `load`. Stored tensors that are left over must be in `may_have`.

    Targets with `vocab_size` rows may have more than are stored.
    """
    missing = [name for name in targets if name not in stored]
    spare = [name for name in stored if name not in targets and name not in may_have]
    if missing or spare:
        problem = (
            f"lacks the weights {files.listing(missing)}"
            if missing
            else f"has the extra weights {files.listing(spare)}"
        )
        advice = "If another model.py trained it, run that run's own scripts, as in: python RUN/source/generate.py"
        raise UserError(f"{origin} does not fit model.py: it {problem}. {advice}")
    for name, target in targets.items():
        tensor = stored[name]()
        if name.endswith(("embed_tokens.weight", "lm_head.weight")) or target.shape[:1] == (vocab_size,):
            tensor = grown(tensor, len(target))
        if tensor.shape != target.shape:
            raise UserError(f"{origin}: {name} is {list(tensor.shape)}, but model.py makes {list(target.shape)}")
        sharding.assign(target, tensor)


def grown(table: Tensor, rows: int) -> Tensor:
    """Add rows for new tokens. Each is the mean row, which barely changes the old probabilities (Hewitt 2021)."""
    if len(table) >= rows:
        return table
    mean = table.mean(dim=0, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *mean.shape)])


def read(path: Path, name: str) -> Tensor:
    """One tensor, backed by the file. The file is mapped anew each time, so its pages do not pile up."""
    with _open(path) as file:
        return file.get_tensor(name)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from error
