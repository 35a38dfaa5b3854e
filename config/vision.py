# Teach a language model to answer about pictures. Give rows with an image path as --data=...
# --projector_only leaves the language model as it is; --lora_rank=16 adapts it in less memory.
init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
vision_tower = "facebook/dinov2-small"
image_tokens = 16
out_dir = "out/vision"

batch_size = 16

eval_every = 100
save_every = 100
