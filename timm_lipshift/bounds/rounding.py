"""A model of the rounding in a float32 forward pass. It is tested, not proven."""

import math
from dataclasses import dataclass

from torch import Tensor

from .arithmetic import frobenius_up, rescaled
from .matrix import used_part

_UNIT_ROUNDOFF = 2.0**-24
_SMALLEST_NORMAL = 2.0**-126  # what a number can lose to underflow, also where subnormals are flushed
SAFE_MAGNITUDE = 2.0**120
"""Terms below this leave their partial sums room before float32 overflows."""


@dataclass(frozen=True)
class Rounding:
    """For an input of norm s, an operation's terms reach `gain * s + offset`, its error `slope * s + floor`.

    No value on the way exceeds `peak * max(s, 1)`. Operations compose one by one, never fused: large terms
    that cancel still leave their error behind.
    """

    gain: float = 1.0
    offset: float = 0.0
    slope: float = 0.0
    floor: float = 0.0
    peak: float = 1.0

    @classmethod
    def of(
        cls, entries: int, gain: float = 1.0, offset: float = 0.0, terms: int = 1, biased: int = 0
    ) -> "Rounding":
        """Model an operation that writes `entries` numbers, each a sum of `terms` products and a bias.

        Errors add up as a random walk, except for the `biased` terms, which may all round one way.
        """
        error = _UNIT_ROUNDOFF * (2 + math.sqrt(terms) / 2 + biased)
        underflow = _SMALLEST_NORMAL * math.sqrt(entries) * (terms + 1)
        return cls(gain, offset, error * gain + _SMALLEST_NORMAL, error * offset + underflow, gain + offset)

    @classmethod
    def of_linear(
        cls, matrix: Tensor, bias: Tensor | None, positions: int, gain: float | None = None
    ) -> "Rounding":
        """Model a float64 matrix and bias that are applied at each of so many positions.

        `gain` bounds the matrix's norm. The default is quick, and tight only for orthogonal rows or columns.
        """
        entries, matrix = len(matrix) * positions, used_part(matrix)  # to add a zero is exact
        if gain is None:
            unit, scale = rescaled(matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T)
            gain = math.sqrt(float((unit @ unit.T).abs().sum(1).max())) * scale
        offset = 0.0 if bias is None else frobenius_up(bias) * math.sqrt(positions)
        return cls.of(entries, gain, offset, matrix.shape[1], biased_terms(matrix))

    def then(self, other: "Rounding") -> "Rounding":
        return Rounding(
            other.gain * self.gain,
            other.gain * self.offset + other.offset,
            other.gain * self.slope + other.slope * self.gain,
            other.gain * self.floor + other.slope * self.offset + other.floor,
            max(self.peak, other.peak * max(self.gain + self.offset, 1)),
        )

    def plus(self, other: "Rounding") -> "Rounding":
        """Model `f(x) + g(x)`, where this models f."""
        gain, offset = self.gain + other.gain, self.offset + other.offset
        slope = self.slope + other.slope + _UNIT_ROUNDOFF * gain
        floor = self.floor + other.floor + _UNIT_ROUNDOFF * offset
        return Rounding(gain, offset, slope, floor, self.peak + other.peak)

    def plus_input(self) -> "Rounding":
        """Model `x + f(x)`, where this models f."""
        return self.plus(Rounding())

    @property
    def ceiling(self) -> float:
        """Nothing can overflow on inputs below this norm, if it is 1 or more."""
        return SAFE_MAGNITUDE / max(self.peak, 1)


def biased_terms(matrix: Tensor) -> int:
    """Count the terms of a row that may all round the same way.

    That is all of them if the row is short, or its signs drift further than chance allows. Otherwise it is
    those so much smaller than the row's largest that a running sum could swallow them.
    """
    terms, magnitude = matrix.shape[1], matrix.abs()
    if terms <= 32 or matrix.sign().cumsum_(1).abs_().max() > 5 * math.sqrt(terms):
        return terms
    return int(((magnitude > 0) & (magnitude < magnitude.amax(1, keepdim=True) / 1024)).sum(1).max())
