"""`drift`: how far tuning has moved a model from its base on general prompts, as a KL divergence in nats a token."""

from pathlib import Path
from typing import Any

from common import finding
from common.chat import general, retention
from common.chat.packing import PackSettings
from common.chat.retention import Reply
from common.console import UserError, counted, notice
from common.evals.report import Report
from common.inference.answers import Answerer

_REPLY_TOKENS, _TOP = 48, 1024
_SHOWN = 3  # of the first prompts
# Rows are padded. eval.py does not try whether packing is exact for a model, and in some families it leaks.
_PACKING = PackSettings(micro_batch_tokens=1024, packing=False)


def prompts_of(cfg: Any) -> list[str]:
    if not cfg.drift_prompts:
        return general.MEASURED
    lines = finding.read_lines(Path(cfg.drift_prompts).expanduser(), cfg.encoding)
    prompts = list(dict.fromkeys(filter(None, map(str.strip, lines))))
    if not prompts:
        raise UserError(f"drift_prompts={cfg.drift_prompts} is empty. Write one prompt on each line")
    if retained := set(prompts) & set(general.RETAINED):
        raise UserError(f"drift_prompts has {min(retained)!r}, on which `retain` trains. Leave it out")
    return prompts


def base_replies(lm: Answerer, prompts: list[str]) -> list[Reply]:
    assert lm.chat
    replies = retention.replies_of(lm.model, lm.chat, prompts, _REPLY_TOKENS, _TOP, _PACKING, lm.world)
    if count := len(prompts) - len(replies):
        notice(f"drift leaves out {counted(count, 'prompt')}, for which the base lacks the context or the characters")
    return replies


def measure(lm: Answerer, replies: list[Reply], report: Report) -> None:
    """Add the drift to the tuned model's report, and both models' answers to a few of the prompts."""
    if not (lm.chat and replies):
        return
    rows = retention.Rows(replies, lm.chat, _PACKING, lm.world)
    sums: list[tuple[float, int]] = []  # of each reply, with its length
    for batch in rows.batches(range(len(replies))):
        values, _ = lm.model(batch.inputs, batch.targets, batch.packing, measure=rows.kl(batch))
        sums += zip(batch.sums(batch.scored(values)).tolist(), batch.counts, strict=True)
    report.mean("drift", *zip(*lm.world.gather(sums), strict=True))

    shown = replies[:_SHOWN]
    prompts = [one.prompt for one in shown]
    ours = retention.replies_of(lm.model, lm.chat, prompts, _REPLY_TOKENS, 1, _PACKING, lm.world)
    report.general = [(theirs.prompt, theirs.text, one.text) for theirs, one in zip(shown, ours, strict=False)]
