"""The differentiable Lipschitz estimate that training descends. It is not a bound."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..bounds.convolution import convolution_method, tap_angles
from ..errors import InputError
from ..layers import BatchCenter, CenterNorm, ChannelCenter, MaxMin, PartialAbs, PatchConv, PixelNorm, Shift
from ..models import CertifiedModel
from ..models.inference import strict_inference
from ..models.lipshift import Block, PatchEmbed, PatchMerge
from .power_iteration import PowerIteration

_CONSTANT = (BatchCenter, ChannelCenter, MaxMin, PartialAbs, PixelNorm, Shift)
_WARM_UP_ITERATIONS = 8


@dataclass(frozen=True)
class MarginRows:
    """Stands in for the [K, K] constants of the logits' differences, and computes only the rows asked for."""

    head: Tensor
    scale: Tensor | float

    def __getitem__(self, labels: Tensor) -> Tensor:
        # Unlike indexing, this sums the gradients of repeated rows in a fixed order.
        own, lengths = F.embedding(labels, self.head), self.head.square().sum(1)
        squares = lengths + own.square().sum(1, keepdim=True) - 2 * own @ self.head.T
        return self.scale * squares.scatter(1, labels[:, None], 0.0).clamp_min(1e-12).sqrt()

    def __truediv__(self, divisor: Tensor | float) -> "MarginRows":
        return MarginRows(self.head, self.scale / divisor)


class LipschitzEstimate(nn.Module):
    """Estimate a model's Lipschitz constants by power iteration on the operators that the proof will bound.

    Args:
        model: Its weights are read at each call, and are not this module's parameters.
        vectors: Singular vectors to track in each layer.
        orthogonal: Weights that the optimiser keeps orthogonal, whose norm is then taken as 1.
    """

    def __init__(self, model: CertifiedModel, vectors: int = 1, orthogonal: Iterable[Tensor] = ()) -> None:
        super().__init__()
        like, fixed = next(model.parameters()), set(orthogonal)
        self.linear, self.branches = nn.ModuleList(), nn.ModuleList()
        self.constant = 1.0
        self._head_matrix = partial(head_matrix, model)
        x = like.new_zeros(1, model.in_chans, *model.img_size)
        with strict_inference(model, like.device):
            for name, layer in model.trunk_steps():
                channels, height, width = x.shape[1:]
                if isinstance(layer, Block):
                    self.branches.append(_branch_iteration(layer, vectors, channels, height, width))
                elif isinstance(layer, _CONSTANT):
                    self.constant *= layer.lipschitz_constant((channels, height, width))
                elif isinstance(layer, PatchConv | PatchEmbed | PatchMerge):
                    weight = layer.weight if isinstance(layer, PatchConv) else layer.conv.weight
                    patch = (channels, min(height, weight.shape[2]), min(width, weight.shape[3]))
                    if not (isinstance(layer, PatchConv) and weight in fixed):
                        shape = (min(vectors, math.prod(patch)), *patch)
                        self.linear.append(PowerIteration(layer.linear_part, shape))
                else:
                    raise InputError(f"Training has no estimate for '{name}' ({type(layer).__name__})")
                x = layer(x)
        self.constant /= math.sqrt(x.shape[2] * x.shape[3])
        self.to(like)
        self.by_rows(_WARM_UP_ITERATIONS)

    def forward(self, iterations: int = 1) -> tuple[Tensor, Tensor]:
        """Estimate the constants of the pooled features, and of each difference of logits, [K, K]."""
        trunk, margins = self.by_rows(iterations)
        return trunk, margins[torch.arange(len(margins.head), device=trunk.device)]

    def by_rows(self, iterations: int = 1) -> tuple[Tensor, MarginRows]:
        """Estimate the same, at a cost that grows with K and not its square. The losses take either form."""
        head = self._head_matrix()
        trunk = head.new_full((), self.constant)
        for norm in self.linear:
            trunk = trunk * norm(iterations)
        for norm in self.branches:
            trunk = trunk * (1 + norm(iterations))
        return trunk, MarginRows(head, trunk)

    def head_norm(self) -> Tensor:
        """Give the factor between the features' constant and the logits'."""
        return torch.linalg.matrix_norm(self._head_matrix(), 2)


def head_matrix(model: CertifiedModel) -> Tensor:
    """Give the linear map from the pooled features to the logits."""
    norm, rows = model.head.norm, model.head.fc.unit_rows()  # type: ignore[operator]
    if isinstance(norm, CenterNorm):
        rows = rows * norm.weight * (rows.shape[1] / (rows.shape[1] - 1))
        rows = rows - rows.mean(1, keepdim=True)
    return rows


def _branch_iteration(block: Block, vectors: int, channels: int, height: int, width: int) -> PowerIteration:
    if convolution_method(channels, height, width) == "banded":
        shape = (min(vectors, channels * height * width), channels, height, width)
        return PowerIteration(partial(_branch_on_map, block), shape)
    angles = tap_angles(height + 1, width + 1)
    cos, sin = angles.cos(), angles.sin()
    rotations = torch.stack([torch.stack([cos, -sin], 1), torch.stack([sin, cos], 1)], 1)
    operator = partial(_branch_by_frequency, block, rotations.to(block.scale))
    return PowerIteration(operator, (len(angles), channels, 2, 1), independent=True)


def _branch_on_map(block: Block, x: Tensor) -> Tensor:
    centred = block.norm.linear_part(x)
    return _branch(block, centred.flatten(2).mT, F.unfold(centred, 3, padding=1).mT)


def _branch_by_frequency(block: Block, rotations: Tensor, x: Tensor) -> Tensor:
    """Each item is one frequency's real and imaginary parts. Moving by a tap rotates the two."""
    centred = block.norm.linear_part(x).flatten(2).mT
    patches = torch.einsum("fic,foit->foct", centred, rotations)
    return _branch(block, centred, patches.flatten(2))


def _branch(block: Block, centre: Tensor, patches: Tensor) -> Tensor:
    """One product with the stored kernel: forming the fused one would cost many passes over the weights."""
    mixed = F.linear(patches.contiguous(), block.conv.weight.flatten(1))
    return torch.addcmul(centre, block.conv.scale, mixed) * block.pair_scale()
