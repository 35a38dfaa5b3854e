"""Score a model on text, conversations or a benchmark. The last line of the output is one JSON object.

    python eval.py --init_from=out/books --data=other.txt
    python eval.py --init_from=out/chat --compare --out=scores.jsonl
    python eval.py --init_from=out/chat --data=arc-easy.jsonl --limit=300
    python eval.py --init_from=out/small --check_hf

Without --data, or given its training data, a run is scored on what it held out. Other text and .bin files are scored
whole. Of a prepared folder, the validation part is scored; of a folder with splits, the test or else the validation.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import common  # noqa: F401  # isort: skip  (it reads the code at once, before the slow import of torch)

import torch

from common import files, hf, manifest, parallel
from common.chat import chat
from common.cli import launch
from common.console import UserError, say
from common.evals import drift, held_out, report, tasks
from common.evals.hf_check import compare_with_transformers
from common.evals.report import Report
from common.files import Json
from common.inference.answers import open_model
from common.inference.bulk import RowsSettings, check_out
from common.inference.translation import BleuSettings
from common.parallel import World
from common.rl.rewards import Reward, Rewards, weights_of
from common.tables.rows import RowSource

_Task = Literal["auto", "text", "ids", "chat", "preference", "choice", "last_word", "exact", "bleu"]


@dataclass
class Settings(BleuSettings, RowsSettings):
    data: RowSource = None  # files, folders or globs, or a function in a config; None: the run's held-out data
    task: _Task = "auto"  # what to measure; auto chooses from the model and the fields of the rows
    compare: bool | str = False  # also score the base model of this run, or another model that you name
    # with compare: a text file with a general prompt on each line, for `drift`; None: flatlm's own; empty: no drift
    drift_prompts: str | None = None
    metric: Reward | None = None  # in a config: metric(prompts, completions, **columns) scores the model's answers
    reward: Rewards = None  # a training recipe's reward serves as the metric
    reward_weights: list[float] | None = None  # one for each reward function
    limit: int | None = None  # score only the first rows of a chat or benchmark file
    text_field: str = "text"  # the field or column that holds the text in a table
    # give none to score token files without checking which tokenizer made them
    tokenizer: Literal["none"] | None = None
    seq_len: int | None = None  # the most tokens in a row or window; None: the model's context, for text up to 2,048
    # rows or answers per batch; None: the rows that fill 2,048 tokens, or 32 answers
    micro_batch_size: int | None = None
    max_new_tokens: int = 256
    out: str | None = None  # write each row's prompt, expected answer, completion and score to this JSONL file
    check_hf: bool = False  # check that transformers computes the same ids and logits from the folder

    MAIN = ["init_from", "data", "compare", "out", "task", "metric", "system", "limit", "max_new_tokens"]

    def __post_init__(self) -> None:
        super().__post_init__()
        weights_of(self.reward, self.reward_weights)
        if self.drift_prompts and not self.compare:
            raise UserError("drift is measured from a base: add --compare")

    @property
    def metrics(self) -> Rewards:
        return self.metric or self.reward


def evaluate(name: str, cfg: Settings, world: World, kind: str, base: Report | None = None) -> Report:
    """The model is loaded here, so that a comparison holds only one at a time. `base` has the base's replies."""
    world = replace(world, switched_off=set())
    model, tokenizer = open_model(name, cfg, world)
    task = tasks.choose(cfg, model)
    found = Report({"task": task, "data": kind})
    evaluation = tasks.Evaluation(cfg, world, model, tokenizer, found, is_base=name != cfg.init_from)
    with world.autocast():
        getattr(evaluation, task)()
        if cfg.compare and cfg.drift_prompts != "" and chat.of_model(tokenizer):
            if base:
                drift.measure(evaluation.lm, base.replies, found)
            else:
                found.replies = drift.base_replies(evaluation.lm, drift.prompts_of(cfg))
    return found


def compare(name: str, cfg: Settings, world: World, kind: str) -> Report:
    """Score the base too, with the tuned model's system prompt and template arguments if it can chat."""
    ours, theirs = (hf.find(one).tokenizer for one in (cfg.init_from, name))
    same_tokens = len(ours.vocab.items() - theirs.vocab.items()) <= len(ours.special)
    run = held_out.run_of(cfg.init_from)
    changes: Json = {"system": ours.system if cfg.system is None else cfg.system}
    if theirs.kind == "none" or not chat.of_model(theirs):
        changes = dict.fromkeys(["system", "chat_template", "template_args", "tools"])
    elif run and name == run.settings["init_from"] and not run.settings.get("chat_template"):
        changes["template_args"] = cfg.template_args or run.settings.get("template_args")
    if not theirs.vocab.items() <= ours.vocab.items():  # a KL needs one vocabulary
        cfg = cfg.updated(drift_prompts="")
    base = evaluate(name, cfg.updated(**changes), world, kind)
    tuned = evaluate(cfg.init_from, cfg, world, kind, base)
    if "drift" in tuned.scores:
        base.scores["drift"] = 0.0

    say(report.side_by_side(tuned, base))
    say(f"base:  {name}\ntuned: {cfg.init_from}\n")
    say(report.table({"base": base, "tuned": tuned}, same_tokens))
    tuned.scores["base"] = base.scores
    for row, other in tuned.pairs(base):
        row |= {f"base_{key}": other[key] for key in ("completion", "score", "stopped")}
    return tuned


def score(cfg: Settings, world: World) -> Json:
    base = held_out.base_of(cfg.init_from) if cfg.compare is True else cfg.compare
    drift.prompts_of(cfg)  # a bad file fails before the slow part
    check_out(cfg)
    cfg, kind = held_out.choose(cfg)
    check_out(cfg)  # the data may now be the run's own
    found = compare(base, cfg, world, kind) if base else evaluate(cfg.init_from, cfg, world, kind)
    if "job" in found.scores and not base:
        say(report.table({"model": found}))
    if cfg.out and world.is_main:
        with manifest.new_file(Path(cfg.out).expanduser()) as draft:
            files.write_rows(draft, found.rows)
    return found.scores


def main(cfg: Settings) -> None:
    with parallel.start(cfg) as world, torch.no_grad():
        only_checks = cfg.check_hf and not (cfg.data or cfg.compare or cfg.out)
        results = {} if only_checks else score(cfg, world)
        if cfg.check_hf:
            results |= compare_with_transformers(cfg.init_from)
        say(json.dumps(results))
    if not results.get("hf_matches", True):
        raise UserError(f"transformers computes something else from {cfg.init_from} than this code does")


if __name__ == "__main__":
    launch(main, Settings)
