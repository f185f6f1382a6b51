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

_PIXELS_PER_CHUNK = 128 * 32 * 32


class Certifier:
    """The proof of a trunk and head at one input size. It lapses when a weight changes: do not keep it."""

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
        chunks = pixels.split(max(1, _PIXELS_PER_CHUNK // (pixels.shape[2] * pixels.shape[3])))
        logits, norms = (torch.cat(parts) for parts in zip(*map(self._run, chunks), strict=True))
        label, columns = logits.argmax(1), iter(norms.T)

        # The features' rounding error: for the image, and what a perturbation adds per unit of its norm.
        error, growth, reach = norms.new_zeros(len(pixels)), 0.0, 1.0
        room = torch.full_like(error, math.inf)
        for bound in self.bounds:
            error, growth = error * bound.lipschitz + bound.rounding.floor, growth * bound.lipschitz
            if slope := bound.rounding.slope:
                norm = next(columns)
                error, growth = error + slope * norm, growth + slope * reach
                room = room.minimum(_room_before_overflow(bound.rounding, norm, reach))
            reach = product_up([reach, bound.lipschitz])

        head, rounding, norm = self.margins.lipschitz[label], self.margins.rounding, next(columns)
        margin_error = head * error[:, None] + 2 * (rounding.slope * norm[:, None] + rounding.floor)
        rates = self.margin_lipschitz[label] + head * growth + 2 * rounding.slope * reach
        # Twice the error: once for the image, once for its perturbed copy.
        radius = certified_radius(logits, label, rates, 2 * margin_error)
        return label, radius.minimum(room).minimum(_room_before_overflow(rounding, norm, reach))

    def _run(self, pixels: Tensor, wide: bool = False) -> tuple[Tensor, Tensor]:
        """Give the logits, and each image's norm on entering each layer that rounds, and the head."""
        x, columns = pixels, []
        for layer, bound in zip(self.layers, self.bounds, strict=True):
            if bound.rounding.slope:
                columns.append(_norms(x, wide))
            x = layer(x)
        norms = torch.stack([*columns, _norms(x, wide)], 1).cpu().double()
        if wide or ((norms > 1e-12) & (norms < 1e18)).all():
            return self.head(x).cpu(), norms
        return self._run(pixels, wide=True)  # float32 squares may have vanished or overflowed


def _room_before_overflow(rounding: Rounding, norms: Tensor, reach: float) -> Tensor:
    """Limit the radius to where a perturbed copy stays within float32's range in this layer."""
    return ((SAFE_MAGNITUDE / max(rounding.peak, 1) - norms.clamp_min(1)) / reach).nan_to_num(0).clamp_min(0)


def _norms(x: Tensor, wide: bool) -> Tensor:
    rows = (x if x.is_contiguous() else x.permute(0, 2, 3, 1)).flatten(1)
    return torch.linalg.vector_norm(rows.cpu().double() if wide else rows, dim=1)
