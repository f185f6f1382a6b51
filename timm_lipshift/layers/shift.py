"""Spatial mixing without weights."""

import torch
from timm.layers import register_notrace_module
from torch import Tensor

from ..errors import CertificationError
from ..proof import LayerBound, Size, provable
from . import fused
from .base import LipschitzLayer


@provable
@register_notrace_module
class Shift(LipschitzLayer):
    """Move `1 / divisions` of the channels one pixel each: left, right, up and down.

    The edge is filled with zeros or, if `circular`, with what left the other side.
    """

    def __init__(self, divisions: int = 12, circular: bool = False) -> None:
        super().__init__()
        if divisions < 4:
            raise ValueError(f"Four directions need at least four divisions; got {divisions}")
        self.divisions = divisions
        self.circular = circular

    def forward(self, x: Tensor) -> Tensor:
        if self.training and fused.applies(x):
            return fused.shift(x, x.shape[1] // self.divisions, self.circular)
        group = x.shape[1] // self.divisions
        parts = list(x.split([group, group, group, group, x.shape[1] - 4 * group], 1))
        for index in range(4):
            part, dim = parts[index], 3 - index // 2
            last = part.shape[dim] - 1
            kept, edge = part.narrow(dim, 1 - index % 2, last), part.narrow(dim, index % 2 * last, 1)
            if not self.circular:
                edge = torch.zeros_like(edge)
            parts[index] = torch.cat([edge, kept] if index % 2 == 1 else [kept, edge], dim)
        return torch.cat([part.permute(0, 2, 3, 1) for part in parts], 3).permute(0, 3, 1, 2)

    def prove(self, size: Size) -> LayerBound:
        if self.divisions < 4:
            raise CertificationError(f"it needs at least four divisions, and has {self.divisions}")
        return LayerBound(1.0, "permutation", size)

    def extra_repr(self) -> str:
        return f"divisions={self.divisions}, circular={self.circular}"
