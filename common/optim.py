"""AdamW, Muon, Lion and Adafactor. Each is a plain function that updates a group of parameters.

Parameters may be sharded by rows: `local` is this process's part, and `whole` gathers all of it.

They do not build on `torch.optim`, whose first use imports the compiler: over a second of start-up.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common import orthogonal, sharding, tensors
from common.console import UserError
from common.settings import OptimizerSettings
from common.sharding import local, share, whole
from model import Model

Group = dict[str, Any]  # params, rule, lr, betas, weight_decay, exact, experts; in `step_if` also finite
State = dict[str, Tensor]  # what an optimizer remembers about one parameter
UNSHARDED = ("rows", "columns")  # state that every process holds whole; so is all that lacks its parameter's shape


class Defaults(NamedTuple):
    lr: float  # at width 512
    width_exponent: float  # the rate is multiplied by (512 / dim) to this power
    betas: list[float]
    weight_decay: float
    embedding_lr_ratio: float


DEFAULTS = {
    "muon": Defaults(0.02, 0.5, [0.9, 0.95], 0.01, 3.0),
    "adamw": Defaults(1.5e-3, 1.0, [0.9, 0.95], 0.1, 10.0),
    "lion": Defaults(4e-4, 1.0, [0.9, 0.99], 0.3, 10.0),
    "adafactor": Defaults(1.5e-3, 1.0, [0.0, 0.999], 0.1, 10.0),
}


def _buffers(name: str, like: list[Tensor], states: list[State]) -> list[Tensor]:
    for tensor, state in zip(like, states, strict=True):
        if name not in state:
            state[name] = torch.zeros_like(tensor)
    return [state[name] for state in states]


def adamw(params: list[Tensor], grads: list[Tensor], states: list[State], group: Group, step: int) -> None:
    """Loshchilov and Hutter 2019: p -= lr * mean / (sqrt(square) + eps), in PyTorch's fused kernel."""
    operands = (params, grads, _buffers("mean", params, states), _buffers("square", params, states))
    params, grads, means, squares = (list(map(local, operand)) for operand in operands)
    steps = [torch.zeros((), device=params[0].device) + step] * len(params)
    beta1, beta2 = group["betas"]
    options = {"lr": group["lr"], "beta1": beta1, "beta2": beta2, "eps": 1e-8, "weight_decay": group["weight_decay"]}
    if "finite" in group:
        options["found_inf"] = 1 - group["finite"]
    torch._fused_adamw_(params, grads, means, squares, [], steps, amsgrad=False, maximize=False, **options)


def muon(params: list[Tensor], grads: list[Tensor], states: list[State], group: Group, step: int) -> None:
    """Jordan et al. 2024: Nesterov momentum, with each matrix's singular values moved to about 1."""
    momentum, finite = group["betas"][0], group.get("finite")
    means, updates = list(map(local, _buffers("mean", params, states))), list(map(local, grads))
    torch._foreach_lerp_(means, updates, 1 - momentum if finite is None else [(1 - momentum) * finite] * len(means))
    torch._foreach_lerp_(updates, means, momentum)  # in place: `grads` now holds the updates
    if finite is not None:
        torch._foreach_mul_(updates, finite)
    for param, update, longer_side in orthogonal.updates(params, grads, group.get("experts", {}), group["exact"]):
        rate = group["lr"] * math.sqrt(longer_side / param.size(1))
        local(param).add_(share(update, param), alpha=-rate)


def lion(params: list[Tensor], grads: list[Tensor], states: list[State], group: Group, step: int) -> None:
    """Chen et al. 2023: p -= lr * sign(beta1 * mean + (1 - beta1) * grad)."""
    beta1, beta2 = group["betas"]
    for operands in zip(params, grads, _buffers("mean", params, states), strict=True):
        param, grad, mean = map(local, operands)
        param.add_(mean.lerp(grad, 1 - beta1).sign_(), alpha=-group["lr"])
        mean.lerp_(grad, 1 - beta2)


