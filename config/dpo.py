# Teach the model that config/sft.py made not to get stuck on a word, in under a minute on two CPU cores.
# For your own preferences, give rows with a prompt, chosen and rejected as --data=...
from common.stdlib import docstring_pairs

init_from = "out/sft"
data = docstring_pairs
out_dir = "out/dpo"

batch_size = 16
max_steps = 100
nll_coef = 1.0  # keeps the chosen replies likely: DPO alone may lower both

eval_every = 50
sample_prompts = ["What does os.walk do?"]
max_new_tokens = 80
