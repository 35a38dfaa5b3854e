"""Generating text, token by token, with a KV cache."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tokenizers.decoders import DecodeStream
from torch import Tensor, nn

from common import sharding
from common.console import say
from common.devices import to_device
from common.finding import valid_text
from common.model_check import CACHE, PADDED_PROMPTS
from common.parallel import evaluating
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer
from model import KVCache, Model

# Takes a sample's number and its reply, and returns the tokens that follow the reply, if any.
Respond = Callable[[int, list[int]], list[int]]
_GPU_BURST = 8  # tokens that a GPU writes before the host waits for them, and looks for stop tokens


WIDE_CPU = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Up to this many rows are left to BLAS, because MKL is fast for them on Intel's CPUs.
BLAS_ROWS = 2 if "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") else 0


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
    if probabilities.is_mps:  # there, multinomial can draw an entry of probability 0 (pytorch#192577)
        choice = choice.where(probabilities.gather(1, choice) > 0, probabilities.argmax(dim=-1, keepdim=True))
    return (choice if ids is None else ids.gather(1, choice))[:, 0]


def next_logits(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    """The logits (B, V) after all of `tokens` (B, T), a prefix of which may already be in the cache."""
    off = model.switched_off
    padded = cache.padding is not None
    if CACHE not in off and not (padded and PADDED_PROMPTS in off):
        return model(tokens[:, cache.length :], cache=cache)[:, -1].float()
    if model.config.has_encoder:
        sources = cache.sources.repeat_interleave(len(tokens) // len(cache.sources), dim=0)  # one for each beam
        return model(tokens, sources=sources)[:, -1].float()
    # The plain pass. Padding moves to the right, where no token sees it.
    gaps = [0] * len(tokens) if cache.padding is None else cache.padding.flatten().tolist()
    if sharding.of(model):  # all processes must make equally many calls
        rows = torch.stack([row.roll(-gap) for row, gap in zip(tokens, gaps, strict=True)])
        return torch.stack([logits[-1 - gap] for logits, gap in zip(model(rows), gaps, strict=True)]).float()
    last_logits = [model(row[None, gap:])[0, -1].clone() for row, gap in zip(tokens, gaps, strict=True)]
    return torch.stack(last_logits).float()


class Texts:
    """Rows of tokens that all end in the same column, since the shorter prompts are padded on the left."""

    def __init__(
        self, model: Any, prompts: list[list[int]], cache: KVCache, device: torch.device, prefix: list[int]
    ) -> None:
        self.model, self.cache, self.device, self.context = model, cache, device, model.config.seq_len
        self._prefix = prefix  # the start token, if the model needs one
        width = max(map(len, prompts))
        # Padding repeats a row's first token, and so adds none to the repetition penalty.
        padded = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        self.tokens = to_device(torch.tensor(padded), device)  # (B, T)
        self._padding = torch.tensor([[width - len(prompt)] for prompt in prompts])
        # Inference mode is faster, but FSDP cannot run in it, and autocast would recast every weight for each token.
        casts = torch.is_autocast_enabled(device.type) and any(p.dtype == torch.float32 for p in model.parameters())
        self._inference = not (casts or sharding.of(model))
        self._start_at(max(0, width - self.context))
        if cache.tokens is not None and len(prompts) == 1:
            cache.length = len(os.path.commonprefix([cache.tokens[0].tolist(), prompts[0][self._first : -1]]))

    def _start_at(self, first: int) -> None:
        """From now on the model sees the tokens from this column on."""
        self._first, self.cache.length = first, 0
        if first and self._prefix:
            self.tokens = self.tokens.index_fill(1, torch.tensor([first], device=self.device), self._prefix[0])
        padding = (self._padding - first).clamp(min=0)
        self.cache.padding = to_device(padding, self.device) if padding.any() else None

    def logits(self, impossible: Tensor) -> Tensor:
        """The logits (B, V) of each row's next token. The ids in `impossible` get minus infinity."""
        if self.tokens.size(1) - self._first > self.context:  # the model has never seen a longer text
            self._start_at(self.tokens.size(1) - max(1, self.context // 2))
        seen = self.tokens[:, self._first :]
        with torch.inference_mode(self._inference), torch.no_grad():
            logits = next_logits(self.model, seen, self.cache)
            self.cache.tokens = seen
            return logits.index_fill_(1, impossible, -torch.inf)

    def append(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens], dim=1)

    def select(self, rows: Tensor) -> Tensor:
        """Keep these rows, of which some may be copies. Returns their numbers on the device."""
        self._padding = self._padding[rows]
        rows = to_device(rows, self.device)
        self.tokens = self.tokens[rows]
        self.cache.select(rows)
        return rows


@torch.no_grad()
def generate(
    model: Model,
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
    texts = Texts(model, prompts, cache, device, tokenizer.prefix)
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
        if len(logits) < len(samples) or len(kept) <= 0.75 * len(samples):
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


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """An empty text starts a new document."""
    return tokenizer.prefix + tokenizer.encode(valid_text(text, "the prompt")) or [tokenizer.eos_id]


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int | None]) -> Iterator[str]:
    """The text of tokens as they come, without the stop token, in whole characters: one may take several tokens."""
    unfinished = tokenizer.decode(prompt[-4:]).endswith("\ufffd")  # the stream would take that for half a character
    stream, held = DecodeStream(ids=[] if unfinished else prompt, skip_special_tokens=False), []
    for token in tokens:
        if token is None or token in tokenizer.stop_ids:
            continue
        held.append(token)
        try:
            text = stream.step(tokenizer.writer, token)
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
    model: Model,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    cfg: SamplingSettings,
    generator: torch.Generator,
    copies: int = 1,
    cache: KVCache | None = None,
    respond: Respond | None = None,
) -> list[Completion]:
    steps = list(generate(model, tokenizer, prompts, cfg, generator, cache, copies, respond))
    completions = []
    for row in range(len(prompts) * copies):
        ids = [token for step in steps if (token := step[row]) is not None]
        text = "".join(stream_text(tokenizer, prompts[row // copies], ids))
        completions.append(Completion(ids, text, not tokenizer.stop_ids.isdisjoint(ids)))
    return completions


def show_samples(plan: Any, model: Model, prompts: dict[str, list[int]]) -> None:
    """During training. `prompts` has the text to show for each, and its ids."""
    world = plan.world
    if prompts and (world.is_main or world.sharding):
        generator = torch.Generator(world.device).manual_seed(0)  # training's random numbers stay as they are
        with evaluating(model), world.autocast():
            completions = complete(model, plan.data.tokenizer, list(prompts.values()), plan.cfg, generator)
        for prompt, completion in zip(prompts, completions, strict=True):
            say(f"--- sample ---\n{prompt}{completion.text}\n---")


class FewRowsLinear(nn.Linear):
    """BLAS is slow on the few rows of decoding, where it spends its time on repacking the weight."""

    def forward(self, x: Tensor) -> Tensor:
        weight, width, height = self.weight, self.in_features, self.out_features
        is_decoding = not torch.is_grad_enabled() and torch.is_inference_mode_enabled()  # the compiler knows the first
        few_rows = is_decoding and BLAS_ROWS * width < x.numel() <= 64 * width
        if not few_rows or height % 32 or not x.is_cpu or weight.dtype != torch.float32:
            return F.linear(x, weight, self.bias)
        rows = x.reshape(-1, width).contiguous()
        if len(rows) > 1 and WIDE_CPU:  # with the operands swapped, oneDNN repacks the rows instead
            y = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "").T.contiguous()
        else:  # a batch of small slabs stays in the cache
            slabs = weight.view(-1, 32, width)
            y = torch.bmm(rows.expand(len(slabs), -1, -1), slabs.mT).transpose(0, 1)
        y = y.reshape(*x.shape[:-1], height)
        return y if self.bias is None else y.add_(self.bias)


def use_few_row_matmuls(model: nn.Module) -> None:
    """Only torch's own Linear is swapped, and it differs only in inference mode."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FewRowsLinear
