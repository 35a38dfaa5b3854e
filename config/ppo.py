# PPO on sums, in about a minute on a CPU. First: python pretrain.py config/arithmetic.py
# For your own task, give rows with a prompt as --data=..., and write a reward that reads their other fields.
from common.recipes.arithmetic import training_problems

init_from = "out/arithmetic"
data = training_problems  # they come with validation problems that no stage trains on
out_dir = "out/ppo"


def reward(prompts, completions, answer, **columns):
    return [float(completion.strip() == str(right)) for completion, right in zip(completions, answer, strict=True)]


max_new_tokens = 4
batch_size = 256
rollout_batch_size = 256
kl_coef = 0.01
ppo_epochs = 1
lr = 5e-4  # for this tiny model; a pretrained one needs about 1e-6
max_steps = 200

log_every = 25
eval_every = 50
