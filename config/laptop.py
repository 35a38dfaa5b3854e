# A 74M-parameter model for a laptop GPU of 8 GB, for an evening. Give your text as --data=...
# micro_batch_size is left to what fits; --dry_run shows the memory before anything starts.
out_dir = "out/laptop"
vocab_size = 16384

dim = 640
n_layer = 14
n_head = 10
n_kv_head = 5
tie_embeddings = True
seq_len = 512

batch_size = 128
epochs = 1
schedule = "wsd"
warmup_ratio = 0.02  # your text decides the number of steps

eval_every = 250
save_every = 0
sample_prompts = ["The"]
