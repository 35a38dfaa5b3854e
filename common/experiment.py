"""A run's record: its settings, and fingerprints of the data and the models that it reads.

The record decides whether a command may resume a run, or branch from one of its checkpoints.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

from common import checkpoint, files, hf, hub
from common.build import Plan
from common.console import UserError, notice
from common.hf_config import user_fields
from common.upgrade import upgrade

Record = dict[str, Any]

OVERWRITE = "--overwrite starts afresh, or choose another out_dir"
# A checkpoint holds these entries of the record, so that a copy of it is enough to branch from.
IN_CHECKPOINT = ("stage", "settings", "data_name", "data_fingerprint", "base_fingerprint")
# Like the model's shape, these decide the weights, the optimizer's state, and which examples a step takes.
_KEPT_BY_BRANCH = {"optimizer", "lora_rank", "lora_alpha", "lora_targets", "freeze", "quantize"}
_KEPT_BY_BRANCH |= {"seed", "batch_size", "shuffle", "data_weights", "val_fraction"}
_ONLY_WEIGHTS = "To take only its weights, give it as init_from"


def describe(stage: str, plan: Plan, vision_tower: str | None) -> tuple[Record, dict[str, object]]:
    """The record of this command's run, and by setting the files that it reads."""
    cfg, base, settings = plan.cfg, plan.base, plan.cfg.values()
    teacher = hf.find(settings["teacher"]) if isinstance(settings.get("teacher"), str) else None
    tower = hub.locate(vision_tower, weights=True) if vision_tower else None
    record = (cfg.extra_meta(cfg) if cfg.extra_meta else {}) | {
        "stage": stage,
        "settings": {name: _as_json(value) for name, value in settings.items()},
        "length": [cfg.max_minutes, "minutes"] if cfg.max_minutes else [plan.total_steps, "steps"],
        "parameters": plan.parameters,
        "flops_per_token": plan.flops_per_token,
        "data_name": plan.data.name,
        "data_fingerprint": plan.data.fingerprint,
        "base_fingerprint": base and base.fingerprint,
        "teacher_fingerprint": teacher and teacher.fingerprint,
        "vision_tower_fingerprint": tower and _weights_digest(tower),
    }
    folders = {
        "init_from": [base.folder, base.top_folder] if base else [],
        "teacher": [teacher.folder, teacher.top_folder] if teacher else [],
        "vision_tower": [tower] if tower else [],
        "tokenizer": [Path(settings["tokenizer"]).expanduser()] if settings.get("tokenizer") else [],
    }
    inputs: dict[str, object] = {name: value for name, value in settings.items() if _names_input(name, value)}
    for name, paths in folders.items():
        inputs[name] = [file for path in paths for file in (path, *path.glob("*")) if file.is_file()]
    return record, inputs | {"config": cfg.config_files}


def _as_json(value: object) -> object:
    if isinstance(value, list):
        return list(map(_as_json, value))
    return "a function" if callable(value) else value


def _weights_digest(folder: Path) -> str:
    return files.digest([files.file_digest(path) for path in sorted(folder.glob("*.safetensors"))])


def _names_input(name: str, value: object) -> bool:
    """Data may be a folder or a glob. Any other setting may name a file, also one that the user has added."""
    return name in ("data", "val_data") or (isinstance(value, str) and os.path.isfile(os.path.expanduser(value)))


def _changed(old: Record, new: Record, free: set[str]) -> list[str]:
    """The settings that differ. One that the old run lacks is newer than it, and does not count."""
    before, now = old["settings"], new["settings"]
    return [name for name in now if name not in free and name in before and before[name] != now[name]]


def _contrast(old: Record, new: Record, names: list[str]) -> str:
    return "; ".join(f"{name}={old['settings'][name]!r}, not {new['settings'][name]!r}" for name in names)


