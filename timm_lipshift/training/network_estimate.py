"""The training estimate for a `certifiable` network. It follows the proof's graph, and is not a bound."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..bounds.flow import next_bound
from ..errors import InputError
from ..networks import CertifiableNetwork
from ..networks.calls import ModuleCall
from ..networks.ends import end_of
from ..networks.graph import Constant, Graph, leaves
from ..networks.recording import record
from ..networks.residual import Block
from ..networks.rules import Steps
from ..proof import LayerBound
from ..proof.inference import strict_arithmetic
from .estimate import (
    WARM_UP_ITERATIONS,
    ChainEstimate,
    MarginRows,
    SingularVectors,
    estimate_norms,
    in_eval_mode,
)

_LARGEST = 1e18  # its square must stay finite


class NetworkEstimate(nn.Module):
    """Take the proof's steps once. At each call, estimate anew those gains that depend on weights."""

    def __init__(self, model: CertifiableNetwork, vectors: int) -> None:
        super().__init__()
        self._record, self._like = partial(_live_graph, model), model.like
        graph = self._record()
        with torch.no_grad():
            proven = Steps(Graph(graph.nodes, [tensor.detach() for tensor in graph.constants], graph.output))
        self._kinds = [node.kind for node in graph.nodes]
        # Tensors that are bounded jointly are estimated one by one, and keep the proof's advantage over that.
        self._steps = [proven.plain.get(index, step) for index, step in enumerate(proven.steps)]
        self._shares = {
            i: proven.bounds[i] / next_bound(step, proven.bounds) for i, step in proven.plain.items()
        }
        last = graph.before_reshapes(end_of(graph).logits)
        self._logits = graph.nodes[last].size
        self._head = (proven.linears[last].source, last) if proven.is_matrix(last) else None
        self._features = proven.step_of[self._head[0] if self._head else last]
        # A step that is fused into a later one feeds nothing.
        self._needed = {self._features}
        for index in range(self._features, 0, -1):
            if index in self._needed:
                self._needed |= {source for source, _ in self._steps[index].sources}

        self.tracked, self.layers = nn.ModuleDict(), nn.ModuleDict()
        self._spans: dict[int, tuple[int, int]] = {}
        self._blocks: dict[int, Block] = {}
        self._activations = {index: activation.source for index, activation in proven.activations.items()}
        for index in range(len(graph.nodes)):
            if (step := proven.step_of.get(index)) in self._needed:
                self._track(model, graph, proven, index, step, vectors)
        self.follow_weights()
        if not self.by_rows(WARM_UP_ITERATIONS)[0] < _LARGEST:
            raise InputError(
                f"This network's bound is over {_LARGEST:.0e}, too large to train for in float32. "
                "Make it shallower, or keep its layers' norms near 1, as orthogonal weights do"
            )

    def _track(
        self, model: CertifiableNetwork, graph: Graph, proven: Steps, index: int, step: Any, vectors: int
    ) -> None:
        """Note the nodes that a step's gain comes from, if it depends on weights."""
        node = graph.nodes[index]
        weights = [graph.constants[item.index] for item in leaves(node.args) if isinstance(item, Constant)]
        if block := proven.blocks.get(index):
            self._blocks[step], self._spans[step] = block, (block.source, block.carried[-1][0])
            size = graph.nodes[block.source].shape
        elif linear := proven.linears.get(index):
            self._spans[step], size = (linear.source, index), graph.nodes[linear.source].shape[1:]
        else:
            is_call = isinstance(node.op, ModuleCall) and any(weight.requires_grad for weight in weights)
            is_scaling = index in proven.scalings and node.inputs[0] in proven.step_of
            if is_call or (weights and (is_scaling or node.kind == "_prelu_kernel")):
                self._spans[step] = node.inputs[0], index
            if is_call and node.op.rule is None:
                layer: Any = model.get_submodule(node.op.path)
                size = graph.nodes[node.inputs[0]].shape[1:]
                self.layers[str(step)] = ChainEstimate(
                    layer, [(node.op.path, layer)], size, self._like, vectors, set()
                )
            return
        self.tracked[str(step)] = SingularVectors((min(vectors, math.prod(size)), *size))

    def follow_weights(self) -> None:
        self.to(self._like())

    def by_rows(self, iterations: int = 1) -> tuple[Tensor, MarginRows]:
        """As `LipschitzEstimate.by_rows`. The head's scale is moved into the features' constant."""
        graph, like = self._record(), self._like()
        if [node.kind for node in graph.nodes] != self._kinds:
            raise InputError("The network's operations have changed since its CertifiedLoss was made")
        bounds = {0: like.new_ones(())}
        for index in sorted(self._needed - {0}):
            step = self._steps[index]
            if index in self._spans:
                bounds[index] = bounds[step.sources[0][0]] * self._gain(graph, index, iterations)
            else:
                parts = torch.stack([gain * bounds[source] for source, gain in step.sources])
                bounds[index] = (parts.norm() if step.side_by_side else parts.sum()) * self._shares.get(
                    index, 1
                )
        rows = torch.eye(self._logits, dtype=like.dtype, device=like.device)
        if self._head:
            rows = _rows_of(graph, self._head, rows)
        if len(rows) == 1:  # one logit stands for the two logits 0 and itself
            rows = torch.cat([torch.zeros_like(rows), rows])
        length = (rows.var(0).sum() + 1e-12).sqrt()
        trunk = (bounds[self._features] * length).clamp_min(1e-12)
        return trunk, MarginRows(rows / length, trunk)

    def _gain(self, graph: Graph, step: int, iterations: int) -> Tensor | float:
        source, last = span = self._spans[step]
        node, shape = graph.nodes[last], graph.nodes[source].shape
        if block := self._blocks.get(step):
            # Without its activation the branch is W' D W, whose norm is all that the block's gain depends on.
            def branch(x: Tensor) -> Tensor:
                x = torch.cat([x, torch.zeros_like(x[:1])])
                y = _run(graph, span, x.flatten(0, 1), self._activations).reshape(x.shape)
                return y[:-1] - y[-1:]

            norm = self._norm(step, branch, iterations) * block.carried[-1][1]
            low, high = min(block.slopes.low, 0), max(block.slopes.high, 0)
            return torch.maximum(high * norm - block.skip, block.skip - low * norm)
        if str(step) in self.tracked:
            return self._norm(step, partial(_change, graph, span), iterations)
        if str(step) in self.layers:
            return self.layers[str(step)].trunk(iterations)  # type: ignore[operator]
        if isinstance(node.op, ModuleCall) and node.op.rule:
            found = node.op.rule(
                node.op.module([graph.constants[item.index] for item in node.args["weights"]]), shape[1:]
            )
            found = found.lipschitz if isinstance(found, LayerBound) else found
            return found.reshape(()) if isinstance(found, Tensor) else found
        ones = self._like().new_ones(shape)
        slopes = _change(graph, span, -ones).abs()
        if node.kind == "_prelu_kernel":
            return slopes.amax().clamp_min(1)
        return slopes.amax() * math.sqrt(slopes.numel() / ones.numel())  # a broadcast makes copies

    def _norm(self, step: int, operator: Any, iterations: int) -> Tensor:
        tracked: Any = self.tracked[str(step)]
        return estimate_norms([tracked], lambda stack: operator(stack[0])[None], iterations)[0]


