# Full fine-tuning of Qwen2.5-7B on four V100s of 32 GB, set up by ZY_* environment variables:
#   torchrun --nproc_per_node 4 sft.py config/qwen2_5_7b.py
# To save on SIGTERM it needs more than torchrun's 30 seconds: add --shutdown-timeout=1800 before sft.py.
import os
from pathlib import Path

from common.console import UserError
from common.recipes import deepspeed


def _env(name, default, kind=str):
    try:
        return kind(os.environ.get(name) or default)
    except ValueError:
        raise UserError(f"{name} must be a number of type {kind.__name__}, not {os.environ[name]!r}") from None


_root = Path(_env("ZY_TRAIN_DATA", "/data/guanghu"))
init_from = _env("ZY_MODEL_DIR", _root / "models/Qwen2.5-7B", os.path.abspath)
data = _env("ZY_DATA_PATH", _root / "processed/sft.jsonl")
out_dir = _env("ZY_OUTPUT_DIR", _root / "checkpoints/qwen2_5_7b_sft")
final_folder = True
val_fraction = 0

epochs = _env("ZY_NUM_EPOCHS", 3, float)
seq_len = _env("ZY_MAX_SEQ_LEN", 2048, int)
micro_batch_size = _env("ZY_PER_DEVICE_BSZ", 1, int)
grad_accum = _env("ZY_GRAD_ACCUM", 16, int)
seed = _env("ZY_SEED", 42, int)

optimizer = "adamw"
lr = _env("ZY_LR", 2e-5, float)
betas = [0.9, 0.999]
weight_decay = 0
schedule = "cosine"
min_lr_ratio = 0
warmup_ratio = 0.03

activation_checkpointing = True
zero_stage, offload, dtype, grad_clip = 3, True, "float16", 1.0
if _deepspeed_file := _env("ZY_DS_CONFIG", ""):
    zero_stage, offload, dtype, grad_clip = deepspeed.read(_deepspeed_file, zero_stage, offload, dtype, grad_clip)

save_every = _env("ZY_SAVE_STEPS", 200, int)
keep_last = 3
log_every = _env("ZY_LOGGING_STEPS", 5, int)
tensorboard = True
_report_every = _env("ZY_REPORT_EVERY_STEPS", 5, int)


def report(row):
    step, total = row["step"], row["total_steps"]
    if step == total or (_report_every > 0 and step % _report_every == 0):
        print(
            f"ZY_PROGRESS step={step} total={total} epoch={int(row['epoch'])} total_epochs={row['total_epochs']:g} "
            f"loss={row['loss']:.4f} lr={row['lr']:.3g} thr={step / row['seconds']:.4f}",
            flush=True,
        )


def extra_meta(cfg):
    processes = int(os.environ.get("WORLD_SIZE", 1))
    return {
        "model": cfg.init_from,
        "data": cfg.data,
        "max_seq_len": cfg.seq_len,
        "num_train_epochs": cfg.epochs,
        "per_device_batch": cfg.micro_batch_size,
        "grad_accum": cfg.grad_accum or -(-cfg.batch_size // (processes * (cfg.micro_batch_size or cfg.batch_size))),
        "effective_batch": cfg.batch_size,
        "lr": cfg.lr,
        "fp16": cfg.dtype == "float16",
        "deepspeed_config": _deepspeed_file or None,
    }
