"""The encoder-decoder against transformers, sacrebleu, and the same run on other hardware."""

import json
import random

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from helpers import assert_same_curve, call, crash_at, from_hub, in_turn, last_json, metrics, weights_bytes, write_rows
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import seq2seq
from common import cli, hf
from common.batching import ByLength
from common.chat.examples import Tally
from common.console import UserError
from common.inference import translation
from common.inference.text_pairs import PairSettings, TextPairs, read_pairs
from common.inference.translation import BeamSettings
from common.schedule import lr_factor
from common.settings import ScheduleSettings

CPU = torch.device("cpu")
WORDS = {"cat": "猫", "dog": "狗", "sees": "看", "likes": "爱", "bird": "鸟", "sea": "海"}
TINY_T5 = {"dim": 32, "n_layer": 2, "n_decoder_layer": 1, "n_head": 2, "vocab_size": 300, "batch_size": 5}
TINY_T5 |= {"max_steps": 6, "log_every": 1, "eval_every": 3, "save_every": 3, "val_fraction": 0.03}
TINY_T5 |= {"max_new_tokens": 8, "device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("pairs") / "pairs.tsv"
    sentences = [rng.choices(list(WORDS), k=rng.randint(1, 4)) for _ in range(600)]
    path.write_text("".join(f"{' '.join(s)}\t{' '.join(map(WORDS.get, s))}\n" for s in sentences), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def translator(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("t5") / "run"
    run = {"max_steps": 200, "batch_size": 32, "eval_every": 100, "save_every": 0, "dropout": 0, "val_fraction": 0.1}
    call("seq2seq", **TINY_T5 | run, data=pairs, out_dir=folder)
    return folder


def assert_as_transformers(folder, texts, tokens, **search):
    model, tokenizer = hf.load(str(folder), CPU)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sources, encoded = translation.encode_sources(texts, tokenizer, 512), their_tokenizer(texts, padding=True)
    assert sources == their_tokenizer(texts)["input_ids"]
    encoded = encoded.convert_to_tensors("pt")
    inputs = torch.randint(200, (len(texts), 140), generator=torch.Generator().manual_seed(0))  # past the last bucket
    with torch.no_grad():
        expected = theirs(**encoded, decoder_input_ids=inputs).logits
        assert (model(inputs, sources=translation.padded(sources)) - expected).abs().max() <= 1e-4
    for beams in (1, 5):
        options = {"max_new_tokens": tokens, "num_beams": beams} | search
        written = their_tokenizer.batch_decode(theirs.generate(**encoded, **options), skip_special_tokens=True)
        ours = translation.complete_sources(
            model, tokenizer, sources, BeamSettings(temperature=0, **options), torch.Generator()
        )
        assert [one.text for one in ours] == [text.strip() for text in written]


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_models_give_the_logits_and_texts_of_transformers(name):
    texts = [
        "translate English to German: The house is wonderful.",
        "Who wrote Hamlet?",
        "summarize: " + "It rained. " * 9,
    ]
    assert_as_transformers(from_hub(name, weights=True), texts, tokens=12)


@pytest.mark.parametrize("search", [{}, {"length_penalty": 2.0}, {"length_penalty": 0.0, "repetition_penalty": 1.5}])
def test_transformers_opens_our_folder_and_searches_alike(translator, search):
    assert_as_transformers(
        translator, ["cat", "dog sees sea bird", "likes likes", "a new word", "sea" + " sea" * 8], 6, **search
    )


@pytest.mark.parametrize("kind", [{"gated": False, "tie_embeddings": True}, {}], ids=str)
def test_a_folder_survives_the_way_through_transformers(tmp_path, pairs, kind, capsys):
    call("seq2seq", **TINY_T5 | kind, data=pairs, out_dir=tmp_path / "ours")
    call("eval", init_from=tmp_path / "ours", check_hf=True)
    assert last_json(capsys)["hf_matches"]
    for auto in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer):
        auto.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    ours, theirs = (hf.load(str(tmp_path / name), CPU)[0] for name in ("ours", "theirs"))
    assert ours.config == theirs.config
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_typed_control_tokens_stay_text_under_unigram():
    tokenizer = hf.find(str(from_hub("google-t5/t5-small", weights=True)), t5=True).tokenizer
    ids = tokenizer.encode("a </s> b<pad><extra_id_0>")
    assert set(ids) & set(tokenizer.special.values()) == {tokenizer.unknown_id}  # it has no piece for "<"


def test_it_learns_and_eval_scores_as_sacrebleu_does(translator, tmp_path, capsys):
    assert (
        json.loads((translator / "best/score.json").read_text())["val_bleu"]
        == max(metrics(translator, "val_bleu"))
        > 60
    )
    rows = [("cat sees dog sea", "猫看狗鸟"), ("bird likes sea dog", "鸟爱海狗"), ("cat sees dog sea", "猫看狗海狗")]
    data = write_rows(tmp_path / "test.jsonl", [{"source": source, "target": target} for source, target in rows])
    call("eval", init_from=translator, data=data, out=tmp_path / "out.jsonl", micro_batch_size=1, num_beams=2)
    scores, outputs = (
        last_json(capsys),
        [json.loads(x)["completion"] for x in (tmp_path / "out.jsonl").read_text().splitlines()],
    )
    expected = sacrebleu.corpus_bleu(outputs, [["猫看狗鸟", "鸟爱海狗"], ["猫看狗海狗", None]], tokenize="char")
    assert (scores["bleu"], scores["sources"]) == (pytest.approx(expected.score), 2) and expected.score > 0
    call("generate", init_from=translator, prompt="cat sees dog sea", num_beams=2)
    assert capsys.readouterr().out == outputs[0] + "\n"


def test_sampling_follows_the_seed(translator, capsys):
    texts = []
    for seed in (1, 1, 2):
        call("generate", init_from=translator, prompt="cat", temperature=5, num_samples=3, seed=seed, max_new_tokens=6)
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


def test_frozen_weights_stay_bit_identical(translator, pairs, tmp_path):
    call("seq2seq", **TINY_T5, init_from=translator, freeze="shared,encoder", data=pairs, out_dir=tmp_path)
    before, after = (load_file(folder / "model.safetensors") for folder in (translator, tmp_path))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith(("decoder.", "lm_head."))}


def test_a_killed_run_ends_bit_identical(pairs, tmp_path):
    run = TINY_T5 | {"data": pairs, "batch_size": 150}  # with dropout, and across the end of an epoch
    call("seq2seq", **run, out_dir=tmp_path / "whole")
    with crash_at(seq2seq, 5):
        call("seq2seq", **run, out_dir=tmp_path / "broken")
    call("seq2seq", **run, out_dir=tmp_path / "broken")
    assert weights_bytes(tmp_path / "broken") == weights_bytes(tmp_path / "whole")


def test_two_processes_give_the_curve_of_one_sharded_or_not(pairs, translator, tmp_path):
    run = TINY_T5 | {"data": pairs, "dropout": 0, "sample_prompts": ["cat"], "micro_batch_size": 2}
    new, tuned = run | {"tie_embeddings": True, "optimizer": "muon"}, run | {"init_from": translator, "num_beams": 3}
    tuned |= {"freeze": "shared,encoder"}
    lean = {"zero_stage": 3, "activation_checkpointing": True}
    jobs = {"new-0": new, "new-3": new | lean, "tuned-0": tuned, "tuned-3": tuned | {"zero_stage": 3}}
    jobs |= {"stopped": new | lean | {"stop_at": 2}, "resumed": new | lean | {"out_dir": tmp_path / "stopped"}}
    in_turn(tmp_path, {name: ("seq2seq", job) for name, job in jobs.items()})
    for name, job in (("new", new), ("tuned", tuned)):
        call("seq2seq", **job | {"micro_batch_size": 64}, out_dir=tmp_path / name)
        assert_same_curve(tmp_path / f"{name}-0", tmp_path / name)
        assert_same_curve(tmp_path / f"{name}-3", tmp_path / name)
    assert weights_bytes(tmp_path / "stopped") == weights_bytes(tmp_path / "new-3")


def test_a_held_out_source_takes_all_its_targets_along(tmp_path):
    rows = [{"prompt": f"q{i % 50}", "response": f"a{i}"} for i in range(150)]
    flags = [f"--data={write_rows(tmp_path / 'rows.jsonl', rows)}", "--val_fraction=0.2", "--tokenizer=char"]
    data = TextPairs(cli.read(seq2seq.Settings, flags), None)
    trained = {data.tokenizer.decode(data[index][0][:-1].tolist()) for index in range(len(data))}
    assert [len(targets) for targets in data.val.values()] == [3] * 10
    assert len(data) == 120 and len(trained) == 40 and trained.isdisjoint(data.val)


ROWS = [("Hi, you, there.", "嗨。"), ('"Look," she said.', "看")]


@pytest.mark.parametrize(
    ("name", "text", "fields"),
    [
        ("a.tsv", '\ufeffHi, you, there.\t嗨。\tcredit\r\n\r\n"Look," she said.\t看\tcredit\r\n', {}),
        ("a.tsv", 'Hi, you, there.\t嗨。\n"""Look,"" she said."\t看\n', {}),
        ("a.tsv", '嗨。\tHi, you, there.\n看\t"Look," she said.', {"prompt_field": "2"}),
        ("a.csv", '"Hi, you, there.";嗨。\n"""Look,"" she said.";看\n', {}),
        ("a.tsv", 'Response\tPROMPT\n嗨。\tHi, you, there.\n看\t"Look," she said.\n', {}),
        (
            "a.tsv",
            'en\tzh\nHi, you, there.\t嗨。\n"Look," she said.\t看\n',
            {"prompt_field": "en", "response_field": "zh"},
        ),
    ],
)
def test_tables_as_people_save_them_give_the_same_pairs(tmp_path, name, text, fields):
    (tmp_path / name).write_bytes(text.encode())
    assert [
        row[1:] for row in read_pairs(str(tmp_path / name), PairSettings(data=name, **fields), Tally(), "train")
    ] == ROWS


@given(st.integers(1, 400), st.integers(1, 9), st.integers(0, 9))
def test_grouping_by_length_takes_each_example_once_in_every_epoch(count, batch_size, seed):
    order = ByLength(np.random.RandomState(seed).randint(1, 30, (count, 2)), batch_size, seed)
    taken = [
        index
        for step in range(1, 3 * count // batch_size + 2)
        for index in order.examples_at(range((step - 1) * batch_size, step * batch_size))
    ]
    assert all(sorted(taken[epoch * count :][:count]) == list(range(count)) for epoch in range(3))


def test_grouping_by_length_pads_little_in_later_epochs_too():
    lengths = np.random.RandomState(0).randint(1, 100, (5003, 1))
    steps = [
        lengths[ByLength(lengths, 10, 0).examples_at(range(10 * step, 10 * step + 10))] for step in range(600, 700)
    ]
    assert sum(step.max() * 10 for step in steps) < 1.05 * np.sum(steps)
    assert len({step.max() // 25 for step in steps[:20]}) == 4  # and not from short to long


def test_one_cycle_is_pytorchs():
    cfg = ScheduleSettings(schedule="one_cycle", warmup_steps=None, warmup_ratio=0.3, min_lr_ratio=0)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=2000)
    for step in range(1, 2000):
        assert lr_factor(step, 2000, cfg) == pytest.approx(theirs.get_last_lr()[0], abs=4e-3)
        optimizer.step()
        theirs.step()


def test_each_script_names_the_kind_of_model_that_it_needs(translator, base_run, pairs, chat_file, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"source": "a", "target": "b"}])
    for script, values, message in [
        ("sft", {"init_from": translator, "data": chat_file, "out_dir": tmp_path}, "encoder-decoder.*seq2seq.py"),
        ("seq2seq", {"init_from": base_run, "data": pairs, "out_dir": tmp_path}, "a decoder.*sft.py"),
        ("generate", {"init_from": base_run, "num_beams": 2}, "num_beams is for a T5"),
        ("generate", {"init_from": translator, "chat": True}, "is a T5"),
        ("eval", {"init_from": translator, "data": pairs, "task": "text"}, "task=bleu"),
        ("eval", {"init_from": translator, "data": rows, "out": rows}, "which this command writes"),
    ]:
        with pytest.raises(UserError, match=message):
            call(script, **values)


@pytest.mark.parametrize(
    ("name", "text", "fields", "expected"),
    [
        ("a.csv", "Hello, Tom;Hallo\nYes;Ja\nNo;Nein\n", {}, [("Hello, Tom", "Hallo"), ("Yes", "Ja"), ("No", "Nein")]),
        ("a.csv", "a, b;c\n", {}, "separator may be"),
        ("a.tsv", 'He said "hi, Tom.\tEr "hallo, Tom.\n', {}, [('He said "hi, Tom.', 'Er "hallo, Tom.')]),
        (
            "a.tsv",
            '"Wait.\tWarte.\ne\tf\t\nNow."\tJetzt.\n',
            {"quotes": False},
            [('"Wait.', "Warte."), ("e", "f"), ('Now."', "Jetzt.")],
        ),
        ("a.tsv", '"Wait.\tWarte.\ne\tf\t\nNow."\tJetzt.\n', {}, "Give --quotes"),
        ("a.tsv", '"Go," he said.\tGeh.\nlone\n', {}, [('"Go," he said.', "Geh.")]),
        ("a.tsv", 'source\ttarget\n"two\nlines"\tb\n', {}, [("two\nlines", "b")]),
        ("a.csv", "id,en,zh\n1,cat,猫\n", {}, "line 2: the first column looks like an id"),
        ("a.tsv", "12\tcat\t50\t猫\n", {"prompt_field": "2", "response_field": "4"}, [("cat", "猫")]),
        ("a.tsv", "answer\t回答\n", {"prompt_field": "1"}, [("answer", "回答")]),
        ("a.csv", "Source,Target\na,b\n", {"prompt_field": "Target"}, [("b", "a")]),
        ("a.csv", "Source,Target\na,b\n", {"response_field": "Source"}, [("b", "a")]),
        ("a.csv", "input,target\na,b\n", {}, [("a", "b")]),
        ("a.csv", "prompt,response,source\na,b,web\n", {}, [("a", "b")]),
        ("a.csv", "input,target,source\na,b,web\n", {}, "in 'source' or in 'input'"),
    ],
)
def test_an_unclear_table_is_read_rightly_or_refused(tmp_path, name, text, fields, expected):
    (tmp_path / name).write_bytes(text.encode())
    rows = read_pairs(str(tmp_path / name), PairSettings(data=name, **fields), Tally(), "train")
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            list(rows)
    else:
        assert [row[1:] for row in rows] == expected
