"""Folders and zip archives as lists of files. Nothing is ever extracted to disk."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from ..decoding import Opener
from ..stored import EncodedImages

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
