"""Starting a new model's embedding and head from the training text's bigram statistics.

The blocks of a new model are the identity, so these two matrices alone make it a bigram model before the first step.
Shapes: V tokens, D `dim`.
"""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import sharding
from common.parallel import World
from model import rope_frequencies

SAMPLE_TOKENS = 8_000_000  # of the training text, evenly spread
_SMOOTHING = 300  # each token's successors are mixed with this many draws from the unigram distribution
_NOISE = 0.15  # the weight of the random embedding, which tells apart tokens that have the same successors
_CONSTANT = 0.3  # the first channel's share of an embedding's length. Through it the head gives the unigram's logits
_RIDGE = 0.003  # keeps the head's fit solvable where the vocabulary is smaller than the width


def start_from_counts(model: Any, corpus: Any, cfg: Any, world: World) -> Tensor | None:
    """Give a new model its bigram start, if it is to have one. Returns the frequencies that a sampled softmax needs."""
    if not (cfg.bigram_init or cfg.sampled_softmax):
        return None
    if not hasattr(corpus, "sample"):
        cfg.pass_over(["bigram_init", "sampled_softmax"], "that is for running text, and the data are rows of ids")
        return None
    sample = corpus.sample(SAMPLE_TOKENS)
    if cfg.init_from:
        cfg.pass_over(["bigram_init"], "the model is trained already")
    elif model.embedding.weight is model.head.weight or model.embedding.weight.shape != model.head.weight.shape:
        cfg.pass_over(["bigram_init"], "it needs an untied embedding and head of the same shape")
    elif cfg.bigram_init:
        initialise(model, sample, world)
    if cfg.teacher:
        cfg.pass_over(["sampled_softmax"], "the teacher's loss needs all logits")
    return None if cfg.teacher else frequencies(sample, model.config.vocab_size)


def frequencies(sample: list[np.ndarray], vocab_size: int) -> Tensor:
    """The unigram distribution (V), in which no token is impossible."""
    counts = np.bincount(np.concatenate(sample), minlength=vocab_size) + 0.5
    return torch.from_numpy(counts / counts.sum()).float()


@torch.no_grad()
def initialise(model: Any, sample: list[np.ndarray], world: World) -> None:
    embedding, head = model.embedding.weight, model.head.weight
    random = sharding.whole(embedding).cpu()
    fitted = world.broadcast(_fit(sample, random) if world.is_main else None)
    for weight, values in zip((embedding, head), fitted, strict=True):
        sharding.assign(weight, values)
    _attend_to_last_tokens(model)


def _attend_to_last_tokens(model: Any) -> None:
    """Head h of the first block starts by looking h + 1 tokens back, which it would otherwise have to learn first.

    All embeddings have the same first channel. Through it, every key gets one vector, and every query that vector
    turned backwards by as much as RoPE turns it over the distance.
    """
    layers = dict(model.blocks()[0].named_modules())
    query, key = layers.get("self_attn.q_proj"), layers.get("self_attn.k_proj")
    turns = rope_frequencies(model.config, torch.device("cpu"))  # (head_dim / 2)
    if not (query and key) or query.out_features % (2 * len(turns)) or key.out_features % (2 * len(turns)):
        return  # an edit has changed what attention is
    for layer, back in ((query, 1), (key, 0)):
        distances = back * torch.arange(1, 1 + layer.out_features // (2 * len(turns)))
        angles = -distances[:, None] * turns  # (heads, head_dim / 2)
        vectors = torch.stack([angles.cos(), angles.sin()], dim=1) * (turns > 0.1)  # slow channels stay for content
        weight = sharding.whole(layer.weight).cpu()
        weight[:, 0] = vectors.flatten()
        sharding.assign(layer.weight, weight)


def _fit(sample: list[np.ndarray], random: Tensor) -> tuple[Tensor, Tensor]:
    """The embedding is a low-rank factor of the bigram table, and the head the least-squares fit of its logits."""
    vocab_size, dim = random.shape
    unigram = frequencies(sample, vocab_size)[:, None]  # (V, 1)
    table, transposed = _table(sample, unigram[:, 0])

    # Subspace iteration (Halko et al. 2011), with rows and columns weighted by their tokens' frequencies.
    root = unigram.sqrt()
    basis = random[:, 1:]
    for _ in range(2):
        basis = transposed @ (unigram * (table @ (root * basis)))
        basis = torch.linalg.qr(root * basis).Q
    basis = F.pad(basis, (0, dim - 1 - basis.size(1)))  # a few characters span less than the width
    factor = table @ (root * basis)  # (V, D - 1)
    factor = factor - (unigram * factor).sum(dim=0)

    # Halfway to whitening, so that a few strong directions do not drown the others.
    values, vectors = torch.linalg.eigh(factor.T @ (unigram * factor))
    scales = values.clamp(min=1e-6 * values[-1]) ** -0.25
    factor = factor @ (vectors * scales) @ vectors.T
    factor = F.normalize(F.normalize(factor) + _NOISE * F.normalize(random[:, 1:]))
    embedding = F.normalize(F.pad(factor, (1, 0), value=_CONSTANT)) * dim**0.5  # the final norm leaves it as it is

    weighted = unigram * embedding
    gram = embedding.T @ weighted + _RIDGE * torch.eye(dim)
    head = torch.linalg.solve(gram, (transposed @ weighted).T).T
    head[:, :1] += (unigram.log() - unigram.log().mean()) / embedding[0, 0]
    return embedding, head - head.mean(dim=0)


def _table(sample: list[np.ndarray], unigram: Tensor) -> tuple[Tensor, Tensor]:
    """log P(next | this) / P(next), and its transpose.

    A constant is added to each row, which a softmax ignores. Unseen pairs are then zero, so the table is sparse.
    """
    size = len(unigram)
    codes = np.concatenate([ids[:-1] * size + ids[1:] for ids in sample])
    pairs, counts = map(torch.from_numpy, np.unique(codes, return_counts=True))
    places = torch.stack([pairs // size, pairs % size])
    values = torch.log1p(counts / (_SMOOTHING * unigram[places[1]]))
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls its compressed format a beta
        table = torch.sparse_coo_tensor(places, values, (size, size), is_coalesced=True)
        return table.to_sparse_csr(), table.t().to_sparse_csr()
