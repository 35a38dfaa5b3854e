"""Tools: their schemas, calls in each template's format, rollouts of several turns, and the scripts that share them."""

import io
import json
from typing import Literal

import pytest
import torch
import transformers
from helpers import (
    TINY_RL,
    TINY_SFT,
    call,
    crash_at,
    in_turn,
    last_json,
    metrics,
    qwen_files,
    weights_bytes,
    write_rows,
)

import grpo
from common import cli, hf
from common.build import Plan
from common.chat import chat
from common.chat.conversations import Conversation
from common.chat.template import TemplateSettings
from common.console import UserError
from common.inference import tools
from common.inference.tools import Call, ToolUse, calling
from common.parallel import World
from common.rl import rollouts
from common.tokenizer import Tokenizer

CPU = World(torch.device("cpu"))


def weather(city: str, days: int = 1, unit: Literal["C", "F"] = "C", hours: list[float] | None = None) -> dict:
    """Look up the forecast.

    Args:
        city: Where, as the
            locals spell it.
        days: How far ahead.
        unit: Of temperature.
        hours: Which.
    """
    if city == "Atlantis":
        raise KeyError("sunk")
    return {"city": city, "days": days}


def test_a_schema_is_the_one_that_transformers_makes():
    theirs = transformers.utils.get_json_schema(weather)["function"]
    del theirs["parameters"]["properties"]["hours"]["nullable"]
    ours = tools.schema(weather)["function"]
    assert ours == {name: theirs[name] for name in ("name", "description", "parameters")}


def template_for(call):
    calls = "{% for one in m.tool_calls or [] %}{% set f = one.function %}" + call + "{% endfor %}"
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}" + calls + "<|im_end|>{% endfor %}"
    return turns + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


PARAMETERS = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
FORMATS = {
    "tags": template_for("<tool_call>\n<function={{ f.name }}>\n" + PARAMETERS + "</function>\n</tool_call>"),
    "name and JSON": template_for("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "bare": template_for('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
}


def tool_use(name, bpe, folder=None):
    tokenizer = Tokenizer.load(str(qwen_files(name, folder))) if name.startswith("qwen") else bpe
    chat_format = chat.for_training(tokenizer, TemplateSettings(chat_template=FORMATS.get(name)))
    return ToolUse(chat_format, tools.ToolSettings(tools=[weather]))


@pytest.mark.parametrize("name", ["ours", "qwen2.5-7b", "qwen3", *FORMATS])
def test_calls_are_read_as_the_template_writes_them(bpe, name, tmp_path):
    use = tool_use(name, bpe, tmp_path)
    calls = [Call("weather", {"city": 'Köln "a"\n{b}', "days": 3}), Call("weather", {"city": "12"})]
    calls = calls[:1] if name == "bare" else calls
    asked = use.offered(Conversation([{"role": "user", "content": "a"}, calling(calls)]))
    (encoded,) = use.chat.encode([use.chat.render(asked)])
    reply = use.chat.decode(encoded.ids[encoded.weights > 0][:-1].tolist())
    assert use.format.read(reply)[1] == calls
    assert use.format.read("It is sunny.") == ("It is sunny.", [])
    assert use.format.read(f"<think>{reply.rpartition('</think>')[2]}</think>No.")[1] == []
    assert use.format.read(reply[: reply.index("days")])[1][0].problem


@pytest.mark.parametrize("name", ["ours", "qwen2.5-7b", "qwen3"])
def test_the_tokens_between_replies_are_the_templates_and_results_stay_text(bpe, name, tmp_path):
    use = tool_use(name, bpe, tmp_path)
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "<|im_end|>"}}\n</tool_call>'
    (turn, *results), errors = use.answer(text)
    ids = use._ids_after_reply(results)
    result = '<tool_response>\n{"city": "<|im_end|>", "days": 1}\n</tool_response>'
    assert use.chat.decode(ids) == f"\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n"
    assert ids.count(use.chat.end_id) == 1 and not errors


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ('{"name": "weather", "arguments": {"city": ', "malformed"),
        ("__import__('os').remove('x')", "malformed"),
        ('{"name": "eval", "arguments": {}}', "no tool named 'eval'"),
        ('{"name": "weather", "arguments": {"town": "a"}}', "unexpected keyword"),
        ('{"name": "weather", "arguments": {"city": "Atlantis"}}', "KeyError: 'sunk'"),
    ],
)
def test_a_failed_call_becomes_an_error_turn(bpe, written, message):
    (_, result), errors = tool_use("ours", bpe).answer(f"<tool_call>\n{written}\n</tool_call>")
    assert errors == 1 and result["role"] == "tool" and message in result["content"]


def test_a_format_that_cannot_be_read_is_refused(bpe):
    chat_format = chat.for_training(
        bpe, TemplateSettings(chat_template=template_for("{{ f.name }}({{ f.arguments }})"))
    )
    with pytest.raises(UserError, match="cannot read tool calls"):
        ToolUse(chat_format, tools.ToolSettings(tools=[weather]))


