"""Generated training images, which stay on disk."""

import glob
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from .classes import as_vector, may_number
from .image_set import ImageSet, Indices
from .randomness import Purpose, check_seed, generator
from .readers.npz import as_nchw, map_array, read_classes

# Labels are scanned this many at a time, so that memory follows the images kept and not those stored.
_CHUNK = 1 << 20


class GeneratedSet:
    """Images memory-mapped from uncompressed `.npz` parts: one file, a folder of them, or a glob.

    The images must have the shape and class numbers of `like`. `count` keeps that many, drawn by `seed`
    evenly per class from all parts.
    """

    def __init__(self, path: str | Path, *, like: ImageSet, count: int | None = None, seed: int = 0) -> None:
        check_seed(seed)
        if count is not None and count < 1:
            raise InputError(f"The count of generated images must be at least 1, not {count}.")
        self._path = path
        self._image_shape = tuple(like.images.shape[1:])
        self._parts = [_Part(file, like) for file in _find_parts(path)]
        if len({part.names for part in self._parts} - {None}) > 1:
            raise InputError(f"The parts of {path} name different classes. Use the parts of one set.")
        self._starts = np.cumsum([0] + [len(part.labels) for part in self._parts])
        self._kept: np.ndarray | None = None

        available = np.sum([part.class_counts for part in self._parts], axis=0)
        in_use = np.bincount(like.labels.cpu().numpy(), minlength=len(like.classes)) + available > 0
        if count is not None and count != len(self):
            rng = generator(seed, Purpose.SUBSAMPLE)
            quotas = _even_quotas(count, available, in_use)
            self._check_quotas(quotas, available, like.classes)
            self._kept = self._subsample(quotas, available, rng)
        elif absent := [like.classes[label] for label in np.flatnonzero(in_use & (available == 0))]:
            warnings.warn(
                f"{path} has no images of {len(absent)} classes, such as {absent[0]!r}. "
                "Is a part missing, or was it generated for another data set?",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._kept is None else len(self._kept)

    def take(self, indices: Indices) -> tuple[torch.Tensor, torch.Tensor]:
        """The uint8 NCHW images and int64 labels at `indices`, in that order."""
        rows = np.asarray(indices, dtype=np.int64)
        if ((rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"indices must lie in 0..{len(self) - 1}")
        if self._kept is not None:
            rows = self._kept[rows]
        images = np.empty((len(rows), *self._image_shape), dtype=np.uint8)
        labels = np.empty(len(rows), dtype=np.int64)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            part, owned = self._parts[owner], owners == owner
            local_rows = rows[owned] - self._starts[owner]
            images[owned], labels[owned] = part.images[local_rows], part.labels[local_rows]
        return torch.from_numpy(images), torch.from_numpy(labels)

    def _check_quotas(self, quotas: np.ndarray, available: np.ndarray, classes: tuple[str, ...]) -> None:
        label = int(np.argmax(quotas - available))
        if quotas[label] > available[label]:
            raise InputError(
                f"An even draw of {quotas.sum()} images needs {quotas[label]} of class {classes[label]!r}, "
                f"but {self._path} has {available[label]}. Lower the count, or add the missing parts."
            )

    def _subsample(self, quotas: np.ndarray, available: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The sorted rows to keep. Draws ranks within each class, then finds them in one scan."""
        ranks = [np.sort(rng.choice(n, k, replace=False)) for n, k in zip(available, quotas, strict=True)]
        seen = np.zeros_like(available)
        kept, start = [], 0
        for chunk in (chunk for part in self._parts for chunk in part.label_chunks()):
            counts = np.bincount(chunk, minlength=len(available))
            rows_by_class = np.split(np.argsort(chunk, kind="stable"), np.cumsum(counts))
            for label in np.flatnonzero(counts):
                first, last = np.searchsorted(ranks[label], [seen[label], seen[label] + counts[label]])
                kept.append(start + rows_by_class[label][ranks[label][first:last] - seen[label]])
            seen += counts
            start += len(chunk)
        rows = np.concatenate(kept)
        rows.sort()
        return rows


class _Part:
    """One mapped file, checked against the real set."""

    def __init__(self, path: Path, like: ImageSet) -> None:
        self.images = as_nchw(map_array(path, "image", random_access=True), path)
        self.labels = as_vector(map_array(path, "label"), len(self.images), str(path))
        if self.images.dtype != np.uint8 or self.labels.dtype.kind not in "iu":
            raise InputError(
                f"{path} holds {self.images.dtype} images and {self.labels.dtype} labels. "
                "Save uint8 images and integer labels."
            )
        if self.images.shape[1:] != like.images.shape[1:]:
            raise InputError(
                f"{path} holds images of shape {self.images.shape[1:]} (channels, height, width), but the "
                f"real ones are {tuple(like.images.shape[1:])}. Use images generated for this data set."
            )
        names = read_classes(path)
        self.names = None if names is None or may_number(names, like.classes) else names
        if self.names not in (None, like.classes) and not may_number(like.classes, names or ()):
            raise InputError(
                f"{path} names other classes than the real set, or has them in another order. "
                "Use images generated for this data set."
            )
        self.class_counts = np.zeros(len(like.classes), dtype=np.int64)
        for chunk in self.label_chunks():
            if chunk.min() < 0 or chunk.max() >= len(like.classes):
                raise InputError(
                    f"{path} has labels outside 0..{len(like.classes) - 1}, the classes of the real set. "
                    "Use images generated for this data set."
                )
            self.class_counts += np.bincount(chunk, minlength=len(like.classes))

    def label_chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.labels), _CHUNK):
            yield self.labels[start : start + _CHUNK].astype(np.int64)


def _even_quotas(count: int, available: np.ndarray, in_use: np.ndarray) -> np.ndarray:
    """Equal shares of `count`. The remainder goes to the classes with the most images."""
    share, remainder = divmod(count, int(in_use.sum()))
    quotas = share * in_use.astype(np.int64)
    quotas[np.lexsort((-available, ~in_use))[:remainder]] += 1
    return quotas


def _find_parts(pattern: str | Path) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    # Path.glob takes no absolute pattern.
    matches = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    parts = sorted(file for file in matches if file.suffix.lower() == ".npz" and file.name[0] != ".")
    if not parts:
        raise InputError(f"No generated images at {pattern}. Pass an .npz, a folder of them, or a glob.")
    return parts
