"""Edits that researchers make, each as a file and pairs of old and new text. The manual's are read from it."""

import re
import shutil
from typing import NamedTuple

from helpers import ROOT


class Edit(NamedTuple):
    file: str
    changes: list  # of (old, new)
    settings: dict = {}
    slower: set = set()  # what the model check switches off


def _from_manual():
    for section in (ROOT / "docs/make-it-yours.md").read_text(encoding="utf-8").split("\n## ")[1:]:
        changes = [
            ["".join(line[1:] for line in diff.splitlines(True) if line[0] in (sign, " ")) for sign in "-+"]
            for diff in re.findall(r"```diff\n(.*?)```", section, flags=re.DOTALL)
        ]
        settings = dict(re.findall(r"it with `--(\w+)=(\w+)`", section))
        yield section.partition("\n")[0], Edit(re.search(r"in\s`([\w/]+\.py)`", section)[1], changes, settings)


def after(line, added):
    return line, line + added


def field(line):
    return after("    n_layer: int = 4  # transformer blocks\n", f"    {line}\n")


def apply(edit, folder):
    """Copy the code to `folder`, and edit it there."""
    shutil.copytree(ROOT / "common", folder / "common")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, folder)
    (folder / "tests").mkdir()
    for name in ("helpers.py", "warm.py", "edited_stages.py"):
        shutil.copy(ROOT / "tests" / name, folder / "tests")
    source = (folder / edit.file).read_text(encoding="utf-8")
    for old, new in edit.changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / edit.file).write_text(source, encoding="utf-8")


EMBEDDING = "        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim)\n"
HEAD = "        self.lm_head = Linear(config.dim, config.vocab_size, bias=False)\n"
O_PROJ = "        self.o_proj = Linear(config.n_head * head_dim, config.dim, bias=False)\n"
ATTEND = "        y = self.attend(q, k, v, layout)  # (B, T, H, head_dim)\n"
DROPOUT = "        x = self.dropout(x)  # (B, T, D)\n"
MLP_INPUT = "        y = self.mlp(self.post_attention_layernorm(x))\n"
OPTIMIZER = "make_optimizer(model, cfg, fine_tuning=bool(cfg.init_from))"
SHAMPOO = """def shampoo(params, grads, states, group, step):
    for p, g, state in zip(params, grads, states):
        if p.ndim == 2:
            left = _buffers("left", [g @ g.T], [state])[0].lerp_(g @ g.T, 0.1)
            g = torch.linalg.solve(left + 1e-4 * torch.eye(len(left)), g)
        p.add_(g / (g.square().mean().sqrt() + 1e-9), alpha=-group["lr"])


RULES["lion"] = shampoo


class Optimizer:
"""

