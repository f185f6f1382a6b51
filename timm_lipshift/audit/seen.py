"""The images that a model saw in training. An export keeps their fingerprints, and a push leaves them out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ..data import EARLIER_CUT, HELD_OUT, UNSPLIT, Samples, open_samples
from ..data.fingerprints import fingerprint
from ..errors import InputError
from ..models import weights_digest
from ..models.identity import folder_of
from ..proof import Certifiable

SEEN_FILE = "seen-images.npz"


@dataclass(frozen=True, eq=False)
class Seen:
    fingerprints: np.ndarray
    """Sorted."""
    whole: bool
    """False if the model was also trained on other images, as a starting model's or in a user's loop."""

    def __contains__(self, digest: object) -> bool:
        """Take an image's `pixel_digest`."""
        try:
            wanted = np.uint64(fingerprint(str(digest)))
        except (ValueError, OverflowError):  # a report shows certificates that nobody has checked
            return False
        place = self.fingerprints.searchsorted(wanted)
        return bool(place < len(self.fingerprints) and self.fingerprints[place] == wanted)

    def adding(self, fingerprints: np.ndarray) -> "Seen":
        return Seen(np.union1d(self.fingerprints, fingerprints), self.whole)

    def write(self, path: Path, weights: str = "") -> None:
        """`weights` is the digest of the model that saw them."""
        np.savez(path, fingerprints=self.fingerprints, whole=self.whole, weights=weights)

    @classmethod
    def read(cls, path: Path, weights: str = "") -> "Seen":
        """Other `weights` may have been trained further, on images that are not listed."""
        try:
            with path.open("rb") as stream, np.load(stream) as file:
                is_whole = bool(file["whole"]) and str(file["weights"]) == weights
                return cls(np.unique(file["fingerprints"].astype(np.uint64, casting="safe")), is_whole)
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Put back a good copy, or delete it to go without the check "
                "for training images"
            ) from None


def seen_by(model: Certifiable) -> Seen | None:
    """Give the fingerprints in the folder that a model was loaded from, if there are any."""
    folder = folder_of(model)
    if folder is None or not (folder / SEEN_FILE).is_file():
        return None
    return Seen.read(folder / SEEN_FILE, weights_digest(model))


def unchecked_text(seen: Seen | None) -> str:
    """Say what a claim that images are held out cannot rest on."""
    if seen is None:
        return "Overlap with the model's training images could not be checked: it keeps no fingerprints"
    if not seen.whole:
        return (
            "Overlap could not be checked with some training images, such as a starting model's: "
            "the model keeps no fingerprints of those"
        )
    return ""


def in_trained_groups(read: Callable[..., Samples], split: str, seen: Seen | None) -> set[str]:
    """A source's own splits may put photos of one part on both sides. Name those of `split` that are so.

    `read(split=...)` opens the source. Without fingerprints, the training images are its train split.
    """
    read = partial(read, skip_corrupt=True)
    if split in ("train", HELD_OUT, UNSPLIT) or (groups := (own := read(split=split)).groups) is None:
        return set()
    pool = read(split=UNSPLIT if seen else "train")
    pool = pool.subset(np.flatnonzero(np.isin(np.asarray(pool.groups), groups)))
    if seen:
        names = pool.names_of(seen) if len(pool) > len(own) else set()
        pool = pool.without(set(pool.names()) - names)
    return set(compress(own.names(), np.isin(groups, np.asarray(pool.groups))))


def parted_text(source: str | Path, labels: str | None, measured: Iterable[str] | None = None) -> str:
    """Earlier releases held images out one by one. Say how many share a group with one that was not."""
    read = partial(open_samples, source, skip_corrupt=True, labels=labels)
    try:
        if (groups := (pool := read(split=UNSPLIT)).groups) is None:
            return ""
        held_out = list(read(split=HELD_OUT, groups=EARLIER_CUT).names())
    except (InputError, OSError):  # the data is gone, or only that release could read it
        return ""
    names = list(pool.names())
    is_measured = np.isin(names, held_out if measured is None else list(measured))
    if count := np.isin(groups[is_measured], groups[~(is_measured | np.isin(names, held_out))]).sum():
        return (
            f"{count:,} of these images share a group, such as a part or patient, with a training image, "
            "because an earlier release chose them. They flatter the model: train again, or use new parts"
        )
    return ""


def left_out_text(count: int, with_groups: bool = False) -> str:
    also = ", or that share a group with one" if with_groups else ""
    return f"Left out {count:,} image(s) that the model saw in training{also}" if count else ""


def included_text(count: int) -> str:
    return f"{count:,} of these are the model's training images, which flatter it" if count else ""
