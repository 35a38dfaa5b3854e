"""Compressions, encodings and a folder's splits reach every script, and unreadable data is never passed over."""

import bz2
import gzip
import json
import lzma
from unittest.mock import patch

import pytest
import stages
from helpers import TINY_RUN, call, raw_text, weights_bytes

from common import corpus, files, finding
from common.console import UserError
from common.settings import FileSettings
from common.tables.rows import RowSettings, rows_for

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def zstd(content):
    return pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True)


COMPRESSIONS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}


def documents(path, **options):
    return [piece.text for piece in raw_text(path, 0.0, **options).pieces()]


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_a_compressed_file_is_read_whole_or_refused(tmp_path, ending):
    texts, path = [f"é {number}" for number in range(3000)], tmp_path / f"a.jsonl.{ending}"
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts]
    packed = b"".join(COMPRESSIONS[ending](b"".join(part)) for part in (lines[:1000], lines[1000:]))  # as `cat` joins
    path.write_bytes(packed)
    assert documents(path) == texts
    for damaged in (packed[:-20], b"".join(lines)):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"{path.name} is not a whole"):
            documents(path)


@pytest.mark.parametrize(("encoding", "word"), [("utf-16", "小明 é"), ("cp1252", "café €"), ("gbk", "小明")])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "%s"), ("a.tsv", "id\ttext\r\n1\t%s\r\n"), ("a.json", '["%s"]'), ("a.jsonl", '"%s"')]
)
def test_another_encoding_is_read_when_named_and_refused_when_not(tmp_path, encoding, word, name, text):
    fill(tmp_path, {name: (text % word).encode(encoding)})
    assert documents(tmp_path / name, encoding=encoding) == [word]
    with pytest.raises(UserError, match=f"{name}.*--encoding="):
        documents(tmp_path / name)


@pytest.mark.parametrize("encoding", ["latin-99", "base64"])
def test_an_unknown_encoding_is_refused(text_file, tmp_path, encoding):
    with pytest.raises(UserError, match=f"encoding={encoding} is unknown"):
        call("prepare_data", data=text_file, out_dir=tmp_path, encoding=encoding)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a.txt": b"words", "b.txt": POINTER}, "b.txt is a Git-LFS pointer"),
        ({"data/a.jsonl.zst": POINTER}, "a.jsonl.zst is a Git-LFS pointer"),
        ({"data/a.parquet": POINTER}, "a.parquet is a Git-LFS pointer"),
        ({"a.txt": b"words", "b.csv": "text\nwords".encode("utf-16")}, "--encoding=utf-16"),
        ({"a.txt": "words".encode("utf-16")}, "a.txt is UTF-16 .*--encoding=utf-16"),
        ({"a.txt": b"words", "b.txt": "words".encode("utf-16-le")}, "b.txt is binary, or text that is not UTF-8"),
        ({"a.txt": b"words", "b.srt": "words".encode("utf-16")}, "b.srt is UTF-16"),
        ({"data.zip": b"PK\0\0"}, "(?s)only .*unpack it"),
        ({"data.xls": b"\xd0\xcf\0"}, "(?s)only .*save it as .xlsx"),
    ],
)
def test_a_folder_whose_data_cannot_be_read_is_not_prepared_from_the_rest(tmp_path, contents, message):
    fill(tmp_path, contents | {"README.md": b"About this data", "LICENSE": b"Free"})
    with pytest.raises(UserError, match=message):
        documents(tmp_path)


def test_the_notes_of_windows_explorer_are_no_data(tmp_path):
    fill(tmp_path, {"a.txt": b"words", "desktop.ini": "[.ShellClassInfo]".encode("utf-16")})
    assert documents(tmp_path) == ["words"]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl"],
        [f"data/{split}-00000-of-00001.csv" for split in ("train", "validation", "test")],
        ["train/0.jsonl", "dev/0.jsonl", "test/0.jsonl"],
        ["wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"],
    ],
)
def test_the_splits_of_a_folder_are_kept_apart(tmp_path, names):
    folder = fill(tmp_path / "test", dict.fromkeys([*names, "README.md"], b"words"))
    train, validation, test = ([folder / name] for name in names)
    assert select([str(folder)])[:2] == (train, validation)
    assert select([f"{folder}/**/*"])[:2] == (train, validation)
    assert select([str(folder)], split="validation").files == validation
    assert select([str(folder)], split="test").files == test
    named = select([str(path) for path in train + test])
    assert named.files == train and "test, left out" in named.report
    assert select([str(test[0])]).files == test


@pytest.mark.parametrize(
    "names", [["train.py", "test.py"], ["the night train.txt", "the test.txt", "emma.txt", "kim.txt", "ulysses.txt"]]
)
def test_programs_and_books_are_no_splits(tmp_path, names):
    assert len(documents(fill(tmp_path, dict.fromkeys(names, b"words")))) == len(names)


def test_prepared_data_respects_and_reports_splits_and_notices_a_new_file(tmp_path, capsys):
    texts = {"train.txt": "小" * 50, "validation.txt": "é" * 20, "test.txt": "z" * 9}
    folder = fill(tmp_path / "hub", {name: text.encode("utf-16") for name, text in texts.items()})
    call("prepare_data", data=folder, out_dir=tmp_path / "out", tokenizer="char", encoding="utf-16")
    meta = files.read_json(tmp_path / "out" / "meta.json")
    assert (meta["train"]["tokens"], meta["val"]["tokens"]) == (51, 21)
    assert "test, left out" in capsys.readouterr().err
    assert corpus.changed_files(meta) == []
    fill(folder, {"train-2.txt": "more".encode("utf-16")})
    assert corpus.changed_files(meta) == [str(folder / "train-2.txt")]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    return stages.Stages(request, tmp_path_factory)


