"""A stream of images exactly as their files hold them, for certification."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..errors import InputError
from ..models.value_range import ValueRange, as_value_range
from .classes import composed, match_names, may_number
from .copies import take_survey, with_copies
from .fingerprints import pixel_digest
from .groups import EARLIER_CUT, by_columns, describe, describe_shared, if_any
from .pixels import Scale
from .readers import read_source
from .splits import DEFAULT_SEED, HELD_OUT, cut_table, find_test, find_validation, training_rows
from .table import NO_LABEL, SPLIT_NAMES, UNSPLIT, VALIDATION_NAMES, Naming, Table, examples

_CHOICES = (*SPLIT_NAMES, UNSPLIT, HELD_OUT)


class _Fields(NamedTuple):
    name: str
    pixels: torch.Tensor
    label: int | None


class Sample(_Fields):
    """`pixels` is CHW at the file's size and with its channels: uint8, or float64 in [0, 1].

    `name` is a path relative to the source (to its folder, for a table or one image), or a row number. Rows
    from several splits read `train/0`. A sample unpacks into those three. Samples with the same number as
    their `group` show one part or patient. It is None if all stand alone.
    """

    group: int | None = None


@dataclass(eq=False)
class Samples:
    """The images of one split, in a fixed order. Each pass reads them again.

    Labels index `classes`. The length counts the files listed, and `skipped` names those that the latest
    pass could not read. `warnings` are sentences for the user, as are `labels_from`, `groups_from` and
    `other_readings`. A whole pass may add to `warnings`.
    """

    split: str
    classes: tuple[str, ...]
    value_range: ValueRange | None
    _table: Table = field(repr=False)
    _rows: np.ndarray = field(repr=False)
    _labels: np.ndarray | None = field(repr=False)  # These two cover every row of the table.
    _groups: np.ndarray | None = field(repr=False)
    _skip_corrupt: bool

    def __post_init__(self) -> None:
        self.labelled, self.warnings = self._labels is not None, self._table.warnings
        self.labels_from = self._table.labels_from if self.labelled else ""
        self.other_readings = self._table.other_readings
        self.skipped: list[str] = []

    @property
    def groups(self) -> np.ndarray | None:
        """Each image's `Sample.group`, in the order of `names`."""
        return None if self._groups is None else self._groups[self._rows]

    @property
    def groups_from(self) -> str:
        return "" if self.groups is None else describe(self._table, self.groups)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Sample]:
        def skip(row: int) -> None:
            self.skipped.append(self._name(row))

        self.skipped.clear()
        scale = Scale(self.value_range)
        for rows, block in self._table.images.read(self._rows, skip if self._skip_corrupt else None, scale):
            # A copy, so that a caller who writes to it changes no later pass.
            pixels = np.array(block, np.uint8 if block.dtype == np.uint8 else np.float64, order="C")
            for row, image in zip(rows.tolist(), torch.from_numpy(pixels).unbind(), strict=True):
                sample = Sample(
                    self._name(row), image, None if self._labels is None else int(self._labels[row])
                )
                sample.group = None if self._groups is None else int(self._groups[row])
                yield sample
        self.warnings = (*self._table.warnings, *scale.warnings())

    def names(self) -> Iterator[str]:
        """Of all that are listed, in order, without reading any."""
        return map(self._name, self._rows.tolist())

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Samples":
        """Those at these places in the listing, in its order. No other is ever decoded."""
        return replace(self, _rows=np.unique(self._rows[np.asarray(indices, dtype=np.int64)]))

    def without(self, names: Container[str]) -> "Samples":
        return self.subset([index for index, name in enumerate(self.names()) if name not in names])

    def uncut(self) -> "Samples":
        """All that a held-out split was cut from. Any other split is given as it is."""
        return replace(self, _rows=training_rows(self._table) if self.split == HELD_OUT else self._rows)

    def with_copies_grouped(self) -> "Samples":
        """Read all images, and also join their copies and near-copies, as a held-out split has already."""
        survey = take_survey(self._table, self._rows, Scale(self.value_range))
        groups = np.arange(len(self._table)) if self._groups is None else self._groups
        return replace(self, _groups=if_any(with_copies(groups, self._rows, self._table.labels, survey)))

    def names_of(self, digests: Container[str]) -> set[str]:
        """Read all images, and name those whose `pixel_digest` is among these."""
        readable = replace(self, _skip_corrupt=True)  # The pass that measures them reports the others.
        return {sample.name for sample in readable if pixel_digest(sample.pixels) in digests}

    def _name(self, row: int) -> str:
        table = self._table
        is_ambiguous = (
            self.split == UNSPLIT and len(table.split_names) > 1 and not table.images.has_file_names
        )
        return f"{table.splits[row]}/" * is_ambiguous + table.images.name(row)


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
    """List one split of a data set, a folder or a single image.

    `split` is by default the source's test split, else its validation split, else all its images. Labels
    index `classes`, the model's names, and without them the source's own. `labels` and `groups` are as for
    `load_splits`, and so is `value_range`: pass the model's.

    By default a labelled split wins over an unlabelled one, and `all` is unlabelled if any split is.
    `held-out` is the test split that `load_splits` cuts at its default seed, and in a source without splits
    `train` is the rest. Only these two read pixels beforehand, once, to find the copies. Arrays are read in
    blocks, but CIFAR's files and those in Fortran order whole.
    """
    if split is not None and split.lower() not in _CHOICES:
        raise InputError(f"{split!r} is not a split. Choose from {', '.join(_CHOICES)}.")
    stated = as_value_range(value_range)
    table = read_source(source, allow_missing=skip_corrupt, labels=labels, groups=groups)
    try:
        split = _choose(table, split and split.lower())
        is_cut = split == HELD_OUT or (split == "train" and UNSPLIT in table.split_names)
        if groups == EARLIER_CUT and not is_cut:
            table = _with_group_columns(table, source, labels)
        numbers = by_columns(table)
        table = replace(table, warnings=(*table.warnings, *describe_shared(table, numbers)))
        if is_cut:
            rows = training_rows(table)
            survey = None if groups == EARLIER_CUT else take_survey(table, rows, Scale(stated))
            cut = cut_table(table, survey, 0, DEFAULT_SEED)
            rows, used, numbers = cut.test if split == HELD_OUT else cut.train, rows, cut.groups
        else:
            rows = used = table.rows(*(table.split_names if split == UNSPLIT else [split]))
        is_labelled = bool((table.labels[rows] != NO_LABEL).all())
        if classes is None:
            classes, places = (table.classes, table.labels) if is_labelled else ((), None)
        else:
            places = _labels_in_model(table, used, classes) if is_labelled else None
    except InputError as error:
        raise InputError(f"{error} {table.other_readings}".rstrip()) from None
    return Samples(split, tuple(classes), stated, table, rows, places, if_any(numbers), skip_corrupt)


