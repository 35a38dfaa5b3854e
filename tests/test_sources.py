"""Raw text, prepared folders and other tools' token files all lead to the right tokens and one tokenizer."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_RUN, call

from common import vocabulary
from common.console import UserError
from common.files import cached
from common.settings import SourceSettings
from common.source import ROOT
from common.sources import open_sources


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("books").mkdir()
    Path("books/a.txt").write_text("the cat sees a bird. " * 50)
    Path("books/b.txt").write_text("a dog likes the sea. " * 50)
    Path("bytes").mkdir()
    vocabulary.train_bpe([], 259).save(Path("bytes"))


def open_one(data, given=None, **values):
    (source,), tokenizer = open_sources(SourceSettings(data=data, cache_dir="cache", **values), given)
    return source, tokenizer


def ids(spans):
    return [id for span in spans for id in span.map().tolist()]


def foreign(name, tokens, dtype="<u2"):
    Path(name).parent.mkdir(exist_ok=True)
    np.array(tokens, dtype=dtype).tofile(name)
    return name


def test_raw_text_gives_the_tokens_of_prepare_data():
    call("prepare_data", data="books", out_dir="prepared")
    source, _ = open_one("books")
    assert ids(source.train) == np.fromfile("prepared/train.bin", "<u2").tolist()
    assert ids(source.val) == np.fromfile("prepared/val.bin", "<u2").tolist()


def test_the_cache_follows_content_and_settings_but_not_paths():
    first, _ = open_one("books")
    shutil.copytree("books", "copy")
    assert open_one("copy")[0].train == first.train
    for change in ({"val_fraction": 0.2}, {"vocab_size": 260}, {"tokenizer": "char"}):
        assert open_one("books", **change)[0].keys != first.keys
    stat = os.stat("books/a.txt")
    Path("books/a.txt").write_text("the rat sees a bird. " * 50)
    os.utime("books/a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    source, tokenizer = open_one("books")
    assert tokenizer.decode(ids(source.train)).startswith("the rat")


def test_concurrent_runs_fill_the_cache_once():
    barrier, fills = threading.Barrier(4), []

    def fill(draft):
        fills.append(draft)
        (draft / "file").write_text("whole")

    def want(_):
        barrier.wait()
        return (cached("cache", "name", fill) / "file").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(want, range(4))) == ["whole"] * 4
    assert len(fills) == 1


@pytest.mark.parametrize("data", ["books", "books/*.txt", "books/a.txt,books/b.txt"])
@pytest.mark.parametrize("text", ["new words", "", None])
def test_a_prepared_folder_is_stale_after_a_file_is_edited_emptied_or_removed(data, text):
    call("prepare_data", data=data, out_dir="prepared", tokenizer="char")
    Path("books/b.txt").unlink() if text is None else Path("books/b.txt").write_text(text)
    with pytest.raises(UserError, match="stale: .*b.txt changed"):
        open_one("prepared")
    assert ids(open_one("prepared/*.bin")[0].train) == np.fromfile("prepared/train.bin", "<u2").tolist()


def test_only_a_real_change_makes_a_prepared_folder_stale():
    call("prepare_data", data="books", out_dir="prepared")
    os.utime("books/a.txt", (0, 0))
    open_one("prepared")
    Path("books/c.txt").write_text("more")
    with pytest.raises(UserError, match="c.txt changed"):
        open_one("prepared")


def test_a_prepared_folder_travels_without_its_text_and_its_tokenizers_home():
    call("prepare_data", data="books/a.txt", out_dir="prepared", tokenizer="bytes", val_fraction=0)
    shutil.rmtree("books")
    shutil.rmtree("bytes")
    source, tokenizer = open_one(str(Path("prepared").rename("moved")))
    assert tokenizer.decode(ids(source.train)) == "the cat sees a bird. " * 50 + "<|endoftext|>"


def test_a_truncated_token_file_is_refused():
    call("prepare_data", data="books", out_dir="prepared")
    os.truncate("prepared/train.bin", 100)
    with pytest.raises(UserError, match="train.bin has 100 bytes"):
        open_one("prepared")


def test_another_tokenizer_than_the_datas_is_refused_naming_both():
    call("prepare_data", data="books", out_dir="prepared")
    with pytest.raises(UserError, match="tokenizers of bytes .* and prepared .* differ"):
        open_one("prepared", given=vocabulary.existing("bytes"))
    with pytest.raises(UserError, match="tokenizer=char, but prepared"):
        open_one("prepared", tokenizer="char")


def test_the_two_files_of_a_prepared_folder_have_different_fingerprints():
    call("prepare_data", data="books", out_dir="prepared")
    assert open_one("prepared/train.bin")[0].keys != open_one("prepared/val.bin")[0].keys


def test_a_prepared_folder_can_be_named_as_its_own_val_data():
    call("prepare_data", data="books", out_dir="prepared")
    named, plain = open_one("prepared", val_data="prepared")[0], open_one("prepared")[0]
    assert (named.train, named.val) == (plain.train, plain.val)


def test_val_data_without_validation_tokens_is_refused():
    call("prepare_data", data="books", out_dir="prepared", val_fraction=0)
    with pytest.raises(UserError, match="val_data=prepared holds no validation tokens"):
        open_one("books", val_data="prepared")


def test_a_headerless_file_needs_its_tokenizer_and_is_validated_on_its_end():
    foreign("pretrain_data.bin", range(200))
    with pytest.raises(UserError, match="Name its tokenizer"):
        open_one("pretrain_data.bin")
    source, _ = open_one(["pretrain_data.bin", "*.bin"], tokenizer="bytes", val_fraction=0.1)
    assert (ids(source.train), ids(source.val)) == (list(range(180)), list(range(180, 200)))


def test_a_nanogpt_folder_keeps_its_own_split():
    foreign("nano/train.bin", range(100))
    foreign("nano/val.bin", range(100, 120))
    source, _ = open_one("nano", tokenizer="bytes")
    assert (ids(source.train), ids(source.val)) == (list(range(100)), list(range(100, 120)))


def test_a_shard_that_validates_is_not_trained_on():
    foreign("shards/train_0.bin", range(100))
    source, _ = open_one("shards", val_data=foreign("shards/train_1.bin", range(100, 120)), tokenizer="bytes")
    assert (ids(source.train), ids(source.val)) == (list(range(100)), list(range(100, 120)))


@pytest.mark.parametrize(
    ("tokens", "dtype", "message"),
    [
        ([], "<u2", "is empty"),
        ([1, 2, 3], "u1", "not a file of uint16 tokens"),
        ([1, 259], "<u2", "holds the id 259"),
        (range(100), "<u4", "wider than uint16"),
    ],
)
def test_a_headerless_file_that_cannot_be_of_the_tokenizer_is_refused(tokens, dtype, message):
    with pytest.raises(UserError, match=message):
        open_one(foreign("a.bin", tokens, dtype), tokenizer="bytes")


def test_mixed_sources_share_a_tokenizer_and_each_has_its_own_validation_text():
    cfg = SourceSettings(data=["books/a.txt", "books/b.txt"], data_weights=[3, 1], val_fraction=0.1)
    sources, tokenizer = open_sources(cfg)
    assert [source.weight for source in sources] == [3, 1]
    assert len(tokenizer.encode(" cat dog")) == 2
    expected = [text * 5 + "<|endoftext|>" for text in ("the cat sees a bird. ", "a dog likes the sea. ")]
    assert [tokenizer.decode(ids(source.val)) for source in sources] == expected


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, 2, 3]])
def test_each_source_needs_one_positive_weight(weights):
    with pytest.raises(UserError, match="one positive weight"):
        open_one(["books/a.txt", "books/b.txt"], data_weights=weights)


@pytest.mark.parametrize(
    ("name", "text", "key"),
    [
        ("a.txt", "the cat sees a bird.\n" * 20, "9667687cd16e4e69"),
        ("a.jsonl", '{"text": "the cat"}\n' * 20, "5c28ae6bd3cf1bde"),
        ("a.csv", "id,text\n" + '1,"a cat, a dog"\n' * 20, "083e00e1b81d97c7"),
        ("a.tsv", "id\ttext\n" + '1\t"Go," he said.\n' * 20, "6fbdc5c00fc693e7"),
    ],
    ids=["txt", "jsonl", "csv", "tsv"],
)
def test_data_has_the_keys_that_release_0_2_stored(name, text, key):
    """A run resumes only if these stay the same."""
    Path(name).write_bytes(text.encode())
    source, _ = open_one(name, tokenizer="char", use_splits="0.2")  # as upgrade() sets it
    assert (source.keys, source.train[0].path.parent.name) == ([f"train{key}", f"val{key}"], f"tokens-{key}")


def test_plain_text_loads_no_feature():
    code = (
        "import sys; from common import settings, sources; "
        "cfg = settings.SourceSettings(data=sys.argv[1], cache_dir=sys.argv[2]); "
        "print(sources.are_ids(cfg), len(sources.open_sources(cfg)[0]), "
        "[name for name in sys.modules if name.startswith('common.') and name.count('.') > 1])"
    )
    command = [sys.executable, "-c", code, os.path.abspath("books"), os.path.abspath("cache")]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "False 1 []\n"


@pytest.mark.parametrize("data", ["nano/*.bin", ["nano/test.bin", "nano/train.bin", "nano/val.bin"]])
def test_token_files_of_other_splits_are_not_trained_on(data):
    for name, start in [("train", 0), ("val", 50), ("test", 100)]:
        foreign(f"nano/{name}.bin", range(start, start + 50))
    source, _ = open_one(data, tokenizer="bytes")
    assert (ids(source.train), ids(source.val)) == (list(range(50)), list(range(50, 100)))


def test_text_that_a_prepared_folder_or_another_source_trains_on_cannot_validate():
    call("prepare_data", data="books", out_dir="prepared")
    with pytest.raises(UserError, match="b.txt cannot validate"):
        open_one("prepared", val_data="books/b.txt")
    with pytest.raises(UserError, match="b.txt cannot validate"):
        open_one("books/a.txt,books/b.txt", data_weights=[1, 1], val_data="books/b.txt,books/a.txt")


def test_a_run_goes_on_with_its_prepared_folder_after_the_text_has_changed():
    call("prepare_data", data="books", out_dir="prepared")
    call("pretrain", **TINY_RUN | {"data": "prepared", "max_steps": 1}, out_dir="run")
    Path("books/b.txt").write_text("new words")
    call("pretrain", **TINY_RUN | {"data": "prepared", "max_steps": 2}, out_dir="run")
    with pytest.raises(UserError, match="prepared is stale"):
        call("pretrain", **TINY_RUN | {"data": "prepared", "max_steps": 2}, out_dir="run", overwrite=True)


def test_text_needs_a_tokenizer():
    with pytest.raises(UserError, match="tokenizer=none takes token files"):
        open_one("books", tokenizer="none")
