# A tiny base model with the vocabulary of tool calls. config/calculator.py says what follows.
from common.recipes.calculator import base_text

data = base_text()
out_dir = "out/calculator-base"
vocab_size = 512

dim = 64
n_layer = 2
n_head = 4
hidden_dim = 128
rope_theta = 500
seq_len = 256

batch_size = 4
max_steps = 20
warmup_steps = 5

dtype = "float32"
compile = False
