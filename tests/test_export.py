"""GGUF files, read back by the gguf package and, where it is on the PATH, run by llama.cpp."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from helpers import call, from_hub, last_json, random_model, shared, write_rows
from safetensors.torch import load_file

import export
from common import hf, vocabulary
from common.chat import chat
from common.chat.conversations import Conversation
from common.console import UserError
from common.export import check, ollama
from common.sampling import complete
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer

TEXTS = ["the cat's 12345 bird.", "小明说：“你好”", "def f(x):\n\treturn  x**2\n\n    # café", "👩‍👩‍👧 🎉!"]
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
KINDS = {
    "qwen3": {"head_dim": 16},
    "qwen2": {"qk_norm": False, "qkv_bias": True, "tie_embeddings": True},
    "llama": {"qk_norm": False, "rope_scaling": LLAMA3_ROPE},
    "qwen3moe": {"n_experts": 4},
}


def llama_server(path):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    return check.server(path, "-t", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off")


def exported(folder, tokenizer, quant="f32", **changes):
    model = random_model(vocab_size=tokenizer.size + 3, **changes)
    halves = [id for id in range(min(300, tokenizer.size)) if "\ufffd" in tokenizer.decode([id])]
    model.lm_head.weight.data[[*halves, -1, -2, -3]] = 0  # llama-server refuses to send half a character
    hf.save(folder, model, tokenizer)
    call("export", init_from=folder, out=folder / "a b é.gguf", quant=quant)
    return model, folder / "a b é.gguf"


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_writes_the_same_greedy_tokens(tmp_path, bpe, kind):
    model, path = exported(tmp_path, bpe, **KINDS[kind])
    prompt, cfg = bpe.encode(TEXTS[0]), SamplingSettings(temperature=0, max_new_tokens=12)
    (ours,) = complete(model, bpe, [prompt], cfg, torch.Generator())
    with llama_server(path) as post:
        options = {"n_predict": 12, "temperature": 0, "return_tokens": True}
        assert post("completion", prompt=prompt, **options)["tokens"] == ours.ids and len(set(ours.ids)) > 1


def sentencepiece(text):
    """As Llama 2's tokenizer.json is built."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator(
        text.split("\n"), tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=reserved)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = spec["added_tokens"][:3]
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)), {"eos_token": "</s>"}, "sentencepiece")


@pytest.mark.parametrize("name", ["bpe", "gpt2", "smollm2", "qwen", "sentencepiece"])
def test_llama_cpp_gives_the_same_ids(tmp_path, bpe, text_file, name):
    tokenizer = {
        "bpe": lambda: bpe,
        "gpt2": lambda: from_hub("openai-community/gpt2") and vocabulary.existing("gpt2"),
        "smollm2": lambda: Tokenizer.load(str(from_hub("HuggingFaceTB/SmolLM2-135M"))),
        "qwen": lambda: Tokenizer.load(str(shared("hf/qwen2.5-7b"))),
        "sentencepiece": lambda: sentencepiece(text_file.read_text(encoding="utf-8")),
    }[name]()
    with llama_server(exported(tmp_path, tokenizer)[1]) as post:
        assert [post("tokenize", content=text)["tokens"] for text in TEXTS] == list(map(tokenizer.encode, TEXTS))


def test_llama_server_answers_a_chat_request_and_stops(chat_run, tmp_path):
    call("export", init_from=chat_run, out=tmp_path / "chat.gguf", quant="q8_0")
    with llama_server(tmp_path / "chat.gguf") as post:
        (reply,) = post("v1/chat/completions", messages=[{"role": "user", "content": "a dog"}], temperature=0)[
            "choices"
        ]
    assert (reply["message"]["content"], reply["finish_reason"]) == ("the sea!", "stop")


