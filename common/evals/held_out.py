"""What the run behind a model tells eval.py and generate.py: its held-out rows, its field names and its base."""

from pathlib import Path
from typing import Any, NamedTuple

from common import files, finding
from common.chat.conversations import FieldSettings, lowered
from common.console import UserError, notice
from common.tables.rows import name_of, rows_of

_FIELDS = ("messages_field", "prompt_field", "response_field", "system_field")


class TrainedBy(NamedTuple):
    folder: Path
    stage: str
    settings: dict[str, Any]
    data_name: str


def run_of(init_from: str) -> TrainedBy | None:
    """The model may be the run folder, or its best/, final/, adapter/ or a checkpoint."""
    path = Path(init_from).expanduser().absolute()
    inside = {"best", "final", "adapter", "checkpoints"}
    while not (path / "training-meta.json").exists() and (path.name in inside or path.parent.name == "checkpoints"):
        path = path.parent
    meta = files.read_if_ours(path / "training-meta.json")
    return TrainedBy(path, meta["stage"], meta["settings"], meta["data_name"]) if "stage" in meta else None


def with_rows(cfg: Any, run: TrainedBy) -> Any:
    """`cfg`, set to read a tuned run's held-out rows as the run read them."""
    path = run.folder / "held-out.jsonl"
    if not path.exists():
        raise UserError(f"{run.folder} has kept no held-out rows. Give --data=FILE")
    names = [] if run.stage == "seq2seq" else [*FieldSettings().values(), "seq_len"]  # a T5's have fixed names
    changes = {name: run.settings[name] for name in names if name in run.settings and name not in cfg.given}
    if run.stage in ("grpo", "ppo") and "max_new_tokens" not in cfg.given:
        changes["max_new_tokens"] = run.settings["max_new_tokens"]
    if run.stage == "seq2seq":
        changes = dict.fromkeys(_FIELDS)
    elif not (cfg.image_dir or changes.get("image_dir")):
        source = Path(finding.as_list(run.settings["val_data"] or run.settings["data"])[0])
        changes["image_dir"] = str(source if source.is_dir() else source.parent)
    notice(f"scoring the rows that the run held out: {path}")
    return cfg.updated(**changes | {"data": [str(path)], "encoding": "utf-8"})


def with_run_fields(cfg: Any) -> Any:
    """`cfg` with the field names that the run used, where `cfg.data` has those fields too."""
    run = run_of(cfg.init_from)
    names = {name: run.settings[name] for name in _FIELDS if run and run.settings.get(name)}
    if not (names and cfg.data) or cfg.prompt_field or cfg.messages_field:
        return cfg
    if not callable(cfg.data):
        paths = finding.select(finding.as_list(cfg.data), cfg.encoding, cfg.split("test")).files
        if not any(finding.suffix(path) in finding.TABLES for path in paths):
            return cfg
    first = next(rows_of(cfg.data, None, cfg.encoding, cfg.split("test"), set(names.values())), None)
    fields = lowered(first.value) if first and isinstance(first.value, dict) else {}
    present = {name: one for name, one in names.items() if one.lower() in fields and not getattr(cfg, name)}
    return cfg.updated(**present)


def warn_if_trained_on(cfg: Any) -> None:
    run = run_of(cfg.init_from)
    if not run or run.stage == "pretrain" or name_of(cfg.data) != run.data_name:
        return
    if callable(cfg.data) or not finding.select(finding.as_list(cfg.data), cfg.encoding, cfg.split("test")).report:
        notice(f"warning: the run trained on {run.data_name}. --data=None scores only the rows that it held out")


def base_of(init_from: str) -> str:
    run = run_of(init_from)
    if run and run.settings["init_from"]:
        return run.settings["init_from"]
    path = Path(init_from).expanduser() / "adapter_config.json"
    adapter = files.read_json(path) if path.exists() else {}
    if not adapter.get("base_model_name_or_path"):
        raise UserError(f"{init_from} records no model that it was tuned from. Name one, as in --compare=out/base")
    return adapter["base_model_name_or_path"]
