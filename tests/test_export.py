"""GGUF files, read back by the gguf package and, where it is on the PATH, run by llama.cpp."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from helpers import call, from_hub, random_model, shared
from safetensors.torch import load_file

from common import hf, vocabulary
from common.chat import chat
from common.chat.conversations import Conversation
from common.chat.template import CHATML
from common.console import UserError
from common.export import ollama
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


@contextlib.contextmanager
def llama_server(path):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-c",
        "256",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        return json.load(opener.open(request, timeout=60))

    with subprocess.Popen(["llama-server", "-m", path, *options]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    post("tokenize", content="")
                    break
                time.sleep(0.05)
            yield post
        finally:
            server.kill()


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


@pytest.mark.parametrize("name", ["chatml", "smollm2", "qwen"])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_ollamas_template_writes_what_ours_does(bpe, name, system):
    folder = {
        "smollm2": lambda: from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "qwen": lambda: shared("hf/qwen2.5-7b"),
    }
    chat_format = chat.for_training(Tokenizer.load(str(folder[name]())) if name in folder else bpe)
    fields = dict(
        re.findall(r'(\w+) """(.*?)"""', ollama.modelfile("a.gguf", chat_format.tokenizer, 64), flags=re.DOTALL)
    )
    opening, exchange = fields["TEMPLATE"].removeprefix("{{ if .System }}").split("{{ end }}")
    given = system or fields.get("SYSTEM")
    text = opening.replace("{{ .System }}", given) if given else ""
    text += exchange.replace("{{ .Prompt }}", "a").replace("{{ .Response }}", "b")
    text += exchange.replace("{{ .Prompt }}", "c").partition("{{ .Response }}")[0]
    turns = zip(["system", "user", "assistant", "user"], [system, "a", "b", "c"], strict=True)
    assert text == chat_format.decode(
        chat_format.prompt(Conversation([{"role": r, "content": c} for r, c in turns if c]))
    )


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
    folded = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if loop.index == 2 %}<<{{ messages[0].content }}>>"
    )
    folded += "{% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}<|endoftext|>{% endif %}"
    tokenizer = Tokenizer(bpe.backend, bpe.config | {"chat_template": folded + "{% endfor %}"}, "folded")
    assert "TEMPLATE" not in ollama.modelfile("a.gguf", tokenizer, 64) and "no TEMPLATE" in capsys.readouterr().err


def with_template(tokenizer, source):
    return chat.for_training(
        Tokenizer(tokenizer.backend, tokenizer.config | {"chat_template": source}, "base")
    ).tokenizer


def test_a_template_that_always_opens_with_a_system_turn_gets_its_modelfile(bpe):
    llama3 = (
        "<|im_start|>system\nCutting Knowledge Date: 2023\n\n{% if messages[0].role == 'system' %}"
        "{{ messages[0].content }}{% endif %}<|im_end|>{% for m in messages if m.role != 'system' %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    opening = "<|im_start|>system\nCutting Knowledge Date: 2023\n\n"
    expected = "{{ if .System }}" + opening + "{{ .System }}<|im_end|>{{ else }}" + opening + "<|im_end|>{{ end }}"
    assert f'TEMPLATE """{expected}{{{{ range .Messages }}}}' in ollama.modelfile(
        "a.gguf", with_template(bpe, llama3), 64
    )


def test_text_in_a_modelfile_stays_text(bpe):
    system = 'Put code in """ and {{ braces }}.'
    opening = "{% if messages[0].role != 'system' %}<|im_start|>system\n{% raw %}" + system + "{% endraw %}"
    text = ollama.modelfile("a.gguf", with_template(bpe, opening + "<|im_end|>\n{% endif %}" + CHATML), 64)
    assert text.count('"""') == 2 and "{{ braces" not in text
    assert system in re.sub(r'\{\{ "\\U(\w{8})" \}\}', lambda match: chr(int(match[1], 16)), text)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_llama_cpp_reads_a_chat_prompt_as_it_was_trained(tmp_path, text_file, scheme, capsys):
    base = sentencepiece(text_file.read_text(encoding="utf-8"))
    base.backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    chat_format = chat.for_training(base)
    _, path = exported(tmp_path, chat_format.tokenizer)
    warnings = capsys.readouterr().err
    assert "a chat prompt" not in warnings and ("plain text" in warnings) == (scheme == "first")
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
