"""Reading what earlier releases stored: format 1 is flatlm 0.1, and format 2 is flatlm 0.2."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common import files
from common.console import UserError
from common.files import Json
from common.manifest import Manifest

if TYPE_CHECKING:  # the command line imports this file before torch
    from common.hf import Stored

# How runs and prepared folders read their data before these settings existed.
FORMER_READING = {"encoding": "utf-8", "use_splits": False}
# Format 1 lacks these settings, and trained as if they were None.
_ADDED_SETTINGS = ("branch_from", "quantize", "system", "data_tokens", "teacher", "reward_weights")


def upgrade(record: Json, base: "Stored | None" = None) -> Json:
    """A run's record, as today's code would have written it. `base` is the model that the command starts from."""
    if "settings" not in record:
        return record
    settings = dict.fromkeys(_ADDED_SETTINGS) | {"batch_ramp": 0.0, "retain": 0.0} | FORMER_READING | record["settings"]
    if "quotes" not in settings and isinstance(settings["use_splits"], bool):  # neither release had `quotes`
        settings["use_splits"] = "0.2" if settings["use_splits"] else "0.1"  # see FileSettings.is_former
    record = record | {"settings": settings}
    if base and _was_sampled(record, base):
        record["base_fingerprint"] = base.fingerprint
    return record


def as_begun(cfg: Any) -> Any:
    """The settings with what None leaves open decided. A run that goes on must see the data that it began with."""
    values = cfg.values()
    if "use_splits" not in values:
        return cfg
    begun = {"use_splits": True, "split_by_prompt": True, "val_fraction": None, "seq_len": None}
    names = [name for name in begun if values.get(name, False) is None]
    if record := record_of(values):
        begun |= {"split_by_prompt": False} | upgrade(record)["settings"]
        if isinstance(begun["use_splits"], str):  # an earlier release began it
            names += _changed_defaults(cfg, begun) & values.keys() & begun.keys()
        if "split_by_prompt" in values:  # it may have begun before cutting rows, or choosing a reply, was refused
            cfg = cfg.updated(given=cfg.given | {"seq_len", "response_field"})
    if cfg.use_splits == (begun["use_splits"] not in (False, "0.1")):
        names.append("use_splits")
    return cfg.updated(**{name: begun[name] for name in names})


def _changed_defaults(cfg: Any, begun: Json) -> set[str]:
    """The settings that a default or a recipe gave other values in format 2, unless this command chooses them."""
    names = {"system"} - cfg.given  # config/support.py had one
    names |= {"retain"} - cfg.flags  # and it had none of this
    length = {"max_steps", "epochs", "max_minutes", "min_steps"}
    if "projector_only" in begun and not length & cfg.given:  # sft.py had no least number of steps
        names |= length
    if begun.get("warmup_steps") and getattr(cfg, "warmup_ratio", None) and "warmup_ratio" not in cfg.flags:
        names |= {"warmup_steps", "warmup_ratio"}  # config/laptop.py and config/minimind.py counted steps
    return names


def former_number(value: float, number_format: str) -> str:
    """Format 2 read a number in a workbook in full. Of its format, it kept only a percent sign and leading zeros."""
    if number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"
    return text.zfill(len(number_format)) if set(number_format) == {"0"} else text


def record_of(values: Json) -> Json:
    """The record of the run that a command resumes or branches from, if any."""
    paths = []
    if "out_dir" in values and not values.get("overwrite"):
        paths.append(Path(values["out_dir"], "training-meta.json"))
    if parent := values.get("branch_from"):  # a checkpoint, a run folder, or a checkpoint of format 1
        paths += [Path(parent, name) for name in ("state.json", "training-meta.json", "../../training-meta.json")]
    for path in paths:
        record = files.read_if_ours(path.expanduser())
        record |= record.get("run", {})
        if "settings" in record:
            return record
    return {}


def former_held_out_sources(keys: Sequence[int], fraction: float | None) -> set[int]:
    """Before split_by_prompt, seq2seq.py held out a fraction of the distinct sources: those with the lowest hashes."""
    sources = sorted(set(keys))
    count = round(len(sources) * (0.02 if fraction is None else fraction))
    return set(sources[:-1][:count])


def list_files(manifest: Manifest) -> None:
    """List what a run needs to go on. Its other files count as the user's, and move aside when they are in the way."""
    folder, stored = manifest.folder, files.read_if_ours(manifest.path)
    if "mark" in stored:  # format 2 knew TensorBoard's files by this ending
        manifest.add(dict.fromkeys(folder.glob(f"tensorboard/*{stored['mark']}")))
    if stored:
        return
    # Format 1 had no manifest. A kill between its two renames left the best model under another name.
    if not (folder / "best").exists() and all((folder / f".best.{end}/score.json").exists() for end in ("old", "new")):
        files.retry((folder / ".best.old").rename, folder / "best")
    paths = [folder / name for name in ("training-meta.json", "metrics.jsonl", "log.txt", "best/score.json")]
    for path in folder.glob("checkpoints/step-*/state.json"):
        state = files.read_if_ours(path)
        if "files" in state and path.parent.name == f"step-{state.get('step', 0):06}":  # or else it is the user's copy
            paths += [path, *(path.parent / name for name in state["files"])]
    manifest.add(dict.fromkeys(paths))


def sampled_fingerprint(folder: Path) -> str:
    """A hash of only a few of a model's weights, which is what format 1 recorded of a run's base."""
    from common import tensors

    stored = tensors.index(folder, "model")
    names = sorted(stored)[:: max(1, len(stored) // 8)]
    return files.digest([tensors.read(stored[name], name).flatten()[:64].tolist() for name in names])


def _was_sampled(record: Json, base: "Stored") -> bool:
    """Whether a run began on this base, and recorded only its sampled fingerprint."""
    from common import hf

    sampled = sampled_fingerprint(base.folder)
    if record["base_fingerprint"] != sampled:
        return False
    # Two tunes of one model can share those few weights. If the first base is still there, it decides.
    path = Path(record["settings"]["init_from"]).expanduser()
    with suppress(UserError):
        if path.is_dir() and (first := hf.find(str(path))).folder != base.folder:
            return sampled_fingerprint(first.folder) != sampled or first.fingerprint == base.fingerprint
    return True


def flat_outline(names: Iterable[str]) -> Json:
    """Of an optimizer's state, format 1 stored only tensors, each named by its parameter and its key."""
    parameters: Json = {}
    for name in names:
        parameter, key = name.split(":")
        parameters.setdefault(parameter, {"dict": []})["dict"].append([key, {"tensor": name, "on_cpu": False}])
    return {"kind": None, "parameters": parameters}
