"""A source's images as the three splits of a run: one size, one array, and warnings about what is in it."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from ..models.value_range import ValueRange, as_value_range
from .groups import EARLIER_CUT, by_columns, describe, describe_shared, if_any
from .image_set import ImageSet
from .pixels import MAX_SIDE, Scale, Size, check_pixel_count
from .randomness import check_seed
from .readers import read_source
from .splits import (
    DEFAULT_SEED,
    HELD_OUT,
    ORIGINAL,
    Cut,
    Selection,
    Splits,
    check_trainable,
    cut_table,
    find_test,
    training_rows,
)
from .stack import Stack, Stacker, labelled_parts
from .stored import StoredImages
from .table import Table, counted, examples

# A median needs no more, and reading every header would add a third to the time of a set of small images.
_MOST_HEADERS = 1000
# Near-copies in a larger set's validation cut change no reported figure, and are not worth the search.
_MOST_COMPARED_FOR_VALIDATION = 20_000

TINY_CLASS = 10
LOPSIDED_RATIO = 5


def load_splits(
    source: str | Path,
    *,
    validation_fraction: float = 0.02,
    seed: int = DEFAULT_SEED,
    img_size: tuple[int, int] | None = None,
    skip_corrupt: bool = False,
    channels: int | None = None,
    max_side: int | None = None,
    labels: str | None = None,
    groups: str | None = None,
    value_range: Sequence[float] | None = None,
) -> Splits:
    """Read a named or local data set into memory, or onto disk if it is too large.

    Images are resized to `img_size` (height, width), else to a size chosen from the files within
    `max_side`; with neither, mixed sizes are an error. They are rounded to uint8 before and after, and
    converted to `channels`. Without that, arrays keep theirs, and files get three unless all are grey.

    A split that the source lacks is a stratified cut from its training set, fixed by `seed`. A test split
    without labels is ignored. `labels` is `folders`, a table, a column or `TABLE:COLUMN`. `value_range` gives
    the measured values that become black and white.

    A cut keeps together the images that share a value in the column `groups`, and copies. By default that is
    any column that plainly names a part or a patient, and with `"none"` it is no column.

    A set on disk is mapped read-only: clone its `images` before writing to them.
    """
    check_seed(seed)
    if not 0 <= validation_fraction < 1:
        raise InputError(f"validation_fraction must be at least 0 and below 1, not {validation_fraction}.")
    _check_shape(img_size, channels, max_side)
    stated = as_value_range(value_range)
    table = read_source(source, allow_missing=skip_corrupt, labels=labels, groups=groups)
    check_trainable(table)
    cut_table(table, None, 0, seed)  # If none can be made, say so before any image is read.

    size: Size | None = None if img_size is None else (img_size[0], img_size[1])
    size_origin = None
    if size is None and max_side is not None:
        size = choose_size(labelled_parts(table), max_side)
    if size is None:
        size, size_origin = _first_size(table, skip_corrupt, stated)
    is_earlier = groups == EARLIER_CUT
    with_patterns = not (is_earlier or (find_test(table) and len(table) > _MOST_COMPARED_FOR_VALIDATION))

    def cut(survey: np.ndarray) -> Cut:
        return cut_table(table, None if is_earlier else survey, validation_fraction, seed)

    return _slice(
        table, Stacker(table, cut, size, size_origin, channels, skip_corrupt, stated, with_patterns).stack()
    )


def preview_training(
    source: str | Path, *, labels: str | None = None, groups: str | None = None, skip_corrupt: bool = False
) -> tuple[np.ndarray, Size | None]:
    """The training labels before the validation cut, and the files' median size. No image is decoded.

    So copies are not known yet, and the cut that keeps them together can differ by a few images.
    """
    table = read_source(source, allow_missing=skip_corrupt, labels=labels, groups=groups)
    check_trainable(table)
    train = cut_table(table, None, 0, DEFAULT_SEED).train
    return table.labels[train], choose_size(labelled_parts(table), MAX_SIDE)


def is_lopsided(labels: np.ndarray | torch.Tensor) -> bool:
    counts = np.unique(np.asarray(labels), return_counts=True)[1]
    return bool(counts.max() >= LOPSIDED_RATIO * counts.min())


def _check_shape(img_size: Size | None, channels: int | None, max_side: int | None) -> None:
    if img_size is not None:
        if not isinstance(img_size, tuple | list) or len(img_size) != 2 or min(img_size) < 1:
            raise InputError(f"img_size must be a positive height and width, not {img_size}.")
        check_pixel_count(img_size, "img_size")
    if channels not in (None, 1, 3):
        raise InputError(f"channels must be 1 or 3, not {channels}.")
    if max_side is not None and max_side < 1:
        raise InputError(f"max_side must be at least 1, not {max_side}.")


def choose_size(sources: Sequence[StoredImages], max_side: int) -> Size | None:
    """The median aspect at the median longer side, or at `max_side` if that is less."""
    total = sum(map(len, sources))
    sizes = []
    for images in sources:
        count = min(len(images), -(-_MOST_HEADERS * len(images) // total))
        sizes += images.sizes(np.arange(count) * len(images) // count)
    if not sizes:
        return None
    heights, widths = np.array(sizes).T
    # Medians that some image has, so that a set of portraits and landscapes gets one of the two shapes.
    aspect = float(np.quantile(widths / heights, 0.5, method="higher"))
    longer = min(max_side, int(np.quantile(np.maximum(heights, widths), 0.5, method="lower")))
    shorter = max(1, round(longer / max(aspect, 1 / aspect)))
    return (shorter, longer) if aspect >= 1 else (longer, shorter)


def _first_size(table: Table, skip_corrupt: bool, value_range: ValueRange | None) -> tuple[Size, str]:
    """The size of the first readable image, and where that image is."""
    scale, rows = Scale(value_range), training_rows(table)
    for found, pixels in table.images.read(rows, (lambda _: None) if skip_corrupt else None, scale):
        return (pixels.shape[2], pixels.shape[3]), table.images.origin(int(found[0]))
    problem = (
        f"None of the training images of {table.source} is readable, such as {table.images.origin(rows[0])}."
    )
    raise InputError(" ".join([problem, *scale.warnings()]))


def _slice(table: Table, stack: Stack) -> Splits:
    survey, groups = stack.survey, stack.cut.groups
    train, validation, test = parts = [rows[survey["is_read"][rows]] for rows in stack.cut.parts]
    listed = np.concatenate(stack.cut.parts)
    skipped = [table.images.name(row) for row in listed[~survey["is_read"][listed]].tolist()]
    if len(np.unique(table.labels[train])) < 2 or not len(test):
        raise InputError(
            f"{table.source} has too few readable images: training needs 2 classes and a test image. "
            f"These cannot be read: {examples(skipped)}. {' '.join(stack.warnings)}".rstrip()
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        slices = torch.from_numpy(stack.images).split(list(map(len, parts)))
    classes, has_groups = table.classes[: table.training_classes], if_any(groups[listed]) is not None
    sets = [
        ImageSet(
            pixels,
            torch.from_numpy(table.labels[rows]),
            classes,
            torch.from_numpy(groups[rows]) if has_groups else None,
        )
        for pixels, rows in zip(slices, parts, strict=True)
    ]
    unused = [name for name in table.split_names if name not in table.labelled_splits]
    notes = (
        *table.warnings,
        *(f"The {name} images of {table.source} have no labels, so they are not used." for name in unused),
        *([f"Skipped {counted(len(skipped), 'unreadable file')}: {examples(skipped)}."] if skipped else []),
        *stack.warnings,
        *describe_shared(table, by_columns(table)),
        *_describe_duplicates(table, survey["fingerprint"], parts),
        *_describe_classes(sets[0], sets[2], is_cut=not find_test(table)),
    )
    return Splits(
        sets[0],
        sets[1],
        sets[2],
        find_test(table) or HELD_OUT,
        notes,
        tuple(skipped),
        table.labels_from,
        table.other_readings,
        seen=survey["fingerprint"][np.concatenate([train, validation])],
        test_originals=survey[["fingerprint", "size"]][test].astype(ORIGINAL),
        groups_from=describe(table, groups[listed]),
        train_files=Selection(table.images, train, table.labels[train]),
    )


# Warnings about data that will train badly or flatter its results.


def _describe_classes(train: ImageSet, test: ImageSet, is_cut: bool) -> Iterator[str]:
    classes = train.classes
    counts = np.bincount(train.labels.numpy(), minlength=len(classes))
    if tiny := [f"{classes[label]!r} ({counts[label]})" for label in np.flatnonzero(counts < TINY_CLASS)]:
        subject = "1 class has" if len(tiny) == 1 else f"{len(tiny):,} classes have"
        yield (
            f"{subject} fewer than {TINY_CLASS} training images, too few to learn or to measure well: "
            f"{examples(tiny)}. Add images, or merge classes."
        )
    if is_lopsided(train.labels):
        largest, smallest = counts.argmax(), np.where(counts > 0, counts, counts.max() + 1).argmin()
        yield (
            f"The classes are lopsided: {classes[largest]!r} has {counts[largest]:,} training images and "
            f"{classes[smallest]!r} has {counts[smallest]:,}. Always answering {classes[largest]!r} is right "
            f"for {counts[largest] / counts.sum():.0%} of them, so check the results of each class."
        )
    if test.groups is not None and is_cut and len(absent := np.setdiff1d(train.labels, test.labels)):
        names = examples([repr(classes[label]) for label in absent])
        yield f"These classes have too few groups to hold one out, so nothing measures them: {names}."


def _describe_duplicates(table: Table, fingerprints: np.ndarray, parts: list[np.ndarray]) -> Iterator[str]:
    named = zip(("train", "validation", "test"), parts, strict=True)
    for (first, earlier), (second, later) in combinations(named, 2):
        if len(copies := later[np.isin(fingerprints[later], fingerprints[earlier])]):
            original = earlier[fingerprints[earlier] == fingerprints[copies[0]]][0]
            yield (
                f"The {second} split has {counted(len(copies), 'duplicate')} of {first} images, which can "
                f"flatter its results: {table.images.origin(copies[0])} has the same pixels as "
                f"{table.images.origin(original)}. Remove the copies."
            )
