"""Any causal model of `transformers`, behind the interface of model.py. Parameters keep the names that they have there.

Nothing here knows a family. Whether packing, the cache and the chunked loss are exact for a model is found out by
the model check. Code in a model's folder is never run.

Shapes: B rows, T new tokens, D `dim`, V `vocab_size`.
"""

import copy
import functools
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import IGNORE, KVCache, Measure, Model, ModelConfig, Packing, has_flash, nll, recomputed

UNLIMITED = 2**17  # the context of a model that names none
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # the newest name first, as the others give a warning
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(kw_only=True)
class HFConfig(ModelConfig):
    """The sizes are read from `spec`, for the memory plan. A change of depth, vocabulary or tying is applied to it."""

    spec: Any  # transformers' own config
    hidden_dim: int = 0  # in place of the spec's feed-forward widths; 0: as they are

    is_foreign: ClassVar[bool] = True

    def __post_init__(self) -> None:
        """The rules of model.py do not apply."""

    def build(self) -> "HFModel":
        return HFModel(self)

    @classmethod
    def read(cls, folder: Path) -> "HFConfig":
        import transformers

        spec = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _model_class(spec)
        spec._attn_implementation = spec._experts_implementation = None  # a config can name kernels to download
        text = spec.get_text_config()

        def size(name: str, default: int) -> int:
            with suppress(Exception):  # it may be absent, or differ from block to block
                return int(getattr(text, name)) or default
            return default

        heads = size("num_attention_heads", 1)
        return cls(
            spec=spec,
            vocab_size=text.vocab_size,
            seq_len=max(0, size("max_position_embeddings", 0)) or UNLIMITED,
            dim=text.hidden_size,
            n_layer=text.num_hidden_layers,
            n_head=heads,
            n_kv_head=size("num_key_value_heads", heads),
            head_dim=size("head_dim", text.hidden_size // heads),
            tie_embeddings=bool(getattr(spec, "tie_word_embeddings", False)),
        )

    def applied(self) -> Any:
        """A copy of `spec` with this config's changes, and without a stored quantization."""
        spec = copy.deepcopy(self.spec)
        text = spec.get_text_config()
        depth, vocab_size = text.num_hidden_layers, text.vocab_size
        for name, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == depth > self.n_layer:
                setattr(text, name, value[: self.n_layer])
            elif "vocab_size" in name and value == vocab_size:
                setattr(text, name, self.vocab_size)
            elif name.endswith("intermediate_size") and isinstance(value, int) and value and self.hidden_dim:
                setattr(text, name, self.hidden_dim)
        if depth != self.n_layer:
            text.num_hidden_layers = self.n_layer
        for part in (spec, text):
            vars(part).pop("quantization_config", None)
            if self.vocab_size < vocab_size and getattr(part, "pad_token_id", None) is not None:
                part.pad_token_id = 0
            if not self.tie_embeddings and getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False
        return spec

    def as_json(self, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
        spec = self.applied()
        for part in filter(None, [spec, *(getattr(spec, name) for name in spec.sub_configs)]):
            part.dtype = dtype
        return json.loads(spec.to_json_string()) | {"architectures": [_model_class(spec).__name__]}

    def typical_depth(self) -> int:
        """How many of the first blocks it takes to have one of each kind."""
        with torch.device("meta"):
            blocks = HFModel(self).blocks()
        lists = [value for value in vars(self.spec.get_text_config()).values() if isinstance(value, list)]
        parameters = [[name for name, _ in block.named_parameters()] for block in blocks]
        kinds = list(zip(parameters, *(value for value in lists if len(value) == len(blocks)), strict=True))
        return min(self.n_layer, max(2, 1 + max(map(kinds.index, kinds))))


def _model_class(spec: Any) -> Any:
    """Of a checkpoint that also holds a vision tower, the class that has the tower."""
    import transformers
    from transformers.models.auto import modeling_auto

    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(spec.model_type)
    with_tower = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(spec.model_type)
    named = (spec.architectures or ["ForCausalLM"])[0]
    if spec.is_encoder_decoder or not (causal or with_tower) or not named.endswith(_CAUSAL_ENDINGS):
        raise ValueError(f"{spec.architectures or spec.model_type} is no causal language model")
    return getattr(transformers, causal if named == causal or not with_tower else with_tower)


def _build(config: HFConfig) -> Any:
    """Without first values: a foreign model is always read from a folder."""
    from transformers.initialization import no_init_weights

    spec = config.applied()
    if getattr(spec.get_text_config(), "output_router_logits", False):
        spec.get_text_config().output_router_logits = False
    with no_init_weights(), quiet():
        model = _model_class(spec)._from_config(spec, dtype=torch.float32)
    model.tie_weights()
    return model.eval()


class HFModel(Model):
    inner: Any  # transformers' model

    def __init__(self, config: HFConfig) -> None:
        super().__init__()
        self.config, self.recompute = config, False
        inner = vars(self)["inner"] = _build(config)
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry] = vars(inner)[registry]  # shared, so that no name gets a prefix
        self.left_out = _leave_out_towers(inner)  # names of weights
        paths = {module: path for path, module in self.named_modules()}
        self.embedding_path, self.head_path = paths[inner.get_input_embeddings()], paths[inner.get_output_embeddings()]
        lists = (module for module in paths if isinstance(module, nn.ModuleList))
        self.blocks_path = paths[max(lists, key=lambda blocks: sum(one.numel() for one in blocks.parameters()))]
        for block in self.get_submodule(self.blocks_path).children():
            vars(block).update(is_block=True, forward=functools.partial(self._run_block, block.forward))
        self._arguments = set(inspect.signature(inner.forward).parameters)
        self._attend_apart()
        self._short_context, self._is_long = _short_context(inner.config), torch.tensor(False)
        for module in paths if self._short_context else ():
            if hasattr(module, "rope_type"):
                vars(module)["forward"] = functools.partial(self._rotate_apart, module.forward)
        self.train()

    @property
    def body(self) -> Any:
        """All that comes before the head."""
        return self.get_submodule(self.blocks_path.partition(".")[0])

    def train(self, mode: bool = True) -> "HFModel":
        """The model's own randomness stays off, so that DPO and GRPO compare like with like. `dropout` is ours."""
        super().train(False)
        self.training = mode
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p, module.training = self.config.dropout, mode
        return self

    def _run_block(self, forward: Callable, *arguments: Any, **options: Any) -> Any:
        if self.recompute and self.training:
            return recomputed(forward, *arguments, **options)
        return forward(*arguments, **options)

    def _rotate_apart(self, forward: Callable, x: Tensor, position_ids: Tensor, *rest: Any, **more: Any) -> Any:
        """LongRoPE picks its frequencies by the longest row. Here it runs both ways, and each sequence picks."""
        short = forward(x, position_ids.clamp(max=self._short_context - 1), *rest, **more)
        long = forward(x, F.pad(position_ids, (0, 1), value=self._short_context), *rest, **more)
        return tuple(torch.where(self._is_long[..., None], a[:, :-1], b) for a, b in zip(long, short, strict=True))

    def _long_sequences(self, inputs: Tensor, targets: Tensor | None, packing: Packing | None) -> Tensor:
        """Which tokens (B, T) or rows (B, 1) belong to a sequence that is past the short context."""
        if packing:
            sequences = (packing.positions == 0).flatten().cumsum(dim=0).view_as(inputs)
            return torch.isin(sequences, sequences[packing.positions >= self._short_context])
        real = torch.ones_like(inputs, dtype=torch.bool) if targets is None else targets != IGNORE
        return real[:, self._short_context :].any(dim=1, keepdim=True)

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor | None = None,
        packing: Packing | None = None,
        cache: KVCache | None = None,
        measure: Measure = nll,
        vocabulary: Tensor | None = None,
    ) -> Any:
        """As `Transformer.forward`. Rows are padded on the right, where no token sees it. No balance loss is taken."""
        if cache:
            return self._next_logits(inputs, cache)
        if self._short_context:
            self._is_long = self._long_sequences(inputs, targets, packing)
        options: dict[str, Any] = {"input_ids": inputs, "use_cache": False}
        if packing and len(packing.spans or []) > 1:  # transformers starts a new sequence wherever a position is 0
            options["position_ids"] = packing.positions
        if targets is None:
            return self.inner(**options).logits

        if "chunked loss" in self.switched_off:
            x, head = self.inner(**options).logits, nn.Identity().forward  # (B, T, V)
        else:
            output = self.body(**options)
            x, head = output[0], functools.partial(self._head, type(output))  # (B, T, D)
        places = packing.places if packing else torch.arange(targets.numel(), device=x.device)
        if vocabulary is not None:  # all logits are computed, and most are dropped
            head = functools.partial(_of_tokens, head, vocabulary)
        values = self.in_chunks(head, measure, x.flatten(0, 1), targets.flatten(), places, self.config.vocab_size)
        return values.unflatten(0, targets.shape), values.new_zeros(())

    def _head(self, output_class: type, x: Tensor) -> Tensor:
        """From (N, D) to (N, V), by the model's own forward pass without its body. So a cap or a scale is kept."""
        vars(self.body)["forward"] = lambda *arguments, **options: output_class(last_hidden_state=x[None])
        try:
            return self.inner(inputs_embeds=x[None], use_cache=False).logits[0]
        finally:
            del vars(self.body)["forward"]

    def _next_logits(self, inputs: Tensor, cache: KVCache) -> Tensor:
        """(B, 1, V). A recurrent state cannot be rewound, so all but a single next token is read from the start."""
        past: Any = cache.buffers.setdefault("past", _Past())  # type: ignore[arg-type]
        tokens = torch.cat([past.tokens[:, : cache.length], inputs], dim=1) if cache.length else inputs
        is_stale = inputs.size(1) > 1 or cache.length != past.tokens.size(1)
        if self._short_context:  # a row that grows past it turns all of its keys otherwise
            lengths = tokens.size(1) - (tokens.new_zeros(1, 1) if cache.padding is None else cache.padding)  # (B, 1)
            self._is_long = lengths > self._short_context
            is_stale = is_stale or bool((lengths == self._short_context + 1).any())
        if is_stale:
            past.state, inputs = None, tokens
        name = next(name for name in _CACHE_NAMES if name in self._arguments)
        options: dict[str, Any] = {"logits_to_keep": 1}
        if cache.padding is not None:
            positions = torch.arange(tokens.size(1), device=tokens.device) - cache.padding  # (B, S)
            options["attention_mask"] = (positions >= 0).long()
            options["position_ids"] = positions[:, -inputs.size(1) :].clamp(min=0)
        options = {key: value for key, value in options.items() if key in self._arguments}
        output = self.inner(input_ids=inputs, use_cache=True, **{name: past.state}, **options)
        past.state = next(output[name] for name in _CACHE_NAMES if name in output)
        past.tokens, cache.length = tokens, tokens.size(1)
        return output.logits[:, -1:]

    @property
    def uses_sdpa(self) -> bool:
        implementation = self.inner.config.get_text_config()._attn_implementation
        return implementation in ("sdpa", "flatlm") and self.inner.is_backend_compatible()

    def _attend_apart(self) -> None:
        """Attention over a packed row then costs what its sequences do, and not the square of the row."""
        from transformers import AttentionInterface, AttentionMaskInterface

        if self.uses_sdpa:
            AttentionInterface.register("flatlm", functools.partial(_attend_apart, AttentionInterface()["sdpa"]))
            AttentionMaskInterface.register("flatlm", AttentionMaskInterface()["sdpa"])
            self.inner.config.get_text_config()._attn_implementation = "flatlm"


