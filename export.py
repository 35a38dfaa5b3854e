"""Write a model as one GGUF file for llama.cpp, with a Modelfile for Ollama beside it.

    python export.py --init_from=out/sft --out=chat.gguf --quant=q8_0

The file holds the tokenizer and the chat template. vLLM and transformers open the model's folder as it is.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from common import chat, files, hf, hf_config, ollama, tensors
from common.console import UserError, progress, say
from common.settings import BaseSettings, launch
from common.tokenizer import WORD_PATTERN, Tokenizer
from common.vocabulary import GPT2_PATTERN
from model import ModelConfig, rope_frequencies
from model_vision import VisionConfig

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
# llama.cpp cannot run a tokenizer's own rules for splitting words. It knows these by name.
WORD_RULES = {
    (WORD_PATTERN,): "qwen2",
    (WORD_PATTERN.replace(r"\p{N}|", r"\p{N}{1,3}|"),): "llama-bpe",
    (GPT2_PATTERN,): "gpt-2",
    ("Digits", GPT2_PATTERN): "smollm",
}


@dataclass(kw_only=True)
class Settings(BaseSettings):
    init_from: str = "out/sft"  # a model folder, run folder or hub id
    out: str = "model.gguf"  # the file to write; its Modelfile gets the same name, ending in .Modelfile
    quant: Literal["f32", "f16", "q8_0"] = "f16"  # of the matrices; llama-quantize makes smaller ones from f16


def describe_model(writer: Any, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.seq_len)
    writer.add_embedding_length(config.dim)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.hidden_dim)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.n_experts:
        writer.add_expert_count(config.n_experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.hidden_dim)


def word_rules(step: dict | None) -> tuple[str, ...]:
    """What a pre-tokenizer does, as its patterns and the names of its other steps."""
    if not step or (step["type"] == "ByteLevel" and not step.get("use_regex", True)):
        return ()
    if step["type"] == "Sequence":
        return sum(map(word_rules, step["pretokenizers"]), ())
    return (GPT2_PATTERN if step["type"] == "ByteLevel" else step.get("pattern", {}).get("Regex", step["type"]),)


def describe_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int, kinds: Any) -> None:
    spec, by_id = json.loads(tokenizer.backend.to_str()), {id: token for token, id in tokenizer.vocab.items()}
    merges, tokens = spec["model"].get("merges", []), [by_id.get(id, f"[PAD{id}]") for id in range(vocab_size)]
    types = [kinds.NORMAL if id in by_id else kinds.UNUSED for id in range(vocab_size)]
    for added in spec["added_tokens"]:
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    if spec["model"].get("byte_fallback"):  # SentencePiece, as in Llama 2: of two merges, the higher score wins
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        for byte in range(256):
            types[tokenizer.vocab[f"<0x{byte:02X}>"]] = kinds.BYTE
    elif merges and (rules := WORD_RULES.get(word_rules(spec["pre_tokenizer"]))):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rules)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        raise UserError(f"llama.cpp cannot run the tokenizer of {tokenizer.name}. Train with --tokenizer=bpe or gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_bos_token_id([*tokenizer.prefix, tokenizer.eos_id][0])
    writer.add_add_bos_token(bool(tokenizer.prefix))
    if talk := chat.of_model(tokenizer):
        writer.add_eot_token_id(talk.end_id)
        writer.add_chat_template(talk.template.source)


def weights(stored: hf.Stored, architecture: str) -> Iterator[tuple[str, Tensor]]:
    """One at a time, laid out as llama.cpp computes with them."""
    config, index = stored.config, tensors.index(stored.folder, "model")
    for name in progress("writing", None, iterable=index):
        if name.endswith(tensors.UNUSED) or (name == "lm_head.weight" and config.tie_embeddings):
            continue
        if ".experts.0." in name:
            names = (name.replace(".experts.0.", f".experts.{number}.") for number in range(config.n_experts))
            yield name.replace(".experts.0.", ".experts."), torch.stack([tensors.read(index[x], x) for x in names])
        elif architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its Llama rotates neighbouring channels together, where ours pairs the two halves of a head.
            halves = tensors.read(index[name], name).unflatten(0, (-1, 2, config.head_dim // 2))
            yield name, halves.transpose(1, 2).flatten(0, 2)
        elif ".experts." not in name:
            yield name, tensors.read(index[name], name)


def write(stored: hf.Stored, architecture: str, quant: str, path: Path) -> None:
    try:
        import gguf
    except ImportError as error:
        raise UserError("export.py needs `pip install gguf`") from error
    config, writer = stored.config, gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    describe_model(writer, config)
    describe_tokenizer(writer, stored.tokenizer, config.vocab_size, gguf.TokenType)
    if config.rope_scaling:  # as what each frequency is divided by
        plain = rope_frequencies(replace(config, rope_scaling=None), torch.device("cpu"))
        writer.add_tensor("rope_freqs.weight", (plain / rope_frequencies(config, torch.device("cpu"))).numpy())

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.n_layer)
    for name, tensor in weights(stored, architecture):
        if not (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise UserError(f"llama.cpp has no place for {name}. Has model.py been edited?")
        kind = "f32" if tensor.ndim == 1 or name.endswith(".gate.weight") else quant
        kind = "f16" if kind == "q8_0" and tensor.size(-1) % 32 else kind  # it packs rows in blocks of 32
        dtype = gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor(theirs, gguf.quants.quantize(tensor.float().numpy(), dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(cfg: Settings) -> None:
    out, stored = Path(cfg.out).expanduser(), hf.find(cfg.init_from, t5=None)
    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise UserError(f"out={out} must name a file that ends in .gguf")
    config, architecture = stored.config, ARCHITECTURES.get(hf_config.model_type(stored.config))
    if not architecture or isinstance(config, VisionConfig):
        raise UserError(f"{cfg.init_from} is no plain Llama or Qwen model: no T5, pictures or option of our own")
    if (config.n_experts and config.experts_per_token == 1) or (config.rope_scaling and architecture != "llama"):
        raise UserError("llama.cpp would compute something else: it renormalises a lone expert, and scales only Llamas")

    modelfile = out.with_suffix(".Modelfile")
    with files.new_files(out.parent, marker=out.name) as draft:
        write(stored, architecture, cfg.quant, draft / out.name)
        files.write_text(draft / modelfile.name, ollama.modelfile(out.name, stored.tokenizer, config.seq_len))
    say(f"wrote {out} ({cfg.quant}, {out.stat().st_size / 1e6:,.1f} MB) and {modelfile}")


if __name__ == "__main__":
    launch(main, Settings)
