"""Write proven figures so that rounding never strengthens their claim."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def bound_text(bound: float) -> str:
    return _significant(bound, 6, ROUND_CEILING)


def radius_text(radius: float) -> str:
    return _significant(radius, 4, ROUND_FLOOR)


def share_text(share: float, places: int = 1) -> str:
    return _percent(share, places, ROUND_FLOOR)


def interval_text(interval: Sequence[float]) -> str:
    return f"{_percent(interval[0], 1, ROUND_FLOOR)} to {_percent(interval[1], 1, ROUND_CEILING)}"


def _percent(share: float, places: int, rounding: str) -> str:
    return f"{(Decimal(repr(share)) * 100).quantize(Decimal(10) ** -places, rounding)}%"


def _significant(value: float, digits: int, rounding: str) -> str:
    return f"{float(Context(digits, rounding).create_decimal(repr(value))):.{digits}g}"
