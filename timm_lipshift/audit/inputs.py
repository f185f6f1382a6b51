"""Choose the images to measure, and stream them at a model's size."""

from collections.abc import Container, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import EARLIER_CUT, HELD_OUT, NAMES, UNSPLIT, Samples, anchored, open_samples
from ..data.fingerprints import pixel_digest
from ..errors import InputError
from ..models import class_names
from ..proof import Certifiable
from .image_map import ImageMap, map_between
from .intervals import seeded_order
from .results import RunResults
from .seen import in_trained_groups, included_text, left_out_text, parted_text, seen_by, unchecked_text


class Input(NamedTuple):
    name: str
    sha256: str
    """Of the original's decoded pixels."""
    true_label: int | None
    group: int | None
    image_map: ImageMap
    pixels: Tensor


class Inputs:
    """A split of a source, or a seeded sample of `limit` of its images: the first few may share a class.

    Given the `run` that trained the model, its own data is read with its labels and groups and, by default,
    without its training images. With `any_classes`, labels are the source's own, not the model's.

    Images that the model saw in training, and the rest of their groups, are left out of a held-out split.
    So they are of labelled data without splits, if no split is named and any other image remains. With
    `keep_seen` they stay.
    """

    def __init__(
        self,
        model: Certifiable,
        source: str | Path,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        *,
        labels: str | None = None,
        groups: str | None = None,
        run: RunResults | None = None,
        any_classes: bool = False,
        keep_seen: bool = False,
    ) -> None:
        self._model, self._run = model, run
        if run and run.was_on(source):
            split, labels = split or (HELD_OUT if run.split == HELD_OUT else None), labels or run.labels
            groups = groups or run.groups or EARLIER_CUT
        self.samples = open_samples(
            source,
            split=split,
            classes=None if any_classes else class_names(model),
            skip_corrupt=skip_corrupt,
            value_range=model.value_range,
            labels=labels,
            groups=groups,
        )
        self.labels, self.groups = anchored(labels, source), groups or "auto"
        self.source = source if source in NAMES else Path(source).expanduser().absolute()
        self.size = (model.in_chans, *model.img_size)
        self.seen, self.left_out, self._included = seen_by(model), 0, 0
        self._left_out_groups = False
        self._seen_samples: Samples | None = None
        self._claims_unseen = self.samples.split == HELD_OUT
        if self._claims_unseen and not keep_seen:
            self.leave_out_seen()
        elif not (keep_seen or split) and self.samples.split == UNSPLIT and self.samples.labelled:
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
        is_seen = np.array([name in names for name in pool.names()])
        self._seen_samples = pool.subset(np.flatnonzero(is_seen))
        # Another photo of a part that it trained on is no new part.
        is_known = is_seen if pool.groups is None else np.isin(pool.groups, pool.groups[is_seen])
        self._leave_out(pool, is_known, with_groups=bool(is_known.sum() > is_seen.sum()))

    def _leave_out_groups_of_other_splits(self) -> None:
        samples, is_own = self.samples, self._run and self._run.was_on(self.source)
        if samples.groups is None or not (self.seen or is_own):
            return
        read = partial(
            open_samples, self.source, value_range=samples.value_range, labels=self.labels, groups=self.groups
        )
        if names := in_trained_groups(read, samples.split, self.seen):
            self._leave_out(samples, np.array([name in names for name in samples.names()]), with_groups=True)

    def _leave_out(self, pool: Samples, is_known: np.ndarray, with_groups: bool) -> None:
        if is_known.all():
            also = ", or share a group with one" if with_groups else ""
            raise InputError(f"All {len(pool):,} of these images are training images{also}. Use new ones")
        self.samples = pool.subset(np.flatnonzero(~is_known))
        self.left_out += int(is_known.sum())
        self._left_out_groups |= with_groups

    def take_sample(self, limit: int | None, by_group: bool = False) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"The limit must be at least 1; got {limit}")
        self._whole = self.samples
        self.limit = limit if limit and limit < len(self.samples) else None
        if self.limit:
            self.samples = self._whole.subset(self._sample(self._whole.groups if by_group else None))

    def choose_for_guarantee(self, limit: int | None) -> None:
        """Join copies into groups, keep only groups that the model did not see, and sample whole groups."""
        self._leave_out_groups_of_other_splits()
        self.samples, self._claims_unseen = self.samples.with_copies_grouped(), True
        self.leave_out_seen()
        self.take_sample(limit, by_group=True)

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Input]:
        self._included = 0
        for sample in self.samples:
            image_map = map_between(tuple(sample.pixels.shape), self.size)
            digest = pixel_digest(sample.pixels)
            self._included += digest in (self.seen or ())
            yield Input(sample.name, digest, sample.label, sample.group, image_map, image_map(sample.pixels))

    def caveat(self) -> str:
        """After a pass, say how many training images were left out, and if any were or may be among these."""
        samples, found = self.samples, [left_out_text(self.left_out, self._left_out_groups)]
        if samples.labelled:
            found += [included_text(self._included), self.doubt()]
            found.append(unchecked_text(self.seen) if self._claims_unseen else "")
        return ". ".join(filter(None, found))

    def doubt(self) -> str:
        """After a pass, say what speaks against these images being held out, where no fingerprints decide."""
        is_earlier_cut = self.groups == EARLIER_CUT and self.samples.split == HELD_OUT
        if is_earlier_cut and (text := parted_text(self.source, self.labels, self._whole.names())):
            return text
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
        places = [(run.source, run.labels, run.groups or EARLIER_CUT)] if (run := self._run) else []
        if self.samples.split not in ("train", UNSPLIT):
            places.append((str(self.source), self.labels, self.groups))
        for source, labels, groups in places:
            with suppress(InputError):
                found = Inputs(self._model, source, "train", limit, True, labels=labels, groups=groups)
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

    def _sample(self, groups: np.ndarray | None = None) -> np.ndarray:
        order = seeded_order(len(self._whole))
        if groups is not None:  # a sample of images would favour the large groups
            numbers, places = np.unique(groups[order], return_inverse=True)
            order = order[seeded_order(len(numbers))[places].argsort(kind="stable")]
        return order[: self.limit]
