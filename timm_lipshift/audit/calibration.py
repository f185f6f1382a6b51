"""Choose, on held-out images, when a model abstains and which candidates it lists."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import HELD_OUT, UNSPLIT
from ..errors import InputError
from ..proof import Certifiable
from .certification import Certification
from .coverage import choose_coverage
from .inputs import Inputs
from .novelty import FEWEST_IMAGES, Description, NoveltyCheck, Unfamiliar, fit_check, unrelated_crops
from .rules import Abstention, Coverage, model_digest
from .thresholds import independent, row_at, row_for, threshold_table

_MOST_IMAGES = 6000
_MOST_SHARED = 0.05  # public sets have a few duplicates
_USE_OTHERS = "They would flatter the answers: use a held-out or test split, or new images"


class Flagged(NamedTuple):
    flagged: int
    images: int


class Calibration:
    """One pass over labelled images, less those that the model saw. Read `table`, then call `rule`.

    The table and the rules count one seeded image from each group. `eps` is the size of the changes that
    `coverage_rule` allows for: by default a run's own, else 36/255. Where the images may not be held out,
    `doubt` says why, and then nothing is guaranteed, in the table or by a rule.

    The check for unfamiliar images is fitted to `like`, or else to the training images. Its `false_alarms`
    are counted on `data`, and its `hits` on `unlike`, or else on crops of two photographs. An image that it
    flags is never answered. Where no check can be fitted, `why_no_check` says so.
    """

    def __init__(
        self,
        model: str | Path | Certifiable,
        data: str | Path,
        *,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        labels: str | None = None,
        groups: str | None = None,
        eps: float | None = None,
        like: str | Path | None = None,
        unlike: str | Path | None = None,
    ) -> None:
        self.certification = certification = Certification(
            model,
            data,
            None if eps is None else [eps],
            split=split,
            skip_corrupt=skip_corrupt,
            labels=labels,
            groups=groups,
            keep_seen=True,
        )
        self.model, inputs = certification.model, certification.inputs
        inputs.choose_for_guarantee(limit)
        _require_held_out(certification, data)
        familiar = self._open(like, "--like") if like else inputs.training_images(_MOST_IMAGES)
        others = (item.pixels for item in self._open(unlike, "--unlike")) if unlike else None

        describe, images, descriptions = Description(inputs.size), [], []
        for batch in certification.batches():
            images += batch.images
            descriptions.append(describe(batch.pixels))
        self.doubt = inputs.doubt() if inputs.samples.split == HELD_OUT else ""
        self.novelty: NoveltyCheck | None = None
        self.why_no_check = "the training images were not found. Name them with --like"
        if familiar is not None:
            self._fit(
                familiar, {image.sha256 for image in images}, are_training_images=not (like or inputs.seen)
            )
        flags, self.hits = [False] * len(images), Flagged(0, 0)
        if self.novelty:
            check = Unfamiliar(self.novelty, inputs.size)
            flags = check.flags(torch.cat(descriptions)).tolist()
            self.hits = _count_flagged(check, others or unrelated_crops(inputs.size))
        places = independent(images)
        self.one_per_group = len(places) < len(images)
        self.false_alarms = Flagged(sum(flags[place] for place in places), len(places))
        # Such an image is answered at no threshold, like one of radius zero.
        self._radii = [0.0 if flags[place] else images[place].radius for place in places]
        self._right = [images[place].correct for place in places]
        self.table = threshold_table(self._radii, self._right, certification.radii[0])

    def rule(self, target: float | None = None, threshold: float | None = None) -> Abstention:
        """Give the rule for a `target` accuracy, or raise `CheckFailedError`; or that for a `threshold`."""
        if target is not None and threshold is None and 0 < target < 1:
            self._require_no_doubt("accuracy")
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
            one_per_group=self.one_per_group,
            **row._asdict(),
        )

    def coverage_rule(self, coverage: float) -> Coverage:
        """Give the rule whose lists hold the true class with that probability. It takes another pass."""
        if not 0 < coverage < 1:
            raise InputError(f"The coverage must lie between 0 and 1, such as 0.9; got {coverage!r}")
        self._require_no_doubt("coverage")
        certification = self.certification
        return choose_coverage(self.model, certification.inputs, float(coverage), certification.radii[0])

    def _require_no_doubt(self, what: str) -> None:
        if self.doubt:
            raise InputError(f"No {what} can be guaranteed. {self.doubt}")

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


def _count_flagged(check: Unfamiliar, images: Iterable[Tensor]) -> Flagged:
    stream, flags = iter(images), list[bool]()
    while batch := list(islice(stream, 100)):
        flags += check(torch.stack(batch)).tolist()
    return Flagged(sum(flags), len(flags))
