"""Normalisation that never divides by anything learnt from the input."""

import math

import torch
from timm.layers import register_notrace_module
from torch import Tensor, nn

from ..bounds import Enclosure, Rounding, WorstCase, matrix_norm, round_up
from ..bounds.arithmetic import frobenius_up
from ..errors import CertificationError
from ..proof import LayerBound, Size, provable
from . import fused
from .base import LipschitzLayer, weights


@provable
class PixelNorm(LipschitzLayer):
    """`(x - 1/2) / std`: input normalisation inside the model, and so inside the bound."""

    def __init__(self, std: float = 1.0) -> None:
        super().__init__()
        self.std = float(std)

    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.5) / self.std

    def prove(self, size: Size) -> LayerBound:
        if not (isinstance(self.std, int | float) and 1e-30 < self.std < 1e30):
            raise CertificationError(f"its std must be one positive, finite number, and is {self.std}")
        entries, gain = math.prod(size), round_up(1 / self.std)
        offset = gain * math.sqrt(entries) / 2
        worst_case = WorstCase(4, gain, offset)
        return LayerBound(gain, "scale", size, Rounding.of(entries, gain, offset), worst_case=worst_case)

    def extra_repr(self) -> str:
        return f"std={self.std}"


@provable
@register_notrace_module
class CenterNorm(LipschitzLayer):
    """`weight * D / (D - 1) * (x - mean(x)) + bias` over each pixel's D channels (Qi et al. 2023)."""

    def __init__(
        self, channels: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if channels < 2:
            raise ValueError(f"CenterNorm needs at least two channels; got {channels}")
        self.weight = nn.Parameter(torch.ones(channels, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_part(x) + self.bias[:, None, None]

    def linear_part(self, x: Tensor) -> Tensor:
        channels = x.shape[1]
        gain = self.weight * (channels / (channels - 1))
        return (x - x.sum(1, keepdim=True) / channels) * gain[:, None, None]

    def before(self, kernel: Enclosure) -> Enclosure:
        """Fuse into an [out, in, ...] kernel that runs after this layer."""
        gain = self._gain(kernel.value.shape[1])
        return (kernel * gain.reshape(-1, *[1] * (kernel.value.ndim - 2))).centred(1)

    def after(self, matrix: Enclosure) -> Enclosure:
        """Fuse into an [out, in] matrix that runs before this layer."""
        return matrix.centred(0) * self._gain(len(matrix.value)).reshape(-1, 1)

    def rounding(self, size: Size) -> Rounding:
        entries = math.prod(size)
        return Rounding.of(entries, terms=size[0]).then(Rounding.of(entries, *self._gain_and_offset(size)))

    def worst_case(self, size: Size) -> WorstCase:
        # On absolute values the mean is added, which can double the norm.
        return WorstCase(size[0] + 3, 2.0).then(WorstCase(4, *self._gain_and_offset(size)))

    def prove(self, size: Size) -> LayerBound:
        matrix = self.after(Enclosure.exact(torch.eye(size[0])))
        return LayerBound(
            matrix_norm(matrix), "cholesky", size, self.rounding(size), worst_case=self.worst_case(size)
        )

    def _gain_and_offset(self, size: Size) -> tuple[float, float]:
        channels, height, width = size
        gain = float(self._gain(channels).magnitude.max()) * channels / (channels - 1)
        return gain, frobenius_up(weights(self.bias, channels).value) * math.sqrt(height * width)

    def _gain(self, channels: int) -> Enclosure:
        if channels < 2:
            raise CertificationError("CenterNorm needs at least two channels")
        return weights(self.weight, channels)

    def extra_repr(self) -> str:
        return str(len(self.weight))


@provable
class ChannelCenter(LipschitzLayer):
    """Subtract each pixel's mean over channels: a projection, and CenterNorm without its weights."""

    def forward(self, x: Tensor) -> Tensor:
        return x - x.mean(1, keepdim=True)

    def prove(self, size: Size) -> LayerBound:
        # Equal channels all round one way, for as long as they are summed in turn.
        rounding = Rounding.of(math.prod(size), terms=size[0], biased=min(size[0], 32))
        return LayerBound(1.0, "projection", size, rounding, worst_case=WorstCase(size[0] + 3, 2.0))


@provable
@register_notrace_module
class BatchCenter(LipschitzLayer):
    """Subtract each channel's mean (the batch's in training, else a frozen one) and add a bias."""

    running_mean: Tensor

    def __init__(
        self,
        channels: int,
        momentum: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.momentum = momentum
        self.bias = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))
        self.register_buffer("running_mean", torch.zeros(channels, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        mean = self.running_mean
        if self.training:
            mean = x.mean((0, 2, 3))
            if not torch.jit.is_scripting():
                mean = fused.whole_batch_mean(mean)
            self.running_mean.lerp_(mean.detach().to(self.running_mean.dtype), self.momentum)
            if fused.applies(x):
                return fused.center_batch(x, mean.detach(), self.bias)
        return x + (self.bias - mean).to(x.dtype)[:, None, None]

    def prove(self, size: Size) -> LayerBound:
        channels, height, width = size
        shift = weights(self.bias, channels).value - weights(self.running_mean, channels).value
        offset = frobenius_up(shift) * math.sqrt(height * width)
        rounding = Rounding.of(math.prod(size), offset=offset)
        return LayerBound(1.0, "translation", size, rounding, worst_case=WorstCase(2, 1.0, offset))

    def extra_repr(self) -> str:
        return str(len(self.bias))
