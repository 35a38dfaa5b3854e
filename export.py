"""Write a model as one GGUF file for llama.cpp, with a Modelfile for Ollama beside it.

    python export.py --init_from=out/sft --out=chat.gguf --quant=q8_0 --check

The file holds the tokenizer and the chat template. vLLM and transformers open the model's folder as it is.
A family other than Llama and Qwen gets only a Modelfile, by which Ollama converts the folder itself.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from common import cli, files, hf, hf_config, manifest, parallel, tensors
from common.chat import chat
from common.console import UserError, library, progress, say
from common.edits import reference
from common.evals import held_out
from common.export import check, llama_cpp, ollama
from common.outcome import shell_line
from common.settings import BaseSettings
from common.tokenizer import WORD_PATTERN, Tokenizer
from common.vocabulary import GPT2_PATTERN
from eval import Settings as EvalSettings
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
# The sampling defaults that a GGUF file and a Modelfile can hold, by their names in transformers and in the file.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # beside eos, llama.cpp stops at the tokens of these
_Quant = Literal[
    "f32", "f16", "q8_0", "q4_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q3_k_m", "q3_k_s", "q2_k"
]


@dataclass
class Settings(BaseSettings):
    init_from: str = "out/sft"  # a model folder, run folder or hub id
    out: str = "model.gguf"  # the file to write; its Modelfile gets the same name, ending in .Modelfile
    # K-quants such as q4_k_m need llama.cpp's llama-quantize; None: f16, or f32 where that would lose a LoRA's change
    quant: _Quant | None = None
    check: bool = False  # put the run's held-out prompts to the file in llama.cpp and to the model, and compare
    data: str | list[str] | None = None  # with check: other rows, or a text file with a prompt on each line
    limit: int | None = None  # with check: ask only the first rows
    max_new_tokens: int = 256  # with check: the most tokens of an answer

    def __post_init__(self) -> None:
        if not self.check and (self.data or self.limit):
            raise UserError("data and limit say what to ask the exported file: add --check")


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
    if step["type"] == "ByteLevel":
        return (GPT2_PATTERN,)
    return (step.get("pattern", {}).get("Regex", step["type"]),)


def _tokenizer_kind(tokenizer: Tokenizer) -> str:
    """llama.cpp's name for the rules by which it splits words, or "sentencepiece"."""
    spec = json.loads(tokenizer.backend.to_str())
    model = spec["model"]
    has_bytes = all(f"<0x{byte:02X}>" in tokenizer.vocab for byte in range(256))
    if model["type"] == "BPE" and model["byte_fallback"] and has_bytes:
        return "sentencepiece"
    if model.get("merges") and (rules := WORD_RULES.get(word_rules(spec["pre_tokenizer"]))):
        return rules
    raise UserError(f"llama.cpp cannot run the tokenizer of {tokenizer.name}. Train with --tokenizer=bpe or gpt2")


