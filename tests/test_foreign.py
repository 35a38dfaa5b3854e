"""Models that run through transformers give its results, in every stage."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import families
import peft
import pytest
import tokenizers
import torch
import transformers
from helpers import TINY_RL, TINY_SFT, assert_same_curve, call, crash_at, in_turn, metrics, weights_bytes, write_rows
from safetensors.torch import load_file

import sft
from common import hf, model_check
from common.chat import chat
from common.chat.conversations import Conversation
from common.chat.examples import Examples, ExampleSettings
from common.console import UserError
from common.parallel import World
from common.sampling import complete
from common.settings import SamplingSettings
from common.tables.rows import Row
from common.tokenizer import Tokenizer

CPU = torch.device("cpu")
PAIRS = [("the cat likes", "a bird."), ("us", "the sea! a dog follows my café owner"), ("a dog sees the sea", "us.")]
REWARD = "def reward(prompts, completions, **columns):\n    return [len(text) for text in completions]\n"


@pytest.fixture(scope="module")
def three_chats(tmp_path_factory):
    rows = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
    return write_rows(tmp_path_factory.mktemp("three") / "chats.jsonl", rows)


@pytest.fixture(scope="module")
def chatty(bpe):
    return chat.for_training(bpe).tokenizer


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, bpe):
    folder = tmp_path_factory.mktemp("gpt2")
    families.save("gpt2", folder, bpe)
    return folder


@torch.no_grad()
def loss_in_transformers(model, tokenizer):
    chat_format, total, count = chat.Chat(tokenizer), 0.0, 0
    for prompt, response in PAIRS:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        (one,) = chat_format.encode([chat_format.render(Conversation(turns))])
        ids, trained = torch.tensor(one.ids.astype(int)), torch.tensor(one.weights[1:] > 0)
        logits = model(input_ids=ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits[trained], ids[1:][trained], reduction="sum").item()
        count += int(trained.sum())
    return total / count


@pytest.mark.parametrize("family", families.SETTINGS)
def test_a_family_trains_and_samples_as_in_transformers(tmp_path, chatty, three_chats, capsys, family):
    theirs = families.save(family, base := tmp_path / "base", chatty)
    run = TINY_SFT | {"init_from": base, "data": three_chats, "batch_size": 3, "max_steps": 2, "val_fraction": 0}
    call("sft", **run, lora_rank=2, lr=0.01, activation_checkpointing=True, out_dir=tmp_path / "run")
    output = capsys.readouterr()
    assert metrics(tmp_path / "run", "loss")[0] == pytest.approx(loss_in_transformers(theirs, chatty), rel=1e-4)
    assert ("packing is switched off" in output.err) == (family in families.LEAKING)
    assert "chunked loss" not in output.err

    tuned, report = type(theirs).from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values()) and tuned.config.architectures == [type(theirs).__name__]
    assert load_file(tmp_path / "run/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert loss_in_transformers(tuned, chatty) < loss_in_transformers(theirs, chatty)
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "run/checkpoints/step-000002")
    assert loss_in_transformers(adapted, chatty) == pytest.approx(loss_in_transformers(tuned, chatty), rel=1e-4)
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)

    ours, tokenizer = hf.load(str(tmp_path / "run"), CPU)
    model_check.speed_up(ours, World(CPU))
    assert "KV cache" not in ours.switched_off
    tokenizer.stop_ids, prompts = set(), [tokenizer.encode(text) for text in ("us", "a dog sees the sea! the cat")]
    written = complete(
        ours, tokenizer, prompts, SamplingSettings(temperature=0, max_new_tokens=12), torch.Generator(), 2
    )
    for prompt, completion in zip(prompts, written[1::2], strict=True):
        expected = tuned.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=[-1])
        assert completion.ids == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["gemma3", "mixtral", "qwen3_5"])
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2, "dtype": "bfloat16"}], ids=str)
def test_a_base_learns_chat_tokens_and_resumes_exactly(tmp_path, bpe, chat_file, family, changes):
    families.save(family, base := tmp_path / "base", bpe, torch.bfloat16)
    run = TINY_SFT | changes | {"init_from": base, "data": chat_file, "max_steps": 3, "save_every": 2, "batch_size": 2}
    call("sft", **run, out_dir=tmp_path / "whole")
    with crash_at(sft, 3):
        call("sft", **run, out_dir=tmp_path / "broken")
    call("sft", **run, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "whole"))
    assert all(torch.equal(before[name].float(), after[name].float()) for name in before if "vis" in name)


def test_every_stage_takes_a_foreign_model(tmp_path, gpt2, text_file, chat_file, pair_file, capsys):
    short = TINY_SFT | {"max_steps": 2}
    call("pretrain", **short, init_from=gpt2, teacher=gpt2, data=text_file, out_dir=tmp_path / "more")
    assert "reads at most 64 tokens" in capsys.readouterr().err
    call("sft", **short, init_from=tmp_path / "more", data=chat_file, out_dir=tmp_path / "chat")
    call("dpo", **short, init_from=tmp_path / "chat", data=pair_file, out_dir=tmp_path / "dpo")
    assert metrics(tmp_path / "dpo", "loss")[0] == pytest.approx(0.693147, abs=1e-5)  # GPT-2's dropout is off
    (reward := tmp_path / "reward.py").write_text(REWARD)
    for script, changes in (("grpo", {}), ("ppo", {}), ("ppo", {"lora_rank": 2, "quantize": "nf4"})):
        run = TINY_RL | changes | {"max_steps": 1, "overwrite": True, "out_dir": tmp_path / script}
        call(script, reward, **run, init_from=tmp_path / "dpo", data=chat_file)
        assert metrics(tmp_path / script, "kl") == pytest.approx([0], abs=1e-5)
    call("eval", init_from=tmp_path / "grpo", data=chat_file, check_hf=True)
    call("export", init_from=tmp_path / "grpo", out=tmp_path / "model.gguf")
    assert re.search("convert_hf_to_gguf.py .*grpo", capsys.readouterr().out)
    assert f'FROM "{(tmp_path / "grpo").resolve()}"' in (tmp_path / "model.Modelfile").read_text()


def test_two_processes_give_the_curve_of_one_sharded_or_not(tmp_path, bpe, chat_file):
    families.save("gemma3", base := tmp_path / "base", bpe)
    run = TINY_SFT | {"init_from": base, "data": chat_file, "max_steps": 3}
    ways = {"ddp": {}, "sharded": {"zero_stage": 3, "activation_checkpointing": True}}
    ways["lora"] = {"zero_stage": 3, "lora_rank": 2}
    in_turn(tmp_path, {name: ("sft", run | changes) for name, changes in ways.items()})
    call("sft", **run, out_dir=tmp_path / "one")
    call("sft", **run, lora_rank=2, out_dir=tmp_path / "one-lora")
    for name, reference in (("ddp", "one"), ("sharded", "one"), ("lora", "one-lora")):
        assert_same_curve(tmp_path / name, tmp_path / reference)
        weights = (load_file(tmp_path / folder / "best/model.safetensors") for folder in (name, reference))
        torch.testing.assert_close(*weights, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "which flatlm never runs"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "no causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"n_layer": 3}, "lacks the weights"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, gpt2, change, message):
    folder = shutil.copytree(gpt2, tmp_path / "model")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(json.loads((gpt2 / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        hf.load(str(folder), CPU)
    assert not (tmp_path / "ran").exists()


def test_a_stored_head_wins_over_the_flag(tmp_path, bpe):
    theirs = families.save("phi3", tmp_path, bpe)
    spec = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(spec | {"tie_word_embeddings": True}))
    ids = torch.arange(9)[None]
    torch.testing.assert_close(hf.load(str(tmp_path), CPU)[0](ids), theirs(ids).logits)


def test_a_token_without_a_row_is_no_obstacle(tmp_path, gpt2, chat_file):
    """As Gemma's token for pictures, in its models that read none."""
    folder = shutil.copytree(gpt2, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    call("sft", **TINY_SFT | {"max_steps": 1}, init_from=folder, data=chat_file, out_dir=tmp_path / "run")
    assert json.loads((tmp_path / "run/config.json").read_text())["vocab_size"] == 300


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("gemma3", "<end_of_turn>"),
        ("gemma4", "<turn|>"),
        ("lfm2", "<|im_end|>"),
        ("mistral", "</s>"),
        ("mistral_v2", "</s>"),
        ("mistral_medium_3_5", "</s>"),
        ("phi3", "<|end|>"),
        ("phi4", "<|im_end|>"),
        ("qwen3_5_nothink", "<|im_end|>"),
    ],
)
def test_a_real_template_trains_each_reply_and_its_end(bpe, name, end):
    """TRL ships the templates. The prompt of each reply must be the one that transformers writes."""
    source = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text("utf-8")
    backend = tokenizers.Tokenizer.from_str(bpe.backend.to_str())
    backend.add_special_tokens(["<s>", "</s>", *re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]", source)])
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    chat_format = chat.for_training(Tokenizer(backend, ends | {"chat_template": source}, name))
    assert chat_format.tokenizer.vocab[end] in chat_format.tokenizer.stop_ids
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **ends)
    turns = [{"role": role, "content": f"{role} {n}"} for n in (1, 2) for role in ("user", "assistant")]
    examples = Examples([Row("row", {"messages": turns})], "rows", chat_format, ExampleSettings(seq_len=8000))
    marked = [examples.chat.marked(*examples[index][0]) for index in range(len(examples))]
    assert [one.strip() for one in re.findall(r"\[\[(.*?)\]\]", "".join(marked))] == [
        f"assistant {n}{end}" for n in (1, 2)
    ]
    prompt = theirs.apply_chat_template(turns[:3], tokenize=False, add_generation_prompt=True)
    assert marked[-1].rpartition("[[")[0].replace("[[", "").replace(">]]", ">") == prompt