def adafactor(params: list[Tensor], grads: list[Tensor], states: list[State], group: Group, step: int) -> None:
    """Shazeer and Stern 2018: a matrix's second moments as the product of their row and column means.

    The rate is absolute, not relative to the weights: those that start at zero would barely move.
    """
    beta1, beta2 = group["betas"]
    blend = max(step**-0.8, 1 - beta2)

    def track(name: str, value: Tensor, state: State) -> Tensor:
        return _buffers(name, [value], [state])[0].lerp_(value, blend)

    for param, grad, state in zip(params, grads, states, strict=True):
        grad = torch.atleast_2d(whole(grad).to(param.device))  # of a single row, the product is exact
        square = grad.square() + 1e-30
        rows = track("rows", square.mean(dim=-1, keepdim=True), state)
        columns = track("columns", square.mean(dim=-2, keepdim=True), state)
        update = grad * (rows / rows.mean(dim=-2, keepdim=True)).rsqrt() * columns.rsqrt()
        update = share(update.view(param.shape) / update.square().mean().sqrt().clamp(min=1), param)
        if beta1:
            update = local(_buffers("mean", [param], [state])[0]).lerp_(update, 1 - beta1)
        local(param).add_(update, alpha=-group["lr"])


RULES: dict[str, Callable[..., None]] = {"adamw": adamw, "muon": muon, "lion": lion, "adafactor": adafactor}


