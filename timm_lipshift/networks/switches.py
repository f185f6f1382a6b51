"""Bound functions that are linear on either side of one comparison, such as the Householder activation.

A product with a comparison jumps, and only a sum of such products may be continuous. So the outputs are
written out in terms of a few earlier tensors z, entry by entry, once for each sign of the compared value
`s . z`: as `M z` below zero, and `(M + c s' + E) z` at zero and above. But for E that is
`M z + c relu(s . z)`, whose Lipschitz constant is the larger norm of M and `M + c s'`.

E is what rounded sines and cosines leave, and counts as a rounding error. So each of its entries must be of
that size against the very factors that it comes from: a large factor elsewhere excuses no jump.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bounds import Enclosure, round_up
from ..bounds.arithmetic import gamma
from ..bounds.entrywise import Roundings, counted_roundings, with_jump
from .graph import Constant, Graph, Result
from .linear import Scaling, constant, number
from .operations import COMPARISONS, GATES

JUMPS = "it jumps where a comparison changes, so it has no Lipschitz bound"

_LARGEST_JUMP = 2.0**-21  # eight of float32's roundings
_MOST_STEPS, _MOST_SOURCES, _HIGHEST_PEAK = 32, 6, 2.0**40
_CONSTANT = -1

BySign = tuple[float, ...]
"""A value for each sign of the compared number: negative, zero and positive."""


class _Gate(NamedTuple):
    """A function of the sign of `left - right`. Each of those is a node's result or a constant."""

    left: Any
    right: Any
    values: BySign

    def negated(self) -> "_Gate":
        return self._replace(values=tuple(1 - value for value in self.values))


class Piecewise(NamedTuple):
    """Outputs that change by at most `gain` times as much as these nodes do, side by side."""

    sources: list[int]
    gain: float
    roundings: Roundings


