"""Differentiable estimates of an operator's norm. They approach it from below, so they prove nothing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Operator = Callable[[Tensor], Tensor]

# The gradient is shared among singular values in proportion to this power of them. Pressing on the largest
# alone lets the next one grow unseen.
_SHARPNESS = 20


class SingularVectors(nn.Module):
    """The leading singular vectors of a linear operator that changes a little at each step.

    The operator acts on a batch. If `independent`, it applies another matrix to each item of the batch;
    otherwise the same one, and the items span a subspace.
    """

    vectors: Tensor

    def __init__(self, shape: tuple[int, ...], independent: bool = False) -> None:
        super().__init__()
        self.independent = independent
        self.register_buffer("vectors", _normalized(torch.randn(shape)[None], independent)[0])


class PowerIteration(SingularVectors):
    def __init__(self, operator: Operator, shape: tuple[int, ...], independent: bool = False) -> None:
        super().__init__(shape, independent)
        self.operator = operator

    def forward(self, iterations: int) -> Tensor:
        return estimate_norms([self], lambda stack: self.operator(stack[0])[None], iterations)[0]


def estimate_norms(tracked: Sequence[SingularVectors], operator: Operator, iterations: int) -> Tensor:
    """Estimate several norms in the last of so many iterations. Only training mode keeps the progress.

    The vectors have one shape, and `operator` takes them stacked.
    """
    buffers = [each.vectors for each in tracked]
    vectors = torch.stack(buffers)  # a copy: DistributedDataParallel rewrites buffers in place
    for _ in range(iterations):
        with torch.enable_grad():
            probe = vectors.requires_grad_()
            images = operator(probe)
            (pulled_back,) = torch.autograd.grad(images, probe, images.detach(), retain_graph=True)
        # The faint copy revives vectors that the operator sends to zero.
        vectors = _normalized(pulled_back.add(probe.detach(), alpha=1e-15), tracked[0].independent)
    if tracked[0].training:
        torch._foreach_copy_(buffers, vectors.unbind())
    return _soft_largest(images.flatten(2).square().sum(2)).sqrt()


def _normalized(stack: Tensor, independent: bool) -> Tensor:
    """Gram-Schmidt, since QR takes a stack one matrix at a time on CUDA, and is missing on MPS."""
    rows = _unit(stack.flatten(2))
    for index in range(1, 1 if independent else rows.shape[1]):
        earlier, row = rows[:, :index], rows[:, index : index + 1]
        for _ in range(2):  # one pass leaves the rounding errors of a row that nearly repeats another
            row = torch.baddbmm(row, row @ earlier.mT, earlier, alpha=-1)
        rows[:, index : index + 1] = _unit(row)
    return rows.view(stack.shape)


def _unit(rows: Tensor) -> Tensor:
    rows = rows / rows.abs().amax(2, keepdim=True).clamp_min(1e-37)
    return rows / rows.norm(dim=2, keepdim=True).clamp_min(0.5)


def _soft_largest(squares: Tensor) -> Tensor:
    """Each row's largest in value, with a gradient that reaches its rivals too."""
    squares = squares + 1e-30
    if squares.shape[1] == 1:
        return squares[:, 0]
    fixed = squares.detach()
    blend = ((fixed.log() * (_SHARPNESS / 2)).softmax(1) * squares).sum(1)
    return blend * (fixed.amax(1) / blend.detach())
