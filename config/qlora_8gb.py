# Tunes a model of up to 8 billion parameters on an NVIDIA card of 8 GB, as adapters on a base in 4 bits:
#   pip install -e '.[nf4]'
#   python sft.py config/qlora_8gb.py --data=chats.jsonl --init_from=Qwen/Qwen3-8B
# On a Mac with 16 GB, keep to 4 billion parameters, and add --offload=False.
out_dir = "out/qlora"
init_from = "Qwen/Qwen3-4B-Instruct-2507"
quantize = "nf4"
lora_rank = 16
lr = 2e-4
seq_len = 2048

micro_batch_tokens = 2048
activation_checkpointing = True
offload = True  # the embedding and the blocks' saved inputs stay in the host's memory

log_every = 1
eval_every = 50
