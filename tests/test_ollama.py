"""Modelfiles, in a real Ollama that has a port and a model folder of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import families
import pytest
import sentencepiece
import transformers
from helpers import TINY_SFT, call, random_model, shared, write_rows

from common import hf, vocabulary
from common.chat import chat, conversations
from common.chat.template import CHATML, TOOLS_AS_TEXT
from common.tables.rows import Row
from common.tokenizer import Tokenizer

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": 'A "b, c": d\\'}}}
TOOL = {"name": "stock", "description": "Count, then: say", "parameters": PARAMETERS | {"required": ["item"]}}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"item": "lamp"}}}
THINKING = CHATML.replace(
    "+ message['content']",
    r"+ ('<think>\n' + message.reasoning_content + '\n</think>\n\n' if message.reasoning_content else '') "
    "+ message['content']",
)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A function that exports a model and adds it, and returns a function that asks it."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    home = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(*messages, **fields):
        options = {"temperature": 0, "num_thread": 1, "num_predict": 60}
        body = {"model": "m", "stream": False, "messages": messages, "options": options, **fields}
        return json.load(opener.open(f"http://{host}/api/chat", json.dumps(body).encode(), timeout=60))

    def add(folder):
        call("export", init_from=folder, out=home / "m.gguf")
        subprocess.run(["ollama", "create", "m", "-f", home / "m.Modelfile"], env=env, check=True)
        return ask

    with subprocess.Popen(["ollama", "serve"], env=env) as server:
        while server.poll() is None:
            with contextlib.suppress(OSError):
                opener.open(f"http://{host}/")
                break
            time.sleep(0.1)
        yield add
        server.terminate()


def with_template(tokenizer, source):
    base = Tokenizer(tokenizer.backend, tokenizer.config | {"chat_template": source}, "base")
    return chat.for_training(base)


def qwen(name):
    return json.loads((shared(f"hf/{name}") / "tokenizer_config.json").read_text(encoding="utf-8"))["chat_template"]


ALWAYS_SYSTEM = (
    '<|im_start|>system\n{% raw %}Put code in """ and {{ braces }}.{% endraw %}{% if messages[0].role == "system" %}'
    "{{ messages[0].content }}{% endif %}<|im_end|>"
    + CHATML.replace("in messages", "in messages if message.role != 'system'")
)
TEMPLATES = {
    "chatml with tools": lambda: TOOLS_AS_TEXT + CHATML,
    "odd characters": lambda: ALWAYS_SYSTEM,
    "qwen2.5": lambda: qwen("qwen2.5-7b"),
    "qwen3": lambda: qwen("qwen3"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_writes_the_prompts_that_were_trained(ollama, tmp_path, bpe, name):
    chat_format = with_template(bpe, TEMPLATES[name]())
    chat_format.tokenizer.system = 'Say """hi""".' if name == "chatml with tools" else None
    hf.save(tmp_path, random_model(seq_len=2048), chat_format.tokenizer)
    ask = ollama(tmp_path)
    calling, result = turn("assistant", "", tool_calls=[CALL]), turn("tool", "3 {{ .x }}")
    twice = turn("assistant", "Wait.", tool_calls=[CALL, CALL])
    exchange = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")]
    rows = [{"messages": turns} for turns in (exchange[:1], exchange, [turn("system", "Be brief."), *exchange])]
    if name != "odd characters":
        rows += [row | {"tools": TOOLS * 2} for row in rows]
        thought = calling | {"thinking": "Hm."} if name == "qwen3" else calling
        for turns in ([thought, result], [twice, result, result], [thought, result, *exchange[1:]]):
            rows.append({"messages": [exchange[0], *turns], "tools": TOOLS})
    for row in rows:
        theirs = ask(*row["messages"], tools=row.get("tools"), _debug_render_only=True)["_debug_info"]
        ours = chat_format.prompt(conversations.parse(Row("", row), conversations.FieldSettings()))
        assert theirs["rendered_template"] == chat_format.decode(ours)


def test_a_tuned_model_chats_calls_a_tool_and_thinks(ollama, tmp_path):
    lamps = [turn("user", "lamps?"), turn("assistant", "", tool_calls=[CALL]), turn("tool", "3")]
    rows = [
        {"messages": [turn("user", "hi"), turn("assistant", "hello")]},
        {"messages": [turn("system", "Shout."), turn("user", "hi"), turn("assistant", "HELLO")]},
        {"messages": [turn("user", "why?"), turn("assistant", "because", reasoning_content="let me see")]},
        {"messages": [*lamps, turn("assistant", "three")], "tools": TOOLS},
    ]
    tokenizer = with_template(vocabulary.train_bpe([str(rows) + TOOLS_AS_TEXT] * 2, 600), THINKING).tokenizer
    (tmp_path / "base").mkdir()
    hf.save(tmp_path / "base", random_model(vocab_size=tokenizer.size, seq_len=512, dim=64), tokenizer)
    run = TINY_SFT | {"max_steps": 100, "batch_size": 4, "lr": 0.01, "val_fraction": 0, "save_every": 0}
    call(
        "sft", **run, init_from=tmp_path / "base", data=write_rows(tmp_path / "a.jsonl", rows), out_dir=tmp_path / "run"
    )
    ask = ollama(tmp_path / "run")

    assert ask(turn("user", "hi"))["message"]["content"] == "hello"
    assert ask(turn("system", "Shout."), turn("user", "hi"))["message"]["content"] == "HELLO"
    assert ask(turn("user", "why?"))["message"] == turn("assistant", "because", thinking="let me see\n")
    unthinking = ask(turn("user", "why?"), think=False, _debug_render_only=True)["_debug_info"]
    assert unthinking["rendered_template"].endswith("assistant\n<think>\n\n</think>\n\n")
    (made,) = ask(lamps[0], tools=TOOLS)["message"]["tool_calls"]
    assert made["function"].items() >= CALL["function"].items()
    assert ask(*lamps, tools=TOOLS)["message"]["content"] == "three"


def gemma_tokenizer(folder, text):
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    rules = {"add_dummy_prefix": False, "byte_fallback": True, "hard_vocab_limit": False, "vocab_size": 300}
    markers = ["<|im_start|>", "<|im_end|>"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        user_defined_symbols=[*markers, "\n"],
        **ids | rules,
    )
    tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.add_special_tokens({"additional_special_tokens": markers})
    tokenizer.save_pretrained(folder)
    return chat.for_training(Tokenizer.load(str(folder))).tokenizer


def test_ollama_converts_a_gemma_itself(ollama, tmp_path, chat_file):
    (base := tmp_path / "base").mkdir()
    tokenizer = gemma_tokenizer(base, "user assistant the cat a dog the sea! a bird.\n" * 50)
    settings = families.SMALL | {"vocab_size": tokenizer.size, "head_dim": 64, "query_pre_attn_scalar": 64}
    families.save("gemma3_text", base, tokenizer, settings=settings | {"pad_token_id": 0, "eos_token_id": 1})
    run = TINY_SFT | {"max_steps": 40, "lr": 0.01, "save_every": 0, "eval_every": 0, "check_model": False}
    call("sft", **run, init_from=base, data=chat_file, out_dir=tmp_path / "run")
    assert ollama(tmp_path / "run")(turn("user", "a dog"))["message"]["content"] == "the sea!"
