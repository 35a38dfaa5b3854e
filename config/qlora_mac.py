# Tunes a model of up to 4 billion parameters on a Mac with 16 GB, as adapters on a base in 4 bits:
#   pip install bitsandbytes
#   python sft.py config/qlora_mac.py --data=chats.jsonl
out_dir = "out/qlora"
init_from = "Qwen/Qwen3-4B-Instruct-2507"
quantize = "nf4"
lora_rank = 16
lr = 2e-4
seq_len = 2048

micro_batch_tokens = 2048
activation_checkpointing = True

log_every = 1
eval_every = 50
