"""All images of a run in one array, ordered so that each split is a slice of it and not a copy."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import PIL
import torch
from tqdm import tqdm

from ..models.value_range import ValueRange
from .pixels import Size, resize, to_grey, to_uint8
from .scaling import Scale
from .sizing import size_error
from .splits import Selection
from .stored_images import StoredImages

Allocate = Callable[[tuple[int, ...]], np.ndarray]

# Raise this whenever the same files come to give other pixels, so that no older cache is served.
_PIXELS_VERSION = 2
_COPY_BYTES = 1 << 24


class Stack(NamedTuple):
    images: np.ndarray
    skipped: list[int]  # The positions that unreadable images would have had.
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Stacker:
    """Reads `selections` one after another into uint8 NCHW.

    `size_origin` names the image that `size` came from, if other sizes are an error and not resized.
    Without `channels` the stack has one channel, unless an image has colour or an array has three.
    """

    selections: Sequence[Selection]
    size: Size
    size_origin: str | None
    channels: int | None
    skip_corrupt: bool
    value_range: ValueRange | None = None

    def __len__(self) -> int:
        return sum(len(selection.rows) for selection in self.selections)

    def most_bytes(self) -> int:
        channels = self.channels or max(selection.images.channels or 3 for selection in self.selections)
        return len(self) * channels * self.size[0] * self.size[1]

    def fingerprint(self) -> str:
        """A hash of all that the stack depends on. It reads the files: their times can lie."""
        settings = (self.size, self.size_origin is None, self.channels, self.skip_corrupt, self.value_range)
        libraries = (PIL.__version__, torch.__version__, find_spec("pillow_heif") is None)
        digest = hashlib.sha256(repr((_PIXELS_VERSION, libraries, settings)).encode())
        for images, positions in self._positions().items():
            digest.update(positions.tobytes())
            for part in images.digests():
                digest.update(part)
        return digest.hexdigest()

    def fill(self, allocate: Allocate) -> Stack:
        channels = self.channels or max(selection.images.channels or 1 for selection in self.selections)
        stack = allocate((len(self), channels, *self.size))
        written, scale = np.zeros(len(self), dtype=bool), Scale(self.value_range)
        with tqdm(desc="Reading images", total=len(self), delay=2, leave=False, disable=None) as progress:
            for images, positions in self._positions().items():
                skip = (lambda _: None) if self.skip_corrupt else None
                for rows, block in images.read(np.arange(len(images)), skip, scale):
                    block = self._fit(block, stack.shape[1], partial(images.origin, int(rows[0])))
                    if block.shape[1] > stack.shape[1]:
                        grey, stack = stack, allocate((len(self), 3, *self.size))
                        _copy(grey, np.flatnonzero(written), stack, np.flatnonzero(written))
                        del grey
                    stack[positions[rows]], written[positions[rows]] = block, True
                    progress.update(len(rows))
        kept = np.flatnonzero(written)
        if len(kept) < len(self):
            _copy(stack, kept, stack, np.arange(len(kept)))
        return Stack(stack[: len(kept)], np.flatnonzero(~written).tolist(), scale.warnings())

    def _fit(self, block: np.ndarray, channels: int, origin: Callable[[], str]) -> np.ndarray:
        if self.size_origin is not None and block.shape[2:] != self.size:
            raise size_error(self.size_origin, self.size, origin(), block.shape[2:])
        block = resize(to_uint8(block), self.size)
        if block.shape[1] <= channels:
            return block
        if self.channels == 1:
            return to_grey(block)
        return block[:, :1] if (block == block[:, :1]).all() else block

    def _positions(self) -> dict[StoredImages, np.ndarray]:
        """Where each row goes, so that a source that feeds several splits is still read once, in order."""
        positions: dict[StoredImages, np.ndarray] = {}
        start = 0
        for selection in self.selections:
            places = positions.setdefault(selection.images, np.zeros(len(selection.images), dtype=np.int64))
            places[selection.rows] = start + np.arange(len(selection.rows))
            start += len(selection.rows)
        return positions


def _copy(source: np.ndarray, rows: np.ndarray, target: np.ndarray, places: np.ndarray) -> None:
    """In pieces, as both arrays may be larger than memory."""
    step = max(1, _COPY_BYTES // target[0].size)
    for start in range(0, len(rows), step):
        target[places[start : start + step]] = source[rows[start : start + step]]
