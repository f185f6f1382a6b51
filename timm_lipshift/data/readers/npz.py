"""NumPy archives with `image`, `label` and optionally `classes`."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ...errors import InputError
from ..image_set import ImageSet
from ..labels import as_vector, read_labels
from ..pixels import from_unit_floats
from ..splits import SPLIT_NAMES


def read_folder(folder: Path) -> dict[str, ImageSet]:
    files = {name: path for name in SPLIT_NAMES if (path := folder / f"{name}.npz").is_file()}
    train_classes = read_classes(files["train"]) if "train" in files else None
    return {name: read_file(path, train_classes) for name, path in files.items()}


def read_file(path: Path, default_classes: Sequence[str] | None = None) -> ImageSet:
    with open_npz(path) as archive:
        images, labels = as_nchw(archive["image"], path), archive["label"]
    if images.dtype.kind == "f":
        images = from_unit_floats(images, str(path))
    if images.dtype != np.uint8:
        raise InputError(f"{path} holds {images.dtype} images. Save them as uint8, or as floats in [0, 1].")
    labels = as_vector(labels, len(images), str(path))
    return ImageSet(
        torch.from_numpy(np.ascontiguousarray(images)),
        *read_labels(labels, read_classes(path) or default_classes, str(path)),
    )


def read_classes(path: Path) -> tuple[str, ...] | None:
    with open_npz(path) as archive:
        if "classes" not in archive:
            return None
        names = archive["classes"]
        if names.ndim != 1:
            raise InputError(f"'classes' in {path} has shape {names.shape}. Save one name per class.")
        return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names.tolist())


def as_nchw(images: np.ndarray, path: Path) -> np.ndarray:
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
        f"'image' in {path} has shape {images.shape}. Save it as NHWC or NCHW with 1 or 3 channels, or NHW."
    )


@contextmanager
def open_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    """Open without pickles, and report whatever goes wrong while reading as bad input."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if "image" not in archive or "label" not in archive:
                raise InputError(
                    f"{path} holds the arrays {archive.files}. "
                    "Save it with numpy.savez(path, image=..., label=...)."
                )
            yield archive
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save it again with numpy.savez, from arrays of numbers or "
            "strings rather than Python objects."
        ) from error
