"""Warnings about data that will train badly or flatter its results."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import numpy as np

from .image_set import ImageSet

TINY_CLASS = 10
LOPSIDED_RATIO = 5
_PROBE_BYTES = 256
_EXAMPLES = 5


def describe_skipped(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"Skipped {_count(len(names), 'unreadable file')}: {examples(names)}."


def describe_classes(train: ImageSet) -> Iterator[str]:
    classes = train.classes
    counts = np.bincount(train.labels.numpy(), minlength=len(classes))
    if tiny := [f"{classes[label]!r} ({counts[label]})" for label in np.flatnonzero(counts < TINY_CLASS)]:
        subject = "1 class has" if len(tiny) == 1 else f"{len(tiny):,} classes have"
        yield (
            f"{subject} fewer than {TINY_CLASS} training images, too few to learn or to measure well: "
            f"{examples(tiny)}. Add images, or merge classes."
        )
    largest, smallest = counts.argmax(), np.where(counts > 0, counts, counts.max() + 1).argmin()
    if counts[largest] >= LOPSIDED_RATIO * counts[smallest]:
        yield (
            f"The classes are lopsided: {classes[largest]!r} has {counts[largest]:,} training images and "
            f"{classes[smallest]!r} has {counts[smallest]:,}. Always answering {classes[largest]!r} is right "
            f"for {counts[largest] / counts.sum():.0%} of them, so check the results of each class."
        )
    spellings = defaultdict(list)
    for name in classes:
        spellings[" ".join(name.casefold().split())].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        yield f"These count as different classes, but differ only in case or spaces: {examples(alike)}."


def describe_duplicates(parts: dict[str, ImageSet], origin: Callable[[str, int], str]) -> Iterator[str]:
    """Images with the same pixels in two splits. `origin` names an image, given its split and index."""
    images = {name: part.images.flatten(1).numpy() for name, part in parts.items()}
    probes = {name: _probe(rows) for name, rows in images.items()}
    for first, second in combinations(parts, 2):
        known = _hashes(images[first], np.isin(probes[first], probes[second], kind="sort"))
        index_of = {digest: index for index, digest in known}
        candidates = _hashes(images[second], np.isin(probes[second], probes[first], kind="sort"))
        if pairs := [(index_of[digest], index) for index, digest in candidates if digest in index_of]:
            yield (
                f"The {second} split has {_count(len(pairs), 'duplicate')} of {first} images, which can "
                f"flatter its results: {origin(second, pairs[0][1])} has the same pixels as "
                f"{origin(first, pairs[0][0])}. Remove the copies."
            )


def examples(names: Sequence[str], most: int = _EXAMPLES, between: str = ", ") -> str:
    more = len(names) - most
    return between.join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def _probe(rows: np.ndarray) -> np.ndarray:
    """A number from the middle bytes of each image, so that few images need to be read whole."""
    start = max(0, rows.shape[1] - _PROBE_BYTES) // 2
    middle = rows[:, start : start + _PROBE_BYTES]
    weights = np.random.PCG64(0).random_raw(middle.shape[1])
    return np.einsum("ij,j->i", middle, weights)


def _hashes(rows: np.ndarray, chosen: np.ndarray) -> Iterator[tuple[int, bytes]]:
    return ((index, hashlib.sha256(rows[index].data).digest()) for index in np.flatnonzero(chosen).tolist())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
