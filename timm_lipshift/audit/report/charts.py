"""Lay out line charts. The page's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# The plot's edges inside a 560 x 320 picture.
LEFT, RIGHT, TOP, BOTTOM = 58, 545, 12, 275


@dataclass
class Line:
    name: str
    colour: int
    x: Sequence[float]
    y: Sequence[float]
    dashed: bool = False


class Axis:
    """A range widened to round ticks, and its place on the picture."""

    def __init__(self, label: str, values: Sequence[float], start: int, end: int) -> None:
        low, high = min(values), max(values)
        span = high - low or abs(high) or 1
        power = 10.0 ** math.floor(math.log10(span / 6))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if span <= 6 * power * factor)
        first = math.floor(low / step)
        self.ticks = [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
        self.label, self.start, self.end = label, start, end

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


class Chart:
    def __init__(
        self, title: str, x_label: str, y_label: str, lines: Sequence[Line], mark: float | None = None
    ) -> None:
        """`mark` is an x value to draw a rule at."""
        self.title, self.lines, self.mark = title, lines, mark
        self.x = Axis(x_label, [value for line in lines for value in line.x], LEFT, RIGHT)
        self.y = Axis(y_label, [value for line in lines for value in line.y], BOTTOM, TOP)

    def points(self, line: Line) -> list[tuple[float, float]]:
        return [(self.x.place(x), self.y.place(y)) for x, y in zip(line.x, line.y, strict=True)]
