"""All that is proven of one graph, and the radii that follow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..bounds import Enclosure, certified_radius, round_up
from ..bounds.allowance import Exact, pixel_error
from ..bounds.arithmetic import gamma, rescaled
from ..bounds.flow import bottlenecks, rounding_errors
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
from ..layers import LayerBound
from ..layers.container import require_finite
from .graph import Graph
from .rules import Steps

_NUMBERS_PER_CHUNK = 2**22
# What the joint bound may cost. Past these it covers fewer layers, or is left out.
_MOST_JOINT_ROWS, _MOST_JOINT_NUMBERS, _MOST_JOINT_FLOPS = 512, 2**24, 2e10
_MOST_JOINT_LAYERS, _MOST_PAIRS, _MOST_PAIR_WORK = 16, 1000, 7e9


class GraphProof:
    """It holds its own copy of the weights, so nothing that happens to the network reaches it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._steps = graph, Steps(graph)
        self.classes = graph.nodes[graph.output].shape[1]
        last = self._before_reshapes(graph.output)
        self._head = last if self._is_matrix(last) else None
        if self._head is None:
            self._features, self._distances = graph.output, None
        else:
            head = self._steps.linears[last]
            self._features, self._distances = head.source, RowDistances(head.kernel)
            require_finite(self._distances.largest * self._steps.reach(head.source))
        self._joint = self._joint_margins()
        self._widened: dict[torch.device, list[Tensor]] = {}
        self._steps.linears.clear()  # each holds its weights twice more

    def layer_bounds(self) -> list[LayerBound]:
        """Bound each stretch between two tensors that all paths pass. A residual block is one stretch."""
        steps, bounds, previous = self._steps, [], 0
        shapes = {step: self.graph.nodes[node].shape for node, step in steps.step_of.items()}
        last = steps.step_of[self.graph.output]
        for index in bottlenecks(steps.steps, last):
            step, ratio = steps.steps[index], steps.reaches[index] / steps.reaches[previous]
            if index in shapes and (ratio != 1 or index == last):
                size = shapes[index][1:] if shapes[index][0] == 1 else shapes[index]
                bounds.append(LayerBound(round_up(ratio), step.method, size, name=step.name))
                previous = index
        return bounds or [LayerBound(1.0, "copies", (self.classes,), name="input")]

    def margins(self, classes: Tensor) -> Tensor:
        """Bound `z_i - z_j` for each i of N classes and each j of all K: [N, K]."""
        rates = self._head_rates(classes) * round_up(self._steps.reach(self._features)) + 2.0**-1000
        return rates if self._joint is None else rates.minimum(self._joint[classes])

    def certify(self, pixels: Tensor, exact: Exact, watch: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """Give labels and radii, on the CPU. On the fast path, `watch` is called after each operation."""
        largest = max(math.prod(node.shape) for node in self.graph.nodes)
        count = max(1, _NUMBERS_PER_CHUNK * (8 if pixels.is_cuda else 1) // largest)
        labels, radii = zip(
            *(self._certify(chunk, exact, watch) for chunk in pixels.split(count)), strict=True
        )
        return torch.cat(labels), torch.cat(radii)

    def _wide_constants(self, device: torch.device) -> list[Tensor]:
        if device not in self._widened:
            moved = (tensor.to(device) for tensor in self.graph.constants)  # first: MPS has no float64
            self._widened[device] = [item.double() if item.is_floating_point() else item for item in moved]
        return self._widened[device]

    def _certify(self, pixels: Tensor, exact: Exact, watch: Callable[[], None]) -> tuple[Tensor, Tensor]:
        steps, norms = self._steps, {}
        if not len(pixels):
            return torch.empty(0, dtype=torch.int64), torch.empty(0, dtype=torch.float64)
        wanted = {read for step in steps.steps for read in step.reads}

        def measure(node: int, result: Tensor) -> None:
            if (step := steps.step_of.get(node)) in wanted:
                rows = (result.cpu() if result.is_mps else result).reshape(len(pixels), -1)
                norms[step] = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).cpu()
            if exact is False:
                watch()

        x, constants = (
            (pixels, None) if exact is False else (pixels.double(), self._wide_constants(pixels.device))
        )
        logits = self.graph.run(x.contiguous(), constants, measure).cpu()
        label = logits.argmax(1)
        start = pixel_error(exact, pixels[0].numel())
        start_errors = torch.full((len(pixels),), start, dtype=torch.float64)
        errors = rounding_errors(steps.steps, steps.reaches, norms, start_errors, exact)

        head_rates, entering = self._head_rates(label), errors.total[steps.step_of[self._features]]
        base, growth = head_rates * entering.base[:, None], head_rates * entering.growth
        if self._head is not None:  # a difference of two entries errs by less than twice the vector's error
            own = errors.added[steps.step_of[self._head]]
            base, growth = base + 2 * own.base[:, None], growth + 2 * own.growth
        # Twice the error: once for the image, once for its perturbed copy.
        radius = certified_radius(logits, label, (self.margins(label) + growth) * (1 + gamma(1)), 2 * base)
        return label, radius.minimum(errors.room).masked_fill(~pixels.flatten(1).isfinite().all(1).cpu(), 0)

    def _head_rates(self, classes: Tensor) -> Tensor:
        if self._distances is None:
            return torch.full((len(classes), self.classes), round_up(math.sqrt(2)), dtype=torch.float64)
        return self._distances.from_rows(classes)

    def _before_reshapes(self, index: int) -> int:
        while self.graph.nodes[index].kind == "reshape":
            index = self.graph.nodes[index].inputs[0]
        return index

    def _is_matrix(self, index: int) -> bool:
        """Whether the node is one matrix times all of an image's features."""
        linear = self._steps.linears.get(index)
        return linear is not None and not linear.axes and self.graph.nodes[index].shape[0] == 1

    def _hidden_before(self, index: int) -> tuple[int, Slopes] | None:
        """Give the narrow dense layer, and its activation, that a matrix is applied to."""
        activation = self._before_reshapes(self._steps.linears[index].source)
        if activation in self._steps.slopes:
            hidden = self._before_reshapes(self.graph.nodes[activation].inputs[0])
            if self._is_matrix(hidden) and self.graph.nodes[hidden].shape[1] <= _MOST_JOINT_ROWS:
                return hidden, self._steps.slopes[activation]
        return None

    def _joint_margins(self) -> Tensor | None:
        """Start at the first of the dense layers that end the network, and bound each from the one before."""
        if self._head is None or self.classes > _MOST_JOINT_ROWS:
            return None
        index, typical = self._head, torch.eye(self.classes, dtype=torch.float64)
        later: list[tuple[Slopes, Enclosure, float, Tensor]] = []
        while len(later) < _MOST_JOINT_LAYERS and (hidden := self._hidden_before(index)):
            linear = self._steps.linears[index]
            later.append((hidden[1], linear.kernel, self._steps.reach(linear.source), typical))
            index, typical = hidden[0], rescaled(typical @ linear.kernel.value)[0]
        ellipsoid, pairs = self._ellipsoid(index, typical), math.comb(self.classes, 2)
        while ellipsoid and later:
            slopes, matrix, reach, typical = later.pop()
            if not later and pairs <= _MOST_PAIRS and pairs * len(ellipsoid.factor) ** 3 <= _MOST_PAIR_WORK:
                return margins_after(ellipsoid, slopes, matrix, reach)
            ellipsoid = ellipsoid_after(ellipsoid, slopes, matrix, reach, typical)
        return margins_within(ellipsoid) if ellipsoid else None

    def _ellipsoid(self, index: int, typical: Tensor) -> Ellipsoid | None:
        """Follow a matrix back through the activations and linear maps before it, as far as is affordable."""
        steps, last = self._steps, self._steps.linears[index]
        matrix = last.kernel
        rows, links, numbers, flops = len(matrix.value), list[Link](), 0, 0.0
        index = self._before_reshapes(last.source)
        while True:
            node, link = self.graph.nodes[index], None
            if linear := steps.linears.get(index):
                source = linear.source
                link = linear.link(steps.reach(source))
                flops += 2.0 * rows * math.prod(node.shape) * linear.kernel.value[0].numel()
            elif index in steps.slopes:
                source = node.inputs[0]
                link = Link.of_activation(steps.slopes[index], steps.reach(source))
            if link is None:
                break
            numbers += rows * math.prod(self.graph.nodes[source].shape)
            if numbers > _MOST_JOINT_NUMBERS or flops > _MOST_JOINT_FLOPS:
                break
            links.append(link)
            index = self._before_reshapes(source)
        return ellipsoid_of(matrix, steps.reach(last.source), links, typical)
