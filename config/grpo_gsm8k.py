# GRPO on grade-school mathematics, for one GPU. Give GSM8K's training file as --data=...
from common.evals.questions import is_right

init_from = "Qwen/Qwen2.5-0.5B-Instruct"
out_dir = "out/grpo-gsm8k"
prompt_field = "question"
val_fraction = 0.03


def reward(prompts, completions, answer, **columns):
    finals = [worked.rpartition("####")[2].strip() for worked in answer]
    return [float(is_right(completion, final)) for completion, final in zip(completions, finals, strict=True)]


seq_len = 1024
max_new_tokens = 384
batch_size = 32
group_size = 8
rollout_batch_size = 256
updates_per_rollout = 2  # in the first update every ratio is 1, so only the second can be clipped
clip_high = 0.28
lr = 2e-6
schedule = "constant"
epochs = 1

log_every = 1
eval_every = 25
save_every = 25