def describe_tokenizer(writer: Any, tokenizer: Tokenizer, vocab_size: int, kinds: Any) -> None:
    spec = json.loads(tokenizer.backend.to_str())
    merges = spec["model"].get("merges", [])
    by_id = {id: token for token, id in tokenizer.vocab.items()}
    tokens = [by_id.get(id, f"[PAD{id}]") for id in range(vocab_size)]
    types = [kinds.NORMAL if id in by_id else kinds.UNUSED for id in range(vocab_size)]
    for added in spec["added_tokens"]:
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    kind = _tokenizer_kind(tokenizer)
    if kind == "sentencepiece":  # as in Llama 2: of two merges, the higher score wins
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        for byte in range(256):
            types[tokenizer.vocab[f"<0x{byte:02X}>"]] = kinds.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_bos_token_id(tokenizer.vocab.get(tokenizer.named_token("bos_token") or "", tokenizer.eos_id))

    chat_format = chat.of_model(tokenizer)
    adds_start, adds_space = llama_cpp.additions(tokenizer, chat_format)
    writer.add_add_bos_token(adds_start)
    writer.add_add_space_prefix(adds_space and kind == "sentencepiece")
    stops = [chat_format.end_id] if chat_format else []
    stops += sorted(tokenizer.stop_ids - {tokenizer.eos_id, *stops})
    if len(stops) > len(_STOP_ROLES):
        raise UserError(f"{tokenizer.name} has more stop tokens than llama.cpp takes. Shorten its list of eos_token_id")
    for role, id in zip(_STOP_ROLES, stops, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", id)
    if chat_format:
        writer.add_chat_template(llama_cpp.templates(tokenizer))


def _sampling(stored: hf.Stored) -> dict[str, float]:
    given = {name: stored.sampling_defaults.get(name) for name in _SAMPLING}
    numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
    return {name: int(value) if name == "top_k" else float(value) for name, value in numbers.items()}


def weights(stored: hf.Stored, architecture: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights one at a time, in the layout that llama.cpp expects."""
    config, readers = stored.config, stored.readers()
    for name in progress("writing", None, iterable=readers):
        if name == tensors.HEAD and config.tie_embeddings:
            continue
        if ".experts.0." in name:
            names = (name.replace(".experts.0.", f".experts.{number}.") for number in range(config.n_experts))
            yield name.replace(".experts.0.", ".experts."), torch.stack([readers[one]() for one in names])
        elif architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's Llama rotates neighbouring channels together, while ours pairs the two halves of a head.
            halves = readers[name]().unflatten(0, (-1, 2, config.head_dim // 2))
            yield name, halves.transpose(1, 2).flatten(0, 2)
        elif ".experts." not in name:
            yield name, readers[name]()


def write(stored: hf.Stored, architecture: str, quant: str, path: Path) -> None:
    gguf = library("gguf", "gguf", "export.py")
    config, writer = stored.config, gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_name(llama_cpp.model_name(path.stem))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    describe_model(writer, config)
    describe_tokenizer(writer, stored.tokenizer, config.vocab_size, gguf.TokenType)
    for name, value in _sampling(stored).items():
        add = writer.add_int32 if isinstance(value, int) else writer.add_float32
        add(f"general.sampling.{_SAMPLING[name]}", value)
    if config.rope_scaling:  # llama.cpp takes the scaling as a divisor for each frequency
        plain = rope_frequencies(replace(config, rope_scaling=None), torch.device("cpu"))
        writer.add_tensor("rope_freqs.weight", (plain / rope_frequencies(config, torch.device("cpu"))).numpy())

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.n_layer)
    for name, tensor in weights(stored, architecture):
        if not (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise UserError(f"llama.cpp has no place for {name}. Has model.py been edited?")
        dtype = gguf.GGMLQuantizationType[_precision(name, tensor, quant, config).upper()]
        writer.add_tensor(theirs, gguf.quants.quantize(tensor.float().numpy(), dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _precision(name: str, tensor: Tensor, quant: str, config: ModelConfig) -> str:
    if tensor.ndim == 1 or name.endswith(".gate.weight"):
        return "f32"
    if quant.startswith("q") and tensor.size(-1) % 32:  # rows are packed in blocks of 32
        return "f16"
    is_head = name == (tensors.EMBEDDING if config.tie_embeddings else tensors.HEAD)
    return "q8_0" if quant == "q4_0" and is_head else quant  # the head suffers most; llama-quantize spares it too


def quantize(whole: Path, quant: str, path: Path) -> None:
    command = ["llama-quantize", str(whole.absolute()), str(path.absolute()), quant.upper()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        raise UserError(f"llama-quantize failed:\n{result.stderr.strip()[-600:]}")


def _architecture(stored: hf.Stored) -> str | None:
    """llama.cpp's name for an architecture that we convert. A model that llama.cpp cannot run is refused."""
    config, architecture = stored.config, ARCHITECTURES.get(stored.model_type)
    if config.is_foreign:
        return None
    if not architecture or isinstance(config, VisionConfig):
        kinds = "T5, pictures, edit to model.py or option of our own"
        raise UserError(f"{stored.tokenizer.name} is no plain Llama or Qwen model, and llama.cpp runs no {kinds}")
    if any(hf_config.windowed_layers(config)) and config.sliding_window < config.seq_len:
        raise UserError("llama.cpp would compute something else: its Qwen models have no sliding window")
    if (config.n_experts and config.experts_per_token == 1) or (config.rope_scaling and architecture != "llama"):
        raise UserError("llama.cpp would compute something else: it renormalises a lone expert, and scales only Llamas")
    _tokenizer_kind(stored.tokenizer)
    return architecture


def _check_probe(stored: hf.Stored) -> None:
    """Refuse a model that does not compute what its stock model_type says.

    The type can be wrong if flatlm 0.1 wrote the folder, or if a script changed the model after building it.
    """
    stamp, readers = files.read_if_ours(stored.top_folder / "flatlm.json"), stored.readers()
    if stamp.get("edited_code"):
        raise UserError(f"{stored.top_folder} was trained with an edited model.py, which llama.cpp does not run")
    if "probe_logits" not in stamp:
        return
    expected = torch.tensor(stamp["probe_logits"])
    with suppress(KeyError, RuntimeError):  # a weight is missing, or has another shape
        logits = reference.logits(lambda name: readers[name](), stored.config, hf.probe_ids(stored.config))
        if (logits[-2:, :16] - expected).abs().max() <= stamp["probe_tolerance"] * expected.abs().max():
            return
    if stored.adapter:
        raise UserError(f"{stored.top_folder} gives other logits than it did. Has its base {stored.folder} changed?")
    raise UserError(f"{stored.folder} was not trained as the stock {stored.model_type}, which llama.cpp would compute")


def _need(program: str, purpose: str) -> None:
    if not shutil.which(program):
        raise UserError(
            f"{purpose} needs llama.cpp's {program} on the PATH. Install it with `brew install llama.cpp`, "
            "`winget install llama.cpp` or `conda install -c conda-forge llama.cpp`"
        )


def _write_modelfile(out: Path, source: str, stored: hf.Stored, *options: str) -> None:
    modelfile = out.with_suffix(".Modelfile")
    with manifest.new_file(modelfile) as draft:
        files.write_text(draft, ollama.modelfile(source, stored.tokenizer, stored.config.seq_len, _sampling(stored)))
    name = re.sub(r"[^a-z0-9]+", "-", out.stem.lower()).strip("-") or "model"
    say(f"wrote {modelfile}. To add the model to Ollama, where `ollama run {name}` then starts it:")
    say(shell_line("ollama", "create", name, "-f", modelfile, *options))


def leave_to_ollama(stored: hf.Stored, cfg: Settings, out: Path) -> None:
    """Ollama has converters of its own for Gemma, Mistral, Phi and others."""
    converting = shell_line("python", "convert_hf_to_gguf.py", stored.folder, "--outfile", out.name)
    advice = f"For a GGUF file, or a family that Ollama lacks, run this in a checkout of llama.cpp:\n{converting}"
    if stored.adapter or stored.is_quantized or (stored.folder / "config.json").is_symlink():
        wanted = "a run that was merged, or a copy that `hf download --local-dir` made"
        raise UserError(f"{cfg.init_from} runs through transformers, so Ollama must convert it. That needs {wanted}")
    if cfg.check or cfg.quant not in (None, "f16", "q8_0", "q4_k_m", "q4_k_s"):
        limits = "It takes no --check, and only f16, q8_0, q4_k_m or q4_k_s"
        raise UserError(f"{cfg.init_from} runs through transformers, so Ollama must convert it. {limits}. {advice}")
    options = ["--quantize", cfg.quant] if cfg.quant and cfg.quant != "f16" else []
    _write_modelfile(out, str(stored.folder.resolve()), stored, *options)
    say(advice)


def main(cfg: Settings) -> None:
    out = Path(cfg.out).expanduser()
    if out.suffix.lower() != ".gguf":
        raise UserError(f"out={out} must name a file that ends in .gguf")
    if "_k" in str(cfg.quant):
        _need("llama-quantize", "Unlike --quant=q4_0, a K-quant")
    if cfg.check:
        _need("llama-server", "--check")
    architecture = _architecture(hf.find(cfg.init_from, download=False))  # a refusal needs no download
    stored = hf.find(cfg.init_from)
    if not architecture:
        return leave_to_ollama(stored, cfg, out)
    if stored.adapter and (run := held_out.run_of(cfg.init_from)):
        advice = f"Name the earlier base as base_model_name_or_path in {stored.top_folder}/adapter_config.json"
        held_out.check_base(run, stored.bare(), f"{advice}, or tune again")
    _check_probe(stored)
    asking = {name: getattr(cfg, name) for name in ("init_from", "data", "limit", "max_new_tokens")}
    questions = held_out.choose(cli.checked(EvalSettings, "command line", **asking)) if cfg.check else None

    quant = cfg.quant or ("f32" if stored.least_dtype() == torch.float32 else "f16")
    with manifest.new_file(out) as draft:
        if "_k" in quant:
            write(stored, architecture, "f16", draft.with_suffix(".f16"))
            quantize(draft.with_suffix(".f16"), quant, draft)
        else:
            write(stored, architecture, quant, draft)
    options = llama_cpp.options(stored.tokenizer)
    say(f"wrote {out} ({quant}, {out.stat().st_size / 1e6:,.1f} MB). To run it in llama.cpp:")
    say(shell_line("llama-cli", "-m", out, *options))
    _write_modelfile(out, f"./{out.name}", stored)
    if questions:
        with parallel.start(questions[0]) as world, torch.no_grad():
            check.check(out, *questions, world, options)
    return None


if __name__ == "__main__":
    cli.launch(main, Settings)
