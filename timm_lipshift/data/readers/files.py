"""Folders and zip archives as lists of files, and images that are listed but not yet read.

Nothing is ever extracted to disk.
"""

import hashlib
import io
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from ...errors import InputError
from ..decoding import Opener, decode, header_size
from ..pixels import Scale, Size, check_pixel_count

RelativePath = tuple[str, ...]

_READABLE = ("png", "jpg", "jpeg", "jpe", "jfif", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm", "pbm")
_FROM_PHONES = ("avif", "heic", "heif")
# Counted as images, so that they are refused by name and not dropped in silence.
_UNREADABLE = ("dcm", "jp2", "jxl")
_IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in _READABLE + _FROM_PHONES + _UNREADABLE)
_JUNK = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_ZIP_UTF8_FLAG = 0x800
# Smaller members are read whole, which checks their CRC. Larger ones may be refused from their header.
_WHOLE_MEMBER_BYTES = 1 << 25

# Called with the row of each unreadable image. Without one, such an image is an error.
Skip = Callable[[int], None] | None
Block = tuple[np.ndarray, np.ndarray]

# Small enough to stay in the processor's cache while it is transposed.
_BLOCK_VALUES = 1 << 20


@dataclass
class FileTree:
    root: Path
    _list: Callable[[], list[RelativePath]]
    open: Callable[[RelativePath], IO[bytes]]
    holds: Callable[[RelativePath], bool]

    @cached_property
    def paths(self) -> list[RelativePath]:
        """Sorted, and listed only on demand: a table or a single image may lie in a vast folder."""
        return sorted(self._list())

    def locate(self, path: RelativePath) -> Path:
        return self.root.joinpath(*path)

    def read(self, path: RelativePath) -> bytes:
        with self.open(path) as file:
            return file.read()


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def name_from(root: Path, name: str) -> str:
    """A table may name an image outside its folder by an absolute path, which no certificate should hold."""
    return Path(os.path.relpath(name, root)).as_posix() if name.startswith("/") else name


def wrapping_depth(paths: list[RelativePath]) -> int:
    """How many folders hold all of these files."""
    return len(os.path.commonprefix([path[:-1] for path in paths]))


def list_folder(root: Path) -> FileTree:
    def holds(path: RelativePath) -> bool:
        try:
            return root.joinpath(*path).is_file()
        except OSError:  # Such as text that is too long to be a name.
            return False

    return FileTree(root, lambda: _walk(root), lambda path: root.joinpath(*path).open("rb"), holds)


def list_zip(root: Path) -> FileTree:
    archive = zipfile.ZipFile(root)  # Closes with the last reference to the tree.
    members = {_member_path(info): info for info in archive.infolist()}
    members = {path: info for path, info in members.items() if path[-1] and not any(map(_is_junk, path))}

    def open_member(path: RelativePath) -> IO[bytes]:
        info = members[path]
        return io.BytesIO(archive.read(info)) if info.file_size <= _WHOLE_MEMBER_BYTES else archive.open(info)

    return FileTree(root, lambda: list(members), open_member, members.__contains__)


def _member_path(info: zipfile.ZipInfo) -> RelativePath:
    name = info.filename
    if not info.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
            name = name.encode("cp437").decode()
    return tuple(name.replace("\\", "/").split("/"))


def _walk(root: Path) -> list[RelativePath]:
    paths: list[RelativePath] = []
    for folder, subfolders, names in os.walk(root, onerror=_reraise, followlinks=True):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if not _is_junk(name) and not _loops(here / name)]
        prefix = here.relative_to(root).parts
        paths += [(*prefix, name) for name in names if not _is_junk(name)]
    return paths


def _is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _JUNK


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.samefile(parent) for parent in folder.absolute().parents)


def _reraise(error: OSError) -> None:
    """By default `os.walk` skips a folder that it cannot read, which would drop a class."""
    raise error


# Images that are listed but not yet read: in files, or in arrays.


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
        return name_from(self._tree.root, str(PurePosixPath(*self.paths[row])))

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
