"""NumPy archives with images, and optionally labels, class names and groups, for one split or several."""

import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch

from ...errors import InputError
from ..classes import as_vector
from ..groups import group_columns
from ..image_set import ImageSet
from ..pixels import to_uint8
from ..stored import ArrayImages, StoredImages
from ..table import SPLIT_NAMES, UNSPLIT, Found, Rows
from .words import split_named

# The first of each wins. Among the others, only one may be there.
_IMAGES = ("image", "images", "x", "img", "imgs", "data", "arr_0")
_LABELS = ("label", "labels", "y", "target", "targets", "arr_1")
_CLASSES = ("classes", "class_names", "label_names", "target_names")

# A zip member's local header ends with the lengths of the two fields between it and the content.
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_folder(folder: Path, groups: str | None) -> Found:
    """A file for each split, or nothing."""
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("*.[nN][pP][zZ]")):
        if path.is_file() and (split := split_named(path.stem)) and files.setdefault(split, path) != path:
            raise InputError(f"Both {files[split]} and {path} hold the {split} split. Keep one of them.")
    classes = read_classes(files["train"]) if "train" in files else None
    paths = {split: files[split] for split in SPLIT_NAMES if split in files}
    return {split: _read(path, _only_split(path), groups, classes) for split, path in paths.items()}


def read_splits(path: Path, groups: str | None) -> Found:
    return {split: _read(path, arrays, groups) for split, arrays in _arrays(path).items()}


def list_images(path: Path) -> list[StoredImages]:
    """The images of every split. Labels are not read, so placeholders such as -1 do no harm."""
    return [_images(path, arrays) for arrays in _arrays(path).values()]


def read_file(path: Path) -> ImageSet:
    """All of one labelled file, in memory."""
    rows = _read(path, _only_split(path), None)
    if rows.labels is None:
        raise InputError(rows.origin)
    blocks = rows.images.read(np.arange(len(rows.images)), None)
    images = np.ascontiguousarray(np.concatenate([to_uint8(pixels) for _, pixels in blocks]))
    return ImageSet(torch.from_numpy(images), torch.from_numpy(rows.labels), rows.classes)


def _arrays(path: Path) -> dict[str, dict[str, str]]:
    """Each split's arrays, by what is left of their names without it: `x` for `X_train` or `train_x`."""
    found: dict[str, dict[str, str]] = {UNSPLIT: {}}
    with _open(path) as archive:
        for name in archive.files:
            words = name.lower().split("_")
            split = next(filter(split_named, (words[0], words[-1])), "")
            key = "_".join(word for word in words if word != split)
            found.setdefault(split_named(split) or UNSPLIT, {})[key] = name
    whole = found.pop(UNSPLIT)
    splits = {split: arrays for split, arrays in found.items() if not arrays.keys().isdisjoint(_IMAGES)}
    return splits if splits and "image" not in whole else {UNSPLIT: whole}


def _only_split(path: Path) -> dict[str, str]:
    arrays, *others = _arrays(path).values()
    if others:
        raise InputError(f"{path} holds several splits. Pass that file as the data.")
    return arrays


def _one_of(keys: Sequence[str], arrays: dict[str, str], path: Path) -> str | None:
    names = [arrays[key] for key in keys if key in arrays]
    if len(names) > 1 and keys[0] not in arrays:
        raise InputError(f"{path} holds both {names[0]!r} and {names[1]!r}. Name the one to use {keys[0]!r}.")
    return next(iter(names), None)


def _images(path: Path, arrays: dict[str, str]) -> ArrayImages:
    if (name := _one_of(_IMAGES, arrays, path)) is None:
        raise InputError(_wrong_arrays(path))
    with _open(path) as archive, _open_array(archive, name) as file:
        shape, _, dtype = read_header(file, name)
    nchw = as_nchw(np.broadcast_to(np.uint8(0), shape), path, name).shape
    if dtype.kind not in "uif":
        raise InputError(f"{path} holds {dtype} images. Save them as uint8, or as floats in [0, 1].")
    return ArrayImages(
        nchw, partial(_runs, path, name), str(path) if name == "image" else f"{name!r} in {path}"
    )


