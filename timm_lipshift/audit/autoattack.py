"""The standard l2 AutoAttack (Croce and Hein 2020), for any number of classes."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..requirements import how_to_install
from .gradients import attackable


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
        adversary.attacks_to_run = attack_names(model.num_classes)
        targets = min(9, model.num_classes - 1)
        adversary.fab.n_target_classes = adversary.apgd_targeted.n_target_classes = targets
        adversary.verbose = False
        found = adversary.run_standard_evaluation(x.contiguous(), labels, batch_size=len(x))[0]
    change = found.detach() - x
    length = torch.linalg.vector_norm(change, dim=(1, 2, 3), keepdim=True)
    return x + change * (eps / length).clamp_max(1)  # it overshoots eps by some ulps