class Optimizer:
    def __init__(self, param_groups: list[Group], lr: float) -> None:
        self.param_groups = param_groups
        self.lr = self.peak_lr = lr
        self.peak_rates = [float(group["lr"]) for group in param_groups]
        self.state: dict[Tensor, State] = defaultdict(dict)
        self.steps: Any = 0  # after `step_if`, a tensor on the device

    def set_lr(self, factor: float) -> None:
        self.lr = self.peak_lr * factor
        for group, peak in zip(self.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor

    def step(self) -> None:
        self.steps += 1
        for group in self.param_groups:
            self._update(group)

    def step_if(self, finite: Tensor) -> None:
        """A step that changes nothing where `finite` is 0 and not 1, so that the host need not know which it is."""
        self.steps = self.steps + finite
        for group in self.param_groups:
            self._update(group | {"finite": finite})

    @torch.no_grad()
    def _update(self, group: Group) -> None:
        if params := [param for param in group["params"] if param.grad is not None]:
            if group["weight_decay"] and group["rule"] != "adamw":  # whose kernel decays in the same pass
                decay = group["lr"] * group["weight_decay"] * group.get("finite", 1)
                torch._foreach_mul_(list(map(local, params)), 1 - decay)
            grads, states = [param.grad for param in params], [self.state[param] for param in params]
            RULES[group["rule"]](params, grads, states, group, self.steps)


class TorchOptimizer(Optimizer):
    """Any optimizer of torch.optim's kind, under the schedule. Its initial learning rates are the peak values."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner.param_groups, float(inner.param_groups[0]["lr"]))
        self.inner, self.state = inner, inner.state

    def step(self) -> None:
        self.steps += 1
        self.inner.step()


def is_linear(layer: nn.Module) -> bool:
    """torch's Linear, what LoRA puts in its place, or GPT-2's Conv1D."""
    return hasattr(layer, "in_features") or type(layer).__name__ == "Conv1D"


def _roles(model: Model) -> dict[Tensor, str]:
    """What a parameter is follows from the module that holds it, and never from its name. Most have no role."""
    roles: dict[Tensor, str] = {}
    for block in model.blocks():
        for layer in filter(is_linear, block.modules()):
            roles |= {param: "block matrix" for param in layer.parameters() if param.ndim == 2}
    as_head = set(model.head.parameters())  # a tied embedding learns as the head does
    for module in model.modules():
        if isinstance(module, nn.Embedding) or module is model.embedding:
            roles |= {param: "table" for param in module.parameters() if param not in as_head}
    return roles | model.parameter_roles()


def describe_groups(optimizer: Any, model: nn.Module) -> str:
    """For the summary: which optimizer, peak rate and weight decay each parameter gets."""
    names = {param: name.removesuffix(".weight").rpartition(".")[2] for name, param in model.named_parameters()}
    lines = []
    for group in optimizer.param_groups:
        rule = group.get("rule") or type(getattr(optimizer, "inner", optimizer)).__name__
        members = ", ".join(dict.fromkeys(names.get(param, "others") for param in group["params"]))
        lines.append(f"{rule} at {float(group['lr']):.3g}, decay {group.get('weight_decay', 0):.3g}: {members}")
    return "optimizer: " + "\n           ".join(lines)


def make_optimizer(model: Any, cfg: OptimizerSettings, fine_tuning: bool = False) -> Optimizer:
    if cfg.optimizer not in RULES:
        raise UserError(f"optimizer must be {' or '.join(RULES)}, not {cfg.optimizer!r}")
    default = DEFAULTS[cfg.optimizer]
    lr = default.lr * (512 / max(64, model.config.dim)) ** default.width_exponent
    if fine_tuning:  # trained weights bear a tenth of the rate; LoRA's best rate hardly depends on the width
        lr = max(default.lr / 3, lr / 3) if model.adapter else lr / 10
    default = default._replace(
        lr=lr * cfg.LR_SHARE, embedding_lr_ratio=1.0 if fine_tuning else default.embedding_lr_ratio
    )
    given = {name: value for name in Defaults._fields if (value := getattr(cfg, name, None)) is not None}
    lr, _, betas, weight_decay, embedding_ratio = default._replace(**given)
    roles = _roles(model)
    groups = defaultdict(list)
    for param in tensors.trained(model).values():
        role = roles.get(param)
        rule, ratio = str(cfg.optimizer), 1.0
        if rule == "muon" and role not in ("block matrix", "query"):
            rule, ratio = "adamw", cfg.adamw_lr_ratio
        if role in ("table", "position bias"):
            ratio = embedding_ratio  # its entries start at size 1
        if role == "query":
            ratio *= model.config.head_dim**-0.5  # T5 keeps the attention's scale in these weights
        # Dividing by the ratio makes all matrices shrink by the same lr * weight_decay a step.
        decay = weight_decay / ratio if param.ndim >= 2 and ratio and role != "position bias" else 0.0
        if role == "projector":
            rule, ratio, decay = "adamw", cfg.projector_lr / (lr or math.inf), 0.0
        groups[rule, ratio, decay].append(param)
    shared = {"exact": getattr(cfg, "dtype", "float32") == "float32", "experts": orthogonal.experts_of(model)}
    param_groups = []
    for (rule, ratio, decay), params in groups.items():
        group = {"params": params, "rule": rule, "lr": lr * ratio, "weight_decay": decay}
        param_groups.append(group | shared | {"betas": betas if rule == cfg.optimizer else cfg.adamw_betas})
    return Optimizer(param_groups, lr)


def clip_and_step(optimizer: Optimizer, scaler: torch.amp.GradScaler, grad_clip: float, wait: bool = True) -> Any:
    """Unscale, clip, step and clear the gradients. Returns their norm; if that is not finite, no weight moves.

    Without `wait`, a CUDA GPU decides all this by itself where it can, and the norm is a tensor that stays there.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    grads = [param.grad for param in params if param.grad is not None]
    # The scaler is shown only the norm. It overflows if any shard's gradient did, so all processes agree.
    norm: Any = sharding.norm(grads)
    holder = torch.zeros_like(norm)
    holder.grad = norm
    scaler.unscale_(SimpleNamespace(param_groups=[{"params": [holder]}]))  # type: ignore[arg-type]
    is_plain = type(optimizer) is Optimizer and not sharding.is_sharded(grads[0])
    if (
        not wait
        and norm.is_cuda
        and is_plain
        and all(one["rule"] in ("adamw", "muon") for one in optimizer.param_groups)
    ):
        _step_on_device(optimizer, grads, norm, scaler, grad_clip)
    elif math.isfinite(norm := norm.item()):
        factor = (grad_clip / norm if norm > grad_clip > 0 else 1.0) / scaler.get_scale()
        if factor != 1:
            torch._foreach_mul_(list(map(local, grads)), factor)
        optimizer.step()
    scaler.update()
    for param in params:
        # Under DDP a gradient is a view of a bucket. Dropping it would make the next step allocate a second copy.
        in_bucket = param.grad is not None and not sharding.is_sharded(param) and param.grad._is_view()
        param.grad = param.grad.zero_() if in_bucket else None
    return norm


def _step_on_device(
    optimizer: Optimizer, grads: list[Tensor], norm: Tensor, scaler: torch.amp.GradScaler, grad_clip: float
) -> None:
    one = torch.ones_like(norm)
    clipping = (grad_clip / norm).clamp(max=1) if grad_clip else one
    finite = norm.isfinite()
    torch._foreach_mul_(grads, (clipping / scaler.scale(one)).where(finite, 0))
    for grad in grads:
        grad.nan_to_num_()  # zero times infinity
    optimizer.step_if(finite.float())
