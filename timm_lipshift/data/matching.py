"""Matching of a source's classes with those of a model, or of its train split."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import InputError
from .labels import composed, plain_number
from .listing import Listing, Listings


def positions_by_name(classes: Sequence[str]) -> dict[str, int]:
    return {composed(name): index for index, name in enumerate(classes)}


def spell_as_in_train(found: Listings) -> Listings:
    """The folder 00002 of one split and the 2 in the table of another are one class."""
    known = found["train"].classes if "train" in found else ()
    return {
        name: replace(listing, classes=_respelled(listing.classes, known)) for name, listing in found.items()
    }


def _respelled(names: Sequence[str], known: Iterable[str]) -> tuple[str, ...]:
    """Padding counts where it tells two classes apart."""
    known = set(known)
    spelling = {plain_number(name): name for name in known}
    respelled = tuple(spelling.get(plain_number(name), name) for name in names)
    return respelled if len(spelling) == len(known) and len(set(respelled)) == len(names) else tuple(names)


def may_number(numbers: Sequence[str], names: Sequence[str]) -> bool:
    """Whether `numbers` are just 0 to K-1, and can stand for the K `names` in their order."""
    own = [str(number) for number in range(len(names))]
    by_name = positions_by_name(own)
    # Folders named 1 to 10 are not the classes 0 to 9 in sorted order.
    return list(numbers) == own and all(by_name.get(name, index) == index for index, name in enumerate(names))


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
    if may_number(classes, names):
        return positions_by_name(names)
    pairs = zip(names, _respelled(names, by_name), strict=True)
    return by_name | {name: by_name[spelled] for name, spelled in pairs if spelled in by_name}


def unknown_class(listing: Listing, positions: Mapping[str, int]) -> str | None:
    return next((name for name in listing.used_classes() if composed(name) not in positions), None)


def relabel(listing: Listing, positions: Mapping[str, int]) -> np.ndarray:
    """Match by name, so that a class missing from one split shifts no label."""
    lookup = np.array([positions.get(composed(name), -1) for name in listing.classes], dtype=np.int64)
    return lookup[listing.labels]
