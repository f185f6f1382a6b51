"""A check for images unlike the training set. It is a statistic, not a proof, and an attacker can fool it."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from .image_map import ImageMap
from .records import Record

FEWEST_IMAGES = 12
_FALSE_ALARMS = 0.01
_GRID = 3
_STEPS = (1, 2, 4)
_LEVEL = 1 / 255


class NoveltyCheck(Record):
    """An image is unfamiliar if `whitening @ (description - mean)` is longer than `limit`."""

    limit: float
    mean: list[float]
    whitening: list[list[float]]

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if {len(self.whitening), *map(len, self.whitening)} != {len(self.mean)}:
            raise ValueError("its matrix does not fit its mean")
        return self


class Description(nn.Module):
    """Float64 images' colours on a coarse grid, and how much detail they have at three scales."""

    rows: Tensor
    columns: Tensor

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__()
        coarse = ImageMap(size, (size[0], _GRID, _GRID))
        self.register_buffer("rows", coarse.rows)
        self.register_buffer("columns", coarse.columns.T.contiguous())

    def forward(self, pixels: Tensor) -> Tensor:
        parts = [(self.rows @ pixels @ self.columns).flatten(1)]
        for turned in (pixels, pixels.transpose(2, 3)):
            for step in (step for step in _STEPS if step < turned.shape[2]):
                detail = (turned[:, :, step:] - turned[:, :, :-step]).abs().mean((2, 3))
                parts.append((detail + _LEVEL).log())
        return torch.cat(parts, 1)


class Unfamiliar(nn.Module):
    """Flag each image whose distance from the training set exceeds the check's limit."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, check: NoveltyCheck, size: Sequence[int]) -> None:
        super().__init__()
        self.description = Description(size)
        self.register_buffer("mean", torch.tensor(check.mean, dtype=torch.float64))
        self.register_buffer("whitening", torch.tensor(check.whitening, dtype=torch.float64).T / check.limit)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.flags(self.description(pixels))

    def flags(self, descriptions: Tensor) -> Tensor:
        whitened = (descriptions - self.mean) @ self.whitening
        return (whitened * whitened).sum(1).sqrt() > 1


def fit_check(descriptions: Tensor) -> NoveltyCheck:
    """Fit a Gaussian to two thirds of the images, and take the limit from the distances of the others."""
    from sklearn.covariance import ledoit_wolf

    shuffled = np.random.default_rng(0).permutation(descriptions.numpy())
    others, fitted = np.split(shuffled, [len(shuffled) // 3])
    mean, spread = fitted.mean(0), fitted.std(0) + _LEVEL
    covariance = ledoit_wolf((fitted - mean) / spread)[0] + 1e-3 * np.eye(len(mean))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)) / spread
    distances = np.sort(np.linalg.norm((others - mean) @ whitening.T, axis=1))
    rank = min(math.ceil((1 - _FALSE_ALARMS) * (len(others) + 1)), len(others))
    limit = max(float(distances[rank - 1]), 1.0)
    return NoveltyCheck(limit=limit, mean=mean.tolist(), whitening=whitening.tolist())


def unrelated_crops(size: Sequence[int], count: int = 200) -> Iterator[Tensor]:
    """Parts of scikit-learn's two sample photographs, a temple and a flower, as a model sees them."""
    from sklearn.datasets import load_sample_images

    photos = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
    random, sides = np.random.default_rng(0), (96, 192, 384)
    maps = [ImageMap((3, side, side), size) for side in sides]
    for index in range(count):
        photo, side = photos[index % 2], sides[index % 3]
        top, left = (random.integers(length - side) for length in photo.shape[1:])
        yield maps[index % 3](photo[:, top : top + side, left : left + side])
