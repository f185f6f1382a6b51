"""From the splits that a source has to the three that a run needs."""

from dataclasses import dataclass

import numpy as np
import torch

from ..errors import InputError
from .image_set import ImageSet
from .pixels import size_error
from .randomness import Purpose, generator

VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = ("train", *VALIDATION_NAMES, "test")
HELD_OUT_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class Splits:
    """Disjoint sets with the same classes and image shape. `test_name` says where `test` came from."""

    train: ImageSet
    validation: ImageSet
    test: ImageSet
    test_name: str


def make_splits(found: dict[str, ImageSet], source: str, validation_fraction: float, seed: int) -> Splits:
    if "train" not in found:
        raise InputError(
            f"{source} has no labelled train split. Add one, or pass the path of a single split."
        )
    validation_names = [name for name in VALIDATION_NAMES if name in found]
    if len(validation_names) > 1:
        raise InputError(f"{source} has the splits {' and '.join(validation_names)}. Keep one of them.")
    if len(found["train"].labels.unique()) < 2:
        raise InputError(f"{source} has training images of fewer than 2 classes. Add another class.")

    found = _match_shapes(found, source)
    found = {name: _relabel(part, found["train"].classes, name, source) for name, part in found.items()}
    train = found["train"]
    if validation_names and "test" in found:
        return Splits(train, found[validation_names[0]], found["test"], "test")

    test_name = next((name for name in found if name != "train"), "held-out")
    if test_name in found:
        test = found[test_name]
    else:
        train, test = _cut(train, HELD_OUT_FRACTION, generator(seed, Purpose.HELD_OUT))
        if not len(test):
            raise InputError(f"{source} has one image per class, so none can be held out. Add more images.")
    train, validation = _cut(train, validation_fraction, generator(seed, Purpose.VALIDATION))
    return Splits(train, validation, test, test_name)


def _cut(whole: ImageSet, fraction: float, rng: np.random.Generator) -> tuple[ImageSet, ImageSet]:
    """The rest, and `fraction` of each class: at least one image, but never a class's last."""
    if fraction == 0:
        return whole, whole.subset([])
    labels = whole.labels.numpy()
    # NumPy keeps raw bits stable across versions but not shuffles, and certificates refer to this split.
    order = np.lexsort((rng.bit_generator.random_raw(len(labels)), labels))
    chosen = np.zeros(len(labels), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        chosen[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return whole.subset(~chosen), whole.subset(chosen)


def _match_shapes(found: dict[str, ImageSet], source: str) -> dict[str, ImageSet]:
    size = found["train"].images.shape[2:]
    for name, part in found.items():
        if part.images.shape[2:] != size:
            raise size_error(f"the train split of {source}", size, f"its {name} split", part.images.shape[2:])
    channels = max(part.images.shape[1] for part in found.values())
    return {
        name: ImageSet(part.images.expand(-1, channels, -1, -1).contiguous(), part.labels, part.classes)
        for name, part in found.items()
    }


def _relabel(part: ImageSet, classes: tuple[str, ...], split: str, source: str) -> ImageSet:
    """Match by name, so that a class missing from one split shifts no label."""
    position = {name: index for index, name in enumerate(classes)}
    for label in part.labels.unique().tolist():
        if part.classes[label] not in position:
            raise InputError(
                f"The {split} split of {source} has the class {part.classes[label]!r}, which the train "
                "split lacks. Rename it, remove it, or add training images for it."
            )
    lookup = torch.tensor([position.get(name, -1) for name in part.classes])
    return ImageSet(part.images, lookup[part.labels], classes)
