"""Bound the residual blocks of SLL (Araujo et al. 2023) and CPL (Meunier et al. 2022) as a whole.

Such a block is `x + G s(W x + b)` with `G = -W' D`, for a diagonal D >= 0 and an activation s. Between two
inputs it acts as `I - W' D S W`, where the diagonal S holds slopes of s. That matrix is symmetric, so with
slopes in [0, 1] and `n = |D^(1/2) W|^2` its norm is at most `max(1, n - 1)`.

Nothing is taken from how the code is written. D is fitted to the stored weights, and the remainder
`E = G + W' D` adds `|E| |W|`. Scalings by channel commute with S, so those on the branch count as part of G.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..bounds import Enclosure, product_up, round_up
from ..bounds.arithmetic import frobenius_up, gamma
from ..bounds.flow import Edge
from ..bounds.joint import Slopes
from ..bounds.strided import coarse_norm
from .activations import Activation
from .graph import Graph, Node
from .linear import Linear, Scaling, constant, number

_MOST_SCALINGS = 4  # with more, their product could leave float64's range
_LARGEST_REMAINDER = 0.02  # of G; any other block is bounded layer by layer
_NEGLIGIBLE = 2.0**-10


class _Branch(NamedTuple):
    """The nodes from W to the sum, in order, without reshapes."""

    first: int
    middle: list[int]
    second: int
    after: list[int]


@dataclass(frozen=True)
class Block:
    source: int
    gain: float
    skip: float
    """The size of the factor on x."""
    slopes: Slopes
    linear_gains: dict[int, float]
    """Bounds on W and on the map that G comes from, which follow at no further cost."""
    carried: list[Edge]
    """Each node of the branch, in order, and the gain from its output to the block's."""


def symmetric_gain(slopes: Slopes, curvature: float) -> float:
    """Bound `I - W' D S W`, given `|D^(1/2) W|^2`."""
    high, low = (product_up([max(slope, 0), curvature]) for slope in (slopes.high, -slopes.low))
    return round_up(max(high - 1, 1 + low))


