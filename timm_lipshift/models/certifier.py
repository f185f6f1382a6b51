"""Turn a model's proof into certificates for images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..bounds import Rounding, certified_radius, product_up
from ..bounds.rounding import SAFE_MAGNITUDE
from ..errors import CertificationError
from ..layers import NormalizedHead
from ..layers.base import Size
from ..layers.cache import remembered
from ..layers.container import Step, prove_steps, total_bound


class Certifier:
    """The proof of a trunk and head at one input size. It holds until the weights change, so do not keep it."""

    def __init__(self, steps: Sequence[Step], head: NormalizedHead, size: Size) -> None:
        self.layers = [layer for _, layer in steps]
        self.head = head
        self.bounds = prove_steps([*steps, ("head", head)], size)[:-1]
        features = self.bounds[-1].output_size if self.bounds else size
        self.margins = remembered(head, "head", ("margins", features), lambda key: head.prove_margins(key[1]))
        self.trunk_lipschitz = total_bound(self.bounds)
        product = self.margins.lipschitz * self.trunk_lipschitz
        self.margin_lipschitz = product.nextafter(product.new_tensor(math.inf)).fill_diagonal_(0)
        if not self.margin_lipschitz.isfinite().all():
            raise CertificationError(
                "Cannot certify: the weights are so large that the bound overflows float64"
            )

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Give labels and radii, on the CPU, by running the very layers that were proven."""
        # The features' rounding error: for the image, and what a perturbation adds per unit of its norm.
        error, growth, reach = torch.zeros(len(pixels), dtype=torch.float64, device="cpu"), 0.0, 1.0
        room = torch.full_like(error, math.inf)
        x = pixels
        for layer, bound in zip(self.layers, self.bounds, strict=True):
            error, growth = error * bound.lipschitz + bound.rounding.floor, growth * bound.lipschitz
            if slope := bound.rounding.slope:
                norms = _norms(x)
                error, growth = error + slope * norms, growth + slope * reach
                room = room.minimum(_room_before_overflow(bound.rounding, norms, reach))
            x, reach = layer(x), product_up([reach, bound.lipschitz])
        logits, norms = self.head(x).cpu(), _norms(x)
        label = logits.argmax(1)

        head, rounding = self.margins.lipschitz[label], self.margins.rounding
        margin_error = head * error[:, None] + 2 * (rounding.slope * norms[:, None] + rounding.floor)
        margin_growth = head * growth + 2 * rounding.slope * reach
        # Twice the error: once for the image, once for its perturbed copy.
        radius = certified_radius(
            logits, label, self.margin_lipschitz[label] + margin_growth, 2 * margin_error
        )
        return label, radius.minimum(room).minimum(_room_before_overflow(rounding, norms, reach))


def _room_before_overflow(rounding: Rounding, norms: Tensor, reach: float) -> Tensor:
    """Limit the radius to where a perturbed copy stays within float32's range in this layer."""
    return ((SAFE_MAGNITUDE / max(rounding.peak, 1) - norms.clamp_min(1)) / reach).nan_to_num(0).clamp_min(0)


def _norms(x: Tensor) -> Tensor:
    rows = x.permute(0, 2, 3, 1).flatten(1)
    norms = torch.linalg.vector_norm(rows, dim=1).cpu().double()
    if not ((norms > 1e-12) & (norms < 1e18)).all():  # float32 squares may have vanished or overflowed
        norms = torch.linalg.vector_norm(rows.cpu().double(), dim=1)
    return norms
