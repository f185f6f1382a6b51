"""Which rounding a radius allows for. This is the one place that reads it off `certify`'s `exact`.

| `exact` | The pass | The allowance |
|---|---|---|
| None | float64 | The proven one for that pass, and the tested one for a float32 `model(x)` |
| True | float64 | The proven one |
| False | The model's own | The tested one |
"""

import math
from typing import NamedTuple

from .arithmetic import gamma
from .rounding import Rounding
from .worst_case import WorstCase

Exact = bool | None


class Allowance(NamedTuple):
    """On an input of norm s, below `ceiling`, an operation errs by at most `slope * s + floor`."""

    slope: float
    floor: float
    ceiling: float


def allowance_for(exact: Exact, tested: Rounding, proven: WorstCase) -> Allowance:
    """Errors only grow with each figure, so a sum of the two allowances covers a pass of either kind."""
    parts: list[Rounding | WorstCase] = [tested, proven] if exact is None else [proven if exact else tested]
    return Allowance(
        sum(part.slope for part in parts),
        sum(part.floor for part in parts),
        min(part.ceiling for part in parts),
    )


def pixel_error(exact: Exact, pixels: int) -> float:
    """Bound how far an image moves on its way from uint8, or from a wider type, to the pass."""
    return (gamma(2) if exact else 2.0**-23) * math.sqrt(pixels)
