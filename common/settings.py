"""The settings that several scripts share. They are frozen, read no file and ask nothing of the machine.

The comment after or above a field is its help text. A settings class may also have these constants:
  ONE_OF = [("a", "b")]           setting one of a group clears the others
  RESETS = {"a": "b"}             setting a undoes the b of an earlier config file
  LIMITS = {"a": (low, high)}     bounds in place of those in the table below
  MAIN = ["a", "b"]               the settings with which --help begins
  TAKES_RECIPES = True            a config file may also hold settings of other scripts, which are passed over
"""

import codecs
import copy
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from common.console import UserError, notice

_COUNTS = [
    *("batch_size", "micro_batch_size", "micro_batch_tokens", "grad_accum", "rollout_batch_size", "group_size"),
    *("dim", "n_layer", "n_head", "tokenizer_chars", "data_tokens", "world_size", "limit", "patience"),
    *("restart_period", "restart_multiplier", "updates_per_rollout", "ppo_epochs", "minibatches"),
]
_FRACTIONS = [
    *("warmup_ratio", "min_lr_ratio", "decay_fraction", "sampled_softmax", "batch_ramp", "label_smoothing"),
    *("top_p", "kd_coef", "clip_low", "gamma", "gae_lambda"),
]
# Inclusive bounds, by the name of a setting. Any other number must not be negative.
LIMITS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(_COUNTS, (1, math.inf)),
    **dict.fromkeys(_FRACTIONS, (0, 1)),
    "seq_len": (2, math.inf),
    "seed": (0, 2**63 - 1),
    "threads": (1, 4096),
    "zero_stage": (0, 3),
    "local_rank": (-1, math.inf),
    "device_memory": (0.001, math.inf),
    "val_fraction": (0, 0.9),
    "short_fraction": (0, 0.95),
    "dropout": (0, 0.99),
    "betas": (0, 0.999999),
    "adamw_betas": (0, 0.999999),
    "kd_temperature": (0.01, 100),
    "repetition_penalty": (0.01, 100),
    "num_beams": (1, 256),
    "length_penalty": (-10, 10),
    "reward_weights": (-math.inf, math.inf),
    "max_turns": (1, 1000),
    "image_tokens": (1, 4096),
}
# The largest sizes, by the name of a setting or of a field in a model's config. Each is far above any real run.
LARGEST = {
    "batch_size": 2**20,
    "micro_batch_size": 2**20,
    "grad_accum": 2**20,
    "rollout_batch_size": 2**20,
    "num_samples": 2**20,
    "group_size": 2**16,
    "seq_len": 2**24,
    "vocab_size": 2**22,
    "dim": 2**16,
    "head_dim": 2**12,
    "hidden_dim": 2**20,
    "n_layer": 2**10,
    "n_decoder_layer": 2**10,
    "n_head": 2**10,
    "n_kv_head": 2**10,
    "n_experts": 2**12,
    "n_shared_experts": 2**12,
    "n_buckets": 2**16,
    "lora_rank": 2**14,
}
ALL_EXPERTS = 2**16  # over all layers. Each is a module, and merely listing millions of them takes minutes


def default_of(field: Field) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def check_size(name: str, value: object, label: str) -> None:
    """Refuse a size past its limit. `label` says where the user wrote it."""
    if name in LARGEST and isinstance(value, int) and value > LARGEST[name]:
        raise UserError(f"{label} must be at most {LARGEST[name]:,}, not {value:,}")


@dataclass
class BaseSettings:
    config_files: list[Path] = field(default_factory=list, init=False, repr=False)
    given: set[str] = field(default_factory=set, init=False, repr=False)  # not left to their defaults
    flags: set[str] = field(default_factory=set, init=False, repr=False)  # given on the command line

    def __post_init__(self) -> None:
        """Cross-check values, and `derive` others. It runs after all overrides; call `super()` first."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # `frozen=True` would not let a script inherit from model.py's Architecture
            raise FrozenInstanceError(f"settings do not change. Use a variable, or cfg.updated({name}=...) for a copy")
        super().__setattr__(name, value)

    def derive(self, **values: Any) -> None:
        """Only for `__post_init__`: set values that follow from the others."""
        vars(self).update(values)

    def updated(self, **changes: Any) -> Self:
        """A copy with these values, which do not count as given by the user."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def pass_over(self, names: Iterable[str], reason: str) -> None:
        """These settings cannot be honoured. A recipe's are not used, and one that the user has typed is refused."""
        for name in filter(self.values().get, names):
            if name in self.flags:
                raise UserError(f"--{name}={getattr(self, name)} cannot be honoured, because {reason}. Leave it out")
            notice(f"{name}={getattr(self, name)} is not used, because {reason}")

    def values(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self) if one.init}


