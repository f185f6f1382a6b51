"""A table's labelled images in one array, in memory or on disk, so that each split is a slice of it."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import torch
from tqdm import tqdm

from ..errors import InputError
from ..models.value_range import ValueRange
from ..utils.atomic import exclusive
from .copies import SURVEY, note
from .memory import host_budget
from .pixels import Scale, Size, resize, to_grey, to_uint8
from .readers.download import cache_folder
from .splits import Cut
from .stored import StoredImages
from .table import Table

# Raise this whenever the same files come to give other pixels, so that no older cache is served.
_PIXELS_VERSION = 3
_MANIFEST, _SURVEY, _ROWS = "manifest.json", "survey.npy", "rows.npy"


class Stack(NamedTuple):
    images: np.ndarray  # Those of the cut's train, validation and test rows that could be read.
    survey: np.ndarray  # A `SURVEY` for each row of the table.
    cut: Cut
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class Stacker:
    """Decodes each image once, and sorts them when their survey has decided the `cut`.

    `size_origin` names the image that `size` came from, if other sizes are an error and not resized.
    Without `channels` the stack has one channel, unless an image has colour or an array has three.
    """

    table: Table
    cut: Callable[[np.ndarray], Cut]
    size: Size
    size_origin: str | None
    channels: int | None
    skip_corrupt: bool
    value_range: ValueRange | None
    with_patterns: bool

    def stack(self) -> Stack:
        channels = self.channels or max(part.channels or 3 for part in labelled_parts(self.table))
        most_bytes = len(self._rows()) * channels * math.prod(self.size)
        if most_bytes <= host_budget():
            return self._fill(lambda shape: np.empty(shape, dtype=np.uint8))
        # A source keeps one copy for each shape and range.
        identity = ascii(
            (str(Path(self.table.source).expanduser().resolve()), self.size, self.channels, self.value_range)
        )
        slot = cache_folder() / "decoded" / hashlib.sha256(identity.encode()).hexdigest()[:16]
        entry = slot / self._digest()
        try:
            slot.parent.mkdir(parents=True, exist_ok=True)
            with exclusive(slot.with_suffix(".lock"), wait=True):  # A run's other processes share the copy.
                return self._open_cached(entry) or self._build_cached(entry)
        except OSError as error:
            raise InputError(
                f"The images of {self.table.source} need up to {most_bytes / 1e6:,.0f} MB, too much for "
                f"memory, and cannot be cached in {slot.parent} ({error}). Set LIPSHIFT_DATA to a folder "
                "with room, or set a smaller data.img_size."
            ) from error

    def _rows(self) -> np.ndarray:
        return self.table.rows(*self.table.labelled_splits)

    def _fill(self, allocate: Callable[[tuple[int, ...]], np.ndarray]) -> Stack:
        rows, survey, scale = self._rows(), np.zeros(len(self.table), SURVEY), Scale(self.value_range)
        channels = self.channels or max(part.channels or 1 for part in labelled_parts(self.table))
        stack, count = allocate((len(rows), channels, *self.size)), 0
        with tqdm(desc="Reading images", total=len(rows), delay=2, leave=False, disable=None) as progress:
            for found, block in self.table.images.read(
                rows, (lambda _: None) if self.skip_corrupt else None, scale
            ):
                note(survey, found, block, self.with_patterns)
                block = self._fit(block, stack.shape[1], int(found[0]))
                if block.shape[1] > stack.shape[1]:
                    grey, stack = stack, allocate((len(rows), 3, *self.size))
                    stack[:count] = grey[:count]
                    del grey
                stack[count : count + len(block)] = block
                count += len(block)
                progress.update(len(block))
        cut = self.cut(survey)
        _reorder(stack, np.searchsorted(np.flatnonzero(survey["is_read"]), _order(cut, survey)))
        return Stack(stack[:count], survey, cut, scale.warnings())

    def _fit(self, block: np.ndarray, channels: int, row: int) -> np.ndarray:
        if self.size_origin is not None and block.shape[2:] != self.size:
            raise InputError(
                f"Image sizes differ: {self.size_origin} is {self.size[0]}x{self.size[1]} (height x width) "
                f"but {self.table.images.origin(row)} is {block.shape[2]}x{block.shape[3]}. Set "
                "data.img_size to resize all images."
            )
        block = resize(to_uint8(block), self.size)
        if block.shape[1] <= channels:
            return block
        if self.channels == 1:
            return to_grey(block)
        return block[:, :1] if (block == block[:, :1]).all() else block

    def _digest(self) -> str:
        """A hash of all that the pixels depend on. It reads the files: their times can lie."""
        settings = (
            self.size,
            self.size_origin is None,
            self.channels,
            self.skip_corrupt,
            self.value_range,
            self.with_patterns,
        )
        libraries = (PIL.__version__, torch.__version__, find_spec("pillow_heif") is None)
        digest = hashlib.sha256(repr((_PIXELS_VERSION, libraries, settings, len(self.table))).encode())
        digest.update(self._rows().tobytes())
        for images in labelled_parts(self.table):
            for part in images.digests():
                digest.update(part)
        return digest.hexdigest()

    def _open_cached(self, entry: Path) -> Stack | None:
        try:
            manifest = json.loads((entry / _MANIFEST).read_text())
            shape, notes, survey = tuple(manifest["shape"]), manifest["warnings"], np.load(entry / _SURVEY)
            images, rows = _mapped(entry, shape), np.load(entry / _ROWS)
        except (FileNotFoundError, EOFError, ValueError, KeyError):  # Never built, or damaged since.
            return None
        cut = self.cut(survey)
        return Stack(images, survey, cut, notes) if np.array_equal(rows, _order(cut, survey)) else None

    def _build_cached(self, entry: Path) -> Stack:
        shutil.rmtree(entry.parent, ignore_errors=True)
        entry.mkdir(parents=True)
        try:
            images, survey, cut, notes = self._fill(lambda shape: _allocate(entry, shape))
            assert isinstance(images, np.memmap)
            images.flush()
            shape = images.shape
            del images
            for file in set(entry.iterdir()) - {_pixel_file(entry, shape)}:
                file.unlink()  # The grey stack that a colour image outgrew.
            if self._digest() != entry.name:
                raise InputError(f"The files of {self.table.source} changed while they were read. Try again.")
            np.save(entry / _SURVEY, survey)
            np.save(entry / _ROWS, _order(cut, survey))
            # Written last: a build that is killed leaves no manifest, or one that does not parse.
            (entry / _MANIFEST).write_text(json.dumps({"shape": shape, "warnings": notes}))
            return Stack(_mapped(entry, shape), survey, cut, notes)
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise


def labelled_parts(table: Table) -> list[StoredImages]:
    return [table.images.parts[name] for name in table.labelled_splits]


def _order(cut: Cut, survey: np.ndarray) -> np.ndarray:
    rows = np.concatenate(cut.parts)
    return rows[survey["is_read"][rows]]


def _reorder(stack: np.ndarray, order: np.ndarray) -> None:
    """`stack[order]` in place, one cycle at a time, since there may be no room for a copy."""
    pixels, sources = np.asarray(stack), order.tolist()
    for start in range(len(sources)):
        if sources[start] != start:
            first, place = pixels[start].copy(), start
            while (source := sources[place]) != start:
                pixels[place], sources[place], place = pixels[source], place, source
            pixels[place], sources[place] = first, place


def _allocate(entry: Path, shape: tuple[int, ...]) -> np.ndarray:
    size, free = math.prod(shape), shutil.disk_usage(entry).free
    if size > free:
        raise OSError(f"only {free / 1e6:,.0f} MB are free")
    with _pixel_file(entry, shape).open("w+b") as file:
        if hasattr(os, "posix_fallocate"):  # A disk that fills up under a sparse map kills the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, np.uint8, "r+", shape=shape)


def _mapped(entry: Path, shape: tuple[int, ...]) -> np.ndarray:
    # A private writable map would count against the memory that the system is willing to promise.
    return np.memmap(_pixel_file(entry, shape), np.uint8, "r", shape=shape)


def _pixel_file(entry: Path, shape: tuple[int, ...]) -> Path:
    return entry / f"pixels-{shape[1]}.u8"