def _run(graph: Graph, span: Sequence[int], x: Tensor, skipped: Mapping[int, int] | None = None) -> Tensor:
    """Run the nodes after the first of `span`, up to its last. Each has one input, or is `skipped`."""
    source, last = span
    if last == source:
        return x
    if skipped and last in skipped:
        return _run(graph, (source, skipped[last]), x, skipped)
    (before,) = graph.nodes[last].inputs
    return graph.nodes[last].run({before: _run(graph, (source, before), x, skipped)}, graph.constants)


def _change(graph: Graph, span: Sequence[int], x: Tensor) -> Tensor:
    y = _run(graph, span, torch.cat([x, torch.zeros_like(x[:1])]))
    return y[:-1] - y[-1:]


def _rows_of(graph: Graph, span: Sequence[int], identity: Tensor) -> Tensor:
    """Give an affine map's matrix, from one backward pass."""
    with torch.enable_grad():
        x = identity.new_zeros(len(identity), *graph.nodes[span[0]].shape[1:], requires_grad=True)
        (rows,) = torch.autograd.grad(_run(graph, span, x), x, identity, create_graph=True)
    return rows.flatten(1)


def _live_graph(model: CertifiableNetwork) -> Graph:
    """Record anew at each step, since a weight may be computed, as behind `parametrize`."""
    x = model.like().new_zeros(2, model.in_chans, *model.img_size)
    learns = torch.is_grad_enabled()
    with in_eval_mode(model), strict_arithmetic(x.device), torch.set_grad_enabled(learns):
        return record(model, x, keeps_gradients=True)
