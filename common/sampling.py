"""Generating text, token by token, with a KV cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from common import sharding
from common.chat.chat import Chat
from common.chat.conversations import Conversation, opening, user_turn
from common.console import say
from common.decoding import Texts, next_logits  # noqa: F401  (released under this path)
from common.devices import to_device
from common.finding import valid_text
from common.parallel import World, evaluating
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer
from model import KVCache, Transformer
from model_t5 import T5

# Takes a sample's number and its reply, and returns the tokens that follow the reply, if any.
Respond = Callable[[int, list[int]], list[int]]
_GPU_BURST = 8  # tokens that a GPU writes before the host waits for them, and looks for stop tokens


def penalise(logits: Tensor, seen: Tensor, cfg: SamplingSettings) -> Tensor:
    """CTRL's repetition penalty (Keskar et al. 2019)."""
    if cfg.repetition_penalty == 1:
        return logits
    seen = seen.where(seen < logits.size(1), seen.amin(dim=1, keepdim=True))  # a picture's ids have no logit
    scores = logits.gather(1, seen)
    scores = torch.where(scores > 0, scores / cfg.repetition_penalty, scores * cfg.repetition_penalty)
    return logits.scatter(1, seen, scores)


def pick(logits: Tensor, seen: Tensor, cfg: SamplingSettings, generator: torch.Generator) -> Tensor:
    """The next token of each row, from its logits (B, V) and its tokens so far (B, T)."""
    logits = penalise(logits, seen, cfg)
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


@contextmanager
def _frozen_as_trainable(model: Any) -> Iterator[None]:
    """Autocast caches only weights that require a gradient, and would cast the frozen ones again at every token."""
    frozen = [weight for weight in model.parameters() if weight.dtype == torch.float32 and not weight.requires_grad]
    if sharding.of(model):  # FSDP casts the weights itself
        frozen = []
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


