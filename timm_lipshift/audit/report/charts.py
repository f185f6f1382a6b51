"""Choose a report's charts, and lay them out for the page, which draws them as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from .subjects import Subject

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


def all_charts(subjects: list[Subject]) -> list[Chart]:
    return [radius_chart(subjects), *_bound_chart(subjects), *_training_charts(subjects)]


def curve_radii(subjects: list[Subject]) -> np.ndarray:
    """Give radii from 0 to where nearly no image is certified."""
    found = [subject.radius(image) for subject in subjects for image in subject.counted]
    return np.linspace(
        0, max(np.quantile(found or [0], 0.98), 1.5 * subjects[0].certificate.summary.eps) or 1, 200
    )


def radius_chart(subjects: list[Subject]) -> Chart:
    eps, radii = subjects[0].certificate.summary.eps, curve_radii(subjects)
    lines = [
        Line(subject.title, colour, radii.tolist(), (100 * subject.share_beyond(radii)).tolist())
        for colour, subject in enumerate(subjects)
    ]
    labelled = all(subject.certificate.summary.vra is not None for subject in subjects)
    what = "VRA" if labelled else "Certified share"
    return Chart(f"{what} against radius", "l2 radius, in [0, 1] pixels", f"{what} (%)", lines, eps)


def _bound_chart(subjects: list[Subject]) -> Iterator[Chart]:
    lines = []
    for colour, subject in enumerate(subjects):
        totals = list(
            accumulate((math.log10(layer.lipschitz) for layer in subject.certificate.layers), initial=0.0)
        )
        lines.append(Line(subject.title, colour, range(len(totals)), totals))
    if any(subject.telling_layers for subject in subjects):
        yield Chart("Where the bound is spent", "Layers passed", "log10 of the bound so far", lines)


def _training_charts(subjects: list[Subject]) -> Iterator[Chart]:
    accuracy, loss = [], []
    for colour, subject in enumerate(subjects):
        rows = subject.history
        proven = "proven" if all(row["proven"] for row in rows) else "partly estimated"
        if validated := [row for row in rows if "vra" in row]:
            epochs = [row["epoch"] for row in validated]
            for key, name in (("vra", f"VRA ({proven})"), ("clean", "clean")):
                values = [100 * row[key] for row in validated]
                accuracy.append(
                    Line(f"{subject.title}: {name}", colour, epochs, values, dashed=key == "clean")
                )
        if rows:
            loss.append(
                Line(subject.title, colour, [row["epoch"] for row in rows], [row["loss"] for row in rows])
            )
    if accuracy:
        yield Chart("Training: validation accuracy", "Epoch", "Accuracy (%)", accuracy)
    if loss:
        yield Chart("Training: loss", "Epoch", "Loss", loss)
