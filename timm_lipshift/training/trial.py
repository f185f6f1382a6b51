"""Short real runs, by which a recipe chooses between settings. They write nothing, and prove nothing."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..audit.metrics import predictions
from ..data import ImageSet, Splits, cut
from ..models import CertifiedModel
from . import runtime, state
from .config import with_values
from .loop import Trainer
from .plan import Plan

# A trial takes this share of the run's steps, within these numbers.
_SHARE, _STEPS, _LARGEST_BATCH = 0.05, (30, 150), 128
_LEAST_FINE_TUNING_STEPS = 10
_JUDGED, _MOST_LENT = (300, 1000), 0.25
_FALSE_ALARMS = 0.005


class Trial(NamedTuple):
    """The rows of the training split to learn from, in random order, and other images to be judged on."""

    rows: Tensor
    judged: ImageSet

    @classmethod
    def within(cls, splits: Splits) -> "Trial":
        """A small validation split can show little, so the training split lends it whole groups."""
        train, validation = splits.train, splits.validation
        stream = torch.Generator().manual_seed(0)
        own = validation.subset(torch.randperm(len(validation), generator=stream)[: _JUDGED[1]])
        share = min(max(_JUDGED[0] - len(own), 0) / len(train), _MOST_LENT)
        is_lent, order = torch.from_numpy(cut(train, share)), torch.randperm(len(train), generator=stream)
        lent = train.subset(is_lent)
        images, labels = torch.cat([own.images, lent.images]), torch.cat([own.labels, lent.labels])
        return cls(order[~is_lent[order]], ImageSet(images, labels, train.classes))

    def run(self, plan: Plan) -> CertifiedModel:
        """Train by the plan, but briefly and in this process alone. The run's seed has no part."""
        config = plan.config
        of_the_run = math.ceil(plan.images_to_see / config.batch_size)
        least = _LEAST_FINE_TUNING_STEPS if plan.source else _STEPS[0]
        steps = min(max(round(_SHARE * of_the_run), least), _STEPS[1], of_the_run)
        batch_size = min(math.ceil(config.batch_size / config.accumulation), _LARGEST_BATCH)
        short = {
            "max_steps": steps,
            "batch_size": batch_size,
            "accumulation": 1,
            "seed": 0,
            "log_with": [],
            "runtime.compile": False,
        }
        plan = replace(
            plan,
            request=replace(plan.request, config=with_values(config, short)),
            world=plan.world.alone(),
            splits=replace(plan.splits, train=plan.splits.train.subset(self.rows[: steps * batch_size])),
        )
        with runtime.process_restored():
            trainer = Trainer(plan, state.start(plan))
            for step in range(trainer.total_steps):
                trainer.step(step)
        return trainer.model

    def right(self, model: CertifiedModel, pixels: Tensor | None = None) -> Tensor:
        """Mark the judged images that `model` gets right, as they are or as `pixels` shows them."""
        judged = self.judged if pixels is None else ImageSet(pixels, self.judged.labels, self.judged.classes)
        return torch.cat([logits.argmax(1) == labels for logits, labels in predictions(model, judged)])

    def is_clearly_worse(self, right: Tensor, than: Tensor) -> bool:
        """Compare two results of `right`, image by image: over all classes, and in each."""
        lost, gained, labels = than & ~right, right & ~than, self.judged.labels
        overall, *by_class = (
            _chance_of(int(lost[rows].sum()), int(gained[rows].sum()))
            for rows in (labels >= 0, *(labels == label for label in labels.unique()))
        )
        return min(overall, min(by_class) * len(by_class)) < _FALSE_ALARMS / 2


def _chance_of(lost: int, gained: int) -> float:
    """McNemar's exact test: how often two equally good answers would differ so much in this direction."""
    return sum(math.comb(lost + gained, count) for count in range(gained + 1)) / 2 ** (lost + gained)
