"""Run several jobs in the same processes, which saves their start-up time."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from helpers import call

for number, (script, values) in enumerate(json.loads(Path(sys.argv[1]).read_text()).values()):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)  # a fresh corner of torchrun's store
    module, stop_at = importlib.import_module(script), values.pop("stop_at", None)

    def lr_factor(step, *rest, original=module.lr_factor, stop_at=stop_at):
        if step == stop_at:
            os.kill(os.getpid(), 15)
        return original(step, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "lr_factor", lr_factor)
        try:
            call(script, *values.pop("configs", []), **values)
        except SystemExit:
            assert stop_at
