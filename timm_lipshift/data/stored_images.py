"""Images that are listed but not yet read: in files, or in arrays."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from ..errors import InputError
from .decoding import Opener, decode, header_size
from .files import FileTree, RelativePath
from .pixels import Size, check_pixel_count
from .scaling import Scale

# Called with the row of each unreadable image. Without one, such an image is an error.
Skip = Callable[[int], None] | None
Block = tuple[np.ndarray, np.ndarray]

# Small enough to stay in the processor's cache while it is transposed.
_BLOCK_VALUES = 1 << 20


class StoredImages(ABC):
    """Every `rows` argument is ascending."""

    channels: int | None = None  # Where the source fixes one count for all its images.
    has_file_names = False

    @abstractmethod
    def __len__(self) -> int: ...

    def name(self, row: int) -> str:
        return str(row)

    @abstractmethod
    def origin(self, row: int) -> str:
        """Where a user finds the image."""

    @abstractmethod
    def read(self, rows: np.ndarray, skip: Skip, scale: Scale | None = None) -> Iterator[Block]:
        """Runs of rows with their NCHW pixels, which are uint8 or floats in [0, 1]."""

    @abstractmethod
    def sizes(self, rows: np.ndarray) -> list[Size]:
        """The sizes of those images whose headers can be read."""

    @abstractmethod
    def digests(self) -> Iterator[bytes]:
        """Hashes that cover every stored byte."""


class EncodedImages(StoredImages):
    @abstractmethod
    def _openers(self, rows: np.ndarray) -> Iterator[tuple[int, Opener]]: ...

    def read(self, rows: np.ndarray, skip: Skip, scale: Scale | None = None) -> Iterator[Block]:
        scale = scale or Scale()
        for row, open_file in self._openers(rows):
            try:
                pixels = decode(open_file, self.origin(row), scale)
            except InputError as error:
                if skip is None:
                    raise
                scale.note_skipped(error)
                skip(row)
            else:
                yield np.array([row]), pixels[None]

    def sizes(self, rows: np.ndarray) -> list[Size]:
        sizes = []
        for row, open_file in self._openers(rows):
            with suppress(InputError):  # Reading reports it.
                sizes.append(header_size(open_file, self.origin(row)))
        return sizes

    def digests(self) -> Iterator[bytes]:
        for _, open_file in self._openers(np.arange(len(self))):
            digest = hashlib.sha256()
            # Reading reports a file that fails here, whichever error its archive raises.
            with suppress(Exception), open_file() as file:
                digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            yield digest.digest()


class ImageFiles(EncodedImages):
    has_file_names = True

    def __init__(self, tree: FileTree, paths: Sequence[RelativePath]) -> None:
        self._tree, self.paths = tree, paths

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, row: int) -> str:
        return str(PurePosixPath(*self.paths[row]))

    def origin(self, row: int) -> str:
        return str(self._tree.locate(self.paths[row]))

    def _openers(self, rows: np.ndarray) -> Iterator[tuple[int, Opener]]:
        return ((row, partial(self._tree.open, self.paths[row])) for row in map(int, rows))


class ArrayImages(StoredImages):
    """An array of NCHW `shape`. `runs(n)` goes through it from the start, n images at a time."""

    def __init__(self, shape: Sequence[int], runs: Callable[[int], Iterator[np.ndarray]], where: str) -> None:
        self._count, self.channels, height, width = shape
        self._size, self._where = (height, width), where
        self._runs = partial(runs, max(1, _BLOCK_VALUES // (shape[1] * height * width)))
        check_pixel_count(self._size, self.origin(0))

    @classmethod
    def of(cls, images: np.ndarray, where: str) -> "ArrayImages":
        return cls(images.shape, lambda n: (images[i : i + n] for i in range(0, len(images), n)), where)

    def __len__(self) -> int:
        return self._count

    def origin(self, row: int) -> str:
        return f"image {row} of {self._where}"

    def read(self, rows: np.ndarray, skip: Skip, scale: Scale | None = None) -> Iterator[Block]:
        start, scale = 0, scale or Scale()
        for run in self._runs():
            first, last = np.searchsorted(rows, [start, start + len(run)])
            if last > first:
                pixels = run if last - first == len(run) else run[rows[first:last] - start]
                # Other integers say nothing of their range: int64 often holds 0 to 255.
                full = 1 if pixels.dtype.kind == "f" else 255 if pixels.dtype == np.uint8 else None
                yield rows[first:last], scale.values(pixels, full, self._where)
            start += len(run)

    def sizes(self, rows: np.ndarray) -> list[Size]:
        return [self._size] * len(rows)

    def digests(self) -> Iterator[bytes]:
        yield repr((self._count, self.channels, self._size)).encode()
        for run in self._runs():
            yield hashlib.sha256(run.dtype.str.encode() + run.tobytes()).digest()
