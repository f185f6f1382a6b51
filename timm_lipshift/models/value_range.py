"""The measured values that a model's pixels of 0 and 1 stand for."""

import math
from contextlib import suppress
from numbers import Real
from typing import Any

from ..errors import InputError

ValueRange = tuple[float, float]


def as_value_range(value: Any) -> ValueRange | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        low, high = value
        if isinstance(low, Real) and isinstance(high, Real) and 0 < float(high) - float(low) < math.inf:
            return float(low), float(high)
    raise InputError(f"value_range must be two finite numbers, the lower first; got {value!r}")


def range_text(value_range: ValueRange) -> str:
    """Every digit, since certificates hold this text."""
    low, high = (repr(end).removesuffix(".0") for end in value_range)
    return f"{low} to {high}"


def unit_text(value_range: ValueRange) -> str:
    low, high = value_range
    return (
        f"Radii are in [0, 1] pixels, which stand for the values {range_text(value_range)}: "
        f"a radius of 1 is {high - low:.12g} in those values"
    )
