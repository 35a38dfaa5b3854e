# GRPO with a tool, in minutes on a CPU. The model gets long sums wrong, and learns to call the calculator for them.
#   python pretrain.py config/calculator_base.py
#   python sft.py config/calculator_sft.py
#   python grpo.py config/calculator.py
#   python generate.py config/calculator.py --init_from=out/calculator --chat
from common.recipes.calculator import calculator, held_out_problems, training_problems

init_from = "out/calculator-sft"
data = training_problems
val_data = held_out_problems
out_dir = "out/calculator"

tools = [calculator]  # any function with type hints and a docstring, which may stand in this file
max_turns = 2


def reward(prompts, completions, answer, **columns):
    return [float(completion.strip() == right) for completion, right in zip(completions, answer, strict=True)]


seq_len = 256
max_new_tokens = 48
batch_size = 8
group_size = 8
lr = 5e-4  # for this tiny model; a pretrained one needs about 1e-6
max_steps = 30

dtype = "float32"
log_every = 5
