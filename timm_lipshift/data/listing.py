"""What a source holds, before any pixel is read."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from .labels import index_names, is_numbered, read_labels
from .stored_images import StoredImages

VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *VALIDATION_NAMES, "test")
# The name of the only listing of a source without splits.
UNSPLIT = "all"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys((*VALIDATION_NAMES, "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, eq=False)
class Listing:
    """One split's images, with int64 `labels` that index `classes`, or else the reason why it has none."""

    images: StoredImages
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    is_numbered: bool = False  # The source stores class numbers and no names.
    why_unlabelled: str = ""
    warnings: tuple[str, ...] = ()
    labels_from: str = ""  # Ends the sentence "Labels come from".
    is_from_table: bool = False
    lists_classes: bool = False  # Apart from the labels, which so cannot be identifiers.

    @classmethod
    def named(cls, images: StoredImages, class_names: Sequence[str], origin: str = "") -> "Listing":
        return cls(images, *index_names(class_names), labels_from=origin)

    @classmethod
    def stored(
        cls,
        images: StoredImages,
        labels: np.ndarray,
        classes: Sequence[str] | None,
        file: str,
        part: str = "",
    ) -> "Listing":
        """From the class numbers or names in a `part` of a file."""
        return cls(
            images,
            *read_labels(labels, classes, file),
            is_numbered(labels, classes),
            labels_from=f"{part} of {file}" if part else file,
            lists_classes=classes is not None,
        )

    def used_classes(self) -> list[str]:
        return [] if self.labels is None else [self.classes[label] for label in np.unique(self.labels)]


Listings = dict[str, Listing]


def describe_labels(found: Listings) -> str:
    """A sentence for the user, or nothing if there are no labels."""
    origins = dict.fromkeys(listing.labels_from for listing in found.values() if listing.labels_from)
    return f"Labels come from {' and '.join(origins)}." if origins else ""


def describe_other_readings(found: Listings) -> str:
    """For a message that these are not the labels that a model, a run or a certificate had."""
    if not any(listing.is_from_table for listing in found.values()):
        return ""
    return (
        f"{describe_labels(found)} For another reading, pass --labels folders, --labels TABLE or --labels "
        "COLUMN, or give the table itself as the data."
    ).lstrip()


def split_in_name(path: Sequence[str]) -> str | None:
    word = last_word_in(path, SPLIT_WORDS)
    return SPLIT_WORDS[word] if word else None


def last_word_in(path: Sequence[str], known: Container[str]) -> str | None:
    """Find a word, such as a split's, in the name of a file or else of its folder."""
    words = re.split("[^a-z]+", "/".join(path[-2:]).lower())
    return next((word for word in reversed(words) if word in known), None)
