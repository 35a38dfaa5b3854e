"""prepare_data.py loses no text, holds validation text out, keeps memory flat and refuses bad input cleanly."""

import gzip
import json
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
from helpers import call, launch, peak_bytes, raw_text
from hypothesis import given
from hypothesis import strategies as st

from common import corpus, vocabulary
from common.console import UserError
from common.settings import TokenizerSettings


def read(folder, split):
    """The documents of a split, decoded without flatlm."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.fromfile(folder / f"{split}.bin", dtype=json.loads((folder / "meta.json").read_text())["dtype"])
    return backend.decode(ids.tolist(), skip_special_tokens=False).split("<|endoftext|>")[:-1]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.mark.parametrize("tokenizer", ["bpe", "char"])
def test_a_single_text_is_validated_on_its_end(tmp_path, text_file, tokenizer):
    call("prepare_data", data=text_file, out_dir=tmp_path, tokenizer=tokenizer, val_fraction=0.1)
    text = text_file.read_text(encoding="utf-8")
    cut = int(len(text) * 0.9)
    assert (read(tmp_path, "train"), read(tmp_path, "val")) == ([text[:cut]], [text[cut:]])


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.floats(0, 0.9), st.booleans(), st.integers(1, 40))
def test_the_split_loses_and_doubles_nothing(tmp_path_factory, sizes, fraction, table, block):
    folder = tmp_path_factory.mktemp("split")
    letters = map(chr, range(0x4E00, 0x9000))  # each occurs once
    texts = ["".join(next(letters) for _ in range(size)) for size in sizes]
    for number, text in enumerate([jsonl(texts)] if table else texts):
        (folder / f"{number:02}.{'jsonl' if table else 'txt'}").write_text(text, encoding="utf-8")
    with patch.multiple(corpus, BLOCK=block, MAX_RUN=2 * block, MIN_STRETCH=10), patch("common.finding.BLOCK", block):
        pieces = list(raw_text(folder, fraction).pieces())
    assert "".join(piece.text for piece in pieces) == "".join(texts)
    assert [piece.first for piece in pieces] + [True] == [True] + [piece.last for piece in pieces]
    assert all(a.last for a, b in zip(pieces, pieces[1:], strict=False) if a.split != b.split)
    assert {text[-1] for text in texts} <= {piece.text[-1] for piece in pieces if piece.last}
    assert fraction < 0.01 or pieces[-1].split == "val"


@given(st.lists(st.integers(0, 5), min_size=2, max_size=12), st.floats(0.05, 0.9), st.booleans(), st.integers(1, 40))
def test_copies_of_a_document_fall_on_one_side(tmp_path_factory, order, fraction, table, block):
    folder = tmp_path_factory.mktemp("copies")
    letters = map(chr, range(0x4E00, 0x9000))  # each occurs in one text
    distinct = ["".join(next(letters) for _ in range(size)) for size in (2, 5, 9, 20, 33, 60)]
    texts = [distinct[number] for number in order]
    for number, text in enumerate([jsonl(texts)] if table else texts):
        (folder / f"{number:02}.{'jsonl' if table else 'txt'}").write_text(text, encoding="utf-8")
    with patch.multiple(corpus, BLOCK=block, MAX_RUN=2 * block, MIN_STRETCH=10), patch("common.finding.BLOCK", block):
        pieces = list(raw_text(folder, fraction).pieces())
    assert "".join(piece.text for piece in pieces) == "".join(texts)
    train, val = (
        {letter for piece in pieces if piece.split == split for letter in piece.text} for split in corpus.SPLITS
    )
    assert val and not train & val


def test_a_run_of_a_release_keeps_its_split_of_copies(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(["one", "two"] * 5))
    old, new = (raw_text(tmp_path, 0.5, use_splits=x) for x in ("0.2", True))
    assert [piece.split for piece in old.pieces()] == ["train"] * 5 + ["val"] * 5
    assert [piece.split for piece in new.pieces()] == ["train", "val"] * 5
    assert old.key != new.key


def test_a_document_that_val_data_holds_too_is_not_trained_on(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl(["one", "two", "three", "two"]))
    (tmp_path / "b.jsonl").write_text(jsonl(["two", "four"]))
    options = {"data": tmp_path / "a.jsonl", "val_data": tmp_path / "b.jsonl", "tokenizer": "char"}
    call("prepare_data", **options, out_dir=tmp_path / "out")
    assert (read(tmp_path / "out", "train"), read(tmp_path / "out", "val")) == (["one", "three"], ["two", "four"])
    assert "has them too: 2" in capsys.readouterr().out
    (tmp_path / "a.jsonl").write_text(jsonl(["four", "two"]))
    with pytest.raises(UserError, match="is in the validation text too"):
        call("prepare_data", **options, out_dir=tmp_path / "other")


def test_many_documents_are_held_out_whole_and_from_all_over(tmp_path):
    texts = [f"{number:04} " + "word " * 40 for number in range(2000)]
    (tmp_path / "a.jsonl").write_text(jsonl(texts))
    call("prepare_data", data=tmp_path / "a.jsonl", out_dir=tmp_path / "out", tokenizer="char", val_fraction=0.1)
    train, val = read(tmp_path / "out", "train"), read(tmp_path / "out", "val")
    assert sorted(train + val) == texts
    assert len(val) == pytest.approx(200, abs=5)
    assert val[0] < texts[500] and val[-1] > texts[1500]


@pytest.mark.parametrize("named", [False, True])
def test_validation_text_never_trains_the_bpe(tmp_path, named):
    (tmp_path / "a.txt").write_text("cat " * 300)
    (tmp_path / "b.txt").write_text("zzz " * 100)
    split = {"val_data": tmp_path / "b.txt"} if named else {"val_fraction": 0.25}
    call("prepare_data", data=tmp_path / "*.txt", out_dir=tmp_path / "out", **split)
    vocab = json.loads((tmp_path / "out" / "tokenizer.json").read_bytes())["model"]["vocab"]
    assert "cat" in vocab and "zz" not in vocab
    assert (read(tmp_path / "out", "train"), read(tmp_path / "out", "val")) == (["cat " * 300], ["zzz " * 100])


def test_the_bpe_sample_keeps_to_its_budget_and_spans_the_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(jsonl(f"{number:04}" for number in range(1000)))
    with patch.object(vocabulary, "train_bpe", lambda texts, size: list(texts)):
        cfg = TokenizerSettings(vocab_size=300, tokenizer_chars=500)
        sample = vocabulary.make(cfg, vocabulary.sample([raw_text(tmp_path, 0.0)], cfg))
    assert sample == [f"{number:04}" for number in range(0, 1000, 8)]


def test_a_bom_crlf_and_gzip_change_no_token(tmp_path, text_file):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + text_file.read_bytes().replace(b"\n", b"\r\n")))
    call("prepare_data", data=text_file, out_dir=tmp_path / "clean")
    call("prepare_data", data=tmp_path / "a.txt.gz", out_dir=tmp_path / "windows")
    for name in ("train.bin", "val.bin", "tokenizer.json"):
        assert (tmp_path / "clean" / name).read_bytes() == (tmp_path / "windows" / name).read_bytes()


def test_ids_above_65535_do_not_wrap(tmp_path):
    text = "".join(map(chr, range(0x20000, 0x20000 + 66_000)))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    call("prepare_data", data=tmp_path / "a.txt", out_dir=tmp_path, tokenizer="char", val_fraction=0)
    assert json.loads((tmp_path / "meta.json").read_text())["dtype"] == "uint32"
    assert np.fromfile(tmp_path / "train.bin", "<u4").tolist() == list(range(66_001))


LAYOUTS = {
    "line.txt": lambda count: "some words " * 100 * count,
    "unbroken.txt": lambda count: "x" * 1100 * count,
    "rows.jsonl": lambda count: jsonl(["some words " * 100] * count),
    "line.json": lambda count: json.dumps([{"text": "some words " * 100}] * count),
    "rows.csv": lambda count: "text\n" + ("some words " * 100 + "\n") * count,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_memory_does_not_follow_the_size_of_the_text(tmp_path, monkeypatch, name):
    for constant in ("finding.BLOCK", "corpus.BLOCK", "corpus.MAX_RUN", "corpus.TASK_CHARS"):
        monkeypatch.setattr(f"common.{constant}", 4096)  # so that a megabyte is a large text
    tokenizer = vocabulary.from_characters(["some words x"])
    path = tmp_path / name
    path.write_text(LAYOUTS[name](1000))
    monkeypatch.setattr(corpus, "cores", lambda: 1)
    peak = peak_bytes(lambda: corpus.write_tokens(raw_text(path, 0.01), tokenizer, tmp_path))
    assert peak < path.stat().st_size / 2


def test_the_report_counts_documents_tokens_and_what_was_left_out(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(jsonl(["ééé", None, " ", "éééééé"]))
    (tmp_path / "cover.jpg").write_text("picture")
    call("prepare_data", data=tmp_path, out_dir=tmp_path / "out", tokenizer="char", val_fraction=0)
    report = capsys.readouterr().out
    assert f"train: 2 documents, 11 tokens, {18 / 11:.2f} bytes per token" in report
    assert "rows without text: 2" in report and "cover.jpg (not text but image/jpeg)" in report


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "no such file"),
        ("a.txt", b"", "is empty"),
        ("a.txt", b"\x7fELF\0\0", "is binary"),
        ("a.txt", "words".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"words " * 20_000 + b"caf\xe9 noir", "is not UTF-8 text, near .*caf"),
        ("a.txt.gz", gzip.compress(b"words " * 20_000)[:-9], "not a whole gzip file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: broken JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2: no field 'text'; it has \['body'\].*--text_field"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: the field 'text' must be text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* half a character"),
        ("a.jsonl", b'{"text": null}', "no row has text"),
        ("a.csv", b"id,text\n1,one, two\n", "line 2: 'two' stands under no name"),
        ("a.csv", b'text\n"one\ntwo\n', "line 2: broken quoting"),
        ("a.csv", b"text,text\na,b\n", "a column twice"),
        ("a.parquet", b"words", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_nothing_is_written(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    vocabulary.train_bpe([], 259).save(tmp_path)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        call("prepare_data", data=tmp_path / name, out_dir=tmp_path / "out", tokenizer=tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("values", "message"),
    [({"vocab_size": 100}, "vocab_size=100 is too small"), ({"tokenizer": "bpee"}, "It takes bpe, char")],
)
def test_a_bad_tokenizer_setting_is_named(tmp_path, text_file, values, message):
    with pytest.raises(UserError, match=message):
        call("prepare_data", data=text_file, out_dir=tmp_path / "out", **values)
    assert not (tmp_path / "out").exists()


def test_a_mistake_is_one_line_and_a_failing_status(tmp_path):
    result = launch("prepare_data", data=tmp_path / "a.txt", out_dir=tmp_path / "out", check=False)
    assert (result.returncode, result.stderr) == (2, f"error: {tmp_path / 'a.txt'}: no such file or folder\n")


def test_a_failure_while_encoding_keeps_the_earlier_result(tmp_path, text_file):
    out = tmp_path / "out"
    call("prepare_data", data=text_file, out_dir=out, tokenizer="char")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    (tmp_path / "a.txt").write_text("the cat Ω", encoding="utf-8")
    with pytest.raises(UserError, match="Ω"):
        call("prepare_data", data=tmp_path / "a.txt", out_dir=out, tokenizer=out, overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_another_tools_files_are_replaced_only_on_request(tmp_path, text_file):
    (tmp_path / "train.bin").write_bytes(b"theirs")
    with pytest.raises(UserError, match="--overwrite"):
        call("prepare_data", data=text_file, out_dir=tmp_path)
    assert (tmp_path / "train.bin").read_bytes() == b"theirs"
    call("prepare_data", data=text_file, out_dir=tmp_path, overwrite=True, val_fraction=0)
    assert read(tmp_path, "train") == [text_file.read_text(encoding="utf-8")]


def test_the_folder_of_the_text_is_refused_as_out_dir(tmp_path):
    (tmp_path / "a.txt").write_text("words")
    with pytest.raises(UserError, match="holds the text"):
        call("prepare_data", data=tmp_path, out_dir=tmp_path)


def test_another_texts_tokens_are_replaced_only_on_request(tmp_path):
    options = {"out_dir": tmp_path / "out", "tokenizer": "char", "val_fraction": 0}
    for words in ("one", "one, edited"):
        (tmp_path / "a.txt").write_text(words)
        call("prepare_data", data=tmp_path / "a.txt", **options)
    (tmp_path / "b.txt").write_text("two")
    with pytest.raises(UserError, match="holds the tokens of .*a.txt.*--overwrite"):
        call("prepare_data", data=tmp_path / "b.txt", **options)
    assert read(tmp_path / "out", "train") == ["one, edited"]
    call("prepare_data", data=tmp_path / "b.txt", **options, overwrite=True)
    assert read(tmp_path / "out", "train") == ["two"]


def test_characters_that_the_tokenizer_loses_are_counted(tmp_path, capsys):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: id for id, char in enumerate("ab ")}, []))
    backend.normalizer, backend.decoder = tokenizers.normalizers.Replace("\n", " "), tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("a b\nb {a\n")
    call("prepare_data", data=tmp_path / "a.txt", out_dir=tmp_path / "out", tokenizer=tmp_path, val_fraction=0)
    assert "characters that the tokenizer loses: 3, among '\\n{'" in capsys.readouterr().out
