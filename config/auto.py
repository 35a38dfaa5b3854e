# One dial: give the text and the time, and the rest is chosen for this device, and printed.
#   python pretrain.py config/auto.py --data=books/ --max_minutes=5
# A setting that you give yourself stays as it is. Without --data the text is Python's standard library.

from common.stdlib import source_files

data = source_files()
out_dir = "out/auto"
max_minutes = 2

schedule = "wsd"
warmup_steps = 5
log_every = 50
eval_every = 0
save_every = 0
save_minutes = 1


def choose(flops, size, bytes_per_character):
    return {
        "dim": 96,
        "n_layer": 2,
        "n_head": 3,
        "hidden_dim": 192,
        "seq_len": 128,
        "batch_size": 16,
        "vocab_size": 2048,
    }
