"""From a name or a path to its table. There is one reader for each format, and this file picks it."""

import difflib
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..groups import check_found
from ..stored import ArrayImages, StoredImages
from ..table import UNSPLIT, Found, Naming, Rows, Table, join
from . import cifar, idx, image_tree, npz, parquet
from .choice import TABLE_SUFFIXES, LabelChoice, Options
from .download import ARCHIVES, cached_archive
from .files import FileTree, ImageFiles, is_image, list_folder, list_zip
from .masks import find_masks

NAMES = (*ARCHIVES, "digits")


def read_source(
    source: str | Path, *, allow_missing: bool = False, labels: str | None = None, groups: str | None = None
) -> Table:
    """List a source's images with their labels, splits and groups. The options are those of `load_splits`."""
    options = Options(LabelChoice.parse(labels), groups, allow_missing)
    with _reporting(source):
        table = join(_read(source, options), str(source), options.as_written)
    check_found(table, groups)
    return table


def list_images(source: str) -> list[StoredImages]:
    """Every image of every split. Labels are ignored, so a folder may be laid out in any way."""
    path, options = Path(source).expanduser(), Options(LabelChoice(), "none", allow_missing=True)
    with _reporting(source):
        if path.is_file() and path.suffix.lower() == ".npz":
            return npz.list_images(path)
        if source in NAMES or not (path.is_dir() or (path.is_file() and path.suffix.lower() == ".zip")):
            return [rows.images for rows in _read(source, options).values()]
        tree = list_folder(path) if path.is_dir() else list_zip(path)
        if found := _read_packed(tree, options):
            return [rows.images for rows in found.values()]
        if files := [file for file in tree.paths if is_image(file[-1])]:
            return [ImageFiles(tree, sorted(set(files) - find_masks(tree, files)))]
        if path.is_dir() and (parts := [file for file in tree.paths if file[-1].lower().endswith(".npz")]):
            return [images for part in parts for images in npz.list_images(tree.locate(part))]
    raise InputError(f"{source} holds no images{'' if tree.paths else ': it is empty'}.")


@contextmanager
def _reporting(source: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {source} ({error}). Check that the copy is complete and readable."
        ) from error


def _read(source: str | Path, options: Options) -> Found:
    name, path = str(source), Path(source).expanduser()
    # A string that is a known name means the same in every working directory.
    if name in NAMES and (isinstance(source, str) or not path.exists()):
        options.labels.refuse(name)
        return _read_digits() if name == "digits" else _read_file(cached_archive(name), options)
    if name and path.is_dir():
        return _read_folder(path, options)
    if path.is_file():
        return _read_file(path, options)
    nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"{name!r} is neither an existing path nor a known data set ({', '.join(NAMES)}).{hint}")


def _read_file(path: Path, options: Options) -> Found:
    name = path.name.lower()
    if name.endswith(".zip"):
        tree = list_zip(path)
        return _read_packed(tree, options) or image_tree.read(tree, options)
    options.labels.refuse(path, column_applies=name.endswith((*TABLE_SUFFIXES, ".parquet")))
    if name.endswith(".npz"):
        return npz.read_splits(path, options.groups)
    if name.endswith((*TABLE_SUFFIXES, parquet.METADATA)):
        return image_tree.read_table(path, options)
    if name.endswith(".parquet"):
        return {UNSPLIT: parquet.read_shards([path], options.labels.column, options.groups)}
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return cifar.read_archive(path)
    if idx.is_idx(name):
        return {UNSPLIT: idx.read_file(list_folder(path.parent), path.name, options.as_written)}
    if is_image(name):
        why = f"{path} is a single image. Training needs a folder with one folder of images per class."
        return {UNSPLIT: Rows(ImageFiles(list_folder(path.parent), [(path.name,)]), origin=why)}
    raise InputError(
        f"{path} is not a data set in a known format. Pass an .npz, a .parquet, an idx file, a CIFAR "
        ".tar.gz, a .csv, .xlsx or .jsonl of file names and labels, or a folder or .zip of images."
    )


def _read_folder(path: Path, options: Options) -> Found:
    if found := npz.read_folder(path, options.groups):
        options.labels.refuse(path)
        return found
    tree = list_folder(path)
    if found := _read_packed(tree, options):
        return found
    archives = [file for file in tree.paths if file[-1].lower().endswith(".npz")]
    if len(archives) == 1 and not any(is_image(file[-1]) for file in tree.paths):
        return _read_file(tree.locate(archives[0]), options)
    return image_tree.read(tree, options)


def _read_packed(tree: FileTree, options: Options) -> Found:
    """Sets that come as a few binary files. Nothing if this is none."""
    if found := cifar.read_folder(tree) or idx.read_folder(tree, options.as_written):
        options.labels.refuse(tree.root)
    elif tree.root.is_dir() and not (options.labels.folders or options.labels.table):
        return parquet.read_folder(tree, options.labels.column, options.groups)
    return found


def _read_digits() -> Found:
    """scikit-learn's 8x8 handwritten digits, with their values 0..16 scaled to 0..255."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * 255 / 16).astype(np.uint8)[:, None]
    # Every fifth image of each class: a test split that no seed can change.
    is_test = np.zeros(len(images), dtype=bool)
    for digit in range(10):
        is_test[np.flatnonzero(digits.target == digit)[4::5]] = True
    found = {}
    for split, mask in ("train", ~is_test), ("test", is_test):
        stored = ArrayImages.of(images[mask], f"the {split} split of digits")
        found[split] = Rows(
            stored, digits.target[mask], tuple("0123456789"), Naming.LIST, "the data set digits"
        )
    return found
