# DPO on SmolLM2-135M-Instruct. Give your pairs as --data=...
init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
out_dir = "out/smollm2-dpo"

batch_size = 8
epochs = 1
lr = 3e-5

log_every = 2
eval_every = 50
save_every = 50
sample_prompts = ["Name three primary colours."]
max_new_tokens = 40
