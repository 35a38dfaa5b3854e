import json
import shutil
import sys

import pytest
import torch
import transformers
from helpers import TINY_SFT, call, from_hub, random_model

import model as model_file
from common import hf, tensors
from common.console import UserError
from common.sampling import generate
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer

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
    with pytest.raises(UserError, match="model.py has changed"):
        hf.load(str(base_run), CPU)


def test_new_parameters_are_saved_and_loading_is_strict(tmp_path, bpe):
    edited, loaded = random_model(), random_model(seed=1)
    edited.gain, loaded.gain = torch.nn.Parameter(torch.tensor([7.0])), torch.nn.Parameter(torch.zeros(1))
    hf.save(tmp_path, edited, bpe)
    hf.load_weights(loaded, tmp_path)
    assert loaded.gain.item() == 7
    with pytest.raises(UserError, match="gain"):
        hf.load(str(tmp_path), CPU)
    hf.save(tmp_path, random_model(), bpe)
    with pytest.raises(UserError, match=r"lacks the weights gain"):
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


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def write_theirs(folder, tokenizer, kind, **changes):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "vocab_size": 320, "max_position_embeddings": 256, "eos_token_id": 297}
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape | changes))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    theirs.save_pretrained(folder, max_shard_size="40KB")
    tokenizer.save(folder)
    return theirs.eval()


def assert_same_model(folder, theirs, prompt, new_tokens):
    model, tokenizer = hf.load(str(folder), CPU)
    inputs = torch.tensor([prompt])
    with torch.no_grad():
        expected = theirs(inputs).logits
        assert (model(inputs) - expected).abs().max() < 1e-4 * expected.abs().max()
    cfg = SamplingSettings(temperature=0, max_new_tokens=new_tokens)
    ours = [token for (token,) in generate(model, tokenizer, [prompt], cfg, torch.Generator())]
    unassigned = tokenizer.unassigned(model.config.vocab_size) or None
    greedy = theirs.generate(inputs, max_new_tokens=new_tokens, do_sample=False, suppress_tokens=unassigned)
    assert ours == greedy[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("qwen3", {"head_dim": 16, "rms_norm_eps": 1e-2}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True},
        ),
    ],
)
def test_models_written_by_transformers_load_in_both_config_layouts(tmp_path, bpe, kind, changes):
    theirs = write_theirs(tmp_path, bpe, kind, **changes)
    assert_same_model(tmp_path, theirs, INPUTS[0].tolist(), 12)
    (tmp_path / "again").mkdir()
    hf.save(tmp_path / "again", *hf.load(str(tmp_path), CPU))  # in the older layout
    assert "rope_parameters" not in json.loads((tmp_path / "again/config.json").read_text())
    assert_same_model(tmp_path / "again", theirs, INPUTS[0].tolist(), 12)
    assert_same_model(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again"), [5, 6, 7], 12)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_smollm2_gives_the_logits_and_greedy_text_of_transformers(name):
    folder = from_hub(name, weights=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_model(folder, theirs, Tokenizer.load(str(folder)).encode("In 1969 the first people on the Moon"), 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type='yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type='dynamic'"),
        ({"use_sliding_window": True, "model_type": "llama"}, "use_sliding_window=True"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is"),
    ],
)
def test_without_transformers_what_model_py_lacks_is_refused_by_name(base_run, tmp_path, change, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((base_run / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        hf.find(str(tmp_path))


@pytest.mark.parametrize("own_head", [True, False])
def test_a_stored_head_wins_over_the_flag_that_ties_it(tmp_path, bpe, own_head):
    model = random_model()
    if not own_head:
        model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    hf.save(tmp_path, model, bpe)
    spec = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(spec | {"tie_word_embeddings": True}))
    loaded, _ = hf.load(str(tmp_path), CPU)
    assert torch.equal(loaded(INPUTS), model(INPUTS)) and loaded.config.tie_embeddings != own_head


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}], ids=str)
def test_the_sampling_defaults_of_a_base_are_kept(base_run, chat_file, tmp_path, changes):
    base, defaults = shutil.copytree(base_run / "best", tmp_path / "base"), {"do_sample": True, "top_p": 0.8}
    (base / "generation_config.json").write_text(json.dumps(defaults))
    call("sft", **TINY_SFT | changes | {"max_steps": 1}, init_from=base, data=chat_file, out_dir=tmp_path / "run")
    for folder in ("run", "run/best"):
        assert transformers.GenerationConfig.from_pretrained(tmp_path / folder).to_dict().items() >= defaults.items()
    call("export", init_from=tmp_path / "run", out=tmp_path / "a.gguf")
    assert "PARAMETER top_p 0.8\n" in (tmp_path / "a.Modelfile").read_text()


def test_an_index_tells_the_weights_from_the_other_tensors_of_a_folder(base_run):
    """vLLM loads every *.safetensors of a folder, unless an index names the model's."""
    (folder,) = base_run.glob("checkpoints/step-*")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"} and (folder / "optimizer.safetensors").exists()
