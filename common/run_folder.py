"""The files of a run, and whether a command continues them or starts afresh."""

import itertools
import json
import os
import platform
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, console, experiment, files, manifest, source
from common.build import Plan
from common.console import UserError, notice, say
from common.experiment import OVERWRITE
from common.files import Json
from common.settings import RunSettings
from common.stored import ADAPTER_CONFIG
from common.upgrade import list_files, upgrade

# What a reader would take for a part of a model. No such file may stay beside a new model, whoever wrote it.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "flatlm.json", "vision.json", "adapter_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("model.safetensors*", "model-*-of-*.safetensors", "adapter_model*.safetensors*", "projector*.safetensors*"),
)
_OTHER_TOOLS = ("*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.gguf", "pytorch_model*", "checkpoint-*", "global_step*")
_GITIGNORE = """\
# flatlm: git and `hf upload` send only the model. The files below can hold your data and configs.
/best/
/checkpoints/
/source/
/tensorboard/
/replaced-*/
*.jsonl
.*.flatlm.*
/trained-keys.npy
/log.txt
/training-meta.json
/reference.safetensors
/before-upgrade.zip
/.flatlm-*.json
/.lock
.*.new/
"""


def _model_files(folder: Path) -> list[Path]:
    parts = (folder, folder / "adapter", folder / "critic")
    return [path for part in parts for pattern in _MODEL_FILES for path in part.glob(pattern)]


def _steps(paths: Iterable[Path]) -> list[int]:
    """The steps of the checkpoints that these files lie in."""
    return sorted({int(path.parent.name[5:]) for path in paths if re.fullmatch(r"step-\d{6,}", path.parent.name)})


def branch_point(name: str) -> Path:
    """The checkpoint that `branch_from` names. Of a run folder, that is the newest."""
    path, run = Path(name).expanduser(), RunFolder(name)
    if (path / "state.json").exists():
        return path
    if steps := run.checkpoint_steps():
        return run.checkpoint(steps[-1])
    if others := ", ".join(sorted(other.name for other in path.parent.glob("step-*"))):
        raise UserError(f"branch_from={name} is no checkpoint. Beside it are {others}. keep_steps keeps others")
    raise UserError(f"branch_from={name} is no checkpoint. Name one, as RUN/checkpoints/step-000500")


