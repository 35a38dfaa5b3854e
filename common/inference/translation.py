"""Writing an encoder-decoder's targets (greedy, sampled or by beam search), and scoring them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from common import sharding
from common.batching import Batch, micro_batches, padded, stack
from common.console import library, notice, progress
from common.finding import valid_text
from common.parallel import World, evaluating
from common.sampling import Completion, complete, next_logits, penalise
from common.settings import SamplingSettings
from common.tokenizer import Tokenizer
from model_t5 import T5, SourceCache


@dataclass
class BeamSettings(SamplingSettings):
    num_beams: int = 1  # for a T5: values above 1 use beam search instead of sampling
    length_penalty: float = 1.0  # beam search ranks by log-probability / length ** length_penalty


@dataclass
class BleuSettings(BeamSettings):
    # how BLEU splits text; auto: char for Chinese and Japanese, else 13a
    bleu_tokenize: Literal["auto", "char", "13a", "zh", "intl"] = "auto"
    temperature: float = 0.0


def pair_batch(pairs: Sequence[Sequence[Any]], start_id: int, world: World) -> Batch:
    """Sources and targets in padded rows."""
    batch = stack([([start_id, *target[:-1]], target) for _, target in pairs], world.device)
    sources = padded([source for source, _ in pairs] or [[start_id]])
    return batch._replace(sources=world.to_device(sources), tokens=sum(len(row) for pair in pairs for row in pair))


def encode_sources(texts: Sequence[str], tokenizer: Tokenizer, limit: int, warn: bool = True) -> list[list[int]]:
    encoded = [tokenizer.encode(valid_text(text, "the prompt").strip()) for text in texts]
    if warn and (cut := sum(len(ids) >= limit for ids in encoded)):
        notice(f"warning: {cut} of {len(texts)} sources lose their end, as the model reads {limit} tokens")
    if warn and (unknown := sum(tokenizer.unknown_id in ids for ids in encoded)):
        notice(f"warning: {unknown} of {len(texts)} sources have characters that the tokenizer lacks")
    return [ids[: limit - 1] + [tokenizer.eos_id] for ids in encoded]


def beam_search(model: T5, tokenizer: Tokenizer, sources: Tensor, cfg: BeamSettings) -> list[list[int]]:
    """The best of `num_beams` finished targets for each source, by the rules of transformers.

    A source leaves the batch when its best open beam, were it to end now, would be worse than all its finished targets.
    """
    n, V, device = cfg.num_beams, model.config.vocab_size, sources.device
    unassigned = torch.tensor(tokenizer.unassigned(V), dtype=torch.long, device=device)
    cache, owners = SourceCache(sources), list(range(len(sources)))  # owners: the source of each group of beams
    tokens = torch.full((len(sources), 1), model.config.start_id, device=device)  # (sources * beams, length)
    scores = torch.zeros(len(sources), 1, device=device)
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in owners]
    closed: set[int] = set()
    for length in range(1, cfg.max_new_tokens + 1):
        log_probs = next_logits(model, tokens, cache).log_softmax(dim=-1)
        log_probs = penalise(log_probs.index_fill_(1, unassigned, -torch.inf), tokens, cfg)
        # Of 2n candidates at most n end here, so n stay open.
        totals, places = (log_probs + scores.view(-1, 1)).view(len(owners), -1).topk(min(2 * n, scores.size(1) * V))
        parents = places // V + scores.size(1) * torch.arange(len(owners), device=device)[:, None]
        candidates = torch.cat([tokens[parents], places[..., None] % V], dim=2)  # (sources, 2n, length + 1)
        ends = (candidates[..., -1] == tokenizer.eos_id) | (length == cfg.max_new_tokens)
        for group, rank in ends[:, :n].nonzero().tolist():
            if owners[group] not in closed:
                entry = (totals[group, rank].item() / length**cfg.length_penalty, candidates[group, rank, 1:].tolist())
                finished[owners[group]] = sorted([*finished[owners[group]], entry], reverse=True)[:n]

        scores, ranks = totals.masked_fill(ends, -torch.inf).topk(min(n, totals.size(1)))
        for owner, best in zip(owners, (scores[:, 0] / length**cfg.length_penalty).tolist(), strict=True):
            if len(finished[owner]) == n and best <= finished[owner][-1][0]:
                closed.add(owner)
        going = [group for group, owner in enumerate(owners) if owner not in closed]
        if not sharding.anywhere(model, bool(going)):
            break
        groups = torch.tensor(going or [0], device=device)  # a sharded model needs every process to go on
        owners = [owners[group] for group in going or [0]]
        chosen = (groups[:, None], ranks[groups])
        scores, tokens = scores[groups], candidates[chosen].flatten(0, 1)
        cache.select(parents[chosen].flatten(), groups)
    return [entries[0][1] if entries else [] for entries in finished]


@torch.no_grad()
def complete_sources(
    model: T5, tokenizer: Tokenizer, sources: list[list[int]], cfg: BeamSettings, generator: torch.Generator
) -> list[Completion]:
    """A target for each source. The model reads and writes at most its seq_len; a source keeps its end token."""
    limit = model.config.seq_len
    cfg = cfg.updated(max_new_tokens=min(cfg.max_new_tokens, limit))
    batch = padded([ids[:-1][: limit - 1] + ids[-1:] for ids in sources]).to(generator.device)
    if cfg.num_beams > 1:
        targets = beam_search(model, tokenizer, batch, cfg)
    else:
        starts = [[model.config.start_id]] * len(sources)
        targets = [one.ids for one in complete(model, tokenizer, starts, cfg, generator, cache=SourceCache(batch))]
    decode = tokenizer.writer.decode
    return [Completion(ids, decode(ids, skip_special_tokens=True).strip(), tokenizer.eos_id in ids) for ids in targets]


def load_bleu() -> Any:
    return library("sacrebleu", "bleu", "BLEU").BLEU


def bleu(outputs: list[str], references: list[list[str]], tokenize: str) -> tuple[float, str]:
    """Corpus BLEU-4 (Papineni et al. 2002) from 0 to 100, and how the texts were split into words."""
    if tokenize == "auto":
        text = "".join(targets[0] for targets in references)
        unspaced = len(re.findall("[\u3040-\u30ff\u3400-\u9fff]", text))
        tokenize = "char" if unspaced > len(text) / 4 else "13a"
    most = max(map(len, references))
    streams = [[targets[i] if i < len(targets) else None for targets in references] for i in range(most)]
    return load_bleu()(tokenize=tokenize, force=True).corpus_score(outputs, streams).score, tokenize


def evaluate(
    model: T5, tokenizer: Tokenizer, references: dict[str, list[str]], cfg: BleuSettings, rows: int, world: World
) -> tuple[dict[str, Any], list[Completion]]:
    """BLEU and loss over all sources, and what was written for each. Processes share the work, `rows` at a time."""
    limit, targets = model.config.seq_len, list(references.values())
    sources = encode_sources(list(references), tokenizer, limit, warn=False)
    by_length = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    generator = torch.Generator(world.device).manual_seed(0)
    written: list[tuple[int, Completion]] = []
    nats, count = 0.0, 0.0
    with evaluating(model), world.autocast():
        for share in progress("writing", None, iterable=micro_batches(by_length, world.rank, world.size, rows)):
            # A process without sources still makes the calls, for the sake of a sharded model.
            completions = complete_sources(model, tokenizer, [sources[index] for index in share or [0]], cfg, generator)
            written += zip(share, completions, strict=False)
            pairs = [(sources[i], (tokenizer.encode(targets[i][0]) + [tokenizer.eos_id])[:limit]) for i in share]
            batch = pair_batch(pairs, model.config.start_id, world)
            nats += model(batch.inputs, batch.targets, batch.sources)[0].sum().item()
            count += batch.weight
    outputs = [completion for _, completion in sorted(world.gather(written))]
    score, tokenize = bleu([completion.text for completion in outputs], targets, cfg.bleu_tokenize)
    nats, count = world.sum([nats, count])
    return {"bleu": score, "bleu_tokenize": tokenize, "loss": nats / count, "sources": len(outputs)}, outputs