@dataclass
class FileSettings(BaseSettings):
    encoding: str = "utf-8"  # the encoding of the data's text files, such as utf-16, cp1252 or gbk
    # keep train, validation and test files apart; None: on, but a resumed run keeps its choice
    use_splits: bool | None = None
    quotes: bool | None = None  # whether a table's cells are quoted as in CSV; None: whichever reading fits the file

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding)  # unlike a lookup, this refuses codecs such as base64
        except (LookupError, ValueError):
            raise UserError(f"encoding={self.encoding} is unknown. Give one such as utf-16, cp1252 or gbk") from None
        self.derive(encoding=codecs.lookup(self.encoding).name.removesuffix("-sig"))

    @property
    def is_former(self) -> bool:
        """Whether an earlier release began this run, which then reads and splits its data as that release did.

        0.1 reads all files as one set. In both, rows of val_data that are in data too are trained on.
        """
        return self.use_splits in ("0.1", "0.2")

    def split(self, name: Any) -> Any:
        """The split to ask a reader for. None reads all files."""
        return None if self.use_splits in (False, "0.1") else name


@dataclass
class CacheSettings(BaseSettings):
    cache_dir: str | None = None  # where prepared data is cached; None: $FLATLM_CACHE, or else ~/.cache/flatlm


@dataclass
class TokenizerSettings(BaseSettings):
    tokenizer: Literal["none"] | str | None = None  # bpe (default), char, none, a tiktoken name, a folder or a hub id
    vocab_size: int = 4096  # upper bound on a trained BPE's vocabulary; with tokenizer=none, the number of ids
    tokenizer_chars: int = 16_000_000  # train a BPE on this many characters, sampled across the training text


@dataclass
class TextSettings(TokenizerSettings, FileSettings):
    data: str | list[str] | None = None  # a file, folder or glob, or a list of them
    val_data: str | list[str] | None = None  # validation text, in place of val_fraction
    val_fraction: float = 0.01  # the fraction of the text to hold out for validation
    text_field: str = "text"  # the field or column that holds the text in a table
    data_tokens: int | None = None  # train on at most this many tokens of raw text, and stream no more from the hub

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise UserError("no data: give --data=FILE, a folder or a glob, or a recipe such as config/small.py")


@dataclass
class SourceSettings(CacheSettings, TextSettings):
    data_weights: list[float] | None = None  # mix the entries of data in these proportions, and validate on each


@dataclass
class DeviceSettings(BaseSettings):
    device: str = "auto"  # cuda, cuda:N, mps or cpu; auto: the first of these that works
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # matmul precision; auto: by the hardware
    threads: int | None = None  # CPU threads of each process; None: the cores divided among the processes
    check_model: bool = True  # at start-up, look for slips in an edited model, and try packing and the KV cache
    allow_changed_code: bool = False  # resume, score or sample even if the code computes otherwise than it did


@dataclass
class ScaleSettings(DeviceSettings):
    zero_stage: int = 0  # shard across processes: 1 the optimizer state, 2 also gradients, 3 also weights
    # keep in CPU memory what zero_stage shards, or with quantize the embedding and saved activations
    offload: bool = False
    cuda_graphs: bool = False  # replay compiled training steps as CUDA graphs; never run on a real GPU
    dry_run: bool = False  # print sizes, steps, schedule and memory, without training or allocating the model
    device_memory: float | None = None  # plan for this many GB instead of the device's own memory
    world_size: int | None = None  # with dry_run: the number of processes to plan for
    rates_file: str | None = None  # with dry_run: write each step's learning rate to this JSONL file
    local_rank: int = -1  # set by launchers; LOCAL_RANK in the environment takes precedence

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload and not (self.zero_stage or getattr(self, "quantize", None)):
            raise UserError("offload moves a process's shards to the CPU: set --zero_stage=3 (or 1 or 2) too")
        if self.world_size and not self.dry_run:
            raise UserError("world_size is for --dry_run. To train, use torchrun --nproc_per_node")


