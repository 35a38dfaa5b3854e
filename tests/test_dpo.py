import json
import math

import pytest
import torch
from helpers import (
    TINY_SFT,
    assert_same_curve,
    call,
    crash_at,
    from_hub,
    metrics,
    rows_of,
    shared,
    weights_bytes,
    write_rows,
)
from safetensors.torch import load_file

import dpo
from common.chat import chat
from common.chat.examples import ExampleSettings, Pairs
from common.console import UserError
from common.tokenizer import Tokenizer

ASK, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "q"), ("assistant", "a"), ("assistant", "b"))
)


@pytest.fixture
def tune(tmp_path, chat_run, pair_file):
    def run(name="run", **changes):
        call(
            "dpo",
            **TINY_SFT | {"init_from": chat_run, "data": pair_file, "out_dir": tmp_path / name, "lr": 1e-3} | changes,
        )
        return tmp_path / name

    return run


def marked(rows, chat_format):
    pairs = Pairs(rows_of(lambda: rows), "data", chat_format, ExampleSettings())
    return [pairs.chat.marked(*tokens) for tokens in pairs[0]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"instruction": "q", "input": "", "output": "c", "Chosen": "a", "REJECTED": "b"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": json.dumps([ASK, GOOD]), "rejected": json.dumps([ASK, BAD])},
        {"prompt": "q", "messages": [ASK, GOOD], "chosen": "a", "rejected": "b"},
        {"messages": [ASK, GOOD], "chosen": "a", "rejected": "b"},
        {"chosen": "qa", "rejected": "qb"},
        {"prompt": "q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": BAD},
    ],
)
def test_layouts_give_the_same_pair(bpe, row):
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert marked([row], chat.for_training(bpe)) == [f"{prompt}[[{reply}<|im_end|>]]" for reply in "ab"]


def test_earlier_replies_are_not_scored(bpe):
    row = {"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]}
    assert [text.count("[[") for text in marked([row], chat.for_training(bpe))] == [1, 1]


def test_a_prompt_is_kept_where_the_sides_go_on_with_a_users_turn(bpe):
    row = {
        "prompt": [ASK | {"content": "FIRST"}, GOOD, ASK | {"content": "2"}],
        "chosen": [GOOD, ASK, GOOD],
        "rejected": [GOOD, ASK, BAD],
    }
    assert all("FIRST" in text and text.count("[[") == 1 for text in marked([row], chat.for_training(bpe)))


def test_a_base_model_gets_no_template_and_whole_texts_share_their_start(bpe):
    texts = marked([{"chosen": "the cat sees us", "rejected": "the cat sea"}], chat.format_of(bpe))
    assert texts == ["the cat[[ sees us<|endoftext|>]]", "the cat[[ sea<|endoftext|>]]"]


def test_pairs_that_cannot_be_used_are_dropped_whole_and_counted(bpe):
    rows = [{"prompt": "q", "chosen": "a", "rejected": other} for other in ("a", "", "b")]
    rows.append({"prompt": "q", "chosen": "x" * 3000 + "a", "rejected": "x" * 3000 + "b"})
    pairs = Pairs(rows_of(lambda: rows), "data", chat.for_training(bpe), ExampleSettings(seq_len=2048))
    assert len(pairs) == 1 and "4 rows read, 0 truncated, 3 dropped" in pairs.report()
    with pytest.raises(UserError, match="row 1: no field 'rejected'"):
        marked([{"prompt": "q", "chosen": "a"}], chat.for_training(bpe))


@pytest.mark.parametrize("name", ["alpaca-politeness.json", "sharegpt-en.json"])
def test_the_shared_preference_files_are_read_as_they_are(name):
    chat_format = chat.format_of(Tokenizer.load(str(from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))))
    path = shared(f"preference/{name}")
    pairs = Pairs(rows_of(str(path)), name, chat_format, ExampleSettings(seq_len=8192))
    assert len(pairs) == sum(row["chosen"] != row["rejected"] for row in json.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        ({"nll_coef": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    ],
    ids=str,
)
def test_losses_and_gradient_norms_over_three_steps_are_trls(tune, tmp_path, chat_run, ours, theirs):
    import datasets
    import trl

    rows = [{"prompt": [ASK], "chosen": [GOOD | {"content": "a cat" * n}], "rejected": [BAD]} for n in (1, 2, 3)]
    # TRL would also score the newline after the end token.
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(chat_run)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        r"'<|im_end|>\n' }}", r"'<|im_end|>' + ('' if loop.last and message['role'] == 'assistant' else '\n') }}"
    )
    plain = {"schedule": "constant", "warmup_steps": 0, "weight_decay": 0, "betas": [0.9, 0.999], "val_fraction": 0}
    folder = tune(
        data=write_rows(tmp_path / "pairs.jsonl", rows), batch_size=3, micro_batch_size=2, max_steps=3, **plain, **ours
    )
    options = {"per_device_train_batch_size": 3, "max_steps": 3, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    config = trl.DPOConfig(
        str(tmp_path / "trl"), logging_steps=1, bf16=False, use_cpu=True, save_strategy="no", **options, **theirs
    )
    trainer = trl.DPOTrainer(
        str(chat_run), args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    for name, their_name in (("loss", "loss"), ("grad_norm", "grad_norm"), ("margin", "rewards/margins")):
        expected = [row[their_name] for row in trainer.state.log_history[:3]]
        assert metrics(folder, name) == pytest.approx(expected, rel=2e-3, abs=1e-4)


def test_label_smoothing_by_hand():
    cfg = dpo.Settings(init_from="x", data="x", beta=0.5, label_smoothing=0.2)
    log_ratios = torch.tensor([[2 * math.log(3) + 1, 1.0]], requires_grad=True)  # so that the sigmoid is 3/4
    (loss,) = dpo.preference_loss(log_ratios, torch.ones(1, 2), cfg)
    assert loss.item() == pytest.approx(-0.8 * math.log(0.75) - 0.2 * math.log(0.25))
    assert torch.autograd.grad(loss, log_ratios)[0][0].tolist() == pytest.approx([-0.025, 0.025], rel=1e-4)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2, "lr": 0.02}], ids=str)
def test_the_first_loss_is_ln_2_and_the_preference_is_learnt(tune, changes):
    rows = metrics(tune(**changes))
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and rows[0]["accuracy"] == 0.5
    assert rows[-1]["val_accuracy"] == 1 and rows[-1]["val_margin"] > 0.1


def test_padded_rows_give_the_curve_of_packed_ones(tune):
    assert_same_curve(tune("padded", packing=False, micro_batch_size=4), tune())


def test_the_reference_covers_only_the_rows_used_and_stays_the_original(tune):
    steady = {"schedule": "constant", "warmup_steps": 0}
    folder, unbroken = tune(max_steps=4, **steady), tune("unbroken", **steady)
    assert load_file(folder / "reference.safetensors")["train"].isfinite().all(dim=1).sum() == 4 * 6
    with crash_at(dpo, 6):
        tune(**steady)
    assert weights_bytes(tune(**steady)) == weights_bytes(unbroken)
