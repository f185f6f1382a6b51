"""From a name or a path to the listing of each split: picks the reader. There is one for each format."""

import difflib
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from ...errors import InputError
from ..image_set import ImageSet
from . import cifar, idx, image_tree, npz, parquet
from .download import ARCHIVES, cached_archive
from .files import ArrayImages, FileTree, ImageFiles, StoredImages, is_image, list_folder, list_zip
from .listing import TABLE_SUFFIXES, UNSPLIT, LabelChoice, Listing, Listings, spell_as_in_train

NAMES = (*ARCHIVES, "digits")


def list_source(source: str | Path, *, allow_missing: bool, labels: str | None = None) -> Listings:
    """`allow_missing` lets a table name files that do not exist, to be skipped when they are read.

    `labels` is `folders`, a table, a column, or `TABLE:COLUMN`.
    """
    try:
        return spell_as_in_train(_list(source, allow_missing, LabelChoice.parse(labels)))
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {source} ({error}). Check that the copy is complete and readable."
        ) from error


read_source = list_source


def list_images(source: str) -> list[StoredImages]:
    """Every image of every split. Labels are ignored, so a folder may be laid out in any way."""
    path, failure = Path(source).expanduser(), None
    is_tree = source not in NAMES and (path.is_dir() or path.suffix.lower() == ".zip")
    if path.is_file() and path.suffix.lower() == ".npz":
        return npz.list_images(path)
    try:
        listed = [listing.images for listing in list_source(source, allow_missing=True).values()]
        if not (is_tree and all(isinstance(images, ImageFiles) for images in listed)):
            return listed
    except InputError as error:
        if not (is_tree and path.exists()) or isinstance(error.__cause__, OSError | zipfile.BadZipFile):
            raise
        failure = error
    tree = list_folder(path) if path.is_dir() else list_zip(path)
    names = [file[-1].lower() for file in tree.paths]
    if failure and any(name.endswith(".parquet") and not name.endswith(parquet.METADATA) for name in names):
        raise failure
    if files := [file for file in tree.paths if is_image(file[-1])]:
        return [ImageFiles(tree, files)]
    if path.is_dir() and (parts := [file for file in tree.paths if file[-1].lower().endswith(".npz")]):
        return [images for part in parts for images in npz.list_images(tree.locate(part))]
    raise failure if failure and names else InputError(f"{source} holds no images: it is empty.")


def _list(source: str | Path, allow_missing: bool, choice: LabelChoice) -> Listings:
    name, path = str(source), Path(source).expanduser()
    # A string that is a known name means the same in every working directory.
    if name in NAMES and (isinstance(source, str) or not path.exists()):
        choice.refuse(name)
        if name == "digits":
            return _in_memory(read_digits(), name)
        return _list_file(cached_archive(name), False, choice)
    if name and path.is_dir():
        return _list_folder(path, allow_missing, choice)
    if path.is_file():
        return _list_file(path, allow_missing, choice)
    nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"{name!r} is neither an existing path nor a known data set ({', '.join(NAMES)}).{hint}")


def _list_file(path: Path, allow_missing: bool, choice: LabelChoice) -> Listings:
    name = path.name.lower()
    if name.endswith(".zip"):
        tree = list_zip(path)
        return _list_packed(tree, choice) or image_tree.read(tree, allow_missing, choice)
    choice.refuse(path, column_applies=name.endswith((*TABLE_SUFFIXES, ".parquet")))
    if name.endswith(".npz"):
        return npz.list_splits(path)
    if name.endswith(".parquet"):
        return {UNSPLIT: parquet.read_shards([path], choice.column)}
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return _in_memory(cifar.read_archive(path), path)
    if name.endswith(TABLE_SUFFIXES):
        return image_tree.read_table(path, allow_missing, choice.column)
    if idx.is_idx(name):
        return {UNSPLIT: idx.read_file(list_folder(path.parent), path.name)}
    if is_image(name):
        why = f"{path} is a single image. Training needs a folder with one folder of images per class."
        return {UNSPLIT: Listing(ImageFiles(list_folder(path.parent), [(path.name,)]), why_unlabelled=why)}
    raise InputError(
        f"{path} is not a data set in a known format. Pass an .npz, a .parquet, an idx file, a CIFAR "
        ".tar.gz, a .csv or .jsonl of file names and labels, or a folder or .zip of images."
    )


def _list_folder(path: Path, allow_missing: bool, choice: LabelChoice) -> Listings:
    tree = list_folder(path)
    if found := npz.read_folder(path):
        choice.refuse(path)
        return found
    if found := _list_packed(tree, choice):
        return found
    if not choice.folders and not choice.table and (found := parquet.read_folder(tree, choice.column)):
        return found
    archives = [file for file in tree.paths if file[-1].lower().endswith(".npz")]
    if len(archives) == 1 and not any(is_image(file[-1]) for file in tree.paths):
        return _list_file(tree.locate(archives[0]), allow_missing, choice)
    return image_tree.read(tree, allow_missing, choice)


def _list_packed(tree: FileTree, choice: LabelChoice) -> Listings:
    """Benchmarks that come as a few binary files."""
    if found := _in_memory(cifar.read_folder(tree), tree.root) or idx.read_folder(tree):
        choice.refuse(tree.root)
    return found


def _in_memory(found: dict[str, ImageSet], source: str | Path) -> Listings:
    return {
        name: Listing(
            ArrayImages.of(part.images.numpy(), f"the {name} split of {source}"),
            part.labels.numpy(),
            part.classes,
            labels_from=f"the data set {source}",
            lists_classes=True,
        )
        for name, part in found.items()
    }


def read_digits() -> dict[str, ImageSet]:
    """scikit-learn's 8x8 handwritten digits, with their values 0..16 scaled to 0..255."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.from_numpy(np.rint(digits.images * 255 / 16).astype(np.uint8))[:, None]
    whole = ImageSet(images, torch.from_numpy(digits.target).long(), tuple("0123456789"))
    # Every fifth image of each class: a test split that no seed can change.
    is_test = np.zeros(len(whole), dtype=bool)
    for digit in range(10):
        is_test[np.flatnonzero(digits.target == digit)[4::5]] = True
    return {"train": whole.subset(~is_test), "test": whole.subset(is_test)}
