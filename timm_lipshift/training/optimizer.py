"""AdamW, steps that keep chosen matrices orthogonal, and the rates that suit a model's weights."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError
from ..layers import CenterNorm, NormalizedHead, NormalizedLinear, PatchConv
from ..layers.blocks import Block, PatchEmbed, PatchMerge, has_placed_gain, is_placed
from ..models import CertifiedModel
from ..networks import CertifiableNetwork
from ..proof.inference import strict_arithmetic
from ..proof.integrity import is_built_in
from .config import OptimizerConfig, TrainConfig, flatten, with_values
from .graphs import is_capturing, side_by_side

# Muon's quintic (Jordan et al. 2024): it lifts small singular values fast, to between 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3

_RATES = ("lr", "gain_lr", "head_lr", "orthogonal_lr")
_SETTINGS = ("name", *_RATES, "momentum", "beta2", "epsilon", "weight_decay")
# `lr` and `orthogonal_lr`, by the kind of step.
_FRESH_RATES = {"orthogonal": (3e-3, 0.02), "adamw": (1e-3, 0.02)}
_FINE_TUNING_RATES = {"orthogonal": (1e-3, 0.005), "adamw": (3e-5, 0.02)}
_NEW_HEAD_LR = 1e-3
# A run's rates fall to nothing. A user's loop may hold them, so its orthogonal fine-tuning steps are smaller.
_UNSCHEDULED_DIVISOR = {"orthogonal": 5, "adamw": 1}
_GRADIENT_HOOKS = WeakIdKeyDictionary()

# float16 rounding moves a singular value by about 1e-3. Orthogonal steps repair this much in a few steps.
_ORTHOGONAL_WITHIN = 0.02


class OrthogonalAdamW(torch.optim.AdamW):
    """Fused AdamW, except in groups marked `orthogonal=True`, whose matrices stay (semi-)orthogonal.

    Those take Nesterov momentum (the first of `betas`), projected onto the manifold's tangent space and
    orthogonalised, and then one Newton-Schulz step back. Matrices of one shape move as one batch.
    They must start orthogonal. `direction_dtype` is the precision of the direction alone: the step back is in
    true float32, whatever TF32 and autocast are set to. For a CUDA graph, make each `lr` a tensor.

    A group's `lr_factor` multiplies its `lr` within the step, where no scheduler can overwrite it.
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
        scaled = [
            each | {"lr": each["lr"] * each["lr_factor"]} if "lr_factor" in each else each for each in groups
        ]
        for group in scaled:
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
            self.param_groups = [group for group in scaled if not group.get("orthogonal")]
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