class Expansion:
    """Nodes of one shape, written out ever further back. Those in `bounded` have a bound of their own."""

    def __init__(
        self, graph: Graph, scalings: Mapping[int, Scaling], bounded: Container[int], outputs: Sequence[int]
    ) -> None:
        self.graph, self.scalings, self.bounded = graph, scalings, bounded
        self.shape = graph.nodes[outputs[0]].shape
        self.gate: _Gate | None = None
        self.peak = 1.0
        """Bounds how much any value on the way, or its loss to underflow, can be enlarged."""
        self.largest_offset = 0.0
        # Factors are [signs, outputs and then the compared value, *shape], and may broadcast.
        self.rows = torch.eye(len(outputs) + 1, dtype=torch.float64).view(
            len(outputs) + 1, 1, -1, *[1] * len(self.shape)
        )
        self.factors = {_CONSTANT: _exactly(self.rows[0] * 0)}
        self.depths = {_CONSTANT: 0}
        for row, output in zip(self.rows, outputs, strict=False):
            self._add(Result(output), _exactly(row), 0)

    def bounds(self) -> Iterator[Piecewise]:
        """Give the bound after each step back, wherever the outputs then show themselves continuous."""
        for _ in range(_MOST_STEPS):
            if not any(map(self._expand, sorted(self.factors.keys() - {_CONSTANT}, reverse=True))):
                return
            sources = sorted(self.factors.keys() - {_CONSTANT})
            if len(sources) <= _MOST_SOURCES and all(source in self.bounded for source in sources):
                if found := self._bound(sources):
                    yield found
                if len(sources) == 1 and found:
                    return

    def _add(self, item: Any, factor: Enclosure, depth: int) -> None:
        """Add a multiple of a node's result, or of a constant."""
        index = item.index if isinstance(item, Result) else _CONSTANT
        if index == _CONSTANT:
            value = item if isinstance(item, Enclosure) else constant(self.graph, item)
            factor, self.largest_offset = factor * value, self.largest_offset + float(value.magnitude.max())
        self.factors[index] = self.factors[index] + factor if index in self.factors else factor
        self.depths[index] = max(self.depths.get(index, 0), depth)

    def _expand(self, index: int) -> bool:
        """Write a node in terms of its inputs, if it is linear in them for each sign."""
        terms, gate = self._terms(index)
        operands = [item for item, _ in terms] + ([gate.left, gate.right] if gate else [])
        shapes = {self.graph.nodes[item.index].shape for item in operands if isinstance(item, Result)}
        if shapes != {self.shape} or (gate and self.gate and not self._compare_alike(gate, self.gate)):
            return False
        factor, depth = self.factors.pop(index), self.depths.pop(index) + 1
        if gate and not self.gate:
            self.gate, self.peak = gate, 2 * self.peak
            self._add(gate.left, _exactly(self.rows[-1]), 1)
            self._add(gate.right, _exactly(-self.rows[-1]), 1)
        for item, scale in terms:
            self._add(item, factor * scale, depth)
        self.peak *= max(1.0, sum(float(scale.magnitude.max()) for _, scale in terms))
        return True

    def _terms(self, index: int) -> tuple[list[tuple[Any, Enclosure]], _Gate | None]:
        node, one = self.graph.nodes[index], constant(self.graph, 1)
        args, kind = node.args, node.kind
        gates = [source for source in node.inputs if self.graph.nodes[source].kind in GATES]
        if kind == "where":
            gate = self._gate_at(gates[0])
            return [(args["self"], self._on(gate)), (args["other"], self._on(gate.negated()))], gate
        if kind == "mul" and gates:
            gate = self._gate_at(gates[0])
            return [(Result(source), self._on(gate)) for source in node.inputs if source not in gates], gate
        if kind in ("relu", "abs"):
            gate = self._plainest(_Gate(args["self"], 0, (0, 0, 1) if kind == "relu" else (-1, 0, 1)))
            return [(args["self"], self._on(gate))], gate
        if kind == "neg":
            return [(args["self"], constant(self.graph, -1))], None
        if (scaling := self.scalings.get(index)) and kind != "native_batch_norm":
            return [(Result(scaling.source), scaling.scale), (scaling.offset, one)], None
        if kind in ("add", "sub"):
            alpha = constant(self.graph, number(args["alpha"]) * (1 if kind == "add" else -1))
            return [(args["self"], one), (args["other"], alpha)], None
        return [], None

    def _gate_at(self, index: int) -> _Gate:
        node = self.graph.nodes[index]
        if node.kind == "logical_not":
            return self._gate_at(node.inputs[0]).negated()
        return self._plainest(_Gate(node.args["self"], node.args["other"], COMPARISONS[node.kind]))

    def _plainest(self, gate: _Gate) -> _Gate:
        """Spell `-x > 0` as `x < 0`, and `b < a` as `a > b`. Neither changes what is computed."""
        left, right, values = gate
        if isinstance(right, Result) and not (isinstance(left, Result) and left.index <= right.index):
            return _Gate(right, left, values[::-1])
        if right == 0 and isinstance(left, Result) and self.graph.nodes[left.index].kind == "neg":
            return self._plainest(_Gate(self.graph.nodes[left.index].args["self"], 0, values[::-1]))
        return gate

    def _compare_alike(self, first: _Gate, second: _Gate) -> bool:
        """Only the very same computed number is sure to have one sign in both."""
        if not (isinstance(first.right, Constant) and isinstance(second.right, Constant)):
            return first[:2] == second[:2]
        own, other = (self.graph.constants[gate.right.index] for gate in (first, second))
        return first.left == second.left and own.dtype == other.dtype and own.equal(other)

    def _on(self, gate: _Gate) -> Enclosure:
        return _exactly(torch.tensor(gate.values, dtype=torch.float64).view(3, *[1] * (len(self.shape) + 1)))

    def _bound(self, sources: list[int]) -> Piecewise | None:
        parts = [self.factors[index] for index in (*sources, _CONSTANT)]
        value, magnitude = (
            _as_matrices([getattr(part, name) for part in parts]) for name in ("value", "magnitude")
        )
        whole = Enclosure(value, magnitude, max(part.roundings for part in parts))
        pieces, compared = whole[:, :, :-1], whole[0, :, -1:]
        below, direction = pieces[0], compared.value[..., :-1]
        # c needs no proof, since E makes up for any.
        c = ((pieces.value - below.value)[..., :-1] * direction).sum(-1, keepdim=True)
        c = (c / direction.square().sum(-1, keepdim=True)).nan_to_num(0, 0, 0)
        continuous = below + _exactly(c) * compared
        gaps = pieces + Enclosure(-continuous.value, continuous.magnitude, continuous.roundings)
        jumps = _sizes(gaps).amax(0)
        terms = pieces.magnitude.amax(0) + c.abs().sum(0) * compared.magnitude
        peak = self.peak * max(1.0, float(c.abs().max()))
        slope, floor = _norms(jumps)
        gain, offset = _norms(terms)
        lipschitz = _largest_norm(continuous[::2, ..., :-1])
        factors = pieces.value.abs().maximum(below.value.abs()) + (c * compared.value).abs()
        is_small = gaps.value.abs() <= _LARGEST_JUMP * factors + gamma(gaps.roundings) * gaps.magnitude
        if not (is_small.all() and peak < _HIGHEST_PEAK):
            return None

        positions = math.prod(self.shape)
        entries, root = positions * (len(self.rows) - 1), math.sqrt(positions)
        count, underflow = 3 * max(self.depths.values()) + 1, 2.0**-50 * math.sqrt(entries)
        model, worst_case = counted_roundings(entries, count, gain, offset * root + underflow)
        model = replace(model, peak=max(model.peak, self.peak * (1 + self.largest_offset)))
        roundings = with_jump((model, worst_case), slope, floor * root)
        return Piecewise(sources, lipschitz, roundings)


def _exactly(tensor: Tensor) -> Enclosure:
    return Enclosure(tensor, tensor.abs())


def _as_matrices(columns: list[Tensor]) -> Tensor:
    """Give [signs, positions, rows, columns], with only as many positions as differ."""
    stack = torch.stack(torch.broadcast_tensors(*columns), -1)
    return stack.expand(3, *stack.shape[1:]).flatten(2, -2).transpose(1, 2)


def _sizes(numbers: Enclosure) -> Tensor:
    return numbers.value.abs() + gamma(numbers.roundings + 1) * numbers.magnitude


def _norms(sizes: Tensor) -> tuple[float, float]:
    """Bound matrices by the norm of their rows' sums. The last column is the constant, and stands apart."""
    linear, last = (
        float(part.abs().sum(-1).norm(dim=-1).max()) for part in (sizes[..., :-1], sizes[..., -1:])
    )
    return linear * (1 + gamma(64)), last * (1 + gamma(64))


def _largest_norm(matrices: Enclosure) -> float:
    """Bound many small matrices by Gershgorin's circles, which is exact for orthogonal rows or columns."""
    value, size = matrices.value, float(matrices.magnitude.sum((-1, -2)).max())
    rows, columns = ((wide @ wide.mT).abs().sum(-1).amax(-1) for wide in (value, value.mT))
    squared = float(rows.minimum(columns).max()) + gamma(32) * size * size + 2.0**-400
    return round_up(math.sqrt(squared) + gamma(matrices.roundings + 1) * size)
