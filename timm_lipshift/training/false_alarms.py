"""Where most images are of one class, keep its false alarms rare.

Balanced batches teach a model that a defect is as likely as a good part, so it would flag far too many.
"""

import math

import torch
from torch import Tensor

from ..audit.metrics import predict
from ..data import ImageSet, Splits
from ..models import CertifiedModel

_MOST_IMAGES = 5000


@torch.no_grad()
def limit_false_alarms(model: CertifiedModel, splits: Splits, share: float) -> None:
    """Raise the bias of the commonest class until at most about this share of its images gets another.

    The few validation images would place that border by chance. So the training images place it, and the
    validation images only say how much lower the class's margin is, in the median, where it was not fitted.
    """
    label = int(splits.train.labels.bincount().argmax())
    fitted = _margins(model, splits.train, label)
    lowest = fitted.quantile(share)
    if (splits.validation.labels == label).any():
        lowest += _margins(model, splits.validation, label).median() - fitted.median()
    model.get_parameter("head.fc.bias")[label] += max(-float(lowest), 0)


def _margins(model: CertifiedModel, images: ImageSet, label: int) -> Tensor:
    """Give the lead of this class over all others, on its own images."""
    rows = (images.labels == label).nonzero()[:, 0]
    logits = predict(model, images.subset(rows[:: math.ceil(len(rows) / _MOST_IMAGES)]))
    return logits[:, label] - logits.index_fill(1, torch.tensor(label), -math.inf).amax(1)
