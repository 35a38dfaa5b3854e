"""Asking transformers whether it computes from a model folder what this code does."""

from typing import Any

import torch

from common import hf
from common.console import UserError, library


def compare_with_transformers(name: str) -> dict[str, Any]:
    """After an edit to model.py, this tells whether other tools can still run the model."""
    transformers = library("transformers", "hf", "check_hf")
    stored = hf.find(name)
    folder, is_t5 = stored.top_folder, stored.config.has_encoder
    if stored.model_type == "flatlm":
        raise UserError(f"{folder} has an edit or an option that no stock model has, so transformers does not open it")
    model, tokenizer = hf.load(str(folder), torch.device("cpu"), allow_changed_code=True)
    ordinary = sorted(set(tokenizer.vocab.values()) - set(tokenizer.special.values()))
    text = tokenizer.decode(ordinary[:: max(1, len(ordinary) // 64)] + ordinary[-8:])  # added tokens come last
    ids = tokenizer.prefix + tokenizer.encode(text) + [tokenizer.eos_id] * is_t5
    inputs = torch.tensor([ids[: model.config.seq_len]])
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    other = kind.from_pretrained(folder, dtype=torch.float32)
    if is_t5:
        ours, theirs = model(inputs, sources=inputs), other(inputs, decoder_input_ids=inputs).logits
    else:
        ours, theirs = model(inputs), other(inputs).logits
    difference = (ours - theirs).abs().max().item()
    same_ids = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"] == ids
    matches = same_ids and difference <= 1e-4 * max(1.0, theirs.abs().max().item())
    return {"hf_matches": matches, "hf_same_ids": same_ids, "hf_logit_difference": difference}
