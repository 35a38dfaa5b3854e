"""How long a run lasts, and the learning rate along the way."""

import math

from common.settings import ScheduleSettings


def warmup_steps(total_steps: int, cfg: ScheduleSettings) -> int:
    if cfg.warmup_ratio is not None:
        return math.ceil(cfg.warmup_ratio * total_steps)
    return min(cfg.warmup_steps or 0, total_steps)


def lr_factor(step: int, total_steps: int, cfg: ScheduleSettings) -> float:
    """The fraction of the peak learning rate for a step, which counts from 1. It is never zero."""
    warmup = warmup_steps(total_steps, cfg)
    if step <= warmup and cfg.schedule == "one_cycle":  # Smith and Topin 2018, from a 25th of the peak
        return 1 - 24 / 25 * (1 + math.cos(math.pi * step / warmup)) / 2
    if step <= warmup:
        return step / warmup
    done, span = step - 1.0 - warmup, float(total_steps - warmup)
    if cfg.schedule in ("cosine", "one_cycle"):
        if cfg.restart_period:  # SGDR (Loshchilov and Hutter 2017)
            span = cfg.restart_period
            while done >= span and cfg.restart_multiplier > 1:
                done, span = done - span, span * cfg.restart_multiplier
        height = (1 + math.cos(math.pi * (done % span) / span)) / 2
    elif cfg.schedule == "wsd":
        height = min(1.0, (span - done) / max(1.0, min(span, cfg.decay_fraction * total_steps)))
    else:
        height = 1.0
    return cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * height
