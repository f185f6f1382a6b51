"""The archives of the named data sets, and their cache."""

import hashlib
import http.client
import os
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ...atomic import atomic_write
from ...errors import InputError

TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str


ARCHIVES = {
    "cifar10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"
    ),
    "cifar100": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"
    ),
    "tiny-imagenet": Archive(
        "https://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"
    ),
}


def cache_folder() -> Path:
    return Path(os.environ.get("LIPSHIFT_DATA") or "~/.cache/timm_lipshift").expanduser()


def cached_archive(name: str) -> Path:
    """The checked archive of a named data set, downloaded if it is absent or damaged."""
    archive = ARCHIVES[name]
    cache = cache_folder()
    target = cache / archive.url.rpartition("/")[2]
    if target.is_file() and _md5(target) == archive.md5:
        return target
    remedy = (
        f"To use a local copy, save the archive as {target}, or pass the path of an archive, a parquet "
        "folder, an image folder or an .npz in place of the name. The set 'digits' needs no network."
    )
    if target.exists():
        remedy = f"The cached {target} fails its checksum. {remedy}"
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(atomic_write(target))
        except OSError as error:
            raise InputError(
                f"Cannot write to the data cache {cache} ({error}). Set LIPSHIFT_DATA to a writable folder."
            ) from error
        try:
            _download(archive.url, draft)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"Cannot download {name} from {archive.url} ({error}). {remedy}") from error
        if _md5(draft) != archive.md5:
            raise InputError(f"The download of {archive.url} fails its checksum. Try again. {remedy}")
    return target


def _download(url: str, target: Path) -> None:
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        target.open("wb") as file,
        tqdm(desc=target.name, total=response.length, unit="B", unit_scale=True, disable=None) as bar,
    ):
        while chunk := response.read(1 << 16):
            bar.update(file.write(chunk))


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
