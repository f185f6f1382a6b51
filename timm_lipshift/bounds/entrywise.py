"""The slopes of activations, and the gains of poolings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .arithmetic import gamma, round_up
from .joint import Slopes
from .rounding import Rounding
from .worst_case import WorstCase

CURVES = {
    "tanh": Slopes(0, 1),
    "sigmoid": Slopes(0, 0.25),
    "gelu": Slopes(-0.129, 1.129),  # the extremes are 1.12890, and 1.12899 for its tanh form
    "silu": Slopes(-0.1, 1.1),  # 1.09984
    "mish": Slopes(-0.113, 1.089),  # -0.11253 and 1.08850
    "hardswish": Slopes(-0.5, 1.5),
    "hardsigmoid": Slopes(0, round_up(1 / 6)),
    "log_sigmoid_forward": Slopes(0, 1),
}
"""Activations without arguments that are not computed exactly."""

Roundings = tuple[Rounding, WorstCase]


def counted_roundings(entries: int, count: int, gain: float, offset: float = 0.0) -> Roundings:
    """Model an operation with `count` roundings on the way to each entry, all of which may go one way."""
    return Rounding.of(entries, gain, offset, biased=count), WorstCase(count, gain, offset)


def curve_roundings(entries: int, gain: float, height: float = 1.0, more: int = 0) -> Roundings:
    """Model a function from a maths library, whose error is a multiple of `gain * |x| + height`.

    The exact path assumes a multiple of 2^-41, which is some thousand times what such libraries reach.
    `more` counts the roundings of any arithmetic around it.
    """
    offset = height * math.sqrt(entries)
    return Rounding.of(entries, gain, offset, biased=14 + more), WorstCase(4096 + more, gain, offset)


def with_jump(roundings: Roundings, slope: float, floor: float) -> Roundings:
    """Allow for a step of up to `slope * s + floor` between an operation and a continuous one."""
    model, worst_case = roundings
    unit = gamma(worst_case.roundings) / 2
    return (
        replace(model, slope=model.slope + slope, floor=model.floor + floor),
        replace(worst_case, gain=worst_case.gain + slope / unit, offset=worst_case.offset + floor / unit),
    )


def softmax_roundings(entries: int, terms: int, is_log: bool) -> Roundings:
    """Model a softmax over so many terms. It takes off their maximum first, and then sums exponentials."""
    gain, height = (2 + 2 * math.sqrt(terms), 1 + math.log(terms)) if is_log else (1.0, 1.0)
    return curve_roundings(entries, gain, height, terms)


def root_roundings(entries: int, count: int, gain: float, peak: float, constant: float) -> Roundings:
    """Model the root of a weighted sum of squares, where no value exceeds `peak` times the largest square.

    Each sum also holds up to `constant`. Nothing cancels, so the error is relative, but for the root of what
    underflow takes from the sum.
    """
    model, worst_case = counted_roundings(entries, count, gain, math.sqrt(entries * constant))
    lost = math.sqrt(entries * count * peak) * 2.0**-63
    return Rounding(gain, 0.0, model.slope, model.floor + lost, 2.0**60 * math.sqrt(peak)), worst_case


def largest_sums(pool: Callable[[Tensor], Tensor], shape: Sequence[int]) -> tuple[float, float]:
    """Bound the largest row sum and column sum of a linear map with no negative entry.

    Its norm is at most the root of their product (Schur's test).
    """
    with torch.enable_grad():
        ones = torch.ones(*shape, dtype=torch.float64, requires_grad=True)
        rows = pool(ones)
        (columns,) = torch.autograd.grad(rows.sum(), ones)
    up = 1 + gamma(ones.numel() + rows.numel() + 4)
    return float(rows.detach().max()) * up, float(columns.max()) * up


def most_adaptive_windows(pixels: int, outputs: int) -> int:
    """Count the windows of an adaptive pooling that hold one pixel, along one side."""
    counts = torch.zeros(pixels, dtype=torch.int64)
    for index in range(outputs):
        counts[index * pixels // outputs : -(-(index + 1) * pixels // outputs)] += 1
    return int(counts.max())


def copying_gain(origins: Tensor) -> float:
    """Bound a map that only copies entries: `origins` numbers the source of each from 1; 0 is none."""
    copies = torch.bincount(origins.flatten().long(), minlength=2)[1:].max()
    return root_up(int(copies))


def root_up(count: float) -> float:
    return 1.0 if count == 1 else round_up(math.sqrt(count))
