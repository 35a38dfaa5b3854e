"""Data sets by name, from repositories in local folders, which `datasets` loads as it does the hub's."""

import datasets
import pytest
from helpers import TINY_RUN, call, last_json, write_rows

from common.console import UserError

CARD = """---
configs:
- config_name: chats
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
- config_name: texts
  data_files:
  - {split: train, path: c.jsonl}
---
"""


@pytest.fixture
def repository(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it would report each load to the hub
    folder = tmp_path / "repository"
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    write_rows(folder / "a.jsonl", [{"prompt": f"train {i}", "response": "us."} for i in range(7)])
    write_rows(folder / "b.jsonl", [{"prompt": f"test {i}", "response": "us."} for i in range(3)])
    write_rows(folder / "c.jsonl", [{"text": line} for line in text_file.read_text(encoding="utf-8").splitlines()])
    return folder


def test_the_subset_and_the_split_choose_the_rows(repository, chat_run, capsys):
    for name, count in [("chats", 7), ("chats:test", 3), ("chats:train[:2]", 2)]:
        call("sft", init_from=chat_run, data=f"hf:{repository}:{name}", preview=1)
        assert f" {count} rows read" in capsys.readouterr().out
    call("eval", init_from=chat_run, data=f"hf:{repository}:chats")
    assert last_json(capsys)["rows"] == 3
    with pytest.raises(UserError, match="chats.*texts"):
        call("sft", init_from=chat_run, data=f"hf:{repository}:other", preview=1)


def test_pretraining_streams_up_to_the_stated_tokens(repository, tmp_path, capsys):
    options = TINY_RUN | {"max_steps": 1, "val_fraction": 0, "data_tokens": 1000}
    call("pretrain", **options, data=f"hf:{repository}:texts", out_dir=tmp_path / "run")
    assert ": 1,000 training and" in capsys.readouterr().out


def test_a_folder_from_save_to_disk_is_read_by_its_splits(chat_run, tmp_path, capsys):
    sizes = {"train": 5, "test": 2}
    splits = {name: datasets.Dataset.from_list([{"prompt": "a", "response": "b"}] * n) for name, n in sizes.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    call("sft", init_from=chat_run, data=tmp_path / "saved", preview=1)
    assert " 5 rows read" in capsys.readouterr().out
    call("eval", init_from=chat_run, data=tmp_path / "saved")
    assert last_json(capsys)["rows"] == 2


def test_pretraining_text_may_be_a_slice_of_a_split(repository, tmp_path, capsys):
    call("prepare_data", data=f"hf:{repository}:texts:train[:3]", out_dir=tmp_path / "out", val_fraction=0)
    assert "train: 3 documents" in capsys.readouterr().out
