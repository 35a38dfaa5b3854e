"""What the run behind a model tells eval.py: the data that it held out and trained on, its field names and its base."""

import filecmp
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import files, finding, hf
from common.chat.conversations import FieldSettings
from common.console import UserError, notice
from common.files import Json
from common.run_folder import RunFolder
from common.settings import FileSettings, SourceSettings
from common.sources import are_ids, shards, sort_names
from common.tables import id_rows
from common.tables.rows import Row, name_of, read_rows, rows_for
from common.tokenizer import Tokenizer
from common.upgrade import upgrade
from dataset import open_corpus

GIVEN, HELD_OUT, TRAINING = "given", "held-out", "training data"  # what is scored
_FIELDS = ("messages_field", "prompt_field", "response_field", "system_field")
_TASK_OF_STAGE = {"sft": "chat", "dpo": "preference", "seq2seq": "bleu"}


class TrainedBy(NamedTuple):
    folder: Path
    stage: str
    settings: Json
    meta: Json


def run_of(init_from: str) -> TrainedBy | None:
    """The model may be the run folder, or its best/, final/, adapter/ or a checkpoint."""
    path = Path(init_from).expanduser().absolute()
    inside = {"best", "final", "adapter", "checkpoints"}
    while not (path / "training-meta.json").exists() and (path.name in inside or path.parent.name == "checkpoints"):
        path = path.parent
    meta = upgrade(files.read_if_ours(path / "training-meta.json"))
    return TrainedBy(path, meta["stage"], meta["settings"], meta) if "stage" in meta else None


def trained_keys(*models: Any) -> np.ndarray:
    """The keys of the prompts that these models, or any that they were tuned from, were trained on."""
    runs: dict[Path, Path] = {}
    for name in models:
        while isinstance(name, str) and (run := run_of(name)) and run.folder not in runs:
            runs[run.folder] = RunFolder(str(run.folder)).trained_keys
            name = run.settings["init_from"]
    return np.concatenate([np.empty(0, np.int64), *(np.load(path) for path in runs.values() if path.exists())])


def choose(cfg: Any) -> tuple[Any, str]:
    """The settings that read what is to be scored, and what that is. Training data stand for what was held out."""
    run = run_of(cfg.init_from)
    if not (run or cfg.data):
        raise UserError("nothing to do: give --data=FILE, a folder or a glob, or --check_hf")
    share = run and cfg.data and _training_share(cfg, run)
    if not run or (cfg.data and not share):
        return with_run_fields(cfg), GIVEN
    held = (_with_text if run.stage == "pretrain" else _with_rows)(cfg, run)
    if held and share == "some":
        advice = "Give other files, or --data=None to score what the run held out"
        raise UserError(f"the run trained on files among {name_of(cfg.data)}, so their score would mislead. {advice}")
    if held:
        advice = ", as it was then. To score new or corrected rows, put them in a file of their own"
        notice(f"scoring what {run.folder} held out{advice if cfg.data and run.stage != 'pretrain' else ''}")
        return held, HELD_OUT
    if not cfg.data:
        raise UserError(f"nothing to do: {run.folder} has no held-out data for task={cfg.task}. Give --data=FILE")
    notice(f"the run held nothing out, so these scores are on its training data, {name_of(cfg.data)}")
    return with_run_fields(cfg), TRAINING


def _with_rows(cfg: Any, run: TrainedBy) -> Any:
    """`cfg`, set to read a tuned run's held-out rows as the run read them."""
    path = run.folder / "held-out.jsonl"
    if not path.exists():
        return None
    names = [*FieldSettings().values(), "seq_len", *["max_new_tokens"] * (run.stage in ("grpo", "ppo"))]
    changes = {name: run.settings[name] for name in names if name in run.settings and name not in cfg.given}
    if run.stage == "seq2seq":  # its rows are kept under fixed names
        changes = dict.fromkeys(_FIELDS)
    elif not (cfg.image_dir or changes.get("image_dir")):
        source = Path(finding.as_list(run.settings["val_data"] or run.settings["data"])[0])
        changes["image_dir"] = str(source if source.is_dir() else source.parent)
    if cfg.task == "auto" and not cfg.metrics:
        changes["task"] = _TASK_OF_STAGE.get(run.stage, "exact")
    return cfg.updated(**changes, data=[str(path)], encoding="utf-8")


def _with_text(cfg: Any, run: TrainedBy) -> Any:
    """`cfg`, set to read a pretraining run's data. They are split anew, so they must be just what they were."""
    if cfg.task not in ("auto", "text", "ids"):
        return None
    is_moved = cfg.data and not files_of(run.settings["data"], run.settings, "train")
    cfg = cfg.updated(data=cfg.data if is_moved else run.settings["data"])
    advice = "Restore them, or give their new name or other text as --data"
    try:
        now = corpus(cfg, hf.find(cfg.init_from).tokenizer)
    except UserError as error:
        raise UserError(f"the data that {run.folder} split cannot be read: {error}. {advice}") from error
    if now.val and now.fingerprint != run.meta["data_fingerprint"]:
        raise UserError(f"{now.name} has changed since {run.folder} split it, so its held-out part is lost. {advice}")
    task = "ids" if isinstance(now, id_rows.IdRows) else "text"
    return cfg.updated(task=task) if now.val else None


