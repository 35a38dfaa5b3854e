"""Running the scripts as users do, or in this process where that is enough and faster."""

import contextlib
import importlib
import json
import shutil
import sys
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import warm
from huggingface_hub import hf_hub_download, snapshot_download

from common import cli, hub, run
from common.console import UserError
from common.corpus import RawText
from common.settings import FileSettings, RunSettings, TextSettings
from common.tables.rows import rows_for
from model import ModelConfig, Transformer

ROOT = Path(__file__).resolve().parent.parent


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def call(script, *configs, **values):
    """Run a script's `main` in this process. A user's mistake raises UserError."""
    module = importlib.import_module(script)
    if "dtype" in module.Settings.__dataclass_fields__ and not configs:  # "auto" would differ from CPU to CPU
        values = {"dtype": "float32"} | values
    cfg = cli.read(module.Settings, [*map(str, configs), *flags(**values)])
    if isinstance(cfg, RunSettings):
        run.start(module.main, cfg)
    else:
        module.main(cfg)


def command(script, *configs, processes=1, **values):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr=127.0.0.1",
        f"--nproc_per_node={processes}",
    ]
    script = str(ROOT / f"{script}.py")
    return [sys.executable, *launcher * (processes > 1), script, *map(str, configs), *flags(**values)]


def launch(script, *configs, check=True, processes=1, **values):
    """Run a script in processes of its own. `command` is for what needs a cold start, or torchrun itself."""
    result = warm.run([ROOT / f"{script}.py", *configs, *flags(**values)], processes=processes)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def in_turn(folder, jobs, processes=2):
    """Run jobs, each `name: (script, settings)`, in the same processes. `stop_at` sends SIGTERM in that step."""
    jobs = {name: (script, {"out_dir": folder / name} | values) for name, (script, values) in jobs.items()}
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    launch("tests/in_turn", folder / "jobs.json", processes=processes)


def assert_same_curve(folder, reference, rel=2e-3):
    for name in set(metrics(reference)[-1]) - {"seconds", "tokens_per_second"}:
        assert metrics(folder, name) == pytest.approx(metrics(reference, name), rel=rel, abs=1e-5), (folder.name, name)


@contextlib.contextmanager
def crash_at(script, number):
    """The run inside must die in this step."""
    original = script.lr_factor
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script, "lr_factor", lambda step, *rest: original(step, *rest) / (step != number))
        yield


def metrics(folder, name=None):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return rows if name is None else [row[name] for row in rows if name in row]


def shared(name):
    """Real data from beside the checkout. A plain clone has none, and skips the test."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def qwen_files(name, folder):
    """The shared files of a Qwen model. Qwen3's have no vocabulary, and take that of Qwen2.5."""
    folder.mkdir(exist_ok=True)
    for file in [*shared("hf/qwen2.5-7b").iterdir(), *shared(f"hf/{name}").iterdir()]:
        shutil.copyfile(file, folder / file.name)
    return folder


def from_hub(name, weights=False):
    """Only a hub that cannot be reached skips the test. A model that it refuses or lacks fails it."""

    def download(name, **options):
        # A mirror of the hub may announce a commit before it has its files. Take the commit that it serves.
        commit = Path(hf_hub_download(name, "config.json")).parent.name
        return snapshot_download(name, revision=commit, **options)

    try:
        with patch("huggingface_hub.snapshot_download", download):
            return hub.locate(name, weights)
    except UserError as error:
        if "Client Error" in str(error):
            raise
        pytest.skip(str(error))


# A model and a run that take a fraction of a second.
TINY = {"dim": 32, "n_layer": 2, "n_head": 4, "n_kv_head": 2, "hidden_dim": 48}
TINY_RUN = TINY | {"seq_len": 32, "vocab_size": 300, "batch_size": 6, "max_steps": 12, "warmup_steps": 2}
TINY_RUN |= {"log_every": 1, "eval_every": 4, "save_every": 4, "val_fraction": 0.05}
TINY_RUN |= {"device": "cpu", "dtype": "float32"}
TINY_SFT = {"batch_size": 6, "max_steps": 8, "log_every": 1, "eval_every": 4, "save_every": 4, "val_fraction": 0.1}
TINY_SFT |= {"device": "cpu", "dtype": "float32"}
TINY_RL = TINY_SFT | {
    "max_steps": 5,
    "save_every": 2,
    "max_new_tokens": 8,
    "temperature": 1.5,
    "kl_coef": 0.01,
    "lr": 3e-3,
}


def random_model(seed=0, **changes):
    """A tiny model in which every weight matters: a new one has zeros that would hide faults."""
    torch.manual_seed(seed)
    model = Transformer(ModelConfig(**TINY | {"vocab_size": 300, "seq_len": 32} | changes))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    return model.eval()


def peak_bytes(work):
    """The lower peak of two calls. Either may pay for a first import, or for Python growing its table of names."""
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            work()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def weights_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


def rows_of(data):
    return rows_for(FileSettings(), data)


def raw_text(path, val_fraction=0.0, **settings):
    return RawText(TextSettings(data=[str(path)], val_fraction=val_fraction, **settings))
