# A small translator from scratch, in six minutes on two CPU cores. Give sentence pairs as --data=...
# A table without a header has the source in column 1 and the target in column 2; --prompt_field=2 swaps them.
out_dir = "out/translate"
vocab_size = 4000
seq_len = 64

dim = 128
n_layer = 2
n_head = 4
hidden_dim = 256

optimizer = "muon"
batch_size = 128
lr = 0.02
max_minutes = 6
label_smoothing = 0.1

log_every = 50
eval_every = 400
save_every = 400
max_new_tokens = 48
sample_prompts = ["I want to learn to swim.", "Where is the station?"]
