"""Data that is ids already: rows of input_ids, and other tools' token files."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from helpers import TINY_RUN, call, last_json, metrics, weights_bytes, write_rows
from hypothesis import given
from hypothesis import strategies as st

import pretrain
from common.console import UserError
from common.evals import questions
from common.parallel import World
from common.tables import id_rows
from common.tables.rows import Row

IDS_RUN = TINY_RUN | {"tokenizer": "none", "vocab_size": 10}
TOKENS = np.arange(3000) ** 2 % 7


def copy_task(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        ids = [rng.randrange(1, 10) for _ in range(rng.randint(1, 3))]
        yield {"input_ids": [*ids, 0, ids[0]], "labels": [-100] * (len(ids) + 1) + [ids[0]]}


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ids")
    data = write_rows(folder / "rows.jsonl", copy_task(600, 0))
    call(
        "pretrain",
        **IDS_RUN | {"max_steps": 80, "batch_size": 32, "eval_every": 0, "save_every": 0},
        data=data,
        out_dir=folder / "run",
    )
    return folder / "run"


def test_rows_teach_a_task(copier, tmp_path, capsys):
    call("eval", init_from=copier, data=write_rows(tmp_path / "test.jsonl", copy_task(100, 1)))
    scores = last_json(capsys)
    assert scores["task"] == "ids" and scores["tokens"] == 100 and scores["row_accuracy"] > 0.9
    call("eval", init_from=copier)
    assert last_json(capsys)["loss"] == pytest.approx(metrics(copier, "val_loss")[-1], rel=1e-4)
    call("generate", init_from=copier, prompt="7 3 0", max_new_tokens=1, temperature=0)
    assert capsys.readouterr().out.split()[-4:] == ["7", "3", "0", "7"]


def test_labels_mean_what_they_do_in_transformers(copier, tmp_path, capsys):
    row = {"input_ids": [1, 2, 3, 4, 5], "labels": [9, 8, -100, 4, 1]}
    call("eval", init_from=copier, data=write_rows(tmp_path / "one.jsonl", [row]))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(copier)
    expected = theirs(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss.item()
    assert last_json(capsys)["loss"] == pytest.approx(expected, rel=1e-4)


def of_rows(rows, **settings):
    def data():
        return [{"input_ids": ids} for ids in rows]

    return id_rows.IdRows(pretrain.Settings(data=data, tokenizer="none", vocab_size=10, **settings), None)


@given(st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=6), min_size=1, max_size=9), st.integers(1, 4))
def test_an_epoch_has_each_row_once_and_whole(rows, micro_batch_size):
    data, seen = of_rows(rows, val_fraction=0), []
    for batch in data.batches(range(len(rows)), micro_batch_size, World(torch.device("cpu"))):
        seen += [[x[0].item(), *y[y >= 0].tolist()] for x, y in zip(batch.inputs, batch.targets, strict=True)]
    assert sorted(seen) == sorted(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 10]}, "line 1 holds the id 10"),
        ({"input_ids": [1] * 40}, "never cut"),
        ({"input_ids": [1, 2], "labels": [2]}, "unshifted"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        call("pretrain", **IDS_RUN, data=write_rows(tmp_path / "rows.jsonl", [row]), out_dir=tmp_path / "run")


def write_shard(path, tokens, magic=20240520, dtype="<u2"):
    header = np.zeros(256, dtype="<i4")
    header[:3] = magic, 1, len(tokens)
    path.write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


def test_every_kind_of_token_file_gives_the_same_run(tmp_path, capsys):
    writers = {
        "{}.bin": lambda path, tokens: tokens.astype("<u2").tofile(path),
        "fineweb_{}_000001.bin": write_shard,
        "llama_{}_000001.bin": lambda path, tokens: write_shard(path, tokens, 20240801, "<u4"),
        "edufineweb_{}_000001.npy": np.save,
    }
    for number, (name, write) in enumerate(writers.items()):
        (data := tmp_path / f"data{number}").mkdir()
        write(data / name.format("train"), TOKENS)
        write(data / name.format("val"), TOKENS[:200])
        call("pretrain", **IDS_RUN, data=data, out_dir=tmp_path / f"run{number}")
        assert weights_bytes(tmp_path / f"run{number}") == weights_bytes(tmp_path / "run0")
        call("eval", init_from=tmp_path / "run0", data=data / name.format("val"))
        assert last_json(capsys)["loss"] == pytest.approx(metrics(tmp_path / "run0", "val_loss")[-1], rel=1e-4)


def test_a_cut_shard_is_refused(tmp_path):
    write_shard(path := tmp_path / "train.bin", TOKENS)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UserError, match="does not hold the 3,000 tokens"):
        call("pretrain", **IDS_RUN, data=path, out_dir=tmp_path / "run")


def test_nanogpts_characters_are_read_without_unpickling(tmp_path, monkeypatch):
    alphabet = "\n abcdé"
    meta = {"vocab_size": 7, "itos": dict(enumerate(alphabet)), "stoi": {c: i for i, c in enumerate(alphabet)}}
    (data := tmp_path / "data").mkdir()
    (data / "meta.pkl").write_bytes(pickle.dumps(meta))
    TOKENS.astype("<u2").tofile(data / "train.bin")
    monkeypatch.delattr(pickle, "load")
    call("pretrain", **TINY_RUN, data=data, out_dir=tmp_path / "run")
    vocab = json.loads((tmp_path / "run/tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    assert vocab == meta["stoi"]


def test_hellaswag_is_asked_as_the_harness_asks():
    row = {"activity_label": "Baking", "ctx_a": "[header] Make bread [title] Mix it.", "ctx_b": "then she"}
    row |= {"endings": ["waits.", "[step] flies  off."], "label": "1"}
    assert questions.choice(Row("row", row)) == ("Baking: Make bread. Mix it. Then she", ["waits.", " flies off."], 1)


def test_copies_of_a_row_fall_on_one_side_of_the_split():
    data = of_rows([[number % 10, 1, 2] for number in range(100)], val_fraction=0.2)
    parts = (part.shifted(range(len(part))) for part in (data.train, data.val["data()"]))
    trained, held_out = ({inputs[0] for inputs, _ in rows} for rows in parts)
    assert (len(trained), len(held_out), trained & held_out) == (8, 2, set())