class Blocks:
    """Finds such blocks among a graph's sums."""

    def __init__(
        self,
        graph: Graph,
        linears: Mapping[int, Linear],
        scalings: Mapping[int, Scaling],
        activations: Mapping[int, Activation],
    ) -> None:
        self.graph, self.linears, self.scalings, self.activations = graph, linears, scalings, activations

    def ending_at(self, node: Node) -> Block | None:
        if (
            node.kind not in ("add", "sub")
            or [self.graph.nodes[i].size for i in node.inputs] != [node.size] * 2
        ):
            return None
        terms = list(
            zip(node.inputs, (1.0, number(node.args["alpha"]) * (-1) ** (node.kind == "sub")), strict=True)
        )
        for (x, skip), (end, factor) in (terms, terms[::-1]):
            branch = self._branch(end)
            if branch and skip:
                source = self.graph.before_reshapes(self.linears[branch.first].source)
                if source == self.graph.before_reshapes(x):
                    return self._proven(source, skip, branch, factor)
        return None

    def _branch(self, index: int) -> _Branch | None:
        after, second = self._entrywise_before(index)
        if second not in self.linears or any(node in self.activations for node in after):
            return None
        middle, first = self._entrywise_before(self.linears[second].source)
        count = sum(node in self.activations for node in middle)
        if first not in self.linears or count > 1 or len(middle) + len(after) - count > _MOST_SCALINGS:
            return None
        return _Branch(first, middle, second, after)

    def _entrywise_before(self, index: int) -> tuple[list[int], int]:
        found: list[int] = []
        while True:
            index = self.graph.before_reshapes(index)
            part = self.scalings.get(index) or self.activations.get(index)
            if part is None or self.graph.nodes[part.source].size != self.graph.nodes[index].size:
                return found[::-1], index
            found.append(index)
            index = part.source

    def _by_channel(self, index: int, linear: int) -> Enclosure | None:
        """Give a scaling's factor for each channel that a linear map makes, unless it varies within one."""
        scale, nodes = self.scalings[index].scale, self.graph.nodes
        numbers = torch.arange(scale.value.numel()).view(scale.value.shape).expand(nodes[index].shape)
        numbers = numbers.reshape(nodes[linear].shape).movedim(1, 0).flatten(1)
        return scale.reshape(-1)[numbers[:, 0]] if (numbers == numbers[:, :1]).all() else None

    def _adjoint(self, branch: _Branch, factor: float) -> Linear | None:
        """Give G', if it is a map of the same geometry as W."""
        nodes, first, second = self.graph.nodes, self.linears[branch.first], self.linears[branch.second]
        adjoint = second.adjoint()
        if (
            adjoint is None
            or first.is_transposed
            or (adjoint.axes, adjoint.groups) != (first.axes, first.groups)
            or nodes[second.source].shape != nodes[branch.first].shape
            or nodes[branch.second].shape != nodes[first.source].shape
        ):
            return None
        for part, linear in ((branch.middle, branch.first), (branch.after, branch.second)):
            for index in filter(self.scalings.__contains__, part):
                if (scale := self._by_channel(index, linear)) is None:
                    return None
                adjoint = adjoint.scaled(scale, inputs=linear == branch.second)
        return adjoint.scaled(constant(self.graph, factor), inputs=False)

    def _proven(self, source: int, skip: float, branch: _Branch, factor: float) -> Block | None:
        if (adjoint := self._adjoint(branch, factor)) is None:
            return None
        first = self.linears[branch.first]
        w, g = first.kernel.value.flatten(1), adjoint.kernel.value.flatten(1)
        # D is by definition the square of these numbers, so they need no proof.
        roots = (-(g * w).sum(1) / w.square().sum(1) / skip).nan_to_num(0, 0, 0).clamp(0, 2.0**200).sqrt()
        roots = roots.masked_fill(roots < 2.0**-100, 0)
        root = Enclosure(roots, roots)
        halved = first.scaled(root, inputs=False)
        fitted = halved.scaled(root * constant(self.graph, skip), inputs=False)
        remainder = replace(first, kernel=adjoint.kernel + fitted.kernel)
        sizes = remainder.kernel.value.abs() + gamma(remainder.kernel.roundings) * remainder.kernel.magnitude
        if not roots.any() or not frobenius_up(sizes) < _LARGEST_REMAINDER * frobenius_up(g):
            return None

        slopes = next(
            (self.activations[i].slopes for i in branch.middle if i in self.activations), Slopes(1, 1)
        )
        half = halved.bound()[0]
        inner = min(coarse_norm(first.kernel), _quotient(half, float(roots.min())))
        left_over = coarse_norm(Enclosure(sizes, sizes, 2))
        if left_over * inner > _NEGLIGIBLE * abs(skip):
            left_over, inner = remainder.bound()[0], first.bound()[0]
        gain = abs(skip) * symmetric_gain(slopes, product_up([half, half])) + left_over * slopes.gain * inner
        outer = round_up(abs(skip) * float(roots.max()) * half + left_over)
        second, carried = self._onward(branch, abs(factor), outer, slopes)
        return Block(
            source, round_up(gain), abs(skip), slopes, {branch.first: inner, branch.second: second}, carried
        )

    def _onward(
        self, branch: _Branch, factor: float, outer: float, slopes: Slopes
    ) -> tuple[float, list[Edge]]:
        """Bound the second linear map, and the rest of the branch from each node on. `outer` bounds G."""

        def least(nodes: list[int]) -> float:
            return math.prod(self.scalings[i].least_gain for i in nodes if i in self.scalings)

        def most(nodes: list[int]) -> float:
            return product_up(self.scalings[i].gain if i in self.scalings else slopes.gain for i in nodes)

        second = min(
            coarse_norm(self.linears[branch.second].kernel),
            _quotient(outer, factor * least(branch.middle + branch.after)),
        )
        carried = []
        for done, node in enumerate([branch.first, *branch.middle]):
            ahead = branch.middle[done:]
            by_parts = product_up([most(ahead), second, most(branch.after), factor])
            by_g = _quotient(
                outer * most([i for i in ahead if i in self.activations]), least(branch.middle[:done])
            )
            carried.append((node, min(by_parts, by_g)))
        for done, node in enumerate([branch.second, *branch.after]):
            carried.append((node, product_up([most(branch.after[done:]), factor])))
        return second, carried


def _quotient(bound: float, least: float) -> float:
    return round_up(bound / least) if least > 2.0**-400 else math.inf
