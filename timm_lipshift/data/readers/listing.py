"""What a source holds before any pixel is read: the images, labels and classes of each split."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from .files import StoredImages

VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *VALIDATION_NAMES, "test")
# The name of the only listing of a source without splits.
UNSPLIT = "all"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys((*VALIDATION_NAMES, "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

FOLDERS = "folders"
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")

_TABLE_AND_COLUMN = re.compile(
    rf"(.+?\.(?:{'|'.join(s[1:] for s in TABLE_SUFFIXES)}|parquet))(?::(.+))?", re.I
)

# Beyond this, unnamed labels are identifiers rather than positions.
_MOST_UNNAMED_CLASSES = 100_000
# In fewer labels, hardly any may repeat although they are classes.
_FEWEST_IDENTIFIERS = 20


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


def examples(names: Sequence[str], most: int = 5, between: str = ", ") -> str:
    more = len(names) - most
    return between.join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


# The user's word on where labels come from, for sources that can be read in several ways.


@dataclass(frozen=True)
class LabelChoice:
    """All fields are empty where the choice is left to the readers."""

    folders: bool = False
    table: str = ""
    column: str = ""

    @classmethod
    def parse(cls, text: str | None) -> "LabelChoice":
        if text is None:
            return cls()
        if not text.strip():
            raise InputError(f"--labels is empty. Give {FOLDERS}, a table, a column, or TABLE:COLUMN.")
        if match := _TABLE_AND_COLUMN.fullmatch(text):
            return cls(table=match[1], column=match[2] or "")
        return cls(folders=True) if text == FOLDERS else cls(column=text)

    def __bool__(self) -> bool:
        return bool(self.folders or self.table or self.column)

    def refuse(self, source: object, *, column_applies: bool = False) -> None:
        """For a source that has no such choice: an option must not be ignored in silence."""
        if self.folders or self.table or (self.column and not column_applies):
            remedy = "can only name one of its columns" if column_applies else "does not apply to it"
            raise InputError(f"{source} is not a folder or .zip of image files, so --labels {remedy}.")


def anchored(text: str | None, source: str | Path) -> str | None:
    """The same choice, in words that hold in any working directory."""
    choice = LabelChoice.parse(text)
    table = Path(choice.table).expanduser()
    if not table.is_file() or (Path(source).expanduser() / table).is_file():
        return text
    return str(table.absolute()) + (f":{choice.column}" if choice.column else "")


# Labels and class names as files store them.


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


# Matching a source's classes with those of a model, or of its train split.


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
