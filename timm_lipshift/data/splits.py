"""From the splits that a source has to the three that a run needs, decided before any pixel is read."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .image_set import ImageSet
from .listing import UNSPLIT, VALIDATION_NAMES, Listing, Listings
from .matching import positions_by_name, relabel, unknown_class
from .randomness import Purpose, generator
from .stored_images import StoredImages

HELD_OUT = "held-out"
HELD_OUT_FRACTION = 0.2
DEFAULT_SEED = 0


@dataclass(frozen=True, eq=False)
class Splits:
    """Disjoint sets with the same classes and image shape. `test_name` says where `test` came from.

    `warnings` are sentences for the user, and `skipped` names the unreadable files that were left out.
    """

    train: ImageSet
    validation: ImageSet
    test: ImageSet
    test_name: str
    warnings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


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
    train = _select(whole, whole.classes, "train", source)
    validation_name, test_name = find_validation(found, source), find_test(found, source)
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
        raise InputError(f"{source} has training images of fewer than 2 classes. Add another class.")
    return listing


def _select(listing: Listing, classes: tuple[str, ...], split: str, source: str) -> Selection:
    positions = positions_by_name(classes)
    if (name := unknown_class(listing, positions)) is not None:
        raise InputError(
            f"The {split} split of {source} has the class {name!r}, which the train split lacks. "
            "Rename it, remove it, or add training images for it."
        )
    return Selection(listing.images, np.arange(len(listing.images)), relabel(listing, positions))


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
