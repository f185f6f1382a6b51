"""Labelled images, in memory or mapped from disk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import InputError

Indices = Sequence[int] | np.ndarray | torch.Tensor


@dataclass(frozen=True, eq=False)
class ImageSet:
    """uint8 NCHW `images` with 1 or 3 channels, and int64 `labels` that index `classes`.

    Images with the same number in `groups` show one part or patient, and so are not independent. Without
    `groups`, every image stands alone.
    """

    images: torch.Tensor
    labels: torch.Tensor
    classes: tuple[str, ...]
    groups: torch.Tensor | None = None

    def __post_init__(self) -> None:
        images, labels = self.images, self.labels
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
            raise InputError(
                f"images must be uint8 NCHW with 1 or 3 channels, not {images.dtype} {tuple(images.shape)}."
            )
        for name, values in ("labels", labels), ("groups", self.groups):
            if values is not None and (values.dtype != torch.int64 or values.shape != images.shape[:1]):
                found = f"{values.dtype} {tuple(values.shape)}"
                raise InputError(f"{name} must be int64 of shape ({len(images)},), not {found}.")
        if ((labels < 0) | (labels >= len(self.classes))).any():
            raise InputError(f"labels must lie in 0..{len(self.classes) - 1}, one value per class name.")

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: Indices) -> "ImageSet":
        """A copy of the images at `indices` (positions or a boolean mask), with every class name kept."""
        index = torch.as_tensor(indices)
        if index.dtype != torch.bool:
            index = index.long()
        groups = None if self.groups is None else self.groups[index]
        return ImageSet(self.images[index], self.labels[index], self.classes, groups)
