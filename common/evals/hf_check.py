"""Asking transformers whether it computes from a model folder what this code does."""

from typing import Any

import torch

from common import hf
from common.console import UserError, missing
from model_t5 import T5


def compare_with_transformers(name: str) -> dict[str, Any]:
    """After an edit to model.py, this tells whether other tools can still run the model."""
    try:
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
    except ImportError as error:
        raise missing("hf", "check_hf") from error
    stored = hf.find(name, t5=None)
    folder = stored.top_folder
    if stored.model_type == "flatlm":
        raise UserError(f"{folder} has an edit or an option that no stock model has, so transformers does not open it")
    model, tokenizer = hf.load(str(folder), torch.device("cpu"), allow_changed_code=True)
    ordinary = sorted(set(tokenizer.vocab.values()) - set(tokenizer.special.values()))
    text = tokenizer.decode(ordinary[:: max(1, len(ordinary) // 64)] + ordinary[-8:])  # added tokens come last
    ids = tokenizer.prefix + tokenizer.encode(text)
    if isinstance(model, T5):
        ids.append(tokenizer.eos_id)
    inputs = torch.tensor([ids[: model.config.seq_len]])
    if isinstance(model, T5):
        other = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
        ours, theirs = model(inputs, sources=inputs), other(inputs, decoder_input_ids=inputs).logits
    else:
        ours = model(inputs)
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(inputs).logits
    difference = (ours - theirs).abs().max().item()
    same_ids = AutoTokenizer.from_pretrained(folder)(text)["input_ids"] == ids
    matches = same_ids and difference <= 1e-4 * max(1.0, theirs.abs().max().item())
    return {"hf_matches": matches, "hf_same_ids": same_ids, "hf_logit_difference": difference}
