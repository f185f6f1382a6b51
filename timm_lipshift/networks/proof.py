"""All that is proven of one graph, and the radii that follow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..bounds import certified_radius, round_up
from ..bounds.allowance import Exact, pixel_error
from ..bounds.arithmetic import gamma
from ..bounds.flow import bottlenecks, rounding_errors
from ..errors import CertificationError
from ..layers import LayerBound
from .graph import Graph
from .margins import Margins
from .rules import Steps

_NUMBERS_PER_CHUNK = 2**22


class GraphProof:
    """It holds its own copy of the weights, so nothing that happens to the network reaches it."""

    def __init__(self, graph: Graph) -> None:
        shape = graph.nodes[graph.output].shape
        if len(shape) != 2 or shape[1] < 2:
            raise CertificationError(
                "Cannot certify: the network must give one tensor of logits, [images, classes], with two "
                f"classes or more. For one image it gives shape {shape}"
            )
        self.graph, self.steps, self.classes = graph, Steps(graph), shape[1]
        self._margins = Margins(self.steps, graph.output)
        self._widened: dict[torch.device, list[Tensor]] = {}
        self.steps.linears.clear()  # each holds its weights twice more

    def layer_bounds(self) -> list[LayerBound]:
        """Bound each stretch between two tensors that all paths pass. A residual block is one stretch."""
        steps, bounds, previous = self.steps, [], 0
        shapes = {step: self.graph.nodes[node].shape for node, step in steps.step_of.items()}
        last = steps.step_of[self.graph.output]
        for index in bottlenecks(steps.steps, last):
            step, ratio = steps.steps[index], steps.bounds[index] / steps.bounds[previous]
            if index in shapes and (ratio != 1 or index == last):
                size = shapes[index][1:] if shapes[index][0] == 1 else shapes[index]
                bounds.append(LayerBound(round_up(ratio), step.method, size, name=step.name))
                previous = index
        return bounds or [LayerBound(1.0, "copies", (self.classes,), name="input")]

    def margins(self, classes: Tensor) -> Tensor:
        """Bound `z_i - z_j` for each i of N classes and each j of all K: [N, K]."""
        return self._margins.rates(classes)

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
        steps, norms = self.steps, {}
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
        errors = rounding_errors(steps.steps, steps.bounds, norms, start_errors, exact)

        base, growth = self._margins.errors(label, errors)
        # Twice the error: once for the image, once for its perturbed copy.
        radius = certified_radius(logits, label, (self.margins(label) + growth) * (1 + gamma(1)), 2 * base)
        return label, radius.minimum(errors.room).masked_fill(~pixels.flatten(1).isfinite().all(1).cpu(), 0)
