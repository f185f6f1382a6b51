"""The norm of a circular convolution, which is that of its worst frequency."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .arithmetic import frobenius_up, gamma, round_up
from .matrix import largest_norm

_ENTRIES_PER_BATCH = 2**16  # more would leave the cache


def frequency_norm(
    taps: Tensor, offsets: Sequence[Sequence[int]], grid: Sequence[int], groups: int = 1
) -> float:
    """Bound the convolution that has these [offsets, out, in / groups] taps, on a grid that wraps around.

    The taps are float64, rescaled to entries near 1.
    """
    # Each entry of a frequency's matrix sums taps times a sine or cosine that is itself off by some ulps.
    error = gamma(len(taps) + 256) * math.sqrt(len(taps)) * frobenius_up(taps)
    return round_up(largest_norm(_matrices(taps, angles_of(offsets, grid), groups)) + error)


def angles_of(offsets: Sequence[Sequence[int]], grid: Sequence[int]) -> Tensor:
    """Give each tap's phase at each frequency. Conjugate ones have the same norm, so most are left out."""
    counts = [*grid[:-1], grid[-1] // 2 + 1]
    turns = torch.zeros(1, len(offsets), dtype=torch.float64)
    for along, count, side in zip(torch.tensor(offsets).T, counts, grid, strict=True):
        # Whole turns come off exactly, so that an angle errs by some ulps only.
        turns = (turns[:, None] + (torch.arange(count)[:, None] * along % side).double() / side).flatten(0, 1)
    return 2 * math.pi * turns


def _matrices(taps: Tensor, angles: Tensor, groups: int) -> Iterator[Tensor]:
    """Yield each group's complex matrix at each frequency, as the real one with the same singular values."""
    (_, outputs, inputs), flat = taps.shape, taps.flatten(1).contiguous()
    for batch in angles.split(max(1, _ENTRIES_PER_BATCH // (outputs * inputs))):
        real, imaginary = (
            (wave @ flat).view(-1, outputs // groups, inputs) for wave in (batch.cos(), batch.sin())
        )
        if len(angles) == 1:  # the frequency zero
            yield real
        else:
            yield torch.cat([torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)], 1)
