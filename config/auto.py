# One dial: give the text and the time, and the rest is chosen for this device, and printed.
#   python pretrain.py config/auto.py --data=books/ --max_minutes=5
# A setting that you give yourself stays as it is. Without --data the text is Python's standard library.

import math

from common.memory import ENOUGH_TOKENS
from common.stdlib import source_files

data = source_files()
out_dir = "out/auto"
max_minutes = 2

save_every = 0
save_minutes = 1

_WIDTHS = (48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_TOKENS_PER_WEIGHT = 3
_MAX_EPOCHS = 12
_MAX_SAMPLED_WIDTH = 512  # beyond it, the head is a small part of a step, and a batch has most tokens as its targets


def _vocab_size(size, wide_script):
    """As many tokens as the text can teach: a sampled softmax makes them cheap, and the bigram start fills them in."""
    vocab_size = min(32768, 256 * max(8, round(size / 128_000)))
    vocab_size = max(vocab_size, 4096 * wide_script)  # Chinese needs thousands for its characters alone
    return min(vocab_size, 256 * max(2, round(size / 20_000)))


def _shape(dim, vocab_size, given):
    shape = {
        "vocab_size": vocab_size,
        "dim": dim,
        "n_layer": max(2, round(0.4 * dim**0.5 - 2.1)),
        "n_head": dim // 32 if dim in (96, 128) else max(2, dim // 64),  # bigram_init gives each a token to look at
        "hidden_dim": 2 * dim if dim < 256 else 64 * math.ceil(dim / 24),
        "seq_len": min(2048, 2 ** round(math.log2(max(128, 1.25 * dim)))),
    }
    return {name: given.get(name) or value for name, value in shape.items()}


def _is_sampled(shape):
    return shape["dim"] <= _MAX_SAMPLED_WIDTH and shape["vocab_size"] >= 2048


def _weights(shape):
    """Those that a token is multiplied by. A wider model has larger batches, and so more candidates."""
    blocks = shape["n_layer"] * (4 * shape["dim"] + 3 * shape["hidden_dim"])
    candidates = min(0.3 * shape["vocab_size"], 16 * shape["dim"])
    return shape["dim"] * (blocks + (candidates if _is_sampled(shape) else shape["vocab_size"]))


def _batch_size(tokens, shape):
    """Every step updates each token's rows, so a large vocabulary wants few steps."""
    per_step = max(1.4 * tokens**0.5, tokens / 20_000, shape["vocab_size"] / 16)
    micro_batch = ENOUGH_TOKENS["cpu"]
    if per_step > micro_batch:  # on a CPU, a batch just over one micro-batch would be cut into two slow halves
        per_step = micro_batch * round(per_step / micro_batch)
    return max(2, round(per_step / shape["seq_len"]))


def _short_fraction(seq_len):
    """A quarter of a long window still teaches much, so more of the run can use it."""
    if seq_len % 4:
        return 0
    return 0.8 if seq_len >= 256 else 0.5


def _head_start(shape, given):
    """docs/pretraining.md explains these under "Faster pretraining"."""
    if not _is_sampled(shape):
        return {}
    settings = {"sampled_softmax": 0.95 if shape["vocab_size"] <= 8192 else 1.0, "bigram_init": True}
    if given.get("optimizer", "muon") == "muon" and given.get("bigram_init", True):
        settings |= {"embedding_lr_ratio": 1.0, "adamw_lr_ratio": 0.2, "adamw_betas": [0.5, 0.999]}
    return settings


def choose(flops, size, bytes_per_character, given):
    """From the FLOPs that steps reach in the time, the bytes of the text and of a character, and given settings."""
    vocab_size = _vocab_size(size, bytes_per_character > 2)
    text_tokens = size / max(3.2, 0.28 * math.log2(vocab_size))

    def affordable(shape):  # tokens, at 6 FLOPs for each weight
        return flops / (6 * _weights(shape))

    shapes = [_shape(given.get("dim", dim), vocab_size, given) for dim in _WIDTHS]
    fitting = [x for x in shapes if _weights(x) <= min(affordable(x) / _TOKENS_PER_WEIGHT, text_tokens)]
    shape = fitting[-1] if fitting else shapes[0]
    tokens = min(affordable(shape), _MAX_EPOCHS * text_tokens)
    batch_size = given.get("batch_size") or _batch_size(tokens, shape)
    epoch = text_tokens / batch_size / shape["seq_len"]  # steps
    max_steps = math.ceil(_MAX_EPOCHS * epoch) if tokens < affordable(shape) else None
    training = {
        "tokenizer_chars": min(16_000_000, max(4_000_000, 60_000 * shape["dim"])),
        # Validation needs all logits, and should take about a fiftieth of the time.
        "val_tokens": min(100_000, max(10_000, int(round(flops / 50 / shape["vocab_size"] / shape["dim"], -3)))),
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
        "eval_every": min(500, math.ceil(max_steps / 8)) if max_steps else 1000,
        "log_every": min(50, math.ceil(max_steps / 24)) if max_steps else 50,
    }
    return shape | training | _head_start(shape, given)
