# Teaches the base model to answer sums, and to call a calculator for some of them. See config/calculator.py.
from common.recipes.calculator import worked_examples

init_from = "out/calculator-base"
data = worked_examples
out_dir = "out/calculator-sft"

optimizer = "muon"
lr = 0.02
batch_size = 16
max_steps = 500

dtype = "float32"
log_every = 50
save_every = 0
