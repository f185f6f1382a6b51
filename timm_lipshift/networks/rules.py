"""Turn each operation of a graph into a step with a proven gain, or refuse it by name."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..bounds import product_up, round_up
from ..bounds.arithmetic import frobenius_up, gamma
from ..bounds.entrywise import (
    Roundings,
    copying_gain,
    counted_roundings,
    root_roundings,
    root_up,
    softmax_roundings,
)
from ..bounds.flow import Edge, Step, next_bound, since_fork, straight_from
from ..bounds.strided import coarse_norm
from ..errors import CertificationError
from ..proof.limits import require_affordable_work
from .activations import Activation, activation_of
from .attack import steepest_slope
from .calls import ModuleCall
from .graph import Graph, Node, Refusal, refusing
from .linear import Linear, Scaling, linear_of, number, scaling_of
from .operations import GATES, MOVES, NO_BOUND
from .pooling import AVERAGES, MAXIMA, overlap_of, sums_of
from .residual import Block, Blocks
from .series import Polynomial, polynomials_in
from .squares import PRODUCT, Squares, is_square, squares_of
from .switches import JUMPS, Expansion

_PRODUCTS = {"mm", "addmm", "convolution"}
_SUMS = {"add", "sub", "rsub"}
_LEAST_GAIN = 2.0**-100
_MOST_FUSED = 2  # scalings after a linear map; with more, their product could leave float64's range
_MOST_PIECES = 4  # tensors side by side that are bounded entry by entry
_WORTHWHILE = 0.999  # a shortcut must lower a bound by this factor


class Steps:
    """A graph's steps, and for each a proven Lipschitz bound from the input."""

    def __init__(self, graph: Graph, refusals: list[Refusal] | None = None) -> None:
        """Raise with all that has no proof. If `refusals` is given, only add to that, and prove nothing."""
        self.graph, self.steps, self.bounds = graph, [Step("input", "input")], [1.0]
        self.step_of = {0: 0}
        self.linears: dict[int, Linear] = {}
        self.activations: dict[int, Activation] = {}
        self.scalings: dict[int, Scaling] = {}
        self.blocks: dict[int, Block] = {}
        self.plain: dict[int, Step] = {}
        """Where a step bounds its node's inputs jointly: the one that takes them one by one."""
        self.trusted_rules: tuple[str, ...] = ()
        self._refusals, self._is_survey = [] if refusals is None else refusals, refusals is not None
        # For a step that only copies entries: the step that they are from, and which one each is.
        self._origins: dict[int, tuple[int, Tensor]] = {}
        self._polynomials: dict[int, Polynomial] = {}
        self._sorted: dict[object, int] = {}
        # Nodes without a step, which only later ones can make up for.
        self._squares: dict[int, Squares] = {}
        self._jumps: dict[int, Node] = {}

        products = self._read()  # first all that is quick, so that most refusals come at once
        self._unfused = {
            *self._polynomials,
            *(node for block in self.blocks.values() for node, _ in block.carried),
        }
        for index, node in enumerate(graph.nodes[1:], 1):
            if index not in self.step_of:
                with self._noting(index):
                    step = (
                        self._linear(index, *products.pop(index))
                        if index in products
                        else self._step(index, node)
                    )
                    if step:
                        self.step_of[index] = self._add(step)
        with self._noting(graph.output):
            self._require_bounded([graph.output])
        if self._refusals and not self._is_survey:
            raise refusing(self._refusals)
        self._origins.clear()

    @classmethod
    def refusals_in(cls, graph: Graph) -> list[Refusal]:
        cls(graph, found := list[Refusal]())
        return found

    def lipschitz(self, node: int) -> float:
        return self.bounds[self.step_of[node]]

    def is_affine(self, index: int) -> bool:
        """Say whether the node is an affine function of its inputs."""
        is_plain = self.graph.nodes[index].kind in MOVES | AVERAGES | _SUMS | _PRODUCTS | {"neg"}
        return index in self.step_of and (is_plain or index in self.scalings)

    def is_matrix(self, node: int) -> bool:
        """Say whether the node is one matrix times all of an image's features."""
        linear = self.linears.get(node)
        return linear is not None and not linear.axes and self.graph.nodes[node].shape[0] == 1

    @property
    def _is_refused(self) -> bool:
        return self._is_survey or bool(self._refusals)

    @contextmanager
    def _noting(self, index: int) -> Iterator[None]:
        """Note a refusal under its operation and module, and go on as if the node were a new input."""
        try:
            yield
        except CertificationError as error:
            node, reason = error.args if isinstance(error, _Blame) else (self.graph.nodes[index], error)
            kind = node.op.name if isinstance(node.op, ModuleCall) else node.kind
            self._refusals.append(Refusal(kind, node.place, str(reason)))
            self.step_of[index] = self._add(Step("", "refused", [(0, 1.0)]))

    def _read(self) -> dict[int, tuple[Linear, Roundings]]:
        graph, products, work = self.graph, {}, 0.0
        for index, node in enumerate(graph.nodes[1:], 1):
            with self._noting(index):
                if node.op is None:
                    self.step_of[index] = self._add(Step("", "refused", [(0, 1.0)]))
                elif scaling := scaling_of(graph, node):
                    self.scalings[index] = scaling
                elif activation := activation_of(graph, node, self.scalings):
                    self.activations[index] = activation
                elif node.kind in _PRODUCTS:
                    products[index] = linear_of(graph, node)
                    if not self._is_refused:
                        require_affordable_work(
                            work := work + products[index][0].flops(), graph.nodes[0].shape[1:]
                        )
        if not (self._is_refused or graph.stepwise):
            linears = {index: linear for index, (linear, _) in products.items()}
            found = map(Blocks(graph, linears, self.scalings, self.activations).ending_at, graph.nodes)
            self.blocks = {index: block for index, block in enumerate(found) if block}
            self._polynomials = polynomials_in(graph, linears)
        return products

    def _add(self, step: Step) -> int:
        step = replace(step, sources=[(source, max(gain, _LEAST_GAIN)) for source, gain in step.sources])
        if not (bound := 1.0 if self._is_refused else next_bound(step, self.bounds)) < math.inf:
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
        return self.graph.nodes[index].size

    def _require_bounded(self, nodes: Sequence[int]) -> None:
        """A node without a step is blamed on the operation that left it so."""
        for index in nodes:
            if index in self._jumps:
                raise _Blame(self._jumps[index], JUMPS)
            if index not in self.step_of:
                raise _Blame(self.graph.nodes[index], PRODUCT if index in self._squares else JUMPS)

    def _step(self, index: int, node: Node) -> Step | None:
        kind, args, source = node.kind, node.args, node.inputs[0]
        if is_square(node, self._squares):
            self._require_bounded([i for i in node.inputs if i not in self._squares])
            self._squares[index] = squares_of(self.graph, index, self._squares, self.scalings.get(index))
            return None
        if source in self._squares:
            return self._root(node, self._squares[source])
        if any(self.graph.nodes[i].kind in GATES or i in self._jumps for i in node.inputs) or kind in GATES:
            return self._switch(index, node)
        if index in self.scalings:
            return self._scaling(index, node)
        if activation := self.activations.get(index):
            gains, reads = [(activation.source, activation.slopes.gain)], [self.step_of[activation.source]]
            return self._made(
                node, "slope", gains, activation.roundings, reads=reads if activation.roundings else ()
            )
        if isinstance(node.op, ModuleCall):
            return self._module(node)
        if kind in MOVES:
            return self._move(node)
        if kind in _SUMS:
            return self._sum(index, node)
        if kind in ("amax", "amin", "maximum", "minimum"):
            return self._extreme(node)
        if kind == "sort":
            return self._made(node, "sorting", [(source, 1.0)])
        if kind in ("_softmax", "_log_softmax"):
            # Their Jacobians are diag(p) - p p' and I - 1 p'.
            terms, is_log = node.shape[args["dim"]], kind == "_log_softmax"
            roundings = softmax_roundings(node.size, terms, is_log)
            return self._made(node, "softmax", [(source, root_up(terms) if is_log else 0.5)], roundings)
        if kind in AVERAGES:
            rows, columns, terms = sums_of(self.graph, node)
            gain = round_up(math.sqrt(rows * columns))
            model, worst_case = counted_roundings(node.size, terms + 2, gain)
            model = replace(model, peak=max(model.peak, math.sqrt(terms)))  # the sum, before it is divided
            return self._made(node, "mean", [(source, gain)], (model, worst_case))
        if kind in MAXIMA:  # a maximum moves no further than some entry of its window does
            return self._made(node, "windows", [(source, root_up(overlap_of(self.graph, node)))])
        if kind == "linalg_vector_norm" and args["ord"] == 2:
            terms = self._size(source) // node.size
            return self._root(node, Squares(((source, 1.0),), terms + 1, terms))
        raise CertificationError(PRODUCT if kind == "mul" else NO_BOUND)

    def _module(self, node: Node) -> Step:
        call, source = node.op, node.inputs[0]
        if self._is_refused:
            return self._made(node, "refused", [(source, 1.0)])
        weights, size = (
            [self.graph.constants[item.index] for item in node.args["weights"]],
            self.graph.nodes[source].shape[1:],
        )
        bound = call.stated or call.bound(weights, size)
        if tuple(bound.output_size) != node.shape[1:]:
            raise CertificationError(
                f"its bound is for an output_size of {bound.output_size}, not {node.shape[1:]}"
            )
        if call.authors:
            steepest_slope(call, weights, size, bound, thorough=False)
            self.trusted_rules = tuple(sorted({*self.trusted_rules, *call.authors}))
        rounds = bound.rounding.slope or bound.rounding.floor or bound.worst_case
        return self._made(
            node,
            bound.method,
            [(source, bound.lipschitz)],
            (bound.rounding, bound.worst_case) if rounds else None,
        )

    # Linear maps and scalings

    def _linear(self, index: int, linear: Linear, roundings: Roundings) -> Step:
        node, first = self.graph.nodes[index], self.scalings.get(linear.source)
        self._require_bounded([*node.inputs, linear.source])
        if index in self._unfused:
            self.linears[index] = linear
            gains = [
                block.linear_gains[index] for block in self.blocks.values() if index in block.linear_gains
            ]
            if (polynomial := self._polynomials.get(index)) and polynomial.first != index:
                gains.append(self._norm_of(polynomial))
            gain, method = (min(gains), "part of a block") if gains else linear.bound()
            return self._made(node, method, [(linear.source, gain)], roundings)
        is_own = first and first.source in self.step_of and linear.source not in self.linears
        if first and is_own and self._size(linear.source) == self._size(first.source):
            # An even scale gains nothing by it, and a very uneven one would inflate its own rounding.
            uneven = first.gain / 1024 < first.least_gain < first.gain * (1 - 1e-9)
            if first.is_by_channel and uneven:
                linear = linear.after(first, self.step_of[linear.source])
        return self._fused(index, linear, roundings)

    def _fused(self, index: int, linear: Linear, roundings: Roundings) -> Step:
        self.linears[index], readers = linear, self.graph.readers[index]
        if self._is_refused or (index != self.graph.output and len(readers) == 1 and self._fuses(readers[0])):
            gain, method = coarse_norm(linear.kernel), "frobenius"  # only the next rounding depends on this
        else:
            gain, method = linear.bound()
        carried = [*linear.carried, *([(linear.before[0], gain * linear.before[1])] if linear.before else [])]
        step = self._made(
            self.graph.nodes[index], method, [(linear.source, gain)], roundings, carried=carried
        )
        return replace(step, name=self.steps[linear.carried[0][0]].name) if linear.carried else step

    def _fuses(self, index: int) -> bool:
        scaling = None if index in self._unfused else self.scalings.get(index)
        if not (scaling and scaling.is_by_channel and (linear := self.linears.get(scaling.source))):
            return False
        return len(linear.carried) < _MOST_FUSED and self._size(index) == self._size(scaling.source)

    def _scaling(self, index: int, node: Node) -> Step:
        scaling, entries = self.scalings[index], node.size
        gain = product_up([scaling.gain, root_up(entries // self._size(scaling.source))])
        offset = frobenius_up(scaling.offset.magnitude) * math.sqrt(entries / scaling.offset.value.numel())
        roundings = counted_roundings(entries, 10 if node.kind == "native_batch_norm" else 3, gain, offset)
        if self._fuses(index):
            linear = self.linears[scaling.source].then(scaling, self.step_of[scaling.source])
            return self._fused(index, linear, roundings)
        return self._made(node, "scale", [(scaling.source, gain)], roundings)

    def _sum(self, index: int, node: Node) -> Step:
        (first, second), alpha = node.inputs, abs(number(node.args["alpha"]))
        if node.kind == "rsub":
            first, second = second, first
        spreads = [root_up(node.size // self._size(source)) for source in (first, second)]
        gains = [(first, spreads[0]), (second, product_up([alpha, spreads[1]]))]
        roundings = counted_roundings(node.size, 3, max(gain for _, gain in gains))
        if (block := self.blocks.get(index)) and not self._is_refused:
            carried = [(self.step_of[part], gain) for part, gain in block.carried]
            return self._made(
                node, "symmetric block", [(block.source, block.gain)], roundings, carried=carried
            )
        mean = self.graph.nodes[second]
        is_own_mean = mean.kind == "mean" and mean.inputs == [first] and mean.args["keepdim"]
        if node.kind == "sub" and node.args["alpha"] == 1 and is_own_mean:
            carried = [(self.step_of[second], spreads[1])]
            return self._made(node, "projection", [(first, 1.0)], roundings, carried=carried)
        plain = self._made(node, "sum", gains, roundings)
        if (polynomial := self._polynomials.get(index)) and not self._is_refused:
            gain, source = polynomial.gain(self._norm_of(polynomial)), self.step_of[polynomial.source]
            is_better = gain * self.bounds[source] < next_bound(plain, self.bounds)
            if is_better and since_fork(self.steps, plain)[0] == source:
                return straight_from(self.steps, plain, gain, "skew-symmetric series")
        is_switched = any(map(self._is_switched, node.inputs)) and not self._is_refused
        return self._best(plain, self._piecewise(node, [index])) if is_switched else plain

    def _norm_of(self, polynomial: Polynomial) -> float:
        return self.steps[self.step_of[polynomial.first]].sources[0][1]

    def _is_switched(self, index: int) -> bool:
        index = self.scalings[index].source if index in self.scalings else index
        return any(self.graph.nodes[source].kind in GATES for source in self.graph.nodes[index].inputs)

    def _best(self, plain: Step, *shortcuts: Step | None) -> Step:
        """Choose the step that is added next."""
        best = plain
        for step in shortcuts:
            if step and next_bound(step, self.bounds) < _WORTHWHILE * next_bound(best, self.bounds):
                best, self.plain[len(self.steps)] = step, plain
        return best

    # Copies of entries

    def _origin(self, index: int) -> tuple[int, Tensor]:
        step, node = self.step_of[index], self.graph.nodes[index]
        return self._origins.get(step) or (
            step,
            torch.arange(1, node.size + 1, dtype=torch.float64).view(node.shape),
        )

    def _copies(self, node: Node, root: int, origins: Tensor) -> Step:
        """Make the step that is added next."""
        self._origins[len(self.steps)] = root, origins
        return Step(node.place or node.kind, "copies", [(root, copying_gain(origins))])

    def _joined(self, node: Node, gains: Sequence[Edge]) -> Step:
        """Bound nodes side by side, each times a gain. Parts of one tensor count as often as they repeat."""
        parts: dict[int, list[tuple[Tensor, float]]] = {}
        for index, gain in gains:
            root, origins = self._origin(index)
            parts.setdefault(root, []).append((origins.flatten(), gain))
        sources = []
        for root, found in parts.items():
            copies, gain = (
                copying_gain(torch.cat([origins for origins, _ in found])),
                max(g for _, g in found),
            )
            sources.append((root, copies if gain == 1 else product_up([copies, gain])))
        return Step(node.place or node.kind, "concatenation", sources, side_by_side=True)

    def moved(self, node: Node, numbers: dict[int, Tensor]) -> Tensor:
        """Run a move on numbers that stand for its inputs' entries. Padding gives 0."""
        if node.kind == "pad" and node.args["value"]:
            node = replace(node, args=node.args | {"value": 0.0})
        return node.run(
            numbers, [item if item.is_floating_point() else item.cpu() for item in self.graph.constants]
        )

    def _move(self, node: Node) -> Step:
        """Run the operation on the entries' numbers, and count the copies of each."""
        found = {source: self._origin(source) for source in node.inputs}
        if len({root for root, _ in found.values()}) > 1:
            return self._side_by_side(node)
        return self._copies(
            node, found[node.inputs[0]][0], self.moved(node, {i: o for i, (_, o) in found.items()})
        )

    def _side_by_side(self, node: Node) -> Step:
        plain = self._joined(node, [(source, 1.0) for source in node.inputs])
        if (whole := self._split_by_sign(node)) is not None:
            return self._made(node, "sign split", [(whole, 1.0)])
        if self._is_refused or self.graph.stepwise:
            return plain
        return self._best(plain, self._piecewise(node, node.inputs), self._of_parts(node, plain))

    def _split_by_sign(self, node: Node) -> int | None:
        """Give x if the node joins relu(x) and relu(-x), whose changes add up to that of x."""
        nodes = self.graph.nodes
        if [nodes[index].kind for index in node.inputs] != ["relu", "relu"] or self._is_refused:
            return None
        first, second = (nodes[index].inputs[0] for index in node.inputs)
        for whole, other in ((first, second), (second, first)):
            if nodes[other].kind == "neg" and nodes[other].inputs == [whole]:
                return whole
        return None

    def _of_parts(self, node: Node, plain: Step) -> Step | None:
        """Branches that each read their own part of one tensor have the largest of their gains together.

        Each changes by at most its gain times the change in its part. So sum the squared gains at each entry.
        """
        fork, between = since_fork(self.steps, plain)
        parts = {
            step: found[1] for step in between if (found := self._origins.get(step)) and found[0] == fork
        }
        if not parts:
            return None
        direct = [origins for root, origins in map(self._origin, node.inputs) if root == fork]
        size = 1 + int(max(origins.max() for origins in (*parts.values(), *direct)))

        def counts(origins: Tensor) -> Tensor:
            return torch.bincount(origins.flatten().long(), minlength=size + 1)[1:].double()

        # The last entry stands for all that lie beyond the parts.
        gains, masks = {fork: 1.0}, {fork: torch.ones(size, dtype=torch.float64)}
        for index in between:
            step = self.steps[index]
            gains[index] = next_bound(step, gains)
            read = [counts(parts[index])] if index in parts else [masks[source] for source, _ in step.sources]
            masks[index] = torch.stack(read).amax(0).clamp_max(1)
        weights = [*map(counts, direct)]
        for source, gain in plain.sources:
            if source != fork:
                weights.append(masks[source] * product_up([gain, gain, gains[source], gains[source]]))
        total = float(torch.stack(weights).sum(0).max()) * (1 + gamma(len(weights)))
        return straight_from(self.steps, plain, root_up(total), "separate parts")

    def _extreme(self, node: Node) -> Step:
        """Maxima and minima are entries of the sorted groups, and sorting is 1-Lipschitz.

        Those of the same groups share that step, so side by side, as in MaxMin, they still have a gain of 1.
        """
        entries, rank = node.size, len(self.graph.nodes[node.inputs[0]].shape)
        if len(node.inputs) == 2 and any(self.graph.nodes[i].shape != node.shape for i in node.inputs):
            raise CertificationError("it is only covered for two activations of one shape")
        key = frozenset(node.inputs), len(node.inputs), frozenset(d % rank for d in node.args.get("dim", ()))
        if key not in self._sorted:
            joined = self._joined(node, [(source, 1.0) for source in node.inputs])
            self._sorted[key] = self._add(replace(joined, method="sorting"))
        are_two = sum(map(self._size, node.inputs)) > entries  # in a group of one, both are the same entry
        first = entries + 1 if are_two and node.kind in ("amin", "minimum") else 1
        origins = torch.arange(first, first + entries, dtype=torch.float64).view(node.shape)
        return self._copies(node, self._sorted[key], origins)

    # Nodes that have a bound only together

    def _switch(self, index: int, node: Node) -> Step | None:
        """A product with a comparison has no step until its jump is made up for."""
        if node.kind in GATES:
            self._require_bounded([i for i in node.inputs if self.graph.nodes[i].kind not in GATES])
            return None
        is_product = any(self.graph.nodes[i].kind in GATES for i in node.inputs)
        if not (is_product or index in self.scalings or node.kind in ("add", "sub", "neg")):
            self._require_bounded(node.inputs)
        if not (step := self._piecewise(node, [index])):
            self._jumps[index] = next((self._jumps[i] for i in node.inputs if i in self._jumps), node)
        return step

    def _piecewise(self, node: Node, outputs: Sequence[int]) -> Step | None:
        if len(outputs) > _MOST_PIECES or len({self.graph.nodes[index].shape for index in outputs}) > 1:
            return None
        best = None
        for sources, gain, roundings in Expansion(self.graph, self.scalings, self.step_of, outputs).bounds():
            step = replace(
                self._joined(node, [(source, gain) for source in sources]),
                method="piecewise linear",
                reads=[self.step_of[source] for source in sources],
                rounding=roundings[0],
                worst_case=roundings[1],
            )
            if not best or next_bound(step, self.bounds) < _WORTHWHILE * next_bound(best, self.bounds):
                best = step
        return best

    def _root(self, node: Node, sums: Squares) -> Step:
        """Each output is a weighted norm, so it changes by at most that norm of the change."""
        if sums.is_sign:
            raise CertificationError(PRODUCT)
        gains = [(source, root_up(weight)) for source, weight in sums.columns]
        largest, reads = max(gain for _, gain in gains), [self.step_of[source] for source, _ in gains]
        roundings = root_roundings(node.size, sums.roundings + 4, largest, sums.peak, sums.constant)
        step = self._made(node, "l2 pooling", gains, roundings, reads=reads)
        if len(gains) == 1:
            return step
        return replace(step, sources=self._joined(node, gains).sources, side_by_side=True)


class _Blame(CertificationError):
    """Holds an earlier node than the one that cannot be bounded, and the reason."""
