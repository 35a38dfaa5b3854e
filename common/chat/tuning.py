"""What the stages after pretraining share: their settings, their samples, and the rows of new chat tokens."""

import copy
from dataclasses import dataclass, fields, make_dataclass
from typing import Any

import torch

from common import sharding, tensors
from common.chat import chat
from common.chat.chat import Chat
from common.chat.conversations import Conversation, user_turn
from common.console import UserError, notice
from common.finding import valid_text
from common.hf_config import user_fields
from common.run_folder import begun_adapter
from common.settings import RunSettings
from common.stored import Stored
from model import Architecture, Model

# The fields that an edit adds to Architecture can be set on a trained model too. The stock model has none.
_AddedSettings: Any = make_dataclass(
    "_AddedSettings", [(one.name, one.type, copy.copy(one)) for one in user_fields() if one in fields(Architecture)]
)


@dataclass
class TuneSettings(_AddedSettings, RunSettings):
    """The defaults of the stages after pretraining."""

    optimizer: str = "adamw"
    batch_size: int = 16
    max_steps: int | None = None
    epochs: float | None = 1.0
    warmup_steps: int | None = None
    warmup_ratio: float | None = 0.03

    def __post_init__(self) -> None:
        if not self.init_from:
            raise UserError("no model to start from: give --init_from=FOLDER or a hub id, or a recipe from config/")
        super().__post_init__()
        self.derive(compile=self.compile is True)  # packed batches change their shape at every step


def sample_prompts(cfg: RunSettings, chat_format: Chat) -> dict[str, list[int]]:
    """For `show_samples`. They are encoded ahead, so that a bad one fails early."""
    turns = {f"> {text}\n": user_turn(valid_text(text, "sample_prompts")) for text in cfg.sample_prompts}
    return {shown: chat_format.prompt(Conversation([turn])) for shown, turn in turns.items()}


def untrained_markers(cfg: RunSettings, base: Stored, chat_format: Chat) -> list[int]:
    """The chat tokens that get trainable rows under LoRA.

    A model that chats with these tokens already gets none, because vLLM refuses an adapter that has token rows.
    """
    if not cfg.lora_rank:
        return []
    own = chat.of_model(base.tokenizer)
    is_new = not own or not set(chat_format.marker_ids) <= set(own.marker_ids)
    began_with_rows = not base.adapter and begun_adapter(cfg).get("trainable_token_indices")  # as all did in format 1
    return chat_format.marker_ids if is_new or began_with_rows else []


@torch.no_grad()
def copy_token(model: Model, source: int, target: int) -> None:
    """Start one token's rows from another's. What the user froze stays as it is."""
    for layer in (model.embedding, model.head):
        if tensors.trained(layer):
            weight = sharding.whole(layer.weight)
            weight[target] = weight[source]
            sharding.assign(layer.weight, weight)
        elif layer is model.head:
            notice("warning: the head is frozen, and this base has never ended a turn: it may not learn to stop")
