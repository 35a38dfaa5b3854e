"""Adapters as a starting point, as checkpoints, and on a base in 4 bits."""

import json
import shutil

import families
import peft
import pytest
import torch
import transformers
from helpers import TINY_RL, TINY_SFT, call, crash_at, last_json, metrics, random_model, weights_bytes, write_rows
from safetensors.torch import load_file

import sft
from common import files, hf
from common.console import UserError
from common.lora import lora
from common.tokenizer import Tokenizer

CPU = torch.device("cpu")
IDS = torch.arange(12)[None] * 7
REWARD = "def reward(prompts, completions, **columns):\n    return [len(text) for text in completions]\n"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def logits(folder, **options):
    return hf.load(str(folder), CPU, **options)[0](IDS)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def peft_adapter(base, folder, **options):
    """Returns the logits that PEFT gives."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "lora_dropout": 0.1} | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()(IDS).logits


@pytest.fixture
def run(chat_file):
    return TINY_SFT | {"data": chat_file, "lora_rank": 2, "lr": 0.02, "max_steps": 4, "save_every": 2, "eval_every": 2}


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"k_proj": 2}},
        {"target_modules": ["q_proj", "v_proj", "lm_head"], "alpha_pattern": {"0.self_attn.v_proj": 9}},
        {"target_modules": ["o_proj"], "trainable_token_indices": {"embed_tokens": [14, 7]}},
    ],
    ids=["some", "rslora", "head", "rows"],
)
def test_anyones_adapter_loads_and_trains_on(tmp_path, chat_run, run, options):
    expected = peft_adapter(chat_run, first := tmp_path / "first", **options)
    assert_close(logits(first), expected)
    call("sft", **run | {"lr": 0}, init_from=first, out_dir=tmp_path / "still")
    assert_close(logits(tmp_path / "still"), expected)
    call("sft", **run, init_from=first, out_dir=tmp_path / "run")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert_close(theirs(IDS).logits, logits(tmp_path / "run"))
    assert theirs.peft_config["default"].base_model_name_or_path == str(chat_run)
    call("export", init_from=first, out=tmp_path / "first.gguf")


def test_an_adapter_on_gpt2s_transposed_layers(tmp_path, bpe):
    families.save("gpt2", tmp_path / "base", bpe)
    expected = peft_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["c_proj"])
    assert_close(logits(tmp_path / "adapter"), expected)


@pytest.mark.parametrize("option", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}], ids=str)
def test_an_option_that_is_not_computed_is_refused_by_name(tmp_path, chat_run, option):
    peft_adapter(chat_run, tmp_path, target_modules=["q_proj"], **option)
    with pytest.raises(UserError, match=f"{next(iter(option))}=.* is not supported"):
        logits(tmp_path)


def test_the_reference_is_the_adapter_as_it_started(tmp_path, base_run, run, chat_file, pair_file):
    call("sft", **run, init_from=base_run, out_dir=tmp_path / "sft")
    first = tmp_path / "sft/adapter"
    call("dpo", **TINY_SFT | {"max_steps": 1}, init_from=first, data=pair_file, out_dir=tmp_path / "dpo")
    assert metrics(tmp_path / "dpo", "loss") == pytest.approx([0.693147], abs=1e-5)
    (reward := tmp_path / "reward.py").write_text(REWARD)
    call("grpo", reward, **TINY_RL | {"max_steps": 2}, init_from=first, data=chat_file, out_dir=tmp_path / "grpo")
    before, after = metrics(tmp_path / "grpo", "kl")
    assert before == pytest.approx(0, abs=1e-7) and after > 1e-6


def test_a_second_adapter_names_its_true_base(tmp_path, chat_run, run, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call("sft", **run, init_from=chat_run, out_dir="first")
    call("sft", **run, init_from="first", out_dir="second")
    assert "To go on training its own adapter, give --init_from=first/adapter" in capsys.readouterr().err
    spec = json.loads((tmp_path / "second/adapter/adapter_config.json").read_text())
    assert spec["base_model_name_or_path"] == str(tmp_path / "first")
    assert spec["trainable_token_indices"] is None  # a chat model needs no token rows, which vLLM would refuse


def test_checkpoints_hold_the_adapter_and_the_end_is_merged(tmp_path, chat_run, run):
    base = tmp_path / "base"
    base.mkdir()
    hf.save(base, hf.load(str(chat_run), CPU)[0], hf.find(str(chat_run)).tokenizer, torch.bfloat16)
    run |= {"init_from": base, "lr": 0.3, "eval_every": 1}
    with crash_at(sft, 4):
        call("sft", **run, out_dir=tmp_path / "run")
    assert not [*(tmp_path / "run").rglob("model*.safetensors")]
    checkpoint = tmp_path / "run/checkpoints/step-000002"
    assert files.read_json(checkpoint / "state.json")["flatlm_format"] == 2
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    assert_close(logits(checkpoint), theirs(IDS).logits)

    call("sft", **run, out_dir=tmp_path / "run")
    call("sft", **run, merge="float32", out_dir=tmp_path / "wide")
    call("sft", **run, merge=False, out_dir=tmp_path / "apart")
    assert files.read_json(tmp_path / "run/best/score.json")["step"] < 4
    for part in ("", "best"):
        assert {one.dtype for one in load_file(tmp_path / "run" / part / "model.safetensors").values()} == {
            torch.bfloat16
        }
        assert_close(logits(tmp_path / "wide" / part), logits(tmp_path / "apart" / part))
        assert_close(logits(tmp_path / "run" / part / "adapter"), logits(tmp_path / "apart" / part))
    assert not [*(tmp_path / "apart").rglob("model*.safetensors")]


def test_a_checkpoint_of_format_1_resumes(tmp_path, chat_run, run, monkeypatch):
    """It held a merged model and all that trains, which on a chat model too included token rows."""

    def save_as_format_1(folder, model, tokenizer):
        with monkeypatch.context() as patch:
            patch.setattr(hf, "save_adapter", lambda folder, model, _: model.adapter.save(folder))
            hf.save(folder, model, tokenizer)

    with monkeypatch.context() as patch:
        patch.setattr(sft.tuning, "untrained_markers", lambda cfg, base, talk: talk.marker_ids)
        call("sft", **run, init_from=chat_run, out_dir=tmp_path / "whole")
        patch.setattr(hf, "save_adapter", save_as_format_1)
        patch.setattr(lora.Attached, "beside_matrices", lora.Attached.parameters)
        with crash_at(sft, 3):
            call("sft", **run, init_from=chat_run, out_dir=tmp_path / "old")
    call("sft", **run, init_from=chat_run, out_dir=tmp_path / "old")
    assert weights_bytes(tmp_path / "old") == weights_bytes(tmp_path / "whole")


def test_t5_gets_an_adapter_that_peft_opens(tmp_path, chat_file):
    short = TINY_SFT | {"data": chat_file, "max_steps": 4, "val_fraction": 0, "dropout": 0}
    call("seq2seq", **short, dim=32, n_layer=1, vocab_size=300, out_dir=tmp_path / "base")
    call("seq2seq", **short, init_from=tmp_path / "base", lora_rank=2, lr=0.05, out_dir=tmp_path / "run")
    theirs = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "run/adapter")
    ours, base = (hf.load(str(tmp_path / name), CPU)[0](IDS, sources=IDS) for name in ("run", "base"))
    assert_close(ours, theirs(IDS, decoder_input_ids=IDS).logits)
    assert (ours - base).abs().max() > 0.01


@pytest.fixture(params=["ours", "gpt2", "gemma3"])
def wide_base(request, tmp_path, chat_run):
    """With widths that bitsandbytes' blocks of 64 divide."""
    folder, tokenizer = tmp_path / "base", hf.find(str(chat_run)).tokenizer
    folder.mkdir()
    if request.param == "ours":
        hf.save(folder, random_model(dim=64, hidden_dim=128), tokenizer)
    else:
        families.save(request.param, folder, tokenizer)
    return folder


