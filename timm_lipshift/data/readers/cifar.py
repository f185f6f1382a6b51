"""The official CIFAR-10 and CIFAR-100 files, in their Python and binary versions."""

import io
import pickle
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ...errors import InputError
from ..classes import as_vector, read_labels
from ..stored import ArrayImages
from ..table import Found, Naming, Rows
from .files import FileTree

_IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class _Version:
    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int = 0  # Before each image of a binary version; the class is the last of them.
    key_prefix: str = ""  # Of the label keys in a Python version.

    @property
    def files(self) -> set[str]:
        return {*self.train, self.test, self.names}


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_VERSIONS = (
    _Version(_BATCHES, "test_batch", "batches.meta"),
    _Version(("train",), "test", "meta", key_prefix="fine_"),
    _Version(tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", "batches.meta.txt", label_bytes=1),
    _Version(("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2),
)
_FILE_NAMES = {name for version in _VERSIONS for name in version.files}


def read_archive(path: Path) -> Found:
    contents = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in _FILE_NAMES and member.isfile() and (file := archive.extractfile(member)):
                contents[name] = file.read()
    if not contents:
        raise InputError(f"{path} is not a CIFAR archive. Unpack it and pass the folder.")
    return _read(contents, path)


def read_folder(tree: FileTree) -> Found:
    """Nothing if the tree has no CIFAR files at its top or one folder down."""
    paths = [path for path in tree.paths if len(path) <= 2 and path[-1] in _FILE_NAMES]
    if len(paths) < 2:
        return {}
    folders = sorted({tree.locate(path).parent for path in paths})
    if len(folders) > 1:
        raise InputError(f"Both {folders[0]} and {folders[1]} hold CIFAR files. Pass one of them.")
    return _read({path[-1]: tree.read(path) for path in paths}, folders[0])


def _read(contents: dict[str, bytes], origin: Path) -> Found:
    version = max(_VERSIONS, key=lambda version: len(version.files & contents.keys()))
    if missing := sorted(version.files - contents.keys()):
        raise InputError(f"{origin} lacks the CIFAR files {', '.join(missing)}. Get a complete copy.")
    with _parsing(origin / version.names):
        classes = _parse_names(contents[version.names], version)
    found = {}
    for split, names in (("train", version.train), ("test", (version.test,))):
        images, labels = [], []
        for name in names:
            with _parsing(origin / name):
                rows, numbers = _parse_batch(contents.pop(name), version)
                images.append(rows.reshape(len(rows), 3, 32, 32))
                labels.append(read_labels(as_vector(numbers, len(rows), name), classes, name)[0])
        stored = ArrayImages.of(np.concatenate(images), f"the {split} split of {origin}")
        found[split] = Rows(stored, np.concatenate(labels), classes, Naming.LIST, f"the data set {origin}")
    return found


def _parse_names(content: bytes, version: _Version) -> tuple[str, ...]:
    names = content.split() if version.label_bytes else load_dict(content)[f"{version.key_prefix}label_names"]
    return tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names)


def _parse_batch(content: bytes, version: _Version) -> tuple[np.ndarray, np.ndarray]:
    if version.label_bytes:
        records = np.frombuffer(content, np.uint8).reshape(-1, version.label_bytes + _IMAGE_BYTES)
        return records[:, version.label_bytes :], records[:, version.label_bytes - 1]
    batch = load_dict(content)
    return batch["data"], np.asarray(batch[f"{version.key_prefix}labels"])


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pickle can raise any type.
        raise InputError(f"{path} is not a valid CIFAR file ({error}). Get a fresh copy.") from error


# An unpickler for plain containers and uint8 arrays, which can run no code. Arrays are rebuilt from their
# bytes by stand-ins, so a file cannot reach NumPy's constructors either.


class _ByteType:
    def __init__(self, code: str, *_: object) -> None:
        if code != "u1":
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}, not uint8")

    def __setstate__(self, _: object) -> None:
        """Single bytes have no byte order to restore."""


class _Array:
    values: np.ndarray

    def __init__(self, *_: object) -> None:
        """The content arrives in `__setstate__`."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, _, is_fortran, content = state
        self.values = _from_buffer(_as_bytes(content), None, shape, "F" if is_fortran else "C")


def _as_bytes(content: str | bytes, _encoding: str = "latin1") -> bytes:
    return content.encode("latin1") if isinstance(content, str) else content


def _from_buffer(content: bytes, _dtype: object, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, np.uint8).reshape(shape, order=order)


_STAND_INS = {
    "_codecs.encode": _as_bytes,
    "numpy.dtype": _ByteType,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _from_buffer,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return _STAND_INS[key]


def load_dict(content: bytes) -> dict[str, Any]:
    loaded = _Unpickler(io.BytesIO(content), encoding="latin1").load()
    return {
        _as_bytes(key).decode("latin1"): value.values if isinstance(value, _Array) else value
        for key, value in loaded.items()
    }
