"""Which of a teacher's labels to trust. The limits come from labelled images that it was not fitted to.

A label is doubtful below a probability of 0.6, or what 95% held-out accuracy needs, but never above the
held-out median. Some foreign images pass for the user's, and about 5% of the user's are taken for foreign.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .teacher import Teacher, Verdicts

_LEAST_CONFIDENCE = 0.6
_WANTED_ACCURACY = 0.95
_NEIGHBOURS = 5
# The share of the user's own images that would be taken for foreign.
_FALSE_ALARMS = 0.05
_ROWS = 1024


class Judgement(NamedTuple):
    labels: Tensor
    confidence: Tensor
    is_foreign: Tensor
    is_doubtful: Tensor


class Judge:
    """Fits `teacher` to the features of labelled images, and then judges the features of others."""

    def __init__(self, teacher: Teacher, features: Tensor, labels: Tensor, classes: Sequence[str]) -> None:
        features = features.to(teacher.device)
        held_out = Verdicts.of(teacher.fit_features(features, labels, classes))
        self._teacher, self._centre = teacher, features.mean(0)
        self._known = F.normalize(features - self._centre)
        self.least_confidence = _least_confidence(held_out.confidence, held_out.labels == labels)
        self._least_likeness = float(self._likeness(features, skipped=1).quantile(_FALSE_ALARMS))

    def __call__(self, features: Tensor) -> Judgement:
        verdicts = Verdicts.of(self._teacher.classify(features))
        # A probe is sure of much that belongs to no class, most of all with few classes. So ask neighbours.
        is_foreign = self._likeness(features) < self._least_likeness
        is_doubtful = ~(verdicts.confidence >= self.least_confidence)  # also where it is not a number
        return Judgement(verdicts.labels, verdicts.confidence, is_foreign, is_doubtful)

    def _likeness(self, features: Tensor, skipped: int = 0) -> Tensor:
        """The mean cosine with the nearest labelled images. A labelled image must skip itself."""
        count = min(_NEIGHBOURS, len(self._known) - 1) + skipped
        parts = F.normalize(features - self._centre).split(_ROWS)
        return torch.cat(
            [(part @ self._known.T).topk(count).values[:, skipped:].mean(1) for part in parts]
        ).cpu()


def _least_confidence(confidence: Tensor, is_right: Tensor) -> float:
    """The lowest that leaves accurate labels. However weak the teacher, its surer half is kept."""
    ranked = confidence.sort(descending=True)
    accuracy = is_right[ranked.indices].cumsum(0) / torch.arange(1, len(confidence) + 1)
    enough = ranked.values[accuracy >= _WANTED_ACCURACY]
    needed = float(enough[-1]) if len(enough) else 1.0
    return min(max(needed, _LEAST_CONFIDENCE), float(confidence.median()))
