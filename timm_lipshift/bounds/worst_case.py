"""A proven bound on the rounding in a float64 forward pass. `docs/guarantee.md` states the theorem."""

from dataclasses import dataclass

from torch import Tensor

from .arithmetic import frobenius_up, gamma

# Added to every norm and offset. Even times the unit roundoff, it outweighs all that underflow can lose.
_UNDERFLOW = 2.0**-400
SAFE_NORM = 2.0**400
"""No layer can overflow float64 on an input below this norm, since weights lie in float32's range."""


@dataclass(frozen=True)
class WorstCase:
    """An operation with at most `roundings` roundings on the way from any input or weight to an output.

    Evaluated on absolute values, it is `gain`-Lipschitz and takes zero to a norm of at most `offset`. So on
    an input of norm s it errs by at most `gamma(roundings) * (gain * s + offset)` (Higham 2002, 3.1 and 3.3).
    The factor of two in `gamma` covers the rounding of these figures themselves.
    """

    roundings: int = 0
    gain: float = 1.0
    offset: float = 0.0

    @classmethod
    def of_linear(cls, matrix: Tensor, bias: Tensor | None, positions: int) -> "WorstCase":
        """Bound a float64 matrix and bias that are applied at each of so many positions."""
        offset = 0.0 if bias is None else frobenius_up(bias) * positions**0.5
        return cls(matrix.shape[1] + 1, frobenius_up(matrix), offset)

    @property
    def slope(self) -> float:
        return gamma(self.roundings) * self.gain

    @property
    def floor(self) -> float:
        return gamma(self.roundings) * (self.offset + (self.gain + 1) * _UNDERFLOW)

    def then(self, other: "WorstCase") -> "WorstCase":
        offset = other.gain * (self.offset + _UNDERFLOW) + other.offset
        return WorstCase(self.roundings + other.roundings, other.gain * self.gain, offset)

    def plus_input(self) -> "WorstCase":
        """Bound `x + f(x)`, where this bounds f."""
        return WorstCase(self.roundings + 1, self.gain + 1, self.offset)

    @property
    def ceiling(self) -> float:
        """Nothing can overflow on inputs below this norm."""
        return SAFE_NORM
