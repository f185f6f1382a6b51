"""The training estimate for a `certifiable` network. It follows the proof's graph, and is not a bound."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..networks import CertifiableNetwork
from ..networks.graph import Constant, Graph, leaves
from ..networks.recording import record
from ..networks.rules import Steps
from ..proof.inference import strict_arithmetic
from .estimate import WARM_UP_ITERATIONS, MarginRows, SingularVectors, estimate_norms, in_eval_mode

_LARGEST = 1e18  # its square must stay finite


class NetworkEstimate(nn.Module):
    """Take the proof's steps once. At each call, estimate anew those gains that depend on weights."""

    def __init__(self, model: CertifiableNetwork, vectors: int) -> None:
        super().__init__()
        self._record, self._like = partial(_live_graph, model), model._like
        graph = self._record()
        with torch.no_grad():
            proven = Steps(Graph(graph.nodes, [tensor.detach() for tensor in graph.constants], graph.output))
        self._kinds, self._steps = [node.kind for node in graph.nodes], proven.steps
        last = graph.before_reshapes(graph.output)
        self._head = (proven.linears[last].source, last) if proven.is_matrix(last) else None
        self._features = proven.step_of[self._head[0] if self._head else graph.output]
        # A step that is fused into a later one feeds nothing.
        self._needed = {self._features}
        for index in range(self._features, 0, -1):
            if index in self._needed:
                self._needed |= {source for source, _ in self._steps[index].sources}

        self.tracked = nn.ModuleDict()
        self._spans: dict[int, tuple[int, int]] = {}
        for index, node in enumerate(graph.nodes):
            if (step := proven.step_of.get(index)) not in self._needed:
                continue
            if linear := proven.linears.get(index):
                size = graph.nodes[linear.source].shape[1:]
                self.tracked[str(step)] = SingularVectors((min(vectors, math.prod(size)), *size))
                self._spans[step] = linear.source, index
            elif (index in proven.scalings or node.kind == "_prelu_kernel") and any(
                isinstance(item, Constant) for item in leaves(node.args)
            ):
                self._spans[step] = node.inputs[0], index
        self.follow_weights()
        if not self.by_rows(WARM_UP_ITERATIONS)[0] < _LARGEST:
            raise InputError(
                f"This network's bound is over {_LARGEST:.0e}, too large to train for in float32. "
                "Make it shallower, or keep its layers' norms near 1, as orthogonal weights do"
            )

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
                bounds[index] = parts.norm() if step.side_by_side else parts.sum()
        rows = torch.eye(graph.nodes[graph.output].shape[1], dtype=like.dtype, device=like.device)
        if self._head:
            rows = _rows_of(graph, self._head, rows)
        length = (rows.var(0).sum() + 1e-12).sqrt()
        trunk = (bounds[self._features] * length).clamp_min(1e-12)
        return trunk, MarginRows(rows / length, trunk)

    def _gain(self, graph: Graph, step: int, iterations: int) -> Tensor:
        source, last = span = self._spans[step]
        if str(step) in self.tracked:
            tracked: Any = self.tracked[str(step)]
            return estimate_norms([tracked], lambda stack: _change(graph, span, stack[0])[None], iterations)[
                0
            ]
        ones = self._like().new_ones(graph.nodes[source].shape)
        slopes = _change(graph, span, -ones).abs()
        if graph.nodes[last].kind == "_prelu_kernel":
            return slopes.amax().clamp_min(1)
        return slopes.amax() * math.sqrt(slopes.numel() / ones.numel())  # a broadcast makes copies


def _run(graph: Graph, span: Sequence[int], x: Tensor) -> Tensor:
    """Run the nodes after the first of `span`, up to its last. Each has one input."""
    source, last = span
    if last == source:
        return x
    (before,) = graph.nodes[last].inputs
    return graph.nodes[last].run({before: _run(graph, (source, before), x)}, graph.constants)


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
    x = model._like().new_zeros(2, model.in_chans, *model.img_size)
    learns = torch.is_grad_enabled()
    with in_eval_mode(model), strict_arithmetic(x.device), torch.set_grad_enabled(learns):
        return record(model, x, keeps_gradients=True)
