"""AdamW, and steps that keep chosen matrices orthogonal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import CenterNorm, NormalizedLinear, PatchConv
from ..models.inference import strict_arithmetic
from .config import OptimizerConfig
from .cuda_graph import is_capturing, side_by_side

# Muon's quintic (Jordan et al. 2024): it lifts small singular values fast, to between 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3


class OrthogonalAdamW(torch.optim.AdamW):
    """Fused AdamW, except in groups marked `orthogonal=True`, whose matrices stay (semi-)orthogonal.

    Those take Nesterov momentum (the first of `betas`), projected onto the manifold's tangent space and
    orthogonalised, and then one Newton-Schulz step back. Matrices of one shape move as one batch.
    They must start orthogonal. `direction_dtype` is the precision of the direction alone: the step back is in
    true float32, whatever TF32 and autocast are set to. For a CUDA graph, make each `lr` a tensor.
    """

    def __init__(
        self, params: Iterable[Any], direction_dtype: torch.dtype = torch.float32, **adamw: Any
    ) -> None:
        super().__init__(params, fused=True, **adamw)
        self.direction_dtype = direction_dtype
        # Let a gradient scaler unscale and skip for us: the fused kernel would do so for its own groups only.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups, rotations = self.param_groups, []
        device = groups[0]["params"][0].device if groups[0]["params"] else torch.device("cpu")
        for group in groups:
            group["capturable"] = is_capturing(device)  # the fused step always is, but warns if told in vain
            if group.get("orthogonal"):
                by_shape = defaultdict(list)
                for weight in group["params"]:
                    if weight.grad is not None:
                        by_shape[weight.shape].append(weight)
                for weights in by_shape.values():
                    rotations.append(partial(self._rotate, weights, group["lr"], group["betas"][0]))
        with strict_arithmetic(device):
            side_by_side(rotations, device)
        try:
            self.param_groups = [group for group in groups if not group.get("orthogonal")]
            super().step()
        finally:
            self.param_groups = groups
        return loss

    def _rotate(self, weights: list[Tensor], lr: Tensor | float, momentum: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight)}
        grads: list[Any] = [weight.grad for weight in weights]
        averages = [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        point = torch.stack(weights).flatten(2)
        grad = torch.stack(torch._foreach_lerp(grads, averages, momentum)).flatten(2)
        tall = point.shape[1] > point.shape[2]
        if tall:
            point, grad = point.mT, grad.mT

        grad, rough_point = grad.to(self.direction_dtype), point.to(self.direction_dtype)
        overlap = grad @ rough_point.mT
        tangent = torch.baddbmm(grad, overlap + overlap.mT, rough_point, alpha=-0.5)
        direction = orthogonalized(tangent, self.direction_dtype)
        point = point.addcmul(direction, -lr) if isinstance(lr, Tensor) else point.add(direction, alpha=-lr)
        point = torch.baddbmm(point, point @ point.mT, point, beta=1.5, alpha=-0.5)
        torch._foreach_copy_(weights, list((point.mT if tall else point).reshape(-1, *weights[0].shape)))


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of a batch of wide matrices towards 1."""
    linear, cubic, quintic = _QUINTIC
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-30)).to(dtype)
    for iteration in range(_ITERATIONS):
        gram = x @ x.mT
        square = gram @ gram
        if iteration == 0:  # the 8th Schatten norm is at hand, and far closer to the spectral one
            scale = torch.linalg.matrix_norm(square, keepdim=True).clamp_min(1e-30)
            x, gram, square = x * scale**-0.25, gram * scale**-0.5, square / scale
        x = torch.baddbmm(x, square.mul_(quintic).add_(gram, alpha=cubic), x, beta=linear)
    return x


def orthogonal_weights(model: nn.Module, config: OptimizerConfig) -> list[nn.Parameter]:
    if config.name != "orthogonal":
        return []
    return [module.weight for module in model.modules() if isinstance(module, PatchConv)]


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, dtype: torch.dtype, scales: Mapping[str, float] | None = None
) -> OrthogonalAdamW:
    """Group the weights. Each group's `peak_lr` is what the schedule scales.

    A weight named in `scales` moves as if it were stored divided by that figure.
    """
    orthogonal = set(orthogonal_weights(model, config))
    groups: list[dict[str, Any]] = [
        {"params": [], "peak_lr": config.lr},
        {"params": [], "peak_lr": config.lr if config.gain_lr is None else config.gain_lr},
        {"params": [], "peak_lr": config.orthogonal_lr, "orthogonal": True},
        {"params": [], "peak_lr": config.head_lr},
    ]
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            is_gain = name == "scale" or (isinstance(module, CenterNorm) and name == "weight")
            is_head = config.head_lr is not None and isinstance(module, NormalizedLinear)
            group = groups[3 if is_head else 2 if weight in orthogonal else int(is_gain)]
            if (scale := (scales or {}).get(f"{path}.{name}", 1)) != 1:
                weight.register_hook(partial(torch.mul, other=scale))  # for clipping, and Adam's epsilon
                decay = config.weight_decay / scale
                groups.append(
                    group := {"params": [], "peak_lr": group["peak_lr"] * scale, "weight_decay": decay}
                )
            group["params"].append(weight)
    return OrthogonalAdamW(
        [group for group in groups if group["params"]],
        direction_dtype=dtype,
        lr=config.lr,
        betas=(config.momentum, config.beta2),
        eps=config.epsilon,
        weight_decay=config.weight_decay,
    )