MANUAL = dict(_from_manual())
MANUAL["A second head"] = MANUAL["A second head"]._replace(slower={"prefix sharing"})
OTHERS = {
    "an attention gate": Edit(
        "model.py",
        [
            after(O_PROJ, "        self.gate = Linear(config.dim, config.n_head)\n"),
            after(ATTEND, "        y = y * self.gate(x).sigmoid()[..., None]\n"),
        ],
    ),
    "a growing batch": Edit(
        "pretrain.py",
        [("batch_size_at(step, run.total_steps, cfg))", "cfg.batch_size // 2 if step <= 5 else cfg.batch_size)")],
    ),
    "a cap in the loss": Edit(
        "model.py",
        [
            ("    return F.cross_entropy(logits, t", "    return F.cross_entropy(2 * torch.tanh(logits / 2), t"),
            ("self.logits(x[:, -1:] if cache else x)", "2 * torch.tanh(self.logits(x[:, -1:] if cache else x) / 2)"),
        ],
    ),
    "a capped head": Edit(
        "model.py",
        [
            after(
                "class MLP(nn.Module):\n",
                "    class Capped(Linear):\n"
                "        def forward(self, x):\n"
                "            return 5 * torch.tanh(super().forward(x) / 5)\n\n",
            ),
            (HEAD, HEAD.replace("Linear", "MLP.Capped")),
        ],
    ),
    "LayerNorm and GELU": Edit(
        "model.py",
        [
            ("        self.gate_proj = Linear(dim, hidden_dim, bias=False)\n", ""),
            ("F.silu(self.gate_proj(x)) * self.up_proj(x)", "F.gelu(self.up_proj(x))"),
            ("input_layernorm = RMSNorm(", "input_layernorm = nn.LayerNorm("),
            ("self.norm = RMSNorm(", "self.norm = nn.LayerNorm("),
        ],
    ),
    "positions that ignore the layout": Edit(
        "model.py",
        [
            after(EMBEDDING, "        self.wpe = nn.Embedding(config.seq_len, config.dim)\n"),
            after(DROPOUT, "        x = x + self.wpe(torch.arange(x.size(1)) + (cache.length if cache else 0))\n"),
        ],
        slower={"packing", "prompt padding"},
    ),
    "a window inside attend, on by default": Edit(
        "model.py",
        [
            field("window: int = 8"),
            after(O_PROJ, "        self.window = config.window\n"),
            (
                "        if layout.spans and layout.rule",
                "        keys = torch.arange(k.size(2))\n"
                "        near = keys > keys[-q.size(2) :, None] - self.window\n"
                "        return sdpa(q, k, v, layout.mask & near).transpose(1, 2)\n"
                "        if layout.spans and layout.rule",
            ),
        ],
        slower={"prefix sharing"},
    ),
    "a second loss added to the balance": Edit(
        "model.py",
        [
            after(HEAD, HEAD.replace("lm_head", "mtp_head")),
            (
                "        x = x.flatten(0, 1)  # (B * T, D)\n",
                "        if self.training:\n"
                "            later = self.mtp_head(x[:, :-1]).flatten(0, 1).float()\n"
                "            balance = balance + F.cross_entropy(later, targets[:, 1:].flatten(), reduction='sum')\n"
                "        x = x.flatten(0, 1)\n",
            ),
        ],
        slower={"prefix sharing"},
    ),
    "value embeddings and U-net skips": Edit(
        "model.py",
        [
            after(
                O_PROJ,
                "        self.value_embed = nn.Embedding(config.vocab_size, config.n_kv_head * head_dim)\n"
                "        self.lora_lambdas = nn.Parameter(torch.tensor([0.5, 0.5]))\n",
            ),
            after(
                "        v = self.v_proj(x).view(heads)\n",
                "        looked_up = self.value_embed(layout.ids).view(heads)\n"
                "        v = self.lora_lambdas[0] * v + self.lora_lambdas[1] * looked_up\n",
            ),
            after("    _mask: Tensor | None = None\n", "    ids: Any = None\n"),
            after(EMBEDDING, "        self.skip = nn.Parameter(torch.ones(1, config.dim))\n"),
            ('cache: "KVCache | None") -> tuple[Tensor, list[Tensor]]:', "cache, ids=None):"),
            after(DROPOUT, "        layouts, first = [replace(layout, ids=ids) for layout in layouts], x\n"),
            ("return self.norm(x), routings", "return self.norm(x + self.skip * first), routings"),
            ("self.embed(inputs), packing, cache)", "self.embed(inputs), packing, cache, inputs)"),
        ],
    ),
    "ternary weights in every linear layer": Edit(
        "model.py",
        [
            ("from torch.nn import Linear\n", ""),
            (
                "class Attention(nn.Module):\n",
                "class Linear(nn.Linear):\n"
                "    def forward(self, x):\n"
                "        scale = self.weight.abs().mean().clamp(min=1e-5)\n"
                "        ternary = (self.weight / scale).round().clamp(-1, 1) * scale\n"
                "        return F.linear(x, self.weight + (ternary - self.weight).detach(), self.bias)\n\n\n"
                "class Attention(nn.Module):\n",
            ),
        ],
    ),
    "a bare torch optimizer": Edit(
        "pretrain.py",
        [
            (OPTIMIZER, "torch.optim.AdamW(model.parameters(), lr=3e-3)"),
            ("optimizer.set_lr(lr_factor(", "optimizer.param_groups[0]['lr'] = optimizer.lr = 3e-3 * (lr_factor("),
        ],
    ),
    "state in another shape": Edit("common/optim.py", [("class Optimizer:\n", SHAMPOO)], {"optimizer": "lion"}),
}
