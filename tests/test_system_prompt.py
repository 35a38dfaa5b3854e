"""A system prompt that is given once reaches every program that runs the model."""

import json

import pytest
import transformers
from helpers import TINY_SFT, call, write_rows
from test_export import llama_server

from common.chat import chat
from common.chat.conversations import Conversation
from common.tokenizer import Tokenizer

SYSTEM = 'Say "hi" {{ 1 + 1 }} {% raw %} \\ 小明\nand stop.'
ASKED = [{"role": "user", "content": "the cat"}]
QUICK = TINY_SFT | {"max_steps": 1}


def rendered(system):
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nthe cat<|im_end|>\n<|im_start|>assistant\n"


def our_prompt(folder, messages=ASKED):
    chat_format = chat.of_model(Tokenizer.load(str(folder)))
    return chat_format.decode(chat_format.prompt(Conversation(messages)))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base_run, chat_file):
    folder = tmp_path_factory.mktemp("system") / "run"
    call("sft", **QUICK, init_from=base_run, data=chat_file, out_dir=folder, system=SYSTEM)
    return folder


def test_flatlm_and_transformers_use_the_default_unless_another_is_given(tuned):
    theirs = transformers.AutoTokenizer.from_pretrained(tuned)
    for messages, system in [(ASKED, SYSTEM), ([{"role": "system", "content": "Other."}, *ASKED], "Other.")]:
        assert our_prompt(tuned, messages) == rendered(system)
        assert theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) == rendered(system)


def test_the_gguf_file_and_the_modelfile_hold_the_default(tuned, tmp_path, capsys):
    call("export", init_from=tuned, out=tmp_path / "My Chat.gguf", quant="q4_0")
    assert capsys.readouterr().out.splitlines()[-1].startswith("ollama create my-chat -f ")
    assert f'SYSTEM """{SYSTEM}"""' in (tmp_path / "My Chat.Modelfile").read_text(encoding="utf-8")
    with llama_server(tmp_path / "My Chat.gguf") as post:
        assert post("apply-template", messages=ASKED)["prompt"] == rendered(SYSTEM)


def test_only_rows_without_a_system_prompt_get_it(base_run, tmp_path, capsys):
    rows = [{"prompt": "a", "response": "b"}, {"system": "Own.", "prompt": "c", "response": "d"}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    call("sft", init_from=base_run, data=data, system="Given.", preview=2, val_fraction=0)
    first, second = capsys.readouterr().out.split("--- example")[1:]
    assert "system\nGiven." in first and "system\nOwn." in second and "Given." not in second


@pytest.mark.parametrize(("systems", "default"), [(["Same."] * 2, "Same."), (["A.", "B."], None), (["A.", ""], None)])
def test_a_system_prompt_that_every_row_has_becomes_the_default(base_run, tmp_path, systems, default):
    data = write_rows(tmp_path / "rows.jsonl", [{"system": one, "prompt": "a", "response": "b"} for one in systems])
    call("sft", **QUICK | {"val_fraction": 0}, init_from=base_run, data=data, out_dir=tmp_path / "run")
    assert Tokenizer.load(str(tmp_path / "run")).system == default


def test_a_later_stage_keeps_the_default_and_can_replace_it(tuned, pair_file, chat_file, tmp_path):
    call("dpo", **QUICK, init_from=tuned, data=pair_file, out_dir=tmp_path / "kept")
    assert our_prompt(tmp_path / "kept") == rendered(SYSTEM)
    call("sft", **QUICK, init_from=tuned, data=chat_file, out_dir=tmp_path / "new", system="New.")
    assert our_prompt(tmp_path / "new") == rendered("New.")
    assert "and stop" not in json.dumps(transformers.AutoTokenizer.from_pretrained(tmp_path / "new").chat_template)
