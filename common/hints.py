"""The hint that answers an unknown setting."""

import difflib
from collections.abc import Collection

# What users of transformers, TRL, PEFT, unsloth and nanoGPT type. Where a key has two names, the script's is shown.
_OTHER_NAMES = {
    "lr": "learning_rate max_lr",
    "epochs": "num_train_epochs num_epochs n_epochs",
    "max_steps": "max_iters num_iterations num_steps steps iters lr_decay_iters",
    "seq_len": "block_size max_length max_seq_length max_seq_len cutoff_len context_length sequence_len",
    "batch_size": "train_batch_size total_batch_size global_batch_size",
    "micro_batch_size batch_size": "per_device_train_batch_size per_device_eval_batch_size device_batch_size",
    "grad_accum": "gradient_accumulation_steps",
    "activation_checkpointing": "gradient_checkpointing use_gradient_checkpointing",
    "grad_clip": "max_grad_norm",
    "warmup_steps": "warmup_iters",
    "schedule": "lr_scheduler_type lr_scheduler decay_lr",
    "min_lr_ratio": "min_lr",
    "optimizer": "optim",
    "betas": "beta1 beta2 adam_beta1 adam_beta2",
    "init_from": "model model_name model_name_or_path base_model model_path checkpoint",
    "data": "dataset dataset_name train_file train_dataset data_files data_dir data_path input",
    "val_data": "eval_dataset validation_file eval_file",
    "val_fraction": "test_size val_size val_set_size",
    "text_field": "dataset_text_field",
    "out_dir out": "output_dir output outfile output_file save_dir",
    "log_every": "logging_steps log_interval",
    "eval_every": "eval_steps eval_interval",
    "save_every": "save_steps",
    "keep_last": "save_total_limit",
    "val_tokens": "eval_iters",
    "patience": "early_stopping early_stopping_patience",
    "dim": "n_embd hidden_size d_model",
    "n_layer": "num_hidden_layers num_layers depth",
    "n_head": "num_attention_heads num_heads",
    "lora_rank": "lora_r r use_peft lora use_lora",
    "lora_targets": "target_modules lora_target_modules",
    "quantize=nf4 quant=q4_0": "load_in_4bit qlora quantization quantization_method",
    "dtype=bfloat16": "bf16 torch_dtype",
    "dtype=float16": "fp16",
    "compile": "torch_compile",
    "mask_prompt": "assistant_only_loss completion_only_loss train_on_inputs",
    "system": "system_prompt system_message",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length max_tokens",
    "kl_coef": "beta",
    "clip_low": "epsilon",
    "clip_high": "epsilon_high",
    "reward metric": "reward_funcs compute_metrics",
    "prompt": "start",
    "zero_stage": "deepspeed fsdp",
}
_ADVICE = {
    "wandb wandb_log wandb_project wandb_run_name use_wandb report_to": (
        "To log to Weights & Biases, add config/wandb_log.py to the command."
    ),
    "resume resume_from_checkpoint": "The same command goes on from the last checkpoint by itself.",
    "do_sample": "--temperature=0 turns sampling off.",
    "lora_dropout": "flatlm's adapters have no dropout.",
}


def hint(name: str, known: Collection[str]) -> str:
    """A sentence on what the user may have meant by `name`, if there is a good guess."""
    for ours, theirs in _OTHER_NAMES.items():
        for one in ours.split():
            if name in theirs.split() and one.partition("=")[0] in known:
                return f"In flatlm that is '{one}'. "
    for names, advice in _ADVICE.items():
        if name in names.split():
            return advice + " "
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    return f"Did you mean '{close[0]}'? " if close else ""
