# PPO on grade-school mathematics, for one GPU. Give GSM8K's training file as --data=...
from common.evals.questions import is_right

init_from = "Qwen/Qwen2.5-0.5B-Instruct"
out_dir = "out/ppo-gsm8k"
prompt_field = "question"
val_fraction = 0.03


def reward(prompts, completions, answer, **columns):
    finals = [worked.rpartition("####")[2].strip() for worked in answer]
    return [float(is_right(completion, final)) for completion, final in zip(completions, finals, strict=True)]


seq_len = 1024
max_new_tokens = 384
batch_size = 256
rollout_batch_size = 256
kl_coef = 0.005
gae_lambda = 1.0  # the reward comes hundreds of tokens late, and the critic starts blind
lr = 1e-6
critic_lr_ratio = 10
schedule = "constant"
epochs = 4

log_every = 1
eval_every = 25
save_every = 25
