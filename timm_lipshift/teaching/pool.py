"""Stream unlabelled images at several sizes at once, and find room for them."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.generated import GeneratedSet
from ..data.loading import choose_size
from ..data.memory import host_budget
from ..data.pixels import MAX_SIDE, Scale, Size, resize, to_grey, to_uint8
from ..data.readers.download import cache_folder
from ..data.stored import ArrayImages, StoredImages
from ..errors import InputError


class Chunk(NamedTuple):
    """Readable images: their places among those asked for, and their uint8 NCHW pixels at each size."""

    places: np.ndarray
    pixels: tuple[Tensor, ...]


def pool_of(generated: GeneratedSet, where: str) -> list[StoredImages]:
    def runs(count: int) -> Iterator[np.ndarray]:
        for start in range(0, len(generated), count):
            yield generated.take(range(start, min(start + count, len(generated))))[0].numpy()

    return [ArrayImages((len(generated), *generated.take([])[0].shape[1:]), runs, where)]


def shared_size(groups: Sequence[Sequence[StoredImages]], largest: Size) -> Size:
    """The most detail, up to `largest`, that all groups have. Blurrier images would look foreign."""
    sizes = [largest, *(choose_size(group, MAX_SIDE) or largest for group in groups)]
    return min(size[0] for size in sizes), min(size[1] for size in sizes)


def read_chunks(
    parts: Sequence[tuple[StoredImages, np.ndarray]],
    sizes: Sequence[Size],
    channels: int,
    scale: Scale,
    count: int,
) -> Iterator[Chunk]:
    """Decode the given rows once, in chunks of `count` or a few more. Unreadable files are left out."""
    waiting: list[tuple[np.ndarray, ...]] = []
    held = start = 0

    def joined() -> Chunk:
        places, *pixels = map(np.concatenate, zip(*waiting, strict=True))
        return Chunk(places, tuple(map(torch.from_numpy, pixels)))

    for images, rows in parts:
        for found, block in images.read(rows, lambda _: None, scale):
            copies = (_in_channels(resize(to_uint8(block), size), channels) for size in sizes)
            waiting.append((start + np.searchsorted(rows, found), *copies))
            held += len(found)
            if held >= count:
                yield joined()
                waiting, held = [], 0
        start += len(rows)
    if waiting:
        yield joined()


def allocate(shape: tuple[int, ...]) -> np.ndarray:
    """Room for uint8 images: in memory, or in a file that the system removes however the process ends."""
    size = int(np.prod(shape))
    if size <= host_budget():
        return np.empty(shape, np.uint8)
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            if hasattr(os, "posix_fallocate"):  # A disk that fills up under a sparse map kills the process.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, np.uint8, "r+", shape=shape)
    except OSError as error:
        raise InputError(
            f"The extra images need {size / 1e6:,.0f} MB, too much for memory, and {cache_folder()} cannot "
            f"hold them ({error}). Set LIPSHIFT_DATA to a folder with room, or set a smaller data.img_size."
        ) from error


def _in_channels(block: np.ndarray, channels: int) -> np.ndarray:
    if block.shape[1] == channels:
        return block
    return to_grey(block) if channels == 1 else block.repeat(channels, axis=1)
