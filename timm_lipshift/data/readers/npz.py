"""NumPy archives with `image`, and optionally `label` and `classes`, or with such a pair for each split."""

import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch

from ...errors import InputError
from ..image_set import ImageSet
from ..pixels import to_uint8
from .files import ArrayImages, StoredImages
from .listing import SPLIT_NAMES, UNSPLIT, Listing, Listings, as_vector

# An archive with one of these was meant to have labels.
_MISNAMED_LABELS = {"label", "labels", "target", "targets", "y"}
# The arrays of a split, as MedMNIST, Keras and others name them.
_SPLIT_ARRAYS = (("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("{}_x", "{}_y"))

# A zip member's local header ends with the lengths of the two fields between it and the content.
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_folder(folder: Path) -> Listings:
    present = {path.name.lower(): path for path in sorted(folder.glob("*.[nN][pP][zZ]")) if path.is_file()}
    files = {name: present[f"{name}.npz"] for name in SPLIT_NAMES if f"{name}.npz" in present}
    train_classes = read_classes(files["train"]) if "train" in files else None
    return {name: list_file(path, train_classes) for name, path in files.items()}


def list_splits(path: Path) -> Listings:
    """One file, which may hold several splits."""
    with _open_any(path) as archive:
        arrays = {name.lower(): name for name in archive.files if "image" not in archive}
    found = {}
    for split in SPLIT_NAMES:
        for image, label in _SPLIT_ARRAYS:
            if name := arrays.get(image.format(split)):
                found[split] = _list_arrays(path, name, arrays.get(label.format(split), label.format(split)))
    return found or {UNSPLIT: list_file(path)}


def list_images(path: Path) -> list[StoredImages]:
    """The images of every split. Labels are not read, so placeholders such as -1 do no harm."""
    with _open_any(path) as archive:
        known = {"image"} | {image.format(split) for split in SPLIT_NAMES for image, _ in _SPLIT_ARRAYS}
        names = [name for name in archive.files if name.lower() in known]
        if not names:
            raise InputError(
                f"{path} holds the arrays {archive.files}. Save it with numpy.savez(path, image=...)."
            )
    return [_list_arrays(path, name, "").images for name in names]


def read_file(path: Path, default_classes: Sequence[str] | None = None) -> ImageSet:
    """All of one labelled file, in memory."""
    listing = list_file(path, default_classes)
    if listing.labels is None:
        raise InputError(listing.why_unlabelled)
    blocks = listing.images.read(np.arange(len(listing.images)), None)
    images = np.ascontiguousarray(np.concatenate([to_uint8(pixels) for _, pixels in blocks]))
    return ImageSet(torch.from_numpy(images), torch.from_numpy(listing.labels), listing.classes)


def list_file(path: Path, default_classes: Sequence[str] | None = None) -> Listing:
    with open_npz(path, needs_label=False):
        return _list_arrays(path, "image", "label", default_classes)


def _list_arrays(path: Path, name: str, label: str, default_classes: Sequence[str] | None = None) -> Listing:
    with _open_any(path) as archive, _open_array(archive, name) as file:
        shape, _, dtype = read_header(file, name)
        labels = archive.get(label)
        no_labels = _wrong_arrays(path, archive.files)
    nchw = as_nchw(np.broadcast_to(np.uint8(0), shape), path, name).shape
    if dtype.kind not in "uif":
        raise InputError(f"{path} holds {dtype} images. Save them as uint8, or as floats in [0, 1].")
    images = ArrayImages(
        nchw, partial(_runs, path, name), str(path) if name == "image" else f"{name!r} in {path}"
    )
    if labels is None:
        return Listing(images, why_unlabelled=no_labels)
    labels, classes = as_vector(labels, len(images), str(path)), read_classes(path) or default_classes
    return Listing.stored(images, labels, classes, str(path), "the arrays")


def read_classes(path: Path) -> tuple[str, ...] | None:
    with _open_any(path) as archive:
        if "classes" not in archive:
            return None
        names = archive["classes"]
        if names.ndim != 1:
            raise InputError(f"'classes' in {path} has shape {names.shape}. Save one name per class.")
        return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names.tolist())


def map_array(path: Path, name: str, *, random_access: bool = False) -> np.ndarray:
    """A read-only array whose pages the system loads on demand and can drop again.

    `numpy.load` ignores `mmap_mode` for an .npz.
    """
    with open_npz(path) as archive, path.open("rb") as file:
        assert archive.zip is not None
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
def open_npz(path: Path, *, needs_label: bool = True) -> Iterator[np.lib.npyio.NpzFile]:
    with _open_any(path) as archive:
        needs_label = needs_label or any(name.lower() in _MISNAMED_LABELS for name in archive.files)
        if "image" not in archive or (needs_label and "label" not in archive):
            raise InputError(_wrong_arrays(path, archive.files))
        yield archive


@contextmanager
def _open_any(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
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


def _wrong_arrays(path: Path, names: list[str]) -> str:
    return f"{path} holds the arrays {names}. Save it with numpy.savez(path, image=..., label=...)."


def _open_array(archive: np.lib.npyio.NpzFile, name: str) -> IO[bytes]:
    assert archive.zip is not None
    return archive.zip.open(f"{name}.npy")


def _runs(path: Path, name: str, count: int) -> Iterator[np.ndarray]:
    """NCHW runs of `count` images, unpacked as they are needed."""
    with _open_any(path) as archive, _open_array(archive, name) as file:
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
