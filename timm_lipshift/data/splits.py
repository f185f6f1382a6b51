"""The cut: from the splits that a table has to the three that a run needs, with every group on one side."""

from dataclasses import dataclass, field

import numpy as np

from ..errors import InputError
from .classes import look_like_identifiers
from .copies import with_copies
from .fingerprints import NO_FINGERPRINTS
from .groups import by_columns
from .image_set import ImageSet
from .randomness import Purpose, generator
from .stored import StoredImages
from .table import UNSPLIT, VALIDATION_NAMES, Naming, Table

HELD_OUT = "held-out"
HELD_OUT_FRACTION = 0.2
DEFAULT_SEED = 0
# A head for this many classes is cheap, however few of them have images.
_CHEAP_CLASSES = 1000

ORIGINAL = np.dtype([("fingerprint", np.uint64), ("size", np.uint32, 3)])
"""What is kept of an image as it was before it was resized. Its size is (channels, height, width)."""


@dataclass(frozen=True, eq=False)
class Selection:
    """Ascending `rows` of some images, with a label for each."""

    images: StoredImages
    rows: np.ndarray
    labels: np.ndarray

    def where(self, mask: np.ndarray) -> "Selection":
        return Selection(self.images, self.rows[mask], self.labels[mask])


@dataclass(frozen=True, eq=False)
class Splits:
    """Disjoint sets with the same classes and image shape. `test_name` says where `test` came from.

    `warnings` are sentences for the user, and `skipped` names the unreadable files that were left out.
    `labels_from` and `groups_from` say what was taken, and `other_readings` how to read a table otherwise.
    `seen` holds the fingerprints of `train` and `validation`, and `test_originals` an `ORIGINAL` an image.
    `train_files` can read the images of `train` again, at their own size.
    """

    train: ImageSet
    validation: ImageSet
    test: ImageSet
    test_name: str
    warnings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    labels_from: str = ""
    other_readings: str = ""
    seen: np.ndarray = field(default_factory=NO_FINGERPRINTS.copy)
    test_originals: np.ndarray = field(default_factory=lambda: np.empty(0, ORIGINAL))
    groups_from: str = ""
    train_files: Selection | None = None


