# A smaller student learns from the model that config/small.py made, and takes over its tokenizer.
from common.stdlib import source_files

teacher = "out/small"
kd_coef = 0.5
data = source_files()
out_dir = "out/distilled"

dim = 64
n_layer = 2
n_head = 2
hidden_dim = 128
seq_len = 128

batch_size = 8
max_steps = 400
schedule = "wsd"
warmup_steps = 5

log_every = 50
eval_every = 200
sample_prompts = ["def read("]
max_new_tokens = 100