@dataclass
class SamplingSettings(BaseSettings):
    max_new_tokens: int = 200  # the most tokens to generate; a stop token ends the text sooner
    temperature: float = 0.8  # sampling temperature; 0: greedy decoding
    top_k: int | None = 50  # sample among this many likeliest tokens; 0 or None: all
    top_p: float = 1.0  # sample among the likeliest tokens that together have this probability
    repetition_penalty: float = 1.0  # values above 1 make tokens that already occur in the text less likely


ScheduleName = Literal["cosine", "wsd", "constant", "one_cycle"]


@dataclass
class ScheduleSettings(BaseSettings):
    max_steps: int | None = 1000  # train for this many steps; this, epochs and max_minutes replace each other
    epochs: float | None = None  # train for this many passes over the data
    max_minutes: float | None = None  # train for this many minutes
    min_steps: int = 0  # train at least this many steps on a small data set; --epochs cancels a recipe's min_steps
    schedule: ScheduleName = "cosine"  # learning-rate schedule; wsd is constant and then decays linearly
    warmup_steps: int | None = 20  # steps over which the learning rate rises to its peak
    warmup_ratio: float | None = None  # warm-up as a fraction of the run, instead of warmup_steps
    min_lr_ratio: float = 0.05  # the final learning rate, as a fraction of lr
    decay_fraction: float = 0.65  # for wsd: the fraction of the run in which the learning rate decays
    restart_period: int | None = None  # for cosine: steps until the first warm restart; None: no restarts
    restart_multiplier: float = 1.0  # for cosine: each period is this many times as long as the one before

    ONE_OF = [("max_steps", "epochs", "max_minutes"), ("warmup_steps", "warmup_ratio")]
    RESETS = {"epochs": "min_steps"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.max_steps or self.epochs or self.max_minutes):
            raise UserError("the run needs a length: set max_steps, epochs or max_minutes above 0")
        if self.restart_period and self.schedule != "cosine":
            raise UserError(f"restart_period needs --schedule=cosine, not {self.schedule}")


@dataclass
class OptimizerSettings(BaseSettings):
    optimizer: str = "muon"  # adamw, lion, adafactor, or muon: Muon for the blocks' matrices and AdamW for the rest
    lr: float | None = None  # peak learning rate; None: chosen from the optimizer, the width and init_from
    betas: list[float] | None = None  # decay rates of the first and second moments; None: the optimizer's default
    weight_decay: float | None = None  # applies to matrices only; None: the optimizer's default
    adamw_lr_ratio: float = 0.25  # with muon: the head, norms, biases and routers learn at this multiple of lr
    adamw_betas: list[float] = field(default_factory=lambda: [0.7, 0.97])  # with muon: the betas of the AdamW part
    # an untied embedding learns at this multiple of lr; None: the optimizer's default
    embedding_lr_ratio: float | None = None
    projector_lr: float = 1e-3  # peak learning rate of a vision model's projector
    grad_clip: float = 1.0  # clip the gradient norm to this value; 0: no clipping

    LR_SHARE = 1.0  # of the default rate, for stages that must move gently

    def __post_init__(self) -> None:
        super().__post_init__()
        self.derive(optimizer=self.optimizer.lower())
        for name in ("betas", "adamw_betas"):
            if (betas := getattr(self, name)) is not None and len(betas) != 2:
                raise UserError(f"{name} needs two numbers, as in --{name}=0.9,0.95, not {betas}")


@dataclass
class QuantizeSettings(BaseSettings):
    quantize: Literal["nf4"] | None = None  # store the frozen base model in 4 bits; training needs lora_rank


PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass
class LoraSettings(QuantizeSettings):
    lora_rank: int = 0  # train LoRA adapters of this rank on a frozen model; 0: train all weights
    lora_alpha: float | None = None  # an adapter is scaled by lora_alpha / lora_rank; None: twice the rank
    # the layers that get adapters; the default list stands for every linear layer in the blocks
    lora_targets: list[str] = field(default_factory=PROJECTIONS.copy)
    merge: bool | Literal["float32"] = True  # save the final model with the adapter merged in; False: adapter only
    freeze: list[str] = field(default_factory=list)  # freeze parameters whose names contain these patterns

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lora_targets", "freeze"):
            self.derive(**{name: ",".join(getattr(self, name)).replace(",", " ").split()})
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets != PROJECTIONS):
            raise UserError("lora_alpha and lora_targets do nothing without lora_rank: add --lora_rank=16")

    @property
    def alpha(self) -> float:
        return 2.0 * self.lora_rank if self.lora_alpha is None else self.lora_alpha


