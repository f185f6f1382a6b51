"""Proven norms of zero-padded 3x3 convolutions."""

from itertools import product
from typing import Literal

import torch
from torch import Tensor

from .arithmetic import rescaled, round_up
from .banded import banded_norm
from .enclosure import Enclosure
from .frequency import angles_of, frequency_norm

_OFFSETS = list(product((-1, 0, 1), repeat=2))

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
        unit = _with_fewest_inputs(unit)
        method = convolution_method(unit.shape[1], height, width)
        norm = (banded_norm if method == "banded" else circular_norm)(unit, height, width)
    # A convolution's norm is at most the sum over its nine taps, so three times its Frobenius norm.
    return round_up(norm * scale + 3 * kernel.error_norm()), method


def _with_fewest_inputs(kernel: Tensor) -> Tensor:
    """Give a kernel of the same norm with the fewest inputs: drop unused channels, and take the adjoint."""
    in_use = kernel.flatten(2).any(2)
    kernel = kernel[in_use.any(1)][:, in_use.any(0)]
    return kernel.transpose(0, 1).flip(2, 3).contiguous() if len(kernel) < kernel.shape[1] else kernel


def circular_norm(kernel: Tensor, height: int, width: int) -> float:
    """Bound the norm through the circular convolution on a grid one larger each way.

    That one holds the zero-padded convolution as a submatrix. On the map's own grid it would not.
    """
    return frequency_norm(kernel.flatten(2).permute(2, 0, 1), _OFFSETS, (height + 1, width + 1))


def tap_angles(rows: int, columns: int) -> Tensor:
    """Give the nine taps' phases at each frequency of a grid, leaving out most conjugate frequencies."""
    return angles_of(_OFFSETS, (rows, columns))
