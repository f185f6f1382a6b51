"""Write proven figures so that rounding never strengthens their claim."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction


def bound_text(bound: float) -> str:
    return _significant(bound, 6, ROUND_CEILING)


def radius_text(radius: float) -> str:
    return _significant(radius, 4, ROUND_FLOOR)


def share_text(share: float, places: int = 1) -> str:
    return _percent(share, places, ROUND_FLOOR)


def interval_text(interval: Sequence[float]) -> str:
    return f"{_percent(interval[0], 1, ROUND_FLOOR)} to {_percent(interval[1], 1, ROUND_CEILING)}"


def allowance_text(radius: float, size: Sequence[int], value_range: Sequence[float] | None = None) -> str:
    """Say which changes to an image of (channels, height, width) are shorter than `radius`."""
    if not radius:
        return "no change"
    channels, pixels = size[0], size[1] * size[2]
    flipped = math.ceil(Fraction(radius) ** 2 / channels) - 1
    if flipped >= pixels:
        return "any change"
    span, unit, ends = 255.0, "grey levels", "from black to white"
    if value_range:
        span, unit, ends = value_range[1] - value_range[0], "in measured values", "across the whole range"
    one, every = (_step_text(span * radius, channels * count) for count in (1, pixels))
    few = f"any {flipped:,} pixel(s) {ends}" if flipped else f"any one pixel by {one} {unit}"
    return f"a change of {few}, or of every pixel by {every} {unit}"


def _step_text(radius: float, values: int) -> str:
    """How far so many values may all move. The factor keeps that below the radius itself."""
    return f"{float(_significant(radius / math.sqrt(values) * (1 - 1e-12), 2, ROUND_FLOOR)):g}"


def _percent(share: float, places: int, rounding: str) -> str:
    return f"{(Decimal(repr(share)) * 100).quantize(Decimal(10) ** -places, rounding)}%"


def _significant(value: float, digits: int, rounding: str) -> str:
    return f"{float(Context(digits, rounding).create_decimal(repr(value))):.{digits}g}"
