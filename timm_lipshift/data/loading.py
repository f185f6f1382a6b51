"""A source's images as the three splits of a run: one size, one array, and warnings about what is in it."""

import hashlib
import json
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import torch
from tqdm import tqdm

from ..atomic import exclusive
from ..errors import InputError
from ..models.value_range import ValueRange, as_value_range
from .fingerprints import fingerprints
from .image_set import ImageSet
from .memory import host_budget
from .pixels import Scale, Size, check_pixel_count, resize, to_grey, to_uint8
from .process_state import ignoring_warnings
from .randomness import check_seed
from .readers import list_source
from .readers.download import cache_folder
from .readers.files import StoredImages
from .readers.listing import describe_labels, describe_other_readings, examples
from .splits import DEFAULT_SEED, ORIGINAL, Plan, Selection, Splits, plan_splits

# A median needs no more, and reading every header would add a third to the time of a set of small images.
_MOST_HEADERS = 1000

Allocate = Callable[[tuple[int, ...]], np.ndarray]

# Raise this whenever the same files come to give other pixels, so that no older cache is served.
_PIXELS_VERSION = 2
_COPY_BYTES = 1 << 24

_MANIFEST, _ORIGINALS = "manifest.json", "originals.npy"

TINY_CLASS = 10
LOPSIDED_RATIO = 5
_PROBE_BYTES = 256


def load_splits(
    source: str | Path,
    *,
    validation_fraction: float = 0.02,
    seed: int = DEFAULT_SEED,
    img_size: tuple[int, int] | None = None,
    skip_corrupt: bool = False,
    channels: int | None = None,
    max_side: int | None = None,
    labels: str | None = None,
    groups: str | None = None,
    value_range: Sequence[float] | None = None,
) -> Splits:
    """Read a named or local data set into memory, or onto disk if it is too large.

    Images are resized to `img_size` (height, width), else to a size chosen from the files within
    `max_side`; with neither, mixed sizes are an error. They are rounded to uint8 before and after, and
    converted to `channels`. Without that, arrays keep theirs, and files get three unless all are grey.

    A split that the source lacks is a stratified cut from its training set, fixed by `seed`. A test split
    without labels is ignored. `labels` is `folders`, a table, a column or `TABLE:COLUMN`. `value_range` gives
    the measured values that become black and white.

    A set on disk is mapped read-only: clone its `images` before writing to them.
    """
    check_seed(seed)
    if not 0 <= validation_fraction < 1:
        raise InputError(f"validation_fraction must be at least 0 and below 1, not {validation_fraction}.")
    _check_shape(img_size, channels, max_side)
    stated = as_value_range(value_range)
    found = list_source(source, allow_missing=skip_corrupt, labels=labels)
    plan = plan_splits(found, str(source), validation_fraction, seed)

    size: Size | None = None if img_size is None else (img_size[0], img_size[1])
    size_origin = None
    if size is None and max_side is not None:
        size = choose_size(list(dict.fromkeys(part.images for part in plan.selections)), max_side)
    if size is None:
        size, size_origin = first_size(plan.selections[0].images, skip_corrupt, str(source), stated)
    stacker = Stacker(plan.selections, size, size_origin, channels, skip_corrupt, stated)
    if stacker.most_bytes() > host_budget():
        stack = cached_stack(stacker, source)
    else:
        stack = stacker.fill(lambda shape: np.empty(shape, dtype=np.uint8))

    notes = list(dict.fromkeys(note for listing in found.values() for note in listing.warnings))
    unused = [name for name, listing in found.items() if listing.labels is None]
    notes += [f"The {name} images of {source} have no labels, so they are not used." for name in unused]
    splits = _slice(stack, plan, notes, str(source))
    return replace(splits, labels_from=describe_labels(found), other_readings=describe_other_readings(found))


def preview_training(
    source: str | Path, *, labels: str | None = None, groups: str | None = None, skip_corrupt: bool = False
) -> tuple[np.ndarray, Size | None]:
    found = list_source(source, allow_missing=skip_corrupt, labels=labels)
    train = plan_splits(found, str(source), 0.0, DEFAULT_SEED).selections[0]
    return train.labels, choose_size([train.images], 1 << 16)


def is_lopsided(labels: np.ndarray | torch.Tensor) -> bool:
    counts = np.unique(np.asarray(labels), return_counts=True)[1]
    return bool(counts.max() >= LOPSIDED_RATIO * counts.min())


def _check_shape(img_size: Size | None, channels: int | None, max_side: int | None) -> None:
    if img_size is not None:
        if not isinstance(img_size, tuple | list) or len(img_size) != 2 or min(img_size) < 1:
            raise InputError(f"img_size must be a positive height and width, not {img_size}.")
        check_pixel_count(img_size, "img_size")
    if channels not in (None, 1, 3):
        raise InputError(f"channels must be 1 or 3, not {channels}.")
    if max_side is not None and max_side < 1:
        raise InputError(f"max_side must be at least 1, not {max_side}.")