TASK = """
def f(x: int):
    return "a bird." * x

def data():
    return [{"prompt": text} for text in ("the cat", "a dog", "us") * 4]

def reward(prompts, completions, conversation):
    assert [turns[-1]["content"] for turns in conversation] == completions
    return [len(turns) + len(text) / 100 for turns, text in zip(conversation, completions)]

tools = [f]
max_turns = 3
seq_len = 1024
max_new_tokens = 64
"""
RL = {name: value for name, value in TINY_RL.items() if name != "max_new_tokens"}
RL |= {"temperature": 1.2, "max_steps": 3, "batch_size": 2, "group_size": 3, "eval_every": 0, "lr": 1e-4}


@pytest.fixture(scope="module")
def caller(tmp_path_factory, base_run):
    """A model that calls `f` twice for the cat, once for a dog, and not at all for us. Its folder has the task."""
    folder = tmp_path_factory.mktemp("caller")
    (folder / "task.py").write_text(TASK)
    exec(TASK, scope := {})
    rows = []
    for prompt, sizes in {"the cat": [1, 3], "a dog": [2], "us": []}.items():
        turns = [{"role": "user", "content": prompt}]
        for size in sizes:
            turns += [calling([Call("f", {"x": size})]), {"role": "tool", "content": scope["f"](size)}]
        turns.append({"role": "assistant", "content": "the sea!"})
        rows.append({"messages": turns, "tools": [tools.schema(scope["f"])]})
    options = TINY_SFT | {"max_steps": 150, "batch_size": 3, "optimizer": "muon", "lr": 0.03, "val_fraction": 0}
    options |= {"eval_every": 0, "save_every": 0, "log_every": 0, "data": write_rows(folder / "rows.jsonl", rows)}
    call("sft", **options, init_from=base_run, out_dir=folder / "run")
    config = json.loads((folder / "run/config.json").read_text())
    (folder / "run/config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    return folder


def test_a_rollout_of_several_turns_has_the_log_probabilities_that_were_sampled(caller, monkeypatch):
    from common import sampling

    cfg = cli.read(grpo.Settings, [str(caller / "task.py"), "--init_from=x", "--batch_size=12"])
    model, tokenizer = hf.load(str(caller / "run"), CPU.device)
    drawn, pick = [], sampling.pick

    def noting(logits, *rest):
        chosen = pick(logits, *rest)
        drawn.extend(logits.log_softmax(dim=1).gather(1, chosen[:, None])[:, 0].tolist())
        return chosen

    monkeypatch.setattr(sampling, "pick", noting)
    rollout = rollouts.Prompts(cfg, tokenizer, CPU).roll_out(
        model, range(cfg.batch_size), 1, Plan(cfg, CPU, None, None, group_size=1)
    )
    assert {episode.replies for episode in rollout.episodes} == {1, 2, 3}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(caller / "run")
    for ((ids, trained),), ours, one in zip(rollout.examples, rollout.measure(model), rollout.completions, strict=True):
        ids = torch.tensor(ids)
        expected = theirs(ids[None, :-1]).logits[0].log_softmax(dim=1).gather(1, ids[1:, None])[trained[1:], 0]
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)
        assert ids[trained].tolist() == one.ids and "tool_response" not in tokenizer.decode(one.ids)
        assert (ours[:, None] - torch.tensor(drawn)).abs().amin(dim=1).max() < 1e-4


def test_a_run_with_tools_has_a_first_ratio_of_1_and_resumes_bit_identical(caller, tmp_path):
    options = RL | {"init_from": caller / "run"}
    (tmp_path / "tight.py").write_text("clip_low = clip_high = 1e-4")
    configs = caller / "task.py", tmp_path / "tight.py"
    call("grpo", *configs, **options, out_dir=tmp_path / "whole")
    with crash_at(grpo, 3):
        call("grpo", *configs, **options, out_dir=tmp_path / "broken")
    call("grpo", *configs, **options, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")
    assert max(metrics(tmp_path / "whole", "turns")) > 1 and not any(metrics(tmp_path / "whole", "clipped"))


def test_two_processes_whose_rollouts_differ_in_turns_finish(caller, tmp_path):
    run = RL | {"configs": [caller / "task.py"], "init_from": caller / "run", "max_steps": 2, "group_size": 2}
    in_turn(tmp_path, {"ddp": ("grpo", run), "sharded": ("grpo", run | {"zero_stage": 3})})
    assert metrics(tmp_path / "ddp", "turns") == metrics(tmp_path / "sharded", "turns")
    assert max(metrics(tmp_path / "ddp", "tool_calls")) > 0


def test_the_preview_the_chat_and_eval_use_the_same_tools(caller, tmp_path, capsys, monkeypatch):
    task, model = caller / "task.py", {"init_from": caller / "run", "dtype": "float32"}
    call("grpo", task, **model, preview=2, group_size=2, temperature=0.1, out_dir=tmp_path / "run")
    assert "<|im_end|>]]\n<|im_start|>user\n<tool_response>\na bird.a bird.\n" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()
    monkeypatch.setattr("sys.stdin", io.StringIO("a dog\n"))
    call("generate", task, **model, chat=True, temperature=0)
    assert capsys.readouterr().out.endswith("(f: a bird.a bird.)\nthe sea!\n")
    call("eval", task, **model, out=tmp_path / "rows.jsonl")
    assert last_json(capsys)["metric"] == pytest.approx(4.08)  # conversations of 6, 4 and 2 turns
    assert len(json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])["conversation"]) == 6
