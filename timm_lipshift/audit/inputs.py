"""From a user's files to batches of the tensors that a model sees, by a linear map with a proven norm."""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..bounds import Enclosure, WorstCase, matrix_norm, product_up
from ..bounds.arithmetic import gamma
from ..data import LUMA, Samples, open_samples
from ..data.fingerprints import pixel_digest
from ..data.readers import NAMES
from ..data.readers.listing import UNSPLIT, anchored
from ..data.splits import HELD_OUT
from ..errors import InputError
from ..models import CertifiedModel, class_names
from .results import RunResults
from .seen import included_text, left_out_text, seen_by, unchecked_text


class ImageMap:
    """Resize (antialiased, bilinear) and convert channels, in float64, with no rounding to whole levels.

    Both sizes are (channels, height, width). The map is the product of three stored matrices, one an axis.
    As computed, it errs by at most `error`, and lengthens a change by at most `gain`.
    """

    def __init__(self, original: Sequence[int], target: Sequence[int]) -> None:
        self.original, self.target = tuple(original), tuple(target)
        self.channels = _channel_matrix(original[0], target[0])
        self.rows, self.columns = map(_triangle_filter, original[1:], target[1:])
        self.norm, self._rounding = 1.0, WorstCase()
        if self.original != self.target:
            matrices = (self.channels, self.rows, self.columns)
            self.norm = product_up(matrix_norm(Enclosure.exact(matrix)) for matrix in matrices)
            # No entry is negative, so on absolute values the map is itself.
            self._rounding = WorstCase(sum(original) + 2, self.norm)
        self.gain = self.norm + self._rounding.slope
        self.error = self._rounding.slope * math.sqrt(math.prod(self.original)) + self._rounding.floor

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map one CHW image, uint8 or floats in [0, 1], to float64."""
        if pixels.shape != self.original:
            raise InputError(f"This map takes images of shape {self.original}, not {tuple(pixels.shape)}")
        levels = 255 if pixels.dtype == torch.uint8 else 1
        if self.original == self.target:
            return pixels.double() / levels
        planes = torch.stack([self.rows @ plane.double() @ self.columns.T for plane in pixels])
        return torch.tensordot(self.channels, planes, 1) / levels

    def original_radius(self, radius: float) -> float:
        """Turn a radius about the mapped image into one about the original's [0, 1] pixels."""
        if self.original == self.target:
            return radius
        down = 1 - gamma(4)
        # Twice the error: once for the image, once for its perturbed copy.
        return max(0.0, radius * down - 2 * self.error) / self.gain * down


map_between = lru_cache(maxsize=32)(ImageMap)


def float32_allowance(size: Sequence[int]) -> float:
    """What comes off a radius when mapped pixels are rounded to float32, which moves each by 2^-25.

    That counts for the image and for its perturbed copy. As much again covers the float64 scaling.
    """
    return 2.0**-23 * math.sqrt(math.prod(size))


def _channel_matrix(inputs: int, outputs: int) -> Tensor:
    if inputs == outputs:
        return torch.eye(inputs, dtype=torch.float64)
    if (inputs, outputs) == (1, 3):
        return torch.ones(3, 1, dtype=torch.float64)
    if (inputs, outputs) == (3, 1):
        return torch.tensor([LUMA], dtype=torch.float64)
    raise InputError(f"The model takes {outputs} channels, which images of {inputs} do not convert to")


def _triangle_filter(inputs: int, outputs: int) -> Tensor:
    """The matrix of `F.interpolate(mode="bilinear", antialias=True)` along one axis."""
    step = inputs / outputs
    centres = (torch.arange(outputs, dtype=torch.float64)[:, None] + 0.5) * step
    distances = (torch.arange(inputs, dtype=torch.float64) + 0.5 - centres).abs()
    taps = (1 - distances / max(step, 1)).clamp_min(0)
    return taps / taps.sum(1, keepdim=True)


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

    Images that the model saw in training are left out if `unseen` is true. By default they are left out of
    a held-out split, and of labelled data without splits if no split is named and any other image remains.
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
        run: RunResults | None = None,
        any_classes: bool = False,
        unseen: bool | None = None,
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
        self.size = (model.in_chans, *model.img_size)
        self.seen, self.left_out, self._included = seen_by(model), 0, 0
        self._seen_samples: Samples | None = None
        self._claims_unseen = self.samples.split == HELD_OUT or bool(unseen)
        if self._claims_unseen and unseen is not False:
            self.leave_out_seen()
        elif unseen is None and not split and self.samples.split == UNSPLIT and self.samples.labelled:
            with suppress(InputError):  # all were seen, and the caveat says so
                self.leave_out_seen()
        self.take_sample(limit)

    def leave_out_seen(self) -> None:
        if not (self.seen and (names := self.samples.names_of(self.seen))):
            return
        pool = self.samples.uncut()
        if len(pool) > len(self.samples):
            # The data has changed, and the cut with it. What is left of the cut would favour some classes.
            names = pool.names_of(self.seen)
        if not len(others := pool.without(names)):
            raise InputError(f"All {len(pool):,} of these images are training images. Use new ones")
        self._seen_samples = pool.without(set(others.names()))
        self.samples, self.left_out = others, len(pool) - len(others)

    def take_sample(self, limit: int | None) -> None:
        self._whole = self.samples
        self.limit = limit if limit and limit < len(self.samples) else None
        if self.limit:
            self.samples = self._whole.subset(self._sample())

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Input]:
        self._included = 0
        for sample in self.samples:
            image_map = map_between(tuple(sample.pixels.shape), self.size)
            digest = pixel_digest(sample.pixels)
            self._included += digest in (self.seen or ())
            yield Input(sample.name, digest, sample.label, image_map, image_map(sample.pixels))

    def caveat(self) -> str:
        """After a pass, say how many training images were left out, and if any were or may be among these."""
        samples, found = self.samples, [left_out_text(self.left_out)]
        if samples.labelled:
            found += [included_text(self._included), self.doubt()]
            found.append(unchecked_text(self.seen) if self._claims_unseen else "")
        return ". ".join(filter(None, found))

    def doubt(self) -> str:
        """After a pass, give what the run's records suggest where there are no fingerprints to decide by."""
        if self.seen or not self._run:
            return ""
        # A sample does not meet every unreadable file, so its count says nothing.
        count = None if self.limit else len(self.samples) - len(self.samples.skipped)
        return self._run.caveat(self.source, self.samples.split, count)

    def training_images(self, limit: int, labelled: bool = False) -> "Inputs | None":
        """Give a sample of the training images: those left out, the run's, or a train split beside these."""
        if self._seen_samples and self.left_out >= len(self._whole):  # fewer are stray copies
            found = copy(self)
            found.samples = self._seen_samples
            found.take_sample(limit)
            return found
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

    def sample_after_skipping(self, skipped: Container[str] = ()) -> None:
        """Count places among the images that were not `skipped`, as earlier certificates did."""
        readable, places = self._whole.without(skipped), self._sample()
        self.samples = readable.subset(places[places < len(readable)])

    def _sample(self) -> np.ndarray:
        # NumPy keeps raw bits stable across versions but not shuffles, and certificates refer to this sample.
        return np.random.PCG64(0).random_raw(len(self._whole)).argsort()[: self.limit]
