"""Answering many prompts for generate.py: in order, to JSONL, and going on where an earlier command stopped."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from common import files
from common.batching import stable_hash
from common.chat.examples import Tally
from common.console import UserError, notice, printable, progress
from common.inference import prompt_files
from common.inference.answers import Answerer
from common.inference.translation import BeamSettings
from common.tables.records import Row
from common.tables.rows import name_of


def typed_prompts(cfg: Any) -> list[str]:
    return [cfg.prompt, *cfg.prompts] if cfg.prompt else cfg.prompts


def _read_prompts(cfg: Any, answerer: Answerer) -> list[tuple[Row, list[int] | None]]:
    """All rows with their token ids, read up front so that a bad row is found at once. A skipped row has no ids."""
    pictures = {"images": cfg.image} if cfg.image else {}
    typed = (Row(f"prompt {i}", {"prompt": text} | pictures) for i, text in enumerate(typed_prompts(cfg), start=1))
    tally, context = Tally(), answerer.model.config.seq_len
    prompts: list[tuple[Row, list[int] | None]] = []
    for row in prompt_files.read(cfg, cfg.data) if cfg.data else typed:
        ids = None
        with tally.reading(cfg.skip_bad_rows):
            conversation = prompt_files.conversation_of(row, cfg, has_roles=bool(answerer.chat))
            with row.named_in_errors():
                ids = answerer.encode(conversation)
        if ids and len(ids) > context:
            tally.note(f"truncated: the model sees only the last {context} tokens", row.where)
        prompts += [(row, ids)] * cfg.num_samples
    if not tally.rows_read:
        raise UserError(f"{name_of(cfg.data)} has no prompts")
    notice(tally.report(name_of(cfg.data) or "prompts"))
    return prompts


def answer_rows(cfg: Any, answerer: Answerer, generator: torch.Generator) -> None:
    """Write each row with its completion, in order, to `out` or else to stdout."""
    rows, prompts = zip(*_read_prompts(cfg, answerer), strict=True) if cfg.num_samples else ((), ())
    if answerer.chat and answerer.chat.gallery:
        answerer.model.features = answerer.chat.gallery.features(generator.device, cfg.cache_dir)
    output: Any = nullcontext((sys.stdout, 0))
    if cfg.out:
        output = prompt_files.appending(Path(cfg.out).expanduser(), rows, _made_with(cfg, answerer))
    seed, cut = generator.initial_seed(), 0
    with output as (file, done), progress("answering", len(rows), initial=done, unit=" rows") as bar:
        for start in range(done, len(rows), cfg.batch_size):
            batch = slice(start, start + cfg.batch_size)
            generator.manual_seed(stable_hash(seed, start))  # so that resuming does not change the samples
            completions = answerer.all([ids for ids in prompts[batch] if ids], cfg, generator, quiet=True)
            cut += sum(not completion.stopped for completion in completions)
            for row, ids in zip(rows[batch], prompts[batch], strict=True):
                text = completions.pop(0).text if ids else None
                line = files.json_line(prompt_files.with_completion(prompt_files.fields_of(row), text))
                file.write(printable(line) if file.isatty() else line)
            file.flush()
            bar.update(len(rows[batch]))
    if cut and answerer.chat:
        notice(f"warning: {cut:,} replies were cut off at max_new_tokens={cfg.max_new_tokens}")
    if cfg.out:
        notice(f"{cfg.out} holds all {len(rows):,} completions")


def _made_with(cfg: Any, answerer: Answerer) -> dict[str, Any]:
    """What must stay the same for a later command to resume an output file."""
    names = [*BeamSettings().values(), "seed", "num_samples", "raw", "quantize", "chat_template", "template_args"]
    names += ["prompt_field", "messages_field", "system_field", "image_field"]
    model = {"the model's fingerprint": answerer.model.source.fingerprint, "system": answerer.tokenizer.system}
    if answerer.tool_use:
        model |= {"tools": answerer.tool_use.toolbox.schemas, "max_turns": cfg.max_turns}
    return model | {name: getattr(cfg, name) for name in names}
