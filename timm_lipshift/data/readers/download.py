"""The archives of the named data sets, and their cache."""

import os
from dataclasses import dataclass
from pathlib import Path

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
    import pooch
    import requests

    archive, cache = ARCHIVES[name], cache_folder()
    target = cache / archive.url.rpartition("/")[2]
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=TIMEOUT_SECONDS)
    try:
        return Path(
            pooch.retrieve(archive.url, f"md5:{archive.md5}", target.name, cache, downloader=downloader)
        )
    except (requests.RequestException, ValueError) as error:
        cause = "it fails its checksum" if type(error) is ValueError else error
        damage = f" The cached {target} fails its checksum." if target.exists() else ""
        raise InputError(
            f"Cannot download {name} from {archive.url} ({cause}).{damage} To use a local copy, save the "
            f"archive as {target}, or pass its path in place of the name. The set 'digits' needs no network."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write to the data cache {cache} ({error}). Set LIPSHIFT_DATA to a writable folder."
        ) from error
