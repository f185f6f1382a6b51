"""Bound each of a network's outputs, which changes less than all of them together do."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..bounds import WorstCase
from ..bounds.arithmetic import gamma
from ..bounds.flow import Errors
from .graph import Constant, Graph, Result
from .margins import Margins
from .operations import MOVES
from .pooling import AVERAGES
from .rules import Steps

_WEIGHTS = {"convolution": ("weight", "bias"), "addmm": ("mat2", "self"), "mm": ("mat2", None)}
"""The arguments that hold a product's weights and its bias."""

# What the rows of an affine end may cost. Past these, its last layer is bounded alone.
_MOST_NUMBERS, _MOST_FLOPS, _NUMBERS_AT_A_TIME = 2**28, 6e10, 2**21
_MOST_JOINT_ROWS = 32
_UNDERFLOW = 2.0**-500


class OutputRates:
    """Lipschitz bounds on single entries. Each rule gives a true one, and an entry takes its lowest.

    Args:
        steps: The graph's proven steps.
        constants: The graph's, in float64 on the CPU.
    """

    def __init__(self, steps: Steps, constants: Sequence[Tensor]) -> None:
        self._steps, self._nodes, self._constants = steps, steps.graph.nodes, constants
        self._known: dict[int, Tensor] = {}

    def of(self, index: int) -> Tensor:
        """Bound each entry of a node as a function of the image, in the node's shape."""
        if index not in self._known:
            self._known[index] = self._lowest(index)
        return self._known[index]

    def _lowest(self, index: int) -> Tensor:
        node = self._nodes[index]
        rates = torch.full(node.shape, self._steps.lipschitz(index), dtype=torch.float64)
        if not index:
            return rates
        for rule in (self._by_rows, self._by_last_node, self._jointly):
            if (found := rule(index)) is not None:
                rates = rates.minimum((found * (1 + gamma(4)) + _UNDERFLOW).nan_to_num(math.inf, math.inf))
        return rates

    def errors(self, index: int, errors: Errors) -> tuple[Tensor, Tensor]:
        """Bound each entry's rounding by `base + growth * r`, within r of each of n images: [n, ...]."""
        step_of, shape = self._steps.step_of, self._nodes[index].shape
        last, by_image = self._steps.graph.before_reshapes(index), (-1, *[1] * (len(shape) - 1))
        if self._nodes[last].kind not in _WEIGHTS or not self._has_bounded_inputs(last):
            whole = errors.total[step_of[index]]
            return whole.base.view(by_image), whole.base.new_tensor(whole.growth)
        # What enters a last product is carried to an entry by that entry's row alone.
        entering, own = errors.total[step_of[self._nodes[last].inputs[0]]], errors.added[step_of[last]]
        rows = self._row_lengths(last).reshape(shape)
        base = rows * entering.base.view(by_image) + own.base.view(by_image)
        return base, rows * entering.growth + own.growth

    def _is_affine(self, index: int) -> bool:
        return bool(index) and self._steps.is_affine(index) and self._has_bounded_inputs(index)

    def _has_bounded_inputs(self, index: int) -> bool:
        return all(source in self._steps.step_of for source in self._nodes[index].inputs)

    def _by_last_node(self, index: int) -> Tensor | None:
        steps, node = self._steps, self._nodes[index]
        if activation := steps.activations.get(index):
            return activation.slopes.gain * self.of(activation.source)
        if len(node.inputs) != 1 or not self._has_bounded_inputs(index):
            return None
        (source,) = node.inputs
        if scaling := steps.scalings.get(index):
            return scaling.scale.magnitude * (1 + gamma(scaling.scale.roundings)) * self.of(source)
        if node.kind in MOVES:
            return steps.moved(node, {source: self.of(source)}).abs()  # a constant may be among the entries
        if node.kind in AVERAGES:
            rates = self.of(source)
            return node.run({source: rates}, self._constants) * (1 + gamma(rates.numel() + 4))
        if node.kind in ("_softmax", "_log_softmax"):
            # Of log p_i the gradient is a mean of those of z_i - z_j, and of p_i at most a quarter of one.
            rates = self.of(source)
            margins = rates + rates.amax(node.args["dim"], keepdim=True)
            return margins / 4 if node.kind == "_softmax" else margins
        return self._row_lengths(index) * steps.lipschitz(source) if node.kind in _WEIGHTS else None

    def _row_lengths(self, index: int) -> Tensor:
        """With its weights squared and no bias, a product takes ones to its rows' squared lengths."""
        node = self._nodes[index]
        (source,), (weights, bias) = node.inputs, _WEIGHTS[node.kind]
        squares = self._constants[node.args[weights].index].square()
        arguments = node.args | {weights: Constant(0)}
        if bias:
            arguments[bias] = None if node.kind == "convolution" else Constant(1)
        ones = squares.new_ones(self._nodes[source].shape)
        sums = replace(node, args=arguments).run({source: ones}, [squares, squares.new_zeros(1)])
        return sums.sqrt() * (1 + gamma(squares.numel()))

    def _by_rows(self, last: int) -> Tensor | None:
        """Find the rows of the affine map that ends at a node, by one backward pass for each.

        With the rows g_s as computed, an entry is `sum of g_s . h_s` over the nodes h_s that the map reads,
        plus a constant, plus `d . h` for each input h of a node whose backward pass erred by d.
        """
        if not self._is_affine(last):
            return None
        inner, read = list[int](), {last}
        for index in range(last, 0, -1):
            if index in read and self._is_affine(index):
                inner.insert(0, index)
                read = read - {index} | set(self._nodes[index].inputs)
        count, numbers = self._nodes[last].size, sum(self._nodes[index].size for index in (*inner, *read))
        if count * numbers > _MOST_NUMBERS or count * sum(map(self._flops, inner)) > _MOST_FLOPS:
            return None
        entries = torch.arange(count).split(max(1, _NUMBERS_AT_A_TIME // numbers))
        rates = [self._of_rows(part, inner, sorted(read)) for part in entries]
        return torch.cat(rates).view(self._nodes[last].shape)

    def _of_rows(self, entries: Tensor, inner: list[int], read: list[int]) -> Tensor:
        steps, nodes, count = self._steps, self._nodes, len(entries)
        with torch.enable_grad():
            shapes = {index: (count * nodes[index].shape[0], *nodes[index].shape[1:]) for index in read}
            results = {
                i: torch.zeros(shape, dtype=torch.float64, requires_grad=True) for i, shape in shapes.items()
            }
            for index in inner:
                results[index] = nodes[index].run(results, self._constants)
            picked = results[inner[-1]].reshape(count, -1)[torch.arange(count), entries]
            gradients = torch.autograd.grad(picked.sum(), list(results.values()))
        rates = torch.zeros(count, dtype=torch.float64)
        for index, gradient in zip(results, gradients, strict=True):
            length = gradient.reshape(count, -1).norm(dim=1) * (1 + gamma(nodes[index].size + 2)) + _UNDERFLOW
            rates += length * (steps.lipschitz(index) if index in read else self._backward_error(index))
        return rates * (1 + gamma(len(results)))

    def _backward_error(self, index: int) -> float:
        """Bound what rounding in a node's backward pass adds to a rate, per unit of the node's gradient.

        No sum in it has more terms than the node has entries, and on absolute values a transpose has the gain
        of its map. For a node that only copies, that is at most the root of its size.
        """
        steps, node = self._steps, self._nodes[index]
        step = steps.step_of[index]
        worst_case = steps.plain.get(step, steps.steps[step]).worst_case or WorstCase()
        terms = node.size + sum(self._nodes[source].size for source in node.inputs) + len(self._nodes)
        gain = max(worst_case.gain, 1) * math.sqrt(node.size)
        return gamma(terms + worst_case.roundings) * gain * sum(map(steps.lipschitz, node.inputs))

    def _flops(self, index: int) -> float:
        node = self._nodes[index]
        if node.kind not in _WEIGHTS:
            return 0.0
        positions = max(math.prod(each.shape) / each.shape[1] for each in (node, self._nodes[node.inputs[0]]))
        return 4.0 * positions * self._constants[node.args[_WEIGHTS[node.kind][0]].index].numel()

    def _jointly(self, index: int) -> Tensor | None:
        """An output is its margin over one that is always zero, so a last matrix gets the margins' bound."""
        graph, node = self._steps.graph, self._nodes[index]
        if node.kind not in ("mm", "addmm") or node.shape[0] != 1 or node.size > _MOST_JOINT_ROWS:
            return None
        if not any(earlier < index for earlier in self._steps.activations):
            return None
        matrix = torch.nn.functional.pad(graph.constants[node.args["mat2"].index], (0, 1))
        arguments = {"self": Result(node.inputs[0]), "mat2": Constant(len(graph.constants))}
        wider = replace(node, op=torch.ops.aten.mm.default, args=arguments, shape=(1, node.size + 1))
        steps = Steps(Graph([*graph.nodes[:index], wider], [*graph.constants, matrix], index))
        return Margins(steps, index).rates(torch.tensor([node.size]))[:, :-1]
