"""A stream of images exactly as their files hold them, for certification."""

from collections.abc import Container, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..errors import InputError
from ..models.value_range import ValueRange, as_value_range
from .fingerprints import pixel_digest
from .pixels import Scale
from .readers import list_source
from .readers.files import StoredImages
from .readers.listing import (
    SPLIT_NAMES,
    UNSPLIT,
    VALIDATION_NAMES,
    Listing,
    Listings,
    describe_labels,
    describe_other_readings,
    positions_by_name,
    positions_in_model,
    relabel,
    unknown_class,
)
from .splits import DEFAULT_SEED, HELD_OUT, find_test, find_validation, hold_out

_CHOICES = (*SPLIT_NAMES, UNSPLIT, HELD_OUT)


class _Fields(NamedTuple):
    name: str
    pixels: torch.Tensor
    label: int | None


class Sample(_Fields):
    """`pixels` is CHW at the file's size and with its channels: uint8, or float64 in [0, 1].

    `name` is a path relative to the source (to its folder, for a table or one image), or a row number. Rows
    from several splits read `train/0`.
    """

    group: int | None = None


@dataclass(frozen=True, eq=False)
class _Part:
    images: StoredImages
    rows: np.ndarray
    labels: np.ndarray | None  # Of every row, chosen or not.
    prefix: str

    def name(self, row: int) -> str:
        return self.prefix + self.images.name(row)


class Samples:
    """The images of one split, in a fixed order. Each pass reads them again.

    Labels index `classes`. The length counts the files listed, and `skipped` names those that the latest
    pass could not read. `warnings` are sentences for the user, as are `labels_from` and `other_readings`.
    A whole pass may add to `warnings`.
    """

    labels_from = groups_from = other_readings = ""
    groups: np.ndarray | None = None

    def with_copies_grouped(self) -> "Samples":
        return self

    def __init__(
        self,
        parts: Sequence[_Part],
        split: str,
        classes: tuple[str, ...],
        warnings: tuple[str, ...],
        skip_corrupt: bool,
        value_range: ValueRange | None = None,
    ) -> None:
        self._parts, self._skip_corrupt, self._listing_warnings = parts, skip_corrupt, warnings
        self.value_range = value_range
        self.split, self.classes, self.warnings = split, classes, warnings
        self.labelled = all(part.labels is not None for part in parts)
        self.skipped: list[str] = []

    def __len__(self) -> int:
        return sum(len(part.rows) for part in self._parts)

    def __iter__(self) -> Iterator[Sample]:
        self.skipped.clear()
        scale = Scale(self.value_range)
        for part in self._parts:
            yield from self._read(part, scale)
        self.warnings = (*self._listing_warnings, *scale.warnings())

    def names(self) -> Iterator[str]:
        """Of all that are listed, in order, without reading any."""
        return (part.name(row) for part in self._parts for row in part.rows.tolist())

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Samples":
        """Those at these places in the listing, in its order. No other is ever decoded."""
        is_chosen = np.zeros(len(self), dtype=bool)
        is_chosen[np.asarray(indices, dtype=np.int64)] = True
        masks = np.split(is_chosen, np.cumsum([len(part.rows) for part in self._parts])[:-1])
        return self._with_rows([part.rows[mask] for part, mask in zip(self._parts, masks, strict=True)])

    def without(self, names: Container[str]) -> "Samples":
        return self.subset([index for index, name in enumerate(self.names()) if name not in names])

    def uncut(self) -> "Samples":
        """All that a held-out split was cut from. Any other split is given as it is."""
        is_cut = self.split == HELD_OUT
        return self._with_rows([np.arange(len(part.images)) if is_cut else part.rows for part in self._parts])

    def names_of(self, digests: Container[str]) -> set[str]:
        """Read all images, and name those whose `pixel_digest` is among these."""
        readable = self._with_rows([part.rows for part in self._parts])
        readable._skip_corrupt = True  # the pass that measures them reports it
        return {sample.name for sample in readable if pixel_digest(sample.pixels) in digests}

    def _with_rows(self, chosen: Sequence[np.ndarray]) -> "Samples":
        other = copy(self)
        other._parts = [replace(part, rows=rows) for part, rows in zip(self._parts, chosen, strict=True)]
        other.skipped, other.warnings = [], self._listing_warnings
        return other

    def _read(self, part: _Part, scale: Scale) -> Iterator[Sample]:
        def skip(row: int) -> None:
            self.skipped.append(part.name(row))

        for rows, block in part.images.read(part.rows, skip if self._skip_corrupt else None, scale):
            # A copy, so that a caller who writes to it changes no later pass.
            pixels = np.array(block, np.uint8 if block.dtype == np.uint8 else np.float64, order="C")
            names = map(part.name, rows.tolist())
            labels = repeat(None) if part.labels is None else part.labels[rows].tolist()
            yield from map(Sample, names, torch.from_numpy(pixels).unbind(), labels)


