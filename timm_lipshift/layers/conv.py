"""Convolutions."""

import math

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, convolution_bound, matrix_norm
from ..bounds.convolution import frequency_flops
from . import fused, winograd
from .base import LayerBound, LipschitzLayer, Size, provable, weights
from .limits import MOST_CONVOLVED_PIXELS, require_within


def orthogonal_(weight: Tensor) -> None:
    """`nn.init.orthogonal_` for any floating-point type."""
    if not weight.is_meta:
        with torch.no_grad():
            weight.copy_(nn.init.orthogonal_(torch.empty_like(weight, dtype=torch.float32)))


@provable
@register_notrace_module
class PatchConv(LipschitzLayer):
    """A convolution whose stride is its kernel size: one matrix, applied to each patch. It starts orthogonal.

    A map that does not divide into patches is padded with zeros, below and on the right.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        patch_size: int = 1,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = (out_channels, in_channels, patch_size, patch_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(out_channels, device=device, dtype=dtype)) if bias else None
        orthogonal_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_to_patches(x, self.bias)

    def linear_part(self, x: Tensor) -> Tensor:
        return self._apply_to_patches(x, None)

    def _apply_to_patches(self, x: Tensor, bias: Tensor | None) -> Tensor:
        batch, channels, height, width = x.shape
        patch = self.weight.shape[2]
        rows, columns = (height + patch - 1) // patch, (width + patch - 1) // patch
        x = x.permute(0, 2, 3, 1)
        if rows * patch != height or columns * patch != width:
            x = F.pad(x, (0, 0, 0, columns * patch - width, 0, rows * patch - height))
        x = x.reshape(batch, rows, patch, columns, patch * channels).transpose(2, 3)
        x = x.reshape(batch * rows * columns, patch * patch * channels)
        x = F.linear(x, self.weight.permute(0, 2, 3, 1).flatten(1), bias)
        return x.view(batch, rows, columns, self.weight.shape[0]).permute(0, 3, 1, 2)

    def output_size(self, size: Size) -> Size:
        patch = self.weight.shape[2]
        return len(self.weight), math.ceil(size[1] / patch), math.ceil(size[2] / patch)

    def kernel(self, size: Size) -> Enclosure:
        """Give the [out, in, rows, columns] taps that meet more than padding."""
        patch = self.weight.shape[2]
        return weights(self.weight, len(self.weight), size[0], patch, patch)[:, :, : size[1], : size[2]]

    def rounding(self, size: Size) -> Rounding:
        return Rounding.of_linear(*self._affine(size))

    def worst_case(self, size: Size) -> WorstCase:
        return WorstCase.of_linear(*self._affine(size))

    def _affine(self, size: Size) -> tuple[Tensor, Tensor | None, int]:
        channels, height, width = self.output_size(size)
        bias = None if self.bias is None else weights(self.bias, channels).value
        return self.kernel(size).value.flatten(1), bias, height * width

    def prove(self, size: Size) -> LayerBound:
        norm = matrix_norm(self.kernel(size).reshape(len(self.weight), -1))
        return LayerBound(
            norm, "cholesky", self.output_size(size), self.rounding(size), worst_case=self.worst_case(size)
        )

    def extra_repr(self) -> str:
        outputs, inputs, patch, _ = self.weight.shape
        return f"{inputs}, {outputs}, patch_size={patch}, bias={self.bias is not None}"


@provable
@register_notrace_module
class LiResConv(LipschitzLayer):
    """`x + scale * conv3x3(x)`, zero-padded, and bounded as the one convolution it is (Hu et al. 2023)."""

    def __init__(
        self,
        channels: int,
        scale: float = 0.2,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, channels, 3, 3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))
        self.scale = nn.Parameter(torch.full((channels,), float(scale), device=device, dtype=dtype))
        orthogonal_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and fused.applies(x) and winograd.pays(x):
            mixed = winograd.conv3x3(x, self.weight) + self.bias[:, None, None]
        else:
            mixed = F.conv2d(x, self.weight, self.bias, padding=1)
        return torch.addcmul(x, self.scale[:, None, None], mixed)

    def kernel(self, channels: int) -> Enclosure:
        """Give the [out, in, 3, 3] kernel of `I + scale * conv`."""
        identity = Enclosure.exact(F.pad(torch.eye(channels)[:, :, None, None], (1, 1, 1, 1)))
        scale = weights(self.scale, channels).reshape(-1, 1, 1, 1)
        return identity + scale * weights(self.weight, channels, channels, 3, 3)

    def rounding(self, size: Size) -> Rounding:
        scale = Rounding.of(math.prod(size), self._largest_scale(size))
        return Rounding.of_linear(*self._affine(size)).then(scale).plus_input()

    def worst_case(self, size: Size) -> WorstCase:
        return (
            WorstCase.of_linear(*self._affine(size))
            .then(WorstCase(1, self._largest_scale(size)))
            .plus_input()
        )

    def _affine(self, size: Size) -> tuple[Tensor, Tensor, int]:
        channels, height, width = size
        matrix = weights(self.weight, channels, channels, 3, 3).value.flatten(1)
        # Each pixel enters nine patches, which triples the norm.
        return 3 * matrix, weights(self.bias, channels).value, height * width

    def _largest_scale(self, size: Size) -> float:
        return float(weights(self.scale, size[0]).magnitude.max())

    def frequency_work(self, size: Size) -> float:
        channels, height, width = size
        what = f"Use smaller images. A 3x3 convolution would be proven on {height}x{width}, too many pixels"
        require_within(height * width, MOST_CONVOLVED_PIXELS, what)
        return frequency_flops(channels, height, width)

    def prove(self, size: Size) -> LayerBound:
        norm, method = convolution_bound(self.kernel(size[0]), size[1], size[2])
        return LayerBound(norm, method, size, self.rounding(size), worst_case=self.worst_case(size))

    def extra_repr(self) -> str:
        return str(len(self.weight))
