"""Resize a user's image to a model's size, by a linear map with a proven norm."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..bounds import Enclosure, WorstCase, matrix_norm, product_up
from ..bounds.arithmetic import gamma
from ..data import LUMA
from ..errors import InputError


class ImageMap:
    """Resize (antialiased, bilinear) and convert channels, in float64, with no rounding to whole levels.

    Both sizes are (channels, height, width). The map is the product of three stored matrices, one an axis.
    As computed, it errs by at most `error`, and lengthens a change by at most `gain`.
    """

    def __init__(self, original: Sequence[int], target: Sequence[int]) -> None:
        self.original, self.target = tuple(original), tuple(target)
        self.channels = channel_matrix(original[0], target[0])
        self.rows, self.columns = (
            triangle_filter(torch.arange(inputs, dtype=torch.float64), inputs / outputs, outputs)
            for inputs, outputs in zip(original[1:], target[1:], strict=True)
        )
        self.norm, self._rounding = 1.0, WorstCase()
        if self.original != self.target:
            matrices = (self.channels, self.rows, self.columns)
            self.norm = product_up(matrix_norm(Enclosure.exact(matrix)) for matrix in matrices)
            # No entry is negative, so on absolute values the map is itself.
            self._rounding = WorstCase(sum(original) + 2, self.norm)
        self.gain = self.norm + self._rounding.slope
        self.error = self._rounding.slope * math.sqrt(math.prod(self.original)) + self._rounding.floor

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map one CHW image, uint8 or floats in [0, 1], to float64."""
        if pixels.shape != self.original:
            raise InputError(f"This map takes images of shape {self.original}, not {tuple(pixels.shape)}")
        levels = 255 if pixels.dtype == torch.uint8 else 1
        if self.original == self.target:
            return pixels.double() / levels
        planes = torch.stack([self.rows @ plane.double() @ self.columns.T for plane in pixels])
        return torch.tensordot(self.channels, planes, 1) / levels

    def original_radius(self, radius: float) -> float:
        """Turn a radius about the mapped image into one about the original's [0, 1] pixels."""
        if self.original == self.target:
            return radius
        down = 1 - gamma(4)
        # Twice the error: once for the image, once for its perturbed copy.
        return max(0.0, radius * down - 2 * self.error) / self.gain * down

    def covering_radius(self, eps: float) -> float:
        """Give a radius about the mapped image that holds every change of `eps`, to it or to the original."""
        if self.original == self.target:
            return eps
        return max(eps, (eps * self.gain + 2 * self.error) * (1 + gamma(4)))


map_between = lru_cache(maxsize=32)(ImageMap)


def float32_allowance(size: Sequence[int]) -> float:
    """What comes off a radius when mapped pixels are rounded to float32, which moves each by 2^-25.

    That counts for the image and for its perturbed copy. As much again covers the float64 scaling.
    """
    return 2.0**-23 * math.sqrt(math.prod(size))


def channel_matrix(inputs: int, outputs: int) -> Tensor:
    if inputs == outputs:
        return torch.eye(inputs, dtype=torch.float64)
    if (inputs, outputs) == (1, 3):
        return torch.ones(3, 1, dtype=torch.float64)
    if (inputs, outputs) == (3, 1):
        return torch.tensor([LUMA], dtype=torch.float64)
    raise InputError(f"The model takes {outputs} channels, which images of {inputs} do not convert to")


def triangle_filter(places: Tensor, step: float | Tensor, outputs: int) -> Tensor:
    """The matrix of `F.interpolate(mode="bilinear", antialias=True)` along one axis.

    `places` counts the input's pixels from 0, and `step` is their number for each output.
    """
    step = torch.as_tensor(step, dtype=torch.float64)
    centres = (torch.arange(outputs, dtype=torch.float64)[:, None] + 0.5) * step
    taps = (1 - (places + 0.5 - centres).abs() / step.clamp_min(1)).clamp_min(0)
    return taps / taps.sum(1, keepdim=True)
