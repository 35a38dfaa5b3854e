"""Every kind of tokenizer gives the ids of its reference, however the text is cut."""

import functools
import json
import random
from unittest.mock import patch

import pytest
import tiktoken
import tokenizers
from helpers import from_hub, raw_text, shared
from hypothesis import example, given
from hypothesis import strategies as st
from tiktoken_ext import openai_public
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from common import corpus, hub, vocabulary
from common.console import UserError
from common.tokenizer import Tokenizer

WORDS = ["the", "The", "cat's", "WE'LL", "café", "e\u0301", "小明", "नमस्ते", "😀", "12345", "x_1", "a/b", "(so)", "..."]
GAPS = [" ", " ", "  ", "\n", "\n\n", " \n ", "\t", ", ", ",", ".", "。", "，", "\u00a0", "\u2028", ""]
PHRASES = st.lists(st.sampled_from(WORDS + GAPS), min_size=1, max_size=5).map("".join)
TEXTS = st.lists(PHRASES, min_size=1, max_size=12).map(lambda phrases: "so ".join(["", *phrases]))
_rng = random.Random(0)
SAMPLE = "so " + "".join(_rng.choice(WORDS) + _rng.choice(GAPS) for _ in range(4000))
KINDS = ["bpe", "char", "gpt2", "smollm2", "qwen", "sentencepiece"]


def sentencepiece_style():
    """As Llama 2's: a start token, a space before every text, and words that end only at a space."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([SAMPLE, "0 <|endoftext|> </s> <|im_end|>"], trainer)
    backend.pre_tokenizer = None
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, "sentencepiece")


@functools.cache
def make(kind):
    if kind == "bpe":
        return vocabulary.train_bpe([SAMPLE], 600)
    if kind == "char":
        return vocabulary.from_characters([SAMPLE, "<|endoftext|> </s> <|im_end|>"])
    if kind == "sentencepiece":
        return sentencepiece_style()
    if kind == "gpt2":
        from_hub("openai-community/gpt2")
        return vocabulary.existing("gpt2")
    return Tokenizer.load(str(shared("hf/qwen2.5-7b") if kind == "qwen" else from_hub("HuggingFaceTB/SmolLM2-135M")))


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return make(request.param)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("cuts") / "a.txt"


def encode_in_pieces(path, text, tokenizer, block, max_run):
    path.write_text(text, encoding="utf-8")
    with patch.multiple(corpus, BLOCK=block, MAX_RUN=max_run), patch("common.finding.BLOCK", block):
        pieces = list(raw_text(path, 0.0).pieces())
    assert len(pieces) > 1
    return [id for _, ids in corpus.encode_in_order(iter(pieces), tokenizer) for id in ids.tolist()]


@given(text=TEXTS, block=st.integers(1, 8))
def test_cuts_give_the_ids_of_the_whole_text(tokenizer, path, text, block):
    text += " the cat's the end"
    whole = tokenizer.backend.encode(text).ids + [tokenizer.eos_id]
    assert encode_in_pieces(path, text, tokenizer, block, max_run=1000) == whole


@pytest.mark.parametrize("kind", ["bpe", "gpt2", "smollm2", "qwen"])
def test_text_without_spaces_is_cut_at_punctuation(kind, path):
    tokenizer, text = make(kind), "小明看见猫，猫看见小明。\n" * 20
    assert encode_in_pieces(path, text, tokenizer, 9, 18)[:-1] == tokenizer.backend.encode(text).ids


@pytest.mark.parametrize("run", ["a/b" * 40, "café" * 40, "a" + " " * 99, "a" + "\n" * 99, "😀" * 40])
def test_a_forced_cut_in_an_unbroken_run_changes_no_text(tokenizer, path, run):
    ids = encode_in_pieces(path, run, tokenizer, 4, 7)
    assert tokenizer.decode(ids[len(tokenizer.prefix) : -1]) == run


def test_a_million_spaces_can_be_encoded():
    text = "a" + " " * 1_100_000 + "b"
    assert make("bpe").decode(make("bpe").encode(text)) == text


def test_the_bpe_trainer_sees_a_long_run_in_parts_but_the_tokenizer_does_not():
    # Whole, the run is a word that occurs once. In parts it is one word many times, and the trainer stays fast.
    tokenizer = vocabulary.train_bpe(["x" + "ab" * 500], 300)
    assert len(tokenizer.backend.pre_tokenizer.pre_tokenize_str("ab" * 500)) == 1
    assert any(token.endswith("bb") or token.startswith("ba") for token in tokenizer.vocab)


def test_a_typed_control_token_is_text(tokenizer):
    text = "so <|endoftext|> </s> <|im_end|>"
    ids = tokenizer.encode(text)
    assert not set(ids) & set(tokenizer.special.values())
    assert tokenizer.decode(ids) == text


def test_a_marker_that_is_not_special_stays_one_token():
    assert make("qwen").encode("</tool_call>") == [151658]


def test_transformers_gives_the_same_ids_from_a_saved_tokenizer(tokenizer, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(SAMPLE)["input_ids"] == tokenizer.prefix + tokenizer.encode(SAMPLE)
    assert theirs.decode(tokenizer.encode(SAMPLE[:300])) == tokenizer.decode(tokenizer.encode(SAMPLE[:300]))


def test_the_older_layout_gives_the_ids_of_transformers():
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(shared("hf/qwen2.5-7b"))
    assert make("qwen").encode(SAMPLE) == theirs(SAMPLE)["input_ids"]


def test_gpt2_has_its_published_ids():
    assert make("gpt2").encode("Hello world") == [15496, 995]
    assert make("gpt2").eos_id == 50256


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_token_bytes_add_up_to_the_text(kind):
    tokenizer = make(kind)
    assert tokenizer.token_bytes[[*tokenizer.encode(SAMPLE), tokenizer.eos_id]].sum() == len(SAMPLE.encode())


@functools.cache
def converted(name):
    """OpenAI's pattern and control tokens over a small local vocabulary, so that nothing is downloaded."""
    ranks = dict(make("bpe")._tiktoken._mergeable_ranks)
    for token in (b"12", b"123", b"45", b"34", b"/b", b"\n ", b" \n "):
        ranks.setdefault(token, len(ranks))
    with patch.object(openai_public, "load_tiktoken_bpe", return_value=ranks):
        encoding = tiktoken.Encoding(**getattr(openai_public, name)() | {"explicit_n_vocab": None})
    return encoding, vocabulary.from_tiktoken(encoding)


@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base", "p50k_base"])
@given(text=TEXTS)
@example(text=SAMPLE)
def test_a_tiktoken_encoding_keeps_its_ids_in_both_engines(name, text):
    encoding, tokenizer = converted(name)
    assert tokenizer.encode(text) == tokenizer.backend.encode(text).ids == encoding.encode_ordinary(text)
    assert tokenizer.eos_id == encoding.eot_token


def test_a_trained_bpe_keeps_to_its_size_and_reserves_chatml():
    tokenizer = vocabulary.train_bpe([SAMPLE], 300)
    assert tokenizer.special == {"<|endoftext|>": 297, "<|im_start|>": 298, "<|im_end|>": 299}


def test_an_unknown_character_is_named():
    with pytest.raises(UserError, match="'Ω' is not among"):
        make("char").encode("so Ω")


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": 1}))
    with pytest.raises(UserError, match="has no readable tokenizer"):
        Tokenizer.load(str(tmp_path))


def test_a_mistyped_folder_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    with patch("huggingface_hub.snapshot_download"), pytest.raises(UserError, match="out/typo: no such folder"):
        hub.locate("out/typo")
