"""Differentiable estimates of an operator's norm. They approach it from below, so they prove nothing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Operator = Callable[[Tensor], Tensor]

# The gradient is shared among singular values in proportion to this power of them. Pressing on the largest
# alone lets the next one grow unseen.
_SHARPNESS = 20


class PowerIteration(nn.Module):
    """Track the leading singular vectors of a linear operator that changes a little at each step.

    The operator acts on a batch. If `independent`, it applies another matrix to each item of the batch;
    otherwise the same one, and the items span a subspace.
    """

    vectors: Tensor

    def __init__(self, operator: Operator, shape: tuple[int, ...], independent: bool = False) -> None:
        super().__init__()
        self.operator, self.independent = operator, independent
        self.register_buffer("vectors", self._normalized(torch.randn(shape)))

    def forward(self, iterations: int) -> Tensor:
        """Estimate the norm in the last of so many iterations. Only training mode keeps the progress."""
        vectors = self.vectors.clone()  # DistributedDataParallel rewrites buffers in place
        for _ in range(iterations):
            with torch.enable_grad():
                probe = vectors.requires_grad_()
                images = self.operator(probe)
                (pulled_back,) = torch.autograd.grad(images, probe, images.detach(), retain_graph=True)
            # The faint copy revives vectors that the operator sends to zero.
            vectors = self._normalized(pulled_back + 1e-15 * probe.detach())
        if self.training:
            self.vectors.copy_(vectors)
        return _soft_largest(images.flatten(1).square().sum(1)).sqrt()

    def _normalized(self, vectors: Tensor) -> Tensor:
        rows = vectors.flatten(1)
        if self.independent or len(rows) == 1:
            rows = rows / rows.abs().amax(1, keepdim=True)
            return (rows / rows.norm(dim=1, keepdim=True)).view(vectors.shape)
        return torch.linalg.qr(rows.T).Q.T.reshape(vectors.shape)


def _soft_largest(squares: Tensor) -> Tensor:
    """The largest in value, with a gradient that reaches its rivals too."""
    squares = squares + 1e-30
    fixed = squares.detach()
    blend = ((fixed.log() * (_SHARPNESS / 2)).softmax(0) * squares).sum()
    return blend * (fixed.max() / blend.detach())
