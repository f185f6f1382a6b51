"""Convolutions."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch
import torch.nn.functional as F
from timm.layers import register_notrace_module
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, convolution_bound, matrix_norm
from ..bounds.arithmetic import frobenius_up
from ..bounds.convolution import frequency_flops
from ..proof import LayerBound, Size, provable
from ..proof.limits import require_affordable_map
from . import fused, winograd
from .base import LipschitzLayer, weights

CENTRE_TAP = "centre tap"
"""The method for a 3x3 kernel that is zero elsewhere, and so is one matrix for each pixel."""

_ABOUT_TO_BE_LOADED = ContextVar("about_to_be_loaded", default=False)


@contextmanager
def kernels_about_to_be_loaded(loaded: bool) -> Iterator[None]:
    """Start each LiResConv as the identity meanwhile. Orthogonal starts would be most of a load's time."""
    token = _ABOUT_TO_BE_LOADED.set(loaded)
    try:
        yield
    finally:
        _ABOUT_TO_BE_LOADED.reset(token)


def orthogonal_(weight: Tensor) -> None:
    """`nn.init.orthogonal_` for any floating-point type."""
    if not weight.is_meta:
        with torch.no_grad():
            weight.copy_(nn.init.orthogonal_(torch.empty_like(weight, dtype=torch.float32)))


def identity_(weight: Tensor) -> None:
    """`nn.init.dirac_` for a square 1x1 kernel, without its loop over the channels."""
    if not weight.is_meta:
        nn.init.eye_(weight.data[:, :, 0, 0])


def kernel_bound(kernel: Enclosure, size: Size) -> tuple[float, str]:
    """Bound a zero-padded 3x3 convolution, or its centre tap alone, and name the method."""
    if kernel.value.shape[2] == 1:
        return matrix_norm(kernel[:, :, 0, 0]), CENTRE_TAP
    return convolution_bound(kernel, size[1], size[2])


@torch.jit.unused
def _convolves_image_by_image(x: Tensor) -> bool:
    return x.is_cuda and not torch.backends.cudnn.enabled


