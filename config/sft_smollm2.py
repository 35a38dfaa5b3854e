# Turn SmolLM2-135M into a chat model. Give your conversations as --data=...
# It fits two CPU cores or any GPU; --lora_rank=16 trains adapters instead, in less memory.
# With only a few hundred rows, start from one that chats already: --init_from=HuggingFaceTB/SmolLM2-135M-Instruct
init_from = "HuggingFaceTB/SmolLM2-135M"
out_dir = "out/smollm2-chat"

batch_size = 16
epochs = 1
min_steps = 30  # in fewer, a base model does not learn to answer and stop

log_every = 5
eval_every = 100
save_every = 100
sample_prompts = ["Name three primary colours."]
max_new_tokens = 80
