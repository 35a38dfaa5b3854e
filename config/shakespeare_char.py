# nanoGPT's first example, by characters: a validation loss under 1.88 in seconds on a CPU.
# Give the text as --data=shakespeare.txt ("tiny Shakespeare", from github.com/karpathy/char-rnn).
out_dir = "out/shakespeare_char"
tokenizer = "char"
val_fraction = 0.1

dim = 64
n_layer = 2
n_head = 4
n_kv_head = 2
hidden_dim = 128
qk_norm = False  # it costs a tenth of a step, and gains nothing here
rope_theta = 200
seq_len = 64

# docs/pretraining.md explains this under "Faster pretraining".
bigram_init = True
embedding_lr_ratio = 1.0
adamw_lr_ratio = 0.08

batch_size = 16
max_steps = 205
lr = 0.07
schedule = "wsd"
warmup_steps = 5
betas = [0.75, 0.95]  # a run this short cannot wait for a long momentum
decay_fraction = 0.5
min_lr_ratio = 0.08

dtype = "float32"  # a model this small gains nothing from half precision or the compiler
compile = False
log_every = 20
eval_every = 0
save_every = 0
