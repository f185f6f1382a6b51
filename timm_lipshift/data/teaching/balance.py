"""Give every class the same share of the extra images, and waste few of them."""

import numpy as np
import torch

from ..generated import GeneratedSet
from ..image_set import ImageSet, Indices

_MOST_REPEATS = 3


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