def create_optimizer(
    model: nn.Module,
    config: OptimizerConfig | None = None,
    *,
    direction_dtype: torch.dtype = torch.float32,
    scales: Mapping[str, float] | None = None,
    **settings: Any,
) -> OrthogonalAdamW:
    """Give an optimiser that suits the model's weights as they are now, so load them first.

    Orthogonal matrices stay orthogonal, trained weights take smaller steps, and placed ones step in
    proportion to their scale and keep their zeros. All groups show one `lr`, which any scheduler may set;
    their own rates keep their ratios to it.

    Args:
        model: It may be compiled, or wrapped for several processes.
        config: A run's settings, in place of the defaults. Each group's `lr` is then its own rate, which the
            caller sets from its `peak_lr`.
        direction_dtype: As in `OrthogonalAdamW`.
        scales: Each weight's scale by name, in place of those found. Its gradient is multiplied by that.
        settings: `name`, `lr`, `gain_lr`, `head_lr`, `orthogonal_lr`, `momentum`, `beta2`, `epsilon` and
            `weight_decay`, as in a config. Rates that are left out move with `lr`.
    """
    model, uses_defaults = unwrapped(model), config is None
    for key in settings.keys() - _SETTINGS:
        raise InputError(f"create_optimizer has no setting {key!r}; it takes {', '.join(_SETTINGS)}")
    config = _changed(config or _defaults(model, settings), settings)
    # A run checks the weights that it fine-tunes, and our families start orthogonal.
    is_unchecked = "name" in settings or not is_built_in(model)
    if config.name == "orthogonal" and is_unchecked and not is_orthogonal(model):
        raise InputError(
            "This model has a PatchConv that is not orthogonal, and orthogonal steps would destroy it. "
            "Set the optimizer's name to adamw"
        )
    scales = weight_scales(model) if scales is None else scales
    optimizer = build_optimizer(model, config, direction_dtype, scales)
    if uses_defaults:
        for group in optimizer.param_groups:
            group["lr_factor"] = group["peak_lr"] / config.lr
        blocks = (layer for layer in model.modules() if isinstance(layer, Block))
        keeps_zeros = scales or any(is_placed(block.scale, block.skip_gain) for block in blocks)
        for name, weight in model.named_parameters():
            if keeps_zeros and not name.endswith("bias"):
                _hook_gradient(weight, scales.get(name, 1), keeps_zeros=True)
    return optimizer


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, dtype: torch.dtype, scales: Mapping[str, float] | None = None
) -> OrthogonalAdamW:
    """Give the optimiser of just these settings. Unlike `create_optimizer`, it chooses and checks nothing."""
    scales = scales or {}
    for name, weight in model.named_parameters():
        _hook_gradient(weight, scales.get(name, 1), keeps_zeros=False)
    return OrthogonalAdamW(
        _groups(model, config, scales),
        direction_dtype=dtype,
        lr=config.lr,
        betas=(config.momentum, config.beta2),
        eps=config.epsilon,
        weight_decay=config.weight_decay,
    )


def fine_tuning_rates(name: str, model: nn.Module) -> dict[str, float]:
    """Give the rates of a run that starts from this trained model, with this kind of step."""
    lr, orthogonal_lr = _FINE_TUNING_RATES[name]
    rates = {"lr": lr, "head_lr": _NEW_HEAD_LR}
    if name == "orthogonal":
        rates["orthogonal_lr"] = orthogonal_lr
    if any(isinstance(layer, Block) for layer in model.modules()):
        # Every step that an inactive block's scale takes, either way, raises the bound.
        rates["gain_lr"] = _FINE_TUNING_RATES["adamw"][0]
    return rates


def _defaults(model: nn.Module, settings: Mapping[str, Any]) -> OptimizerConfig:
    given = _changed(OptimizerConfig(), settings)
    name = given.name
    if "name" not in settings:
        kinds = set(map(type, model.modules()))
        name = "orthogonal" if PatchConv in kinds and Block not in kinds and is_orthogonal(model) else "adamw"
    lr, orthogonal_lr = _FRESH_RATES[name]
    if is_trained(model):
        lr, orthogonal_lr = (rate / _UNSCHEDULED_DIVISOR[name] for rate in _FINE_TUNING_RATES[name])
    factor = given.lr / lr if "lr" in settings else 1
    # Every rate is named, so that the groups stay the same when a loop resumes.
    values: dict[str, Any] = dict.fromkeys(_RATES, lr * factor) | {"orthogonal_lr": orthogonal_lr * factor}
    if any(isinstance(layer, NormalizedHead) and layer.is_fresh() for layer in model.modules()):
        values["head_lr"] = max(values["head_lr"], _NEW_HEAD_LR * factor)
    if name == "adamw":
        del values["orthogonal_lr"]
    else:  # less than a run's: without a schedule the weights swing, and the running means lag
        values["momentum"] = 0.8
    return _changed(OptimizerConfig(name=name, beta2=0.99, weight_decay=0), {**values, **settings})


def _changed(config: OptimizerConfig, settings: Mapping[str, Any]) -> OptimizerConfig:
    return with_values(TrainConfig(optimizer=config), flatten(settings, "optimizer.")).optimizer


