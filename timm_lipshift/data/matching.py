"""Matching of a source's classes with those of a model, or of its train split."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import InputError
from .labels import composed
from .listing import Listing, Listings


def positions_by_name(classes: Sequence[str]) -> dict[str, int]:
    return {composed(name): index for index, name in enumerate(classes)}


def positions_in_model(found: Listings, classes: Sequence[str]) -> dict[str, int]:
    """The model's index for each class name. Decided on the whole source, so that its splits agree."""
    by_name = positions_by_name(classes)
    if len(by_name) < len(classes):
        raise InputError("The model gives two classes the same name, so labels cannot be matched by name.")
    labelled = [listing for listing in found.values() if listing.labels is not None]
    if all(composed(name) in by_name for listing in labelled for name in listing.used_classes()):
        return by_name
    numbers = [str(number) for number in range(len(classes))]
    if all(listing.is_numbered for listing in labelled):
        return positions_by_name(numbers)
    names = sorted({composed(name) for listing in labelled for name in listing.classes})
    if list(classes) == numbers and len(names) == len(classes):
        by_order = positions_by_name(names)
        # Folders named 1 to 10 are not the classes 0 to 9 in sorted order.
        if all(by_name.get(name, index) == index for name, index in by_order.items()):
            return by_order
    return by_name


def unknown_class(listing: Listing, positions: Mapping[str, int]) -> str | None:
    return next((name for name in listing.used_classes() if composed(name) not in positions), None)


def relabel(listing: Listing, positions: Mapping[str, int]) -> np.ndarray:
    """Match by name, so that a class missing from one split shifts no label."""
    lookup = np.array([positions.get(composed(name), -1) for name in listing.classes], dtype=np.int64)
    return lookup[listing.labels]
