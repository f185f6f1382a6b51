"""Find copies of known images, also resized, recompressed, mirrored, greyed or brightened ones."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import InputError
from ..pixels import LUMA

_SIDE = 16
# Distances between thumbnails of length 1. Unrelated photos lie near 1.
_SAME, _NEAR = 0.01, 0.3
# In aligned sets, such as scans, all images are near each other. A copy is also much nearer to its original
# than the original's neighbours are. The first few of those may be copies themselves.
_NEIGHBOUR, _SHARE = 4, 0.5
_BATCH_VALUES = 1 << 24


class CopyFinder:
    """Knows `originals`, and marks the copies among other images. Crops and shifted copies escape it."""

    def __init__(self, originals: Tensor, device: str | torch.device = "cpu") -> None:
        _check(originals)
        self._device = torch.device(device)
        self._size = [min(side, _SIDE) for side in originals.shape[2:]]
        self._known = self._thumbnails(originals)

    def __call__(self, images: Tensor) -> Tensor:
        """Give a mask on the host."""
        _check(images)
        if not (len(images) and len(self._known)):
            return torch.zeros(len(images), dtype=torch.bool)
        count = max(_BATCH_VALUES * (16 if self._device.type == "cuda" else 1) // len(self._known), 1)
        masks = []
        for part in images.split(min(count, 1 << 16)):
            small = self._thumbnails(part)
            masks.append(self._match(small.flatten(1)) | self._match(small.flip(2).flatten(1)))
        return torch.cat(masks).cpu()

    def _match(self, small: Tensor) -> Tensor:
        known = self._known.flatten(1)
        nearest = known[_closeness(small, known).argmax(1)]
        distance = (small - nearest).norm(dim=1)  # the product above may be rounded coarsely
        is_copy = distance < _NEAR
        if len(known) > _NEIGHBOUR and len(suspects := nearest[is_copy]):
            neighbours = known[_closeness(suspects, known).topk(_NEIGHBOUR + 1).indices[:, -1]]
            limit = (_SHARE * (suspects - neighbours).norm(dim=1)).clamp_min(_SAME)
            is_copy[is_copy.clone()] = distance[is_copy] < limit
        return is_copy

    def _thumbnails(self, images: Tensor) -> Tensor:
        parts = [torch.empty(0, *self._size, device=self._device)]
        count = max(_BATCH_VALUES // images.shape[1:].numel(), 1)
        for start in range(0, len(images), count):
            x = images[start : start + count].to(self._device) / 255
            x = F.interpolate(x, self._size, mode="bilinear", antialias=True)
            grey = (x * x.new_tensor(LUMA)[:, None, None]).sum(1) if x.shape[1] == 3 else x[:, 0]
            grey = grey - grey.mean((1, 2), keepdim=True)
            # The floor keeps the noise of a blank image from being stretched into a pattern.
            parts.append(grey / torch.linalg.vector_norm(grey, dim=(1, 2), keepdim=True).clamp_min(0.05))
        return torch.cat(parts)


def find_copies(
    images: Tensor | np.ndarray, originals: Tensor | np.ndarray, device: str | torch.device = "cpu"
) -> Tensor:
    """Mark those of `images` that copy one of `originals`. Both are uint8 NCHW, each of any size."""
    return CopyFinder(torch.as_tensor(originals), device)(torch.as_tensor(images))


def _closeness(queries: Tensor, known: Tensor) -> Tensor:
    """Largest where the distance is least."""
    return torch.addmm(known.square().sum(1) / -2, queries, known.T)


def _check(images: Tensor) -> None:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(
            f"Images must be uint8 NCHW with 1 or 3 channels, not {images.dtype} {tuple(images.shape)}."
        )
