"""Which of the images that a teacher has labelled to train on: no copies, no doubtful ones, even classes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.generated import GeneratedSet
from ..data.image_set import ImageSet, Indices
from ..data.pixels import LUMA
from ..errors import InputError
from .teacher import Teacher, Verdicts

_THUMBNAIL_SIDE = 16
# Distances between thumbnails of length 1. Unrelated photos lie near 1.
_SAME, _NEAR = 0.01, 0.3
# In aligned sets, such as scans, all images are near each other. A copy is also much nearer to its original
# than the original's neighbours are. The first few of those may be copies themselves.
_COPY_NEIGHBOUR, _COPY_SHARE = 4, 0.5
_BATCH_VALUES = 1 << 24

_LEAST_CONFIDENCE = 0.6
_WANTED_ACCURACY = 0.95
_NEIGHBOURS = 5
# The share of the user's own images that would be taken for foreign.
_FALSE_ALARMS = 0.05
_ROWS = 1024

_MOST_REPEATS = 3


class CopyFinder:
    """Knows `originals`, and marks the copies among other images.

    It finds resized, recompressed, mirrored, greyed and brightened ones. Crops and shifted copies escape it.
    """

    def __init__(self, originals: Tensor, device: str | torch.device = "cpu") -> None:
        _check_images(originals)
        self._device = torch.device(device)
        self._size = [min(side, _THUMBNAIL_SIDE) for side in originals.shape[2:]]
        self._known = self._thumbnails(originals)

    def __call__(self, images: Tensor) -> Tensor:
        """Give a mask on the host."""
        _check_images(images)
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
        if len(known) > _COPY_NEIGHBOUR and len(suspects := nearest[is_copy]):
            neighbours = known[_closeness(suspects, known).topk(_COPY_NEIGHBOUR + 1).indices[:, -1]]
            limit = (_COPY_SHARE * (suspects - neighbours).norm(dim=1)).clamp_min(_SAME)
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


def _check_images(images: Tensor) -> None:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(
            f"Images must be uint8 NCHW with 1 or 3 channels, not {images.dtype} {tuple(images.shape)}."
        )


class Judgement(NamedTuple):
    labels: Tensor
    confidence: Tensor
    is_foreign: Tensor
    is_doubtful: Tensor


class Judge:
    """Fits `teacher` to the features of labelled images, and then judges the features of others.

    The limits come from labelled images that it was not fitted to. A label is doubtful below a probability of
    0.6, or what 95% held-out accuracy needs, but never above the held-out median. Some foreign images pass
    for the user's, and about 5% of the user's are taken for foreign.
    """

    def __init__(self, teacher: Teacher, features: Tensor, labels: Tensor, classes: Sequence[str]) -> None:
        features = features.to(teacher.device)
        held_out = Verdicts.of(teacher.fit_features(features, labels, classes))
        self._teacher, self._centre = teacher, features.mean(0)
        self._known = F.normalize(features - self._centre)
        self.least_confidence = _least_confidence(held_out.confidence, held_out.labels == labels)
        self._least_likeness = float(self._likeness(features, skipped=1).quantile(_FALSE_ALARMS))

    def __call__(self, features: Tensor) -> Judgement:
        verdicts = Verdicts.of(self._teacher.classify(features))
        # A probe is sure of much that belongs to no class, most of all with few classes. So ask neighbours.
        is_foreign = self._likeness(features) < self._least_likeness
        is_doubtful = ~(verdicts.confidence >= self.least_confidence)  # also where it is not a number
        return Judgement(verdicts.labels, verdicts.confidence, is_foreign, is_doubtful)

    def _likeness(self, features: Tensor, skipped: int = 0) -> Tensor:
        """The mean cosine with the nearest labelled images. A labelled image must skip itself."""
        count = min(_NEIGHBOURS, len(self._known) - 1) + skipped
        parts = F.normalize(features - self._centre).split(_ROWS)
        return torch.cat(
            [(part @ self._known.T).topk(count).values[:, skipped:].mean(1) for part in parts]
        ).cpu()


def _least_confidence(confidence: Tensor, is_right: Tensor) -> float:
    """The lowest that leaves accurate labels. However weak the teacher, its surer half is kept."""
    ranked = confidence.sort(descending=True)
    accuracy = is_right[ranked.indices].cumsum(0) / torch.arange(1, len(confidence) + 1)
    enough = ranked.values[accuracy >= _WANTED_ACCURACY]
    needed = float(enough[-1]) if len(enough) else 1.0
    return min(max(needed, _LEAST_CONFIDENCE), float(confidence.median()))


# Give every class the same share of the extra images, and waste few of them.


def surplus(labels: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Mark the least sure images of classes so large that the small ones would be repeated too often."""
    counts = np.bincount(labels)
    is_surplus = np.zeros(len(labels), dtype=bool)
    if len(labels):
        most = _MOST_REPEATS * np.quantile(counts[counts > 0], 0.25, method="lower")
        order = np.lexsort((-confidence, labels))
        is_surplus[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order]) >= most
    return is_surplus


def evened(extra: ImageSet, real: ImageSet) -> "JoinedSet":
    """Repeat each class up to the size of the largest. One with too few also draws on its real images."""
    labels, real_labels = extra.labels.numpy(), real.labels.numpy()
    most, rows = int(np.bincount(labels).max()), []
    for label in np.unique(real_labels):
        members = np.flatnonzero(labels == label)
        if _MOST_REPEATS * len(members) < most:
            members = np.concatenate([members, len(extra) + np.flatnonzero(real_labels == label)])
        rows.append(np.resize(members, most))
    return JoinedSet(extra, real, np.concatenate(rows))


class JoinedSet(GeneratedSet):
    """Two sets end to end, or the given `rows` of that, wherever a generated set is wanted."""

    def __init__(
        self, first: GeneratedSet | ImageSet, second: GeneratedSet | ImageSet, rows: np.ndarray | None = None
    ) -> None:
        self._first, self._second, self._rows = first, second, rows

    def __len__(self) -> int:
        return len(self._first) + len(self._second) if self._rows is None else len(self._rows)

    def take(self, indices: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        rows = np.asarray(indices, dtype=np.int64)
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"indices must lie in 0..{len(self) - 1}")
        rows = rows if self._rows is None else self._rows[rows]
        images = torch.empty(len(rows), *_take(self._first, rows[:0])[0].shape[1:], dtype=torch.uint8)
        labels, is_first = torch.empty(len(rows), dtype=torch.int64), rows < len(self._first)
        for part, mask, start in ((self._first, is_first, 0), (self._second, ~is_first, len(self._first))):
            places = torch.from_numpy(np.flatnonzero(mask))
            images[places], labels[places] = _take(part, rows[mask] - start)
        return images, labels


def _take(part: GeneratedSet | ImageSet, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(part, GeneratedSet):
        return part.take(rows)
    index = torch.from_numpy(rows)
    return part.images[index], part.labels[index]