# The one size that training gives all images.


def choose_size(sources: Sequence[StoredImages], max_side: int) -> Size | None:
    """The median aspect at the median longer side, or at `max_side` if that is less."""
    total = sum(map(len, sources))
    sizes = []
    for images in sources:
        count = min(len(images), -(-_MOST_HEADERS * len(images) // total))
        sizes += images.sizes(np.arange(count) * len(images) // count)
    if not sizes:
        return None
    heights, widths = np.array(sizes).T
    # Medians that some image has, so that a set of portraits and landscapes gets one of the two shapes.
    aspect = float(np.quantile(widths / heights, 0.5, method="higher"))
    longer = min(max_side, int(np.quantile(np.maximum(heights, widths), 0.5, method="lower")))
    shorter = max(1, round(longer / max(aspect, 1 / aspect)))
    return (shorter, longer) if aspect >= 1 else (longer, shorter)


def first_size(
    images: StoredImages, skip_corrupt: bool, source: str, value_range: ValueRange | None = None
) -> tuple[Size, str]:
    """The size of the first readable image, and where that image is."""
    scale = Scale(value_range)
    for rows, pixels in images.read(
        np.arange(len(images)), (lambda _: None) if skip_corrupt else None, scale
    ):
        return (pixels.shape[2], pixels.shape[3]), images.origin(int(rows[0]))
    problem = f"None of the training images of {source} is readable, such as {images.origin(0)}."
    raise InputError(" ".join([problem, *scale.warnings()]))


def size_error(first: str, first_size: Sequence[int], other: str, other_size: Sequence[int]) -> InputError:
    return InputError(
        f"Image sizes differ: {first} is {first_size[0]}x{first_size[1]} (height x width) but {other} is "
        f"{other_size[0]}x{other_size[1]}. Set data.img_size to resize all images."
    )


# All images in one array, ordered so that each split is a slice of it and not a copy.


class Stack(NamedTuple):
    images: np.ndarray
    skipped: list[int]  # The positions that unreadable images would have had.
    warnings: list[str]
    originals: np.ndarray  # An `ORIGINAL` for each image.


@dataclass(frozen=True, eq=False)
class Stacker:
    """Reads `selections` one after another into uint8 NCHW.

    `size_origin` names the image that `size` came from, if other sizes are an error and not resized.
    Without `channels` the stack has one channel, unless an image has colour or an array has three.
    """

    selections: Sequence[Selection]
    size: Size
    size_origin: str | None
    channels: int | None
    skip_corrupt: bool
    value_range: ValueRange | None = None

    def __len__(self) -> int:
        return sum(len(selection.rows) for selection in self.selections)

    def most_bytes(self) -> int:
        channels = self.channels or max(selection.images.channels or 3 for selection in self.selections)
        return len(self) * channels * self.size[0] * self.size[1]

    def fingerprint(self) -> str:
        """A hash of all that the stack depends on. It reads the files: their times can lie."""
        settings = (self.size, self.size_origin is None, self.channels, self.skip_corrupt, self.value_range)
        libraries = (PIL.__version__, torch.__version__, find_spec("pillow_heif") is None)
        digest = hashlib.sha256(repr((_PIXELS_VERSION, libraries, settings)).encode())
        for images, positions in self._positions().items():
            digest.update(positions.tobytes())
            for part in images.digests():
                digest.update(part)
        return digest.hexdigest()

    def fill(self, allocate: Allocate) -> Stack:
        channels = self.channels or max(selection.images.channels or 1 for selection in self.selections)
        stack = allocate((len(self), channels, *self.size))
        written, scale = np.zeros(len(self), dtype=bool), Scale(self.value_range)
        originals = np.zeros(len(self), ORIGINAL)
        with tqdm(desc="Reading images", total=len(self), delay=2, leave=False, disable=None) as progress:
            for images, positions in self._positions().items():
                skip = (lambda _: None) if self.skip_corrupt else None
                for rows, block in images.read(np.arange(len(images)), skip, scale):
                    originals["fingerprint"][positions[rows]] = fingerprints(block)
                    originals["size"][positions[rows]] = block.shape[1:]
                    block = self._fit(block, stack.shape[1], partial(images.origin, int(rows[0])))
                    if block.shape[1] > stack.shape[1]:
                        grey, stack = stack, allocate((len(self), 3, *self.size))
                        _copy(grey, np.flatnonzero(written), stack, np.flatnonzero(written))
                        del grey
                    stack[positions[rows]], written[positions[rows]] = block, True
                    progress.update(len(rows))
        kept = np.flatnonzero(written)
        if len(kept) < len(self):
            _copy(stack, kept, stack, np.arange(len(kept)))
        return Stack(stack[: len(kept)], np.flatnonzero(~written).tolist(), scale.warnings(), originals[kept])

    def _fit(self, block: np.ndarray, channels: int, origin: Callable[[], str]) -> np.ndarray:
        if self.size_origin is not None and block.shape[2:] != self.size:
            raise size_error(self.size_origin, self.size, origin(), block.shape[2:])
        block = resize(to_uint8(block), self.size)
        if block.shape[1] <= channels:
            return block
        if self.channels == 1:
            return to_grey(block)
        return block[:, :1] if (block == block[:, :1]).all() else block

    def _positions(self) -> dict[StoredImages, np.ndarray]:
        """Where each row goes, so that a source that feeds several splits is still read once, in order."""
        positions: dict[StoredImages, np.ndarray] = {}
        start = 0
        for selection in self.selections:
            places = positions.setdefault(selection.images, np.zeros(len(selection.images), dtype=np.int64))
            places[selection.rows] = start + np.arange(len(selection.rows))
            start += len(selection.rows)
        return positions


def _copy(source: np.ndarray, rows: np.ndarray, target: np.ndarray, places: np.ndarray) -> None:
    """In pieces, as both arrays may be larger than memory."""
    step = max(1, _COPY_BYTES // target[0].size)
    for start in range(0, len(rows), step):
        target[places[start : start + step]] = source[rows[start : start + step]]


# Stacks that are too large for memory, kept on disk and memory-mapped.


def cached_stack(stacker: Stacker, source: str | Path) -> Stack:
    """What `stacker.fill` returns, as a read-only map. A source keeps a copy for each shape and range."""
    settings = (stacker.size, stacker.channels, *(stacker.value_range or ()))
    identity = ascii((str(Path(source).expanduser().resolve()), *settings))
    slot = cache_folder() / "decoded" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    entry = slot / stacker.fingerprint()
    try:
        slot.parent.mkdir(parents=True, exist_ok=True)
        # The other processes of a run wait, then share the copy.
        with exclusive(slot.with_suffix(".lock"), wait=True):
            if found := _open_cached(entry):
                return found
            shutil.rmtree(slot, ignore_errors=True)
            _build_cached(stacker, entry, source)
            found = _open_cached(entry)
            assert found is not None
            return found
    except OSError as error:
        raise InputError(
            f"The images of {source} need up to {stacker.most_bytes() / 1e6:,.0f} MB, too much for memory, "
            f"and cannot be cached in {slot.parent} ({error}). Set LIPSHIFT_DATA to a folder with room, or "
            "set a smaller data.img_size."
        ) from error


def _open_cached(entry: Path) -> Stack | None:
    try:
        manifest = json.loads((entry / _MANIFEST).read_text())
        shape = tuple(manifest["shape"])
        # A private writable map would count against the memory that the system is willing to promise.
        images = np.memmap(_pixel_file(entry, shape), np.uint8, "r", shape=shape)
        return Stack(images, manifest["skipped"], manifest["warnings"], np.load(entry / _ORIGINALS))
    except (FileNotFoundError, EOFError, ValueError, KeyError):  # Never built, or damaged since.
        return None


def _build_cached(stacker: Stacker, entry: Path, source: str | Path) -> None:
    entry.mkdir(parents=True, exist_ok=True)
    try:
        stack, skipped, notes, originals = stacker.fill(lambda shape: _allocate_cached(entry, shape))
        assert isinstance(stack, np.memmap)
        stack.flush()
        shape = stack.shape
        del stack
        for file in set(entry.iterdir()) - {_pixel_file(entry, shape)}:
            file.unlink()  # The grey stack that a colour image outgrew.
        if stacker.fingerprint() != entry.name:
            raise InputError(f"The files of {source} changed while they were read. Try again.")
        np.save(entry / _ORIGINALS, originals)
        # Written last: a build that is killed leaves no manifest, or one that does not parse.
        (entry / _MANIFEST).write_text(json.dumps({"shape": shape, "skipped": skipped, "warnings": notes}))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _allocate_cached(entry: Path, shape: tuple[int, ...]) -> np.ndarray:
    size, free = math.prod(shape), shutil.disk_usage(entry).free
    if size > free:
        raise OSError(f"only {free / 1e6:,.0f} MB are free")
    with _pixel_file(entry, shape).open("w+b") as file:
        if hasattr(os, "posix_fallocate"):  # A disk that fills up under a sparse map kills the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, np.uint8, "r+", shape=shape)


def _pixel_file(entry: Path, shape: tuple[int, ...]) -> Path:
    return entry / f"pixels-{shape[1]}.u8"


# The splits, with warnings about data that will train badly or flatter its results.


def _slice(stack: Stack, plan: Plan, notes: list[str], source: str) -> Splits:
    with ignoring_warnings("The given NumPy array is not writable"):
        images = torch.from_numpy(stack.images)
    ends = np.cumsum([len(selection.rows) for selection in plan.selections])
    is_kept = np.ones(ends[-1], dtype=bool)
    is_kept[stack.skipped] = False

    kept: dict[str, Selection] = {}
    names: list[str] = []
    titles = ("train", "validation", "test")
    for title, selection, mask in zip(titles, plan.selections, np.split(is_kept, ends[:-1]), strict=True):
        kept[title] = selection.where(mask)
        names += map(selection.images.name, selection.rows[~mask].tolist())
    if len(np.unique(kept["train"].labels)) < 2 or not len(kept["test"].rows):
        raise InputError(
            f"{source} has too few readable images: training needs 2 classes and a test image. "
            f"These cannot be read: {examples(names)}. {' '.join(stack.warnings)}".rstrip()
        )
    slices = images.split([len(selection.rows) for selection in kept.values()])
    parts = {
        title: ImageSet(pixels, torch.from_numpy(selection.labels), plan.classes)
        for (title, selection), pixels in zip(kept.items(), slices, strict=True)
    }
    notes += [*describe_skipped(names), *stack.warnings]
    notes += describe_duplicates(parts, lambda title, i: kept[title].images.origin(kept[title].rows[i]))
    notes += describe_classes(parts["train"])
    seen, test = np.split(stack.originals, [len(images) - len(parts["test"])])
    return Splits(
        parts["train"],
        parts["validation"],
        parts["test"],
        plan.test_name,
        tuple(notes),
        tuple(names),
        seen=seen["fingerprint"],
        test_originals=test,
        train_files=kept["train"],
    )


def describe_skipped(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"Skipped {_count(len(names), 'unreadable file')}: {examples(names)}."


def describe_classes(train: ImageSet) -> Iterator[str]:
    classes = train.classes
    counts = np.bincount(train.labels.numpy(), minlength=len(classes))
    if tiny := [f"{classes[label]!r} ({counts[label]})" for label in np.flatnonzero(counts < TINY_CLASS)]:
        subject = "1 class has" if len(tiny) == 1 else f"{len(tiny):,} classes have"
        yield (
            f"{subject} fewer than {TINY_CLASS} training images, too few to learn or to measure well: "
            f"{examples(tiny)}. Add images, or merge classes."
        )
    largest, smallest = counts.argmax(), np.where(counts > 0, counts, counts.max() + 1).argmin()
    if counts[largest] >= LOPSIDED_RATIO * counts[smallest]:
        yield (
            f"The classes are lopsided: {classes[largest]!r} has {counts[largest]:,} training images and "
            f"{classes[smallest]!r} has {counts[smallest]:,}. Always answering {classes[largest]!r} is right "
            f"for {counts[largest] / counts.sum():.0%} of them, so check the results of each class."
        )
    spellings = defaultdict(list)
    for name in classes:
        spellings[" ".join(name.casefold().split())].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        yield f"These count as different classes, but differ only in case or spaces: {examples(alike)}."


def describe_duplicates(parts: dict[str, ImageSet], origin: Callable[[str, int], str]) -> Iterator[str]:
    """Images with the same pixels in two splits. `origin` names an image, given its split and index."""
    images = {name: part.images.flatten(1).numpy() for name, part in parts.items()}
    probes = {name: _probe(rows) for name, rows in images.items()}
    for first, second in combinations(parts, 2):
        known = _hashes(images[first], np.isin(probes[first], probes[second], kind="sort"))
        index_of = {digest: index for index, digest in known}
        candidates = _hashes(images[second], np.isin(probes[second], probes[first], kind="sort"))
        if pairs := [(index_of[digest], index) for index, digest in candidates if digest in index_of]:
            yield (
                f"The {second} split has {_count(len(pairs), 'duplicate')} of {first} images, which can "
                f"flatter its results: {origin(second, pairs[0][1])} has the same pixels as "
                f"{origin(first, pairs[0][0])}. Remove the copies."
            )


def _probe(rows: np.ndarray) -> np.ndarray:
    """A number from the middle bytes of each image, so that few images need to be read whole."""
    start = max(0, rows.shape[1] - _PROBE_BYTES) // 2
    middle = rows[:, start : start + _PROBE_BYTES]
    weights = np.random.PCG64(0).random_raw(middle.shape[1])
    return np.einsum("ij,j->i", middle, weights)


def _hashes(rows: np.ndarray, chosen: np.ndarray) -> Iterator[tuple[int, bytes]]:
    return ((index, hashlib.sha256(rows[index].data).digest()) for index in np.flatnonzero(chosen).tolist())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