def _groups(model: nn.Module, config: OptimizerConfig, scales: Mapping[str, float]) -> list[dict[str, Any]]:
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
    for path, weight in model.named_parameters():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        is_gain = name == "scale" or (isinstance(module, CenterNorm) and name == "weight")
        is_head = config.head_lr is not None and isinstance(module, NormalizedLinear)
        group = groups[3 if is_head else 2 if weight in orthogonal else int(is_gain)]
        if (scale := scales.get(path, 1)) != 1:
            decay = config.weight_decay / scale
            groups.append(group := {"params": [], "peak_lr": group["peak_lr"] * scale, "weight_decay": decay})
        group["params"].append(weight)
    return [group for group in groups if group["params"]]


def _hook_gradient(weight: Tensor, scale: float, keeps_zeros: bool) -> None:
    """Scale it for clipping, and for Adam's epsilon. A second optimiser must not do so twice."""
    if earlier := _GRADIENT_HOOKS.pop(weight, None):
        earlier.remove()
    if weight.requires_grad and (keeps_zeros or scale != 1):
        hook = partial(_where_in_use, weight, scale) if keeps_zeros else partial(torch.mul, other=scale)
        _GRADIENT_HOOKS[weight] = weight.register_hook(hook)


def _where_in_use(weight: Tensor, scale: float, gradient: Tensor) -> Tensor:
    """A placed model's quick proof, and its small allowance for rounding, rest on its exact zeros."""
    return (gradient * scale).masked_fill_(weight == 0, 0)


def unwrapped(model: nn.Module) -> CertifiedModel | CertifiableNetwork:
    """Look through `torch.compile` and the wrappers for several devices."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
        return unwrapped(inner)
    if not isinstance(model, CertifiedModel | CertifiableNetwork):
        raise InputError(
            f"A {type(model).__name__} has no proven bound to train for. Give one of our models, or "
            "wrap a network with timm_lipshift.certifiable"
        )
    if isinstance(model, CertifiableNetwork):
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("This network has no weights to train: none requires a gradient")
    elif not isinstance(model.head.fc, NormalizedLinear):
        raise InputError("This model has no classifier to train: build it with num_classes above 0")
    return model


def is_trained(model: nn.Module) -> bool:
    """The biases of this package's layers all start at zero."""
    biases = (getattr(layer, "bias", None) for layer in model.modules() if is_built_in(layer))
    return any(bias is not None and bias.any() for bias in biases)


def is_orthogonal(model: nn.Module) -> bool:
    matrices = (layer.weight.flatten(1) for layer in model.modules() if isinstance(layer, PatchConv))
    return all(
        (torch.linalg.svdvals(matrix.detach().cpu().float()) - 1).abs().max() <= _ORTHOGONAL_WITHIN
        for matrix in matrices
    )


@torch.no_grad()
def weight_scales(model: nn.Module) -> dict[str, float]:
    """Give a power of two for each weight that is not on the scale of 1, if the model needs any.

    Weights that were placed without skip gains span 2^-48 to 2^12, which Adam's even steps would wreck.
    """
    scales: dict[str, float] = {}
    activations, is_uneven = 1.0, False
    for name, layer in model.named_modules():
        if isinstance(layer, Block):
            gain = _power_of_two(1 + layer.scale.abs())
            scales |= {f"{name}.norm.bias": activations, f"{name}.conv.bias": activations}
            scales[f"{name}.scale"], activations = gain, activations * gain
            if has_placed_gain(layer.scale):
                scales[f"{name}.conv.weight"], is_uneven = _entry_of_a_unit_row(layer.conv.weight), True
        elif isinstance(layer, PatchEmbed | PatchMerge) or (isinstance(layer, NormalizedHead) and is_uneven):
            gain = _power_of_two(layer.get_parameter("norm.weight").abs())
            activations *= gain
            scales |= {f"{name}.norm.weight": gain, f"{name}.norm.bias": activations}
            if not isinstance(layer, NormalizedHead):
                scales[f"{name}.conv.weight"] = _entry_of_a_unit_row(layer.conv.weight)
    return scales if is_uneven else {}


def _power_of_two(magnitudes: Tensor) -> float:
    return 2.0 ** round(math.log2(float(magnitudes.max()) or 1))


def _entry_of_a_unit_row(kernel: Tensor) -> float:
    return 2.0 ** -round(math.log2(kernel[0].numel()) / 2)
