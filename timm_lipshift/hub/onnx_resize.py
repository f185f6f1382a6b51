"""`ImageMap` inside an ONNX graph: for images of one size, or of any."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..audit.image_map import ImageMap, channel_matrix, triangle_filter
from ..bounds.arithmetic import gamma

_SQUARINGS = 5
_ROUNDING = 2.0**-47  # for each term of a sum: 64 times float64's
_MARGIN = 2.0**-22  # more than `ImageMap` adds to its own norm, so that a file never claims more


class Resized(NamedTuple):
    """As `ImageMap` gives them: the values, and the map's `gain` and `error` on [0, 1] pixels."""

    values: Tensor
    gain: Tensor
    error: Tensor


def register_constants(module: nn.Module, **constants: float | Tensor) -> None:
    """As tensors, so that the exporter keeps every digit."""
    for name, value in constants.items():
        module.register_buffer(name, torch.as_tensor(value, dtype=torch.float64).contiguous())


def _mapped(channels: Tensor, planes: Tensor) -> Tensor:
    return (channels @ planes.flatten(2)).unflatten(2, planes.shape[2:])


class FixedResize(nn.Module):
    rows: Tensor
    columns: Tensor
    channels: Tensor
    gain: Tensor
    error: Tensor

    def __init__(self, original: Sequence[int], target: Sequence[int]) -> None:
        super().__init__()
        image_map = ImageMap(original, target)
        register_constants(
            self,
            rows=image_map.rows,
            columns=image_map.columns.T,
            channels=image_map.channels,
            gain=image_map.gain * (1 + gamma(16)),
            error=image_map.error,
        )

    def forward(self, values: Tensor) -> Resized:
        return Resized(_mapped(self.channels, self.rows @ values @ self.columns), self.gain, self.error)


class AnyResize(nn.Module):
    """It builds the matrices for each batch's size, of 1 or 3 channels, and proves their norms there."""

    grey: Tensor
    colour: Tensor

    def __init__(self, target: Sequence[int]) -> None:
        super().__init__()
        self.sides = tuple(target[1:])
        grey = F.pad(channel_matrix(1, target[0]), (0, 2))
        register_constants(self, grey=grey, colour=channel_matrix(3, target[0]))

    def forward(self, values: Tensor) -> Resized:
        depth, down, across = (torch.arange(count, dtype=torch.float64) for count in values.shape[1:])
        count, height, width = (places.max() + 1 for places in (depth, down, across))
        rows = triangle_filter(down, height / self.sides[0], self.sides[0])
        columns = triangle_filter(across, width / self.sides[1], self.sides[1])
        channels = torch.where(count == 1, self.grey, self.colour)
        # A grey plane stands in for all three, and its matrix reads only the first.
        three = torch.arange(3, dtype=torch.float64).minimum(count - 1).long()
        planes = (rows @ values @ columns.T).index_select(1, three)

        norm = _norm_up(channels) * _norm_up(rows) * _norm_up(columns)
        # No entry is negative, so each sum, in the map and in its norm, errs by a share of itself.
        slope = norm * (count + height + width + sum(self.sides)) * _ROUNDING
        gain, error = norm + slope + norm * _MARGIN, slope * (count * height * width).sqrt()
        return Resized(_mapped(channels, planes), gain, error)


def _norm_up(matrix: Tensor) -> Tensor:
    """Bound the spectral norm of a matrix with no negative entry and no zero row, up to rounding.

    For any positive v, no eigenvalue of A = M M^T exceeds the largest (A v)_i / v_i (Collatz and Wielandt).
    A high power of A gives a v that makes this nearly exact.
    """
    power = gram = matrix @ matrix.T
    for _ in range(_SQUARINGS):
        power = power @ power
    vector = power.sum(1, keepdim=True)
    return (gram @ vector / vector).max().sqrt()
