"""Generating text, token by token, with a KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from common.settings import BaseSettings
from common.tokenizer import Tokenizer
from model import KVCache, Transformer


@dataclass(kw_only=True)
class SamplingSettings(BaseSettings):
    max_new_tokens: int = 200  # longest sample; the end token stops it sooner
    temperature: float = 0.8  # 0: always the likeliest token
    top_k: int | None = 50  # sample among this many likeliest tokens; 0 or None: all
    top_p: float = 1.0  # sample among the likeliest tokens that together have this probability
    repetition_penalty: float = 1.0  # above 1, tokens that already stand in the text get less likely

    LIMITS: ClassVar[dict] = {"top_p": (0, 1), "repetition_penalty": (0.01, 100)}


def pick(logits: Tensor, seen: Tensor, cfg: SamplingSettings, generator: torch.Generator) -> Tensor:
    """The next token of each row, from its logits (B, V) and its tokens so far (B, T)."""
    if cfg.repetition_penalty != 1:  # CTRL (Keskar et al. 2019)
        scores = logits.gather(1, seen)
        scores = torch.where(scores > 0, scores / cfg.repetition_penalty, scores * cfg.repetition_penalty)
        logits = logits.scatter(1, seen, scores)
    if cfg.temperature == 0:
        return logits.argmax(dim=-1)
    ids = None
    if cfg.top_k or cfg.top_p < 1:
        logits, ids = logits.topk(min(cfg.top_k or logits.size(1), logits.size(1)))
    probabilities = ((logits - logits.amax(dim=-1, keepdim=True)) / cfg.temperature).softmax(dim=-1)
    if cfg.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(dim=-1)[:, :-1] < cfg.top_p
    choice = torch.multinomial(probabilities, 1, generator=generator)
    return (choice if ids is None else ids.gather(1, choice))[:, 0]


@torch.inference_mode()
def generate(
    model: Transformer, tokenizer: Tokenizer, prompt: list[int], cfg: SamplingSettings, generator: torch.Generator
) -> Iterator[int]:
    """The tokens that follow a prompt, without the end token."""
    context, device = model.config.seq_len, generator.device
    unassigned = torch.ones(model.config.vocab_size, dtype=torch.bool, device=device)
    unassigned[list(tokenizer.vocab.values())] = False
    tokens = torch.tensor([prompt], device=device)
    cache, fresh = KVCache(min(context, len(prompt) + cfg.max_new_tokens)), tokens[:, -context:]
    for _ in range(cfg.max_new_tokens):
        if cache.length == context:  # the model has never seen a longer text: go on from the later half
            cache.length, fresh = 0, tokens[:, -max(1, context // 2) :]
        logits = model(fresh, cache=cache)[:, -1].float().masked_fill(unassigned, -torch.inf)
        fresh = pick(logits, tokens, cfg, generator)[:, None]
        if (token := int(fresh)) == tokenizer.eos_id:
            return
        tokens = torch.cat([tokens, fresh], dim=1)
        yield token


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """An empty prompt stands for the start of a document, which in training follows an end token."""
    return tokenizer.prefix + tokenizer.encode(text) or [tokenizer.eos_id]


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    """The text of tokens as they come, in whole characters: one may take several tokens."""
    stream = DecodeStream(ids=prompt, skip_special_tokens=False)
    for token in tokens:
        if text := stream.step(tokenizer.backend, token):
            yield text


def complete(model: Transformer, tokenizer: Tokenizer, prompt: str, cfg: SamplingSettings, seed: int) -> str:
    """A prompt and its continuation. It leaves training's random numbers alone."""
    ids = encode_prompt(tokenizer, prompt)
    generator = torch.Generator(model.lm_head.weight.device).manual_seed(seed)
    return prompt + "".join(stream_text(tokenizer, ids, generate(model, tokenizer, ids, cfg, generator)))
