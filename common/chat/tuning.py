"""The settings of the stages after pretraining."""

import copy
from dataclasses import dataclass, fields, make_dataclass
from typing import Any

from common.console import UserError
from common.hf_config import user_fields
from common.settings import (
    RunSettings,
)
from model import Architecture

# The fields that an edit adds to Architecture can be set on a trained model too. The stock model has none.
_AddedSettings: Any = make_dataclass(
    "_AddedSettings",
    [(one.name, one.type, copy.copy(one)) for one in user_fields() if one in fields(Architecture)],
    kw_only=True,
)


@dataclass(kw_only=True)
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
