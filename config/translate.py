# A small translator from scratch, in a quarter of an hour on two CPU cores. Give sentence pairs as --data=...
# A table without a header has the source in column 1 and the target in column 2; --prompt_field=2 swaps them.
out_dir = "out/translate"
vocab_size = 6000
seq_len = 64

dim = 192
n_layer = 3
n_decoder_layer = 2
n_head = 4
hidden_dim = 384

optimizer = "muon"
batch_size = 128
max_minutes = 14
label_smoothing = 0.1

log_every = 50
eval_every = 500
save_every = 500
max_new_tokens = 48
sample_prompts = ["I want to learn to swim.", "Where is the station?"]
