"""From the splits that a source has to the three that a run needs, decided before any pixel is read."""

from dataclasses import dataclass, field

import numpy as np

from ..errors import InputError
from .fingerprints import NO_FINGERPRINTS
from .image_set import ImageSet
from .randomness import Purpose, generator
from .readers.files import StoredImages
from .readers.listing import (
    UNSPLIT,
    VALIDATION_NAMES,
    Listing,
    Listings,
    describe_other_readings,
    look_like_identifiers,
    positions_by_name,
    relabel,
    unknown_class,
)

HELD_OUT = "held-out"
EARLIER_CUT = "v0.3"
HELD_OUT_FRACTION = 0.2
DEFAULT_SEED = 0
# A head for this many classes is cheap, however few of them have images.
_CHEAP_CLASSES = 1000

ORIGINAL = np.dtype([("fingerprint", np.uint64), ("size", np.uint32, 3)])
"""What is noted of an image before it is resized. Its size is (channels, height, width)."""


@dataclass(frozen=True, eq=False)
class Splits:
    """Disjoint sets with the same classes and image shape. `test_name` says where `test` came from.

    `warnings` are sentences for the user, and `skipped` names the unreadable files that were left out.
    `labels_from` says where the labels came from, and `other_readings` how to read a table otherwise.
    `seen` holds the fingerprints of `train` and `validation`, and `test_originals` an `ORIGINAL` an image.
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
    train_files: "Selection | None" = None


@dataclass(frozen=True, eq=False)
class Selection:
    """Ascending `rows` of some images, with a label for each."""

    images: StoredImages
    rows: np.ndarray
    labels: np.ndarray

    def where(self, mask: np.ndarray) -> "Selection":
        return Selection(self.images, self.rows[mask], self.labels[mask])


@dataclass(frozen=True, eq=False)
class Plan:
    selections: tuple[Selection, Selection, Selection]  # Train, validation and test.
    classes: tuple[str, ...]
    test_name: str


def plan_splits(found: Listings, source: str, validation_fraction: float, seed: int) -> Plan:
    whole = _training_listing(found, source)
    found = {name: listing for name, listing in found.items() if listing.labels is not None}
    validation_name, test_name = find_validation(found, source), find_test(found, source)
    _refuse_identifiers(whole, found[test_name] if test_name else None, source)
    train = _select(whole, whole.classes, "train", source)
    if test_name:
        test = _select(found[test_name], whole.classes, test_name, source)
    else:
        is_held_out = hold_out(train.labels, seed, source)
        train, test = train.where(~is_held_out), train.where(is_held_out)
    if validation_name and validation_name != test_name:
        validation = _select(found[validation_name], whole.classes, validation_name, source)
    else:
        is_validation = _cut(train.labels, validation_fraction, generator(seed, Purpose.VALIDATION))
        train, validation = train.where(~is_validation), train.where(is_validation)
    return Plan((train, validation, test), whole.classes, test_name or HELD_OUT)


def find_validation(found: Listings, source: str) -> str | None:
    names = [name for name in VALIDATION_NAMES if name in found]
    if len(names) > 1:
        raise InputError(f"{source} has the splits {' and '.join(names)}. Keep one of them.")
    return names[0] if names else None


def find_test(found: Listings, source: str) -> str | None:
    """The labelled split that results are measured on, if the source has one."""
    labelled = {name: listing for name, listing in found.items() if listing.labels is not None}
    return "test" if "test" in labelled else find_validation(labelled, source)


def hold_out(labels: np.ndarray, seed: int, source: str) -> np.ndarray:
    chosen = _cut(labels, HELD_OUT_FRACTION, generator(seed, Purpose.HELD_OUT))
    if not chosen.any():
        raise InputError(f"{source} has one image per class, so none can be held out. Add more images.")
    return chosen


def _training_listing(found: Listings, source: str) -> Listing:
    listing = found.get("train", found.get(UNSPLIT))
    if listing is None:
        raise InputError(
            f"{source} has no labelled train split. Add one, or pass the path of a single split."
        )
    if listing.labels is None:
        raise InputError(" ".join((listing.why_unlabelled, *listing.warnings)))
    if len(listing.used_classes()) < 2:
        problem = f"{source} has training images of fewer than 2 classes. Add another class."
        raise InputError(" ".join((problem, *listing.warnings)))
    return listing


def _refuse_identifiers(train: Listing, test: Listing | None, source: str) -> None:
    """Each would become a class of the model, at great cost and to no use.

    Class folders and stored class names are exempt.
    """
    assert train.labels is not None
    used, is_cheap = train.used_classes(), len(train.classes) <= _CHEAP_CLASSES
    if train.lists_classes or (is_cheap and test is not None and set(test.used_classes()) <= set(used)):
        return
    origin = train.labels_from or source
    if look_like_identifiers(train.labels.tolist()):
        remedy = (
            "Choose another column with --labels COLUMN" if train.is_from_table else "Store classes there"
        )
        raise InputError(
            f"The labels in {origin} look like unique IDs and not classes: {len(train.labels):,} images have "
            f"{len(used):,} different ones, such as {used[0][:80]!r}. {remedy}, or use class folders."
        )
    if not is_cheap and len(train.classes) > 10 * len(used):
        raise InputError(
            f"The labels in {origin} look like IDs and not class numbers: they reach {train.classes[-1]}, "
            f"but only {len(used):,} occur. Number the classes from 0, or store them as text."
        )


def _select(listing: Listing, classes: tuple[str, ...], split: str, source: str) -> Selection:
    positions = positions_by_name(classes)
    if (name := unknown_class(listing, positions)) is not None:
        other_readings = describe_other_readings({split: listing})
        raise InputError(
            f"The {split} split of {source} has the class {name!r}, which the train split lacks. "
            f"Rename it, remove it, or add training images for it. {other_readings}".rstrip()
        )
    return Selection(listing.images, np.arange(len(listing.images)), relabel(listing, positions))


def cut(images: ImageSet, fraction: float, seed: int = DEFAULT_SEED) -> np.ndarray:
    return _cut(images.labels.numpy(), fraction, generator(seed, Purpose.VALIDATION))


def _cut(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of `fraction` of each class: at least one image, but never a class's last."""
    chosen = np.zeros(len(labels), dtype=bool)
    if fraction == 0:
        return chosen
    # NumPy keeps raw bits stable across versions but not shuffles, and certificates refer to this split.
    order = np.lexsort((rng.bit_generator.random_raw(len(labels)), labels))
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        chosen[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return chosen
