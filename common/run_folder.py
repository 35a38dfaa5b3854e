"""The files of a run: who may write them, and whether a command continues them or starts afresh."""

import itertools
import json
import os
import platform
import re
import shutil
import zipfile
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from common import checkpoint, files, hf, unlisted
from common.console import UserError, notice
from common.inputs import Inputs, code_files
from common.ledger import Ledger, locked
from common.lora import adapters

OVERWRITE = "--overwrite starts afresh, or choose another out_dir"
_ADDED_SETTINGS = ("branch_from", "quantize", "system", "data_tokens", "teacher", "reward_weights")  # None in 0.1
_FOLDERS = ("best", "final", "checkpoints", "source", "tensorboard")
# What a reader would take for a part of a model. These names decide what is refused, never what is deleted.
_MODEL_FILE = re.compile(
    r"(config|generation_config|flatlm|tokenizer|tokenizer_config|vision)\.json|chat_template\.jinja"
    r"|(model|projector|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
)
_MODEL_FOLDERS = ("adapter", "critic", "additional_chat_templates")
_STATE_FILE = re.compile(r"state\.json|(critic-)?(optimizer|trained|kept)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_FOREIGN = ("*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.gguf", "pytorch_model*", "checkpoint-*", "global_step*")


def _model_files(folder: Path) -> list[Path]:
    """The files in a folder that look like parts of a model, whoever wrote them."""
    found = [path for path in folder.glob("*") if _MODEL_FILE.fullmatch(path.name)]
    for part in (folder / name for name in _MODEL_FOLDERS):
        if part.is_symlink() or part.is_file():
            found.append(part)
        else:
            found += [path for path in part.glob("*") if _MODEL_FILE.fullmatch(path.name) or path.suffix == ".jinja"]
    return found


def _step_of(folder: Path) -> int | None:
    return int(folder.name[5:]) if re.fullmatch(r"step-\d{6,}", folder.name) else None


class RunFolder:
    def __init__(self, out_dir: str, final_folder: bool = False) -> None:
        self.path = Path(out_dir).expanduser()
        self.final = self.path / "final" if final_folder else self.path
        self.meta = self.path / "training-meta.json"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "log.txt"
        self.best = self.path / "best"
        self.held_out = self.path / "held-out.jsonl"
        self.source = self.path / "source"

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.path, "run", unlisted.run_files)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def checkpoint_steps(self) -> list[int]:
        """The steps of the checkpoints on disk. A pruned checkpoint's folder stays while the user has files in it."""
        steps = {_step_of(path.parent) for path in self.path.glob("checkpoints/step-*/state.json")}
        return sorted(step for step in steps if step is not None)

    def _own_steps(self) -> list[int]:
        folders = {path.parent for path in self.ledger.files(self.path / "checkpoints")}
        return sorted(step for step in map(_step_of, folders) if step is not None)

    def earlier(self, overwrite: bool) -> dict[str, Any]:
        """The record of the run that a command would go on with. It is empty if the command starts afresh."""
        if overwrite:
            return {}
        old = self._read_meta()
        if old.get("discarded"):
            return {}
        has_results = self._own_steps() or self.ledger.files(self.best) or self._has_model() or old.get("finished")
        if has_results and not old and self.ledger.files():
            raise UserError(f"{self.meta} is missing or damaged, so the run cannot go on. {OVERWRITE}")
        return old if has_results else {}

    def _read_meta(self) -> dict[str, Any]:
        """The content of training-meta.json. It is empty if the file is missing, or is the run's own and damaged."""
        if not self.meta.exists():
            return {}
        try:
            files.read_json(self.meta)
        except UserError as error:
            if self.ledger.owns(self.meta):
                return {}
            raise UserError(f"{error}. Remove the run by hand, or choose another out_dir") from error
        return files.read_versioned(self.meta)

    def _has_model(self) -> bool:
        return any((self.final / name).exists() for name in ("config.json", adapters.CONFIG))

    def check_apart(self, inputs: Inputs) -> None:
        """Refuse an out_dir whose files would change what the data settings match, as the run could not resume."""
        inputs.check_not_matched([self.meta, self.metrics, self.log, self.source / "model.py"], self.path)
        inputs.check_not_hidden(self.path)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder. The system releases the lock when the process dies, however it dies."""
        if not self._read_meta() and not self.ledger.files():
            names = (*_FOLDERS, *_MODEL_FOLDERS, self.metrics.name, self.log.name, *_FOREIGN)
            if found := [path for name in names for path in self.path.glob(name)] + _model_files(self.path):
                raise UserError(f"{self.path} holds {found[0].name}, which no flatlm run wrote. Choose another out_dir")
        with locked(self.path):
            unlisted.restore_best(self.path)
            self.ledger = Ledger(self.path, "run", unlisted.run_files)  # until now, another run could change it
            self.ledger.recover()
            for parent in (self.path / "checkpoints", self.source):
                if not parent.is_symlink():
                    files.recover(parent)
            yield

    def open(
        self,
        meta: dict[str, Any],
        free: set[str],
        overwrite: bool,
        disk_bytes: int,
        inputs: Inputs | None = None,
        base: hf.Stored | None = None,
    ) -> tuple[Path | None, bool]:
        """Record this command. Returns the checkpoint to resume from, and whether the run is finished.

        Settings outside `free` must be those that the run began with. Every refusal comes before the first change.
        """
        inputs = inputs or Inputs(meta["settings"])
        old, resume = self.earlier(overwrite), None
        written = self.ledger.files() + self.ledger.marked(self.path / "tensorboard")
        if not old:
            inputs.check_not_among(written, self.path)
            self._check_space(disk_bytes, written)
            self._check_names(meta, after_step=0)
            self._back_up_unlisted(written)
            self.ledger.reserve([self.meta])
            files.write_versioned(self.meta, {"discarded": True})  # a kill from here on leaves nothing to resume
            self.ledger.remove([path for path in written if path != self.meta])
        else:
            if base and old["base_fingerprint"] != meta["base_fingerprint"] and _was_sampled(old, base):
                old["base_fingerprint"] = meta["base_fingerprint"]
            self._check_same(old, meta, free)
            if not self._grows(old, meta) and old["finished"] and self._has_model():
                return None, True
            inputs.check_not_among([path for path in written if self.source not in path.parents], self.path)
            self._check_space(disk_bytes, written)
            resume = checkpoint.newest_whole([self.checkpoint(step) for step in self._own_steps()])
            self._check_names(meta, after_step=(resume and _step_of(resume)) or 0)
            if self._has_model() and not resume:
                raise UserError(f"{self.path} has no checkpoint to go on from. Use it as init_from, or: {OVERWRITE}")
            self._back_up_unlisted(written)
        self.ledger.reserve([self.meta, self.metrics, self.log])
        versions = {"python": platform.python_version(), "torch": torch.__version__}
        files.write_versioned(self.meta, meta | {"versions": versions, "finished": False})
        return resume, False

    def _back_up_unlisted(self, written: list[Path]) -> None:
        """Without a ledger, nothing tells whether the user has edited a config or the copy of the code since."""
        editable = [path for path in written if path.suffix == ".py" or path.name.endswith("config.json")]
        editable = [path for path in editable if self.path / "checkpoints" not in path.parents]
        backup = self.path / "before-upgrade.zip"
        if self.ledger.path.exists() or not editable or os.path.lexists(backup):
            return
        with zipfile.ZipFile(backup, "x", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for path in editable:
                archive.write(path, path.relative_to(self.path))
        notice(f"flatlm 0.1 wrote this run. In case you have edited them, its configs and code are kept in {backup}")

    def _check_space(self, needed: int, written: list[Path]) -> None:
        room = shutil.disk_usage(self.path).free + sum(path.stat().st_size for path in written)
        if needed > room:
            raise UserError(
                f"the run needs up to {needed / 1e9:.2f} GB in {self.path}, which has room for {room / 1e9:.2f}. "
                "Free some space, lower keep_last, choose another out_dir, or set --check_disk=False"
            )

    def _check_names(self, meta: dict[str, Any], after_step: int) -> None:
        """Refuse now what would stand in the way of a save, hours from now."""
        to_come = [path for path in self.path.glob("checkpoints/step-*") if (_step_of(path) or 0) > after_step]
        folders = [self.path / "checkpoints", self.source, self.final, self.best, *to_come]
        wanted = [self.meta, self.metrics, self.log, self.best / "score.json"]
        for folder in (self.path, self.final, self.best, *to_come):
            wanted += _model_files(folder)
        for folder in to_come:
            wanted += [path for path in folder.glob("*") if _STATE_FILE.fullmatch(path.name)]
        if meta["stage"] != "pretrain":
            wanted.append(self.held_out)
        if meta["stage"] == "dpo":
            wanted.append(self.path / "reference.safetensors")
        if meta["settings"].get("tensorboard"):
            folders.append(self.path / "tensorboard")
        self.ledger.check_free(wanted, folders)

    def _check_same(self, old: dict[str, Any], new: dict[str, Any], free: set[str]) -> None:
        before, now = dict.fromkeys(_ADDED_SETTINGS) | old["settings"], new["settings"]
        if old["stage"] != new["stage"]:
            raise UserError(f"{self.path} holds a run of {old['stage']}, not of {new['stage']}. {OVERWRITE}")
        # A setting that the stored run lacks is newer than it.
        names = [name for name in now if name not in free and before.get(name, now[name]) != now[name]]
        if names:
            changes = "; ".join(f"{name}={before[name]!r}, not {now[name]!r}" for name in names)
            same = " ".join(f"--{name}={before[name]}" for name in names)
            raise UserError(f"{self.path} holds a run with {changes}. {same} goes on with it; {OVERWRITE}")
        if old["base_fingerprint"] != new["base_fingerprint"]:
            was, is_now = (f"{m['settings']['init_from']} (fingerprint {m['base_fingerprint']})" for m in (old, new))
            raise UserError(f"{self.path} holds a run with init_from={was}, not {is_now}. {OVERWRITE}")
        for name in ("teacher", "vision_tower"):
            key = f"{name}_fingerprint"
            if old.get(key) and new.get(key) and old[key] != new[key]:  # the first release recorded neither
                change = f"its fingerprint has changed from {old[key]} to {new[key]}"
                raise UserError(f"{self.path} holds a run with another {name}: {change}. Put it back; {OVERWRITE}")
        if old["data_fingerprint"] != new["data_fingerprint"]:
            was, is_now = (f"{meta['data_name']} (fingerprint {meta['data_fingerprint']})" for meta in (old, new))
            how = f"{was}, not {is_now}" if old["data_name"] != new["data_name"] else f"{was} has changed to {is_now}"
            raise UserError(f"{self.path} holds a run on other data or tokens: {how}. {OVERWRITE}")

    def _grows(self, old: dict[str, Any], new: dict[str, Any]) -> bool:
        (before, old_unit), (now, unit) = old["length"], new["length"]
        if unit == "steps" and old_unit != "steps":
            before, old_unit = max(self._own_steps(), default=0), unit
        if unit == old_unit and now < before:
            raise UserError(f"{self.path} holds a run of {before} {unit}, which cannot shrink to {now}. {OVERWRITE}")
        if old["length"] != new["length"]:
            notice(
                f"the run goes from {before} {old_unit} to {now} {unit}. The schedule now spans the new length, "
                f"so the learning rate may jump back up. {OVERWRITE}"
            )
        return old["length"] != new["length"]

    @contextmanager
    def new_checkpoint(self, step: int, keep_last: int, keep_steps: Container[int] = ()) -> Iterator[Path]:
        """An empty folder to fill. Older checkpoints go only when it is whole and on the disk."""
        files.sync(self.metrics)
        folder = self.checkpoint(step)
        # A damaged checkpoint is still the run's own, so its files are known by their names alone.
        with self.ledger.new_files(folder, "state.json", self.ledger.files(folder), changing=True) as draft:
            yield draft
        self._remove_checkpoints([older for older in self._own_steps()[:-keep_last] if older not in keep_steps])

    def _remove_checkpoints(self, steps: list[int]) -> None:
        self.ledger.remove([path for step in steps for path in self.ledger.files(self.checkpoint(step))])

    def new_best(self, marker: str = "config.json") -> AbstractContextManager[Path]:
        return self.ledger.new_files(self.best, marker, self.ledger.files(self.best))

    def new_model(self, marker: str = "config.json") -> AbstractContextManager[Path]:
        return self.ledger.new_files(self.final, marker, _model_files(self.final))

    def keep_held_out(self, rows: Iterable[Any]) -> None:
        """Save the validation rows for eval.py, which cannot call a config's function to make them again."""
        if not self.held_out.exists() and (rows := list(rows)):
            with self.ledger.new_files(self.path, self.held_out.name) as draft:
                files.write_rows(draft / self.held_out.name, rows)

    def mark_finished(self) -> None:
        files.write_json(self.meta, files.read_json(self.meta) | {"finished": True})

    def rewind(self, step: int) -> None:
        """Forget what happened after `step`, so that no step is recorded twice."""
        self._remove_checkpoints([later for later in self._own_steps() if later > step])
        lines = self.metrics.read_text(encoding="utf-8").splitlines(keepends=True) if self.metrics.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        files.write_text(self.metrics, "".join(kept))

    def _copies(self) -> list[Path]:
        """The folders that hold a copy of the code, the earliest first."""
        copies = [self.source, *sorted(self.source.glob("resumed-*"))]
        return [copy for copy in copies if self.ledger.files(copy / "common")]

    def warn_of_changed_code(self, config_files: list[Path]) -> bool:
        """Warn if the code or a config differs from the run's latest copy, and return whether it does."""
        changed = []
        for copy in self._copies()[-1:]:
            for name, path in _code(config_files).items():
                if not (copy / name).is_file() or (copy / name).read_bytes() != path.read_bytes():
                    changed.append(str(name))
        if changed:
            names = sorted(changed, key=lambda name: (len(Path(name).parts), name))  # the scripts first
            more = f" and {len(names) - 5} more files" if len(names) > 5 else ""
            notice(f"warning: {', '.join(names[:5])}{more} changed since this run was last started. {OVERWRITE}")
        return bool(changed)

    def keep_source(self, config_files: list[Path]) -> None:
        """Copy the code and configs that run. A resumed run warns if they changed, and keeps both."""
        code, copies = _code(config_files), self._copies()
        if copies and not self.warn_of_changed_code(config_files):
            return
        target = self.source
        if copies or self.ledger.in_the_way([target / name for name in code]):
            names = (self.source / f"resumed-{number:03}" for number in itertools.count(1))
            target = next(name for name in names if not os.path.lexists(name))
        with self.ledger.new_files(target, "model.py") as draft:
            for name, path in code.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, draft / name)


def _code(config_files: list[Path]) -> dict[Path, Path]:
    return code_files() | {Path("config", path.name): path for path in config_files}


def _was_sampled(old: dict[str, Any], base: hf.Stored) -> bool:
    """Whether a run began on this base, if it recorded only the older fingerprint of a few weights."""
    if old["base_fingerprint"] != base.sampled_fingerprint:
        return False
    # Two tunes of one model can share those few. If the first base is still there, it decides.
    first = Path(old["settings"]["init_from"]).expanduser()
    with suppress(UserError):
        if first.is_dir() and (stored := hf.find(str(first), t5=None)).folder != base.folder:
            return stored.sampled_fingerprint != base.sampled_fingerprint or stored.fingerprint == base.fingerprint
    return True
