"""Proven norms of convolutions with any kernel, stride, dilation and groups."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import eigenvalue_bound, frobenius_up, gamma, rescaled, round_up
from .convolution import convolution_bound
from .enclosure import Enclosure

_ENTRIES_PER_BATCH = 2**20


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


def strided_flops(kernel: Enclosure, groups: int, down: Axis, across: Axis) -> float:
    """Count the operations that `strided_bound` takes by frequency."""
    phases = math.prod(len({phase for *_, phase in axis.reads()}) for axis in (down, across))
    short, long = sorted((len(kernel.value) // groups, kernel.value.shape[1] * phases))
    return down.grid() * (across.grid() // 2 + 1) * groups * 19.0 * short**2 * long


def strided_bound(kernel: Enclosure, groups: int, down: Axis, across: Axis) -> tuple[float, str]:
    """Bound the convolution with an [out, in / groups, height, width] kernel, and name the method.

    Moving the pixels of each phase of the stride into channels of their own changes no norm, and leaves a
    convolution of stride 1. That is a submatrix of a circular one, whose norm is its worst frequency's.
    """
    assert all(axis.is_periodic for axis in (down, across) if axis.circular)
    taps, offsets = _by_phase(kernel.value, down, across)
    # The kernel's own error is a convolution too, of norm at most the sum over its taps.
    error = math.sqrt(down.taps * across.taps) * kernel.error_norm()
    if not taps.any():
        return round_up(error), "zero"
    is_small = max(abs(offset) for pair in offsets for offset in pair) <= 1
    if is_small and len(offsets) > 1 and groups == 1 and not (down.circular or across.circular):
        square = taps.new_zeros(*taps.shape[1:], 3, 3)
        for tap, (y, x) in zip(taps, offsets, strict=True):
            square[:, :, y + 1, x + 1] = tap
        sides = (max(axis.cells, axis.outputs) for axis in (down, across))
        norm, method = convolution_bound(Enclosure(square, square.abs()), *sides)
        return round_up(norm + error), method
    unit, scale = rescaled(taps)
    norm = _worst_frequency(unit, offsets, groups, down.grid(), across.grid())
    return round_up(norm * scale + error), "frequency" if len(offsets) > 1 else "cholesky"


def _by_phase(kernel: Tensor, down: Axis, across: Axis) -> tuple[Tensor, list[tuple[int, int]]]:
    """Give the taps of stride 1, [offsets, out, in * phases], and their offsets. Nothing is added up."""
    pairs = list(product(down.reads(), across.reads()))
    offsets = sorted({(y[1], x[1]) for y, x in pairs})
    phases = sorted({(y[2], x[2]) for y, x in pairs})
    taps = kernel.new_zeros(len(offsets), *kernel.shape[:2], len(phases))
    for y, x in pairs:
        taps[offsets.index((y[1], x[1])), :, :, phases.index((y[2], x[2]))] = kernel[:, :, y[0], x[0]]
    return taps.flatten(2), offsets


def _worst_frequency(
    taps: Tensor, offsets: list[tuple[int, int]], groups: int, rows: int, columns: int
) -> float:
    """Prove each group's matrix at each frequency as `largest_norm` does, many at a time."""
    count, outputs, inputs = taps.shape
    y, x = torch.tensor(offsets).T
    # Conjugate frequencies have the same norm. Whole turns come off exactly, so angles err by some ulps.
    down = (torch.arange(rows)[:, None] * y % rows).double() / rows
    across = (torch.arange(columns // 2 + 1)[:, None] * x % columns).double() / columns
    angles = 2 * math.pi * (down[:, None] + across).flatten(0, 1)
    shift, largest = 0.125, 0.0
    for batch in angles.split(max(1, _ENTRIES_PER_BATCH // (outputs * inputs))):
        real, imaginary = (
            (wave @ taps.flatten(1)).view(-1, outputs // groups, inputs)
            for wave in (batch.cos(), batch.sin())
        )
        if len(angles) > 1:  # the real matrix with the complex one's singular values
            real = torch.cat([torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)], 1)
        wide = real if real.shape[1] <= real.shape[2] else real.mT
        grams = wide @ wide.mT
        if not _are_below(grams, shift):
            proposal, slack = max(shift, float(torch.linalg.eigvalsh(grams).max())), 2.0**-32
            while not _are_below(grams, shift := proposal * (1 + slack)):
                slack *= 64
        gram_error = gamma(wide.shape[2]) * float(grams.diagonal(0, 1, 2).sum(1).max())
        largest = max(largest, round_up(math.sqrt(eigenvalue_bound(shift, wide.shape[1]) + gram_error)))
    return round_up(largest + gamma(count + 256) * math.sqrt(count) * frobenius_up(taps))


def _are_below(grams: Tensor, shift: float) -> bool:
    shifted = -grams
    shifted.diagonal(0, 1, 2).add_(shift)
    factors, info = torch.linalg.cholesky_ex(shifted)
    pivots = factors.diagonal(0, 1, 2)
    return not info.any() and bool(((pivots > 0) & pivots.isfinite()).all())
