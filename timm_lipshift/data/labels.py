"""Labels and class names as files store them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress

import numpy as np

from ..errors import InputError

# Beyond this, unnamed labels are identifiers rather than positions.
_MOST_UNNAMED_CLASSES = 100_000
# In fewer labels, hardly any may repeat although they are classes.
_FEWEST_IDENTIFIERS = 20


def composed(name: str) -> str:
    """One spelling for accented names, which macOS and Linux store differently."""
    with suppress(UnicodeError):  # Under an ASCII locale, file names arrive as undecoded bytes.
        name = name.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", name)


def plain_number(name: str) -> str:
    """Folders pad class numbers with zeros so that they sort, and tables do not."""
    return name.lstrip("0") or "0" if re.fullmatch("[0-9]+", name) else name


def look_like_identifiers(labels: Collection[Hashable]) -> bool:
    """Whether most images are alone with their label."""
    alone = sum(count == 1 for count in Counter(labels).values())
    return len(labels) >= _FEWEST_IDENTIFIERS and 2 * alone > len(labels)


def index_names(names: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and sorted classes, from each image's class name."""
    spelling = {name: composed(name) for name in set(names)}
    classes = tuple(sorted(set(spelling.values())))
    position = {name: index for index, name in enumerate(classes)}
    return np.array([position[spelling[name]] for name in names], dtype=np.int64), classes


def as_vector(labels: np.ndarray, count: int, origin: str) -> np.ndarray:
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{origin} has {count} images but labels of shape {labels.shape}. "
            "Save one class number per image, not one-hot rows or several labels."
        )
    return labels.reshape(count)


def is_numbered(labels: np.ndarray, classes: Sequence[str] | None) -> bool:
    return classes is None and labels.dtype.kind not in "US"


def read_labels(
    labels: np.ndarray, classes: Sequence[str] | None, origin: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Check class numbers against `classes`. Without names, each number is its own name."""
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    if labels.dtype.kind == "U" and classes is None:
        return index_names(labels.tolist())
    if labels.dtype.kind not in "biuf" or (labels != np.floor(labels)).any():
        raise InputError(f"{origin} has labels that are not whole numbers. Number the classes from 0.")
    limit = _MOST_UNNAMED_CLASSES if classes is None else len(classes)
    if labels.min() < 0 or labels.max() >= limit:
        raise InputError(
            f"{origin} has labels from {labels.min()} to {labels.max()}, outside 0..{limit - 1}. "
            "Number the classes from 0, in the order of their names."
        )
    if classes is None:
        classes = [str(number) for number in range(int(labels.max()) + 1)]
    name, times = Counter(classes).most_common(1)[0]
    if times > 1:
        raise InputError(f"{origin} names {times} classes {name!r}. Give each class its own name.")
    return labels.astype(np.int64), tuple(classes)
