"""Labels and class names as files store them, and which names mean the same class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from ..errors import InputError

# "unknown", "none" and "other" are missing on purpose: people train on those.
_NO_LABEL = re.compile("(no|not|un|without) ?(labell?(ed|s)?|annotat(ed|ions?)|tagged)|unsorted")
# Beyond this, unnamed labels are identifiers rather than positions.
_MOST_UNNAMED_CLASSES = 100_000
# In fewer labels, hardly any may repeat although they are classes.
_FEWEST_IDENTIFIERS = 20


def composed(name: str) -> str:
    """One spelling for accented names, which macOS and Linux store differently."""
    with suppress(UnicodeError):  # Under an ASCII locale, file names arrive as undecoded bytes.
        name = name.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", name)


def wording(name: str) -> str:
    """What `GOOD`, `good.` and `good` have in common. Single letters keep their case, as in handwriting."""
    plain = re.sub("[\u200b\ufeff\xad]", "", unicodedata.normalize("NFKC", composed(name)))
    words = re.sub(r"[\s_]+", " ", plain).rstrip(".,; ").lstrip()
    return words.casefold() if len(words) > 1 else words or name


def loose_name(name: str) -> str:
    """The `wording`, without the zeros that folders put before class numbers so that they sort."""
    words = wording(name)
    return words.lstrip("0") or "0" if re.fullmatch("[0-9]+", words) else words


def means_no_label(name: str) -> bool:
    return not name or bool(_NO_LABEL.fullmatch(wording(name).replace("-", " ")))


def match_names(names: Iterable[str], known: Sequence[str]) -> dict[str, int]:
    """The place in `known` of each name that is there, or that only one there resembles."""
    exact, alike = {composed(name): place for place, name in enumerate(known)}, defaultdict(list)
    for place, name in enumerate(known):
        alike[loose_name(name)].append(place)
    return {
        name: exact[composed(name)] if composed(name) in exact else places[0]
        for name in names
        if len(places := alike[loose_name(name)]) == 1 or composed(name) in exact
    }


def may_number(numbers: Sequence[str], names: Sequence[str]) -> bool:
    """Whether `numbers` are just 0 to K-1, and can stand for the K `names` in their order."""
    own = {str(number): number for number in range(len(names))}
    # Folders named 1 to 10 are not the classes 0 to 9 in sorted order.
    return list(numbers) == list(own) and all(own.get(name, at) == at for at, name in enumerate(names))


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
    """One label an image, also from a column or from one-hot rows."""
    if labels.shape in ((count,), (count, 1)):
        return labels.reshape(count)
    if labels.ndim != 2 or len(labels) != count or labels.dtype.kind not in "biuf":
        raise InputError(
            f"{origin} has {count} images but labels of shape {labels.shape}. Save one label per image."
        )
    if len(wrong := np.flatnonzero(((labels == 1).sum(1) != 1) | ((labels != 0).sum(1) != 1))):
        raise InputError(
            f"{origin} has rows of labels, but row {wrong[0]} is not one-hot. Give each image one class."
        )
    return labels.argmax(1)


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
