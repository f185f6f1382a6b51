"""Stream a user's images as batches of the tensors that a model sees."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Sample, open_samples
from ..data.readers import NAMES
from ..data.readers.listing import UNSPLIT, anchored
from ..data.splits import HELD_OUT
from ..errors import InputError
from ..models import CertifiedModel, class_names
from .image_map import ImageMap
from .runs import Run


class Input(NamedTuple):
    name: str
    sha256: str
    """Of the original's decoded pixels."""
    true_label: int | None
    image_map: ImageMap
    pixels: Tensor


class Inputs:
    """A split of a source, or a seeded sample of `limit` of its images: the first few may share a class.

    Given the `run` that trained the model, its own data is read with its labels and, by default, without
    its training images. With `any_classes`, labels are the source's own and need not be the model's.
    """

    def __init__(
        self,
        model: CertifiedModel,
        source: str | Path,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        *,
        labels: str | None = None,
        run: Run | None = None,
        any_classes: bool = False,
    ) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"The limit must be at least 1; got {limit}")
        self._model, self._run = model, run
        if run and run.was_on(source):
            split, labels = split or (HELD_OUT if run.split == HELD_OUT else None), labels or run.labels
        self.samples = open_samples(
            source,
            split=split,
            classes=None if any_classes else class_names(model),
            skip_corrupt=skip_corrupt,
            value_range=model.value_range,
            labels=labels,
        )
        self.labels = anchored(labels, source)
        self.source = source if source in NAMES else Path(source).expanduser().absolute()
        self.limit = limit if limit and limit < len(self.samples) else None
        self.size = (model.in_chans, *model.img_size)
        self._whole = self.samples
        self._places: set[int] | None = None
        if self.limit:
            self.samples = self._whole.subset(self._sample())

    def __len__(self) -> int:
        return self.limit or len(self.samples)

    def __iter__(self) -> Iterator[Input]:
        for sample in self._chosen():
            image_map = map_between(tuple(sample.pixels.shape), self.size)
            yield Input(
                sample.name, pixel_digest(sample.pixels), sample.label, image_map, image_map(sample.pixels)
            )

    def caveat(self) -> str:
        """After a pass, give a sentence if the run's training images may have been among these."""
        samples = self.samples
        if not (self._run and samples.labelled):
            return ""
        # A sample does not meet every unreadable file, so its count says nothing.
        count = None if self.limit else len(samples) - len(samples.skipped)
        return self._run.caveat(self.source, samples.split, count)

    def training_images(self, limit: int, labelled: bool = False) -> "Inputs | None":
        """Give a sample of the run's training images, else of any train split beside these."""
        places = [(self._run.source, self._run.labels)] if self._run else []
        if self.samples.split not in ("train", UNSPLIT):
            places.append((str(self.source), self.labels))
        for source, labels in places:
            with suppress(InputError):
                found = Inputs(self._model, source, "train", limit, skip_corrupt=True, labels=labels)
                if found.samples.labelled or not labelled:
                    return found
        return None

    def batches(self, count: int) -> Iterator[tuple[list[Input], Tensor]]:
        """Yield up to `count` images at a time, with their float64 pixels stacked."""
        stream, found = iter(self), False
        while batch := list(islice(stream, count)):
            found = True
            yield batch, torch.stack([item.pixels for item in batch])
        if not found:
            what = f"The sample of {self.source}" if self.limit else self.source
            raise InputError(" ".join([f"{what} holds no readable image.", *self.samples.warnings]))

    def sample_after_skipping(self) -> None:
        """Count places among the readable images, as earlier certificates did. That decodes them all."""
        self.samples, self._places = self._whole, set(self._sample().tolist())

    def _sample(self) -> np.ndarray:
        # NumPy keeps raw bits stable across versions but not shuffles, and certificates refer to this sample.
        return np.random.PCG64(0).random_raw(len(self._whole)).argsort()[: self.limit]

    def _chosen(self) -> Iterator[Sample]:
        if self._places is None:
            return iter(self.samples)
        return (sample for index, sample in enumerate(self.samples) if index in self._places)


map_between = lru_cache(maxsize=32)(ImageMap)


def pixel_digest(pixels: Tensor) -> str:
    digest = hashlib.sha256(f"{pixels.dtype}{list(pixels.shape)}".encode())
    digest.update(np.ascontiguousarray(pixels.numpy()).data)
    return digest.hexdigest()
