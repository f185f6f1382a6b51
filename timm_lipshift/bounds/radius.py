"""From logits and proven bounds to certified radii."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import gamma


class Certificate(NamedTuple):
    """What `certify` proves about each of N images."""

    label: Tensor
    """int64 [N]: the predicted class."""
    radius: Tensor
    """float64 [N]: no smaller l2 change to the [0, 1] pixels alters the label."""
    certified: Tensor
    """bool [N]: radius > eps."""


def certified_radius(logits: Tensor, label: Tensor, margin_lipschitz: Tensor, allowance: Tensor) -> Tensor:
    """Give `min over j != label of max(0, z_label - z_j - allowance_j) / K_j`, rounded down.

    `margin_lipschitz` and `allowance` hold each image's row, [N, K]. A tie, a NaN or an infinity gives 0.
    """
    logits, own = logits.double(), label[:, None]
    down = 1 - gamma(4)
    margin = (logits.gather(1, own) - logits) * down - allowance
    radii = (margin / margin_lipschitz).nan_to_num(nan=0.0).clamp_min(0) * down
    radius = radii.scatter(1, own, math.inf).amin(1)
    # Below the normal range a quotient is no longer accurate to a few ulps.
    usable = logits.isfinite().all(1) & (radius >= torch.finfo(torch.float64).tiny)
    return radius.masked_fill(~usable, 0)