@torch.jit.unused
def conv3x3_as_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same terms as a zero-padded convolution, summed in one matrix product for the whole batch."""
    patches = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)
    return F.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


def _conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if fused.applies(x) and _convolves_image_by_image(x):
        return conv3x3_as_product(x, weight, bias)
    return F.conv2d(x, weight, bias, padding=1)


def _rounding_of_tap(matrix: Tensor, bias: Tensor | None, positions: int) -> Rounding:
    return Rounding.of_linear(matrix, bias, positions, gain=matrix_norm(Enclosure(matrix, matrix.abs())))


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
    """`x + scale * conv3x3(x)`, zero-padded, and bounded as the one convolution it is (Hu et al. 2023).

    With `centre_apart`, eval mode sums the centre tap and the bias apart from the other taps. Where those are
    far smaller, one running sum could swallow them, and allowing for that would take most of each radius.
    """

    def __init__(
        self,
        channels: int,
        scale: float = 0.2,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        centre_apart: bool = False,
    ) -> None:
        super().__init__()
        self.centre_apart = centre_apart
        self.weight = nn.Parameter(torch.empty(channels, channels, 3, 3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))
        self.scale = nn.Parameter(torch.full((channels,), float(scale), device=device, dtype=dtype))
        (nn.init.zeros_ if _ABOUT_TO_BE_LOADED.get() else orthogonal_)(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and fused.applies(x) and winograd.pays(x):
            mixed = winograd.conv3x3(x, self.weight) + self.bias[:, None, None]
        elif self.centre_apart and not self.training:
            centre = self.weight[:, :, 1:2, 1:2]
            mixed = F.linear(x.permute(0, 2, 3, 1), centre.flatten(1)).permute(0, 3, 1, 2)
            mixed = mixed + _conv3x3(x, self.weight - F.pad(centre, (1, 1, 1, 1)), None)
            mixed = mixed + self.bias[:, None, None]
        else:
            mixed = _conv3x3(x, self.weight, self.bias)
        return torch.addcmul(x, self.scale[:, None, None], mixed)

    def is_matrix(self) -> bool:
        """Say whether the kernel is zero outside its centre tap."""
        if self.weight.shape[2:] != (3, 3) or self.weight[:1, :, 0].any():  # a dense one shows at once
            return False
        return bool(self.weight.count_nonzero() == self.weight[:, :, 1, 1].count_nonzero())

    def taps(self, channels: int) -> Enclosure:
        """Give the [out, in, 3, 3] kernel, or its centre tap as [out, in, 1, 1] if that is all of it."""
        if self.weight.shape == (channels, channels, 3, 3) and self.is_matrix():
            return Enclosure.exact(self.weight[:, :, 1:2, 1:2])
        return weights(self.weight, channels, channels, 3, 3)

    def kernel(self, channels: int, taps: Enclosure | None = None) -> Enclosure:
        """Give the [out, in, 3, 3] kernel of `I + scale * conv`, or one shaped as the given `taps`."""
        taps = taps or weights(self.weight, channels, channels, 3, 3)
        identity = F.pad(torch.eye(channels)[:, :, None, None], (taps.value.shape[2] // 2,) * 4)
        return Enclosure.exact(identity) + weights(self.scale, channels).reshape(-1, 1, 1, 1) * taps

    def rounding(self, size: Size, taps: Enclosure | None = None) -> Rounding:
        taps = taps or self.taps(size[0])
        matrix, bias, positions = self._affine(size, taps)
        # Each pixel enters nine patches, which triples the norm, unless only the centre counts.
        if taps.value.shape[2] == 1:
            product = _rounding_of_tap(matrix, bias, positions)
        elif self.centre_apart:
            others = taps.value.flatten(2).index_fill(2, torch.tensor(4), 0).flatten(1)
            product = _rounding_of_tap(taps.value[:, :, 1, 1], None, positions)
            product = product.plus(Rounding.of_linear(3 * others, None, positions))
            offset = frobenius_up(bias) * math.sqrt(positions)
            product = product.then(Rounding.of(math.prod(size), offset=offset))
        else:
            product = Rounding.of_linear(3 * matrix, bias, positions)
        whole = product.then(Rounding.of(math.prod(size), self._largest_scale(size))).plus_input()
        if taps.value.shape[2] != 1:
            return whole
        # Where the tap cancels the skip, the errors of both remain, but what passes through is their sum.
        return replace(whole, gain=kernel_bound(self.kernel(size[0], taps), size)[0] + whole.slope)

    def worst_case(self, size: Size, taps: Enclosure | None = None) -> WorstCase:
        matrix, bias, positions = self._affine(size, taps or self.taps(size[0]))
        product = replace(WorstCase.of_linear(3 * matrix, bias, positions), roundings=9 * size[0] + 1)
        return product.then(WorstCase(1, self._largest_scale(size))).plus_input()

    def _affine(self, size: Size, taps: Enclosure) -> tuple[Tensor, Tensor, int]:
        return taps.value.flatten(1), weights(self.bias, size[0]).value, size[1] * size[2]

    def _largest_scale(self, size: Size) -> float:
        return float(weights(self.scale, size[0]).magnitude.max())

    def frequency_work(self, size: Size) -> float:
        if self.is_matrix():
            return 0.0
        require_affordable_map(*size[1:])
        return frequency_flops(*size)

    def prove(self, size: Size) -> LayerBound:
        taps = self.taps(size[0])
        norm, method = kernel_bound(self.kernel(size[0], taps), size)
        return LayerBound(
            norm, method, size, self.rounding(size, taps), worst_case=self.worst_case(size, taps)
        )

    def extra_repr(self) -> str:
        return str(len(self.weight))
