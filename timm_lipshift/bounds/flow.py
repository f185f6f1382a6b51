"""Carry Lipschitz bounds and rounding errors through a graph with branches."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CertificationError
from .allowance import Exact, allowance_for
from .arithmetic import gamma
from .rounding import Rounding
from .worst_case import WorstCase

Edge = tuple[int, float]
"""An earlier step, and a gain."""

_LEAST_BOUND = 2.0**-800  # so that nothing that is derived from a bound underflows


@dataclass(frozen=True)
class Step:
    """A tensor that changes by at most the sum, over its `sources`, of gain times that source's change.

    The first step is the input. Computed from its sources as they were computed, a step errs by at most its
    *own error*, `slope * s + floor`, plus gain times the own error of each step in `carried`. Here s is
    the sum of the norms of the steps in `reads`.
    """

    name: str
    method: str
    sources: Sequence[Edge] = ()
    side_by_side: bool = False
    """The sources fill separate entries, so their squares add."""
    reads: Sequence[int] = ()
    rounding: Rounding = Rounding()
    worst_case: WorstCase | None = WorstCase()
    """None for a user's layer that states only its float32 rounding, which then covers float64's."""
    carried: Sequence[Edge] = ()
    """Steps between the sources and this one, which its gains pass over."""

    def joined(self, changes: Sequence[Any] | Mapping[int, Any]) -> Any:
        """Bound this step's change, given those of all earlier steps as floats or as tensors."""
        parts = [gain * changes[source] for source, gain in self.sources]
        if not self.side_by_side:
            return sum(parts)
        if isinstance(parts[0], Tensor):
            return torch.linalg.vector_norm(torch.stack(parts), dim=0) + 2.0**-500  # squares can underflow
        return math.hypot(*parts)


def next_bound(step: Step, bounds: Sequence[float] | Mapping[int, float]) -> float:
    """Bound a step's Lipschitz constant from the input, given those of the steps before it."""
    if len(step.sources) == 1 and step.sources[0][1] == 1:
        return bounds[step.sources[0][0]]
    return max(step.joined(bounds) * (1 + gamma(len(step.sources) + 4)), _LEAST_BOUND)


def bottlenecks(steps: Sequence[Step], last: int) -> list[int]:
    """List the steps that every path from the input to `last` passes. Between two, bounds multiply."""
    found, waiting = [], {last}
    while waiting != {0}:
        index = max(waiting)
        if len(waiting) == 1:
            found.append(index)
        waiting = waiting - {index} | {source for source, _ in steps[index].sources}
    return found[::-1]


def since_fork(steps: Sequence[Step], last: Step) -> tuple[int, list[int]]:
    """Give the latest step that every path to `last` passes, and the steps between the two."""
    between, waiting = [], {source for source, _ in last.sources}
    while len(waiting) > 1:
        between.append(index := max(waiting))
        waiting = waiting - {index} | {source for source, _ in steps[index].sources}
    return waiting.pop(), between[::-1]


def straight_from(steps: Sequence[Step], last: Step, gain: float, method: str) -> Step:
    """Give a step that has this gain from its fork. The steps between still round, and their gains hold."""
    fork, between = since_fork(steps, last)
    onward, carried = dict.fromkeys([fork, *between], 0.0), list(last.carried)
    for source, factor in last.sources:
        onward[source] += factor
    for index in reversed(between):
        carried += [(own, onward[index] * factor) for own, factor in [(index, 1.0), *steps[index].carried]]
        for source, factor in steps[index].sources:
            onward[source] += onward[index] * factor
    return replace(last, method=method, sources=[(fork, gain)], side_by_side=False, carried=carried)


class Error(NamedTuple):
    """A pass errs by at most `base + growth * r` on any input within r of an image."""

    base: Tensor
    growth: float


class Errors(NamedTuple):
    total: list[Error]
    """Of each step, against real arithmetic."""
    added: list[Error]
    """The part of that which did not come from its sources."""
    room: Tensor
    """Within this distance of each image, nothing overflows."""


def rounding_errors(
    steps: Sequence[Step], bounds: Sequence[float], norms: Mapping[int, Tensor], start: Tensor, exact: Exact
) -> Errors:
    """Bound the errors of a pass, from the computed `norms` of each image's steps and the input's own error.

    `bounds` holds each step's Lipschitz bound from the input.
    If a tensor has norm s and error e on the image, then at distance r its computed norm is at most
    `s + 2 * e + (bound + growth) * r`. Sources' errors pass through the gains as any change does; side by
    side, Minkowski's inequality parts base from growth. The spare half of `gamma` covers the rounding here.
    """
    zero = torch.zeros_like(start)
    bases, growths, room = [start], [0.0], zero + math.inf
    own, added = [Error(zero, 0.0)], [Error(zero, 0.0)]
    for step in steps[1:]:
        error = Error(zero, 0.0)
        if step.reads:
            if exact and step.worst_case is None:
                raise CertificationError(
                    f"Cannot certify '{step.name}' on the exact path: it rounds, and its bound gives no "
                    "`worst_case`"
                )
            rounding = allowance_for(exact, step.rounding, step.worst_case or WorstCase())
            size = sum((norms[read] + 2 * bases[read] for read in step.reads), zero)
            rate = sum(bounds[read] + growths[read] for read in step.reads)
            error = Error(rounding.slope * size + rounding.floor, rounding.slope * rate)
            room = room.minimum(((rounding.ceiling - size.clamp_min(1)) / rate).nan_to_num(0))
        own.append(error)
        added.append(_sum(error, ((own[index], gain) for index, gain in step.carried)))
        bases.append(step.joined(bases) + added[-1].base)
        growths.append(step.joined(growths) + added[-1].growth)
    return Errors([Error(*pair) for pair in zip(bases, growths, strict=True)], added, room.clamp_min(0))


def _sum(first: Error, others: Iterable[tuple[Error, float]]) -> Error:
    for error, gain in others:
        first = Error(first.base + gain * error.base, first.growth + gain * error.growth)
    return first
