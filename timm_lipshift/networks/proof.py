"""The engine for graphs: all that is proven of one recorded network."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..bounds import round_up
from ..bounds.allowance import Exact, pixel_error
from ..bounds.arithmetic import gamma
from ..bounds.flow import Errors, bottlenecks, rounding_errors
from ..bounds.radius import Change
from ..errors import CertificationError
from ..proof import LayerBound, ProvenPass
from ..proof.cache import private_arithmetic
from ..proof.devices import CPU, in_float64
from ..proof.engine import Chunk, Proof, Watch
from .ends import end_of
from .graph import Graph
from .margins import Margins
from .outputs import OutputRates
from .rules import Steps

_NUMBERS_PER_CHUNK = 2**22
# Logits closer than this can round to equal probabilities, in float32 and in float64.
_TIE, _EXACT_TIE = 2.0**-16, 2.0**-36
# A softmax keeps a class's probability clear of underflow within this gap, among up to 2^27 classes.
_GAP, _EXACT_GAP = 64.0, 680.0
# No radius of a quarter of one grey level, under such a bound, is the bound's fault.
_USELESS_RADIUS, _HUGE_BOUND = 1e-3, 1e3


class GraphProof(Proof):
    """It holds its own copy of the weights. `like` has the type and device that the graph computes in."""

    def __init__(self, graph: Graph, like: Tensor) -> None:
        self.graph, self.steps, self.end, self._like = graph, Steps(graph), end_of(graph), like
        self.output_size = graph.nodes[graph.output].shape[1:]
        has_margins = len(self.output_size) == 1 and self.output_size[0] > 1
        self._margins = Margins(self.steps, self.end.logits) if has_margins else None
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
        return bounds or [LayerBound(1.0, "copies", self.output_size, name="input")]

    def class_count(self) -> int:
        if self.end.no_label:
            raise CertificationError(
                f"Cannot certify a label: {self.end.no_label}. Return the logits, or use output_bounds"
            )
        return max(math.prod(self.output_size), 2)

    def margins(self, classes: Tensor) -> Tensor:
        with private_arithmetic():
            if self._margins:
                return self._margins.rates(classes)
            return self._entries.of(self.end.logits).reshape(1, 1).expand(len(classes), 2)

    def like(self) -> Tensor:
        return self._like

    def chunks(self, pixels: Tensor, exact: Exact, watch: Watch) -> Iterator[Chunk]:
        largest = max(node.size for node in self.graph.nodes)
        for part in pixels.split(max(1, _NUMBERS_PER_CHUNK * (8 if pixels.is_cuda else 1) // largest)):
            with private_arithmetic():
                chunk = self._chunk(part, exact, watch)
            yield chunk

    def remarks(self, result: ProvenPass) -> Iterator[str]:
        total = self.steps.lipschitz(self.end.logits)
        if total < _HUGE_BOUND or not self._margins:
            return
        if len(result.radius) and result.radius.max() < _USELESS_RADIUS:
            worst = sorted(self.layer_bounds(), key=lambda bound: bound.lipschitz, reverse=True)[:3]
            named = ", ".join(f"{bound.lipschitz:.3g} at {bound.name}" for bound in worst)
            yield (
                f"This network's proven Lipschitz bound is {total:.2g}, so its radii are true but too small "
                "to certify anything. The bound is the product of its layers' gains (the largest: "
                f"{named}), and ordinary training does not hold those down. Train it with a loss that "
                "counts the bound, or train a model that is built for it, with `lipshift train`"
            )

    @cached_property
    def _entries(self) -> OutputRates:
        return OutputRates(self.steps, self._wide_constants(CPU))

    def _wide_constants(self, device: torch.device) -> list[Tensor]:
        if device not in self._widened:
            self._widened[device] = [in_float64(tensor, device) for tensor in self.graph.constants]
        return self._widened[device]

    def _chunk(self, pixels: Tensor, exact: Exact, watch: Watch) -> Chunk:
        outputs, logits, errors = self._run(pixels, exact, watch)

        def change(rates: Tensor, base: Tensor, growth: Tensor) -> Change:
            # Twice the error: once for the image, once for its perturbed copy.
            return Change((rates + growth) * (1 + gamma(1)), 2 * base)

        def output_change() -> Change:
            last = self.graph.output
            return change(self._entries.of(last), *self._entries.errors(last, errors))

        def margin_change(classes: Tensor) -> Change:
            if self._margins:
                base, growth = self._margins.errors(classes, errors)
            else:
                base, growth = (part.reshape(-1, 1) for part in self._entries.errors(self.end.logits, errors))
            if self.end.kind:  # the label must survive the last operation's rounding too
                base = base + (_EXACT_TIE if exact else _TIE)
            if self.end.kind == "_log_softmax":
                own = errors.added[self.steps.step_of[self.end.node]]
                base, growth = base + own.base[:, None], growth + 2 * own.growth
            return change(self.margins(classes), base, growth)

        room = errors.room.masked_fill(~pixels.flatten(1).isfinite().all(1).cpu(), 0)
        gap = (_EXACT_GAP if exact else _GAP) if self.end.kind == "_softmax" else math.inf
        return Chunk(outputs, logits, room, output_change, margin_change, gap)

    def _run(self, pixels: Tensor, exact: Exact, watch: Watch) -> tuple[Tensor, Tensor, Errors]:
        """Give the outputs, the logits, and the errors of every step, on the CPU."""
        steps, count, norms, kept = self.steps, len(pixels), {}, {}
        wanted = {read for step in steps.steps for read in step.reads}
        x = (
            pixels if count else pixels.new_zeros(1, *pixels.shape[1:])
        )  # a reshape cannot tell the size of none

        def measure(node: int, result: Tensor) -> None:
            if (step := steps.step_of.get(node)) in wanted:
                rows = (result.cpu() if result.is_mps else result).reshape(len(x), -1)
                norms[step] = torch.linalg.vector_norm(rows[:count], dim=1, dtype=torch.float64).cpu()
            if node == self.end.logits:
                kept[node] = result.reshape(len(x), -1)[:count].cpu()
            if watch:
                watch()

        x, constants = (x, None) if exact is False else (x.double(), self._wide_constants(x.device))
        outputs = self.graph.run(x.contiguous(), constants, measure)[:count].cpu()
        start = torch.full((count,), pixel_error(exact, x[0].numel()), dtype=torch.float64)
        return outputs, kept[self.end.logits], rounding_errors(steps.steps, steps.bounds, norms, start, exact)