@pytest.mark.parametrize("name", ["dense", "sft", "dpo", "grpo", "ppo", "t5", "eval_chat", "eval_choice"])
def test_a_utf16_folder_with_splits_gives_what_its_files_give_in_utf8(tmp_path, jobs, name):
    source = jobs.input(stages.JOBS[name].settings["data"][1:])
    lines = source.read_text(encoding="utf-8").splitlines(keepends=True)
    parts = {"train": lines[:-4], "validation": lines[-4:], "test": lines[-3:]}
    for encoding in ("utf-8", "utf-16"):
        texts = {split + source.suffix: "".join(part) for split, part in parts.items()}
        fill(tmp_path / encoding, {file: text.encode(encoding) for file, text in texts.items()})
    train, validation, test = (tmp_path / "utf-8" / (split + source.suffix) for split in parts)
    named = {"data": train, "val_data": validation, "val_fraction": 0} if name in stages.TRAINING else {"data": test}
    expected = jobs.run(name, device="cpu", **named).values
    result = jobs.run(name, device="cpu", data=tmp_path / "utf-16", encoding="utf-16")
    for metric in ("data", "seconds", "tokens_per_second"):
        expected.pop(metric, None), result.values.pop(metric, None)
    assert result.values == expected
    assert "has splits" in result.notices


def begin_on_all_files(folder, tmp_path):
    """Train `whole` for four steps and `old` for two, as a release did. Returns the settings."""
    run = TINY_RUN | {"data": folder, "max_steps": 2, "schedule": "constant"}
    with patch.object(FileSettings, "is_former", True):  # so that copies are split as the releases did
        call("pretrain", **run | {"max_steps": 4}, out_dir=tmp_path / "whole", use_splits=False)
        call("pretrain", **run, out_dir=tmp_path / "old", use_splits=False)
    return run


def test_a_run_from_before_these_settings_goes_on_with_the_data_it_began_with(tmp_path, text_file, capsys):
    text = text_file.read_bytes()
    folder = fill(tmp_path / "hub", {"train.txt": text, "test.txt": text.upper()})
    run = begin_on_all_files(folder, tmp_path)
    meta = files.read_json(tmp_path / "old" / "training-meta.json")
    del meta["settings"]["encoding"], meta["settings"]["use_splits"], meta["settings"]["quotes"]
    files.write_json(tmp_path / "old" / "training-meta.json", meta)
    for steps in (3, 4):
        call("pretrain", **run | {"max_steps": steps}, out_dir=tmp_path / "old")
    assert weights_bytes(tmp_path / "old") == weights_bytes(tmp_path / "whole")
    assert "left out" not in capsys.readouterr().err
    call("pretrain", **run, out_dir=tmp_path / "old", overwrite=True)
    assert "test, left out" in capsys.readouterr().err


def test_turns_in_a_cell_are_not_taken_for_raw_text(tmp_path):
    fill(tmp_path, {"a.csv": b"text\n\"[{'role': 'user', 'content': 'Hi'}]\"\n"})
    with pytest.raises(UserError, match="line 2: .* holds a list of turns"):
        documents(tmp_path)


@pytest.mark.parametrize("ending", ["jsonl", "txt"])
@pytest.mark.parametrize("held", ["test.%s", "val.%s", "chats.valid.%s", "test/0.%s"])
def test_a_lone_held_out_file_is_not_trained_on_however_it_arrives(tmp_path, ending, held):
    names = [f"a/chats.{ending}" if "/" in held else f"chats.{ending}", held % ending]
    folder = fill(tmp_path / "data", dict(zip(names, [b'"ours"', b'"theirs"'], strict=True)))
    for data in ([folder], [f"{folder}/**/*.{ending}"], [folder / name for name in names], list(folder.iterdir())):
        assert select(list(map(str, data))).files == [folder / names[0]]


def test_a_folder_above_unrelated_files_names_no_split(tmp_path):
    names = ["dev/project/a.jsonl", "corpora/b.jsonl"]
    fill(tmp_path, dict.fromkeys(names, b'"words"'))
    assert len(select([str(tmp_path / name) for name in names]).files) == 2


def test_the_rows_of_val_data_are_not_trained_on(tmp_path):
    fill(tmp_path, {"a.jsonl": b'"ours"', "b.jsonl": b'"theirs"'})
    cfg = RowSettings(data=str(tmp_path), val_data=str(tmp_path / "b.jsonl"))
    assert [row.value for row in rows_for(cfg, cfg.data)] == ["ours"]
    assert [row.value for row in rows_for(cfg, cfg.val_data, "validation")] == ["theirs"]


def test_a_run_of_release_0_2_goes_on_with_the_lone_test_file_that_it_trained_on(tmp_path, text_file):
    text = text_file.read_bytes()
    folder = fill(tmp_path / "hub", {"book.txt": text, "test.txt": text.upper()})
    run = begin_on_all_files(folder, tmp_path)
    meta = files.read_json(tmp_path / "old" / "training-meta.json")
    meta["settings"]["use_splits"] = True
    del meta["settings"]["quotes"]
    files.write_json(tmp_path / "old" / "training-meta.json", meta)
    for steps in (3, 4):
        call("pretrain", **run | {"max_steps": steps}, out_dir=tmp_path / "old")
    assert weights_bytes(tmp_path / "old") == weights_bytes(tmp_path / "whole")


def select(names, split="train"):
    return finding.files_for(FileSettings(), names, split)
