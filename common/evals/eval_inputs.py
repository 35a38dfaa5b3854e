"""What eval.py scores when the user leaves it open: which data, by which task, and with which settings for the base."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import finding, hf
from common.chat import chat
from common.console import UserError, notice
from common.evals import held_out, scored_rows, tasks
from common.sources import are_ids, sort_names
from common.tables import records
from common.tables.rows import named_fields, rows_for
from common.upgrade import FORMER_READING

_TASK_OF_STAGE = {"sft": "chat", "dpo": "preference", "seq2seq": "bleu"}


def data_of_run(cfg: Any) -> dict[str, Any]:
    """The settings by which a pretraining run read and split its text."""
    run = held_out.run_of(cfg.init_from)
    if not run or run.stage != "pretrain" or cfg.task not in ("auto", "text"):
        raise UserError("nothing to do: give --data=FILE, a folder or a glob, or --check_hf")
    stored = FORMER_READING | {"data_tokens": None} | run.settings
    names = ("data", "data_weights", "data_tokens", "val_data", "val_fraction", "text_field", "encoding", "use_splits")
    return {name: stored[name] for name in names} | {"tokenizer": "none" if stored["tokenizer"] == "none" else None}


def with_data(cfg: Any) -> Any:
    """The settings, completed by what the model's run has recorded. Mistakes show before the model loads."""
    run = held_out.run_of(cfg.init_from)
    if cfg.data:
        held_out.warn_if_trained_on(cfg)
        cfg = held_out.with_run_fields(cfg)
    elif run and run.stage != "pretrain":
        cfg = held_out.with_rows(cfg, run)
        if cfg.task == "auto" and not cfg.metric:
            cfg = cfg.updated(task=_TASK_OF_STAGE.get(run.stage, "exact"))
    else:
        data_of_run(cfg)  # raises if there is nothing to score
    if cfg.out:
        names = [] if callable(cfg.data) else finding.as_list(cfg.data)
        scored_rows.check_out(Path(cfg.out), finding.find_files(sort_names(names)[0], cfg.encoding)[0])
    return cfg


def detect_task(cfg: Any, t5: bool) -> str:
    if t5 and cfg.task in ("auto", "bleu"):
        return "bleu"
    if t5 or cfg.task == "bleu" or cfg.num_beams > 1:
        raise UserError("a T5 is scored by task=bleu, and only a T5 takes that task and num_beams")
    if cfg.metric and cfg.task not in ("auto", "chat", "exact"):
        raise UserError(f"metric scores the answers that the model writes, and under task={cfg.task} it writes none")
    if cfg.task != "auto":
        return cfg.task
    if cfg.metric:
        return "exact"
    if cfg.messages_field or cfg.prompt_field or cfg.response_field:
        return "chat"
    rows: Iterable[records.Row]
    if callable(cfg.data):
        rows = rows_for(cfg, cfg.data, "test")
    elif cfg.data and are_ids(cfg, "test"):
        return "ids"
    else:
        raw, tokens = sort_names(finding.as_list(cfg.data))
        paths = finding.select(raw, cfg.encoding, cfg.split("test")).files
        tables = [path for path in paths if finding.suffix(path) in finding.TABLES]
        rows = records.read_rows(tables[0], None, cfg.encoding, named_fields(cfg)) if tables and not tokens else []
    first = next((row for row in rows if not isinstance(row.value, UserError)), None)
    return tasks.detect(first, cfg.text_field) if first else "text"


def for_base(cfg: Any, base: str) -> Any:
    """The base gets the tuned model's system prompt and template arguments, if it can chat."""
    tuned, other = (hf.find(name, t5=None).tokenizer for name in (cfg.init_from, base))
    if len(tuned.vocab.items() - other.vocab.items()) > len(tuned.special):
        notice("warning: the two models have different tokenizers, so their losses per token cannot be compared")
    if other.kind == "none" or not chat.of_model(other):
        return cfg.updated(system=None, chat_template=None, template_args=None)
    if cfg.system is None:
        cfg = cfg.updated(system=tuned.system)
    run = held_out.run_of(cfg.init_from)
    if run and not cfg.template_args and not run.settings.get("chat_template") and base == run.settings["init_from"]:
        cfg = cfg.updated(template_args=run.settings.get("template_args"))
    return cfg
