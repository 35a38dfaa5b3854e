# Teach the model that config/small.py made to answer and stop, in about a minute on two CPU cores.
# Without --data, the questions are about your Python's standard library, and the answers its docstrings.
from common.stdlib import docstring_chats

init_from = "out/small"
data = docstring_chats
out_dir = "out/sft"

seq_len = 4096  # long enough for a list of tools; short conversations cost no more for it
optimizer = "muon"
batch_size = 32
epochs = 3
min_steps = 100  # a few dozen conversations need many passes

log_every = 25
eval_every = 50
sample_prompts = ["What does os.walk do?"]
max_new_tokens = 80
