# The size of ChatLM-mini-Chinese, a T5 of about 190M parameters that answers questions. For GPUs:
#   torchrun --nproc_per_node 2 seq2seq.py config/chatlm.py --data=train.parquet --val_data=valid.parquet
# To fine-tune its decoder alone, add --init_from=out/chatlm --freeze=shared,encoder --out_dir=out/chatlm-sft
out_dir = "out/chatlm"
vocab_size = 29298
seq_len = 256
val_fraction = 0.001

dim = 768
n_layer = 10
n_decoder_layer = 10
n_head = 12
hidden_dim = 3072
gated = False
tie_embeddings = True

optimizer = "adafactor"
schedule = "one_cycle"
batch_size = 256
epochs = 8

eval_every = 2000
save_every = 2000
max_new_tokens = 256