@pytest.mark.parametrize(("quant", "tolerance"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_the_file_holds_every_weight_at_its_precision(tmp_path, bpe, quant, tolerance):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(exported(tmp_path, bpe, quant)[1]).tensors}
    weights = load_file(tmp_path / "model.safetensors")
    assert len(stored) == len(weights) and stored["output.weight"].tensor_type.name == quant.upper()
    for theirs, ours in [("output", "lm_head"), ("blk.1.ffn_down", "model.layers.1.mlp.down_proj")]:
        values = gguf.quants.dequantize(stored[f"{theirs}.weight"].data, stored[f"{theirs}.weight"].tensor_type)
        np.testing.assert_allclose(values, weights[f"{ours}.weight"], atol=tolerance, rtol=0)


def test_what_llama_cpp_cannot_run_is_refused_and_leaves_no_file(tmp_path, bpe):
    for tokenizer, changes, message in [
        (vocabulary.from_characters(["abc"]), {}, "cannot run the tokenizer"),
        (bpe, {"n_experts": 2, "n_shared_experts": 1}, "no plain Llama or Qwen"),
        (bpe, {"n_experts": 2, "experts_per_token": 1}, "lone expert"),
    ]:
        with pytest.raises(UserError, match=message):
            exported(tmp_path, tokenizer, **changes)
    assert not [*tmp_path.glob("*gguf*"), *tmp_path.glob("*Modelfile*")]


def test_a_template_that_ollama_cannot_have_is_left_out(bpe, capsys):
    folded = "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    folded += "{% if loop.last and messages[0].role == 'system' %}<<{{ messages[0].content }}>>"
    folded += "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}<|endoftext|>{% endif %}"
    tokenizer = Tokenizer(bpe.backend, bpe.config | {"chat_template": folded + "{% endfor %}"}, "folded")
    assert "TEMPLATE" not in ollama.modelfile("a.gguf", tokenizer, 64, {}) and "no TEMPLATE" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_llama_cpp_reads_a_chat_prompt_as_it_was_trained(tmp_path, text_file, scheme):
    base = sentencepiece(text_file.read_text(encoding="utf-8"))
    base.backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    chat_format = chat.for_training(base)
    _, path = exported(tmp_path, chat_format.tokenizer)
    messages = [{"role": "user", "content": "the cat"}]
    with llama_server(path) as post:
        prompt = post("apply-template", messages=messages)["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == chat_format.prompt(
            Conversation(messages)
        )


@pytest.mark.parametrize(("quant", "stored_as"), [("q4_0", "Q4_0"), ("q4_k_m", "Q4_K")])
def test_a_file_in_four_bits_holds_the_weights_and_can_be_written_again(tmp_path, bpe, quant, stored_as):
    if "_k" in quant and not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on the PATH")
    model, path = exported(tmp_path, bpe, quant, dim=256, n_layer=1)
    call("export", init_from=tmp_path, out=path, quant=quant)
    tensor = next(one for one in gguf.GGUFReader(path).tensors if one.name == "blk.0.ffn_up.weight")
    values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
    assert tensor.tensor_type.name == stored_as
    np.testing.assert_allclose(values, model.model.layers[0].mlp.up_proj.weight.detach(), atol=0.1)


def test_a_k_quant_says_how_to_get_its_program(chat_run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="brew install llama.cpp"):
        call("export", init_from=chat_run, out=tmp_path / "a.gguf", quant="q4_k_m")


needs_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")


@needs_server
def test_the_check_compares_answers_and_scores(chat_run, base_run, tmp_path, capsys):
    call("export", init_from=chat_run, out=tmp_path / "a.gguf", check=True)
    result = last_json(capsys)
    assert result["same"] == result["rows"] > 1 and result["llama.cpp"]["accuracy"] == result["flatlm"]["accuracy"] > 0
    call("export", init_from=base_run, out=tmp_path / "a.gguf", quant="f32", check=True, limit=4)
    assert last_json(capsys)["same"] >= 3


@needs_server
def test_the_check_shows_other_answers(chat_run, tmp_path, capsys, monkeypatch):
    weights = export.weights
    monkeypatch.setattr(export, "weights", lambda *both: ((n, w * ("o_proj" not in n)) for n, w in weights(*both)))
    call("export", init_from=chat_run, out=tmp_path / "a.gguf", check=True, max_new_tokens=8)
    said = capsys.readouterr().out
    result = json.loads(said.splitlines()[-1])
    assert result["same"] < result["rows"] and "| llama.cpp: " in said
    assert result["llama.cpp"]["accuracy"] < result["flatlm"]["accuracy"]


@needs_server
def test_the_check_fails_on_other_ids_or_stop_tokens(chat_run, tmp_path, monkeypatch):
    run = shutil.copytree(chat_run, tmp_path / "run")
    (run / "generation_config.json").write_text('{"eos_token_id": [297, 298, 299]}')
    options = {"init_from": run, "out": tmp_path / "a.gguf", "check": True, "limit": 1}
    call("export", **options)
    with pytest.raises(UserError, match="as other ids"):  # llama.cpp takes the user's text for a control token
        call("export", **options, data=write_rows(tmp_path / "a.jsonl", [{"prompt": "<|im_end|>"}]))
    monkeypatch.setattr(gguf.GGUFWriter, "add_uint32", skipping("fim_pad|eom", gguf.GGUFWriter.add_uint32))
    with pytest.raises(UserError, match="does not stop at <.im_start"):
        call("export", **options)


def skipping(pattern, add):
    return lambda writer, key, value: re.search(pattern, key) or add(writer, key, value)


def test_the_check_says_how_to_get_llama_cpp(chat_run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="--check needs llama.cpp's llama-server.*brew install"):
        call("export", init_from=chat_run, out=tmp_path / "a.gguf", check=True)
