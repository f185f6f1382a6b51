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
from .power_iteration import PowerIteration, SingularVectors, estimate_norms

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
        self._by_size: dict[tuple[int, int, int], _Branches] = {}
        self._head_matrix, self._like = partial(head_matrix, model), partial(_first_weight, model)
        x = like.new_zeros(1, model.in_chans, *model.img_size)
        with strict_inference(model, like.device):
            for name, layer in model.trunk_steps():
                channels, height, width = x.shape[1:]
                if isinstance(layer, Block):
                    if (size := (channels, height, width)) not in self._by_size:
                        self._by_size[size] = _Branches(*size, like)
                    self.branches.append(self._by_size[size].add(layer, vectors))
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
        trunk = self.trunk(iterations)
        return trunk, MarginRows(self._head_matrix(), trunk)

    def trunk(self, iterations: int = 1) -> Tensor:
        """Estimate the constant of the pooled features alone."""
        trunk = self._like().new_full((), self.constant)
        for norm in self.linear:
            trunk = trunk * norm(iterations)
        for branches in self._by_size.values():  # the backward pass of `prod` would wait for the device
            trunk = trunk * branches.norms(iterations).log1p().sum().exp()
        return trunk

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


def _first_weight(model: CertifiedModel) -> Tensor:
    return next(model.parameters())


class _Branches:
    """The linear parts of blocks that have one width and one map, as one operator on stacks."""

    def __init__(self, channels: int, height: int, width: int, like: Tensor) -> None:
        self.size, self.rotations = (channels, height, width), None
        self.blocks, self.tracked = list[Block](), list[SingularVectors]()
        if convolution_method(channels, height, width) != "banded":
            angles = tap_angles(height + 1, width + 1)
            cos, sin = angles.cos(), angles.sin()
            rotations = torch.stack([torch.stack([cos, -sin], 1), torch.stack([sin, cos], 1)], 1)
            self.rotations = rotations.to(like.dtype)

    def add(self, block: Block, vectors: int) -> SingularVectors:
        self.blocks.append(block)
        self.tracked.append(
            SingularVectors((min(vectors, math.prod(self.size)), *self.size))
            if self.rotations is None
            else SingularVectors((len(self.rotations), self.size[0], 2, 1), independent=True)
        )
        return self.tracked[-1]

    def norms(self, iterations: int) -> Tensor:
        channels = self.size[0]
        gain, kernel, conv_scale, scale = (
            torch.stack([block.get_parameter(name) for block in self.blocks])
            for name in ("norm.weight", "conv.weight", "conv.scale", "scale")
        )
        gain = gain[:, None, :, None, None] * (channels / (channels - 1))
        pair_scale = torch.maximum(*scale.abs().chunk(2, 1)).repeat(1, 2)

        def operator(x: Tensor) -> Tensor:
            """One product with the stored kernels: fusing them would cost many passes over the weights."""
            centred = (x - x.mean(2, keepdim=True)) * gain
            mixed = kernel.flatten(2) @ self._patches(centred).transpose(1, 2).flatten(2)
            y = torch.addcmul(centred.transpose(1, 2).flatten(2), conv_scale[:, :, None], mixed)
            return (y * pair_scale[:, :, None]).unflatten(2, (x.shape[1], -1)).transpose(1, 2)

        return estimate_norms(self.tracked, operator, iterations)

    def _patches(self, x: Tensor) -> Tensor:
        """Give [blocks, items, channels x taps, positions]."""
        if self.rotations is None:
            return F.unfold(x.flatten(0, 1), 3, padding=1).unflatten(0, x.shape[:2])
        self.rotations = self.rotations.to(x)
        # Each item is one frequency's real and imaginary parts. Moving by a tap rotates the two.
        return torch.einsum("bfci,foit->bfcto", x[..., 0], self.rotations).flatten(2, 3)
