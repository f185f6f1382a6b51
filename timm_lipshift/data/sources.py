"""From a name or a path to listings: picks the reader."""

import difflib
import tarfile
import zipfile
import zlib
from pathlib import Path

from ..errors import InputError
from .download import ARCHIVES, cached_archive
from .files import is_image, list_folder, list_zip
from .image_set import ImageSet
from .listing import UNSPLIT, Listing, Listings
from .readers import cifar, digits, image_tree, npz, parquet, table
from .stored_images import ArrayImages, ImageFiles

NAMES = (*ARCHIVES, "digits")


def list_source(source: str | Path, *, allow_missing: bool) -> Listings:
    """`allow_missing` lets a table name files that do not exist, to be skipped when they are read."""
    try:
        return _list(source, allow_missing)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {source} ({error}). Check that the copy is complete and readable."
        ) from error


def _list(source: str | Path, allow_missing: bool) -> Listings:
    name, path = str(source), Path(source).expanduser()
    # A string that is a known name means the same in every working directory.
    if name in NAMES and (isinstance(source, str) or not path.exists()):
        return _in_memory(digits.read(), name) if name == "digits" else _list_file(cached_archive(name))
    if name and path.is_dir():
        return _list_folder(path, allow_missing)
    if path.is_file():
        return _list_file(path, allow_missing)
    nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"{name!r} is neither an existing path nor a known data set ({', '.join(NAMES)}).{hint}")


def _list_file(path: Path, allow_missing: bool = False) -> Listings:
    name = path.name.lower()
    if name.endswith(".npz"):
        return {UNSPLIT: npz.list_file(path)}
    if name.endswith(".parquet"):
        return {UNSPLIT: parquet.read_shards([path])}
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return _in_memory(cifar.read_archive(path), path)
    if name.endswith(".zip"):
        tree = list_zip(path)
        return _in_memory(cifar.read_folder(tree), path) or image_tree.read(tree, allow_missing)
    if name.endswith((*table.SUFFIXES, ".txt")):
        return table.read_file(path, allow_missing)
    if is_image(name):
        why = f"{path} is a single image. Training needs a folder with one folder of images per class."
        return {UNSPLIT: Listing(ImageFiles(list_folder(path.parent), [(path.name,)]), why_unlabelled=why)}
    raise InputError(
        f"{path} is not a data set in a known format. Pass an .npz, a .parquet, a CIFAR .tar.gz, a .csv of "
        "file names and labels, or a folder or .zip with one folder of images per class."
    )


def _list_folder(path: Path, allow_missing: bool) -> Listings:
    tree = list_folder(path)
    return (
        npz.read_folder(path)
        or _in_memory(cifar.read_folder(tree), path)
        or parquet.read_folder(tree)
        or image_tree.read(tree, allow_missing)
    )


def _in_memory(found: dict[str, ImageSet], source: str | Path) -> Listings:
    return {
        name: Listing(
            ArrayImages.of(part.images.numpy(), f"the {name} split of {source}"),
            part.labels.numpy(),
            part.classes,
        )
        for name, part in found.items()
    }
