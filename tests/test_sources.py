"""Raw text, prepared folders and other tools' token files all lead to the right tokens and one tokenizer."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import call

from common import vocabulary
from common.cache import cached
from common.console import UserError
from common.settings import SourceSettings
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
