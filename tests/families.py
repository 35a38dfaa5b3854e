"""Tiny random models of the families that model.py does not compute."""

import torch
import transformers

SMALL = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64}
SMALL |= {"pad_token_id": 297, "bos_token_id": 297, "eos_token_id": 297}
WINDOWED = SMALL | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
RECURRENT = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
RECURRENT |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
SETTINGS = {
    "mistral": SMALL | {"sliding_window": 8},
    "smollm3": SMALL,
    "gemma2": WINDOWED | {"final_logit_softcapping": 2.0},
    "gemma3": {"text_config": WINDOWED, "vision_config": TOWER | {"image_size": 28, "patch_size": 14}},
    "gemma4_text": WINDOWED | {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8},
    "phi3": SMALL,
    "gpt2": {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64, "eos_token_id": 297},
    "granite": SMALL | {"logits_scaling": 4.0},
    "mixtral": SMALL | EXPERTS,
    "gpt_oss": WINDOWED | EXPERTS,
    "qwen3_5": {"text_config": SMALL | RECURRENT, "vision_config": QWEN_TOWER},
    "lfm2": SMALL | {"layer_types": ["conv", "full_attention"]},
    "mamba2": SMALL | {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "mamba": SMALL | {"state_size": 8},
    "qwen3": SMALL | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
}
LEAKING = {"qwen3_5", "lfm2", "mamba2", "mamba"}  # their packed sequences see each other


def save(family, folder, tokenizer, dtype=torch.float32, settings=None):
    """Returns the model, in which every weight matters."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings or SETTINGS[family])
    has_tower = config.get_text_config() is not config
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32)
