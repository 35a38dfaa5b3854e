import json

import pytest
import torch
import transformers
from helpers import TINY_SFT, call, crash_at, from_hub, launch, metrics, random_model, weights_bytes, write_rows
from safetensors.torch import load_file

import sft
from common import hf, stdlib
from common.console import UserError
from common.lora import lora
from common.settings import LoraSettings
from common.tokenizer import Tokenizer

CPU = torch.device("cpu")
INPUTS = torch.tensor([[298, 5, 70, 299, 9, 297, 120]])  # with the control tokens


@pytest.fixture
def tune(tmp_path, base_run, chat_file):
    def run(name="run", **changes):
        call("sft", **TINY_SFT | {"init_from": base_run, "data": chat_file, "out_dir": tmp_path / name} | changes)
        return tmp_path / name

    return run


def test_a_tuned_model_answers_and_stops_here_and_in_transformers(chat_run, capsys):
    call("generate", init_from=chat_run, prompt="a dog likes", temperature=0)
    assert capsys.readouterr().out == "the sea!\n"
    tokenizer, model = (
        auto.from_pretrained(chat_run) for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "小明"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].size(1) :]
    assert tokenizer.decode(reply) == "us.<|im_end|>"


@pytest.mark.parametrize(
    "changes",
    [{"packing": False}, {"micro_batch_size": 4}, {"micro_batch_tokens": 30}, {"activation_checkpointing": True}],
    ids=str,
)
def test_the_layout_in_memory_does_not_change_the_curve(tune, changes):
    plain, changed = tune("plain"), tune("changed", **changes)
    for name in ("loss", "grad_norm", "val_loss", "tokens"):
        assert metrics(changed, name) == pytest.approx(metrics(plain, name), rel=1e-3)


def test_the_first_loss_is_the_weighted_mean_that_transformers_computes(tune, chat_run, tmp_path):
    chats = [
        [{"role": "user", "content": "us"}, {"role": "assistant", "content": text, "weight": weight}]
        for text, weight in (("a cat", 1), ("the dog sees a sea", 3))
    ]
    folder = tune(
        init_from=chat_run,
        data=write_rows(tmp_path / "two.jsonl", chats),
        batch_size=2,
        micro_batch_size=1,
        val_fraction=0,
    )
    tokenizer, model = (
        auto.from_pretrained(chat_run) for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    total = count = 0
    for messages in chats:
        ids = tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
        weight = messages[1]["weight"] * (len(ids) - start)
        total += weight * model(torch.tensor([ids]), labels=torch.tensor([[-100] * start + ids[start:]])).loss.item()
        count += weight
    assert metrics(folder, "loss")[0] == pytest.approx(total / count, rel=1e-4)


@pytest.mark.parametrize("changes", [{"tie_embeddings": True}, {"qk_norm": False, "qkv_bias": True}], ids=str)
def test_peft_with_the_adapter_computes_the_merged_model(tune, tmp_path, bpe, changes):
    import peft

    base = tmp_path / "base"
    base.mkdir()
    hf.save(base, random_model(**changes), bpe)
    folder = tune(init_from=base, lora_rank=4, lr=0.02, lora_targets=["q_proj", "down_proj"])
    before, after = load_file(base / "model.safetensors"), load_file(folder / "model.safetensors")
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed - {"lm_head"} == {"q_proj", "down_proj", "embed_tokens"}
    moved = (before["model.embed_tokens.weight"] != after["model.embed_tokens.weight"]).any(dim=1).nonzero()
    assert moved.flatten().tolist() == [bpe.special["<|im_start|>"], bpe.special["<|im_end|>"]]

    adapted = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), folder / "adapter"
    )
    merged = hf.load(str(folder), CPU)[0](INPUTS)
    torch.testing.assert_close(adapted(INPUTS).logits, merged, atol=1e-4, rtol=0)
    probe = json.loads((folder / "flatlm.json").read_text())["probe_logits"]  # from the unmerged model in training
    torch.testing.assert_close(hf._probe(hf.load(str(folder), CPU)[0])[0], torch.tensor(probe), atol=1e-4, rtol=0)


