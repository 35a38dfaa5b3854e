# One dial: give the text and the time, and the rest is chosen for this device, and printed.
#   python pretrain.py config/auto.py --data=books/ --max_minutes=5
# A setting that you give yourself stays as it is. Without --data the text is Python's standard library.

import math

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


def _shape(dim, size, wide_script, given):
    """Chinese needs thousands of tokens for its characters alone, but a short text cannot teach many."""
    vocab_size = min(32768, max(256 * round(dim / 6), 4096 * wide_script))
    shape = {
        "vocab_size": min(vocab_size, 256 * max(2, round(size / 20_000))),
        "dim": dim,
        "n_layer": max(2, round(0.4 * dim**0.5 - 1.5)),
        "n_head": max(2, dim // 64),
        "hidden_dim": 2 * dim if dim < 256 else 64 * math.ceil(dim / 24),
        "seq_len": min(2048, 2 ** round(math.log2(max(128, 1.25 * dim)))),
    }
    return {name: given.get(name) or value for name, value in shape.items()}


def _weights(shape):
    return shape["dim"] * (shape["n_layer"] * (4 * shape["dim"] + 3 * shape["hidden_dim"]) + shape["vocab_size"])


def choose(flops, size, bytes_per_character, given):
    """From the budget at the matmul peak, the bytes of the text and of one character, and the user's settings."""
    text_tokens = size / 3.2

    def affordable(shape):  # tokens: a step reaches about 65% of the peak, at 6 FLOPs for each weight
        return 0.65 * flops / (6 * _weights(shape))

    shapes = [_shape(given.get("dim", dim), size, bytes_per_character > 2, given) for dim in _WIDTHS]
    fitting = [x for x in shapes if _weights(x) <= min(affordable(x) / _TOKENS_PER_WEIGHT, text_tokens)]
    shape = fitting[-1] if fitting else shapes[0]
    tokens = min(affordable(shape), _MAX_EPOCHS * text_tokens)
    batch_size = given.get("batch_size") or max(2, round(max(1.4 * tokens**0.5, tokens / 20_000) / shape["seq_len"]))
    epoch = text_tokens / batch_size / shape["seq_len"]  # steps
    max_steps = math.ceil(_MAX_EPOCHS * epoch) if tokens < affordable(shape) else None
    return shape | {
        "short_fraction": 0 if shape["seq_len"] % 4 else 0.3,
        "rope_theta": 4.0 * shape["seq_len"],
        "batch_size": batch_size,
        "schedule": "wsd",
        "warmup_steps": max(5, round(tokens**0.5 / 400)),
        # At Muon's default rate, the weights then forget a step within an epoch, and so learn no text by heart.
        "weight_decay": round(min(2, max(0.01, 3 * shape["dim"] ** 0.5 / epoch)), 3),
        "max_steps": max_steps,
        "eval_every": min(500, math.ceil(max_steps / 8)) if max_steps else 500,
        "log_every": min(50, math.ceil(max_steps / 24)) if max_steps else 50,
    }
