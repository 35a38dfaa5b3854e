# One dial: give the text and the time, and the rest is chosen for this device, and printed.
#   python pretrain.py config/auto.py --data=books/ --max_minutes=5
# A setting that you give yourself stays as it is. Without --data the text is Python's standard library.

import math

from common.memory import ENOUGH_TOKENS
from common.stdlib import source_files

data = source_files()
out_dir = "out/auto"
max_minutes = 2

val_tokens = 100_000
save_every = 0
save_minutes = 1

_WIDTHS = (48, 64, 80, 96, 112, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_TOKENS_PER_WEIGHT = 3
_MAX_EPOCHS = 12
_MAX_SAMPLED_WIDTH = 512  # beyond it, the head is a small part of a step, and a batch has most tokens as its targets
_SAMPLED_COST = 0.3  # of the head, over a run with a sampled softmax


def _shape(dim, size, wide_script, given):
    """Chinese needs thousands of tokens for its characters alone, but a short text cannot teach many."""
    vocab_size = min(32768, 64 * dim, 256 * max(8, round(size / 128_000)))
    vocab_size = max(vocab_size, 4096 * wide_script)
    shape = {
        "vocab_size": min(vocab_size, 256 * max(2, round(size / 20_000))),
        "dim": dim,
        "n_layer": max(2, round(0.4 * dim**0.5 - 2.1)),
        "n_head": max(2, dim // 64),
        "hidden_dim": 2 * dim if dim < 256 else 64 * math.ceil(dim / 24),
        "seq_len": min(2048, 2 ** round(math.log2(max(128, 1.25 * dim)))),
    }
    return {name: given.get(name) or value for name, value in shape.items()}


def _is_sampled(shape):
    return shape["dim"] <= _MAX_SAMPLED_WIDTH and shape["vocab_size"] >= 2048


def _weights(shape):
    """Those that a token is multiplied by."""
    blocks = shape["n_layer"] * (4 * shape["dim"] + 3 * shape["hidden_dim"])
    head = shape["vocab_size"] * (_SAMPLED_COST if _is_sampled(shape) else 1)
    return shape["dim"] * (blocks + head)


def _batch_size(tokens, seq_len):
    """On a CPU, a batch just over one micro-batch would be cut into two slow halves."""
    per_step, micro_batch = max(1.4 * tokens**0.5, tokens / 20_000), ENOUGH_TOKENS["cpu"]
    if per_step > micro_batch:
        per_step = micro_batch * round(per_step / micro_batch)
    return max(2, round(per_step / seq_len))


def _short_fraction(seq_len):
    """A quarter of a long window still teaches much, so more of the run can use it."""
    if seq_len % 4:
        return 0
    return 0.8 if seq_len >= 256 else 0.5


def _head_start(shape, given):
    """docs/pretraining.md explains these under "Faster pretraining"."""
    if not _is_sampled(shape):
        return {}
    settings = {"sampled_softmax": 0.95, "bigram_init": True}
    if given.get("optimizer", "muon") == "muon" and given.get("bigram_init", True):
        settings |= {"embedding_lr_ratio": 1.0, "adamw_lr_ratio": 0.12, "adamw_betas": [0.5, 0.999]}
    return settings


def choose(flops, size, bytes_per_character, given):
    """From the FLOPs that steps reach in the time, the bytes of the text and of a character, and given settings."""
    text_tokens = size / 3.2

    def affordable(shape):  # tokens, at 6 FLOPs for each weight
        return flops / (6 * _weights(shape))

    shapes = [_shape(given.get("dim", dim), size, bytes_per_character > 2, given) for dim in _WIDTHS]
    fitting = [x for x in shapes if _weights(x) <= min(affordable(x) / _TOKENS_PER_WEIGHT, text_tokens)]
    shape = fitting[-1] if fitting else shapes[0]
    tokens = min(affordable(shape), _MAX_EPOCHS * text_tokens)
    batch_size = given.get("batch_size") or _batch_size(tokens, shape["seq_len"])
    epoch = text_tokens / batch_size / shape["seq_len"]  # steps
    max_steps = math.ceil(_MAX_EPOCHS * epoch) if tokens < affordable(shape) else None
    training = {
        "tokenizer_chars": min(16_000_000, max(4_000_000, 500 * shape["vocab_size"])),
        "short_fraction": _short_fraction(shape["seq_len"]),
        "rope_theta": 4.0 * shape["seq_len"],
        "batch_size": batch_size,
        "schedule": "wsd",
        "decay_fraction": 0.8,
        "min_lr_ratio": 0.02,
        "warmup_steps": max(5, round(tokens**0.5 / 400)),
        # At Muon's default rate, the weights then forget a step within an epoch, and so learn no text by heart.
        "weight_decay": round(min(2, max(0.01, 3 * shape["dim"] ** 0.5 / epoch)), 3),
        "max_steps": max_steps,
        "eval_every": min(500, math.ceil(max_steps / 8)) if max_steps else 500,
        "log_every": min(50, math.ceil(max_steps / 24)) if max_steps else 50,
    }
    return shape | training | _head_start(shape, given)
