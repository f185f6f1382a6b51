"""From a name or a path to splits: picks the reader."""

import difflib
import tarfile
import zipfile
import zlib
from pathlib import Path

from ..errors import InputError
from .download import ARCHIVES, cached_archive
from .files import list_folder, list_zip
from .image_set import ImageSet
from .pixels import Size, resize
from .randomness import check_seed
from .readers import cifar, digits, image_folder, npz, parquet
from .splits import Splits, make_splits

NAMES = (*ARCHIVES, "digits")


def load_splits(
    source: str | Path,
    *,
    validation_fraction: float = 0.02,
    seed: int = 0,
    img_size: tuple[int, int] | None = None,
) -> Splits:
    """Read a named or local data set into memory, resized to `img_size` (height, width) if given.

    A split that the source lacks is a stratified cut from its training set, fixed by `seed`.
    """
    check_seed(seed)
    if not 0 <= validation_fraction < 1:
        raise InputError(f"validation_fraction must be at least 0 and below 1, not {validation_fraction}.")
    if img_size is not None:
        if not isinstance(img_size, tuple | list) or len(img_size) != 2 or min(img_size) < 1:
            raise InputError(f"img_size must be a positive height and width, not {img_size}.")
        img_size = (img_size[0], img_size[1])
    try:
        found = _read(source, img_size)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {source} ({error}). Check that the copy is complete and readable."
        ) from error
    found = {
        name: ImageSet(resize(part.images, img_size), part.labels, part.classes)
        for name, part in found.items()
    }
    return make_splits(found, str(source), validation_fraction, seed)


def _read(source: str | Path, size: Size | None) -> dict[str, ImageSet]:
    name, path = str(source), Path(source).expanduser()
    # A string that is a known name means the same in every working directory.
    if name in NAMES and (isinstance(source, str) or not path.exists()):
        return digits.read() if name == "digits" else _read_file(cached_archive(name), size)
    if name and path.is_dir():
        return _read_folder(path, size)
    if path.is_file():
        return _read_file(path, size)
    nearest = difflib.get_close_matches(name.lower(), NAMES, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"{name!r} is neither an existing path nor a known data set ({', '.join(NAMES)}).{hint}")


def _read_file(path: Path, size: Size | None) -> dict[str, ImageSet]:
    name = path.name.lower()
    if name.endswith(".npz"):
        return {"train": npz.read_file(path)}
    if name.endswith(".parquet"):
        return {"train": parquet.read_shards([path], size)}
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return cifar.read_archive(path)
    if name.endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            tree = list_zip(path, archive)
            return cifar.read_folder(tree) or image_folder.read(tree, size)
    raise InputError(
        f"{path} is not a data set in a known format. Pass an .npz, a .parquet, a CIFAR .tar.gz, "
        "or a folder or .zip with one folder of images per class."
    )


def _read_folder(path: Path, size: Size | None) -> dict[str, ImageSet]:
    if found := npz.read_folder(path):
        return found
    tree = list_folder(path)
    return cifar.read_folder(tree) or parquet.read_folder(tree, size) or image_folder.read(tree, size)
