# Teach SmolLM2-135M-Instruct the answers in a spreadsheet. docs/tutorials.md walks through it.
# The example is a help desk of an invented bicycle shop, written by a language model. Give your own as --data=...
init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
data = "examples/support.csv"
out_dir = "out/support"

batch_size = 8
lr = 3e-4
retain = 0.1  # so that it still answers other questions as its base does

log_every = 10
eval_every = 20
save_every = 0