def _with_group_columns(earlier: Table, source: str | Path, labels: str | None) -> Table:
    """An earlier release's reading decides which images are measured. Their parts count all the same."""

    def keys(table: Table) -> Iterator[tuple[str, str]]:
        for row in range(len(table)):
            yield "" if table.images.has_file_names else str(table.splits[row]), table.images.name(row)

    try:
        today = read_source(source, allow_missing=True, labels=labels)
    except InputError:  # only that release could read it
        return earlier
    columns = {}
    for heading, cells in today.groups.items():
        by_key = dict(zip(keys(today), cells.tolist(), strict=True))
        columns[heading] = np.array([by_key.get(key, "") for key in keys(earlier)], dtype=object)
    return replace(earlier, groups=columns)


def _choose(table: Table, split: str | None) -> str:
    names, test, source = table.split_names, find_test(table), table.source
    if split is None:
        return test or ("test" if "test" in names else find_validation(names)) or UNSPLIT
    if split == HELD_OUT or (split == "train" and UNSPLIT in names):
        if test:
            raise InputError(f"Nothing is held out from {source}, which has a {test} split. Choose that.")
        if not table.labelled_splits:
            raise InputError(f"Nothing is held out from {source}, which has no labels. Choose {UNSPLIT}.")
        return split
    split = (find_validation(names) if split in VALIDATION_NAMES else None) or split
    if split not in (*names, UNSPLIT):
        choices = dict.fromkeys([*names, UNSPLIT, *[HELD_OUT] * bool(table.labelled_splits and not test)])
        raise InputError(f"{source} has no {split} split. Choose from {', '.join(choices)}.")
    return split


def _labels_in_model(table: Table, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """The rule is chosen on the whole table, so that its splits agree. `rows` must all have known classes."""
    known = set(map(composed, classes))
    if len(known) < len(classes):
        raise InputError("The model gives two classes the same name, so labels cannot be matched by name.")
    names, is_numbered = sorted(map(composed, table.classes)), table.naming is Naming.NUMBERS
    if all(composed(name) in known for name in table.classes_of(np.arange(len(table)))):
        places = match_names(table.classes, classes)
    elif is_numbered:
        places = {str(number): number for number in range(len(classes))}
    else:
        places = match_names(table.classes, names if may_number(classes, names) else classes)
    for name in table.classes_of(rows):
        if name not in places and is_numbered:
            raise InputError(
                f"{table.source} has the class number {name}, but the model's {len(classes)} classes are "
                "numbered from 0. Use the model that was trained for this data."
            )
        if name not in places:
            raise InputError(
                f"{table.source} has the class {name!r}, which the model lacks. Its classes are "
                f"{examples(list(map(repr, classes)), 12)}. Rename the class, remove it, or pass the images "
                "without labels."
            )
    return np.array([places.get(name, NO_LABEL) for name in table.classes])[table.labels]
