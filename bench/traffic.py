"""The bytes that an eager step of the 124M shape moves outside matmuls and attention, beside nanoGPT's.

    python bench/traffic.py PATH/TO/nanoGPT

A small model on a GPU is bound by this traffic. It is counted on tensors without values, so no GPU is needed: each
operator reads its inputs and writes its outputs once. Norms and attention count as CUDA's fused kernels.
"""

import runpy
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from paired import ROOT
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(ROOT))

import model

ROWS, CONTEXT = 8, 1024
NOT_COUNTED = ("mm", "addmm", "bmm", "_unsafe_view", "detach", "empty", "empty_like", "device")
LOOKUPS = (
    "embedding",
    "index_select",
    "nll_loss_forward",
    "nll_loss_backward",
)  # they read few entries


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not (operator.is_view or name in NOT_COUNTED or "attention" in name):
            touched = tree_leaves(result if name in LOOKUPS else (args, result))
            tensors = [one for one in touched if isinstance(one, torch.Tensor)]
            self.bytes[name] += sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)
        return result


def megabytes_a_token(name: str, build: Callable[[], Any], loss_at: int) -> float:
    with FakeTensorMode(allow_non_fake_inputs=True):
        network, tokens = build(), torch.zeros(ROWS, CONTEXT, dtype=torch.long)
        with Traffic() as traffic:
            with torch.autocast("cpu", torch.bfloat16):
                loss = network(tokens, tokens)[loss_at].sum()
            loss.backward()
    sizes = {operator: size / tokens.numel() / 1e6 for operator, size in traffic.bytes.most_common()}
    largest = ", ".join(f"{operator} {size:.2f}" for operator, size in list(sizes.items())[:10])
    print(f"{name}: {sum(sizes.values()):.2f} MB a token ({largest})")
    return sum(sizes.values())


def main() -> None:
    peer = runpy.run_path(f"{sys.argv[1]}/model.py")
    theirs = megabytes_a_token("nanoGPT", lambda: peer["GPT"](peer["GPTConfig"](bias=False)), loss_at=1)
    config = model.ModelConfig(dim=768, n_layer=12, n_head=12, tie_embeddings=True, seq_len=CONTEXT, vocab_size=50304)
    with (
        mock.patch.object(F, "rms_norm", lambda x, shape, weight, eps: F.layer_norm(x, shape, weight, None, eps)),
        mock.patch.object(model, "sdpa", lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True)),
    ):
        for chunks, name in ((False, "flatlm"), (True, "flatlm, where memory is short")):
            with mock.patch.object(model.Model, "chunks_logits", chunks):
                print(f"  {megabytes_a_token(name, config.build, loss_at=0) / theirs:.2f} times nanoGPT's bytes")


if __name__ == "__main__":
    main()
