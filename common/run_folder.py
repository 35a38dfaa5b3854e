"""The files of a run: who may write them, and whether a command continues them or starts afresh."""

import json
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from common import checkpoint, files
from common.console import UserError, notice
from common.settings import ROOT

OVERWRITE = "--overwrite starts afresh, or choose another out_dir"
_FOLDERS = ("best", "final", "checkpoints", "source", "tensorboard")
_MODEL_FILE = re.compile(
    r"(config|generation_config|flatlm|tokenizer|tokenizer_config|vision)\.json|adapter|critic|projector\.safetensors"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_FOREIGN = ("*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.gguf", "pytorch_model*", "checkpoint-*", "global_step*")


def _model_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _MODEL_FILE.fullmatch(path.name)]


class RunFolder:
    def __init__(self, out_dir: str, final_folder: bool = False) -> None:
        self.path = Path(out_dir).expanduser()
        self.final = self.path / "final" if final_folder else self.path
        self.meta = self.path / "training-meta.json"
        self.metrics = self.path / "metrics.jsonl"
        self.best = self.path / "best"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def checkpoint_steps(self) -> list[int]:
        names = (path.name for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{6,}", name))

    def earlier(self, overwrite: bool) -> dict[str, Any]:
        """The record of the run that a command would go on with. It is empty if the command starts afresh."""
        old = files.read_versioned(self.meta) if self.meta.exists() and not overwrite else {}
        has_results = self.checkpoint_steps() or self.best.exists() or self._has_model() or old.get("finished")
        return old if has_results and not old.get("discarded") else {}

    def _has_model(self) -> bool:
        return (self.final / "config.json").exists()

    def _written(self) -> list[Path]:
        """What a run writes, apart from training-meta.json. Other files in the folder are the user's."""
        names = (*_FOLDERS, "metrics.jsonl", "log.txt", "reference.safetensors")
        return [path for path in self.path.glob("*") if path.name in names] + _model_files(self.path)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder. The system releases the lock when the process dies, however it dies."""
        if self.meta.exists():
            files.read_versioned(self.meta)
        elif found := self._written() + [path for pattern in _FOREIGN for path in self.path.glob(pattern)]:
            raise UserError(f"{self.path} holds {found[0].name}, which no flatlm run wrote. Choose another out_dir")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=2)  # a killed run may take a moment to go
        except Timeout:
            raise UserError(f"another run is writing {self.path}. Stop it, or choose another out_dir") from None
        with lock:
            for parent in (self.path, self.path / "checkpoints"):
                files.recover(parent)
            yield

    def open(self, meta: dict[str, Any], free: set[str], overwrite: bool, disk_bytes: int) -> tuple[Path | None, bool]:
        """Record this command. Returns the checkpoint to resume from, and whether the run is finished.

        Settings outside `free` must be those that the run began with.
        """
        old, resume = self.earlier(overwrite), None
        if not old:
            self._check_space(disk_bytes)
            self._check_not_input(meta["settings"].get("init_from"))
            files.write_versioned(self.meta, {"discarded": True})  # a kill from here on leaves nothing to resume
            for path in self._written():
                files.remove(path)
        else:
            self._check_same(old, meta, free)
            if not self._grows(old, meta) and old["finished"] and self._has_model():
                return None, True
            self._check_space(disk_bytes)
            resume = checkpoint.newest_whole([self.checkpoint(step) for step in self.checkpoint_steps()])
            if self._has_model() and not resume:
                raise UserError(f"{self.path} has no checkpoint to go on from. Use it as init_from, or: {OVERWRITE}")
        versions = {"python": platform.python_version(), "torch": torch.__version__}
        files.write_versioned(self.meta, meta | {"versions": versions, "finished": False})
        return resume, False

    def _check_space(self, needed: int) -> None:
        paths = (path for top in self._written() for path in (top, *top.rglob("*")))
        room = shutil.disk_usage(self.path).free + sum(path.stat().st_size for path in paths if path.is_file())
        if needed > room:
            raise UserError(
                f"the run needs up to {needed / 1e9:.2f} GB in {self.path}, which has room for {room / 1e9:.2f}. "
                "Free some space, lower keep_last, choose another out_dir, or set --check_disk=False"
            )

    def _check_not_input(self, init_from: str | None) -> None:
        if init_from and Path(init_from).expanduser().resolve().is_relative_to(self.path.resolve()):
            raise UserError(f"init_from={init_from} lies in out_dir, and would be lost. Choose another out_dir")

    def _check_same(self, old: dict[str, Any], new: dict[str, Any], free: set[str]) -> None:
        before, now = old["settings"], new["settings"]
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
        if old["data_fingerprint"] != new["data_fingerprint"]:
            was, is_now = (f"{meta['data_name']} (fingerprint {meta['data_fingerprint']})" for meta in (old, new))
            how = f"{was}, not {is_now}" if old["data_name"] != new["data_name"] else f"{was} has changed to {is_now}"
            raise UserError(f"{self.path} holds a run on other data or tokens: {how}. {OVERWRITE}")

    def _grows(self, old: dict[str, Any], new: dict[str, Any]) -> bool:
        (before, old_unit), (now, unit) = old["length"], new["length"]
        if unit == "steps" != old_unit:
            before, old_unit = max(self.checkpoint_steps(), default=0), unit
        if unit == old_unit and now < before:
            raise UserError(f"{self.path} holds a run of {before} {unit}, which cannot shrink to {now}. {OVERWRITE}")
        if old["length"] != new["length"]:
            notice(
                f"the run goes from {before} {old_unit} to {now} {unit}. The schedule now spans the new length, "
                f"so the rate may jump back up. {OVERWRITE}"
            )
        return old["length"] != new["length"]

    @contextmanager
    def new_checkpoint(self, step: int, keep_last: int) -> Iterator[Path]:
        """An empty folder to fill. Older checkpoints go only when it is whole and on the disk."""
        files.sync(self.metrics)
        with files.new_folder(self.checkpoint(step)) as draft:
            yield draft
        for older in self.checkpoint_steps()[:-keep_last]:
            files.remove(self.checkpoint(older))

    def new_model(self) -> AbstractContextManager[Path]:
        return files.new_files(self.final, "config.json", replaces=_model_files(self.final))

    def mark_finished(self) -> None:
        files.write_json(self.meta, files.read_json(self.meta) | {"finished": True})

    def rewind(self, step: int) -> None:
        """Forget what happened after `step`, so that each step stands once."""
        for later in self.checkpoint_steps():
            if later > step:
                files.remove(self.checkpoint(later))
        lines = self.metrics.read_text(encoding="utf-8").splitlines(keepends=True) if self.metrics.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        files.write_text(self.metrics, "".join(kept))

    def keep_source(self, config_files: list[Path]) -> None:
        """Copy the code and configs that run. A resumed run warns if they changed, and keeps both."""
        code = {path.relative_to(ROOT): path for path in [*ROOT.glob("*.py"), *ROOT.glob("common/*.py")]}
        code |= {Path("config", path.name): path for path in config_files}
        copies = [self.path / "source", *sorted(self.path.glob("source/resumed-*"))]
        if copies[0].exists():
            last = {name: copies[-1] / name for name in code}
            same = (name for name in code if last[name].exists() and last[name].read_bytes() == code[name].read_bytes())
            if not (changed := sorted(map(str, set(code) - set(same)))):
                return
            notice(f"warning: {', '.join(changed)} changed since this run was last started. {OVERWRITE}")
        target = copies[0] / f"resumed-{len(copies):03}" if copies[0].exists() else copies[0]
        with files.new_folder(target) as draft:
            for name, path in code.items():
                (draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, draft / name)
