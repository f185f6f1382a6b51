"""Measure, on held-out images, what a rule for abstaining would do, and choose one."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.listing import UNSPLIT
from ..errors import InputError
from ..models import CertifiedModel
from .abstention import Abstention
from .certification import Certification
from .inputs import Inputs
from .novelty import FEWEST_IMAGES, Description, NoveltyCheck, NoveltyScore, fit_check, unrelated_crops
from .thresholds import row_at, row_for, threshold_table

_MOST_IMAGES = 6000


class Flagged(NamedTuple):
    flagged: int
    images: int


class Calibration:
    """One pass over labelled images that the model has not been trained on. Read `table`, then call `rule`.

    The check for unfamiliar images is fitted to `like`, or else to the training images. Its `false_alarms`
    are counted on `data`, and its `hits` on `unlike`, or else on crops of two photographs. An image that it
    flags is never answered. Where no check can be fitted, `why_no_check` says so.
    """

    def __init__(
        self,
        model: str | Path | CertifiedModel,
        data: str | Path,
        *,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        labels: str | None = None,
        like: str | Path | None = None,
        unlike: str | Path | None = None,
    ) -> None:
        self.certification = certification = Certification(
            model, data, split=split, limit=limit, skip_corrupt=skip_corrupt, labels=labels
        )
        self.model, inputs = certification.model, certification.inputs
        _require_held_out(certification, data)
        self.novelty: NoveltyCheck | None = None
        self.why_no_check, self.hits, self.false_alarms = "", Flagged(0, 0), Flagged(0, 0)
        familiar = self._open(like, "--like") if like else inputs.training_images(_MOST_IMAGES)
        if familiar is None:
            self.why_no_check = "the training images were not found. Name them with --like"
        else:
            self._fit(familiar)
        score = NoveltyScore(self.novelty, inputs.size) if self.novelty else None
        if score:
            others = (item.pixels for item in self._open(unlike, "--unlike")) if unlike else None
            self.hits = _count_flagged(score, others or unrelated_crops(inputs.size))

        self._radii, self._right, flagged = list[float](), list[bool](), 0
        for image, pixels in certification.with_pixels():
            is_flagged = bool(score and score(pixels[None]) > 1)
            self._radii.append(0.0 if is_flagged else image.radius)
            self._right.append(image.label == image.true_label)
            flagged += is_flagged
        self.false_alarms = Flagged(flagged, len(self._radii))
        self.table = threshold_table(self._radii, self._right, certification.radii[0])

    def rule(self, target: float | None = None, threshold: float | None = None) -> Abstention:
        """Give the rule for a `target` accuracy, or raise `CheckFailedError`; or that for a `threshold`."""
        if target is not None and threshold is None and 0 < target < 1:
            row = row_for(target, self.table)
        elif target is None and threshold is not None and 0 <= threshold < math.inf:
            row = row_at(float(threshold), self._radii, self._right)
        else:
            raise InputError("Give a target between 0 and 1, or else a finite threshold, zero or more")
        return Abstention(
            weights_sha256=self.certification.header.model.sha256,
            input_size=list(self.certification.inputs.size),
            eps=self.certification.radii[0],
            guaranteed_accuracy=row.guaranteed if target else None,
            novelty=self.novelty,
            **row._asdict(),
        )

    def _open(self, source: str | Path, option: str) -> Inputs:
        try:
            return Inputs(self.model, source, UNSPLIT, _MOST_IMAGES, skip_corrupt=True, any_classes=True)
        except InputError as error:
            raise InputError(f"{option}: {error}") from None

    def _fit(self, familiar: Inputs) -> None:
        describe = Description(familiar.size)
        descriptions = torch.cat([describe(pixels) for _, pixels in familiar.batches(100)])
        if len(descriptions) < FEWEST_IMAGES:
            self.why_no_check = f"it takes {FEWEST_IMAGES} training images, and there are {len(descriptions)}"
        else:
            self.novelty = fit_check(descriptions)


def _require_held_out(certification: Certification, data: str | Path) -> None:
    samples, run = certification.inputs.samples, certification.run
    if not samples.labelled:
        raise InputError(f"{data} has no labels, so nothing says which answers are right")
    if run and run.was_on(data) and samples.split in ("train", UNSPLIT):
        raise InputError(
            f"Split '{samples.split}' holds the run's training images, which would make its answers look "
            f"better than they are. Use --split {run.split}, or new images"
        )


def _count_flagged(score: NoveltyScore, images: Iterable[Tensor]) -> Flagged:
    stream, scores = iter(images), list[float]()
    while batch := list(islice(stream, 100)):
        scores += score(torch.stack(batch)).tolist()
    return Flagged(sum(value > 1 for value in scores), len(scores))