@torch.no_grad()
def generate(
    model: Transformer | T5,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    cfg: SamplingSettings,
    generator: torch.Generator,
    cache: KVCache | None = None,
    copies: int = 1,
    respond: Respond | None = None,
) -> Iterator[list[int | None]]:
    """For each step, the next token of `copies` samples of every prompt. After a row's stop token comes None.

    If `respond` answers a sample's reply with tokens, the sample reads them while the others write, and replies again.
    With a sharded model every process must call it, and all go on until the last row anywhere has stopped.
    """
    device, count = generator.device, len(prompts) * copies
    cache = cache or KVCache(min(model.config.seq_len, max(map(len, prompts)) + cfg.max_new_tokens))
    texts = Texts(model, prompts, cache, device)
    unassigned = to_device(torch.tensor(tokenizer.unassigned(model.config.vocab_size), dtype=torch.long), device)
    samples = list(range(count))  # the sample that each row of the batch writes
    replies: dict[int, list[int]] = {sample: [] for sample in samples if cfg.max_new_tokens}  # those under way
    unread: dict[int, list[int]] = {}  # what a sample must read before it writes again
    burst = 1 if respond or device.type == "cpu" or sharding.of(model) else _GPU_BURST

    def read(length: int) -> Tensor:
        """Take the next `length` unread tokens of each row, (B, length). A row that has none gets -1."""
        taken = [unread.get(sample, [-1] * length)[:length] for sample in samples]
        for sample in list(unread):
            del unread[sample][:length]
            if not unread[sample]:
                del unread[sample]
        return to_device(torch.tensor(taken), device)

    def step() -> Tensor:
        logits = texts.logits(unassigned)  # (B, V)
        # The rows fan out once each prompt has been read, and thin out when a quarter of them has stopped.
        kept = [row for row, sample in enumerate(samples) if sample in replies] or [0]
        if len(logits) < len(samples) or (len(kept) <= 0.75 * len(samples) and not texts.has_fixed_shapes):
            logits = logits[texts.select(torch.tensor(kept) // (len(samples) // len(logits)))]
            samples[:] = [samples[row] for row in kept]
        chosen = pick(logits, texts.tokens, cfg, generator)[:, None]
        if unread:
            given = read(1)
            chosen = given.where(given >= 0, chosen)
        texts.append(chosen)
        return chosen[:, 0]

    while sharding.anywhere(model, bool(replies)):
        if unread and unread.keys() == replies.keys():  # no row writes, so all can read in one pass
            texts.append(read(min(map(len, unread.values()))).clamp(min=0))
        readers = set(unread)
        room = cfg.max_new_tokens - max(map(len, replies.values()), default=0)
        for tokens in torch.stack([step() for _ in range(min(burst, room))]).tolist():
            by_sample = dict(zip(samples, tokens, strict=True))
            written = {sample: by_sample[sample] for sample in replies if sample not in readers}
            if written:
                yield [written.get(sample) for sample in range(count)]
            for sample, token in written.items():
                replies[sample].append(token)
                has_stopped = token in tokenizer.stop_ids
                if has_stopped and respond and (response := respond(sample, replies[sample])):
                    replies[sample], unread[sample] = [], list(response)
                elif has_stopped or len(replies[sample]) == cfg.max_new_tokens:
                    del replies[sample]


def encode_prompt(
    tokenizer: Tokenizer, text: str, chat: Chat | None = None, system: str | None = None, images: Sequence[str] = ()
) -> list[int]:
    """With a chat format, the text is the user's turn. Without one, an empty text starts a new document."""
    valid_text(text + (system or ""), "the prompt")
    if chat:
        return chat.prompt(Conversation([*opening(system), user_turn(text, images)]))
    return tokenizer.prefix + tokenizer.encode(text) or [tokenizer.eos_id]


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int | None]) -> Iterator[str]:
    """The text of tokens as they come, without the stop token, in whole characters: one may take several tokens."""
    unfinished = tokenizer.decode(prompt[-4:]).endswith("\ufffd")  # the stream would take that for half a character
    stream, held = DecodeStream(ids=[] if unfinished else prompt, skip_special_tokens=False), []
    for token in tokens:
        if token is None or token in tokenizer.stop_ids:
            continue
        held.append(token)
        try:
            text = stream.step(tokenizer.backend, token)
        except Exception:  # under byte fallback, one invalid byte changes how those before it were read
            stream, text = DecodeStream(ids=[token], skip_special_tokens=False), tokenizer.decode(held)
        if text:
            held = []
            yield text


class Completion(NamedTuple):
    ids: list[int]  # with the stop token, if there is one
    text: str
    stopped: bool  # by itself, before max_new_tokens


def complete(
    model: Transformer | T5,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    cfg: SamplingSettings,
    generator: torch.Generator,
    copies: int = 1,
    cache: KVCache | None = None,
    respond: Respond | None = None,
) -> list[Completion]:
    with _frozen_as_trainable(model):
        steps = list(generate(model, tokenizer, prompts, cfg, generator, cache, copies, respond))
    completions = []
    for row in range(len(prompts) * copies):
        ids = [token for step in steps if (token := step[row]) is not None]
        text = "".join(stream_text(tokenizer, prompts[row // copies], ids))
        completions.append(Completion(ids, text, not tokenizer.stop_ids.isdisjoint(ids)))
    return completions


class Samples:
    """Prompts that are completed during training. They are encoded ahead, so that a bad one fails early."""

    def __init__(self, texts: list[str], tokenizer: Tokenizer, chat: Chat | None = None) -> None:
        self.tokenizer = tokenizer
        self.shown = [f"> {text}\n" if chat else text for text in texts]
        self.prompts = [encode_prompt(tokenizer, text, chat) for text in texts]

    def show(self, model: Transformer, cfg: SamplingSettings, world: World) -> None:
        if self.prompts and (world.is_main or world.sharding):
            generator = torch.Generator(world.device).manual_seed(0)  # training's random numbers stay as they are
            with evaluating(model), world.autocast():
                completions = complete(model, self.tokenizer, self.prompts, cfg, generator)
            for prompt, completion in zip(self.shown, completions, strict=True):
                say(f"--- sample ---\n{prompt}{completion.text}\n---")