class RunFolder:
    """Every process may use the paths. Only the one that has called `open` writes."""

    def __init__(self, out_dir: str, final_folder: bool = False) -> None:
        self.path = Path(out_dir).expanduser()
        self.final = self.path / "final" if final_folder else self.path
        self.meta = self.path / "training-meta.json"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "log.txt"
        self.best = self.path / "best"
        self.held_out = self.path / "held-out.jsonl"
        self.trained_keys = self.path / "trained-keys.npy"  # hashes of the prompts that are trained on
        self.reference = self.path / "reference.safetensors"  # DPO's scores of the starting model
        self.source = self.path / "source"
        self.manifest = manifest.Manifest(self.path, "run")
        self._start: tuple[RunSettings, Json] | None = None  # the command, until it is recorded
        self.record: Json = {}  # what each checkpoint holds of the run's record

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def checkpoint_steps(self) -> list[int]:
        return _steps(self.path.glob("checkpoints/step-*/state.json"))

    def _own_steps(self) -> list[int]:
        return _steps(self.manifest.files(self.path / "checkpoints"))

    def _has_model(self) -> bool:
        return any((self.final / name).exists() for name in ("config.json", "adapter_config.json"))

    def best_score(self) -> dict[str, float]:
        """The score of the model in best/, which may come from a later step than the checkpoint."""
        path = self.best / "score.json"
        return files.read_json(path) if self.manifest.owns(path) else {}

    def _read_meta(self) -> Json:
        """The content of training-meta.json. It is empty if the file is missing, or is the run's own and damaged."""
        if not self.meta.exists():
            return {}
        try:
            files.read_json(self.meta)
        except UserError as error:
            if self.manifest.owns(self.meta):
                return {}
            raise UserError(f"{error}. Remove the run by hand, or choose another out_dir") from error
        return files.read_versioned(self.meta)

    def earlier(self, overwrite: bool) -> Json:
        """The record of the run that a command would go on with. It is empty if the command starts afresh."""
        old = self._read_meta()
        has_results = self.checkpoint_steps() or self.best_score() or self._has_model() or old.get("finished")
        if overwrite or old.get("discarded") or not has_results:
            return {}
        if not old and self.manifest.files():
            raise UserError(f"{self.meta} is missing or damaged, so the run cannot go on. {OVERWRITE}")
        return old

    @contextmanager
    def open(self, stage: str, plan: Plan, vision_tower: str | None) -> Iterator[tuple[Path | None, bool]]:
        """Lock the folder and record the command. Yields the checkpoint to go on from, and whether the run is finished.

        Every refusal comes before the first change to what the run has saved.
        """
        cfg = plan.cfg
        new, inputs = experiment.describe(stage, plan, vision_tower)
        self.record = {name: new[name] for name in experiment.IN_CHECKPOINT}
        parent = None
        if cfg.branch_from and (cfg.overwrite or not self.checkpoint_steps()):
            inputs["branch_from"] = parent = branch_point(cfg.branch_from)
            experiment.check_branch(parent, new, plan)
        logs = [self.meta, self.metrics, self.log]
        data = {"data": cfg.data, "val_data": cfg.val_data}
        manifest.refuse_inputs([*logs, self.source / "model.py"], data, self.path)
        self._refuse_other_tools()

        with manifest.claim(self.path, "run") as self.manifest:
            for folder in (self.path / "checkpoints", self.source):
                files.recover(folder)
            if "settings" in self._read_meta():
                list_files(self.manifest)
            old = upgrade(self.earlier(cfg.overwrite), plan.base)
            if old:
                experiment.check_same(self.path, old, new, cfg.values().keys() - cfg.FREE, OVERWRITE)
            if old and old["length"] != new["length"]:
                experiment.check_longer(self.path, old, new, max(self._own_steps(), default=0))
            elif old and old["finished"] and self._has_model():
                self._write_gitignore()
                self._warn_of_changed_code(cfg)
                say(f"{self.path} is finished. A greater length extends it; {OVERWRITE}")
                yield None, True
                return
            resume = self._resume_point() if old else None
            at_risk = self.manifest.files() + self._results()
            if old:  # its copies of the code stay
                at_risk = [path for path in at_risk if self.source not in path.parents]
            manifest.refuse_inputs(at_risk, inputs | {"script": source.ROOT / "model.py"}, self.path)
            if cfg.check_disk:
                self._check_space(plan.disk_bytes())

            if not old:
                self._discard()
            self._write_gitignore()
            self.manifest.reserve(logs)
            self._kept_steps = sorted({*cfg.keep_steps, *old.get("kept_steps", [])})
            versions = {"python": platform.python_version(), "torch": torch.__version__}
            status = {"kept_steps": self._kept_steps, "versions": versions, "finished": False}
            self._start = cfg, new | status
            console.log.attach(self.log)
            try:
                if not resume:  # or else only once the checkpoint has loaded, which other code may refuse
                    self._record_start()
                self._keep_split(plan.data)
                yield resume or parent, False
            finally:
                console.log.attach(None)

    def _record_start(self) -> None:
        if self._start:
            (cfg, record), self._start = self._start, None
            files.write_versioned(self.meta, record)
            self._keep_source(cfg)

    def _refuse_other_tools(self) -> None:
        if self._read_meta() or self.manifest.files():
            return
        for folder in (self.path, self.path / "final", self.best, self.path / "checkpoints"):
            if found := [path for pattern in _OTHER_TOOLS for path in folder.glob(pattern)] + _model_files(folder):
                name = found[0].relative_to(self.path)
                raise UserError(f"{self.path} holds {name}, which no flatlm run wrote. Choose another out_dir")

    def _resume_point(self) -> Path | None:
        resume = checkpoint.newest_whole([self.checkpoint(step) for step in self._own_steps()])
        if self._has_model() and not resume:
            raise UserError(f"{self.path} has no checkpoint to go on from. Use it as init_from, or: {OVERWRITE}")
        return resume

    def _check_space(self, needed: int) -> None:
        room = shutil.disk_usage(self.path).free + sum(path.stat().st_size for path in self.manifest.files())
        if needed > room:
            raise UserError(
                f"the run needs up to {needed / 1e9:.2f} GB in {self.path}, which has room for {room / 1e9:.2f}. "
                "Free some space, lower keep_last, choose another out_dir, or set --check_disk=False"
            )

    def _results(self) -> list[Path]:
        """The files that would pass for this run's results, whoever wrote them."""
        found = [self.held_out, self.trained_keys, self.reference, self.best / "score.json"]
        found += self.source.glob("resumed-*")
        found += [*self.path.glob("checkpoints/step-*/state.json"), *(self.source / name for name in source.CODE)]
        for folder in (self.path, self.path / "final", self.best, *self.path.glob("checkpoints/step-*")):
            found += _model_files(folder)
        return [path for path in found if os.path.lexists(path)]

    def _discard(self) -> None:
        self.manifest.reserve([self.meta])
        files.write_versioned(self.meta, {"discarded": True})  # a kill from here on leaves nothing to resume
        self.manifest.remove(path for path in self.manifest.files() if path != self.meta)
        self.manifest.make_room(self._results())

    def _write_gitignore(self) -> None:
        """The lines are added once, so that the user's own lines and later changes stay."""
        path = self.path / ".gitignore"
        if not path.exists():
            files.write_text(path, _GITIGNORE)
        elif b"# flatlm:" not in path.read_bytes():
            with files.writing(path), path.open("a", encoding="utf-8") as file:
                file.write(f"\n{_GITIGNORE}")

    def _warn_of_changed_code(self, cfg: RunSettings) -> bool:
        """Warn if the code or a config differs from the run's latest copy, and return whether it does."""
        if not (copy := source.latest_copy(self.path)):
            return False
        code = source.with_configs(cfg.config_files)
        changed = [name for name in code if not (copy / name).is_file() or (copy / name).read_bytes() != code[name]]
        if changed:
            changed.sort(key=lambda name: len(name.parts))  # the scripts first
            notice(f"warning: {files.listing(changed)} changed since this run was last started. {OVERWRITE}")
        return bool(changed)

    def _keep_source(self, cfg: RunSettings) -> None:
        """Copy the code and configs that run. If they have changed since the last start, both copies are kept."""
        target = self.source
        if self._warn_of_changed_code(cfg):
            candidates = (self.source / f"resumed-{number:03}" for number in itertools.count(1))
            target = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        elif source.latest_copy(self.path):
            return
        with self.manifest.new_files(target, "model.py") as draft:
            source.write(draft, source.with_configs(cfg.config_files))

    def _keep_split(self, data: Any) -> None:
        """For eval.py, which cannot call a config's function again, and may be given a sheet that was edited since."""
        if not self.manifest.owns(self.held_out) and (rows := list(getattr(data, "held_out_rows", list)())):
            with self.new_file(self.held_out) as draft:
                files.write_rows(draft / self.held_out.name, rows)
        if not self.manifest.owns(self.trained_keys) and hasattr(data, "trained_keys"):
            with self.new_file(self.trained_keys) as draft:
                np.save(draft / self.trained_keys.name, np.unique(data.trained_keys))

    def rewind(self, step: int) -> None:
        """Forget what happened after `step`, so that no step is recorded twice."""
        self._record_start()
        self._remove_checkpoints([later for later in self._own_steps() if later > step])
        lines = self.metrics.read_text(encoding="utf-8").splitlines(keepends=True) if self.metrics.exists() else []
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        files.write_text(self.metrics, "".join(kept))

    @contextmanager
    def new_checkpoint(self, step: int, keep_last: int) -> Iterator[Path]:
        """An empty folder to fill. Older checkpoints go only when it is whole and on the disk."""
        files.sync(self.metrics)
        folder = self.checkpoint(step)
        stale = self.manifest.files(folder) + _model_files(folder)
        # A damaged checkpoint is still the run's own, so its files are known by their names alone.
        with self.manifest.new_files(folder, "state.json", stale, changing=True) as draft:
            yield draft
        self._remove_checkpoints([older for older in self._own_steps()[:-keep_last] if older not in self._kept_steps])

    def _remove_checkpoints(self, steps: list[int]) -> None:
        self.manifest.remove(path for step in steps for path in self.manifest.files(self.checkpoint(step)))

    def new_model(self, folder: Path, whole: bool) -> AbstractContextManager[Path]:
        """For `final` or `best`, which get a whole model or else an adapter."""
        stale = self.manifest.files(folder) if folder == self.best else []
        return self.manifest.new_files(folder, "config.json" if whole else ADAPTER_CONFIG, stale + _model_files(folder))

    def new_file(self, path: Path) -> AbstractContextManager[Path]:
        """An empty folder, in which to write a file of this name."""
        return self.manifest.new_files(path.parent, path.name)

    @contextmanager
    def new_tensorboard_log(self) -> Iterator[None]:
        """TensorBoard names its file itself. The one that appears meanwhile is the run's."""
        before = set(self.path.glob("tensorboard/*"))
        yield
        self.manifest.add(dict.fromkeys(set(self.path.glob("tensorboard/*")) - before))

    def mark_finished(self) -> None:
        files.write_json(self.meta, files.read_json(self.meta) | {"finished": True})


def begun_adapter(cfg: Any) -> Json:
    """The adapter_config.json of the checkpoint that this command would resume or branch from, if any."""
    if not isinstance(cfg, RunSettings):
        return {}
    run = RunFolder(cfg.out_dir)
    if (steps := run.checkpoint_steps()) and not cfg.overwrite:
        folder = run.checkpoint(steps[-1])
    elif cfg.branch_from:
        folder = branch_point(cfg.branch_from)
    else:
        return {}
    return next(map(files.read_json, folder.rglob(ADAPTER_CONFIG)), {})
