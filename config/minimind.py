# The size of MiniMind's small model, 26M parameters, for one GPU. Give your text as --data=...
# For MiniMind's own tokens: --data=pretrain_data.bin --tokenizer=PATH/TO/minimind_tokenizer
out_dir = "out/minimind"
vocab_size = 6400

dim = 512
n_layer = 8
n_head = 16
n_kv_head = 8
tie_embeddings = True
seq_len = 512

batch_size = 64
micro_batch_size = 8
epochs = 1
schedule = "wsd"
warmup_ratio = 0.02  # your text decides the number of steps

eval_every = 500
save_every = 500
