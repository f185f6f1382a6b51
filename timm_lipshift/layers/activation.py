"""Activations that preserve norm."""

import torch
from timm.layers import register_notrace_module
from torch import Tensor

from ..errors import CertificationError
from ..proof import LayerBound, Size, provable
from . import fused
from .base import LipschitzLayer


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
