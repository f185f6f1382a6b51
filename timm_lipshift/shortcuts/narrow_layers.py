"""Layers that run on the channels that can be other than zero, and on no others.

Each does its wide layer's operations in the same order, less the terms that are exactly zero. So it computes
the same function, and rounds no more. Tensors are NCHW in name, and lie in memory with the batch last: then a
channel is one block, and picking channels costs no more than a copy.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Channels(NamedTuple):
    """Which of a wide tensor's channels a narrow one holds, in its order. All others are zero."""

    held: Sequence[int]
    width: int

    @classmethod
    def every(cls, width: int) -> "Channels":
        return cls(range(width), width)

    @classmethod
    def where(cls, mask: Tensor) -> "Channels":
        """To hold a channel of zeros is harmless, and spares all that follows from empty tensors."""
        return cls(mask.nonzero()[:, 0].tolist() or [0], len(mask))


class BatchLast(nn.Sequential):
    """Run parts that take CHWN."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(1, 2, 3, 0)).permute(3, 0, 1, 2)


class Pick(nn.Module):
    """Give the wanted channels, with zeros for those that are not held."""

    index: Tensor

    def __init__(self, held: Sequence[int], wanted: Sequence[int]) -> None:
        super().__init__()
        places = {channel: place for place, channel in enumerate(held)}
        index = [places.get(channel, len(held)) for channel in wanted]
        self.register_buffer("index", torch.tensor(index, dtype=torch.int64))
        self.count, self.pads = len(held), len(held) in index
        self.is_prefix = not self.pads and index == list(range(len(index)))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[0] != self.count:
            raise RuntimeError(f"Expected an input of {self.count} channels, and got {x.shape[0]}")
        if self.is_prefix:
            return x if len(self.index) == self.count else x[: len(self.index)]
        return (torch.cat([x, torch.zeros_like(x[:1])]) if self.pads else x).index_select(0, self.index)


class Widen(nn.Module):
    """Give all channels again, as NCHW in channels-last memory."""

    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.pick = BatchLast(Pick(channels.held, range(channels.width)))

    def forward(self, x: Tensor) -> Tensor:
        return self.pick(x).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


class NarrowShift(nn.Module):
    """A shift that fills with zeros. Directions 0 to 3 are left, right, up and down, and 4 is none."""

    def __init__(self, directions: Sequence[int]) -> None:
        super().__init__()
        runs = [(direction, len(list(run))) for direction, run in groupby(directions)]
        self.directions, self.lengths = zip(*runs, strict=True)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(list(map(_moved, x.split(self.lengths), self.directions)))


def _moved(x: Tensor, direction: int) -> Tensor:
    if direction == 4:
        return x
    dim, ahead = 2 - direction // 2, direction % 2
    kept, edge = x.narrow(dim, 1 - ahead, x.shape[dim] - 1), torch.zeros_like(x.narrow(dim, 0, 1))
    return torch.cat([edge, kept] if ahead else [kept, edge], dim)


class NarrowNorm(nn.Module):
    """CenterNorm's output in the wanted channels. The mean is still over the whole width."""

    gain: Tensor
    bias: Tensor

    def __init__(self, channels: Channels, wanted: Sequence[int], weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.pick, self.width = Pick(channels.held, wanted), channels.width
        self.register_buffer("gain", by_channel(weight, wanted) * (self.width / (self.width - 1)))
        self.register_buffer("bias", by_channel(bias, wanted))
        self.has_bias = bool(self.bias.any())

    def forward(self, x: Tensor) -> Tensor:
        y = (self.pick(x) - x.sum(0, keepdim=True) / self.width).mul_(self.gain)
        return y.add_(self.bias) if self.has_bias else y


class NarrowConv(nn.Module):
    """One matrix for each patch, from an [out, in, side, side] kernel."""

    matrix: Tensor
    bias: Tensor | None

    def __init__(self, kernel: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.side = kernel.shape[2]
        self.register_buffer("matrix", kernel.permute(0, 2, 3, 1).flatten(1).contiguous())
        self.register_buffer("bias", None if bias is None else bias[:, None])

    def forward(self, x: Tensor) -> Tensor:
        (channels, height, width, batch), side = x.shape, self.side
        rows, columns = -(-height // side), -(-width // side)
        if (rows * side, columns * side) != (height, width):
            x = F.pad(x, (0, 0, 0, columns * side - width, 0, rows * side - height))
        x = x.reshape(channels, rows, side, columns, side, batch).permute(2, 4, 0, 1, 3, 5)
        x = x.reshape(side * side * channels, rows * columns * batch)
        y = self.matrix @ x if self.bias is None else torch.addmm(self.bias, self.matrix, x)
        return y.view(len(self.matrix), rows, columns, batch)


class NarrowLiRes(nn.Module):
    """`x + scale * conv(x)` in the written channels, where `conv` is a matrix."""

    scale: Tensor

    def __init__(self, read: Sequence[int], written: Sequence[int], conv: NarrowConv, scale: Tensor) -> None:
        super().__init__()
        self.skip, self.conv = Pick(read, written), conv
        self.register_buffer("scale", by_channel(scale, written))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.skip(x), self.scale, self.conv(x))


class NarrowResidual(nn.Module):
    """`skip_gain * x + scale * MaxMin(branch(x))`. The written pairs come out first, then all others."""

    scale: Tensor
    skip_gain: Tensor | None

    def __init__(
        self,
        channels: Channels,
        written: Sequence[int],
        branch: nn.Module,
        scale: Tensor,
        skip_gain: Tensor | None,
    ) -> None:
        super().__init__()
        others = sorted(set(channels.held) - set(written))
        self.output = Channels([*written, *others], channels.width)
        self.pick, self.branch = Pick(channels.held, self.output.held), branch
        self.lengths = [len(written) // 2, len(written) // 2, len(others)]
        self.register_buffer("scale", by_channel(scale, written))
        self.register_buffer("skip_gain", skip_gain)

    def forward(self, x: Tensor) -> Tensor:
        (first, second), scales = self.branch(x).chunk(2), self.scale.chunk(2)
        skip = self.pick(x) if self.skip_gain is None else self.pick(x) * self.skip_gain
        high, low, others = skip.split(self.lengths)
        high = torch.addcmul(high, scales[0], torch.maximum(first, second))
        return torch.cat([high, torch.addcmul(low, scales[1], torch.minimum(first, second)), others])


def by_channel(values: Tensor, channels: Sequence[int]) -> Tensor:
    return values[list(channels)].view(-1, 1, 1, 1)
