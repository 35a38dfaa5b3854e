# config/shakespeare_char.py with a larger model and context, for about four minutes on two CPU cores.
# Give the text as --data=shakespeare.txt.
out_dir = "out/shakespeare_char_long"
tokenizer = "char"
val_fraction = 0.1

dim = 96
n_layer = 3
n_head = 3
hidden_dim = 192
rope_theta = 2000
seq_len = 256
short_fraction = 0.75

batch_size = 8
max_steps = 3600
schedule = "wsd"
warmup_steps = 5
decay_fraction = 0.8
min_lr_ratio = 0.01
weight_decay = 0.06

compile = False
log_every = 100
eval_every = 0
save_every = 1000