def check_same(folder: Path, old: Record, new: Record, free: set[str]) -> None:
    """Refuse to resume another experiment. Only the settings in `free` may change."""
    if old["stage"] != new["stage"]:
        raise UserError(f"{folder} holds a run of {old['stage']}, not of {new['stage']}. {OVERWRITE}")
    if names := _changed(old, new, free):
        same = " ".join(f"--{name}={old['settings'][name]}" for name in names)
        raise UserError(f"{folder} holds a run with {_contrast(old, new, names)}. {same} goes on with it; {OVERWRITE}")
    if old["base_fingerprint"] != new["base_fingerprint"]:
        was, now = (f"{one['settings']['init_from']} (fingerprint {one['base_fingerprint']})" for one in (old, new))
        raise UserError(f"{folder} holds a run with init_from={was}, not {now}. {OVERWRITE}")
    for name in ("teacher", "vision_tower"):
        was, now = (one.get(f"{name}_fingerprint", "") for one in (old, new))
        if was and now and was != now:
            change = f"its fingerprint has changed from {was} to {now}"
            raise UserError(f"{folder} holds a run with another {name}: {change}. Put it back; {OVERWRITE}")
    if old["data_fingerprint"] != new["data_fingerprint"]:
        was, now = (f"{one['data_name']} (fingerprint {one['data_fingerprint']})" for one in (old, new))
        how = f"{was}, not {now}" if old["data_name"] != new["data_name"] else f"{was} has changed to {now}"
        raise UserError(f"{folder} holds a run on other data or tokens: {how}. {OVERWRITE}")


def check_longer(folder: Path, old: Record, new: Record, saved_step: int) -> None:
    """A run's length may grow, but not shrink."""
    (before, old_unit), (now, unit) = old["length"], new["length"]
    if unit == "steps" and old_unit != "steps":
        before, old_unit = saved_step, unit
    if unit == old_unit and now < before:
        raise UserError(f"{folder} holds a run of {before} {unit}, which cannot shrink to {now}. {OVERWRITE}")
    notice(
        f"the run goes from {before} {old_unit} to {now} {unit}. The schedule now spans the new length, "
        f"so the learning rate may jump back up. {OVERWRITE}"
    )


def check_branch(folder: Path, new: Record, plan: Plan, model_config: Any) -> None:
    """Refuse a branch that could not go on from the checkpoint in `folder` as that checkpoint's run would."""
    if damage := checkpoint.damage(folder):
        raise UserError(f"branch_from={folder} is damaged: {damage}")
    state = files.read_versioned(folder / "state.json")
    length, unit = new["length"]
    reached = state["step"] if unit == "steps" else state["seconds"] / 60
    if length <= reached:
        raise UserError(f"{folder} is {reached:g} {unit} in, and a branch's length counts from the start. Raise it")
    old = upgrade(state.get("run") or files.read_if_ours(folder.parent.parent / "training-meta.json"), plan.base)
    if "settings" not in old:
        notice(f"warning: {folder} does not say how it was trained. Give the same data, seed and batch_size")
        return
    if old["stage"] != new["stage"]:
        raise UserError(f"{folder} is from {old['stage']}, not from {new['stage']}. {_ONLY_WEIGHTS}")
    shape = {field.name for field in dataclasses.fields(model_config)} - {"dropout"}
    shape -= {field.name for field in user_fields()}  # such a field may be a loss's weight
    changed = _changed(old, new, plan.cfg.FREE | {"branch_from"})
    if fixed := [name for name in changed if name in shape | _KEPT_BY_BRANCH]:
        changes = _contrast(old, new, fixed)
        raise UserError(f"{folder} was trained with {changes}, and a branch keeps that. {_ONLY_WEIGHTS}")
    if old["data_fingerprint"] != new["data_fingerprint"]:
        raise UserError(f"{folder} was trained on other data or tokens, from {old['data_name']}. {_ONLY_WEIGHTS}")
    if old["base_fingerprint"] != new["base_fingerprint"]:
        raise UserError(f"{folder} began from init_from={old['settings']['init_from']}, and a branch needs that base")
    changes = ", ".join(f"{name}={new['settings'][name]!r}" for name in changed)
    notice(f"branching at step {state['step']:,}" + (f", with {changes}" if changes else ""))
