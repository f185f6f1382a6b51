"""A quick search for each image's nearest adversarial example, after FMN (Pintor et al. 2021)."""

import math

import torch
from torch import Tensor, nn

from .gradients import attackable
from .pgd import margin_and_gradient

_CLEARANCE = 1e-6  # past the boundary, so that rounding alone does not decide the label


def minimum_norm_l2(model: nn.Module, x: Tensor, labels: Tensor, steps: int = 50) -> Tensor:
    """Give the nearest copy found within [0, 1] that loses each label, or the image itself if none was."""
    best = x.new_full((len(x), 1, 1, 1), math.inf)
    budget = torch.zeros_like(best)
    with attackable(model, x, labels) as (model, x, labels):
        nearest, candidate = x, x
        for step in range(steps):
            margin, gradient = margin_and_gradient(model, candidate, labels)
            margin, slope, distance = margin.view_as(best), _norms(gradient), _norms(candidate - x)
            improved = (margin < -_CLEARANCE * slope) & (distance < best)
            nearest, best = torch.where(improved, candidate, nearest), torch.where(improved, distance, best)

            # Until a label is lost, aim just past the linearised boundary. Then close in on the true one.
            pace = 0.01 + (1 + math.cos(math.pi * step / steps)) / 2
            reach = (distance + margin / slope).clamp_max(math.sqrt(x[0].numel())) * 1.02 + 1e-6
            closing = torch.minimum(budget, best) * (1 + 0.05 * pace * margin.sign())
            budget = torch.where(best.isinf(), reach, closing)
            change = candidate - x - pace * budget * gradient / slope
            candidate = (x + change * (budget / _norms(change))).clamp(0, 1)
    return nearest


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
