"""Images that are listed but not yet read, wherever a source keeps them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ..errors import InputError
from .decoding import Opener, decode, header_size
from .pixels import Scale, Size, check_pixel_count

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


class JoinedImages(StoredImages):
    """The images of several splits, one after another. Row numbers in names start again in each."""

    def __init__(self, parts: Mapping[str, StoredImages]) -> None:
        self.parts, self._parts = parts, list(parts.values())
        self._starts = np.cumsum([0, *map(len, self._parts)])
        self.has_file_names = all(part.has_file_names for part in self._parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def name(self, row: int) -> str:
        part, own = self._find(row)
        return part.name(own)

    def origin(self, row: int) -> str:
        part, own = self._find(row)
        return part.origin(own)

    def read(self, rows: np.ndarray, skip: Skip, scale: Scale | None = None) -> Iterator[Block]:
        for part, start, own in self._share_out(rows):
            skip_own = skip and partial(lambda report, first, row: report(first + row), skip, start)
            yield from ((start + found, pixels) for found, pixels in part.read(own, skip_own, scale))

    def sizes(self, rows: np.ndarray) -> list[Size]:
        return [size for part, _, own in self._share_out(rows) for size in part.sizes(own)]

    def digests(self) -> Iterator[bytes]:
        return (digest for part in self._parts for digest in part.digests())

    def _find(self, row: int) -> tuple[StoredImages, int]:
        index = int(self._starts.searchsorted(row, side="right")) - 1
        return self._parts[index], int(row - self._starts[index])

    def _share_out(self, rows: np.ndarray) -> Iterator[tuple[StoredImages, int, np.ndarray]]:
        shares = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        for part, start, own in zip(self._parts, self._starts.tolist(), shares, strict=False):
            if len(own):
                yield part, start, own - start
