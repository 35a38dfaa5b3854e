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
rope_theta = 200
seq_len = 64

batch_size = 16
max_steps = 250
schedule = "wsd"
warmup_steps = 5
betas = [0.8, 0.95]  # a run this short cannot wait for a long momentum
decay_fraction = 0.55

dtype = "float32"  # a model this small gains nothing from half precision or the compiler
compile = False
log_every = 20
eval_every = 0
save_every = 0
