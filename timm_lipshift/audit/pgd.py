"""A projected gradient attack in l2."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.pixels import converted
from .gradients import attackable


def pgd_l2(model: nn.Module, x: Tensor, labels: Tensor, eps: float | Tensor, steps: int = 20) -> Tensor:
    """Give each image's worst copy within `eps`, which may differ by image, and within [0, 1].

    It descends the margin itself, which has no softmax to saturate.
    """
    radius = converted(torch.as_tensor(eps), x).reshape(-1, 1, 1, 1)
    worst, lowest = x, x.new_full(labels.shape, math.inf)
    with attackable(model, x, labels) as (model, x, labels):
        candidate = x
        for step in range(steps + 1):
            margin, gradient = margin_and_gradient(model, candidate, labels)
            worst = torch.where((margin < lowest)[:, None, None, None], candidate, worst)
            lowest = torch.minimum(margin, lowest)
            stride = radius * (1 - step / (steps + 1))
            change = candidate - x - stride * F.normalize(gradient.flatten(1), eps=1e-30).view(x.shape)
            length = torch.linalg.vector_norm(change, dim=(1, 2, 3), keepdim=True)
            candidate = (x + change * (radius / length.clamp_min(1e-30)).clamp_max(1)).clamp(0, 1)
    return worst


@torch.enable_grad()
def margin_and_gradient(model: nn.Module, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give each label's lead over its best rival, and the lead's gradient."""
    x = x.detach().requires_grad_()
    logits, own = model(x), labels[:, None]
    margin = logits.gather(1, own)[:, 0] - logits.scatter(1, own, -math.inf).amax(1)
    return margin.detach(), torch.autograd.grad(margin.sum(), x)[0]