def test_a_base_in_4_bits_is_that_of_transformers(tmp_path, wide_base, run, capsys):
    architecture = getattr(transformers, files.read_json(wide_base / "config.json")["architectures"][0])
    config = transformers.BitsAndBytesConfig(**NF4, llm_int8_skip_modules=["lm_head", "model.vision_tower"])
    theirs = architecture.from_pretrained(wide_base, quantization_config=config, device_map="cpu")
    theirs.save_pretrained(stored := tmp_path / "stored")
    Tokenizer.load(str(wide_base)).save(stored)
    expected = theirs.train()(IDS, **{"token_type_ids": 0 * IDS} if "Gemma" in architecture.__name__ else {}).logits
    if "GPT2" not in architecture.__name__:  # in evaluation it would switch to a bfloat16 kernel, and here drop out
        assert_close(logits(wide_base, quantize_as="nf4"), expected)
    assert_close(logits(stored), logits(wide_base, quantize_as="nf4"))

    call("sft", **run, init_from=wide_base, quantize="nf4", out_dir=tmp_path / "run")
    with crash_at(sft, 3):
        call("sft", **run, init_from=stored, out_dir=tmp_path / "again")
    call("sft", **run, init_from=stored, out_dir=tmp_path / "again")
    losses = metrics(tmp_path / "run", "loss")
    assert losses == pytest.approx(metrics(tmp_path / "again", "loss"), rel=1e-4) and losses[-1] < losses[0]
    assert_close(logits(tmp_path / "run"), logits(tmp_path / "run/adapter"))  # both on the original weights
    assert_close(logits(tmp_path / "again"), logits(tmp_path / "run/adapter", quantize_as="nf4"))
    call("eval", init_from=tmp_path / "run/adapter", data=run["data"], quantize="nf4")
    assert last_json(capsys)["loss"] < losses[0]


