import copy
import io
from unittest.mock import Mock

import pytest
import tokenizers
import torch
import transformers
from helpers import call, random_model
from hypothesis import given
from hypothesis import strategies as st

from common import sampling
from common.console import UserError
from common.inference import answers
from common.inference.loaded import Loaded
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer
from model import KVCache, Transformer

GREEDY = SamplingSettings(temperature=0, max_new_tokens=8)
PROMPTS = st.lists(st.lists(st.integers(0, 296), min_size=1, max_size=9), min_size=1, max_size=4)


def tokens(model, tokenizer, prompts, cfg=GREEDY, cache=None):
    steps = sampling.generate(model, tokenizer, prompts, cfg, torch.Generator().manual_seed(0), cache)
    return [[token for token in row if token is not None] for row in zip(*steps, strict=True)]


@given(PROMPTS)
@torch.no_grad()
def test_a_batch_of_unequal_prompts_gives_what_each_gives_alone_without_a_cache(bpe, prompts):
    model = random_model()
    for prompt, row in zip(prompts, tokens(model, bpe, prompts), strict=True):
        assert row == model(torch.tensor([prompt + row[:-1]]))[0, len(prompt) - 1 :].argmax(dim=-1).tolist()
        assert bpe.eos_id not in row[:-1] and (len(row) == 8 or row[-1] == bpe.eos_id)


@given(PROMPTS)
def test_a_kept_cache_changes_nothing(bpe, prompts):
    model, cache, text = random_model(seq_len=20), KVCache(2), []
    for prompt in prompts:
        text = text[: len(text) - prompt[0] % 3] + prompt  # templates may rewrite the end of the history
        (row,) = tokens(model, bpe, [text], cache=cache)
        assert [row] == tokens(model, bpe, [text])
        text += row


@pytest.mark.parametrize(
    "settings", [{"top_k": 5}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.7, "repetition_penalty": 3.0}], ids=str
)
def test_the_distribution_is_that_of_transformers(settings):
    cfg = SamplingSettings(**{"top_k": None, "temperature": 0.7} | settings)
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    seen = logits.topk(2).indices
    expected = transformers.RepetitionPenaltyLogitsProcessor(float(cfg.repetition_penalty))(seen, logits) / 0.7
    for warper in (transformers.TopKLogitsWarper(cfg.top_k or 40), transformers.TopPLogitsWarper(cfg.top_p)):
        expected = warper(seen, expected)
    drawn = sampling.pick(logits.repeat(20_000, 1), seen.repeat(20_000, 1), cfg, torch.Generator().manual_seed(0))
    shares = drawn.bincount(minlength=40) / 20_000
    assert torch.equal(shares > 0, expected[0].isfinite())
    torch.testing.assert_close(shares, expected[0].softmax(dim=0), atol=0.012, rtol=0)


def test_padding_ids_are_never_sampled(bpe):
    cfg = SamplingSettings(temperature=5, top_k=None, max_new_tokens=20)
    assert max(max(row) for row in tokens(random_model(vocab_size=3000), bpe, [[1]] * 8, cfg)) < bpe.size


def test_streaming_gives_whole_characters(bpe):
    ids = bpe.encode("a🙂語b")
    assert len(ids) > 6 and list(sampling.stream_text(bpe, bpe.encode("x"), ids)) == ["a", "🙂", "語", "b"]


