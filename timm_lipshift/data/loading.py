"""A source's images as the three splits of a run."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from ..models.value_range import as_value_range
from . import survey
from .disk_cache import cached_stack
from .image_set import ImageSet
from .listing import describe_labels, describe_other_readings
from .memory import host_budget
from .pixels import Size, check_pixel_count
from .randomness import check_seed
from .sizing import choose_size, first_size
from .sources import list_source
from .splits import DEFAULT_SEED, Plan, Selection, Splits, plan_splits
from .stacking import Stack, Stacker


def load_splits(
    source: str | Path,
    *,
    validation_fraction: float = 0.02,
    seed: int = DEFAULT_SEED,
    img_size: tuple[int, int] | None = None,
    skip_corrupt: bool = False,
    channels: int | None = None,
    max_side: int | None = None,
    labels: str | None = None,
    value_range: Sequence[float] | None = None,
) -> Splits:
    """Read a named or local data set into memory, or onto disk if it is too large.

    Images are resized to `img_size` (height, width), else to a size chosen from the files within
    `max_side`; with neither, mixed sizes are an error. They are rounded to uint8 before and after, and
    converted to `channels`. Without that, arrays keep theirs, and files get three unless all are grey.

    A split that the source lacks is a stratified cut from its training set, fixed by `seed`. A test split
    without labels is ignored. `labels` is `folders`, a table, a column or `TABLE:COLUMN`. `value_range` gives
    the measured values that become black and white.

    A set on disk is mapped read-only: clone its `images` before writing to them.
    """
    check_seed(seed)
    if not 0 <= validation_fraction < 1:
        raise InputError(f"validation_fraction must be at least 0 and below 1, not {validation_fraction}.")
    _check_shape(img_size, channels, max_side)
    stated = as_value_range(value_range)
    found = list_source(source, allow_missing=skip_corrupt, labels=labels)
    plan = plan_splits(found, str(source), validation_fraction, seed)

    size: Size | None = None if img_size is None else (img_size[0], img_size[1])
    size_origin = None
    if size is None and max_side is not None:
        size = choose_size(list(dict.fromkeys(part.images for part in plan.selections)), max_side)
    if size is None:
        size, size_origin = first_size(plan.selections[0].images, skip_corrupt, str(source), stated)
    stacker = Stacker(plan.selections, size, size_origin, channels, skip_corrupt, stated)
    if stacker.most_bytes() > host_budget():
        stack = cached_stack(stacker, source)
    else:
        stack = stacker.fill(lambda shape: np.empty(shape, dtype=np.uint8))

    notes = list(dict.fromkeys(note for listing in found.values() for note in listing.warnings))
    unused = [name for name, listing in found.items() if listing.labels is None]
    notes += [f"The {name} images of {source} have no labels, so they are not used." for name in unused]
    splits = _slice(stack, plan, notes, str(source))
    return replace(splits, labels_from=describe_labels(found), other_readings=describe_other_readings(found))


def _check_shape(img_size: Size | None, channels: int | None, max_side: int | None) -> None:
    if img_size is not None:
        if not isinstance(img_size, tuple | list) or len(img_size) != 2 or min(img_size) < 1:
            raise InputError(f"img_size must be a positive height and width, not {img_size}.")
        check_pixel_count(img_size, "img_size")
    if channels not in (None, 1, 3):
        raise InputError(f"channels must be 1 or 3, not {channels}.")
    if max_side is not None and max_side < 1:
        raise InputError(f"max_side must be at least 1, not {max_side}.")


def _slice(stack: Stack, plan: Plan, notes: list[str], source: str) -> Splits:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        images = torch.from_numpy(stack.images)
    ends = np.cumsum([len(selection.rows) for selection in plan.selections])
    is_kept = np.ones(ends[-1], dtype=bool)
    is_kept[stack.skipped] = False

    kept: dict[str, Selection] = {}
    names: list[str] = []
    titles = ("train", "validation", "test")
    for title, selection, mask in zip(titles, plan.selections, np.split(is_kept, ends[:-1]), strict=True):
        kept[title] = selection.where(mask)
        names += map(selection.images.name, selection.rows[~mask].tolist())
    if len(np.unique(kept["train"].labels)) < 2 or not len(kept["test"].rows):
        raise InputError(
            f"{source} has too few readable images: training needs 2 classes and a test image. "
            f"These cannot be read: {survey.examples(names)}. {' '.join(stack.warnings)}".rstrip()
        )
    slices = images.split([len(selection.rows) for selection in kept.values()])
    parts = {
        title: ImageSet(pixels, torch.from_numpy(selection.labels), plan.classes)
        for (title, selection), pixels in zip(kept.items(), slices, strict=True)
    }
    notes += [*survey.describe_skipped(names), *stack.warnings]
    notes += survey.describe_duplicates(
        parts, lambda title, i: kept[title].images.origin(kept[title].rows[i])
    )
    notes += survey.describe_classes(parts["train"])
    return Splits(
        parts["train"], parts["validation"], parts["test"], plan.test_name, tuple(notes), tuple(names)
    )
