# A tiny model that is stopped halfway through learning sums such as 3+9+0+7=19, in seconds on a CPU.
# config/grpo.py and config/ppo.py take it further, from rewards alone.
from common.recipes.arithmetic import worked_examples

data = worked_examples()
out_dir = "out/arithmetic"
tokenizer = "char"

dim = 64
n_layer = 2
n_head = 4
hidden_dim = 128
rope_theta = 100
seq_len = 24

batch_size = 32
max_steps = 150
schedule = "wsd"
warmup_steps = 5

dtype = "float32"
compile = False
log_every = 50
eval_every = 0
save_every = 0
sample_prompts = ["3+9+0+7="]