def corpus(cfg: Any, tokenizer: Tokenizer) -> Any:
    """`cfg.data`, read and split as the pretraining run of `cfg.init_from` did it."""
    run = run_of(cfg.init_from)
    assert run
    own = {"data": cfg.data, "cache_dir": cfg.cache_dir, "shuffle": False, "short_fraction": 0}
    own["tokenizer"] = "none" if run.settings["tokenizer"] == "none" else None
    settings = SourceSettings(data=cfg.data).updated(**run.settings | own)
    # Any length passes: rows of ids must fit into it, and text must fill it.
    return open_corpus(settings.updated(seq_len=2**31 if are_ids(settings) else 1), tokenizer)


def _training_share(cfg: Any, run: TrainedBy) -> str | None:
    """Whether `cfg.data` is "all" of the run's training data, holds "some" of them, or none."""
    if callable(cfg.data):
        return "all" if name_of(cfg.data) == run.meta["data_name"] else None
    given, names = files_of(cfg.data, vars(cfg), "test"), finding.as_list(run.settings["data"])
    validated = files_of(run.settings["val_data"], run.settings, "validation")
    texts = [text for name in names for text in files.read_if_ours(Path(name, "meta.json")).get("data", [])]
    for trained in (files_of(one, run.settings, "train") - validated for one in (names, texts)):
        if seen := _count_among(given, trained):
            return "all" if seen == len(given) == len(trained) else "some"

    # The data may have been renamed. A run knows its text by a fingerprint, and its rows by those that it held out.
    with suppress(UserError):
        if run.stage == "pretrain" and not files_of(names, run.settings, "train"):
            is_same = corpus(cfg, hf.find(cfg.init_from).tokenizer).fingerprint == run.meta["data_fingerprint"]
            return "all" if is_same else None
        if not run.settings["val_data"] and (path := run.folder / "held-out.jsonl").exists():
            held = {files.json_line(row.value) for row in read_rows(path)}
            held.difference_update(files.json_line(row.value) for row in rows_for(cfg, cfg.data, "test"))
            return None if held else "all"
    return None


def files_of(names: Any, settings: Json, split: finding.Split) -> set[Path]:
    """The files of one split, among those that still exist."""
    raw, tokens = sort_names([] if callable(names) else finding.as_list(names))
    found = [file for path in tokens for file in shards(path, "val" if split == "validation" else "train") or [path]]
    with suppress(UserError):
        found += finding.files_for(FileSettings().updated(**settings), raw, split).files
    return {path.resolve() for path in found}


def _count_among(given: set[Path], known: set[Path]) -> int:
    """How many of the given files are known ones, or copies of them."""
    by_size = defaultdict(list)
    for path in known:
        by_size[path.stat().st_size].append(path)
    others = ((path, by_size[path.stat().st_size]) for path in given - known)
    return len(given & known) + sum(any(filecmp.cmp(path, one, shallow=False) for one in ones) for path, ones in others)


def first_row(cfg: Any) -> Row | None:
    """The first readable row of `cfg.data`, unless that is text or tokens."""
    table = min(filter(finding.is_table, files_of(cfg.data, vars(cfg), "test")), default=None)
    if not (table or callable(cfg.data)):
        return None
    rows = rows_for(cfg, str(table) if table else cfg.data, "test")
    return next((row for row in rows if not isinstance(row.value, UserError)), None)


def with_run_fields(cfg: Any) -> Any:
    """`cfg` with the field names that the run used, where `cfg.data` has those fields too."""
    run = run_of(cfg.init_from)
    names = {name: run.settings[name] for name in _FIELDS if run and run.settings.get(name) and not getattr(cfg, name)}
    if not names or cfg.prompt_field or cfg.messages_field:
        return cfg
    first = first_row(cfg.updated(**names))
    fields = first.lowered() if first else {}
    return cfg.updated(**{name: one for name, one in names.items() if one.lower() in fields})


def base_of(init_from: str) -> str:
    """The name of the model that this one was tuned from."""
    run = run_of(init_from)
    if run and (name := run.settings["init_from"]):
        check_base(run, hf.find(name), f"--compare={name} compares with it as it is now")
        return name
    if not (adapter := hf.find(init_from).adapter):
        raise UserError(f"{init_from} records no model that it was tuned from. Name one, as in --compare=out/base")
    return adapter.base_name


def check_base(run: TrainedBy, base: hf.Stored, advice: str) -> None:
    if upgrade(run.meta, base)["base_fingerprint"] != base.fingerprint:
        raise UserError(f"the base {base.folder} has changed since {run.folder} was tuned from it. {advice}")
