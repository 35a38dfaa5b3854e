"""Sizes past a limit and failures of the hub end in a message that names the cause. Users' text stays text."""

import json
import sys
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
from helpers import TINY_RUN, call
from huggingface_hub import errors

import generate
from common import console, hf, hub
from common.console import UserError
from common.settings import LARGEST


@pytest.mark.parametrize("name", ["batch_size", "n_layer", "vocab_size", "dim", "seq_len", "n_experts"])
def test_a_size_past_its_limit_is_refused_before_any_work(name):
    with pytest.raises(UserError, match=f"{name} must be at most {LARGEST[name]:,}"):
        call("pretrain", **TINY_RUN | {name: LARGEST[name] + 1}, data="never read")


@pytest.mark.parametrize("layers", [10**9, -1, "12", 1.5])
def test_a_config_with_an_impossible_size_is_refused(base_run, tmp_path, layers):
    spec = json.loads((base_run / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(spec | {"num_hidden_layers": layers}))
    with pytest.raises(UserError, match="num_hidden_layers must be"):
        hf.find(str(tmp_path))


def test_an_error_of_the_hub_keeps_its_cause(monkeypatch):
    def download(*args, **options):
        response = SimpleNamespace(status_code=401, headers={}, request=None)
        gated = errors.GatedRepoError("401 Client Error.\n\nAccess is restricted.", response=response)
        raise errors.LocalEntryNotFoundError("not in the cache") from gated

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match="someone/model .*Access is restricted.*accept its terms.*`hf auth login`"):
        hub.locate("someone/model")


def test_a_model_is_judged_by_its_config_before_its_weights_are_fetched(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "bert", "architectures": ["BertForMaskedLM"]}')
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, **options: asked.append(options) or tmp_path)
    with pytest.raises(UserError, match="bert"):
        hf.find("someone/model")
    assert len(asked) == 1 and not any(fnmatch("model.safetensors", one) for one in asked[0]["allow_patterns"])


def test_escape_codes_never_reach_a_terminal(base_run, capsys, monkeypatch):
    text = "a\x1b]0;title\x07\x9b\tb"
    console.say(text)
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\\u009b\tb\n"
    monkeypatch.setattr(generate, "stream_text", lambda *args: [text])
    call("generate", init_from=base_run)
    assert capsys.readouterr().out == text + "\n"  # a file gets the sample as it is
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    call("generate", init_from=base_run)
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\\u009b\tb\n"
