"""What a source holds, before any pixel is read."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from .labels import index_names
from .stored_images import StoredImages

VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *VALIDATION_NAMES, "test")
# The name of the only listing of a source without splits.
UNSPLIT = "all"


@dataclass(frozen=True, eq=False)
class Listing:
    """One split's images, with int64 `labels` that index `classes`, or else the reason why it has none."""

    images: StoredImages
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    is_numbered: bool = False  # The source stores class numbers and no names.
    why_unlabelled: str = ""
    warnings: tuple[str, ...] = ()

    @classmethod
    def named(cls, images: StoredImages, class_names: Sequence[str]) -> "Listing":
        return cls(images, *index_names(class_names))

    def used_classes(self) -> list[str]:
        return [] if self.labels is None else [self.classes[label] for label in np.unique(self.labels)]


Listings = dict[str, Listing]


def last_word_in(path: Sequence[str], known: Container[str]) -> str | None:
    """Find a word, such as a split's, in the name of a file or else of its folder."""
    words = re.split("[^a-z]+", "/".join(path[-2:]).lower())
    return next((word for word in reversed(words) if word in known), None)