@dataclass(frozen=True, eq=False)
class Cut:
    """The ascending rows of each split, and the group of every row of the table."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    groups: np.ndarray

    @property
    def parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.train, self.validation, self.test


def find_validation(names: list[str]) -> str | None:
    return next((name for name in VALIDATION_NAMES if name in names), None)


def find_test(table: Table) -> str | None:
    """The labelled split that results are measured on, if the source has one."""
    return "test" if "test" in table.labelled_splits else find_validation(table.labelled_splits)


def training_rows(table: Table) -> np.ndarray:
    """Before anything is cut from them."""
    return table.rows("train", UNSPLIT)


def cut_table(table: Table, survey: np.ndarray | None, validation_fraction: float, seed: int) -> Cut:
    """Training and certification both come here, so they agree. Without a `survey`, copies are not joined."""
    train, named = training_rows(table), by_columns(table)
    groups = named if survey is None else with_copies(named, train, table.labels, survey)
    test_name, validation_name = find_test(table), find_validation(table.labelled_splits)

    def divide(rows: np.ndarray, fraction: float, purpose: Purpose) -> tuple[np.ndarray, np.ndarray]:
        # If copies join nearly all images, no cut parts them. A run's fingerprints then show the overlap.
        for kept_whole in groups, named:
            if (chosen := _choose(table.labels[rows], kept_whole[rows], fraction, seed, purpose)).any():
                break
        return rows[~chosen], rows[chosen]

    if test_name:
        test = table.rows(test_name)
    else:
        train, test = divide(train, HELD_OUT_FRACTION, Purpose.HELD_OUT)
    if not len(test) and table.groups:
        raise InputError(
            f"{table.source} has too few groups by {' and '.join(map(repr, table.groups))} to hold one out: "
            "each class needs two. If that column names no part or patient, pass --groups COLUMN or "
            "--groups none."
        )
    if not len(test):
        raise InputError(f"{table.source} has one image per class, so none can be held out. Add more images.")
    if validation_name and validation_name != test_name:
        return Cut(train, table.rows(validation_name), test, groups)
    return Cut(*divide(train, validation_fraction, Purpose.VALIDATION), test, groups)


def cut(images: ImageSet, fraction: float, seed: int = DEFAULT_SEED) -> np.ndarray:
    """A mask of about `fraction` of each class, which keeps groups whole."""
    groups = np.arange(len(images)) if images.groups is None else images.groups.cpu().numpy()
    return _choose(images.labels.cpu().numpy(), groups, fraction, seed, Purpose.VALIDATION)


def _choose(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int, purpose: Purpose
) -> np.ndarray:
    """A mask of `fraction` of each class's groups: at least one, but never all of the class.

    A group with several classes counts for its rarest. One that would swamp the cut stays out of it.
    """
    if fraction == 0 or not len(labels):
        return np.zeros(len(labels), dtype=bool)
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    counts = np.bincount(labels)
    (pair_group, pair_label), sizes = np.unique([group_of, labels], axis=1, return_counts=True)
    usual = counts / np.bincount(pair_label).clip(1)
    is_large = np.zeros(len(first), dtype=bool)
    is_large[
        pair_group[sizes > np.minimum(counts / 2, np.maximum(fraction * counts, 2 * usual))[pair_label]]
    ] = True
    by_rarity = np.lexsort((counts[pair_label], pair_group))
    classes = pair_label[by_rarity][np.searchsorted(pair_group, np.arange(len(first)))]

    # NumPy keeps raw bits stable across versions but not shuffles, and certificates refer to this cut.
    order = np.lexsort((generator(seed, purpose).bit_generator.random_raw(len(labels))[first], classes))
    is_chosen = np.zeros(len(first), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        is_chosen[members[~is_large[members]][: max(round(fraction * len(members)), 1)]] = True
    for label in np.setdiff1d(labels, labels[~is_chosen[group_of]]):
        is_chosen[order[np.isin(order, group_of[labels == label])][-1]] = False
    return is_chosen[group_of]


def check_trainable(table: Table) -> None:
    train, source = training_rows(table), table.source
    if not len(train):
        raise InputError(
            f"{source} has no labelled train split. Add one, or pass the path of a single split."
        )
    if len(used := table.classes_of(train)) < 2:
        few = f"{source} has training images of fewer than 2 classes. Add another class."
        problem = few if used else table.why_unlabelled
        raise InputError(" ".join((problem, *(text for text in table.warnings if text not in problem))))
    _refuse_identifiers(table, train, used)
    for split in table.labelled_splits:
        if (label := table.labels[table.rows(split)].max()) >= table.training_classes:
            raise InputError(
                f"The {split} split of {source} has the class {table.classes[label]!r}, which the train "
                f"split lacks. Rename it, remove it, or add training images. {table.other_readings}".rstrip()
            )


def _refuse_identifiers(table: Table, train: np.ndarray, used: list[str]) -> None:
    """Each would become a class of the model, at great cost and to no use."""
    is_cheap, test = table.training_classes <= _CHEAP_CLASSES, find_test(table)
    if table.naming in (Naming.LIST, Naming.FOLDERS):
        return
    if is_cheap and test and set(table.classes_of(table.rows(test))) <= set(used):
        return
    if look_like_identifiers(table.labels[train].tolist()):
        remedy = (
            "Choose another column with --labels COLUMN" if table.is_from_table else "Store classes there"
        )
        raise InputError(
            f"The labels in {table.origin} look like unique IDs and not classes: {len(train):,} images have "
            f"{len(used):,} different ones, such as {used[0][:80]!r}. {remedy}, or use class folders."
        )
    if not is_cheap and table.training_classes > 10 * len(used):
        raise InputError(
            f"The labels in {table.origin} look like IDs and not class numbers: they reach {used[-1]}, "
            f"but only {len(used):,} occur. Number the classes from 0, or store them as text."
        )
