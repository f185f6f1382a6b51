"""What a teacher leaves to a run: model-labelled images and a record. Resuming needs nothing else of it."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data import GeneratedSet, ImageSet
from ..data.readers.listing import examples
from ..data.readers.npz import map_array
from ..errors import InputError
from ..teaching.selection import JoinedSet, evened
from . import folder
from .config import DataConfig

FILE = "model-labelled.npz"
REASONS = {
    "unreadable": "unreadable",
    "held_out_copies": "copies of validation or test images",
    "training_copies": "copies of training images",
    "foreign": "foreign (unlike the labelled images)",
    "doubtful": "doubtful",
    "surplus": "surplus in the largest classes",
}


class Lesson(NamedTuple):
    """`record` goes into the checkpoint and `results.json`. There may have been nothing to label."""

    record: dict[str, Any]
    images: ImageSet | None

    def joined(
        self, generated: GeneratedSet | None, train: ImageSet, data: DataConfig
    ) -> GeneratedSet | None:
        """All that the run mixes into its real images."""
        if self.images is None:
            return generated
        even = evened(self.images, train)
        return JoinedSet(generated, even) if generated and not relabels(data) else even

    def save(self, output: Path) -> None:
        """In the layout of a generated set, so that other runs can take it as `--generated`."""
        if self.images is not None:
            with folder.replacing(output, output / FILE) as draft:
                np.savez(
                    draft,
                    image=self.images.images.permute(0, 2, 3, 1).numpy(),
                    label=self.images.labels.numpy(),
                    classes=np.array(self.images.classes),
                    provenance=json.dumps({"format_version": 1, **self.record}),
                )


def relabels(data: DataConfig) -> bool:
    """A teacher that has no unlabelled images labels the generated ones afresh."""
    return bool(data.teacher and data.generated and not data.unlabelled)


def recall(output: Path, record: dict[str, Any] | None, train: ImageSet) -> Lesson | None:
    if record is None or not record["kept"]:
        return None if record is None else Lesson(record, None)
    path = output / FILE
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
    return Lesson(record, ImageSet(images, torch.tensor(map_array(path, "label")), train.classes))


def describe(record: Mapping[str, Any], classes: Sequence[str]) -> Iterator[str]:
    counts = record["kept_by_class"]
    yield (
        f"Kept {record['kept']:,} of the {record['images']:,} images of {record['source']}, model-labelled: "
        f"{min(counts):,} to {max(counts):,} a class. Training draws the classes evenly."
    )
    if dropped := list(describe_dropped(record["dropped"])):
        yield f"Dropped: {', '.join(dropped)}."
    if absent := [repr(name) for name, count in zip(classes, counts, strict=True) if not count]:
        yield f"Warning: none was kept for {examples(absent)}. The labelled images stand in for them."


def describe_dropped(dropped: Mapping[str, int]) -> Iterator[str]:
    return (f"{dropped[reason]:,} {words}" for reason, words in REASONS.items() if dropped[reason])
