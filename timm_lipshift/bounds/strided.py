"""Proven norms of convolutions with any kernel, stride, dilation and groups."""

import math
from itertools import product
from typing import NamedTuple

from torch import Tensor

from .arithmetic import frobenius_up, rescaled, round_up
from .convolution import convolution_bound
from .enclosure import Enclosure
from .frequency import frequency_norm


class Axis(NamedTuple):
    """Along one side, tap t of output o reads pixel `o * stride + t * dilation - before`."""

    pixels: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    circular: bool = False
    """Reads wrap around, and are otherwise zero outside the map. It needs `is_periodic`."""

    @property
    def is_periodic(self) -> bool:
        """Whether, with wrapped reads, the outputs are distinct rows of a circular convolution."""
        return self.pixels % self.stride == 0 and self.outputs <= self.pixels // self.stride

    @property
    def cells(self) -> int:
        return -(-self.pixels // self.stride)

    def reads(self) -> list[tuple[int, int, int]]:
        """List (tap, offset, phase): the tap reads cell `o + offset` of the pixels in that phase.

        Taps that meet only zero padding are left out.
        """
        found = [(t, *divmod(t * self.dilation - self.before, self.stride)) for t in range(self.taps)]
        return [
            (tap, offset, phase)
            for tap, offset, phase in found
            if self.circular
            or (offset > -self.outputs and max(offset, 0) * self.stride + phase < self.pixels)
        ]

    def grid(self) -> int:
        """Give a period on which a circular convolution holds this one as a submatrix.

        It has room for all cells and all outputs, and no read of padding wraps around onto a cell.
        """
        offsets = [offset for _, offset, _ in self.reads()]
        if len(set(offsets)) <= 1:
            return 1  # every frequency has the same matrix, but for a factor of modulus 1
        if self.circular:
            return self.cells
        return max(self.cells - min(*offsets, 0), self.outputs + max(*offsets, 0))


def most_windows(taps: int, stride: int, dilation: int = 1) -> int:
    """Bound the windows that hold one pixel: the taps that can meet it lie `stride / gcd` apart."""
    return -(-taps // (stride // math.gcd(stride, dilation)))


def coarse_norm(kernel: Enclosure) -> float:
    """Bound a matrix or a zero-padded convolution, also on absolute values, by the sum over its taps."""
    taps = math.prod(kernel.value.shape[2:])
    return round_up(math.sqrt(taps) * (frobenius_up(kernel.magnitude) + kernel.error_norm()))


def strided_flops(kernel: Enclosure, groups: int, *axes: Axis) -> float:
    """Count the operations that `strided_bound` takes by frequency."""
    phases = math.prod(len({phase for *_, phase in axis.reads()}) for axis in axes)
    short, long = sorted((len(kernel.value) // groups, kernel.value.shape[1] * phases))
    frequencies = math.prod(axis.grid() for axis in axes[:-1]) * (axes[-1].grid() // 2 + 1)
    return frequencies * groups * 19.0 * short**2 * long


def strided_bound(kernel: Enclosure, groups: int, *axes: Axis) -> tuple[float, str]:
    """Bound the convolution with an [out, in / groups, *taps] kernel, and name the method.

    Moving the pixels of each phase of the stride into channels of their own changes no norm, and leaves a
    convolution of stride 1. That is a submatrix of a circular one, whose norm is its worst frequency's.
    """
    assert all(axis.is_periodic for axis in axes if axis.circular)
    taps, offsets = _by_phase(kernel.value, *axes)
    # The kernel's own error is a convolution too, of norm at most the sum over its taps.
    error = math.sqrt(math.prod(axis.taps for axis in axes)) * kernel.error_norm()
    if not taps.any():
        return round_up(error), "zero"
    is_small = len(axes) == 2 and max(abs(offset) for pair in offsets for offset in pair) <= 1
    if is_small and len(offsets) > 1 and groups == 1 and not any(axis.circular for axis in axes):
        square = taps.new_zeros(*taps.shape[1:], 3, 3)
        for tap, (y, x) in zip(taps, offsets, strict=True):
            square[:, :, y + 1, x + 1] = tap
        sides = (max(axis.cells, axis.outputs) for axis in axes)
        norm, method = convolution_bound(Enclosure(square, square.abs()), *sides)
        return round_up(norm + error), method
    unit, scale = rescaled(taps)
    norm = frequency_norm(unit, offsets, [axis.grid() for axis in axes], groups)
    return round_up(norm * scale + error), "frequency" if len(offsets) > 1 else "cholesky"


def _by_phase(kernel: Tensor, *axes: Axis) -> tuple[Tensor, list[tuple[int, ...]]]:
    """Give the taps of stride 1, [offsets, out, in * phases], and their offsets. Nothing is added up."""
    # Each read is a tap, an offset and a phase, with one number of each for every axis.
    reads = [tuple(zip(*read, strict=True)) for read in product(*(axis.reads() for axis in axes))]
    offsets, phases = (sorted({read[part] for read in reads}) for part in (1, 2))
    taps = kernel.new_zeros(len(offsets), *kernel.shape[:2], len(phases))
    for tap, offset, phase in reads:
        taps[offsets.index(offset), :, :, phases.index(phase)] = kernel[:, :, *tap]
    return taps.flatten(2), offsets
