# A small model in about a minute on two CPU cores. Without --data it learns to write Python,
# from the source of your own standard library.
# For a mixture of experts, add --n_experts=8 --hidden_dim=96.
from common.stdlib import source_files

data = source_files()
out_dir = "out/small"
vocab_size = 4096

dim = 96
n_layer = 2
n_head = 2
hidden_dim = 192
rope_theta = 500
seq_len = 128

# docs/pretraining.md explains these under "Faster pretraining".
short_fraction = 0.3
sampled_softmax = 0.9
bigram_init = True

batch_size = 16
max_steps = 1000
schedule = "wsd"
warmup_steps = 5

log_every = 50
eval_every = 400
save_every = 400
sample_prompts = ["def read("]
max_new_tokens = 100
