"""The masks that segmentation sets keep beside their photos, and that must not be trained on as photos."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..pixels import to_uint8
from .files import FileTree, ImageFiles, RelativePath
from .image_folder import IMAGES_FOLDER

_MASK = r"(masks?|seg|segmentations?|gt|ground[-_ ]?truths?|trimaps?)"
_MASK_FOLDER = re.compile(rf"(.*[-_ ])?{_MASK}", re.I)
_MASK_NAME = re.compile(rf"(?P<before>.+)[-_ .]{_MASK}([-_ ]?\d+)?|{_MASK}[-_ ](?P<after>.+)", re.I)
_SAMPLED = 16
# The share of a mask's pixels that have one of its few commonest values. The rest are soft edges.
_FLAT_SHARE, _FLAT_VALUES = 0.9, 4


def find_masks(tree: FileTree, images: Sequence[RelativePath]) -> set[RelativePath]:
    """`x_mask.png` beside `x.png`, a flat `x.png` beside `x.jpg`, and the files in a folder of masks.

    A folder called `mask` may be a class. So it must lie beside `images`, or hold nothing but flat images.
    """
    stems, folders = {_stem(path) for path in images}, defaultdict(list)
    for path in images:
        folders[path[:-1]].append(path)
    with_photos = {
        one[:at] for one in folders for at, name in enumerate(one) if IMAGES_FOLDER.fullmatch(name)
    }
    masks: set[RelativePath] = set()
    for folder, members in folders.items():
        if places := [at for at, name in enumerate(folder) if _MASK_FOLDER.fullmatch(name)]:
            sample = _sample(members)
            is_beside = folder[: places[0]] in with_photos and re.fullmatch(_MASK, folder[places[0]], re.I)
            if is_beside or len(_flat(tree, sample)) == len(sample):
                masks.update(members)
    for path in images:
        match = _MASK_NAME.fullmatch(_stem(path)[-1])
        if match and (*path[:-1], match["before"] or match["after"]) in stems:
            masks.add(path)
    jpegs = {_stem(path) for path in images if _is_jpeg(path)}
    # A twin may also be another photo. If a sample is all of one kind, the others are not decoded.
    twins = [path for path in images if not _is_jpeg(path) and _stem(path) in jpegs]
    flat = _flat(tree, sample := _sample(twins))
    return masks | (set(twins) if len(flat) == len(sample) else flat and _flat(tree, twins))


def _sample(paths: list[RelativePath]) -> list[RelativePath]:
    return paths[:: len(paths) // _SAMPLED + 1]


def _flat(tree: FileTree, paths: list[RelativePath]) -> set[RelativePath]:
    blocks = ImageFiles(tree, paths).read(np.arange(len(paths)), skip=lambda _: None)
    return {paths[rows[0]] for rows, pixels in blocks if _is_flat(to_uint8(pixels))}


def _is_flat(pixels: np.ndarray) -> bool:
    counts = np.sort(np.bincount(pixels[0].sum(0, dtype=np.int64).ravel()))
    has_background = pixels.min() <= _FLAT_VALUES or pixels.min() == 255
    return bool(has_background and counts[-_FLAT_VALUES:].sum() >= _FLAT_SHARE * counts.sum())


def _stem(path: RelativePath) -> RelativePath:
    return (*path[:-1], path[-1].rpartition(".")[0])


def _is_jpeg(path: RelativePath) -> bool:
    return path[-1].lower().endswith((".jpg", ".jpeg"))
