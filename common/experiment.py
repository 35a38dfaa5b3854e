"""A run's record: its settings, and fingerprints of the data and the models that it reads.

The record decides whether a command may resume a run, or branch from one of its checkpoints.
"""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from common import checkpoint, files, hf, hub
from common.build import Plan
from common.console import UserError, notice
from common.files import Json
from common.hf_config import user_fields
from common.upgrade import upgrade

OVERWRITE = "--overwrite starts afresh, or choose another out_dir"
# A checkpoint holds these entries of the record, so that a copy of it is enough to branch from.
IN_CHECKPOINT = ("stage", "settings", "data_name", "data_fingerprint", "base_fingerprint")
# Like the model's shape, these decide the weights, the optimizer's state, and which examples a step takes.
_KEPT_BY_BRANCH = {"optimizer", "lora_rank", "lora_alpha", "lora_targets", "freeze", "quantize"}
_KEPT_BY_BRANCH |= {"seed", "batch_size", "shuffle", "data_weights", "val_fraction"}


def describe(stage: str, plan: Plan, vision_tower: str | None) -> tuple[Json, dict[str, object]]:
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
        "vision_tower_fingerprint": tower
        and files.digest([*map(files.file_digest, sorted(tower.glob("*.safetensors")))]),
    }
    folders = {
        "init_from": [base.folder, base.top_folder] if base else [],
        "teacher": [teacher.folder, teacher.top_folder] if teacher else [],
        "vision_tower": [tower] if tower else [],
        "tokenizer": [Path(settings["tokenizer"]).expanduser()] if settings.get("tokenizer") else [],
    }
    # Data may be a folder or a glob. Any other setting may name a file, also one that the user has added.
    inputs = {name: value for name, value in settings.items() if os.path.isfile(os.path.expanduser(str(value)))}
    inputs |= {"data": cfg.data, "val_data": cfg.val_data}
    for name, paths in folders.items():
        inputs[name] = [file for path in paths for file in (path, *path.glob("*")) if file.is_file()]
    return record, inputs | {"config": cfg.config_files}


def _as_json(value: object) -> object:
    if isinstance(value, list):
        return list(map(_as_json, value))
    return "a function" if callable(value) else value


def _changed(old: Json, new: Json, names: Iterable[str]) -> list[str]:
    """The settings that differ. One that the old run lacks is newer than it, and does not count."""
    before, now = old["settings"], new["settings"]
    return sorted(name for name in before.keys() & now.keys() & names if before[name] != now[name])


def check_same(folder: Path, old: Json, new: Json, names: Iterable[str], advice: str) -> None:
    """Refuse to go on with another experiment. `names` are the settings that must not have changed."""

    def refuse(what: str) -> None:
        raise UserError(f"{folder} holds a run {what}. {advice}")

    before, now = old["settings"], new["settings"]
    if old["stage"] != new["stage"]:
        refuse(f"of {old['stage']}, not of {new['stage']}")
    if changed := _changed(old, new, names):
        contrast = "; ".join(f"{name}={before[name]!r}, not {now[name]!r}" for name in changed)
        refuse(f"with {contrast}. {' '.join(f'--{name}={before[name]}' for name in changed)} goes on with it")
    read = {
        "base": f"with init_from={before['init_from']}",
        "teacher": "with another teacher",
        "vision_tower": "with another vision_tower",
        "data": f"on other data or tokens, from {old['data_name']}",
    }
    for name, what in read.items():
        was, has = (one.get(f"{name}_fingerprint") for one in (old, new))
        if was != has and (was and has or name == "base"):  # an older record lacks some
            refuse(f"{what}: the fingerprint has changed from {was} to {has}")


def check_longer(folder: Path, old: Json, new: Json, saved_step: int) -> None:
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


def check_branch(folder: Path, new: Json, plan: Plan) -> None:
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
    shape = {field.name for field in dataclasses.fields(plan.config)} - {"dropout"}
    shape -= {field.name for field in user_fields()}  # such a field may be a loss's weight
    free = plan.cfg.FREE | {"branch_from"}
    advice = "A branch keeps that. To take only the weights, give the checkpoint as init_from"
    check_same(folder, old, new, (shape | _KEPT_BY_BRANCH) - free, advice)
    changed = _changed(old, new, new["settings"].keys() - free)
    changes = ", ".join(f"{name}={new['settings'][name]!r}" for name in changed)
    notice(f"branching at step {state['step']:,}" + (f", with {changes}" if changes else ""))
