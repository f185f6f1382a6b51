"""MNIST's idx files, plain or gzipped. Fashion-MNIST, KMNIST and EMNIST have the same.

EMNIST stores each image column by column, and names its classes in a mapping file.
"""

import gzip
import io
import math
import re
import string
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np

from ...errors import InputError
from ..stored import ArrayImages
from ..table import UNSPLIT, Found, Rows
from .files import FileTree, RelativePath, is_image
from .words import split_in_name

_NAME = re.compile(r"(.*)(images[-._]idx3|labels[-._]idx1)[-._]ubyte(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def read_folder(tree: FileTree, as_written: bool) -> Found:
    """Nothing if the tree has no idx files, or they only lie beside image files."""
    paths = [path for path in tree.paths if is_idx(path[-1])]
    if not paths or any(len(path) > 1 and is_image(path[-1]) for path in tree.paths):
        return {}
    prefixes = sorted({_prefix(path) for path in paths})
    found: Found = {}
    for prefix in prefixes:
        split = split_in_name(prefix.replace("t10k", "test")) or UNSPLIT
        if split in found or (split == UNSPLIT and len(prefixes) > 1):
            raise _several_sets(tree, paths[0], paths[-1])
        found[split] = _read(tree, [path for path in paths if _prefix(path) == prefix], as_written)
    return found


def read_file(tree: FileTree, name: str, as_written: bool) -> Rows:
    """The images or the labels at the top of the tree, with the other of the two."""
    beside = [(path.name,) for path in sorted(tree.root.iterdir()) if is_idx(path.name) and path.is_file()]
    return _read(tree, [(name,), *(path for path in beside if _prefix(path) == _prefix((name,)))], as_written)


def _read(tree: FileTree, paths: list[RelativePath], as_written: bool) -> Rows:
    images_path, labels_path = (_one_of(tree, paths, kind) for kind in ("images", "labels"))
    if images_path is None:
        raise InputError(f"{tree.locate(paths[0])} has no file of images beside it. Get a complete copy.")
    origin = str(tree.locate(images_path))
    with _open(tree, images_path, 3) as (file, shape):
        if not math.prod(shape) or -file.tell() + file.seek(0, io.SEEK_END) != math.prod(shape):
            raise ValueError(f"it does not hold the {'x'.join(map(str, shape))} values that it announces")
    is_emnist = _prefix(images_path).startswith("emnist") and not as_written
    size = shape[:0:-1] if is_emnist else shape[1:]
    images = ArrayImages((shape[0], 1, *size), partial(_runs, tree, images_path, is_emnist), origin)
    if labels_path is None:
        return Rows(images, origin=f"{origin} has no labels-idx1-ubyte file beside it.")
    labels_origin = str(tree.locate(labels_path))
    with _open(tree, labels_path, 1) as (file, _):
        labels = np.frombuffer(file.read(len(images) + 1), np.uint8)
    if len(labels) != len(images):
        raise InputError(f"{labels_origin} does not hold one label for each of the {len(images):,} images.")
    if not (is_emnist and (names := _emnist_names(tree, labels_path))):
        return Rows.stored(images, labels, None, labels_origin)
    return Rows.stored(images, labels.astype(int) - min(names), list(names.values()), labels_origin)


def _emnist_names(tree: FileTree, labels: RelativePath) -> dict[int, str]:
    """Each line of the mapping has a class's number and its character's code. Letters count from 1."""
    name = re.sub("(train|test).$", "", _prefix(labels))
    mapping = (*(folder for folder in labels[:-1] if not is_idx(folder)), f"{name}mapping.txt")
    if not tree.holds(mapping):
        return dict(enumerate(string.ascii_uppercase, 1)) if "letters" in name else {}
    try:
        codes = np.loadtxt(tree.read(mapping).splitlines(), dtype=int, usecols=(0, 1), ndmin=2)
        if (np.diff(codes[:, 0]) != 1).any():
            raise ValueError("its classes are not numbered in order")
        return {int(number): chr(code) for number, code in codes}
    except (ValueError, OverflowError) as error:
        raise InputError(f"Cannot read {tree.locate(mapping)} ({error}). Get a fresh copy.") from error


def _one_of(tree: FileTree, paths: list[RelativePath], kind: str) -> RelativePath | None:
    """A file may be there both packed and unpacked, also into a folder of its own name."""
    copies = [path for path in paths if (match := _NAME.fullmatch(path[-1])) and kind in match[2].lower()]
    if len({tuple(name for name in path if not is_idx(name)) for path in copies}) > 1:
        raise _several_sets(tree, copies[0], copies[-1])
    return next(iter(copies), None)


def _several_sets(tree: FileTree, *paths: RelativePath) -> InputError:
    names = " and ".join("/".join(path) for path in paths)
    return InputError(f"{tree.root} holds the idx files of several sets: {names}. Pass a folder with one.")


def _prefix(path: RelativePath) -> str:
    return _NAME.sub(r"\1", path[-1]).lower()


def _runs(tree: FileTree, path: RelativePath, is_transposed: bool, count: int) -> Iterator[np.ndarray]:
    with _open(tree, path, 3) as (file, (total, height, width)):
        for start in range(0, total, count):
            shape = (min(count, total - start), 1, height, width)
            run = np.frombuffer(bytearray(file.read(math.prod(shape))), np.uint8).reshape(shape)
            yield run.swapaxes(2, 3) if is_transposed else run


@contextmanager
def _open(
    tree: FileTree, path: RelativePath, rank: int
) -> Iterator[tuple[IO[bytes] | gzip.GzipFile, tuple[int, ...]]]:
    """The file at its first value, and its shape."""
    try:
        with tree.open(path) as stored:
            is_packed = stored.read(2) == b"\x1f\x8b"  # Browsers unpack these files and keep the suffix.
            stored.seek(0)
            file = gzip.GzipFile(fileobj=stored) if is_packed else stored
            if file.read(4) != _UNSIGNED_BYTES + bytes([rank]):
                raise ValueError(f"it does not start like an idx{rank} file of unsigned bytes")
            yield file, struct.unpack(f">{rank}I", file.read(4 * rank))
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"Cannot read {tree.locate(path)} ({error}). Get a complete copy.") from error
