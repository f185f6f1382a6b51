"""A linear classifier on features, and how well it does on images that it was not fitted to."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_FOLDS = 5
# The score of a class without images: never chosen, but finite, so that leads are too.
_NEVER = -1e4


class Probe(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight)


def fit_probe(features: Tensor, labels: Tensor, classes: int) -> Probe:
    """Logistic regression on standardised features, folded into one matrix on their device."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    values, targets = features.cpu().double().numpy(), labels.cpu().numpy()
    weight, bias, present = np.zeros((classes, values.shape[1])), np.full(classes, _NEVER), np.unique(targets)
    bias[present] = 0
    if len(present) > 1:
        scaler = StandardScaler().fit(values)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the held-out accuracy tells what matters
            warnings.filterwarnings("ignore", "The number of unique classes")
            fitted = LogisticRegression(C=0.1, max_iter=1000).fit(scaler.transform(values), targets)
        rows = present[-len(fitted.coef_) :]  # of two classes, only the second has a row
        weight[rows] = fitted.coef_ / scaler.scale_
        bias[rows] = fitted.intercept_ - weight[rows] @ scaler.mean_
    return Probe(
        *(torch.tensor(part, dtype=torch.float32, device=features.device) for part in (weight.T, bias))
    )


def held_out_logits(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each image's logits from a probe fitted to the other folds."""
    folds = torch.empty_like(labels)
    folds[labels.argsort(stable=True)] = torch.arange(len(labels), device=labels.device) % _FOLDS
    logits = features.new_empty(len(labels), classes)
    for fold in folds.unique():
        held = folds == fold
        logits[held] = fit_probe(features[~held], labels[~held], classes)(features[held])
    return logits
