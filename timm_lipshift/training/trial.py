"""Short real runs, by which the defaults are chosen. They write nothing, and prove nothing."""

import math
from dataclasses import replace

import torch
from scipy.stats import rankdata
from torch import Tensor

from ..audit.metrics import predict
from ..data import ImageSet, Splits, cut
from . import runtime, state
from .config import with_values
from .loop import Trainer
from .plan import Plan
from .validation import validate

LARGEST_BATCH = 128
_JUDGED, _MOST_LENT = (300, 1000), 0.25
_CHANCE = 0.005
# Fewer groups could hardly show harm at that chance, however great. Their images then count singly, since
# a harmful flip ruins a run, and a missing one costs little.
_LEAST_GROUPS = 20


class Trial:
    """Train by a plan for about so many images, in this process alone. The run's seed has no part."""

    def __init__(self, plan: Plan, images: float) -> None:
        self.plan, self.images = plan, min(images, plan.images_to_see)
        rows, self.judged = divided(plan.splits)
        batch_size = min(math.ceil(plan.config.batch_size / plan.config.accumulation), LARGEST_BATCH)
        steps = math.ceil(self.images / batch_size)
        short = {"max_steps": steps, "epochs": steps, "batch_size": batch_size, "accumulation": 1}
        config = with_values(plan.config, short | {"seed": 0, "log_with": [], "runtime.compile": False})
        plan = replace(
            plan,
            request=replace(plan.request, config=config),
            world=plan.world.alone(),
            splits=replace(plan.splits, train=plan.splits.train.subset(rows[: steps * batch_size])),
        )
        with runtime.process_restored():
            trainer = Trainer(plan, state.start(plan))
            for step in range(steps):
                trainer.step(step)
        self._model, self._estimate = trainer.model, trainer.objective.estimate

    def right(self, pixels: Tensor | None = None) -> Tensor:
        """Mark the judged images that the model gets right, as they are or as `pixels` shows them."""
        judged = self.judged if pixels is None else replace(self.judged, images=pixels)
        return predict(self._model, judged).argmax(1) == judged.labels

    def score(self) -> float:
        """Give the mean of clean accuracy and estimated VRA. In a balanced run every class counts alike."""
        if not self._is_finite():
            return 0.0
        figures = validate(self._model, self._estimate, self.judged, self.plan.config, prove=False)
        keys = ("mean_recall", "estimated_mean_vra") if "mean_recall" in figures else ("clean", "vra")
        return sum(figures[key] for key in keys) / 2

    def auc(self) -> float:
        return mean_auc(predict(self._model, self.judged), self.judged.labels) if self._is_finite() else 0.0

    def _is_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self._model.parameters())


def divided(splits: Splits) -> tuple[Tensor, ImageSet]:
    """Give the training rows to learn from, in random order, and other images to be judged on.

    A small validation split can show little, so the training split lends it whole groups.
    """
    train, validation, stream = splits.train, splits.validation, torch.Generator().manual_seed(0)
    own = validation.subset(torch.randperm(len(validation), generator=stream)[: _JUDGED[1]])
    share = min(max(_JUDGED[0] - len(own), 0) / len(train), _MOST_LENT)
    is_lent, order = torch.from_numpy(cut(train, share)), torch.randperm(len(train), generator=stream)
    lent = train.subset(is_lent)
    images, labels = torch.cat([own.images, lent.images]), torch.cat([own.labels, lent.labels])
    groups = None if own.groups is None or lent.groups is None else torch.cat([own.groups, lent.groups])
    return order[~is_lent[order]], ImageSet(images, labels, train.classes, groups)


def mean_auc(logits: Tensor, labels: Tensor) -> float:
    """Give how often a class leads by more on an image of its own than on another, over all images.

    Unlike accuracy, it does not depend on where the borders between the classes happen to lie.
    """
    classes, counts = labels.unique(return_counts=True)
    if len(classes) < 2:
        return 0.5
    first, second = logits.topk(2).values.split(1, 1)
    leads = logits - torch.where(logits == first, second, first)
    ranks = torch.from_numpy(rankdata(leads[:, classes], axis=0))
    above = (ranks * (labels[:, None] == classes)).sum(0) - counts * (counts + 1) / 2
    return float((above / (len(labels) - counts)).sum() / len(labels))


def is_clearly_worse(right: Tensor, than: Tensor, judged: ImageSet) -> bool:
    """Compare two results of `Trial.right`, over all classes and in each. A group of images counts once."""
    labels, change = judged.labels, right.double() - than.double()
    groups = torch.arange(len(labels))
    if judged.groups is not None and len(judged.groups.unique()) >= _LEAST_GROUPS:
        groups = judged.groups.unique(return_inverse=True)[1]
    everywhere_and_by_class = (labels >= 0, *(labels == label for label in labels.unique()))
    sums = (groups[rows].bincount(change[rows]) for rows in everywhere_and_by_class)
    overall, *by_class = (_chance_of(int((each < 0).sum()), int((each > 0).sum())) for each in sums)
    return min(overall, min(by_class) * len(by_class)) < _CHANCE / 2


def _chance_of(lost: int, gained: int) -> float:
    """McNemar's exact test: how often two equally good answers would differ so much in this direction."""
    return sum(math.comb(lost + gained, count) for count in range(gained + 1)) / 2 ** (lost + gained)