def _read(
    path: Path, arrays: dict[str, str], groups: str | None, classes: Sequence[str] | None = None
) -> Rows:
    images, label = _images(path, arrays), _one_of(_LABELS, arrays, path)
    with _open(path) as archive:
        columns = {key: archive[arrays[key]] for key in group_columns(list(arrays), groups)}
        labels = as_vector(archive[label], len(images), str(path)) if label else None
    for key, cells in columns.items():
        if cells.size != len(images):
            raise InputError(
                f"{arrays[key]!r} in {path} must name the group of each image, or --groups none."
            )
    if labels is None:
        rows = Rows(images, origin=_wrong_arrays(path))
    else:
        rows = Rows.stored(images, labels, read_classes(path) or classes, str(path))
    return replace(rows, groups={key: cells.ravel().tolist() for key, cells in columns.items()})


def read_classes(path: Path) -> tuple[str, ...] | None:
    with _open(path) as archive:
        if (key := next((key for key in _CLASSES if key in archive), None)) is None:
            return None
        names = archive[key]
        if names.ndim != 1:
            raise InputError(f"{key!r} in {path} has shape {names.shape}. Save one name per class.")
        return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names.tolist())


def map_array(path: Path, name: str, *, random_access: bool = False) -> np.ndarray:
    """A read-only array whose pages the system loads on demand and can drop again.

    `numpy.load` ignores `mmap_mode` for an .npz.
    """
    with _open(path) as archive, path.open("rb") as file:
        assert archive.zip is not None
        if name not in archive:
            raise InputError(_wrong_arrays(path))
        member = archive.zip.getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            raise InputError(
                f"{path} is compressed, so it cannot be memory-mapped. Save it uncompressed: "
                "numpy.savez(new_path, **numpy.load(path))."
            )
        file.seek(member.header_offset)
        start = file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        shape, is_fortran, dtype = read_header(file, name)
        offset = file.tell()
        if offset + math.prod(shape) * dtype.itemsize > start + member.file_size:
            raise ValueError(f"{name!r} is cut short")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if random_access and hasattr(mmap, "MADV_RANDOM"):
            mapping.madvise(mmap.MADV_RANDOM)  # Read-ahead would fetch dozens of images for each one used.
        values = np.frombuffer(mapping, dtype, math.prod(shape), offset)
        return values.reshape(shape, order="F" if is_fortran else "C")


def read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type. Leaves the file at the first value."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise ValueError(f"{name!r} holds Python objects")
    return shape, is_fortran, dtype


def as_nchw(images: np.ndarray, path: Path, name: str = "image") -> np.ndarray:
    """An NCHW view. NHWC wins where both readings fit."""
    if images.size == 0:
        raise InputError(f"{path} holds no images. Save it again, or remove it.")
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images.transpose(0, 3, 1, 2)
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images
    raise InputError(
        f"{name!r} in {path} has shape {images.shape}. Save it as NHWC or NCHW with 1 or 3 channels, or NHW."
    )


@contextmanager
def _open(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Open without pickles, and report whatever goes wrong while reading as bad input."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except InputError:
        raise
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save it again with numpy.savez, from arrays of numbers or "
            "strings rather than Python objects."
        ) from error


def _wrong_arrays(path: Path) -> str:
    with _open(path) as archive:
        return (
            f"{path} holds the arrays {archive.files}. Save it with numpy.savez(path, image=..., label=...)."
        )


def _open_array(archive: np.lib.npyio.NpzFile, name: str) -> IO[bytes]:
    assert archive.zip is not None
    return archive.zip.open(f"{name}.npy")


def _runs(path: Path, name: str, count: int) -> Iterator[np.ndarray]:
    """NCHW runs of `count` images, unpacked as they are needed."""
    with _open(path) as archive, _open_array(archive, name) as file:
        shape, is_fortran, dtype = read_header(file, name)
        # Fortran order spreads each image over the whole array.
        whole = archive[name] if is_fortran else None
        for start in range(0, shape[0], count):
            if whole is not None:
                run = whole[start : start + count]
            else:
                run = np.empty((min(count, shape[0] - start), *shape[1:]), dtype)
                if file.readinto(run.reshape(-1).view(np.uint8)) != run.nbytes:  # type: ignore[attr-defined]
                    raise ValueError(f"{name!r} is cut short")
            yield as_nchw(run, path)
