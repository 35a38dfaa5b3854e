import json
import shutil

import pytest
import torch
import transformers
from helpers import call, random_model

import model as model_file
from common import hf, tensors
from common.console import UserError

CPU = torch.device("cpu")
INPUTS = torch.arange(3, 290, 11)[None]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3", {}),
        ("qwen3", {"tie_embeddings": True, "head_dim": 16, "rope_theta": 500.0}),
        ("llama", {"qk_norm": False}),
        ("qwen2", {"qk_norm": False, "qkv_bias": True}),
        ("qwen3_moe", {"n_experts": 4}),
        ("qwen3_moe", {"n_experts": 4, "experts_per_token": 1}),
    ],
)
def test_transformers_computes_the_same_logits(tmp_path, bpe, kind, changes):
    model = random_model(**changes)
    hf.save(tmp_path, model, bpe)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert theirs.config.model_type == kind and not any(report.values())
    torch.testing.assert_close(theirs(INPUTS).logits, model(INPUTS), atol=1e-4, rtol=0)
    assert torch.equal(hf.load(str(tmp_path), CPU)[0](INPUTS), model(INPUTS))


def test_transformers_opens_a_finished_run_unchanged(base_run, capsys):
    call("eval", init_from=base_run, check_hf=True)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["hf_same_ids"] and result["hf_logit_difference"] < 1e-4


def test_an_option_without_a_stock_model_is_refused_by_other_tools_but_not_by_us(tmp_path, bpe):
    model = random_model(n_experts=4, n_shared_experts=1)
    hf.save(tmp_path, model, bpe)
    with pytest.raises(ValueError, match="flatlm"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(hf.load(str(tmp_path), CPU)[0](INPUTS), model(INPUTS))


def test_a_large_model_is_sharded_as_transformers_expects(tmp_path, bpe, monkeypatch):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 50_000)
    model = random_model()
    hf.save(tmp_path, model, bpe)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 1
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(INPUTS).logits, hf.load(str(tmp_path), CPU)[0](INPUTS), atol=1e-4, rtol=0)


def test_changed_model_code_is_noticed(base_run, monkeypatch, capsys):
    hf.load(str(base_run), CPU)
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr(model_file.MLP, "forward", lambda self, x: self.down_proj(self.up_proj(x).relu()))
    with pytest.raises(UserError, match="transformers computes something else"):
        call("eval", init_from=base_run, check_hf=True)
    assert "Has model.py changed" in capsys.readouterr().err


def test_new_parameters_are_saved_and_loading_is_strict(tmp_path, bpe):
    edited, loaded = random_model(), random_model(seed=1)
    edited.gain, loaded.gain = torch.nn.Parameter(torch.tensor([7.0])), torch.nn.Parameter(torch.zeros(1))
    hf.save(tmp_path, edited, bpe)
    hf.load_weights(loaded, tmp_path)
    assert loaded.gain.item() == 7
    with pytest.raises(UserError, match="gain"):
        hf.load(str(tmp_path), CPU)
    hf.save(tmp_path, random_model(), bpe)
    with pytest.raises(UserError, match=r"lacks \['gain'\]"):
        hf.load_weights(loaded, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"torn", "damaged"),
        ("config.json", b"{", "not valid JSON"),
        ("flatlm.json", b'{"flatlm_format": 99}', "format 99"),
    ],
)
def test_a_damaged_or_newer_folder_gets_a_message(base_run, tmp_path, name, content, message):
    folder = shutil.copytree(base_run, tmp_path / "copy")
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        hf.load(str(folder), CPU)