def test_4_bits_need_an_adapter(tmp_path, chat_run, run):
    with pytest.raises(UserError, match="add --lora_rank"):
        call("sft", **run | {"lora_rank": 0}, init_from=chat_run, quantize="nf4", out_dir=tmp_path)


@pytest.mark.parametrize(
    ("shape", "limit"),
    [((4096, 12288, False), 8.0), ((2560, 9728, True), 5.5)],
    ids=["8B", "4B"],
)
def test_qwen3_fits_a_small_card(tmp_path, chat_run, capsys, shape, limit):
    spec = files.read_json(chat_run / "config.json") | {"torch_dtype": "bfloat16", "vocab_size": 151936}
    spec |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    spec |= dict(zip(["hidden_size", "intermediate_size", "tie_word_embeddings"], shape, strict=True))
    files.write_json(tmp_path / "config.json", spec)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(chat_run / name, tmp_path)
    data = write_rows(tmp_path / "long.jsonl", [{"prompt": "us", "response": "a dog " * 3000}] * 4)
    call("sft", "config/qlora_8gb.py", init_from=tmp_path, data=data, device="cuda", device_memory=8.5, dry_run=True)
    summary = capsys.readouterr().out
    assert "up to 2,048 tokens" in summary and float(summary.split("memory:")[1].split()[0]) <= limit


def test_only_a_run_that_keeps_its_heap_plans_for_fragmentation(chat_run, chat_file, monkeypatch, capsys):
    def planned(slack, quantize):
        monkeypatch.setattr("common.memory.HEAP_SLACK", slack)
        call("sft", init_from=chat_run, data=chat_file, lora_rank=2, quantize=quantize, device="cpu", dry_run=True)
        return float(capsys.readouterr().out.split("memory:")[1].split()[0])

    assert planned(100, None) > planned(1, None)
    assert planned(100, "nf4") == planned(1, "nf4")


@pytest.mark.parametrize(("lr", "dtype"), [(0.05, "bfloat16"), (2e-3, "float16"), (3e-6, "float32")])
def test_merging_keeps_what_the_adapter_gained(tmp_path, chat_run, run, lr, dtype):
    (base := tmp_path / "base").mkdir()
    hf.save(base, random_model(), Tokenizer.load(str(chat_run)), torch.bfloat16)
    call("sft", **run | {"lr": lr}, init_from=base, out_dir=tmp_path / "run")
    assert files.read_json(tmp_path / "run/config.json")["torch_dtype"] == dtype
    before, gained, kept = (logits(folder).flatten() for folder in (base, tmp_path / "run/adapter", tmp_path / "run"))
    assert (kept - before) @ (gained - before) > 0.9 * (gained - before).square().sum()
    for name in ("run", "run/adapter"):  # export.py asks this
        assert (hf.find(str(tmp_path / name)).least_dtype() == torch.float32) == (dtype == "float32")


def test_in_half_precision_a_reloaded_adapter_computes_what_the_run_did(tmp_path, bpe, run, capsys):
    theirs = families.save("gpt2", base := tmp_path / "base", bpe)
    theirs.transformer.wte.weight.data[:, 0], theirs.transformer.ln_f.bias.data[0] = 1, -140  # as in the real GPT-2
    theirs.save_pretrained(base)
    for quantize in ("nf4", None):
        same = {"dtype": "bfloat16", "quantize": quantize, "check_model": False}
        out = tmp_path / str(quantize)
        call(
            "sft", **run | same | {"max_steps": 1, "lr": 1e-3}, init_from=base, merge=False, packing=False, out_dir=out
        )
        call("eval", **same, init_from=out, max_new_tokens=1)
        assert last_json(capsys)["loss"] == pytest.approx(metrics(out, "val_loss")[-1], abs=2e-3)


def test_an_adapter_on_a_tied_head_is_refused(tmp_path, bpe):
    hf.save(tmp_path, random_model(tie_embeddings=True), bpe)
    peft_adapter(tmp_path, tmp_path / "peft", target_modules=["q_proj", "lm_head"])
    with pytest.raises(UserError, match="ties to the embedding"):
        logits(tmp_path / "peft")


def test_a_bases_special_ids_come_through_tuning(tmp_path, chat_run, run):
    base, ids = shutil.copytree(chat_run, tmp_path / "base"), {"bos_token_id": 298, "pad_token_id": 297}
    ids["eos_token_id"] = [299, 297]
    for name in ("config.json", "generation_config.json"):
        files.write_json(base / name, files.read_json(base / name) | ids)
    call("sft", **run, init_from=base, out_dir=tmp_path / "run")
    for name in ("config.json", "generation_config.json"):
        assert files.read_json(tmp_path / "run" / name).items() >= ids.items()
