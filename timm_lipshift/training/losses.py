"""Losses for certified accuracy. Each takes [K, K] Lipschitz estimates of the logits' differences."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .estimate import MarginRows

Margins = Tensor | MarginRows
Radius = Tensor | float


def emma_loss(
    logits: Tensor, labels: Tensor, margin_lipschitz: Margins, eps: Radius, focus: float = 0.0
) -> Tensor:
    """Raise each rival logit by the image's present radius against it, up to eps (Hu et al. 2023)."""
    rates = _rival_rates(margin_lipschitz, labels)
    with torch.no_grad():
        margins = logits.gather(1, labels[:, None]) - logits
        radii = (
            (margins / rates.clamp_min(torch.finfo(rates.dtype).tiny)).clamp_min(0.01 * eps).clamp_max(eps)
        )
    return _focal(logits + radii * rates, labels, focus)


def margin_loss(
    logits: Tensor, labels: Tensor, margin_lipschitz: Margins, eps: Radius, focus: float = 0.0
) -> Tensor:
    """Raise each rival logit by all that a change of eps could gain it (Tsuzuku et al. 2018)."""
    return _focal(logits + eps * _rival_rates(margin_lipschitz, labels), labels, focus)


def trades_loss(
    logits: Tensor, labels: Tensor, margin_lipschitz: Margins, eps: Radius, weight: float = 1.0
) -> Tensor:
    """Cross-entropy plus the divergence that GloRo's "cannot certify" logit causes (Leino et al. 2021)."""
    # One more logit scales all other probabilities alike, so the divergence is the log of that factor.
    divergence = F.softplus(cannot_certify_logit(logits, margin_lipschitz, eps) - logits.logsumexp(1))
    return F.cross_entropy(logits, labels) + weight * divergence.mean()


def cannot_certify_logit(logits: Tensor, margin_lipschitz: Margins, eps: Radius) -> Tensor:
    """Give the highest that a rival of the predicted class could rise to within eps."""
    predicted = logits.argmax(1)
    raised = logits + eps * margin_lipschitz[predicted]
    return raised.scatter(1, predicted[:, None], -math.inf).amax(1)


def _rival_rates(margin_lipschitz: Margins, labels: Tensor) -> Tensor:
    return margin_lipschitz[labels].scatter(1, labels[:, None], 0.0)


def _focal(logits: Tensor, labels: Tensor, focus: float) -> Tensor:
    """Cross-entropy times (1 - p) ** focus, which leaves safe images alone (Lin et al. 2017)."""
    if not focus:
        return F.cross_entropy(logits, labels)
    each = F.cross_entropy(logits, labels, reduction="none")
    return ((-each).expm1().neg().clamp_min(1e-6) ** focus * each).mean()
