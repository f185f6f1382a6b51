"""Bound the differences of a network's logits, which change less than all its logits together do."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..bounds import Enclosure, product_up, round_up
from ..bounds.arithmetic import gamma, rescaled
from ..bounds.flow import Edge, Errors
from ..bounds.joint import (
    Ellipsoid,
    Link,
    Slopes,
    ellipsoid_after,
    ellipsoid_of,
    margins_after,
    margins_within,
)
from ..bounds.matrix import RowDistances
from ..proof.chain import require_finite
from .operations import MOVES
from .rules import Steps

# What the joint bound may cost. Past these it covers fewer layers, or is left out.
_MOST_JOINT_ROWS, _MOST_JOINT_NUMBERS, _MOST_JOINT_FLOPS = 512, 2**24, 2e10
_MOST_JOINT_LAYERS, _MOST_PAIRS, _MOST_PAIR_WORK = 16, 1000, 7e9
_MOST_MEMBERS, _MOST_VISITS = 32, 1024  # of an ensemble, and in the search for them


class _Head:
    """A node whose entries are compared. If it is a matrix, they differ only as its rows do."""

    def __init__(self, steps: Steps, node: int) -> None:
        self.size, self.step = steps.graph.nodes[node].size, steps.step_of[node]
        linear = steps.linears[node] if steps.is_matrix(node) else None
        self.distances = RowDistances(linear.kernel) if linear else None
        self.features = steps.step_of[linear.source] if linear else self.step
        self.lipschitz = steps.bounds[self.features]
        if self.distances is not None:
            require_finite(self.distances.largest * self.lipschitz)
        self.joint = _joint_margins(steps, node) if linear else None

    def gains(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Bound the differences of these entries, as functions of the features."""
        if self.distances is None:
            return torch.full((len(rows), len(columns)), round_up(math.sqrt(2)), dtype=torch.float64)
        return self.distances.from_rows(rows)[:, columns]

    def rates(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Bound the same as functions of the image."""
        rates = self.gains(rows, columns) * round_up(self.lipschitz) + 2.0**-1000
        return rates if self.joint is None else rates.minimum(self.joint[rows][:, columns])


class _Term(NamedTuple):
    """Logit j holds entry `entries[j]` of a head, times a number no larger than `weight`."""

    weight: float
    head: _Head
    entries: Tensor


class _Sum(NamedTuple):
    terms: list[_Term]
    roundings: list[Edge]
    """The steps that round on the way from the heads, each with its weight."""

    @property
    def typical_rate(self) -> float:
        return sum(weight * float(head.rates(at[:1], at).mean()) for weight, head, at in self.terms)


class Margins:
    """The differences of a node's entries. In a sum of heads, as in an ensemble, each is bounded apart."""

    def __init__(self, steps: Steps, node: int) -> None:
        self._steps, self._heads, self._visits = steps, dict[int, _Head](), 0
        self._sum = self._best_sum(node, torch.arange(steps.graph.nodes[node].size), 1.0)

    def rates(self, classes: Tensor) -> Tensor:
        """Give Lipschitz bounds on `z_i - z_j`, for each i of N classes and each j of all K: [N, K]."""
        parts = [weight * head.rates(at[classes], at) for weight, head, at in self._sum.terms]
        is_exact = [term.weight for term in self._sum.terms] == [1]
        return parts[0] if is_exact else torch.stack(parts).sum(0) * (1 + gamma(len(parts) + 1)) + 2.0**-1000

    def errors(self, classes: Tensor, errors: Errors) -> tuple[Tensor, Tensor]:
        """Bound the rounding of those differences by `base + growth * r`, within r of each image: [N, K]."""
        base = growth = torch.zeros((), dtype=torch.float64)
        for weight, head, at in self._sum.terms:
            gains, entering = weight * head.gains(at[classes], at), errors.total[head.features]
            base, growth = base + gains * entering.base[:, None], growth + gains * entering.growth
        for step, weight in self._sum.roundings:
            # A difference of two entries errs by less than twice the vector's error.
            own = errors.added[step]
            base, growth = base + 2 * weight * own.base[:, None], growth + 2 * weight * own.growth
        return base, growth

    def _best_sum(self, index: int, entries: Tensor, weight: float) -> _Sum:
        """Take the node as a head, or look through it, whichever gives the lower bounds."""
        index, self._visits = self._steps.graph.before_reshapes(index), self._visits + 1
        if index not in self._heads:
            self._heads[index] = _Head(self._steps, index)
        head = self._heads[index]
        whole = _Sum([_Term(weight, head, entries)], [] if head.distances is None else [(head.step, weight)])
        parts = list(self._summands(index, entries)) if self._visits < _MOST_VISITS else []
        if not parts or len(self._heads) > 4 * _MOST_MEMBERS:
            return whole
        apart = _Sum([], [(head.step, weight)])
        for source, at, factor in parts:
            found = self._best_sum(source, at, weight if factor == 1 else product_up([weight, factor]))
            apart = _Sum(apart.terms + found.terms, apart.roundings + found.roundings)
        return apart if apart.typical_rate < whole.typical_rate else whole

    def _summands(self, index: int, entries: Tensor) -> Iterator[tuple[int, Tensor, float]]:
        """Give the entries of its inputs that a node adds up, if all of them count alike."""
        steps, nodes = self._steps, self._steps.graph.nodes
        node = nodes[index]
        is_last = index in steps.linears or not index or steps.graph.stepwise
        if is_last or any(source not in steps.step_of for source in node.inputs):
            return

        def numbered(source: int) -> Tensor:
            return torch.arange(nodes[source].size).view(nodes[source].shape)

        def broadcast(source: int) -> Tensor:
            return numbered(source).expand(node.shape).flatten()[entries]

        if scaling := steps.scalings.get(index):
            if scaling.scale.value.numel() == 1:
                yield scaling.source, broadcast(scaling.source), scaling.gain
        elif node.kind in ("add", "sub"):
            for source, factor in zip(node.inputs, (1.0, abs(node.args["alpha"])), strict=True):
                yield source, broadcast(source), factor
        elif (
            node.kind in ("mean", "sum")
            and (count := nodes[node.inputs[0]].size // node.size) <= _MOST_MEMBERS
        ):
            dims = list(node.args["dim"])
            for at in numbered(node.inputs[0]).movedim(dims, list(range(len(dims)))).reshape(count, -1):
                yield node.inputs[0], at[entries], round_up(1 / count) if node.kind == "mean" else 1.0
        elif node.kind in MOVES:
            for source in set(node.inputs):
                given = {i: (numbered(i) + 1).double() * (i == source) for i in node.inputs}
                if (at := steps.moved(node, given).flatten()[entries]).all():
                    yield source, at.long() - 1, 1.0


def _hidden_before(steps: Steps, index: int) -> tuple[int, Slopes] | None:
    """Give the narrow dense layer, and its activation, that a matrix is applied to."""
    graph = steps.graph
    activation = graph.before_reshapes(steps.linears[index].source)
    if activation in steps.activations:
        hidden = graph.before_reshapes(steps.activations[activation].source)
        if steps.is_matrix(hidden) and graph.nodes[hidden].shape[1] <= _MOST_JOINT_ROWS:
            return hidden, steps.activations[activation].slopes
    return None


def _joint_margins(steps: Steps, index: int) -> Tensor | None:
    """Start at the first of the dense layers that end at this node, and bound each from the one before."""
    if (classes := steps.graph.nodes[index].size) > _MOST_JOINT_ROWS or classes < 2:
        return None
    typical = torch.eye(classes, dtype=torch.float64)
    later: list[tuple[Slopes, Enclosure, float, Tensor]] = []
    while len(later) < _MOST_JOINT_LAYERS and (hidden := _hidden_before(steps, index)):
        linear = steps.linears[index]
        later.append((hidden[1], linear.kernel, steps.lipschitz(linear.source), typical))
        index, typical = hidden[0], rescaled(typical @ linear.kernel.value)[0]
    ellipsoid, pairs = _ellipsoid(steps, index, typical), math.comb(classes, 2)
    while ellipsoid and later:
        slopes, matrix, lipschitz, typical = later.pop()
        if not later and pairs <= _MOST_PAIRS and pairs * len(ellipsoid.factor) ** 3 <= _MOST_PAIR_WORK:
            return margins_after(ellipsoid, slopes, matrix, lipschitz)
        ellipsoid = ellipsoid_after(ellipsoid, slopes, matrix, lipschitz, typical)
    return margins_within(ellipsoid) if ellipsoid else None


def _ellipsoid(steps: Steps, index: int, typical: Tensor) -> Ellipsoid | None:
    """Follow a matrix back through the activations and linear maps before it, as far as is affordable."""
    graph, last = steps.graph, steps.linears[index]
    rows, links, numbers, flops = len(last.kernel.value), list[Link](), 0, 0.0
    index = graph.before_reshapes(last.source)
    while True:
        node, link = graph.nodes[index], None
        if linear := steps.linears.get(index):
            source = linear.source
            link = linear.link(steps.lipschitz(source))
            flops += 2.0 * rows * node.size * linear.kernel.value[0].numel()
        elif activation := steps.activations.get(index):
            source = activation.source
            link = Link.of_activation(activation.slopes, steps.lipschitz(source))
        if link is None:
            break
        numbers += rows * graph.nodes[source].size
        if numbers > _MOST_JOINT_NUMBERS or flops > _MOST_JOINT_FLOPS:
            break
        links.append(link)
        index = graph.before_reshapes(source)
    return ellipsoid_of(last.kernel, steps.lipschitz(last.source), links, typical)