def test_a_base_in_half_precision_stays_so_and_gives_the_gradients_of_fp32():
    gradients = []
    for dtype in (torch.bfloat16, torch.float32):
        model = random_model()
        lora.attach(model, LoraSettings(lora_rank=2), "base", dtype, [298])
        stored = random_model(seed=1).bfloat16().state_dict()
        model.load_state_dict(stored, strict=False)
        assert model.lm_head.weight.dtype == dtype
        torch.manual_seed(0)
        for parameter in lora.parameters(model).values():
            torch.nn.init.normal_(parameter, std=0.1)
        model(INPUTS, INPUTS)[0].sum().backward()
        gradients.append({name: parameter.grad for name, parameter in lora.parameters(model).items()})
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"freeze": ["mlp"]}], ids=str)
def test_a_crashed_run_ends_bit_identical(tune, changes):
    unbroken = tune("unbroken", dropout=0.1, **changes)
    with crash_at(sft, 6):
        tune(dropout=0.1, **changes)
    assert weights_bytes(tune(dropout=0.1, **changes)) == weights_bytes(unbroken)


def test_frozen_weights_stay_bit_identical(tune, base_run):
    before, after = (
        load_file(folder / "model.safetensors") for folder in (base_run, tune(freeze=["embed", "layers.0.*proj"]))
    )
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "embed" in name or ("layers.0." in name and "proj" in name)}
    with pytest.raises(UserError, match="'embedd' matches no parameter"):
        tune("typo", freeze=["embedd"])


def test_chat_tokens_are_added_to_a_base_that_lacks_them(tune, tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    hf.save(
        base, random_model(vocab_size=50257, dim=8, n_layer=1), Tokenizer.load(str(from_hub("openai-community/gpt2")))
    )
    folder = tune(init_from=base, max_steps=1, lr=0, val_fraction=0)
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    assert len(head) == 50259 and torch.equal(head[50258], head[50256])
    torch.testing.assert_close(head[50257], head[:50257].mean(dim=0))
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [50256, 50258]


def test_conversations_may_be_longer_than_the_bases_context(tune, tmp_path):
    data = write_rows(tmp_path / "long.jsonl", [{"prompt": "x" * 100, "response": "a"}])
    assert json.loads((tune(data=data) / "config.json").read_text())["max_position_embeddings"] > 100


def test_preview_marks_the_trained_tokens_and_writes_nothing(tune, capsys):
    assert not tune(preview=2).exists()
    output = capsys.readouterr().out
    assert (
        "60 rows read" in output and output.count("--- example") == 2 and "assistant\n[[the sea!<|im_end|>]]" in output
    )


def test_two_processes_give_the_curve_of_one(tune, tmp_path, base_run, chat_file):
    run = TINY_SFT | {"init_from": base_run, "data": chat_file, "batch_size": 3, "lora_rank": 2}
    launch("sft", processes=2, **run, micro_batch_size=1, out_dir=tmp_path / "two")
    for name in ("loss", "grad_norm", "val_loss"):
        assert metrics(tmp_path / "two", name) == pytest.approx(metrics(tune(**run), name), rel=1e-3)


def test_the_default_recipe_asks_about_the_standard_library(tmp_path, base_run, monkeypatch):
    monkeypatch.setattr(stdlib, "source_files", lambda: [json.__file__, json.decoder.__file__])
    assert any(
        "json.dumps" in row["question"] and row["answer"].startswith("Serialize") for row in stdlib.docstring_chats()
    )
    call("sft", "config/sft.py", init_from=base_run, out_dir=tmp_path, max_steps=4, batch_size=4, log_every=1)
    assert metrics(tmp_path, "step") == [1, 2, 3, 4]


def test_the_recipe_lengthens_a_run_on_few_rows_unless_the_user_sets_a_length(base_run, chat_file, capsys):
    for length, steps in (({}, 100), ({"epochs": 1}, 2), ({"max_steps": 30}, 30), ({"min_steps": 9, "epochs": 1}, 9)):
        call("sft", "config/sft.py", init_from=base_run, data=chat_file, dry_run=True, **length)
        printed = capsys.readouterr()
        assert f"training:  {steps} steps" in printed.out and ("hardly learns to chat" in printed.err) == (steps < 25)
