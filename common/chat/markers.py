"""Which chat tokens get trainable rows under LoRA."""

from pathlib import Path

from common import checkpoint, hf
from common.chat import chat
from common.run_folder import RunFolder, branch_point
from common.settings import RunSettings


def untrained_markers(cfg: RunSettings, base: hf.Stored, talk: chat.Chat) -> list[int]:
    """Empty for a model that chats with these tokens already, because vLLM refuses an adapter that has token rows."""
    if not cfg.lora_rank:
        return []
    earlier = _earlier_checkpoint(cfg)
    if earlier and not base.adapter and checkpoint.trains_token_rows(earlier):
        return talk.marker_ids
    own = chat.of_model(base.tokenizer)
    return [] if own and set(talk.marker_ids) <= set(own.marker_ids) else talk.marker_ids


def _earlier_checkpoint(cfg: RunSettings) -> Path | None:
    """The checkpoint that this command would resume or branch from."""
    folder = RunFolder(cfg.out_dir)
    if (steps := folder.checkpoint_steps()) and not cfg.overwrite:
        return folder.checkpoint(steps[-1])
    return branch_point(cfg.branch_from) if cfg.branch_from else None
