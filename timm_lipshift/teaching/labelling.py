"""Have a teacher label a run's extra images, and keep them so that resuming needs no teacher.

The processes share the chunks, and meet only on the host.
"""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..data import GeneratedSet, ImageSet, Splits, examples
from ..data.pixels import Scale, Size
from ..data.readers import list_images
from ..data.readers.npz import map_array
from ..data.splits import Selection
from ..data.stored import StoredImages
from ..errors import InputError
from ..models.value_range import as_value_range
from ..utils.distributed import World
from ..utils.terminal import printable_lines
from .generation import FORMAT, write_generated
from .pool import allocate, pool_of, read_chunks, shared_size
from .selection import CopyFinder, JoinedSet, Judge, evened, surplus
from .teacher import Teacher, cached_features, default_teacher, features_folder, first_of_each_class

_REASONS = {
    "unreadable": "unreadable",
    "held_out_copies": "copies of validation or test images",
    "training_copies": "copies of training images",
    "foreign": "foreign (unlike the labelled images)",
    "doubtful": "doubtful",
    "surplus": "surplus in the largest classes",
}

# A probe gains little from more labelled images than these.
_FITTED, _FITTED_PER_CLASS = {"cpu": 2_000, "cuda": 20_000}, 20
# A stopped run loses one chunk: seconds of work.
_CHUNK, _CHUNK_PIXELS = {"cpu": 256, "cuda": 8192}, 1 << 27
_KEPT = -1
_FATE = {reason: number for number, reason in enumerate(_REASONS)}


class Task(NamedTuple):
    """Which teacher labels which images. The fields are those of a config's `data`."""

    teacher: str | None
    teacher_side: int | None
    unlabelled: str | None
    generated: str | None
    drop_foreign: bool
    value_range: Sequence[float] | None

    @property
    def relabels(self) -> bool:
        """A teacher that has no unlabelled images labels the generated ones afresh."""
        return bool(self.teacher and self.generated and not self.unlabelled)


class PseudoLabels(NamedTuple):
    """`record` goes into the checkpoint and `results.json`. There may have been nothing to label."""

    record: dict[str, Any]
    images: ImageSet | None

    def joined(self, generated: GeneratedSet | None, train: ImageSet) -> GeneratedSet | None:
        """Give all that a run mixes into its real images."""
        if self.images is None:
            return generated
        even = evened(self.images, train)
        return JoinedSet(generated, even) if generated else even

    def write(self, path: Path) -> None:
        """Write the layout of a generated set, so that other runs can take it as `--generated`."""
        assert self.images is not None
        pixels, provenance = self.images.images.permute(0, 2, 3, 1), {"format_version": FORMAT, **self.record}
        write_generated(path, pixels.numpy(), self.images.labels.numpy(), self.images.classes, provenance)


