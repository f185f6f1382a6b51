"""Folders and zip archives as lists of files. Nothing is ever extracted to disk."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

RelativePath = tuple[str, ...]


@dataclass(frozen=True)
class FileTree:
    root: Path
    paths: list[RelativePath]
    read: Callable[[RelativePath], bytes]

    def locate(self, path: RelativePath) -> Path:
        return self.root.joinpath(*path)


def list_folder(root: Path) -> FileTree:
    paths: list[RelativePath] = []
    for folder, subfolders, names in os.walk(root, onerror=_reraise, followlinks=True):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if not _is_junk(name) and not _loops(here / name)]
        prefix = here.relative_to(root).parts
        paths += [(*prefix, name) for name in names if not _is_junk(name)]
    return FileTree(root, sorted(paths), lambda path: root.joinpath(*path).read_bytes())


def list_zip(root: Path, archive: zipfile.ZipFile) -> FileTree:
    paths = [tuple(info.filename.split("/")) for info in archive.infolist() if not info.is_dir()]
    paths = [path for path in paths if not any(map(_is_junk, path))]
    return FileTree(root, sorted(paths), lambda path: archive.read("/".join(path)))


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.samefile(parent) for parent in folder.absolute().parents)


def _reraise(error: OSError) -> None:
    """By default `os.walk` skips a folder that it cannot read, which would drop a class."""
    raise error
