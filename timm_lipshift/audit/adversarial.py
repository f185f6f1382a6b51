"""Three searches for adversarial examples in l2: projected gradients, minimum norm, and AutoAttack."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..models import CertifiedModel
from ..models.loading import class_count
from ..proof import Certifiable
from ..proof.devices import converted
from ..proof.inference import strict_inference
from ..utils.requirements import how_to_install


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


# A quick search for each image's nearest adversarial example, after FMN (Pintor et al. 2021).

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
            beyond = (distance + margin / slope).clamp_max(math.sqrt(x[0].numel())) * 1.02 + 1e-6
            closing = torch.minimum(budget, best) * (1 + 0.05 * pace * margin.sign())
            budget = torch.where(best.isinf(), beyond, closing)
            change = candidate - x - pace * budget * gradient / slope
            candidate = (x + change * (budget / _norms(change))).clamp(0, 1)
    return nearest


def _norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)


# The standard l2 AutoAttack (Croce and Hein 2020), for any number of classes.


def attack_names(classes: int) -> list[str]:
    """Targeted APGD's loss needs four logits."""
    return ["apgd-ce", *(["apgd-t"] if classes >= 4 else []), "fab-t", "square"]


def require_autoattack() -> Any:
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise InputError(f"AutoAttack is not installed. {how_to_install('attack')}") from None
    return AutoAttack


def autoattack_l2(model: Any, x: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Give a copy of each image within `eps` that loses its label, or the image itself if none was found."""
    if not (len(x) and eps):
        return x
    # It reseeds the global generators, and cannot take channels-last memory.
    with (
        attackable(model, x, labels) as (network, x, labels),
        torch.random.fork_rng([] if x.is_cpu else [x.device], device_type="mps" if x.is_mps else "cuda"),
    ):
        adversary = require_autoattack()(network, norm="L2", eps=eps, seed=0, device=x.device)
        adversary.attacks_to_run = attack_names(class_count(model))
        targets = min(9, class_count(model) - 1)
        adversary.fab.n_target_classes = adversary.apgd_targeted.n_target_classes = targets
        adversary.verbose = False
        found = adversary.run_standard_evaluation(x.contiguous(), labels, batch_size=len(x))[0]
    change = found.detach() - x
    length = torch.linalg.vector_norm(change, dim=(1, 2, 3), keepdim=True)
    return x + change * (eps / length).clamp_max(1)  # it overshoots eps by some ulps


# Let an attack take gradients, whatever mode its caller is in.


class _ClassLogits(nn.Module):
    """A network may end in one logit, or in a softmax."""

    def __init__(self, model: Certifiable) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, x: Tensor) -> Tensor:
        return self.model.class_logits(self.model(x))


@contextmanager
def attackable(model: nn.Module, x: Tensor, labels: Tensor) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
    """Autograd takes no tensor that was made under `inference_mode`, so give copies of those."""
    with torch.inference_mode(False):
        if any(tensor.is_inference() for tensor in (*model.parameters(), *model.buffers())):
            model = deepcopy(model)
        with strict_inference(model, x.device):
            # A placed model would compare all its weights with their frozen copy at each of many small calls.
            if isinstance(model, CertifiedModel) and (trunk := model.narrow_trunk(x)):
                model = nn.Sequential(trunk, model.head).eval()
            elif isinstance(model, Certifiable):
                model = _ClassLogits(model)
            # `certify` leaves the labels of MPS images on the CPU.
            yield model, x.detach().clone(), labels.to(x.device, copy=True)
