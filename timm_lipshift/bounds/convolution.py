"""Proven norms of zero-padded 3x3 convolutions."""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from .arithmetic import frobenius_up, gamma, rescaled, round_up
from .banded import banded_norm
from .enclosure import Enclosure
from .matrix import largest_norm

# The frequency bound is loose by up to 70% on maps this small, so they are worth any cost.
_ALWAYS_BANDED_PIXELS = 16
_MOST_BANDED_PIXELS = 256
_MOST_BANDED_FLOPS = 2.5e10


def convolution_method(channels: int, height: int, width: int) -> Literal["banded", "frequency"]:
    """Say which operator is proven at this size, so that training can aim at the same one."""
    pixels, bandwidth = height * width, 2 * min(height, width) + 2
    affordable = pixels <= _MOST_BANDED_PIXELS and pixels * bandwidth**2 * channels**3 <= _MOST_BANDED_FLOPS
    return "banded" if pixels <= _ALWAYS_BANDED_PIXELS or affordable else "frequency"


def frequency_flops(channels: int, height: int, width: int) -> float:
    """Count the operations that grow with the map: for each frequency, a Gram matrix and its factor."""
    if convolution_method(channels, height, width) == "banded":
        return 0.0
    return (height + 1) * ((width + 1) // 2 + 1) * 19.0 * channels**3


def convolution_norm(kernel: Enclosure, height: int, width: int) -> float:
    """Bound the norm of a zero-padded convolution, with an [out, in, 3, 3] kernel, on a map."""
    return convolution_bound(kernel, height, width)[0]


def convolution_bound(kernel: Enclosure, height: int, width: int) -> tuple[float, str]:
    """Give `convolution_norm`, and the method that proved it."""
    # On a map one pixel thin, the outer taps meet only padding.
    used = torch.ones(3, 3, dtype=torch.float64)
    if height == 1:
        used[::2] = 0
    if width == 1:
        used[:, ::2] = 0
    unit, scale = rescaled(kernel.value * used)
    norm, method = 0.0, "zero"
    if unit.any():
        unit = _narrowed(unit)
        method = convolution_method(unit.shape[1], height, width)
        norm = (banded_norm if method == "banded" else frequency_norm)(unit, height, width)
    # A convolution's norm is at most the sum over its nine taps, so three times its Frobenius norm.
    return round_up(norm * scale + 3 * kernel.error_norm()), method


def _narrowed(kernel: Tensor) -> Tensor:
    """Give a kernel of the same norm with the fewest inputs: drop unused channels, and take the adjoint."""
    in_use = kernel.flatten(2).any(2)
    kernel = kernel[in_use.any(1)][:, in_use.any(0)]
    return kernel.transpose(0, 1).flip(2, 3).contiguous() if len(kernel) < kernel.shape[1] else kernel


def frequency_norm(kernel: Tensor, height: int, width: int) -> float:
    """Bound the norm through the circular convolution on a grid one larger each way.

    That one holds the zero-padded convolution as a submatrix. On the map's own grid it would not.
    """
    # Each of a symbol's entries sums nine taps times a sine or cosine that is itself off by some ulps.
    symbol_error = gamma(256) * 3 * frobenius_up(kernel)
    return round_up(largest_norm(_symbols(kernel, height + 1, width + 1)) + symbol_error)


def tap_angles(rows: int, columns: int) -> Tensor:
    """Give the nine taps' phases at each frequency of a grid, leaving out most conjugate frequencies."""
    offsets = torch.arange(-1, 2, dtype=torch.float64)
    down = torch.arange(rows, dtype=torch.float64)[:, None] * offsets / rows
    across = torch.arange(columns // 2 + 1, dtype=torch.float64)[:, None] * offsets / columns
    return (2 * math.pi * (down[:, None, :, None] + across[None, :, None, :])).reshape(-1, 9)


def _symbols(kernel: Tensor, rows: int, columns: int) -> Iterator[Tensor]:
    """Yield each frequency's complex matrix as the real one that has the same singular values."""
    taps = kernel.flatten(0, 1).flatten(1).T.contiguous()
    for angles in tap_angles(rows, columns):
        real, imaginary = (torch.stack([angles.cos(), angles.sin()]) @ taps).view(2, *kernel.shape[:2])
        yield torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
