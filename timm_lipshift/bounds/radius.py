"""From outputs and proven bounds to radii and intervals. Every result errs on the safe side."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .arithmetic import gamma

# Below the normal range, a product or a quotient is no longer accurate to a few ulps.
_TINY = torch.finfo(torch.float64).tiny


class _Fields(NamedTuple):
    label: Tensor
    radius: Tensor
    certified: Tensor


class Certificate(_Fields):
    """What `certify` proves about each of N images. It unpacks into the first three.

    Attributes:
        label: int64 [N], the predicted class.
        radius: float64 [N]. No smaller l2 change to the [0, 1] pixels alters the label.
        certified: bool [N], which is `radius > eps`.
        possible: bool [N, K], each class that might come first within eps. A copy of the three has None.
    """

    possible: Tensor | None = None

    def __new__(
        cls, label: Tensor, radius: Tensor, certified: Tensor, possible: Tensor | None = None
    ) -> Self:
        self = super().__new__(cls, label, radius, certified)
        self.possible = possible
        return self

    def to(self, device: torch.device | str) -> "Certificate":
        label, radius, certified = (part.to(device) for part in self)
        return Certificate(
            label, radius, certified, None if self.possible is None else self.possible.to(device)
        )


class Change(NamedTuple):
    """At a distance r from an image, a number lies within `rate * r + error` of what was computed there."""

    rate: Tensor
    error: Tensor

    def within(self, distance: Tensor) -> Tensor:
        return (self.rate * distance + self.error) * (1 + gamma(4)) + _TINY


def certified_radius(logits: Tensor, label: Tensor, margin_lipschitz: Tensor, allowance: Tensor) -> Tensor:
    """Give `min over j != label of max(0, z_label - z_j - allowance_j) / K_j`, rounded down.

    `margin_lipschitz` and `allowance` hold each image's row, [N, K]. A tie, a NaN or an infinity gives 0.
    """
    return pair_radii(logits, label, Change(margin_lipschitz, allowance)).amin(1)


def pair_radii(logits: Tensor, classes: Tensor, change: Change, room: Tensor | None = None) -> Tensor:
    """Give the terms of `certified_radius`, [N, K], each at most its image's `room`. A class's own is inf."""
    logits, own = logits.double(), classes[:, None]
    down = 1 - gamma(4)
    margin = (logits.gather(1, own) - logits) * down - change.error
    radii = (margin / change.rate).nan_to_num(nan=0.0).clamp_min(0) * down
    radii = radii.masked_fill(~(logits.isfinite().all(1, keepdim=True) & (radii >= _TINY)), 0)
    return (radii if room is None else radii.minimum(room[:, None])).scatter(1, own, math.inf)


def lowest_margins(logits: Tensor, classes: Tensor, change: Change, eps: Tensor, room: Tensor) -> Tensor:
    """Bound `z_class - z_j` from below within each image's eps: [N, K]. A class's own is inf."""
    margins = _stepped(logits.gather(1, classes[:, None]) - logits, -math.inf)
    return interval(margins, change, eps, room)[0].scatter(1, classes[:, None], math.inf)


def interval(values: Tensor, change: Change, eps: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
    """Enclose [N, ...] values within each image's eps. Where nothing is proven, the ends are infinite."""
    values, by_image = values.double(), (-1, *[1] * (values.ndim - 1))
    width = change.within(eps.view(by_image))
    unproven = ~((eps < room).view(by_image) & values.isfinite() & (width < math.inf))
    low, high = _stepped(values - width, -math.inf), _stepped(values + width, math.inf)
    return low.masked_fill(unproven, -math.inf), high.masked_fill(unproven, math.inf)


def _stepped(rounded: Tensor, towards: float) -> Tensor:
    """Undo one rounding to nearest, in one direction."""
    return rounded.nextafter(rounded.new_tensor(towards))