def test_sampling_in_half_precision_keeps_the_cache(gpt2, capsys):
    call("generate", init_from=gpt2, prompt="the cat", max_new_tokens=2, dtype="bfloat16")
    output = capsys.readouterr()
    assert output.out.startswith("the cat") and "switched off" not in output.err


def test_under_longrope_a_row_does_not_depend_on_its_neighbours(tmp_path, chatty, three_chats):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    limit = {"original_max_position_embeddings": 30}
    theirs = families.save(
        "phi3", tmp_path, chatty, settings=families.SMALL | limit | {"rope_parameters": rope | limit}
    )
    run = TINY_SFT | {"init_from": tmp_path, "data": three_chats, "batch_size": 3, "max_steps": 1, "val_fraction": 0}
    for packing in (True, False):
        call("sft", **run, packing=packing, out_dir=tmp_path / str(packing))
        assert metrics(tmp_path / str(packing), "loss") == [
            pytest.approx(loss_in_transformers(theirs, chatty), rel=1e-4)
        ]
    ours, tokenizer = hf.load(str(tmp_path), CPU)
    tokenizer.stop_ids, prompts = set(), [[5, 6], list(range(26))]
    written = complete(ours, tokenizer, prompts, SamplingSettings(temperature=0, max_new_tokens=10), torch.Generator())
    for ids, completion in zip(prompts, written, strict=True):
        for token in completion.ids:
            assert token == theirs(torch.tensor([ids])).logits[0, -1].argmax()
            ids = [*ids, token]
