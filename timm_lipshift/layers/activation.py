"""Activations. `MaxMin` and `PartialAbs` preserve norm, which ordinary ones do not."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor

from ..bounds.entrywise import CURVES, counted_roundings, curve_roundings
from ..errors import CertificationError
from ..proof import LayerBound, Size, provable
from . import fused
from .base import LipschitzLayer

ORDINARY: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "relu": (F.relu, 1.0),
    "relu6": (F.relu6, 1.0),
    "leaky_relu": (F.leaky_relu, 1.0),
    "elu": (F.elu, 1.0),
    "tanh": (torch.tanh, CURVES["tanh"].gain),
    "sigmoid": (torch.sigmoid, CURVES["sigmoid"].gain),
    "gelu": (F.gelu, CURVES["gelu"].gain),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), CURVES["gelu"].gain),
    "silu": (F.silu, CURVES["silu"].gain),
    "mish": (F.mish, CURVES["mish"].gain),
    "hard_swish": (F.hardswish, CURVES["hardswish"].gain),
    "hard_sigmoid": (F.hardsigmoid, CURVES["hardsigmoid"].gain),
}
"""Each ordinary activation under timm's name for it, with its steepest slope."""


@provable
@register_notrace_module
class MaxMin(LipschitzLayer):
    """Sort each pair of channels (i, i + C/2): the larger first (Anil et al. 2019)."""

    input_ranks = (1, 3)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and fused.applies(x):
            return fused.sort_pairs(x)
        first, second = x.chunk(2, 1)
        return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], 1)

    def prove(self, size: Size) -> LayerBound:
        if size[0] % 2:
            raise CertificationError(f"it needs an even number of channels, and gets {size[0]}")
        return LayerBound(1.0, "permutation", size)


@provable
@register_notrace_module
class PartialAbs(LipschitzLayer):
    """Take the absolute value of a leading fraction of the channels, and pass the rest (LipNeXt's beta-Abs).

    At one half this is MaxMin between two rotations, at less cost.
    """

    input_ranks = (1, 3)

    def __init__(self, fraction: float = 0.5) -> None:
        super().__init__()
        if not 0 < fraction <= 1:
            raise ValueError(f"The fraction of channels to fold must be in (0, 1]; got {fraction}")
        self.fraction = float(fraction)

    def forward(self, x: Tensor) -> Tensor:
        # A product with constant signs is exact, and has the cheapest backward pass.
        signs = x.detach().sign()
        signs[:, int(x.shape[1] * self.fraction) :] = 1
        return x * signs

    def prove(self, size: Size) -> LayerBound:
        return LayerBound(1.0, "sign change", size)

    def extra_repr(self) -> str:
        return f"fraction={self.fraction}"


@provable
@register_notrace_module
class Activation(LipschitzLayer):
    """An ordinary activation by its name, such as "relu" or "gelu". Its bound is its steepest slope."""

    input_ranks = (1, 3)

    def __init__(self, name: str) -> None:
        super().__init__()
        if name not in ORDINARY:
            raise ValueError(f"The activation must be one of {', '.join(ORDINARY)}; got {name!r}")
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return _activated(self.name, x)

    def prove(self, size: Size) -> LayerBound:
        slope, entries = ORDINARY[self.name][1], math.prod(size)
        if self.name in ("relu", "relu6"):
            return LayerBound(slope, "slope", size)
        if self.name == "leaky_relu":
            rounding, worst_case = counted_roundings(entries, 2, slope)
        else:
            rounding, worst_case = curve_roundings(entries, max(slope, 1))
        return LayerBound(slope, "slope", size, rounding, worst_case=worst_case)

    def extra_repr(self) -> str:
        return self.name


@torch.jit.ignore
def _activated(name: str, x: Tensor) -> Tensor:
    return ORDINARY[name][0](x)
