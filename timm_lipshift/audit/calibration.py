"""Measure, on held-out images, what a rule for abstaining would do, and choose one."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from ..data.readers.listing import UNSPLIT
from ..data.splits import HELD_OUT
from ..errors import CheckFailedError, InputError
from ..models import CertifiedModel
from .abstention import (
    FEWEST_IMAGES,
    Abstention,
    Description,
    NoveltyCheck,
    NoveltyScore,
    fit_check,
    model_digest,
    unrelated_crops,
)
from .certification import Certification
from .figures import share_text
from .inputs import Inputs
from .metrics import confidence_interval

# What abstaining below a radius buys, and a threshold whose accuracy is guaranteed.

CONFIDENCE = 0.95
_SHARES = (0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)
# Each row, with those for 0 and eps, takes an equal part of the risk. So any may be picked after seeing all.
_RISK = (1 - CONFIDENCE) / (len(_SHARES) + 2)


class ThresholdRow(NamedTuple):
    """Of so many `images`, those `answered` have a radius above `threshold`."""

    threshold: float
    images: int
    answered: int
    right: int

    @property
    def share(self) -> float:
        return self.answered / self.images

    @property
    def share_interval(self) -> list[float]:
        return confidence_interval(self.answered, self.images)

    @property
    def accuracy(self) -> float:
        return self.right / self.answered

    @property
    def accuracy_interval(self) -> list[float]:
        return confidence_interval(self.right, self.answered)

    @property
    def guaranteed(self) -> float:
        """A lower limit on the accuracy of future answers. With `CONFIDENCE`, all rows' hold at once."""
        return float(betaincinv(self.right, self.answered - self.right + 1, _RISK)) if self.right else 0.0


def threshold_table(radii: Sequence[float], right: Sequence[bool], eps: float) -> list[ThresholdRow]:
    """Give a row for 0, for `eps`, and for radii at fixed ranks.

    No label enters a threshold, so the images above it are a fair sample of all images above it.
    """
    ranked = sorted(radii, reverse=True)
    thresholds = {0.0, eps, *(ranked[int(share * len(ranked))] for share in _SHARES)}
    rows = (row_at(threshold, radii, right) for threshold in sorted(thresholds))
    return [row for row in rows if row.answered]


def row_at(threshold: float, radii: Sequence[float], right: Sequence[bool]) -> ThresholdRow:
    answered = np.array(radii) > threshold
    return ThresholdRow(threshold, len(radii), int(answered.sum()), int(np.array(right)[answered].sum()))


def row_for(target: float, table: Sequence[ThresholdRow]) -> ThresholdRow:
    """Give the row that answers most while its accuracy is guaranteed to reach `target`."""
    for row in table:
        if row.guaranteed >= target:
            return row
    needed, best = math.ceil(math.log(_RISK) / math.log(target)), max([0, *(r.guaranteed for r in table)])
    most = table[0].answered if table else 0
    if most < needed:
        cause = f"There are too few images: that takes {needed:,} answers with none wrong, and has {most:,}"
    elif any(row.accuracy > target for row in table):
        cause = "Some thresholds reach it on these images, but there are too few images to be sure"
    else:
        cause = "No threshold exceeds it on these images, so it takes a better model"
    raise CheckFailedError(
        f"An accuracy of {100 * target:g}% cannot be guaranteed. {cause}. "
        f"The most that can is {share_text(best)}"
    )


# The pass over held-out images.

_MOST_IMAGES = 6000
_MOST_SHARED = 0.05  # public sets have a few duplicates
_USE_OTHERS = "They would flatter the answers: use a held-out or test split, or new images"


class Flagged(NamedTuple):
    flagged: int
    images: int


class Calibration:
    """One pass over labelled images, less those that the model saw. Read `table`, then call `rule`.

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
            model, data, split=split, limit=limit, skip_corrupt=skip_corrupt, labels=labels, unseen=True
        )
        self.model, inputs = certification.model, certification.inputs
        _require_held_out(certification, data)
        familiar = self._open(like, "--like") if like else inputs.training_images(_MOST_IMAGES)
        others = (item.pixels for item in self._open(unlike, "--unlike")) if unlike else None

        describe, images, descriptions = Description(inputs.size), [], []
        for image, pixels in certification.with_pixels():
            images.append(image)
            descriptions.append(describe(pixels[None]))
        self.novelty: NoveltyCheck | None = None
        self.why_no_check = "the training images were not found. Name them with --like"
        if familiar is not None:
            self._fit(
                familiar, {image.sha256 for image in images}, are_training_images=not (like or inputs.seen)
            )
        flags, self.hits = [False] * len(images), Flagged(0, 0)
        if self.novelty:
            score = NoveltyScore(self.novelty, inputs.size)
            flags = (score.of(torch.cat(descriptions)) > 1).tolist()
            self.hits = _count_flagged(score, others or unrelated_crops(inputs.size))
        self.false_alarms = Flagged(sum(flags), len(images))
        self._radii = [0.0 if flag else image.radius for image, flag in zip(images, flags, strict=True)]
        self._right = [image.label == image.true_label for image in images]
        self.table = threshold_table(self._radii, self._right, certification.radii[0])

    def rule(self, target: float | None = None, threshold: float | None = None) -> Abstention:
        """Give the rule for a `target` accuracy, or raise `CheckFailedError`; or that for a `threshold`."""
        if target is not None and threshold is None and 0 < target < 1:
            inputs = self.certification.inputs
            if inputs.samples.split == HELD_OUT and (caveat := inputs.doubt()):
                raise InputError(f"No accuracy can be guaranteed. {caveat}")
            row = row_for(target, self.table)
        elif target is None and threshold is not None and 0 <= threshold < math.inf:
            row = row_at(float(threshold), self._radii, self._right)
        else:
            raise InputError("Give a target between 0 and 1, or else a finite threshold, zero or more")
        return Abstention(
            model_sha256=model_digest(self.model),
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

    def _fit(self, familiar: Inputs, held_out: set[str], are_training_images: bool) -> None:
        """The guarantee needs a check that has not seen the `held_out` images."""
        describe, descriptions, shared = Description(familiar.size), [], 0
        for item in familiar:
            if item.sha256 in held_out:
                shared += 1
            else:
                descriptions.append(describe(item.pixels[None]))
        if are_training_images and shared > _MOST_SHARED * min(len(held_out), len(familiar)):
            raise InputError(f"At least {shared:,} of these images are training images. {_USE_OTHERS}")
        if len(descriptions) < FEWEST_IMAGES:
            self.why_no_check = f"it takes {FEWEST_IMAGES} other images, and there are {len(descriptions)}"
        else:
            self.novelty, self.why_no_check = fit_check(torch.cat(descriptions)), ""


def _require_held_out(certification: Certification, data: str | Path) -> None:
    samples, run = certification.inputs.samples, certification.run
    if not samples.labelled:
        raise InputError(f"{data} has no labels, so nothing says which answers are right")
    is_own = samples.split == UNSPLIT and run and run.was_on(data)
    if samples.split == "train" or (is_own and not certification.inputs.seen):
        raise InputError(f"Split '{samples.split}' holds training images. {_USE_OTHERS}")


def _count_flagged(score: NoveltyScore, images: Iterable[Tensor]) -> Flagged:
    stream, scores = iter(images), list[float]()
    while batch := list(islice(stream, 100)):
        scores += score(torch.stack(batch)).tolist()
    return Flagged(sum(value > 1 for value in scores), len(scores))
