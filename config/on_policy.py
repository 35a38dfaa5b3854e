# On-policy distillation on sums: the student samples answers, and a teacher grades every token of them.
#   python pretrain.py config/arithmetic.py
#   python pretrain.py config/arithmetic.py --max_steps=1000 --out_dir=out/arithmetic-teacher
#   python grpo.py config/on_policy.py
from common.recipes.arithmetic import training_problems

init_from = "out/arithmetic"
teacher = "out/arithmetic-teacher"
data = training_problems  # they come with validation problems that no stage trains on
out_dir = "out/on-policy"


def accuracy(prompts, completions, answer, **columns):
    return [float(completion.strip() == str(right)) for completion, right in zip(completions, answer, strict=True)]


reward = accuracy
reward_weights = [0]  # the accuracy is logged, and only the teacher is learnt from

max_new_tokens = 4
batch_size = 64
group_size = 1  # the teacher's grade needs no group to compare with
lr = 2e-3  # for this tiny model; a pretrained one needs about 1e-6
max_steps = 520
schedule = "wsd"

log_every = 40
eval_every = 200