def _short_context(spec: Any) -> int:
    """The length past which LongRoPE changes its frequencies, or 0 without LongRoPE."""
    rope = getattr(spec.get_text_config(), "rope_parameters", None) or {}
    kinds = (one for one in (rope, *rope.values()) if isinstance(one, dict) and one.get("rope_type") == "longrope")
    return min((one["original_max_position_embeddings"] for one in kinds), default=0)


def _of_tokens(head: Callable, tokens: Tensor, x: Tensor) -> Tensor:
    return head(x)[:, tokens]


def _attend_apart(sdpa: Callable, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
    """q, k and v are (B, H, T, head_dim)."""
    mask = rest[0] if rest else more.pop("attention_mask", None)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
        # Without a mask, transformers leaves heads grouped. Without flash, only the wasteful math kernel takes that.
        is_grouped = k.size(1) < q.size(1) and q.size(2) == k.size(2) > 1
        if mask is None and q.is_cuda and is_grouped and not has_flash(q):
            mask = torch.ones(1, 1, q.size(2), q.size(2), dtype=torch.bool, device=q.device).tril()
        return sdpa(module, q, k, v, mask, *rest[1:], **more)

    if mask is None or mask.shape != (1, 1, q.size(2), q.size(2)) or mask.dtype != torch.bool:
        return attend(q, k, v, mask)
    if not hasattr(mask, "sequences"):  # all blocks of a kind get the same mask
        vars(mask)["sequences"] = _sequences(mask)
    masks, lengths = zip(*vars(mask)["sequences"], strict=True)
    pieces = zip(q.split(lengths, dim=2), k.split(lengths, dim=2), v.split(lengths, dim=2), masks, strict=True)
    return torch.cat([attend(*piece)[0] for piece in pieces], dim=1), None


def _sequences(mask: Tensor) -> list[tuple[Tensor | None, int]]:
    """Each one's own mask, or None where that is plainly causal, and its length."""
    sees_previous = mask[0, 0].diagonal(-1).tolist()
    seen_keys = mask[0, 0].sum(dim=1).tolist()
    starts = [0, *(place for place, sees in enumerate(sees_previous, start=1) if not sees), len(seen_keys)]
    return [
        (None if seen_keys[end - 1] == end - start else mask[..., start:end, start:end], end - start)
        for start, end in itertools.pairwise(starts)
    ]


class _Past:
    """transformers' cache, as one of a KVCache's buffers."""

    def __init__(self) -> None:
        self.state: Any = None
        self.tokens = torch.empty(0, 0)  # (B, S): what the state has read

    def index_select(self, dim: int, rows: Tensor) -> "_Past":
        self.state.reorder_cache(rows)
        self.tokens = self.tokens[rows]
        return self


def _leave_out_towers(model: Any) -> list[str]:
    """Text needs no vision or audio tower. They take no memory, and are copied from the base when it is saved."""
    if model.config.get_text_config() is model.config:
        return []
    before, decoder, head = model.state_dict(), model.get_decoder(), model.get_output_embeddings()
    for parent in [module for module in model.modules() if module is not decoder and decoder in module.modules()]:
        for name, child in list(parent.named_children()):
            if not {decoder, head} & set(child.modules()):
                del parent._modules[name]
                vars(parent)[name] = child.to("meta")
    kept = model.state_dict()
    return [name for name in before if name not in kept]


@contextmanager
def quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Under the model's names, which the files may not have. They are mapped from the files, and cost no memory yet."""
    spec = HFConfig.read(folder).spec
    options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    if getattr(spec, "quantization_config", None):
        options["device_map"] = "cpu"  # type: ignore[assignment]
    with quiet(), torch.device("cpu"):
        model, report = _model_class(spec).from_pretrained(folder, config=spec, dtype="auto", **options)
    if report["missing_keys"]:  # transformers would start them at random
        raise ValueError(f"it lacks the weights {sorted(report['missing_keys'])[:3]}")
    return model.state_dict()


def as_stored(model: HFModel, weights: Iterable[tuple[str, Tensor]], stored: dict) -> Iterator[tuple[str, Tensor]]:
    """With the names and the layout of the family's own checkpoints, which other tools expect. A block at a time.

    `stored` reads the tensors in the base's files.
    """
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        whole = _build(model.config)
    for _, group in itertools.groupby(weights, key=lambda weight: re.findall(r"\d+", weight[0])[:1]):
        for name, tensor in revert_weight_conversion(whole, dict(group)).items():
            yield name, tensor.clone() if tensor._is_view() else tensor  # safetensors refuses shared memory
    # transformers passes over some stored weights on purpose, such as a head for drafting tokens.
    unread = (whole._keys_to_ignore_on_load_unexpected or []) if model.left_out else []
    yield from ((name, read()) for name, read in stored.items() if any(re.match(one, name) for one in unread))