@dataclass
class ObjectiveSettings(BaseSettings):
    teacher: str | Callable[[Any], Any] | None = None  # distill from this folder, hub id or function
    kd_coef: float = 0.5  # with a teacher: the weight of the distillation loss; cross-entropy gets the rest
    kd_temperature: float = 1.0  # with a teacher: the temperature of both distributions
    token_weights: dict[str, float] = field(default_factory=dict)  # loss weights, as in {"</think>": 5}


@dataclass
class RunSettings(SamplingSettings, ScaleSettings, LoraSettings, ScheduleSettings, OptimizerSettings):
    out_dir: str = "out/run"  # the run folder; running the same command again resumes the run in it
    overwrite: bool = False  # discard the run in out_dir and start afresh
    init_from: str | None = None  # start from this model folder, adapter or hub id, with its tokenizer
    branch_from: str | None = None  # continue another run's checkpoint in a new out_dir
    seed: int = 0  # random seed for the initial weights, the data order and dropout
    batch_size: int = 32  # examples (in GRPO and PPO, prompts) in one step, over all processes
    micro_batch_size: int | None = None  # examples in one forward pass of one process; None: as many as fit
    grad_accum: int | None = None  # gradient accumulation steps of each process, instead of batch_size
    aux_loss_coef: float = 0.01  # weight of the experts' load-balancing loss
    compile: bool | Literal["auto"] = "auto"  # use torch.compile; auto: for long pretraining on a CUDA GPU
    activation_checkpointing: bool = False  # recompute each block in the backward pass: less memory, a third slower
    log_every: int = 10  # steps between lines of metrics; 0: only the last step
    eval_every: int = 250  # steps between validations and samples; 0: only the last step
    patience: int | None = None  # stop, and save, after this many validations without a new best
    save_every: int = 250  # steps between checkpoints; 0: only the last step
    save_minutes: float = 10.0  # also save whenever this long has passed since the last checkpoint; 0: never
    keep_last: int = 2  # checkpoints to keep; 0: all
    keep_steps: list[int] = field(default_factory=list)  # save a checkpoint at these steps, and never remove it
    check_disk: bool = True  # refuse to start without room for the checkpoints and the model
    final_folder: bool = False  # put the finished model in out_dir/final, not in out_dir itself
    tensorboard: bool = False  # also log to out_dir/tensorboard
    peak_tflops: float | None = None  # one device's peak TFLOP/s, for logging MFU; None: looked up for known GPUs
    sample_prompts: list[str] = field(default_factory=list)  # prompts to complete at every validation
    report: Callable[[dict[str, float]], None] | None = None  # in a config: called with each step's metrics
    extra_meta: Callable[[Any], dict[str, Any]] | None = None  # in a config: adds entries to training-meta.json

    ONE_OF = [("batch_size", "grad_accum")]
    # What may differ when a run continues. Data and base model are compared by content, not by name.
    FREE = {
        *ScaleSettings().values(),
        *SamplingSettings().values(),
        *("micro_batch_size", "micro_batch_tokens", "grad_accum", "packing", "share_starts"),
        *("compile", "activation_checkpointing", "peak_tflops", "image_dir", "merge"),
        *("log_every", "eval_every", "save_every", "save_minutes", "keep_last", "keep_steps"),
        *("tensorboard", "sample_prompts", "patience"),
        *("out_dir", "overwrite", "cache_dir", "check_disk", "preview", "report", "extra_meta", "choose"),
        *("max_steps", "epochs", "max_minutes", "min_steps", "data", "val_data", "tokenizer", "init_from"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grad_accum and not self.micro_batch_size:
            raise UserError("grad_accum counts micro-batches: set micro_batch_size too, or just batch_size")
        if self.grad_accum and self.micro_batch_size:
            processes = self.world_size or int(os.environ.get("WORLD_SIZE", 1))
            self.derive(batch_size=self.micro_batch_size * self.grad_accum * processes)
            check_size("batch_size", self.batch_size, "micro_batch_size * grad_accum, over all processes,")
        if (self.lora_rank or self.quantize) and not self.init_from:
            name = "lora_rank adapts" if self.lora_rank else "quantize shrinks"
            raise UserError(f"{name} a model that is trained already: give --init_from")

    def total_steps(self, examples: int) -> int:
        """0 under max_minutes, where only the run itself can tell."""
        if self.epochs:
            return max(self.min_steps, math.ceil(round(self.epochs * examples / self.batch_size, 6)))
        return self.max_steps or 0
