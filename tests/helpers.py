"""Running the scripts as users do, or in this process where that is enough and faster."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from common import hub, settings
from common.console import UserError

ROOT = Path(__file__).resolve().parent.parent


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def call(script, *configs, **values):
    """Run a script's `main` in this process. A user's mistake raises UserError."""
    module = importlib.import_module(script)
    module.main(settings.parse(module.Settings, [*map(str, configs), *flags(**values)]))


def command(script, *configs, processes=1, **values):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={processes}"]
    script = str(ROOT / f"{script}.py")
    return [sys.executable, *launcher * (processes > 1), script, *map(str, configs), *flags(**values)]


def launch(script, *configs, check=True, stdin=None, **values):
    """Run a script in its own process or, with `processes`, under torchrun."""
    options = {"input": stdin, "capture_output": True, "encoding": "utf-8", "timeout": 240}
    result = subprocess.run(command(script, *configs, **values), **options)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def metrics(folder, name=None):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return rows if name is None else [row[name] for row in rows if name in row]


def shared(name):
    """Real data from beside the checkout. A plain clone has none, and skips the test."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def from_hub(name, weights=False):
    try:
        return hub.locate(name, weights)
    except UserError as error:
        pytest.skip(str(error))