def test_streaming_survives_invalid_bytes_under_byte_fallback():
    vocab = {token: id for id, token in enumerate(["<0x0A>", "<0xF0>", "<0x9F>", "a", "</s>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    tokenizer = Tokenizer(backend, {"eos_token": "</s>"}, "test")
    assert "".join(sampling.stream_text(tokenizer, [3], [0, 1, 2, 3, 3])) == "\n\ufffd\ufffdaa"


@given(PROMPTS)
def test_copies_of_a_prompt_and_rows_that_stop_early_change_nothing(bpe, prompts):
    model, tokenizer = random_model(), copy.copy(bpe)
    tokenizer.stop_ids = set(range(0, 300, 4))
    together = sampling.complete(model, tokenizer, prompts, GREEDY, torch.Generator(), copies=2)
    assert [one.ids for one in together] == [tokens(model, tokenizer, [p])[0] for p in prompts for _ in range(2)]


def test_a_seed_repeats_samples_that_run_past_the_context(base_run, capsys):
    outputs = []
    for seed in (1, 1, 2):
        call("generate", init_from=base_run, prompt="the cat", seed=seed, num_samples=2, max_new_tokens=90, top_k=3)
        outputs.append(capsys.readouterr().out)
    first, second = outputs[0].split("---\n")
    assert outputs[0] == outputs[1] != outputs[2] and first != second
    assert second.startswith("the cat") and second.splitlines()[-3].endswith(("a bird.", "the sea!", "us."))


def test_several_prompts_get_the_template(chat_run, capsys):
    call("generate", init_from=chat_run, prompts=["the cat likes likes", "小明"], temperature=0)
    assert capsys.readouterr().out == "a bird.\n---\nus.\n"


def test_chat_keeps_its_cache_between_turns(chat_run, capsys, monkeypatch, tmp_path):
    starts, original = [], Transformer.forward

    def spy(self, inputs, cache=None):
        self.config.seq_len = 1000
        starts.extend([cache.length] if cache and inputs.size(1) > 1 else [])
        return original(self, inputs, cache=cache)

    monkeypatch.setattr(Transformer, "forward", spy)
    monkeypatch.setattr("sys.stdin", io.StringIO("a dog\n\nthe cat\n/help\n/reset\nthe cat\n"))
    call("generate", init_from=chat_run, chat=True, temperature=0, max_new_tokens=10, check_model=False)
    replies = capsys.readouterr().out.splitlines()
    assert (replies[0], replies[-1]) == ("the sea!", "a bird.")
    assert len(starts) == 3 and starts[0] == 0 < starts[2] < 8 and starts[1] > 18


def test_ctrl_c_at_the_prompt_drops_only_the_line(chat_run, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", Mock(side_effect=[KeyboardInterrupt, "a dog", EOFError]))
    call("generate", init_from=chat_run, chat=True, temperature=0, max_new_tokens=10)
    assert capsys.readouterr().out == "the sea!\n"


def test_chat_on_a_base_model_is_refused(base_run):
    with pytest.raises(UserError, match="not trained to chat"):
        call("generate", init_from=base_run, chat=True)


def test_flags_that_cannot_be_honoured_are_refused(chat_run, text_file):
    for settings, message in [
        ({"chat": True, "num_samples": 2}, "takes no prompts, out or num_samples"),
        ({"raw": True, "system": "Be brief."}, "takes no --system"),
        ({"prompts": text_file}, "answers those in it"),
    ]:
        with pytest.raises(UserError, match=message):
            call("generate", init_from=chat_run, **settings)


def test_a_cut_reply_is_marked_in_the_terminal(chat_run, capsys):
    for tokens, is_cut in ((1, True), (20, False)):
        call("generate", init_from=chat_run, prompt="a dog", temperature=0, max_new_tokens=tokens)
        assert ("cut off" in capsys.readouterr().err) == is_cut


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_is_the_plain_one_and_keeps_its_system_prompt(chat_run, dtype):
    lm = Loaded(str(chat_run), "cpu", dtype, None)
    assert type(lm.model) is Transformer and "forward" not in vars(lm.model)
    ids = torch.tensor([lm.tokenizer.encode("the cat sees a bird.")])
    assert lm.model(ids[:, :-1], ids[:, 1:])[0].isfinite().all()
    system = lm.tokenizer.system
    lm.generate("a dog", system="Be brief.", max_new_tokens=1)
    assert lm.tokenizer.system == system and lm.generate("a dog", temperature=0) == ["the sea!"]


def test_a_batch_that_runs_out_of_memory_is_halved(chat_run, monkeypatch):
    def complete(model, tokenizer, prompts, *rest):
        if len(prompts) > 2:
            raise torch.OutOfMemoryError
        return sampling.complete(model, tokenizer, prompts, *rest)

    monkeypatch.setattr(answers, "complete", complete)
    lm = Loaded(str(chat_run), "cpu", None, None)
    assert lm.generate(["a dog likes", "the cat"] * 3, temperature=0) == ["the sea!", "a bird."] * 3
