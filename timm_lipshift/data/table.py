"""The one table that every source becomes before any pixel is read: file, label, split and group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from ..errors import InputError
from .classes import composed, index_names, match_names, means_no_label, read_labels, wording
from .stored import JoinedImages, StoredImages

VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *VALIDATION_NAMES, "test")
UNSPLIT = "all"
"""The split of every image in a source that has none."""
NO_LABEL = -1


class Naming(Enum):
    """How a source says which class an image has."""

    NUMBERS = auto()
    LIST = auto()  # Numbers, and a list of their names.
    TEXT = auto()
    FOLDERS = auto()


@dataclass(frozen=True, eq=False)
class Rows:
    """What a reader finds for one split. `labels` index `classes`, and `groups` holds columns by heading."""

    images: StoredImages
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    naming: Naming = Naming.TEXT
    origin: str = ""  # Ends the sentence "Labels come from". Without labels, it says why there are none.
    groups: Mapping[str, Sequence[object]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    is_from_table: bool = False

    @classmethod
    def named(cls, images: StoredImages, names: Sequence[str], naming: Naming, origin: str) -> "Rows":
        return cls(images, *index_names(names), naming, origin)

    @classmethod
    def stored(
        cls, images: StoredImages, labels: np.ndarray, names: Sequence[str] | None, origin: str
    ) -> "Rows":
        naming = (
            Naming.LIST if names is not None else Naming.TEXT if labels.dtype.kind in "US" else Naming.NUMBERS
        )
        return cls(images, *read_labels(labels, names, origin), naming, origin)


Found = dict[str, Rows]
"""By the name of the split."""


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each image, with the splits in the order train, validation, test.

    `labels` index `classes`, or are `NO_LABEL`. The first `training_classes` are those of the train split.
    `groups` holds each column that names a part or patient, as text. The other texts are for the user.
    """

    source: str
    images: JoinedImages
    labels: np.ndarray
    splits: np.ndarray
    groups: Mapping[str, np.ndarray]
    classes: tuple[str, ...]
    training_classes: int
    naming: Naming
    origin: str
    why_unlabelled: str
    warnings: tuple[str, ...]
    is_from_table: bool

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def split_names(self) -> list[str]:
        return list(self.images.parts)

    @cached_property
    def labelled_splits(self) -> list[str]:
        return [name for name in self.split_names if (self.labels[self.splits == name] != NO_LABEL).any()]

    def rows(self, *splits: str) -> np.ndarray:
        """Where a split has labels, only its images that have one."""
        is_left_out = np.isin(self.splits, self.labelled_splits) & (self.labels == NO_LABEL)
        return np.flatnonzero(np.isin(self.splits, splits) & ~is_left_out)

    def classes_of(self, rows: np.ndarray) -> list[str]:
        return [self.classes[label] for label in np.unique(self.labels[rows]) if label != NO_LABEL]

    @property
    def labels_from(self) -> str:
        return f"Labels come from {self.origin}." if self.origin else ""

    @property
    def other_readings(self) -> str:
        """For a message that these are not the labels that a model, a run or a certificate had."""
        remedy = (
            "For another reading, pass --labels folders, --labels TABLE or --labels COLUMN, or give the "
            "table itself as the data."
        )
        return f"{self.labels_from} {remedy}".lstrip() if self.is_from_table else ""


def join(found: Found, source: str, as_written: bool) -> Table:
    """Classes are matched by name, so that one that a split lacks shifts no label.

    Unless names are taken `as_written`, several spellings of one give one class, and "no label" gives none.
    """
    if len(names := [name for name in VALIDATION_NAMES if name in found]) > 1:
        raise InputError(f"{source} has the splits {' and '.join(names)}. Keep one of them.")
    found = {name: found[name] for name in (UNSPLIT, *SPLIT_NAMES) if name in found}
    parts, first = list(found.values()), next(iter(found.values()))
    warnings = [warning for part in parts for warning in part.warnings]
    classes: list[str] = []
    labels, training_classes = [], 0
    for part in parts:
        spelling = {name: name for name in part.classes}
        if not as_written and part.naming in (Naming.TEXT, Naming.FOLDERS):
            spelling = _usual_spellings(part, warnings)
        kept = [name for name in part.classes if spelling.get(name) == name]
        places = match_names(kept, classes)
        for name in kept:
            if name not in places:
                places[name] = len(classes)
                classes.append(name)
        lookup = np.array([places[spelling[name]] if name in spelling else NO_LABEL for name in part.classes])
        labels.append(np.full(len(part.images), NO_LABEL) if part.labels is None else lookup[part.labels])
        training_classes = len(classes) if part is first else training_classes

    labelled = [part for part in parts if part.labels is not None]
    return Table(
        source,
        JoinedImages({name: part.images for name, part in found.items()}),
        np.concatenate(labels).astype(np.int64),
        np.repeat(list(found), [len(part.images) for part in parts]),
        {
            heading: _column(parts, heading)
            for heading in sorted({key for part in parts for key in part.groups})
        },
        tuple(classes),
        training_classes,
        max((part.naming for part in labelled), key=lambda naming: naming.value, default=Naming.TEXT),
        " and ".join(dict.fromkeys(part.origin for part in labelled)) if classes else "",
        first.origin if first.labels is None else f"{source} has no labelled training images.",
        tuple(dict.fromkeys(warnings)),
        any(part.is_from_table for part in parts),
    )


def _usual_spellings(part: Rows, warnings: list[str]) -> dict[str, str]:
    """The commonest spelling of each class name. A name that means "no label" gets none."""
    counts = Counter(() if part.labels is None else part.labels.tolist())
    usual: dict[str, str] = {}
    spelling = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        name, images = part.classes[label], counted(counts[label], "image")
        if means_no_label(name):
            warnings.append(f"{name!r} means no label, so it is no class ({images}).")
            continue
        spelling[name] = usual.setdefault(wording(name), composed(name))
        if spelling[name] != name:
            warnings.append(
                f"{name!r} ({images}) counts as {spelling[name]!r}. If it is another class, rename it."
            )
    return spelling


def _column(parts: Sequence[Rows], heading: str) -> np.ndarray:
    cells = (cell for part in parts for cell in part.groups.get(heading, [None] * len(part.images)))
    return np.array(["" if cell is None else str(cell) for cell in cells], dtype=np.dtypes.StringDType())


def examples(names: Sequence[str], most: int = 5, between: str = ", ") -> str:
    more = len(names) - most
    return between.join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