def open_samples(
    source: str | Path,
    *,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    skip_corrupt: bool = False,
    labels: str | None = None,
    groups: str | None = None,
    value_range: Sequence[float] | None = None,
) -> Samples:
    """List one split of a data set, a folder or a single image, without reading its pixels.

    `split` is by default the source's test split, else its validation split, else all its images. Labels
    index `classes`, the model's names, and without them the source's own. `labels` is as for `load_splits`,
    and so is `value_range`: pass the model's.

    By default a labelled split wins over an unlabelled one, and `all` is unlabelled if any split is.
    `held-out` is the test split that `load_splits` cuts at its default seed, and in a source without splits
    `train` is the rest. Arrays are read in blocks, but CIFAR's files and those in Fortran order whole.
    """
    if split is not None and split.lower() not in _CHOICES:
        raise InputError(f"{split!r} is not a split. Choose from {', '.join(_CHOICES)}.")
    stated = as_value_range(value_range)
    found = list_source(source, allow_missing=skip_corrupt, labels=labels)
    try:
        samples = _open(found, source, split, classes, skip_corrupt, stated)
    except InputError as error:
        raise InputError(f"{error} {describe_other_readings(found)}".rstrip()) from None
    chosen = {name: listing for name, listing in found.items() if name == samples.split} or found
    samples.labels_from = describe_labels(chosen) if samples.labelled else ""
    samples.other_readings = describe_other_readings(found)
    return samples


def _open(
    found: Listings,
    source: str | Path,
    split: str | None,
    classes: Sequence[str] | None,
    skip_corrupt: bool,
    stated: ValueRange | None,
) -> Samples:
    split, chosen = _choose(found, split and split.lower(), str(source))
    labelled = all(found[name].labels is not None for name in chosen)

    if classes is None:
        classes = _own_classes(found) if labelled else ()
        positions = positions_by_name(classes)
    else:
        positions = positions_in_model(found, classes) if labelled else {}
    parts = []
    for name, rows in chosen.items():
        listing = found[name]
        if labelled and (unknown := unknown_class(listing, positions)) is not None:
            raise _unknown_class_error(unknown, listing, classes, str(source))
        # Row numbers start again in each split.
        prefix = f"{name}/" if len(chosen) > 1 and not listing.images.has_file_names else ""
        parts.append(_Part(listing.images, rows, relabel(listing, positions) if labelled else None, prefix))
    warnings = dict.fromkeys(warning for listing in found.values() for warning in listing.warnings)
    return Samples(parts, split, tuple(classes), tuple(warnings), skip_corrupt, stated)


def _choose(found: Listings, split: str | None, source: str) -> tuple[str, dict[str, np.ndarray]]:
    """The split's name, and its rows in each listing."""
    if split is None:
        unlabelled_test = "test" if "test" in found else find_validation(found, source)
        split = find_test(found, source) or unlabelled_test or UNSPLIT
    if split == HELD_OUT or (split == "train" and UNSPLIT in found):
        name, is_held_out = _held_out(found, source)
        return split, {name: np.flatnonzero(is_held_out if split == HELD_OUT else ~is_held_out)}
    if split in VALIDATION_NAMES:
        split = find_validation(found, source) or split
    names = [name for name in (UNSPLIT, *SPLIT_NAMES) if name in found and split in (name, UNSPLIT)]
    if not names:
        choices = [*found, UNSPLIT] if UNSPLIT not in found else [UNSPLIT]
        if not find_test(found, source) and any(listing.labels is not None for listing in found.values()):
            choices.append(HELD_OUT)
        raise InputError(f"{source} has no {split} split. Choose from {', '.join(choices)}.")
    return split, {name: np.arange(len(found[name].images)) for name in names}


def _held_out(found: Listings, source: str) -> tuple[str, np.ndarray]:
    if test_name := find_test(found, source):
        raise InputError(f"Nothing is held out from {source}, which has a {test_name} split. Choose that.")
    name = "train" if "train" in found else UNSPLIT
    if name not in found or (labels := found[name].labels) is None:
        raise InputError(f"Nothing is held out from {source}, which has no labels. Choose {UNSPLIT}.")
    return name, hold_out(labels, DEFAULT_SEED, source)


def _own_classes(found: Listings) -> tuple[str, ...]:
    """The train split's classes, as `load_splits` orders them, then any that only other splits have."""
    listings = [found[name] for name in (UNSPLIT, *SPLIT_NAMES) if name in found]
    return tuple(positions_by_name([name for listing in listings for name in listing.classes]))


def _unknown_class_error(name: str, listing: Listing, classes: Sequence[str], source: str) -> InputError:
    if listing.is_numbered:
        return InputError(
            f"{source} has the class number {name}, but the model's {len(classes)} classes are numbered "
            "from 0. Use the model that was trained for this data."
        )
    known = ", ".join(map(repr, classes[:12])) + (f" and {len(classes) - 12} more" * (len(classes) > 12))
    return InputError(
        f"{source} has the class {name!r}, which the model lacks. Its classes are {known}. "
        "Rename the class, remove it, or pass the images without labels."
    )