def load_pseudo_labels(path: Path, record: dict[str, Any], train: ImageSet) -> PseudoLabels:
    if not record["kept"]:
        return PseudoLabels(record, None)
    if not path.is_file():
        raise InputError(
            f"Cannot resume without {path}, the images that the teacher labelled. Put it back, or start "
            "again in another --output"
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        warnings.filterwarnings("ignore", ".* has no images of")  # real images stand in for those
        GeneratedSet(path, like=train)  # for its checks
        images = torch.from_numpy(map_array(path, "image", random_access=True)).permute(0, 3, 1, 2)
    return PseudoLabels(record, ImageSet(images, torch.tensor(map_array(path, "label")), train.classes))


def teach(task: Task, splits: Splits, generated: GeneratedSet | None, world: World) -> PseudoLabels:
    """Every process must call this, outside `world.together`. Only the cache is written to."""
    with world.together():
        work = _Labelling(task, splits, generated, world)
        own = work.labelled_features()
    if len(set(world.gather((work.count, len(work.labelled.rows), work.chunk, work.teacher.identity())))) > 1:
        raise InputError("The processes disagree on the teacher or its images. Give every node the same ones")
    shared = world.gather(own)
    with world.together():
        judge = work.fit([chunk for chunks in shared for chunk in chunks])
        verdicts = work.judge_pool(judge)
    judged = world.gather(verdicts)
    with world.together():
        pseudo_labels = work.finish([chunk for chunks in judged for chunk in chunks])
    del work, judge
    torch.cuda.empty_cache()  # training decides by the free memory what to keep on the device
    return pseudo_labels


class _Labelling:
    def __init__(self, task: Task, splits: Splits, generated: GeneratedSet | None, world: World) -> None:
        self.task, self.splits, self.world = task, splits, world
        self.source = task.generated if task.relabels else task.unlabelled
        self.pool: list[StoredImages] = list_images(task.unlabelled) if task.unlabelled else []
        if generated and task.relabels:
            self.pool = pool_of(generated, str(self.source))
        self.count = sum(map(len, self.pool))
        device = world.device
        kind = "cuda" if device.type == "cuda" else "cpu"
        assert splits.train_files
        self.labelled = _to_fit(splits.train_files, _FITTED[kind])

        self.name = task.teacher or default_teacher()
        if not task.teacher:
            self._say(f"The teacher is {self.name}, which learnt without labels. --teacher names another.")
        self.teacher = Teacher(self.name, device, task.teacher_side)
        if not task.teacher_side:
            self.teacher.afford(self.count + len(self.labelled.rows))
        groups = [[self.labelled.images], *[self.pool] * bool(self.count)]
        self.size = shared_size(groups, self.teacher.size)
        self.channels, height, width = splits.train.images.shape[1:]
        self.student_size: Size = (height, width)
        largest = max(height * width, self.size[0] * self.size[1])
        self.chunk = max(min(_CHUNK[kind], _CHUNK_PIXELS // largest), 1)
        self.scale = Scale(as_value_range(task.value_range))
        self.fitted, self.pixels = 0, np.empty(0, np.uint8)
        self._say(
            f"The teacher works at {'x'.join(map(str, self.teacher.size))} (data.teacher_side sets that). "
            f"Its work is cached in {features_folder()}, so the same command never repeats it."
        )

    def labelled_features(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """This process's chunks, each with its places."""
        parts, own = [(self.labelled.images, self.labelled.rows)], []
        chunks = read_chunks(
            parts, [self.size], self.channels, Scale(as_value_range(self.task.value_range)), self.chunk
        )
        with self._bar("Fitting the teacher", len(self.labelled.rows)) as bar:
            for index, (places, (pixels,)) in enumerate(chunks):
                if index % self.world.size == self.world.rank:
                    own.append((places, cached_features(self.teacher, pixels).cpu().numpy()))
                bar.update(len(places))
        return own

    def fit(self, chunks: Sequence[tuple[np.ndarray, ...]]) -> Judge:
        places, features = _in_order(chunks)
        labels, self.fitted = torch.from_numpy(self.labelled.labels[places]), len(places)
        judge = Judge(self.teacher, torch.from_numpy(features), labels, self.splits.train.classes)
        accuracy, baseline = self.teacher.held_out_accuracy or 0, int(labels.bincount().max()) / len(labels)
        self._say(
            f"The teacher's held-out accuracy is {accuracy:.1%}, by cross-validation on {len(labels):,} "
            "training images."
        )
        if accuracy < baseline + (1 - baseline) / 4:
            self._say(
                f"Warning: always giving one answer would get {baseline:.1%}, so this teacher's labels may "
                "do harm. Try another --teacher, a larger data.teacher_side, or more labelled images."
            )
        return judge

    def judge_pool(self, judge: Judge) -> list[tuple[np.ndarray, ...]]:
        """Hold all images at the student's size. Give this process's places, labels, confidence and fates."""
        if not self.count:
            return []
        splits, device = self.splits, self.teacher.device
        own: list[tuple[np.ndarray, ...]] = []
        held_out = CopyFinder(torch.cat([splits.validation.images, splits.test.images]), device)
        training = CopyFinder(splits.train.images, device)
        self.pixels = allocate((self.count, *self.student_size, self.channels))
        parts = [(images, np.arange(len(images))) for images in self.pool]
        chunks = read_chunks(parts, [self.size, self.student_size], self.channels, self.scale, self.chunk)
        with self._bar("Labelling", self.count) as bar:
            for index, (places, (large, small)) in enumerate(chunks):
                self.pixels[places] = small.permute(0, 2, 3, 1).numpy()
                if index % self.world.size == self.world.rank:
                    judged = judge(cached_features(self.teacher, large))
                    marks: dict[str, Tensor] = {  # the first that applies is the reason
                        "held_out_copies": held_out(small),
                        "training_copies": training(small),
                        "foreign": judged.is_foreign & self.task.drop_foreign,
                        "doubtful": judged.is_doubtful,
                    }
                    fates = np.select(
                        [mark.numpy() for mark in marks.values()], [_FATE[key] for key in marks], _KEPT
                    )
                    own.append((places, judged.labels.numpy(), judged.confidence.numpy(), fates))
                bar.update(len(places))
        return own

    def finish(self, chunks: Sequence[tuple[np.ndarray, ...]]) -> PseudoLabels:
        record: dict[str, Any] = {
            "name": self.name,
            "is_local": self.name.startswith("local-dir:") or Path(self.name).expanduser().exists(),
            "weights_sha256": self.teacher.weights_sha256,
            "input_size": list(self.teacher.size),
            "fitted_images": self.fitted,
            "held_out_accuracy": self.teacher.held_out_accuracy,
            "labels": "model-labelled",
            "source": self.source,
            "images": self.count,
            "kept": 0,
        }
        if not self.source:
            self._say(
                "Warning: the teacher has no images to label, so it does not help this run. Give it some "
                "with --unlabelled PATH or --generated PATH."
            )
            return PseudoLabels(record, None)
        if not chunks:
            raise InputError(" ".join([f"{self.source} has no readable image.", *self.scale.warnings()]))
        places, labels, confidence, fates = _in_order(chunks)
        fit = np.flatnonzero(fates == _KEPT)
        fates[fit[surplus(labels[fit], confidence[fit])]] = _FATE["surplus"]
        dropped = {reason: int((fates == fate).sum()) for reason, fate in _FATE.items()}
        dropped["unreadable"] = self.count - len(places)
        places, labels, classes = places[fates == _KEPT], labels[fates == _KEPT], self.splits.train.classes
        if not len(places):
            remedy = " data.drop_foreign=false keeps unlike ones." * bool(dropped["foreign"])
            raise InputError(
                f"None of the {self.count:,} images of {self.source} can be used: "
                f"{', '.join(_describe_dropped(dropped))}. Give other images of your classes.{remedy}"
            )
        for start in range(0, len(places), self.chunk):  # in place: they may not fit in memory
            moved = self.pixels[places[start : start + self.chunk]]
            self.pixels[start : start + len(moved)] = moved
        counts = np.bincount(labels, minlength=len(classes)).tolist()
        record |= {"kept": len(places), "dropped": dropped, "kept_by_class": counts}
        warnings = [f"Warning: {warning}" for warning in self.scale.warnings()]
        self._say("\n".join([*_describe(record, classes), *warnings]))
        images = torch.from_numpy(self.pixels[: len(places)]).permute(0, 3, 1, 2)
        return PseudoLabels(record, ImageSet(images, torch.from_numpy(labels), classes))

    def _bar(self, description: str, total: int) -> tqdm:
        interval = 0.5 if sys.stderr.isatty() else 30
        return tqdm(
            desc=description,
            total=total,
            unit="image",
            delay=2,
            mininterval=interval,
            disable=not self.world.is_main,
        )

    def _say(self, text: str) -> None:
        if self.world.is_main:
            print(printable_lines(text), file=sys.stderr)


def _to_fit(train: Selection, most: int) -> Selection:
    """Take training images as their files hold them. A teacher never sees validation or test labels."""
    if len(train.rows) <= most:
        return train
    order = np.random.default_rng(0).permutation(len(train.rows))  # neighbouring files are often alike
    per_class = max(most // len(np.unique(train.labels)), _FITTED_PER_CLASS)
    is_chosen = np.zeros(len(order), dtype=bool)
    is_chosen[order[first_of_each_class(torch.from_numpy(train.labels[order]), per_class).numpy()]] = True
    return train.where(is_chosen)


def _in_order(chunks: Sequence[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """Join each field of the chunks, whose first field is their images' places."""
    ordered = sorted(chunks, key=lambda chunk: chunk[0][0])
    return [np.concatenate(field) for field in zip(*ordered, strict=True)]


def _describe(record: Mapping[str, Any], classes: Sequence[str]) -> Iterator[str]:
    counts = record["kept_by_class"]
    yield (
        f"Kept {record['kept']:,} of the {record['images']:,} images of {record['source']}, model-labelled: "
        f"{min(counts):,} to {max(counts):,} a class. Training draws the classes evenly."
    )
    if dropped := list(_describe_dropped(record["dropped"])):
        yield f"Dropped: {', '.join(dropped)}."
    if absent := [repr(name) for name, count in zip(classes, counts, strict=True) if not count]:
        yield f"Warning: none was kept for {examples(absent)}. The labelled images stand in for them."


def _describe_dropped(dropped: Mapping[str, int]) -> Iterator[str]:
    return (f"{dropped[reason]:,} {words}" for reason, words in _REASONS.items() if dropped[reason])
