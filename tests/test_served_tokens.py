"""Other people's tokenizers: their added tokens, and their start token."""

import json

import pytest
import tokenizers
import torch
import transformers
from helpers import TINY_RUN, call, last_json, metrics, random_model

from common import hf
from common.sampling import complete, stream_text
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer


def imported(bpe, **config):
    backend = tokenizers.Tokenizer.from_str(bpe.backend.to_str())
    return backend, {"eos_token": "<|endoftext|>", **config}


def test_added_tokens_are_read_as_in_transformers_and_written_as_they_are_spelt(tmp_path, bpe):
    words = ["Größe", "a.(č) b"]
    listed = {str(id): {"content": word, "special": False} for id, word in enumerate(words, bpe.size)}
    Tokenizer(*imported(bpe, added_tokens_decoder=listed), "").save(tmp_path)
    tokenizer, text = Tokenizer.load(str(tmp_path)), "café Größe a.(č) b"
    ids = tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) and ids[-1] == bpe.size + 1
    assert tokenizer.decode(ids) == "".join(stream_text(tokenizer, [5], ids)) == text


def test_every_window_opens_with_the_start_token(tmp_path, bpe, capsys):
    backend, config = imported(bpe, bos_token="<|im_start|>")
    start = [("<|im_start|>", 298)]
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", special_tokens=start)
    tokenizer, model = Tokenizer(backend, config, ""), random_model(seq_len=8)
    (tmp_path / "base").mkdir()
    hf.save(tmp_path / "base", model, tokenizer)
    (tmp_path / "a.txt").write_text("7" * 8000)
    ids = torch.tensor([[298, *tokenizer.encode("7" * 8)]])
    expected = model(ids[:, :-1], ids[:, 1:])[0][0]
    options = {"init_from": tmp_path / "base", "data": tmp_path / "a.txt", "seq_len": 8}
    call("eval", **options)
    assert last_json(capsys)["loss"] == pytest.approx(expected.mean().item(), rel=1e-3)
    run = {name: TINY_RUN[name] for name in ("log_every", "val_fraction", "batch_size")}
    call("pretrain", **options, **run, max_steps=2, lr=0, short_fraction=0.5, out_dir=tmp_path / "run")
    assert metrics(tmp_path / "run", "loss") == pytest.approx([expected[:2].mean().item(), expected.mean().item()])
    assert json.loads((tmp_path / "run/config.json").read_text())["bos_token_id"] == 298

    firsts = []
    model.register_forward_pre_hook(
        lambda _, inputs: firsts.extend(inputs[0][0, :1].tolist() * (inputs[0].size(1) > 1))
    )
    tokenizer.stop_ids = set()
    complete(model, tokenizer, [ids[0, :3].tolist()], SamplingSettings(max_new_tokens=20), torch.Generator())
    assert len(firsts) > 2 and set(firsts) == {298}
