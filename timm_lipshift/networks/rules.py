"""Turn each operation of a graph into a step with a proven gain, or refuse it by name."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..bounds import product_up, round_up
from ..bounds.arithmetic import frobenius_up
from ..bounds.entrywise import (
    CURVES,
    Roundings,
    copying_gain,
    counted_roundings,
    curve_roundings,
    largest_sums,
    most_adaptive_windows,
    root_roundings,
    root_up,
    softmax_roundings,
)
from ..bounds.flow import Edge, Step, next_bound
from ..bounds.joint import Slopes
from ..bounds.strided import coarse_norm, most_windows
from ..errors import CertificationError
from ..proof.limits import require_affordable_work
from .graph import Constant, Graph, Node, refusal
from .linear import Linear, Scaling, constant, linear_of, number, pair, scaling_of
from .operations import MOVES

_AVERAGES = {"avg_pool2d", "_adaptive_avg_pool2d", "mean", "sum"}
_PRODUCTS = {"mm", "addmm", "convolution"}
_CLAMPS = {"hardtanh", "clamp", "clamp_min", "clamp_max"}
_LEAST_GAIN = 2.0**-100
_MOST_FUSED = 2  # scalings after a linear map; with more, their product could leave float64's range
_HIGHEST_PEAK = 2.0**60
_PRODUCT = "a product of two activations has no Lipschitz bound, unless it is the square in an l2 pooling"


@dataclass(frozen=True)
class _Squares:
    """Sums of the squares of node `source`, with no negative weight. Only their root has a bound."""

    source: int
    column_sum: float = 1.0
    roundings: int = 1
    peak: float = 1.0
    """No value so far exceeds this many times the largest square."""
    is_sign: bool = False
    """Only the sign of those sums, which `lp_pool2d` multiplies them by."""
    equal_to: int = -1
    """The first node with these same sums."""


class Steps:
    """A graph's steps, and for each a proven Lipschitz bound from the input."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.steps, self.bounds = graph, [Step("input", "input")], [1.0]
        self.step_of = {0: 0}
        self.linears: dict[int, Linear] = {}
        self.slopes: dict[int, Slopes] = {}
        self.scalings: dict[int, Scaling] = {}
        # For a node that only copies entries: the step that they are from, and which one each is.
        self._origins: dict[int, tuple[int, Tensor]] = {}
        self._sorted: dict[object, int] = {}
        self._squares: dict[int, _Squares] = {}
        # First all that is quick, so that a refusal comes at once.
        read, work = {}, 0.0
        for index, node in enumerate(graph.nodes):
            with _naming(node):
                if scaling := scaling_of(graph, node):
                    self.scalings[index] = scaling
                elif node.kind in _PRODUCTS:
                    read[index] = linear_of(graph, node)
                    require_affordable_work(work := work + read[index][0].flops(), graph.nodes[0].shape[1:])
        for index, node in enumerate(graph.nodes[1:], 1):
            with _naming(node):
                if self._is_square(node):
                    self._square(index, node)
                else:
                    step = self._linear(index, *read.pop(index)) if index in read else self._step(index, node)
                    self.step_of[index] = self._add(step)
        if graph.output in self._squares:
            raise refusal(graph.nodes[graph.output].kind, graph.nodes[graph.output].place, _PRODUCT)
        self._origins.clear()

    def lipschitz(self, node: int) -> float:
        return self.bounds[self.step_of[node]]

    def is_affine(self, index: int) -> bool:
        """Say whether the node is an affine function of its inputs."""
        kind = self.graph.nodes[index].kind
        is_plain = kind in MOVES | _AVERAGES | {"add", "sub", "rsub", "neg"}
        return index in self.step_of and (is_plain or kind in _PRODUCTS or index in self.scalings)

    def is_matrix(self, node: int) -> bool:
        """Say whether the node is one matrix times all of an image's features."""
        linear = self.linears.get(node)
        return linear is not None and not linear.axes and self.graph.nodes[node].shape[0] == 1

    def _add(self, step: Step) -> int:
        step = replace(step, sources=[(source, max(gain, _LEAST_GAIN)) for source, gain in step.sources])
        if not (bound := next_bound(step, self.bounds)) < math.inf:
            raise CertificationError("the weights are so large that the bound overflows float64")
        self.steps.append(step)
        self.bounds.append(bound)
        return len(self.steps) - 1

    def _made(
        self, node: Node, method: str, gains: list[Edge], roundings: Roundings | None = None, **more: Any
    ) -> Step:
        """Make a step from gains on nodes. If it rounds, it does so at the size of its node's inputs."""
        step = Step(node.place or node.kind, method, [(self.step_of[i], gain) for i, gain in gains], **more)
        if roundings is None:
            return step
        reads = step.reads or [self.step_of[index] for index in node.inputs]
        return replace(step, reads=reads, rounding=roundings[0], worst_case=roundings[1])

    def _size(self, index: int) -> int:
        return math.prod(self.graph.nodes[index].shape)

    def _step(self, index: int, node: Node) -> Step:
        kind, args, source = node.kind, node.args, node.inputs[0]
        if index in self.scalings:
            return self._scaling(index, node)
        if kind in MOVES:
            return self._move(index, node)
        if kind in ("add", "sub", "rsub"):
            return self._sum(index, node)
        if kind in ("amax", "amin") or (kind in ("maximum", "minimum") and len(node.inputs) == 2):
            return self._extreme(index, node)
        if kind == "sort":
            return self._made(node, "sorting", [(source, 1.0)])
        if kind in ("_softmax", "_log_softmax"):
            # Their Jacobians are diag(p) - p p' and I - 1 p'.
            terms, is_log = node.shape[args["dim"]], kind == "_log_softmax"
            roundings = softmax_roundings(self._size(index), terms, is_log)
            return self._made(node, "softmax", [(source, root_up(terms) if is_log else 0.5)], roundings)
        if kind in _AVERAGES:
            rows, columns, terms = self._sums(index, node)
            gain = round_up(math.sqrt(rows * columns))
            model, worst_case = counted_roundings(self._size(index), terms + 2, gain)
            model = replace(model, peak=max(model.peak, math.sqrt(terms)))  # the sum, before it is divided
            return self._made(node, "mean", [(source, gain)], (model, worst_case))
        if kind in ("max_pool2d_with_indices", "adaptive_max_pool2d"):
            # A maximum moves no further than some entry of its window does.
            if kind == "adaptive_max_pool2d":
                counts = map(most_adaptive_windows, self.graph.nodes[source].shape[2:], node.shape[2:])
            else:
                strides = pair(args["stride"] or args["kernel_size"])
                counts = map(most_windows, pair(args["kernel_size"]), strides, pair(args["dilation"]))
            return self._made(node, "windows", [(source, root_up(math.prod(counts)))])
        if kind == "linalg_vector_norm" and args["ord"] == 2:
            terms = self._size(source) // self._size(index)
            return self._root(index, node, _Squares(source, 1.0, terms + 1, terms))
        if kind == "mul":
            raise CertificationError(_PRODUCT)
        if source in self._squares:
            return self._root(index, node, self._squares[source])
        self.slopes[index], roundings = self._activation(index, node)
        return self._made(node, "slope", [(source, self.slopes[index].gain)], roundings)

    def _activation(self, index: int, node: Node) -> tuple[Slopes, Roundings | None]:
        kind, args, entries = node.kind, node.args, self._size(index)
        if entries != self._size(node.inputs[0]):
            raise CertificationError("its constant is larger than its input")
        if exact := {"relu": Slopes(0, 1), "abs": Slopes(-1, 1), "neg": Slopes(-1, -1)}.get(kind):
            return exact, None
        if kind in CURVES:
            return CURVES[kind], curve_roundings(entries, max(1.0, CURVES[kind].gain))
        if kind in ("leaky_relu", "_prelu_kernel"):
            leak = constant(self.graph, args["negative_slope" if kind == "leaky_relu" else "weight"]).value
            slopes = Slopes(min(float(leak.min()), 1), max(float(leak.max()), 1))
            return slopes, counted_roundings(entries, 2, slopes.gain)
        if kind == "elu":
            alpha, scale, rate = (number(args[name]) for name in ("alpha", "scale", "input_scale"))
            if not all(2.0**-20 < value < 2.0**20 for value in (alpha, scale, rate)):
                raise CertificationError("it is only covered for positive constants of moderate size")
            slopes = Slopes(0, round_up(scale * max(1, alpha * rate)))
            return slopes, curve_roundings(entries, slopes.gain, alpha * scale)
        if kind in _CLAMPS or kind in ("maximum", "minimum"):
            given = [value for value in args.values() if isinstance(value, Constant | int | float)]
            ends = [constant(self.graph, end).value for end in given if end not in (math.inf, -math.inf)]
            if (
                args.get("min", args.get("min_val")) == math.inf
                or args.get("max", args.get("max_val")) == -math.inf
            ):
                raise CertificationError("its output is infinite")
            # An end that float32 cannot hold moves by a rounding.
            moved = [float(end.abs().max()) for end in ends if not end.float().double().equal(end)]
            offset = max(moved, default=0) * math.sqrt(entries)
            return Slopes(0, 1), counted_roundings(entries, 1, 1.0, offset) if moved else None
        raise CertificationError("it has no known Lipschitz bound")

    # Linear maps and scalings

    def _linear(self, index: int, linear: Linear, roundings: Roundings) -> Step:
        first = self.scalings.get(linear.source)
        if (
            first
            and linear.source not in self.linears
            and self._size(linear.source) == self._size(first.source)
        ):
            # An even scale gains nothing by it, and a very uneven one would inflate its own rounding.
            uneven = first.gain / 1024 < first.least_gain < first.gain * (1 - 1e-9)
            if first.is_by_channel and uneven:
                linear = linear.after(first, self.step_of[linear.source])
        return self._fused(index, linear, roundings)

    def _fused(self, index: int, linear: Linear, roundings: Roundings) -> Step:
        self.linears[index], readers = linear, self.graph.readers[index]
        if index != self.graph.output and len(readers) == 1 and self._fuses(readers[0]):
            gain, method = coarse_norm(linear.kernel), "frobenius"  # only the next rounding depends on this
        else:
            gain, method = linear.bound()
        carried = [*linear.carried, *([(linear.before[0], gain * linear.before[1])] if linear.before else [])]
        step = self._made(
            self.graph.nodes[index], method, [(linear.source, gain)], roundings, carried=carried
        )
        return replace(step, name=self.steps[linear.carried[0][0]].name) if linear.carried else step

    def _fuses(self, index: int) -> bool:
        scaling = self.scalings.get(index)
        if not (scaling and scaling.is_by_channel and (linear := self.linears.get(scaling.source))):
            return False
        return len(linear.carried) < _MOST_FUSED and self._size(index) == self._size(scaling.source)

    def _scaling(self, index: int, node: Node) -> Step:
        scaling, entries = self.scalings[index], self._size(index)
        gain = product_up([scaling.gain, root_up(entries // self._size(scaling.source))])
        offset = frobenius_up(scaling.shift) * math.sqrt(entries / scaling.shift.numel())
        roundings = counted_roundings(entries, 10 if node.kind == "native_batch_norm" else 3, gain, offset)
        if self._fuses(index):
            linear = self.linears[scaling.source].then(scaling, self.step_of[scaling.source])
            return self._fused(index, linear, roundings)
        return self._made(node, "scale", [(scaling.source, gain)], roundings)

    def _sum(self, index: int, node: Node) -> Step:
        (first, second), alpha, entries = node.inputs, abs(number(node.args["alpha"])), self._size(index)
        if node.kind == "rsub":
            first, second = second, first
        spreads = [root_up(entries // self._size(source)) for source in (first, second)]
        gains = [(first, spreads[0]), (second, product_up([alpha, spreads[1]]))]
        roundings = counted_roundings(entries, 3, max(gain for _, gain in gains))
        mean = self.graph.nodes[second]
        is_own_mean = mean.kind == "mean" and mean.inputs == [first] and mean.args["keepdim"]
        if node.kind == "sub" and node.args["alpha"] == 1 and is_own_mean:
            carried = [(self.step_of[second], spreads[1])]
            return self._made(node, "projection", [(first, 1.0)], roundings, carried=carried)
        return self._made(node, "sum", gains, roundings)

    def _sums(self, index: int, node: Node) -> tuple[float, float, int]:
        """Give an average's largest row sum and column sum, and the most terms in a row."""
        source = node.inputs[0]
        shape, terms = self.graph.nodes[source].shape, self._size(source) // self._size(index)
        if node.kind == "avg_pool2d":
            terms, divisor = math.prod(pair(node.args["kernel_size"])), node.args["divisor_override"]
            if divisor is not None and divisor < 1:
                raise CertificationError("its divisor is not positive")
        elif node.kind == "_adaptive_avg_pool2d":
            terms = math.prod(
                side // count + 2 for side, count in zip(shape[2:], node.shape[2:], strict=True)
            )
        return *largest_sums(lambda x: node.run({source: x}, []), shape), terms

    # Copies of entries

    def _origin(self, index: int) -> tuple[int, Tensor]:
        own = torch.arange(1, self._size(index) + 1, dtype=torch.float64).view(self.graph.nodes[index].shape)
        return self._origins.get(index, (self.step_of[index], own))

    def _joined(self, node: Node) -> Step:
        """Bound all of a node's inputs side by side. Parts of one tensor count as often as they repeat."""
        parts: dict[int, list[Tensor]] = {}
        for root, origins in map(self._origin, node.inputs):
            parts.setdefault(root, []).append(origins.flatten())
        sources = [(root, copying_gain(torch.cat(origins))) for root, origins in parts.items()]
        return Step(node.place or node.kind, "concatenation", sources, side_by_side=True)

    def moved(self, node: Node, numbers: dict[int, Tensor]) -> Tensor:
        """Run a move on numbers that stand for its inputs' entries. Padding gives 0."""
        if node.kind == "pad" and node.args["value"]:
            node = replace(node, args=node.args | {"value": 0.0})
        return node.run(
            numbers, [item if item.is_floating_point() else item.cpu() for item in self.graph.constants]
        )

    def _move(self, index: int, node: Node) -> Step:
        """Run the operation on the entries' numbers, and count the copies of each."""
        found = {source: self._origin(source) for source in node.inputs}
        if len({root for root, _ in found.values()}) > 1:
            whole = self._halved(node)
            return self._joined(node) if whole is None else self._made(node, "sign split", [(whole, 1.0)])
        fill = node.args["value"] if node.kind == "pad" else None
        if fill and float(torch.tensor(number(fill), dtype=torch.float32)) != fill:
            raise CertificationError(f"it pads with {fill}, which float32 does not hold exactly")
        root, origins = found[node.inputs[0]][0], self.moved(node, {i: o for i, (_, o) in found.items()})
        self._origins[index] = root, origins
        return Step(node.place or node.kind, "copies", [(root, copying_gain(origins))])

    def _halved(self, node: Node) -> int | None:
        """Give x if the node joins relu(x) and relu(-x), whose changes add up to that of x."""
        parts = [self.graph.nodes[index] for index in node.inputs]
        if [part.kind for part in parts] != ["relu", "relu"]:
            return None
        first, second = (part.inputs[0] for part in parts)
        for whole, other in ((first, second), (second, first)):
            if self.graph.nodes[other].kind == "neg" and self.graph.nodes[other].inputs == [whole]:
                return whole
        return None

    def _extreme(self, index: int, node: Node) -> Step:
        """Maxima and minima are entries of the sorted groups, and sorting is 1-Lipschitz.

        Those of the same groups share that step, so side by side, as in MaxMin, they still have a gain of 1.
        """
        entries, rank = self._size(index), len(self.graph.nodes[node.inputs[0]].shape)
        if len(node.inputs) == 2 and any(self.graph.nodes[i].shape != node.shape for i in node.inputs):
            raise CertificationError("it is only covered for two activations of one shape")
        key = frozenset(node.inputs), len(node.inputs), frozenset(d % rank for d in node.args.get("dim", ()))
        if key not in self._sorted:
            self._sorted[key] = self._add(replace(self._joined(node), method="sorting"))
        are_two = sum(map(self._size, node.inputs)) > entries  # in a group of one, both are the same entry
        first = entries + 1 if are_two and node.kind in ("amin", "minimum") else 1
        origins = torch.arange(first, first + entries, dtype=torch.float64).view(node.shape)
        self._origins[index] = self._sorted[key], origins
        return Step(node.place or node.kind, "copies", [(self._sorted[key], 1.0)])

    # l2 pooling

    def _is_square(self, node: Node) -> bool:
        power = {"pow": node.args.get("exponent"), "sqrt": 0.5}.get(node.kind)
        if any(source in self._squares for source in node.inputs):
            return power != 0.5
        return power == 2 or (node.kind == "mul" and len(node.inputs) == 2 and len(set(node.inputs)) == 1)

    def _square(self, index: int, node: Node) -> None:
        held = [self._squares.get(source) for source in node.inputs]
        sums = next((item for item in held if item and not item.is_sign), None)
        scaling = self.scalings.get(index)
        if not any(held):
            found = _Squares(node.inputs[0], equal_to=index)
        elif sums is None:
            raise CertificationError(_PRODUCT)
        elif node.kind in ("abs", "relu", "sign"):
            found = replace(sums, is_sign=node.kind == "sign")
        elif node.kind == "mul" and replace(sums, is_sign=True) in held:
            found = sums
        else:
            if node.kind in _AVERAGES:
                rows, columns, terms = self._sums(index, node)
            elif scaling and node.kind in ("mul", "div") and self._is_positive_in_place(index, scaling):
                rows, columns, terms = scaling.gain, scaling.gain, 1
            else:
                raise CertificationError(_PRODUCT)
            peak = sums.peak * max(rows, terms)
            column_sum = product_up([sums.column_sum, columns])
            found = _Squares(sums.source, column_sum, sums.roundings + terms + 2, peak, equal_to=index)
            if peak > _HIGHEST_PEAK:
                raise CertificationError("it scales squares so far that they could overflow")
        self._squares[index] = found

    def _is_positive_in_place(self, index: int, scaling: Scaling) -> bool:
        return bool(scaling.scale.value.min() > 0) and self._size(index) == self._size(scaling.source)

    def _root(self, index: int, node: Node, sums: _Squares) -> Step:
        """Each output is a weighted norm, so it changes by at most that norm of the change."""
        if sums.is_sign:
            raise CertificationError(_PRODUCT)
        gain = root_up(sums.column_sum)
        roundings = root_roundings(self._size(index), sums.roundings + 4, gain, sums.peak)
        return self._made(
            node, "l2 pooling", [(sums.source, gain)], roundings, reads=[self.step_of[sums.source]]
        )


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    """Give a refusal the name of its operation and module."""
    try:
        yield
    except CertificationError as error:
        raise refusal(node.kind, node.place, error) from None
